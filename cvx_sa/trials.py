"""One cold, timed solve that leaves no trace on the problem: in this process, or in one that can be ended."""

import faulthandler
import os
import pickle
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle
import cvxpy as cp
from cvxpy.lin_ops import lin_utils

from cvx_sa.modeling.data import Data
from cvx_sa.report import Report

FAILED, OVERRAN = "error", "time_limit"


@dataclass(frozen=True)
class Trial:
    status: str
    seconds: float
    values: Mapping[int, Any] | None = None  # by variable id
    message: str = ""
    report: Report | None = None


def nodes(problem: cp.Problem) -> list[Any]:
    """Every expression and constraint of the problem, with the variables that hold the duals."""
    found, waiting = {}, [problem.objective, *problem.constraints]
    while waiting:
        node = waiting.pop()
        if id(node) not in found:
            found[id(node)] = node
            waiting += [*getattr(node, "args", ()), *getattr(node, "dual_variables", ())]
    return list(found.values())


@contextmanager
def borrowed(problem: cp.Problem) -> Iterator[cp.Problem]:
    """An unsolved problem over the same expressions. What it writes on them is undone afterwards."""
    saved = [(node, vars(node).copy()) for node in nodes(problem) if hasattr(node, "__dict__")]
    try:
        fresh = cp.Problem(problem.objective, problem.constraints)
        for variable in fresh.variables():
            variable.save_value(None)
        yield fresh
    finally:
        for node, state in saved:
            vars(node).clear()
            vars(node).update(state)


def solve_here(problem: cp.Problem, options: Mapping[str, Any]) -> Trial:
    started = time.perf_counter()
    try:
        with warnings.catch_warnings(action="ignore"):  # the status says what they would
            problem.solve(**options)
    except Exception as error:
        return Trial(FAILED, time.perf_counter() - started, message=_described(error))
    seconds = time.perf_counter() - started
    solved = problem.status in cp.settings.SOLUTION_PRESENT
    values = {variable.id: variable.value for variable in problem.variables()} if solved else None
    report = getattr(problem.solver_stats, "extra_stats", None)
    if isinstance(report, Report):
        return Trial(problem.status, seconds, values, report.message, report)
    return Trial(problem.status, seconds, values)


def solve_apart(problem: cp.Problem, options: Mapping[str, Any], time_limit: float | None) -> Trial:
    """Solves in a new interpreter. A fork would do without the copy, but hangs in solvers' thread pools."""
    with tempfile.TemporaryDirectory(prefix="cvx_sa") as name:
        folder = Path(name)
        try:
            with open(folder / "job", "wb") as file:
                _Pickler(file).dump((problem, options, time_limit, lin_utils.get_id()))
        except Exception as error:
            return Trial(FAILED, 0.0, message=f"The problem could not be sent. {_described(error)}")
        started = time.perf_counter()
        command = [sys.executable, "-P", "-c", f"import {__name__} as trials; trials.serve()", name]
        ended = subprocess.run(command, env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)})
        if ended.returncode == 0 and (folder / "trial").exists():
            return pickle.loads((folder / "trial").read_bytes())
        if time_limit and (folder / "alarm").exists() and (folder / "alarm").stat().st_size:
            return Trial(OVERRAN, time_limit, message=f"Ended after {time_limit:g} s.")
        message = f"The solver's process ended with code {ended.returncode}."
        return Trial(FAILED, time.perf_counter() - started, message=message)


def serve() -> None:
    """The other end of `solve_apart`."""
    folder = Path(sys.argv[1])
    with open(folder / "job", "rb") as file:
        problem, options, time_limit, next_id = pickle.load(file)
    lin_utils.ID_COUNTER.count += next_id  # new variables must not repeat the problem's ids
    with open(folder / "alarm", "w") as alarm:
        if time_limit:
            # This watchdog is a C thread, so it ends even a solver that never lets go of the interpreter.
            faulthandler.dump_traceback_later(time_limit, exit=True, file=alarm)
        trial = solve_here(problem, options)
        faulthandler.cancel_dump_traceback_later()
    (folder / "trial").write_bytes(pickle.dumps(trial))


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, Data) and item.is_lazy:  # the other process is no client of the cluster
            return cp.Constant, (item.value,)
        return super().reducer_override(item)


def _described(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"
