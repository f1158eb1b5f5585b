"""What can honestly be said about a point that a stochastic approximation reached."""

from dataclasses import replace

import numpy as np
import scipy.sparse as sp

from cvx_sa.algorithms.approximation.region import with_objective
from cvx_sa.arrays import Array
from cvx_sa.ipm.program import Duals, Program, Status
from cvx_sa.ipm.solver import solve
from cvx_sa.model import Model
from cvx_sa.report import Report, Result, TermResult


def infeasibility(model: Model) -> Result | None:
    """The certificate, if the constraints cannot be met."""
    small, nothing = model.small, np.zeros(model.small.size)
    if not len(small.h) and np.all(small.lower <= small.upper):
        return None
    found = solve(with_objective(small, nothing, nothing))
    if found.status is not Status.INFEASIBLE:
        return None
    terms = tuple(TermResult(np.nan, 0.0) for _ in model.terms)
    return Result(found.status, found.x, np.inf, found.duals, terms, Report())


def objective(model: Model, x: Array, values: Array) -> float:
    """With these values for the row terms. It is NaN if a noisy term has no value."""
    total = model.small.objective(x) + float(values.sum())
    for term in model.noisy:
        total += (
            np.nan if term.value is None else term.weight * term.value(term.coefficients @ x + term.shift)
        )
    return total


def multipliers(small: Program, x: Array, gradient: Array) -> Duals:
    """Those of the small part against the sampled terms' gradient, with a weak pull towards x."""
    slope = gradient + small.P @ x + small.q
    if not len(small.h):
        up, down = (np.where(sign * (x - small.kink) >= 0, small.l1, -small.l1) for sign in (1, -1))
        lower = np.where(small.lower > -np.inf, np.maximum(slope + up, 0), 0)
        return Duals(np.zeros(0), lower, np.where(small.upper < np.inf, np.maximum(down - slope, 0), 0))
    pull = (np.abs(slope).max() or 1.0) / (np.abs(x).max() or 1.0)
    P = sp.csr_array(small.P) + pull * sp.eye_array(small.size)
    return solve(replace(small, P=P, q=small.q + gradient - pull * x)).duals


def tangent_gap(small: Program, x: Array, gradient: Array) -> float:
    """A convex term lies above its tangent, so with the exact gradient this bounds the gap."""
    tangent = replace(small, q=small.q + gradient)
    solution = solve(tangent, 1e-10)
    return (
        max(tangent.objective(x) - solution.dual_objective, 0.0)
        if solution.status is Status.OPTIMAL
        else np.inf
    )
