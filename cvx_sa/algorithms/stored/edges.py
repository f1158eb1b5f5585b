"""Moves a solution off the edge of a domain, where rounding would make an evaluation NaN.

A row can rest there if its loss has no weight, is finite at the edge, as z^1.5 is, or lies in a limit with
room to spare: among a million rows, one logarithm can be −700 and hardly move their mean.
"""

from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import lsmr

from cvx_sa.algorithms.monitor import Monitor
from cvx_sa.algorithms.stored.centre import Prices
from cvx_sa.algorithms.stored.estimator import Estimator
from cvx_sa.algorithms.stored.outcome import true_centre
from cvx_sa.arrays import Array, Matrix
from cvx_sa.chunk import Chunk
from cvx_sa.ipm.program import Program, Status
from cvx_sa.ipm.scaling import reciprocal, rescale
from cvx_sa.losses.piecewise_linear import Nonpositive
from cvx_sa.model import Model, Term
from cvx_sa.options import STORED_TOL, Options
from cvx_sa.report import Result
from cvx_sa.rows.columns import Batch
from cvx_sa.rows.stored import Rows
from cvx_sa.rows.threads import Workers, workers

MARGIN = 1e-13  # of a score's terms: more than rounding, and much less than any tolerance
REACH = 1e-6  # the most that an unknown may change, as a share of itself
ON_THE_EDGE = "Some rows lie within rounding of the edge of a loss's domain."


def off_the_edge(model: Model, result: Result, domains: list[Term], options: Options) -> Result:
    """The result at a point inside these row constraints. It is optimal only if it measures up there."""
    if result.status not in (Status.OPTIMAL, Status.INACCURATE):
        return result
    with workers(options.threads) as pool:
        x = moved_inside(result.x, domains, model.small, pool)
        return result if x is result.x else moved(model, result, x, ON_THE_EDGE, options, pool)


def moved(
    model: Model, result: Result, x: Array, why: str, options: Options, pool: Workers, zero: float = 0.0
) -> Result:
    """The result at a point nearby. If it does not measure up there, `why` is the message.

    An optimum that is smaller than the gap has no size of its own, and may have a gap of up to `zero`.
    """
    estimator, tol, report = (
        Estimator(model, Monitor(options), pool),
        options.tol or STORED_TOL,
        result.report,
    )
    old, new = (true_centre(estimator, point) for point in (result.x, x))
    constraints = [term for term in model.terms if isinstance(term.loss, Nonpositive)]
    rows = _edges(x, constraints, pool)[0] if constraints else np.zeros(0)
    residuals = [new.violation, *rows, *(new.excesses[bound] / new.scales[bound] for bound in new.excesses)]
    allowed, prices = max(tol * new.size, report.gap + new.rounding), _prices(model, result)
    report.gap += abs(new.objective - old.objective) + max(new.penalty(prices) - old.penalty(prices), 0.0)
    report.gap += float(np.abs(result.duals.z) @ np.abs(model.small.G @ (x - result.x)))
    holds = (report.gap <= allowed or abs(old.objective) <= report.gap <= zero) and max(residuals) <= tol
    if result.status == Status.OPTIMAL and not holds:
        result, report.message = replace(result, status=Status.INACCURATE), why
    terms = tuple(replace(own, value=value) for own, value in zip(result.terms, new.values, strict=True))
    return replace(result, x=x, objective=new.objective, terms=terms)


def _prices(model: Model, result: Result) -> Prices:
    sums, rows = {}, {}
    for k, (term, own) in enumerate(zip(model.terms, result.terms, strict=True)):
        if term.bound is not None:
            sums[term.bound] = own.multiplier * 2 * own.value if term.root and own.value else own.multiplier
        elif isinstance(term.loss, Nonpositive) and own.slopes is not None:
            rows[k] = own.multiplier * float(own.slopes.sum())
    return Prices(1.0, sums, rows)


def moved_inside(x: Array, domains: list[Term], small: Program, pool: Workers) -> Array:
    """A point with the domains' scores below zero, if one is within reach. Otherwise x itself."""
    if not domains:
        return x
    scores, jacobian = _edges(x, domains, pool)
    if not (scores > -MARGIN / 2).any():
        return x
    near, sizes = scores > -100 * max(scores.max(), MARGIN), np.abs(x) * ~small.holds(x)
    equations = _per_terms(sp.csr_array(small.G)[: small.cones.zero], x)[0]
    moves = np.append(-np.maximum(scores[near] + MARGIN, 0), np.zeros(small.cones.zero))
    matrix = sp.vstack([jacobian[near], equations]) @ sp.diags_array(sizes)
    shares = lsmr(matrix, moves, atol=1e-12, btol=1e-12, maxiter=200)[0]
    return np.clip(x + sizes * shares, small.lower, small.upper) if np.abs(shares).max() <= REACH else x


def _edges(x: Array, constraints: list[Term], pool: Workers) -> tuple[Array, Matrix]:
    """The scores and gradients of the rows near or past their bound, relative to their terms."""
    edges = [
        (scores, sp.csr_array(jacobian) @ term.coefficients)
        for term in constraints
        for scores, jacobian in cast(Rows, term.rows).reduce(
            partial(_edge, term.detached, term.theta(x)), pool
        )
    ]
    jacobian, units = _per_terms(sp.vstack([each[1] for each in edges], "csr"), x)
    return np.concatenate([each[0] for each in edges]) * units, jacobian


def _per_terms(matrix: Matrix, x: Array) -> tuple[Matrix, Array]:
    units = reciprocal(abs(matrix) @ np.abs(x))
    return rescale(matrix, units, np.ones(len(x))), units


def _edge(term: Term, theta: Array, batch: Batch, start: int) -> list[tuple[Array, Matrix]]:
    chunk = Chunk(term, batch)
    scores = chunk.scores(theta)
    rows = np.flatnonzero(scores >= 1e-6 * scores.min())
    return [(scores[rows], chunk.take(rows).jacobian(np.ones(len(rows))))]
