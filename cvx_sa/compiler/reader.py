"""Reads entries of a CVXPY expression as a function of one row."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import cvxpy as cp
import numpy as np
import scipy.sparse as sp
from cvxpy.atoms.affine.add_expr import AddExpression
from cvxpy.atoms.affine.binary_operators import DivExpression, MulExpression, multiply
from cvxpy.atoms.affine.hstack import Hstack
from cvxpy.atoms.affine.transpose import transpose
from cvxpy.atoms.affine.unary_operators import NegExpression
from cvxpy.atoms.axis_atom import AxisAtom
from cvxpy.atoms.elementwise.elementwise import Elementwise

from cvx_sa.arrays import Array
from cvx_sa.compiler import compositions, indices
from cvx_sa.compiler.affine import Affine
from cvx_sa.compiler.errors import NoRule, Split
from cvx_sa.compiler.functions import Product, RowFunction, Score, Shared
from cvx_sa.compiler.indices import MAX_SCORES, Draws, Index, Lane, Picks, Selector, narrowed, put
from cvx_sa.compiler.polynomial import ONE, Polynomial, indicator, pick, side_by_side
from cvx_sa.compiler.trees import DATA, FIELD, kind
from cvx_sa.rows.columns import Column, Derived

if TYPE_CHECKING:
    from cvx_sa.compiler.walk import Walk

FEW_BLOCKS = 4  # more constant matrices side by side are joined into one
FEW_GROUPS = 32  # the indicators of more are sparse

Segment = tuple[Index, int, RowFunction]  # some entries, their number, and the function that they are


class Reader:
    def __init__(self, walk: "Walk"):
        self.walk, self.trees, self.shelf = walk, walk.trees, walk.shelf

    def segments(self, read: Callable[[Index], RowFunction], lane: Lane, rows: range) -> list[Segment]:
        """What `read` gives along a lane: one function, or one for each block of a stack."""
        index = indices.along(lane, rows)
        try:
            return [(index, len(rows), read(index))]
        except Split as split:
            edges = itertools.pairwise([0, *split.starts, len(rows)])
            return [each for start, stop in edges for each in self.segments(read, lane, rows[start:stop])]

    def at(self, expr: Any, index: Index) -> RowFunction:
        moving = indices.moving_axes(index)
        if not moving:
            return RowFunction(self._shared(expr, index))
        if len(moving) > 1 and not isinstance(expr, indices.REPEATING):
            return self._picked(expr, index, moving)
        if isinstance(expr, cp.Variable):
            return self._variable(expr, index, moving[0])
        if not expr.args:
            return self._constant(expr, index, moving[0])
        try:
            return self._atom(expr, index, moving[0])
        except NoRule:
            if not self.trees.is_constant(expr) or self.trees.holds(expr, FIELD):
                raise
            return self._constant(expr, index, moving[0])

    def single(self, expr: Any) -> RowFunction:
        """A scalar loss, as a table of one row."""
        index = (0,) * expr.ndim
        if kind(expr) == "log_sum_exp" and expr.axis is not None and expr.args[0].ndim == 2:
            return self._across(expr, 0)
        if not (isinstance(expr, Elementwise) and all(map(self.walk.is_affine, expr.args))):
            raise NoRule()
        arguments = [self.at(arg, narrowed(index, arg.shape)) for arg in expr.args]
        return compositions.elementwise(expr, arguments, self.walk.sense(expr.args[0]))

    def coefficient(self, constant: Any, index: Index) -> Polynomial:
        return self.at(constant, narrowed(index, constant.shape)).linear.offset

    def _atom(self, expr: Any, index: Index, axis: int) -> RowFunction:
        def read(arg: Any) -> RowFunction:
            return self.at(arg, narrowed(index, arg.shape))

        if isinstance(expr, AddExpression):
            return RowFunction.sum(map(read, expr.args))
        if isinstance(expr, NegExpression):
            return read(expr.args[0]) * -1.0
        if isinstance(expr, multiply):
            factor, other = self.trees.factors(expr)
            return read(other) * self.coefficient(factor, index)
        if isinstance(expr, DivExpression):
            return read(expr.args[0]) * self.coefficient(expr.args[1], index).reciprocal()
        if isinstance(expr, MulExpression):
            return self._matrix_product(expr, index)
        if isinstance(expr, indices.REARRANGING):
            return self.at(*indices.source(expr, index))
        is_constant = self.trees.is_constant(expr)
        if isinstance(expr, Elementwise):
            if is_constant:
                scores = (read(arg).linear for arg in expr.args)
                return RowFunction.fixed(compositions.of_columns(_Numeric.of(expr), *scores))
            return compositions.elementwise(expr, list(map(read, expr.args)), self.walk.sense(expr.args[0]))
        if (
            isinstance(expr, AxisAtom)
            and expr.args[0].ndim == 2
            and (not is_constant or expr.is_atom_affine())
        ):
            return self._across(expr, index[axis])
        name = kind(expr)
        raise NoRule(f"{name} ties the rows to one another", "apply it to the data in NumPy, if it is linear")

    def _across(self, expr: Any, rows: Selector | int) -> RowFunction:
        matrix, axis = expr.args[0], int(np.ravel(expr.axis)[0])
        entries = [
            self.at(matrix, indices.along(lane, rows)) for lane in indices.lanes(matrix.shape, 1 - axis)
        ]
        function = compositions.across(expr, entries, self.walk.sense(matrix))
        if len(expr.args) == 1:
            return function
        if not self.trees.is_constant(expr.args[1]):
            raise NoRule("each row's squares are divided by an unknown", "sum the squares before dividing")
        return function * self.coefficient(expr.args[1], ()).reciprocal()

    def _shared(self, expr: Any, index: Index) -> Score:
        if expr.size == 1 and (number := self.trees.number(expr)) is not None:
            return Score.fixed(Polynomial.of(number))
        self.walk.slacks.require_acyclic(expr)
        if expr.size == 1 and not self.walk.is_affine(expr):
            return Score({Product(None, Shared(id(expr), expr)): ONE})
        if expr.size > 1 and isinstance(expr, indices.REPEATING):
            return self._shared(*indices.source(expr, index))
        whole = self.walk.affine(expr)
        if expr.size > 1:
            whole = whole.take(np.ravel_multi_index(np.array(index)[:, None], expr.shape, order="F"))
        return Score.shared(whole)

    def _constant(self, expr: Any, index: Index, axis: int) -> RowFunction:
        if expr.ndim > 2:
            raise NoRule("its data has more than two axes")
        column = self.shelf.column(expr, axis, index[axis])
        is_entry = expr.ndim == 1 or isinstance(column, float)
        return RowFunction.fixed(Polynomial.of(column) if is_entry else pick(column, index[1 - axis]))

    def _variable(self, variable: Any, index: Index, axis: int) -> RowFunction:
        if (definition := self.walk.slacks.at(variable, index)) is not None:
            return definition
        rows, length = index[axis], variable.shape[axis]
        if isinstance(rows, Picks) and 2 * length <= len(rows):  # an effect for each group of rows
            theta = self._entries(variable, put(index, axis, range(length)))
            data = Derived(_one_hot, (self.shelf.labels(rows), float(length)))
            return RowFunction(Score({Product(data, theta): ONE}))
        raise NoRule(
            f"{variable.name()} is an unknown for each row",
            "write what it stands for in its place, such as huber or pos of the row's score",
        )

    def _picked(self, expr: Any, index: Index, moving: list[int]) -> RowFunction:
        """Each row chooses its own column, as in scores[rows, labels]."""
        axis = min(moving, key=lambda each: expr.shape[each])
        if expr.shape[axis] > MAX_SCORES:
            raise NoRule()
        labels = self.shelf.labels(index[axis])
        return RowFunction.sum(
            self.at(expr, put(index, axis, place)) * indicator(labels, place)
            for place in range(expr.shape[axis])
        )

    def _matrix_product(self, expr: Any, index: Index) -> RowFunction:
        left, right = expr.args
        if not (0 < left.ndim <= 2 and 0 < right.ndim <= 2):
            raise NoRule("its product has more than two axes")
        # Each factor's index, with None on the axis that the product sums over.
        sides: list[tuple[Any, Index]] = [
            (left, (*index[: left.ndim - 1], None)),
            (right, (None, *index[left.ndim - 1 :])),
        ]
        if not any(isinstance(entry, Selector) for entry in sides[0][1]):
            sides.reverse()
        (rowwise, row_lane), (other, other_lane) = sides
        inner, axis = left.shape[-1], 1 - row_lane.index(None)
        if self.trees.is_constant(rowwise) and inner > 1:
            if (diagonal := self.trees.diagonal(rowwise)) is not None:
                rows = row_lane[axis]
                return self.at(other, indices.along(other_lane, rows)) * self.coefficient(diagonal, (rows,))
            if inner > MAX_SCORES and other.args and inner > 2 * sum(v.size for v in other.variables()) > 0:
                raise NoRule("a matrix mixes the rows", "multiply the matrices in NumPy first")
            theta = self._entries(other, indices.along(other_lane, range(inner)))
            return RowFunction(self._data_times(rowwise, axis, row_lane[axis], theta))
        if inner > MAX_SCORES:
            raise NoRule()
        if self.trees.is_constant(rowwise):
            sides.reverse()
        (varying, varying_lane), (factor, factor_lane) = sides
        return RowFunction.sum(
            self.at(varying, indices.along(varying_lane, k))
            * self.coefficient(factor, indices.along(factor_lane, k))
            for k in range(inner)
        )

    def _entries(self, expr: Any, index: Index) -> Affine:
        whole = self.walk.affine(expr)
        places = np.ravel_multi_index(tuple(map(indices.positions, index)), expr.shape, order="F")
        return whole if len(places) == whole.size else whole.take(places)

    def _data_times(self, matrix: Any, axis: int, rows: Selector, theta: Affine) -> Score:
        """Each row of a constant matrix, whose rows run along `axis`, times θ."""
        if isinstance(matrix, transpose):
            inner, index = indices.source(matrix, put((0, 0), axis, rows))
            return self._data_times(inner, indices.moving_axes(index)[0], rows, theta)
        if isinstance(matrix, NegExpression):
            return self._data_times(matrix.args[0], axis, rows, theta) * -1.0
        if isinstance(matrix, multiply) and (number := self.trees.number(self.trees.factors(matrix)[0])):
            return self._data_times(self.trees.factors(matrix)[1], axis, rows, theta) * number
        is_lazy = self.trees.holds(matrix, DATA | FIELD)
        if (
            is_lazy
            and isinstance(matrix, AddExpression)
            and all(a.shape == matrix.shape for a in matrix.args)
        ):
            parts = (
                self._data_times if self.trees.holds(arg, DATA | FIELD) else self._by_columns
                for arg in matrix.args
            )
            return sum(
                (part(arg, axis, rows, theta) for part, arg in zip(parts, matrix.args, strict=True)), Score()
            )
        if isinstance(matrix, Hstack) and axis == 0 and (is_lazy or len(matrix.args) <= FEW_BLOCKS):
            edges = np.cumsum([0, *(block.shape[1] for block in matrix.args)])
            shares = (theta.take(np.arange(*span)) for span in zip(edges, edges[1:], strict=False))
            blocks = zip(matrix.args, shares, strict=True)
            return sum((self._data_times(block, 0, rows, share) for block, share in blocks), Score())
        if (is_lazy and matrix.args) or theta.size == 1 or (isinstance(rows, Draws) and not is_lazy):
            return self._by_columns(matrix, axis, rows, theta)
        return _product(self.shelf.column(matrix, axis, rows), theta)

    def _by_columns(self, matrix: Any, axis: int, rows: Selector, theta: Affine) -> Score:
        columns = [self.coefficient(matrix, put((k, k), axis, rows)) for k in range(theta.size)]
        varying = [column.column() for column in columns if column.number is None]
        if not varying:
            return Score.shared((theta * np.array([column.number for column in columns])).total())
        if theta.size == 1:
            return Score.shared(theta) * columns[0]
        return _product(side_by_side(columns, varying[0]), theta)


def _product(data: Column, theta: Affine) -> Score:
    if theta.values.any():
        return Score({Product(data, theta): ONE})
    return Score.fixed(Polynomial.of(Derived(_combine, (data, *theta.constant.tolist()))))


def _combine(matrix: Any, *weights: float) -> Array:
    return matrix @ np.array(weights)


def _one_hot(labels: Array, width: float) -> Any:
    if width <= FEW_GROUPS:
        return (labels[:, None] == np.arange(width)).astype(float)
    count = len(labels)
    return sp.csr_array((np.ones(count), labels.astype(int), np.arange(count + 1)), shape=(count, int(width)))


@dataclass(frozen=True, eq=False, repr=False)
class _Numeric:
    """An elementwise atom as a function of arrays, without the data that the atom's tree holds."""

    atom: Any

    @classmethod
    def of(cls, atom: Any) -> "_Numeric":
        bare = atom.copy([cp.Constant(1.0) for _ in atom.args])
        if bare.parameters():  # such as a threshold, whose changes a cached sum would miss
            raise NoRule()
        return cls(bare)

    def __call__(self, *columns: Any) -> Array:
        return np.asarray(self.atom.numeric([np.asarray(column) for column in columns]), dtype=float)

    def __repr__(self) -> str:
        return str(self.atom)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Numeric) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(type(self.atom))
