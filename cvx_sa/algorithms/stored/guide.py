"""The first step of a warm solve of smooth terms, taken on a sample so that one pass can often prove it.

The sample's sum differs from the whole by a small, smooth error. The last solution gives that error's value
and gradient exactly, and the solutions before keep its Hessian up to date. With those added, the sample
follows the whole much further than a quadratic does.
"""

from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from cvx_sa.algorithms.stored.caution import Caution
from cvx_sa.algorithms.stored.centre import Centre, Prices
from cvx_sa.algorithms.stored.draw import Request
from cvx_sa.algorithms.stored.estimator import Estimator
from cvx_sa.algorithms.stored.fold import Summary
from cvx_sa.algorithms.stored.proposal import Proposal
from cvx_sa.algorithms.stored.proposer import Proposer
from cvx_sa.algorithms.stored.stages import Stage
from cvx_sa.algorithms.stored.stopping import SMALL_STRAIN
from cvx_sa.arrays import Array
from cvx_sa.rows.stored import Rows

LARGEST_SHARE = 1 / 8  # of the rows, for a sample that saves time
MAX_STEPS = 8
SETTLED = 0.15  # of the tolerance
STALE = 1.0  # the total strain after which the sample's Hessian is formed again
WHOLE_HESSIAN_WIDTH = 200  # up to here, one Hessian of all rows costs no more than a few passes


@dataclass(frozen=True)
class Error:
    """The whole less the sample, as a quadratic about θ."""

    theta: Array
    value: float
    gradient: Array
    hessian: Array
    drift: Array | float = 0.0  # the part of the Hessian that is a forecast

    @staticmethod
    def between(whole: Summary, sample: Summary, request: Request) -> "Error":
        theta = request.theta
        hessian = np.zeros((len(theta),) * 2) if sample.hessian is None else whole.hessian - sample.hessian
        return Error(theta, whole.value - sample.value, whole.gradient - sample.gradient, hessian)

    def after(self, earlier: "Error", factor: float, metric: Array) -> "Error":
        """Updates the earlier Hessian by the least change, in the metric, that agrees with both gradients.

        The next step along a path should change it as much again. The term has grown by `factor` meanwhile.
        """
        step, hessian = self.theta - earlier.theta, factor * (earlier.hessian - earlier.drift)
        if not (length := step @ metric @ step) > 0:
            return replace(self, hessian=hessian)
        miss, along = self.gradient - factor * earlier.gradient - hessian @ step, metric @ step / length
        half = np.outer(miss - (miss @ step) / 2 * along, along)
        return replace(self, hessian=hessian + 2 * (half + half.T), drift=half + half.T)

    def added_to(self, summary: Summary, request: Request) -> Summary:
        move = request.theta - self.theta
        bend = self.hessian @ move
        return replace(
            summary,
            value=summary.value + self.value + move @ (self.gradient + bend / 2),
            gradient=summary.gradient + self.gradient + bend,
            hessian=None if summary.hessian is None else summary.hessian + self.hessian,
        )


class Guide:
    """Lives from one solve to the next."""

    def __init__(self, stage: Stage):
        self._stage = stage
        self._errors: list[Error] = []
        self._last: Centre | None = None  # the sample's latest fold, without the errors
        self._strain = np.inf  # since the sample's Hessians were formed
        self._traces: list[Array] = []  # of the first of those since the errors were measured, and the latest
        self._failed = False

    def suits(self, estimator: Estimator) -> bool:
        """Without a Hessian of all rows, a plain sample stands only for rows that are all alike."""
        return (
            not self._failed
            and self._stage.size <= LARGEST_SHARE * estimator.stage.size
            and all(tracker.asymptotic and tracker.well_conditioned for tracker in estimator.trackers)
            and (_is_narrow(estimator) or all(tracker.even for tracker in estimator.trackers))
        )

    def lead(self, estimator: Estimator, centre: Centre, tol: float) -> Centre:
        """A better centre on all rows, or else the same point."""
        proposer, goal = Proposer(Caution(estimator, tol), tol, None), SETTLED * tol * centre.size
        first = proposer.solve(centre, 0.03 * goal or None)
        if not goal / SETTLED < first.decrease < np.inf:
            return centre
        sampler = self._sampler(estimator)
        self._measure_errors(estimator, sampler, centre)
        if (trial := self._descend(estimator, sampler, proposer, first, goal)) is not None:
            prices = Prices().raised_to(first.prices, 2.0, ease=False)
            if trial.merit(prices) < centre.merit(prices):
                return trial
        self._failed = True
        for tracker in estimator.trackers:
            tracker.metric = None  # it may be from a point far away
        return estimator.restart(centre.x)

    def _descend(
        self, estimator: Estimator, sampler: Estimator, proposer: Proposer, proposal: Proposal, goal: float
    ) -> Centre | None:
        """Newton steps on the sample, and a pass where they end. None if they do not converge."""
        for _ in range(MAX_STEPS):
            before, last = proposal.centre, proposal.decrease
            if not (near := self._fold(sampler, proposal.step.x, before)).finite:
                return None
            sampler.accept(near, before)
            if not all(tracker.well_conditioned for tracker in sampler.trackers):
                return None
            if not (proposal := proposer.solve(near, 0.03 * goal)).decrease < last:
                return None
            if proposal.decrease <= goal and near.strain <= SMALL_STRAIN:
                return _on_all_rows(estimator, near, before)
        return None

    def _sampler(self, estimator: Estimator) -> Estimator:
        if self._last is None:  # it will be read many times, so a copy pays
            samples = {rows: Rows(own.slice(0, own.count)) for rows, own in self._stage.samples.items()}
            self._stage = replace(self._stage, samples=samples)
        return estimator.on(self._stage)

    def _measure_errors(self, estimator: Estimator, sampler: Estimator, centre: Centre) -> None:
        requests, last = [Request(each.term, each.theta) for each in centre.requests], self._last
        olds = [] if last is None else last.requests
        factors = [new.term.multiple_of(old.term) for new, old in zip(requests, olds, strict=False)]
        if last is None or not all(factors) or self._has_flattened:
            whole = centre.summaries
            if _is_narrow(estimator):
                requests = [replace(each, curvature_rows=np.inf, single=True) for each in requests]
                whole = estimator.fold_all(requests)
            self._errors = list(map(Error.between, whole, sampler.fold_all(requests), requests))
            self._strain, self._traces = np.inf, []
            return
        if np.array_equal(last.x, centre.x):
            sampled = [
                replace(old, hessian=None).scaled(by) for old, by in zip(last.summaries, factors, strict=True)
            ]
        else:
            sampled = sampler.fold_all(requests)
        errors = map(Error.between, centre.summaries, sampled, requests)
        metrics = (cast(Array, tracker.metric) for tracker in sampler.trackers)
        self._errors = list(map(Error.after, errors, self._errors, factors, metrics))
        self._traces = [traces * factors for traces in self._traces]

    @property
    def _has_flattened(self) -> bool:
        """Then the errors' Hessians are too large wherever no step has corrected them."""
        return not self._traces or bool(np.any(2 * self._traces[-1] < self._traces[0]))

    def _fold(self, sampler: Estimator, x: Array, before: Centre) -> Centre:
        rows, move = np.inf if self._strain > STALE else 0, x - before.x
        requests = [
            Request(term, term.theta(x), curvature_rows=rows, single=True, step=term.coefficients @ move)
            for term in (tracker.term for tracker in sampler.trackers)
        ]
        self._last = last = Centre(before.small, x, requests, sampler.fold_all(requests))
        self._strain = 0.0 if rows else self._strain + last.strain
        if rows:
            self._traces[1:] = [np.array([np.trace(cast(Array, each.hessian)) for each in last.summaries])]
        return replace(last, summaries=list(map(Error.added_to, self._errors, last.summaries, requests)))


def _is_narrow(estimator: Estimator) -> bool:
    return all(tracker.width <= WHOLE_HESSIAN_WIDTH for tracker in estimator.trackers)


def _on_all_rows(estimator: Estimator, near: Centre, before: Centre) -> Centre:
    """Where rows are all alike, the sample's Hessians stand for them, and so does the sample's strain."""
    if not all(tracker.even for tracker in estimator.trackers):
        return estimator.evaluate(near.x, before=before)
    centre = estimator.evaluate(near.x)
    summaries = [
        replace(own, strain=its.strain) for own, its in zip(centre.summaries, near.summaries, strict=True)
    ]
    return replace(centre, requests=near.requests, summaries=summaries)
