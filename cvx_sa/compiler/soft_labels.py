"""A multinomial's labels that add up to 1 only to within rounding, as they do in single precision.

Where nothing holds a shift of all of a row's scores, the objective would fall along it for ever.
"""

from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np

from cvx_sa.algorithms.stored.faint import data_of, is_nonlinear
from cvx_sa.algorithms.stored.stages import spaced
from cvx_sa.arrays import Array, dense
from cvx_sa.losses.log_sum_exp import LogSumExp
from cvx_sa.model import Model, Term
from cvx_sa.rows.columns import Batch, Column, Derived, keys, read
from cvx_sa.rows.stored import Rows
from cvx_sa.rows.threads import Workers

EXACT, ROUNDED = 1e-14, 5e-5  # errors in a row's sum; the second covers five decimals


def with_whole_labels(model: Model) -> Model:
    def whole(term: Term) -> Term:
        if isinstance(term.loss, LogSumExp) and _falls_for_ever(term, model):
            return replace(term, tilt=Derived(_rescaled, (term.weight, term.tilt)))
        return term

    return replace(model, terms=tuple(map(whole, model.terms)))


def _falls_for_ever(term: Term, model: Model) -> bool:
    """By a shift in some column, such as the intercept's. A bound may leave only the way uphill."""
    up, down = (_may_shift(term, model, sign) for sign in (1, -1))
    if not ((up | down).any() and _is_rounded(term)):
        return False
    if (up & down).any():
        return True
    shifts = partial(_slopes, term.detached, data_of(term, 0, up | down))
    slopes = cast(Rows, term.rows).reduce(shifts, Workers())
    return bool(np.where(up[up | down], slopes < 0, slopes > 0).any())


def _may_shift(term: Term, model: Model, sign: int) -> Array:
    """For each column of the first score, whether its coefficient can run this way in every score."""
    small = model.small
    unboxed = replace(small, lower=np.full(small.size, -np.inf), upper=np.full(small.size, np.inf))
    is_held = is_nonlinear(replace(model, small=unboxed)) | (abs(small.G).sum(axis=0) > 0)
    is_held |= is_nonlinear(model) & (small.q != 0)
    for other in model.terms:
        is_held[other.columns] |= not isinstance(other.loss, LogSumExp)
    rises, falls = (~is_held & np.isinf(bound) for bound in (small.upper, small.lower))
    is_free = (sign * term.coefficients > 0) @ rises | (sign * term.coefficients < 0) @ falls
    by_part = np.split(is_free, np.cumsum([part.width * len(part.scores) for part in term.parts])[:-1])
    return np.concatenate(
        [
            own.reshape(len(part.scores), -1).all(axis=0) & (len(part.scores) == term.scores)
            for part, own in zip(term.parts, by_part, strict=True)
            if 0 in part.scores
        ]
    )


def _slopes(term: Term, data: Column, batch: Batch, start: int) -> Array:
    """Of the term, along a shift in each column of the data."""
    return (read(term.weight, batch) + dense(read(term.tilt, batch)).sum(axis=1)) @ read(data, batch)


def _is_rounded(term: Term) -> bool:
    """In a few rows from all over."""
    if not isinstance(term.rows, Rows) or not keys(term.tilt):
        return False
    labels = Rows({key: term.rows.arrays[key] for key in keys(term.weight) | keys(term.tilt)})
    batch = labels.take(spaced(labels))
    return bool(np.abs(_sums(read(term.weight, batch), dense(read(term.tilt, batch))) - 1).max() > EXACT)


def _rescaled(weight: Any, tilt: Any) -> Array:
    return dense(tilt) / _sums(weight, dense(tilt))[:, None]


def _sums(weight: Any, tilt: Array) -> Array:
    """Of each row's labels, or 1 if rounding does not explain the difference."""
    with np.errstate(all="ignore"):
        sums = -tilt.sum(axis=1) / weight
    return np.where(np.abs(sums - 1) < ROUNDED, sums, 1.0)
