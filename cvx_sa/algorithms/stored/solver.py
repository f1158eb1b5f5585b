"""A solve on stored rows: its threads, its budgets and the rewrites around the search."""

from dataclasses import dataclass, replace
from typing import Any

from cvx_sa.algorithms.monitor import Monitor
from cvx_sa.algorithms.stored.compact import Compact
from cvx_sa.algorithms.stored.rebasing import Inspection, Rebasing
from cvx_sa.algorithms.stored.search import Search
from cvx_sa.algorithms.stored.small import seconds_left, solve_small
from cvx_sa.algorithms.stored.stages import tables
from cvx_sa.ipm.deadline import within
from cvx_sa.model import Model
from cvx_sa.options import STORED_TOL, Options
from cvx_sa.report import Result
from cvx_sa.rows.threads import Workers, workers


@dataclass(frozen=True)
class Kept:
    """What a solve leaves for the next."""

    compact: Compact | None = None
    memory: Any = None  # of the solve on the compact tables


def solve_stored(model: Model, options: Options, previous: Result | None = None) -> Result:
    """The search runs inside two rewrites: tables are made compact, and faint columns get a better basis."""
    monitor = Monitor(options, sum(rows.count for rows in tables(model.terms)))
    tol = STORED_TOL if options.tol is None else options.tol
    if not model.terms:
        rebasing = Rebasing(model, monitor, Workers())
        return rebasing.solve(lambda model, last, _: solve_small(model.small, monitor, tol, last), previous)
    kept = previous.memory if previous is not None and isinstance(previous.memory, Kept) else Kept()
    previous = previous and replace(previous, memory=kept.memory)

    def search(model: Model, previous: Result | None, inspect: Inspection | None = None) -> Result:
        return Search(model, monitor, pool, tol).run(previous, inspect)

    with workers(options.threads, options.verbose) as pool, within(seconds_left(monitor)):
        compact = Compact.of(model, kept.compact, monitor, pool)
        result = Rebasing(compact.rewritten(model), monitor, pool).solve(search, previous)
    return replace(compact.spread(model, result), memory=Kept(compact, result.memory))
