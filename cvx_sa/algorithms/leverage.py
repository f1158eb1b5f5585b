"""Leverage: how much of a metric one row makes up, and so how far a step can move that row."""

from enum import IntEnum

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


def leverage_axes(metric: Array) -> Array:
    """Directions that give leverages exactly, where a sketch's give them roughly."""
    scale, sizes, axes = unit_axes(metric)
    return (axes / np.sqrt(np.maximum(sizes, 1e-12 * len(sizes)))).T / scale


def leverages(moves: Array, weight: Array | float) -> Array:
    """Of each row, from its scores' moves along those directions."""
    return weight * row_squares(moves)


def row_squares(values: Array) -> Array:
    """The sum of squares over all axes but the last, which is the rows'."""
    table = values.reshape(-1, values.shape[-1])
    return np.einsum("kn,kn->n", table, table)


def unit_axes(metric: Array, fallback: Array | float = 0.0) -> tuple[Array, Array, Array]:
    """The scales that give a unit diagonal, and the eigenvalues and eigenvectors in them.

    `fallback` stands in where the diagonal is zero.
    """
    scale = _scales(np.where(metric.diagonal() > 0, metric.diagonal(), fallback))
    return scale, *np.linalg.eigh(metric / scale / scale[:, None])


class Condition(IntEnum):
    MAYBE_FLAT, POOR, GOOD = range(3)  # single precision holds a good metric


def condition(metric: Array) -> Condition:
    """Good if no column is nearly empty or a mix of the others."""
    factor, scale = _unit_factor(metric)
    if factor is None or not (metric.diagonal() > 0).all():
        return Condition.MAYBE_FLAT
    if factor.diagonal().min() > 0.03 and 1e-12 < scale.min() <= scale.max() < 1e12:
        return Condition.GOOD
    least_curvature = lapack.dpocon(factor, 1.0)[0]  # within a factor of √(its order), in the factor's units
    return Condition.POOR if least_curvature > 1e-7 else Condition.MAYBE_FLAT


def _unit_factor(metric: Array) -> tuple[Array | None, Array]:
    """The Cholesky factor of the metric scaled to a unit diagonal, and those scales."""
    scale = _scales(metric.diagonal())
    unit = metric / scale
    unit /= scale[:, None]
    np.fill_diagonal(unit, 1 + 1e-12 * len(unit))
    factor, failed = lapack.dpotrf(unit.T, overwrite_a=True)
    return None if failed else factor, scale


def _scales(diagonal: Array) -> Array:
    return np.sqrt(np.where(diagonal > 0, diagonal, max(1e-60 * diagonal.max(), 1e-200)))
