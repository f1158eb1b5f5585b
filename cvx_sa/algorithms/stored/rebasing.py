"""When a solve changes to a better basis, and what it may claim once it has changed back."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from cvx_sa.algorithms.monitor import BudgetEnded, Monitor
from cvx_sa.algorithms.stored.basis import Basis
from cvx_sa.algorithms.stored.edges import moved
from cvx_sa.algorithms.stored.faint import (
    Faint,
    blind_direction,
    faint_in_constraints,
    faint_in_data,
    moves_scores,
)
from cvx_sa.algorithms.stored.small import projection
from cvx_sa.algorithms.stored.tracker import Tracker
from cvx_sa.algorithms.stored.verdicts import OUT_OF_BUDGET, ROUNDED
from cvx_sa.algorithms.stored.warm import Memory
from cvx_sa.arrays import Array
from cvx_sa.ipm.program import Status
from cvx_sa.model import Model
from cvx_sa.options import STORED_TOL, Options
from cvx_sa.report import Result
from cvx_sa.rows.stored import Rows
from cvx_sa.rows.threads import Workers, serial_blas

SMALL_ENTRIES = 50_000  # of a small part that is searched for faint columns
MOST_TIES = 32  # a table there has fewer rows, so a wider mix is an accident of a large program
LEAST_PASSES = 2  # for a new start; with fewer left, the search goes on as it is, and proves nothing
ZERO = 1e-9  # of the objective at the start: the most that rounding x may add to an optimum of zero
LOST_DIGITS = (
    "Some columns so nearly cancel that their coefficients would need more digits than a float has to reach"
    " the tolerance. Centring those columns would cure it."
)

Inspection = Callable[[list[Tracker], Array], None]
Solver = Callable[[Model, Result | None, Inspection | None], Result]


class BetterBasis(Exception):
    """Ends a search in the basis that it was given."""


@dataclass(frozen=True)
class Rebased:
    """The memory of a solve in another basis."""

    basis: Basis
    result: Result  # in that basis


@dataclass
class Lookout:
    """Examines all rows for faint columns, at most once, if a metric is blind to a move of the scores."""

    model: Model
    monitor: Monitor
    pool: Workers
    faint: list[Faint] | None = None  # until it has looked
    examined: int = 0  # rows; they are counted last, so that a budget goes to the steps
    reached: Array | None = None  # by the samples

    def inspect(self, trackers: list[Tracker], x: Array) -> None:
        self.reached = x
        if self.monitor.stopped:
            raise BudgetEnded
        if self.faint is None and any(map(self._is_suspect, trackers)):
            self.look()

    def look(self) -> None:
        rows = sum(cast(Rows, term.rows).count for term in self.model.terms)
        self.examined += rows
        self.faint = faint_in_data(self.model, np.arange(self.model.small.size), self.pool)
        if self.faint and self.monitor.rows_left >= LEAST_PASSES * rows:
            raise BetterBasis

    def _is_suspect(self, tracker: Tracker) -> bool:
        if tracker.all_rows * tracker.term.scores <= tracker.width:  # its metric is singular in any case
            return True
        if (blind := blind_direction(tracker)) is None:
            return False
        self.examined += tracker.all_rows
        return moves_scores(tracker.term, *blind, self.pool)


@dataclass(frozen=True)
class Rebasing:
    model: Model
    monitor: Monitor
    pool: Workers

    def solve(self, search: Solver, previous: Result | None) -> Result:
        if self.model.terms:
            first, settled = self._minding_the_data(search, previous), {Status.LIMIT, Status.OPTIMAL}
        else:
            first, settled = search(self.model, previous, None), {Status.LIMIT}
        return first if first.status in settled else self._minding_the_constraints(search, first)

    def _minding_the_data(self, search: Solver, previous: Result | None) -> Result:
        kept = None if previous is None else previous.memory
        if isinstance(kept, Rebased) and kept.basis.fits(self.model):
            return self._in_basis(kept.basis, search, kept.result, None)
        lookout = Lookout(self.model, self.monitor, self.pool)
        if (result := self._as_given(search, previous, lookout)) is None:
            basis = Basis.of(self.model, cast(list[Faint], lookout.faint))
            previous = previous and replace(previous, x=basis.point(previous.x), memory=None)
            result = self._in_basis(basis, search, previous, lookout.reached)
        if lookout.examined:
            self.monitor.visit_regardless(lookout.examined)
        return result

    def _as_given(self, search: Solver, previous: Result | None, lookout: Lookout) -> Result | None:
        """None if it needs a better basis. A search that is stuck is one more reason to look for that."""
        try:
            result = search(self.model, previous, lookout.inspect)
            is_stuck = result.status == Status.FAILED or result.report.message == ROUNDED
            if is_stuck and lookout.faint is None and not self.monitor.stopped:
                lookout.look()
        except BetterBasis:
            return None
        if not lookout.faint:
            return result
        if result.status not in (Status.OPTIMAL, Status.INACCURATE, Status.LIMIT):
            return None
        result.report.gap, result.report.message = np.inf, OUT_OF_BUDGET
        return replace(result, status=Status.LIMIT, memory=None)

    def _in_basis(
        self, basis: Basis, search: Solver, previous: Result | None, reached: Array | None
    ) -> Result:
        """If a budget allows no step, the answer is the point that was reached before."""
        rewritten, steps = basis.rewritten(self.model), len(self.monitor.report.history)
        found = search(rewritten, previous, None)
        is_unmoved = found.status == Status.LIMIT and len(self.monitor.report.history) == steps
        if is_unmoved and reached is not None:
            step = projection(self.model.small, reached)
            found = replace(found, x=basis.point(step.x if step else reached))
        return replace(self._restored(basis, rewritten, found), memory=Rebased(basis, found))

    def _minding_the_constraints(self, search: Solver, first: Result) -> Result:
        """The core often copes with these rows. But an optimum in a better basis overrules it."""
        model, report = self.model, self.monitor.report
        if not 0 < len(model.small.h) * model.small.size <= SMALL_ENTRIES:
            return first
        with serial_blas:
            if not (faint := faint_in_constraints(model)):
                return first
        basis, gap, message = Basis.of(model, faint), report.gap, report.message
        if len(basis.tied) > MOST_TIES:
            return first
        second = search(rewritten := basis.rewritten(model), None, None)
        differs = abs(second.objective - first.objective) > report.gap + STORED_TOL * abs(first.objective)
        if second.status == Status.OPTIMAL and (first.status != Status.OPTIMAL or differs):
            return self._restored(basis, rewritten, second)
        report.gap, report.message = gap, message
        return first

    def _restored(self, basis: Basis, rewritten: Model, found: Result) -> Result:
        scale = found.memory.scale if isinstance(found.memory, Memory) else 0.0
        return restored(basis, self.model, rewritten, found, scale, self.monitor.options, self.pool)


def restored(
    basis: Basis, model: Model, rewritten: Model, found: Result, scale: float, options: Options, pool: Workers
) -> Result:
    """The way back rounds x, and terms that cancel magnify that. So the result is measured again.

    `scale` is the objective's size at the start.
    """
    x = basis.original_point(model.small, found)
    if found.status in (Status.OPTIMAL, Status.INACCURATE, Status.LIMIT):
        found = moved(rewritten, found, basis.point(x), LOST_DIGITS, options, pool, ZERO * scale)
    is_final = found.status in (Status.OPTIMAL, Status.INACCURATE)
    if is_final and basis.may_hide_gain(model.small, x, abs(found.objective)):
        found.report.gap, found.report.message = np.inf, LOST_DIGITS
        found = replace(found, status=Status.INACCURATE)
    return replace(basis.with_original_duals(found), x=x, memory=None)
