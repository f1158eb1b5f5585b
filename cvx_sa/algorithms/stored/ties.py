"""A lower bound where a great many rows tie on their kink, as when a rare class is not worth predicting.

A tied row may take any slope between those of its two sides, and a bound needs slopes that balance. Newton
steps on the loss with its kink slightly rounded find such slopes, without holding the rows. A few live rows
then take up what is left of the imbalance.
"""

from dataclasses import replace
from typing import cast

import numpy as np

from cvx_sa.algorithms.step.merging import merge_duplicates
from cvx_sa.algorithms.stored.caution import Caution
from cvx_sa.algorithms.stored.centre import Centre
from cvx_sa.algorithms.stored.estimator import Estimator
from cvx_sa.algorithms.stored.live import Candidates
from cvx_sa.algorithms.stored.proposal import Proposal
from cvx_sa.algorithms.stored.proposer import Proposer
from cvx_sa.algorithms.stored.stopping import Judge
from cvx_sa.chunk import Chunk
from cvx_sa.losses.piecewise_linear import Hinge, Maximum
from cvx_sa.losses.rounding import Minorant, Rounded

WIDTH = 1e-5  # of the typical score: far above a tie's, and its square is far below the tolerance
MAX_STEPS = 14
CONVERGING = 0.03  # a ratio of successive decreases


def tied_terms(estimator: Estimator, centre: Centre) -> list[int]:
    """The terms with more rows on their kink than a pass keeps at first."""
    pairs = enumerate(zip(estimator.trackers, centre.summaries, strict=True))
    return [
        k
        for k, (tracker, summary) in pairs
        if summary.live is not None and summary.live.is_crowded and not tracker.keeps_ties
    ]


def resolve_ties(judge: Judge, centre: Centre, tied: list[int]) -> Centre:
    """A centre that is proved optimal by balancing the ties' slopes, or else one with the ties live."""
    estimator = judge.estimator
    bound = _bound(estimator, centre, tied, judge.tol or 1e-12, judge.accuracy(centre))
    if bound is not None and bound.sound:
        judge.hear(bound)
        if judge.is_solved(centre):
            return centre
        if judge.is_solved(end := estimator.evaluate(bound.step.x, before=centre, live=False)):
            return end
    for k in tied:
        estimator.trackers[k].keeps_ties = True
    return estimator.restart(centre.x)


def _bound(
    estimator: Estimator, centre: Centre, tied: list[int], tol: float, gap: float | None
) -> Proposal | None:
    """A proposal whose subproblem lies below the model. None if the slopes do not balance at this point."""
    if not all(tracker.bounds_below for tracker in estimator.trackers):
        return None
    if not all(_has_distinct_ties(estimator, centre, k) for k in tied):
        return None
    scratch = estimator.on(estimator.stage)
    scratch.trackers = [replace(tracker, effort=1.0) for tracker in estimator.trackers]
    for k in tied:
        tracker, width = scratch.trackers[k], WIDTH * (centre.summaries[k].typical_score or 1.0)
        tracker.use_loss(Rounded(cast(Hinge | Maximum, tracker.term.loss), width))
    proposer = Proposer(Caution(scratch, tol), tol, None)
    centre, last = scratch.restart(centre.x), np.inf
    for _ in range(MAX_STEPS):
        proposal = proposer.solve(centre, gap)
        if not proposal.decrease < last:
            return None
        if proposal.decrease <= CONVERGING * last < np.inf:
            return proposer.solve(_minorant(scratch, proposal, tied), gap)
        trial, last = scratch.evaluate(proposal.step.x, True, centre), proposal.decrease
        if not trial.finite:
            return None
        centre = scratch.accept(trial, centre)
    return None


def _has_distinct_ties(estimator: Estimator, centre: Centre, k: int) -> bool:
    """Duplicates are better merged. Discrete data also ties at points that are not optimal."""
    tracker, ties = estimator.trackers[k], cast(Candidates, centre.summaries[k].live).indices
    if not isinstance(tracker.term.loss, Hinge | Maximum):
        return False
    some = Chunk(tracker.term, estimator.rows(tracker).take(ties[:: len(ties) // 500]))
    return len(merge_duplicates(some.jacobians()[0], np.zeros(some.count))[0]) > 0.9 * some.count


def _minorant(estimator: Estimator, proposal: Proposal, tied: list[int]) -> Centre:
    """At the proposal's end, with the true loss in the live rows and the rounded slopes in the others."""
    for tracker in (estimator.trackers[k] for k in tied):
        tracker.use_loss(Minorant(cast(Rounded, tracker.term.loss)))
        tracker.steepness, tracker.even = np.inf, True
    centre = estimator.evaluate(proposal.step.x, before=proposal.centre)
    summaries, lives = list(centre.summaries), {}
    for k in tied:
        tracker, live, summary = estimator.trackers[k], estimator.live_rows(centre, k), summaries[k]
        assert live is not None
        batch = estimator.rows(tracker).take(live.indices)
        true, below = Chunk(tracker.original, batch), Chunk(tracker.term, batch)
        (values, slopes), (lower, rounded) = true.losses(live.scores), below.losses(live.scores)
        value, gradient = np.sum(values - lower), true.adjoint(slopes - rounded)
        summaries[k] = replace(summary, value=summary.value + value, gradient=summary.gradient + gradient)
        lives[k] = replace(live, loss=cast(Hinge | Maximum, tracker.original.loss))
    return Centre(centre.small, centre.x, centre.requests, summaries, lives)
