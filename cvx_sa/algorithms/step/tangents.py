"""Quadratic constraints without cones: Newton's method on the optimality conditions, through active sets.

Each round replaces a constraint by its tangent at the last point, and adds its curvature times its last
multiplier to the objective. That is many times faster than the interior path, but need not converge, so an
answer is returned only once it is verified.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np
import scipy.sparse as sp

from cvx_sa.algorithms.step.builder import Row
from cvx_sa.arrays import Array, block, dense
from cvx_sa.ipm.active_set import places_of, solve_on_face
from cvx_sa.ipm.program import Program, Solution, Status

ROUNDS = 12
FACES = 12  # in one round
FAIR = 1e-7  # of a step's decrease: far from the optimum, rounding may bar the gap that was asked for


class Bend(NamedTuple):
    """Adds ½ uᵀHu to a row, for the unknowns u in these columns."""

    row: Row
    columns: Array
    hessian: Array
    magnitude: float  # of its term


def solve_by_tangents(
    program: Program,
    bends: Sequence[Bend],
    guesses: Mapping[int | None, float],
    tol: float,
    gap: float | None,
    warm: Solution | None,
) -> Solution | None:
    """`guesses` are multipliers by row. It takes no hinges.

    None if the program does not suit, or the rounds do not converge.
    """
    if not _suits(program, bends):
        return None
    rows = sorted({cast(int, bend.row.index) for bend in bends})
    hessians = np.zeros((len(rows), program.size, program.size))
    for bend in bends:
        hessians[rows.index(cast(int, bend.row.index))][block(bend.columns, bend.columns)] += bend.hessian
    program = replace(program, P=dense(program.P))
    x, z = np.zeros(program.size), np.zeros(len(program.h))
    places = places_of(program, x)
    if warm is not None and warm.places is not None and (len(warm.x), len(warm.duals.z)) == (len(x), len(z)):
        places, z = warm.places, warm.duals.z.copy()
    balanced = np.linalg.norm(program.q) / np.linalg.norm(program.G[rows], axis=1)
    z[rows] = [guesses.get(row, own) for row, own in zip(rows, balanced, strict=True)]
    priced = sum(np.nan_to_num(z[bend.row.index], posinf=0) * bend.magnitude for bend in bends)
    program = replace(program, magnitude=program.magnitude + float(priced))
    with np.errstate(all="ignore"):
        return _newton(program, rows, hessians, places, z, max(tol, 1e-15), gap)


def _suits(program: Program, bends: Sequence[Bend]) -> bool:
    is_dense = program.size <= max(2 * min(len(bend.columns) for bend in bends), 100)
    has_room = (program.lower <= program.upper).all()
    return bool(program.is_polyhedral and not sp.issparse(program.G) and is_dense and has_room)


def _newton(
    program: Program, rows: list[int], hessians: Array, places: Array, z: Array, tol: float, gap: float | None
) -> Solution | None:
    x = np.zeros(program.size)
    for count in range(1, ROUNDS + 1):
        old, tangents = z[rows], _at(x, z[rows], program, rows, hessians)
        found = solve_on_face(tangents, tol, gap, places, x, z, FACES)
        if found is None or found.places is None:
            return None
        move, x, z, places = found.x - x, found.x, found.duals.z, found.places
        misses = np.maximum(hessians @ move @ move / 2, 0.0)  # how far each row lies above its tangent
        value, new = found.objective - old @ misses, z[rows]
        # The Lagrangian's gradient is (new − old)·H·move, so it can fall by at most this much.
        fall = np.where((new == old) | (misses == 0), 0.0, (new - old) ** 2 / np.abs(new) * misses).sum()
        excess = tangents.G[rows] @ x + misses - tangents.h[rows]
        sizes = np.abs(program.h[rows]) + np.abs(program.G[rows]) @ program.magnitudes(x)
        bound, least = found.dual_objective - old @ misses - fall, FAIR * abs(value)
        is_close = new @ misses + fall <= max(gap or tol * abs(value), least)
        is_exact = found.status == Status.OPTIMAL or found.objective - found.dual_objective <= least
        if is_close and is_exact and (excess <= tol * sizes).all():
            return replace(
                found, status=Status.OPTIMAL, objective=value, dual_objective=bound, iterations=count
            )
    return None


def _at(x: Array, multipliers: Array, program: Program, rows: list[int], hessians: Array) -> Program:
    """The tangents at x, with each row's curvature about x in the objective."""
    slopes, G, h = hessians @ x, program.G.copy(), program.h.copy()
    heights = slopes @ x / 2
    G[rows] += slopes
    h[rows] += heights
    P, q = program.P + np.tensordot(multipliers, hessians, 1), program.q - multipliers @ slopes
    return replace(program, P=P, q=q, constant=program.constant + multipliers @ heights, G=G, h=h)
