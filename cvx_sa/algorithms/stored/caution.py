"""How far the subproblems are trusted: the damping and the sizes of the samples, from how steps turn out."""

import numpy as np

from cvx_sa.algorithms.stored.centre import Centre
from cvx_sa.algorithms.stored.estimator import Estimator
from cvx_sa.algorithms.stored.proposal import Proposal
from cvx_sa.algorithms.stored.sampling import metric_cost
from cvx_sa.arrays import Array

FAR = 1e-2  # a decrease, relative to the objective, after which the curvature is drawn again
WILD = 0.2  # and one that no good start leaves
SLOW = 0.05  # a ratio of successive decreases at which sampling more pays
STUCK = 0.25  # one at which it pays however few steps remain
LOST = 0.45  # and one at which a density has stopped helping
APPROACH_STEPS = 6
MOST_DAMPING = 1e6


class Caution:
    def __init__(self, estimator: Estimator, tol: float):
        self.estimator, self.trackers, self.tol = estimator, estimator.trackers, tol
        self.damping = 0.0
        self.steps = 0
        self._live_steps = 0  # since the samples last grew for a failure
        self._backtracked = False

    def plan(self, proposal: Proposal, ratio: float) -> bool:
        """Prepares the pass that tests a step, whose decrease is `ratio` times the last one's.

        Slow progress on all rows doubles the samples, so the worst case is the exact method. Returns
        whether the pass should draw new curvature.
        """
        final, far = self.estimator.stage.final, proposal.decrease > FAR * proposal.centre.magnitude
        slow = self._is_slow(proposal, ratio)
        self.steps += 1
        self._live_steps += bool(proposal.live)
        served = []
        for tracker, summary in zip(self.trackers, proposal.centre.summaries, strict=True):
            if tracker.approaching and tracker.density is not None:
                move = tracker.term.coefficients @ proposal.move
                served.append(tracker.density.has_served(move, tracker.live_rows))
            elif final and slow and (self._live_steps > 1 if tracker.kinked else not far):
                tracker.try_harder(more_rows=summary.strain < 0.5)  # or else the loss's own bend is the cause
            elif final and tracker.keeps_ties and summary.live is not None and summary.live.is_crowded:
                tracker.try_harder()  # no step is sound until every tie is live
        if final and served and all(served):
            self.stop_approaching(steepness=2.0)
        elif self.steps > APPROACH_STEPS or (final and ratio > LOST):
            self.stop_approaching()
        return far or slow or self._backtracked

    def _is_slow(self, proposal: Proposal, ratio: float) -> bool:
        """Whether better samples would save more passes than they cost, if they halved the passes to come."""
        if not (SLOW < ratio < STUCK and self.estimator.stage.final) or proposal.live:
            return ratio > SLOW
        to_come = np.log(self.tol * proposal.centre.size / proposal.decrease or 1e-300) / np.log(ratio) + 1
        return bool(to_come > 2 + 4 * max(map(metric_cost, self.trackers)))

    def succeeded(self, proposal: Proposal, length: float) -> None:
        self._backtracked = length < 1
        if length < 1:
            self._live_steps = 0
        if length < (1 if self.damping else 0.1):
            self.damp(least=0.1)
        elif length == 1:
            # Only an undamped step can end the solve, so damping lingers only while there is far to go.
            lingers = self.damping > 1e-3 and proposal.decrease > 1e-4 * proposal.centre.magnitude
            self.damping = self.damping / 10 if lingers and any(t.smooth for t in self.trackers) else 0.0

    def failed(self, proposal: Proposal, attempt: int) -> None:
        for tracker in self.trackers:
            tracker.even = False  # the sample may have missed a row that matters
            tracker.use_chords()
            tracker.is_degenerate |= (
                tracker.approaching and proposal.decrease > WILD * proposal.centre.magnitude
            )
        if attempt == 1 and proposal.samples_kinks:
            self.sample_along(proposal.move)
        if attempt == (1 if self.estimator.stage.final else 3):
            self.stop_approaching()
        self._live_steps = 0

    def sample_along(self, direction: Array) -> None:
        """Asks for more live rows, and first for those that this direction takes across their kinks."""
        for tracker in self.trackers:
            if tracker.kinked and not tracker.constraint:
                tracker.try_harder()
                tracker.steepness, tracker.missed = 1.0, tracker.term.coefficients @ direction

    def damp(self, least: float = 1.0) -> bool:
        """False if the damping is as large as it may be."""
        for tracker in self.trackers:
            tracker.use_chords()
        before, self.damping = self.damping, min(max(10 * self.damping, least), MOST_DAMPING)
        return self.damping > before

    def stop_approaching(self, steepness: float = 1.0) -> bool:
        """Moves every hinge from its density to live rows. False if none was on its density."""
        approaching = [tracker for tracker in self.trackers if tracker.approaching]
        for tracker in approaching:
            tracker.approaching, tracker.steepness = False, steepness
        return bool(approaching)

    def sharpened(self, centre: Centre) -> Centre:
        """Lets Huber losses turn kinked, once the point is near enough to the optimum to judge them by."""
        if self.estimator.first_stage and self.steps < 5:
            return centre
        if not any([tracker.sharpen(regardless=self.steps >= 20) for tracker in self.trackers]):
            return centre
        self.damping = 0.0
        return self.estimator.restart(centre.x)
