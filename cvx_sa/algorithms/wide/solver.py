"""From a wide model to its result."""

from dataclasses import replace

import numpy as np

from cvx_sa.algorithms.monitor import Monitor
from cvx_sa.algorithms.step.subproblem import nearest_feasible
from cvx_sa.algorithms.stored.rebasing import restored
from cvx_sa.algorithms.stored.stages import tables
from cvx_sa.algorithms.stored.verdicts import NO_MINIMISER
from cvx_sa.algorithms.wide.hessian import Preconditioners
from cvx_sa.algorithms.wide.loop import Budget, Measured, better, measure, minimise, within_rows
from cvx_sa.algorithms.wide.newton import Newton
from cvx_sa.algorithms.wide.objective import Objective, Point
from cvx_sa.algorithms.wide.sums import KinkedSum
from cvx_sa.algorithms.wide.suspects import better_basis, unheld
from cvx_sa.algorithms.wide.verdicts import Probe, hides_gain, is_ray, loose_unknowns, weakly_held
from cvx_sa.algorithms.wide.warm import Memory
from cvx_sa.arrays import Array
from cvx_sa.ipm.program import Duals, Status
from cvx_sa.losses.piecewise_linear import Nonpositive
from cvx_sa.model import Model
from cvx_sa.options import STORED_TOL, Options
from cvx_sa.report import Report, Result, TermResult
from cvx_sa.rows.threads import workers

NEARLY = 1e-5  # an error below this is inaccurate, and one above it a failure
STALLED = "The steps stopped making progress short of the tolerance."
HUGE_ENTRIES = " A few entries of a column dwarf its others, as a code for missing values would."
OFF_CENTRE = " A column's mean is about {:.0e} times its spread: subtract it from the column."


def solve_without_matrix(model: Model, options: Options, previous: Result | None) -> Result:
    """In a better basis, if the unknowns that little holds have faint columns."""
    rows = sum(each.count for each in tables(model.terms))
    budget = Budget(Monitor(options, rows), rows)
    memory = previous.memory if previous and isinstance(previous.memory, Memory) else Memory()
    guess = previous.x if previous and previous.status in (Status.OPTIMAL, Status.LIMIT) else model.start
    with workers(options.threads) as pool, np.errstate(all="ignore"):
        objective = Objective(model, pool, memory.tables, memory.layouts)
        weak = unheld(objective)
        if memory.has_examined(objective, weak) or not (
            basis := better_basis(model, objective, weak, budget)
        ):
            found = _solve(model, objective, memory, guess, budget)
            left = found.memory and replace(found.memory, earlier=previous and previous.x, examined=weak)
            return replace(found, memory=left)
        rewritten, left = basis.rewritten(model), Memory(objective.tables, objective.layouts)
        objective = Objective(rewritten, pool, left.tables, {})
        found = _solve(rewritten, objective, Memory(), None if guess is None else basis.point(guess), budget)
        found = restored(basis, model, rewritten, found, objective.origin.size, options, pool)
        return replace(found, memory=left)


def _solve(model: Model, objective: Objective, memory: Memory, guess: Array | None, budget: Budget) -> Result:
    monitor, kept = budget.monitor, memory.preconditioners(objective)
    tol = STORED_TOL if monitor.options.tol is None else monitor.options.tol
    newton = Newton(objective, budget.spend, kept)
    found, last = minimise(newton, memory.start(objective, guess), tol, budget)
    fled = objective.has_fled(last.point)
    if len(model.small.h) and (fled or last.violation > max(tol, 1e-12)):
        step = nearest_feasible(model.small, objective.origin.x if fled else last.point.x, 1e-10)
        if step.status == Status.INFEASIBLE:
            return _without_point(model, Status.INFEASIBLE, step.x, step.duals, monitor.report)
        found = better(measure(objective, objective.at(objective.inside(step.x))), found, max(tol, 1e-9))
    # A ray proves nothing unless some point is feasible, which only the small part was checked for.
    if fled and Nonpositive() not in [term.loss for term in model.terms] and is_ray(objective, last.point.x):
        ray = last.point.x / np.abs(last.point.x).max()
        return _without_point(model, Status.UNBOUNDED, ray, _duals(objective, last), monitor.report)
    found = within_rows(newton, found, tol, budget)
    status, message, gap = _status(objective, found, tol, budget.ended, kept)
    report = replace(monitor.report, gap=gap, message=message)
    terms = tuple(_term_result(objective, found.point, k) for k in range(len(model.terms)))
    duals = _duals(objective, found)
    memory = Memory.of(objective, found.point, kept)
    return Result(status, found.point.x, found.point.value, duals, terms, report, memory)


def _status(
    objective: Objective, found: Measured, tol: float, out_of_budget: bool, kept: Preconditioners
) -> tuple[Status, str, float]:
    """With its message, and the gap."""
    if out_of_budget and found.error > tol:
        return Status.LIMIT, "A budget or the callback ended the solve.", found.gap
    if found.violation > NEARLY:
        return Status.FAILED, "No point met the constraints on the rows. They may be infeasible.", np.inf
    point, loose, weak = (
        found.point,
        loose_unknowns(objective, found.point),
        weakly_held(objective, found.point),
    )
    if hides_gain(objective, point, found.residual, weak, max(tol, STORED_TOL) * found.scale):
        return Status.INACCURATE, STALLED + HUGE_ENTRIES, np.inf
    probe = Probe(objective, point, found.residual, loose, kept)
    if probe.is_separated():
        return Status.INACCURATE, NO_MINIMISER, found.gap
    advice = OFF_CENTRE.format(objective.off_centre) if objective.off_centre > 1e3 else ""
    if found.error > NEARLY:
        return Status.FAILED, STALLED + advice, np.inf
    if not np.array_equal(weak, loose):
        probe = Probe(objective, point, found.residual, weak, kept)
    if probe.fall() > max(found.gap, tol * found.scale):
        return Status.INACCURATE, STALLED + advice, np.inf
    if found.error > tol:
        return Status.INACCURATE, STALLED + advice, found.gap
    return Status.OPTIMAL, "", found.gap


def _duals(objective: Objective, found: Measured) -> Duals:
    small, x = objective.small, found.point.x
    left, right = objective.slopes(x, found.gradient)
    z = found.point.readings[-1].multipliers[0] if len(small.h) else np.zeros(0)
    return Duals(z, np.maximum(right, 0) * (x == small.lower), np.maximum(-left, 0) * (x == small.upper))


def _term_result(objective: Objective, point: Point, k: int) -> TermResult:
    each, reading = objective.sums[k], point.readings[k]
    if not isinstance(each, KinkedSum):
        return TermResult(reading.value)
    slopes = np.nan_to_num(reading.multipliers / each.weight)[0]
    return TermResult(reading.value, 1.0, np.arange(len(slopes)), slopes)


def _without_point(model: Model, status: Status, x: Array, duals: Duals, report: Report) -> Result:
    terms = tuple(TermResult(np.nan, 0.0) for _ in model.terms)
    return Result(status, x, np.inf if status == Status.INFEASIBLE else -np.inf, duals, terms, report)
