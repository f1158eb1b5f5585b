"""The constraints that a point misses, each by its own terms and without any floor.

A constraint whose terms all vanish at the optimum has no scale, and an interior point may miss it by all of
its terms. Those are dust if they can be set to zero without a trace in any row that has more than dust.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from cvx_sa.arrays import Array, Matrix
from cvx_sa.ipm.balancing import balanced_at
from cvx_sa.ipm.program import ROUNDING, Program
from cvx_sa.ipm.scaling import entry_sizes

FINEST = 1e-9  # a finer tolerance is left to the measures that have floors
INHERITED = 1e-12  # of its terms; the error that a step's shift may have left in a constant
LINK_SHARE = 0.02  # of the tolerance: an atom can be a chain of cones and rows, whose misses add up
DUST = 1e-6  # of the largest unknown


class Misses:
    def __init__(self, program: Program, x: Array, tol: float, forgiving: bool = False) -> None:
        """`forgiving` allows each unknown an error within `tol` of the largest row that it is in.

        That is for data that are infeasible by their own noise, such as w >= 0 and w = −1e-12.
        """
        self.program, self.x, self.rows = program, x, np.zeros(len(program.h), bool)
        self.tol = max(tol, FINEST) if program.is_polyhedral else max(LINK_SHARE * tol, FINEST / 10)
        if not len(program.h):
            return
        self.origin = origin = np.zeros(len(x)) if program.origin is None else program.origin
        self.point, self.h, errors = origin + x, program.h + program.G @ origin, program.G @ x - program.h
        errors[: program.cones.zero] = np.abs(errors[: program.cones.zero])
        if program.is_polyhedral and (errors <= self.tol * np.abs(self.h)).all():  # the usual case
            return
        self.sizes, self.noise = entry_sizes(program.G), INHERITED * np.abs(origin)
        if forgiving:
            entries, reach = abs(sp.coo_array(program.G)).tocoo(), np.zeros(program.size)
            np.maximum.at(reach, entries.col, (self.sizes @ np.abs(self.point))[entries.row] / entries.data)
            self.noise += max(tol, 1e-8) * reach
        self.measured = balanced_at(program, x)[0] if program.origin is None else replace(program, h=self.h)
        self.rows = self._missed(self.point, np.full(len(self.h), self.tol))

    def are_more_than_dust(self) -> bool:
        return bool(self.rows.any()) and self.swept is None

    @cached_property
    def swept(self) -> Array | None:
        """x without the dust in the rows that it misses. None if they have more than that."""
        point, sizes, share = self.point, self.sizes, dust_share(self.tol)
        bounds = np.array([self.program.lower, self.program.upper]) + self.origin
        rest, least_bound = np.clip(0, *bounds), np.where(bounds == 0, np.inf, np.abs(bounds)).min(axis=0)
        most = np.minimum(DUST * np.abs(point).max(initial=1), share * least_bound)
        terms, noise = np.abs(self.h) + sizes @ np.abs(point), sizes @ self.noise

        def failing(swept: Array) -> Array:
            if swept is point:
                return self.rows
            has_trace = sizes @ np.abs(swept - point) > share * terms + noise
            has_trace &= np.abs(self.h) + sizes @ np.abs(swept) > noise
            is_missed = self._missed(swept, np.where(self.rows, self.tol, share))
            return has_trace | is_missed | self.rows & self._has_room(swept, share)

        failed, swept = beyond_dust(
            failing, sizes, point, np.where(np.abs(point - rest) <= most, rest, point)
        )
        return None if failed.any() else np.where(swept == point, self.x, swept - self.origin)

    def _missed(self, x: Array, tol: Array) -> Array:
        """For each row, whether its constraint is missed by more than `tol`, beyond what noise explains."""
        program, cones = self.measured, self.program.cones
        linear, sizes = cones.zero + cones.nonneg, entry_sizes(program.G)
        slack, terms = program.h - program.G @ x, np.abs(program.h) + sizes @ np.abs(x)
        errors, noise = -slack[:linear], sizes @ self.noise
        errors[: cones.zero] = np.abs(errors[: cones.zero])
        errors[[hinges.row for hinges in program.hinges if hinges.row is not None]] = 0
        fails = errors > (tol * terms + noise)[:linear]
        if program.is_polyhedral:
            return fails
        excess, starts = cones.excess(slack)[linear:], cones.starts()[linear:]
        outside = excess > np.maximum.reduceat(tol * terms + noise, starts)
        if excess[~outside].any():
            # A step's cones are balanced, and the tangents of some have no terms but the step itself.
            z, rounding = cones.normal(slack), ROUNDING if program.origin is None else tol
            errors = np.add.reduceat(-z * slack - np.abs(z) * (rounding * terms + noise), starts)
            if (errors[~outside] > 0).any():
                z = cones.apart(z)
                own = np.abs(z @ program.h) + abs(z @ program.G) @ np.abs(x)
                outside |= errors > tol[starts] * own
        return np.append(fails, outside).repeat(cones.sizes())

    def _has_room(self, swept: Array, share: float) -> Array:
        """For each row, whether its constraint is now slack, and so has a side that is more than dust."""
        program, cones, starts = self.measured, self.program.cones, self.program.cones.starts()
        slack, terms = (
            program.h - program.G @ swept,
            np.abs(program.h) + entry_sizes(program.G) @ np.abs(self.point),
        )
        z = cones.normal(slack)
        z[: cones.zero + cones.nonneg] = 1
        room = np.add.reduceat(z * slack, starts)
        return (room > share * np.maximum.reduceat(terms, starts)).repeat(cones.sizes())


def loses_constraints(program: Program, x: Array, tol: float, forgiving: bool = False) -> bool:
    return Misses(program, x, tol, forgiving).are_more_than_dust()


def dust_share(tol: float) -> float:
    """How much of an equation's terms may go with the dust."""
    return 1e3 * max(tol, 1e-8)


def beyond_dust(
    failing: Callable[[Array], Array], sizes: Matrix, v: Array, rest: Array | float
) -> tuple[Array, Array]:
    """Puts v to rest in failing equations. Gives those that failed, unless all end well, and the last v."""
    failed = fails = failing(v)
    while fails.any():
        before, v = v, np.where(fails @ sizes > 0, rest, v)
        if np.array_equal(before, v):
            return failed, v
        failed = failed | (fails := failing(v))
    return fails, v
