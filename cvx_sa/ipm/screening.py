"""A step with many hinges, solved through the rows that are nearest their kink.

Each iteration costs a Gram matrix of the rows, yet few of them end on or across their kink. The others are
taken as linear, which bounds the program from below, and exactly so if none of them has crossed.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from cvx_sa.arrays import Array
from cvx_sa.ipm.program import Hinges, Program, Solution, Status
from cvx_sa.ipm.scaling import reciprocal, typical

ROUGH_ROWS, FINE_ROWS = 8, 3  # for each unknown
ROUGH_TOL = 0.1
LEAST_WORK = 2e6  # multiplications in a Gram matrix; below this the iterations' overhead rules
ROUGH_WORK = 2e7  # the same, for a rough solve to pay
ROUNDS = 4

Solver = Callable[[Program, float, float | None], Solution]


def solve_screened(program: Program, tol: float, gap: float | None, solve: Solver) -> Solution | None:
    """None if that would save nothing."""
    if program.origin is None or sp.issparse(program.G) or not any(map(_is_large, program.hinges)):
        return None
    blocks, x = list(map(_Block, program.hinges)), np.zeros(program.size)
    is_near = all(block.is_near_its_end for block in blocks)
    if is_near and (found := _solve_around(program, blocks, x, 0, tol, gap, solve)):
        return found
    if max(map(_work, program.hinges)) < ROUGH_WORK:
        return None
    screens = [block.around(x, ROUGH_ROWS) for block in blocks]
    found = solve(_reduced(program, screens), ROUGH_TOL, None)  # shows where to look
    is_lost = 2 * sum(screen.crossed(found.x).sum() for screen in screens) > program.size
    if is_lost or found.status is not Status.OPTIMAL:
        return None
    return _solve_around(program, blocks, found.x, found.iterations, tol, gap, solve)


def _solve_around(
    program: Program,
    blocks: list["_Block"],
    x: Array,
    iterations: int,
    tol: float,
    gap: float | None,
    solve: Solver,
) -> Solution | None:
    screens = [block.around(x, FINE_ROWS) for block in blocks]
    for _ in range(ROUNDS):
        if 2 * sum(screen.live.sum() for screen in screens) > sum(len(screen.live) for screen in screens):
            break
        found = solve(_reduced(program, screens), tol, gap)
        if found.status not in (Status.OPTIMAL, Status.INACCURATE):
            break
        x, iterations = found.x, iterations + found.iterations
        crossed = [screen.crossed(x) for screen in screens]
        if not any(rows.any() for rows in crossed):
            pairs = zip(screens, found.duals.hinges, strict=True)
            hinges = tuple(screen.duals(own, found.duals.z) for screen, own in pairs)
            return replace(found, duals=replace(found.duals, hinges=hinges), iterations=iterations)
        screens = [
            block.around(x, FINE_ROWS, screen.live | rows)
            for block, screen, rows in zip(blocks, screens, crossed, strict=True)
        ]
    return None


def _work(hinges: Hinges) -> int:
    return len(hinges.offset) * len(hinges.columns) ** 2


def _is_large(hinges: Hinges) -> bool:
    is_tall = len(hinges.offset) >= ROUGH_ROWS * len(hinges.columns)
    return is_tall and _work(hinges) >= LEAST_WORK and not sp.issparse(hinges.matrix)


class _Screen(NamedTuple):
    """A choice of the rows that stay hinges."""

    hinges: Hinges
    live: Array
    above: Array  # the other rows that are on the positive side

    def crossed(self, x: Array) -> Array:
        return ((self.hinges.residuals(x) > 0) != self.above) & ~self.live

    def duals(self, own: Array, z: Array) -> Array:
        weight, row = self.hinges.weight, self.hinges.row
        duals = self.above * (0.0 if weight is None else weight * (1.0 if row is None else z[row]))
        duals[self.live] = own
        return duals


class _Block:
    """Hinges, with the units of each row's distance from its kink."""

    def __init__(self, hinges: Hinges) -> None:
        self.hinges, matrix = hinges, hinges.matrix
        self.kept = np.ones(len(hinges.offset), bool)  # whatever the point
        self.is_near_its_end, self.units = True, np.ones(len(self.kept))
        if _is_large(hinges):
            self.kept = np.abs(hinges.offset) <= 1e-6 * typical(hinges.offset)
            # Rows lie on their kink only where an earlier step has left them, so this one is a correction.
            self.is_near_its_end = 10 * int(self.kept.sum()) >= len(hinges.columns)
            squares = matrix**2
            self.units = reciprocal(np.sqrt(squares @ reciprocal(np.ones(len(self.kept)) @ squares)))

    def around(self, x: Array, per_unknown: int, live: Array | bool = False) -> _Screen:
        r, live = self.hinges.residuals(x), self.kept | live
        # The more rows a point has passed, the less precisely it is known.
        passed = np.count_nonzero(((r > 0) != (self.hinges.offset > 0)) & ~self.kept)
        count = per_unknown * len(self.hinges.columns) + passed // 2
        live[np.argsort(np.abs(r) * self.units)[:count]] = True
        if self.hinges.weight is None:
            live |= r > 0
        return _Screen(self.hinges, live, (r > 0) & ~live)


def _reduced(program: Program, screens: list[_Screen]) -> Program:
    q, constant, G, h, kept = program.q.copy(), program.constant, program.G.copy(), program.h.copy(), []
    for hinges, live, above in screens:
        kept.append(hinges if live.all() else hinges.take(live))
        if hinges.weight is not None:
            slopes = hinges.weight * above
            np.add.at(q if hinges.row is None else G[hinges.row], hinges.columns, slopes @ hinges.matrix)
            if hinges.row is None:
                constant += slopes @ hinges.offset
            else:
                h[hinges.row] -= slopes @ hinges.offset
    return replace(program, q=q, constant=constant, G=G, h=h, hinges=tuple(kept))
