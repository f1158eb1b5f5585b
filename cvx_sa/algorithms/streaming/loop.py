"""One pass over streams, until the 95% bound on the gap is within the tolerance."""

import numpy as np

from cvx_sa.algorithms.approximation import solve_by_approximation
from cvx_sa.algorithms.coordinates.learner import ENDLESS_CAP, is_separable, solve_by_coordinates
from cvx_sa.algorithms.monitor import Monitor
from cvx_sa.algorithms.streaming.learner import FOLD_ROWS, Learner, fits
from cvx_sa.model import Model
from cvx_sa.options import Options
from cvx_sa.report import Result
from cvx_sa.rows.columns import row_count
from cvx_sa.rows.reader import Reader
from cvx_sa.rows.threads import serial_blas


class Feed:
    """Passes the streams' rows to a learner, within the budgets."""

    def __init__(self, learner: Learner, monitor: Monitor):
        self.learner, self.monitor, options = learner, monitor, monitor.options
        self._cap = ENDLESS_CAP if options.max_samples is None and options.time_limit is None else np.inf
        self._open = {
            k: Reader(stream, np.random.default_rng([options.seed, k]))
            for k, stream in enumerate(learner.groups)
        }

    @property
    def end(self) -> str:
        """Why no more rows will come, if so."""
        if not self._open:
            return "The stream ended."
        if self.monitor.report.samples >= self._cap:
            return "That is the cap on an endless stream: max_samples or time_limit replaces it."
        return "A budget ran out." if self.monitor.stopped or self.monitor.rows_left < 1 else ""

    def read_until(self, count: int) -> None:
        """Reads each stream until it has given `count` rows, the one that lags first."""
        while not self.end:
            k, reader = min(self._open.items(), key=lambda item: item[1].count)
            if reader.count >= count:
                return
            left = min(self.monitor.rows_left, self._cap - self.monitor.report.samples)
            batch = reader.next(int(min(count - reader.count, FOLD_ROWS[1], max(left / len(self._open), 1))))
            if batch is not None:
                self.learner.add(k, batch)
                self.monitor.visit(row_count(batch))
            elif reader.count:
                del self._open[k]
            else:
                raise ValueError("The stream is empty: it gave no rows. An iterator can be read only once.")


def solve_stream(model: Model, options: Options) -> Result:
    if not fits(model):
        return (solve_by_coordinates if is_separable(model) else solve_by_approximation)(model, options)
    monitor = Monitor(options)
    with serial_blas:
        learner = Learner(model, options)
        try:
            return _learn(learner, Feed(learner, monitor), monitor)
        except Exception as error:
            if all(learner.counts):
                error.result = learner.result()  # type: ignore[attr-defined]
            raise


def _learn(learner: Learner, feed: Feed, monitor: Monitor) -> Result:
    count = 0 if learner.is_infeasible else learner.pilot_rows
    while True:
        feed.read_until(count)
        in_pilot = not learner.tracks
        final = bool(feed.end) or (in_pilot and (learner.is_infeasible or count > learner.pilot_limit))
        result = learner.step(final)
        confidence, gap, residual = learner.confidence(result), np.inf, np.inf
        if confidence is not None:
            target, residual = learner.tol * confidence.size, confidence.residual
            # The pilot's point is a little off, by its prior, so it never ends a solve early.
            may_end = learner.tol > 0 and residual <= learner.tol and not in_pilot
            gap = confidence.gap() if final else confidence.gap(target) if may_end else confidence.rough_gap()
            final = final or (may_end and gap <= target)
        monitor.record(result.objective, gap, residual, 0.0, sum(learner.counts))
        if final or monitor.stopped:
            monitor.report.message = feed.end
            return learner.conclude(result, monitor.report, gap if final else None)
        count = 2 * count if learner.tracks or count >= learner.pilot_limit else learner.pilot_limit
