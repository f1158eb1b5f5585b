"""Replaces each slack by the function of its row that its constraints make it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
from cvxpy.constraints import ExpCone

from cvx_sa.compiler import compositions as compose
from cvx_sa.compiler.affine import Affine
from cvx_sa.compiler.errors import Keep, NoRule
from cvx_sa.compiler.functions import OFFSET, Mark, Product, RowFunction, Score, has_domain
from cvx_sa.compiler.indices import Index
from cvx_sa.compiler.polynomial import ONE
from cvx_sa.compiler.slacks import Slack, excess_of, trends
from cvx_sa.losses.exponential import Exponential
from cvx_sa.losses.logarithm import NegativeLog
from cvx_sa.losses.perspective import Perspective

if TYPE_CHECKING:
    from cvx_sa.compiler.walk import Walk


class Substitution:
    def __init__(self, walk: "Walk", found: dict[int, Slack]):
        self.walk, self.found = walk, found
        self._bound: dict[int, tuple[Index, RowFunction]] = {}
        slacks = [*found.values(), *(slack.partner for slack in found.values() if slack.partner)]
        self.defining = {constraint.id for slack in slacks for constraint in slack.constraints}
        self._pressed = {slack.variable.id: slack for slack in slacks if slack.side}

    def within(self, node: Any) -> list[int]:
        return (
            [variable.id for variable in node.variables() if variable.id in self.found] if self.found else []
        )

    def sense(self, expr: Any) -> float:
        """Whether an affine expression becomes convex (1) or concave (−1), or stays affine (0)."""
        for slack in filter(None, map(self._pressed.get, self.within(expr))):
            return float(slack.side * np.sign(max(trends(expr, slack.variable, self.walk.trees))))
        return 0.0

    def require_acyclic(self, shared: Any) -> None:
        """A scalar in a slack's bound must not lead back to that slack, as in u >= r − mean(u)."""
        inside = self.within(shared) if self._bound else []
        if inside and (self._bound.keys() & inside or not self.walk.is_affine(shared)):
            raise Keep(inside[0])

    def at(self, variable: Any, index: Index) -> RowFunction | None:
        if variable.id in self._bound:
            if self._bound[variable.id][0] != index:
                raise NoRule()
            return self._bound[variable.id][1]
        slack = self.found.get(variable.id)
        if slack is None:
            return None
        try:
            bounds = [self._solved(each, variable, slack.side, index) for each in slack.constraints]
            if partner := slack.partner:
                *own, equality = partner.constraints
                for limit in [self._solved(each, partner.variable, partner.side, index) for each in own]:
                    with self._binding(partner.variable, index, limit):
                        bounds.append(self._solved(equality, variable, 0, index))
            is_whole = all(
                isinstance(entry, int) or entry == range(n)
                for entry, n in zip(index, variable.shape, strict=True)
            )
            if not is_whole and any(has_domain(each.loss) for bound in bounds for each in bound.summands):
                raise NoRule()  # the other rows' domains would be lost
            return compose.minimum(bounds) if slack.side < 0 else compose.maximum(bounds)
        except NoRule:
            raise Keep(variable.id) from None

    def excess(self, constraint: Any, index: Index) -> RowFunction:
        """A constraint's entries as a function that is at most zero, marked for its dual."""
        expr, sign = excess_of(constraint)
        return self.walk.reader.at(expr, index) * sign + _mark(constraint, index)

    def _solved(self, constraint: Any, variable: Any, side: int, index: Index) -> RowFunction:
        """The value of the variable at which the constraint is tight."""
        own = RowFunction(Score({variable.id: ONE}))
        with self._binding(variable, index, own):
            is_cone = isinstance(constraint, ExpCone)
            excess = self._cone(constraint, side, index) if is_cone else self.excess(constraint, index)
        slope = excess.linear[variable.id].number if variable.id in excess.linear else None
        if not slope or slope * side > 0 or any(variable.id in score for score in excess.scores()[1:]):
            raise NoRule()
        return (excess - own * slope) * (-1 / slope)

    def _cone(self, cone: Any, side: int, index: Index) -> RowFunction:
        """y·exp(x / y) − z, or for a slack in x, x − y·log(z / y)."""
        x, y, z = (self.walk.reader.at(arg, index).affine("a cone") for arg in cone.args)
        if compose.is_fixed(y) and (y.offset.number or 0) > 0:
            loss, score, rest = (Exponential(), x, z * -1.0) if side > 0 else (NegativeLog(), z, x)
            scaled = RowFunction.of(loss, score * y.offset.reciprocal()) * y.offset
            return scaled + RowFunction(rest) + _mark(cone, index)
        if side < 0 or compose.is_fixed(y):
            raise NoRule()
        scale = Score.shared(self.walk.small.positive(_scalar(y)))
        return RowFunction.of(Perspective(Exponential()), x, scale) - RowFunction(z) + _mark(cone, index)

    @contextmanager
    def _binding(self, variable: Any, index: Index, function: RowFunction) -> Iterator[None]:
        before = self._bound
        self._bound = before | {variable.id: (index, function)}
        try:
            yield
        finally:
            self._bound = before


def _mark(constraint: Any, index: Index) -> RowFunction:
    return RowFunction(Score({Mark(constraint.id, index): ONE}))


def _scalar(score: Score) -> Affine:
    """A score that is the same in every row."""
    parts = []
    for key, coefficient in score.items():
        is_shared = isinstance(key, Product) and key.data is None and isinstance(key.theta, Affine)
        if coefficient.number is None or not (is_shared or key == OFFSET):
            raise NoRule()
        parts.append((key.theta if is_shared else Affine.fixed(1.0)) * coefficient.number)
    return Affine.sum(parts)
