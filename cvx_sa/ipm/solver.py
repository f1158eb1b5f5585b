"""The interior-point loop."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import scipy.sparse as sp

from cvx_sa.arrays import Matrix
from cvx_sa.ipm.embedding import advance, start
from cvx_sa.ipm.form import Form
from cvx_sa.ipm.kkt.dense import DenseKKT
from cvx_sa.ipm.kkt.sparse import SparseKKT
from cvx_sa.ipm.point import Point, norm
from cvx_sa.ipm.presolve import presolve
from cvx_sa.ipm.program import Program, Solution, Status
from cvx_sa.ipm.stopping import Judge, Quality

Watch = Callable[[float, float, float, float], bool | None]

MAX_ITERATIONS = 200
PATIENCE = 10
CERTAIN = 1e-13


def solve(
    program: Program,
    tol: float = 1e-8,
    gap: float | None = None,
    warm: Solution | None = None,
    watch: Watch | None = None,
) -> Solution:
    with np.errstate(all="ignore"):
        regular, restore = presolve(program)
        solution = _iterate(regular, _is_sparse(regular), max(tol, 1e-15), gap, watch)
        x = solution.x[: program.size]
        if solution.status not in (Status.INFEASIBLE, Status.UNBOUNDED):
            x = np.clip(x, program.lower, program.upper)
        return replace(solution, x=x, duals=restore(solution.duals))


def _entries(matrix: Matrix) -> int:
    return matrix.nnz if sp.issparse(matrix) else matrix.size


def _is_sparse(program: Program) -> bool:
    n, cones = program.size, program.cones
    stored = sum(map(_entries, [program.P, program.G, *(hinges.matrix for hinges in program.hinges)]))
    stored += sum(order**4 // 8 for order in cones.psd)
    return (n + cones.zero) ** 2 + len(program.h) * n > 10 * stored + 20_000


def _iterate(program: Program, sparse: bool, tol: float, gap: float | None, watch: Watch | None) -> Solution:
    form = Form(program, sparse)
    kkt = SparseKKT(form) if sparse else DenseKKT(form)
    judge, point = Judge(form, tol, gap), start(form)
    records = dict.fromkeys([Status.OPTIMAL, Status.INFEASIBLE, Status.UNBOUNDED], (np.inf, point))
    idle, stopped = 0, False
    for iteration in range(MAX_ITERATIONS):
        quality = judge.quality(point)
        errors = quality.error, judge.infeasibility(point) / CERTAIN, judge.unboundedness(point) / CERTAIN
        idle += 1
        for status, error in zip(records, errors, strict=True):
            if error < records[status][0]:
                idle *= error > 0.9 * records[status][0]
                records[status] = error, point
        mu = point.mu / point.tau**2 * form.cost
        stopped = bool(watch and watch(quality.objective, quality.gap, quality.residual, mu))
        if stopped or min(errors) <= 1 or idle > PATIENCE or not point.mu > 0:
            break
        try:
            new, shrink = advance(form, kkt, point)
        except np.linalg.LinAlgError:
            break
        idle *= not (new.mu < 0.9 * point.mu and new.mu > 1e-16)
        if not kkt.careful and quality.residual > 1e-3 * tol:
            kkt.careful = norm(new.rx - shrink * point.rx) / new.tau > max(1e-2 * norm(new.rx) / new.tau, 1e-4 * tol)
        point = new
    error, best = records[Status.OPTIMAL]
    status = Status.OPTIMAL if error <= 1 else Status.LIMIT if stopped else Status.INACCURATE
    if error > 1:
        for kind in Status.INFEASIBLE, Status.UNBOUNDED:
            if records[kind][0] <= (1 if stopped else 1e-8 / CERTAIN):
                return _certificate(form, kind, records[kind][1], iteration)
    quality = judge.quality(best)
    if status is Status.INACCURATE and not quality.residual < 1e-4:
        status = Status.FAILED
    return _answer(form, status, best, quality, iteration)


def _answer(form: Form, status: Status, point: Point, quality: Quality, iterations: int) -> Solution:
    program = form.program
    x = np.clip(form.primal(point.x / point.tau), program.lower, program.upper)
    mu = point.mu / point.tau**2 * form.cost
    duals = form.duals(point.z / point.tau)
    return Solution(status, x, duals, program.objective(x), quality.dual_objective, mu, iterations)


def _certificate(form: Form, status: Status, point: Point, iterations: int) -> Solution:
    if status is Status.INFEASIBLE:
        duals = form.duals(point.z / (-point.bz * form.cost))
        return Solution(status, np.zeros(form.n), duals, np.inf, np.inf, 0.0, iterations)
    ray = form.primal(point.x / (-point.qx * form.cost))
    return Solution(status, ray, form.duals(0 * point.z), -np.inf, -np.inf, 0.0, iterations)
