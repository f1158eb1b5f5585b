"""The nonnegative orthant."""

import numpy as np

from cvx_sa.arrays import Array
from cvx_sa.ipm.cones.base import Cone


class Orthant(Cone):
    def __init__(self, size: int) -> None:
        self.sizes = np.ones(size, dtype=int)
        self.degree = size
        self.unit = np.ones(size)

    def excess(self, s: Array) -> Array:
        return np.maximum(-s, 0)

    def update(self, s: Array, z: Array) -> None:
        self.s, self.z, self.ratio = s, z, s / z

    def hessian(self, v: Array) -> Array:
        return self.ratio * v

    def whiten(self, v: Array) -> Array:
        return v / np.sqrt(self.ratio)

    unwhiten = whiten

    def target(self, mu: float, ds: Array, dz: Array) -> Array:
        return self.s + (ds * dz - mu) / self.z

    def max_step(self, ds: Array, dz: Array) -> float:
        return -1 / min((ds / self.s).min(initial=-1), (dz / self.z).min(initial=-1))

    def pattern(self) -> tuple[Array, Array]:
        return np.arange(self.degree), np.arange(self.degree)

    def entries(self) -> Array:
        return self.ratio
