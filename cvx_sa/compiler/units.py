"""Squares and powers under a limit, rewritten in the units that the limit gives them.

CVXPY's cone for a power holds the constant 1. Beside that, a limit such as a variance of 1e-8 would be lost
in the tolerance. So f(a) becomes uᵖ·f(a/u), for the u that brings the most that it can be to 1.
"""

from functools import cache
from typing import Any

import cvxpy as cp
import numpy as np
from cvxpy.atoms.affine.add_expr import AddExpression
from cvxpy.atoms.affine.binary_operators import DivExpression, multiply
from cvxpy.constraints import Inequality

from cvx_sa.arrays import Array, dense
from cvx_sa.compiler.small import bounds_of
from cvx_sa.compiler.trees import kind, with_operands
from cvx_sa.compiler.walk import Walk


def in_own_units(constraints: list[Any], walk: Walk) -> list[Any]:
    bounds = cache(lambda size: bounds_of(walk.small.limits, size))

    def room(limit: Any) -> Array:
        if limit.is_constant():
            return dense(limit.value)
        e = walk.affine(limit)
        lower, upper = (each[e.columns] for each in bounds(walk.small.size))
        ends = np.where(e.values > 0, upper, np.where(e.values < 0, lower, 0))
        most = np.bincount(e.rows, e.values * ends, e.size) + e.constant
        return np.where(most < 1, most, np.inf).reshape(limit.shape, order="F")  # a large bound may be idle

    def rewritten(constraint: Any) -> Any:
        if type(constraint) is not Inequality or not constraint.args[1].is_affine():
            return constraint
        left, right = constraint.args
        return with_operands(constraint, [_rescaled(left, room(right)), right])

    return list(map(rewritten, constraints))


def _rescaled(expr: Any, room: Array) -> Any:
    """For an expression that is at most `room`."""
    if expr.is_affine():
        return expr
    name, args = kind(expr), expr.args
    if isinstance(expr, AddExpression):
        room = room - sum(dense(arg.value) for arg in args if arg.is_constant())
    if not np.all((room > 0) & (room < np.inf)):
        return expr
    room = room if np.shape(room) == expr.shape else np.max(room)
    if isinstance(expr, AddExpression) or name in ("Sum", "max", "maximum", "Promote", "reshape"):
        if not all(arg.is_nonneg() or arg.is_constant() for arg in args):
            return expr
        return with_operands(expr, [_rescaled(arg, room) for arg in args])
    if isinstance(expr, multiply | DivExpression):
        factor = dense(args[0].value if args[0].is_constant() else args[1].value)
        with np.errstate(divide="ignore"):
            room = room * factor if isinstance(expr, DivExpression) else room / factor
        return with_operands(expr, [_rescaled(arg, room) for arg in args])
    if name in ("huber", "HuberAtom") and (limit := float(expr.M.value)):
        unit = min(np.sqrt(room.max()), limit)
        return unit**2 * cp.huber(args[0] / unit, limit / unit)
    if name == "Power" and (expr.p_used or 0) > 1:
        return cp.multiply(room, expr.copy([args[0] / room ** (1 / float(expr.p_used))]))
    if name in ("quad_over_lin", "QuadForm") and args[1].is_constant():
        # CVXPY takes a form's size out of its cone, and leaves a denominator in.
        square = room.max() / (abs(args[1].value).max() or 1.0)
        return square * expr.copy([args[0] / np.sqrt(square), args[1]])
    return expr
