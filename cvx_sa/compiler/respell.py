"""Rewrites of the CVXPY tree, made once: Python loops over rows become vector expressions."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import cvxpy as cp
import numpy as np
import scipy.sparse as sp
from cvxpy.atoms.affine.add_expr import AddExpression
from cvxpy.atoms.affine.binary_operators import DivExpression, MulExpression, multiply
from cvxpy.atoms.affine.index import index as Slice
from cvxpy.atoms.affine.unary_operators import NegExpression
from cvxpy.atoms.axis_atom import AxisAtom
from cvxpy.atoms.elementwise.elementwise import Elementwise
from cvxpy.constraints import SOC, Equality, Inequality

from cvx_sa.compiler.errors import NoRule
from cvx_sa.compiler.indices import STACKING
from cvx_sa.compiler.trees import EXPECTATION, NOISY, Trees, kind, operands, with_operands

LOOP = 16  # this many scalars of one form are stacked
LONG_SUM = 32
LONG_CONE = 1000  # a second-order cone of this size is read as a norm over rows


@dataclass
class Respelled:
    objective: Any
    constraints: list[Any] = field(default_factory=list)
    loops: dict[int, list[Any]] = field(default_factory=dict)  # the scalar constraints behind a stacked one
    cones: dict[int, Any] = field(default_factory=dict)  # the cone behind a bound on a norm


def respell(problem: Any, trees: Trees) -> Respelled:
    done: dict[int, Any] = {}

    def rewritten(node: Any) -> Any:
        if id(node) not in done:
            done[id(node)] = node if trees.is_constant(node) else rewrite(node)
        return done[id(node)]

    def rewrite(node: Any) -> Any:
        args = operands(node)
        if (
            len(args) >= LOOP
            and all(arg.size == 1 for arg in args)
            and not trees.holds(node, EXPECTATION | NOISY)
        ):
            if isinstance(node, AddExpression):
                loops, rest = _loops(args, args)
                whole = AddExpression([*(cp.sum(vector) for _, vector in loops), *map(rewritten, rest)])
                return whole if whole.shape == node.shape else cp.reshape(whole, node.shape, order="F")
            if (
                isinstance(node, STACKING)
                and len(loops := _loops(args, args)[0]) == 1
                and len(loops[0][0]) == len(args)
            ):
                return cp.reshape(loops[0][1], node.shape, order="F")
        if kind(node) == "Power" and node.p_used == 2 and kind(args[0]) == "Pnorm" and args[0].p == 2:
            return cp.sum_squares(rewritten(args[0].args[0]), axis=args[0].axis, keepdims=args[0].keepdims)
        return with_operands(node, list(map(rewritten, args)))

    found = Respelled(rewritten(problem.objective.expr))
    constraints = list({constraint.id: constraint for constraint in problem.constraints}.values())
    for relation in (Inequality, Equality) if len(constraints) >= LOOP else ():
        scalars = [
            c for c in constraints if type(c) is relation and c.size == 1 and not trees.holds(c, EXPECTATION)
        ]
        for members, vector in _loops(scalars, [constraint.expr for constraint in scalars])[0]:
            found.constraints.append(vector <= 0 if relation is Inequality else vector == 0)
            found.loops[found.constraints[-1].id] = members
    stacked = {member.id for members in found.loops.values() for member in members}
    for constraint in constraints:
        left, *right = constraint.args
        if isinstance(constraint, SOC) and left.size == 1 and right[0].size >= LONG_CONE:
            found.constraints.append(cp.norm(right[0].flatten("F"), 2) <= left)
            found.cones[found.constraints[-1].id] = constraint
        elif constraint.id in stacked:
            continue
        elif type(constraint) is Inequality and _is_risk_bound(left, right[0]):
            # Where it binds, the sum is 1, so the two have the same dual.
            shares = cp.exp(rewritten(left.args[0]) - right[0])
            found.constraints.append(Inequality(cp.sum(shares), cp.Constant(1.0), constraint.id))
        else:
            found.constraints.append(rewritten(constraint))
    return found


def _is_risk_bound(left: Any, right: Any) -> bool:
    """log_sum_exp(f) <= c over rows, where exp(f) may be a loss although f is not affine."""
    if kind(left) != "log_sum_exp" or left.shape or right.shape or not right.is_constant():
        return False
    return bool(left.args[0].size >= LONG_SUM and not left.args[0].is_affine())


def _loops(members: Sequence[Any], scalars: Sequence[Any]) -> tuple[list[tuple[list[Any], Any]], list[Any]]:
    """Groups of members whose scalars stack into one vector, and the members left over."""
    groups = defaultdict(list)
    for member, scalar in zip(members, scalars, strict=True):
        groups[_form(scalar)].append((member, scalar))
    loops, rest = [], []
    for group in groups.values():
        own, nodes = map(list, zip(*group, strict=True))
        try:
            vector = _stack(nodes) if len(group) >= LOOP else None
        except NoRule:
            vector = None
        # Constants of mixed signs can hide from DCP what each scalar showed.
        if vector is None or not (
            vector.is_affine() or (vector.is_dcp() and not all(n.is_affine() for n in nodes))
        ):
            rest += own
        else:
            loops.append((own, vector))
    return loops, rest


def _form(node: Any) -> Any:
    """Equal for trees that differ only in their constants' values and their slices' places."""
    if type(node) is cp.Constant:
        return node.shape, sp.issparse(node.value)
    if not operands(node):
        return id(node)
    if isinstance(node, Slice):
        return node.shape, id(node.args[0])
    settings = (
        each.name() if isinstance(each, cp.Expression) else repr(each) for each in node.get_data() or ()
    )
    return type(node), node.shape, tuple(settings), tuple(map(_form, node.args))


def _stack(nodes: list[Any]) -> Any:
    """The scalars as a vector, or the vectors as a matrix's rows. None if they are all the same."""
    first, count = nodes[0], len(nodes)
    if all(node is first for node in nodes):
        return None
    shape = (count,) if first.size == 1 else (count, first.size)
    if type(first) is cp.Constant and sp.issparse(first.value) and first.size == max(first.shape) > 1:
        return cp.Constant(sp.vstack([node.value.reshape(1, -1) for node in nodes]))
    if type(first) is cp.Constant and not sp.issparse(first.value):
        values = np.array([node.value for node in nodes])
        return None if (values == values[0]).all() else cp.Constant(_as_vectors(first, values).reshape(shape))
    if isinstance(first, Slice):
        whole = first.args[0]
        entries = np.arange(whole.size).reshape(whole.shape, order="F")
        places = np.array([entries[node._orig_key] for node in nodes])
        if (places == places[0]).all():
            return None
        places = _as_vectors(first, places).reshape(shape)
        is_whole = places.shape == whole.shape and (places == entries).all()
        return whole if is_whole else whole[np.unravel_index(places, whole.shape, order="F")]
    if not operands(first):
        raise NoRule()
    if (
        kind(first) == "Sum"
        and first.size == 1
        and isinstance(first.args[0], multiply)
        and first.args[0].size > 1
    ):
        return _products([node.args[0] for node in nodes], shape)
    if isinstance(first, MulExpression) and not isinstance(first, multiply):
        return _products(nodes, shape)
    args = [_stack([node.args[place] for node in nodes]) for place in range(len(first.args))]
    if all(arg is None for arg in args):
        return None
    _as_vectors(first, None)
    if isinstance(first, Elementwise | AddExpression | NegExpression | multiply | DivExpression):
        return first.copy([_spread(arg, own, shape) for arg, own in zip(args, first.args, strict=True)])
    if kind(first) in ("reshape", "transpose", "conj", "Promote") or (
        kind(first) == "Sum" and first.args[0].size == first.size
    ):
        return _spread(args[0], first, shape)
    if isinstance(first, AxisAtom) and first.size == 1 and all(arg is None for arg in args[1:]):
        return _reduced(first, args[0] if args[0].ndim == 2 else args[0][:, None])
    raise NoRule()


def _as_vectors(node: Any, values: Any) -> Any:
    if node.size != max(node.shape, default=1):
        raise NoRule()
    return values


def _spread(stacked: Any, own: Any, shape: tuple[int, ...]) -> Any:
    """A stacked operand, or the shared one that stands for it, in the given shape."""
    if stacked is None:
        return cp.promote(cp.sum(own), shape) if own.size == 1 else cp.broadcast_to(own.flatten("F"), shape)
    return stacked if stacked.shape == shape else cp.broadcast_to(stacked[:, None], shape)


def _products(nodes: list[Any], shape: tuple[int, ...]) -> Any:
    left, right = (_stack([node.args[place] for node in nodes]) for place in (0, 1))
    if left is None and right is None:
        return None
    if left is not None and right is not None:
        raise NoRule()
    rows, shared = (left, nodes[0].args[1]) if right is None else (right, nodes[0].args[0].T)
    rows = rows if rows.ndim == 2 else rows[:, None]
    if shared.size != rows.shape[1] * (shape[1:] or (1,))[0]:
        raise NoRule()
    wanted = (rows.shape[1], *shape[1:])
    return rows @ (shared if shared.shape == wanted else cp.reshape(shared, wanted, order="F"))


def _reduced(atom: Any, rows: Any) -> Any:
    if kind(atom) in ("Sum", "max", "min", "norm1", "norm_inf", "log_sum_exp", "quad_over_lin"):
        return type(atom)(rows, *atom.args[1:], axis=1)
    if kind(atom) == "Pnorm" and atom.p == 2:
        return cp.norm(rows, 2, axis=1)
    raise NoRule()
