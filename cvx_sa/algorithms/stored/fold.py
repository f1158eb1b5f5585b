"""One pass: fold rows at a point into summaries whose size does not depend on their number."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from cvx_sa.algorithms.stored.live import TIE, Candidates
from cvx_sa.arrays import Array
from cvx_sa.chunk import Chunk
from cvx_sa.losses.base import Curvature, KinkedLoss, SmoothLoss
from cvx_sa.losses.extension import score_range
from cvx_sa.losses.piecewise_linear import Nonpositive
from cvx_sa.model import Term
from cvx_sa.rows.columns import Batch
from cvx_sa.rows.stored import Rows
from cvx_sa.rows.threads import Workers

RARE = 0.005  # a leverage
ON_KINK = 1e-7  # of the typical score


@dataclass(frozen=True)
class Request:
    """What to find out about one term, besides its value and gradient."""

    term: Term
    theta: Array
    seed: tuple[int, ...] = (0,)
    sketch: Array | None = None  # directions in θ; the squared moves along them add up to a row's leverage
    curvature_rows: float = 0  # how many rows to draw for the curvature; ∞ for all
    single: bool = False  # whether single precision will do for the curvature
    plain: bool = False  # ask for the Gram matrix of the data instead, as a kinked loss always gets
    live_rows: int = 0
    steepness: float = np.inf  # γ in the choice of live rows; ∞ takes just the nearest
    step: Array | None = None  # a direction in θ along which to measure the largest strain


@dataclass(frozen=True)
class Summary:
    """A term near a point, in the coordinates θ."""

    value: float
    gradient: Array
    magnitude: float  # Σ |a row's share|
    sensitivity: float  # by how much the value can change, for each unit of relative error in the scores
    spread: float  # Σ z²
    typical_score: float  # with its offset counted apart, in the chunk where that is largest
    hessian: Array | None = None
    live: Candidates | None = None
    curved_rows: int = 0  # counted when the curvature is drawn
    unevenness: float = 0.0  # the largest leverage over the mean, where there is a sketch
    excess: float = 0.0  # the worst violation of a row constraint
    strain: float = 0.0
    least: float = np.inf  # the range of an extended loss's arguments
    greatest: float = -np.inf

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
        )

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


class Summaries(tuple[Summary, ...]):
    def __add__(self, other: Any) -> "Summaries":  # type: ignore[override]
        return Summaries(a + b for a, b in zip(self, other, strict=True))


def fold(rows: Rows, requests: Sequence[Request], workers: Workers) -> Summaries:
    """Answers all the requests in one read of the rows."""
    portable = [replace(request, term=request.term.detached) for request in requests]
    return rows.reduce(partial(_fold_batch, portable, rows.count), workers)


def _fold_batch(requests: Sequence[Request], total_rows: int, batch: Batch, start: int) -> Summaries:
    # Non-finite data and wild trial points show in the sums, where the caller tells them apart.
    with np.errstate(all="ignore"):
        return Summaries(_fold_term(request, total_rows, batch, start) for request in requests)


def _fold_term(request: Request, total_rows: int, batch: Batch, start: int) -> Summary:
    chunk, loss = Chunk(request.term, batch), request.term.loss
    z = chunk.scores(request.theta)
    values, slopes = chunk.losses(z)
    spread = _norm(z, z.size)
    size = spread + _norm(chunk.offset, z.size)
    typical = size / np.sqrt(z.size)
    steepest = _norm(slopes, z.size) + (
        _norm(chunk.weight, chunk.count) if isinstance(loss, KinkedLoss) else 0
    )
    value = float(values.sum()) + 0 * size  # a NaN score must show even where the loss ignores it
    least, greatest = score_range(loss, z)
    found: dict[str, Any] = {"least": least, "greatest": greatest}
    if isinstance(loss, Nonpositive):
        found["excess"] = max(float(z.max()), 0.0)
    if request.step is not None and isinstance(loss, SmoothLoss):
        found["strain"] = float(loss.strain(z, chunk.moves(request.step[None])[0]).max())
    if request.curvature_rows or request.live_rows:
        moves = None if request.sketch is None else chunk.moves(request.sketch)
        draw = _Draw(request, chunk, z, moves, ON_KINK * typical, [*request.seed, start])
        found["hessian"] = draw.curvature(total_rows) if request.curvature_rows else None
        found["curved_rows"] = draw.curved_rows
        found["unevenness"] = 0.0 if moves is None else draw.leverage.max() / (draw.leverage.mean() or 1.0)
        found["live"] = draw.candidates(start, total_rows) if request.live_rows else None
    return Summary(
        value,
        chunk.adjoint(slopes),
        float(np.abs(values).sum()),
        steepest * size,
        spread**2,
        typical,
        **found,
    )


class _Draw:
    """The random choices in one chunk, which are by leverage where there is a sketch."""

    def __init__(self, request: Request, chunk: Chunk, z: Array, moves: Any, on_kink: float, seed: list[int]):
        self.request, self.chunk, self.z, self.moves, self.on_kink = request, chunk, z, moves, on_kink
        self.rng = np.random.default_rng(seed)
        self.curved_rows = 0

    @cached_property
    def leverage(self) -> Array:
        flat = self.moves.reshape(-1, self.chunk.count)
        return np.einsum("dn,dn->n", flat, flat)

    def curvature(self, total_rows: int) -> Array:
        """The Hessian, unbiased, from rows drawn in proportion to their share of it."""
        request, chunk, z, loss = self.request, self.chunk, self.z, self.request.term.loss
        if isinstance(loss, SmoothLoss) and not request.plain:
            weight, curvature = chunk.weight, loss.curvature(z)
            self.curved_rows = 0 if z.ndim == 2 else int(np.count_nonzero(weight * curvature))
            if isinstance(loss, KinkedLoss):
                weight = weight * (loss.distance(z) > self.on_kink)
        else:
            weight = np.sign(chunk.weight)
            curvature = Curvature(np.ones_like(z), np.zeros_like(z), 1.0) if z.ndim == 2 else np.ones_like(z)
        precision = np.float32 if request.single else np.float64
        if request.curvature_rows >= total_rows:
            return chunk.gram(curvature, weight, precision)
        # The rate gives each chunk its part of the sample. With a sketch, whose shares add up to the number
        # of unknowns if it is right, a chunk that holds more than its part gets more.
        if self.moves is None:
            shares, least_rate = weight * (curvature if z.ndim == 1 else np.ones(chunk.count)), 0.0
        else:
            shares = weight * (curvature.along(self.moves) if z.ndim == 2 else curvature * self.leverage)
            least_rate = 1 / len(request.theta)
        chances = request.curvature_rows * max(least_rate, 1 / (total_rows * shares.mean() or 1.0)) * shares
        drawn = np.flatnonzero(self.rng.random(chunk.count, np.float32) < chances)
        weight = np.broadcast_to(weight, chunk.count)[drawn] / np.minimum(chances[drawn], 1.0)
        return chunk.take(drawn).gram(curvature.take(drawn), weight, precision)

    def _reaches(self, total_rows: int) -> Array:
        """How far each row's score may move, up to a common factor.

        A constraint's reach follows its scale. For a loss it is the leverage itself that gives a rare column
        as many live rows as a common one, and the constant keeps the sketch's noise out of ordinary rows.
        """
        if self.moves is None:
            return np.ones(self.chunk.count)
        if isinstance(self.request.term.loss, Nonpositive):
            return np.sqrt(self.leverage + 1e-200)
        return 1 + self.leverage * (total_rows / len(self.request.theta) / 2)

    def candidates(self, start: int, total_rows: int) -> Candidates:
        chunk, loss = self.chunk, self.request.term.loss
        assert isinstance(loss, KinkedLoss)
        distances, steepness = loss.distance(self.z), self.request.steepness
        reaches = self._reaches(total_rows)
        keys = distances / reaches
        near = np.flatnonzero(distances <= self.on_kink)
        tied = near[distances[near] >= 0]
        if self.moves is not None and not isinstance(loss, Nonpositive):
            # Without the few rows of a rare column, however far they are, nothing would hold its coefficient.
            rare = self.leverage > max(RARE, 8 * len(self.request.theta) / total_rows)
            tied = np.union1d(tied, np.flatnonzero(rare))
        if steepness < np.inf:
            keys *= (1 - self.rng.random(chunk.count, np.float32)) ** np.float32(1 / steepness)
        keys[tied] = TIE * (1 - self.rng.random(len(tied))) ** (1 / min(steepness, 2))
        if np.ndim(chunk.weight):
            keys[chunk.weight == 0] = np.inf
        indices = np.arange(start, start + chunk.count)
        found = Candidates(self.request.live_rows, np.inf, keys, indices, reaches, self.z).trimmed()
        return found.below(np.inf) if found.threshold == np.inf else found


def _norm(values: Any, count: int) -> float:
    """Of an array, or of a number repeated `count` times."""
    if np.ndim(values) == 0:
        return float(abs(values) * np.sqrt(count))
    flat = values.ravel(order="K")
    return float(np.sqrt(flat @ flat))


def _add(first: Any, second: Any) -> Any:
    return None if first is None else first + second
