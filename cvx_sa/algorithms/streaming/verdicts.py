"""Whether a sample without a solution shows, beyond doubt, that the streams have none."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from cvx_sa.algorithms.streaming.pilot import scaled, solve_pilot, with_ridge
from cvx_sa.algorithms.streaming.surrogate import SOLVED
from cvx_sa.algorithms.streaming.tally import metric
from cvx_sa.algorithms.streaming.track import Track
from cvx_sa.arrays import Array
from cvx_sa.chunk import Chunk
from cvx_sa.model import Model
from cvx_sa.options import Options
from cvx_sa.report import Result
from cvx_sa.rows.columns import Batch, row_count

SURE, WORSE = 5.0, 3.0  # standard errors

Pilots = Mapping[Any, Batch]  # by stream


def least_violation(
    model: Model, pilots: Pilots, certificate: Result, options: Options
) -> tuple[Array | None, bool]:
    """Where the constraints, weighted as in the certificate, are violated least, and whether surely so."""
    q, terms = np.zeros(model.small.size), []
    for term, found in zip(model.terms, certificate.terms, strict=True):
        if term.bound is not None and found.multiplier > 0:
            q[term.bound] = -found.multiplier
            terms.append(replace(scaled(term, found.multiplier), bound=None))
    small = replace(model.small, P=0 * model.small.P, q=q, l1=0 * q, constant=0.0)
    if not any(term.rows in pilots for term in terms):
        return None, bool(terms)
    least = solve_pilot(Model(small, tuple(terms)), pilots, options)
    if least.status not in SOLVED:
        return None, False
    rows = dict.fromkeys(pilots, np.zeros(1))
    for term in terms:
        if term.rows in pilots:
            chunk = Chunk(term, pilots[term.rows])
            rows[term.rows] = rows[term.rows] + chunk.losses(chunk.scores(term.theta(least.x)))[0]
    return least.x, least.objective > SURE * _error(rows)


def is_surely_unbounded(model: Model, pilots: Pilots, ray: Array, options: Options) -> bool:
    """The sample's ray may be mostly noise. A slight ridge then finds the steepest one."""
    if _is_sure_ray(model, pilots, ray):
        return True
    small = model.small
    for term in model.terms:
        if term.rows in pilots:
            chunk = Chunk(term, pilots[term.rows])
            small = with_ridge(small, term, metric(chunk, 1e-8 / chunk.count))
    far = solve_pilot(replace(model, small=small), pilots, options)
    blocked = np.isfinite(np.where(far.x > 0, small.upper, small.lower))
    return far.status in SOLVED and _is_sure_ray(model, pilots, np.where(blocked, 0.0, far.x))


def is_surely_worse(model: Model, tracks: Sequence[Track], x: Array) -> bool:
    """Than the tracks' point. A band can miss a cluster of rows near a kink, and a step leap over it."""
    terms = [
        term
        for track in tracks
        if track.recent and track.fresh.count
        for term in track.stage.terms
        if term.bound is None
    ]
    if len(terms) < len(model.terms):
        return False
    own = model.small.objective(x) - model.small.objective(tracks[0].stage.x)
    return own + sum(_least_rise(track, x) for track in tracks) > 0


def _least_rise(track: Track, x: Array) -> float:
    """A low estimate of the rise in the stream's mean, from the stage's point to x.

    The recent rows may lack a few rare ones whose slope balances all the rest. The stage's tally has those.
    """
    stage, fresh, count = track.stage, track.fresh, row_count(track.recent)
    step = np.concatenate([term.theta(x) for term in stage.terms]) - stage.theta
    rises, tangents = np.zeros((2, count))
    for term, span in zip(stage.soft, stage.spans, strict=True):
        chunk = Chunk(term, track.recent)
        z, move = chunk.scores(stage.theta[span]), chunk.moves(step[None, span])[0]
        values, slopes = chunk.losses(z)
        rises += chunk.losses(z + move)[0] - values
        tangents += np.atleast_2d(slopes * move).sum(axis=0)
    variance = abs(step @ fresh.covariance()[-len(step) :, -len(step) :] @ step) / fresh.count  # of a tangent
    direct = rises.mean() - WORSE * np.sqrt((rises.var() + max(variance - tangents.var(), 0)) / count)
    # Bends are never negative, so by Markov's inequality even one large one says something of their mean.
    bends = rises - tangents
    bend = max(bends.mean() - WORSE * bends.std() / np.sqrt(count), bends.mean() / 20)
    tangent = fresh.gradient @ step / fresh.count - WORSE * np.sqrt(variance / fresh.count)
    held = sum(part.value(x, 1.0) - part.value(stage.x, 1.0) for part in track.held_terms)
    return float(max(direct, tangent + bend) + held)


def _is_sure_ray(model: Model, pilots: Pilots, ray: Array) -> bool:
    """Whether the objective falls along the ray, and no constraint rises, by far more than the noise."""
    sure = SURE + np.sqrt(len(ray))  # the ray was chosen to suit these rows
    for bound in {term.bound for term in model.terms if term.rows in pilots}:
        rates = dict.fromkeys(pilots, np.zeros(1))
        rate = model.small.q @ ray + model.small.l1 @ np.abs(ray) if bound is None else -ray[bound]
        for term in (term for term in model.terms if term.bound == bound):
            stored = term.rows not in pilots
            chunk = Chunk(term, term.rows.take(np.arange(term.rows.count)) if stored else pilots[term.rows])  # type: ignore[union-attr]
            move = chunk.moves((term.coefficients @ ray)[None])[0]
            move[np.abs(move) <= 1e-9 * np.abs(ray).max()] = 0.0
            own = np.where(chunk.weight > 0, chunk.weight * term.loss.recession(move), 0.0)
            own += np.atleast_2d(chunk.tilt * move).sum(axis=0)
            rate += own.sum() if stored else own.mean()
            if not stored:
                rates[term.rows] = rates[term.rows] + own
        if not rate + sure * _error(rates) <= 0 and _error(rates) != 0:
            return False
    return True


def _error(rows: Mapping[Any, Array]) -> float:
    """The standard error of the sum of the streams' means."""
    return float(np.sqrt(sum(values.var() / len(values) for values in rows.values())))
