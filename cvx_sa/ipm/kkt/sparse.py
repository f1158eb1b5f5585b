"""The Newton system for many unknowns: a sparse LDLᵀ factorisation of the whole quasi-definite matrix.

The fill-reducing order eliminates bounds and hinges first, as the dense system does by hand.
"""

import numpy as np
import qdldl
import scipy.sparse as sp

from cvx_sa.arrays import Array
from cvx_sa.ipm.form import Form
from cvx_sa.ipm.kkt.base import KKT, refine
from cvx_sa.ipm.point import Point

SHIFT = 1e-8
SHIFTS = 1e-14, 1e-5
GOOD = 1e-8  # a larger error sends the shift looking for a better value


class SparseKKT(KKT):
    def __init__(self, form: Form) -> None:
        self.form, self.shift = form, SHIFT
        self.A = form.assemble()
        m, n = self.A.shape
        P = sp.triu(sp.coo_array((n, n)) if form.P is None else form.P, format="coo")
        rows, columns, signs = [P.row, self.A.col], [P.col, n + self.A.row], [np.ones(n), -np.ones(m)]
        size = n + m
        for cone, span in form.cones.parts:
            lifted = len(cone.lifted_signs)
            places = np.r_[n + span.start : n + span.stop, size : size + lifted]
            i, j = cone.pattern()
            rows.append(places[i])
            columns.append(places[j])
            signs.append(cone.lifted_signs)
            size += lifted
        self.signs, self.fixed = np.concatenate(signs), np.concatenate([P.data, self.A.data])
        i, j = np.concatenate([*rows, np.arange(size)]), np.concatenate([*columns, np.arange(size)])
        keys, self.slots = np.unique(j * size + i, return_inverse=True)
        starts = np.searchsorted(keys, size * np.arange(size + 1))
        self.upper = sp.csc_array((np.zeros(len(keys)), keys % size, starts), shape=(size, size))
        self.A, self.At = self.A.tocsr(), self.A.T.tocsr()
        self.padding = np.zeros(size - n - m)
        self.factors: qdldl.Solver | None = None

    def factor(self, point: Point) -> None:
        x, z = point.x, point.z
        self.scales = np.concatenate([point.column_scales, point.row_scales + np.abs(point.s)])
        # A shift turns x into units of z, or z into units of x.
        ratio = np.clip((np.abs(z).mean() / np.abs(x).mean()), 1e-6, 1e6) if x.any() and z.any() else 1.0
        self.shifts = np.r_[np.full(len(x), ratio), np.full(len(z), -1 / ratio), self.padding]
        self.values = np.concatenate([self.fixed, *(-cone.entries() for cone, _ in self.form.cones.parts)])
        self._factor(self.shift)
        self.tuned = False

    def _factor(self, shift: float) -> None:
        self.upper.data = np.bincount(self.slots, np.concatenate([self.values, shift * self.shifts]))
        self.upper.data[self.upper.indptr[1:] - 1] *= 1 + 1e-15
        if self.factors is None:
            self.factors = qdldl.Solver(self.upper, upper=True)
        else:
            self.factors.update(self.upper, upper=True)

    def _backsolve(self, rhs: Array) -> Array:
        assert self.factors is not None
        return self.factors.solve(np.concatenate([rhs, self.padding]))[: len(rhs)]

    def _multiply(self, v: Array) -> Array:
        dx, dz = v[: len(self.form.q)], v[len(self.form.q) :]
        return np.concatenate(
            [self.form.curvature(dx) + self.At @ dz, self.A @ dx - self.form.cones.hessian(dz)]
        )

    def _refined(self, rhs: Array) -> tuple[Array, float]:
        return refine(self._backsolve, self._multiply, rhs, self._backsolve(rhs), self.scales)

    def solve(self, rx: Array, rz: Array) -> tuple[Array, Array, Array]:
        rhs = np.concatenate([rx, rz])
        solution, error = self._refined(rhs)
        if error > GOOD and not self.tuned:
            # Without pivoting a small shift is unstable, and a large one is hard to refine away: try both.
            self.tuned, trials = True, {self.shift: (solution, error)}
            for shift in np.clip([self.shift * 100, self.shift / 100], *SHIFTS):
                self._factor(shift)
                trials[shift] = self._refined(rhs)
            self.shift = min(trials, key=lambda shift: trials[shift][1])
            solution = trials[self.shift][0]
            self._factor(self.shift)
        dz = solution[len(rx) :]
        return solution[: len(rx)], dz, self.form.cones.hessian(dz)
