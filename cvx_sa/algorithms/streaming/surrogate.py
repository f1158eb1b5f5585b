"""The model with what a track keeps in place of each stream."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from cvx_sa.algorithms.step.remainders import square_root
from cvx_sa.algorithms.step.subproblem import Local, solve_subproblem
from cvx_sa.algorithms.stored.solver import solve_stored
from cvx_sa.algorithms.streaming.far import Held
from cvx_sa.algorithms.streaming.softening import has_domain
from cvx_sa.algorithms.streaming.tally import Tally
from cvx_sa.algorithms.streaming.track import Track
from cvx_sa.arrays import Array
from cvx_sa.ipm.program import Status
from cvx_sa.losses.piecewise_linear import Nonpositive
from cvx_sa.losses.square import Square
from cvx_sa.model import Model, Part, Term
from cvx_sa.options import Options
from cvx_sa.report import Report, Result, TermResult
from cvx_sa.rows.columns import Column, Derived, Field, row_count
from cvx_sa.rows.stored import Rows

SOLVED = (Status.OPTIMAL, Status.INACCURATE)


@dataclass(frozen=True)
class Version:
    """A stream as the track's held rows, each counted so many `times`, and a tally for all its other rows."""

    track: Track
    tally: Tally
    times: Array | float = 1.0

    def values(self) -> Array:
        """Each term's mean, at the stage's point."""
        held = [part.value(self.track.stage.x, self.times) for part in self.track.held_terms]
        return self.tally.value / self._count + (held or 0.0)

    def quadratics(self) -> list[Local]:
        """The tally's part of the means."""
        tally, stage, n, sizes = self.tally, self.track.stage, self._count, self.tally.magnitudes()
        # Along a flat direction, as with repeated columns, rounding in the gradient must not look like a ray.
        hessian = (tally.curvature + np.diag(1e-12 * tally.curvature.diagonal())) / n
        return [
            Local(term, tally.value[k] / n, tally.gradient[span] / n, sizes[k], hessian[span, span])
            for k, (term, span) in enumerate(zip(stage.terms, stage.spans, strict=True))
        ]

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
    held = [(part, version.times) for version in versions for part in version.track.held_terms]
    if fences or held or len(locals_) < len(model.terms):
        terms = [_as_rows(locals_[term], x) if term in locals_ else term for term in model.terms]
        rows = [part.stored(times) for part, times in held]
        result = solve_stored(replace(model, terms=(*terms, *rows, *fences), start=x), options)
        return _without_extras(model, result, held)

    found = solve_subproblem(model.small, x, list(locals_.values()), tol=options.tol or 0.0)
    objective, results = model.small.objective(x) + found.change, []
    for term in model.terms:
        local, move = locals_[term], term.coefficients @ (found.x - x)
        value = local.value + move @ (local.gradient + local.hessian @ move / 2)
        results.append(TermResult(float(value), found.multipliers.get(term.bound, 1.0)))  # type: ignore[arg-type]
        objective += local.value if term.bound is None else 0.0
    return Result(found.status, found.x, objective, found.duals, tuple(results), Report())


def _without_extras(model: Model, result: Result, held: Sequence[tuple[Held, Array | float]]) -> Result:
    """With the values of the held rows, less their prior, counted in the model's own terms."""
    terms, objective = list(result.terms[: len(model.terms)]), result.objective
    for (part, times), found in zip(
        held if result.status in SOLVED else (), result.terms[len(terms) :], strict=False
    ):
        k, value = model.terms.index(part.term), part.value(result.x, times)
        terms[k] = replace(terms[k], value=terms[k].value + value)
        objective += value - found.value if part.term.bound is None else 0.0
    return replace(result, objective=objective, terms=tuple(terms))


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
