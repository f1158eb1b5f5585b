"""Sizes of vectors and matrices, and changes of their units."""

import numpy as np
import scipy.sparse as sp

from cvx_sa.arrays import Array, Matrix
from cvx_sa.lazy import Lazy

LARGE, WIDE = 2**18, 100  # entries and columns; beside the Gram matrix of such rows, their copying is cheap


def typical(values: Array) -> float:
    """The median of the nonzero magnitudes, or 0 if there is none."""
    values = np.abs(values[values != 0])
    middle = (len(values) - 1) // 2
    return float(np.partition(values, middle)[middle]) if len(values) else 0.0


def entry_sizes(matrix: Matrix) -> Matrix:
    """|matrix|, to multiply vectors by. That of a large dense one is never held whole."""
    is_large = isinstance(matrix, np.ndarray) and matrix.size > LARGE and min(matrix.shape) > WIDE
    return abs(Lazy(matrix.__getitem__, matrix.shape) if is_large else matrix)


def reciprocal(values: Array) -> Array:
    """1/values, with 1 in place of 1/0."""
    return 1 / np.where(values > 0, values, 1)


def rescale(matrix: Matrix, rows: Array, columns: Array) -> Matrix:
    """diag(rows) @ matrix @ diag(columns), as a new matrix."""
    if sp.issparse(matrix):
        result = sp.csr_array(matrix, dtype=float, copy=True)
        result.data *= rows.repeat(np.diff(result.indptr)) * columns[result.indices]
        return result
    result = matrix * columns
    result *= rows[:, None]
    return result


def squares(matrix: Matrix, axis: int) -> Array:
    """Sums of squares along an axis."""
    if sp.issparse(matrix):
        return np.asarray(matrix.multiply(matrix).sum(axis=axis), dtype=float).ravel()
    return np.einsum("ij,ij->" + "ji"[axis], matrix, matrix, dtype=float)
