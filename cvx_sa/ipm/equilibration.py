"""Units for the unknowns and the rows, in which the data are of order 1.

Mean squares would blow up negligible entries to order 1: the means of centred columns, the slope in a column
of rounding noise, or the part that a huge column's coefficient has in a norm. So those are left out first.
All matrices and factors here are squared, entry by entry, and a cone counts as one row.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import connected_components

from cvx_sa.arrays import Array, Matrix, dense
from cvx_sa.ipm.cones.product import Product
from cvx_sa.ipm.scaling import reciprocal, rescale

GEOMETRIC_PASSES = 4
PASSES = 20
FAINT = 1e-6  # above the rounding of data in single precision
BY_CHANCE = 0.01  # of a row's or a column's entries


class Limits(NamedTuple):
    """What gives the unknowns an absolute size. A zero says nothing."""

    constants: Array  # of the rows, and then of the proxies
    bounds: Array
    origin: Array


class Entries(NamedTuple):
    """The nonzeros of a matrix."""

    row: Array
    column: Array
    values: Array
    is_faint: Array  # beside the largest in its row

    @staticmethod
    def of(squared: Matrix, cones: Product) -> "Entries":
        row, column = squared.nonzero()
        values = squared[row, column]
        return Entries(row, column, values, values < _least(squared, cones)[row])


def equilibrate(
    G: Matrix, proxies: Array, cones: Product, limits: Callable[[], Limits]
) -> tuple[Array, Array]:
    """Factors that give the nonzeros of each column of G, and of each cone's rows, a mean square of 1.

    Unlike Ruiz's maxima, these means have one fixed point, so the user's units drop out. Each row of
    `proxies` holds the column sizes of another block (of the objective, or hinges), and has its own factor.
    """
    if sp.issparse(G):
        squared = sp.vstack([G, sp.csr_array(proxies)], format="csr", dtype=float) ** 2
        squared.eliminate_zeros()
    else:
        squared = np.vstack([G, proxies], dtype=float)
        squared *= squared
    units = np.ones(squared.shape[1])
    if squared.size and _has_faint_entries(squared, cones):
        constants, bounds, origin = (each**2 for each in limits())
        units = _first_units(squared, cones, Limits(constants, bounds, origin))
        squared = rescale(squared, np.ones(len(constants)), units)
        constants[G.shape[0] :] = 0
        squared = _without_noise(squared, cones, constants, bounds / units)
    rows, columns = _factors(squared, cones)
    return np.sqrt(rows[: G.shape[0]]), np.sqrt(columns * units)


def _has_faint_entries(squared: Matrix, cones: Product) -> bool:
    """Any large table has a few by chance, and those have no say in their rows or their columns."""
    if sp.issparse(squared):
        return bool(Entries.of(squared, cones).is_faint.any())
    present = squared > 0
    if not (faint := present & (squared < _least(squared, cones)[:, None])).any():
        return False
    return any((faint.sum(axis) > BY_CHANCE * present.sum(axis)).any() for axis in (0, 1))


def _least(squared: Matrix, cones: Product) -> Array:
    """For each row, the least entry that is not faint."""
    return FAINT**2 * cones.pool(dense(squared.max(axis=1)).ravel(), np.maximum)


def _first_units(squared: Matrix, cones: Product, limits: Limits) -> Array:
    """The user's, or more if the limits allow it, but none that outweighs the constant of an uneven row.

    Only that constant tells ordinary columns beside a huge one from noise beside an ordinary one.
    """
    (row, column, values, is_faint), units = Entries.of(squared, cones), np.ones(squared.shape[1])
    is_even = cones.pool(np.bincount(row, is_faint, squared.shape[0])) == 0
    room = cones.pool(limits.constants * ~is_even, np.maximum)[row] / values
    if room.any():
        even = _with_limits(rescale(squared, 1.0 * is_even, units), limits.constants * is_even, limits.bounds)
        _, columns, _, groups = _settled(even, cones)
        units = np.maximum(np.where(groups == groups[-1], columns / columns[-1], 0)[:-1], 1 + limits.origin)
        np.minimum.at(units, column[room > 0], room[room > 0])
    return units


def _without_noise(squared: Matrix, cones: Product, constants: Array, bounds: Array) -> Matrix:
    """An entry is noise if it is faint in its row, both as given and in the units that the others settle."""
    row, column, values, is_faint = Entries.of(squared, cones)

    def only(kept: Array) -> Matrix:
        matrix = sp.csr_array((values[kept], (row[kept], column[kept])), squared.shape)
        return matrix if sp.issparse(squared) else matrix.toarray()

    def sizes_beside(others: Matrix) -> Array:
        rows, columns, row_groups, groups = _settled(others, cones)
        return np.where(row_groups[row] == groups[column], values * rows[row] * columns[column], np.nan)

    sizes = sizes_beside(others := only(~is_faint))
    if (is_open := np.isnan(sizes) & is_faint).any():  # a box or a ball is tied to the rest by its size alone
        sizes[is_open] = sizes_beside(_with_limits(others, constants, bounds))[is_open]
    return only(~(is_faint & (sizes < FAINT**2)))


def _settled(squared: Matrix, cones: Product) -> tuple[Array, Array, Array, Array]:
    """The factors of the rows and the columns, and their groups, which chains of nonzeros link."""
    (m, n), (i, j) = squared.shape, squared.nonzero()
    cone = cones.pool(np.arange(m), np.maximum)
    links = sp.coo_array((np.ones(len(i)), (cone[i], m + j)), (m + n, m + n))
    groups = connected_components(links, directed=False)[1]
    return *_factors(squared, cones), groups[cone], groups[m:]


def _with_limits(squared: Matrix, constants: Array, bounds: Array) -> Matrix:
    """With a row for each bound, and a last column of constants."""
    picks, last = sp.eye_array(len(bounds), format="csr")[bounds > 0], np.r_[constants, bounds[bounds > 0]]
    whole = sp.hstack([sp.vstack([sp.csr_array(squared), picks]), sp.csr_array(last[:, None])], "csr")
    whole.eliminate_zeros()
    return whole


def _sums_of_logs(squared: Matrix) -> tuple[Array, Array]:
    """Of the nonzeros in each row, and in each column."""
    logs = squared.copy()
    values = logs.data if sp.issparse(logs) else logs
    np.log(values, out=values, where=values > 0)
    return logs.sum(axis=1), logs.sum(axis=0)


def _factors(squared: Matrix, cones: Product) -> tuple[Array, Array]:
    (row_logs, column_logs), columns = _sums_of_logs(squared), np.zeros(squared.shape[1])
    present = squared.sign() if sp.issparse(squared) else np.sign(squared)
    pool, across, down = cones.pool, present.T, squared.T
    row_counts, column_counts = np.maximum(pool(present.sum(axis=1)), 1), np.maximum(present.sum(axis=0), 1)

    # Geometric means cross many orders of magnitude quickly, but rounding noise in G would mislead them.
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
