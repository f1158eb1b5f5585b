"""A Jacobian as blocks of columns, each some dense or sparse data with a factor for every row."""

from itertools import compress
from typing import Any

import numpy as np
import scipy.sparse as sp

from cvx_sa.arrays import Array, Matrix, dense, is_mostly_zeros, mixed_square, scale_rows, square

Block = tuple[Matrix, Array]


def stays_sparse(data: Matrix) -> bool:
    return sp.issparse(data) and is_mostly_zeros(data.size, data.shape[0] * data.shape[1])


def side_by_side(blocks: list[Block], precision: Any = np.float64, is_sparse: bool = False) -> Matrix:
    shape = len(blocks[0][1]), sum(data.shape[1] for data, _ in blocks)
    if is_sparse or is_mostly_zeros(sum(data.size for data, _ in blocks), shape[0] * shape[1]):
        scaled = [sp.csr_array(scale_rows(*pair)) for pair in blocks]
        return scaled[0] if len(scaled) == 1 else sp.hstack(scaled, format="csr")
    matrix, start = np.empty(shape, precision), 0
    for data, factor in blocks:
        np.multiply(dense(data), factor[:, None], out=matrix[:, start : (start := start + data.shape[1])])
    return matrix


def square_of(blocks: list[Block], precision: Any) -> Array:
    """Dense columns beside sparse ones, such as covariates beside fixed effects, are kept apart."""
    is_full = [not stays_sparse(data) for data, _ in blocks]
    if all(is_full) or not any(is_full):
        return square(side_by_side(blocks, precision))
    full, others = ([*compress(blocks, chosen)] for chosen in (is_full, np.logical_not(is_full)))
    widths = [data.shape[1] for data, _ in blocks]
    return mixed_square(dense(side_by_side(full)), side_by_side(others), np.repeat(is_full, widths))
