"""Exponential tails, as where a category has only one label.

There each Newton step moves the scores by 1 and divides what is left to gain by e. Once nothing else is left,
one long step does the work of many.
"""

from dataclasses import replace

import numpy as np

from cvx_sa.algorithms.step.subproblem import Local, solve_subproblem
from cvx_sa.algorithms.stored.caution import Caution
from cvx_sa.algorithms.stored.centre import Centre
from cvx_sa.algorithms.stored.estimator import Estimator
from cvx_sa.algorithms.stored.proposal import Proposal
from cvx_sa.algorithms.stored.proposer import Proposer
from cvx_sa.algorithms.stored.rays import down_the_tail, never_rises
from cvx_sa.algorithms.stored.stopping import SAFETY, SMALL_STRAIN, Judge
from cvx_sa.arrays import Array
from cvx_sa.ipm.program import Status
from cvx_sa.losses.extension import needs_extension

RATIOS = (0.25, 0.45)  # of successive decreases, about 1/e
STRAINED = 0.5
NEAR, BOTTOM = 1e-3, 1e-23  # decreases, relative to the objective


def is_on_tail(proposal: Proposal, ratio: float) -> bool:
    centre = proposal.centre
    return (
        RATIOS[0] < ratio < RATIOS[1]
        and proposal.sound
        and not proposal.live
        and proposal.decrease < NEAR * centre.magnitude
        and all(request.curvature_rows for request in centre.requests if request.step is not None)
        and centre.strain > STRAINED
    )


def leap(estimator: Estimator, proposal: Proposal, tol: float) -> Centre | None:
    """As far along the step as the tolerance asks, and so not past all sign of the tail. None if it fails."""
    centre, prices = proposal.centre, proposal.prices
    steps = 1 + np.log(proposal.decrease / (tol * centre.size))
    x = centre.x + steps * proposal.move
    if not steps > 2 or centre.small.violation(x) > tol:
        return None
    trial = estimator.evaluate(x, True, centre)
    # The step spends what the tail frees in a limit, so a long one overspends. The next step mends that.
    before, after = (each.merit(prices) - each.unused_worth(prices) for each in (centre, trial))
    return estimator.accept(trial, centre) if after <= before - proposal.decrease else None


def is_endless(judge: Judge, proposal: Proposal) -> bool:
    """Whether the tail goes on for ever, and hides no gain.

    A few rows with a huge entry, such as a code for a missing value, hide the slope of all the others in that
    column. It shows far down the tail, where those rows have lost their curvature.
    """
    estimator, centre = judge.estimator, proposal.centre
    left, tolerance = judge.estimate(centre), judge.tolerance(centre)
    # What is left may be little only beside a start that an exponential or a pole has made huge.
    may_start_high = any(needs_extension(tracker.original.loss) for tracker in estimator.trackers)
    if left > tolerance and may_start_high and not never_rises(estimator, proposal):
        return False
    little = max(tolerance, 2 * left)
    if (far := down_the_tail(estimator, proposal)) is None:
        return False
    aside = estimator.on(estimator.stage)
    aside.trackers = list(map(replace, estimator.trackers))
    beyond = Proposer(Caution(aside, 1e-6), 1e-6, None).solve(aside.accept(far), little / 100)
    return not little < beyond.decrease < np.inf


def gap_by_tangents(judge: Judge, proposal: Proposal) -> float | None:
    """One within the tolerance, on a tail that bounds or a ridge hold. Only the others' curvature counts."""
    estimator, centre, small = judge.estimator, proposal.centre, proposal.centre.small
    is_held = (
        (small.P.diagonal() > 0) | np.isfinite(small.upper - small.lower) | (abs(small.G).sum(axis=0) > 0)
    )
    if (
        not (is_held & (small.lower < small.upper)).any()
        or proposal.live
        or not all(t.smooth and not (t.term.root or t.chordal) for t in estimator.trackers)
    ):
        return None

    def flattened(local: Local) -> Local:
        is_free = abs(local.term.coefficients) @ is_held == 0
        return replace(local, hessian=local.hessian * np.outer(is_free, is_free))

    def bound(at: Centre) -> tuple[float, Array]:
        step = solve_subproblem(
            small, at.x, list(map(flattened, estimator.locals(at))), 1e-9, judge.accuracy(centre)
        )
        least = at.objective + step.least_change if step.status == Status.OPTIMAL else -np.inf
        return SAFETY * abs(centre.objective + centre.repair_cost(proposal.prices) - least), step.x

    gap, x = bound(centre)
    if not gap <= judge.tolerance(centre):
        return None
    # The tangents count only where the free unknowns are at their best.
    settled = estimator.evaluate(np.where(is_held, centre.x, x), before=centre)
    gap = max(gap, bound(settled)[0])
    return gap if gap <= judge.tolerance(centre) and settled.strain <= SMALL_STRAIN else None


def is_at_bottom(proposal: Proposal) -> bool:
    """Any further down, a step would take the tail's slope for noise, and with it all that the tail hides."""
    return proposal.centre.strain > STRAINED and proposal.decrease < BOTTOM * proposal.centre.size
