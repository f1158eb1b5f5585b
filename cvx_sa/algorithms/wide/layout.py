"""From a model's terms and constraints to sums of scores."""

from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np
import scipy.sparse as sp

from cvx_sa.algorithms.wide.design import Design, Strip
from cvx_sa.algorithms.wide.sums import KinkedSum, SmoothSum, Sum
from cvx_sa.algorithms.wide.table import Table
from cvx_sa.arrays import Array
from cvx_sa.chunk import by_score
from cvx_sa.ipm.program import Program
from cvx_sa.losses.base import SmoothLoss
from cvx_sa.losses.piecewise_linear import Hinge, Nonpositive
from cvx_sa.model import Term
from cvx_sa.rows.columns import EMPTY, Column, Field, keys, read
from cvx_sa.rows.stored import Rows
from cvx_sa.rows.threads import Workers

Tables = dict[tuple[Any, Column | None], Table]


class Layout(NamedTuple):
    """A term as this method reads it."""

    design: Design
    offset: Array
    weight: Any
    bare: Term  # with only the loss, the weights and the tilts
    norms: Array  # each unknown's weighted sum of squares


def lay_out(term: Term, tables: Tables, size: int, pool: Workers) -> Layout:
    """Adds any new matrix to `tables`."""
    rows: Any = term.rows
    light = [term.offset, term.weight, term.tilt, *(part.scale for part in term.parts)]
    # Only a matrix that is one of the caller's arrays stays where it is.
    needed = set().union(*map(keys, light + [p.data for p in term.parts if not isinstance(p.data, Field)]))
    batch = {key: _in_memory(rows.arrays[key]) for key in needed} | {EMPTY.key: np.empty((rows.count, 0))}
    strips, start = [], 0
    for part in term.parts:
        key, stop = (rows, part.data), start + part.width * len(part.scores)
        if key not in tables:
            tables[key] = Table.of(_matrix(part.data, rows, batch), term.scores)
        scale = by_score(read(part.scale, batch))
        strips.append(Strip(tables[key], sp.csc_array(term.coefficients[start:stop]), scale, part.scores))
        start = stop
    design = Design(tuple(strips), (term.scores, rows.count), size, pool)
    offset = by_score(read(term.offset, batch)) + _shifted(design, term.shift)
    design = replace(design, strips=tuple(sorted(strips, key=lambda strip: -strip.table.entries)))
    light_rows = Rows({key: batch[key] for key in keys(term.weight) | keys(term.tilt) | {EMPTY.key}})
    weight, bare = read(term.weight, batch), replace(term, rows=light_rows, parts=(), offset=0.0)
    return Layout(design, np.broadcast_to(offset, design.shape), weight, bare, column_norms(design, weight))


def sum_of(layout: Layout, pool: Workers) -> Sum:
    design, offset, weight, term, _ = layout
    design = replace(design, pool=pool)
    if isinstance(term.loss, SmoothLoss):
        return SmoothSum(design, offset, weight, term)
    tilt = by_score(read(term.tilt, cast(Rows, term.rows).arrays))
    if isinstance(term.loss, Nonpositive):
        return KinkedSum(design, offset, 0.0, np.inf, tilt, True, weight)
    return KinkedSum(
        design, offset, 0.0 if isinstance(term.loss, Hinge) else weight, weight, tilt, False, weight
    )


def column_norms(design: Design, weight: Any) -> Array:
    weights = np.broadcast_to(weight, design.shape)
    return design.adjoints((lambda rows: np.ascontiguousarray(weights[:, rows]), True))[0]


def constraints_of(small: Program, pool: Workers) -> KinkedSum:
    count = len(small.h)
    strip = Strip(Table.of(small.G), sp.eye_array(small.size, format="csc"), 1.0, (0,))
    low = np.where(np.arange(count) < small.cones.zero, -np.inf, 0.0)
    design = Design((strip,), (1, count), small.size, pool)
    return KinkedSum(design, -small.h[None], low, np.inf, is_constraint=True, shares_unit=False)


def _shifted(design: Design, shift: Array) -> Array | float:
    """The scores that the constant part of θ makes."""
    if not shift.any():
        return 0.0
    pieces = np.split(shift, np.cumsum([strip.coefficients.shape[0] for strip in design.strips])[:-1])
    strips = (
        replace(s, coefficients=sp.csc_array(p[:, None])) for s, p in zip(design.strips, pieces, strict=True)
    )
    return replace(design, strips=tuple(strips), size=1).times(np.ones(1))


def _matrix(data: Column | None, rows: Any, batch: dict[int, Any]) -> Any:
    if data is None:
        return np.ones((rows.count, 1))
    return _in_memory(rows.arrays[data.key]) if isinstance(data, Field) else read(data, batch)


def _in_memory(array: Any) -> Any:
    return array if sp.issparse(array) else np.asarray(array[:])
