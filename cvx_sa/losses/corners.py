"""A hinge, a maximum or a norm whose corner is rounded over μ, for Newton's method with a dual a row.

The rounded slope solves an equation in the scores. With the slope as an unknown of its own, the *dual*,
Newton's method on that equation has the rounded loss's curvature once the dual has settled, and far more in a
row that has just crossed its corner. Any dual gives a linear function, dual·z, below the sharp loss.
"""

import numpy as np

from cvx_sa.arrays import Array
from cvx_sa.losses.base import Curvature

LEVEL_STEPS = 3


class HingeCorner:
    """(z + r) / 2 with r = √(z² + μ²). Its slope p solves r·(2p − 1) = z."""

    def __init__(self, z: Array, mu: float):
        self._r = np.sqrt(z * z + mu * mu)
        self._sign = z / self._r
        self.value, self.slope = (z + self._r) / 2, (1 + self._sign) / 2

    def curvature(self, duals: Array) -> Array:
        return (0.5 - (duals - 0.5) * self._sign) / self._r

    def duals_after(self, duals: Array, move: Array) -> Array:
        return np.clip(self.slope + self.curvature(duals) * move, 0, 1)


class NormCorner:
    """r = √(‖z‖² + μ²). Its slopes p solve r·p = z."""

    def __init__(self, z: Array, mu: float):
        self.value = np.sqrt(np.einsum("kn,kn->n", z, z) + mu * mu)
        self.slope = z / self.value

    def curvature(self, duals: Array) -> Curvature:
        """Only the dual's part along z counts, which keeps this symmetric."""
        along, whole = (np.einsum("kn,kn->n", each, self.slope) for each in (duals, self.slope))
        vector = self.slope * np.sqrt(np.maximum(along, 0) / (self.value * (whole + 1e-100)))
        return Curvature(np.broadcast_to(1 / self.value, vector.shape), vector, -1.0)

    def duals_after(self, duals: Array, move: Array) -> Array:
        vector = self.curvature(duals).vector
        duals = self.slope + move / self.value - vector * np.einsum("kn,kn->n", vector, move)
        return duals / np.sqrt(np.maximum(np.einsum("kn,kn->n", duals, duals), 1))


class MaximumCorner:
    """The least t + Σ_k μ² / (t − z_k). Its slopes p solve p_k·(t − z_k)² = μ², and add up to 1."""

    def __init__(self, z: Array, mu: float):
        largest = z.max(axis=0)
        gaps, level = (largest - z) / mu, np.ones(len(largest))  # t = largest + μ·level
        for _ in range(LEVEL_STEPS):  # Newton's method on (Σp)^−½ = 1, which is nearly linear
            roots = 1 / (level + gaps)
            total = (shares := roots * roots).sum(axis=0)
            level += (np.sqrt(total) - 1) * total / np.einsum("kn,kn->n", shares, roots)
        roots = 1 / (level + gaps)
        self.value, self.slope, self._nearness = (
            largest + mu * (level + roots.sum(axis=0)),
            roots**2,
            roots / mu,
        )
        self.slope /= self.slope.sum(axis=0)

    def curvature(self, duals: Array) -> Curvature:
        rates = self._rates(duals)
        return Curvature(rates, rates / np.sqrt(rates.sum(axis=0)), -1.0)

    def duals_after(self, duals: Array, move: Array) -> Array:
        rates = self._rates(duals)
        rise = np.einsum("kn,kn->n", rates, move) / rates.sum(axis=0)  # of t
        duals = np.maximum(self.slope + rates * (move - rise), 0)
        return duals / duals.sum(axis=0)

    def _rates(self, duals: Array) -> Array:
        """Of each slope, as its score nears t. With the duals alone, one of 0 would hide a new leader."""
        return (duals + self.slope) * self._nearness
