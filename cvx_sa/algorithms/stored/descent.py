"""Steps on one stage's rows: propose by a subproblem, accept by the true merit, and adapt."""

from dataclasses import replace

import numpy as np

from cvx_sa.algorithms.step.subproblem import Step, solve_subproblem
from cvx_sa.algorithms.stored.centre import Centre, Prices
from cvx_sa.algorithms.stored.estimator import Estimator
from cvx_sa.algorithms.stored.proposal import Proposal
from cvx_sa.algorithms.stored.rays import is_unbounded_along
from cvx_sa.ipm.program import Status

SUFFICIENT = 1e-4  # of the predicted decrease
FAR = 1e-2  # a decrease, relative to the objective, after which the curvature is drawn again
SLOW = 0.05  # a ratio of successive decreases at which sampling more pays
STUCK = 0.25  # and one at which a density has stopped helping
MAX_ATTEMPTS = 25
APPROACH_STEPS = 6
PATIENCE = 12  # steps that neither lower the merit nor promise less than any before


class Descent:
    def __init__(self, estimator: Estimator, tol: float, warm: Step | None = None):
        self.estimator, self.tol = estimator, tol
        self.last: Proposal | None = None
        self.warm = warm
        self._damping = 0.0
        self._penalties = Prices()
        self._steps = self._rays = self._backtracks = self._live_steps = self._idle = 0
        self._least = self._restored_at = np.inf

    def propose(self, centre: Centre, gap: float | None) -> Proposal:
        """A step whose subproblem is solved to this gap, or else the proof that the stage has no solution."""
        for _ in range(MAX_ATTEMPTS):
            centre = self.estimator.with_live_rows(centre)
            proposal = self._solve_or_restore(centre, gap)
            status = proposal.step.status
            if status not in (Status.UNBOUNDED, Status.FAILED):
                break
            if self._stop_approaching(steepness=1.0):
                continue
            self._rays += 1
            if self.is_conclusive(proposal):
                break
            if status == Status.UNBOUNDED and self._confirms_ray(centre, proposal.step):
                break
            if self._damping > 1e6:
                return replace(proposal, step=replace(proposal.step, status=Status.FAILED))
            self._damping = max(10 * self._damping, 1.0)
        else:
            return replace(proposal, step=replace(proposal.step, status=Status.FAILED))
        return proposal

    def advance(self, proposal: Proposal, refresh: bool) -> Centre | None:
        """The next centre: the same point with better samples, if the step fails. None at a dead end."""
        estimator, centre, last = self.estimator, proposal.centre, self.last
        if last is not None and last.restoring != proposal.restoring:
            last, self._penalties = None, Prices()
        prices = self._penalties = self._penalties.raised_to(proposal.prices, 2.0, ease=self._steps < 10)
        if proposal.restoring:
            prices = replace(prices, sums=self._restoration_prices(centre))
        predicted = max(centre.penalty(prices) - proposal.step.change, 0.0)
        slow = last is not None and self.is_slow(proposal)
        self.last, self._steps = proposal, self._steps + 1
        futile = (
            predicted < max(self.tol * centre.size, centre.merit_rounding(prices))
            and proposal.decrease > self._least / 2
        )
        self._idle, self._least = futile * (self._idle + 1), min(self._least, proposal.decrease)
        self._adapt(proposal, slow, stuck=last is not None and proposal.decrease > STUCK * last.decrease)
        refresh = refresh or slow or predicted > FAR * centre.magnitude or self._backtracks > 0
        # A sound step on kinked terms most often ends the solve, so its pass need not prepare another.
        last_step = (
            proposal.sound and estimator.stage.final and all(t.bounds_below for t in estimator.trackers)
        )

        # A step that mends a residual may cost what the subproblem says, and that has its own tolerance.
        noise = centre.merit_rounding(prices) + 0.02 * self.tol * prices.objective * centre.size
        allowed = centre.merit(prices) + noise + 2 * max(proposal.step.change - centre.penalty(prices), 0.0)
        sampled_kinks = not all(live.complete for live in centre.live.values())
        guessed_kinks = estimator.stage.final and any(tracker.approaching for tracker in estimator.trackers)
        smooth = any(tracker.smooth for tracker in estimator.trackers)
        length = 1.0
        for attempt in range(1, MAX_ATTEMPTS):
            x = proposal.step.x if length == 1 else centre.x + length * (proposal.step.x - centre.x)
            trial = estimator.evaluate(x, refresh, centre, live=not last_step)
            rise = trial.merit(prices) - allowed
            if rise <= -SUFFICIENT * length * predicted or (predicted <= noise and rise <= 0):
                self._relax(length, proposal)
                return estimator.accept(trial, centre)
            for tracker in estimator.trackers:
                tracker.even = False  # the sample may have missed a row that matters
            if attempt == 1 and self._pin_violated(centre, trial):
                return centre
            if attempt == (1 if estimator.stage.final else 3):
                self._stop_approaching(steepness=1.0)
            if attempt == 1 and sampled_kinks:
                self._sample_more_kinks(proposal)
            if (sampled_kinks or guessed_kinks) and attempt >= (4 if smooth else 2):
                self._damping, self._live_steps = max(self._damping, float(sampled_kinks)), 0
                return estimator.restart(centre.x)
            # The minimiser of the parabola through what is known, shrinking faster after each failure.
            parabola = length * predicted / (rise + 2 * length * predicted) if predicted else 0.0
            length *= float(np.clip(parabola, 0.1**attempt if np.isfinite(rise) else 0.3, 0.5))
            refresh, last_step = True, False
            if length < 1e-30:
                break
        return None

    @property
    def stalled(self) -> bool:
        return self._idle > PATIENCE

    def is_slow(self, proposal: Proposal) -> bool:
        return self.last is not None and proposal.decrease > SLOW * self.last.decrease

    def is_conclusive(self, proposal: Proposal) -> bool:
        """Whether the subproblem was the stage's problem itself."""
        complete = all(live.complete for live in proposal.live.values())
        return complete and all(tracker.bounds_below for tracker in self.estimator.trackers)

    def _solve(
        self, centre: Centre, gap: float | None, restoring: bool = False, slack: float = 0.0
    ) -> Proposal:
        locals_ = self.estimator.locals(centre, self._damping)
        prices = self._restoration_prices(centre) if restoring else None
        slacks = {bound: slack * scale for bound, scale in centre.scales.items()}
        accuracy = min(0.1 * self.tol, 1e-9) if self.estimator.stage.final else 1e-5
        step = solve_subproblem(centre.small, centre.x, locals_, accuracy, gap, self.warm, prices, slacks)
        if step.status == Status.INACCURATE:
            again = solve_subproblem(
                centre.small, centre.x, locals_, 10 * accuracy, gap and 25 * gap, None, prices, slacks
            )
            step = again if again.status == Status.OPTIMAL else step
        rows = {}
        for k, (tracker, duals) in enumerate(zip(self.estimator.trackers, step.live_duals, strict=True)):
            if tracker.constraint and duals is not None and step.status != Status.UNBOUNDED:
                rows[k] = float(duals.sum())
                binding = np.argsort(-duals)[: 2 * len(tracker.term.shift)]
                tracker.pinned = np.union1d(tracker.pinned, centre.live[k].indices[binding])
        multipliers = Prices(0.0 if restoring else 1.0, prices or step.multipliers, rows)
        if step.status not in (Status.OPTIMAL, Status.INACCURATE):
            return Proposal(centre, dict(centre.live), step, multipliers, np.inf, False)
        self.warm = step
        crossed = any(live.stand_ins_cross(step.x - centre.x) for live in centre.live.values())
        decrease = max(centre.penalty(multipliers) - step.least_change, 0.0)
        damped = self._damping and any(local.hessian is not None for local in locals_)
        guessed = crossed or damped or any(tracker.approaching for tracker in self.estimator.trackers)
        sound = step.status == Status.OPTIMAL and not guessed
        return Proposal(centre, dict(centre.live), step, multipliers, decrease, sound)

    def _solve_or_restore(self, centre: Centre, gap: float | None) -> Proposal:
        """Constraints that can only just be met are eased within the tolerance; others are approached.

        A restoration lasts until it halves the violation, so it cannot take turns with steps that undo it.
        """
        worst = max((excess / centre.scales[bound] for bound, excess in centre.excesses.items()), default=0.0)
        if self.last is None or not self.last.restoring or worst < max(self._restored_at, self.tol):
            for slack in [0.0, max(worst, self.tol / 2)] if worst < self.tol else [0.0]:
                proposal = self._solve(centre, gap, slack=slack)
                if not centre.excesses or proposal.step.status not in (Status.INFEASIBLE, Status.FAILED):
                    return proposal
            self._restored_at = min(self._restored_at, worst) / 2
        return self._solve(centre, max(1e-8 * worst, 1e-3 * self.tol), restoring=True)

    def _restoration_prices(self, centre: Centre) -> dict[int, float]:
        if self.last is not None and self.last.restoring:
            return dict(self.last.prices.sums)
        return {bound: 1 / scale for bound, scale in centre.scales.items()}

    def _confirms_ray(self, centre: Centre, step: Step) -> bool:
        """A first ray is most often the sample's fault, and damping answers it without a pass."""
        if self._rays == 1 and not any(tracker.constraint for tracker in self.estimator.trackers):
            return False
        unbounded = is_unbounded_along(self.estimator, centre, step.x)
        centre.live.clear()
        return unbounded

    def _adapt(self, proposal: Proposal, slow: bool, stuck: bool) -> None:
        """Slow progress on all rows doubles the samples, so the worst case is the exact method."""
        final, move = self.estimator.stage.final, proposal.step.x - proposal.centre.x
        near = proposal.decrease < FAR * proposal.centre.magnitude
        self._live_steps += bool(proposal.live)
        ready = []
        for tracker in self.estimator.trackers:
            if tracker.approaching and tracker.density is not None:
                ready.append(tracker.density.has_served(tracker.term.coefficients @ move, tracker.live_rows))
            elif final and (slow and (self._live_steps > 1 if tracker.kinked else near)):
                tracker.try_harder()
        if final and ready and all(ready):
            self._stop_approaching(steepness=2.0)
        elif self._steps > APPROACH_STEPS or (final and stuck):
            self._stop_approaching(steepness=1.0)

    def _stop_approaching(self, steepness: float) -> bool:
        """Moves every hinge from its density to live rows. False if none was on its density."""
        approaching = [tracker for tracker in self.estimator.trackers if tracker.approaching]
        for tracker in approaching:
            tracker.approaching, tracker.steepness = False, steepness
        return bool(approaching)

    def _relax(self, length: float, proposal: Proposal) -> None:
        self._backtracks = 0 if length == 1 else self._backtracks + 1
        self._live_steps *= length == 1  # a failure has enlarged the samples already
        if length < 0.1:
            self._damping = max(10 * self._damping, 0.1)
        elif length == 1:
            worthwhile = self._damping > 1e-3 and proposal.decrease > 1e-4 * proposal.centre.magnitude
            smooth = any(tracker.smooth for tracker in self.estimator.trackers)
            self._damping = self._damping / 10 if worthwhile and smooth else 0.0

    def _pin_violated(self, centre: Centre, trial: Centre) -> bool:
        """Makes live the row constraints that a failed step broke unseen. False if there are none."""
        added = False
        for k, (tracker, summary) in enumerate(zip(self.estimator.trackers, trial.summaries, strict=True)):
            if tracker.constraint and summary.live is not None:
                unseen = np.setdiff1d(summary.live.indices[summary.live.scores > 0], centre.live[k].indices)
                if len(unseen):
                    tracker.pinned, added = np.union1d(tracker.pinned, unseen), True
                    del centre.live[k]
        return added

    def _sample_more_kinks(self, proposal: Proposal) -> None:
        for tracker in self.estimator.trackers:
            if tracker.kinked and not tracker.constraint:
                tracker.try_harder()
                tracker.steepness = 1.0
                tracker.missed = tracker.term.coefficients @ (proposal.step.x - proposal.centre.x)

    def sharpened(self, centre: Centre) -> Centre:
        """Lets Huber losses turn kinked, once the point is near enough to the optimum to judge them by."""
        if self.estimator.first_stage and self._steps < 5:
            return centre
        if not any([tracker.sharpen(regardless=self._steps >= 20) for tracker in self.estimator.trackers]):
            return centre
        self._damping = 0.0
        return self.estimator.restart(centre.x)
