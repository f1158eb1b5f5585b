"""The compiled model, as plain data.

    minimize    the small part's objective + Σ F(x) over the terms without a bound
    subject to  the small part's constraints
                Σ F(x) <= x[j] over the terms whose bound is j, for each such j
                z_i <= 0 in every row of each term whose loss is Nonpositive

A term on stored rows is the sum F(x) = Σ_i weight_i·loss(z_i) + tilt_i·z_i. On a stream it is the mean.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import cast

import numpy as np
import scipy.sparse as sp

from cvx_sa.arrays import Array, Matrix, principal
from cvx_sa.ipm.program import Program
from cvx_sa.losses.base import Loss
from cvx_sa.rows.columns import Column, factored
from cvx_sa.rows.stored import Rows
from cvx_sa.rows.stream import StreamRows


@dataclass(frozen=True)
class Part:
    """Adds scale_i·(data_i · c) to some of a row's scores, each with its own `width` entries c of θ."""

    data: Column | None  # (rows, width), dense or sparse; None for a column of ones
    width: int
    scale: Column = 1.0  # (rows,), or (rows, len(scores))
    scores: tuple[int, ...] = (0,)


@dataclass(frozen=True, eq=False)
class Term:
    """A loss of the scores z_i = Σ parts + offset_i.

    The parts take their coefficients from θ = coefficients @ x + shift: part by part, and within a part
    score by score.
    """

    loss: Loss
    rows: Rows | StreamRows  # terms over the same rows share this object, and one pass reads it for all
    parts: tuple[Part, ...]
    coefficients: sp.csr_array
    shift: Array
    offset: Column = 0.0  # (rows,), or (rows, scores) for a loss of several
    weight: Column = 1.0  # (rows,), nonnegative
    tilt: Column = 0.0  # shaped as the offset
    scores: int = 1
    bound: int | None = None
    root: bool = False  # the term is √F; for squares and squared hinges without a tilt

    def theta(self, x: Array) -> Array:
        return self.coefficients @ x + self.shift

    @property
    def freedom(self) -> float:
        """The count of unknowns by which samples are sized. A row of several scores tells more."""
        return float(len(self.shift) / np.sqrt(self.scores))

    def multiple_of(self, other: "Term") -> float:
        """The positive number that the other term is multiplied by here, or 0 if none is plain to see."""
        if self is other:
            return 1.0
        (weight, weights), (old_weight, old_weights) = factored(self.weight), factored(other.weight)
        (tilt, tilts), (old_tilt, old_tilts) = factored(self.tilt), factored(other.tilt)
        is_alike = (
            all(
                getattr(self, name) == getattr(other, name)
                for name in ("loss", "rows", "parts", "offset", "bound", "root")
            )
            and (weights, tilts) == (old_weights, old_tilts)
            and math.isclose(tilt * old_weight, old_tilt * weight, rel_tol=1e-15)
            and np.array_equal(self.shift, other.shift)
            and self.coefficients.shape == other.coefficients.shape
            and (self.coefficients != other.coefficients).nnz == 0
        )
        return weight / old_weight if is_alike and weight * old_weight > 0 else 0.0

    def finish(self, total: float) -> float:
        """The term's value, given the sum F."""
        return float(np.sqrt(total)) if self.root else total

    @cached_property
    def columns(self) -> Array:
        """The unknowns that the term depends on."""
        return np.unique(self.coefficients.indices)

    def pull_back(self, gradients: Matrix) -> Matrix:
        """From gradients in θ, along the first axis, to gradients in x[columns]."""
        if self._factor is None:
            return self._transposed @ gradients
        gradients = gradients if self._order is None else gradients[self._order]
        return gradients if self._factor == 1 else self._factor * gradients

    def pull_back_hessian(self, hessian: Array) -> Array:
        """Where an unknown's parts cancel, as a fixed return and its mean do, what is left is noise."""
        if self._factor is not None:
            hessian = hessian if self._order is None else principal(hessian, self._order)
            return hessian if abs(self._factor) == 1 else self._factor**2 * hessian
        pulled = self.pull_back(self.pull_back(hessian).T)
        parts = abs(self._transposed) @ np.sqrt(np.abs(np.diag(hessian)))
        is_real = np.diag(pulled) > 1e-14 * parts**2
        return pulled if is_real.all() else pulled * is_real * is_real[:, None]

    @cached_property
    def _factor(self) -> float | None:
        """In the usual case, θ is just those unknowns in some order, times one number."""
        matrix, count = self.coefficients, len(self.shift)
        one_each = np.array_equal(matrix.indptr, np.arange(count + 1)) and len(self.columns) == count
        return matrix.data[0] if one_each and len(np.unique(matrix.data)) == 1 else None

    @cached_property
    def _order(self) -> Array | None:
        """Then the place of each in θ, unless that is their own order."""
        indices = self.coefficients.indices
        return None if np.array_equal(indices, self.columns) else np.argsort(indices)

    @cached_property
    def _transposed(self) -> sp.csc_array:
        matrix = self.coefficients
        places = np.searchsorted(self.columns, matrix.indices)
        return sp.csc_array((matrix.data, places, matrix.indptr), (len(self.columns), len(self.shift)))

    @cached_property
    def detached(self) -> "Term":
        """The term without its rows, light enough to send to a worker."""
        return replace(self, rows=cast(Rows, None))


@dataclass(frozen=True, eq=False)
class NoisyTerm:
    """A convex objective term of u = coefficients @ x + shift, known through an unbiased noisy gradient."""

    gradient: Callable[[Array, np.random.Generator], Array]
    value: Callable[[Array], float] | None
    coefficients: sp.csr_array
    shift: Array
    weight: float = 1.0


@dataclass(frozen=True)
class Model:
    small: Program
    terms: tuple[Term, ...] = ()
    noisy: tuple[NoisyTerm, ...] = ()
    start: Array | None = None  # a guess at x, feasible or not; it puts each perspective's scale above zero
    parametric: bool = False  # whether it has Parameters, and so is likely to be solved again

    @property
    def is_stored(self) -> bool:
        return not self.noisy and all(isinstance(term.rows, Rows) for term in self.terms)
