"""The small part alone: the projection onto it, and a model with no terms, which the core solves whole."""

import math
from dataclasses import replace

from cvx_sa.algorithms.monitor import Monitor
from cvx_sa.algorithms.step.subproblem import Step, nearest_feasible
from cvx_sa.arrays import Array
from cvx_sa.ipm import solver
from cvx_sa.ipm.deadline import within
from cvx_sa.ipm.program import Program, Solution, Status
from cvx_sa.options import STORED_TOL
from cvx_sa.report import Result
from cvx_sa.rows.threads import serial_blas


def seconds_left(monitor: Monitor) -> float:
    limit = monitor.options.time_limit
    return math.inf if limit is None else max(limit - monitor.seconds, 0.0)


def projection(small: Program, x: Array) -> Step | None:
    """Onto the constraints, which even a point that is out of time must meet. None if x meets them."""
    if small.violation(x) <= STORED_TOL:
        return None
    with within(math.inf):
        return nearest_feasible(small, x, 1e-10)


def solve_small(small: Program, monitor: Monitor, tol: float, previous: Result | None) -> Result:
    def watch(objective: float, gap: float, residual: float, mu: float) -> bool:
        monitor.record(objective, gap, residual, mu, 0)
        return monitor.stopped

    warm = previous.memory if previous is not None and isinstance(previous.memory, Solution) else None
    with serial_blas, within(seconds_left(monitor)):
        found = solver.solve(small, tol, warm=warm, watch=watch)
        if found.status == Status.LIMIT and (step := projection(small, found.x)):
            x = min(step.x, found.x, key=small.violation)
            found = replace(found, x=x, objective=small.objective(x))
    if found.status in (Status.OPTIMAL, Status.INACCURATE):
        monitor.report.gap = abs(found.objective - found.dual_objective)
        if not monitor.report.history:
            watch(found.objective, monitor.report.gap, small.violation(found.x), found.mu)
    return Result(found.status, found.x, found.objective, found.duals, (), monitor.report, found)
