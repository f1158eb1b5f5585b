"""A bound on the objective that holds at sight. At an optimum of zero, steps are too rough to give one."""

import numpy as np

from cvx_sa.arrays import Array
from cvx_sa.model import Model, Term

ROUNDS = 3  # in which signs spread from one constraint to the next


def floor(model: Model) -> float:
    """The objective's constant, if its other parts are never negative. Otherwise −∞."""
    q = model.small.q
    if (q < 0).any() or not all(_is_nonneg(term) for term in model.terms if term.bound is None):
        return -np.inf
    return model.small.constant if not q.any() or _nonneg_unknowns(model)[q > 0].all() else -np.inf


def _is_nonneg(term: Term) -> bool:
    return term.loss.least_is_zero and term.tilt == 0.0


def _nonneg_unknowns(model: Model) -> Array:
    """By their bounds, or as they lie above a norm, a sum of losses or other such unknowns."""
    small, cones = model.small, model.small.cones
    found = small.lower >= 0
    for bound in {term.bound for term in model.terms} - {None}:
        found[bound] |= all(_is_nonneg(term) for term in model.terms if term.bound == bound)
    rows = cones.starts()[cones.zero : cones.zero + cones.nonneg + len(cones.soc)]
    G = small.G[rows[small.h[rows] <= 0]]
    above, below = G < 0, G > 0
    for _ in range(ROUNDS):
        found |= ((above.sum(axis=1) == 1) & ~(below @ ~found)) @ above
    return found
