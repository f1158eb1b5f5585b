"""Budgets, the iteration table and the callback, shared by every algorithm."""

import time

import numpy as np

from cvx_sa.options import Options
from cvx_sa.report import Record, Report

HEADER = " iter        objective       gap  residual        mu        rows  passes     time"


class BudgetEnded(Exception):
    pass


class Monitor:
    def __init__(self, options: Options, stored_rows: int = 0):
        self.options = options
        self.report = Report()
        self._stored_rows = stored_rows
        self._started = time.perf_counter()
        self._called_off = False

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._started

    @property
    def rows_left(self) -> float:
        """How many more row visits the budgets allow."""
        samples, passes = self.options.max_samples, self.options.max_passes
        allowed = np.inf if samples is None else samples
        if passes is not None and self._stored_rows:
            allowed = min(allowed, passes * self._stored_rows)
        return allowed - self.report.samples

    @property
    def stopped(self) -> bool:
        """Whether the callback or the time limit has ended the solve."""
        limit = self.options.time_limit
        return self._called_off or (limit is not None and self.seconds >= limit)

    def can_spare_a_pass(self, rows: int) -> bool:
        """Whether the budgets leave room for work on these rows that only prepares the steps."""
        return self.rows_left >= 4 * rows

    def begin_pass(self, rows: int) -> None:
        if self.stopped or self.rows_left < rows:
            raise BudgetEnded
        self.visit(rows)

    def visit(self, rows: int) -> None:
        self.report.samples += rows
        self.report.passes = self.report.samples / self._stored_rows if self._stored_rows else 1.0

    def visit_regardless(self, rows: int) -> None:
        """For work that no budget of rows may cut out, and that must not seem to overrun one."""
        self.visit(int(min(rows, self.rows_left)))

    def record(self, objective: float, gap: float, residual: float, mu: float, sample_size: int) -> None:
        history, passes = self.report.history, self.report.passes
        record = Record(len(history) + 1, self.seconds, objective, gap, residual, mu, sample_size, passes)
        history.append(record)
        if self.options.verbose:
            if record.iteration == 1:
                print(HEADER)
            print(
                f"{record.iteration:5} {objective:16.8e} {gap:9.2e} {residual:9.2e} {mu:9.2e}"
                f" {sample_size:11,} {passes:7.2f} {record.seconds:7.3f}s"
            )
        if self.options.callback is not None and self.options.callback(record):
            self._called_off = True
