"""Solutions that lie many orders of magnitude from the scale of the data.

In floating point a certificate only shows that no solution is near. So where the iterates ran away or
stalled, or an optimum is in doubt, the program is solved again in the units of the last iterate.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import scipy.sparse as sp

from cvx_sa.arrays import Array
from cvx_sa.ipm.auxiliary import constraints_only
from cvx_sa.ipm.doubts import loses_constraints, lost_costs
from cvx_sa.ipm.path import Path
from cvx_sa.ipm.point import norm
from cvx_sa.ipm.presolve import balance, presolve
from cvx_sa.ipm.program import ORIGIN_SHARE, Duals, Program, Solution, Status
from cvx_sa.ipm.scaling import FAINT, rescale

FAR = 1e4  # an x this many times the guess at its size shows that the guess was bad
FARTHEST = 1e100  # its square must not overflow
ROUNDS = 12  # each gains about ten digits
NEGLIGIBLE = 1e-8  # a smaller entry of a certificate takes no part in it
CANCELLED = 1e-4  # of the terms; dropping the negligible entries leaves up to this much
CERTIFICATES = Status.INFEASIBLE, Status.UNBOUNDED

Attempt = tuple[Path, Solution]


def follow_far(first: Attempt, attempt: Callable[..., Attempt]) -> Attempt:
    """The first answer, unless other units give one that is beyond doubt."""
    (path, found), (start, verdict) = first, first
    if _is_left_to_the_search(*first):
        is_doubtful = verdict.status is Status.UNBOUNDED and not _is_proven(start, verdict.status)
        return start, replace(verdict, is_doubtful=True) if is_doubtful else verdict
    focus = _focus(path, found)
    if focus is None and (found.status in (Status.OPTIMAL, Status.LIMIT) or _is_proven(path, found.status)):
        return first
    inverses, is_contradicted = [], False
    units = _units(path, found.status, start.form.columns) if focus is None else focus
    # With a fair answer in hand, an x that keeps growing is only drifting along a face of optima.
    for _ in range(2 if verdict.status is Status.INACCURATE and focus is None else ROUNDS):
        program, inverse = balance(path.form.program, path.form.slack(path.point.s / path.point.tau))
        inverses.append(inverse)
        if not norm(np.r_[units, 1 / units, program.h]) < FARTHEST:
            break
        path, found = attempt(program, units=units)
        if verdict.status is Status.OPTIMAL and found.status is Status.INFEASIBLE:
            if not loses_constraints(start.form.program, verdict.x, start.tol, forgiving=True):
                return first
            return _restored(follow_far((path, found), attempt), inverses)
        if verdict.status is Status.OPTIMAL is found.status and _bears_out(first, found):
            return first
        focus, before = _focus(path, found), units
        units = _units(path, found.status, np.minimum(start.form.columns, units)) if focus is None else focus
        is_settled = norm(np.log(units / before)) < np.log(FAR)
        is_contradicted |= found.status in {Status.OPTIMAL, Status.UNBOUNDED} - {verdict.status}
        if found.status is Status.OPTIMAL:
            is_final = focus is None and not _may_be_mirage(first, (path, found), attempt)
        elif found.status is Status.INACCURATE:
            is_final = is_settled and program.is_polyhedral and verdict.status in CERTIFICATES
        else:
            is_proven = verdict.status in CERTIFICATES and _is_proven(path, found.status)
            is_final = is_proven or found.status is Status.LIMIT
        if is_final:
            return _restored((path, found), inverses)
        if is_settled and found.status not in CERTIFICATES:
            break
    if verdict.status is Status.OPTIMAL:
        return start, replace(verdict, status=Status.INACCURATE)
    if verdict.status in CERTIFICATES and is_contradicted and start.form.q.any():
        return start, replace(verdict, status=Status.FAILED)  # the constraints alone must decide
    return first


def _is_left_to_the_search(path: Path, found: Solution) -> bool:
    """A step is in the units of its origin, so damping or restoration answers most of its failures sooner."""
    program = path.form.program
    is_projection = found.status is Status.INFEASIBLE and path.judge.gap is None and not program.hinges
    ran_away = found.status is Status.INACCURATE and FAR < path.point.x_size < FAR**3
    return not (program.origin is None or found.status is Status.OPTIMAL or is_projection or ran_away)


def _bears_out(first: Attempt, second: Solution) -> bool:
    """Whether the first optimum lost only costs, and these buy nothing in units that show them."""
    (start, verdict), program = first, first[0].form.program
    if program.cones.exp and program.origin is None:  # it bends too far for one change of units to show
        return False
    is_no_better = second.dual_objective >= verdict.objective - 10 * start.best[2].allowed_gap
    return is_no_better and not _loses_rows(start, verdict)


def _restored(answer: Attempt, inverses: list[Callable[[Duals], Duals]]) -> Attempt:
    path, found = answer
    for inverse in reversed(inverses):
        found = replace(found, duals=inverse(found.duals))
    return path, found


def _focus(path: Path, found: Solution) -> Array | None:
    """Units in which what an optimum has lost may show. None if it has lost nothing."""
    if found.status not in (Status.OPTIMAL, Status.INACCURATE):
        return None
    form, program, tol = path.form, path.form.program, max(path.tol, path.best[2].residual)
    if _loses_rows(path, found):
        inherited = 0.0 if program.origin is None else ORIGIN_SHARE * np.abs(program.origin)
        return _units(path, found.status, np.maximum(FAINT * form.columns, inherited))
    if not (lost := lost_costs(program, found, tol)).any():
        return None
    units = _units(path, found.status, form.columns)
    units[lost] *= max(form.cost / norm(((program.q + program.P @ found.x) * units)[lost]), 1)
    return units


def _loses_rows(path: Path, found: Solution) -> bool:
    """A program without constants has nothing to lose, since x = 0 is feasible."""
    program, tol = path.form.program, max(path.tol, path.best[2].residual)
    return bool(path.form.b.any()) and (
        loses_constraints(program, found.x, tol) or _rests_on_floor(path, found)
    )


def _rests_on_floor(path: Path, found: Solution) -> bool:
    """Whether the objective passed for zero, while some of the data are too faint to have had a say."""
    point, _, quality = path.best
    if path.judge.gap is not None or not quality.gap > path.tol * abs(found.objective) > 0:
        return False
    data = np.abs(np.r_[path.form.b / max(point.x_size, 1), path.form.q])
    return bool(((data > 0) & (data < FAINT)).any())


def _may_be_mirage(first: Attempt, far: Attempt, attempt: Callable[..., Attempt]) -> bool:
    """The gap's floor has grown with the units, and so has the room in each constraint."""
    (start, verdict), (path, found), program = first, far, far[0].form.program
    if verdict.status is Status.OPTIMAL or verdict.status is Status.INACCURATE and program.origin is not None:
        return False
    return (
        path.best[2].gap > path.tol * max(abs(found.objective), 1e-4 * start.form.cost)
        or _loses_constants(program, found.x)
        or not (program.is_polyhedral or _has_interior(program, path.form.columns, attempt))
    )


def _loses_constants(program: Program, x: Array) -> bool:
    """Whether x is so large that a linear row holds to the tolerance without regard to its own constant."""
    linear = slice(program.cones.zero + program.cones.nonneg)
    excess, constants = program.cones.excess(program.h - program.G @ x)[linear], np.abs(program.h[linear])
    return bool(((excess > 1e-6 * constants) & (constants > 0)).any())


def _is_proven(path: Path, status: Status) -> bool:
    """Whether a certificate holds in any units: without its negligible entries, its terms still cancel.

    A curved cone can hide a small term behind two that cancel, so nothing in it may have run away.
    """
    if status not in CERTIFICATES:
        return False
    form, cones, point = path.form, path.form.cones, path.certificates[status][1]
    curved = np.zeros(cones.size)
    curved[cones.zero : cones.linear.start] = 1
    if status is Status.INFEASIBLE:
        z = point.z * (cones.pool(np.abs(point.z), np.maximum) > NEGLIGIBLE * norm(point.z))
        errors, terms = np.abs(form.transposed(z)), form.transposed(np.abs(z), absolute=True)
        margin = form.b @ z / point.bz
        partners = point.x[form.transposed(curved * np.abs(z), absolute=True) > 0]
    else:
        x = point.x * (np.abs(point.x) > NEGLIGIBLE * norm(point.x))
        sizes = cones.pool(form.times(np.abs(x), absolute=True))
        errors = np.append(cones.excess(-form.times(x)), np.abs(form.curvature(x)))
        terms = np.append(sizes, form.curvature(np.abs(x), absolute=True))
        margin = form.q @ x / point.qx
        partners = point.z[curved * sizes > 0]
    return bool((errors <= CANCELLED * terms).all() and margin > 0.5) and norm(partners) < FAR * point.tau


def _has_interior(program: Program, units: Array, attempt: Callable[..., Attempt]) -> bool:
    """Cones that never meet can come within any tolerance of each other, far enough out."""
    path, found = attempt(presolve(constraints_only(program), trust_h=False)[0], units=units)
    form, x = path.form, path.point.x / path.point.tau
    terms = form.cones.pool(np.abs(form.b) + form.times(np.abs(x), absolute=True), np.maximum)
    excess = form.cones.excess(form.b - form.times(x) - 1e-10 * terms * form.cones.unit())
    return found.status is Status.OPTIMAL and not excess[form.cones.zero :].any()


def _units(path: Path, status: Status, least: Array) -> Array:
    """The sizes of the last x. They are below `least` only where a balanced cone has no room for it."""
    form, point = path.form, path.point
    x = np.abs(point.x) / point.tau
    if status is Status.INFEASIBLE and point.x_size < FAR:
        # Equations can be refuted before x has moved. Then x must be large enough to make up the margin.
        shares = form.transposed(np.abs(point.z), absolute=True) / np.abs(point.bz)
        x = np.where(shares > 0, 1 / np.maximum(shares, 1e-12), x)
    units = np.maximum(form.primal(x), least)
    if form.program.is_polyhedral:
        return units
    slack = form.slack(point.s / point.tau)
    balanced: Program = balance(replace(form.program, h=slack), slack)[0]
    sizes, linear = balanced.cones.sizes(), balanced.cones.zero + balanced.cones.nonneg
    room = np.maximum.reduceat(np.abs(balanced.h), balanced.cones.starts()).repeat(sizes)
    shares = rescale(abs(sp.csr_array(balanced.G)[linear:]), 1 / room[linear:], units)
    return units / np.maximum(shares.max(axis=0).toarray().ravel(), 1)
