"""The sampling side of a solve: passes over a stage's rows, and the local models made from them."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np

from cvx_sa.algorithms.monitor import BudgetEnded, Monitor
from cvx_sa.algorithms.step.remainders import LiveRows
from cvx_sa.algorithms.step.subproblem import Local
from cvx_sa.algorithms.stored.centre import Centre
from cvx_sa.algorithms.stored.density import density
from cvx_sa.algorithms.stored.draw import Request
from cvx_sa.algorithms.stored.fold import Summary, fold
from cvx_sa.algorithms.stored.gathering import gather
from cvx_sa.algorithms.stored.one_sided import OneSided, one_sided
from cvx_sa.algorithms.stored.sampling import (
    glimpse_squares,
    request_for,
    sparse_entries,
    wants_whole_hessian,
)
from cvx_sa.algorithms.stored.spreads import differ_widely, fit_spreads
from cvx_sa.algorithms.stored.stages import Stage, all_rows, few_rows, stages, tables
from cvx_sa.algorithms.stored.tracker import Tracker
from cvx_sa.arrays import Array, dense
from cvx_sa.ipm.program import Program
from cvx_sa.losses.extension import widened
from cvx_sa.losses.rounding import Rounded
from cvx_sa.model import Model, Term
from cvx_sa.rows.stored import Rows
from cvx_sa.rows.tables import require_finite
from cvx_sa.rows.threads import Workers


class Estimator:
    def __init__(self, model: Model, monitor: Monitor, workers: Workers):
        self.model, self.monitor, self.workers = model, monitor, workers
        self.rng = np.random.default_rng(monitor.options.seed)
        self.trackers = [Tracker(term, term, model.parametric) for term in model.terms]
        self.stage = all_rows(model.terms)
        self._tables = tables(model.terms)
        self.first_stage = self._known_finite = False
        self.one_sided: OneSided | None = None

    def glimpse(self) -> None:
        for tracker in self.trackers:
            tracker.sparse_entries = sparse_entries(tracker.term)
            glimpse_squares(tracker)

    def stages(self) -> list[Stage]:
        whole = all(map(wants_whole_hessian, self.trackers))
        if whole and self.monitor.rows_left >= self.stage.size:
            return [self.stage]
        return list(stages(self.model.terms, self.rng, self.monitor, self.workers))

    def pin_one_sided(self, stages: list[Stage], x: Array) -> Array:
        """A glimpse or the largest sample clears most unknowns, so all rows are seldom asked."""

        def level(stage: Stage, rows: Rows) -> Rows:
            self.monitor.visit_regardless(stage.samples[rows].count)
            return stage.samples[rows]

        if self.monitor.can_spare_a_pass(stages[-1].size):
            self.one_sided = one_sided(self.model, [partial(level, s) for s in stages[-2:]], self.workers)
        small = self.small
        return np.clip(x, small.lower, small.upper)

    @property
    def small(self) -> Program:
        return self.one_sided.pinned(self.model.small) if self.one_sided else self.model.small

    def begin(self, stage: Stage, x: Array, first: bool) -> None:
        for k, tracker in enumerate(self.trackers):
            if isinstance(tracker.term.loss, Rounded):  # a hinge's leverage is not measured in this Hessian
                if tracker.even and stage.final:
                    tracker.sample_gram = None
                elif not self.stage.whole:
                    tracker.sample_gram = self._fold_gram(k, x)
                is_rounded_on_all = any(each.soft and each.whole for each in (self.stage, stage))
                if is_rounded_on_all and not tracker.even and tracker.term.scores == 1:
                    self._fit_spreads(tracker, x, 0.3 * tracker.term.loss.width)
                tracker.metric = tracker.metric if stage.soft else tracker.sample_gram
        again = self.stage.soft and self.stage.samples == stage.samples
        self.stage, self.first_stage = stage, first
        for tracker in self.trackers:
            count, scores = self.rows(tracker).count, partial(self._some_scores, tracker, x)
            if first and not tracker.constraint:
                tracker.column_sizes = _column_sizes(tracker.term, self.rows(tracker))
            tracker.begin_stage(stage, count, first, again, scores)

    def noise(self, centre: Centre, scale: float) -> float:
        """What the stage's sampling leaves in doubt. `scale` is the objective's magnitude at the start.

        A classifier's sample may be separable, so a loss that falls there is no sign of precision.
        """
        has_fallen = self.first_stage and centre.magnitude < self.stage.noise * scale
        classifies = all(
            each.classifies or (has_fallen and isinstance(each.term.loss, Rounded) and each.term.tilt == 0.0)
            for each in self.trackers
        )
        return self.stage.noise * max(centre.magnitude, scale if classifies else 1e-6 * scale)

    def on(self, stage: Stage) -> "Estimator":
        """The same trackers on other rows."""
        other = copy.copy(self)
        other.stage = stage
        return other

    def rows(self, tracker: Tracker) -> Rows:
        return self.stage.samples[cast(Rows, tracker.term.rows)]

    def factor(self, tracker: Tracker) -> float:
        return tracker.all_rows / self.rows(tracker).count

    def evaluate(
        self, x: Array, refresh: bool = False, before: Centre | None = None, live: bool = True
    ) -> Centre:
        """Folds the stage's rows at x. `refresh` draws new curvature; `live` chooses live rows."""
        step = None if before is None else x - before.x
        requests = [
            request_for(tracker, x, step, self.rows(tracker).count, refresh, live, self.rng)
            for tracker in self.trackers
        ]
        known = {} if before is None else _unmoved(requests, before) | self._quadratics(requests, before)
        folded = self.fold({k: request for k, request in enumerate(requests) if k not in known})
        if self.one_sided:
            for k, summary in folded.items():
                self.one_sided.check(requests[k].term, summary)
        centre = Centre(self.small, x, requests, [(known | folded)[k] for k in range(len(requests))])
        if not centre.finite and before is None:
            self.require_finite()
        return centre

    def accept(self, centre: Centre, before: Centre | None = None) -> Centre:
        for k, tracker in enumerate(self.trackers):
            tracker.learn(centre.requests[k], centre.summaries[k], self.rows(tracker).count)
            if before is not None and centre.summaries[k].hessian is None:
                tracker.correct(before.tangent(k), centre.tangent(k))
            centre.summaries[k] = replace(centre.summaries[k], hessian=None)  # the tracker has it now
            if tracker.approaching and (band := centre.summaries[k].live) is not None:
                self.monitor.visit_regardless(len(band.indices))
                spread = float(np.sqrt(centre.summaries[k].spread / tracker.all_rows))
                tracker.density = density(band, tracker.term, self.rows(tracker), spread, self.workers)
                tracker.approaching = tracker.density is not None
                if not tracker.approaching:  # the band's nearest rows go live
                    nearest = replace(band, places=tracker.live_rows).trimmed()
                    centre.summaries[k] = replace(centre.summaries[k], live=nearest)
        return centre

    def restart(self, x: Array) -> Centre:
        centre = self.evaluate(x, refresh=True)
        if not centre.finite:
            raise OverflowError("The model overflows at its starting point. Rescale the data.")
        self.accept(centre)
        dropped = list(map(Tracker.drops_coarse_metric, self.trackers, centre.requests))
        outgrown = list(map(Tracker.outgrows_ceiling, self.trackers, centre.summaries))
        return self.restart(x) if any(dropped + outgrown) else centre

    def with_live_rows(self, centre: Centre) -> Centre:
        """The centre, folded again if its pass chose no live rows and they are needed after all."""
        pairs = zip(self.trackers, centre.summaries, strict=True)
        if any(
            tracker.kinked and not tracker.approaching and summary.live is None for tracker, summary in pairs
        ):
            return self.accept(self.evaluate(centre.x, before=centre))
        return centre

    def fold(self, requests: Mapping[int, Request], counted: bool = True) -> dict[int, Summary]:
        """One pass over each set of rows that the requests, keyed by the term's position, ask about."""
        if counted and self.monitor.stopped:  # even if nothing is asked: steps on exact squares take no pass
            raise BudgetEnded
        summaries: dict[int, Summary] = {}
        for rows, positions in self._tables.items():
            sample, asked = self.stage.samples[rows], [k for k in positions if k in requests]
            if not asked:
                continue
            if counted:
                self.monitor.begin_pass(sample.count)
            for k, summary in zip(
                asked, fold(sample, [requests[k] for k in asked], self.workers), strict=True
            ):
                summaries[k] = summary if sample is rows else summary.scaled(rows.count / sample.count)
        return summaries

    def fold_all(self, requests: list[Request], counted: bool = True) -> list[Summary]:
        """With a request for every term."""
        summaries = self.fold(dict(enumerate(requests)), counted)
        return [summaries[k] for k in range(len(requests))]

    def require_finite(self) -> None:
        if not self._known_finite:
            for rows in self._tables:
                require_finite(rows, self.workers)
            self._known_finite = True

    def locals(self, centre: Centre, damping: float = 0.0) -> list[Local]:
        found = []
        for k, (tracker, summary) in enumerate(zip(self.trackers, centre.summaries, strict=True)):
            live = None if tracker.approaching else self.live_rows(centre, k)
            complete = live is not None and live.complete
            hessian = tracker.metric if tracker.smooth and not complete else None
            if tracker.approaching and tracker.density is not None:
                hessian = tracker.density.hessian
            if damping and (tracker.smooth or tracker.kinked) and not (complete or tracker.constraint):
                # The unit is a tenth of the curvature of a parabola that has the term's size at these scores.
                size = summary.magnitude or summary.sensitivity or 1.0
                if getattr(tracker.original.loss, "explosive", False):  # far down, it has no size of its own
                    bound = tracker.term.bound
                    size = max(size, 0.1 * (centre.magnitude if bound is None else centre.scales[bound]))
                unit = 0.1 * size / (summary.spread or self.stage.size)
                hessian = damping * unit * self.gram(centre, k) + (0.0 if hessian is None else hessian)
            found.append(
                Local(
                    tracker.term,
                    summary.value,
                    summary.gradient,
                    summary.magnitude,
                    hessian,
                    live,
                    may_be_flat=tracker.may_be_flat,
                )
            )
        return found

    def live_rows(self, centre: Centre, k: int) -> LiveRows | None:
        tracker, summary = self.trackers[k], centre.summaries[k]
        if summary.live is not None and k not in centre.live:
            rows, request = self.rows(tracker), centre.requests[k]
            centre.live[k] = gather(tracker, rows, request, summary.live, self.factor(tracker))
            self.monitor.visit_regardless(0 if centre.live[k].complete else len(centre.live[k].indices))
        return centre.live.get(k)

    def pin_violated(self, centre: Centre, trial: Centre) -> bool:
        """Makes live the row constraints that a failed step broke unseen. False if there are none."""
        added = False
        for k, (tracker, summary) in enumerate(zip(self.trackers, trial.summaries, strict=True)):
            if tracker.constraint and summary.live is not None:
                unseen = np.setdiff1d(summary.live.indices[summary.live.scores > 0], centre.live[k].indices)
                if len(unseen):
                    tracker.pin(unseen)
                    del centre.live[k]
                    added = True
        return added

    def gram(self, centre: Centre, k: int) -> Array:
        tracker = self.trackers[k]
        if tracker.gram is None and not tracker.smooth:
            tracker.gram = tracker.metric
        if tracker.gram is None:
            tracker.gram = self._fold_gram(k, centre.x)
        return tracker.gram

    def tighten(self, centre: Centre) -> bool:
        """Brings each stand-in for a loss closer to it, where that matters here. False if it nowhere does."""
        changed = False
        for tracker, summary in zip(self.trackers, centre.summaries, strict=True):
            loss = widened(tracker.term.loss, summary.least, summary.greatest)
            if loss != tracker.term.loss:
                tracker.use_loss(loss)
                changed = True
            elif isinstance(loss, Rounded):
                changed |= tracker.soften(self._some_scores(tracker, centre.x))
        return changed

    def _fold_gram(self, k: int, x: Array) -> Array:
        term = self.trackers[k].term
        request = Request(term, term.theta(x), curvature_rows=np.inf, plain=True)
        return cast(Array, self.fold({k: request})[k].hessian)

    def _fit_spreads(self, tracker: Tracker, x: Array, least: float) -> None:
        term, rows = tracker.term, self.rows(tracker)
        self.monitor.visit_regardless(rows.count)
        fit = fit_spreads(term, rows, term.theta(x), least, self.workers)
        tracker.spreads_differ |= differ_widely(few_rows(term, rows), fit)
        tracker.spreads = fit if self.stage.whole else None  # a sample's is too rough to choose live rows by

    def _some_scores(self, tracker: Tracker, x: Array) -> Array:
        return few_rows(tracker.term, self.rows(tracker)).scores(tracker.term.theta(x))

    def _quadratics(self, requests: list[Request], before: Centre) -> dict[int, Summary]:
        """Sums of squares with an exact Hessian need no pass, unless the expansion loses too many digits."""
        known = {}
        for k, (tracker, old) in enumerate(zip(self.trackers, before.summaries, strict=True)):
            if tracker.quadratic and tracker.exact_metric and tracker.metric is not None:
                step = requests[k].theta - before.requests[k].theta
                new, reach = old.moved(step, tracker.metric), np.abs(step) @ np.sqrt(np.diag(tracker.metric))
                if old.magnitude + reach**2 < 1e4 * abs(new.value):
                    known[k] = new
        return known


def _unmoved(requests: list[Request], before: Centre) -> dict[int, Summary]:
    """A step that would only show its strain needs no pass if it is zero, as at the top of a path."""
    return {
        k: replace(old, strain=0.0, hessian=None)
        for k, (request, old) in enumerate(zip(requests, before.summaries, strict=True))
        if request.step is not None and not (request.step.any() or request.curvature_rows)
    }


def _column_sizes(term: Term, rows: Rows) -> Array:
    """For each entry of θ, the median size of its data in a few rows."""
    few = few_rows(term, rows, 31)
    return np.sort(np.abs(dense(few.jacobian(np.ones((term.scores, few.count))))), axis=0)[few.count // 2]
