"""The primal-dual active-set method, for a dense polyhedral program without hinges.

It guesses which bounds, kinks and rows hold at the optimum, solves that face's equations, and changes the
guess wherever a sign is wrong. It may cycle, so it returns only an answer that it has verified.
"""

from functools import cached_property

import numpy as np

from cvx_sa.arrays import Array, Matrix, dense, principal
from cvx_sa.ipm.deadline import is_overdue
from cvx_sa.ipm.kkt.bordered import Bordered
from cvx_sa.ipm.program import ROUNDING, Duals, Place, Program, Solution, Status
from cvx_sa.ipm.scaling import entry_sizes, reciprocal

SHIFT = 1e-12  # for a singular face; solving again from the new point removes its effect
MARGIN = 1e-2  # a face is solved exactly, so its residuals must be well within the tolerance
UNPRICED = 1e-13  # no multiplier prices the violation of an inactive row, so it must be mere rounding
SPARE_ROWS = 300  # more active rows than unknowns are a poor guess, and their factorisation is dense


def places_of(program: Program, x: Array) -> Array:
    places = np.where(program.l1 > 0, Place.KINK + np.sign(x - program.kink).astype(int), Place.ABOVE)
    places[x <= program.lower] = Place.LOWER
    places[x >= program.upper] = Place.UPPER
    return places


def segments(program: Program, places: Array) -> tuple[Array, Array]:
    """The interval that each place allows, which is a point for an unknown that is held."""
    lower, upper, smooth = program.lower, program.upper, program.l1 == 0
    kink = np.minimum(np.maximum(program.kink, lower), upper)
    low = np.where(smooth | (places < Place.KINK), lower, kink)
    high = np.where(smooth | (places > Place.KINK), upper, kink)
    low = np.where((places == Place.UPPER) & (upper < np.inf), upper, low)
    return low, np.where((places == Place.LOWER) & (lower > -np.inf), lower, high)


class ActiveSet:
    def __init__(self, program: Program, tol: float) -> None:
        self.program, self.tol = program, max(MARGIN * tol, 1e-14)
        self.P, self.G = program.P, dense(program.G)
        self.G_sizes, self.slopes = entry_sizes(self.G), np.abs(program.q) + program.l1
        self.equality = np.arange(len(program.h)) < program.cones.zero
        # Units: curvature sets them where there is some, and the rows of G elsewhere.
        root = np.sqrt(np.maximum(self.P.diagonal(), 0.0))
        self.slope_noise = ROUNDING * np.sqrt(program.magnitude) * root
        flat = root == 0
        self.columns = np.where(flat, 0, 1 / root)
        self.rows = reciprocal(self.G_sizes @ self.columns)
        if flat.any():
            self.columns[flat] = reciprocal(self.rows @ self.G_sizes)[flat]
            self.rows = reciprocal(self.G_sizes @ self.columns)

    @cached_property
    def P_sizes(self) -> Matrix:
        return entry_sizes(self.P)

    def _factor(self, free: Array, active: Array) -> Bordered:
        columns = self.columns[free]
        M = principal(dense(self.P), free)
        M *= columns
        M *= columns[:, None]
        border = self.G[active][:, free]
        border *= columns
        border *= self.rows[active, None]
        return Bordered(M, border, np.zeros(len(border)), 1e-15, SHIFT)

    def solve(self, places: Array, x: Array, z: Array, rounds: int, gap: float | None) -> Solution | None:
        """Start from these places and from the rows with z > 0. A degenerate face is solved near (x, z)."""
        p, G, columns, rows = self.program, self.G, self.columns, self.rows
        low, high = segments(p, places)
        x, active = np.minimum(np.maximum(x, low), high), self.equality | (z > 0)
        z, factors, seen = z * active, None, set()
        for count in range(1, rounds + 1):
            if np.count_nonzero(active & ~self.equality) > p.size + SPARE_ROWS or is_overdue():
                return None
            free = np.flatnonzero(low < high)
            signs = np.where(high > p.kink, p.l1, -p.l1)
            factors = factors or self._factor(free, active)
            top = (self.P @ x + p.q + z @ G + signs) * columns
            dx, dz = factors.solve(-top[free], ((p.h - G @ x) * rows)[active])
            x[free] += dx * columns[free]
            z[active] += dz * rows[active]

            Px, slack = self.P @ x, p.h - G @ x
            gradient = Px + p.q + z @ G
            dual_room = self.slopes + np.abs(Px) + np.abs(z) @ self.G_sizes
            # A column of rounding noise has a huge unit, so a floor must be small in the plain units too.
            floor = (dual_room * columns)[free].max(initial=0) / columns
            dual_room = self.tol * (dual_room + 1e-3 * np.minimum(floor, 1e3 * dual_room.max(initial=0)))
            # Where columns are nearly collinear, Px is far smaller than its terms and their rounding.
            noise = ROUNDING * (self.P_sizes @ np.abs(x))
            dual_room += np.minimum(noise, 1e4 * dual_room) + self.slope_noise
            row_sizes = np.abs(p.h) + self.G_sizes @ np.minimum(
                p.magnitudes(x, columns), 1e4 * p.magnitudes(x)
            )
            if not np.isfinite(dual_room).all():
                return None
            # The objective's slopes to the right and to the left of x.
            right = gradient + np.where(x >= p.kink, p.l1, -p.l1)
            left = gradient + np.where(x > p.kink, p.l1, -p.l1)
            held, crossed = low == high, (x < low) | (x > high)
            rise = held & (right < -dual_room) & (x < p.upper)
            fall = held & (left > dual_room) & (x > p.lower)
            flipped = np.where(active, (z < 0) & ~self.equality, slack < -UNPRICED * row_sizes)
            is_stationary = (np.abs(gradient + signs) <= dual_room)[free].all()

            if (crossed | rise | fall).any() or flipped.any():
                x = np.minimum(np.maximum(x, low), high)
                low, high = np.where(crossed, x, low), np.where(crossed, x, high)
                high = np.where(
                    rise, np.where((p.l1 > 0) & (x < p.kink), np.minimum(p.kink, p.upper), p.upper), high
                )
                low = np.where(
                    fall, np.where((p.l1 > 0) & (x > p.kink), np.maximum(p.kink, p.lower), p.lower), low
                )
                active, factors = active ^ flipped, None
                z *= active
                if (guess := low.tobytes() + high.tobytes() + active.tobytes()) in seen:
                    return None
                seen.add(guess)
            elif is_stationary and (np.abs(slack) <= self.tol * row_sizes)[active].all():
                lower = np.where(x == p.lower, np.maximum(right, 0), 0)
                upper = np.where(x == p.upper, np.maximum(-left, 0), 0)
                error = np.abs((gradient + signs) * x)[free].sum() + np.abs(z * slack)[active].sum()
                value = float(x @ (Px / 2 + p.q) + p.l1 @ np.abs(x - p.kink) + p.constant)
                terms = np.abs(x) @ (self.slopes + np.abs(Px)) + abs(value)
                if error <= self.tol * terms + (noise + self.slope_noise) @ np.abs(x) or not x.any():
                    status = Status.OPTIMAL if gap is None or error <= gap else Status.INACCURATE
                    return Solution(
                        status, x, Duals(z, lower, upper), value, value - error, 0.0, count, places_of(p, x)
                    )
        return None


def solve_on_face(
    program: Program, tol: float, gap: float | None, places: Array, x: Array, z: Array, rounds: int
) -> Solution | None:
    try:
        return ActiveSet(program, tol).solve(places, x, z, rounds, gap)
    except np.linalg.LinAlgError:
        return None
