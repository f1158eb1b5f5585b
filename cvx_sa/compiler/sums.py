"""Reductions over rows: each becomes sums of losses, with a new unknown where it needs one."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import scipy.sparse as sp
from cvxpy.atoms.affine.reshape import reshape
from cvxpy.atoms.axis_atom import AxisAtom

from cvx_sa.compiler import compositions as compose
from cvx_sa.compiler.affine import Affine
from cvx_sa.compiler.closing import close
from cvx_sa.compiler.errors import NoRule, Split
from cvx_sa.compiler.found import Sum, Total
from cvx_sa.compiler.functions import Product, RowFunction, Score
from cvx_sa.compiler.indices import Draws, Index, Lane, along, lanes, put
from cvx_sa.compiler.small import EXP, Block
from cvx_sa.compiler.trees import is_matrix_product, kind
from cvx_sa.losses.exponential import Exponential
from cvx_sa.losses.piecewise_linear import Hinge, Nonpositive
from cvx_sa.losses.power import AbsolutePower, FallingPower
from cvx_sa.losses.square import Square
from cvx_sa.rows.columns import Field

if TYPE_CHECKING:
    from cvx_sa.compiler.walk import Walk

FEW_ENTRIES = 32  # the most entries of a vector of reductions
SPARSE_ROW = 5  # up to this many nonzeros a row, a matrix that is not tall makes a sparse LP or QP

Rowwise = list[tuple[int, RowFunction]]


class Reductions:
    def __init__(self, walk: "Walk"):
        self.walk, self.trees, self.reader, self.small = walk, walk.trees, walk.reader, walk.small

    def length(self, expr: Any) -> int:
        """How many rows each entry of the expression reduces, or 0 if it is no reduction over rows."""
        if isinstance(expr, AxisAtom) and expr.size:
            length = expr.args[0].size // expr.size
        elif is_matrix_product(expr):
            length = expr.args[0].shape[-1] if all(0 < arg.ndim <= 2 for arg in expr.args) else 0
        else:
            return 0
        return length if length >= self.walk.least_rows(expr) and expr.size <= min(length, FEW_ENTRIES) else 0

    def add_entries(self, expr: Any, weight: float, total: Total) -> None:
        """Adds weight·sum(expr)."""
        self._add(self.read(expr, None), weight, total)

    def add_few(self, expr: Any, weight: float, total: Total) -> None:
        """The same for few rows, if a loss may have no minimiser, which only the row algorithm can tell.

        A linear function of several scores a row may be the tilt of such a loss.
        """
        if is_matrix_product(expr) and expr.size == 1:
            rows = self._inner_product(expr, 0, least=1)
        else:
            rows = self.read(expr, None, least=1) if expr.size > 1 else [(1, self.reader.single(expr))]
        losses = [each.loss for _, function in rows for each in function.summands]
        is_tilt = expr.ndim == 2 and not losses and all(self.width(function)[0] for _, function in rows)
        if not (is_tilt or any(getattr(loss, "asymptotic", False) for loss in losses)):
            raise NoRule()
        self._add(rows, weight, total)

    def add_expectation(self, atom: Any, weight: float, total: Total) -> None:
        draws, rowwise = Draws(atom.stream, atom.stream.rows), atom.args[0]
        try:
            function = self.reader.at(rowwise, (draws, 0)[: rowwise.ndim])
        except Split:
            raise NotImplementedError("An expectation cannot stack rows.") from None
        except NoRule as failure:
            reason = failure.reason or "its rows are not independent"
            raise NotImplementedError(f"This expectation cannot be sampled: {reason}.") from None
        total.sums.append(
            Sum(draws, function * weight if weight else RowFunction(), expectation=(atom, weight))
        )

    def add(self, expr: Any, entry: int, weight: float, total: Total) -> None:
        """Adds weight times one entry of a reduction."""
        if is_matrix_product(expr):
            return self._add(self._inner_product(expr, entry), weight, total)
        arg, name = expr.args[0], kind(expr)
        if arg.ndim > 2 and expr.size > 1:
            raise NoRule()
        rows = self.read(
            arg, None if expr.size == 1 else put((entry, entry), int(np.ravel(expr.axis)[0]), None)
        )
        sense = self.walk.sense(arg)
        if not weight:  # only the domains are left
            return self._add(rows, 0.0, total)
        match name:
            case "Sum":
                self._add(rows, weight, total)
            case "norm1":
                self._add(_each(rows, lambda f: compose.absolute(f, sense)), weight, total)
            case "quad_over_lin":
                self._squares(
                    _each(rows, lambda f: compose.even(Square(), f * sense)), expr.args[1], weight, total
                )
            case "Pnorm" if expr.p > 1:
                self._norm(_each(rows, lambda f: f * sense), float(expr.p), weight, total)
            case "max":
                self._extreme(rows, weight, total)
            case "min":
                self._extreme(_each(rows, lambda f: f * -1.0), -weight, total)
            case "norm_inf":
                self._extreme(_each(rows, lambda f: compose.absolute(f, sense)), weight, total)
            case "sum_largest":
                self._tail(rows, float(expr.k), weight, total)
            case "log_sum_exp":
                self._log_sum_exp(rows, weight, total)
            case _:
                raise NoRule(f"{name} is not a sum over rows")
        return None

    def constrain(self, rows: Rowwise) -> None:
        """Every row's function is at most zero."""
        if self.walk.plain_sums_only:
            raise NoRule()
        for count, function in rows:
            pieces = function.pieces("a constraint or a maximum over rows")
            domain = RowFunction.sum(RowFunction.of(Nonpositive(), piece) for piece in pieces)
            close(Total(sums=[Sum(count, domain)]), self.walk)

    def width(self, function: RowFunction) -> tuple[int, float]:
        """The number of data columns that its losses read, and their nonzeros a row."""
        scores = [score for summand in function.summands for score in summand.scores] or [function.linear]
        widths = {key.data: key.theta.size for score in scores for key in score.only(Product) if key.data}
        stored = [self.walk.shelf.array(data.key) if isinstance(data, Field) else None for data in widths]
        filled = (
            array.nnz / array.shape[0] if array is not None and sp.issparse(array) else np.inf
            for array in stored
        )
        return sum(widths.values()), sum(filled) if widths else np.inf

    def read(self, expr: Any, lane: Lane | None, least: int = 0) -> Rowwise:
        """One lane of an expression, or all of it."""
        while lane is None and isinstance(expr, reshape):
            expr = expr.args[0]
        chosen = [lane] if lane else list(lanes(expr.shape))
        return self._segments(
            partial(self.reader.at, expr),
            chosen,
            expr.shape[chosen[0].index(None)],
            least or self.walk.least_rows(expr),
        )

    def _inner_product(self, expr: Any, entry: int, least: int = 0) -> Rowwise:
        left, right = expr.args
        if not (0 < left.ndim <= 2 and 0 < right.ndim <= 2):
            raise NoRule()
        index = tuple(map(int, np.unravel_index(entry, expr.shape, order="F"))) if expr.shape else ()
        index = index or (0,) * (left.ndim + right.ndim - 2)
        sides = [(left, (*index[: left.ndim - 1], None)), (right, (None, *index[left.ndim - 1 :]))]
        (factor, factor_lane), (other, other_lane) = sides if self.trees.is_constant(left) else sides[::-1]

        def read(index: Index) -> RowFunction:
            function = self.reader.at(other, along(other_lane, index[0]))
            return function * self.reader.coefficient(factor, along(factor_lane, index[0]))

        return self._segments(read, [(None,)], left.shape[-1], least or self.walk.least_rows(expr))

    def _segments(
        self, read: Callable[[Index], RowFunction], chosen: list[Lane], count: int, least: int
    ) -> Rowwise:
        found = [each[1:] for lane in chosen for each in self.reader.segments(read, lane, range(count))]
        if max(count for count, _ in found) < least:
            raise NoRule()
        return found

    def _add(self, rows: Rowwise, weight: float, total: Total, root: bool = False) -> None:
        for count, function in rows:
            if not function.summands:
                is_refused = False
            elif self.walk.plain_sums_only:
                is_refused = root or total is not self.walk.objective
            else:
                is_refused = self._is_sparse_program(count, function)
            if is_refused:
                raise NoRule()
            total.sums.append(Sum(count, function * weight, root))

    def _is_sparse_program(self, count: int, function: RowFunction) -> bool:
        if not all(isinstance(summand.loss, Hinge | Square) for summand in function.summands):
            return False
        width, filled = self.width(function)
        return filled <= SPARSE_ROW and count < 4 * width

    def _new_unknown(self, weight: float, total: Total) -> RowFunction:
        unknown = self.small.unknowns()
        total.exact.append(unknown * weight)
        return RowFunction(Score.shared(unknown))

    def _squares(self, rows: Rowwise, denominator: Any, weight: float, total: Total) -> None:
        if (number := self.trees.number(denominator)) is not None:
            if not number > 0:
                raise NoRule()
            return self._add(rows, weight / number, total)
        scale = Score.shared(self.small.positive(self.walk.affine(denominator)))
        return self._add(_each(rows, lambda f: compose.perspective(f, scale)), weight, total)

    def _norm(self, rows: Rowwise, p: float, weight: float, total: Total) -> None:
        powers = _each(rows, lambda f: compose.even(Square() if p == 2 else AbsolutePower(p), f))
        if p != 2:  # ‖r‖ <= t where Σ t·|r / t|^p <= t
            bound, inner = self.small.positive(self.small.unknowns()), Total()
            self._add(_each(powers, lambda f: compose.perspective(f, Score.shared(bound))), 1.0, inner)
            self.small.at_most_zero(close(inner, self.walk) - bound)
            return total.exact.append(bound * weight)
        singles = [(count, replace(f, summands=(each,))) for count, f in powers for each in f.summands]
        if len(singles) == 1:
            return self._add(singles, weight**2, total, root=True)
        roots = [Total() for _ in singles]
        for single, root in zip(singles, roots, strict=True):
            self._add([single], 1.0, root, root=True)
        return total.exact.append(
            self.small.norm(Affine.stack([close(root, self.walk) for root in roots])) * weight
        )

    def _extreme(self, rows: Rowwise, weight: float, total: Total) -> None:
        if any(self._is_sparse_program(count, function) for count, function in rows):
            raise NoRule()
        bound = self._new_unknown(weight, total)
        self.constrain(_each(rows, lambda f: f - bound))

    def _tail(self, rows: Rowwise, k: float, weight: float, total: Total) -> None:
        """The sum of the k largest is the least k·t + Σ pos(r − t)."""
        if k < sum(count for count, _ in rows):
            threshold = self._new_unknown(weight * k, total)
            rows = _each(rows, lambda f: compose.maximum([RowFunction(), f - threshold]))
        self._add(rows, weight, total)

    def _log_sum_exp(self, rows: Rowwise, weight: float, total: Total) -> None:
        """It is the least t + Σ exp(r − t) − 1. The unknown is t − log N, which is of the size of r."""
        count = sum(count for count, _ in rows)
        if any(function.summands for _, function in rows):
            return self._log_sum_of_powers(
                _each(rows, compose.exponential_of_logarithm), count, weight, total
            )
        level = self._new_unknown(weight, total)
        total.exact.append(Affine.fixed(weight * (np.log(count) - 1)))
        shares = _each(rows, lambda f: RowFunction.of(Exponential(), (f - level).affine("log_sum_exp")))
        self._add(shares, weight / count, total)

    def _log_sum_of_powers(self, rows: Rowwise, count: int, weight: float, total: Total) -> None:
        """For p < 0, log mean(c·z^p) is the least p·log(s) with mean(c·s·(z / s)^p) <= s."""
        exponents = {cast(FallingPower, function.summands[0].loss).p for _, function in rows}
        if len(exponents) > 1:
            raise NoRule()
        scale, logarithm, inner = self.small.positive(self.small.unknowns()), self.small.unknowns(), Total()
        self._add(_each(rows, lambda f: compose.perspective(f, Score.shared(scale))), 1 / count, inner)
        self.small.at_most_zero(close(inner, self.walk) - scale)
        self.small.blocks.append(Block(EXP, Affine.stack([logarithm, Affine.fixed(1.0), scale]) * -1.0))
        total.exact.append((logarithm * exponents.pop() + Affine.fixed(np.log(count))) * weight)


def _each(rows: Rowwise, rule: Callable[[RowFunction], RowFunction]) -> Rowwise:
    return [(count, rule(function)) for count, function in rows]
