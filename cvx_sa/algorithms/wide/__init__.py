"""Stored models with too many unknowns for a d × d matrix: which they are, and what solves each."""

from dataclasses import replace
from typing import Any

import numpy as np

from cvx_sa.algorithms.stored.rebasing import LOST_DIGITS
from cvx_sa.algorithms.stored.solver import solve_stored
from cvx_sa.algorithms.stored.stages import tables
from cvx_sa.algorithms.wide.bend import FEW_ROWS
from cvx_sa.algorithms.wide.solver import STALLED, solve_without_matrix
from cvx_sa.ipm.program import Program, Status
from cvx_sa.losses.base import SmoothLoss
from cvx_sa.losses.log_sum_exp import LogSumExp
from cvx_sa.losses.piecewise_linear import Hinge, Linear, Nonpositive
from cvx_sa.losses.square import Square
from cvx_sa.model import Model
from cvx_sa.options import Options
from cvx_sa.report import Result
from cvx_sa.rows.stored import Rows

# Counts of one term's coefficients.
NARROW, MIDDLE, MIDDLE_SQUARES, WIDE, LARGEST_MATRIX = 500, 1000, 1500, 2500, 8000
SHORT, TALL, TALL_CLASSES = 10, 60, 250  # rows for each coefficient; a sample of tall data pays


def is_wide(model: Model) -> bool:
    """In the middle, a matrix loses where it is mostly zeros, or is formed often and from most rows."""
    width, losses = _width(model), [term.loss for term in model.terms]
    if not NARROW <= width < WIDE:
        return width >= WIDE
    count = sum(rows.count for rows in tables(model.terms))
    if losses == [LogSumExp()] and width >= MIDDLE and count < TALL_CLASSES * width and _is_free(model.small):
        return True
    if count >= TALL * width or len(model.small.h) > FEW_ROWS or Nonpositive() in losses:
        return False
    if Hinge() in losses or any(rows.has_sparse for rows in tables(model.terms)):
        return True
    if all(loss == Square() for loss in losses):  # one matrix serves all steps, and a whole path
        return width >= MIDDLE_SQUARES and not model.parametric
    return width >= MIDDLE or count < SHORT * width


def solve_wide(model: Model, options: Options, previous: Result | None = None) -> Result:
    """The narrow algorithm, which takes every model, has the last word wherever its matrices fit."""
    fits = _width(model) <= LARGEST_MATRIX
    try:
        _require_supported(model)
        result = solve_without_matrix(model, options, previous)
    except NotImplementedError as obstacle:
        if fits:
            return solve_stored(model, options, previous)
        raise NotImplementedError(
            f"A sum over rows has {_width(model):,} coefficients, too many for a dense matrix, and the"
            f" method for wide data cannot take the model, since {obstacle}."
        ) from None
    if not (
        fits and (result.status == Status.FAILED or result.report.message.startswith((STALLED, LOST_DIGITS)))
    ):
        return result
    return _second_try(model, options, result)


def _second_try(model: Model, options: Options, first: Result) -> Result:
    """On what is left of the budgets."""
    spent = first.report
    used = {
        "time_limit": spent.history[-1].seconds if spent.history else 0,
        "max_passes": spent.passes,
        "max_samples": spent.samples,
    }
    limits = {name: getattr(options, name) for name in used}
    left: dict[str, Any] = {
        name: max(limit - used[name], 0) for name, limit in limits.items() if limit is not None
    }
    second = solve_stored(model, replace(options, **left))
    second.report.passes += spent.passes
    second.report.samples += spent.samples
    second.report.history[:0] = spent.history
    is_worse = first.status == Status.INACCURATE and second.status in (Status.FAILED, Status.LIMIT)
    return first if is_worse else second


def _is_free(small: Program) -> bool:
    return not (len(small.h) or small.l1.any() or np.isfinite([small.lower, small.upper]).any())


def _width(model: Model) -> int:
    return max((len(term.shift) for term in model.terms), default=0)


def _require_supported(model: Model) -> None:
    for term in model.terms:
        loss = term.loss
        smooth = isinstance(loss, SmoothLoss) and not loss.multiscore
        if not smooth and not isinstance(loss, LogSumExp | Hinge | Linear | Nonpositive):
            raise NotImplementedError(f"it has the loss {loss.name}")
        if term.root:
            raise NotImplementedError("it has an unsquared norm over rows")
        if term.bound is not None:
            raise NotImplementedError("a sum over rows is inside a constraint or another atom")
        if type(term.rows) is not Rows:
            raise NotImplementedError("its data is in Dask arrays")
    if not model.small.is_polyhedral:
        raise NotImplementedError("a constraint or penalty needs a nonlinear cone")
