"""A polyhedral program in which bounds, l1 terms and linear constraints are hinges too:

minimize  ½ xᵀPx + qᵀx + Σ_i w_i·max(a_i·x + c_i, 0),    with w_i = ∞ for a constraint.
"""

import numpy as np

from cvx_sa.arrays import Array, dense
from cvx_sa.ipm.active_set import MARGIN, UNPRICED
from cvx_sa.ipm.program import Duals, Hinges, Program, Solution, Status


class Kinks:
    """The rows that pick one unknown come first, then those of G, then the program's own hinges."""

    def __init__(self, program: Program) -> None:
        p, zero, unit, G = program, program.cones.zero, np.eye(program.size), dense(program.G)
        every = np.arange(p.size)
        blocks = [
            Hinges(unit, every, -p.kink, 2 * p.l1),  # |r| = 2·max(r, 0) − r
            Hinges(-unit, every, p.lower, None),
            Hinges(unit, every, -p.upper, None),
            Hinges(G, every, -p.h, None),
            Hinges(-G[:zero], every, p.h[:zero], None),
            *p.hinges,
        ]
        c = np.concatenate([block.offset for block in blocks])
        w = np.concatenate([np.full(len(b.offset), np.inf) if b.weight is None else b.weight for b in blocks])
        self._ends, is_kept = np.cumsum([len(block.offset) for block in blocks]), (w > 0) & (c > -np.inf)
        self._kept = np.flatnonzero(is_kept)
        self.A, start = np.zeros((len(self._kept), p.size), order="F"), 0
        for block, rows in zip(blocks, np.split(is_kept, self._ends[:-1]), strict=True):
            matrix = dense(block.matrix) if rows.all() else dense(block.matrix)[rows]
            self.A[start : (start := start + len(matrix)), block.columns] = matrix
        self.c, self.w, self.P, self.q = c[is_kept], w[is_kept], dense(p.P), p.q - p.l1
        self.program, self.is_hard = p, self.w == np.inf
        self._costs = np.where(self.is_hard, 0, self.w)
        self.terms = np.abs(self.q) + self._costs @ np.abs(self.A)  # the size of what adds up to a gradient

    def gradient(self, x: Array, slopes: Array) -> Array:
        return self.P @ x + self.q + slopes @ self.A

    def verified(
        self, x: Array, slopes: Array, held: Array, tol: float, gap: float | None, iterations: int
    ) -> Solution | None:
        """The solution, if x and the rows' slopes meet the tolerance. The `held` rows are on their kink."""
        p, picks = self.program, self._kept[held][self._kept[held] < 3 * len(x)]
        x, z = x.copy(), np.clip(slopes, 0, self.w)
        x[picks % len(x)] = np.concatenate([p.kink, p.lower, p.upper])[picks]
        x = np.clip(x, p.lower, p.upper)
        r, residual, value = self.A @ x + self.c, np.abs(self.gradient(x, z)), p.objective(x)
        terms = self.terms + z[held] @ np.abs(self.A[held]) + np.abs(self.P) @ np.abs(x)
        error = np.abs(self._costs * np.maximum(r, 0) - z * r).sum() + residual @ np.abs(x)
        is_optimal = (
            (residual <= max(MARGIN * tol, 1e-14) * terms).all()
            and error <= (tol * abs(value) if gap is None else gap)
            and p.violation(x) <= UNPRICED
        )
        if not is_optimal:
            return None
        return Solution(Status.OPTIMAL, x, self._duals(z), value, value - error, 0.0, iterations)

    def ray(self, direction: Array, iterations: int) -> Solution | None:
        """For a direction without curvature. None if a constraint stops it, or its fall may be rounding."""
        moves, sizes = self.A @ direction, np.abs(direction)
        slope = self.q @ direction + self._costs @ np.maximum(moves, 0)
        noise, priced = np.array([UNPRICED * sizes, sizes * (self.terms > 0)]) @ np.abs(self.A).T
        # A huge move of unknowns that cost nothing must not hide what the others do to a constraint.
        is_open = ((moves <= noise) & ((priced == 0) | (priced > noise)))[self.is_hard].all()
        if not (is_open and slope < -1e-6 * (self.terms @ sizes)):
            return None
        duals = self._duals(np.zeros(len(self.c)))
        return Solution(Status.UNBOUNDED, direction / -slope, duals, -np.inf, -np.inf, 0.0, iterations)

    def _duals(self, slopes: Array) -> Duals:
        everywhere = np.zeros(self._ends[-1])
        everywhere[self._kept] = slopes
        _, lower, upper, z, opposite, *hinges = np.split(everywhere, self._ends[:-1])
        z[: len(opposite)] -= opposite
        return Duals(z, lower, upper, tuple(hinges))
