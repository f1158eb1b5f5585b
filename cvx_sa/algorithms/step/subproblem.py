"""One step: the small part, with each term replaced by its exact tangent and a sampled remainder."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from cvx_sa.algorithms.step.builder import Block, Builder, Row
from cvx_sa.algorithms.step.merging import solve_in_groups
from cvx_sa.algorithms.step.noise import level_where_flat, without_noise
from cvx_sa.algorithms.step.remainders import Inverse, LiveRows, add_live_rows, add_quadratic, add_root
from cvx_sa.algorithms.step.tangents import Bend, solve_by_tangents
from cvx_sa.arrays import Array
from cvx_sa.ipm import solver
from cvx_sa.ipm.program import Duals, Program, Solution, Status
from cvx_sa.losses.piecewise_linear import Nonpositive
from cvx_sa.model import Term


@dataclass(frozen=True)
class Local:
    """A term near the centre. The gradient and the Hessian are in θ, and of F even if the term is √F."""

    term: Term
    value: float
    gradient: Array
    magnitude: float
    hessian: Array | None = None
    live: LiveRows | None = None
    may_be_flat: bool = False  # whether the Hessian may be singular


@dataclass(frozen=True)
class Step:
    status: Status
    x: Array  # where it ends; a ray if the subproblem is unbounded
    change: float  # in the subproblem's objective, from the centre
    least_change: float  # its dual bound
    duals: Duals  # of the small part
    multipliers: dict[int, float]  # by the unknown that bounds a sum of terms
    live_duals: list[Array | None]  # by term; see `Inverse`
    solution: Solution


class Quadratic(NamedTuple):
    """The terms of one row over the same unknowns. Their slopes may cancel, so noise is judged in the sum."""

    row: Row
    columns: Array
    gradient: Array
    hessian: Array
    magnitude: float
    may_be_flat: bool

    def plus(self, other: "Quadratic") -> "Quadratic":
        sums = self.gradient + other.gradient, self.hessian + other.hessian, self.magnitude + other.magnitude
        return Quadratic(self.row, self.columns, *sums, self.may_be_flat and other.may_be_flat)

    def add_to(self, builder: Builder) -> Bend | None:
        """In a limit it adds only the tangent, and returns the rest."""
        row, columns, gradient, hessian, magnitude, may_be_flat = self
        gradient = without_noise(gradient, hessian, magnitude, each_entry=row.index is not None)
        if may_be_flat and not builder.small.P.diagonal()[columns].all():
            gradient = level_where_flat(gradient, hessian, magnitude)
        row.add(columns, gradient)
        if row.index is not None:
            return Bend(row, columns, hessian, magnitude)
        builder.add_square(columns, hessian)
        builder.magnitude += magnitude
        return None


def solve_subproblem(
    small: Program,
    centre: Array,
    locals_: Sequence[Local],
    tol: float,
    gap: float | None = None,
    warm: Step | None = None,
    prices: Mapping[int, float] | None = None,
    slacks: Mapping[int, float] | None = None,
) -> Step:
    """With `prices` it ignores the objective, and minimises the sums' priced excess over their bounds.

    `slacks` ease those bounds. Both are keyed by the unknown that bounds the sum.
    """
    bounds = sorted({local.term.bound for local in locals_ if local.term.bound is not None})
    builder = Builder(small, centre, len(bounds))
    rows = dict(zip(bounds, builder.sums, strict=True))
    for bound, row in rows.items():
        row.constant -= centre[bound] + (slacks[bound] if slacks else 0.0)
        row.add(np.array([bound]), -np.ones(1))
        if prices is not None:
            excess = builder.unknowns(1)
            builder.add_nonneg([(excess, np.ones((1, 1)))], np.zeros(1))
            row.add(excess, -np.ones(1))
            builder.objective.add(excess, np.array([prices[bound]]))

    inverses: list[Inverse | None] = []
    quadratics: dict[tuple[int | None, bytes], Quadratic] = {}
    for local in locals_:
        term, live = local.term, local.live
        row = builder.objective if term.bound is None else rows[term.bound]
        if prices is not None and row is builder.objective and not isinstance(term.loss, Nonpositive):
            inverses.append(None)
            continue
        columns, gradient = term.columns, term.pull_back(local.gradient)
        hessian = None if local.hessian is None else term.pull_back_hessian(local.hessian)
        if row is not builder.objective:
            row.constant += term.finish(local.value)
        if term.root:
            assert hessian is not None
            add_root(builder, row, columns, local.value, gradient, hessian)
        elif hessian is None:
            row.add(columns, gradient)
        else:
            own, key = (
                Quadratic(row, columns, gradient, hessian, local.magnitude, local.may_be_flat),
                (term.bound, columns.tobytes()),
            )
            quadratics[key] = quadratics[key].plus(own) if key in quadratics else own
        inverses.append(add_live_rows(builder, row, live) if live is not None and len(live.indices) else None)
    bends = [bend for each in quadratics.values() if (bend := each.add_to(builder))]

    solution, last = None, None if warm is None else warm.solution
    if bends and not builder.hinges:
        guesses = {rows[bound].index: price for bound, price in (warm.multipliers if warm else {}).items()}
        solution = solve_by_tangents(builder.program(prices is None), bends, guesses, tol, gap, last)
    if solution is None:
        for bend in bends:
            add_quadratic(builder, bend.row, bend.columns, bend.hessian, 1e-2 * bend.magnitude)
        solution = solve_in_groups(builder.program(prices is None), tol, gap, last)
    duals, size = solution.duals, small.size
    return Step(
        solution.status,
        solution.x[:size] if solution.status == Status.UNBOUNDED else builder.point(solution.x),
        solution.objective,
        solution.dual_objective,
        builder.small_duals(duals),
        {bound: float(duals.z[row.index]) for bound, row in rows.items()},
        [None if inverse is None else inverse(duals) for inverse in inverses],
        solution,
    )


def nearest_feasible(small: Program, x: Array, tol: float, metric: Sequence[Block] = ()) -> Step:
    """The projection of x on the small part's constraints, in the sum of these squares if there are any."""
    builder = Builder(small, x, 0)
    identity = sp.eye_array if small.size > 500 else np.eye
    for columns, matrix in metric or [(np.arange(small.size), identity(small.size))]:
        builder.add_square(columns, matrix)
    solution = solver.solve(builder.program(with_objective=False), tol=tol)
    return Step(
        solution.status,
        builder.point(solution.x),
        0.0,
        -np.inf,
        builder.small_duals(solution.duals),
        {},
        [],
        solution,
    )
