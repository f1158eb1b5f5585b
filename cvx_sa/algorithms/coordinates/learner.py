"""The learner for wide, sparse streams, at a cost that follows a row's nonzeros.

Each coordinate keeps a quadratic summary of the rows so far, and is the exact minimiser of that summary
plus its own penalty. This is the delta rule with a barrier for each coordinate, in the limit μ → 0, where it
becomes FTRL-proximal and its zeros are exact.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

import numpy as np
import scipy.sparse as sp

from cvx_sa.algorithms.approximation.answer import multipliers
from cvx_sa.algorithms.monitor import Monitor
from cvx_sa.algorithms.streaming.feed import Feed
from cvx_sa.arrays import Array
from cvx_sa.chunk import Chunk
from cvx_sa.ipm.program import Program, Status
from cvx_sa.losses.base import KinkedLoss, SmoothLoss
from cvx_sa.losses.piecewise_linear import Nonpositive
from cvx_sa.model import Model
from cvx_sa.options import Options
from cvx_sa.report import Report, Result, TermResult
from cvx_sa.rows.columns import Batch, read
from cvx_sa.rows.stream import StreamRows

PRIOR_ROWS = 1 / 8  # a coordinate's start counts for this many typical rows
BLOCK_ROWS = 256  # the most rows whose losses are expanded at one point
SWEEP_GROWTH = 1.25  # untouched coordinates catch up with their penalty when the rows have grown by this
READ_ROWS = 4096


def is_separable(model: Model) -> bool:
    """Whether the model is one loss of one score, on plain variables, plus a penalty for each coordinate."""
    small = model.small
    if len(model.terms) != 1 or model.noisy or len(small.h):
        return False
    term, quadratic = model.terms[0], sp.coo_array(small.P)
    smooth = isinstance(term.loss, SmoothLoss) and not term.loss.positive_domain
    kinked = isinstance(term.loss, KinkedLoss) and not isinstance(term.loss, Nonpositive)
    return bool(
        (smooth or kinked)
        and not (term.loss.multiscore or term.root or term.bound is not None)
        and np.all(np.diff(term.coefficients.indptr) == 1)
        and np.bincount(term.coefficients.indices).max() == 1
        and np.all(quadratic.row == quadratic.col)
        and np.all(small.lower <= small.upper)
    )


class CoordinateLearner:
    """For a model that `is_separable`."""

    def __init__(self, model: Model, options: Options, state: Mapping[str, Array] | None = None):
        from cvx_sa.algorithms.coordinates import kernels

        self._kernels = kernels
        self._term, self._small, small = model.terms[0], model.small, model.small
        self._shifted = bool(self._term.shift.any())
        self._scaled = bool(np.any(self._term.coefficients.data != 1))
        self._summary, self._slots = np.full((small.size, 3), 0.0), np.full(small.size, 0, np.uint32)
        self.x = np.clip(small.kink, small.lower, small.upper)
        self._tables = self.x, self._summary, *_penalties(small)
        kernels.settle(np.flatnonzero(small.P.diagonal()), *self._tables, 1)
        self.seen = self._swept = 0
        self.loss = 0.0  # a mean that favours recent rows, each taken before it was learnt
        self._distance = self._curvature = 0.0  # running means
        self._typical = 0.0  # the peak of the mean curvature
        if state is not None:
            self.x[state["touched"]], self._summary[state["touched"]] = state["x"], state["summary"]
            self._counters = state["counters"]

    def update(self, batch: Batch) -> None:
        """Learns on a copy of the coordinates that the batch touches, so that an error changes nothing."""
        chunk, counters = Chunk(self._term, batch), self._counters
        rows, touched = self._jacobian(chunk, batch)
        x, summary, penalty = self._kernels.gather(touched, *self._tables)
        try:
            with np.errstate(over="ignore", invalid="ignore"):
                self._learn(chunk, rows, (x, summary, penalty))
                if not np.isfinite(self._counters.sum() + x.sum() + summary.sum()):
                    raise ValueError("The loss or its slope overflows on this batch.")
        except BaseException:
            self._counters = counters
            raise
        self._kernels.scatter(touched, x, summary, self.x, self._summary)
        if self.seen > max(SWEEP_GROWTH * self._swept, self._swept + BLOCK_ROWS):
            self._kernels.settle(np.flatnonzero(self.x != 0), *self._tables, self.seen)
            self._swept = self.seen

    def _learn(
        self, chunk: Chunk, rows: tuple[Array, Array, Array], tables: tuple[Array, Array, Array]
    ) -> None:
        """NumPy expands the losses of a block of rows to second order, and the kernel takes them in turn."""
        base = chunk.scores(self._term.shift) if self._shifted else chunk.offset
        offset, weight, tilt = (np.full(chunk.count, column) for column in (base, chunk.weight, chunk.tilt))
        starts, columns, values = rows
        first, least_square = 0, _typical_square(values)
        while first < chunk.count:
            last = min(first + min(1 + self.seen // 8, BLOCK_ROWS), chunk.count)
            span, block = slice(first, last), (starts[first : last + 1], columns, values)
            anchors = self._kernels.products(*block, tables[0])
            expansion = self._expand(anchors + offset[span], weight[span], tilt[span])
            if prior := PRIOR_ROWS * self._typical:
                self._kernels.learn(*block, anchors, *expansion, prior, least_square, *tables, self.seen)
            self.seen, first = self.seen + last - first, last

    def _expand(self, z: Array, weight: Array, tilt: Array) -> tuple[Array, Array]:
        """Each row's slope, and a curvature that keeps a step from going far past the loss's minimum."""
        loss: Any = self._term.loss
        values, slopes = loss.value_and_slope(z)
        if isinstance(loss, KinkedLoss):
            distances = loss.distance(z)
            self._distance = _mean(self._distance, self.seen, distances)
            curvatures = 1 / (distances + self._distance) if self._distance else np.zeros_like(z)
        else:
            curvatures = np.fmax(loss.curvature(z), slopes * slopes / (2 * values + np.finfo(float).tiny))
        curvatures *= weight
        self.loss = _mean(self.loss, self.seen / 3, weight * values + tilt * z)
        self._curvature = _mean(self._curvature, self.seen, curvatures)
        self._typical = max(self._typical, self._curvature)
        return weight * slopes + tilt, curvatures

    def _jacobian(self, chunk: Chunk, batch: Batch) -> tuple[tuple[Array, Array, Array], Array]:
        """The scores' Jacobian as CSR arrays, and the coordinates of x that are its columns.

        SciPy's products would cost the model's width for each batch.
        """
        count, parts, selection = chunk.count, self._term.parts, self._term.coefficients
        ones = np.arange(count + 1, dtype=np.int32), np.zeros(count, np.int32), np.ones(count)
        blocks = [ones if part.data is None else _csr_arrays(read(part.data, batch)) for part in parts]
        starts: Any = sum(block[0].astype(np.uint64) for block in blocks)
        cursors, columns, values = starts[:-1].copy(), np.empty(starts[-1], np.uint32), np.empty(starts[-1])
        first, used = 0, np.arange(0)  # places in θ
        for part, block in zip(parts, blocks, strict=True):
            scales = np.full(count, np.ravel(read(part.scale, batch)))
            distinct = self._kernels.place(*block, scales, self._slots, len(used), cursors, columns, values)
            first, used = first + part.width, np.concatenate([used, first + distinct])
        if self._scaled:
            values *= selection.data[used][columns]
        return (starts, columns, values), selection.indices.take(used).astype(np.intp)

    @property
    def _counters(self) -> Array:
        return np.array([self.seen, self._swept, self.loss, self._distance, self._curvature, self._typical])

    @_counters.setter
    def _counters(self, counters: Array) -> None:
        self.seen, self._swept = map(int, counters[:2])
        self.loss, self._distance, self._curvature, self._typical = map(float, counters[2:])

    def result(self) -> Result:
        """A diagonal summary gives no bound on the gap."""
        x, small = self.x.copy(), self._small
        gradient = (self._summary[:, 0] * x + self._summary[:, 1]) / max(self.seen, 1)
        loss = self.loss if self.seen else np.nan
        duals = multipliers(small, x, gradient)
        report = Report(samples=self.seen, passes=1.0, message="Nothing bounds the gap of so wide a model.")
        return Result(Status.LIMIT, x, small.objective(x) + loss, duals, (TermResult(loss),), report)

    def state(self) -> dict[str, Array]:
        touched = np.flatnonzero(self._summary[:, 0])
        summary = self._summary[touched]
        return {"touched": touched, "x": self.x[touched], "summary": summary, "counters": self._counters}


def solve_by_coordinates(model: Model, options: Options) -> Result:
    """One pass over the stream of a model that `is_separable`, until it or a budget ends."""
    learner, monitor = CoordinateLearner(model, options), Monitor(options)
    try:
        ending = _feed(model, learner, monitor)
    except Exception as error:
        if learner.seen:  # what was learnt outlives a failing stream
            error.result = learner.result()  # type: ignore[attr-defined]
        raise
    result = learner.result()
    return replace(result, report=replace(monitor.report, message=f"{ending} {result.report.message}"))


def _feed(model: Model, learner: CoordinateLearner, monitor: Monitor) -> str:
    """Returns why it stopped."""
    feed, next_record = Feed([cast(StreamRows, model.terms[0].rows)], monitor), 0.0
    while not feed.end:
        feed.read_until(learner.seen + READ_ROWS, lambda _, batch: learner.update(batch))
        if learner.seen > next_record:
            monitor.record(model.small.objective(learner.x) + learner.loss, np.inf, 0.0, 0.0, learner.seen)
            next_record = 1.1 * learner.seen
    return feed.end


def _penalties(small: Program) -> tuple[Array, Array]:
    """A table with a row for each run of equal penalties, and each coordinate's row. It stays in cache."""
    fields = [small.l1, small.kink, small.lower, small.upper, small.P.diagonal(), small.q]
    opens = np.append(True, np.any([field[1:] != field[:-1] for field in fields], axis=0))
    kinds = np.cumsum(opens) - 1
    return np.column_stack([field[opens] for field in fields]), kinds.astype(np.min_scalar_type(kinds[-1]))


def _mean(mean: float, count: float, new: Array) -> float:
    return (mean * count + float(new.sum())) / (count + len(new))


def _csr_arrays(matrix: Any) -> tuple[Array, Array, Array]:
    matrix = matrix.tocsr() if sp.issparse(matrix) else sp.csr_array(matrix)
    return matrix.indptr, matrix.indices, matrix.data


def _typical_square(values: Array) -> float:
    """A floor under a column's first square, so that an entry near zero cannot earn a huge coefficient."""
    sizes = np.abs(values[:: 1 + len(values) // 256])
    sizes = sizes[sizes > 0]
    return float(np.exp(2 * np.log(sizes).sum() / max(len(sizes), 1)))
