"""Several solvers on one problem, judged alike."""

import html
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

import cvxpy as cp
import numpy as np
from cvxpy.atoms.affine.binary_operators import MulExpression
from scipy.special import rel_entr

from cvx_sa.backend import SA_IPM
from cvx_sa.compiler.compiler import require_problem
from cvx_sa.modeling.data import Data
from cvx_sa.modeling.expectation import sample_average
from cvx_sa.modeling.noisy import Noisy
from cvx_sa.modeling.stream import StreamField
from cvx_sa.report import Report
from cvx_sa.trials import Trial, borrowed, nodes, solve_apart, solve_here

FEASIBLE = 1e-6  # a larger violation keeps a point from being the best, unless all points have one
JUDGING_ROWS, JUDGING_ENTRIES, JUDGING_SEED = 100_000, 10**7, 2**31 - 1
HEADINGS = ("solver", "status", "seconds", "objective", "violation", "distance", "message")
NUMBERS = {"seconds": ".3f", "objective": ".9g", "violation": ".1e", "distance": ".1e"}


@dataclass(frozen=True)
class Row:
    """One solver's result. A number that it did not reach is NaN."""

    solver: str
    status: str  # CVXPY's, or "error", or "time_limit" if the solver had to be ended
    seconds: float
    objective: float = math.nan
    violation: float = math.nan
    distance: float = math.nan  # of the objective from the best
    message: str = ""
    report: Report | None = field(default=None, repr=False)


@dataclass(frozen=True, repr=False)
class Comparison:
    rows: list[Row]
    best: float  # the best objective at a feasible point
    sense: int = 1  # −1 for Maximize

    def plot(self) -> Any:
        """A Matplotlib figure of each solver's distance from the best objective against time."""
        from cvx_sa.plots import plot_comparison

        return plot_comparison(self)

    def __repr__(self) -> str:
        table = self._cells()
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        sides = [">" if heading in NUMBERS else "<" for heading in HEADINGS]
        padded = (map("{:{}{}}".format, cells, sides, widths) for cells in table)
        return "\n".join("  ".join(cells).rstrip() for cells in padded)

    def _repr_html_(self) -> str:
        def line(tag: str, cells: Sequence[str]) -> str:
            return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

        headings, *body = self._cells()
        lines = "".join(line("td", cells) for cells in body)
        # The classes keep a notebook from reading dollar signs as mathematics.
        opening = '<table class="tex2jax_ignore mathjax_ignore">'
        return f"{opening}<thead>{line('th', headings)}</thead><tbody>{lines}</tbody></table>"

    def _cells(self) -> list[list[str]]:
        headings = HEADINGS if any(row.message for row in self.rows) else HEADINGS[:-1]
        return [list(headings), *([_cell(row, heading) for heading in headings] for row in self.rows)]


def compare(
    problem: cp.Problem, solvers: Sequence[Any] = (SA_IPM, cp.CLARABEL), time_limit: float | None = None
) -> Comparison:
    """Solves the problem from cold with each solver, or `(solver, options)`, and leaves it as it was.

    SA_IPM gets `time_limit` as its own option. Any other solver runs in a process that ends at the limit.
    """
    require_problem(problem)
    if isinstance(solvers, str) or not solvers:
        raise ValueError("compare needs a list of solvers, such as [SA_IPM, cp.CLARABEL].")
    if time_limit is not None and not (isinstance(time_limit, Real) and 0 < float(time_limit) < 1e9):
        raise ValueError(f"time_limit must be a positive number of seconds, or None, not {time_limit!r}.")
    entries = [_entry(solver) for solver in solvers]
    judge, rows = _judge(problem), []
    for label, options in entries:
        with borrowed(problem) as fresh:
            trial = _solve(fresh, options, time_limit)
            scores = _scores(judge, trial.values) if trial.values is not None else {}
        rows.append(
            Row(label, trial.status, trial.seconds, message=trial.message, report=trial.report, **scores)
        )
    sense = -1 if isinstance(problem.objective, cp.Maximize) else 1
    best = _best(rows, sense)
    return Comparison([replace(row, distance=abs(row.objective - best)) for row in rows], best, sense)


def _entry(entry: Any) -> tuple[str, dict[str, Any]]:
    """The row's label, and the arguments of `solve`."""
    solver, *rest = entry if isinstance(entry, tuple | list) and entry else (entry,)
    options = rest[0] if rest else {}
    if (
        len(rest) > 1
        or not isinstance(options, Mapping)
        or not (isinstance(solver, str) or hasattr(solver, "name"))
    ):
        raise ValueError(f"Each entry must be a solver or (solver, dictionary of options), not {entry!r}.")
    name = solver.upper() if isinstance(solver, str) else solver.name()
    shown = ", ".join(f"{key}={getattr(value, '__name__', value)}" for key, value in options.items())
    return f"{name} ({shown})" if shown else name, {
        **options,
        "solver": name if isinstance(solver, str) else solver,
    }


def _solve(problem: cp.Problem, options: dict[str, Any], time_limit: float | None) -> Trial:
    if options["solver"] == SA_IPM:  # it keeps to its limit, and reads the data where it lies
        limits = [limit for limit in (time_limit, options.get("time_limit")) if limit is not None]
        return solve_here(problem, {**options, "time_limit": min(limits, default=None)})
    if any(isinstance(node, StreamField | Noisy) for node in nodes(problem)):
        return solve_here(problem, options)  # to be refused: a stream cannot be sent
    return solve_apart(problem, options, time_limit)


def _judge(problem: cp.Problem) -> cp.Problem:
    """The problem that scores every point. Samplers give it one set of rows that no solver has seen."""
    fields = [node for node in nodes(problem) if isinstance(node, StreamField)]
    if not fields or not all(field.stream.has_sampler for field in fields):
        return problem
    width = sum(math.prod(field.shape[1:]) for field in fields if not field.sparse)
    return sample_average(problem, min(JUDGING_ROWS, 1 + JUDGING_ENTRIES // max(width, 1)), JUDGING_SEED)


def _scores(judge: cp.Problem, values: Mapping[int, Any]) -> dict[str, Any]:
    constraints = list(judge.constraints)
    for variable in judge.variables():
        variable.save_value(values[variable.id])
        constraints += variable.domain
    with np.errstate(all="ignore"):  # a point outside the objective's domain scores NaN
        violations = [np.max(_violation(_multiplied(constraint)), initial=0) for constraint in constraints]
        objective = _multiplied(judge.objective).value
    return {"objective": float(objective), "violation": float(np.max(violations, initial=0))}


def _violation(constraint: Any) -> Any:
    """CVXPY measures an exponential cone by a solve, which is slow and only good to about 1e-5."""
    if not isinstance(constraint, cp.ExpCone):
        return constraint.violation()
    x, y, z = (arg.value for arg in constraint.args)
    outside, y, z = -np.minimum(y, z), np.maximum(y, 0), np.maximum(z, 0)
    return np.maximum(outside, np.fmin(x + rel_entr(y, z), y * np.exp(x / y) - z))  # by moving x, or z


def _multiplied(node: Any) -> Any:
    """The tree with each `data @ x` worked out in a pass, where CVXPY would load the data whole."""
    if type(node) is MulExpression and isinstance(node.args[0], Data) and node.args[0].ndim == 2:
        return cp.Constant(node.args[0].times(node.args[1].value))
    args = [_multiplied(arg) if hasattr(arg, "args") else arg for arg in node.args]
    return node if all(new is old for new, old in zip(args, node.args, strict=True)) else node.copy(args)


def _best(rows: Sequence[Row], sense: int) -> float:
    scored = [row for row in rows if math.isfinite(row.objective) and math.isfinite(row.violation)]
    allowed = max(FEASIBLE, min((row.violation for row in scored), default=0))
    return sense * min(
        (sense * row.objective for row in scored if row.violation <= allowed), default=math.nan
    )


def _cell(row: Row, heading: str) -> str:
    value = getattr(row, heading)
    if heading not in NUMBERS:
        return " ".join(value.split())
    return "-" if math.isnan(value) else format(value, NUMBERS[heading])
