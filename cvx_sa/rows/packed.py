"""A compact copy of a dense matrix that is mostly zeros, as a table of dummies is."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from cvx_sa.arrays import Array, is_mostly_zeros
from cvx_sa.rows.access import is_at_hand
from cvx_sa.rows.columns import Batch
from cvx_sa.rows.stored import Cache, Rows, Sums
from cvx_sa.rows.threads import Workers

LARGEST_COPY = 0.125  # of the matrix's memory
DENSE_BYTES, SPARSE_BYTES = 8, 12  # for an entry
GLIMPSE = 101  # rows
LEAST_WORK = 2e7  # multiplications in its Gram matrix; below this, SciPy's overhead outweighs the zeros


class Packed(NamedTuple):
    """The columns that are mostly nonzero stay dense, since a sparse product is slow for each entry."""

    is_full: Array
    full: Array
    others: sp.csr_array


def full_columns(array: Any, is_read_once: bool) -> Array | None:
    """Those that a glimpse shows to be mostly nonzero. None unless a copy would pay."""
    if sp.issparse(array) or array.ndim != 2 or not is_at_hand(array):
        return None
    least_work = LEAST_WORK * (5 if is_read_once else 1)
    if array.shape[0] * array.shape[1] ** 2 < least_work or _room(array) < SPARSE_BYTES:
        return None
    shares = np.mean(array[np.linspace(0, array.shape[0] - 1, GLIMPSE).astype(int)] != 0, axis=0)
    is_full, entries = shares > 0.5, shares[shares <= 0.5]
    fits = DENSE_BYTES * is_full.sum() + SPARSE_BYTES * entries.sum() <= _room(array)
    return is_full if fits and is_mostly_zeros(entries.sum(), len(entries)) else None


def packed(array: Any, is_full: Array, workers: Workers) -> Packed | None:
    """In one pass. None if a stretch is far fuller than the glimpse, or if an error will name an entry."""
    full = np.empty((array.shape[0], is_full.sum()), order="F")
    fold = partial(_entries, is_full, full, 2 * _room(array) / SPARSE_BYTES)
    lengths, columns, values = Rows({0: array}).reduce(fold, workers, Cache(share=2))
    if sum(map(len, lengths)) < len(full) or not np.isfinite(sum(map(np.sum, (full, *values)))):
        return None
    pointers = np.cumsum(np.concatenate([[0], *lengths]))
    pointers = pointers.astype(sp.get_index_dtype(maxval=pointers[-1]))
    others = sp.csr_array((_joined(values), _joined(columns), pointers), (len(full), np.sum(~is_full)))
    others.has_canonical_format = True
    return Packed(is_full, full, others)


def _room(array: Any) -> float:
    """Bytes for a row of the copy."""
    return float(LARGEST_COPY * array.dtype.itemsize * array.shape[1])


def _entries(is_full: Array, full: Array, most: float, batch: Batch, start: int) -> Sums:
    """Fills in the full columns. Of the others: the rows' counts of entries, and their columns and values."""
    (count, width), is_entry = batch[0].shape, batch[0] != 0
    full[start : start + count], is_entry[:, is_full] = batch[0][:, is_full], False
    if len(places := np.flatnonzero(is_entry)) > most * count:
        return Sums(([], [], []))
    rows = places // width
    columns = places - width * rows
    values, ranks = batch[0][rows, columns].astype(float, copy=False), np.cumsum(~is_full, dtype=np.int32) - 1
    return Sums(([np.bincount(rows, minlength=count)], [ranks[columns]], [values]))


def _joined(pieces: list[Array]) -> Array:
    """It frees them, so that no more than one array is ever held twice."""
    whole = np.concatenate(pieces)
    pieces.clear()
    return whole
