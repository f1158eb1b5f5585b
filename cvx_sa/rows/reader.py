"""A stream's rows in the amounts that an algorithm wants, whatever the sizes of its batches."""

from collections.abc import Sequence

import numpy as np
import scipy.sparse as sp

from cvx_sa.rows.columns import Batch, row_count
from cvx_sa.rows.stream import StreamRows


def sliced(batch: Batch, rows: slice) -> Batch:
    return {key: array[rows] for key, array in batch.items()}


def copied(batch: Batch) -> Batch:
    """A source may fill the same arrays again, so rows that are kept must be copied."""
    return {key: array.copy() for key, array in batch.items()}


def joined(batches: Sequence[Batch]) -> Batch:
    def stack(arrays: list) -> object:
        if any(map(sp.issparse, arrays)):
            return sp.vstack([sp.csr_array(array) for array in arrays], format="csr")
        return np.concatenate(arrays)

    return {key: stack([batch[key] for batch in batches]) for key in batches[0]} if batches else {}


class Reader:
    def __init__(self, stream: StreamRows, rng: np.random.Generator):
        self.count = 0  # rows handed out
        self._wanted = 0
        self._batches = stream.batches(rng, iter(lambda: self._wanted, None))
        self._rest: Batch | None = None

    def next(self, most: int) -> Batch | None:
        """Up to `most` rows, valid until the next call. None once the stream has ended."""
        self._wanted = most
        batch = self._rest or next(self._batches, None)
        if batch is None:
            return None
        self._rest = None
        if row_count(batch) > most:
            batch, self._rest = sliced(batch, slice(most)), sliced(batch, slice(most, None))
        self.count += row_count(batch)
        return batch

    def take(self, count: int) -> Batch:
        """A copy of the next `count` rows, or of as many as are left."""
        stop, pieces = self.count + count, []
        while self.count < stop and (batch := self.next(stop - self.count)):
            pieces.append(copied(batch))
        return joined(pieces)
