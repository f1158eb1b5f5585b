"""A sum of hinges with their corners rounded, and a dual for every row.

    max(z, 0) = (z + |z|) / 2,    |z| ≈ r = √(z² + μ²),    whose slope s solves  r·s = z.

Newton's method on that equation, with s as an unknown of its own, gives each row the curvature
(1 − s·z/r) / r. That is r″ once s has settled, and far more in a row that has just crossed its corner.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np

from cvx_sa.algorithms.monitor import BudgetEnded
from cvx_sa.algorithms.step.subproblem import Local
from cvx_sa.algorithms.stored.estimator import Estimator
from cvx_sa.arrays import Array
from cvx_sa.chunk import Chunk
from cvx_sa.model import Term
from cvx_sa.rows.stored import Cache, Rows, Sums


class Trial(NamedTuple):
    """A step, and the duals that it gives. With them, Σ (z + s·z) / 2 lies below the sum everywhere."""

    change: float  # in the rounded sum
    slack: float  # of that bound, at the step's end
    gradient: Array  # the bound's, in θ


class Corners:
    def __init__(self, term: Term, x: Array, estimator: Estimator):
        self.term, self._estimator, self._rows = term, estimator, cast(Rows, term.rows)
        self.duals = np.zeros(self._rows.count)  # s
        distances, weights, self.sizes = self._pass(partial(_sizes, term.theta(x)))  # of a gradient's terms
        self.distance = distances / weights if distances else 1.0  # the mean, which is the unit of μ

    def local(self, x: Array, mu: float) -> tuple[Local, float]:
        """It has the true value. The bias is the slack that will be left once the duals have settled."""
        value, gradient, magnitude, hessian, bias = self._pass(
            partial(_local, self.term.theta(x), mu * self.distance)
        )
        return Local(self.term, value, gradient, magnitude, hessian, may_be_flat=True), bias

    def follow(self, x: Array, move: Array, mu: float) -> Trial:
        """Takes the duals' own step."""
        return Trial(*self._pass(partial(_follow, self._line(x, move), mu * self.distance)))

    def changes(self, x: Array, move: Array, mu: float, lengths: Array) -> Array:
        """In the rounded sum, after these shares of a move."""
        return np.array(self._pass(partial(_changes, self._line(x, move), mu * self.distance, lengths)))

    def _line(self, x: Array, move: Array) -> Array:
        return np.array([self.term.theta(x), self.term.coefficients @ move])

    def _pass(self, fold: Callable[[Chunk, Array], tuple[Any, ...]]) -> Sums:
        monitor = self._estimator.monitor
        if monitor.stopped or monitor.rows_left < self._rows.count:
            raise BudgetEnded
        monitor.visit(self._rows.count)

        def on_batch(batch: Any, start: int) -> Sums:
            chunk = Chunk(self.term, batch)
            return Sums(fold(chunk, self.duals[start : start + chunk.count]))

        return self._rows.reduce(on_batch, self._estimator.workers, Cache(share=2, scratch=16))


def _sizes(theta: Array, chunk: Chunk, s: Array) -> tuple[Any, ...]:
    weight = np.broadcast_to(chunk.weight, chunk.count)
    return weight @ np.abs(chunk.scores(theta)), weight.sum(), chunk.mapped(abs).adjoint(weight)


def _local(theta: Array, mu: float, chunk: Chunk, s: Array) -> tuple[Any, ...]:
    z, half = chunk.scores(theta), np.full(chunk.count, chunk.weight / 2)
    r = _rounded(z, mu)
    slope, distance = z / r, np.abs(z)
    values = half * (z + distance) + chunk.tilt * z
    hessian = chunk.gram((1 - s * slope) / r, half)
    gradient = chunk.adjoint(half * (1 + slope) + chunk.tilt)
    return values.sum(), gradient, np.abs(values).sum(), hessian, half @ (distance - z * slope)


def _follow(line: Array, mu: float, chunk: Chunk, s: Array) -> tuple[Any, ...]:
    z, dz, half = chunk.scores(line[0]), chunk.moves(line[1:])[0], np.full(chunk.count, chunk.weight / 2)
    r, end, straight = _rounded(z, mu), z + dz, half + chunk.tilt
    slope = z / r
    np.clip(slope + (1 - s * slope) / r * dz, -1, 1, out=s)
    change = half @ (_rounded(end, mu) - r) + straight @ dz
    return change, half @ (np.abs(end) - s * end), chunk.adjoint(half * s + straight)


def _changes(line: Array, mu: float, lengths: Array, chunk: Chunk, s: Array) -> tuple[Any, ...]:
    z, dz, half = chunk.scores(line[0]), chunk.moves(line[1:])[0], np.full(chunk.count, chunk.weight / 2)
    r, rate = _rounded(z, mu), (half + chunk.tilt) @ dz
    return tuple(half @ (_rounded(z + length * dz, mu) - r) + length * rate for length in lengths)


def _rounded(z: Array, mu: float) -> Array:
    return np.sqrt(z * z + mu * mu)
