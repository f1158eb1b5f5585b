"""Live rows that can be one row: duplicates, and rows that end on the same side of their kink."""

from dataclasses import replace

import numpy as np
import scipy.sparse as sp

from cvx_sa.arrays import Array, Matrix, dense, scale_rows
from cvx_sa.ipm import solver
from cvx_sa.ipm.program import Hinges, Program, Solution, Status
from cvx_sa.lazy import Lazy

MANY_ROWS = 15_000
MANY_ROWS_PER_UNKNOWN = 200
FIRST_GROUPS_PER_UNKNOWN = 8


def merge_duplicates(matrix: Matrix, offset: Array) -> tuple[Array, Array]:
    """The first of each set of equal rows, and each row's set. Equal rows have equal random projections."""
    sizes = np.append(np.ones(len(offset)) @ abs(matrix), np.abs(offset).sum())
    directions = np.random.default_rng(0).uniform(1, 2, (2, len(sizes))) / np.where(sizes > 0, sizes, 1)
    real, imaginary = (matrix @ direction[:-1] + offset * direction[-1] for direction in directions)
    _, first, group = np.unique(real + 1j * imaginary, return_index=True, return_inverse=True)
    return first, group


def solve_in_groups(program: Program, tol: float, gap: float | None, warm: Solution | None) -> Solution:
    """Solves a program that has a great many hinges, as when most rows tie on their kink, through a few.

    The hinge of a group's mean is a lower bound on the group's mean hinge, and equals it where the rows are
    all on one side. So groups are split by side until the solution leaves none with much of a difference.
    """
    groups = {k: _first_groups(hinges) for k, hinges in enumerate(program.hinges) if _is_large(hinges)}
    if groups:  # each round reads all the rows
        program = replace(program, hinges=tuple(map(_held, program.hinges)))
    while groups:
        averages = {k: _averaging(program.hinges[k], group) for k, group in groups.items()}
        merged = tuple(
            _merged(hinges, averages[k]) if k in groups else hinges for k, hinges in enumerate(program.hinges)
        )
        found = solver.solve(replace(program, hinges=merged), tol, gap)
        if found.status == Status.FAILED:
            break
        duals = tuple(
            dual @ averages[k] if k in groups else dual for k, dual in enumerate(found.duals.hinges)
        )
        found = replace(found, duals=replace(found.duals, hinges=duals))
        if found.status == Status.INFEASIBLE:
            return found
        is_ray = found.status == Status.UNBOUNDED
        if not is_ray and _is_tight(program, merged, found, tol, gap):
            return replace(found, objective=program.objective(found.x))
        before = sum(group.max() for group in groups.values())
        for k, hinges in ((k, program.hinges[k]) for k in groups):
            sides = hinges.residuals(found.x) > (hinges.offset if is_ray else 0)
            groups[k] = np.unique(2 * groups[k] + sides, return_inverse=True)[1]
        after = sum(group.max() for group in groups.values())
        if after == before:
            return found
        if 4 * after > sum(map(len, groups.values())):
            break
    return solver.solve(program, tol, gap, warm)


def _is_large(hinges: Hinges) -> bool:
    """The means of sparse rows are dense, so it takes more of those for groups to pay."""
    many = max(MANY_ROWS, MANY_ROWS_PER_UNKNOWN * len(hinges.columns))
    return hinges.weight is not None and len(hinges.offset) > many * (4 if sp.issparse(hinges.matrix) else 1)


def _held(hinges: Hinges) -> Hinges:
    return replace(hinges, matrix=dense(hinges.matrix)) if isinstance(hinges.matrix, Lazy) else hinges


def _first_groups(hinges: Hinges) -> Array:
    """Rows at about the same distance from the kink."""
    ranks = np.argsort(np.argsort(hinges.offset, kind="stable"))
    return ranks * (FIRST_GROUPS_PER_UNKNOWN * len(hinges.columns)) // len(ranks)


def _averaging(hinges: Hinges, group: Array) -> sp.csr_array:
    """Takes each group's weighted mean."""
    assert hinges.weight is not None
    totals = sp.csr_array((hinges.weight, (group, np.arange(len(group)))))
    return scale_rows(totals, 1 / totals.sum(axis=1))


def _merged(hinges: Hinges, averaging: sp.csr_array) -> Hinges:
    weight = (averaging > 0) @ hinges.weight
    return replace(hinges, matrix=averaging @ hinges.matrix, offset=averaging @ hinges.offset, weight=weight)


def _is_tight(
    program: Program, merged: tuple[Hinges, ...], found: Solution, tol: float, gap: float | None
) -> bool:
    """Whether the groups understate the objective and each constraint by less than the solve's own error."""
    for hinges, fewer in zip(program.hinges, merged, strict=True):
        missed = hinges.total(found.x) - fewer.total(found.x)
        allowed = (
            gap or 0.0 if hinges.row is None else tol * (abs(program.h[hinges.row]) + hinges.total(found.x))
        )
        if missed > allowed:
            return False
    return True
