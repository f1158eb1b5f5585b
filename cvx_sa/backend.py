"""The solver as CVXPY sees it. Importing this module registers it.

CVXPY has no public way to hand a solver the expression tree, or to take the objective's value from it.
So two of its functions are wrapped, and both behave as before for every other solver.
"""

import functools
import sys
import time
import warnings
from dataclasses import dataclass
from typing import Any

import cvxpy as cp
import cvxpy.problems.problem as problems
import cvxpy.settings as s
from cvxpy.reductions.solution import Solution
from cvxpy.reductions.solvers.defines import SOLVER_MAP_CONIC
from cvxpy.reductions.solvers.solver import Solver
from cvxpy.reductions.solvers.solving_chain import SolvingChain

from cvx_sa import algorithms
from cvx_sa.algorithms.stored.edges import off_the_edge
from cvx_sa.compiler import Compiled, Compiler
from cvx_sa.compiler.general import ConeFormat
from cvx_sa.ipm.program import Status
from cvx_sa.options import STORED_TOL, Options
from cvx_sa.report import Result

SA_IPM = "SA_IPM"
UNEXPLAINED = (
    "It found neither an optimum nor a certificate. The objective may be unbounded along no straight line,"
    " as a logarithm is, or the constraints may have no interior. Try bounds on the variables."
)


class Evaluated(Solution):
    """A solution whose `opt_val` is the objective at its point, which saves CVXPY a pass over the data."""


@dataclass
class Memory:
    """What one solve leaves for the next."""

    compiler: Compiler
    result: Result | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the problem starts afresh, since the compiler knows nodes by their identity."""
        return type(None), ()


class Backend(Solver):
    REQUIRED_MODULES = ()

    def __init__(self, gp: bool = False):
        super().__init__()
        self._gp = gp

    def name(self) -> str:
        return SA_IPM

    def import_solver(self) -> None:
        """It is this package."""

    def cite(self, data: Any) -> str:
        return ""

    def accepts(self, problem: Any) -> bool:
        return isinstance(problem, cp.Problem)

    def apply(self, problem: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """The compilation depends on the options, which arrive only with the solve."""
        return {"problem": problem}, {}

    def invert(self, solution: Solution, inverse_data: Any) -> Solution:
        return solution

    def solve_via_data(
        self, data: Any, warm_start: bool, verbose: bool, solver_opts: Any, solver_cache: Any = None
    ) -> Solution:
        options = Options.parse({**(solver_opts or {}), "verbose": verbose})
        cache = {} if solver_cache is None else solver_cache
        started = time.perf_counter()
        try:
            memory = cache[SA_IPM] = cache.get(SA_IPM) or Memory(Compiler(data["problem"], self._gp))
            compiled = memory.compiler.compile(options, warm_start)
            if compiled.misses:
                warnings.warn(
                    f"{compiled.misses[0]} cvx_sa.explain(problem) shows the whole model.", stacklevel=5
                )
            ready = time.perf_counter()
            last = memory.result if warm_start else None
            is_alike = last is not None and len(last.x) == compiled.model.small.size
            result = algorithms.solve(compiled.model, options, last if is_alike else None)
            if domains := compiled.domains:
                result = off_the_edge(compiled.model, result, domains, options)
        except NotImplementedError as refusal:
            raise cp.SolverError(f"SA_IPM cannot solve this problem. {refusal}") from refusal
        except Exception as error:
            if hasattr(error, "result"):  # a stream failed, after some rows were learnt
                values = compiled.values(error.result.x)
                error.values = {v: values[v.id] for v in data["problem"].variables()}  # type: ignore[attr-defined]
            raise
        if result.status == Status.FAILED:
            raise cp.SolverError(f"SA_IPM failed. {result.report.message or UNEXPLAINED}")
        if result.report.message:
            warnings.warn(result.report.message, stacklevel=5)
        memory.result = None if result.status in (Status.INFEASIBLE, Status.UNBOUNDED) else result
        solution = compiled.solution(result)
        solution.attr |= {s.SETUP_TIME: ready - started, s.SOLVE_TIME: time.perf_counter() - ready}
        return (
            Evaluated(**vars(solution))
            if memory.result and _knows_value(compiled, result, options)
            else solution
        )


def _knows_value(compiled: Compiled, result: Result, options: Options) -> bool:
    """Short of the optimum, unknowns of the compiler's own can lie above what they bound."""
    is_converged = (
        result.status == Status.OPTIMAL and compiled.model.is_stored and (options.tol or 0) <= STORED_TOL
    )
    is_plain = compiled.is_as_written and not compiled.lowering.chain.reductions
    return bool(compiled.model.terms) and is_plain and (compiled.is_tight or is_converged)


def _register() -> None:
    if not hasattr(problems, "resolve_and_build_chain"):
        raise ImportError(f"cvx_sa needs CVXPY 1.9.3 or 1.10, not {cp.__version__}.")
    build_chain, unpack = problems.resolve_and_build_chain, cp.Problem.unpack

    @functools.wraps(build_chain)
    def build_our_chain(problem: Any, solver: Any = None, gp: bool = False, **settings: Any) -> SolvingChain:
        # CVXPY itself evaluates a problem that has neither variables nor streams.
        if isinstance(solver, str) and solver.upper() == SA_IPM and not _is_constant(problem):
            return SolvingChain(reductions=[Backend(gp)])
        if isinstance(solver, str) and solver == ConeFormat().name():  # a perspective asks for it by name
            solver = ConeFormat()
        return build_chain(problem, solver, gp, **settings)

    @functools.wraps(unpack)
    def unpack_evaluated(problem: Any, solution: Solution) -> None:
        if not isinstance(solution, Evaluated):
            return unpack(problem, solution)
        for variable in problem.variables():
            variable.save_value(solution.primal_vars[variable.id])
        for constraint in problem.constraints:
            if constraint.id in solution.dual_vars:
                constraint.save_dual_value(solution.dual_vars[constraint.id])
        problem._value, problem._status, problem._solution = solution.opt_val, solution.status, solution
        return None

    problems.resolve_and_build_chain, cp.Problem.unpack = build_our_chain, unpack_evaluated
    SOLVER_MAP_CONIC[SA_IPM] = Backend()
    # skfolio lists the installed solvers once, as it is imported, which may have been before now.
    getattr(sys.modules.get("skfolio.optimization.convex._base"), "INSTALLED_SOLVERS", []).append(SA_IPM)


def _is_constant(problem: Any) -> bool:
    return not problem.variables() and problem.objective.expr.is_constant()


_register()
