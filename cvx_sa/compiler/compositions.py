"""An atom applied to functions of one row, as a sum of losses."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import xlogy

from cvx_sa.compiler.errors import NoRule
from cvx_sa.compiler.functions import (
    OFFSET,
    Mark,
    RowFunction,
    Score,
    Summand,
    around_common_part,
    largest,
    nested,
)
from cvx_sa.compiler.polynomial import ONE, Polynomial
from cvx_sa.compiler.trees import is_even, kind
from cvx_sa.losses import loss_for
from cvx_sa.losses.base import Loss, SmoothLoss
from cvx_sa.losses.huber import Huber
from cvx_sa.losses.log_sum_exp import LogSumExp
from cvx_sa.losses.logarithm import NegativeEntropy, NegativeLog
from cvx_sa.losses.logistic import Logistic
from cvx_sa.losses.norm import Norm
from cvx_sa.losses.perspective import Perspective
from cvx_sa.losses.piecewise_linear import Nonpositive
from cvx_sa.losses.power import AbsolutePower, FallingPower
from cvx_sa.losses.square import Square
from cvx_sa.rows.columns import Derived

Functions = Sequence[RowFunction]


def elementwise(atom: Any, arguments: Functions, sense: float) -> RowFunction:
    """`sense` is −1 if the first argument is concave, and otherwise 1."""
    name, first = kind(atom), arguments[0]
    match name:
        case "maximum":
            return maximum(arguments)
        case "minimum":
            return minimum(arguments)
        case "abs":
            return absolute(first, sense)
        case "Power":
            return _power(atom, first, sense)
        case "exp" if first.summands:
            return exponential_of_logarithm(first)
        case "log1p":
            return RowFunction.of(NegativeLog(), first.affine(name) + Score.fixed(ONE)) * -1.0
        case "rel_entr":
            return _relative_entropy(first.affine(name), arguments[1].affine(name))
        case "kl_div":
            return _relative_entropy(first.affine(name), arguments[1].affine(name)) - first + arguments[1]
    loss = loss_for(atom)
    if loss is None:
        raise NoRule(
            f"no loss stands for the atom {name}", "write it with the supported losses, or add it as one"
        )
    if isinstance(loss, Huber):
        return even(loss, first * sense)
    return RowFunction.of(loss, first.affine(name)) * (1.0 if atom.is_atom_convex() else -1.0)


def across(atom: Any, entries: Functions, sense: float) -> RowFunction:
    """An atom that reduces each row's few entries to one."""
    name = kind(atom)
    match name:
        case "Sum":
            return RowFunction.sum(entries)
        case "max":
            return maximum(entries)
        case "min":
            return minimum(entries)
        case "norm1":
            return RowFunction.sum(absolute(entry, sense) for entry in entries)
        case "norm_inf":
            return maximum([absolute(entry, sense) for entry in entries])
        case "quad_over_lin":
            return RowFunction.sum(even(Square(), entry * sense) for entry in entries)
        case "log_sum_exp":
            return around_common_part(_log_sum_exp, [entry.affine(name) for entry in entries])
        case "Pnorm" if atom.p == 2:
            return RowFunction.of(Norm(), *(entry.affine("norm") for entry in entries))
    raise NoRule(f"no loss stands for {name} of each row's entries")


def maximum(functions: Functions) -> RowFunction:
    if len(functions) == 1:
        return functions[0]
    return largest([piece for function in functions for piece in function.pieces("a maximum")])


def minimum(functions: Functions) -> RowFunction:
    return maximum([function * -1.0 for function in functions]) * -1.0


def absolute(function: RowFunction, sense: float) -> RowFunction:
    # Under DCP an argument that is not affine has one sign.
    return function * sense if function.summands else largest([function.linear * -1.0, function.linear])


def even(loss: Loss, function: RowFunction) -> RowFunction:
    """A square, power or Huber loss of an affine function, or of a convex one that is not negative."""
    if not function.summands:
        return RowFunction.of(loss, function.linear)
    if isinstance(loss, Square) and not function.linear and len(function.summands) == 1:
        inner, weight, scores = function.summands[0]
        if isinstance(inner, Norm):
            return RowFunction.sum(RowFunction.of(loss, score * weight) for score in scores)
    pieces = function.pieces(f"the {loss.name} loss")
    sides = [piece for piece in pieces if piece.unmarked()]
    if len(sides) == 2 and (line := sides[1].as_line(sides[0])) and line[0] < 0 and line[1] <= 0:
        if line == (-1, 0) and not any(side.only(Mark) for side in sides):
            return RowFunction.of(loss, sides[1])
    elif len(sides) != 1:
        raise NoRule(f"the {loss.name} loss takes the largest of several scores in each row")
    return RowFunction.sum(RowFunction.of(_right_half(loss), side) for side in sides)


def perspective(function: RowFunction, scale: Score) -> RowFunction:
    """scale·f(·/scale), for a sum of smooth losses of one score."""
    return RowFunction.sum(
        RowFunction(Score(), (Summand(Perspective(loss), weight, (scores[0], scale)),))
        for loss, weight, scores in function.summands
        if isinstance(loss, SmoothLoss)
    )


def of_columns(function: Callable[..., Any], *scores: Score) -> Polynomial:
    """A function of scores that hold no unknown."""
    columns = tuple(score.offset.column() for score in scores)
    is_number = all(isinstance(column, float) for column in columns)
    return Polynomial.of(float(function(*columns)) if is_number else Derived(function, columns))


def is_fixed(score: Score) -> bool:
    return score.keys() <= {OFFSET}


def _right_half(loss: Loss) -> Loss:
    if isinstance(loss, AbsolutePower):
        return replace(loss, one_sided=True)
    return Huber(0.0, loss.high if isinstance(loss, Huber) else np.inf)


def _power(atom: Any, base: RowFunction, sense: float) -> RowFunction:
    p = float(atom.p.value)
    if p in (0, 1):
        return base if p else RowFunction.fixed(ONE)
    if p < 1:
        return RowFunction.of(FallingPower(p), base.affine("a power")) * (1.0 if p < 0 else -1.0)
    if is_even(atom) or base.summands:
        return even(Square() if p == 2 else AbsolutePower(p), base * sense)
    return even(AbsolutePower(p), base) + RowFunction.of(Nonpositive(), base.linear * -1.0)


def exponential_of_logarithm(exponent: RowFunction) -> RowFunction:
    """exp(a − c·log z) is exp(a)·z^(−c)."""
    if not exponent.summands:
        raise NoRule()
    (loss, weight, scores), *others = exponent.summands
    if others or not (isinstance(loss, NegativeLog) and weight.number and is_fixed(exponent.linear)):
        raise nested(loss, "exp")
    return RowFunction.of(FallingPower(-weight.number), *scores) * of_columns(np.exp, exponent.linear)


def _log_sum_exp(scores: list[Score]) -> RowFunction:
    if len(scores) > 2:
        return RowFunction.of(LogSumExp(), *scores)
    base, *other = sorted(scores, key=len)
    return RowFunction(base) + RowFunction.sum(RowFunction.of(Logistic(), score - base) for score in other)


def _relative_entropy(x: Score, y: Score) -> RowFunction:
    """x·log(x / y), where one of the two is data."""
    if is_fixed(x):
        return RowFunction.fixed(of_columns(xlogy, x, x)) + RowFunction.of(NegativeLog(), y) * x.offset
    if is_fixed(y):
        return RowFunction.of(NegativeEntropy(), x) - RowFunction(x * of_columns(np.log, y))
    raise NoRule("both arguments of a relative entropy hold unknowns")
