from dataclasses import dataclass

import numpy as np

from cvx_sa.arrays import Array
from cvx_sa.losses.base import Curvature, SmoothLoss


@dataclass(frozen=True)
class Perspective(SmoothLoss):
    """t·f(r / t) of the two scores (r, t), for t > 0."""

    inner: SmoothLoss

    multiscore = True

    @property
    def name(self) -> str:
        return f"Perspective of {self.inner.name}"

    def value(self, z: Array) -> Array:
        r, t = z
        return np.where(t > 0, t * self.inner.value(r / t), np.inf)

    def slope(self, z: Array) -> Array:
        ratio = z[0] / z[1]
        value, slope = self.inner.value_and_slope(ratio)
        return np.stack([slope, value - ratio * slope])

    def curvature(self, z: Array) -> Curvature:
        ratio = z[0] / z[1]
        root = np.sqrt(self.inner.curvature(ratio) / z[1])
        return Curvature(None, np.stack([root, -ratio * root]), 1.0)

    def recession(self, move: Array) -> Array:
        return np.where(move[1] == 0, self.inner.recession(move[0]), self.value(move))
