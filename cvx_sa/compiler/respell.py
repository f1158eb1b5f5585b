"""Rewrites of the CVXPY tree, made once, that let the rules for rows read more spellings."""

from dataclasses import dataclass, field
from typing import Any

import cvxpy as cp
from cvxpy.atoms.affine.add_expr import AddExpression
from cvxpy.atoms.affine.index import index as Slice
from cvxpy.atoms.affine.index import special_index
from cvxpy.constraints import SOC, Equality, Inequality

from cvx_sa.compiler.indices import STACKING
from cvx_sa.compiler.loops import LOOP, find_loops
from cvx_sa.compiler.trees import (
    DOMAIN,
    EXPECTATION,
    FEW_ROWS,
    FIELD,
    NOISY,
    Trees,
    is_even,
    kind,
    limits_domain,
    operands,
    with_operands,
)

LONG = 1000  # rows
SMOOTH = ("exp", "logistic", "Power", "huber", "HuberAtom", "log", "log1p")


@dataclass
class Respelled:
    objective: Any
    constraints: list[Any] = field(default_factory=list)
    loops: dict[int, list[Any]] = field(default_factory=dict)  # the scalar constraints behind a stacked one
    cones: dict[int, Any] = field(default_factory=dict)  # the cone behind a bound on a norm


def respell(problem: Any, trees: Trees) -> Respelled:
    roots = [problem.objective.expr, *problem.constraints]
    rewritten = _Rewriter(trees, has_long_sums=max(map(trees.longest, roots)) >= FEW_ROWS)
    found = Respelled(rewritten(problem.objective.expr))
    constraints = list({constraint.id: constraint for constraint in problem.constraints}.values())
    for relation in (Inequality, Equality) if len(constraints) >= LOOP else ():
        scalars = [
            c for c in constraints if type(c) is relation and c.size == 1 and not trees.holds(c, EXPECTATION)
        ]
        for members, vector in find_loops(scalars, [constraint.expr for constraint in scalars])[0]:
            found.constraints.append(vector <= 0 if relation is Inequality else vector == 0)
            found.loops[found.constraints[-1].id] = members
    stacked = {member.id for members in found.loops.values() for member in members}
    for constraint in (each for each in constraints if each.id not in stacked):
        left, *right = constraint.args
        if isinstance(constraint, SOC) and left.size == 1 and right[0].size >= LONG:
            found.constraints.append(cp.norm(right[0].flatten("F"), 2) <= left)
            found.cones[found.constraints[-1].id] = constraint
        elif type(constraint) is Inequality and _is_risk_bound(left, right[0]):
            # Where it binds, the sum is 1, so the two have the same dual.
            shares = cp.exp(rewritten(left.args[0]) - right[0])
            found.constraints.append(Inequality(cp.sum(shares), cp.Constant(1.0), constraint.id))
        else:
            found.constraints.append(rewritten(constraint))
    found.constraints += _indexed_domains(roots, trees)
    return found


class _Rewriter:
    """A node that two branches share stays shared."""

    def __init__(self, trees: Trees, has_long_sums: bool):
        self._trees, self._has_long_sums = trees, has_long_sums
        self._done: dict[int, Any] = {}

    def __call__(self, node: Any) -> Any:
        if id(node) not in self._done:
            self._done[id(node)] = node if self._trees.is_constant(node) else self._rewrite(node)
        return self._done[id(node)]

    def _rewrite(self, node: Any) -> Any:
        args = operands(node)
        is_loop = len(args) >= LOOP and all(arg.size == 1 for arg in args)
        if is_loop and not self._trees.holds(node, EXPECTATION | NOISY):
            loops, rest = find_loops(args, args)
            if isinstance(node, AddExpression):
                whole = AddExpression([*(cp.sum(vector) for _, vector in loops), *map(self, rest)])
                return whole if whole.shape == node.shape else cp.reshape(whole, node.shape, order="F")
            if isinstance(node, STACKING) and len(loops) == 1 and not rest:
                return cp.reshape(loops[0][1], node.shape, order="F")
        if kind(node) == "Power" and node.p_used == 2 and kind(args[0]) == "Pnorm" and args[0].p == 2:
            return cp.sum_squares(self(args[0].args[0]), axis=args[0].axis, keepdims=args[0].keepdims)
        node = with_operands(node, list(map(self, args)))
        if self._has_long_sums and kind(node) == "Power" and node.size < FEW_ROWS:
            return _by_power_cone(node)
        return _loss_of_extreme(node) if kind(node) in ("max", "min") else node


def _by_power_cone(power: Any) -> Any:
    """A long sum is far from 1, where CVXPY's chain of second-order cones loses all accuracy."""
    if power.p_used in (None, 2):  # a square takes a single cone
        return power
    exact = cp.power(power.args[0], float(power.p_used), approx=False)
    return exact if is_even(exact) == is_even(power) and exact.is_dcp() else power


def _loss_of_extreme(extreme: Any) -> Any:
    """The worst row of a monotone or even loss is the one with the most extreme score."""
    loss = extreme.args[0]
    if kind(loss) not in SMOOTH or loss.size < FEW_ROWS * extreme.size:
        return extreme
    same, opposite = (cp.max, cp.min) if kind(extreme) == "max" else (cp.min, cp.max)
    score, axes = loss.args[0], {"axis": extreme.axis, "keepdims": extreme.keepdims}
    if is_even(loss) and cp.abs(score).is_dcp():
        return loss.copy([same(cp.abs(score), **axes)])
    if kind(loss) == "Power" and loss.p_used > 1 and not score.is_nonneg():
        return extreme  # the other rows' domains would be lost
    return loss.copy([(same if loss.is_incr(0) else opposite)(score, **axes)])


def _is_risk_bound(left: Any, right: Any) -> bool:
    """log_sum_exp(f) <= c over rows, where exp(f) may be a loss although f is not affine."""
    if kind(left) != "log_sum_exp" or left.shape or right.shape or not right.is_constant():
        return False
    return bool(left.args[0].size >= FEW_ROWS and not left.args[0].is_affine())


def _indexed_domains(roots: list[Any], trees: Trees) -> list[Any]:
    """log(z)[rows] keeps all of z in the domain, but the rules for rows read only those that are picked."""
    domains, seen, waiting = [], set(), [(root, False) for root in roots]
    while waiting:
        node, is_indexed = waiting.pop()
        if not trees.holds(node, DOMAIN) or (id(node), is_indexed) in seen:
            continue
        seen.add((id(node), is_indexed))
        if is_indexed and limits_domain(node) and not trees.holds(node, FIELD):
            domains += [each for each in node._domain() if each.is_dcp() and not each.expr.is_nonpos()]
        waiting += [(arg, is_indexed or isinstance(node, Slice | special_index)) for arg in operands(node)]
    return domains
