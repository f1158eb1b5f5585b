"""The Newton system for many unknowns: a sparse LDLᵀ factorisation of the whole quasi-definite matrix.

The fill-reducing order eliminates bounds and hinges first, as the dense system does by hand.
"""

import numpy as np
import qdldl
import scipy.sparse as sp

from cvx_sa.arrays import Array
from cvx_sa.ipm.form import Form
from cvx_sa.ipm.kkt.base import KKT
from cvx_sa.ipm.point import Point


class SparseKKT(KKT):
    shift, careful = 1e-8, True

    def __init__(self, form: Form) -> None:
        self.form, A = form, form.assemble()
        m, n = A.shape
        P = sp.triu(sp.coo_array((n, n)) if form.P is None else form.P, format="coo")
        rows, columns, size = [P.row, A.col], [P.col, n + A.row], n + m
        for cone, span in form.cones.parts:
            places = np.r_[n + span.start : n + span.stop, size : size + cone.lifted]
            i, j = cone.pattern()
            rows.append(places[i])
            columns.append(places[j])
            size += cone.lifted
        self.fixed, self.padding = np.concatenate([P.data, A.data]), np.zeros(size - n - m)
        i, j = np.concatenate([*rows, np.arange(size)]), np.concatenate([*columns, np.arange(size)])
        keys, self.slots = np.unique(j * size + i, return_inverse=True)
        starts = np.searchsorted(keys, size * np.arange(size + 1))
        # The identity, stored in the full pattern, fixes the ordering and cannot meet a zero pivot.
        identity = (keys % (size + 1) == 0).astype(float)
        self.upper = sp.csc_array((identity, keys % size, starts), shape=(size, size))
        self.factors = qdldl.Solver(self.upper, upper=True)

    def other_shifts(self) -> list[float]:
        # Without pivoting a small shift is unstable, and a large one is hard to refine away.
        return [shift for shift in (self.shift * 100, self.shift / 100) if 1e-15 < shift < 1e-5]

    def factor(self, point: Point) -> None:
        x, z = np.abs(point.x), np.abs(point.z)
        # A shift turns x into units of z, or z into units of x.
        ratio = np.clip(z.mean() / x.mean(), 1e-6, 1e6) if x.any() and z.any() else 1.0
        shifts = self.shift * np.r_[np.full(len(x), ratio), np.full(len(z), -1 / ratio), self.padding]
        scaling = [-cone.entries() for cone, _ in self.form.cones.parts]
        self.upper.data = np.bincount(self.slots, np.concatenate([self.fixed, *scaling, shifts]))
        self.upper.data[self.upper.indptr[1:] - 1] *= 1 + 1e-15  # rounding would swallow the shift
        self.factors.update(self.upper, upper=True)

    def solve(self, rx: Array, rz: Array) -> tuple[Array, Array, Array]:
        solution = self.factors.solve(np.concatenate([rx, rz, self.padding]))
        dz = solution[len(rx) : len(rx) + len(rz)]
        return solution[: len(rx)], dz, self.form.cones.hessian(dz)
