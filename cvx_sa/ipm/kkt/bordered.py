"""A dense semidefinite matrix with a border of constraint rows, regularised and factored."""

import numpy as np
from scipy.linalg import lapack

from cvx_sa.arrays import Array


class Bordered:
    """[M Bᵀ; B −diag(corner)], for data of order 1. Each diagonal entry of M grows by `shift` times itself
    and by `floor`. M is overwritten.
    """

    def __init__(self, M: Array, border: Array, corner: Array, shift: float, floor: float) -> None:
        self.n = n = len(M)
        diagonal = M.diagonal().copy()
        self.pivots = None
        if not len(corner):
            failed = True
            while failed and shift < 1e-3:
                M.flat[:: n + 1] = diagonal * (1 + shift) + floor
                self.factors, failed = lapack.dpotrf(M.T, lower=True, clean=False, overwrite_a=True)
                if failed:  # the other triangle is untouched
                    M, shift = np.tril(M) + np.tril(M).T, 30 * shift
        else:
            K = np.zeros((n + len(corner), n + len(corner)))
            K[:n, :n], K[n:, :n], K[:n, n:] = M, border, border.T
            large = np.maximum(diagonal, 1)
            schur = np.einsum("ij,ij,j->i", border, border, 1 / large)
            schur[schur == 0] = 1
            K.flat[:: len(K) + 1] = np.concatenate([diagonal * (1 + shift) + floor, -corner - floor * schur])
            # Pivoting compares entries, so first bring the large ones down to 1.
            self.balance = np.concatenate([large, schur + corner]) ** -0.5
            K *= self.balance
            K *= self.balance[:, None]
            self.factors, self.pivots, failed = lapack.dgetrf(K.T, overwrite_a=True)
        if failed:
            raise np.linalg.LinAlgError("the Newton matrix is singular or indefinite")

    def solve(self, top: Array, bottom: Array) -> tuple[Array, Array]:
        if self.pivots is None:
            return lapack.dpotrs(self.factors, top, lower=True)[0] if self.n else top, bottom
        both = lapack.dgetrs(self.factors, self.pivots, np.concatenate([top, bottom]) * self.balance)[0]
        both *= self.balance
        return both[: self.n], both[self.n :]
