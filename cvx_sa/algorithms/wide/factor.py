"""The Newton matrix itself, formed and factored, and what that costs."""

import functools
import math
from collections.abc import Iterable, Iterator

import numpy as np
import scipy.sparse as sp

from cvx_sa.algorithms.wide.bend import Bend
from cvx_sa.algorithms.wide.correlations import Operator, cholesky
from cvx_sa.arrays import Array, Matrix, dense, scale_rows
from cvx_sa.rows.threads import Workers

LARGEST_FACTOR = 4000  # the order of a dense matrix that may be formed
LARGEST_ROOT = 2**28  # entries
SLAB, PANEL = 512, 128  # rows of a dense root, and of its square, that are worked on at a time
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
            self._last = None  # frees it first
            self._last = unknowns, self._factor(np.searchsorted(self.unknowns, unknowns), extra)
        return self._last[1]

    def _factor(self, own: Array, extra: Array) -> Operator:
        extra = extra + self._jitter[own]
        if len(self.unknowns) <= _rows(self._bends):
            return cholesky(self._gram[np.ix_(own, own)], extra)
        root = self._root if len(own) == len(self.unknowns) else self._root[:, own]
        if len(own) <= root.shape[0]:
            return cholesky(self._add_squares([root], dense(self._P[own][:, own])), extra)
        extra = extra + self._P.diagonal()[own]
        slabs = (scale_rows(root.T[run], extra[run] ** -0.5) for run in _runs(len(own), sp.issparse(root)))
        outer = self._add_squares(slabs, np.zeros((root.shape[0], root.shape[0])))
        inner = cholesky(outer, 1 + 1e-14 * outer.diagonal())
        return lambda right: (right - root.T @ inner(root @ (right / extra))) / extra

    @functools.cached_property
    def _root(self) -> Matrix:
        if self._bends[0].design.is_sparse:
            return sp.vstack(list(map(sp.csr_array, self._slabs())), format="csr")
        return np.vstack(list(map(dense, self._slabs())))

    @functools.cached_property
    def _gram(self) -> Array:
        return self._add_squares(self._slabs(), dense(self._P))

    def _slabs(self) -> Iterator[Matrix]:
        """The root's rows, some at a time, since it is as large as the data."""
        for bend in self._bends:
            for run in _runs(bend.design.shape[1], bend.design.is_sparse):
                own = bend.on_rows(np.arange(run.start, run.stop))
                yield from map(own.design.matrix, own.roots())

    def _add_squares(self, slabs: Iterable[Matrix], total: Array) -> Array:
        """To the upper triangle. Threads share out its rows, so that there is one such matrix."""

        def add(slab: Matrix, start: int) -> None:
            total[start : start + PANEL, start:] += dense(slab[:, start : start + PANEL].T @ slab[:, start:])

        for slab in slabs:
            self._pool.map(functools.partial(add, slab), range(0, len(total), PANEL))
        return total


def _rows(bends: list[Bend]) -> int:
    return sum(math.prod(bend.design.shape) for bend in bends)


def _runs(count: int, is_sparse: bool) -> list[slice]:
    size = count if is_sparse else SLAB
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]
