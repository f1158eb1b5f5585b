"""A test of whether a stream's rows could be in random order.

It counts, block by block, the rows above and below a level in each column that the model reads. Counts have
a known variance, so neither outliers nor rare columns can raise a false alarm.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy.special import entr

from cvx_sa.arrays import Array, dense
from cvx_sa.model import Term
from cvx_sa.rows.columns import Batch, Derived, Field, read, row_count
from cvx_sa.rows.reader import sliced

BLOCK_ROWS = 256
FIRST_ROWS, LATER_ROWS = 16384, 4096  # counted: all of the first, then so many as the stream grows by e
FALSE_ALARM = 1e-4
DRIFT = (
    "The rows are not in random order: the stream is sorted or it drifts, so nothing bounds the gap."
    " Shuffle the rows, or solve them as stored data."
)


@dataclass(frozen=True)
class Order:
    """What is kept of the order of one stream's rows."""

    levels: Array = field(default_factory=lambda: np.zeros(0))  # the first batch's medians
    #: For each block: its rows, then how many are above each level, then how many are below.
    table: Array = field(default_factory=lambda: np.zeros((0, 0)))

    def extended(self, terms: Sequence[Term], batch: Batch, seen: int) -> "Order":
        """With a batch that follows `seen` rows."""
        ranks = np.arange(_watched(seen), _watched(seen + row_count(batch)))
        if not len(ranks):
            return self
        if len(ranks) < row_count(batch):
            rows = np.arange(len(ranks)) * row_count(batch) // len(ranks)
            batch = {key: array[rows] for key, array in batch.items()}
        levels = self.levels if seen else np.median(_columns(terms, sliced(batch, slice(BLOCK_ROWS))), axis=0)
        table = np.zeros((ranks[-1] // BLOCK_ROWS + 1, 1 + 2 * len(levels)))
        table[: len(self.table), : self.table.shape[1]] = self.table
        values = _columns(terms, batch)
        events = np.hstack([np.ones((len(ranks), 1), bool), values > levels, values < levels])
        blocks, starts = np.unique(ranks // BLOCK_ROWS, return_index=True)
        table[blocks] += np.add.reduceat(events, starts, dtype=np.int16)
        return Order(levels, table)

    @property
    def drifts(self) -> bool:
        """Whether some run of 1, 2, 4, ... blocks differs from the rest, by the likelihood ratio."""
        blocks = len(self.table)
        if blocks < 2:
            return False
        lengths = 2 ** np.arange((blocks - 1).bit_length())
        runs = np.vstack([np.add.reduceat(self.table, np.arange(0, blocks, length)) for length in lengths])
        whole = self.table.sum(axis=0, keepdims=True)
        ratios = _entropy(whole) - _entropy(runs) - _entropy(whole - runs)
        return bool(ratios.max() > math.log(ratios.size / FALSE_ALARM))


def _watched(seen: int) -> int:
    """How many of the first `seen` rows are counted."""
    return seen if seen <= FIRST_ROWS else FIRST_ROWS + int(LATER_ROWS * math.log(seen / FIRST_ROWS))


def _columns(terms: Sequence[Term], batch: Batch) -> Array:
    columns = [column for term in terms for column in (term.offset, term.weight, term.tilt)]
    columns += [column for term in terms for part in term.parts for column in (part.data, part.scale)]  # type: ignore[misc]
    varying = (column for column in dict.fromkeys(columns) if isinstance(column, Field | Derived))
    return np.column_stack([np.zeros(row_count(batch)), *(dense(read(each, batch)) for each in varying)])


def _entropy(counts: Array) -> Array:
    """Minus the log-likelihood of each count, at its own rate."""
    return entr(counts) + entr(counts[:, :1] - counts) - entr(counts[:, :1])
