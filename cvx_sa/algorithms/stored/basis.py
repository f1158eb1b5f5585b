"""A model with faint columns is solved in other unknowns, whose columns can be told apart.

    x = S u,   where S is the identity but for one direction for each faint column

The data times such a direction is what is left of that column, and is worked out as rows are read. An
intercept b beside times t thus becomes b + mean(t)·w, beside t − mean(t). Where a penalty or a bound needs an
unknown that S changes, it is kept beside its u, and an equation ties the two.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import scipy.sparse as sp
from scipy.linalg import solve_triangular

from cvx_sa.algorithms.stored.faint import NOISE, Faint, data_of, is_nonlinear, places_of
from cvx_sa.arrays import Array, Matrix, dense
from cvx_sa.ipm.program import Duals, Program, Status
from cvx_sa.ipm.scaling import rescale
from cvx_sa.model import Model, Part, Term
from cvx_sa.report import Result, TermResult
from cvx_sa.rows.columns import Column, Derived, factored

GRID = 2.0**22  # products of whole numbers this large add up without rounding


@dataclass(frozen=True)
class Remnants:
    """What is left of the faint columns in one term, as more parts for it."""

    term: Term
    parts: tuple[Part, ...]
    unknowns: Array  # the one that each new entry of θ is
    moves: Array  # the old entries of θ that each stands for, as columns

    @staticmethod
    def of(term: Term, faint: Array, directions: Array) -> "Remnants":
        parts, unknowns, moves = [], [faint[:0]], [np.zeros((len(term.shift), 0))]
        all_moves = exact_product(term.coefficients, directions)
        for score in range(term.scores):
            places, own = places_of(term, score), np.zeros_like(all_moves)
            own[places] = all_moves[places]
            if (moved := own.any(axis=0)).any():
                read = np.count_nonzero(own[places], axis=1) > 0
                product = partial(exact_product, right=own[places[read]][:, moved])
                data = Derived(product, (data_of(term, score, read),))
                parts.append(Part(data, int(moved.sum()), scores=(score,)))
                unknowns.append(faint[moved])
                moves.append(own[:, moved])
        return Remnants(term, tuple(parts), np.concatenate(unknowns), np.hstack(moves))

    def fits(self, term: Term) -> bool:
        old, new = self.term.coefficients, term.coefficients
        has_same_data = (self.term.rows, self.term.parts) == (term.rows, term.parts)
        has_same_rows = _rows_that_count(self.term) == _rows_that_count(term)
        return has_same_data and has_same_rows and old.shape == new.shape and not (old != new).nnz

    def restored(self, result: TermResult) -> TermResult:
        if result.tangent is None:
            return result
        (loss, theta), width = result.tangent, len(self.moves)
        return replace(result, tangent=(loss, theta[:width] + self.moves @ theta[width:]))


@dataclass(frozen=True)
class Basis:
    """The new model's unknowns are u, except that each tied x keeps its place, and its u comes last."""

    faint: Array
    directions: Array  # their columns of S
    is_redundant: Array
    is_lost: Array
    tied: Array
    remnants: tuple[Remnants, ...]

    @staticmethod
    def of(model: Model, found: list[Faint]) -> "Basis":
        faint, directions, is_redundant, is_lost = (np.transpose(each) for each in zip(*found, strict=True))
        remnants = tuple(Remnants.of(term, faint, directions * ~is_redundant) for term in model.terms)
        return Basis(
            faint, directions, is_redundant, is_lost, _to_be_tied(model, faint, directions), remnants
        )

    def fits(self, model: Model) -> bool:
        if (model.small.size, len(model.terms)) != (len(self.directions), len(self.remnants)):
            return False
        tied = _to_be_tied(model, self.faint, self.directions)
        return set(tied) <= set(self.tied) and all(map(Remnants.fits, self.remnants, model.terms))

    def rewritten(self, model: Model) -> Model:
        terms = tuple(map(self._term, model.terms, self.remnants))
        start = None if model.start is None else self.point(model.start)
        return replace(model, small=self._small(model.small), terms=terms, start=start)

    def point(self, x: Array) -> Array:
        """The new model's point for x. Two corrections make up for the digits that cancel."""
        u, errors = np.zeros(len(x)), sp.hstack([self._S, -sp.eye_array(len(x))], "csr")
        for _ in range(3):
            error = exact_product(errors, np.append(u, x)[:, None])[:, 0]
            own = solve_triangular(self.directions[self.faint], error[self.faint], check_finite=False)
            error -= self.directions @ own
            error[self.faint] = own
            u -= error
        point = np.append(x, u[self.tied])
        point[self._places] = u
        return point

    def original_point(self, small: Program, result: Result) -> Array:
        """The x, or the ray, of the new model's result. What rests on a bound or a kink stays there."""
        x, own = exact_product(self._S, result.x[self._places, None])[:, 0], result.x[: small.size]
        if result.status == Status.UNBOUNDED:
            return x
        return np.clip(np.where(small.holds(own), own, x), small.lower, small.upper)

    def may_hide_gain(self, small: Program, x: Array, size: float) -> bool:
        """Whether x could move by its own size along a lost column, at a penalty that hides a gain.

        A score move of δ at a penalty of c can gain size·δ²/c. What is lost is at most 100 times the
        rounding of x, whose square has just proved to be within the tolerance.
        """
        for direction in self.directions.T[self.is_lost]:
            move = direction * np.abs(x[direction != 0] / direction[direction != 0]).max()
            for far in (x + move, x - move):
                is_inside = (small.lower <= far).all() and (far <= small.upper).all()
                if is_inside and small.objective(far) - small.objective(x) <= 100**2 * size:
                    return True
        return False

    def with_original_duals(self, result: Result) -> Result:
        size, duals = len(self._places), result.duals
        duals = Duals(duals.z[len(self.tied) :], duals.lower[:size], duals.upper[:size])
        return replace(result, duals=duals, terms=tuple(map(Remnants.restored, self.remnants, result.terms)))

    @cached_property
    def _places(self) -> Array:
        """Of u, among the new unknowns."""
        places = np.arange(len(self.directions))
        places[self.tied] = len(places) + np.arange(len(self.tied))
        return places

    @cached_property
    def _identity(self) -> sp.csr_array:
        """Takes the new unknowns to u."""
        return sp.eye_array(len(self._places) + len(self.tied), format="csr")[self._places]

    @cached_property
    def _S(self) -> sp.csr_array:
        return self._substituted(sp.eye_array(len(self.directions), format="csr")) @ self._identity.T

    def _without_faint(self, matrix: Matrix) -> sp.csr_array:
        others = np.setdiff1d(np.arange(len(self._places)), self.faint)
        return sp.csr_array(matrix)[:, others] @ self._identity[others]

    def _substituted(self, matrix: Matrix) -> sp.csr_array:
        """Linear functions of x, as functions of the new unknowns."""
        remnants, terms = exact_product(matrix, self.directions), abs(matrix) @ np.abs(self.directions)
        remnants[self.is_redundant & (np.abs(remnants) < 10 * NOISE * terms)] = 0
        return self._without_faint(matrix) + sp.csr_array(remnants) @ self._identity[self.faint]

    def _term(self, term: Term, remnants: Remnants) -> Term:
        blocks = [self._without_faint(term.coefficients), self._identity[remnants.unknowns]]
        return replace(
            term,
            parts=term.parts + remnants.parts,
            coefficients=sp.vstack(blocks, "csr").sorted_indices(),
            shift=np.append(term.shift, np.zeros(len(remnants.unknowns))),
        )

    def _small(self, small: Program) -> Program:
        count = len(self.tied)
        kept = sp.eye_array(small.size, small.size + count, format="csr")
        G = sp.vstack([(self._S @ self._identity - kept)[self.tied], self._substituted(small.G)], "csr")
        P = kept.T @ small.P @ kept
        return replace(
            small,
            P=P,
            q=self._substituted(small.q[None]).toarray()[0],
            l1=np.pad(small.l1, (0, count)),
            kink=np.pad(small.kink, (0, count)),
            lower=np.pad(small.lower, (0, count), constant_values=-np.inf),
            upper=np.pad(small.upper, (0, count), constant_values=np.inf),
            G=G if sp.issparse(small.G) else G.toarray(),
            h=np.pad(small.h, (count, 0)),
            cones=replace(small.cones, zero=small.cones.zero + count),
        )


def exact_product(left: Matrix, right: Array) -> Array:
    """left @ right, still accurate where nearly all digits cancel: the leading digits multiply exactly."""
    if not left.shape[0]:
        return np.zeros((0, right.shape[1]))
    units = _grid(dense(abs(left).max(axis=0)).ravel())
    left, right = rescale(left, np.ones(left.shape[0]), 1 / units), right * units[:, None]
    steps = _grid(np.abs(right).max(axis=0))
    coarse_left, coarse_right = np.rint(left), np.rint(right / steps) * steps
    return coarse_left @ coarse_right + (coarse_left @ (right - coarse_right) + (left - coarse_left) @ right)


def _grid(largest: Array) -> Array:
    """Powers of two, by which nothing is rounded."""
    return np.ldexp(1 / GRID, np.frexp(largest)[1])


def _rows_that_count(term: Term) -> list[tuple[bool, tuple[Column, ...]]]:
    """Weights and tilts, up to a factor. A column can be redundant only because some are zero."""
    return [(number != 0, columns) for number, columns in map(factored, (term.weight, term.tilt))]


def _to_be_tied(model: Model, faint: Array, directions: Array) -> Array:
    is_changed = np.count_nonzero(directions, axis=1) > np.isin(np.arange(len(directions)), faint)
    return np.flatnonzero(is_changed & is_nonlinear(model))
