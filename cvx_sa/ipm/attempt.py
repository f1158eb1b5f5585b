"""One solve in one choice of units: whether its answer would hold in any, and which units would show more."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from cvx_sa.arrays import Array
from cvx_sa.ipm.deadline import is_overdue
from cvx_sa.ipm.doubts import lost_costs
from cvx_sa.ipm.equilibration import FAINT
from cvx_sa.ipm.misses import Misses
from cvx_sa.ipm.path import Path
from cvx_sa.ipm.point import norm
from cvx_sa.ipm.presolve import balance
from cvx_sa.ipm.program import ORIGIN_SHARE, Program, Solution, Status
from cvx_sa.ipm.scaling import rescale

FAR = 1e4  # an x this many times the guess at its size shows that the guess was bad
NEGLIGIBLE = 1e-8  # a smaller entry of a certificate takes no part in it
CANCELLED = 1e-4  # of the terms; dropping the negligible entries leaves up to this much
VISIBLE = 1e-4  # of the unit of the objective
MENDING_STEPS, DUSTING_STEPS = 16, 2
CERTIFICATES = Status.INFEASIBLE, Status.UNBOUNDED


@dataclass(frozen=True)
class Attempt:
    path: Path
    found: Solution

    @property
    def status(self) -> Status:
        return self.found.status

    @property
    def program(self) -> Program:
        return self.path.form.program

    @property
    def ran_away(self) -> bool:
        return self.status is Status.INACCURATE and self.path.point.x_size > FAR

    def but(self, status: Status) -> "Attempt":
        return Attempt(self.path, replace(self.found, status=status))

    def mended(self) -> "Attempt":
        """Until an optimum has lost nothing, if steps in the same units can bring that about."""
        attempt, minds_dust = self, self.program.origin is None or not self.program.is_polyhedral
        for step in range(MENDING_STEPS if self.status is Status.OPTIMAL else 0):
            attempt = attempt._swept() or attempt
            # What passes for dust may be a part that matters only to itself.
            is_dusty = step < DUSTING_STEPS and minds_dust and attempt._misses.rows.any()
            if not (is_dusty or attempt.is_lacking) or is_overdue() or not (found := self.path.mend()):
                break
            holds = self.program.holds
            if not attempt.is_lacking and (holds(attempt.found.x) & ~holds(found.x)).any():
                break  # exact zeros are worth more
            attempt = Attempt(self.path, found)
        return attempt

    def _swept(self) -> "Attempt | None":
        """With exact zeros in place of the dust that misses a constraint, if it is still an optimum."""
        if not self._misses.rows.any() or (x := self._misses.swept) is None:
            return None
        swept = Attempt(self.path, replace(self.found, x=x, objective=self.program.objective(x)))
        is_optimal = swept.found.objective - self.found.dual_objective <= self.path.best[2].allowed_gap
        return swept if is_optimal and not swept._misses.rows.any() else None

    @property
    def is_proven(self) -> bool:
        """Whether a certificate holds in any units: without its negligible entries, its terms still cancel.

        A curved cone can hide a small term behind two that cancel, so nothing in it may have run away.
        """
        if self.status not in CERTIFICATES:
            return False
        form, cones, point = self.path.form, self.path.form.cones, self.path.certificates[self.status][1]
        curved = np.zeros(cones.size)
        curved[cones.zero : cones.linear.start] = 1
        if self.status is Status.INFEASIBLE:
            z = point.z * (cones.pool(np.abs(point.z), np.maximum) > NEGLIGIBLE * norm(point.z))
            errors, terms = np.abs(form.transposed(z)), form.transposed(np.abs(z), absolute=True)
            margin = form.b @ z / point.bz
            partners = point.x[form.transposed(curved * np.abs(z), absolute=True) > 0]
        else:
            x = point.x * (np.abs(point.x) > NEGLIGIBLE * norm(point.x))
            sizes = cones.pool(form.times(np.abs(x), absolute=True))
            errors = np.append(cones.excess(-form.times(x)), np.abs(form.curvature(x)))
            terms = np.append(sizes, form.curvature(np.abs(x), absolute=True))
            margin = form.q @ x / point.qx
            partners = point.z[curved * sizes > 0]
        return bool((errors <= CANCELLED * terms).all() and margin > 0.5) and norm(partners) < FAR * point.tau

    @cached_property
    def focus(self) -> Array | None:
        """Units in which what an optimum has lost may show. None if it has lost nothing."""
        if self.status not in (Status.OPTIMAL, Status.INACCURATE):
            return None
        form, program = self.path.form, self.program
        if self.loses_rows:
            return self._sizes(self._finest_units)
        if not (lost := self.lost_costs).any():
            return None
        units = self._sizes(form.columns)
        slopes = np.abs(program.q + program.P @ self.found.x) * units
        costs = np.where(slopes > 0, slopes, np.abs(self.found.duals.z) @ abs(program.G) * units)
        lost = lost & (costs < VISIBLE * form.cost)  # the loss spreads to unknowns that show already
        units[lost] *= form.cost / (norm(slopes[lost]) or norm(costs[lost]) or form.cost)
        return units

    def next_units(self, least: Array) -> Array:
        if self.focus is not None:
            return self.focus
        return self._sizes(self._finest_units if self.has_dust else least)

    @property
    def _finest_units(self) -> Array:
        origin = self.program.origin
        return np.maximum(FAINT * self.path.form.columns, 0 if origin is None else ORIGIN_SHARE * abs(origin))

    @property
    def has_dust(self) -> bool:
        """Whether an optimum misses a row even by dust, which a cone ties to much more: 1e-14 is 1e-7²."""
        return (
            self.status is Status.OPTIMAL and not self.program.is_polyhedral and bool(self._misses.rows.any())
        )

    @property
    def loses_rows(self) -> bool:
        """A program without constants has nothing to lose, since x = 0 is feasible."""
        return bool(self.path.form.b.any()) and (self._misses_rows or self._rests_on_floor)

    @property
    def loses_bound(self) -> bool:
        return bool(self.lost_costs.any()) or self._rests_on_floor

    @property
    def is_lacking(self) -> bool:
        """Whether it has a point, at which some row or cost does not balance against its own terms."""
        return self.status in (Status.OPTIMAL, Status.INACCURATE) and (
            self._misses_rows or bool(self.lost_costs.any())
        )

    @cached_property
    def _misses(self) -> Misses:
        return Misses(self.program, self.found.x, self._accuracy)

    @cached_property
    def _misses_rows(self) -> bool:
        return self._misses.are_more_than_dust()

    @cached_property
    def lost_costs(self) -> Array:
        return lost_costs(self.program, self.found, self._accuracy, self.path.judge.gap)

    @property
    def _accuracy(self) -> float:
        return max(self.path.tol, self.path.best[2].residual)

    @property
    def _rests_on_floor(self) -> bool:
        """Whether the objective passed for zero, while some of the data are too faint to have had a say."""
        path, (point, _, quality) = self.path, self.path.best
        if path.judge.gap is not None or not quality.gap > path.tol * abs(self.found.objective) > 0:
            return False
        if (
            path.tol * 1e-5 * quality.terms
            < quality.gap
            < min(1e-2 * abs(self.found.objective), quality.allowed_gap)
        ):
            return True
        data = np.abs(
            np.r_[
                path.form.b / max(point.x_size, 1),
                path.form.q,
                [] if path.form.P is None else path.form.P.diagonal(),
            ]
        )
        return bool(((data > 0) & (data < FAINT)).any())

    def _sizes(self, least: Array) -> Array:
        """Of the last x. They are below `least` only where a balanced cone has no room for it."""
        form, point = self.path.form, self.path.point
        x = np.abs(point.x) / point.tau
        if self.status is Status.INFEASIBLE and point.x_size < FAR:
            # Equations can be refuted before x has moved. Then x must be large enough to make up the margin.
            shares = form.transposed(np.abs(point.z), absolute=True) / np.abs(point.bz)
            x = np.where(shares > 0, 1 / np.maximum(shares, 1e-12), x)
        units = np.maximum(form.primal(x), least)
        if form.program.is_polyhedral:
            return units
        slack = form.slack(point.s / point.tau)
        balanced: Program = balance(replace(form.program, h=slack), slack)[0]
        sizes, linear = balanced.cones.sizes(), balanced.cones.zero + balanced.cones.nonneg
        room = np.maximum.reduceat(np.abs(balanced.h), balanced.cones.starts()).repeat(sizes)
        shares = rescale(abs(sp.csr_array(balanced.G)[linear:]), 1 / room[linear:], units)
        return units / np.maximum(shares.max(axis=0).toarray().ravel(), 1)
