"""The interface to the Newton system

    [ P   Aᵀ ] [dx]   [rx]
    [ A  −H  ] [dz] = [rz]

where H is the cones' scaling.
"""

import os
from abc import ABC, abstractmethod

import numpy as np

from cvx_sa.arrays import Array
from cvx_sa.ipm.point import Point


class KKT(ABC):
    shift: float  # the size of the regularisation
    careful: bool  # whether the solutions need refining

    def other_shifts(self) -> list[float]:
        """Those worth trying when refinement fails."""
        return []

    @abstractmethod
    def factor(self, point: Point) -> None:
        """Factor at the cones' present scaling, regularised to suit this iterate, or raise LinAlgError."""

    @abstractmethod
    def solve(self, rx: Array, rz: Array) -> tuple[Array, Array, Array]:
        """dx, dz and H dz, for the regularised system."""


def physical_memory() -> float:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else np.inf


def require_memory(entries: float, what: str) -> None:
    """Refuse a factorisation whose floating-point entries would not fit."""
    needed = 8 * entries
    if needed > 1e9 and needed > (memory := physical_memory()):
        raise NotImplementedError(
            f"{what} needs about {needed / 1e9:,.0f} GB of memory, of {memory / 1e9:,.0f} GB"
        )
