"""From the state of a search to its Result."""

from dataclasses import replace

import numpy as np

from cvx_sa.algorithms.stored.centre import Centre
from cvx_sa.algorithms.stored.draw import Request
from cvx_sa.algorithms.stored.estimator import Estimator
from cvx_sa.algorithms.stored.proposal import Proposal
from cvx_sa.algorithms.stored.stages import all_rows
from cvx_sa.arrays import Array
from cvx_sa.ipm.program import Duals, Status
from cvx_sa.report import Result, TermResult


def true_centre(estimator: Estimator, x: Array) -> Centre:
    """The terms on all rows, with their own losses. It does not count against the budgets."""
    model, estimator.stage = estimator.model, all_rows(estimator.model.terms)
    requests = [Request(term, term.theta(x)) for term in model.terms]
    centre = Centre(model.small, x, requests, estimator.fold_all(requests, counted=False))
    if not centre.finite:
        estimator.require_finite()
    return centre


def at_point(estimator: Estimator, status: Status, centre: Centre, proposal: Proposal | None) -> Result:
    """The point, with the duals of a proposal made at or just before it."""
    small, report = centre.small, estimator.monitor.report
    if proposal is None or proposal.decrease == np.inf:
        duals = Duals(np.zeros(len(small.h)), np.zeros(small.size), np.zeros(small.size))
        return Result(
            status, centre.x, centre.objective, duals, tuple(map(TermResult, centre.values)), report
        )
    terms = _term_results(estimator, proposal, centre.values)
    return Result(status, centre.x, centre.objective, proposal.step.duals, terms, report)


def infeasible(estimator: Estimator, duals: Duals, proposal: Proposal | None = None) -> Result:
    """Without a proposal, the certificate is the small part's alone."""
    terms = tuple(TermResult(np.nan, 0.0) for _ in estimator.trackers)
    if proposal is not None:
        without_objective = replace(proposal, prices=replace(proposal.prices, objective=0.0))
        terms = _term_results(estimator, without_objective, proposal.centre.values)
    return Result(
        Status.INFEASIBLE, np.zeros(len(duals.lower)), np.inf, duals, terms, estimator.monitor.report
    )


def unbounded(estimator: Estimator, ray: Array, duals: Duals) -> Result:
    terms = tuple(TermResult(np.nan, 0.0) for _ in estimator.trackers)
    return Result(Status.UNBOUNDED, ray, -np.inf, duals, terms, estimator.monitor.report)


def _term_results(estimator: Estimator, proposal: Proposal, values: list[float]) -> tuple[TermResult, ...]:
    found = []
    for k, (tracker, value) in enumerate(zip(estimator.trackers, values, strict=True)):
        term, live, duals = tracker.term, proposal.live.get(k), proposal.step.live_duals[k]
        multiplier = (
            proposal.prices.objective if term.bound is None else proposal.step.multipliers[term.bound]
        )
        if tracker.constraint:
            multiplier = 1.0
        elif term.root:
            multiplier /= 2 * value or np.inf
        if k in proposal.slopes:
            found.append(TermResult(value, multiplier, np.arange(tracker.all_rows), proposal.slopes[k]))
        elif live is None or duals is None or multiplier <= 0:
            found.append(TermResult(value, multiplier))
        else:
            slopes = live.loss.slope(live.scores) + duals / (multiplier * live.weight * live.chances)
            request = proposal.centre.requests[k]  # a row on the kink has the slope that the proof gave it
            tangent = None if tracker.smooth else (request.term.loss, request.theta)
            found.append(TermResult(value, multiplier, live.indices, slopes, tangent))
    return tuple(found)
