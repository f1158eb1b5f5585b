"""Draw a gradient, step, and go on until a budget ends."""

from functools import partial

import numpy as np

from cvx_sa.algorithms.approximation.answer import infeasibility, multipliers, objective, tangent_gap
from cvx_sa.algorithms.approximation.iteration import Iteration
from cvx_sa.algorithms.approximation.sources import Estimate, Sources, fold
from cvx_sa.algorithms.monitor import Monitor
from cvx_sa.algorithms.streaming.feed import EMPTY
from cvx_sa.ipm.program import Status
from cvx_sa.model import Model
from cvx_sa.options import STORED_TOL, Options
from cvx_sa.report import Result, TermResult
from cvx_sa.rows.columns import Batch
from cvx_sa.rows.stored import Rows
from cvx_sa.rows.tables import require_finite
from cvx_sa.rows.threads import Workers, workers

#: The steps of a solve that has no budget: with batches that grow, and with batches of one size.
GROWING_STEPS, FIXED_STEPS = 2_000, 20_000
TANGENT_UNKNOWNS = 2_000  # beyond this the bound on the gap costs more than the solve


def solve_by_approximation(model: Model, options: Options) -> Result:
    sources = Sources(model, options.seed)
    monitor = Monitor(options, sum(rows.count for rows in sources.stored) if sources.count else 1)
    with workers(options.threads) as pool, np.errstate(all="ignore"):
        for rows in sources.stored:
            require_finite(rows, pool)
        if proof := infeasibility(model):
            return proof
        iteration = Iteration(model, options)
        try:
            _iterate(model, iteration, sources, monitor)
        except Exception as error:
            if iteration.k:  # what was learnt outlives a failing simulator or stream
                error.result = _finish(model, iteration, sources.stored, pool, monitor)  # type: ignore[attr-defined]
            raise
        return _finish(model, iteration, sources.stored, pool, monitor)


def _iterate(model: Model, iteration: Iteration, sources: Sources, monitor: Monitor) -> None:
    options, report = monitor.options, monitor.report
    unlimited = monitor.rows_left == np.inf and options.time_limit is None
    steps: float = FIXED_STEPS if options.step or options.batch_size else GROWING_STEPS
    steps = steps if unlimited else np.inf
    report.message, next_record = "A budget ran out.", 1.0
    while iteration.k < steps and not monitor.stopped:
        most = np.floor(np.round(monitor.rows_left, 6) / max(sources.count, 1))
        if most < 1:
            break
        x = iteration.query
        estimate = sources.draw(x, int(min(iteration.rows, most)), int(min(iteration.calls, most)))
        if estimate is None:
            if not iteration.k:
                raise ValueError(EMPTY)
            report.message = "The stream ended."
            break
        monitor.visit(estimate.samples or 1)
        try:
            iteration.advance(estimate)
        except (FloatingPointError, np.linalg.LinAlgError) as error:
            if not iteration.k:
                raise NotImplementedError("The objective is not finite at the starting point.") from error
            report.message = str(error)
            break
        if iteration.k >= next_record:
            monitor.record(
                objective(model, x, estimate.values), np.inf, 0.0, iteration.method.mu, estimate.samples
            )
            next_record = 1.01 * iteration.k
    if iteration.k == steps:
        report.message = f"The solve took its usual {steps:,} steps; max_samples or time_limit buys more."


def _finish(
    model: Model, iteration: Iteration, stored: list[Rows], pool: Workers, monitor: Monitor
) -> Result:
    """Stored rows are evaluated in full at the returned point. Nothing else gives a bound on the gap."""
    x, small, report = iteration.solution(clean=not model.noisy), model.small, monitor.report

    def on_chunk(rows: Rows, batch: Batch, start: int) -> Estimate:
        return fold(model.terms, rows, batch, x, 1.0)

    values = iteration.values.mean * (1 if iteration.k else np.nan)
    exact = Estimate(np.zeros(len(values)), np.zeros(len(x)), 0)
    for rows in stored:
        exact += rows.reduce(partial(on_chunk, rows), pool)
    values = np.where([isinstance(term.rows, Rows) for term in model.terms], exact.values, values)
    value, gradient = objective(model, x, values), iteration.gradient.mean
    if model.is_stored and small.size <= TANGENT_UNKNOWNS and np.isfinite(exact.gradient).all():
        report.gap = tangent_gap(small, x, exact.gradient)
    tol = STORED_TOL if monitor.options.tol is None else monitor.options.tol
    status = Status.OPTIMAL if report.gap <= tol * abs(value) < np.inf else Status.LIMIT
    if status is Status.OPTIMAL:
        report.message = ""
    elif report.gap == np.inf:
        report.message += " Noisy gradients give no bound on the gap, so the point is an estimate."
    else:
        report.message += f" The objective is within {report.gap:.2g} of the optimum, which is more than tol."
    terms = tuple(TermResult(float(each)) for each in values)
    return Result(status, x, value, multipliers(small, x, gradient), terms, report)
