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
from cvx_sa.model import Model, Part, Term
from cvx_sa.report import Result, TermResult
from cvx_sa.rows.columns import Column, Field, keys
from cvx_sa.rows.distinct import distinct_rows, glimpsed_repeats
from cvx_sa.rows.packed import full_columns, packed
from cvx_sa.rows.stored import Rows
from cvx_sa.rows.threads import Workers


@dataclass(frozen=True)
class Table:
    rows: Rows
    splits: dict[Column | None, list[tuple[Field, Array]]]  # a packed matrix's pieces, with their columns
    places: Array | None = None  # of each of the given rows among these, if some were merged

    def rewritten(self, term: Term) -> Term:
        if not self.splits:
            return term if self.rows is term.rows else replace(term, rows=self.rows)
        parts, order = self._parts(term)
        coefficients, shift = term.coefficients[order], term.shift[order]
        return replace(term, rows=self.rows, parts=parts, coefficients=coefficients, shift=shift)

    def spread(self, term: Term, result: TermResult) -> TermResult:
        """From the result of the rewritten term to that of the term itself."""
        if self.splits and result.tangent is not None:
            loss, theta = result.tangent
            result = replace(result, tangent=(loss, theta[np.argsort(self._parts(term)[1])]))
        if self.places is None or result.live is None or result.slopes is None:
            return result
        ranks = np.full(self.rows.count, -1)
        ranks[result.live] = np.arange(len(result.live))
        live = np.flatnonzero((ranks >= 0)[self.places])
        return replace(result, live=live, slopes=result.slopes[..., ranks[self.places[live]]])

    def _parts(self, term: Term) -> tuple[tuple[Part, ...], Array]:
        """Those that read the pieces, and the place of each of their coefficients in the term's own θ."""
        parts, order, start = [], [], 0
        for part in term.parts:
            places = np.arange(start, start := start + part.width * len(part.scores)).reshape(-1, part.width)
            for data, columns in self.splits.get(part.data, [(part.data, np.arange(part.width))]):
                parts.append(replace(part, data=data, width=len(columns)))
                order.append(places[:, columns].ravel())
        return tuple(parts), np.concatenate(order)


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
        return replace(model, terms=tuple(self._table(term).rewritten(term) for term in model.terms))

    def spread(self, model: Model, result: Result) -> Result:
        """From the rewritten model's result to that of the model itself."""
        pairs = zip(model.terms, result.terms, strict=False)
        return replace(result, terms=tuple(self._table(term).spread(term, own) for term, own in pairs))

    def _table(self, term: Term) -> Table:
        return self.found.get(rows := cast(Rows, term.rows)) or Table(rows, {})


def _packed(rows: Rows, terms: Sequence[Term], monitor: Monitor, workers: Workers) -> Table:
    """A matrix's sparse columns keep its key, and its full ones get a new one."""
    arrays, table = dict(rows.arrays), Table(rows, {})
    is_read_once = all(isinstance(term.loss, Square) for term in terms)
    for key in _plain_data(terms):
        if (is_full := full_columns(arrays[key], is_read_once)) is None:
            continue
        monitor.visit_regardless(rows.count)
        if (copy := packed(arrays[key], is_full, workers)) is None:
            continue
        arrays[key], table.splits[Field(key)] = copy.others, [(Field(key), np.flatnonzero(~is_full))]
        if is_full.any():
            arrays[new := max(arrays) + 1] = copy.full
            table.splits[Field(key)].insert(0, (Field(new), np.flatnonzero(is_full)))
    return replace(table, rows=Rows(arrays, rows.names)) if table.splits else table


def _plain_data(terms: Sequence[Term]) -> set[int]:
    """The arrays that only multiply unknowns. Any other recipe was made for its array's layout."""
    parts = [part for term in terms for part in term.parts]
    others = [part.scale for part in parts] + [
        part.data for part in parts if not isinstance(part.data, Field)
    ]
    others += [column for term in terms for column in (term.offset, term.weight, term.tilt)]
    return {part.data.key for part in parts if isinstance(part.data, Field)}.difference(*map(keys, others))


def _merged(table: Table, terms: Sequence[Term], monitor: Monitor, workers: Workers) -> Table:
    least = min(_repeats_that_pay(term.loss) for term in terms)
    if least < 1 and glimpsed_repeats(table.rows) > least:
        monitor.visit(2 * table.rows.count)
        if distinct := distinct_rows(table.rows, workers):
            return replace(table, rows=distinct[0], places=distinct[1])
    return table


def _repeats_that_pay(loss: Loss) -> float:
    """The share in a glimpse from which it is worth two passes to look for the distinct rows."""
    if isinstance(loss, KinkedLoss) or loss.multiscore:
        return 0.05
    return 1.0 if isinstance(loss, Square) else 0.25
