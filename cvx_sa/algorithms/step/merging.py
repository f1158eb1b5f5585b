"""Live rows that can be one row."""

import numpy as np
import scipy.sparse as sp

from cvx_sa.arrays import Array, Matrix


def merge_duplicates(matrix: Matrix, offset: Array) -> tuple[Array, Array]:
    """The first of each set of equal rows, and each row's set. Equal rows have equal random projections."""
    largest = abs(matrix).max(axis=0)
    largest = np.append(largest.toarray().ravel() if sp.issparse(matrix) else largest, np.abs(offset).max())
    directions = np.random.default_rng(0).uniform(1, 2, (2, len(largest))) / np.where(largest > 0, largest, 1)
    real, imaginary = (matrix @ direction[:-1] + offset * direction[-1] for direction in directions)
    _, first, group = np.unique(real + 1j * imaginary, return_index=True, return_inverse=True)
    return first, group
