"""The Newton system for a few shared unknowns, and many that each belong to a few rows, as maxima give.

With the rows eliminated, the matrix is diagonal in the `own` unknowns. Let `means` hold the weighted mean of
each one's rows. In the unknowns own + means·shared it is block diagonal, and its dense block is the Gram
matrix of the rows less their means, in which nothing large cancels.
"""

import numpy as np
import scipy.sparse as sp

from cvx_sa.arrays import Array, Matrix, dense, scale_rows
from cvx_sa.ipm.form import Form
from cvx_sa.ipm.kkt.base import KKT
from cvx_sa.ipm.kkt.bordered import Bordered
from cvx_sa.ipm.kkt.dense import gram
from cvx_sa.ipm.point import Point

LONG = 100  # an unknown in more rows than this is shared
MOST_SHARED, MOST_KEPT = 1000, 100
DENSE_SPEED = 50  # multiplications in a Gram matrix, in the time of one in a sparse factorisation


class _Centred:
    """The shared columns less the means, made dense a block of rows at a time."""

    def __init__(self, shared: Matrix, own: Matrix, means: Array) -> None:
        self.shared, self.own, self.means, self.shape = shared, own, means, shared.shape

    def __getitem__(self, rows: slice | Array) -> Array:
        return self.shared[rows].toarray() - self.own[rows] @ self.means


class ArrowKKT(KKT):
    """Equalities stay in the factored matrix, as do rows with several own unknowns."""

    shift, careful = 1e-13, False

    @classmethod
    def of(cls, form: Form) -> "ArrowKKT | None":
        """None if the program has another shape."""
        if form.cones.curved or len(form.program.h) <= form.n:
            return None
        A = sp.csr_array(form.assemble())
        is_shared = np.bincount(A.indices, minlength=A.shape[1]) > LONG
        if form.P is not None:
            is_shared[: form.n] |= form.P.count_nonzero(axis=1) > 0
        is_shared[A[: form.cones.zero].indices] = True
        if not 0 < (shared := int(is_shared.sum())) <= MOST_SHARED:
            return None
        own = A[:, ~is_shared].astype(bool)
        kept = np.flatnonzero((np.diff(own.indptr) > 1) | (np.arange(A.shape[0]) < form.cones.zero))
        is_arrow = len(kept) <= MOST_KEPT and own[kept].sum(axis=0).max(initial=0) <= 1
        sparse_work = (np.minimum(np.diff(A.indptr) @ own, shared) ** 2.0).sum()
        is_faster = A.shape[0] * shared**2 < DENSE_SPEED * sparse_work
        return cls(form, A, is_shared, kept) if is_arrow and is_faster else None

    def __init__(self, form: Form, A: sp.csr_array, is_shared: Array, kept: Array) -> None:
        self.form, self.is_shared, self.kept = form, is_shared, kept
        self.shared, self.own = A[:, is_shared], A[:, ~is_shared]
        self.kept_own, curved = self.own[kept], np.flatnonzero(is_shared[: form.n])
        self.P = np.zeros((self.shared.shape[1],) * 2)
        if form.P is not None:
            self.P[: len(curved), : len(curved)] = dense(form.P[curved][:, curved])

    def factor(self, point: Point) -> None:
        own, shared, cones = self.own, self.shared, self.form.cones
        self.h = np.concatenate([np.zeros(cones.zero), cones.orthant.ratio])
        self.d = d = 1 / self.h
        d[self.kept] = 0
        self.diagonal = d @ own**2 + self.shift
        self.means = dense(scale_rows(own, d).T.tocsr() @ shared) / self.diagonal[:, None]
        centred = _Centred(shared, own, self.means)
        corner = self.h[self.kept] + self.kept_own**2 @ (1 / self.diagonal)
        M = self.P + gram(centred, d)
        self.factors = Bordered(M, centred[self.kept], corner, self.shift / 10, self.shift)

    def solve(self, rx: Array, rz: Array) -> tuple[Array, Array, Array]:
        y, dx = self.d * rz, np.empty(len(rx))
        pull = rx[~self.is_shared] + y @ self.own
        top = rx[self.is_shared] + y @ self.shared - pull @ self.means
        shared, kept = self.factors.solve(top, rz[self.kept] - self.kept_own @ (pull / self.diagonal))
        own = (pull - kept @ self.kept_own) / self.diagonal - self.means @ shared
        dx[self.is_shared], dx[~self.is_shared] = shared, own
        dz = self.d * (self.shared @ shared + self.own @ own - rz)
        dz[self.kept] = kept
        return dx, dz, self.h * dz
