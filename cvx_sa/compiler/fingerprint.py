"""Tells from one pass whether the caller has changed an array in place."""

from functools import lru_cache, partial
from typing import Any

import numpy as np
import scipy.sparse as sp

from cvx_sa.arrays import Array
from cvx_sa.rows.columns import Batch, Field, read
from cvx_sa.rows.tables import stored_rows
from cvx_sa.rows.threads import workers


def fingerprint(array: Any, threads: int) -> list[bytes]:
    """For each chunk, a sum of its bits, which sees the least edit, and a projection, which sees a move."""
    direction = np.random.default_rng(0).uniform(1, 2, array.shape[1:])
    with workers(threads) as pool:
        return stored_rows({0: array}, {}).reduce(partial(_of_chunk, direction), pool)


def _of_chunk(direction: Array, batch: Batch, start: int) -> list[bytes]:
    chunk = read(Field(0), batch)
    with np.errstate(all="ignore"):
        rows = chunk @ direction if direction.ndim else chunk
    bits = (chunk.data if sp.issparse(chunk) else chunk).view(np.uint64).sum()
    # In integers no row is lost beside a large one, and in halves two changes of sign do not cancel.
    halves = np.ascontiguousarray(rows).view(np.uint32)
    return [bits.tobytes() + (_multipliers(len(halves)) @ halves).tobytes()]


@lru_cache(maxsize=4)
def _multipliers(count: int) -> Array:
    return np.random.default_rng(0).integers(2**64, size=count, dtype=np.uint64)
