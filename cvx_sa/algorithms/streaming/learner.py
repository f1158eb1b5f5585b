"""Learning from rows that are seen once: an exact solve on the first of them, then fold and step."""

import copy
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from cvx_sa.algorithms.step.subproblem import nearest_feasible
from cvx_sa.algorithms.streaming.confidence import Confidence
from cvx_sa.algorithms.streaming.domains import OVERRUN
from cvx_sa.algorithms.streaming.drift import DRIFT, Order
from cvx_sa.algorithms.streaming.pilot import solve_pilot, solve_with_prior
from cvx_sa.algorithms.streaming.saving import batch_arrays, saved_batch, saved_track, track_arrays
from cvx_sa.algorithms.streaming.softening import can_soften
from cvx_sa.algorithms.streaming.surrogate import SOLVED, Version, solve_versions
from cvx_sa.algorithms.streaming.track import Track
from cvx_sa.algorithms.streaming.verdicts import is_surely_unbounded, least_violation
from cvx_sa.arrays import Array
from cvx_sa.ipm.program import Status
from cvx_sa.model import Model, Term
from cvx_sa.options import STORED_TOL, STREAM_TOL, Options
from cvx_sa.report import Report, Result, TermResult
from cvx_sa.rows.columns import Batch, row_count
from cvx_sa.rows.reader import copied, joined, sliced
from cvx_sa.rows.stored import Rows
from cvx_sa.rows.stream import StreamRows

MAX_WIDTH = 1000  # coefficients in the terms of one stream
PILOT_ROWS = (200, 8192)  # for each coefficient, and at least
PILOT_ENTRIES = 2**23  # a pilot with no solution grows until it holds this many numbers
FOLD_ROWS = (1024, 16384)  # fewer wait for more, and more are split so as to stay in cache


def terms_by_stream(model: Model) -> dict[StreamRows, tuple[Term, ...]]:
    streams = dict.fromkeys(term.rows for term in model.terms if not isinstance(term.rows, Rows))
    return {stream: tuple(term for term in model.terms if term.rows is stream) for stream in streams}


def width(model: Model) -> int:
    return max(sum(len(term.shift) for term in terms) for terms in terms_by_stream(model).values())


def fits(model: Model) -> bool:
    """Whether the model is narrow enough for square summaries."""
    return width(model) <= MAX_WIDTH


class Learner:
    """Every attribute is replaced and never changed in place, so a shallow copy is a snapshot."""

    def __init__(self, model: Model, options: Options, state: Mapping[str, Array] | None = None):
        self.model, self.options = model, options
        self.tol = STREAM_TOL if options.tol is None else options.tol
        self.groups = terms_by_stream(model)
        for term in sum(self.groups.values(), ()):
            if term.root or not can_soften(term.loss):
                raise NotImplementedError(f"The {term.loss.name} loss has no quadratic summary on a stream.")
        self._exact = Options(tol=STORED_TOL, seed=options.seed, threads=options.threads)
        wide = width(model)
        self.pilot_limit = min(PILOT_ENTRIES // wide, 16 * PILOT_ROWS[1])
        self.pilot_rows = min(max(PILOT_ROWS[0] * wide, PILOT_ROWS[1]), self.pilot_limit)
        self.tracks: tuple[Track, ...] = ()  # one for each stream, once the pilot is over
        self.waiting: tuple[tuple[Batch, ...], ...] = ((),) * len(self.groups)
        self.counts = (0,) * len(self.groups)
        self.orders = (Order(),) * len(self.groups)
        self.is_sure = False  # that the last step found no solution because there is none
        self.due = 1  # the count at which `update` steps
        guess = np.zeros(model.small.size) if model.start is None else model.start
        self._start = nearest_feasible(model.small, guess, STORED_TOL)
        self.is_infeasible = self._start.status == Status.INFEASIBLE  # whatever the rows
        self.x = self._start.x
        if state is not None:
            self._restore(state)

    def update(self, batch: Batch) -> None:
        """Learns from a batch of the only stream, stepping each time that its rows grow by a fraction."""
        trial, done = copy.copy(self), 0
        while done < row_count(batch):
            stop = done + trial.due - trial.counts[0]
            trial.add(0, sliced(batch, slice(done, stop)))
            done = stop
            if trial.counts[0] == trial.due:
                trial.step()
                trial.due = math.ceil(trial.due * (1.1 if trial.tracks else 1.3))
        vars(self).update(vars(trial))

    def add(self, stream: int, batch: Batch) -> None:
        if self.tracks and sum(map(row_count, (*self.waiting[stream], batch))) >= FOLD_ROWS[0]:
            self._fold(stream, (*self.waiting[stream], batch))
        else:
            self.waiting = _with(self.waiting, stream, _gathered(self.waiting[stream], batch))
        self.watch(stream, batch)

    def watch(self, stream: int, batch: Batch) -> None:
        """Counts the rows and notes their order, without learning from them."""
        terms, seen = list(self.groups.values())[stream], self.counts[stream]
        self.orders = _with(self.orders, stream, self.orders[stream].extended(terms, batch, seen))
        self.counts = _with(self.counts, stream, seen + row_count(batch))

    @property
    def doubt(self) -> str:
        """Why the rows so far bound nothing, if so."""
        if any(order.drifts for order in self.orders):
            return DRIFT
        return OVERRUN if any(track.may_overrun for track in self.tracks) else ""

    def step(self, final: bool = False) -> Result:
        """Moves to the minimum that all rows so far suggest. Without one, the point stays."""
        self.is_sure = False
        if not self.tracks:
            return self._step_on_pilot(final)
        for stream, batches in enumerate(self.waiting):
            self._fold(stream, batches)
        versions = [Version(track, track.total) for track in self.tracks]
        result = solve_versions(self.model, self.x, versions, self._exact, step=True)
        if result.status in SOLVED:
            self.x = result.x
        self.tracks = tuple(track.moved(self.x, self.options.seed) for track in self.tracks)
        return result

    def confidence(self, result: Result) -> Confidence | None:
        """For the result of the step just taken."""
        if not self.tracks or result.status not in SOLVED:
            return None
        return Confidence(self.model, self.tracks, result, replace(self._exact, tol=1e-6))

    def result(self) -> Result:
        """The answer from all rows so far. The learner does not change."""
        trial = copy.copy(self)
        return trial.conclude(trial.step(final=True), Report(passes=1.0, samples=sum(self.counts)))

    def conclude(self, result: Result, report: Report, gap: float | None = None, doubt: str = "") -> Result:
        """The result of the step just taken, with the status that the rows justify.

        `doubt` is a reason to claim nothing.
        """
        if self.is_infeasible:
            return replace(result, report=report)
        confidence, rows = self.confidence(result), f"{sum(self.counts):,} rows"
        if doubt := self.doubt or doubt:
            report.message = f"{doubt} {report.message}".strip()
        elif confidence is not None:
            report.gap = confidence.gap() if gap is None else gap
            report.intervals = [(mean - error, mean + error) for mean, error, _ in confidence.sums.values()]
            if report.gap <= self.tol * confidence.size and confidence.residual <= self.tol:
                return replace(result, status=Status.OPTIMAL, report=replace(report, message=""))
            report.message = f"After {rows} the 95% bounds are not yet within tol. {report.message}".strip()
        elif self.is_sure:
            return replace(result, report=replace(report, message=""))
        else:
            report.message = (
                f"The solve on {rows} found no minimum ({result.status}), but they do not prove that the"
                f" stream has none. {report.message}"
            ).strip()
        kept = result if confidence is not None else self._without_rows(Status.LIMIT)
        return replace(kept, status=Status.LIMIT, report=report)

    def state(self) -> dict[str, Array]:
        """Plain arrays, from which a learner for the same model goes on exactly as this one does."""
        state = {"x": self.x.copy(), "counts": np.array(self.counts), "due": np.array(self.due)}
        for k, batches in enumerate(self.waiting):
            state |= batch_arrays(joined(batches), f"waiting{k}")
            state |= {f"order{k}.levels": self.orders[k].levels, f"order{k}.table": self.orders[k].table}
        for k, track in enumerate(self.tracks):
            state |= track_arrays(track, f"track{k}")
        return state

    def _restore(self, state: Mapping[str, Array]) -> None:
        if state["x"].shape != self.x.shape or len(state["counts"]) != len(self.groups):
            raise ValueError("This state was saved for another model.")
        self.x, self.counts, self.due = (
            np.array(state["x"]),
            tuple(state["counts"].tolist()),
            int(state["due"]),
        )
        self.orders = tuple(
            Order(state[f"order{k}.levels"], state[f"order{k}.table"]) for k in range(len(self.groups))
        )
        waiting = [saved_batch(state, f"waiting{k}") for k in range(len(self.groups))]
        self.waiting = tuple((batch,) if batch else () for batch in waiting)
        if any(name.startswith("track") for name in state):
            groups = enumerate(self.groups.values())
            self.tracks = tuple(saved_track(state, f"track{k}", terms, self.x) for k, terms in groups)

    def _without_rows(self, status: Status) -> Result:
        terms = (TermResult(np.nan, 0.0),) * len(self.model.terms)
        return Result(status, self.x, np.nan, self._start.duals, terms, Report())

    def _fold(self, stream: int, batches: tuple[Batch, ...]) -> None:
        if batches:
            track, batch = self.tracks[stream], batches[0] if len(batches) == 1 else joined(batches)
            pieces = math.ceil(row_count(batch) / FOLD_ROWS[1])
            for k in range(pieces):
                rows = slice(k * row_count(batch) // pieces, (k + 1) * row_count(batch) // pieces)
                track = track.fold(batch if pieces == 1 else sliced(batch, rows), self.options.seed)
            self.tracks, self.waiting = _with(self.tracks, stream, track), _with(self.waiting, stream, ())

    def _step_on_pilot(self, final: bool) -> Result:
        if self.is_infeasible or not all(self.counts):
            return self._without_rows(Status.INFEASIBLE if self.is_infeasible else Status.LIMIT)
        pilots = dict(zip(self.groups, map(joined, self.waiting), strict=True))
        self.waiting = tuple((batch,) for batch in pilots.values())
        exact = solve_pilot(self.model, pilots, self._exact) if final else None
        if exact is not None and exact.status == Status.OPTIMAL:
            result = exact
        else:
            result = solve_with_prior(self.model, pilots, self._exact, self.x)
        retried = final and result is not exact
        if result.status not in SOLVED:
            self._weigh(result, pilots, final)
            return result
        self.x = result.x
        if final or max(self.counts) >= self.pilot_rows:
            self.tracks, self.waiting = self._tracks(pilots), ((),) * len(self.groups)
        return self.step() if retried else result  # a step leaves the prior out of the objective

    def _tracks(self, pilots: dict[StreamRows, Batch]) -> tuple[Track, ...]:
        return tuple(Track.begin(self.groups[k], self.x, pilots[k], self.options.seed) for k in pilots)

    def _weigh(self, result: Result, pilots: dict[StreamRows, Batch], final: bool) -> None:
        """Judges a pilot without a solution. If noise may be why, learning goes on at the least violation."""
        point, is_full = None, max(self.counts) >= self.pilot_limit
        if result.status == Status.INFEASIBLE:
            point, self.is_sure = least_violation(self.model, pilots, result, self._exact)
        elif result.status == Status.UNBOUNDED:
            self.is_sure = is_surely_unbounded(self.model, pilots, result.x, self._exact)
        self.is_sure &= max(self.counts) >= self.pilot_rows
        self.x = self.x if point is None else point
        if is_full and not final and point is not None and not self.is_sure:
            self.tracks, self.waiting = self._tracks(pilots), ((),) * len(self.groups)
        elif is_full:  # memory must not grow
            self.waiting = tuple((sliced(rows, slice(-self.pilot_limit, None)),) for rows in pilots.values())


def _gathered(batches: tuple[Batch, ...], batch: Batch) -> tuple[Batch, ...]:
    """With a copy of the batch. Many small ones are joined, so that adding one stays cheap."""
    return (*batches, copied(batch)) if len(batches) < 32 else (joined((*batches, batch)),)


def _with(items: tuple, index: int, item: Any) -> tuple:
    return (*items[:index], item, *items[index + 1 :])
