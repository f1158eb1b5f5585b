"""The subproblem at a centre, and what is done when it has no solution."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from cvx_sa.algorithms.step.subproblem import Step, solve_subproblem
from cvx_sa.algorithms.stored.caution import FAR, Caution
from cvx_sa.algorithms.stored.centre import Centre, Prices
from cvx_sa.algorithms.stored.proposal import Proposal
from cvx_sa.algorithms.stored.rays import is_unbounded_along
from cvx_sa.ipm.program import Status


class Proposer:
    def __init__(self, caution: Caution, tol: float, warm: Step | None):
        self.caution, self.estimator, self.tol, self._warm = caution, caution.estimator, tol, warm
        self._rays = 0
        self._restoration: dict[int, float] | None = None  # its prices, while one is under way
        self._restored_at = np.inf

    def propose(
        self, centre: Centre, gap: float | None, gives_up: Callable[[], bool] = lambda: False
    ) -> Proposal:
        """A step whose subproblem is solved to this gap, or else the proof that the stage has no solution.

        If live rows leave it unbounded, the caller may give up, and gets that step as it is.
        """
        centre = self.caution.sharpened(centre)
        while True:
            centre = self.estimator.with_live_rows(centre)
            proposal = self._solve_or_restore(centre, gap)
            step = proposal.step
            if step.status not in (Status.UNBOUNDED, Status.FAILED) or proposal.conclusive:
                return proposal
            for k in proposal.live if self.estimator.stage.final else ():
                self.estimator.trackers[k].was_unbounded = True
            if gives_up():
                return proposal
            if self.caution.stop_approaching():
                continue
            if step.status == Status.UNBOUNDED and self._confirms_ray(centre, step):
                return proposal
            if step.status == Status.UNBOUNDED and self._rays > 1 and proposal.samples_kinks:
                self.caution.sample_along(step.x)
                centre = self.estimator.restart(centre.x)
            if not self.caution.damp():
                return replace(proposal, step=replace(step, status=Status.FAILED))

    def _solve_or_restore(self, centre: Centre, gap: float | None) -> Proposal:
        """Constraints that can only just be met are eased within the tolerance; others are approached.

        A restoration lasts until it halves the violation, so it cannot take turns with steps that undo it.
        """
        worst = max((excess / centre.scales[bound] for bound, excess in centre.excesses.items()), default=0.0)
        if self._restoration is None or worst < max(self._restored_at, self.tol):
            for slack in [0.0, max(worst, self.tol / 2)] if worst < self.tol else [0.0]:
                proposal = self.solve(centre, gap, slack)
                if not centre.excesses or proposal.step.status not in (Status.INFEASIBLE, Status.FAILED):
                    self._restoration = None
                    return proposal
            self._restored_at = min(self._restored_at, worst) / 2
        self._restoration = self._restoration or {bound: 1 / scale for bound, scale in centre.scales.items()}
        return self.solve(centre, max(1e-8 * worst, 1e-3 * self.tol), prices=self._restoration)

    def solve(
        self, centre: Centre, gap: float | None, slack: float = 0.0, prices: dict[int, float] | None = None
    ) -> Proposal:
        estimator, trackers = self.estimator, self.estimator.trackers
        locals_ = estimator.locals(centre, self.caution.damping)
        slacks = {bound: slack * scale for bound, scale in centre.scales.items()}
        tol = min(0.1 * self.tol, 1e-9) if estimator.stage.final else 1e-5
        step = solve_subproblem(centre.small, centre.x, locals_, tol, gap, self._warm, prices, slacks)
        is_near = abs(step.change) <= FAR * centre.magnitude
        if step.status == Status.INACCURATE and is_near:  # most of the tolerance is still to spare
            looser = solve_subproblem(
                centre.small, centre.x, locals_, 10 * tol, gap and 100 * gap, None, prices, slacks
            )
            step = looser if looser.status == Status.OPTIMAL else step

        live = dict(centre.live)
        multipliers = Prices(
            float(prices is None), prices or step.multipliers, self._row_prices(centre, step)
        )
        conclusive = all(rows.complete for rows in live.values()) and all(t.bounds_below for t in trackers)
        guessed = any(tracker.approaching for tracker in trackers)
        if step.status not in (Status.OPTIMAL, Status.INACCURATE):
            return Proposal(centre, live, step, multipliers, np.inf, False, guessed, conclusive)
        self._warm = step
        damped = bool(self.caution.damping) and any(local.hessian is not None for local in locals_)
        damped |= any(tracker.chordal for tracker in trackers)
        # A limit with room to spare has no say in the bound.
        idle = {j for j, price in step.multipliers.items() if price * centre.scales[j] <= (gap or 0.0)}
        priced = (rows for k, rows in live.items() if trackers[k].term.bound not in idle)
        crossed = any(rows.stand_ins_cross(step.x - centre.x) for rows in priced)
        sound = step.status == Status.OPTIMAL and not (damped or crossed or guessed)
        decrease = max(centre.penalty(multipliers) - step.least_change, 0.0)
        return Proposal(centre, live, step, multipliers, decrease, sound, guessed, conclusive and not damped)

    def _row_prices(self, centre: Centre, step: Step) -> dict[int, float]:
        """The total multiplier of each term of row constraints. The rows that bind stay live from now on."""
        prices = {}
        for k, (tracker, duals) in enumerate(zip(self.estimator.trackers, step.live_duals, strict=True)):
            if tracker.constraint and duals is not None and step.status != Status.UNBOUNDED:
                prices[k] = float(duals.sum())
                tracker.pin(centre.live[k].indices[np.argsort(-duals)[: 2 * tracker.width]])
        return prices

    def _confirms_ray(self, centre: Centre, step: Step) -> bool:
        """A first ray is most often the sample's fault, and damping answers it without a pass."""
        self._rays += 1
        if self._rays == 1 and not any(tracker.constraint for tracker in self.estimator.trackers):
            return False
        unbounded = is_unbounded_along(self.estimator, centre, step.x)
        centre.live.clear()
        return unbounded
