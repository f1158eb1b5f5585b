"""Semidefinite cones of one order, with the Nesterov-Todd scaling."""

import numpy as np

from cvx_sa.arrays import Array
from cvx_sa.ipm.cones.base import Cone, block_pattern


class Semidefinite(Cone):
    """W z = RᵀZR, with R such that RᵀZR = R⁻¹SR⁻ᵀ = diag(spectrum)."""

    def __init__(self, order: int, count: int) -> None:
        self.columns, self.rows = np.tril_indices(order)
        self.factors = np.where(self.rows == self.columns, 1, np.sqrt(2))
        self.place = np.empty((order, order), dtype=int)
        self.place[self.rows, self.columns] = self.place[self.columns, self.rows] = range(len(self.rows))
        self.sizes = np.full(count, len(self.rows))
        self.degree = order * count
        self.unit = np.tile(self.rows == self.columns, count).astype(float)

    def _matrices(self, v: Array) -> Array:
        return (v.reshape(*v.shape[:-1], len(self.sizes), -1) / self.factors)[..., self.place]

    def _vector(self, matrices: Array) -> Array:
        return (matrices[..., self.rows, self.columns] * self.factors).reshape(*matrices.shape[:-3], -1)

    def _congruence(self, T: Array, v: Array) -> Array:
        return T @ self._matrices(v) @ T.mT

    def excess(self, s: Array) -> Array:
        return np.maximum(-np.linalg.eigvalsh(self._matrices(s))[:, 0], 0)

    def normal(self, s: Array) -> Array:
        lowest = np.linalg.eigh(self._matrices(s))[1][..., :1]
        return self._vector(lowest @ lowest.mT)

    def update(self, s: Array, z: Array) -> None:
        s_root, z_root = np.linalg.cholesky(self._matrices(s)), np.linalg.cholesky(self._matrices(z))
        U, self.spectrum, Vt = np.linalg.svd(z_root.mT @ s_root)
        self.shrink = self.spectrum[:, None, :] ** -0.5
        self.s, self.R, self.R_inverse = s, s_root @ Vt.mT * self.shrink, (z_root @ U * self.shrink).mT

    def hessian(self, v: Array) -> Array:
        return self._vector(self.R @ self._congruence(self.R.mT, v) @ self.R.mT)

    def whiten(self, v: Array) -> Array:
        return self._vector(self._congruence(self.R_inverse, v))

    def unwhiten(self, v: Array) -> Array:
        return self._vector(self._congruence(self.R_inverse.mT, v))

    def target(self, mu: float, ds: Array, dz: Array) -> Array:
        product = self._congruence(self.R_inverse, ds) @ self._congruence(self.R.mT, dz)
        product = product + product.mT - 2 * mu * np.eye(len(self.place))
        quotient = product / (self.spectrum[:, :, None] + self.spectrum[:, None, :])
        return self.s + self._vector(self.R @ quotient @ self.R.mT)

    def max_step(self, ds: Array, dz: Array) -> float:
        steps = np.stack([self._congruence(self.R_inverse, ds), self._congruence(self.R.mT, dz)])
        return -1 / np.linalg.eigvalsh(steps * self.shrink * self.shrink.mT).min(initial=-1)

    def pattern(self) -> tuple[Array, Array]:
        return block_pattern(len(self.sizes), len(self.rows))

    def entries(self) -> Array:
        T = self.R @ self.R.mT
        a, b = np.triu_indices(len(self.rows))
        i, j, k, m = self.rows[a], self.columns[a], self.rows[b], self.columns[b]
        products = T[:, i, k] * T[:, j, m] + T[:, i, m] * T[:, j, k]
        return (products * self.factors[a] * self.factors[b] / 2).ravel()
