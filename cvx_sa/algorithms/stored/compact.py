"""Tables of categories are solved in a compact form: without their zeros, and without their repeated rows.

Distinct rows are weighted by their counts. That saves passes, and more under a kinked loss: equal rows reach
their kink together, in crowds that would leave no room for other live rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from cvx_sa.algorithms.monitor import Monitor
from cvx_sa.algorithms.stored.stages import tables
from cvx_sa.arrays import Array
from cvx_sa.losses.base import KinkedLoss, Loss
from cvx_sa.losses.square import Square
from cvx_sa.model import Model, Term
from cvx_sa.report import Result, TermResult
from cvx_sa.rows.columns import Field, keys
from cvx_sa.rows.distinct import distinct_rows, glimpsed_repeats
from cvx_sa.rows.packed import packed, seems_mostly_zeros
from cvx_sa.rows.stored import Rows
from cvx_sa.rows.threads import Workers


@dataclass(frozen=True)
class Table:
    rows: Rows
    places: Array | None = None  # of each of the given rows among these, if some were merged


@dataclass(frozen=True)
class Compact:
    found: dict[Rows, Table]

    @staticmethod
    def of(model: Model, known: "Compact | None", monitor: Monitor, workers: Workers) -> "Compact":
        """`known` is from an earlier solve."""
        found: dict[Rows, Table] = {}
        for rows, positions in tables(model.terms).items():
            terms = [model.terms[k] for k in positions]
            if known is not None and rows in known.found:
                found[rows] = known.found[rows]
            elif monitor.can_spare_a_pass(rows.count) and not monitor.stopped:
                found[rows] = _merged(_packed(rows, terms, monitor, workers), terms, monitor, workers)
        return Compact(found)

    def rewritten(self, model: Model) -> Model:
        return replace(model, terms=tuple(map(self._rewritten, model.terms)))

    def spread(self, model: Model, result: Result) -> Result:
        """From the rewritten model's result to that of the model itself."""
        return replace(result, terms=tuple(map(self._spread, model.terms, result.terms)))

    def _rewritten(self, term: Term) -> Term:
        table = self.found.get(cast(Rows, term.rows))
        return term if table is None or table.rows is term.rows else replace(term, rows=table.rows)

    def _spread(self, term: Term, result: TermResult) -> TermResult:
        table = self.found.get(cast(Rows, term.rows))
        if table is None or table.places is None or result.live is None or result.slopes is None:
            return result
        ranks = np.full(table.rows.count, -1)
        ranks[result.live] = np.arange(len(result.live))
        live = np.flatnonzero((ranks >= 0)[table.places])
        return replace(result, live=live, slopes=result.slopes[..., ranks[table.places[live]]])


def _packed(rows: Rows, terms: Sequence[Term], monitor: Monitor, workers: Workers) -> Rows:
    copies = {}
    for key in _plain_data(terms):
        if seems_mostly_zeros(rows.arrays[key]):
            monitor.visit_regardless(rows.count)
            if (copy := packed(rows.arrays[key], workers)) is not None:
                copies[key] = copy
    return Rows({**rows.arrays, **copies}, rows.names) if copies else rows


def _plain_data(terms: Sequence[Term]) -> set[int]:
    """The arrays that only multiply unknowns. Any other recipe was made for its array's layout."""
    parts = [part for term in terms for part in term.parts]
    others = [part.scale for part in parts] + [
        part.data for part in parts if not isinstance(part.data, Field)
    ]
    others += [column for term in terms for column in (term.offset, term.weight, term.tilt)]
    return {part.data.key for part in parts if isinstance(part.data, Field)}.difference(*map(keys, others))


def _merged(rows: Rows, terms: Sequence[Term], monitor: Monitor, workers: Workers) -> Table:
    least = min(_repeats_that_pay(term.loss) for term in terms)
    if least < 1 and glimpsed_repeats(rows) > least:
        monitor.visit(2 * rows.count)
        if distinct := distinct_rows(rows, workers):
            return Table(*distinct)
    return Table(rows)


def _repeats_that_pay(loss: Loss) -> float:
    """The share in a glimpse from which it is worth two passes to look for the distinct rows."""
    if isinstance(loss, KinkedLoss) or loss.multiscore:
        return 0.05
    return 1.0 if isinstance(loss, Square) else 0.25
