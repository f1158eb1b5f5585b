"""Rows that are seen once."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np

from cvx_sa.rows.columns import Batch


class StreamRows(Protocol):
    @property
    def is_sized(self) -> bool:
        """Whether it is known to end."""
        ...

    def batches(self, rng: np.random.Generator, sizes: Iterator[int]) -> Iterator[Batch]:
        """Checked batches. A sampler is asked for each of `sizes` in turn; an iterable chooses its own."""
        ...
