"""Expressions as a tape for differentiation: affine maps between steps, each an atom or a sum over rows."""

from collections.abc import Sequence
from typing import Any

import cvxpy as cp
import numpy as np
import scipy.sparse as sp
from cvxpy.atoms.affine.affine_atom import AffAtom

from cvx_sa.arrays import Array
from cvx_sa.compiler import exact
from cvx_sa.compiler.affine import Affine
from cvx_sa.compiler.closing import drafts_of
from cvx_sa.compiler.errors import NoRule
from cvx_sa.compiler.found import Total
from cvx_sa.compiler.functions import RowFunction
from cvx_sa.compiler.indices import Draws
from cvx_sa.compiler.shelf import Shelf, Table
from cvx_sa.compiler.steps import AtomStep, Lane, Noise, NoisyStep, Step, SumStep, SymmetricStep
from cvx_sa.compiler.trees import Trees, kind, operands
from cvx_sa.compiler.walk import Walk
from cvx_sa.modeling.expectation import Expectation
from cvx_sa.modeling.noisy import Noisy
from cvx_sa.options import Options

PLAIN_SUMS = ("Sum", "MulExpression", "norm1", "quad_over_lin")
SYMMETRIC = ("max", "min", "Pnorm", "sum_largest", "log_sum_exp")  # functions of all rows, in any order


class Tape(Walk):
    def __init__(self, variables: Sequence[Any], expressions: Sequence[Any]):
        super().__init__(Shelf(Trees()), {}, plain_sums_only=False, threads=Options().threads)
        self.few_rows = 2
        self._steps: list[tuple[Array, Step]] = []
        self._width = sum(self.declare(variable).size for variable in variables)
        self._outputs = Affine.stack([self.affine(expr) for expr in expressions])
        self._seed = self._outputs.sparse(self.small.size)
        read = np.concatenate([np.zeros(0, dtype=np.intp), *(step.inputs for _, step in self._steps)])
        self._is_inner = [bool(np.isin(places, read).any()) for places, _ in self._steps]
        self._last: Array | None = None

    def values(self, x: Array, noise: Noise | None = None) -> Array:
        u = self._inner_values(x).copy()
        for (places, step), is_inner in zip(self._steps, self._is_inner, strict=True):
            if not is_inner:
                u[places] = step.value(u, noise)
        return self._outputs(u)

    def jacobian(self, x: Array, noise: Noise | None = None) -> Array:
        """Each step draws its own sample, so the chain rule's products are unbiased too."""
        u, total = self._inner_values(x), self._seed
        for places, step in reversed(self._steps):
            total = total + total[:, places] @ sp.csr_array(step.jacobian(u, noise))
        return total[:, : self._width].toarray()

    def _inner_values(self, x: Array) -> Array:
        if self._last is None or not np.array_equal(self._last[: self._width], x):
            u = np.concatenate([x, np.zeros(self.small.size - self._width)])
            for (places, step), is_inner in zip(self._steps, self._is_inner, strict=True):
                if is_inner:
                    u[places] = step.value(u, None)
            self._last = u
        return self._last

    def _record(self, step: Step, size: int = 1) -> Affine:
        result = self.small.unknowns(size)
        self._steps.append((result.columns, step))
        return result

    def _any(self, expr: Any) -> Affine:
        if self.trees.is_constant(expr):
            return Affine.fixed(self.trees.flat(expr))
        if isinstance(expr, Noisy):
            return self._record(NoisyStep(expr, self.affine(expr.args[0])))
        if kind(expr) == "norm_inf":  # for which CVXPY has no gradient
            return self.affine(cp.max(cp.abs(expr.args[0]), axis=expr.axis, keepdims=expr.keepdims))
        if isinstance(expr, Expectation) or self.reductions.length(expr):
            try:
                return Affine.stack([self._record(step) for step in self._row_steps(expr)])
            except NoRule:
                pass
        if isinstance(expr, AffAtom) and (own := exact.apply(expr, self)) is not None:
            return own
        if not operands(expr):
            raise NotImplementedError(f"There are no oracles for {kind(expr)}.")
        args = [
            self.trees.value(arg) if self.trees.is_constant(arg) else self.affine(arg) for arg in expr.args
        ]
        return self._record(AtomStep(expr, args), expr.size)

    def _row_steps(self, expr: Any) -> list[Step]:
        if kind(expr) in SYMMETRIC and expr.size == 1:
            return [
                SymmetricStep(expr, [self._lane(*each) for each in self.reductions.read(expr.args[0], None)])
            ]
        totals = [Total() for _ in range(expr.size)]
        if isinstance(expr, Expectation):
            self.reductions.add_expectation(expr, 1.0, totals[0])
        elif kind(expr) in PLAIN_SUMS and (kind(expr) != "quad_over_lin" or expr.args[1].is_constant()):
            for entry, total in enumerate(totals):
                self.reductions.add(expr, entry, 1.0, total)
        else:
            raise NoRule()
        return [SumStep([self._lane(each.table, each.function) for each in total.sums]) for total in totals]

    def _lane(self, table: Table, function: RowFunction) -> Lane:
        drafts = drafts_of(function, table, self)
        rows = self.shelf.table(table, set().union(*(draft.keys() for draft in drafts)))
        terms = [draft.term(rows, self.small.size).detached for draft in drafts]
        return Lane(terms, [draft.theta for draft in drafts], rows, isinstance(table, Draws), self.threads)
