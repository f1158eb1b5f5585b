"""One pass: fold rows at a point into summaries whose size does not depend on their number."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from scipy.linalg import lapack

from cvx_sa.algorithms.live import TIE, Candidates
from cvx_sa.arrays import Array
from cvx_sa.chunk import Chunk
from cvx_sa.losses.base import Curvature, KinkedLoss, SmoothLoss
from cvx_sa.losses.extension import score_range
from cvx_sa.losses.piecewise_linear import Nonpositive
from cvx_sa.model import Term
from cvx_sa.rows.columns import Batch
from cvx_sa.rows.stored import Rows
from cvx_sa.rows.threads import Workers

SKETCH_COLUMNS = 6
ON_KINK = 1e-7  # of the typical score


@dataclass(frozen=True)
class Request:
    """What to find out about one term, besides its value and gradient."""

    term: Term
    theta: Array
    seed: tuple[int, ...] = (0,)
    sketch: Array | None = None  # directions in θ; the squared moves along them add up to a row's leverage
    curvature_rows: float = 0  # how many rows to draw for the curvature; ∞ for all
    live_rows: int = 0
    step: Array | None = None  # a direction in θ along which to measure the largest move of a score


@dataclass(frozen=True)
class Summary:
    """A term near a point, in the coordinates θ."""

    value: float
    gradient: Array
    magnitude: float  # Σ |a row's share|
    sensitivity: float  # by how much the value can change, for each unit of relative error in the scores
    hessian: Array | None = None
    live: Candidates | None = None
    excess: float = 0.0  # the worst violation of a row constraint
    largest_move: float = 0.0
    least: float = np.inf  # the range of an extended loss's arguments
    greatest: float = -np.inf

    def __add__(self, other: "Summary") -> "Summary":
        return Summary(
            self.value + other.value,
            self.gradient + other.gradient,
            self.magnitude + other.magnitude,
            self.sensitivity + other.sensitivity,
            _add(self.hessian, other.hessian),
            _add(self.live, other.live),
            max(self.excess, other.excess),
            max(self.largest_move, other.largest_move),
            min(self.least, other.least),
            max(self.greatest, other.greatest),
        )

    def scaled(self, factor: float) -> "Summary":
        return replace(
            self,
            value=factor * self.value,
            gradient=factor * self.gradient,
            magnitude=factor * self.magnitude,
            sensitivity=factor * self.sensitivity,
            hessian=None if self.hessian is None else factor * self.hessian,
        )


class Summaries(tuple[Summary, ...]):
    def __add__(self, other: Any) -> "Summaries":  # type: ignore[override]
        return Summaries(a + b for a, b in zip(self, other, strict=True))


def fold(rows: Rows, requests: Sequence[Request], workers: Workers) -> Summaries:
    """Answers all the requests in one read of the rows."""
    portable = [replace(request, term=request.term.detached) for request in requests]
    return rows.reduce(partial(_fold_batch, portable, rows.count), workers)


def leverage_sketch(metric: Array, scores: int, rng: np.random.Generator) -> Array:
    """Random directions whose covariance is the inverse of the metric, divided by their number.

    A direction that the metric has not seen gets a huge length, so the rows that lie along it stand out.
    """
    diagonal = np.diag(metric)
    scale = np.sqrt(np.where(diagonal > 0, diagonal, 1e-30 * (diagonal.max() or 1.0)))
    unit = metric / scale / scale[:, None]
    np.fill_diagonal(unit, 1 + 1e-12 * len(unit))
    factor, failed = lapack.dpotrf(unit)
    count = max(2, SKETCH_COLUMNS // scores)
    directions = rng.standard_normal((len(unit), count))
    if not failed:
        directions = lapack.dtrtrs(factor, directions)[0]
    return np.ascontiguousarray(directions.T) / scale / np.sqrt(count)


def _fold_batch(requests: Sequence[Request], total_rows: int, batch: Batch, start: int) -> Summaries:
    # Non-finite data and wild trial points show in the sums, where the caller tells them apart.
    with np.errstate(all="ignore"):
        return Summaries(_fold_term(request, total_rows, batch, start) for request in requests)


def _fold_term(request: Request, total_rows: int, batch: Batch, start: int) -> Summary:
    chunk, loss = Chunk(request.term, batch), request.term.loss
    z = chunk.scores(request.theta)
    values, slopes = chunk.losses(z)
    gradient = chunk.adjoint(slopes)
    size = _norm(z) + _norm(np.broadcast_to(chunk.offset, z.shape) if np.ndim(chunk.offset) == 0 else chunk.offset)
    steepest = _norm(slopes) + (_norm(np.broadcast_to(chunk.weight, chunk.count)) if request.live_rows else 0)
    value = float(values.sum()) + 0 * size  # a NaN score must show even where the loss ignores it
    summary = Summary(value, gradient, float(np.abs(values).sum()), steepest * size)

    found: dict[str, Any] = dict(zip(("least", "greatest"), score_range(loss, z), strict=True))
    if request.step is not None:
        move = chunk.moves(request.step[None])[0]
        found["largest_move"] = float(np.ptp(move, axis=0).max() if z.ndim == 2 else max(move.max(), -move.min()))
    if isinstance(loss, Nonpositive):
        found["excess"] = max(float(z.max()), 0.0)
    if request.curvature_rows or request.live_rows:
        rng = np.random.default_rng([*request.seed, start])
        moves = None if request.sketch is None else chunk.moves(request.sketch)
        leverage = None if moves is None else np.einsum("r...,r...->...", moves, moves)
        on_kink = ON_KINK * size / np.sqrt(z.size)
        if request.curvature_rows:
            found["hessian"] = _curvature(request, chunk, z, leverage, on_kink, total_rows, rng)
        if request.live_rows:
            found["live"] = _candidates(request, chunk, z, leverage, on_kink, start, rng)
    return replace(summary, **found)


def _curvature(
    request: Request,
    chunk: Chunk,
    z: Array,
    leverage: Array | None,
    on_kink: float,
    total_rows: int,
    rng: np.random.Generator,
) -> Array:
    """The Hessian, unbiased, from rows drawn in proportion to their share of it."""
    loss = request.term.loss
    assert isinstance(loss, SmoothLoss)
    weight = chunk.weight * (loss.distance(z) > on_kink) if isinstance(loss, KinkedLoss) else chunk.weight
    curvature = loss.curvature(z)
    if leverage is None or request.curvature_rows >= total_rows:
        return chunk.gram(curvature, weight)
    importance = weight * (curvature.bound(leverage) if z.ndim == 2 else curvature * leverage)
    # Shares add up to the number of unknowns if the sketch is right. The second rate covers a stale sketch.
    per_row = request.curvature_rows / total_rows
    rate = max(request.curvature_rows / len(request.theta), per_row / (importance.mean() or 1.0))
    chance = rate * importance
    drawn = np.flatnonzero(rng.random(chunk.count, np.float32) < chance)
    weight = np.broadcast_to(weight, chunk.count)[drawn] / np.minimum(chance[drawn], 1.0)
    own = curvature.take(drawn) if isinstance(curvature, Curvature) else curvature[drawn]
    return chunk.take(drawn).gram(own, weight)


def _candidates(
    request: Request,
    chunk: Chunk,
    z: Array,
    leverage: Array | None,
    on_kink: float,
    start: int,
    rng: np.random.Generator,
) -> Candidates:
    loss = request.term.loss
    assert isinstance(loss, KinkedLoss)
    distances = loss.distance(z)
    tied = (distances <= on_kink) & (distances >= 0)
    if leverage is not None:
        distances = distances / np.sqrt(np.maximum(leverage.sum(axis=0) if z.ndim == 2 else leverage, 1e-200))
    distances = np.where(tied, TIE, distances)
    if np.ndim(chunk.weight) and not isinstance(loss, Nonpositive):
        distances[chunk.weight == 0] = np.inf
    # Curvature already stands in for the far rows of a loss that is smooth there.
    keys = distances if isinstance(loss, SmoothLoss) else distances * (1 - rng.random(chunk.count))
    if isinstance(loss, Nonpositive):
        keys = np.minimum(keys, distances)
    indices = np.arange(start, start + chunk.count)
    return Candidates(request.live_rows, np.inf, keys, indices, distances, z).trimmed()


def _norm(values: Array) -> float:
    flat = values.ravel(order="K")
    return float(np.sqrt(flat @ flat))


def _add(first: Any, second: Any) -> Any:
    return None if first is None else first + second
