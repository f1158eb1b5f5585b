"""Leverage: how much of a metric one row makes up, and so how far a step can move that row."""

import numpy as np
from scipy.linalg import lapack

from cvx_sa.arrays import Array

SKETCH_COLUMNS = 6


def leverage_sketch(metric: Array, scores: int, rng: np.random.Generator) -> Array:
    """Random directions whose covariance is the inverse of the metric, divided by their number.

    A direction that the metric has not seen gets a huge length, so the rows that lie along it stand out.
    """
    factor, scale = _unit_factor(metric)
    count = max(2, SKETCH_COLUMNS // scores)
    directions = rng.standard_normal((len(metric), count))
    if factor is not None:
        directions = lapack.dtrtrs(factor, directions)[0]
    return np.ascontiguousarray(directions.T) / scale / np.sqrt(count)


def is_well_conditioned(metric: Array) -> bool:
    """Whether no column is nearly empty or a mix of the others, so that single precision holds the metric."""
    factor, scale = _unit_factor(metric)
    return bool(
        factor is not None and np.diag(factor).min() > 0.03 and 1e-12 < scale.min() <= scale.max() < 1e12
    )


def _unit_factor(metric: Array) -> tuple[Array | None, Array]:
    """The Cholesky factor of the metric scaled to a unit diagonal, and those scales."""
    diagonal = np.diag(metric)
    scale = np.sqrt(np.where(diagonal > 0, diagonal, max(1e-60 * diagonal.max(), 1e-200)))
    unit = metric / scale
    unit /= scale[:, None]
    np.fill_diagonal(unit, 1 + 1e-12 * len(unit))
    factor, failed = lapack.dpotrf(unit.T, overwrite_a=True)
    return None if failed else factor, scale
