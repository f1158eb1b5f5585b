"""A model with no terms, which the interior-point core solves whole."""

from dataclasses import replace

from cvx_sa.algorithms.monitor import Monitor
from cvx_sa.algorithms.step.subproblem import nearest_feasible
from cvx_sa.ipm import solver
from cvx_sa.ipm.program import Program, Solution, Status
from cvx_sa.options import STORED_TOL
from cvx_sa.report import Result
from cvx_sa.rows.threads import serial_blas


def solve_small(small: Program, monitor: Monitor, tol: float, previous: Result | None) -> Result:
    def watch(objective: float, gap: float, residual: float, mu: float) -> bool:
        monitor.record(objective, gap, residual, mu, 0)
        return monitor.stopped

    warm = previous.memory if previous is not None and isinstance(previous.memory, Solution) else None
    with serial_blas:
        found = solver.solve(small, tol, warm=warm, watch=watch)
        if found.status == Status.LIMIT and small.violation(found.x) > STORED_TOL:
            x = nearest_feasible(small, found.x, 1e-9).x
            found = replace(found, x=x, objective=small.objective(x))
    if found.status in (Status.OPTIMAL, Status.INACCURATE):
        monitor.report.gap = abs(found.objective - found.dual_objective)
        if not monitor.report.history:
            watch(found.objective, monitor.report.gap, small.violation(found.x), found.mu)
    return Result(found.status, found.x, found.objective, found.duals, (), monitor.report, found)
