"""The model with what a track keeps in place of each stream."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from cvx_sa.algorithms.step.remainders import square_root
from cvx_sa.algorithms.step.subproblem import Local, solve_subproblem
from cvx_sa.algorithms.stored.solver import solve_stored
from cvx_sa.algorithms.streaming.far import Held
from cvx_sa.algorithms.streaming.softening import has_domain
from cvx_sa.algorithms.streaming.tally import Tally
from cvx_sa.algorithms.streaming.track import Track
from cvx_sa.arrays import Array
from cvx_sa.ipm.program import Program, Status
from cvx_sa.losses.base import KinkedLoss
from cvx_sa.losses.piecewise_linear import Nonpositive
from cvx_sa.losses.square import Square
from cvx_sa.model import Model, Part, Term
from cvx_sa.options import Options
from cvx_sa.report import Report, Result, TermResult
from cvx_sa.rows.columns import Batch, Column, Derived, Field, row_count
from cvx_sa.rows.stored import Rows

SOLVED = (Status.OPTIMAL, Status.INACCURATE)


class Kept(NamedTuple):
    term: Term  # the model's own, of which the rows are a part
    rows: Held
    times: Array | float


@dataclass(frozen=True)
class Version:
    """A stream as the track's held rows, each counted so many `times`, and a tally for all its other rows.

    The track's sample says how the tally's sharp terms bend.
    """

    track: Track
    tally: Tally
    times: Array | float = 1.0
    sample_times: Array | float = 1.0

    def kept(self) -> list[Kept]:
        """The rows that stand beside the quadratics."""
        stage, rows = self.track.stage, self._split[1]
        held = [Kept(stage.terms[k], part, self.times) for k, part in enumerate(self.track.held_terms)]
        sharp = stage.sharp.items() if rows else ()
        return held + [Kept(stage.terms[k], Held(term, rows, self._count), 1.0) for k, term in sharp]

    def values(self) -> Array:
        """Each term's mean, at the stage's point."""
        held = [part.value(self.track.stage.x, self.times) for part in self.track.held_terms]
        return self.tally.value / self._count + (held or 0.0)

    def quadratics(self) -> list[Local]:
        """The tally's part of the means, less the sample's."""
        tally, stage, n, sizes = self._split[0], self.track.stage, self._count, self.tally.magnitudes()
        # Along a flat direction, as with repeated columns, rounding in the gradient must not look like a ray.
        hessian = (tally.curvature + np.diag(1e-12 * tally.curvature.diagonal())) / n
        return [
            Local(term, tally.value[k] / n, tally.gradient[span] / n, sizes[k], hessian[span, span])
            for k, (term, span) in enumerate(zip(stage.terms, stage.spans, strict=True))
        ]

    @cached_property
    def _split(self) -> tuple[Tally, Batch]:
        return self.track.split(self.tally, self.sample_times)

    @property
    def _count(self) -> float:
        """The rows among which the tally's would be found."""
        return self.tally.count / (1 - self.track.held_count / self.track.count)


def solve_versions(
    model: Model, x: Array, versions: Sequence[Version], options: Options, step: bool
) -> Result:
    """The minimum with these in place of the streams. Their tallies are expanded about x.

    A `step` keeps well inside the domains of the losses; otherwise they are closed.
    """
    locals_ = {local.term: local for version in versions for local in version.quadratics()}
    fences = [fence for version in versions for fence in _fences(version.track, 0.5 if step else 0.0)]
    kept = [part for version in versions for part in version.kept()]
    if fences or kept or len(locals_) < len(model.terms):
        return _solve_with_rows(model, x, locals_, kept, fences, options)
    found = solve_subproblem(model.small, x, list(locals_.values()), tol=options.tol or 0.0)
    objective, results = model.small.objective(x) + found.change, []
    for term in model.terms:
        price = 1.0 if term.bound is None else found.multipliers[term.bound]
        results.append(TermResult(_value(locals_[term], found.x - x), price))
        objective += locals_[term].value if term.bound is None else 0.0
    return Result(found.status, found.x, objective, found.duals, tuple(results), Report())


def _solve_with_rows(
    model: Model, x: Array, locals_: dict[Term, Local], kept: list[Kept], fences: list[Term], options: Options
) -> Result:
    # Kinks are solved sooner if no other rows are in the objective, so their quadratics join the small part.
    kinked = (part.term for part in kept if isinstance(part.rows.term.loss, KinkedLoss))
    absorbed = {term: locals_[term] for term in kinked if term.bound is None}
    small = reduce(partial(_with_quadratic, x=x), absorbed.values(), model.small)
    own = {t: _as_rows(locals_[t], x) if t in locals_ else t for t in model.terms if t not in absorbed}
    terms = (*own.values(), *(part.rows.stored(part.times) for part in kept), *fences)
    result = solve_stored(replace(model, small=small, terms=terms, start=x), options)

    found = dict(zip(own, result.terms, strict=False))
    found |= {term: TermResult(_value(local, result.x - x), 1.0) for term, local in absorbed.items()}
    objective = result.objective
    for part, stored in zip(kept if result.status in SOLVED else (), result.terms[len(own) :], strict=False):
        value = part.rows.value(result.x, part.times)  # without their prior
        found[part.term] = replace(found[part.term], value=found[part.term].value + value)
        objective += value - stored.value if part.term.bound is None else 0.0
    return replace(result, objective=objective, terms=tuple(found[t] for t in model.terms if t in found))


def _value(local: Local, step: Array) -> float:
    move = local.term.coefficients @ step
    return float(local.value + move @ (local.gradient + local.hessian @ move / 2))


def _with_quadratic(small: Program, local: Local, x: Array) -> Program:
    C = local.term.coefficients
    P = sp.csr_array(C.T @ sp.csr_array(local.hessian) @ C)
    q = small.q + C.T @ local.gradient - P @ x
    return replace(small, P=small.P + P, q=q, constant=small.constant + _value(local, -x))


def _as_rows(local: Local, x: Array) -> Term:
    """The quadratic as stored rows: squares of a root of its Hessian, and one row that is only tilted."""
    assert local.hessian is not None
    term, (root, _) = local.term, square_root(local.hessian)
    linear = np.eye(1, len(root) + 1)[0]
    rows = Rows(
        {0: np.vstack([local.gradient, root]), 1: local.value * linear, 2: (1 - linear) / 2, 3: linear}
    )
    parts, shift = (Part(Field(0), len(term.shift)),), -(term.coefficients @ x)
    return Term(
        Square(), rows, parts, term.coefficients, shift, Field(1), Field(2), Field(3), bound=term.bound
    )


def _fences(track: Track, margin: float) -> list[Term]:
    """Constraints that keep the scores of the edge rows above a fraction of their least."""
    return [
        Term(
            Nonpositive(),
            Rows(track.edge),
            term.parts,
            -term.coefficients,
            -term.shift,
            mapped(partial(operator.sub, margin * width), term.offset),
        )
        for term, width in zip(track.stage.terms, track.stage.widths, strict=True)
        if has_domain(term.loss) and row_count(track.edge)
    ]


def mapped(function: partial, column: Column) -> Column:
    return Derived(function, (column,)) if isinstance(column, Field | Derived) else float(function(column))
