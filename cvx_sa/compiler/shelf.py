"""The arrays that row terms read: one key for all equal copies, and one Rows object for each length."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import numpy as np
import scipy.sparse as sp

from cvx_sa.arrays import Array, dense
from cvx_sa.compiler.fingerprint import fingerprint
from cvx_sa.compiler.indices import Draws, Selector, numpy_key, positions
from cvx_sa.compiler.trees import CHANGING, DATA, PARAMETER, Trees
from cvx_sa.modeling.data import Data
from cvx_sa.modeling.stream import OUTSIDE, StreamField
from cvx_sa.rows.columns import Batch, Column, Field, keys, read, row_count
from cvx_sa.rows.frame import Frame
from cvx_sa.rows.stored import Rows
from cvx_sa.rows.tables import require_finite, stored_rows
from cvx_sa.rows.threads import workers

WIDE = 2500  # with this many columns, a sparse matrix is best left by columns
COMPARED_AT_ONCE = 2**16  # entries

Table = int | Draws  # the number of stored rows, or a stream


@dataclass(frozen=True)
class Item:
    array: Any
    name: str
    borrowed: bool  # the caller may change it in place between solves
    fingerprint: list[bytes] | None = (
        None  # taken from the second solve on, so that a single one pays nothing
    )


class Shelf:
    """It lasts from one compilation of a problem to the next, so that unchanged data keeps its identity."""

    def __init__(self, trees: Trees):
        self.trees = trees
        self._keys = itertools.count()
        self._items: dict[int, Item] = {}
        self._lasting: dict[Any, Column] = {}
        self._current: dict[Any, Column] = {}
        self._rows: dict[frozenset[int], Rows] = {}
        self._totals: dict[tuple[Column | None, Column], Array] = {}
        self._unchecked: set[int] = set()  # borrowed arrays, as the last compilation left them
        self._threads = 1

    def forget_changing(self, threads: int) -> None:
        """Drops the arrays that the last compilation did not use, and doubts those that it borrowed."""
        used = {
            column.key for column in (self._lasting | self._current).values() if isinstance(column, Field)
        }
        self._items = {key: item for key, item in self._items.items() if key in used}
        self._unchecked, self._threads = {key for key, item in self._items.items() if item.borrowed}, threads
        self._rows = {chosen: rows for chosen, rows in self._rows.items() if chosen <= self._items.keys()}
        self._totals = {
            (data, weight): total
            for (data, weight), total in self._totals.items()
            if keys(data) | keys(weight) <= self._items.keys()
        }
        self._current = {}

    def column(self, constant: Any, axis: int, rows: Selector) -> Column:
        """A constant vector or matrix, with these positions along an axis as its rows."""
        if isinstance(constant, StreamField):
            if not isinstance(rows, Draws) or axis:
                raise ValueError(OUTSIDE)
            return Field(constant.key)
        known = self._current if self.trees.holds(constant, CHANGING) else self._lasting
        key = id(constant), axis, rows
        if key not in known:
            known[key] = self._read(constant, axis, rows)
        return known[key]

    def ruler(self, table: Table) -> Field:
        """Some column of a table, for a term that reads no array."""
        if isinstance(table, Draws):
            return Field(0)
        return self._made(table, lambda: Item(np.broadcast_to(1.0, table), "ones", borrowed=False))

    def labels(self, places: Selector) -> Field:
        """The positions that the rows read, as a column."""
        if isinstance(places, Draws):
            raise NotImplementedError("An expectation cannot pick entries by position.")
        return self._made(places, lambda: Item(positions(places), "the indices", borrowed=False))

    def table(self, table: Table, wanted: set[int]) -> Any:
        """The stream, or the stored rows with these arrays."""
        return table.stream if isinstance(table, Draws) else self._joined(wanted or [self.ruler(table).key])

    def _made(self, key: Any, make: Callable[[], Item]) -> Field:
        if key not in self._lasting:
            self._lasting[key] = self._keep(make())
        return cast(Field, self._lasting[key])

    def _joined(self, wanted: Iterable[int]) -> Rows:
        chosen = frozenset(wanted)
        if chosen not in self._rows:
            items = {key: self._items[key] for key in sorted(chosen)}
            arrays = {key: item.array for key, item in items.items()}
            self._rows[chosen] = stored_rows(arrays, {key: item.name for key, item in items.items()})
        return self._rows[chosen]

    def total(self, data: Column | None, weight: Column, threads: int) -> Array:
        """Σ_i weight_i·data_i, from one pass."""
        key = data, weight
        if key not in self._totals:
            rows = self._joined(keys(data) | keys(weight))
            with workers(threads) as pool:
                total = rows.reduce(partial(_weighted_sum, data, weight), pool)
                if not np.isfinite(total).all():
                    require_finite(rows, pool)
            self._totals[key] = total
        return self._totals[key]

    def array(self, key: int) -> Any:
        return self._items[key].array

    def _read(self, constant: Any, axis: int, rows: Selector) -> Column:
        array = constant.source if isinstance(constant, Data) else self.trees.value(constant)
        name = _name(constant)
        if axis:
            array = (np.asarray(array) if isinstance(array, Frame) else array).T
            name = f"the transpose of {name}"
        is_vector = constant.size == array.shape[0]
        if is_vector and not isinstance(constant, Data):
            entries = dense(array).reshape(-1)
            if entries[0] == entries[-1] and (entries == entries[0]).all():
                return float(entries[0])
        if isinstance(rows, Draws):
            raise ValueError("Inside an expectation, only the stream's fields may differ from row to row.")
        if (
            sp.issparse(array)
            and not isinstance(constant, Data)
            and (array.shape[1] < WIDE or array.format == "coo")
        ):
            array = array.tocsr()  # CVXPY's own copy is by columns, which makes every pass slow
        if rows != range(array.shape[0]):
            key, name = numpy_key(rows), f"the rows selected from {name}"
            array = Frame([each[key] for each in array.columns]) if isinstance(array, Frame) else array[key]
        if self.trees.holds(constant, DATA):
            return self._keep(Item(array, name, borrowed=True))
        if self.trees.holds(constant, PARAMETER):
            # A copy shows at the next solve whether a vector has changed. A matrix is too large.
            return self._keep(Item(array.copy() if is_vector else array, name, borrowed=not is_vector))
        return self._keep(Item(array, name, borrowed=False))

    def _keep(self, new: Item) -> Field:
        for key, old in self._items.items():
            comparable = old.borrowed == new.borrowed and old.array.shape == new.array.shape
            if comparable and (_same_memory if new.borrowed else _equal)(old.array, new.array):
                if key in self._unchecked:
                    new = replace(new, fingerprint=fingerprint(new.array, self._threads))
                    if new.fingerprint != old.fingerprint:
                        del self._items[key]
                        break
                    self._unchecked.remove(key)
                return Field(key)
        key = next(self._keys)
        self._items[key] = new
        return Field(key)


def _weighted_sum(data: Column | None, weight: Column, batch: Batch, start: int) -> Array:
    weights = np.broadcast_to(read(weight, batch), row_count(batch))
    return weights.sum(keepdims=True) if data is None else np.ascontiguousarray(weights) @ read(data, batch)


def _name(constant: Any) -> str:
    if getattr(constant, "_name", None):
        return str(constant.name())
    return f"the {' x '.join(map(str, constant.shape))} {'matrix' if constant.ndim == 2 else 'vector'}"


def _parts(array: Any) -> list[Any]:
    if sp.issparse(array):
        return [array.indptr, array.indices, array.data]
    return list(array.columns) if isinstance(array, Frame) else [array]


def _paired(a: Any, b: Any) -> list[tuple[Any, Any]]:
    alike = getattr(a, "format", type(a)) == getattr(b, "format", type(b))
    return list(zip(_parts(a), _parts(b), strict=True)) if alike else []


def _same_memory(a: Any, b: Any) -> bool:
    def address(part: Any) -> Any:
        return getattr(part, "__array_interface__", None) or getattr(part, "name", id(part))

    pairs = _paired(a, b)
    return bool(pairs) and all(address(mine) == address(theirs) for mine, theirs in pairs)


def _equal(a: Any, b: Any) -> bool:
    pairs = _paired(a, b)
    for mine, theirs in pairs:
        if mine.flags.f_contiguous and theirs.flags.f_contiguous:
            mine, theirs = mine.ravel(order="F"), theirs.ravel(order="F")
        step = COMPARED_AT_ONCE * len(mine) // max(mine.size, 1) + 1
        blocks = (slice(start, start + step) for start in range(0, len(mine), step))
        if len(mine) != len(theirs) or not all(np.array_equal(mine[rows], theirs[rows]) for rows in blocks):
            return False
    return bool(pairs)
