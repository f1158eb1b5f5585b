"""The directions along which a semidefinite matrix is flat."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack, solve_triangular

from cvx_sa.arrays import Array
from cvx_sa.ipm.scaling import reciprocal, rescale


class Flats(NamedTuple):
    """Lengths are in the units that give the matrix a diagonal of ones."""

    directions: Array  # as columns
    unknowns: Array  # each direction has length 1 in one of these, and 0 in the others
    least_pivot: float  # of what is not flat; the directions' errors grow as it falls


def flats(matrix: Array, tol: float) -> Flats:
    """`tol` is the curvature, in those units, below which a direction is flat."""
    scale = reciprocal(np.sqrt(np.abs(np.diag(matrix))))
    R, pivots, rank, _ = lapack.dpstrf(rescale(matrix, scale, scale), tol=tol)
    directions = np.empty((len(scale), len(scale) - rank))
    if directions.size:
        bound = solve_triangular(R[:rank, :rank], R[:rank, rank:], check_finite=False)
        directions[pivots - 1] = np.vstack([-bound, np.eye(len(scale) - rank)])
    return Flats(directions * scale[:, None], pivots[rank:] - 1, float(np.diag(R)[:rank].min(initial=1)))
