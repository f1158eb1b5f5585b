"""The distinct rows of a table that repeats itself, as tables of categories and small integers do."""

from functools import partial

import numpy as np
import scipy.sparse as sp

from cvx_sa.arrays import Array
from cvx_sa.rows.columns import COUNTS, Batch, Field, read, row_count
from cvx_sa.rows.stored import Cache, Rows
from cvx_sa.rows.threads import Workers

GLIMPSE = 1000  # rows
LEAST_SAVING = 6  # rows for each distinct one


def glimpsed_repeats(rows: Rows) -> float:
    """The share of some rows from all over that repeat another of them. 0 if the table cannot be merged."""
    if rows.count < LEAST_SAVING * GLIMPSE or not rows.is_at_hand:
        return 0.0
    keys = _keys(rows.take(np.arange(GLIMPSE) * (rows.count // GLIMPSE)), 0)[0]
    return 1 - len(np.unique(keys)) / GLIMPSE


def distinct_rows(rows: Rows, workers: Workers) -> tuple[Rows, Array] | None:
    """With each row's place among them.

    One pass sorts the rows by a random projection, and a second checks that like keys are like rows.
    """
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
    return Rows({**kept, COUNTS.key: np.bincount(places).astype(float)}), places


def _keys(batch: Batch, start: int) -> list[Array]:
    """Unlike BLAS, einsum and a sparse product round alike in every row."""
    rng, total = np.random.default_rng(0), np.zeros(row_count(batch))
    for key in batch:
        values = read(Field(key), batch).reshape(len(total), -1)
        direction = rng.uniform(1, 2, values.shape[1])
        with np.errstate(all="ignore"):
            total += values @ direction if sp.issparse(values) else np.einsum("ij,j->i", values, direction)
    return [total]


def _differences(kept: Batch, places: Array, batch: Batch, start: int) -> int:
    own = places[start : start + row_count(batch)]
    return sum(int((kept[key][own] != values).sum()) for key, values in batch.items())
