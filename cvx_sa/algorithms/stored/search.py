"""Sample, fold, step: the algorithm for stored rows."""

from dataclasses import replace
from itertools import count
from typing import cast

import numpy as np

from cvx_sa.algorithms.monitor import BudgetEnded, Monitor
from cvx_sa.algorithms.step.subproblem import Step
from cvx_sa.algorithms.stored import outcome
from cvx_sa.algorithms.stored.caution import SLOW
from cvx_sa.algorithms.stored.centre import Centre
from cvx_sa.algorithms.stored.descent import Descent
from cvx_sa.algorithms.stored.edges import ON_THE_EDGE, moved_inside
from cvx_sa.algorithms.stored.estimator import Estimator
from cvx_sa.algorithms.stored.feasibility import constraints_of, domains_of
from cvx_sa.algorithms.stored.guide import Guide
from cvx_sa.algorithms.stored.proposal import Proposal
from cvx_sa.algorithms.stored.rays import falls_without_limit, has_endless_tail
from cvx_sa.algorithms.stored.repeats import Repeats
from cvx_sa.algorithms.stored.resolution import above_apexes
from cvx_sa.algorithms.stored.small import projection, seconds_left, solve_small
from cvx_sa.algorithms.stored.stages import tables
from cvx_sa.algorithms.stored.stopping import Judge
from cvx_sa.algorithms.stored.ties import resolve_ties, tied_terms
from cvx_sa.algorithms.stored.warm import Memory
from cvx_sa.arrays import Array
from cvx_sa.ipm.doubts import rounds_off_constants
from cvx_sa.ipm.path import within
from cvx_sa.ipm.program import Status
from cvx_sa.model import Model
from cvx_sa.options import STORED_TOL, Options
from cvx_sa.report import Result, TermResult
from cvx_sa.rows.threads import Workers, workers

MAX_SAMPLE_STEPS = 24
MAX_STEPS = 200
MAX_HALVINGS = 8
DUST = 1e-12
NO_MINIMISER = (
    "The objective has no finite minimiser: it keeps falling as the unknowns grow. In a classifier this means"
    " that the data is separable, in whole or in part. A penalty or bounds will give it one."
)
ROUNDED = "Rounding errors stopped the solve short of the tolerance."
STALLED = (
    "The steps stopped making progress. If a column hardly varies for its size, as raw timestamps may,"
    " subtract its mean from the data."
)


def solve_stored(model: Model, options: Options, previous: Result | None = None) -> Result:
    monitor = Monitor(options, sum(rows.count for rows in tables(model.terms)))
    tol = STORED_TOL if options.tol is None else options.tol
    if not model.terms:
        return solve_small(model.small, monitor, tol, previous)
    with workers(options.threads, options.verbose) as pool, within(seconds_left(monitor)):
        memory = previous.memory if previous is not None else None
        repeats = Repeats.of(model, memory.repeats if isinstance(memory, Memory) else None, monitor, pool)
        result = repeats.spread(model, Search(repeats.merged(model), monitor, pool, tol).run(previous))
    return replace(result, memory=result.memory and replace(result.memory, repeats=repeats))


class Search:
    def __init__(self, model: Model, monitor: Monitor, pool: Workers, tol: float, nested: bool = False):
        self.model, self.monitor, self.tol, self.nested = above_apexes(model), monitor, tol, nested
        self.lifts = np.where(model.small.lower == 0, self.model.small.lower, 0.0)  # of those bounds
        self.estimator = Estimator(self.model, monitor, pool)
        self.judge = Judge(self.estimator, tol)
        self.x = np.zeros(model.small.size)  # the latest accepted point
        self.centre: Centre | None = None  # the same, once it is folded on all rows
        self.proposal: Proposal | None = None  # the latest on all rows
        self.guide: Guide | None = None  # for the next solve
        self._has_swept, self._cold_scale = False, 0.0

    def run(self, previous: Result | None) -> Result:
        small, guess, memory = self.model.small, self.model.start, None
        if previous is not None and previous.status in (Status.OPTIMAL, Status.LIMIT):
            guess, memory = previous.x, previous.memory
        self.x = np.clip(self.x if guess is None else guess, small.lower, small.upper)
        if (step := self._project()) and step.status == Status.INFEASIBLE:
            self.estimator.require_finite()
            return outcome.infeasible(self.estimator, step.duals)
        try:
            if isinstance(memory, Memory) and memory.fits(self.model):
                self.guide, self._cold_scale = memory.guide, memory.scale
                return self._finish(memory.resume(self.estimator, self.x, self.tol or 1e-12), memory.step)
            start, settled = self.x, None
            for stage in self.estimator.stages():
                self.estimator.begin(stage, self.x, first=settled is None)
                centre = self.estimator.restart(start) if settled is None else self._enter(start, settled)
                if not stage.final:
                    settled = self._approach(centre)
                    self.guide = Guide(stage) if self.model.parametric else None
            return self._finish(centre, None)
        except BudgetEnded:
            if self._project() is not None:
                self.centre = None
            return self._result(Status.LIMIT, "A budget or the callback ended the solve.")

    def _enter(self, start: Array, settled: Centre) -> Centre:
        """The first centre on more rows, pulled back towards the start if the last sample overfitted."""
        estimator = self.estimator
        try:
            centre = estimator.restart(self.x)
        except OverflowError:  # a sample's last step is taken on trust
            centre = estimator.restart(settled.x)
        x, objective = centre.x, centre.objective
        # An extension is a quadratic, so one Newton step brings its rows back.
        is_near = centre.relies_on_extension or objective < settled.objective + 2 * settled.magnitude
        if is_near or centre.excesses:
            return centre
        for _ in range(MAX_HALVINGS):
            shrunk = estimator.evaluate((start + x) / 2, live=False)
            if not shrunk.objective < objective:
                break
            x, objective = shrunk.x, shrunk.objective
        return centre if x is centre.x else estimator.restart(x)

    def _approach(self, centre: Centre) -> Centre:
        """Steps on a sample until its noise hides the progress. A sample decides no status."""
        estimator, descent = self.estimator, Descent(self.estimator, 1e-6)
        for _ in range(MAX_SAMPLE_STEPS):
            self.judge.note_scale(centre)
            self.x, noise = centre.x, estimator.noise(centre, self.judge.scale)
            proposal = descent.propose(centre, 0.01 * noise or None)
            self._record(centre := proposal.centre, proposal, np.inf)
            if proposal.decrease == np.inf or (proposal.restoring and proposal.decrease < 1e-3):
                break
            feasible_is_enough = self.judge.is_on_floor(centre) and self.judge.residual(centre) <= 1e-6
            settled = feasible_is_enough or proposal.decrease <= noise and not proposal.restoring
            if settled and not centre.has_stiff_extension and estimator.tighten(centre):
                centre = estimator.restart(centre.x)
            elif settled or proposal.conclusive:
                self.x = proposal.step.x
                break
            elif (following := descent.advance(proposal)) is None:
                break
            else:
                centre = following
        return centre

    def _finish(self, centre: Centre, warm: Step | None) -> Result:
        """Steps on all rows until they prove a status."""
        estimator, judge = self.estimator, self.judge
        descent = Descent(estimator, self.tol or 1e-12, warm)
        for steps in count():
            judge.note_scale(centre)
            self.centre, self.x = centre, centre.x
            if (tied := tied_terms(estimator, centre)) and not judge.is_solved(centre):
                centre = self.centre = resolve_ties(judge, centre, tied)
                self.proposal = judge.proof
            if not judge.is_solved(centre):
                self.proposal = descent.propose(centre, judge.accuracy(centre))
                centre = self.centre = self.proposal.centre
                judge.hear(self.proposal)
            proposal = cast(Proposal, self.proposal)
            self._record(centre, proposal, judge.gap(centre))
            close = judge.is_close(centre)
            if close and estimator.tighten(centre):
                judge.forget()
                descent.forget()
                centre = estimator.restart(centre.x)
                continue
            if (result := self._verdict(centre, proposal, steps, descent.ratio(proposal))) is not None:
                return result
            following = descent.advance(proposal, judge.wants_confirmation and (close or judge.is_cheap))
            if descent.stumbled:
                judge.note_stumble(centre)
            if following is None or (descent.stalled or steps >= MAX_STEPS) and not self._runs_to_a_budget:
                break
            centre = following
        return self._short_of_tolerance(centre)

    def _verdict(self, centre: Centre, proposal: Proposal, steps: int, ratio: float) -> Result | None:
        estimator, judge, step = self.estimator, self.judge, proposal.step
        if judge.is_solved(centre):
            if centre.small.cones.soc and rounds_off_constants(centre.small, centre.x):
                return self._result(Status.INACCURATE, ROUNDED)
            return self._result(Status.OPTIMAL)
        is_refuted = step.status == Status.INFEASIBLE and judge.residual(centre) > self.tol
        if is_refuted or judge.proves_infeasible(proposal):
            return outcome.infeasible(estimator, step.duals, proposal)
        is_doubtful = judge.has_floor or step.solution.is_doubtful or centre.violation > 1e-5
        if step.status == Status.UNBOUNDED and not is_doubtful:
            return self._unless_feasible() or outcome.unbounded(estimator, step.x, step.duals)
        if step.status not in (Status.OPTIMAL, Status.INACCURATE):
            return self._short_of_tolerance(centre)
        if ratio > SLOW and judge.strained(centre) and judge.residual(centre) <= self.tol:
            if ratio < 1 and judge.is_close(centre) and has_endless_tail(estimator, proposal):
                return self._result(Status.INACCURATE, NO_MINIMISER)
            if steps % 8 == 0 and falls_without_limit(estimator, proposal):
                return outcome.unbounded(estimator, proposal.move, step.duals)
        return None

    @property
    def _runs_to_a_budget(self) -> bool:
        """With no tolerance, only a budget that the steps use up can end the solve."""
        options = self.monitor.options
        return not self.tol and (options.time_limit is not None or options.callback is not None)

    def _short_of_tolerance(self, centre: Centre) -> Result:
        if self.judge.is_nearly_solved(centre):
            status = Status.INACCURATE if self.tol else Status.LIMIT
            return self._result(status, ROUNDED)
        # Steps towards zero never reach it, and only there do its ties show and its cones hold.
        swept = np.clip(centre.x * (np.abs(centre.x) > DUST), centre.small.lower, centre.small.upper)
        if not self._has_swept and (swept != centre.x).any():
            self._has_swept = True
            return self._finish(self.estimator.restart(swept), None)
        return self._unless_feasible() or self._result(Status.FAILED, STALLED)

    def _unless_feasible(self) -> Result | None:
        """Searches for any feasible point. None if it finds one."""
        constraints = constraints_of(self.model, self.x)
        if not constraints.terms or self.nested:
            return None
        found = Search(
            constraints, self.monitor, self.estimator.workers, self.tol or STORED_TOL, nested=True
        ).run(None)
        self.monitor.report.gap = np.inf
        if found.status == Status.LIMIT:
            raise BudgetEnded
        if found.status in (Status.OPTIMAL, Status.INACCURATE):
            return None
        by_term = dict(zip(constraints.terms, found.terms, strict=True))
        return replace(found, terms=tuple(by_term.get(t, TermResult(np.nan, 0.0)) for t in self.model.terms))

    def _project(self) -> Step | None:
        """Moves the point onto the small part's constraints. None if it is there already."""
        if step := projection(self.model.small, self.x):
            self.x = step.x
        return step

    def _record(self, centre: Centre, proposal: Proposal, gap: float) -> None:
        if proposal.step.status == Status.LIMIT:
            raise BudgetEnded
        residual, rows = self.judge.residual(centre), self.estimator.stage.size
        self.monitor.record(centre.objective, gap, residual, proposal.step.solution.mu, rows)

    def _result(self, status: Status, message: str = "") -> Result:
        report, estimator, centre = self.monitor.report, self.estimator, self.centre
        report.message = message
        if centre is None:
            return outcome.at_point(estimator, status, outcome.true_centre(estimator, self.x), None)
        report.gap, true = self.judge.gap(centre), centre
        if centre.relies_on_extension:
            x = moved_inside(centre.x, domains_of(self.model), self.model.small, estimator.workers)
            true = outcome.true_centre(estimator, x)
            report.gap = self.judge.gap_with_true_losses(centre, true)
            holds = report.gap <= self.judge.tolerance(centre) and self.judge.residual(true) <= self.tol
            if status == Status.OPTIMAL and not holds:
                return self._unless_feasible() or self._result(
                    Status.INACCURATE if true.finite else Status.FAILED, ON_THE_EDGE
                )
        result = outcome.at_point(estimator, status, true, self.judge.proof or self.proposal)
        report.gap += (cost := float(result.duals.lower @ self.lifts))
        scale = self._cold_scale or self.judge.scale
        if status == Status.OPTIMAL and cost > max(self.tol * centre.size, 1e-11 * scale):
            result, report.message = replace(result, status=Status.INACCURATE), ROUNDED
        step = None if self.proposal is None else self.proposal.step
        return replace(result, memory=Memory(estimator.trackers, centre, step, self.guide, scale))
