"""Kinked losses on tables that repeat themselves are solved on the distinct rows, weighted by their counts.

Equal rows reach their kink together, in crowds that would leave no room for other live rows.
"""

import operator
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from cvx_sa.algorithms.monitor import Monitor
from cvx_sa.algorithms.stored.stages import tables
from cvx_sa.arrays import Array, dense
from cvx_sa.losses.base import KinkedLoss
from cvx_sa.model import Model, Term
from cvx_sa.report import Result, TermResult
from cvx_sa.rows.columns import Derived
from cvx_sa.rows.distinct import COUNTS, Distinct, distinct_rows, may_repeat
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
            is_kinked = any(isinstance(model.terms[k].loss, KinkedLoss) for k in positions)
            if known is not None and rows in known.found:
                found[rows] = known.found[rows]
            elif (
                is_kinked and monitor.rows_left >= 4 * rows.count and not monitor.stopped and may_repeat(rows)
            ):
                monitor.visit(2 * rows.count)
                found[rows] = distinct_rows(rows, workers)
        return Repeats(found)

    def merged(self, model: Model) -> Model:
        return replace(model, terms=tuple(map(self._merged, model.terms)))

    def spread(self, model: Model, result: Result) -> Result:
        """From the merged model's result to that of the model itself."""
        return replace(result, terms=tuple(map(self._spread, model.terms, result.terms)))

    def _merged(self, term: Term) -> Term:
        if (distinct := self.found.get(cast(Rows, term.rows))) is None:
            return term
        weight = Derived(operator.mul, (term.weight, COUNTS))
        tilt = (
            term.tilt
            if term.tilt == 0.0
            else Derived(_scale if term.scores > 1 else operator.mul, (term.tilt, COUNTS))
        )
        return replace(term, rows=distinct.rows, weight=weight, tilt=tilt)

    def _spread(self, term: Term, result: TermResult) -> TermResult:
        distinct = self.found.get(cast(Rows, term.rows))
        if distinct is None or result.live is None or result.slopes is None:
            return result
        ranks = np.full(distinct.rows.count, -1)
        ranks[result.live] = np.arange(len(result.live))
        live = np.flatnonzero((ranks >= 0)[distinct.places])
        return replace(result, live=live, slopes=result.slopes[..., ranks[distinct.places[live]]])


def _scale(tilts: Any, counts: Array) -> Array:
    return (dense(tilts).T * counts).T
