"""Each constraint becomes a row term, defines a slack, joins the small part or goes to CVXPY."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from cvxpy.constraints import ExpCone

from cvx_sa.compiler import exact
from cvx_sa.compiler.closing import drafts_of
from cvx_sa.compiler.errors import Keep, NoRule
from cvx_sa.compiler.found import Reading
from cvx_sa.compiler.functions import RowFunction
from cvx_sa.compiler.indices import Index, lanes
from cvx_sa.compiler.slacks import EQUALITIES, INEQUALITIES, excess_of
from cvx_sa.compiler.small import ZERO, Block
from cvx_sa.compiler.trees import FEW_ROWS
from cvx_sa.compiler.walk import Walk
from cvx_sa.rows.columns import keys

# Constraints are a row term if there are this many, and this many for each column of dense or sparse data.
MANY_ROWS, DENSE_RATIO, SPARSE_RATIO = 50, 4, 10


def limit(variable: Any, walk: Walk) -> None:
    for excess in exact.attribute_limits(variable, walk.affine(variable), walk.trees):
        walk.small.at_most_zero(excess)


def read_slacks(walk: Walk) -> None:
    for slack in walk.slacks.found.values():
        _read_later(("slack", slack.variable.id), slack.variable, walk)


def constrain(constraint: Any, walk: Walk) -> None:
    if constraint.id in walk.slacks.defining:
        walk.found.marked.append(constraint)
        for place, arg in enumerate(constraint.args if isinstance(constraint, ExpCone) else ()):
            _read_later((constraint.id, place), arg, walk)
        return
    if isinstance(constraint, INEQUALITIES + EQUALITIES):
        count = max(constraint.shape, default=1)
        if count >= FEW_ROWS and walk.attempt(partial(_as_rows, constraint, walk), count):
            return
        if walk.without_cvxpy(partial(_as_small, constraint, walk)):
            return
    walk.found.constraints.append(walk.for_cvxpy(constraint))


def _as_rows(constraint: Any, walk: Walk) -> None:
    if isinstance(constraint, EQUALITIES):
        raise NoRule("it is an equation for each row", "keep only its independent rows")
    rows = [each[1:] for each in _by_rows(constraint.shape, partial(walk.slacks.excess, constraint), walk)]
    count, function = max(rows, key=lambda each: each[0])
    width, filled = walk.reductions.width(function)
    is_few = count < max(MANY_ROWS, (DENSE_RATIO if filled == np.inf else SPARSE_RATIO) * width)
    if not walk.slacks.within(constraint) and is_few:
        raise NoRule()
    if any(_has_infinite_limit(function, walk) for _, function in rows):
        raise NoRule("some of its limits are infinite", "leave those rows out")
    walk.reductions.constrain(rows)
    walk.found.marked.append(constraint)


def _has_infinite_limit(function: RowFunction, walk: Walk) -> bool:
    """CVXPY allows one, and the data of a row term must be finite."""
    offset = function.linear.offset
    if np.isinf([*offset.terms.values()]).any():
        return True
    arrays = map(walk.shelf.array, keys(offset.column()))
    return any(type(array) is np.ndarray and np.isinf(array).any() for array in arrays)


def _as_small(constraint: Any, walk: Walk) -> None:
    expr, sign = excess_of(constraint)
    if isinstance(constraint, EQUALITIES):
        walk.small.blocks.append(Block(ZERO, walk.affine(expr), constraint.id))
    else:
        walk.small.at_most_zero(walk.signed(expr, sign), constraint.id)


def _read_later(target: Any, expr: Any, walk: Walk) -> None:
    try:
        for index, count, function in _by_rows(expr.shape, partial(walk.reader.at, expr), walk):
            walk.found.readings.append(Reading(target, index, drafts_of(function, count, walk)))
    except NoRule:
        raise Keep(walk.slacks.within(expr)[0]) from None


def _by_rows(shape: tuple[int, ...], read: Callable[[Index], RowFunction], walk: Walk) -> list[Any]:
    return [each for lane in lanes(shape) for each in walk.reader.segments(read, lane, range(max(shape)))]
