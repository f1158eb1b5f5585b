"""Reading some rows of one array, in the way that suits its layout, without touching the others."""

import mmap
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp

from cvx_sa.arrays import Array
from cvx_sa.rows.frame import Frame


class DenseReader:
    """For anything whose first axis takes a slice or sorted indices."""

    def __init__(self, array: Any):
        self.array = array

    def slice(self, start: int, stop: int) -> Any:
        rows = self.array[start:stop]
        # BLAS needs aligned entries and one axis without gaps. Otherwise NumPy copies at every product.
        fit = rows.flags.aligned and (rows.ndim != 2 or rows.itemsize in rows.strides)
        return rows if fit else rows.copy(order="K")

    def take(self, indices: Array) -> Any:
        # np.take is faster than indexing, but first copies a whole array that is not in C order.
        array = self.array
        if isinstance(array, np.ndarray) and array.flags.aligned:
            if array.flags.c_contiguous:
                return array.take(indices, axis=0)
            if array.flags.f_contiguous:
                return array.T.take(indices, axis=-1).T
        return array[indices]


class Selection:
    """Some rows of an array, gathered as they are read: fresh memory can cost as much as a pass."""

    def __init__(self, array: Array, indices: Array):
        self._array, self._indices = array, indices
        self.shape, self.out_of = (len(indices), *array.shape[1:]), len(array)

    def __getitem__(self, rows: Any) -> Array:
        return self._array.take(self._indices[rows], axis=0)


def is_in_memory(array: Any) -> bool:
    """Whether it is a NumPy array that no file stands behind."""
    owner = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    return isinstance(array, np.ndarray) and not isinstance(owner, mmap.mmap)


def is_at_hand(array: Any) -> bool:
    """Whether it is in memory, in a form in which scattered rows or one more pass cost little."""
    if sp.issparse(array):
        return array.format == "csr" and is_in_memory(array.data)
    return isinstance(array, Frame) or is_in_memory(array)


def gathers_quickly(array: Any) -> bool:
    """Whether it is a matrix in memory with each row in one piece."""
    return is_in_memory(array) and array.ndim == 2 and array.flags.c_contiguous and array.flags.aligned


class CsrReader:
    def __init__(self, matrix: sp.csr_array):
        self.matrix = matrix

    def slice(self, start: int, stop: int) -> sp.csr_array:
        matrix = self.matrix
        # SciPy sorts and merges entries in place when it sees fit, so it may share only tidy ones.
        if not matrix.has_canonical_format:
            return matrix[start:stop, :] if stop - start < matrix.shape[0] else matrix.copy()
        pointers = matrix.indptr[start : stop + 1]
        entries = slice(pointers[0], pointers[-1])
        values = _detached(matrix.data[entries].astype(float, copy=False))
        parts = values, _detached(matrix.indices[entries]), pointers - pointers[0]
        rows = sp.csr_array(parts, shape=(stop - start, matrix.shape[1]))
        rows.has_canonical_format = True
        return rows

    def take(self, indices: Array) -> sp.csr_array:
        return self.matrix[indices]


class CscReader:
    """SciPy's row slice scans every entry. This one finds each column's run of rows by bisection."""

    def __init__(self, matrix: sp.csc_array):
        self._given = matrix
        self._cuts: dict[int, Array] = {}

    @cached_property
    def matrix(self) -> sp.csc_array:
        return self._given if self._given.has_sorted_indices else self._given.sorted_indices()

    def slice(self, start: int, stop: int) -> sp.csr_array:
        matrix, (count, width) = self.matrix, self.matrix.shape
        # Split each column in three, at start and stop, and have SciPy gather the middle pieces.
        pieces = np.column_stack([matrix.indptr[:-1], self._cut(start), self._cut(stop)])
        pointers = np.append(pieces, matrix.indptr[-1:])
        runs = sp.csc_array((matrix.data, matrix.indices, pointers), shape=(count, 3 * width))
        runs = runs[:, np.arange(1, 3 * width, 3)]
        runs.indices -= start
        return sp.csc_array((runs.data, runs.indices, runs.indptr), shape=(stop - start, width)).tocsr()

    def take(self, indices: Array) -> sp.csr_array:
        return self.matrix[indices].tocsr()

    def _cut(self, row: int) -> Array:
        """Where each column's entries reach this row."""
        if row not in self._cuts:
            low, high = self.matrix.indptr[:-1].copy(), self.matrix.indptr[1:].copy()
            open_ = np.flatnonzero(low < high)
            while open_.size:
                middle = low[open_] + (high[open_] - low[open_]) // 2
                before = self.matrix.indices[middle] < row
                low[open_[before]] = middle[before] + 1
                high[open_[~before]] = middle[~before]
                open_ = open_[low[open_] < high[open_]]
            self._cuts[row] = low
        return self._cuts[row]


def reader(array: Any) -> DenseReader | CsrReader | CscReader:
    if not sp.issparse(array):
        return DenseReader(array)
    return CscReader(array) if array.format == "csc" else CsrReader(array.tocsr())


def _detached(view: Array) -> Array:
    """The same memory with no visible base: SciPy copies a view that is under half of its base."""
    return np.asarray(view.data)
