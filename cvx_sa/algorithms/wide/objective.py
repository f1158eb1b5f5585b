"""A model as smooth sums of scores plus a penalty on each unknown, and its optimality gap."""

from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import scipy.sparse as sp

from cvx_sa.algorithms.wide.bend import FEW_ROWS
from cvx_sa.algorithms.wide.layout import Layout, Tables, column_norms, constraints_of, lay_out, sum_of
from cvx_sa.algorithms.wide.sums import KinkedSum, Reading, SmoothSum
from cvx_sa.arrays import Array
from cvx_sa.model import Model, Term
from cvx_sa.rows.tables import require_finite
from cvx_sa.rows.threads import Workers

FLOOR = 1e-6
SAFETY = 10  # times the slope that a column off centre can hide


@dataclass(frozen=True)
class Point:
    x: Array
    readings: list[Reading]
    value: float
    merit: float
    size: float
    gradient: Array | None = None  # if it was found along with fresh scores


class Objective:
    """`metric` is the Hessian's diagonal for typical curvatures: it puts all unknowns in one unit.

    `tables` and `layouts` are those of an earlier solve, which serve if the model still has their keys.
    Scores take much memory, so only one point's are held.
    """

    def __init__(self, model: Model, pool: Workers, tables: Tables, layouts: dict[Term, Layout]):
        self.small, self.pool = model.small, pool
        self.P = sp.csr_array(model.small.P)
        self.ridge = self.P.diagonal()
        wanted = {(term.rows, part.data) for term in model.terms for part in term.parts}
        self.tables = {key: table for key, table in tables.items() if key in wanted}
        self.layouts = {
            term: layouts.get(term) or lay_out(term, self.tables, self.small.size, pool)
            for term in model.terms
        }
        self.sums = [sum_of(self.layouts[term], pool) for term in model.terms]
        self.off_centre = max(strip.off_centre for each in self.sums for strip in each.design.strips)
        self._norms = [self.layouts[term].norms for term in model.terms]
        if len(model.small.h):
            self.sums.append(constraints_of(model.small, pool))
            self._norms.append(column_norms(self.sums[-1].design, 1.0))
        self.kinked = [(k, each) for k, each in enumerate(self.sums) if isinstance(each, KinkedSum)]
        self._held: tuple[Array, list[Array]] | None = None
        guesses = [np.zeros(self.small.size)] + ([] if model.start is None else [model.start])
        points = (self.at(self.inside(x)) for x in guesses)
        origin = next((point for point in points if np.isfinite(point.merit)), None)
        if origin is None or not np.isfinite(self._norms).all():
            for term in model.terms:
                require_finite(term.rows, pool)  # type: ignore[arg-type]
            raise NotImplementedError(
                "its objective is not finite at zero; give the variables starting values"
            )
        self._largest = 0.0  # size of the objective so far
        self.calibrate(origin)
        self.stiffen(origin)
        self.origin = self.reread(origin)

    def calibrate(self, point: Point) -> None:
        triples = zip(self.sums, self.scores(point.x), self._norms, strict=True)
        metric = sum(each.typical_curvature(z) * norms for each, z, norms in triples) + self.ridge
        if self.kinked and not metric.all():
            metric = np.where(metric > 0, metric, self._through_constraints(metric))
        self._largest = max(self._largest, point.size)
        self._curvatures, self.metric = metric, np.where(metric > 0, metric, metric.mean() or 1.0)

    def _through_constraints(self, metric: Array) -> Array | float:
        """For unknowns without curvature, such as a maximum's bound: their size in the rows' constraints.

        Its rate is that of the other unknowns, and at least that of kinks that would balance the costs.
        """
        rows = [(each, self._norms[k]) for k, each in self.kinked if each.is_constraint and each.shares_unit]
        if not rows:
            return 0.0
        norms, offsets = (
            np.sum([norms for _, norms in rows], axis=0),
            np.hstack([each.offset for each, _ in rows]),
        )
        held = norms > 0
        price = np.max(np.abs(self.small.q[held]) / np.sqrt(norms[held] * offsets.size), initial=0.0)
        usual = np.median((metric / norms)[held & (metric > 0)]) if metric[held].any() else 0.0
        return norms * max(usual, price / (np.abs(offsets).mean() or 1.0))

    def inside(self, x: Array) -> Array:
        return np.clip(x, self.small.lower, self.small.upper)

    def scores(self, x: Array) -> list[Array]:
        if self._held is None or self._held[0] is not x:
            self._held = None  # frees them first
            pairs = zip(self.sums, self.moves(x), strict=True)
            self._held = x, [np.add(z, each.offset, out=z) for each, z in pairs]
        return self._held[1]

    def at(self, x: Array) -> Point:
        """From scores that are computed anew."""
        self._held = None
        return self._read(x)

    def with_gradient(self, x: Array) -> Point:
        """As `at`, for smooth sums."""
        self._held = None
        pairs = [cast(SmoothSum, each).scores_and_gradient(x) for each in self.sums]
        self._held = x, [z for z, _ in pairs]
        return replace(self._read(x), gradient=sum(pull for _, pull in pairs) + self.P @ x + self.small.q)

    def along(self, start: Point, x: Array, moves: list[Array], length: float) -> Point:
        """At x, which is this far along a direction that makes these moves."""
        triples = zip(self.sums, self.scores(start.x), moves, strict=True)
        return self._point(x, [each.read(z, move, length) for each, z, move in triples])

    def longest(self, start: Point, moves: list[Array]) -> float:
        """The length up to 1 that keeps well inside the losses' domains."""
        triples = zip(self.sums, self.scores(start.x), moves, strict=True)
        return min(
            (each.longest(z, move) for each, z, move in triples if isinstance(each, SmoothSum)), default=1.0
        )

    def advance(self, start: Point, end: Point, moves: list[Array], length: float) -> None:
        """Turns the start's scores into the end's, and spoils the moves."""
        if end is start:
            return
        scores = self.scores(start.x)
        for z, move in zip(scores, moves, strict=True):
            z += move if length == 1 else np.multiply(move, length, out=move)
        self._held = end.x, scores

    def _read(self, x: Array) -> Point:
        return self._point(x, [each.read(z) for each, z in zip(self.sums, self.scores(x), strict=True)])

    def _point(self, x: Array, readings: list[Reading]) -> Point:
        small = self.small
        own: list[Any] = [
            x @ (self.P @ x) / 2,
            small.q @ x,
            small.constant,
            small.l1 @ np.abs(x - small.kink),
        ]
        value, merit, size = np.sum([reading[:3] for reading in readings], axis=0)
        return Point(x, readings, value + sum(own), merit + sum(own), size + sum(map(abs, own)))

    def reread(self, point: Point) -> Point:
        """After the kinks' smoothing has changed."""
        return self._read(point.x) if self.kinked else point

    def moves(self, x: Array) -> list[Array]:
        """The scores without their offsets."""
        used = np.flatnonzero(x)
        return [each.design.on_unknowns(used).times(x[used]) for each in self.sums]

    def gradient(self, point: Point) -> Array:
        """Of all but the L1 penalty."""
        if point.gradient is not None:
            return point.gradient
        pulls = (each.gradient(z) for each, z in zip(self.sums, self.scores(point.x), strict=True))
        return sum(pulls) + self.P @ point.x + self.small.q

    def is_free(self, x: Array) -> Array:
        """Whether each unknown is off its kink and its bounds."""
        small = self.small
        return (small.lower < x) & (x < small.upper) & ((x != small.kink) | (small.l1 == 0))

    def slopes(self, x: Array, gradient: Array, own: Array | slice = slice(None)) -> tuple[Array, Array]:
        """These unknowns' derivatives from the left and from the right, bounds aside."""
        x, gradient, l1, kink = x[own], gradient[own], self.small.l1[own], self.small.kink[own]
        return gradient + np.where(x > kink, l1, -l1), gradient + np.where(x < kink, -l1, l1)

    def residual(self, x: Array, gradient: Array) -> Array:
        """The subgradient nearest to zero. Most unknowns may be held at a kink, where it is zero."""
        small, residual = self.small, np.zeros_like(x)
        own = np.flatnonzero(~((x == small.kink) & (np.abs(gradient) <= small.l1)))
        left, right = self.slopes(x, gradient, own)
        residual[own] = (
            np.maximum(left, 0) * (x > small.lower)[own] + np.minimum(right, 0) * (x < small.upper)[own]
        )
        return residual

    def reach(self, point: Point) -> float:
        """The squared radius, in the metric, of a ball about x as large as x and the objective."""
        return float(self.metric @ point.x**2 + 2 * point.size)

    def scale(self, point: Point) -> float:
        """What the gap is relative to. The floor is where rounding in the gradient would dominate it.

        Unknowns do not raise it if they have no curvature, and so no unit, or if they cancel each other.
        """
        length = min(float(self._curvatures @ point.x**2), 100 * self._largest)
        return max(abs(point.value), FLOOR * (length + 2 * point.size))

    def strictness(self, point: Point) -> float:
        """What the gap's sharp parts are multiplied by, so that the scale's floor does not excuse them.

        The floor is far above the value where a large intercept cancels the targets' mean. Rounding in the
        scores moves a kinked loss by that much, but a smooth one only by its slopes.
        """
        if not all(each.is_constraint for _, each in self.kinked) or len(self.kinked) == len(self.sums):
            return 1.0
        scale = self.scale(point)
        sharp = max(abs(point.value), np.sqrt(FLOOR * scale * point.size), FLOOR * scale)
        return scale / sharp if sharp else 1.0

    def descent_left(self, point: Point, residual: Array) -> float:
        """A bound on how far the merit can fall within reach.

        Convexity bounds it by |residual|·radius, and a ridge on an unknown by residual² / (2·ridge).
        A column far off centre all but cancels with an intercept, which can put the minimiser out of reach.
        """
        squares, ridge = residual**2, self.ridge
        scaled = squares / self.metric
        radius = np.sqrt(self.reach(point) + scaled.sum())  # x and the objective may both be zero

        def in_ball(square: float) -> float:
            return float(np.sqrt(square) * radius + square * (SAFETY * self.off_centre) ** 2)

        if not (self.P.nnz and self.P.nnz == np.count_nonzero(ridge)):
            return in_ball(scaled.sum())
        held = ridge > 0
        sharp = self.strictness(point) * np.sum(squares[held] / ridge[held]) / 2
        return min(in_ball(scaled.sum()), sharp + in_ball(scaled[~held].sum()))

    def has_fled(self, point: Point) -> bool:
        """Whether x is so large that rounding in the scores would swamp the objective."""
        return not self.reach(point) <= 1e13 * max(self._largest, point.size, abs(point.merit))

    def violation(self, point: Point) -> tuple[float, float]:
        """The worst, relative to its own constraint, and what mending them all may add to the objective."""
        if not any(each.is_constraint for _, each in self.kinked):
            return 0.0, 0.0
        x, units = np.abs(point.x), np.sqrt(self.metric)
        # An unknown at zero takes a size from the others: the less of two, since units may mislead either.
        sizes = x + 1e-4 * np.minimum(x.max(), (x * units).max() / units)
        found = [each.violation(sizes, self.scores(point.x)[k]) for k, each in self.kinked]
        return max(worst for worst, _ in found), sum(cost for _, cost in found)

    def stiffen(self, point: Point) -> None:
        """A constraint is as stiff as the objective along its normal; stiffer if it is one of few."""
        for k, each in self.kinked:
            unit = np.asarray(each.weight * each.typical_curvature(self.scores(point.x)[k]))
            if each.is_constraint:
                unit = (100 if each.offset.size <= FEW_ROWS else 1) / each.design.times(
                    1 / self.metric, squared=True
                )
            each.unit = np.where((unit > 0) & (unit < np.inf), unit, 1.0)
