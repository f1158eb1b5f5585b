"""Equilibration: units for the unknowns and the rows, in which the data are of order 1."""

from collections.abc import Callable

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import connected_components

from cvx_sa.arrays import Array, Matrix, dense
from cvx_sa.ipm.cones.product import Product

GEOMETRIC_PASSES = 4
PASSES = 20
FAINT = 1e-6  # above the rounding of data in single precision
NOISE = 1e-12  # beside the largest of its kind, a smaller size is not typical, however many share it

Limits = Callable[[], tuple[Array, Array]]  # the constant of each row, and the size of each unknown's bounds


def typical(values: Array) -> float:
    """The median of the nonzero magnitudes, or 0 if there is none."""
    values = np.abs(values[values != 0])
    middle = (len(values) - 1) // 2
    return float(np.partition(values, middle)[middle]) if len(values) else 0.0


def above_noise(sizes: Array) -> Array:
    return sizes > NOISE * sizes.max(initial=0)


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


def equilibrate(G: Matrix, proxies: Array, cones: Product, limits: Limits) -> tuple[Array, Array]:
    """Factors that give the nonzeros of each column of G, and of each cone's rows, a mean square of 1.

    Unlike Ruiz's maxima, these means have one fixed point, so the user's units drop out. Each row of
    `proxies` holds the column sizes of another block (of the objective, or hinges), and has its own factor.
    """
    if sp.issparse(G):
        squared = sp.vstack([G, sp.csr_array(proxies)], format="csr", dtype=float) ** 2
        squared.eliminate_zeros()
    else:
        squared = np.vstack([G, proxies]) ** 2
    rows, columns = _squared_factors(_without_noise(squared, cones, limits), cones)
    return np.sqrt(rows[: G.shape[0]]), np.sqrt(columns)


def _without_noise(squared: Matrix, cones: Product, limits: Limits) -> Matrix:
    """A mean square would blow up rounding errors, such as the means of centred columns, to order 1.

    An entry is noise if it is faint in its row, both as given and in the units that the others settle.
    """
    if not squared.size:
        return squared
    largest, (row, column) = dense(squared.max(axis=1)).ravel(), squared.nonzero()
    values = squared[row, column]
    is_faint = values < FAINT**2 * largest[row]
    if not is_faint.any():
        return squared

    def only(kept: Array) -> Matrix:
        matrix = sp.csr_array((values[kept], (row[kept], column[kept])), squared.shape)
        return matrix if sp.issparse(squared) else matrix.toarray()

    others = only(~is_faint)
    sizes = values * _settled_factors(others, cones, row, column)
    if (is_open := np.isnan(sizes) & is_faint).any():  # a box or a ball is tied to the rest by its size alone
        limited = _with_limits(others, *limits())
        sizes[is_open] = (values * _settled_factors(limited, cones, row, column))[is_open]
    return only(~(is_faint & (sizes < FAINT**2)))


def _settled_factors(squared: Matrix, cones: Product, row: Array, column: Array) -> Array:
    """For some entries. NaN where no chain of nonzeros links the row with the column."""
    (m, n), (i, j), (rows, columns) = squared.shape, squared.nonzero(), _squared_factors(squared, cones)
    cone = cones.pool(np.arange(m), np.maximum)
    links = sp.coo_array((np.ones(len(i)), (cone[i], m + j)), (m + n, m + n))
    group = connected_components(links, directed=False)[1]
    return np.where(group[cone[row]] == group[m + column], rows[row] * columns[column], np.nan)


def _with_limits(squared: Matrix, h: Array, bounds: Array) -> Matrix:
    """With a row for each bound, and a column of constants."""
    picks = sp.eye_array(len(bounds), format="csr")[bounds > 0]
    constants = np.r_[h, np.zeros(squared.shape[0] - len(h)), bounds[bounds > 0]]
    return sp.hstack(
        [sp.vstack([sp.csr_array(squared), picks]), sp.csr_array(constants[:, None] ** 2)], "csr"
    )


def _squared_factors(squared: Matrix, cones: Product) -> tuple[Array, Array]:
    if sp.issparse(squared):
        present, logs = squared.sign(), squared.copy()
        logs.data = np.log(logs.data)
    else:
        present = np.sign(squared)
        logs = np.log(np.where(present, squared, 1))
    pool, across, down = cones.pool, present.T, squared.T
    row_counts, column_counts = np.maximum(pool(present.sum(axis=1)), 1), np.maximum(present.sum(axis=0), 1)

    # Geometric means cross many orders of magnitude quickly, but rounding noise in G would mislead them.
    row_logs, column_logs, columns = logs.sum(axis=1), logs.sum(axis=0), np.zeros(squared.shape[1])
    for _ in range(GEOMETRIC_PASSES):
        rows = -pool(row_logs + present @ columns) / row_counts
        columns = -(column_logs + across @ rows) / column_counts
    columns = np.exp(columns)
    for _ in range(PASSES):
        rows = reciprocal(pool(squared @ columns) / row_counts)
        previous, columns = columns, reciprocal(down @ rows / column_counts)
        if np.abs(columns / previous - 1).max(initial=0) < 0.1:
            break
    return rows, columns
