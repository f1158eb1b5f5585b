"""A subproblem's answer at a centre, with what can be concluded from it."""

from dataclasses import dataclass, field

from cvx_sa.algorithms.step.remainders import LiveRows
from cvx_sa.algorithms.step.subproblem import Step
from cvx_sa.algorithms.stored.centre import Centre, Prices
from cvx_sa.arrays import Array


@dataclass(frozen=True)
class Proposal:
    centre: Centre
    live: dict[int, LiveRows]
    step: Step
    prices: Prices  # the multipliers
    decrease: float  # the most by which the subproblem lets the merit fall; ∞ if it has no solution
    sound: bool  # the decrease owes nothing to damping, a density, stand-in rows or an inexact solve
    guesses_density: bool
    conclusive: bool  # the subproblem was the stage's problem itself
    slopes: dict[int, Array] = field(default_factory=dict)  # of all a term's rows, where the proof has them

    @property
    def move(self) -> Array:
        return self.step.x - self.centre.x

    @property
    def restoring(self) -> bool:
        """Whether it only reduces violations, because the subproblem proper had no feasible point."""
        return self.prices.objective == 0

    @property
    def samples_kinks(self) -> bool:
        return not all(live.complete for live in self.live.values())
