"""The random choices of a pass: rows for the curvature and live rows, by leverage where there is a sketch."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cvx_sa.algorithms.stored.live import TIE, Candidates
from cvx_sa.algorithms.stored.spreads import spreads
from cvx_sa.arrays import Array
from cvx_sa.chunk import Chunk
from cvx_sa.losses.base import Curvature, KinkedLoss, SmoothLoss
from cvx_sa.losses.piecewise_linear import Nonpositive
from cvx_sa.losses.square import Square
from cvx_sa.model import Term
from cvx_sa.paired import Paired, gram

RARE = 0.005  # a share of the metric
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
    chordal: bool = False  # ask for the loss's chords in place of its curvature
    live_rows: int = 0
    tied_rows: int = 0  # how many more may be live if they are on the kink
    summand: float = 0.0  # the typical size of what adds up to a score, which shows where they cancel
    spreads: Array | None = None  # a direction in θ that gives the logarithm of each row's unit of distance
    steepness: float = np.inf  # γ in the choice of live rows; ∞ takes just the nearest
    step: Array | None = None  # a direction in θ along which to measure the largest strain

    @property
    def precision(self) -> type:
        return np.float32 if self.single else np.float64


class Draw:
    """In one chunk, which begins at row `start` of `total`."""

    def __init__(
        self, request: Request, chunk: Chunk, z: Array, typical_score: float, start: int, total: int
    ):
        self.request, self.chunk, self.z, self.start, self.total = request, chunk, z, start, total
        self._loss, self._typical_score = request.term.loss, typical_score
        self._moves = None if request.sketch is None else chunk.moves(request.sketch)
        self._rng = np.random.default_rng([*request.seed, start])

    def curvature(self) -> Array | Paired:
        """The Hessian, unbiased, from rows drawn in proportion to their share of it."""
        request, chunk, (weight, curvature) = self.request, self.chunk, self._bends
        if isinstance(self._loss, SmoothLoss) and isinstance(self._loss, KinkedLoss) and not request.plain:
            weight = np.where(self._surely_live, 0.0, weight)
        if request.curvature_rows >= self.total:
            return gram(chunk, curvature, weight, request.precision)
        # The rate gives each chunk its part of the sample. With a sketch, whose shares add up to the number
        # of unknowns if it is right, a chunk that holds more than its part gets more.
        least_rate = 0.0 if self._moves is None else 1 / len(request.theta)
        rate = request.curvature_rows * max(least_rate, 1 / (self.total * self._shares.mean() or 1.0))
        drawn = np.flatnonzero(self._rng.random(chunk.count, np.float32) < rate * self._shares)
        weight = np.broadcast_to(weight, chunk.count)[drawn] / np.minimum(rate * self._shares[drawn], 1.0)
        return gram(chunk.take(drawn), curvature.take(drawn), weight, request.precision)

    def curved_rows(self) -> int:
        weight, curvature = self._bends
        return int(np.count_nonzero(weight * curvature)) if self.z.ndim == 1 else 0

    def unevenness(self) -> float:
        """Of squares, the sample's Hessian may serve to the end, so a heavy weight counts as leverage."""
        if self._moves is None:
            return 0.0
        shares = self._shares if isinstance(self._loss, Square) else self._leverage
        return float(shares.max() / (shares.mean() or 1.0))

    def candidates(self) -> Candidates:
        chunk, steepness, reaches = self.chunk, self.request.steepness, self._reaches()
        if self.request.spreads is not None:
            reaches = reaches * spreads(chunk, self.request.spreads)
        keys = self._distances / reaches
        if steepness < np.inf:
            keys *= (1 - self._rng.random(chunk.count, np.float32)) ** np.float32(1 / steepness)
        sure = np.flatnonzero(self._surely_live)
        keys[sure] = TIE * (1 - self._rng.random(len(sure))) ** (1 / min(steepness, 2))
        if np.ndim(chunk.weight):
            keys[chunk.weight == 0] = np.inf
        indices = np.arange(self.start, self.start + chunk.count)
        found = Candidates(
            self.request.live_rows, self.request.tied_rows, np.inf, keys, indices, reaches, self.z
        )
        found = found.trimmed()
        return found.below(np.inf) if found.threshold == np.inf else found

    @cached_property
    def _bends(self) -> tuple[Array, Array | Curvature]:
        """The weights and the rows' curvatures, whose sum is the metric."""
        chunk, z = self.chunk, self.z
        if isinstance(self._loss, SmoothLoss) and self.request.chordal:
            return chunk.weight, self._loss.chord(z, chunk.balancing_slopes())
        if isinstance(self._loss, SmoothLoss) and not self.request.plain:
            return chunk.weight, self._loss.curvature(z)
        ones = np.ones_like(z)
        return np.sign(chunk.weight), ones if z.ndim == 1 else Curvature(ones, np.zeros_like(z), 1.0)

    @cached_property
    def _leverage(self) -> Array:
        assert self._moves is not None
        flat = self._moves.reshape(-1, self.chunk.count)
        return np.einsum("dn,dn->n", flat, flat)

    @cached_property
    def _shares(self) -> Array:
        """Each row's part of the metric; without a sketch, only in proportion."""
        weight, curvature = self._bends
        if isinstance(curvature, Curvature):
            return weight * (
                np.ones(self.chunk.count) if self._moves is None else curvature.along(self._moves)
            )
        return weight * (curvature if self._moves is None else curvature * self._leverage)

    @cached_property
    def _distances(self) -> Array:
        assert isinstance(self._loss, KinkedLoss)
        return self._loss.distance(self.z)

    @cached_property
    def _surely_live(self) -> Array:
        """Rows on the kink, and those of a rare column, without which nothing would hold its coefficient."""
        sure = np.abs(self._distances) <= ON_KINK * self._typical_score
        if isinstance(self._loss, Nonpositive):
            return sure & (self._distances >= 0)
        if self._moves is None:
            return sure
        return sure | (self._shares > max(RARE, 8 * len(self.request.theta) / self.total))

    def _reaches(self) -> Array:
        """How far each row's score may move, up to a common factor.

        A constraint's reach follows its scale. For a loss it is the share itself that gives a rare column
        as many live rows as a common one, and the constant keeps the sketch's noise out of ordinary rows.
        """
        if self._moves is None:
            return np.ones(self.chunk.count)
        if isinstance(self._loss, Nonpositive):
            return np.sqrt(self._leverage + 1e-200)
        return 1 + self._shares * (self.total / len(self.request.theta) / 2)
