"""A smooth risk that is limited to zero.

It has no slope there, so no multiplier exists and Newton's method has nothing to go by. The sum of the
scores' sizes is zero at the same points, and its kinks make the problem a linear one.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from cvx_sa.algorithms.stored.resolution import least_scores
from cvx_sa.ipm.program import Program
from cvx_sa.losses.huber import Huber
from cvx_sa.losses.piecewise_linear import Hinge
from cvx_sa.losses.power import AbsolutePower
from cvx_sa.losses.square import Square
from cvx_sa.model import Model, Term
from cvx_sa.rows.columns import Column, Derived
from cvx_sa.rows.stored import Rows

TINY = 1e-12  # a larger limit is not looked at


def with_kinks(model: Model) -> Model:
    """A limit within rounding of zero becomes zero, or else it would set the units of the steps."""
    for bound in {term.bound for term in model.terms if term.bound is not None}:
        small, own = model.small, [term for term in model.terms if term.bound == bound]
        limit = small.upper[bound]
        if 0 <= limit < TINY and all(map(_is_risk, own)) and limit <= sum(_least(t, small) for t in own):
            terms = tuple(_kinked(term) if term.bound == bound else term for term in model.terms)
            upper = np.where(np.arange(small.size) == bound, 0.0, small.upper)
            model = replace(model, small=replace(small, upper=upper), terms=terms)
    return model


def _is_risk(term: Term) -> bool:
    is_plain = isinstance(term.rows, Rows) and term.tilt == 0.0
    return is_plain and isinstance(term.loss, Square | Huber | AbsolutePower)


def _least(term: Term, small: Program) -> float:
    """Its value if the scores owe nothing but to the least moves that count."""
    assert isinstance(term.rows, Rows)
    chunk, scores = least_scores(term, small)
    return term.finish(float(np.mean(chunk.weight * term.loss.value(scores))) * term.rows.count)


def _kinked(term: Term) -> Term:
    """|z| is 2·max(z, 0) − z. With these weights the new limit's multiplier also serves for a norm."""
    assert isinstance(term.rows, Rows)
    count, is_even = term.rows.count, bool(term.loss.value(-np.ones(1))[0])

    def times(factor: float) -> Column:
        root = partial(_root, factor / count**0.5)
        return root(term.weight) if isinstance(term.weight, float) else Derived(root, (term.weight,))

    tilt = times(-1.0) if is_even else 0.0
    return replace(term, loss=Hinge(), weight=times(1.0 + is_even), tilt=tilt, root=False)


def _root(factor: float, weight: Any) -> Any:
    return factor * weight**0.5
