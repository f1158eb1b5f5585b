"""Steps on one stage's rows: proposed by a subproblem, and accepted by the true merit."""

from dataclasses import replace

import numpy as np

from cvx_sa.algorithms.step.subproblem import Step
from cvx_sa.algorithms.stored.caution import Caution
from cvx_sa.algorithms.stored.centre import Centre, Prices
from cvx_sa.algorithms.stored.estimator import Estimator
from cvx_sa.algorithms.stored.proposal import Proposal
from cvx_sa.algorithms.stored.proposer import Proposer
from cvx_sa.algorithms.stored.tails import STRAINED, is_on_tail, leap
from cvx_sa.ipm.program import Status
from cvx_sa.losses.power import AbsolutePower

# Of the predicted decrease. Far out on |z|^1.5, a Newton step only mirrors the scores, and gains little.
SUFFICIENT, SUFFICIENT_IF_SMOOTH = 1e-4, 0.05
WILD = 1e12  # times a limit's size: a step that far has followed rounding errors
PATIENCE = 12  # steps that neither lower the merit nor promise less than any before


class Descent:
    def __init__(self, estimator: Estimator, tol: float, warm: Step | None = None):
        self.estimator, self.tol = estimator, tol
        self.caution = Caution(estimator, tol)
        self.propose = Proposer(self.caution, tol, warm).propose
        self.stumbled = False  # whether some step has failed, or has had nothing to gain
        self._has_tail = False
        self._last: Proposal | None = None
        self._penalties = Prices()
        self._restored: dict[int, float] = {}  # the excesses at which the last restoration began
        self._idle, self._least_decrease = 0, np.inf

    @property
    def stalled(self) -> bool:
        return self._idle > PATIENCE

    def ratio(self, proposal: Proposal) -> float:
        """Of its decrease to the last step's; 0 if no step of its kind came before."""
        last = self._last
        if last is None or last.restoring != proposal.restoring or not proposal.decrease:
            return 0.0
        return proposal.decrease / last.decrease if last.decrease else np.inf

    def forget(self) -> None:
        """The losses have changed, so the next decrease says nothing of the rate of progress."""
        self._last = None

    def advance(self, proposal: Proposal, refresh: bool = False) -> Centre | None:
        """The next centre: the same point with a better subproblem, if the step fails. None at a dead end."""
        estimator, caution, centre = self.estimator, self.caution, proposal.centre
        attempts, is_mirrored = self._attempts(proposal), self._is_mirrored(proposal)
        on_tail = is_on_tail(proposal, ratio := self.ratio(proposal))
        self._has_tail |= on_tail  # its curvature falls with every step
        refresh |= caution.plan(proposal, ratio) or self._has_tail or self._may_hide_tail(proposal, ratio)
        prices = self._merit_prices(proposal)
        predicted = centre.penalty(prices) - proposal.step.change
        noise = centre.merit_rounding(prices) + 0.02 * self.tol * prices.objective * centre.size
        self._note(proposal, futile=predicted <= 50 * noise)
        if on_tail and (far := leap(estimator, proposal, self.tol)) is not None:
            return far
        # A step that mends a residual may cost what the subproblem says.
        mending = -2 * min(predicted, 0.0) if proposal.step.status == Status.OPTIMAL else 0.0
        allowed = centre.merit(prices) + noise + mending
        # A sound step on a lower bound most often ends the solve, so its pass need not prepare another.
        last = proposal.sound and estimator.stage.final and all(t.bounds_below for t in estimator.trackers)

        share = SUFFICIENT_IF_SMOOTH if all(t.smooth for t in estimator.trackers) else SUFFICIENT

        x, length = (centre.x + proposal.move / 2, 0.5) if is_mirrored else (proposal.step.x, 1.0)
        for attempt in range(1, attempts + 1):
            trial = estimator.evaluate(x, refresh or attempt > 1, centre, live=not last or attempt > 1)
            rise = np.inf if self._relapses(centre, trial) else trial.merit(prices) - allowed
            if rise <= (-share * length * predicted if predicted > noise else 0.0):
                if caution.damping or length < 1:  # that a curbed step strains little is no sign of the end
                    trial = replace(trial, requests=[replace(each, step=None) for each in trial.requests])
                caution.succeeded(proposal, length)
                return estimator.accept(trial, centre)
            if attempt == 1 and estimator.pin_violated(centre, trial):
                return centre
            caution.failed(proposal, attempt)
            self.stumbled = True
            # The minimiser of the parabola through what is known, shrinking faster after each failure.
            parabola = length * predicted / (rise + 2 * length * predicted) if predicted > 0 else 0.0
            length *= float(np.clip(parabola, 0.1**attempt if np.isfinite(rise) else 0.3, 0.5))
            x = centre.x + length * proposal.move
        return estimator.restart(centre.x) if proposal.guesses_density or caution.damp() else None

    def _may_hide_tail(self, proposal: Proposal, ratio: float) -> bool:
        """Scores still move with next to nothing left to gain, or by 1 in an exact Newton step that was slow.

        A stale curvature would seem to stop them.
        """
        centre = proposal.centre
        is_exact = self.estimator.stage.final and all(r.curvature_rows == np.inf for r in centre.requests)
        is_spent = proposal.decrease < 10 * self.tol * centre.size
        return (is_spent and centre.strain > STRAINED) or (is_exact and ratio > 0.02 and centre.strain > 0.9)

    def _is_mirrored(self, proposal: Proposal) -> bool:
        """Whether the last step gained little, and this one promises much the same for undoing it."""
        last, centre = self._last, proposal.centre
        if last is None or last.centre is centre or centre.excesses:
            return False
        has_cusp = any(isinstance(each.term.loss, AbsolutePower) for each in self.estimator.trackers)
        gain = last.centre.objective - centre.objective
        return has_cusp and self.ratio(proposal) > 0.5 and gain < 0.3 * last.decrease

    def _relapses(self, centre: Centre, trial: Centre) -> bool:
        """Whether it breaks a limit wildly, or as before a restoration. A slack one has no price."""
        allowed = {bound: WILD * (excess + centre.scales[bound]) for bound, excess in centre.excesses.items()}
        for bound, excess in self._restored.items():
            allowed[bound] = max(excess / 2, centre.excesses[bound] + centre.scales[bound])
        return any(trial.excesses[bound] > most for bound, most in allowed.items())

    def _attempts(self, proposal: Proposal) -> int:
        """A failure of sampled kinks is better answered by new samples than by ever shorter steps."""
        if not (proposal.samples_kinks or (proposal.guesses_density and self.estimator.stage.final)):
            return 5
        return 4 if any(tracker.smooth for tracker in self.estimator.trackers) else 2

    def _merit_prices(self, proposal: Proposal) -> Prices:
        if proposal.restoring != (self._penalties.objective == 0):
            self._penalties = Prices()
            self._restored = proposal.centre.excesses if proposal.restoring else self._restored
        self._penalties = self._penalties.raised_to(proposal.prices, 2.0, ease=self.caution.steps <= 10)
        return replace(self._penalties, sums=proposal.prices.sums) if proposal.restoring else self._penalties

    def _note(self, proposal: Proposal, futile: bool) -> None:
        self._idle = self._idle + 1 if futile and proposal.decrease > self._least_decrease / 2 else 0
        self.stumbled |= futile
        self._last, self._least_decrease = proposal, min(self._least_decrease, proposal.decrease)
