"""Finds the variables with an entry for each row that their own row's constraints determine.

A slack is set equal to an affine expression, or else pressed against its bounds: everything but those
bounds is better off the smaller it is (side 1), or the larger (side −1).
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from cvxpy.atoms.affine.binary_operators import DivExpression, multiply
from cvxpy.atoms.affine.unary_operators import NegExpression
from cvxpy.constraints import Equality, ExpCone, Inequality, NonNeg, NonPos, Zero

from cvx_sa.compiler.trees import VARIABLE, Trees, is_even, is_matrix_product, kind, operands

EQUALITIES = (Equality, Zero)
INEQUALITIES = (Inequality, NonPos, NonNeg)
EVEN = 2  # a trend: rising in the absolute value. The others are 1, −1 and, for neither, 0.


@dataclass(frozen=True)
class Slack:
    variable: Any
    side: int  # 0 if an equality sets it
    constraints: tuple[Any, ...]  # that set it
    implied: tuple[Any, ...]  # its attributes, as constraints
    partner: "Slack | None" = None  # in p − n == r, n is pressed against p's bounds as well as its own


def excess_of(constraint: Any) -> tuple[Any, float]:
    """An expression and a sign, whose product is to be zero or at most zero."""
    return constraint.expr, -1.0 if isinstance(constraint, NonNeg) else 1.0


def trends(node: Any, variable: Any, trees: Trees) -> set[int]:
    """How an expression or a constraint's excess moves with a variable, along each path to it."""
    if node is variable:
        return {1}
    if isinstance(node, INEQUALITIES + EQUALITIES):
        excess, sign = excess_of(node)
        return {int(sign) * trend for trend in trends(excess, variable, trees)}
    found = {0} if not operands(node) and _has(node, variable) else set()
    for place, arg in enumerate(operands(node)):
        if trees.holds(arg, VARIABLE) and (below := trends(arg, variable, trees)):
            in_size = place == 0 and is_even(node) and _is_multiple(arg, variable, trees)
            found |= {EVEN} if in_size else {_direction(node, place) * trend for trend in below}
    return found


class Finder:
    def __init__(self, objective: Any, sign: float, constraints: Sequence[Any], trees: Trees):
        self._objective, self._sign, self._trees = objective, int(sign), trees
        self._uses: dict[int, list[Any]] = defaultdict(list)
        for constraint in constraints:
            for variable in constraint.variables():
                self._uses[variable.id].append(constraint)

    def is_candidate(self, variable: Any) -> bool:
        """Whether a constraint on each entry ties it to other variables, and no matrix multiplies it."""
        uses = self._uses[variable.id]
        is_tied = any(_is_rowwise(each, variable) and len(each.variables()) > 1 for each in uses)
        return is_tied and not any(self._is_mixed(root, variable) for root in [self._objective, *uses])

    def find(self, candidates: Sequence[Any]) -> dict[int, Slack]:
        found: dict[int, Slack] = {}
        for variable in candidates:
            if variable.id not in found:
                slacks = self._set(variable, candidates, found) or [self._pressed(variable)]
                found |= {slack.variable.id: slack for slack in slacks if slack}
        return found

    def _is_mixed(self, node: Any, variable: Any) -> bool:
        return any(
            _has(arg, variable) if _mixes(node, place) else self._is_mixed(arg, variable)
            for place, arg in enumerate(operands(node))
            if self._trees.holds(arg, VARIABLE)
        )

    def _set(self, variable: Any, candidates: Sequence[Any], found: dict[int, Slack]) -> list[Slack | None]:
        taken = {constraint.id for slack in found.values() for constraint in slack.constraints}
        free = {candidate.id for candidate in candidates}
        for equality in self._uses[variable.id]:
            if (
                not isinstance(equality, EQUALITIES)
                or equality.id in taken
                or not _is_rowwise(equality, variable)
            ):
                continue
            if 2 * sum(v.size for v in equality.variables() if v.id not in free) > variable.size:
                continue  # few rows of many unknowns are best kept as equations
            others = [v for v in equality.variables() if v.id in free - found.keys() and v is not variable]
            second = self._partnered(others[0], variable, equality) if len(others) == 1 else None
            implied = second.partner.implied if second and second.partner else tuple(variable.domain)
            return [Slack(variable, 0, (equality,), implied), second]
        return []

    def _partnered(self, variable: Any, partner: Any, equality: Any) -> Slack | None:
        """The variable as the second half of a split residual, with which the first rises and falls."""
        signs = [trends(equality, each, self._trees) for each in (variable, partner)]
        if signs not in ([{1}, {-1}], [{-1}, {1}]):
            return None
        own, other = self._pressed(variable, equality), self._pressed(partner, equality)
        if not (own and other and own.side == other.side):
            return None
        return replace(own, partner=replace(other, constraints=(*other.constraints, equality)))

    def _pressed(self, variable: Any, ignored: Any = None) -> Slack | None:
        implied = list(variable.domain)
        uses = {self._sign * trend for trend in trends(self._objective, variable, self._trees)}
        rowwise = []
        for constraint in [*self._uses[variable.id], *implied]:
            if constraint is not ignored:
                own = {0} if isinstance(constraint, EQUALITIES) else trends(constraint, variable, self._trees)
                if _is_rowwise(constraint, variable) and own in ({1}, {-1}):
                    rowwise.append((constraint, own))
                else:
                    uses |= own
        side = 1 if uses <= {1, EVEN} else -1 if uses == {-1} else 0
        bounds = [constraint for constraint, own in rowwise if own == {-side}]
        if not bounds or not (uses or ignored is not None):
            return None
        if EVEN in uses and not any(self._is_floor(bound, variable) for bound in bounds):
            if uses != {EVEN} or len(bounds) < len(rowwise) or ignored is not None:
                return None
            implied.append(variable >= 0)  # nothing gains from a negative value
            bounds.append(implied[-1])
        return Slack(variable, side, tuple(bounds), tuple(implied))

    def _is_floor(self, bound: Any, variable: Any) -> bool:
        """Whether a lower bound keeps the variable at zero or above."""
        if isinstance(bound, Inequality):
            floor, above = bound.args
            is_nonneg = self._trees.is_constant(floor) and floor.is_nonneg()
            return bool(is_nonneg) and _is_multiple(above, variable, self._trees)
        return isinstance(bound, NonNeg) and _is_multiple(bound.args[0], variable, self._trees)


def _has(node: Any, variable: Any) -> bool:
    return any(each is variable for each in node.variables())


def _direction(node: Any, place: int) -> int:
    if isinstance(node, ExpCone):
        return (1, 0, -1)[place]
    if _mixes(node, place) or not hasattr(node, "is_incr"):
        return 0
    if kind(node) == "Power" and node.p_used > 1 and not node.args[0].is_nonneg():
        return 0  # its domain would be one more bound
    return 1 if node.is_incr(place) else -1 if node.is_decr(place) else 0


def _is_multiple(expr: Any, variable: Any, trees: Trees) -> bool:
    if isinstance(expr, multiply):
        return _is_multiple(trees.factors(expr)[1], variable, trees)
    if isinstance(expr, NegExpression | DivExpression) or kind(expr) == "reshape":
        return _is_multiple(expr.args[0], variable, trees)
    return expr is variable


def _is_rowwise(constraint: Any, variable: Any) -> bool:
    if isinstance(constraint, ExpCone):
        return bool(constraint.args[0].shape == variable.shape)
    return isinstance(constraint, INEQUALITIES + EQUALITIES) and constraint.shape == variable.shape


def _mixes(node: Any, place: int) -> bool:
    """Whether a matrix multiplies this operand. Its signs would take a scan."""
    return is_matrix_product(node) and sum(length > 1 for length in node.args[1 - place].shape) > 1
