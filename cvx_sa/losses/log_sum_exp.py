from dataclasses import dataclass

import numpy as np

from cvx_sa.arrays import Array
from cvx_sa.losses.base import Curvature, FusedLoss

NEAR_ONE = 0.999
CANCELLED = 1e-4  # of the values without their tilts


class Covariance(Curvature):
    """diag(p) − ppᵀ, for shares p."""

    def own(self) -> Array:
        """A share near 1 has lost the digits of 1 − p, and the matrix would then not be semidefinite."""
        shares, leads = self.vector, self.vector > NEAR_ONE
        return shares * np.where(leads, np.einsum("kn,kn->n", shares, ~leads), 1 - shares)


@dataclass(frozen=True)
class LogSumExp(FusedLoss):
    """log Σ_k exp(z_k). With a term's tilts it is the multinomial loss."""

    multiscore = True
    asymptotic = True

    def value_and_slope(self, z: Array) -> tuple[Array, Array]:
        largest = z.max(axis=0)
        shares = np.exp(z - largest)
        total = shares.sum(axis=0)
        shares /= total
        return largest + np.log(total), shares

    def tilted_value(self, z: Array, values: Array, weight: Array | float, tilt: Array | float) -> Array:
        """Where the classes are all but separated, the largest score must cancel its tilt exactly."""
        total = super().tilted_value(z, values, weight, tilt)
        if not abs(total.sum()) < CANCELLED * np.abs(weight * values).sum():
            return total
        below = z - (largest := z.max(axis=0))
        others = np.exp(below).sum(axis=0, where=below < 0) + ((below == 0).sum(axis=0) - 1)
        uncancelled = weight + np.broadcast_to(tilt, z.shape).sum(axis=0)
        return super().tilted_value(below, np.log1p(others), weight, tilt) + uncancelled * largest

    def tilted(self, slopes: Array, weight: Array | float, tilt: Array | float) -> Array:
        """Where a share near 1 cancels its tilt, the other shares give back the digits that are lost."""
        total = super().tilted(slopes, weight, tilt)
        if slopes.max(initial=0) > NEAR_ONE:
            total -= slopes * (total.sum(axis=0) - (weight + np.broadcast_to(tilt, total.shape).sum(axis=0)))
        return total

    def curvature(self, z: Array) -> Curvature:
        shares = self.slope(z)
        return Covariance(shares, shares, -1.0)

    def chord(self, z: Array, slope: Array | float) -> Curvature:
        """As if a share that is far below its slope were large enough to rise to it in one step."""
        shares = self.slope(z)
        shares = np.maximum(shares, (slope - shares) / (z.max(axis=0) - z + 4))
        return Curvature(shares, shares / np.sqrt(shares.sum(axis=0)), -1.0)

    def recession(self, move: Array) -> Array:
        return move.max(axis=0)

    def strain(self, z: Array, move: Array) -> Array:
        return np.ptp(move, axis=0)
