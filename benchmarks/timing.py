"""Clocks, caps and tables that the benchmarks share. Caps need a system with `fork`."""

import gc
import multiprocessing
import os
import signal
import time
import tracemalloc
import warnings
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from threadpoolctl import threadpool_limits

from cvx_sa import SA_IPM
from cvx_sa.algorithms.stored.verdicts import NO_MINIMISER
from cvx_sa.report import Report

REPEATS = 3
QUICK = 0.5  # seconds; a quicker run is repeated, ours and a peer's alike, and its best time counts
SETTLE = 0.2  # seconds


def settle():
    """BLAS's threads spin after a product, and also when they restart after a fork, which this sets off."""
    with threadpool_limits(1, user_api="blas"):
        pass
    time.sleep(SETTLE)


def timed(function, *arguments, **options):
    started = time.perf_counter()
    answer = function(*arguments, **options)
    return time.perf_counter() - started, answer


@dataclass(frozen=True)
class Solved:
    seconds: float
    build_seconds: float
    w: np.ndarray
    status: str
    passes: float
    is_endless: bool  # whether it found that there is no finite minimiser


def solve_cold(instance, solver=SA_IPM, repeats=REPEATS):
    """The whole `solve` call with default options, each time on a new problem."""
    runs = []
    gc.collect()  # a solved problem is in a cycle, with its copy of the data
    settle()
    while len(runs) < repeats and not (runs and runs[0].seconds > QUICK):
        build_seconds, (problem, w) = timed(instance.problem)
        seconds, _ = timed(problem.solve, solver=solver)
        report = problem.solver_stats.extra_stats if solver == SA_IPM else Report(passes=np.nan)
        is_endless = report.message == NO_MINIMISER
        runs.append(Solved(seconds, build_seconds, w.value, problem.status, report.passes, is_endless))
        del problem
    return min(runs, key=lambda run: run.seconds)


def peak_bytes(instance):
    """What a cold solve allocates at its peak. Tracing is slow, so this is a run of its own."""
    problem, _ = instance.problem()
    tracemalloc.start()
    problem.solve(solver=SA_IPM)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


@contextmanager
def capped(prepare, instance):
    """Gives `attempt(argument, cap) -> (seconds, answer)` for the function that `prepare(instance)` returns.

    It runs in a child process. At the cap the answer is None, and no attempt may follow. If the function
    raises, the answer is the error's text.
    """
    ours, theirs = multiprocessing.Pipe()

    def serve():
        os.setsid()  # so that one signal ends R too
        ours.close()  # so that it ends when we do
        warnings.simplefilter("ignore")
        run = prepare(instance)
        settle()
        theirs.send("ready")
        while True:
            argument = theirs.recv()
            try:
                theirs.send(timed(run, argument))
            except Exception as error:
                theirs.send((np.inf, f"{type(error).__name__}: {error}"))

    def attempt(argument, cap):
        ours.send(argument)
        return ours.recv() if ours.poll(cap) else (cap, None)

    child = multiprocessing.get_context("fork").Process(target=serve)
    child.start()
    theirs.close()
    try:
        ours.recv()
        yield attempt
    finally:
        os.killpg(child.pid, signal.SIGKILL)
        child.join()


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*names):
    print_row(*names)
    print_row(*["---"] * len(names))


def duration(seconds):
    return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"


def times(ratio):
    return f"{ratio:,.0f}×" if ratio >= 10 else f"{ratio:.2g}×"
