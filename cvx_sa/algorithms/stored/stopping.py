"""When the last stage may stop, and what it may claim."""

from dataclasses import replace

import numpy as np

from cvx_sa.algorithms.stored.centre import ROUNDING, Centre, Prices
from cvx_sa.algorithms.stored.estimator import Estimator
from cvx_sa.algorithms.stored.floor import floor
from cvx_sa.algorithms.stored.proposal import Proposal
from cvx_sa.algorithms.stored.resolution import least_move
from cvx_sa.algorithms.stored.tracker import Tracker
from cvx_sa.ipm.misses import loses_constraints
from cvx_sa.model import Term

SAFETY = 3.0  # a Newton estimate can be half the true gap, and a sampled Hessian 35 to 60% too large
ZERO = 1e-14  # of the objective's magnitude at the start
MOST_CANCELLATION = 1e4  # by which rounding errors may count as larger than at the start
SMALL_STRAIN = 0.2
CHEAP_PASS = 300_000  # entries; below this a confirming step costs next to nothing


class Judge:
    """Keeps the evidence about the optimum that the proposals on all rows have given."""

    def __init__(self, estimator: Estimator, tol: float):
        self.estimator, self.tol = estimator, tol
        self.proof: Proposal | None = None  # the latest sound proposal, whose duals are returned
        self._before: Proposal | None = None
        self.scale = 0.0  # the objective's magnitude at the start
        self._prices = Prices()  # the lowest so far: a constraint that can only just be met has wild ones
        self._constants = 0.0  # those of the small part's constraints, times their multipliers
        self._start: Centre | None = None
        self._least_move: Centre | None = None
        self._has_stumbled = False
        self._has_offsets = any(map(_has_own_scale, estimator.model.terms))
        self._floor = floor(estimator.model)
        self._lower = -np.inf  # a true bound on the optimum

    def hear(self, proposal: Proposal) -> None:
        if proposal.restoring or proposal.decrease == np.inf:
            return
        if self.proof is None:  # even rough prices tell what accuracy rounding allows
            self._prices = proposal.prices
            small = proposal.centre.small  # the multipliers of the 1 in a square's cone cancel
            self._constants = float(
                np.abs(np.add.reduceat(proposal.step.duals.z * small.h, small.cones.starts())).sum()
            )
        if not (proposal.sound or self.is_on_floor(proposal.centre)):
            return
        self._prices = self._prices.lowered_to(proposal.prices)
        self._before, self.proof = self.proof, proposal
        is_relaxed = proposal.sound and all(each.bounds_below for each in self.estimator.trackers)
        if is_relaxed or proposal.slopes:  # the latter are the whole path's duals
            self._lower = max(self._lower, proposal.centre.objective + proposal.step.least_change)

    def forget(self) -> None:
        self.proof, self._before, self._lower = None, None, -np.inf

    def note_scale(self, centre: Centre) -> None:
        self.scale = self.scale or centre.magnitude
        if self._start is None and any(
            summary.sensitivity or summary.magnitude for summary in centre.summaries
        ):
            self._start = replace(centre, live={})

    def note_stumble(self, centre: Centre) -> None:
        """A step has failed, which may be because there is nothing left to resolve."""
        if not self._has_stumbled:
            self._has_stumbled, self._least_move = True, least_move(self.estimator, centre.x)

    def is_solved(self, centre: Centre) -> bool:
        return bool(self.tol) and self.gap(centre) <= self.tolerance(centre) and self.is_feasible(centre)

    def is_feasible(self, centre: Centre) -> bool:
        """A residual has a floor, below which a small constraint may be lost beside large unknowns."""
        small = centre.small
        return self.residual(centre) <= self.tol and not loses_constraints(
            small, centre.x, self.tol, forgiving=small.is_polyhedral
        )

    def is_close(self, centre: Centre) -> bool:
        """Whether little is left to gain, even if that is much for an objective that is falling to zero."""
        return self.estimate(centre) <= max(self.tolerance(centre), (self.tol or 1e-12) * self.scale)

    def is_nearly_solved(self, centre: Centre) -> bool:
        allowed = max(1e-5 * centre.size + 1e3 * self.rounding(centre), self.tolerance(centre))
        return self.estimate(centre) <= allowed and self.residual(centre) <= 1e-5

    def accuracy(self, centre: Centre) -> float | None:
        """The gap to which a subproblem is solved."""
        return max(0.002 * self.tolerance(centre), 0.01 * self.rounding(centre)) or None

    def tolerance(self, centre: Centre) -> float:
        """An optimum of zero has no size of its own, so there it is the rounding error."""
        noise = max(1e3 * self.rounding(centre), self._resolution, centre.dust)
        noise = max(noise, min(ROUNDING * self._constants, 1e-10 * self.scale))  # a multiplier can be wild
        # Offsets in the data leave their own rounding. The start may be far out, and then sets no scale.
        least = noise if self._has_offsets else max(noise, 1e-24 * self.scale)
        if self.tol and abs(centre.objective) <= least and not centre.relies_on_extension:
            return max(noise, ZERO * self.scale)
        return self.tol * centre.size

    @property
    def _resolution(self) -> float:
        """A limit that can only just be met has a wild price, which must not excuse the whole objective."""
        if (least := self._least_move) is None:
            return 0.0
        unlimited = {j: price for j, price in self._prices.sums.items() if least.small.upper[j] == np.inf}
        most = MOST_CANCELLATION * least.merit_rounding(replace(self._prices, sums=unlimited))
        return min(least.merit_rounding(self._prices), most) / ROUNDING

    def rounding(self, centre: Centre) -> float:
        """In the objective, and in the constraints that hold it up.

        A point that has run away along a flat direction must not be excused by its own errors.
        """
        start = (self._start or centre).merit_rounding(self._prices)
        return min(
            centre.merit_rounding(self._prices), ROUNDING * centre.magnitude + MOST_CANCELLATION * start
        )

    def estimate(self, centre: Centre) -> float:
        """The gap, if the smooth terms' curvature holds as far as the optimum."""
        proof = self.proof
        if proof is None:
            return np.inf
        if self.is_on_floor(centre):
            return max(centre.objective - self._floor, 0.0)
        if self._lower > -np.inf:
            fall = -proof.step.least_change if proof.centre is centre else np.inf
            # An earlier bound is only as exact as the objective was then, and may even lie above this one.
            repair = centre.repair_cost(proof.prices)
            earlier = abs(centre.objective - self._lower + repair) + centre.unused_worth(proof.prices)
            return min(earlier, abs(fall + repair))
        if proof.centre is not centre:
            return np.inf
        safety = max(map(_safety, self.estimator.trackers))
        return safety * abs(centre.repair_cost(proof.prices) - proof.step.least_change)

    def gap(self, centre: Centre) -> float:
        return self.estimate(centre) if self._lower > -np.inf or self.curvature_holds(centre) else np.inf

    def gap_with_true_losses(self, centre: Centre, true: Centre) -> float:
        """An extension lies below its loss, so what bounds the one bounds the other."""
        if self.proof is None or not true.finite:
            return np.inf
        return self.gap(centre) + abs(true.merit(self.proof.prices) - centre.merit(self.proof.prices))

    def curvature_holds(self, centre: Centre) -> bool:
        """Whether the evidence rules out a curvature that collapses between here and the optimum.

        For an asymptotic loss, the last step changed no row's curvature much. For any other, and wherever
        it is cheap, a second estimate with new curvature has confirmed the first.
        """
        proof, before = self.proof, self._before
        if proof is None or self.strained(centre) and not self.is_on_floor(centre):
            return False
        if not self.wants_confirmation or self.is_on_floor(centre):
            return True
        tolerance = max(self.tolerance(centre), self.rounding(centre))
        if before is None or SAFETY * before.decrease > tolerance:
            return False
        return proof.decrease <= max(before.decrease / 2, 0.05 * tolerance)

    @property
    def has_floor(self) -> bool:
        return self._floor > -np.inf

    def is_on_floor(self, centre: Centre) -> bool:
        """It can be below, by what the residuals allow."""
        return self.has_floor and centre.objective - self._floor <= self.tolerance(centre)

    def strained(self, centre: Centre) -> bool:
        return any(
            tracker.asymptotic and (request.step is None or summary.strain > SMALL_STRAIN)
            for tracker, request, summary in zip(
                self.estimator.trackers, centre.requests, centre.summaries, strict=True
            )
        )

    @property
    def is_cheap(self) -> bool:
        return (
            self.estimator.stage.size * max(len(term.shift) for term in self.estimator.model.terms)
            < CHEAP_PASS
        )

    @property
    def wants_confirmation(self) -> bool:
        return self.is_cheap or any(
            t.smooth and not (t.asymptotic or t.quadratic) for t in self.estimator.trackers
        )

    def residual(self, centre: Centre) -> float:
        """The worst violation, relative to its own constraint."""
        worst = [centre.violation]
        least = self._least_move
        worst += [
            excess / self._bound_scale(centre, bound)
            for bound, excess in centre.excesses.items()
            if least is None or excess > least.bound_size(bound)
        ]
        for k, summary in enumerate(centre.summaries):
            is_violated = summary.excess > (0.0 if least is None else least.summaries[k].typical_score)
            if is_violated and (live := self.estimator.live_rows(centre, k)) is not None:
                x, rows = centre.x[live.columns], np.flatnonzero(live.scores > 0)
                matrix, scores = live.jacobians[0][rows], live.scores[rows]
                sizes = abs(matrix) @ (np.abs(x) + 1e-6 * np.abs(centre.x).max()) + np.abs(
                    scores - matrix @ x
                )
                worst.append(float(np.max(scores / sizes, initial=0.0)))
        return max(worst)

    def _bound_scale(self, centre: Centre, bound: int) -> float:
        """A sum that is exactly zero, where its bound may be too, has only the size it had at first."""
        has_vanished = centre.excesses[bound] == -centre.x[bound] and centre.small.upper[bound] >= 0
        return max(
            centre.scales[bound], self._start.bound_size(bound) if has_vanished and self._start else 0.0
        )

    def proves_infeasible(self, proposal: Proposal) -> bool:
        """At the least violation the tangents are flat, and so they bound it above zero everywhere."""
        violation = sum(
            price * proposal.centre.excesses[bound] for bound, price in proposal.prices.sums.items()
        )
        least = proposal.step.least_change - (SAFETY - 1) * proposal.decrease
        settled = proposal.decrease <= max(1e-6 * violation, 1e-2 * self.tol)
        return proposal.restoring and proposal.sound and settled and least > max(self.tol, 1e-12)


def _safety(tracker: Tracker) -> float:
    """Squares have only their sample's error. Even rows are allowed twice the deviation of Gaussian ones."""
    if not (tracker.quadratic and tracker.even and tracker.term.bound is None and not tracker.term.root):
        return SAFETY
    return min(float(1 + 2 * np.sqrt(tracker.width / max(tracker.metric_rows, 1))) ** 2, SAFETY)


def _has_own_scale(term: Term) -> bool:
    """The weights and tilts of an exponential act as offsets: it is least where exp(z) is their ratio."""
    return term.offset != 0.0 or (term.tilt != 0.0 and getattr(term.loss, "explosive", False))
