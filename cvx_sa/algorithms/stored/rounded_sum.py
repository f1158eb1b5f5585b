"""A sum of hinges, maxima or norms with its corners rounded: the rows' duals, and the whole path's passes."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np

from cvx_sa.algorithms.step.subproblem import Local
from cvx_sa.algorithms.stored.estimator import Estimator
from cvx_sa.arrays import Array, dense
from cvx_sa.chunk import Chunk
from cvx_sa.losses.corners import HingeCorner, MaximumCorner, NormCorner
from cvx_sa.losses.norm import Norm
from cvx_sa.losses.piecewise_linear import Hinge, Maximum
from cvx_sa.model import Term
from cvx_sa.paired import gram
from cvx_sa.rows.columns import Batch
from cvx_sa.rows.stored import Cache, Rows, Sums

SCORE_COPIES = 16
CORNERS: dict[type, Any] = {Hinge: HingeCorner, Maximum: MaximumCorner, Norm: NormCorner}


class Trial(NamedTuple):
    """A step, and the linear bound on the sum that its duals give."""

    change: float  # in the rounded sum
    slack: float  # of the bound, at the step's end
    gradient: Array  # the bound's, in θ


class RoundedSum:
    """μ is in units of the scores' mean distance from their corner at the start."""

    def __init__(self, term: Term, x: Array, estimator: Estimator):
        self.term, self._estimator, self._rows = term, estimator, cast(Rows, term.rows)
        self._corner = CORNERS[type(term.loss)]
        self.duals = np.empty((term.scores, self._rows.count) if term.loss.multiscore else self._rows.count)
        self.forget_duals()
        distances, weights, self.gradient_sizes = self._pass(partial(_sizes, term.theta(x)))
        self._unit = distances / weights if distances else 1.0

    def forget_duals(self) -> None:
        """Even ones give the most cautious step."""
        self.duals[:] = 0.0 if self._corner is NormCorner else 1 / max(self.term.scores, 2)

    def local(self, x: Array, mu: float) -> tuple[Local, float]:
        """It has the true value. The bias is the slack that will be left once the duals have settled."""
        value, gradient, size, hessian, bias = self._pass(
            partial(_local, self._rounding(mu), self.term.theta(x))
        )
        return Local(self.term, value, gradient, size, dense(hessian), may_be_flat=True), bias

    def follow(self, x: Array, move: Array, mu: float, inertia: float) -> Trial:
        """Takes the duals' own step, less this share of it."""
        return Trial(*self._pass(partial(_follow, self._rounding(mu), self._line(x, move), inertia)))

    def changes(self, x: Array, move: Array, mu: float, lengths: Array) -> Array:
        """In the rounded sum, after these shares of a move."""
        return np.array(self._pass(partial(_changes, self._rounding(mu), self._line(x, move), lengths)))

    def _rounding(self, mu: float) -> Callable[[Array], Any]:
        return partial(self._corner, mu=mu * self._unit)

    def _line(self, x: Array, move: Array) -> Array:
        return np.array([self.term.theta(x), self.term.coefficients @ move])

    def _pass(self, fold: Callable[[Chunk, Array], tuple[Any, ...]]) -> Sums:
        self._estimator.monitor.begin_pass(self._rows.count)

        def on_batch(batch: Batch, start: int) -> Sums:
            chunk = Chunk(self.term, batch)
            return Sums(fold(chunk, self.duals[..., start : start + chunk.count]))

        return self._rows.reduce(on_batch, self._estimator.workers, Cache(2, SCORE_COPIES * self.term.scores))


def _sizes(theta: Array, chunk: Chunk, duals: Array) -> tuple[Any, ...]:
    z = chunk.scores(theta)
    is_maximum, weight = isinstance(chunk.term.loss, Maximum), np.broadcast_to(chunk.weight, z.shape)
    distances = np.ptp(z, axis=0) if is_maximum else np.linalg.norm(np.atleast_2d(z), axis=0)
    return _total(chunk, distances), _total(chunk, np.ones(chunk.count)), chunk.mapped(abs).adjoint(weight)


def _local(rounding: Callable[[Array], Any], theta: Array, chunk: Chunk, duals: Array) -> tuple[Any, ...]:
    corner = rounding(z := chunk.scores(theta))
    sharp = chunk.term.loss.value(z)
    values = chunk.term.loss.tilted_value(z, sharp, chunk.weight, chunk.tilt)
    gradient = chunk.adjoint(chunk.weight * corner.slope + chunk.tilt)
    hessian = gram(chunk, corner.curvature(duals), chunk.weight)
    return values.sum(), gradient, np.abs(values).sum(), hessian, _slack(chunk, sharp, corner.slope * z)


def _follow(
    rounding: Callable[[Array], Any], line: Array, inertia: float, chunk: Chunk, duals: Array
) -> tuple[Any, ...]:
    z, move = chunk.scores(line[0]), chunk.moves(line[1:])[0]
    corner, end = rounding(z), z + move
    after = corner.duals_after(duals, move)
    duals[:] = after + inertia * (duals - after) if inertia else after
    change = _total(chunk, rounding(end).value - corner.value) + np.sum(chunk.tilt * move)
    slack = _slack(chunk, chunk.term.loss.value(end), duals * end)
    return change, slack, chunk.adjoint(chunk.weight * duals + chunk.tilt)


def _changes(
    rounding: Callable[[Array], Any], line: Array, lengths: Array, chunk: Chunk, duals: Array
) -> tuple[Any, ...]:
    z, move = chunk.scores(line[0]), chunk.moves(line[1:])[0]
    start, rate = rounding(z).value, np.sum(chunk.tilt * move)
    return tuple(_total(chunk, rounding(z + each * move).value - start) + each * rate for each in lengths)


def _slack(chunk: Chunk, sharp: Array, bounds: Array) -> float:
    return _total(chunk, sharp - (bounds if bounds.ndim == 1 else bounds.sum(axis=0)))


def _total(chunk: Chunk, values: Array) -> float:
    return float(chunk.weight @ values if np.ndim(chunk.weight) else chunk.weight * values.sum())
