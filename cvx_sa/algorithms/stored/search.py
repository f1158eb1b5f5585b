"""Sample, fold, step: the algorithm for stored rows."""

from dataclasses import replace
from itertools import count
from typing import cast

import numpy as np

from cvx_sa.algorithms.monitor import BudgetEnded, Monitor
from cvx_sa.algorithms.step.subproblem import Step
from cvx_sa.algorithms.stored import outcome
from cvx_sa.algorithms.stored.centre import Centre
from cvx_sa.algorithms.stored.descent import Descent
from cvx_sa.algorithms.stored.entry import entry
from cvx_sa.algorithms.stored.estimator import Estimator
from cvx_sa.algorithms.stored.feasibility import constraints_of
from cvx_sa.algorithms.stored.guide import Guide
from cvx_sa.algorithms.stored.path_choice import path_is_best
from cvx_sa.algorithms.stored.proposal import Proposal
from cvx_sa.algorithms.stored.rebasing import Inspection
from cvx_sa.algorithms.stored.resolution import above_apexes
from cvx_sa.algorithms.stored.soft import run_up
from cvx_sa.algorithms.stored.stopping import Judge
from cvx_sa.algorithms.stored.sweep import is_worth_sweeping, sweep
from cvx_sa.algorithms.stored.ties import resolve_ties, tied_terms
from cvx_sa.algorithms.stored.verdicts import OUT_OF_BUDGET, RUNAWAY, Verdicts
from cvx_sa.algorithms.stored.warm import Memory
from cvx_sa.algorithms.stored.whole_path import WholePath
from cvx_sa.arrays import Array
from cvx_sa.ipm.program import Status
from cvx_sa.model import Model
from cvx_sa.options import STORED_TOL
from cvx_sa.report import Result, TermResult
from cvx_sa.rows.threads import Workers

MAX_SAMPLE_STEPS = 24
MAX_STEPS = 200
MAX_HALVINGS = 8
DUST = 1e-8


class Search:
    """The steps, from the start to the evidence for a verdict."""

    def __init__(self, model: Model, monitor: Monitor, pool: Workers, tol: float, nested: bool = False):
        self.model, self.monitor, self.tol, self.nested = above_apexes(model), monitor, tol, nested
        self.estimator = Estimator(self.model, monitor, pool)
        self.judge = Judge(self.estimator, tol)
        self.lifts = np.where(model.small.lower == 0, self.model.small.lower, 0.0)
        self.x = np.zeros(model.small.size)  # the latest accepted point
        self.centre: Centre | None = None  # the same, once it is folded on all rows
        self.proposal: Proposal | None = None  # the latest on all rows
        self.guide: Guide | None = None  # for the next solve
        self._has_followed = False  # the whole path

    def run(self, previous: Result | None, inspect: Inspection | None = None) -> Result:
        """`inspect` sees the first metrics of all rows and the point reached, unless an earlier solve did."""
        small, guess, memory = self.model.small, self.model.start, None
        if previous is not None and previous.status in (Status.OPTIMAL, Status.LIMIT):
            guess, memory = previous.x, previous.memory
        self.x = np.clip(self.x if guess is None else guess, small.lower, small.upper)
        step = self._project()
        if step and step.status == Status.INFEASIBLE and guess is not None:
            # A single feasible point can be lost in the rounding of a shift, so a guess proves nothing.
            self.x = np.clip(np.zeros(small.size), small.lower, small.upper)
            step = self._project()
        if step and step.status == Status.INFEASIBLE:
            self.estimator.require_finite()
            return outcome.infeasible(self.estimator, step.duals)
        verdicts = Verdicts(self.judge, self.lifts, self._unless_feasible)
        try:
            if isinstance(memory, Memory) and memory.fits(self.model):
                self.guide, verdicts.cold_scale = memory.guide, memory.scale
                factors, warm = memory.factors(self.model), memory.step
                centre = memory.resume(self.estimator, factors, self.x, self.tol or 1e-12)
                has_new_metrics = not all(factors)
            else:
                centre, warm, has_new_metrics = self._through_samples(), None, True
            if inspect and has_new_metrics:
                inspect(self.estimator.trackers, self.x)
            result = self._finish(verdicts, centre, warm) or self._at_a_dead_end(verdicts)
        except BudgetEnded:
            result = self._out_of_budget(verdicts)
        if self.centre is None:
            return result
        step = None if self.proposal is None else self.proposal.step
        return replace(
            result, memory=Memory(self.estimator.trackers, self.centre, step, self.guide, verdicts.scale)
        )

    def _through_samples(self) -> Centre:
        """The first centre on all rows."""
        estimator, settled = self.estimator, None
        estimator.glimpse()
        stages = [estimator.stage] if self._wants_whole_path else estimator.stages()
        guess = self.x
        start = self.x = estimator.pin_one_sided(stages, guess)
        for stage in (each for plain in stages for each in run_up(estimator, plain, self.x)):
            if self._wants_whole_path and not stage.final:
                continue
            if stage.final and settled is not None and is_worth_sweeping(estimator):
                self.x = sweep(estimator, self.x, self.tol or 1e-12)
            estimator.begin(stage, self.x, first=settled is None)
            centre = estimator.restart(start) if settled is None else self._enter(start, settled)
            if settled is None and estimator.one_sided and not estimator.one_sided.is_pinned:
                start = guess  # no other rows are left to give the objective a size
                centre = estimator.restart(start)
            if not stage.final:
                settled = self._approach(centre)
                self.guide = Guide(stage) if self.model.parametric else None
        return centre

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
        if is_near or centre.excesses or any(tracker.constraint for tracker in estimator.trackers):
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
            if self._wants_whole_path:
                break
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
                if proposal.conclusive or noise <= centre.magnitude:  # on a separable sample it may be wild
                    self.x = proposal.step.x
                break
            elif (following := descent.advance(proposal)) is None:
                break
            else:
                centre = following
        return centre

    def _finish(self, verdicts: Verdicts, centre: Centre, warm: Step | None) -> Result | None:
        """Steps on all rows until they prove a status. None if they can do no more."""
        estimator, judge = self.estimator, self.judge
        descent = Descent(estimator, self.tol or 1e-12, warm)
        for steps in count():
            centre, proposal = self._examine(centre, descent)
            close = judge.is_close(centre)
            if close and estimator.tighten(centre):
                judge.forget()
                descent.forget()
                centre = estimator.restart(centre.x)
                continue
            if (result := verdicts.proved(centre, proposal, steps, descent.ratio(proposal))) is not None:
                return result
            if proposal.step.status not in (Status.OPTIMAL, Status.INACCURATE):
                break
            following = descent.advance(proposal, judge.wants_confirmation and (close or judge.is_cheap))
            if descent.stumbled:
                judge.note_stumble(centre)
            if following is None or (descent.stalled or steps >= MAX_STEPS) and not self._runs_to_a_budget:
                break
            centre = following
        return None

    def _examine(self, centre: Centre, descent: Descent) -> tuple[Centre, Proposal]:
        """Gives the judge the evidence at a centre: an old proof, balanced ties, a path or a proposal."""
        judge = self.judge
        judge.note_scale(centre)
        self.centre, self.x = centre, centre.x
        tied = [] if self._wants_whole_path else tied_terms(self.estimator, centre)
        if tied and not judge.is_solved(centre):
            centre = self.centre = resolve_ties(judge, centre, tied)
            self.proposal = judge.proof
        if self._wants_whole_path and not judge.is_solved(centre):
            centre = self._along_the_whole_path(centre)
        if not judge.is_solved(centre):
            self.proposal = descent.propose(centre, judge.accuracy(centre), lambda: self._wants_whole_path)
            centre = self.centre = self.proposal.centre
            if self.proposal.decrease == np.inf and self._wants_whole_path:
                return self._examine(centre, descent)
            judge.hear(self.proposal)
        proposal = cast(Proposal, self.proposal)
        self._record(centre, proposal, judge.gap(centre))
        return centre, proposal

    @property
    def _wants_whole_path(self) -> bool:
        return not self._has_followed and path_is_best(self.estimator)

    def _along_the_whole_path(self, centre: Centre) -> Centre:
        """Its end with a proof, or else the best point on it."""
        least, self._has_followed = centre.objective, True

        def reached(x: Array, objective: float) -> None:
            nonlocal least
            if objective < least:
                self.x, self.centre, least = x, None, objective

        for tracker in self.estimator.trackers:
            tracker.approaching = False
        path = WholePath(self.estimator, centre.x, self.tol or 1e-12, not self.estimator.first_stage)
        if proof := path.follow(reached):
            self.judge.hear(proof)
            self.proposal, self.centre, self.x = proof, proof.centre, proof.centre.x
        elif least < -RUNAWAY * self.judge.scale:  # so far out, live rows can no longer find a ray
            self.x = centre.x
        self.centre = self.centre or self.estimator.restart(self.x)
        return self.centre

    @property
    def _runs_to_a_budget(self) -> bool:
        """With no tolerance, only a budget that the steps use up can end the solve."""
        options = self.monitor.options
        return not self.tol and (options.time_limit is not None or options.callback is not None)

    def _at_a_dead_end(self, verdicts: Verdicts) -> Result:
        """Steps towards zero never reach it, and only there do its ties show and its cones hold.

        A Huber loss gets one more chance too, with its rows in exact form.
        """
        centre, small = cast(Centre, self.centre), self.model.small
        swept = np.clip(centre.x * (np.abs(centre.x) > DUST), small.lower, small.upper)
        is_dusty, result = (swept != centre.x).any(), None
        if not self.judge.is_nearly_solved(centre):
            is_sharper = any([tracker.sharpen(regardless=True) for tracker in self.estimator.trackers])
            if (is_dusty or is_sharper) and self.estimator.evaluate(swept, before=centre, live=False).finite:
                result = self._finish(verdicts, self.estimator.restart(swept), None)
        return result or verdicts.short_of_tolerance(cast(Centre, self.centre), cast(Proposal, self.proposal))

    def _out_of_budget(self, verdicts: Verdicts) -> Result:
        if self._project() is None and self.centre is not None:
            return verdicts.result(Status.LIMIT, self.centre, self.proposal, OUT_OF_BUDGET)
        self.centre, self.monitor.report.message = None, OUT_OF_BUDGET
        return outcome.at_point(
            self.estimator, Status.LIMIT, outcome.true_centre(self.estimator, self.x), None
        )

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
        if step := entry(self.model, self.x):
            self.x = step.x
        return step

    def _record(self, centre: Centre, proposal: Proposal, gap: float) -> None:
        if proposal.step.status == Status.LIMIT:
            raise BudgetEnded
        residual, rows = self.judge.residual(centre), self.estimator.stage.size
        self.monitor.record(centre.objective, gap, residual, proposal.step.solution.mu, rows)
