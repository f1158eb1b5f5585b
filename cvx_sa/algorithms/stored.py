"""Sample, fold, step: the algorithm for stored rows."""

from dataclasses import dataclass, replace

import numpy as np

from cvx_sa.algorithms.centre import Centre
from cvx_sa.algorithms.descent import Descent
from cvx_sa.algorithms.estimator import BudgetEnded, Estimator
from cvx_sa.algorithms.fold import Request
from cvx_sa.algorithms.monitor import Monitor
from cvx_sa.algorithms.proposal import Proposal
from cvx_sa.algorithms.rays import falls_far_beyond
from cvx_sa.algorithms.stages import Stage, all_rows, stages, tables
from cvx_sa.algorithms.stopping import Judge
from cvx_sa.algorithms.subproblem import Step, nearest_feasible
from cvx_sa.algorithms.tracker import Tracker
from cvx_sa.arrays import Array
from cvx_sa.ipm import solver
from cvx_sa.ipm.program import Duals, Status
from cvx_sa.model import Model
from cvx_sa.options import STORED_TOL, Options
from cvx_sa.report import Result, TermResult
from cvx_sa.rows.threads import Workers, serial_blas, workers

MAX_SAMPLE_STEPS = 60
MAX_STEPS = 150
TAIL_STEPS = 30  # Newton steps, each of which divides an exponential tail by e
NO_MINIMISER = (
    "The objective has no finite minimiser: it keeps falling as the unknowns grow. In a classifier this means"
    " that the data is separable, in whole or in part. A penalty or bounds will give it one."
)


@dataclass(frozen=True)
class Memory:
    """What a warm start reuses."""

    trackers: list[Tracker]
    centre: Centre
    step: Step | None


def solve_stored(model: Model, options: Options, previous: Result | None = None) -> Result:
    monitor = Monitor(options, sum(rows.count for rows in tables(model.terms)))
    tol = STORED_TOL if options.tol is None else options.tol
    if not model.terms:
        return _solve_small(model, monitor, tol, previous)
    with workers(options.threads, options.verbose) as pool:
        return Search(model, monitor, pool, tol).run(previous)


def _solve_small(model: Model, monitor: Monitor, tol: float, previous: Result | None) -> Result:
    def watch(objective: float, gap: float, residual: float, mu: float) -> bool:
        monitor.record(objective, gap, residual, mu, 0)
        return monitor.stopped

    warm = previous.memory if previous is not None and isinstance(previous.memory, solver.Solution) else None
    with serial_blas:
        found = solver.solve(model.small, tol, warm=warm, watch=watch)
    if found.status in (Status.OPTIMAL, Status.INACCURATE):
        monitor.report.gap = abs(found.objective - found.dual_objective)
    return Result(found.status, found.x, found.objective, found.duals, (), monitor.report, found)


class Search:
    def __init__(self, model: Model, monitor: Monitor, pool: Workers, tol: float):
        self.model, self.monitor, self.tol = model, monitor, tol
        self.estimator = Estimator(model, monitor, pool)
        self.judge = Judge(self.estimator, tol)
        self.x = np.zeros(model.small.size)  # the latest accepted point
        self.centre: Centre | None = None  # on all rows
        self.proposal: Proposal | None = None

    def run(self, previous: Result | None) -> Result:
        small, guess = self.model.small, self.model.start
        if previous is not None and previous.status in (Status.OPTIMAL, Status.LIMIT):
            guess = previous.x
        self.x = np.clip(self.x if guess is None else guess, small.lower, small.upper)
        if small.violation(self.x) > max(self.tol, 1e-12):
            step = nearest_feasible(small, self.x, 1e-9)
            if step.status == Status.INFEASIBLE:
                self.estimator.require_finite()
                return self._without_point(Status.INFEASIBLE, step)
            self.x = step.x
        try:
            if previous is not None and guess is previous.x and self._can_resume(previous.memory):
                return self._finish(*self._resume(previous.memory))
            accepted = self.x
            for position, stage in enumerate(stages(self.model.terms, self.estimator.rng, self.monitor)):
                self.estimator.begin(stage, self.x, first=position == 0)
                try:
                    centre = self.estimator.restart(self.x)
                except OverflowError:  # a sample's last step is taken on trust
                    centre = self.estimator.restart(accepted)
                if not stage.final:
                    accepted = self._approach(stage, centre)
            return self._finish(centre, None)
        except BudgetEnded:
            return self._result(Status.LIMIT, "A budget or the callback ended the solve.")

    def _approach(self, stage: Stage, centre: Centre) -> Array:
        """Steps on a sample until its noise hides the progress. A sample decides no status."""
        estimator, descent = self.estimator, Descent(self.estimator, 1e-6)
        for _ in range(MAX_SAMPLE_STEPS):
            if descent.sharpen():
                centre = estimator.restart(centre.x)
            self.x, noise = centre.x, stage.noise * centre.magnitude
            proposal = descent.propose(centre, 0.01 * noise or None)
            self._record(centre, proposal, np.inf)
            if proposal.decrease == np.inf or (proposal.restoring and proposal.decrease < 1e-3):
                break
            settled = proposal.decrease <= noise and not proposal.restoring
            if settled and estimator.widen(centre):
                centre = estimator.restart(centre.x)
            elif settled or descent.is_conclusive(proposal):
                self.x = proposal.step.x
                break
            elif (following := descent.advance(proposal, refresh=True)) is None:
                break
            else:
                centre = following
        return centre.x

    def _finish(self, centre: Centre, warm: Step | None) -> Result:
        """Steps on all rows until they prove a status."""
        estimator, judge, descent = self.estimator, self.judge, Descent(self.estimator, self.tol or 1e-12)
        descent.warm, largest = warm, centre.magnitude
        for count in range(MAX_STEPS if self.tol else 10**9):
            self.centre, self.x = centre, centre.x
            tolerance = judge.tolerance(centre)
            if not self._is_solved(centre):
                if descent.sharpen():
                    centre = estimator.restart(centre.x)
                proposal = self.proposal = descent.propose(
                    centre, 0.01 * max(tolerance, centre.rounding) or None
                )
                centre = self.centre = proposal.centre
                judge.hear(proposal)
            self._record(centre, proposal, judge.gap(centre))
            if proposal.step.status == Status.INFEASIBLE or judge.proves_infeasible(proposal):
                return self._without_point(Status.INFEASIBLE, proposal.step)
            if proposal.step.status == Status.UNBOUNDED:
                return self._unbounded_if_feasible(proposal.step)
            if proposal.step.status == Status.FAILED:
                break
            close = judge.estimate(centre) <= max(tolerance, self.tol * largest)
            if close and estimator.widen(centre):
                judge.forget()
                centre = estimator.restart(centre.x)
                continue
            if self._is_solved(centre):
                return self._result(Status.OPTIMAL)
            if count and judge.strained(centre) and judge.residual(centre) <= self.tol:
                if close and falls_far_beyond(estimator, proposal, TAIL_STEPS):
                    return self._result(Status.INACCURATE, NO_MINIMISER)
                if count % 8 == 0 and falls_far_beyond(estimator, proposal, 1e15, by=10 * proposal.decrease):
                    return self._without_point(Status.UNBOUNDED, proposal.step)
            following = descent.advance(
                proposal, refresh=judge.wants_confirmation and (close or judge.is_cheap)
            )
            if following is None or (self.tol and descent.stalled):
                break
            centre = following
        return self._stalled(centre)

    def _is_solved(self, centre: Centre) -> bool:
        judge = self.judge
        return (
            bool(self.tol)
            and judge.gap(centre) <= judge.tolerance(centre)
            and judge.residual(centre) <= self.tol
        )

    def _stalled(self, centre: Centre) -> Result:
        judge = self.judge
        feasible = judge.residual(centre) <= 1e-5
        if feasible and judge.estimate(centre) <= 1e-5 * centre.size + 1e3 * centre.rounding:
            return self._result(
                Status.INACCURATE, "Rounding errors stopped the solve short of the tolerance."
            )
        return self._result(Status.FAILED, "The steps stopped making progress.")

    def _can_resume(self, memory: object) -> bool:
        return (
            isinstance(memory, Memory)
            and len(memory.trackers) == len(self.model.terms)
            and all(
                old.original.rows is new.rows
                and old.original.loss == new.loss
                and len(old.term.shift) == len(new.shift)
                for old, new in zip(memory.trackers, self.model.terms, strict=True)
            )
        )

    def _resume(self, memory: Memory) -> tuple[Centre, Step | None]:
        """Goes straight to all rows. If only the small part changed, even the last fold still holds."""
        estimator, pairs = self.estimator, list(zip(memory.trackers, self.model.terms, strict=True))
        unchanged = all(old.original is new for old, new in pairs) and np.array_equal(self.x, memory.centre.x)
        estimator.trackers = [old.carried_over(new) for old, new in pairs]
        if unchanged and all(tracker.exact_metric for tracker in estimator.trackers if tracker.quadratic):
            return replace(memory.centre, small=self.model.small, live=dict(memory.centre.live)), memory.step
        return estimator.restart(self.x), memory.step

    def _unbounded_if_feasible(self, step: Step) -> Result:
        small, zero = self.model.small, np.zeros(self.model.small.size)
        constraints = [
            t.original for t in self.estimator.trackers if t.constraint or t.term.bound is not None
        ]
        if constraints:
            flat = Model(
                replace(small, P=0 * small.P, q=zero, l1=zero, constant=0.0), tuple(constraints), start=self.x
            )
            inner = Search(flat, self.monitor, self.estimator.workers, self.tol or STORED_TOL).run(None)
            if inner.status not in (Status.OPTIMAL, Status.INACCURATE):
                found = dict(zip(constraints, inner.terms, strict=True))
                terms = tuple(found.get(term, TermResult(np.nan, 0.0)) for term in self.model.terms)
                if inner.status == Status.INFEASIBLE:
                    return replace(inner, terms=terms)
                return self._result(inner.status, inner.report.message)
        return self._without_point(Status.UNBOUNDED, step)

    def _record(self, centre: Centre, proposal: Proposal, gap: float) -> None:
        residual = self.judge.residual(centre)
        self.monitor.record(
            centre.objective, gap, residual, proposal.step.solution.mu, self.estimator.stage.size
        )

    def _result(self, status: Status, message: str = "") -> Result:
        report, centre, estimator = self.monitor.report, self.centre, self.estimator
        report.message = message
        memory = None
        if centre is not None:
            report.gap = self.judge.gap(centre)
            memory = Memory(estimator.trackers, centre, None if self.proposal is None else self.proposal.step)
        if centre is None or status != Status.OPTIMAL:
            centre = self._true_centre(self.x)
        proposal = self.judge.proof or self.proposal
        if proposal is None:
            size = self.model.small.size
            duals = Duals(np.zeros(len(self.model.small.h)), np.zeros(size), np.zeros(size))
            return Result(
                status, self.x, centre.objective, duals, tuple(map(TermResult, centre.values)), report, memory
            )
        terms = term_results(proposal, centre.values, estimator)
        return Result(status, self.x, centre.objective, proposal.step.duals, terms, report, memory)

    def _true_centre(self, x: Array) -> Centre:
        """The terms on all rows, with their own losses. It does not count against the budgets."""
        self.estimator.stage = all_rows(self.model.terms)
        requests = [Request(term, term.theta(x)) for term in self.model.terms]
        summaries = self.estimator.fold(dict(enumerate(requests)), counted=False)
        centre = Centre(self.model.small, x, requests, [summaries[k] for k in range(len(requests))])
        if not centre.finite:
            self.estimator.require_finite()
        return centre

    def _without_point(self, status: Status, step: Step) -> Result:
        terms = tuple(TermResult(np.nan, 0.0) for _ in self.model.terms)
        if status == Status.INFEASIBLE and self.proposal is not None:
            terms = term_results(
                replace(self.proposal, prices=replace(self.proposal.prices, objective=0.0)),
                self.proposal.centre.values,
                self.estimator,
            )
        x, objective = (self.x, np.inf) if status == Status.INFEASIBLE else (step.x, -np.inf)
        return Result(status, x, objective, step.duals, terms, self.monitor.report)


def term_results(proposal: Proposal, values: list[float], estimator: Estimator) -> tuple[TermResult, ...]:
    found = []
    for k, (tracker, value) in enumerate(zip(estimator.trackers, values, strict=True)):
        term, live, duals = tracker.term, proposal.live.get(k), proposal.step.live_duals[k]
        multiplier = (
            proposal.prices.objective if term.bound is None else proposal.step.multipliers[term.bound]
        )
        if tracker.constraint:
            multiplier = 1.0
        elif term.root:
            multiplier /= 2 * value or np.inf
        if live is None or duals is None or multiplier <= 0:
            found.append(TermResult(value, multiplier))
        else:
            slopes = live.loss.slope(live.scores) + duals / (multiplier * live.weight * live.chances)
            found.append(TermResult(value, multiplier, live.indices, slopes))
    return tuple(found)
