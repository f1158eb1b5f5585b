"""One damped Newton step on a working set, within the orthant in which the L1 penalty is linear."""

from collections.abc import Callable

import numpy as np

from cvx_sa.algorithms.wide.hessian import Hessian, Preconditioners
from cvx_sa.algorithms.wide.objective import Objective, Point
from cvx_sa.algorithms.wide.sums import SmoothSum
from cvx_sa.arrays import Array

FIRST_DAMPING, LEAST_DAMPING = 1e-3, 1e-14  # of the metric
FACES, GUESSES = 8, 2
# Of the first slope along a step, what its last may have up or down; and up, if that spares a line search.
OVERSHOOT, UNDERSHOOT, WHOLE_OVERSHOOT = 0.05, 0.1, 0.5
BOLDNESS = 0.1  # of a step's gain, what cutting it off at the box may seem to lose without a check
TRIALS = 40
ROUNDING = 1e-14


class Newton:
    """`spend()` is asked before each pass over the rows, and says whether the budgets allow it."""

    def __init__(self, objective: Objective, spend: Callable[[], bool], kept: Preconditioners):
        self.objective, self.damping = objective, FIRST_DAMPING
        self._spend, self._kept = spend, kept
        self._length = 1.0  # of the last step
        self._is_smooth = all(isinstance(s, SmoothSum) and not s.loss.positive_domain for s in objective.sums)
        self._boldness = BOLDNESS if self._is_smooth else 0.0

    def step(self, point: Point, residual: Array, forcing: float) -> Point:
        """Aims to multiply the residual by `forcing`."""
        objective, small = self.objective, self.objective.small
        if not residual.any() or not self._spend():  # this pass is for the outline and the move
            return point
        working = self._working_set(point.x, residual)
        x, kink, slope = point.x[working], small.kink[working], residual[working]
        kinked = small.l1[working] > 0
        above = (x > kink) | ((x == kink) & (slope < 0))
        low = np.where(kinked & above, np.maximum(small.lower[working], kink), small.lower[working])
        high = np.where(kinked & ~above, np.minimum(small.upper[working], kink), small.upper[working])

        designs = [each.design.on_unknowns(working) for each in objective.sums]
        hessian = Hessian(objective, point, working, designs, self.damping, self._spend, self._kept)
        move = _minimise_in_box(hessian, slope, low - x, high - x, forcing, self._boldness, self._spend)
        del hessian  # its curvatures make room for the moves
        if not slope @ move < 0:
            self.damping = max(30 * self.damping, 1e-6)
            return point
        end = point.x.copy()
        end[working] = np.where(move == low - x, low, np.where(move == high - x, high, x + move))
        end, first = objective.inside(end), float(slope @ move)
        l1 = float((np.where(above, 1, -1) * small.l1[working]) @ move)  # the penalty's part of the slope
        # A smooth model takes most steps whole, and one pass then checks the step and starts the next.
        if self._length == 1 and self._is_smooth:
            found = objective.with_gradient(end)
            if _is_short(
                point, found, first, objective.gradient(found)[working] @ move + l1, WHOLE_OVERSHOOT
            ):
                return self._taken(found, 1.0)
            point = objective.at(point.x)
        self._boldness = 0.0
        moves = [design.times(move) for design in designs]
        own = float((objective.P @ point.x + small.q)[working] @ move) + l1
        return self._taken(*self._search(point, end, moves, first, own))

    def _taken(self, point: Point, length: float) -> Point:
        change = 0.2 if length == 1 else 0.3 if length > 0.3 else 1 if length > 0.03 else 3
        self.damping, self._length = max(change * self.damping, LEAST_DAMPING), length
        return point

    def _working_set(self, x: Array, residual: Array) -> Array:
        """The unknowns that are off their kinks and bounds, and the most eager of the others."""
        chosen = self.objective.is_free(x)
        eager = np.flatnonzero(~chosen & (residual != 0))
        rows = sum(each.offset.size for each in self.objective.sums)
        room = max(int(chosen.sum()), rows // 20, 10)
        if len(eager) > room:
            eagerness = residual[eager] ** 2 / self.objective.metric[eager]
            eager = eager[np.argpartition(eagerness, -room)[-room:]]
        chosen[eager] = True
        return np.flatnonzero(chosen)

    def _search(
        self, start: Point, end: Array, moves: list[Array], first: float, own: float
    ) -> tuple[Point, float]:
        """Finds where the slope along the segment is near zero. Rounding spares it longer than the values.

        `first` is the slope at the start, and `own` the part of it that is not from the sums.
        """
        objective, direction = self.objective, end - start.x
        bend = direction @ (objective.P @ direction)
        best, length = start, objective.longest(start, moves)
        (short, falling), (long, rising) = (0.0, first), (length, np.inf)
        for trial in range(TRIALS):
            x = end if length == 1 else objective.inside(start.x + length * direction)
            point = objective.along(start, x, moves, length)
            slope = own + length * bend + sum(reading.rate for reading in point.readings)
            if _is_short(start, point, first, slope, OVERSHOOT):
                best, short, falling = point, length, slope
                if trial == 0 or slope >= first * UNDERSHOOT:
                    break
            else:
                long, rising = length, slope
            # The secant creeps where the slope bends, so it takes turns with bisection.
            share = np.clip(falling / (falling - rising), 0.1, 0.9) if 0 < rising < np.inf else 0.25
            length = short + (0.5 if short and trial % 2 else share) * (long - short)
        objective.advance(start, best, moves, short)
        return best, short


def _is_short(start: Point, end: Point, first: float, last: float, overshoot: float) -> bool:
    """Whether a step with these slopes at its ends goes little beyond the least on its line."""
    if last <= 0:  # by convexity it falls, whatever rounding makes of the values
        return bool(np.isfinite(end.merit))
    return bool(last <= -first * overshoot and end.merit <= start.merit + ROUNDING * start.size)


def _minimise_in_box(
    hessian: Hessian,
    slope: Array,
    low: Array,
    high: Array,
    forcing: float,
    boldness: float,
    spend: Callable[[], bool],
) -> Array:
    """Lowers slope·d + ½ dᵀHd on ever smaller faces: an unknown that leaves the box is fixed on its edge."""
    inverse = 1 / hessian.diagonal
    target = forcing**2 * (inverse @ slope**2)
    # Of several correlated unknowns that want to leave their edge, most turn back once the others move.
    free, is_edge = np.ones(len(slope), dtype=bool), (low == 0) | (high == 0)
    for _ in range(GUESSES if is_edge.any() else 0):
        free &= ~is_edge | (np.clip(hessian.guess(-slope, free), low, high) != 0)
    move, pull = np.zeros_like(slope), slope
    best, least = move, 0.0
    for _ in range(FACES):
        wanted = move + hessian.solve(-pull, free, target)
        move = np.clip(wanted, low, high)
        if hessian.diagonal @ (move - wanted) ** 2 <= max(0.1 * target, -boldness * (slope @ move)):
            return move
        if not spend():
            break
        free &= move == wanted
        pull = slope + hessian.times(move)
        value = (slope + pull) @ move / 2
        if value < least:
            best, least = move, value
        if (inverse * free) @ pull**2 <= 4 * target:
            break
    return best
