from dataclasses import dataclass

import numpy as np

from cvx_sa.arrays import Array
from cvx_sa.losses.base import SmoothLoss


@dataclass(frozen=True)
class AbsolutePower(SmoothLoss):
    """|z|^p for p > 1, or max(z, 0)^p if one-sided."""

    p: float
    one_sided: bool = False

    least_is_zero = True

    @property
    def end_slopes(self) -> tuple[float, float]:  # type: ignore[override]
        return 0.0 if self.one_sided else -np.inf, np.inf

    def _size(self, z: Array) -> Array:
        return np.maximum(z, 0.0) if self.one_sided else np.abs(z)

    def value(self, z: Array) -> Array:
        return self._size(z) ** self.p

    def slope(self, z: Array) -> Array:
        return self.p * np.sign(z) * self._size(z) ** (self.p - 1)

    def curvature(self, z: Array) -> Array:
        size = self._size(z)
        return self.p * (self.p - 1) * np.power(size, self.p - 2, where=size > 0, out=np.zeros_like(z))


@dataclass(frozen=True)
class FallingPower(SmoothLoss):
    """z^p for p < 0, and −z^p for 0 < p < 1."""

    p: float

    end_slopes = (-np.inf, 0.0)
    positive_domain = True
    asymptotic = True

    def value(self, z: Array) -> Array:
        return -np.sign(self.p) * z**self.p

    def slope(self, z: Array) -> Array:
        return -abs(self.p) * z ** (self.p - 1)

    def curvature(self, z: Array) -> Array:
        return abs(self.p) * (1 - self.p) * z ** (self.p - 2)
