"""The linear map from the unknowns to a term's scores, which is never assembled to be applied."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.sparse as sp

from cvx_sa.algorithms.wide.table import Table
from cvx_sa.arrays import Array, Matrix, dense, scale_rows
from cvx_sa.rows.threads import Workers


@dataclass(frozen=True)
class Strip:
    """Adds scale·(table @ c) to some scores. `coefficients @ x` is each score's c in turn."""

    table: Table
    coefficients: sp.csc_array
    scale: Any  # a number, (rows,) or (scores, rows)
    scores: tuple[int, ...]

    def factors(self, squared: bool) -> tuple[Matrix, Any]:
        return (self.coefficients.power(2), self.scale**2) if squared else (self.coefficients, self.scale)

    def on_unknowns(self, unknowns: Array, pool: Workers) -> "Strip":
        coefficients, width = self.coefficients[:, unknowns], self.table.shape[1]
        score, column = np.divmod(coefficients.indices, width)
        if not len(column):  # and the table keeps the columns that it holds
            return replace(self, coefficients=coefficients)
        kept, table = self.table.holding(np.flatnonzero(np.bincount(column, minlength=width)), pool)
        places = score * len(kept) + np.searchsorted(kept, column)
        shape = len(self.scores) * len(kept), len(unknowns)
        coefficients = sp.csc_array((coefficients.data, places, coefficients.indptr), shape)
        return replace(self, table=table, coefficients=coefficients)

    def on_rows(self, rows: Array, pool: Workers) -> "Strip":
        return replace(self, table=self.table.rows(rows, pool), scale=self.scale_at(rows))

    def scale_at(self, rows: Array | slice) -> Any:
        return self.scale if np.ndim(self.scale) == 0 else self.scale[..., rows]


@dataclass(frozen=True)
class Design:
    """Scores have the shape (scores, rows), also when there is one a row. The largest strip is first."""

    strips: tuple[Strip, ...]
    shape: tuple[int, int]
    size: int  # of x
    pool: Workers

    @property
    def entries(self) -> int:
        return sum(strip.table.entries * len(strip.scores) for strip in self.strips)

    @property
    def is_sparse(self) -> bool:
        return not self.strips or self.strips[0].table.is_sparse

    @property
    def signs(self) -> Array:
        """The signs that the largest table's rows are multiplied by."""
        signs = np.ones(self.shape)
        signs[self._places(self.strips[0])] = np.sign(self.strips[0].scale)
        return signs

    @functools.cached_property
    def places(self) -> tuple[Array, Array, Array]:
        """For each unknown that is a multiple of one coefficient, its score, its column and the multiple.

        Columns are counted through all strips. The other unknowns have the score and column −1.
        """
        score, column, value = np.full(self.size, -1), np.full(self.size, -1), np.zeros(self.size)
        single, start = np.sum([np.diff(strip.coefficients.indptr) for strip in self.strips], axis=0) == 1, 0
        for strip in self.strips:
            entries, width = strip.coefficients.tocoo(), strip.table.shape[1]
            plain = single[entries.col] & (np.bincount(entries.row)[entries.row] == 1)
            own, (line, place) = entries.col[plain], np.divmod(entries.row[plain], width)
            score[own], column[own], value[own] = (
                np.take(strip.scores, line),
                start + place,
                entries.data[plain],
            )
            start += width
        return score, column, value

    @property
    def grid(self) -> Array | None:
        """The unknowns by score and column, if the scores differ in nothing but their own unknowns."""
        score, column, value = self.places
        columns, place = np.unique(column, return_inverse=True)
        shape = self.shape[0], len(columns)
        if columns[0] < 0 or np.prod(shape) != self.size or any(np.ndim(s.scale) == 2 for s in self.strips):
            return None
        grid = np.empty(shape, dtype=np.intp)
        grid[score, place] = np.arange(self.size)
        return None if np.ptp(value[grid], axis=0).any() else grid

    def times(self, x: Array, squared: bool = False) -> Array:
        """`squared` squares each entry, if no two entries of a row share an unknown."""
        z = np.zeros(self.shape)
        for strip in self.strips:
            coefficients, scale = strip.factors(squared)
            moves = strip.table.times((coefficients @ x).reshape(len(strip.scores), -1), self.pool, squared)
            z[self._places(strip)] += scale * moves
        return z

    def adjoint(self, slopes: Array, squared: bool = False) -> Array:
        total = np.zeros(self.size)
        for strip in self.strips:
            coefficients, scale = strip.factors(squared)
            total += (
                coefficients.T
                @ strip.table.adjoint(scale * slopes[self._places(strip)], self.pool, squared).ravel()
            )
        return total

    def there_and_back(self, x: Array, turn: Callable[[Array, slice], Array]) -> Array:
        """adjoint(turn(times(x), rows)), for a `turn` that treats each row by itself."""
        main, others = self.strips[0], replace(self, strips=self.strips[1:])
        z, places = others.times(x), self._places(main)

        def turn_main(moves: Array, rows: slice) -> Array:
            scale = main.scale_at(rows)
            z[places, rows] += scale * moves
            z[:, rows] = turn(z[:, rows], rows)
            return scale * z[places, rows]

        vectors = (main.coefficients @ x).reshape(len(main.scores), -1)
        pulls = main.table.there_and_back(vectors, turn_main, self.pool)
        return main.coefficients.T @ pulls.ravel() + others.adjoint(z)

    def on_unknowns(self, unknowns: Array) -> "Design":
        if len(unknowns) == self.size:
            return self
        strips = (strip.on_unknowns(unknowns, self.pool) for strip in self.strips)
        return replace(self, strips=tuple(s for s in strips if s.coefficients.nnz), size=len(unknowns))

    def on_rows(self, rows: Array) -> "Design":
        strips = tuple(strip.on_rows(rows, self.pool) for strip in self.strips)
        return replace(self, strips=strips, shape=(self.shape[0], len(rows)))

    def matrix(self, factors: Array) -> Matrix:
        """Row i is the gradient in x of Σ_k factors[k, i]·z[k, i]."""
        layout = sp.csr_array if self.is_sparse else dense
        stack = functools.partial(sp.hstack, format="csr") if self.is_sparse else np.hstack
        blocks = []
        for strip in self.strips:
            data = layout(strip.table.matrix())
            blocks += [scale_rows(data, own) for own in strip.scale * factors[self._places(strip)]]
        coefficients = sp.vstack([strip.coefficients for strip in self.strips], format="csc")
        whole = blocks[0] if len(blocks) == 1 else stack(blocks)
        if self.is_sparse or (np.diff(coefficients.indptr) > 1).any():
            return whole @ coefficients
        # Usually each unknown is one coefficient, and picking columns is far quicker than the product.
        places, values = np.zeros(self.size, dtype=np.intp), np.zeros(self.size)
        used = np.diff(coefficients.indptr) == 1
        places[used], values[used] = coefficients.indices, coefficients.data
        picked = whole.take(places, axis=1) if whole.flags.c_contiguous else whole[:, places]
        return np.multiply(picked, values, out=picked)

    def _places(self, strip: Strip) -> Any:
        return slice(None) if strip.scores == tuple(range(self.shape[0])) else list(strip.scores)
