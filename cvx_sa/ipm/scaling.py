"""Equilibration: units for the unknowns and the rows, in which the data are of order 1."""

import numpy as np
import scipy.sparse as sp

from cvx_sa.arrays import Array, Matrix, dense
from cvx_sa.ipm.cones.product import Product

RUIZ_PASSES = 12


def typical(values: Array) -> float:
    """The median of the nonzero magnitudes, or 0 if there is none."""
    values = np.abs(values[values != 0])
    middle = (len(values) - 1) // 2
    return float(np.partition(values, middle)[middle]) if len(values) else 0.0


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


def largest(matrix: Matrix, axis: int) -> Array:
    """Maxima of a nonnegative matrix along an axis."""
    if not sp.issparse(matrix):
        return matrix.max(axis=axis, initial=0)
    result = np.zeros(matrix.shape[1 - axis])
    entries = matrix.tocoo()
    np.maximum.at(result, entries.coords[1 - axis], entries.data)
    return result


def equilibrate(G: Matrix, proxies: Array, cones: Product) -> tuple[Array, Array]:
    """Ruiz factors for the rows and columns of G, with one factor for all the rows of a cone.

    Each row of `proxies` holds the column sizes of another block (P, or some hinges), and is free to
    take its own factor, so that the objective's units do not matter.
    """
    m, n = G.shape
    sizes = sp.vstack([abs(G), sp.csr_array(proxies)]) if sp.issparse(G) else np.vstack([abs(G), dense(proxies)])
    rows, columns = np.ones(sizes.shape[0]), np.ones(n)
    if sizes.shape[0] == 1:
        return rows[:m], reciprocal(largest(sizes, 0))
    for count in range(RUIZ_PASSES):
        scaled = rescale(sizes, rows, columns)
        row_step = reciprocal(cones.level(largest(scaled, 1)))
        if count == 0:
            rows[m:] = row_step[m:]
            continue
        column_step = reciprocal(largest(scaled, 0))
        rows *= np.sqrt(row_step)
        columns *= np.sqrt(column_step)
        steps = np.concatenate([row_step, column_step])
        if steps.min() > 0.7 and steps.max() < 1.4:
            break
    return rows[:m], columns
