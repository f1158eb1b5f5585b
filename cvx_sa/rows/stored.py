"""Rows that can be read again: take some, or map-reduce over all."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np
import scipy.sparse as sp

from cvx_sa.arrays import Array
from cvx_sa.rows.access import Selection, gathers_quickly, is_at_hand, reader
from cvx_sa.rows.columns import Batch, row_count
from cvx_sa.rows.threads import Workers

S = TypeVar("S")

CHUNK_ENTRIES = 2**20  # a chunk stays in cache between the product and its adjoint
CHUNK_ROWS = (256, 2**15)
GATHERED_SHARE, GATHERED_ENTRIES = 1 / 24, 2**17  # a gathered chunk is a copy, so small data has short ones


class Sums(tuple[Any, ...]):
    """What a fold gives, if that is several things: they add up place by place."""

    def __add__(self, other: Any) -> "Sums":  # type: ignore[override]
        return Sums(a + b for a, b in zip(self, other, strict=True))


class Cache(NamedTuple):
    """What a fold keeps in cache for each row, which sets the length of a chunk."""

    share: float = 1.0  # of the data
    scratch: float = 0.0  # entries of its own


JUST_THE_DATA = Cache()


class Rows:
    """Arrays with the same number of rows, in memory or memory-mapped. Sparse ones are read as CSR."""

    def __init__(self, arrays: Batch, names: Mapping[int, str] | None = None):
        self.arrays = arrays
        self.names = names or {}  # how an error message calls each array
        self.count = row_count(arrays)
        self._readers = {key: reader(array) for key, array in arrays.items()}

    @property
    def is_at_hand(self) -> bool:
        return all(map(is_at_hand, self.arrays.values()))

    @property
    def has_sparse(self) -> bool:
        return any(map(sp.issparse, self.arrays.values()))

    @property
    def entries(self) -> int:
        return sum(map(_entries, self.arrays.values()))

    def take(self, indices: Array) -> Batch:
        """The rows at these sorted indices, in memory."""
        return {key: own.take(indices) for key, own in self._readers.items()}

    def sample_limit(self, unknowns: int) -> float:
        """The most rows that are worth taking as a sample."""
        return self.count

    def sample(self, indices: Array) -> "Rows":
        """The same as rows of their own, which are read a few times."""
        arrays = {
            key: Selection(array, indices) if gathers_quickly(array) else self._readers[key].take(indices)
            for key, array in self.arrays.items()
        }
        return Rows(arrays, self.names)

    def slice(self, start: int, stop: int) -> Batch:
        """Consecutive rows, without a copy where the storage allows."""
        return {key: own.slice(start, min(stop, self.count)) for key, own in self._readers.items()}

    def reduce(self, fold: Callable[[Batch, int], S], workers: Workers, cache: Cache = JUST_THE_DATA) -> S:
        """The sum of `fold(batch, index of its first row)` over chunks, added in their order."""
        size = _chunk_rows(self.arrays, cache)
        starts = range(0, max(self.count, 1), size)
        return workers.sum(lambda start: fold(self.slice(start, start + size), start), starts)


class Stripes(Rows):
    """Some of a table's equal stretches, to be folded where they lie."""

    def __init__(self, rows: Rows, stretches: int, chosen: Sequence[int]):
        self._rows, self.arrays = rows, rows.arrays
        self._spans = [(k * rows.count // stretches, (k + 1) * rows.count // stretches) for k in chosen]
        self.count = sum(stop - start for start, stop in self._spans)

    def reduce(self, fold: Callable[[Batch, int], S], workers: Workers, cache: Cache = JUST_THE_DATA) -> S:
        size = _chunk_rows(self.arrays, cache)
        edges = (np.linspace(a, b, math.ceil((b - a) / size) + 1, dtype=int).tolist() for a, b in self._spans)
        chunks = [chunk for each in edges for chunk in pairwise(each)]
        return workers.sum(lambda chunk: fold(self._rows.slice(*chunk), chunk[0]), chunks)


def _chunk_rows(arrays: Batch, cache: Cache) -> int:
    """Equal chunks, and an even number of them, so that a few still keep the threads busy."""
    count = max(row_count(arrays), 1)
    width = cache.share * sum(_entries(array) for array in arrays.values()) / count + cache.scratch
    most = min(CHUNK_ENTRIES / max(width, 1), *map(_gathered_rows, arrays.values()))
    most = min(max(most, CHUNK_ROWS[0]), CHUNK_ROWS[1])
    return count if count <= most else math.ceil(count / (2 * math.ceil(count / most / 2)))


def _gathered_rows(array: Any) -> float:
    if not isinstance(array, Selection):
        return math.inf
    return max(GATHERED_SHARE * array.out_of, GATHERED_ENTRIES / max(array.shape[1], 1))


def _entries(array: Any) -> int:
    return int(array.nnz if sp.issparse(array) else math.prod(array.shape))
