"""Exponential tails, as where a category has only one label.

There each Newton step moves the scores by 1 and divides what is left to gain by e. Once nothing else is left,
one long step does the work of many.
"""

import numpy as np

from cvx_sa.algorithms.stored.centre import Centre
from cvx_sa.algorithms.stored.estimator import Estimator
from cvx_sa.algorithms.stored.proposal import Proposal

RATIOS = (0.25, 0.45)  # of successive decreases, about 1/e
STRAINED = 0.5
NEAR = 1e-3  # a decrease, relative to the objective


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
