"""One pass over streams, until the 95% bound on the gap is within the tolerance."""

import numpy as np

from cvx_sa.algorithms.approximation import solve_by_approximation
from cvx_sa.algorithms.coordinates.learner import is_separable, solve_by_coordinates
from cvx_sa.algorithms.monitor import Monitor
from cvx_sa.algorithms.streaming.feed import Feed
from cvx_sa.algorithms.streaming.learner import Learner, fits
from cvx_sa.model import Model
from cvx_sa.options import Options
from cvx_sa.report import Result
from cvx_sa.rows.threads import serial_blas

PARTWAY = "Some of the batches were not read, and they may be unlike the others."


def solve_stream(model: Model, options: Options) -> Result:
    if not fits(model):
        return (solve_by_coordinates if is_separable(model) else solve_by_approximation)(model, options)
    monitor = Monitor(options)
    with serial_blas:
        learner = Learner(model, options)
        try:
            return _learn(learner, Feed(list(learner.groups), monitor), monitor)
        except Exception as error:
            if all(learner.counts):
                error.result = learner.result()  # type: ignore[attr-defined]
            raise


def _learn(learner: Learner, feed: Feed, monitor: Monitor) -> Result:
    count = 0 if learner.is_infeasible else learner.pilot_rows
    while True:
        feed.read_until(count, learner.add)
        in_pilot = not learner.tracks
        final = bool(feed.end) or (in_pilot and (learner.is_infeasible or count > learner.pilot_limit))
        result = learner.step(final)
        confidence, gap, residual = learner.confidence(result), np.inf, np.inf
        if confidence is not None:
            target, residual = learner.tol * confidence.size, confidence.residual
            # The pilot's point is a little off, by its prior, so it never ends a solve early.
            is_early = in_pilot or feed.may_differ or any(track.wants_more for track in learner.tracks)
            may_end = learner.tol > 0 and residual <= learner.tol and not (is_early or learner.doubt)
            gap = confidence.gap() if final else confidence.gap(target) if may_end else confidence.rough_gap()
            final = final or (may_end and gap <= target)
        monitor.record(result.objective, gap, residual, 0.0, sum(learner.counts))
        if final or monitor.stopped:
            while learner.is_sure and feed.may_differ and not feed.end:
                feed.read_until(2 * max(learner.counts), learner.watch)
            monitor.report.message, doubt = feed.end, PARTWAY if feed.is_partway else ""
            return learner.conclude(result, monitor.report, gap if final else None, doubt)
        count = 2 * count if learner.tracks or count >= learner.pilot_limit else learner.pilot_limit
