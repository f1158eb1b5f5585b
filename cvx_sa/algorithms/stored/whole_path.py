"""An interior path through all rows of hinges, maxima or norms, where live rows would have to be many.

It takes about twenty steps, whether rows tie in crowds or their categories differ in spread, and it holds
one number for each row. The small part stays exact in every step.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from cvx_sa.algorithms.step.subproblem import Local, Step, solve_subproblem
from cvx_sa.algorithms.stored.centre import CANCELLATION, Prices
from cvx_sa.algorithms.stored.estimator import Estimator
from cvx_sa.algorithms.stored.proposal import Proposal
from cvx_sa.algorithms.stored.rounded_sum import RoundedSum, Trial
from cvx_sa.arrays import Array
from cvx_sa.ipm.program import Status

FIRST_MU, FITTED_MU = 0.5, 0.1  # from the start, and from a sample's fit
LEAST_MU = 1e-12  # an optimum of zero needs less, and is left to live rows
CUT = 25  # the factor by which a cut of μ aims to divide the bias
CENTRED = 0.5  # the largest decrease, as a share of the bias, after which μ is cut
SHORTER = np.array([0.5, 0.25, 0.1, 0.03, 0.003])
SUFFICIENT = 1e-4
INERTIA = 0.5  # of the duals after a shortened step, so that the rows that blocked it are not forgotten
DUST = (100, 1)  # times the tolerance: the most that zeroing one unknown could cost, in two tries
MAX_STEPS = 100


class WholePath:
    def __init__(self, estimator: Estimator, x: Array, tol: float, is_fitted: bool):
        self.estimator, self.small, self.tol = estimator, estimator.small, tol
        self.sums = [RoundedSum(term, x, estimator) for term in estimator.model.terms]
        self.x, self.mu = x, FITTED_MU if is_fitted else FIRST_MU
        self._stuck_at, self._inertia = x, 0.0
        self._last_cut: tuple[float, float] | None = None  # μ and the bias before it

    def follow(self, reached: Callable[[Array, float], None]) -> Proposal | None:
        """The proof that its end is optimal. None if it stalls. `reached` hears each point's objective."""
        step, monitor = None, self.estimator.monitor
        for _ in range(MAX_STEPS):
            locals_, biases = zip(*(each.local(self.x, self.mu) for each in self.sums), strict=True)
            (objective, allowed), bias = self._objective(locals_), sum(biases)
            reached(self.x, objective)
            monitor.record(
                objective, np.inf, self.small.violation(self.x), self.mu, self.estimator.stage.size
            )
            accuracy = min(0.1 * self.tol, 1e-9), max(0.01 * allowed, 1e-5 * bias)
            step = solve_subproblem(self.small, self.x, locals_, *accuracy, step)
            if step.status not in (Status.OPTIMAL, Status.INACCURATE) or self._is_blurred(allowed):
                return None
            trials = [each.follow(self.x, step.x - self.x, self.mu, self._inertia) for each in self.sums]
            slack = sum(map(partial(self._slack, step), self.sums, locals_, trials))
            if (gap := slack + step.change - step.least_change) <= allowed and step.status == Status.OPTIMAL:
                return self._proof(step, gap, allowed)
            change = self._own_change(step.x) + sum(trial.change for trial in trials)
            if change <= SUFFICIENT * step.change + 1e-3 * allowed:
                self.x, self._inertia = step.x, 0.0
                if -step.change < CENTRED * bias and bias > allowed / 2:
                    self._cut(bias, min(CUT, 4 * bias / allowed))
            elif not self._backtrack(step):
                return None
        return None

    def _objective(self, locals_: Sequence[Local]) -> tuple[float, float]:
        """With the gap that it allows."""
        own = self.small.objective(self.x)
        objective = own + sum(local.value for local in locals_)
        magnitude = abs(own) + sum(local.magnitude for local in locals_)
        return objective, self.tol * max(abs(objective), CANCELLATION * magnitude)

    def _is_blurred(self, allowed: float) -> bool:
        """Whether rounding errors in the scores outweigh the corners' width, or the gap that is allowed."""
        sizes = sum(each.gradient_sizes @ np.abs(each.term.theta(self.x)) for each in self.sums)
        return bool(self.mu < LEAST_MU or allowed <= 1e-18 * sizes)

    def _own_change(self, x: Array) -> float:
        return self.small.objective(x) - self.small.objective(self.x)

    def _slack(self, step: Step, rounded: RoundedSum, local: Local, trial: Trial) -> float:
        """The duals balance the small part's if they give the model's gradient. Clipped, they may not."""
        term = rounded.term
        modelled = local.gradient + local.hessian @ (term.coefficients @ (step.x - self.x))
        residual = np.abs(modelled - trial.gradient)
        is_balanced = (residual <= 0.1 * self.tol * rounded.gradient_sizes).all()
        return trial.slack + residual @ np.abs(term.theta(step.x)) if is_balanced else np.inf

    def _cut(self, bias: float, factor: float) -> None:
        """The bias falls as μ² where no rows tie, and as μ where many do."""
        mu, before = self._last_cut or (self.mu * np.e, bias * np.e**2)
        power = np.clip(np.log(before / bias) / np.log(mu / self.mu), 1, 2)
        self._last_cut, self.mu = (self.mu, bias), self.mu / factor ** (1 / power)

    def _backtrack(self, step: Step) -> bool:
        """If no share of the step will do, the duals start again. False if that has been tried here."""
        move = step.x - self.x
        changes = np.array([self._own_change(self.x + length * move) for length in SHORTER])
        changes += sum(each.changes(self.x, move, self.mu, SHORTER) for each in self.sums)
        if len(lengths := SHORTER[changes <= SUFFICIENT * SHORTER * step.change]):
            self.x, self._inertia = self.x + lengths[0] * move, INERTIA
            return True
        for each in self.sums:
            each.forget_duals()
        is_new, self._stuck_at = self._stuck_at is not self.x, self.x
        return is_new

    def _proof(self, step: Step, gap: float, allowed: float) -> Proposal:
        centre = self.estimator.evaluate(step.x, live=False)
        bound = centre.objective - gap
        for swept in (self._without_dust(step.x, each * allowed) for each in DUST):
            if (swept != step.x).any() and self.small.violation(swept) <= 0.1 * self.tol:
                tidy = self.estimator.evaluate(swept, live=False)
                if tidy.objective - bound <= allowed:
                    centre = tidy
                    break
        gap = max(centre.objective - bound, 0.0)
        step = replace(step, x=centre.x, change=0.0, least_change=-gap)
        slopes = {k: each.duals for k, each in enumerate(self.sums)}
        return Proposal(
            centre,
            {},
            step,
            Prices(),
            gap,
            sound=True,
            guesses_density=False,
            conclusive=False,
            slopes=slopes,
        )

    def _without_dust(self, x: Array, cost: float) -> Array:
        """Tied rows hold an unknown about μ off its kink or bound, where users look for an exact zero."""
        small = self.small
        rates = sum(each.gradient_sizes @ abs(each.term.coefficients) for each in self.sums) + small.l1
        for edge in np.where(small.l1 > 0, small.kink, np.inf), small.lower, small.upper:
            x = np.where(np.abs(x - edge) < cost / np.where(rates > 0, rates, np.inf), edge, x)
        return x
