"""A step with hinges and few unknowns, solved by moving from kink to kink.

Each pivot holds some rows on their kink, and goes to the least point along a direction that they leave open,
past any number of other kinks. A step starts near its end, so this takes a few pivots for each unknown, and
one costs a tenth of an interior iteration. It returns only an answer that it has verified.
"""

import numpy as np
from scipy.linalg import lapack

from cvx_sa.arrays import Array
from cvx_sa.ipm.deadline import is_overdue
from cvx_sa.ipm.kinks import Kinks
from cvx_sa.ipm.kkt.dense import gram
from cvx_sa.ipm.program import ROUNDING, Program, Solution
from cvx_sa.ipm.scaling import reciprocal, typical

ROUGH_TOL = 1e-6
# The interior method needs fewer iterations for a rough answer, and minds neither a far start nor ties.
MOST_UNKNOWNS, IF_ROUGH_OR_FAR, IF_TIED = 56, 24, 16
JITTER = 1e-10  # of a typical distance to a kink: it parts tied rows, among which the pivots could cycle
FREE = -1


def solve_by_pivots(program: Program, tol: float, gap: float | None) -> Solution | None:
    suits = (
        program.origin is not None
        and program.is_polyhedral
        and {hinges.row for hinges in program.hinges} == {None}
        and program.size <= _most_unknowns(program, tol)
        and program.violation(np.zeros(program.size)) <= max(tol, 1e-9)
    )
    return Pivoting(Kinks(program)).solve(tol, gap) if suits else None


def _most_unknowns(program: Program, tol: float) -> int:
    distances = np.abs(np.concatenate([hinges.offset for hinges in program.hinges]))
    if np.mean(distances < 1e-7 * distances.max()) > 0.4:
        return IF_TIED
    return MOST_UNKNOWNS if tol <= ROUGH_TOL and np.any(program.origin) else IF_ROUGH_OR_FAR


class Pivoting:
    """Along column j of `edges` the held rows stay, but for `basis[j]`, which rises by 1. Or that is FREE."""

    def __init__(self, kinks: Kinks) -> None:
        self.kinks, A, n = kinks, kinks.A, len(kinks.q)
        units = reciprocal(kinks.terms)
        lengths = np.sqrt(np.einsum("ij,ij,j->i", A, A, units**2))
        self.metric = gram(A, reciprocal(lengths) ** 2) + np.diag(1e-10 / units**2)  # says what is steepest
        bends = (kinks.P.diagonal() / self.metric.diagonal())[kinks.P.diagonal() > 0]
        self.bend = float(bends.min()) if len(bends) else 0.0  # the least, in that metric
        self.stiffness = 1e6 * bends.max(initial=0) or 1.0  # and the least that kinks have added to it
        self.curvature = kinks.P + np.diag(1e-13 * kinks.P.diagonal())  # safe to factor

        jitter = JITTER * (typical(kinks.c * reciprocal(lengths)) or 1.0) * lengths
        jitter *= np.random.default_rng(0).uniform(1, 2, len(A))
        self.r = np.where(kinks.is_hard, np.minimum(kinks.c, 0), kinks.c) - jitter
        self.margins = jitter * kinks.is_hard  # without them, an equation's two rows would block each other
        self.sides = np.where(self.r > 0, 1.0, -1.0)  # 0 in a held row
        self.slopes = np.where(self.r > 0, kinks.w, 0.0)  # likewise
        self.x, self.edges, self.basis = np.zeros(n), np.diag(units), np.full(n, FREE)
        self.limits = np.zeros(n)  # of the basis's multipliers
        for row in np.flatnonzero(np.abs(self.r) < 10 * jitter)[: 2 * n]:  # where an earlier step has ended
            reaches = np.linalg.norm(self.edges / units[:, None], axis=0) * lengths[row]
            if (np.abs(A[row] @ self.edges) > 1e-4 * reaches)[self.basis == FREE].any():
                self._hold(row)

    def solve(self, tol: float, gap: float | None) -> Solution | None:
        is_jittered = True
        for count in range(40 + 9 * len(self.x)):
            if is_overdue():
                break
            direction, slope = self._direction()
            if direction is not None and not self._move(direction, slope):
                return None if self.bend else self.kinks.ray(direction, count)
            if direction is None:
                held, slopes = self._settle()
                solution = self.kinks.verified(self.x, slopes, held, tol, gap, count)
                if solution or not is_jittered:
                    return solution
                is_jittered = False
        return None

    def _direction(self) -> tuple[Array | None, float]:
        """Down the free edges, or else along the steepest edge that leaves a kink. With the slope there."""
        edges, multipliers = self.edges, -self.kinks.gradient(self.x, self.slopes) @ self.edges
        excess = np.maximum(multipliers - self.limits, -multipliers)
        # Unknowns that cost nothing, as in a minimax fit, owe their rounding to the rows that are held.
        prices = np.abs(multipliers) * (self.basis != FREE)
        terms = self.kinks.terms + prices @ np.abs(self.kinks.A[self.basis])
        excess[excess <= 10 * ROUNDING * (terms @ np.abs(edges))] = 0
        free = (self.basis == FREE).nonzero()[0]
        if not excess[free].any():
            j = (excess**2 / np.einsum("ij,ij->j", edges, self.metric @ edges)).argmax()
            if not excess[j] > 0:
                return None, 0.0
            row, side = self.basis[j], np.sign(multipliers[j])
            self.sides[row], self.slopes[row] = side, self.limits[j] if side > 0 else 0.0
            self.basis[j], self.limits[j], multipliers[j] = FREE, 0.0, side * excess[j]
            if not (self.bend and len(free)):
                return side * edges[:, j], -excess[j]
            free = np.append(free, j)
        Z = edges[:, free]
        curvature = Z.T @ (self.curvature + self.stiffness * self.metric) @ Z
        amounts = lapack.dposv(curvature, multipliers[free])[1]
        return Z @ amounts, -multipliers[free] @ amounts

    def _move(self, direction: Array, slope: float) -> bool:
        """To the least point along the direction. False if there is none."""
        kinks, moves = self.kinks, self.kinks.A @ direction
        nearing = (moves * self.sides < 0).nonzero()[0]
        steps = -self.r[nearing] / moves[nearing]
        order = steps.argsort()
        nearing, steps = nearing[order], steps[order]
        slopes = slope + (kinks.w[nearing] * np.abs(moves[nearing])).cumsum()  # just past each kink
        bend = max(direction @ kinks.P @ direction, 0.0) if self.bend else 0.0
        k = (slopes + bend * steps if bend else slopes).searchsorted(0.0)
        before = slopes[k - 1] if k else slope
        if k < len(steps) and before + bend * steps[k] < 0:
            step = max(steps[k], 0.0)
            self._hold(nearing[k])
        elif bend:
            step = -before / bend
        else:
            return False
        if self.bend and step:
            added = (-slope / step - bend) / (direction @ self.metric @ direction)
            self.stiffness = max(min(added, self.stiffness), 1e-12 * self.bend)
        passed = nearing[:k]
        self.sides[passed] *= -1
        self.slopes[passed] = kinks.w[passed] - self.slopes[passed]
        self.x += step * direction
        self.r += step * moves
        return True

    def _hold(self, row: int) -> None:
        """The row takes over the free edge that moves it most."""
        moves = self.kinks.A[row] @ self.edges
        j = np.where(self.basis == FREE, np.abs(moves), -1).argmax()
        edge = self.edges[:, j] / moves[j]
        self.edges -= edge[:, None] * moves
        self.edges[:, j] = edge
        self.basis[j], self.limits[j] = row, self.kinks.w[row]
        self.sides[row] = self.slopes[row] = 0.0

    def _settle(self) -> tuple[Array, Array]:
        """Takes the jitter and the pivots' rounding out of x. Returns the held rows, and all slopes."""
        kinks, is_held, slopes = self.kinks, self.basis != FREE, self.slopes.copy()
        held, edges = self.basis[is_held], self.edges[:, is_held]
        for _ in range(2):
            self.x -= edges @ (kinks.A[held] @ self.x + kinks.c[held])
            slopes[held] -= kinks.gradient(self.x, slopes) @ edges
        self.r = kinks.A @ self.x + kinks.c - self.margins
        return held, slopes
