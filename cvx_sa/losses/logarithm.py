from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import xlogy

from cvx_sa.arrays import Array
from cvx_sa.losses.base import Loss, SmoothLoss


@dataclass(frozen=True)
class NegativeLog(SmoothLoss):
    """−log(z)."""

    atoms = ("log",)
    end_slopes = (-np.inf, 0.0)
    positive_domain = True
    asymptotic = True

    @classmethod
    def from_atom(cls, atom: Any) -> Loss | None:
        # CVXPY's log1p is a subclass of log, with another argument.
        return cls() if type(atom).__name__ == "log" else None

    def value(self, z: Array) -> Array:
        return -np.log(z)

    def slope(self, z: Array) -> Array:
        return -1 / z

    def curvature(self, z: Array) -> Array:
        return 1 / (z * z)


@dataclass(frozen=True)
class NegativeEntropy(SmoothLoss):
    """z·log(z)."""

    atoms = ("entr",)
    positive_domain = True

    def value(self, z: Array) -> Array:
        return xlogy(z, z)

    def slope(self, z: Array) -> Array:
        return 1 + np.log(z)

    def curvature(self, z: Array) -> Array:
        return 1 / z
