"""The first pass of least squares over many rows, in pieces with a step after each: it does the work of two.

A step with the sampled Hessian Ĥ leaves an error of (H − Ĥ)·move. The pieces shorten that move. Each is
folded at the point that brings the rows' mean point to the best estimate so far, so their gradients add up
to nearly the gradient at that estimate, whatever Ĥ is.
"""

from functools import reduce
from operator import add
from typing import cast

from cvx_sa.algorithms.stored.centre import Centre
from cvx_sa.algorithms.stored.descent import Descent
from cvx_sa.algorithms.stored.draw import Request
from cvx_sa.algorithms.stored.estimator import Estimator
from cvx_sa.algorithms.stored.stages import Stage
from cvx_sa.arrays import Array
from cvx_sa.rows.stored import Rows, Stripes

STRIPES = 64
PIECES = ((0,), (4,), (2, 6), (3, 7), (1,), (5,))  # which of every eight stripes each holds
LEAST_ROWS_PER_UNKNOWN = 6000  # with fewer, the steps cost about what they save
CREDIBLE = 3.0  # times the noise; a larger decrease means that the table is sorted, and its pieces unfair

Folded = list[tuple[float, Centre]]  # each piece's share of the rows, and its fold


def is_worth_sweeping(estimator: Estimator) -> bool:
    """Before the last stage, if the sample's Hessians will serve for all rows."""
    return all(
        tracker.quadratic
        and tracker.even
        and tracker.term.bound is None
        and type(tracker.term.rows) is Rows
        and tracker.all_rows >= LEAST_ROWS_PER_UNKNOWN * tracker.width
        and estimator.monitor.can_spare_a_pass(tracker.all_rows)
        for tracker in estimator.trackers
    )


def sweep(estimator: Estimator, x: Array, tol: float) -> Array:
    """From the solution on the estimator's sample. Like a sample, it decides no status."""
    descent, noise = Descent(estimator, tol), estimator.stage.noise
    least_noise = max(tracker.width / tracker.all_rows for tracker in estimator.trackers)
    folded: Folded = []
    seen = 0.0
    for piece in PIECES:
        point = x + sum(share * (x - each.x) for share, each in folded) / (1 - seen)
        folded.append((len(piece) / 8, _fold(estimator, piece, point)))
        seen += len(piece) / 8
        if not (centre := _joined(estimator, folded, seen, x)).finite:
            break
        proposal = descent.propose(centre, 1e-3 * tol * centre.size or None)
        if proposal.decrease <= CREDIBLE * noise * centre.magnitude:
            x, noise = proposal.step.x, least_noise / seen
    return x


def _fold(estimator: Estimator, piece: tuple[int, ...], x: Array) -> Centre:
    chosen = [k for k in range(STRIPES) if k % 8 in piece]
    stage = Stage({rows: Stripes(rows, STRIPES, chosen) for rows in estimator.stage.samples}, 0.0)
    requests = [Request(tracker.term, tracker.term.theta(x)) for tracker in estimator.trackers]
    return Centre(estimator.model.small, x, requests, estimator.on(stage).fold_all(requests))


def _joined(estimator: Estimator, folded: Folded, seen: float, x: Array) -> Centre:
    """All rows at x, as the pieces so far and the sample's Hessians predict them."""
    requests, summaries = [], []
    for k, tracker in enumerate(estimator.trackers):
        theta, metric = tracker.term.theta(x), cast(Array, tracker.metric)
        moved = (
            each.summaries[k].moved(theta - each.requests[k].theta, metric).scaled(share / seen)
            for share, each in folded
        )
        requests.append(Request(tracker.term, theta))
        summaries.append(reduce(add, moved))
    return Centre(estimator.model.small, x, requests, summaries)
