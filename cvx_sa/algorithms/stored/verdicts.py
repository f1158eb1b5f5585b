"""The status that the evidence on all rows allows, and the result that goes with it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from cvx_sa.algorithms.stored import outcome
from cvx_sa.algorithms.stored.caution import SLOW
from cvx_sa.algorithms.stored.centre import Centre
from cvx_sa.algorithms.stored.edges import ON_THE_EDGE, moved_inside
from cvx_sa.algorithms.stored.feasibility import domains_of
from cvx_sa.algorithms.stored.proposal import Proposal
from cvx_sa.algorithms.stored.rays import escape, falls_without_limit, is_open, steady_fall
from cvx_sa.algorithms.stored.stopping import Judge
from cvx_sa.algorithms.stored.tails import gap_by_tangents, is_at_bottom, is_endless
from cvx_sa.arrays import Array
from cvx_sa.ipm.program import Status
from cvx_sa.report import Result

RUNAWAY = 1e6  # times the objective's magnitude at the start
NO_MINIMISER = (
    "The objective has no finite minimiser: it keeps falling as the unknowns grow. In a classifier this means"
    " that the data is separable, in whole or in part. A penalty or bounds will give it one."
)
ROUNDED = "Rounding errors stopped the solve short of the tolerance."
STALLED = "The steps stopped making progress. A penalty or bounds on the variables may help."
OUT_OF_BUDGET = "A budget or the callback ended the solve."


@dataclass
class Verdicts:
    """Each method takes the last centre, and the last proposal, which was made at it or just before."""

    judge: Judge
    lifts: Array  # by which lower bounds were raised off the apexes of cones
    unless_feasible: Callable[[], Result | None]  # searches for any feasible point; None if it finds one
    cold_scale: float = 0.0  # the judge's scale in the solve that this one continues

    @property
    def scale(self) -> float:
        return self.cold_scale or self.judge.scale

    def proved(self, centre: Centre, proposal: Proposal, steps: int, ratio: float) -> Result | None:
        """An optimum, a certificate or an endless fall. None while there is no proof of any."""
        judge, step = self.judge, proposal.step
        if judge.is_solved(centre):
            return self._optimum(centre, proposal)
        is_refuted = step.status == Status.INFEASIBLE and judge.residual(centre) > judge.tol
        if is_refuted or judge.proves_infeasible(proposal):
            return outcome.infeasible(judge.estimator, step.duals, proposal)
        is_doubtful = judge.has_floor or step.solution.is_doubtful or centre.violation > 1e-5
        if step.status == Status.UNBOUNDED and not is_doubtful:
            return self.unless_feasible() or outcome.unbounded(judge.estimator, step.x, step.duals)
        has_run_away = step.status == Status.INACCURATE and centre.objective < -RUNAWAY * judge.scale
        if has_run_away and not is_doubtful and (ray := steady_fall(judge.estimator, centre)) is not None:
            return self.unless_feasible() or outcome.unbounded(judge.estimator, ray, step.duals)
        is_creeping = proposal.decrease < np.inf and ratio > SLOW and judge.strained(centre)
        if is_creeping and judge.is_feasible(centre):
            return self._endless_fall(centre, proposal, steps, ratio)
        return None

    def _optimum(self, centre: Centre, proposal: Proposal) -> Result:
        judge, tails = self.judge, self.judge.estimator.one_sided
        # On the floor no limit costs anything, and the tolerance is too fine to tell a price from its noise.
        worthless = np.inf if judge.is_on_floor(centre) else judge.tolerance(centre)
        if tails and tails.is_endless(centre, proposal.prices, worthless):
            return self.result(Status.INACCURATE, centre, proposal, NO_MINIMISER)
        return self.result(Status.OPTIMAL, centre, proposal)

    def _endless_fall(self, centre: Centre, proposal: Proposal, steps: int, ratio: float) -> Result | None:
        """Steps stay slow while scores keep moving, if the objective only nears its infimum or has none."""
        judge, estimator = self.judge, self.judge.estimator
        if judge.is_close(centre):
            if ratio < 1 and is_endless(judge, proposal):
                return self.result(Status.INACCURATE, centre, proposal, NO_MINIMISER)
            if (result := self._on_a_held_tail(centre, proposal)) is not None:
                return result
            if is_at_bottom(proposal):
                return self.result(Status.INACCURATE, centre, proposal, ROUNDED)
        if steps % 8 == 0 and falls_without_limit(estimator, proposal):
            return outcome.unbounded(estimator, proposal.move, proposal.step.duals)
        return None

    def _on_a_held_tail(self, centre: Centre, proposal: Proposal) -> Result | None:
        if centre.relies_on_extension or (gap := gap_by_tangents(self.judge, proposal)) is None:
            return None
        result = self._optimum(centre, proposal)
        result.report.gap = gap
        return result

    def short_of_tolerance(self, centre: Centre, proposal: Proposal) -> Result:
        """When the steps can do no more. Until then, an x that seems to escape may yet meet a faint limit."""
        judge = self.judge
        # On a very degenerate face the core may never vouch for a step, although each promises nothing.
        is_spent = proposal.conclusive and proposal.decrease <= judge.tolerance(centre)
        if judge.is_nearly_solved(centre) or (is_spent and judge.residual(centre) <= judge.tol):
            return self.result(Status.INACCURATE if judge.tol else Status.LIMIT, centre, proposal, ROUNDED)
        classifies = all(each.classifies for each in judge.estimator.trackers)
        if classifies and centre.magnitude <= judge.tol * judge.scale and judge.is_feasible(centre):
            way = centre.x.copy()
            way[list(centre.excesses)] = 0  # a limit's own unknown need not grow
            message = NO_MINIMISER if is_open(centre.small, way) else ROUNDED
            return self.result(Status.INACCURATE, centre, proposal, message)
        if centre.violation <= 1e-5 and (ray := escape(judge.estimator, centre)) is not None:
            return self.unless_feasible() or outcome.unbounded(judge.estimator, ray, proposal.step.duals)
        return self.unless_feasible() or self.result(Status.FAILED, centre, proposal, STALLED)

    def result(self, status: Status, centre: Centre, proposal: Proposal | None, message: str = "") -> Result:
        """The search has eased the model in two ways, and an optimum must hold without either."""
        judge, estimator, report = self.judge, self.judge.estimator, self.judge.estimator.monitor.report
        report.gap, report.message, true = judge.gap(centre), message, centre
        if centre.relies_on_extension:
            x = moved_inside(centre.x, domains_of(estimator.model), centre.small, estimator.workers)
            true = outcome.true_centre(estimator, x)
            report.gap = judge.gap_with_true_losses(centre, true)
            holds = report.gap <= judge.tolerance(centre) and judge.residual(true) <= judge.tol
            if status == Status.OPTIMAL and not holds:
                status = Status.INACCURATE if true.finite else Status.FAILED
                return self.unless_feasible() or self.result(status, centre, proposal, ON_THE_EDGE)
        result = outcome.at_point(estimator, status, true, judge.proof or proposal)
        report.gap += (cost := float(result.duals.lower @ self.lifts))
        if status == Status.OPTIMAL and cost > max(judge.tol * centre.size, 1e-11 * self.scale):
            result, report.message = replace(result, status=Status.INACCURATE), ROUNDED
        return result
