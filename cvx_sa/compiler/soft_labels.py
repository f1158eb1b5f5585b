"""A multinomial's labels that add up to 1 only to within rounding, as they do in single precision.

Where nothing holds a shift of all of a row's scores, the objective would fall along it for ever.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from cvx_sa.algorithms.stored.faint import is_nonlinear
from cvx_sa.algorithms.stored.stages import spaced
from cvx_sa.arrays import Array, dense
from cvx_sa.losses.log_sum_exp import LogSumExp
from cvx_sa.model import Model, Term
from cvx_sa.rows.columns import Derived, keys, read
from cvx_sa.rows.stored import Rows

EXACT, ROUNDED = 1e-14, 5e-5  # errors in a row's sum; the second covers five decimals


def with_whole_labels(model: Model) -> Model:
    def whole(term: Term) -> Term:
        if isinstance(term.loss, LogSumExp) and _may_shift(term, model) and _is_rounded(term):
            return replace(term, tilt=Derived(_rescaled, (term.weight, term.tilt)))
        return term

    return replace(model, terms=tuple(map(whole, model.terms)))


def _may_shift(term: Term, model: Model) -> bool:
    """Whether some column, such as the intercept's, has a free coefficient in every score."""
    is_held = is_nonlinear(model) | (abs(model.small.G).sum(axis=0) > 0)
    for other in model.terms:
        is_held[other.columns] |= not isinstance(other.loss, LogSumExp)
    is_free = abs(term.coefficients) @ ~is_held > 0
    by_part = np.split(is_free, np.cumsum([part.width * len(part.scores) for part in term.parts])[:-1])
    return any(
        len(part.scores) == term.scores and own.reshape(term.scores, -1).all(axis=0).any()
        for part, own in zip(term.parts, by_part, strict=True)
    )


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
