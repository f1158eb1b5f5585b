"""A sparse copy of a dense matrix that is mostly zeros, as a table of dummies is."""

from functools import partial
from typing import Any

import numpy as np
import scipy.sparse as sp

from cvx_sa.arrays import Array
from cvx_sa.rows.access import is_at_hand
from cvx_sa.rows.columns import Batch
from cvx_sa.rows.stored import Cache, Rows, Sums
from cvx_sa.rows.threads import Workers

LARGEST_COPY = 0.125  # of the matrix's memory
BYTES_PER_ENTRY = 12
GLIMPSE = 101  # rows
LEAST_WORK = 2e7  # multiplications in its Gram matrix; below this, SciPy's overhead outweighs the zeros


def seems_mostly_zeros(array: Any) -> bool:
    if sp.issparse(array) or array.ndim != 2 or not is_at_hand(array):
        return False
    if array.shape[0] * array.shape[1] ** 2 < LEAST_WORK or array.shape[1] * _largest_share(array) < 1:
        return False
    few = array[np.linspace(0, array.shape[0] - 1, GLIMPSE).astype(int)]
    return bool(np.count_nonzero(few) <= _largest_share(array) * few.size)


def packed(array: Any, workers: Workers) -> sp.csr_array | None:
    """In one pass. None if some stretch of it is far fuller than a glimpse has shown."""
    fold = partial(_entries, 2 * _largest_share(array))
    lengths, columns, values = Rows({0: array}).reduce(fold, workers, Cache(share=2))
    if sum(map(len, lengths)) < array.shape[0]:
        return None
    pointers = np.cumsum(np.concatenate([[0], *lengths]))
    pointers = pointers.astype(sp.get_index_dtype(maxval=pointers[-1]))
    matrix = sp.csr_array((_joined(values), _joined(columns), pointers), array.shape)
    matrix.has_canonical_format = True
    return matrix


def _largest_share(array: Any) -> float:
    return float(LARGEST_COPY * array.dtype.itemsize / BYTES_PER_ENTRY)


def _entries(most: float, batch: Batch, start: int) -> Sums:
    """The rows' counts of entries, and the entries' columns and values."""
    (count, width), places = batch[0].shape, np.flatnonzero(batch[0] != 0)
    if len(places) > most * count * width:
        return Sums(([], [], []))
    rows = places // width
    columns = places - width * rows
    values = batch[0][rows, columns].astype(float, copy=False)
    return Sums(([np.bincount(rows, minlength=count)], [columns.astype(np.int32)], [values]))


def _joined(pieces: list[Array]) -> Array:
    """It frees them, so that no more than one array is ever held twice."""
    whole = np.concatenate(pieces)
    pieces.clear()
    return whole
