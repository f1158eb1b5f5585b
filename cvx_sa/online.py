"""Learning from batches that the caller pushes."""

import functools
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from cvx_sa.algorithms.approximation.pushed import StepLearner
from cvx_sa.algorithms.coordinates.learner import CoordinateLearner, is_separable
from cvx_sa.algorithms.streaming.learner import Learner, fits
from cvx_sa.arrays import Array, dense
from cvx_sa.compiler import compile_problem
from cvx_sa.ipm.program import Status
from cvx_sa.model import Model
from cvx_sa.modeling.stream import Stream, StreamField
from cvx_sa.options import Options
from cvx_sa.report import Report
from cvx_sa.rows.columns import Batch, row_count
from cvx_sa.rows.threads import serial_blas

STATE_VERSION = 1
LEARNERS = {"summary": Learner, "coordinates": CoordinateLearner}  # the others take steps
BUDGETS = ("time_limit", "max_passes", "max_samples", "callback")


class Online:
    """Learns a problem over one stream from the batches given to `update`.

    The options are those of `solve`, less the budgets. Parameters are read once, here. `state` resumes an
    earlier learner of the same problem and options.
    """

    def __init__(self, problem: cp.Problem, state: Mapping[str, Any] | None = None, **options: Any):
        if unusable := [name for name in BUDGETS if options.get(name) is not None]:
            raise ValueError(f"Online learns every row that it is given, so it takes no {unusable[0]}.")
        parsed = Options.parse(options)
        self._problem = problem
        try:
            self._compiled = compile_problem(problem, parsed)
            self._stream = _only_stream(self._compiled.model)
            self._kind = _kind(self._compiled.model, parsed)
            saved = None if state is None else self._checked(state)
            learner: Any = LEARNERS.get(self._kind, StepLearner)
            self._learner = learner(self._compiled.model, parsed, saved)
        except NotImplementedError as refusal:
            raise cp.SolverError(f"Online cannot learn this problem. {refusal}") from refusal
        except KeyError as missing:
            raise ValueError(f"The state lacks the array {missing}.") from missing
        self._solved: Array | None = None  # the point of `solution`, until the next update
        # Views of x keep an evaluation from costing the model's width.
        self._places = {
            variable.id: slice(unknowns.columns[0], unknowns.columns[-1] + 1)
            for variable, unknowns in self._compiled.variables
            if not self._compiled.lowering.chain.reductions
        }

    def update(self, *batch: Any) -> None:
        """Learn these rows, one array for each of the stream's fields. After an error nothing has changed."""
        rows = self._stream.check(batch)
        if row_count(rows):
            # Setting BLAS takes as long as a small sparse batch, whose learner makes no use of it.
            with nullcontext() if self._kind == "coordinates" else serial_blas:
                self._learner.update(rows)
            self._solved = None

    def evaluate(self, expr: Any, *batch: Any) -> Array:
        """A row expression on these rows, at the current point. It learns nothing and sets no value."""
        rows, nominal = self._stream.check(batch), self._stream.rows
        if nominal not in getattr(expr, "shape", ()):
            raise ValueError(
                "evaluate takes an expression in the stream's fields, with an entry for each row."
            )
        x = self._learner.x if self._solved is None else self._solved
        values = functools.cache(lambda: self._compiled.values(x))

        def variable(leaf: Any) -> Array:
            if leaf.id in self._places:
                return x[self._places[leaf.id]].reshape(leaf.shape, order="F")
            if leaf.id not in values():
                raise ValueError(f"The variable {leaf.name()} is not one of the problem's.")
            return values()[leaf.id]

        # The tree's shapes are fixed, so it is evaluated on blocks of exactly its own number of rows.
        count, axis = row_count(rows), expr.shape.index(nominal)
        with np.errstate(all="ignore"):
            blocks = [
                dense(self._value(expr, rows, start, variable)[0]) for start in range(0, count or 1, nominal)
            ]
        return np.concatenate(blocks, axis).take(np.arange(count), axis)

    def _value(
        self, node: Any, rows: Batch, start: int, variable: Callable[[Any], Array]
    ) -> tuple[Any, bool]:
        """The node's value on one block, and whether it reads a field."""
        if isinstance(node, StreamField):
            if node.stream is not self._stream:
                raise ValueError("The expression reads another stream than the problem's.")
            return _block(rows[node.key], start, self._stream.rows), True
        if not node.args:
            return variable(node) if isinstance(node, cp.Variable) else node.value, False
        values, reads = zip(*(self._value(arg, rows, start, variable) for arg in node.args), strict=True)
        if any(reads) and self._stream.rows not in node.shape:
            raise ValueError(
                "evaluate treats each row alone. Sum or average over rows on its result instead."
            )
        return node.numeric(list(values)), any(reads)

    def solution(self) -> Report:
        """Set the variables' values, the duals and the problem's value, from all the rows so far."""
        result = self._learner.result()
        if result.status is Status.FAILED:
            raise cp.SolverError(f"Online found no solution. {result.report.message}")
        self._problem.unpack(self._compiled.solution(result))
        self._solved = None if result.status in (Status.INFEASIBLE, Status.UNBOUNDED) else result.x
        return result.report

    def state(self) -> dict[str, Array]:
        """All that has been learnt, as new arrays that `numpy.savez` can store."""
        return {name: np.array(value) for name, value in (self._header() | self._learner.state()).items()}

    def _header(self) -> dict[str, Any]:
        return {"version": STATE_VERSION, "learner": self._kind, "unknowns": self._compiled.model.small.size}

    def _checked(self, state: Mapping[str, Any]) -> dict[str, Array]:
        arrays = {name: np.array(state[name]) for name in state}
        for name, wanted in self._header().items():
            if (found := arrays.pop(name).item()) != wanted:
                raise ValueError(f"The state's {name} is {found!r}, but this learner needs {wanted!r}.")
        return arrays


def _only_stream(model: Model) -> Stream:
    streams = {term.rows for term in model.terms if isinstance(term.rows, Stream)}
    if len(streams) != 1:
        raise NotImplementedError(f"It needs expectations over exactly one stream, not {len(streams)}.")
    if model.noisy:
        raise NotImplementedError("A noisy term is not driven by batches. Use problem.solve.")
    return streams.pop()


def _kind(model: Model, options: Options) -> str:
    if options.algorithm == "auto" and fits(model):
        return "summary"
    if options.algorithm == "auto" and is_separable(model):
        return "coordinates"
    name = "robbins-monro" if options.algorithm == "auto" else options.algorithm
    return f"{name} with step" if options.step else name


def _block(array: Any, start: int, size: int) -> Any:
    """Rows from `start`, padded with zeros to `size`."""
    array = array if array.shape[0] <= size else array[start : start + size]
    if sp.issparse(array):
        starts = np.full(size + 1, array.indptr[-1])
        starts[: len(array.indptr)] = array.indptr
        return sp.csr_array((array.data, array.indices, starts), shape=(size, array.shape[1]))
    block = np.zeros((size, *array.shape[1:]))
    block[: len(array)] = array
    return block
