"""The Newton matrix itself, formed and factored, and what that costs."""

import functools
import math

import numpy as np
import scipy.linalg
import scipy.sparse as sp

from cvx_sa.algorithms.wide.bend import Bend
from cvx_sa.algorithms.wide.outline import Operator
from cvx_sa.arrays import Array, Matrix, dense, scale_rows, square
from cvx_sa.rows.threads import Workers

LARGEST_FACTOR = 4000  # the order of a dense matrix that may be formed
LARGEST_ROOT = 2**28  # entries
SLAB_ENTRIES = 2**19
JITTER = 1e-11  # of the diagonal, so that a singular matrix has a factor
# Costs, in multiplications inside a dense matrix product. The first two are for an entry of one product.
DENSE, SPARSE, SCATTERED, CALL = 15, 50, 150, 3e6


def factor_price(bends: list[Bend]) -> float:
    """In products with the Newton matrix. The largest bend comes first."""
    if not bends:
        return np.inf
    size, rows, is_sparse = bends[0].design.size, _rows(bends), bends[0].design.is_sparse
    order, longer = sorted((size, rows))
    stored = sum(bend.design.entries * bend.design.shape[0] for bend in bends) if is_sparse else size * rows
    if order > LARGEST_FACTOR or (stored > LARGEST_ROOT and (is_sparse or size > rows)):
        return np.inf
    forming = SCATTERED * stored**2 / longer if is_sparse else longer * order**2 / 2
    product = (SPARSE if is_sparse else DENSE) * sum(bend.design.entries for bend in bends) + CALL
    return (forming + order**3 / 3 + 2 * SCATTERED * stored) / product


class Factor:
    """Σ bends = RᵀR, plus P, inverted through the shorter side of the root R."""

    def __init__(self, bends: list[Bend], P: sp.csr_array, diagonal: Array, unknowns: Array, pool: Workers):
        self.unknowns, self._bends, self._P, self._pool = unknowns, bends, P, pool
        self._jitter = JITTER * diagonal
        self._last: tuple[Array, Operator] | None = None

    def covers(self, unknowns: Array) -> bool:
        return bool(np.isin(unknowns, self.unknowns, kind="table").all())

    def inverse(self, unknowns: Array, extra: Array) -> Operator:
        """On some of its unknowns, with diag(extra) added; or with the last `extra`, if they are the same."""
        if self._last is None or not np.array_equal(self._last[0], unknowns):
            self._last = unknowns, self._factor(np.searchsorted(self.unknowns, unknowns), extra)
        return self._last[1]

    def _factor(self, own: Array, extra: Array) -> Operator:
        extra = extra + self._jitter[own]
        if len(self.unknowns) <= _rows(self._bends):
            return _cholesky(self._gram.take(own, axis=0).take(own, axis=1), extra)
        root = self._root if len(own) == len(self.unknowns) else self._root[:, own]
        if len(own) <= root.shape[0]:
            return _cholesky(self._square(root) + dense(self._P[own][:, own]), extra)
        extra = extra + self._P.diagonal()[own]
        outer = self._square(scale_rows(root.T, extra**-0.5))
        inner = _cholesky(outer, 1 + 1e-14 * outer.diagonal())
        return lambda right: (right - root.T @ inner(root @ (right / extra))) / extra

    @functools.cached_property
    def _root(self) -> Matrix:
        pieces = [bend.design.matrix(factors) for bend in self._bends for factors in bend.roots()]
        if self._bends[0].design.is_sparse:
            return sp.vstack(list(map(sp.csr_array, pieces)), format="csr")
        return pieces[0] if len(pieces) == 1 else np.vstack(list(map(dense, pieces)))

    @functools.cached_property
    def _gram(self) -> Array:
        """A slab of rows at a time, since the root is as large as the data."""

        def share(piece: tuple[Bend, slice]) -> Array:
            bend = piece[0].on_rows(np.arange(piece[1].start, piece[1].stop))
            return functools.reduce(np.add, (square(bend.design.matrix(factors)) for factors in bend.roots()))

        pieces = [
            (bend, rows)
            for bend in self._bends
            for rows in _slabs(bend.design.shape[1], len(self.unknowns), bend.design.is_sparse)
        ]
        return self._pool.sum(share, pieces) + self._P

    def _square(self, tall: Matrix) -> Array:
        return self._pool.sum(
            lambda rows: square(tall[rows]), _slabs(tall.shape[0], tall.shape[1], sp.issparse(tall))
        )


def _rows(bends: list[Bend]) -> int:
    return sum(math.prod(bend.design.shape) for bend in bends)


def _slabs(count: int, width: int, is_sparse: bool) -> list[slice]:
    """An even number, to share among threads, unless one is small."""
    pairs = 1 if is_sparse else -(-count // max(2 * width, 2 * SLAB_ENTRIES // width))
    slabs = 2 * pairs if count * width > SLAB_ENTRIES // 2 else 1
    return [slice(count * k // slabs, count * (k + 1) // slabs) for k in range(slabs)]


def _cholesky(matrix: Array, diagonal: Array) -> Operator:
    matrix[np.diag_indices_from(matrix)] += diagonal
    lower = scipy.linalg.cho_factor(matrix.T, lower=True, overwrite_a=True, check_finite=False)[0]
    solve = functools.partial(scipy.linalg.blas.dtrsv, lower, lower=True)  # cho_solve is slow on one vector
    return lambda right: solve(solve(right), trans=1)
