"""Names for the kinds of array that the package passes around."""

from typing import Any, TypeAlias

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Matrix: TypeAlias = Any  # a two-dimensional NumPy array or a SciPy sparse array

SPARSE_SHARE = 0.08  # with more nonzeros than this, dense products are faster


def is_mostly_zeros(entries: Any, size: float) -> bool:
    return bool(entries < SPARSE_SHARE * size)


def dense(matrix: Matrix) -> Array:
    return matrix.toarray() if sp.issparse(matrix) else np.asarray(matrix)


def scale_rows(matrix: Matrix, factors: Array) -> Matrix:
    if sp.issparse(matrix):
        rows = matrix.tocsr()
        values = rows.data * np.repeat(factors, np.diff(rows.indptr))
        return sp.csr_array((values, rows.indices.copy(), rows.indptr.copy()), rows.shape)
    return matrix * factors[:, None]


def block(rows: Array, columns: Array) -> tuple:
    """The index of a submatrix: slices where the increasing indices are adjacent, which are much faster."""
    if rows[-1] - rows[0] + 1 == len(rows) and columns[-1] - columns[0] + 1 == len(columns):
        return slice(rows[0], rows[-1] + 1), slice(columns[0], columns[-1] + 1)
    return np.ix_(rows, columns)


def product(left: Matrix, right: Matrix) -> Array:
    """matmul keeps the interpreter's lock when its result is small, and dot copies what is not contiguous."""
    is_dense = isinstance(left, np.ndarray) and isinstance(right, np.ndarray)
    use_dot = is_dense and (left if left.size > right.size else right).flags.forc
    return np.dot(left, right) if use_dot else left @ right


def square(matrix: Matrix) -> Array:
    """matrixᵀ matrix, dense and in double precision."""
    if sp.issparse(matrix):
        return _sparse_square(matrix)
    return product(matrix.T, matrix).astype(float, copy=False)


def mixed_square(full: Array, others: Matrix, is_full: Array) -> Array:
    """The square of a matrix whose columns are dense where `is_full` says so, and sparse elsewhere."""
    mixed, count = others.T @ full, full.shape[1]
    total = np.empty((len(is_full), len(is_full)))
    total[:count, :count], total[count:, count:] = square(full), square(others)
    total[count:, :count], total[:count, count:] = mixed, mixed.T
    return principal(total, np.argsort(np.argsort(~is_full, kind="stable")))


def principal(matrix: Array, indices: Array) -> Array:
    """A copy of these rows and the same columns, in this order."""
    return matrix.take(indices, 0).take(indices, 1)


def _sparse_square(matrix: Matrix) -> Array:
    """A sparse product is slow for each pair of entries, so columns that are mostly full are made dense."""
    columns = sp.csr_array(matrix.T)
    is_full = np.diff(columns.indptr) > matrix.shape[0] / 2
    if is_full.sum() < 4:
        return dense(columns @ matrix)
    return mixed_square(dense(columns[is_full].T), columns[~is_full].T.tocsr(), is_full)
