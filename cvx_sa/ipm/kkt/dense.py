"""The Newton system for few unknowns: all but a few rows are eliminated into an n × n matrix."""

from functools import reduce
from operator import add

import numpy as np
import scipy.sparse as sp

from cvx_sa.arrays import Array, Matrix, dense, scale_rows, square
from cvx_sa.ipm.cones.base import Cone
from cvx_sa.ipm.form import Form
from cvx_sa.ipm.kkt.base import KKT
from cvx_sa.ipm.kkt.bordered import Bordered
from cvx_sa.ipm.point import Point
from cvx_sa.lazy import Lazy
from cvx_sa.rows.threads import current_workers

CHUNK_ENTRIES = 65_536  # a scaled chunk of rows stays in cache for its Gram product
THREADED_WORK = 2e7  # multiplications that repay waking the other threads


def gram(matrix: Matrix, weights: Array) -> Array:
    """matrixᵀ diag(weights) matrix."""
    if sp.issparse(matrix):
        return square(scale_rows(matrix, np.sqrt(weights)))
    (rows, columns), roots = matrix.shape, np.sqrt(weights)
    size = max(CHUNK_ENTRIES // max(columns, 1), min(columns, 512))  # enough to outweigh adding the results

    def of_chunk(start: int) -> Array:
        return square(matrix[start : start + size] * roots[start : start + size, None])

    starts = range(0, max(rows, 1), size)
    if rows * columns**2 < THREADED_WORK:
        return reduce(add, map(of_chunk, starts))
    return current_workers().sum(of_chunk, starts)


def _whitened(cone: Cone, columns: Array) -> Array:
    """A block at a time, since a cone makes several copies."""
    if columns.size <= CHUNK_ENTRIES:
        return cone.whiten(columns)
    return dense(Lazy(lambda some: cone.whiten(columns[some]), columns.shape))


def _add_at(M: Array, columns: Array, square: Array) -> None:
    """Adds to these rows and columns, which are usually consecutive."""
    if len(columns) and (np.diff(columns) == 1).all():
        span = slice(columns[0], columns[-1] + 1)
        M[span, span] += square
    else:
        np.add.at(M.reshape(-1), (columns[:, None] * len(M) + columns).ravel(), square.ravel())


class DenseKKT(KKT):
    """Equalities stay in the factored matrix, as do rows that hinges join, and inequalities of G if few.

    A weighted hinge has two rows, with scalings h1 and h2. With e = A dx − r1 + r2 and c = dz1 + dz2, which
    the equation for t gives, they and t reduce to one row of weight d = 1/(h1 + h2):

        dz1 = d·e + d·h2·c,    dz2 = −d·e + d·h1·c,    dt = d·h2·(e − h1·c) − r2
    """

    shift, careful = 1e-13, False

    def __init__(self, form: Form) -> None:
        self.form = form
        cones = form.cones
        inequalities = np.arange(cones.linear.start, form.G_rows.stop)
        if len(inequalities) > max(form.n // 2, 40):
            inequalities = np.unique([row for row, _, _ in form.joins]).astype(int)
        self.kept = np.concatenate([np.arange(cones.zero), inequalities])
        self.joins = [(int(np.searchsorted(self.kept, row)), span, w) for row, span, w in form.joins]
        self.hinge_blocks = [block for block in form.blocks if block.rows is not form.G_rows]

    def factor(self, point: Point) -> None:
        form, cones, n = self.form, self.form.cones, self.form.n
        self.h = h = np.concatenate([np.zeros(cones.linear.start), cones.orthant.ratio])
        self.h1, h2 = h[form.soft_rows], h[form.t_rows]
        self.d = d = h[: form.t_rows.start].copy()
        d[form.soft_rows] += h2
        np.reciprocal(d, out=d)
        d[: cones.linear.start] = d[self.kept] = 0
        self.share1, self.share2 = d[form.soft_rows] * h2, d[form.soft_rows] * self.h1

        for old in "factors", "whitened":  # they would double the memory
            vars(self).pop(old, None)
        M = np.zeros((n, n)) if form.P is None else form.P.copy()
        M.flat[:: n + 1] += np.bincount(form.picks, d[form.pick_rows], n)
        for block in self.hinge_blocks:
            _add_at(M, block.columns, gram(block.matrix, d[block.rows]))
        rows = slice(cones.linear.start, form.G_rows.stop)
        if d[rows].any():
            M += gram(form.G[rows], d[rows])
        self.whitened = [_whitened(cone, form.G[rows].T) for cone, rows in cones.curved]
        for whitened in self.whitened:
            M += whitened @ whitened.T
        border, corner = form.G[self.kept], h[self.kept]
        for place, span, weights in self.joins:
            z = np.zeros(len(d))
            z[form.soft_rows][span] = weights * self.share1[span]
            border[place] += form.live_transposed(z)
            corner[place] += (weights * self.h1[span]) @ z[form.soft_rows][span]
        self.factors = Bordered(M, border, corner, self.shift / 10, self.shift)

    def solve(self, rx: Array, rz: Array) -> tuple[Array, Array, Array]:
        form, n, curved = self.form, self.form.n, self.form.cones.curved
        soft, live = form.soft_rows, slice(form.t_rows.start)
        rt, r2 = rx[n:], rz[form.t_rows]
        r = rz[live].copy()
        r[soft] -= r2
        pull = self.share1 * rt
        y = self.d * r
        y[soft] += pull
        top, bottom = rx[:n] + form.live_transposed(y), rz[self.kept]
        white = [cone.whiten(rz[rows]) for cone, rows in curved]
        for whitened, v in zip(self.whitened, white, strict=True):
            top += whitened @ v
        for place, span, weights in self.joins:
            bottom[place] += weights @ (self.share1 * r[soft] - self.h1 * pull + r2)[span]

        dx, kept = self.factors.solve(top, bottom)

        dz = form.live(dx)
        e = dz[live] - r
        np.multiply(self.d, e, out=dz[live])
        dz[self.kept] = kept
        c = -rt
        for place, span, weights in self.joins:
            c[span] += weights * kept[place]
        np.subtract(self.share2 * c, dz[soft], out=dz[form.t_rows])
        dz[soft] += self.share1 * c
        dt = self.share1 * (e[soft] - self.h1 * c) - r2
        scaled = self.h * dz
        for (cone, rows), whitened, v in zip(curved, self.whitened, white, strict=True):
            dz[rows], scaled[rows] = cone.unwhiten(dx @ whitened - v), e[rows]
        return np.concatenate([dx, dt]), dz, scaled
