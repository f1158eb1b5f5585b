"""The interface to the Newton system

    [ P   Aᵀ ] [dx]   [rx]
    [ A  −H  ] [dz] = [rz]

where H is the cones' scaling.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np

from cvx_sa.arrays import Array
from cvx_sa.ipm.point import Point

REFINEMENTS = 20
PATIENCE = 3
ACCURACY = 1e-11


class KKT(ABC):
    careful = True  # whether solutions are refined

    @abstractmethod
    def factor(self, point: Point) -> None:
        """Factor at the cones' present scaling, regularised to suit this iterate, or raise LinAlgError."""

    @abstractmethod
    def solve(self, rx: Array, rz: Array) -> tuple[Array, Array, Array]:
        """dx, dz and H dz."""


def refine(
    solve: Callable[[Array], Array], multiply: Callable[[Array], Array], rhs: Array, solution: Array, scales: Array
) -> tuple[Array, float]:
    """Improve the solution of a regularised system, and give its error relative to each equation's scale.

    Each correction is made orthogonal to the earlier ones (the conjugate residual method), which removes
    in a few steps the small eigenvalues on which plain refinement stalls.
    """
    residual = (rhs - multiply(solution)) / scales
    best, error, idle = solution, np.linalg.norm(residual), 0
    history: list[tuple[Array, Array]] = []
    for _ in range(REFINEMENTS):
        if not error > ACCURACY or idle == PATIENCE:
            break
        step = solve(residual * scales)
        image = multiply(step) / scales
        for old_step, old_image in history:
            overlap = old_image @ image
            step, image = step - overlap * old_step, image - overlap * old_image
        norm = np.linalg.norm(image)
        history.append((step / norm, image / norm))
        solution = solution + (residual @ image) / norm**2 * step
        residual = (rhs - multiply(solution)) / scales
        idle += 1
        if (remaining := np.linalg.norm(residual)) < 0.9 * error:
            best, error, idle = solution, remaining, 0
    return best, float(error) if error < np.inf else np.inf


def require_memory(entries: float, what: str) -> None:
    """Refuse a factorisation whose floating-point entries would not fit."""
    if 8 * entries < 1e9:
        return
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else np.inf
    if 8 * entries > memory:
        raise NotImplementedError(
            f"{what} needs about {8 * entries / 1e9:,.0f} GB of memory, and this machine has {memory / 1e9:,.0f} GB"
        )
