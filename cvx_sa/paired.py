"""The Hessian Σ_i C_i ⊗ d_i d_iᵀ of a loss whose scores all read the same data d, as a multinomial's do.

Both factors are symmetric, so a quarter of its entries are distinct: one for each pair of scores and pair of
columns. Those alone are summed, which halves the work too.
"""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import scipy.sparse as sp

from cvx_sa.arrays import Array
from cvx_sa.chunk import Chunk
from cvx_sa.losses.base import Curvature

LEAST_SCORES = 4
BLOCK_ENTRIES, SPARSE_BLOCK_PAIRS = 40_000, 30_000


@dataclass(frozen=True)
class Paired:
    sums: Array  # [s, a, pair of scores], for the columns a and a + s, counted round the end
    places: Array  # [score, column], in θ

    def __add__(self, other: "Paired") -> "Paired":
        return replace(self, sums=self.sums + other.sums)

    def __array__(self, *_: Any, **__: Any) -> Array:
        (scores, width), order = self.places.shape, np.argsort(self.places, axis=None)
        pairs = np.zeros((scores, scores), int)  # where each pair of scores is held, in the upper triangle
        pairs[np.triu_indices(scores)] = np.arange(self.sums.shape[2])
        hessian = np.empty((len(order), len(order)))
        for rows, own in zip(self.places, np.maximum(pairs, pairs.T), strict=True):
            block = self.sums[:, :, own].reshape(-1, scores)[_places(width)]
            hessian[rows] = block.transpose(0, 2, 1).reshape(width, -1)[:, order]
        return hessian


def gram(
    chunk: Chunk, curvature: Array | Curvature, weight: Any, precision: Any = np.float64
) -> Array | Paired:
    """The chunk's Gram matrix, paired where that pays."""
    compact = paired(chunk, curvature, weight) if isinstance(curvature, Curvature) else None
    return compact or chunk.gram(curvature, weight, precision)


def paired(chunk: Chunk, curvature: Curvature, weight: Array | float) -> Paired | None:
    """The chunk's Gram matrix. None unless its data is shared, and sparse or with enough scores to pay."""
    scores = chunk.term.scores
    if (scores < LEAST_SCORES and not chunk.is_sparse) or (data := chunk.shared_data()) is None:
        return None
    (count, width), (first, second) = data.shape, np.triu_indices(scores)
    sums, weight = np.zeros((width // 2 + 1, width, len(first))), np.broadcast_to(weight, count)
    if sp.issparse(data):
        pairs = np.mean(np.diff(data.indptr) ** 2.0) / 2  # in a row
        add, size = _add_sparse, int(SPARSE_BLOCK_PAIRS / (1 + pairs)) + 1
    else:
        add, size = _add_dense, max(BLOCK_ENTRIES // (width + len(first)), 256)
    for rows in (slice(start, start + size) for start in range(0, count, size)):
        some = curvature.take(rows)
        bends = (some.sign * weight[rows] * some.vector)[first] * some.vector[second]
        bends[first == second] = weight[rows] * some.own()
        add(sums, data[rows], bends.T)
    ends = scores * np.cumsum([part.width for part in chunk.term.parts])
    by_part = np.split(np.arange(ends[-1]), ends[:-1])
    return Paired(sums, np.hstack([places.reshape(scores, -1) for places in by_part]))


def _add_dense(sums: Array, data: Array, bends: Array) -> None:
    width = data.shape[1]
    columns = data.T[np.arange(width + width // 2) % width]
    for shift, total in enumerate(sums):
        total += np.dot(columns[:width] * columns[shift : shift + width], bends)


def _add_sparse(sums: Array, data: sp.csr_array, bends: Array) -> None:
    """Each entry is paired with itself and with those after it in its row."""
    data.sum_duplicates()
    (count, width), entries = data.shape, np.arange(data.nnz, dtype=data.indptr.dtype)
    partners = np.repeat(data.indptr[1:], np.diff(data.indptr)) - entries
    starts = np.insert(np.cumsum(partners, dtype=entries.dtype), 0, 0)
    others = np.arange(starts[-1]) - np.repeat(starts[:-1] - entries, partners)
    places, products = data.indices.take(others), data.data.take(others)
    del others
    places = _places(width).take(np.repeat(data.indices * width, partners) + places)
    products *= np.repeat(data.data, partners)
    pairs = sp.csc_array((products, places, starts[data.indptr]), (len(sums) * width, count))
    sums += (pairs @ bends).reshape(sums.shape)


@lru_cache(maxsize=2)
def _places(width: int) -> Array:
    """Where the sums hold each pair of columns: under whichever has the shorter way round to the other."""
    a, b = np.indices((width, width), np.int32)
    forth, back = (b - a) % width, (a - b) % width
    return np.minimum(forth, back) * width + np.where((forth < back) | (forth == back) & (a < b), a, b)
