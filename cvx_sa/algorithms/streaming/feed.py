"""Reading streams side by side, within the budgets."""

from collections.abc import Callable, Sequence

import numpy as np

from cvx_sa.algorithms.monitor import Monitor
from cvx_sa.rows.columns import Batch, row_count
from cvx_sa.rows.reader import Reader
from cvx_sa.rows.stream import StreamRows

ENDLESS_CAP = 20_000_000  # rows, unless the caller sets a budget
ENDLESS_BATCHES = 50_000  # an iterable that gives this many, or the cap's rows, is taken to be endless
LEAST_ROWS = 32768  # they miss an outlier of one row in 5,000 once in 700 times
READ_ROWS = 16384
EMPTY = "The stream is empty: it gave no rows. An iterator can be read only once."


class Feed:
    def __init__(self, streams: Sequence[StreamRows], monitor: Monitor):
        self.monitor, options = monitor, monitor.options
        self._sized = {k for k, stream in enumerate(streams) if stream.is_sized}
        self._iterables = {k for k, stream in enumerate(streams) if not getattr(stream, "has_sampler", False)}
        self._reads = 0
        is_endless = len(self._sized) < len(streams)
        self._cap = (
            ENDLESS_CAP if is_endless and options.max_samples is options.time_limit is None else np.inf
        )
        self._open = {
            k: Reader(stream, np.random.default_rng([options.seed, k])) for k, stream in enumerate(streams)
        }

    @property
    def end(self) -> str:
        """Why no more rows will come, if so."""
        if not self._open:
            return "The stream ended."
        if self.monitor.report.samples >= self._cap:
            return "That is the cap on an endless stream: max_samples or time_limit replaces it."
        return "A budget ran out." if self.monitor.stopped or self.monitor.rows_left < 1 else ""

    @property
    def is_partway(self) -> bool:
        """Through a stream that is known to end, and whose last rows may be unlike its first."""
        return not self._sized.isdisjoint(self._open)

    @property
    def may_differ(self) -> bool:
        """Whether rows unlike those read may still come. A generator does not say if it is a sorted file."""
        seems_endless = self._reads >= ENDLESS_BATCHES or self.monitor.report.samples >= ENDLESS_CAP
        is_early = any(reader.count < LEAST_ROWS for reader in self._open.values())
        return is_early or self.is_partway or not (seems_endless or self._iterables.isdisjoint(self._open))

    def read_until(self, count: int, take: Callable[[int, Batch], None]) -> None:
        """Reads each stream until it has given `count` rows, the one that lags first."""
        while not self.end:
            k, reader = min(self._open.items(), key=lambda item: item[1].count)
            if reader.count >= count:
                return
            left = min(self.monitor.rows_left, self._cap - self.monitor.report.samples)
            batch = reader.next(int(min(count - reader.count, READ_ROWS, max(left / len(self._open), 1))))
            if batch is not None:
                take(k, batch)
                self._reads += 1
                self.monitor.visit(row_count(batch))
            elif reader.count:
                del self._open[k]
            else:
                raise ValueError(EMPTY)
