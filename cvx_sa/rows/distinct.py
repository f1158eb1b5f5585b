"""The distinct rows of a table that repeats itself, as tables of categories and small integers do."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from cvx_sa.arrays import Array
from cvx_sa.rows.columns import COUNTS, Batch, Field, read, row_count
from cvx_sa.rows.stored import Cache, Rows
from cvx_sa.rows.threads import Workers

GLIMPSE = 1000  # rows
LEAST_SAVING = 6  # rows for each distinct one


@dataclass(frozen=True)
class Distinct:
    rows: Rows
    places: Array  # of each of the table's rows among them


def glimpsed_repeats(rows: Rows) -> float:
    """The share of some rows from all over that repeat another of them. 0 if the table cannot be merged."""
    if rows.count < LEAST_SAVING * GLIMPSE or not rows.is_at_hand:
        return 0.0
    keys = _keys(rows.take(np.arange(GLIMPSE) * (rows.count // GLIMPSE)), 0)[0]
    return 1 - len(np.unique(keys)) / GLIMPSE


def distinct_rows(rows: Rows, workers: Workers) -> Distinct | None:
    """One pass sorts the rows by a random projection, and a second checks that like keys are like rows."""
    keys = rows.reduce(_keys, workers)
    known = np.unique(np.concatenate(workers.map(np.unique, keys)))
    if LEAST_SAVING * len(known) > rows.count or not np.isfinite(known).all():
        return None
    places = np.concatenate(workers.map(known.searchsorted, keys))
    examples = np.empty(len(known), int)
    examples[places] = np.arange(rows.count)
    order = np.argsort(examples)
    kept, places = rows.take(examples[order]), np.argsort(order)[places]
    if rows.reduce(partial(_differences, kept, places), workers, Cache(share=4)):
        return None
    return Distinct(Rows({**kept, COUNTS.key: np.bincount(places).astype(float)}), places)


def _keys(batch: Batch, start: int) -> list[Array]:
    """Unlike BLAS, einsum rounds alike in every row."""
    rng, total = np.random.default_rng(0), np.zeros(row_count(batch))
    for key in batch:
        values = read(Field(key), batch).reshape(len(total), -1)
        with np.errstate(all="ignore"):
            total += np.einsum("ij,j->i", values, rng.uniform(1, 2, values.shape[1]))
    return [total]


def _differences(kept: Batch, places: Array, batch: Batch, start: int) -> int:
    own = places[start : start + row_count(batch)]
    return sum(not np.array_equal(kept[key].take(own, axis=0), values) for key, values in batch.items())
