from dataclasses import dataclass

import numpy as np

from cvx_sa.arrays import Array
from cvx_sa.losses.base import FusedLoss


@dataclass(frozen=True)
class Logistic(FusedLoss):
    """log(1 + exp(z)), written in exp(−|z|) so that nothing overflows."""

    atoms = ("logistic",)
    end_slopes = (0.0, 1.0)
    asymptotic = True

    def value_and_slope(self, z: Array) -> tuple[Array, Array]:
        tail = np.exp(-np.abs(z))
        return np.maximum(z, 0.0) + np.log1p(tail), np.maximum(tail, z > 0) / (1 + tail)

    def curvature(self, z: Array) -> Array:
        tail = np.exp(-np.abs(z))
        return tail / (1 + tail) ** 2

    def chord(self, z: Array, slope: Array | float) -> Array:
        """A row moves no further than the bend and 2 beyond it."""
        return np.maximum(self.curvature(z), np.abs(self.slope(z) - slope) / (np.abs(z) + 2))
