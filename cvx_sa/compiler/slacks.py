"""Variables with an entry for each row, which their own row's constraints determine.

A slack is set equal to an affine expression, or else pressed against its bounds: everything but those
bounds is better off the smaller it is (side 1), or the larger (side −1). Either way it is replaced.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from cvxpy.atoms.affine.binary_operators import DivExpression, MulExpression, multiply
from cvxpy.atoms.affine.unary_operators import NegExpression
from cvxpy.constraints import Equality, ExpCone, Inequality, NonNeg, NonPos, Zero

from cvx_sa.compiler import compositions as compose
from cvx_sa.compiler.affine import Affine
from cvx_sa.compiler.errors import Keep, NoRule
from cvx_sa.compiler.functions import OFFSET, Mark, Product, RowFunction, Score
from cvx_sa.compiler.indices import Index, narrowed
from cvx_sa.compiler.polynomial import ONE
from cvx_sa.compiler.trees import VARIABLE, Trees, operands
from cvx_sa.losses.exponential import Exponential
from cvx_sa.losses.logarithm import NegativeLog
from cvx_sa.losses.perspective import Perspective

if TYPE_CHECKING:
    from cvx_sa.compiler.walk import Walk

EQUALITIES = (Equality, Zero)
INEQUALITIES = (Inequality, NonPos, NonNeg)
EVEN_ATOMS = ("abs", "norm1", "norm_inf", "quad_over_lin", "HuberAtom", "huber")
EVEN = 2  # a trend: rising in the absolute value. The others are 1, −1 and, for neither, 0.
OWN = "the slack"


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


class Finder:
    def __init__(self, objective: Any, sign: float, constraints: Sequence[Any], trees: Trees):
        self._objective, self._sign, self._constraints, self._trees = objective, int(sign), constraints, trees

    def find(self, candidates: Sequence[Any]) -> dict[int, Slack]:
        self._uses: dict[int, list[Any]] = defaultdict(list)
        for constraint in self._constraints if candidates else ():
            for variable in constraint.variables():
                self._uses[variable.id].append(constraint)
        free = {v.id: v for v in candidates if self._is_tied(v) and not self._is_coefficient(v)}
        found: dict[int, Slack] = {}
        taken: set[int] = set()
        for variable in free.values():
            if variable.id not in found:
                for slack in self._set(variable, free, found, taken) or filter(
                    None, [self._pressed(variable)]
                ):
                    found[slack.variable.id] = slack
                    taken |= {constraint.id for constraint in slack.constraints}
        return found

    def trends(self, expr: Any, variable: Any) -> set[int]:
        if expr is variable:
            return {1}
        if isinstance(expr, INEQUALITIES + EQUALITIES):
            excess, sign = excess_of(expr)
            return {int(sign) * trend for trend in self.trends(excess, variable)}
        found = set() if operands(expr) or all(v is not variable for v in expr.variables()) else {0}
        for place, arg in enumerate(operands(expr)):
            if self._trees.holds(arg, VARIABLE) and (below := self.trends(arg, variable)):
                if place == 0 and _is_even(expr) and self._is_multiple(arg, variable):
                    found.add(EVEN)
                else:
                    found |= {self._direction(expr, place) * trend for trend in below}
        return found

    def _direction(self, node: Any, place: int) -> int:
        if isinstance(node, ExpCone):
            return (1, 0, -1)[place]
        if _mixes(node, place) or not hasattr(node, "is_incr"):
            return 0
        return 1 if node.is_incr(place) else -1 if node.is_decr(place) else 0

    def _is_tied(self, variable: Any) -> bool:
        return any(
            _is_rowwise(each, variable) and len(each.variables()) > 1 for each in self._uses[variable.id]
        )

    def _is_coefficient(self, variable: Any) -> bool:
        def is_mixed(node: Any) -> bool:
            return any(
                (_mixes(node, place) and any(v is variable for v in arg.variables())) or is_mixed(arg)
                for place, arg in enumerate(operands(node))
                if self._trees.holds(arg, VARIABLE)
            )

        return any(map(is_mixed, [self._objective, *self._uses[variable.id]]))

    def _is_multiple(self, expr: Any, variable: Any) -> bool:
        if isinstance(expr, multiply):
            return self._is_multiple(self._trees.factors(expr)[1], variable)
        if isinstance(expr, NegExpression | DivExpression) or compose.kind(expr) == "reshape":
            return self._is_multiple(expr.args[0], variable)
        return expr is variable

    def _set(
        self, variable: Any, free: dict[int, Any], found: dict[int, Slack], taken: set[int]
    ) -> list[Slack]:
        for equality in self._uses[variable.id]:
            if (
                not isinstance(equality, EQUALITIES)
                or equality.id in taken
                or not _is_rowwise(equality, variable)
            ):
                continue
            if 2 * sum(v.size for v in equality.variables() if v.id not in free) > variable.size:
                continue
            others = [
                v for v in equality.variables() if v.id in free.keys() - found.keys() and v is not variable
            ]
            slack = Slack(variable, 0, (equality,), tuple(variable.domain))
            if len(others) == 1 and self.trends(equality, variable) | self.trends(equality, others[0]) == {
                1,
                -1,
            }:
                first, second = (self._pressed(each, equality) for each in (variable, others[0]))
                if first and second and first.side == second.side:
                    pair = Slack(variable, 0, (equality,), first.implied)
                    partner = Slack(variable, first.side, (*first.constraints, equality), ())
                    return [pair, Slack(others[0], second.side, second.constraints, second.implied, partner)]
            return [slack]
        return []

    def _pressed(self, variable: Any, ignored: Any = None) -> Slack | None:
        implied = list(variable.domain)
        uses = {self._sign * trend for trend in self.trends(self._objective, variable)}
        rowwise = []
        for constraint in [*self._uses[variable.id], *implied]:
            if constraint is not ignored:
                trends = {0} if isinstance(constraint, EQUALITIES) else self.trends(constraint, variable)
                if _is_rowwise(constraint, variable) and trends in ({1}, {-1}):
                    rowwise.append((constraint, trends))
                else:
                    uses |= trends
        side = 1 if uses <= {1, EVEN} else -1 if uses == {-1} else 0
        bounds = [constraint for constraint, trends in rowwise if trends == {-side}]
        if not (uses and bounds):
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
            return self._trees.is_constant(floor) and floor.is_nonneg() and self._is_multiple(above, variable)
        return isinstance(bound, NonNeg) and self._is_multiple(bound.args[0], variable)


class Slacks:
    """Reads the slacks of one compilation."""

    def __init__(self, walk: "Walk", found: dict[int, Slack]):
        self.walk, self.found = walk, found
        self._bound: dict[int, tuple[Index, RowFunction]] = {}
        partners = [slack.partner for slack in found.values() if slack.partner]
        self.defining = {
            constraint.id for slack in [*found.values(), *partners] for constraint in slack.constraints
        }
        self.sides = {slack.variable.id: slack.side for slack in [*found.values(), *partners] if slack.side}

    def at(self, variable: Any, index: Index) -> RowFunction | None:
        if variable.id in self._bound:
            if self._bound[variable.id][0] != index:
                raise NoRule()
            return self._bound[variable.id][1]
        slack = self.found.get(variable.id)
        if slack is None:
            return None
        try:
            bounds = [
                self._solved(constraint, variable, slack.side, index) for constraint in slack.constraints
            ]
            if partner := slack.partner:
                *own, equality = partner.constraints
                for constraint in own:
                    with self._binding(
                        partner.variable, index, self._solved(constraint, partner.variable, slack.side, index)
                    ):
                        bounds.append(self._solved(equality, variable, 0, index))
            return compose.minimum(bounds) if slack.side < 0 else compose.maximum(bounds)
        except NoRule:
            raise Keep(variable.id) from None

    def excess(self, constraint: Any, index: Index) -> RowFunction:
        """A constraint's entries as a function that is at most zero, marked for its dual."""
        expr, sign = excess_of(constraint)
        return self.walk.reader.at(expr, index) * sign + _mark(constraint, index)

    def _solved(self, constraint: Any, variable: Any, side: int, index: Index) -> RowFunction:
        """The value of the variable at which the constraint is tight."""
        own = OWN, variable.id
        with self._binding(variable, index, RowFunction(Score({own: ONE}))):
            is_cone = isinstance(constraint, ExpCone)
            excess = self._cone(constraint, side, index) if is_cone else self.excess(constraint, index)
        slope = excess.linear[own].number if own in excess.linear else None
        if not slope or slope * side > 0 or any(own in score for score in excess.scores()[1:]):
            raise NoRule()
        return (excess - RowFunction(Score({own: ONE}) * slope)) * (-1 / slope)

    def _cone(self, cone: Any, side: int, index: Index) -> RowFunction:
        """y·exp(x / y) − z, or for a slack in x, x − y·log(z / y)."""
        x, y, z = (self.walk.reader.at(arg, narrowed(index, arg.shape)).affine("a cone") for arg in cone.args)
        if compose.is_fixed(y) and (y.offset.number or 0) > 0:
            ratio = y.offset.reciprocal()
            loss, score, rest = (Exponential(), x, z * -1.0) if side > 0 else (NegativeLog(), z, x)
            return RowFunction.of(loss, score * ratio) * y.offset + RowFunction(rest) + _mark(cone, index)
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


def _is_rowwise(constraint: Any, variable: Any) -> bool:
    if isinstance(constraint, ExpCone):
        return bool(constraint.args[0].shape == variable.shape)
    return isinstance(constraint, INEQUALITIES + EQUALITIES) and constraint.shape == variable.shape


def _is_even(atom: Any) -> bool:
    name = compose.kind(atom)
    return (
        name in EVEN_ATOMS
        or (name == "Pnorm" and atom.p > 1)
        or (name == "Power" and atom.p_used in (2, 4, 8))
    )


def _mixes(node: Any, place: int) -> bool:
    """Whether a matrix multiplies this operand. Its signs would take a scan."""
    is_product = isinstance(node, MulExpression) and not isinstance(node, multiply)
    return is_product and sum(length > 1 for length in node.args[1 - place].shape) > 1
