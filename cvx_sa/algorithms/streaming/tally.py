"""What is kept of a stream's rows: a quadratic for each term, and the covariance of its noise.

The terms of one stream share their rows, so their θ are joined and their noise is measured together.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, cast

import numpy as np
from scipy.linalg import block_diag

from cvx_sa.algorithms.leverage import leverages, row_squares
from cvx_sa.algorithms.streaming.softening import Softened
from cvx_sa.arrays import Array, dense
from cvx_sa.chunk import Chunk
from cvx_sa.losses.base import Curvature, SmoothLoss
from cvx_sa.losses.square import Square
from cvx_sa.model import Term
from cvx_sa.rows.columns import Batch


@dataclass(frozen=True)
class Tally:
    """Sums over rows, expanded about one θ. The matrices of the terms lie along a diagonal."""

    count: int
    value: Array  # one for each term
    gradient: Array
    curvature: Array
    metric: Array  # Σ weight·JᵀJ, which measures leverage
    moments: Array  # Σ vvᵀ, where v joins 1, a row's values and its gradients

    @classmethod
    def empty(cls, terms: int, width: int) -> "Tally":
        square, side = np.zeros((width, width)), 1 + terms + width
        return cls(0, np.zeros(terms), np.zeros(width), square, square, np.zeros((side, side)))

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(*(getattr(self, each.name) + getattr(other, each.name) for each in fields(self)))

    def resized(self, count: int) -> "Tally":
        """With the same means, as if of so many rows."""
        return Tally(count, *(getattr(self, each.name) * (count / self.count) for each in fields(self)[1:]))

    def moved(self, step: Array, spans: Sequence[slice]) -> "Tally":
        """The same quadratics, expanded about θ + step."""
        bend = self.curvature @ step
        rise = [(self.gradient + bend / 2)[span] @ step[span] for span in spans]
        return replace(self, value=self.value + rise, gradient=self.gradient + bend)

    def shaken(self, noise: Array) -> "Tally":
        terms = len(self.value)
        return replace(self, value=self.value + noise[:terms], gradient=self.gradient + noise[terms:])

    def magnitudes(self) -> Array:
        """The root mean square of a row's value, for each term."""
        return np.sqrt(self.moments.diagonal()[1 : 1 + len(self.value)] / self.moments[0, 0])

    def covariance(self) -> Array:
        """That of the sums `value` and `gradient`, joined."""
        means = self.moments[0, 1:] / self.moments[0, 0]
        return self.count * (self.moments[1:, 1:] / self.moments[0, 0] - np.outer(means, means))


class Glance:
    """One term on one batch: the scores, and a rough leverage for each row, from one read."""

    def __init__(self, term: Term, batch: Batch, directions: Array):
        """The directions are θ, then the leverage sketch."""
        self.chunk = Chunk(term, batch)
        moves = self.chunk.moves(directions)
        self.z = moves[0] + self.chunk.offset
        self.leverage = leverages(moves[1:], self.chunk.weight)


class _Look:
    """How much each row of a glance matters to its term's matrices. The rows `left_out` count for nothing."""

    def __init__(self, glance: Glance, left_out: Array, seen: int):
        self.chunk = chunk = glance.chunk
        loss, unknowns = cast(SmoothLoss, chunk.term.loss), len(chunk.term.shift)
        self.values, self.slopes = chunk.losses(glance.z)
        self.leverage = np.minimum(glance.leverage, 1)
        if isinstance(loss, Softened):
            # A row's band follows the error in its own score, or a small category would have none in it.
            widths = np.sqrt(np.maximum(self.leverage, unknowns / seen), dtype=np.float32)
            loss = replace(loss, width=widths * np.float64(loss.width * np.sqrt(seen / unknowns)))
        self.curvature = loss.curvature(glance.z)
        self.bend = chunk.weight * _trace(self.curvature)
        for sizes in self.values, self.slopes, self.leverage, self.bend:
            sizes[..., left_out] = 0
        self.leverage /= max(self.leverage.sum() / unknowns, 1)  # many rows in a new direction share it
        self.pull = _relative(row_squares(self.slopes))

    def importance(self) -> Array:
        return (1 + _relative(self.leverage)) * (1 + _relative(self.bend) + self.pull)

    def matrices(self, rows: Array, weight: Array) -> tuple[Array, Array, Array]:
        """The curvature and metric, estimated from these weighted rows, and each one's gradient."""
        chunk = self.chunk.take(rows)
        # A row's own curvature says little about a direction that it alone explores. This tops it up to
        # one typical row's worth in every direction, which keeps steps short there and fades elsewhere.
        unopposed = self.pull[rows] / np.maximum(_relative(self.bend)[rows], 1)
        # A row far down a tail holds nothing, and would swamp the few rows that nearly separable data leaves.
        is_asymptotic = getattr(chunk.term.loss, "asymptotic", False)
        least = self.bend.mean() * self.leverage[rows] * (unopposed + (not is_asymptotic))
        damping = np.maximum(least - self.bend[rows], 0) / chunk.term.scores
        damping *= not isinstance(chunk.term.loss, Square)  # whose quadratic is exact
        if isinstance(self.curvature, Curvature):
            diagonal, vector, sign = self.curvature.take(rows)
            diagonal = np.zeros_like(vector) if diagonal is None else chunk.weight * diagonal
            own = Curvature(diagonal + damping, np.sqrt(chunk.weight) * vector, sign)
        else:
            own = chunk.weight * self.curvature[rows] + damping
        gradients = dense(chunk.jacobian(self.slopes[..., rows] * np.sqrt(weight)))
        return chunk.gram(own, weight), metric(chunk, weight), gradients


def fold(
    glances: Sequence[Glance], left_out: Array, seen: int, keep: float, rng: np.random.Generator
) -> Tally:
    """Values and gradients from all rows, and matrices from about `keep` of them, drawn by importance.

    The leverages are among `seen` rows. Each loss must have a curvature.
    """
    count = glances[0].chunk.count
    looks = [_Look(glance, left_out, seen) for glance in glances]
    value = np.array([look.values.sum() for look in looks])
    gradient = np.concatenate([look.chunk.adjoint(look.slopes) for look in looks])
    chance = np.ones(count)
    if keep < count:
        chance = np.minimum(keep / count * _relative(sum(look.importance() for look in looks)), 1)
    chance[left_out] = 0
    rows = np.flatnonzero(~(rng.random(count, np.float32) >= chance))
    weight = 1 / chance[rows]
    curvatures, metrics, gradients = zip(*(look.matrices(rows, weight) for look in looks), strict=True)
    root = np.sqrt(weight)
    noise = np.column_stack([root, *(root * look.values[rows] for look in looks), *gradients])
    return Tally(
        count - len(left_out),
        value,
        gradient,
        diagonal_blocks(curvatures),
        diagonal_blocks(metrics),
        noise.T @ noise,
    )


def metric(chunk: Chunk, weight: Array | float = 1.0) -> Array:
    """Σ weight·JᵀJ over the chunk's rows, with the term's own weights too."""
    ones = np.ones((chunk.term.scores, chunk.count))
    return chunk.gram(Curvature(ones, 0 * ones, 1.0) if len(ones) > 1 else ones[0], chunk.weight * weight)


def diagonal_blocks(blocks: Sequence[Array]) -> Array:
    return blocks[0] if len(blocks) == 1 else block_diag(*blocks)


def _trace(curvature: Array | Curvature) -> Array:
    return curvature.own().sum(axis=0) if isinstance(curvature, Curvature) else curvature


def _relative(sizes: Any) -> Array:
    mean = sizes.mean()
    return sizes * (1 / mean) if mean > 1e-300 else sizes
