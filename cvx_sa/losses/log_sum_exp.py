from dataclasses import dataclass

import numpy as np

from cvx_sa.arrays import Array
from cvx_sa.losses.base import Curvature, FusedLoss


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

    def curvature(self, z: Array) -> Curvature:
        shares = self.slope(z)
        return Curvature(shares, shares, -1.0)

    def recession(self, move: Array) -> Array:
        return move.max(axis=0)

    def strain(self, z: Array, move: Array) -> Array:
        return np.ptp(move, axis=0)
