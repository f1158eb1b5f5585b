"""Rows that can be read again: take some, or map-reduce over all."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
import scipy.sparse as sp

from cvx_sa.arrays import Array
from cvx_sa.rows.columns import Batch, row_count
from cvx_sa.rows.threads import Workers

S = TypeVar("S")

CHUNK_ENTRIES = 2**20  # a chunk stays in cache between the product and its adjoint
CHUNK_ROWS = (256, 2**15)


class Rows:
    """Arrays with the same number of rows, in memory or memory-mapped, dense or CSR.

    An array needs only `shape`, and indexing of its first axis by a slice or by sorted indices.
    """

    def __init__(self, arrays: Batch, names: Mapping[int, str] | None = None):
        self.arrays = arrays
        self.names = names or {}  # how an error message calls each array
        self.count = row_count(arrays)

    def take(self, indices: Array) -> Batch:
        """The rows at these sorted indices, in memory."""
        return {key: array[indices] for key, array in self.arrays.items()}

    def reduce(self, fold: Callable[[Batch, int], S], workers: Workers) -> S:
        """The sum of `fold(batch, index of its first row)` over chunks, added in their order."""
        size = chunk_rows(self.arrays)

        def fold_chunk(start: int) -> S:
            if size >= self.count:
                return fold(self.arrays, start)
            return fold({key: array[start : start + size] for key, array in self.arrays.items()}, start)

        return functools.reduce(operator.add, workers.map(fold_chunk, range(0, self.count, size)))


def chunk_rows(arrays: Batch) -> int:
    width = sum(_entries(array) for array in arrays.values()) / row_count(arrays)
    return int(np.clip(CHUNK_ENTRIES / max(width, 1), *CHUNK_ROWS))


def _entries(array: Any) -> int:
    return int(array.nnz if sp.issparse(array) else np.prod(array.shape))
