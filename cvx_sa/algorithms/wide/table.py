"""A data matrix that multiplies in threads and gives up some of its columns, in the layout that it has."""

import copy
import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse as sp

from cvx_sa.algorithms.wide.correlations import MOST_COLUMNS, AllCorrelations, Correlations
from cvx_sa.arrays import Array, Matrix, dense, product
from cvx_sa.rows.access import CsrReader
from cvx_sa.rows.stored import Sums
from cvx_sa.rows.threads import Workers

BLOCK_ENTRIES = 2**19  # and half as many of a dense matrix, which are read twice
SAMPLE_ROWS = 500, 2000  # the least and the most, for correlations
FEW_SAMPLE_ROWS = 32
# With few columns, and this many rows for each, all pairs are correlated, on this many rows for each.
FEW_COLUMNS, TALL, PAIRED_ROWS = 1000, 150, 50
# The share of its entries that a table may copy. Dense data must not need much more memory than it has.
SPARSE_COLUMNS, SPARSE_ROWS, DENSE = 0.7, 0.3, 1 / 6
LONG_RUN = 256  # rows; a block of fewer from a matrix in Fortran order is slow to read

Rowwise = Callable[[slice], Array]  # gives some rows' part of an array of shape (scores, rows)
Sink = Callable[[Array, slice], None]  # takes such a part
Pull = tuple[Rowwise, bool]  # an adjoint's argument, and whether the matrix's entries are squared


class Table:
    """Blocks of lines that are near each other in memory: the rows, or the columns if `by_column`.

    The blocks depend on the data alone, so sums do not depend on the number of threads.
    """

    def __init__(self, blocks: list[Matrix], by_column: bool):
        self.blocks, self.by_column = blocks, by_column
        self.is_sparse = sp.issparse(blocks[0])
        self.entries = sum(block.size for block in blocks)
        self._ends = np.cumsum([0, *(block.shape[0] for block in blocks)])
        self._runs = list(itertools.starmap(slice, itertools.pairwise(self._ends.tolist())))
        self.shape = (int(self._ends[-1]), blocks[0].shape[1])[:: -1 if by_column else 1]
        self._held: tuple[Array, Table] | None = None
        self._correlations: tuple[Array, Correlations | AllCorrelations] | None = None

    @classmethod
    def of(cls, matrix: Matrix, scores: int = 1) -> "Table":
        """The blocks are small enough for this many scores a row."""
        if sp.issparse(matrix):
            by_column = matrix.format == "csc"
            lines = matrix.T if by_column else matrix.tocsr()
            reader, cuts = CsrReader(lines), _cuts(_line_sizes(lines), lines.shape[1], BLOCK_ENTRIES)
            return cls([_real(reader.slice(a, b)) for a, b in cuts], by_column)
        size, is_fortran = BLOCK_ENTRIES // 2, abs(matrix.strides[0]) < abs(matrix.strides[1])
        by_column = is_fortran and min(len(matrix), size / matrix.shape[1]) < LONG_RUN
        lines = matrix.T if by_column else matrix
        sizes = np.maximum(_line_sizes(lines), 8 * scores)
        return cls([lines[a:b] for a, b in _cuts(sizes, lines.shape[1], size)], by_column)

    @property
    def room(self) -> float:
        """The most entries that are worth a copy."""
        if self.is_sparse:
            return self.entries * (SPARSE_COLUMNS if self.by_column else SPARSE_ROWS)
        return self.entries * DENSE

    @functools.cached_property
    def off_centre(self) -> Array:
        """Each column's mean over its spread, if that is over 10. Ten equal digits make a constant."""
        count, pool, ratios = self.shape[0], Workers(), np.zeros(self.shape[1])
        full = np.flatnonzero(self._column_sizes == count)
        if not len(full):
            return ratios
        table = self._columns(full, pool) if self.is_sparse else self
        sample = dense(table._sample(min(count, FEW_SAMPLE_ROWS), pool))
        means, spreads = np.abs(sample.mean(axis=0)), sample.std(axis=0)
        is_far = (10 * spreads < means) & (means < 1e10 * spreads)
        ratios[full[is_far]] = means[is_far] / spreads[is_far]
        return ratios

    def times(self, vectors: Array, put: Sink, pool: Workers, squared: bool) -> None:
        """X @ v for each row v of `vectors`. `squared` squares the entries of X."""
        if self.by_column:
            put(self._across([(lambda lines: vectors[:, lines], squared)], pool)[0], slice(None))
        else:
            self._along(vectors, put, pool, squared)

    def adjoints(self, pulls: list[Pull], pool: Workers) -> Array:
        if not self.by_column:
            return self._across(pulls, pool)
        return np.array([self._gathered(part(slice(None)), pool, squared) for part, squared in pulls])

    def there_and_back(self, vectors: Array, turn: Callable[[Array, slice], Array], pool: Workers) -> Array:
        """adjoint(turn(times(vectors), rows)). A block of rows is used twice while it is in the cache."""
        if self.by_column:
            moves = self._across([(lambda lines: vectors[:, lines], False)], pool)[0]
            return self._gathered(turn(moves, slice(None)), pool, False)

        def share(k: int) -> Array:
            block = self._block(k, False)
            return product(block.T, turn(product(block, vectors.T).T, self._runs[k]).T)

        return pool.sum(share, range(len(self.blocks))).T

    def holding(self, columns: Array, pool: Workers) -> tuple[Array, "Table"]:
        """A table with these sorted columns and few others, and the columns that it has."""
        wanted = self._column_sizes[columns].sum()
        if wanted >= self.room:
            self._held = None
            return np.arange(self.shape[1]), self
        held = self._held
        if held and wanted >= held[1].entries / 2 and np.isin(columns, held[0], kind="table").all():
            return held
        self._held = held = None  # frees the last copy first
        self._held = columns, self._columns(columns, pool)
        return self._held

    def correlations(self, columns: Array, pool: Workers) -> tuple[Array, Correlations | AllCorrelations]:
        """Those of some sorted columns that include these, and which they are. They cost a few passes."""
        count, width = self.shape
        if self._correlations is None and count >= TALL * width and width <= FEW_COLUMNS:
            size = min(count, SAMPLE_ROWS[0] + width)
            starts = np.arange(PAIRED_ROWS * width // size + 1) % (count // size)
            pairs = AllCorrelations(lambda k: self._sample(size, Workers(), starts[k]), len(starts), pool)
            self._correlations = np.arange(width), pairs
        if self._correlations is None or not np.isin(columns, self._correlations[0], kind="table").all():
            kept, table = self.holding(columns, pool)
            self._correlations = None
            size = min(count, int(np.clip(count * min(50 / len(kept), 0.05), *SAMPLE_ROWS)))
            sample = table._sample(size, pool)
            if len(kept) > MOST_COLUMNS:
                kept, sample = columns, sample[:, np.searchsorted(kept, columns)]
            self._correlations = kept, Correlations(sample, pool)
        return self._correlations

    def rows(self, rows: Array, pool: Workers) -> "Table":
        return (self._places if self.by_column else self._lines)(rows, pool)

    def matrix(self) -> Matrix:
        lines = (
            sp.vstack(self.blocks, format="csr") if self.is_sparse else np.vstack(self.blocks, dtype=float)
        )
        return lines.T if self.by_column else lines

    def _columns(self, columns: Array, pool: Workers) -> "Table":
        return (self._lines if self.by_column else self._places)(columns, pool)

    def _sample(self, size: int, pool: Workers, start: int = 0) -> Matrix:
        return self.rows(start + np.arange(size) * self.shape[0] // size, pool).matrix()

    def _along(self, vectors: Array, put: Sink, pool: Workers, squared: bool) -> None:
        """Each line's inner product with each vector."""
        self._each(lambda k: put(product(self._block(k, squared), vectors.T).T, self._runs[k]), pool)

    def _gathered(self, vectors: Array, pool: Workers, squared: bool) -> Array:
        products = np.empty((len(vectors), self._ends[-1]))
        self._along(vectors, lambda own, lines: np.copyto(products[:, lines], own), pool, squared)
        return products

    def _across(self, pulls: list[Pull], pool: Workers) -> Array:
        """The sum of the lines, weighted by each vector of each pull."""

        def share(k: int) -> Sums:
            return Sums(
                product(self._block(k, squared).T, part(self._runs[k]).T).T for part, squared in pulls
            )

        return np.array(pool.sum(share, range(len(self.blocks))))

    def _block(self, k: int, squared: bool) -> Matrix:
        if self.is_sparse:
            block = self.blocks[k]
            return _squared(block) if squared else block
        block = np.asarray(self.blocks[k], dtype=float)
        return block * block if squared else block

    @functools.cached_property
    def _column_sizes(self) -> Array:
        if self.by_column:
            return np.concatenate([_line_sizes(block) for block in self.blocks])
        if self.is_sparse:
            return np.sum([np.bincount(b.indices, minlength=self.shape[1]) for b in self.blocks], axis=0)
        return np.full(self.shape[1], self.shape[0])

    def _lines(self, lines: Array, pool: Workers) -> "Table":
        pieces = np.split(lines, np.searchsorted(lines, self._ends[1:-1]))
        own = [piece - run.start for piece, run in zip(pieces, self._runs, strict=True)]
        sizes = [_line_sizes(block)[piece].sum() for block, piece in zip(self.blocks, own, strict=True)]
        return self._picked(lambda k: self.blocks[k][own[k]], np.array(sizes), self.blocks[0].shape[1], pool)

    def _places(self, places: Array, pool: Workers) -> "Table":
        def take(k: int) -> Matrix:
            block = self.blocks[k]  # `take` is faster, but first copies a block that is not in C order
            return (
                block[:, places] if self.is_sparse or not block.flags.c_contiguous else block.take(places, 1)
            )

        share = len(places) / self.shape[0]
        if not self.by_column:
            share = self._column_sizes[places].sum() / max(self.entries, 1)
        return self._picked(take, share * np.array([block.size for block in self.blocks]), len(places), pool)

    def _picked(self, take: Callable[[int], Matrix], sizes: Array, length: int, pool: Workers) -> "Table":
        """A piece of about this size from each block. Pieces too small to be worth a thread are joined."""
        cuts = _cuts(sizes, length, BLOCK_ENTRIES)
        if 3 * len(cuts) >= len(self.blocks):
            return Table(self._each(take, pool), self.by_column)
        stack = functools.partial(sp.vstack, format="csr") if self.is_sparse else np.vstack
        return Table(pool.map(lambda cut: stack([take(k) for k in range(*cut)]), cuts), self.by_column)

    def _each(self, function: Callable[[int], Any], pool: Workers) -> list[Any]:
        return pool.map(function, range(len(self.blocks)))


def _squared(block: Matrix) -> Matrix:
    squares = copy.copy(block)  # shares the indices
    squares.data = block.data**2
    return squares


def _real(block: Matrix) -> Matrix:
    """In float64 and without repeated entries. A block that needs either change is already a copy."""
    block.sum_duplicates()
    return block.astype(float, copy=False)


def _line_sizes(lines: Matrix) -> Array:
    return np.diff(lines.indptr) if sp.issparse(lines) else np.full(len(lines), lines.shape[1])


def _cuts(sizes: Array, length: int, size: float) -> list[tuple[int, int]]:
    """Runs of about this size. Each costs a vector of this length, so it should hold several times more."""
    ends = np.cumsum(sizes)
    total = ends[-1] if len(ends) else 0
    count = max(1, 2 * int(total / max(size, 8 * length) / 2 + 0.5))
    inner = np.searchsorted(ends, total * np.arange(1, count) / count, side="right")
    return list(itertools.pairwise([0, *np.unique(inner[inner > 0]).tolist(), len(sizes)]))
