from dataclasses import dataclass

import numpy as np
from scipy.special import exprel

from cvx_sa.arrays import Array
from cvx_sa.losses.base import SmoothLoss


@dataclass(frozen=True)
class Exponential(SmoothLoss):
    """exp(z). With a term's tilt it is the Poisson loss."""

    atoms = ("exp",)
    end_slopes = (0.0, np.inf)
    explosive = True
    asymptotic = True

    def value(self, z: Array) -> Array:
        return np.exp(z)

    slope = curvature = value

    def value_and_slope(self, z: Array) -> tuple[Array, Array]:
        value = np.exp(z)
        return value, value

    def chord(self, z: Array, slope: Array | float) -> Array:
        """(slope − exp z) / (log slope − z), for rows that have to rise."""
        top = np.fmax(np.log(slope), z)
        return np.exp(top) * exprel(z - top)
