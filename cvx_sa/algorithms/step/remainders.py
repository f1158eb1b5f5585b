"""What a term adds to its tangent in a subproblem: a quadratic, or its live rows in exact form."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from operator import add

import numpy as np
import scipy.sparse as sp
from scipy.linalg import lapack, solve_triangular

from cvx_sa.algorithms.step.builder import Builder, Row
from cvx_sa.algorithms.step.merging import merge_duplicates
from cvx_sa.arrays import Array, Matrix, scale_rows
from cvx_sa.ipm.program import Duals, Hinges
from cvx_sa.losses.base import KinkedLoss
from cvx_sa.losses.huber import SharpHuber
from cvx_sa.losses.norm import Norm
from cvx_sa.losses.piecewise_linear import Hinge, Maximum, Nonpositive

#: From a subproblem's duals to the Lagrangian's derivative in the live rows' scores, beyond the tangent's.
Inverse = Callable[[Duals], Array]


@dataclass(frozen=True)
class LiveRows:
    loss: KinkedLoss
    indices: Array
    columns: Array
    jacobians: list[Matrix]  # one for each score, over the columns
    scores: Array  # at the centre
    weight: Array  # each row's own, divided by its chance
    chances: Array  # a row with a chance below one is a stand-in for others
    complete: bool  # whether every row of the term is live
    crowded: bool = False  # whether some rows on the kink are not

    def moves(self, step: Array) -> Array:
        return np.reshape([jacobian @ step[self.columns] for jacobian in self.jacobians], self.scores.shape)

    def take(self, rows: Array) -> "LiveRows":
        jacobians = [jacobian[rows] for jacobian in self.jacobians]
        some = {name: getattr(self, name)[..., rows] for name in ("indices", "scores", "weight", "chances")}
        return replace(self, jacobians=jacobians, **some)

    def stand_ins_cross(self, step: Array) -> bool:
        """If none reaches its kink, their weights did not matter, and the subproblem is a lower bound."""
        beyond = self.scores + 1.1 * self.moves(step)
        reached = self.crowded | (self.loss.slope(beyond) != self.loss.slope(self.scores))
        return bool(np.any(reached & (self.chances < 1)))


def add_quadratic(builder: Builder, row: Row, columns: Array, hessian: Matrix, size: float) -> None:
    """Adds ½ dxᵀ H dx, expected to be about `size`. A sparse H is diagonal."""
    if row.index is None:
        builder.add_square(columns, hessian)
        return
    # ½‖R dx‖² <= γv  is  ‖(R dx, v − γ/2)‖ <= v + γ/2, which is well scaled when γ is near ‖R dx‖.
    factor = hessian.sqrt() if sp.issparse(hessian) else square_root(hessian)[0]
    gamma, v = np.sqrt(size) or 1.0, builder.unknowns(1)
    constant = np.concatenate([[gamma / 2, -gamma / 2], np.zeros(factor.shape[0])])
    ends = (np.arange(len(constant)) < 2).astype(float)[:, None]
    builder.add_second_order([(v, ends), (columns, _below_zeros(factor))], constant, len(constant))
    row.add(v, np.array([gamma]))


def add_root(
    builder: Builder, row: Row, columns: Array, value: float, gradient: Array, hessian: Array
) -> None:
    """Adds √(F + gᵀdx + ½ dxᵀ H dx) − √F, with the first written as ‖(R dx + c, rest)‖."""
    factor, pivots = square_root(hessian / 2)
    c = solve_triangular(factor[:, pivots], gradient[pivots] / 2, trans="T") if len(pivots) else np.zeros(0)
    if c @ c > value:  # a sampled H that is too small would take the quadratic below zero
        stretch = np.sqrt(c @ c / value)
        factor, c = factor * stretch, c / stretch
    v = builder.unknowns(1)
    constant = np.concatenate([[np.sqrt(value), np.sqrt(max(value - c @ c, 0.0))], c])
    builder.add_second_order(
        [(v, np.eye(len(constant), 1)), (columns, _below_zeros(factor))], constant, len(constant)
    )
    row.add(v, np.ones(1))


def add_live_rows(builder: Builder, row: Row, live: LiveRows) -> Inverse:
    """Adds Σ weight·(loss − its tangent at the centre) over the live rows."""
    return _EXACT_FORMS[type(live.loss)](builder, row, live)


def _hinges(builder: Builder, row: Row, live: LiveRows) -> Inverse:
    # max(z, 0) less its tangent is max(−z, 0) on the positive side, so every hinge is off at the centre.
    sign = np.where(live.scores > 0, -1.0, 1.0)
    inverse = _add_merged(
        builder, row, live, scale_rows(live.jacobians[0], sign), sign * live.scores, live.weight
    )
    return lambda duals: sign * inverse(duals)


def _constraints(builder: Builder, row: Row, live: LiveRows) -> Inverse:
    return _add_merged(builder, row, live, live.jacobians[0], live.scores, None)


def _add_merged(
    builder: Builder, row: Row, live: LiveRows, matrix: Matrix, offset: Array, weight: Array | None
) -> Inverse:
    """Equal rows become one, and share its dual."""
    place, target = len(builder.hinges), None if weight is None else row.index
    if len(np.unique(offset.astype(np.float32))) > 0.8 * len(offset):
        builder.hinges.append(Hinges(matrix, live.columns, offset, weight, target))
        return lambda duals: duals.hinges[place]
    first, group = merge_duplicates(matrix, offset)
    shares = np.ones(len(offset)) if weight is None else weight
    totals = np.bincount(group, shares)
    builder.hinges.append(
        Hinges(matrix[first], live.columns, offset[first], None if weight is None else totals, target)
    )
    return lambda duals: (duals.hinges[place] / totals)[group] * shares


def _maxima(builder: Builder, row: Row, live: LiveRows) -> Inverse:
    """A row whose third score is far behind is a hinge between the others, which is cheaper and no larger."""
    third, second, first = np.sort(live.scores, axis=0)[-3:]
    near = (first - second)[live.chances == 1]
    is_pair = first - third > (np.inf if live.complete or not len(near) else np.quantile(near, 0.9))
    forms = (np.flatnonzero(is_pair), _leading_pairs), (np.flatnonzero(~is_pair), _whole_maxima)
    inverses = [form(builder, row, live.take(rows)) for rows, form in forms if len(rows)]
    order = np.argsort(np.concatenate([rows for rows, _ in forms]))
    return lambda duals: np.hstack([inverse(duals) for inverse in inverses])[:, order]


def _leading_pairs(builder: Builder, row: Row, live: LiveRows) -> Inverse:
    normals = Maximum().normal(live.scores)
    matrix = reduce(add, map(scale_rows, live.jacobians, normals))
    inverse = _add_merged(builder, row, live, matrix, -live.loss.distance(live.scores), live.weight)
    return lambda duals: normals * inverse(duals)


def _whole_maxima(builder: Builder, row: Row, live: LiveRows) -> Inverse:
    own, identity = _own_unknowns(builder, row, live)
    handles = [
        builder.add_nonneg([(own, identity), (live.columns, -jacobian)], live.scores.max(axis=0) - score)
        for jacobian, score in zip(live.jacobians, live.scores, strict=True)
    ]
    return _less_tangent(
        row, live, lambda duals: np.array([builder.nonneg_duals(duals.z, h) for h in handles])
    )


def _norms(builder: Builder, row: Row, live: LiveRows) -> Inverse:
    own, identity = _own_unknowns(builder, row, live)
    count, size = len(own), len(live.jacobians) + 1
    by_row = np.arange(size * count).reshape(size, count).T.ravel()
    heads = sp.vstack([identity, sp.csr_array(((size - 1) * count, count))], format="csr")[by_row]
    blocks = [sp.csr_array((count, len(live.columns))), *map(sp.csr_array, live.jacobians)]
    constant = np.vstack([live.loss.value(live.scores), live.scores]).T.ravel()
    tails = sp.vstack(blocks, format="csr")[by_row]
    handle = builder.add_second_order([(own, heads), (live.columns, tails)], constant, size)
    return _less_tangent(
        row, live, lambda duals: -builder.second_order_duals(duals.z, handle).reshape(count, size).T[1:]
    )


def _sharp_huber(builder: Builder, row: Row, live: LiveRows) -> Inverse:
    """huber(z) is the least v² + 2·high·max(z − v, 0) − 2·low·max(v − z, 0)."""
    assert isinstance(live.loss, SharpHuber)
    low, high = live.loss.huber.low, live.loss.huber.high
    own, inner = builder.unknowns(len(live.weight)), np.clip(live.scores, low, high)
    add_quadratic(
        builder,
        row,
        own,
        sp.diags_array(2 * live.weight, format="csr"),
        live.weight.max() * (high - low) ** 2,
    )
    # In z − v the last two are a hinge and a linear function; less the tangent, they are as below.
    above, outer = live.scores > high, live.scores - inner
    sign, slope = np.where(above, -1.0, 1.0), 2 * live.weight * (np.where(above, high, low) - inner)
    matrix = sp.hstack([sp.csr_array(live.jacobians[0]), -sp.eye_array(len(own))], format="csr")
    columns, place = np.concatenate([live.columns, own]), len(builder.hinges)
    row.add(columns, slope @ matrix)
    builder.hinges.append(
        Hinges(scale_rows(matrix, sign), columns, sign * outer, 2 * (high - low) * live.weight, row.index)
    )
    return lambda duals: slope * row.multiplier(duals) + sign * duals.hinges[place]


def _own_unknowns(builder: Builder, row: Row, live: LiveRows) -> tuple[Array, Matrix]:
    """One unknown a row, for the change in its loss."""
    own = builder.unknowns(len(live.weight))
    row.add(own, live.weight)
    return own, sp.eye_array(len(own), format="csr")


def _less_tangent(row: Row, live: LiveRows, derivative: Inverse) -> Inverse:
    slopes = live.weight * live.loss.slope(live.scores)
    for slope, jacobian in zip(slopes, live.jacobians, strict=True):
        row.add(live.columns, -slope @ jacobian)
    return lambda duals: derivative(duals) - slopes * row.multiplier(duals)


def square_root(matrix: Array) -> tuple[Array, Array]:
    """R of full row rank with RᵀR = matrix, and the columns in which it is upper triangular."""
    scale = np.sqrt(np.maximum(np.diag(matrix), 0.0))
    scale[scale == 0] = 1.0
    unit = matrix / scale / scale[:, None]
    # Without the ridge, rounding noise in the gradient along a flat direction would buy any decrease.
    unit[np.diag_indices_from(unit)] *= 1 + 1e-14 * len(unit)
    factor, pivots, rank, _ = lapack.dpstrf(unit)
    root = np.empty((rank, len(matrix)))
    root[:, pivots - 1] = np.triu(factor[:rank])
    return root * scale, pivots[:rank] - 1


def _below_zeros(matrix: Matrix) -> Matrix:
    zeros = np.zeros((2, matrix.shape[1]))
    return sp.vstack([sp.csr_array(zeros), matrix]) if sp.issparse(matrix) else np.vstack([zeros, matrix])


_EXACT_FORMS = {
    Hinge: _hinges,
    Nonpositive: _constraints,
    Maximum: _maxima,
    Norm: _norms,
    SharpHuber: _sharp_huber,
}
