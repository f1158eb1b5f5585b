"""One pass: fold rows at a point into summaries whose size does not depend on their number."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from cvx_sa.algorithms.stored.draw import Draw, Request
from cvx_sa.algorithms.stored.live import Candidates
from cvx_sa.arrays import Array, dense
from cvx_sa.chunk import Chunk
from cvx_sa.losses.base import KinkedLoss, SmoothLoss
from cvx_sa.losses.extension import Extended, score_range
from cvx_sa.losses.piecewise_linear import Nonpositive
from cvx_sa.losses.square import Square
from cvx_sa.model import Part
from cvx_sa.rows.access import gathers_quickly
from cvx_sa.rows.columns import Batch, Field
from cvx_sa.rows.stored import Cache, Rows, Sums
from cvx_sa.rows.threads import Workers

SCORE_COPIES = 18


@dataclass(frozen=True)
class Summary:
    """A term near a point, in the coordinates θ."""

    value: float
    gradient: Array
    magnitude: float  # Σ |a row's share|
    sensitivity: float  # by how much the value can change, for each unit of relative error in the scores
    spread: float  # Σ z²
    typical_score: float  # with what cancels in it counted apart, in the chunk where that is largest
    hessian: Array | None = None
    live: Candidates | None = None
    curved_rows: int = 0  # counted when the curvature is drawn
    unevenness: float = 0.0  # the largest leverage over the mean, where there is a sketch
    excess: float = 0.0  # the worst violation of a row constraint
    strain: float = 0.0
    least: float = np.inf  # the range of an extended loss's arguments
    greatest: float = -np.inf
    balancing_slope: float = 0.0  # the largest, for an exponential

    def __add__(self, other: "Summary") -> "Summary":
        return Summary(
            self.value + other.value,
            self.gradient + other.gradient,
            self.magnitude + other.magnitude,
            self.sensitivity + other.sensitivity,
            self.spread + other.spread,
            max(self.typical_score, other.typical_score),
            _add(self.hessian, other.hessian),
            _add(self.live, other.live),
            self.curved_rows + other.curved_rows,
            max(self.unevenness, other.unevenness),
            max(self.excess, other.excess),
            max(self.strain, other.strain),
            min(self.least, other.least),
            max(self.greatest, other.greatest),
            max(self.balancing_slope, other.balancing_slope),
        )

    def moved(self, step: Array, hessian: Array) -> "Summary":
        """After a step in θ, by the quadratic model."""
        change = hessian @ step
        value = self.value + step @ (self.gradient + change / 2)
        magnitude = abs(value) + self.magnitude - abs(self.value)
        return replace(self, value=value, gradient=self.gradient + change, magnitude=magnitude, hessian=None)

    def scaled(self, factor: float) -> "Summary":
        return replace(
            self,
            value=factor * self.value,
            gradient=factor * self.gradient,
            magnitude=factor * self.magnitude,
            sensitivity=factor * self.sensitivity,
            spread=factor * self.spread,
            hessian=None if self.hessian is None else factor * self.hessian,
        )


def fold(rows: Rows, requests: Sequence[Request], workers: Workers) -> Sums:
    """Answers all the requests in one read of the rows."""
    portable = [replace(request, term=request.term.detached) for request in requests]
    kept = 0.25 if all(_reads_by_block(request, rows) for request in requests) else 1.0
    cache = Cache(kept, max(_scratch(request, rows) for request in requests))
    sums = rows.reduce(partial(_fold_batch, portable, rows.count), workers, cache)
    return Sums(each if each.hessian is None else replace(each, hessian=dense(each.hessian)) for each in sums)


def _scratch(request: Request, rows: Rows) -> float:
    """Several scores make copies of themselves, and of dense data a wide Jacobian."""
    drawn = 0 if rows.has_sparse else min(request.curvature_rows / max(rows.count, 1), 1)
    return SCORE_COPIES * request.term.scores + drawn * len(request.theta) if request.term.scores > 1 else 0


def _reads_by_block(request: Request, rows: Rows) -> bool:
    """Plain squares do, so their chunks can be longer."""
    return _is_plain_squares(request) and all(_is_a_view(part, rows) for part in request.term.parts)


def _is_a_view(part: Part, rows: Rows) -> bool:
    """Whether a chunk of it is read in place."""
    if not isinstance(part.data, Field):
        return part.data is None
    array = rows.arrays[part.data.key]
    return isinstance(part.scale, float) and gathers_quickly(array) and array.dtype == float


def _fold_batch(requests: Sequence[Request], total_rows: int, batch: Batch, start: int) -> Sums:
    return Sums(_fold_term(request, total_rows, batch, start) for request in requests)


def _fold_term(request: Request, total_rows: int, batch: Batch, start: int) -> Summary:
    chunk, loss = Chunk(request.term, batch), request.term.loss
    if (
        _is_plain_squares(request)
        and not np.ndim(chunk.weight)
        and (summary := _fold_squares(request, chunk))
    ):
        return summary
    z = chunk.scores(request.theta)
    found = _sums(request, chunk, z)
    found["least"], found["greatest"] = score_range(loss, z)
    if isinstance(loss, Extended) and loss.inner.explosive and request.step is None:
        found["balancing_slope"] = float(chunk.balancing_slopes().max())
    if isinstance(loss, Nonpositive):
        found["excess"] = max(float(z.max()), 0.0)
    if request.step is not None and isinstance(loss, SmoothLoss):
        found["strain"] = float(loss.strain(z, chunk.moves(request.step[None])[0]).max())
    if request.curvature_rows or request.live_rows or request.sketch is not None:
        draw = Draw(request, chunk, z, found["typical_score"], start, total_rows)
        found["unevenness"] = draw.unevenness()
        if request.curvature_rows:
            found |= {"hessian": draw.curvature(), "curved_rows": draw.curved_rows()}
        if request.live_rows:
            found["live"] = draw.candidates()
    return Summary(**found)


def _sums(request: Request, chunk: Chunk, z: Array) -> dict[str, Any]:
    """The fields that every summary has."""
    values, slopes = chunk.losses(z)
    sizes = np.abs(z) + (np.abs(chunk.offset) + request.summand)
    size = float(sizes.sum())
    # A kinked loss can move at its full weight, whichever side a row is on now.
    steepest = chunk.weight if isinstance(request.term.loss, KinkedLoss) else np.abs(slopes)
    sensitivity = np.vdot(np.broadcast_to(steepest, z.shape), sizes) if np.ndim(steepest) else steepest * size
    return {
        "value": float(values.sum()) + 0 * size,  # a NaN score must show even where the loss ignores it
        "gradient": chunk.adjoint(slopes),
        "magnitude": float(np.abs(values).sum()),
        "sensitivity": float(sensitivity),
        "spread": float(np.vdot(z, z)),
        "typical_score": size / z.size,
    }


def _is_plain_squares(request: Request) -> bool:
    term, draws = request.term, request.curvature_rows not in (0, np.inf) or request.sketch is not None
    is_even = isinstance(term.weight, float) and term.tilt == 0.0
    return isinstance(term.loss, Square) and is_even and not (draws or request.plain)


def _fold_squares(request: Request, chunk: Chunk) -> Summary | None:
    """With one weight for all rows, every sum is a dot product, which saves a third of a pass."""
    if not (found := chunk.squares(request.theta, request.precision if request.curvature_rows else None)):
        return None
    (z, adjoint, gram), weight, offset = found, chunk.weight, np.broadcast_to(chunk.offset, chunk.count)
    spread = float(np.dot(z, z))
    size = np.sqrt(spread / chunk.count)
    typical = size + np.sqrt(np.dot(offset, offset) / chunk.count) + request.summand
    sensitivity = 2 * weight * chunk.count * size * typical
    hessian = 2 * weight * gram if request.curvature_rows else None
    return Summary(
        weight * spread, 2 * weight * adjoint, weight * spread, sensitivity, spread, typical, hessian
    )


def _add(first: Any, second: Any) -> Any:
    return None if first is None else first + second
