"""The matrix H that replaces a tuned step size, learnt from the gradients alone."""

import numpy as np

from cvx_sa.arrays import Array

FIRST_RADIUS = 1e-3
REACH = 3  # the radius is this many times the iterate's distance from its average
FLOOR = 1e-6


class Metric:
    """H = √(Σ Δy Δyᵀ) / radius, where Δy is the change in the gradient from one step to the next.

    This is AdaGrad's matrix with two changes. Differences measure noise and curvature but ignore the
    constant force of an active constraint. And each coordinate's radius is how far it has lately moved,
    so the units of the unknowns and of the objective do not matter. Both forget the early steps.
    """

    STATE = ("spread", "radius", "last", "drift")

    def __init__(self, start: Array, full: bool, hold: float):
        self._hold = hold
        self.spread = np.zeros((len(start),) * (1 + full))
        self.radius = FIRST_RADIUS * (1 + np.abs(start))
        self.last = self.drift = np.zeros(len(start))

    def observe(self, k: int, y: Array, excursion: Array) -> None:
        change, keep = y - self.last, (k + 10) / (k + 11)
        if self.spread.ndim == 1:
            squares = change**2
        else:
            squares = np.diag(change**2) if k == 1 else np.outer(change, change)
        self.spread = keep**7 * self.spread + squares
        # Smoothing keeps an oscillation from widening the radius that drives it.
        self.drift = self.drift + (excursion - self.drift) / 4
        self.radius = np.maximum(keep**4 * self.radius, REACH * np.abs(self.drift))
        self.last = y

    def matrix(self) -> tuple[Array, float]:
        """H, or only its diagonal, and trace(H⁻¹·Σ Δy Δyᵀ): what all the noise is worth in the objective."""
        full = self.spread.ndim == 2
        sizes = np.sqrt(self.spread.diagonal() if full else self.spread)
        diagonal = np.where(sizes > 0, sizes, self._hold * sizes.max() or 1.0) / self.radius
        worth = sizes * self.radius
        if not full:
            return diagonal, float(worth.sum())
        # Far smaller entries would drown in the rounding of the matrix root, so they stay diagonal.
        coupled = np.flatnonzero(worth > 10 * FLOOR * worth.max())
        H, block, radii = np.diag(diagonal), (coupled[:, None], coupled), self.radius[coupled]
        squares, axes = np.linalg.eigh(self.spread[block] * np.outer(radii, radii))
        axes /= radii[:, None]
        H[block] = (axes * np.sqrt(np.maximum(squares, (FLOOR * worth.max()) ** 2))) @ axes.T
        return H, float(worth.sum())
