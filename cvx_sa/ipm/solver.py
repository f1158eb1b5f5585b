"""Solve a program: by its active set if guesses or pivots find that, and otherwise from the interior."""

from dataclasses import replace

import numpy as np
import scipy.sparse as sp

from cvx_sa.arrays import Array, Matrix
from cvx_sa.ipm.active_set import places_of, solve_on_face
from cvx_sa.ipm.attempt import Attempt
from cvx_sa.ipm.auxiliary import constraints_only, rays_only
from cvx_sa.ipm.deadline import is_overdue
from cvx_sa.ipm.doubts import unless_doubtful
from cvx_sa.ipm.far import follow_far
from cvx_sa.ipm.form import Form
from cvx_sa.ipm.kkt.arrow import ArrowKKT
from cvx_sa.ipm.kkt.base import require_memory
from cvx_sa.ipm.kkt.dense import DenseKKT
from cvx_sa.ipm.kkt.sparse import SparseKKT
from cvx_sa.ipm.misses import loses_constraints
from cvx_sa.ipm.path import Path, Watch
from cvx_sa.ipm.pivoting import solve_by_pivots
from cvx_sa.ipm.presolve import presolve
from cvx_sa.ipm.program import Duals, Program, Solution, Status
from cvx_sa.ipm.screening import solve_screened

GUESSING_ROUNDS = 20
POLISHING_ROUNDS = 4


def solve(
    program: Program,
    tol: float = 1e-8,
    gap: float | None = None,
    warm: Solution | None = None,
    watch: Watch | None = None,
) -> Solution:
    """Reach a relative gap and relative residuals of `tol`, or a certificate.

    `gap` is an absolute duality gap that replaces the relative one. `warm` is the solution of a similar
    program, whose active set is tried first. `watch(objective, gap, residual, mu)` sees each interior
    iterate, and stops the solve by returning true.
    """
    tol = max(tol, 1e-15)
    with np.errstate(all="ignore"):
        guess = _guess(program, tol, gap, warm) if _has_faces(program) else None
        if solution := unless_doubtful(program, guess, tol):
            return solution
        if watch is None and (solution := solve_by_pivots(program, tol, gap)):
            return solution
        if watch is None and (solution := solve_screened(program, tol, gap, _undiagnosed)):
            return solution
        solution, diverged = _from_interior(program, tol, gap, watch)
        if solution.status is Status.FAILED and program.origin is not None and not program.is_polyhedral:
            # At a cone's tip, as where nothing is traded, the slack says nothing of the size of the step.
            second, _ = _from_interior(program, tol, gap, trust_h=False)
            is_usable = second.status is Status.INACCURATE and program.violation(second.x) <= tol
            if second.status is Status.OPTIMAL or is_usable:
                return second
        return _diagnose(program, tol, solution) if diverged else solution


def _undiagnosed(program: Program, tol: float, gap: float | None) -> Solution:
    return _from_interior(program, tol, gap)[0]


def _diagnose(program: Program, tol: float, solution: Solution) -> Solution:
    """Explain iterates that ran away. A ray of descent proves nothing unless some point is feasible."""
    if solution.status in (Status.INFEASIBLE, Status.LIMIT):
        return solution
    if program.violation(np.zeros(program.size)) > 0:
        check, _ = _from_interior(constraints_only(program), tol)
        if check.status in (Status.INFEASIBLE, Status.LIMIT):
            return replace(check, iterations=solution.iterations + check.iterations)
        if check.status is not Status.OPTIMAL and loses_constraints(program, check.x, tol):
            return replace(check, status=Status.FAILED)
    if solution.status is not Status.UNBOUNDED and program.P.diagonal().any():
        check, _ = _from_interior(rays_only(program), tol)
        if check.status is Status.UNBOUNDED:
            duals = replace(check.duals, z=np.zeros(len(program.h)))
            return replace(check, duals=duals, iterations=solution.iterations + check.iterations)
    return solution


def _entries(matrix: Matrix) -> int:
    return matrix.nnz if sp.issparse(matrix) else matrix.size


def _is_sparse(program: Program) -> bool:
    """Whether dense matrices would hold mostly zeros. Raises if the better choice would not fit."""
    n, cones = program.size, program.cones
    dense = (n + cones.zero) ** 2 + len(program.h) * n
    sparse = sum(map(_entries, [program.P, program.G, *(hinges.matrix for hinges in program.hinges)]))
    sparse += sum(order**4 // 8 for order in cones.psd)
    # Counted in copies: the data, its scaled form, the Newton matrix, its factors and their indices.
    require_memory(min(5 * dense, 12 * sparse), f"factoring a Newton system with {n:,} unknowns")
    return dense > 10 * sparse + 20_000


def _has_faces(program: Program) -> bool:
    return (
        program.is_polyhedral
        and not program.hinges
        and not _is_sparse(program)
        and bool((program.lower <= program.upper).all())
    )


def _guess(program: Program, tol: float, gap: float | None, warm: Solution | None) -> Solution | None:
    origin, curved = np.zeros(program.size), program.P.diagonal() > 0
    rounds = GUESSING_ROUNDS if 2 * np.count_nonzero(curved) > program.size else POLISHING_ROUNDS
    shape = program.size, len(program.h)
    if warm is not None and warm.places is not None and (len(warm.places), len(warm.duals.z)) == shape:
        return solve_on_face(program, tol, gap, warm.places, origin, warm.duals.z, rounds)
    if rounds == GUESSING_ROUNDS:
        return solve_on_face(
            program, tol, gap, places_of(program, origin), origin, 0.0 * program.cones.sizes(), rounds
        )
    return None


def _follow(
    program: Program, sparse: bool, tol: float, gap: float | None, watch: Watch | None, trust_h: bool
) -> Attempt:
    def attempt(program: Program, trust_b: bool = trust_h, units: Array | None = None) -> Attempt:
        form = Form(program, sparse, trust_b, units)
        path = Path(form, ArrowKKT.of(form) or SparseKKT(form) if sparse else DenseKKT(form), tol, gap)
        return Attempt(path, path.follow(watch)).mended()

    first = attempt(program)
    if (first.ran_away or first.status is Status.FAILED) and first.path.form.P is not None and trust_h:
        # Tiny right-hand sides may have hidden the curvature, and it may be what sets the size of x.
        second = attempt(program, trust_b=False)
        first = second if second.status is Status.OPTIMAL else first
    return follow_far(first, attempt)


def _unstarted(program: Program) -> Solution:
    x, zeros = np.clip(0.0, program.lower, program.upper), np.zeros(program.size)
    duals = Duals(
        np.zeros(len(program.h)), zeros, zeros, tuple(np.zeros(len(h.offset)) for h in program.hinges)
    )
    return Solution(Status.LIMIT, x, duals, program.objective(x), -np.inf, 0.0, 0)


def _from_interior(
    program: Program, tol: float, gap: float | None = None, watch: Watch | None = None, trust_h: bool = True
) -> tuple[Solution, bool]:
    """The answer, and whether the iterates ran away from every optimum."""
    if is_overdue():
        return _unstarted(program), False
    regular, restore = presolve(program, trust_h)
    sparse, n = _is_sparse(regular) and regular.size > 0, program.size
    answer = _follow(regular, sparse, tol, gap, watch, trust_h)
    path, found = answer.path, answer.found
    if found.places is None:
        return replace(found, x=found.x[:n], duals=restore(found.duals)), True
    x, places = np.clip(found.x[:n], program.lower, program.upper), found.places[:n]
    if found.status is not Status.LIMIT and _has_faces(program):
        del path.kkt  # its factors make room for the face's
        z = restore(replace(found.duals, z=path.binding_multipliers())).z
        polished = solve_on_face(program, tol, gap, places, x, z, POLISHING_ROUNDS)
        polished = unless_doubtful(program, polished, tol)
        if polished and (polished.status is Status.OPTIMAL or found.status is not Status.OPTIMAL):
            return replace(polished, iterations=found.iterations), False
    diverged = found.status is not Status.OPTIMAL and path.point.kappa > path.point.tau
    return replace(found, x=x, duals=restore(found.duals), places=places), diverged
