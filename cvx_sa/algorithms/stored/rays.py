"""Directions in which the objective falls for ever."""

from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse as sp

from cvx_sa.algorithms.stored.centre import Centre
from cvx_sa.algorithms.stored.draw import Request
from cvx_sa.algorithms.stored.estimator import Estimator
from cvx_sa.algorithms.stored.proposal import Proposal
from cvx_sa.algorithms.stored.stages import few_rows
from cvx_sa.arrays import Array
from cvx_sa.ipm.program import Program
from cvx_sa.losses.base import KinkedLoss, Loss
from cvx_sa.losses.logarithm import NegativeLog
from cvx_sa.losses.piecewise_linear import Hinge, Nonpositive
from cvx_sa.losses.power import FallingPower
from cvx_sa.model import Term

FAR = 30  # Newton steps
VANISHED = 1e-9  # they leave less of an exponential tail
NOISE = 1e-7  # in a ray from the interior-point core
ESCAPED = 1e-11, 1e-14  # and in an x that has run far, or has also drifted where no loss cares


@dataclass(frozen=True)
class Recession(KinkedLoss):
    """A loss's growth along a move of the scores, ignoring moves within the noise."""

    inner: Loss
    noise: float

    @property
    def multiscore(self) -> bool:  # type: ignore[override]
        return self.inner.multiscore

    def value(self, z: Array) -> Array:
        return np.minimum(self.inner.recession(np.where(np.abs(z) > self.noise, z, 0.0)), 1e150)

    def slope(self, z: Array) -> Array:
        return np.zeros_like(z)

    def distance(self, z: Array) -> Array:
        return -z


def is_unbounded_along(estimator: Estimator, centre: Centre, ray: Array) -> bool:
    """Tests a subproblem's ray on all the stage's rows, and pins the row constraints that block it."""
    ray = np.where(np.abs(ray) > 1e-2 * NOISE * np.abs(ray).max(), ray, 0.0)
    return _growth(estimator, centre, ray, NOISE) < -NOISE


def steady_fall(estimator: Estimator, centre: Centre) -> Array | None:
    """x itself as a ray, with nothing but rounding excused. Far out, the core can no longer find one."""
    if not centre.small.is_polyhedral:
        return None
    ray = _open_part(centre.small, centre.x, ESCAPED[1])
    return ray if ray.any() and _growth(estimator, centre, ray, ESCAPED[1]) < -NOISE else None


def escape(estimator: Estimator, centre: Centre) -> Array | None:
    """A ray on which nothing rises and some logarithm or root falls for ever, though at no steady rate.

    Steps that follow one multiply x again and again, so x itself comes to point along it.
    """
    endless = [k for k, tracker in enumerate(estimator.trackers) if _has_no_floor(tracker.original)]
    if not (endless and (ray := _open_part(centre.small, centre.x, ESCAPED[0])).any()):
        return None
    for noise in ESCAPED:
        if _growth(estimator, centre, ray, noise) > noise:
            return None
        if any(_rises(estimator, centre, k, ray, 1e6 * noise) for k in endless):
            return ray
    return None


def _rises(estimator: Estimator, centre: Centre, k: int, ray: Array, share: float) -> bool:
    """Whether the score of some row that has any weight rises by this share of a typical move."""
    term = estimator.trackers[k].term
    move = term.coefficients @ ray
    beyond = replace(term, loss=Hinge(), offset=-share * _typical_move(estimator, centre, k, move), tilt=0.0)
    return estimator.fold({k: Request(beyond, move)})[k].value > 0


def _has_no_floor(term: Term) -> bool:
    is_root = isinstance(term.loss, FallingPower) and term.loss.p > 0
    return term.bound is None and (is_root or isinstance(term.loss, NegativeLog))


def _open_part(small: Program, x: Array, noise: float) -> Array:
    """x without the unknowns that a penalty, a bound or a constraint keeps from growing for ever.

    Far larger terms that cancel in a constraint do not excuse a small one.
    """
    is_unbounded = np.isinf(np.where(x > 0, small.upper, small.lower))
    ray, sizes = x * (is_unbounded & (small.P.diagonal() == 0) & (small.l1 == 0)), abs(sp.csr_array(small.G))
    while len(small.h):
        terms = np.maximum.reduceat(sizes @ np.abs(ray), small.cones.starts())
        excess = small.cones.excess(-(small.G @ ray))
        least = np.where(excess > noise * terms, np.inf, 1e3 * excess).repeat(small.cones.sizes())
        blocked = sizes.indices[sizes.data * np.abs(ray[sizes.indices]) < least.repeat(np.diff(sizes.indptr))]
        if not ray[blocked].any():
            break
        ray[blocked] = 0
    return ray


def is_open(small: Program, ray: Array) -> bool:
    """Whether the small part lets all of it grow for ever."""
    return bool((_open_part(small, ray, NOISE) == ray).all())


def _growth(estimator: Estimator, centre: Centre, ray: Array, noise: float) -> float:
    """The objective's rate far along the ray, as a share of its parts. ∞ if it breaks a sum's limit."""
    requests, tilted = {}, 0.0
    for k, tracker in enumerate(estimator.trackers):
        term, move = tracker.term, tracker.term.coefficients @ ray
        typical = _typical_move(estimator, centre, k, move)
        if term.bound is None:  # the moves that the loss takes for noise still reach the tilt
            tilted += typical * tracker.all_rows * np.abs(few_rows(term, estimator.rows(tracker)).tilt).mean()
        if term.root:
            requests[k] = Request(replace(term, offset=0.0), move)
        else:
            along = replace(term, loss=Recession(term.loss, noise * typical), offset=0.0)
            requests[k] = Request(along, move, live_rows=len(move) if tracker.constraint else 0)
    small = estimator.model.small
    rates: dict[int | None, float] = {None: float(small.q @ ray + small.l1 @ np.abs(ray))}
    sizes: dict[int | None, float] = {None: float(np.abs(small.q) @ np.abs(ray) + tilted)}
    for k, summary in estimator.fold(requests).items():
        tracker, term = estimator.trackers[k], estimator.trackers[k].term
        if isinstance(term.loss, Nonpositive) and summary.live is not None:
            blocking = summary.live.indices[summary.live.scores > 0]
            tracker.pin(blocking)
        own = 0.0 if term.bound is None else -ray[term.bound]
        rates[term.bound] = rates.get(term.bound, own) + term.finish(summary.value)
        sizes[term.bound] = sizes.get(term.bound, abs(own)) + term.finish(summary.magnitude)
    growth = rates.pop(None) / (sizes[None] or 1.0)
    return growth if all(rate <= noise * sizes[bound] for bound, rate in rates.items()) else np.inf


def _typical_move(estimator: Estimator, centre: Centre, k: int, move: Array) -> float:
    """Of a term's scores, with what cancels counted apart."""
    return float(np.abs(move) @ np.sqrt(np.diag(estimator.gram(centre, k)) / estimator.trackers[k].all_rows))


def down_the_tail(estimator: Estimator, proposal: Proposal) -> Centre | None:
    """A point far along the step that is no worse, if nothing would stop it going on for ever.

    Each Newton step divides an exponential tail by e. On a power's tail the steps themselves grow.
    """
    small, move = proposal.centre.small, proposal.move
    return _fall_beyond(
        estimator,
        proposal,
        (1e9 if _has_slow_tail(estimator) else FAR) * _open_part(small, move, NOISE),
        refresh=True,
    )


def never_rises(estimator: Estimator, proposal: Proposal) -> bool:
    """Whether the step, or x itself, points along a ray on which the objective does not grow."""
    centre = proposal.centre
    rays = (_open_part(centre.small, each, NOISE) for each in (proposal.move, centre.x))
    return any(ray.any() and _growth(estimator, centre, ray, NOISE) <= NOISE for ray in rays)


def falls_without_limit(estimator: Estimator, proposal: Proposal) -> bool:
    """As a logarithm does, although along no ray does it fall at a steady rate."""
    move, by = 1e15 * proposal.move, 10 * proposal.decrease
    return _has_slow_tail(estimator) and _fall_beyond(estimator, proposal, move, by) is not None


def _has_slow_tail(estimator: Estimator) -> bool:
    """Whether some loss is a logarithm or a power. Far out, any other is linear or flat."""
    return any(getattr(tracker.original.loss, "positive_domain", False) for tracker in estimator.trackers)


def _fall_beyond(
    estimator: Estimator, proposal: Proposal, move: Array, by: float = 0.0, refresh: bool = False
) -> Centre | None:
    """The end of many times a Newton step, if the merit is lower there. Near a minimiser it cannot be."""
    centre, prices = proposal.centre, proposal.prices
    if not move.any() or centre.small.violation(centre.x + move) > 1e-6:
        return None
    trial = estimator.evaluate(centre.x + move, refresh, centre)
    pairs = zip(trial.summaries, centre.summaries, strict=True)
    breaks_rows = any(after.excess > now.excess + 1e-10 * now.typical_score for after, now in pairs)
    # Where classes separate, the whole objective vanishes. Each step then spends what it can of a limit on
    # the other class's loss, so a long one overspends it, although the next would mend that at no cost.
    # It could not if a part of the step is held: an intercept alone also makes one class's loss vanish.
    has_vanished = trial.magnitude < VANISHED * centre.magnitude and is_open(centre.small, proposal.move)
    firm = {each.term.bound for each in estimator.trackers if not (has_vanished and each.classifies)}
    breaks_sums = any(
        excess > centre.excesses[j] + 1e-6 * centre.scales[j]
        for j, excess in trial.excesses.items()
        if j in firm
    )
    if breaks_rows or breaks_sums or trial.strain < 0.5:  # the last if it moves no score
        return None
    # So far out, rounding alone can make a fall.
    least_fall = by + trial.merit_rounding(prices) if by else -centre.merit_rounding(prices)
    return trial if trial.merit(prices) <= centre.merit(prices) - least_fall else None
