"""Means over a stream: `expectation`, `chance`, and their sample averages."""

import itertools
from numbers import Integral, Real
from typing import Any

import cvxpy as cp
import numpy as np
from cvxpy.atoms.affine.promote import Promote
from cvxpy.atoms.atom import Atom
from cvxpy.constraints.nonpos import Inequality
from cvxpy.expressions.expression import Expression

from cvx_sa.arrays import dense
from cvx_sa.modeling.stream import OUTSIDE, Stream, StreamField, fields_in
from cvx_sa.rows.columns import Batch
from cvx_sa.rows.reader import Reader


class Expectation(Atom):
    """The mean of an expression with one entry a row. A solve leaves its value in `estimate`."""

    def __init__(self, expr: Any):
        super().__init__(expr)
        self.stream = _stream_of(self.args[0])
        self.estimate: float | None = None
        if self.args[0].shape not in ((self.stream.rows,), (self.stream.rows, 1)):
            raise ValueError(
                "An expectation takes one entry for each row of the stream. Leave the mean over rows to it,"
                " and reduce several entries a row with axis=1, as in cp.sum(expr, axis=1)."
            )

    def name(self) -> str:
        return f"expectation({self.args[0].name()})"

    def shape_from_args(self) -> tuple[int, ...]:
        return ()

    def sign_from_args(self) -> tuple[bool, bool]:
        return self.args[0].is_nonneg(), self.args[0].is_nonpos()

    def is_constant(self) -> bool:
        return False  # even the mean of a field alone is unknown until the stream is read

    def is_atom_convex(self) -> bool:
        return True

    def is_atom_concave(self) -> bool:
        return True

    def is_incr(self, idx: int) -> bool:
        return True

    def is_decr(self, idx: int) -> bool:
        return False

    def numeric(self, values: list[Any]) -> Any:
        return np.mean(values[0])

    def _value_impl(self) -> Any:
        return None if self.estimate is None else np.float64(self.estimate)

    def _grad(self, values: list[Any]) -> list[None]:
        return [None]

    def copy(self, args: Any = None, id_objects: Any = None) -> Any:
        if args is not None and not fields_in(args[0]):  # another solver's reduction has replaced the rows
            raise cp.SolverError(OUTSIDE)
        return super().copy(args, id_objects)

    def canonicalize(self) -> Any:
        raise cp.SolverError(OUTSIDE)


def expectation(expr: Any) -> Expectation:
    """The mean of `expr` over its stream's rows. A field used twice is the same draw."""
    return Expectation(expr)


def chance(constraint: Any, probability: float) -> Any:
    """A convex constraint under which `constraint` holds on a random row with at least this probability.

    It asks for CVaR(lhs − rhs) <= 0. Where a row has several entries, they hold together.
    """
    if not isinstance(constraint, Inequality):
        raise ValueError("chance takes an inequality in a stream's fields, such as X @ w <= y.")
    if not (isinstance(probability, Real) and 0 < float(probability) < 1):
        raise ValueError(f"The probability must lie strictly between 0 and 1, not {probability!r}.")
    excess = constraint.expr
    if excess.ndim == 2 and excess.shape[1] > 1:
        excess = cp.max(excess, axis=1)
    quantile = cp.Variable(name="quantile")
    return quantile + expectation(cp.pos(excess - quantile)) / (1 - probability) <= 0


def sample_average(problem: cp.Problem, n: int, seed: int = 0) -> cp.Problem:
    """The problem, over the same variables, with each expectation replaced by its mean on `n` rows."""
    if not (isinstance(n, Integral) and n > 0):
        raise ValueError(f"The number of draws must be a positive integer, not {n!r}.")
    samples: dict[Stream, Batch] = {}
    seeds = (np.random.default_rng([seed, index]) for index in itertools.count())

    def averaged(node: Any) -> Any:
        if isinstance(node, StreamField):
            raise ValueError(OUTSIDE)
        if isinstance(node, Expectation):
            if node.stream not in samples:
                reader = Reader(node.stream, next(seeds))
                samples[node.stream] = reader.take(n)
                if reader.count < n:
                    raise ValueError(f"The stream ended after {reader.count:,} of the {n:,} rows asked for.")
            return cp.sum(on_rows(node.args[0], samples[node.stream])) / n
        return node.copy([averaged(arg) for arg in node.args]) if fields_in(node) else node

    return cp.Problem(averaged(problem.objective), [averaged(each) for each in problem.constraints])


def on_rows(expr: Any, batch: Batch) -> Expression:
    """The expression with the batch's arrays in place of its stream's fields."""
    nominal, count = _stream_of(expr).rows, next(iter(batch.values())).shape[0]
    constants = {field.key: cp.Constant(batch[field.key]) for field in fields_in(expr)}

    def resized(shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(count if size == nominal else size for size in shape)

    def rebuilt(node: Any) -> Any:
        if isinstance(node, StreamField):
            return constants[node.key]
        if nominal not in node.shape and not fields_in(node):
            return node
        if not node.args:
            return _repeated(node, nominal, count)
        args = [rebuilt(arg) for arg in node.args]
        if isinstance(node, Promote | cp.broadcast_to):
            return type(node)(args[0], resized(node.shape))
        if isinstance(node, cp.reshape):
            return cp.reshape(args[0], resized(node.shape), order=node.order)
        if isinstance(node, cp.atoms.affine.index.index):
            whole = (slice(0, nominal, 1), slice(0, nominal, None))
            key = tuple(slice(None) if part in whole else part for part in node.key)
            return cp.reshape(args[0][key], resized(node.shape), order="F")
        return node.copy(args)

    return rebuilt(expr)


def _repeated(leaf: Any, nominal: int, count: int) -> Expression:
    """A constant that is the same in every row, such as the ones of a broadcast, for `count` rows."""
    axis = leaf.shape.index(nominal)
    if isinstance(leaf, cp.Constant):
        first = dense(leaf.value).take([0], axis)
        if (dense(leaf.value) == first).all():
            return cp.Constant(first.repeat(count, axis))
    raise ValueError("Inside an expectation, only the stream's fields may differ from row to row.")


def _stream_of(expr: Any) -> Stream:
    streams = {field.stream for field in fields_in(expr)}
    if len(streams) != 1:
        raise ValueError(
            f"A row expression must use the fields of exactly one stream, not of {len(streams)}."
        )
    return streams.pop()
