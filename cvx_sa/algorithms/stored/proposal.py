"""A subproblem's answer at a centre, with what can be concluded from it."""

from dataclasses import dataclass

from cvx_sa.algorithms.step.remainders import LiveRows
from cvx_sa.algorithms.step.subproblem import Step
from cvx_sa.algorithms.stored.centre import Centre, Prices


@dataclass(frozen=True)
class Proposal:
    centre: Centre
    live: dict[int, LiveRows]
    step: Step
    prices: Prices  # the multipliers
    decrease: float  # the most by which the subproblem lets the merit fall
    sound: bool  # the decrease owes nothing to damping, stand-in rows or an inexact solve

    @property
    def restoring(self) -> bool:
        """Whether it only reduces violations, because the subproblem proper had no feasible point."""
        return self.prices.objective == 0
