from dataclasses import dataclass

import numpy as np

from cvx_sa.arrays import Array
from cvx_sa.losses.base import Curvature, KinkedLoss, SmoothLoss


@dataclass(frozen=True)
class Norm(SmoothLoss, KinkedLoss):
    """The Euclidean norm of a row's scores: kinked at the origin and smooth elsewhere."""

    multiscore = True
    least_is_zero = True

    def value(self, z: Array) -> Array:
        return np.sqrt(np.einsum("kn,kn->n", z, z))

    distance = value

    def recession(self, move: Array) -> Array:
        return self.value(move)

    def slope(self, z: Array) -> Array:
        return z * self._inverse(z)

    def curvature(self, z: Array) -> Curvature:
        inverse = self._inverse(z)
        return Curvature(np.broadcast_to(inverse, z.shape), z * inverse**1.5, -1.0)

    def _inverse(self, z: Array) -> Array:
        norm = self.value(z)
        return np.divide(1, norm, where=norm > 0, out=np.zeros_like(norm))
