from dataclasses import dataclass

import numpy as np

from cvx_sa.arrays import Array
from cvx_sa.losses.base import SmoothLoss


@dataclass(frozen=True)
class Square(SmoothLoss):
    """z²."""

    least_is_zero = True

    def value(self, z: Array) -> Array:
        return z * z

    def slope(self, z: Array) -> Array:
        return 2 * z

    def curvature(self, z: Array) -> Array:
        return np.full_like(z, 2.0)
