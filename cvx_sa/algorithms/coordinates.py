"""The learner for wide, sparse streams, at a cost that follows a row's nonzeros.

Each coordinate keeps a quadratic summary of the rows so far, and is the exact minimiser of that summary
plus its own penalty. This is the delta rule with a barrier for each coordinate, in the limit μ → 0, where it
becomes FTRL-proximal and its zeros are exact.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse as sp

from cvx_sa.algorithms.approximation.answer import multipliers
from cvx_sa.algorithms.monitor import Monitor
from cvx_sa.arrays import Array
from cvx_sa.chunk import Chunk
from cvx_sa.ipm.program import Status
from cvx_sa.losses.base import KinkedLoss, SmoothLoss
from cvx_sa.losses.piecewise_linear import Nonpositive
from cvx_sa.model import Model
from cvx_sa.options import Options
from cvx_sa.report import Report, Result, TermResult
from cvx_sa.rows.columns import Batch, read, row_count
from cvx_sa.rows.reader import Reader

PRIOR_ROWS = 1 / 8  # a coordinate's start counts for this many typical rows
BLOCK_ROWS = 128  # the most rows whose losses are expanded at one point
SWEEP_GROWTH = 1.125  # untouched coordinates catch up with their penalty when the rows have grown by this
READ_ROWS = 4096
MAX_ROWS = 10**7  # of a solve without a budget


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
        and np.all(quadratic.row == quadratic.col)
        and np.all(small.lower <= small.upper)
    )


class CoordinateLearner:
    """For a model that `is_separable`."""

    def __init__(self, model: Model, options: Options, state: Mapping[str, Array] | None = None):
        from cvx_sa.algorithms import coordinate_kernels

        self._kernels = coordinate_kernels
        self._term, self._small, small = model.terms[0], model.small, model.small
        self._shifted = bool(self._term.shift.any())
        curvature = small.P.diagonal()
        self._penalty = np.column_stack([small.l1, small.kink, small.lower, small.upper, curvature, small.q])
        self._summary = np.zeros((small.size, 3))
        self.x = np.clip(small.kink, small.lower, small.upper)
        self._kernels.settle(np.flatnonzero(curvature), self.x, self._summary, self._penalty, 1)
        self.seen = self._swept = 0
        self.loss = 0.0  # a mean that favours recent rows, each taken before it was learnt
        self._distance = self._curvature = self._typical = (
            0.0  # two running means, and the peak of the second
        )
        if state is not None:
            self.x[state["touched"]], self._summary[state["touched"]] = state["x"], state["summary"]
            self._counters = state["counters"]

    def update(self, batch: Batch) -> None:
        chunk = Chunk(self._term, batch)
        starts, columns, values = self._jacobian(chunk, batch)
        counters, x, summary = self._counters, self.x.take(columns), self._summary.take(columns, axis=0)
        try:
            with np.errstate(over="ignore", invalid="ignore"):
                self._learn(chunk, starts, columns, values)
            if not (np.isfinite(self._counters).all() and np.isfinite(self.x.take(columns)).all()):
                raise ValueError("The loss or its slope overflows on this batch.")
        except BaseException:
            self._counters, self.x[columns], self._summary[columns] = counters, x, summary
            raise
        if self.seen > SWEEP_GROWTH * self._swept:
            touched = np.flatnonzero(self._summary[:, 0] > 0)
            self._kernels.settle(touched, self.x, self._summary, self._penalty, self.seen)
            self._swept = self.seen

    def _learn(self, chunk: Chunk, starts: Array, columns: Array, values: Array) -> None:
        """NumPy expands the losses of a block of rows to second order, and the kernel takes them in turn."""
        base = chunk.scores(self._term.shift) if self._shifted else chunk.offset
        offset, weight, tilt = (np.full(chunk.count, column) for column in (base, chunk.weight, chunk.tilt))
        least_square = _typical_square(values)
        first = 0
        while first < chunk.count:
            last = min(first + min(1 + self.seen // 8, BLOCK_ROWS), chunk.count)
            rows, anchors = slice(first, last), np.empty(last - first)
            block = starts[first : last + 1], columns, values
            self._kernels.products(*block, self.x, anchors)
            slopes, curvatures = self._expand(anchors + offset[rows], weight[rows], tilt[rows])
            if self._typical > 0:
                prior, tables = PRIOR_ROWS * self._typical, (self.x, self._summary, self._penalty)
                self._kernels.learn(
                    *block, anchors, slopes, curvatures, prior, least_square, *tables, self.seen
                )
            self.seen += last - first
            first = last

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

    def _jacobian(self, chunk: Chunk, batch: Batch) -> tuple[Array, Array, Array]:
        """The scores' Jacobian in x, as CSR arrays. SciPy's products would cost O(width) for each batch."""
        count, parts, selection = chunk.count, self._term.parts, self._term.coefficients
        blocks = [
            (np.arange(count + 1), np.zeros(count, int), np.ones(count))
            if part.data is None
            else _csr_arrays(read(part.data, batch))
            for part in parts
        ]
        starts: Any = np.sum([block[0] for block in blocks], axis=0, dtype=np.int64)
        cursors, columns, values = starts[:-1].copy(), np.empty(starts[-1], np.int64), np.empty(starts[-1])
        first = 0
        for part, block in zip(parts, blocks, strict=True):
            scales = np.full(count, np.ravel(read(part.scale, batch)))
            unknowns, factors = selection.indices[first:], selection.data[first:]
            self._kernels.place(*block, scales, unknowns, factors, cursors, columns, values)
            first += part.width
        if not np.isfinite(np.einsum("i,i", values, values)):
            raise ValueError("The squares of this batch's entries overflow.")
        return starts, columns, values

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
    reader = Reader(model.terms[0].rows, np.random.default_rng([options.seed, 0]))  # type: ignore[arg-type]
    cap = MAX_ROWS if options.max_samples is None and options.time_limit is None else np.inf
    monitor.report.message, next_record = "A budget ended the solve.", 0
    while (most := int(min(READ_ROWS, monitor.rows_left, cap - reader.count))) and not monitor.stopped:
        if (batch := reader.next(most)) is None:
            if not reader.count:
                raise ValueError("The stream is empty: it has no rows left.")
            monitor.report.message = "The stream ended."
            break
        learner.update(batch)
        monitor.visit(row_count(batch))
        if learner.seen > next_record:
            monitor.record(model.small.objective(learner.x) + learner.loss, np.inf, 0.0, 0.0, learner.seen)
            next_record = int(SWEEP_GROWTH * learner.seen)
    result = learner.result()
    monitor.report.message += f" {result.report.message}"
    return replace(result, report=monitor.report)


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
