"""A model's constraints alone, for telling an infeasible problem from an unbounded or a hard one."""

from dataclasses import replace

import numpy as np

from cvx_sa.arrays import Array
from cvx_sa.losses.base import SmoothLoss
from cvx_sa.losses.piecewise_linear import Nonpositive
from cvx_sa.model import Model, Term
from cvx_sa.rows.columns import Derived


def constraints_of(model: Model, start: Array) -> Model:
    """No objective, and the domains of the objective's losses as row constraints."""
    small, zero = model.small, np.zeros(model.small.size)
    kept = [term for term in model.terms if term.bound is not None or isinstance(term.loss, Nonpositive)]
    aimless = replace(small, P=0 * small.P, q=zero, l1=zero, constant=0.0)
    return Model(aimless, (*kept, *domains_of(model)), start=start)


def domains_of(model: Model) -> list[Term]:
    return [_domain(t) for t in model.terms if isinstance(t.loss, SmoothLoss) and t.loss.positive_domain]


def _domain(term: Term) -> Term:
    offset = Derived(np.negative, (term.offset,))
    return Term(Nonpositive(), term.rows, term.parts, -term.coefficients, -term.shift, offset)
