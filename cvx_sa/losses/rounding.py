"""Stand-ins for a hinge or a maximum, with the corner rounded over a width."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from cvx_sa.arrays import Array
from cvx_sa.losses.base import Curvature, FusedLoss, KinkedLoss, SmoothLoss
from cvx_sa.losses.log_sum_exp import LogSumExp
from cvx_sa.losses.logistic import Logistic
from cvx_sa.losses.piecewise_linear import Hinge, Maximum


@dataclass(frozen=True)
class Rounded(FusedLoss):
    """width·smooth(z / width), which lies above the sharp loss."""

    sharp: Hinge | Maximum
    width: float

    @property
    def multiscore(self) -> bool:  # type: ignore[override]
        return self.sharp.multiscore

    @property
    def _smooth(self) -> SmoothLoss:
        return LogSumExp() if self.multiscore else Logistic()

    def value_and_slope(self, z: Array) -> tuple[Array, Array]:
        value, slope = self._smooth.value_and_slope(z / self.width)
        return self.width * value, slope

    def curvature(self, z: Array) -> Any:
        return self._narrowed(self._smooth.curvature(z / self.width))

    def chord(self, z: Array, slope: Array | float) -> Any:
        """Far out, that of the parabola which is least at the corner, as in reweighted least squares."""
        return self._narrowed(self._smooth.chord(z / self.width, slope))

    def _narrowed(self, bend: Any) -> Any:
        if not self.multiscore:
            return bend / self.width
        return Curvature(bend.diagonal / self.width, bend.vector / np.sqrt(self.width), bend.sign)

    def strain(self, z: Array, move: Array) -> Array:
        return self._smooth.strain(z, move) / self.width

    def recession(self, move: Array) -> Array:
        return self.sharp.value(move)


@dataclass(frozen=True)
class Minorant(KinkedLoss):
    """At each z, the linear function through 0 with the rounded loss's slope. It is below the sharp loss."""

    rounded: Rounded

    @property
    def multiscore(self) -> bool:  # type: ignore[override]
        return self.rounded.multiscore

    def value(self, z: Array) -> Array:
        return np.atleast_2d(self.slope(z) * z).sum(axis=0)

    def slope(self, z: Array) -> Array:
        return self.rounded.slope(z)

    def distance(self, z: Array) -> Array:
        return self.rounded.sharp.distance(z)
