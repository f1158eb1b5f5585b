"""Whether a sample without a solution shows, beyond doubt, that the streams have none."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from cvx_sa.algorithms.streaming.pilot import scaled, solve_pilot, with_ridge
from cvx_sa.algorithms.streaming.surrogate import SOLVED
from cvx_sa.algorithms.streaming.tally import metric
from cvx_sa.arrays import Array
from cvx_sa.chunk import Chunk
from cvx_sa.model import Model
from cvx_sa.options import Options
from cvx_sa.report import Result
from cvx_sa.rows.columns import Batch

SURE = 5.0  # standard errors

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
