"""The outer loop on a wide model: measure the gap on all columns, then step on a working set of them."""

from dataclasses import dataclass

import numpy as np

from cvx_sa.algorithms.monitor import Monitor
from cvx_sa.algorithms.wide.newton import Newton
from cvx_sa.algorithms.wide.objective import Objective, Point
from cvx_sa.arrays import Array

MOST_STEPS = 1000
MARGIN = 10  # the multipliers approach a constraint from outside, so it is held to less than the tolerance
PATIENCE = 25
EASY = 2  # steps in a round of the multipliers


@dataclass(frozen=True)
class Measured:
    point: Point
    gradient: Array
    residual: Array
    descent: float
    slack: float
    violation: float
    scale: float

    @property
    def gap(self) -> float:
        return self.descent + self.slack

    @property
    def error(self) -> float:
        return max(self.gap / self.scale if self.gap else 0.0, MARGIN * self.violation)


@dataclass
class Budget:
    """Counts passes over the rows, while the monitor allows them."""

    monitor: Monitor
    rows: int
    ended: bool = False

    def spend(self) -> bool:
        self.ended = self.ended or self.monitor.stopped or self.monitor.rows_left < self.rows
        self.monitor.visit(0 if self.ended else self.rows)
        return not self.ended


@dataclass
class Progress:
    """The steps, and the rounds of the multipliers, since the error halved or the merit clearly fell."""

    error: float = np.inf
    merit: float = np.inf
    idle_steps: int = 0
    idle_rounds: int = 0
    steps: int = 0
    round_steps: int = 0

    def new_round(self) -> None:
        self.round_steps, self.merit, self.idle_rounds = 0, np.inf, self.idle_rounds + 1

    def has_stalled(self, now: Measured) -> bool:
        self.steps, self.round_steps, self.idle_steps = (
            self.steps + 1,
            self.round_steps + 1,
            self.idle_steps + 1,
        )
        if now.error < self.error / 2:
            self.error, self.idle_steps, self.idle_rounds = now.error, 0, 0
        if now.point.merit < self.merit - 1e-12 * now.point.size:
            self.merit, self.idle_steps = now.point.merit, 0
        return max(self.idle_steps, self.idle_rounds) > PATIENCE or self.steps > MOST_STEPS


def measure(objective: Objective, point: Point) -> Measured:
    objective.calibrate(point)
    gradient = objective.gradient(point)
    residual = objective.residual(point.x, gradient)
    violation, repair = objective.violation(point)
    descent = objective.descent_left(point, residual)
    slack = objective.strictness(point) * (sum(each.slack for each in point.readings) + repair)
    if np.isfinite(point.value + descent + slack):
        return Measured(point, gradient, residual, descent, slack, violation, objective.scale(point))
    violation = violation if np.isfinite(point.value) else np.inf  # outside a domain
    return Measured(point, gradient, residual, np.inf, 0.0, violation, 1.0)


def minimise(newton: Newton, point: Point, tol: float, budget: Budget) -> tuple[Measured, Measured]:
    """The best point, and the last."""
    objective = newton.objective
    now = measure(objective, point)
    best, progress = now, Progress()
    while now.error > tol and not progress.has_stalled(now) and budget.spend():
        if _settled(objective, now, tol):
            for k, each in objective.kinked:
                each.recentre(objective.scores(now.point.x)[k], progress.round_steps <= EASY)
            objective.stiffen(now.point)
            now = measure(objective, objective.reread(now.point))
            progress.new_round()
        now = measure(objective, newton.step(now.point, now.residual, _forcing(objective, now, tol)))
        if now.error <= tol and now.point.gradient is None:  # a line search only updates the scores
            now = measure(objective, objective.at(now.point.x))
        budget.monitor.record(now.point.value, now.gap, now.violation, newton.damping, budget.rows)
        best = better(now, best, tol)
        if objective.has_fled(now.point):
            break
    return best, now


def within_rows(newton: Newton, found: Measured, tol: float, budget: Budget) -> Measured:
    """A solution that meets the rows' constraints exactly, if there is one: they may be an atom's domain."""
    objective = newton.objective
    if not (found.error <= tol and found.violation > 0):
        return found
    scores = objective.scores(found.point.x)
    if not sum(each.tighten(scores[k], tol) for k, each in objective.kinked):
        return found
    inside = minimise(newton, objective.reread(found.point), tol, budget)[0]
    return inside if inside.error <= tol else found


def better(first: Measured, second: Measured, tol: float) -> Measured:
    def rank(each: Measured) -> tuple[bool, float, float]:
        value = each.point.value + 1e-6 * each.gap  # where values tie in rounding, the gap decides
        return not each.error <= tol, max(each.violation, tol), np.nan_to_num(value, nan=np.inf)

    return min(first, second, key=rank)


def _settled(objective: Objective, now: Measured, tol: float) -> bool:
    """Whether the kinks' smoothing, more than the minimisation, is what keeps the gap open."""
    if now.slack <= tol * now.scale / 2 and MARGIN * now.violation <= tol:
        return False
    motion = sum(each.motion(objective.scores(now.point.x)[k]) for k, each in objective.kinked)
    return bool(
        np.sum(now.residual**2 / objective.metric) <= 0.1 * motion or now.descent <= tol * now.scale / 4
    )


def _forcing(objective: Objective, now: Measured, tol: float) -> float:
    """Linear systems are solved loosely far from the solution, and no better than the tolerance needs."""
    error = now.descent / now.scale
    if objective.kinked or not error > 0:
        return 0.1
    # Under a ridge, the gap is quadratic in the residual.
    is_square = objective.P.nnz and objective.descent_left(now.point, now.residual / 10) < now.descent / 90
    enough = (0.5 * tol / error) ** (0.5 if is_square else 1)
    # A Newton step can square the error, so that may be aimed for if it ends the solve.
    return min(0.1, enough if enough >= error else max(error**0.5, enough))
