"""What one wide solve leaves for the next, and where the next begins."""

from dataclasses import dataclass, field

import numpy as np

from cvx_sa.algorithms.wide.hessian import Preconditioners
from cvx_sa.algorithms.wide.layout import Layout, Tables
from cvx_sa.algorithms.wide.objective import Objective, Point
from cvx_sa.arrays import Array
from cvx_sa.model import Term


@dataclass(frozen=True)
class Memory:
    tables: Tables = field(default_factory=dict)
    layouts: dict[Term, Layout] = field(default_factory=dict)
    multipliers: dict[int, Array] = field(default_factory=dict)  # of the kinks
    kept: Preconditioners = field(default_factory=Preconditioners)
    earlier: Array | None = None  # the solution before the one that comes with this memory
    examined: Array = field(default_factory=lambda: np.arange(0))  # unknowns that have no faint column

    @classmethod
    def of(cls, objective: Objective, point: Point, kept: Preconditioners) -> "Memory":
        multipliers = {k: point.readings[k].multipliers for k, _ in objective.kinked}
        # A factor is large, and needs the threads of its solve.
        outlined = Preconditioners() if objective.kinked else Preconditioners(kept.outline, kept.outlined)
        return cls(objective.tables, objective.layouts, multipliers, outlined)

    def has_examined(self, objective: Objective, unknowns: Array) -> bool:
        return list(self.layouts) == list(objective.layouts) and bool(np.isin(unknowns, self.examined).all())

    def preconditioners(self, objective: Objective) -> Preconditioners:
        """The last outline serves the same terms, but not constraints, whose rows may have changed."""
        if objective.kinked or list(self.layouts) != list(objective.layouts):
            return Preconditioners()
        return Preconditioners(self.kept.outline, self.kept.outlined)

    def start(self, objective: Objective, guess: Array | None) -> Point:
        """The guess or a point beyond it, unless the origin is better."""
        if guess is None:
            return objective.origin
        for k, each in objective.kinked:
            if k in self.multipliers and self.multipliers[k].shape == each.offset.shape:
                each.centre = np.clip(self.multipliers[k], each.low, each.high)
        origin, point = objective.reread(objective.origin), objective.at(objective.inside(guess))
        if self.earlier is not None:
            point = _extrapolated(objective, point, point.x - self.earlier)
        return point if point.merit < origin.merit else origin


def _extrapolated(objective: Objective, point: Point, trend: Array) -> Point:
    """Further along a path's trend, short of kinks and bounds, by as much as a parabola finds best."""
    x, small = point.x, objective.small
    is_barred = (small.l1 > 0) & ((x + trend - small.kink) * (x - small.kink) <= 0)
    direction = objective.inside(np.where(is_barred, small.kink, x + trend)) - x
    moves = objective.moves(direction)

    def at(length: float) -> Point:
        return objective.along(point, objective.inside(x + length * direction), moves, length)

    half, whole = at(0.5), at(1.0)
    bend = whole.merit - 2 * half.merit + point.merit
    length = 0.5 - (whole.merit - point.merit) / (4 * bend) if bend > 0 else 0.0
    last = (at(length), length) if 0 < length < 1 else (whole, 1.0)
    best, length = min((point, 0.0), (half, 0.5), last, key=lambda pair: pair[0].merit)
    objective.advance(point, best, moves, length)
    return best
