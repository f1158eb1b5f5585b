"""Tables that repeat themselves are solved on their distinct rows, weighted by their counts.

That saves passes, and more under a kinked loss: equal rows reach their kink together, in crowds that would
leave no room for other live rows.
"""

from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from cvx_sa.algorithms.monitor import Monitor
from cvx_sa.algorithms.stored.stages import tables
from cvx_sa.losses.base import KinkedLoss, Loss
from cvx_sa.losses.square import Square
from cvx_sa.model import Model, Term
from cvx_sa.report import Result, TermResult
from cvx_sa.rows.distinct import Distinct, distinct_rows, glimpsed_repeats
from cvx_sa.rows.stored import Rows
from cvx_sa.rows.threads import Workers


@dataclass(frozen=True)
class Repeats:
    found: dict[Rows, Distinct | None]

    @staticmethod
    def of(model: Model, known: "Repeats | None", monitor: Monitor, workers: Workers) -> "Repeats":
        """`known` is from an earlier solve."""
        found: dict[Rows, Distinct | None] = {}
        for rows, positions in tables(model.terms).items():
            least = min(_repeats_that_pay(model.terms[k].loss) for k in positions)
            has_time = monitor.can_spare_a_pass(rows.count) and not monitor.stopped
            if known is not None and rows in known.found:
                found[rows] = known.found[rows]
            elif least < 1 and has_time:
                found[rows] = None
                if glimpsed_repeats(rows) > least:
                    monitor.visit(2 * rows.count)
                    found[rows] = distinct_rows(rows, workers)
        return Repeats(found)

    def merged(self, model: Model) -> Model:
        return replace(model, terms=tuple(map(self._merged, model.terms)))

    def spread(self, model: Model, result: Result) -> Result:
        """From the merged model's result to that of the model itself."""
        return replace(result, terms=tuple(map(self._spread, model.terms, result.terms)))

    def _merged(self, term: Term) -> Term:
        distinct = self.found.get(cast(Rows, term.rows))
        return term if distinct is None else replace(term, rows=distinct.rows)

    def _spread(self, term: Term, result: TermResult) -> TermResult:
        distinct = self.found.get(cast(Rows, term.rows))
        if distinct is None or result.live is None or result.slopes is None:
            return result
        ranks = np.full(distinct.rows.count, -1)
        ranks[result.live] = np.arange(len(result.live))
        live = np.flatnonzero((ranks >= 0)[distinct.places])
        return replace(result, live=live, slopes=result.slopes[..., ranks[distinct.places[live]]])


def _repeats_that_pay(loss: Loss) -> float:
    """The share in a glimpse from which it is worth two passes to look for the distinct rows."""
    if isinstance(loss, KinkedLoss) or loss.multiscore:
        return 0.05
    return 1.0 if isinstance(loss, Square) else 0.25
