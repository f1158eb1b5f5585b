"""The linear map from the unknowns to a term's scores, which is never assembled to be applied."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.sparse as sp

from cvx_sa.algorithms.wide.table import Pull, Rowwise, Table
from cvx_sa.arrays import Array, Matrix, dense, scale_rows
from cvx_sa.rows.threads import Workers

BAND_ENTRIES = 2**14  # of scores


@dataclass(frozen=True)
class Strip:
    """Adds scale·(table @ c) to some scores. `coefficients @ x` is each score's c in turn."""

    table: Table
    coefficients: sp.csc_array
    scale: Any  # a number, (rows,) or (scores, rows)
    scores: tuple[int, ...]

    def vectors(self, x: Array, squared: bool = False) -> Array:
        """Each score's c."""
        return (self._coefficients(squared) @ x).reshape(len(self.scores), -1)

    def add(self, x: Array, z: Array, pool: Workers, squared: bool) -> None:
        def put(moves: Array, rows: slice) -> None:
            z[self.places, rows] += self.scaled(moves, rows, squared)

        self.table.times(self.vectors(x, squared), put, pool, squared)

    def adjoints(self, pulls: list[Pull], pool: Workers) -> Array:
        def own(part: Rowwise, squared: bool) -> Pull:
            return lambda rows: self.scaled(part(rows)[self.places], rows, squared), squared

        totals = zip(self.table.adjoints([own(*pull) for pull in pulls], pool), pulls, strict=True)
        return np.array([self._coefficients(squared).T @ total.ravel() for total, (_, squared) in totals])

    def scaled(self, values: Array, rows: slice, squared: bool = False) -> Array:
        if self._is_plain:
            return values
        return (self.scale_at(rows) ** 2 if squared else self.scale_at(rows)) * values

    @functools.cached_property
    def _is_plain(self) -> bool:
        return np.ndim(self.scale) == 0 and self.scale == 1

    @functools.cached_property
    def places(self) -> Any:
        """The index of its scores."""
        first, stop = self.scores[0], self.scores[-1] + 1
        return slice(first, stop) if self.scores == tuple(range(first, stop)) else list(self.scores)

    @functools.cached_property
    def off_centre(self) -> float:
        """The most among the columns that some unknown multiplies."""
        return float(self.table.off_centre[self.coefficients.indices % self.table.shape[1]].max(initial=0))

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
        return self.scale[..., rows] if isinstance(self.scale, np.ndarray) else self.scale

    def _coefficients(self, squared: bool) -> Matrix:
        return self.coefficients.power(2) if squared else self.coefficients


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
    def bands(self) -> list[slice]:
        """Runs of rows whose scores fit in a near cache."""
        scores, count = self.shape
        pieces = 4 * (scores * count // (4 * BAND_ENTRIES)) or 1  # a few are not worth the threads
        return [slice(count * k // pieces, count * (k + 1) // pieces) for k in range(pieces)]

    def signs(self, rows: slice) -> Array:
        """The signs that these rows of the largest table are multiplied by."""
        main = self.strips[0]
        own = np.sign(main.scale_at(rows))
        signs = np.ones((self.shape[0], own.shape[-1] if own.ndim else 1))
        signs[main.places] = own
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
            strip.add(x, z, self.pool, squared)
        return z

    def adjoint(self, slopes: Array) -> Array:
        return self.adjoints((lambda rows: slopes[:, rows], False))[0]

    def adjoints(self, *pulls: Pull) -> Array:
        """In one read of the data, if it is read by row."""
        shares = (strip.adjoints(list(pulls), self.pool) for strip in self.strips)
        return sum(shares, np.zeros((len(pulls), self.size)))

    def there_and_back(self, x: Array, turn: Callable[[Array, slice], Array]) -> Array:
        """adjoint(turn(times(x), rows)), for a `turn` that treats each row by itself."""
        main, others = self.strips[0], replace(self, strips=self.strips[1:])
        is_alone = not others.strips and main.places == slice(0, self.shape[0])
        z = np.zeros(0) if is_alone else others.times(x)

        def turn_main(moves: Array, rows: slice) -> Array:
            if is_alone:
                return main.scaled(turn(main.scaled(moves, rows), rows), rows)
            z[main.places, rows] += main.scaled(moves, rows)
            z[:, rows] = turn(z[:, rows], rows)
            return main.scaled(z[main.places, rows], rows)

        pulls = main.table.there_and_back(main.vectors(x), turn_main, self.pool)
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
            blocks += [scale_rows(data, own) for own in strip.scale * factors[strip.places]]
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
