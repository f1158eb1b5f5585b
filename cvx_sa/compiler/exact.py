"""The atoms of small linear, quadratic and norm-bounded parts, which need none of CVXPY's reductions."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import cvxpy as cp
import numpy as np
import scipy.sparse as sp
from cvxpy.atoms.affine.add_expr import AddExpression
from cvxpy.atoms.affine.binary_operators import DivExpression, MulExpression, multiply
from cvxpy.atoms.affine.promote import Promote
from cvxpy.atoms.affine.unary_operators import NegExpression
from cvxpy.atoms.affine.wraps import Wrap

from cvx_sa.arrays import Array, dense
from cvx_sa.compiler.affine import Affine
from cvx_sa.compiler.indices import REARRANGING
from cvx_sa.compiler.trees import EXPECTATION, Trees, kind

if TYPE_CHECKING:
    from cvx_sa.compiler.walk import Walk

Weight = Array | float  # one for all entries, or one for each in Fortran order

PENALTIES = ("abs", "norm1", "square", "quad_over_lin", "QuadForm")


def attribute_limits(variable: Any, unknowns: Affine, trees: Trees) -> Iterator[Affine]:
    """Expressions that a variable's attributes keep at most zero."""
    attributes = variable.attributes
    if attributes["nonneg"] or attributes["pos"]:
        yield unknowns * -1.0
    if attributes["nonpos"] or attributes["neg"]:
        yield unknowns
    for sign, limit in zip((-1.0, 1.0), variable.bounds or (), strict=False):
        values = dense(trees.value(limit) if isinstance(limit, cp.Expression) else limit)
        values = np.broadcast_to(values if values.size > 1 else values.item(), variable.shape)
        yield (unknowns - Affine.fixed(values)) * sign


def summands(expr: Any, weight: Weight, trees: Trees) -> list[tuple[Any, Weight]] | None:
    """Σ weight·expr as such sums over its operands, if its atom is one that a sum passes through."""
    if isinstance(expr, AddExpression):
        return [(arg, _gathered(weight, expr, arg)) for arg in expr.args]
    if isinstance(expr, NegExpression):
        return [(expr.args[0], -weight)]
    if isinstance(expr, multiply | DivExpression):
        factor, other = trees.factors(expr) if isinstance(expr, multiply) else expr.args[::-1]
        return [(other, weight * _factor(expr, factor, trees))] if other.size == expr.size else None
    if isinstance(expr, Promote | Wrap):
        return [(expr.args[0], _gathered(weight, expr, expr.args[0]))]
    if np.ndim(weight) and expr.size > 1:
        return None
    weight = float(np.sum(weight))
    if kind(expr) in ("Sum", "reshape", "transpose", "conj"):
        return [(expr.args[0], weight)]
    if kind(expr) in ("Hstack", "Vstack", "Concatenate"):
        return [(arg, weight) for arg in expr.args]
    if isinstance(expr, MulExpression) and expr.size == 1:
        factor, other = trees.factors(expr)
        return [(other, weight * trees.flat(factor))] if factor.size == other.size else None
    return None


def penalise(expr: Any, weight: Weight, walk: "Walk") -> bool:
    """Adds Σ weight·expr to the objective's L1 weights or to P, if it is of those kinds."""
    name, small = kind(expr), walk.small
    if name == "Power" and expr.p_used == 2:
        name = "square"
    if name not in PENALTIES or walk.trees.holds(expr, EXPECTATION):
        return False
    if name not in ("abs", "square"):
        if np.ndim(weight) and expr.size > 1:
            return False
        weight = float(np.sum(weight))
    if name == "quad_over_lin":
        denominator = walk.trees.number(expr.args[1])
        if denominator is None or not denominator > 0:
            return False
        weight = weight / denominator
    if name == "QuadForm":
        small.add_form(walk.affine(expr.args[0]), weight * walk.trees.value(expr.args[1]))
        return True
    entries = walk.affine(expr.args[0])
    if name in ("square", "quad_over_lin"):
        small.add_squares(entries, np.broadcast_to(weight, entries.size))
        return True
    single = (entries * weight).separate()
    if single is not None:
        small.absolute.append(single)
    return single is not None


def apply(expr: Any, walk: "Walk") -> Affine | None:
    """An affine atom itself, or a bound on a piecewise-linear atom or a norm. None for any other."""
    trees, small, args, name = walk.trees, walk.small, expr.args, kind(expr)
    if not expr.size or not all(getattr(arg, "size", 0) for arg in args):
        return None
    if isinstance(expr, AddExpression):
        return Affine.sum([_broadcast(walk.affine(arg), arg, expr) for arg in args])
    if isinstance(expr, NegExpression):
        return walk.affine(args[0]) * -1.0
    if isinstance(expr, multiply | DivExpression):
        factor, other = trees.factors(expr) if isinstance(expr, multiply) else args[::-1]
        return _broadcast(walk.affine(other), other, expr) * _factor(expr, factor, trees)
    if isinstance(expr, MulExpression):
        return _product(expr, walk) if all(0 < arg.ndim <= 2 for arg in args) else None
    if isinstance(expr, Promote):
        return walk.affine(args[0]).spread(expr.size)
    if isinstance(expr, REARRANGING):
        edges = np.cumsum([0, *(arg.size for arg in args)])
        entries = [edge + _entries(arg) for edge, arg in zip(edges, args, strict=False)]
        places = np.ravel(expr.numeric(entries), order="F").astype(np.intp)
        return Affine.stack([walk.affine(arg) for arg in args]).take(places)
    if name == "Sum":
        return walk.affine(args[0]).grouped(_groups(expr), expr.size)
    if name in ("maximum", "minimum"):
        sign = 1.0 if name == "maximum" else -1.0
        return small.above([_broadcast(walk.signed(arg, sign), arg, expr) for arg in args], expr.size) * sign
    if name in ("abs", "norm1"):
        sizes = small.above([walk.signed(args[0], sign) for sign in _signs(args[0])], args[0].size)
        return sizes if name == "abs" else sizes.grouped(_groups(expr), expr.size)
    if name in ("max", "min", "norm_inf") and expr.size == 1:
        signs = {"max": [1.0], "min": [-1.0]}.get(name) or _signs(args[0])
        bound = small.above([walk.signed(args[0], sign) for sign in signs], 1)
        return bound * -1.0 if name == "min" else bound
    if name == "sum_largest" and expr.size == 1 and expr.k < args[0].size:
        threshold, count = small.unknowns(), args[0].size
        excess = small.above([walk.affine(args[0]) - threshold.spread(count), Affine.fixed(0.0)], count)
        return threshold * float(expr.k) + excess.total()
    if name == "Pnorm" and expr.p == 2 and expr.size == 1:
        return small.norm(walk.affine(args[0]))
    return None


def _signs(inside: Any) -> list[float]:
    """The signs that an absolute value's argument can take. Under DCP, one that is not affine has one."""
    return [1.0, -1.0] if inside.is_affine() else [1.0 if inside.is_convex() else -1.0]


def _entries(expr: Any) -> Array:
    return np.arange(expr.size).reshape(expr.shape, order="F")


def _sources(arg: Any, expr: Any) -> Array:
    """For each entry of an elementwise expression, the operand's entry that it reads."""
    return np.broadcast_to(_entries(arg) if arg.size > 1 else 0, expr.shape).ravel(order="F")


def _broadcast(entries: Affine, arg: Any, expr: Any) -> Affine:
    return entries if arg.size == expr.size else entries.take(_sources(arg, expr))


def _gathered(weight: Weight, expr: Any, arg: Any) -> Weight:
    if arg.size == expr.size:
        return weight
    if not np.ndim(weight):
        return weight * expr.size / arg.size
    return np.bincount(_sources(arg, expr), weight, arg.size) if arg.size > 1 else float(np.sum(weight))


def _factor(expr: Any, constant: Any, trees: Trees) -> Weight:
    """What an elementwise product or quotient multiplies its other operand by."""
    number = trees.number(constant)
    factor = trees.flat(constant)[_sources(constant, expr)] if number is None else np.float64(number)
    with np.errstate(divide="ignore"):
        factor = 1 / factor if isinstance(expr, DivExpression) else factor
    return factor if number is None else float(factor)


def _groups(reduction: Any) -> Array:
    """For each entry of a reduction's operand, the entry of the result that it joins."""
    arg = reduction.args[0]
    if reduction.size == 1:
        return np.zeros(arg.size, dtype=np.intp)
    axes = np.mod(np.ravel(reduction.axis), arg.ndim)
    kept = [1 if axis in axes else length for axis, length in enumerate(arg.shape)]
    return np.broadcast_to(np.arange(reduction.size).reshape(kept, order="F"), arg.shape).ravel(order="F")


def _product(expr: Any, walk: "Walk") -> Affine:
    """vec(A·X) = (I ⊗ A)·vec(X), and vec(X·B) = (Bᵀ ⊗ I)·vec(X)."""
    left, right = expr.args
    inner, is_left = left.shape[-1], walk.trees.is_constant(left)
    constant, other = (left, right) if is_left else (right, left)
    matrix = walk.trees.value(constant)
    matrix = matrix.reshape(1, -1) if matrix.ndim == 1 else matrix if is_left else matrix.T
    if other.size > inner:
        identity = sp.eye_array(other.size // inner)
        matrix = (
            sp.kron(identity, matrix, format="csr") if is_left else sp.kron(matrix, identity, format="csr")
        )
    return walk.affine(other).mapped(matrix)
