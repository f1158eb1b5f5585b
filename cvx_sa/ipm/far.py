"""Solutions that lie many orders of magnitude from the scale of the data.

In floating point a certificate only shows that no solution is near. So where the iterates ran away or
stalled, the program is solved again in the units of the last of them.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import scipy.sparse as sp

from cvx_sa.arrays import Array
from cvx_sa.ipm.auxiliary import constraints_only
from cvx_sa.ipm.path import Path
from cvx_sa.ipm.point import norm
from cvx_sa.ipm.presolve import balance
from cvx_sa.ipm.program import Program, Solution, Status
from cvx_sa.ipm.scaling import rescale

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
    if _is_outside(*first):  # the units were so large that a cone's small entries were lost
        first = start, replace(verdict, status=Status.INACCURATE)
    elif found.status in (Status.OPTIMAL, Status.LIMIT) or _is_proven(path, found.status):
        return first
    inverses, is_contradicted, units = [], False, _units(path, found.status, start.form.columns)
    # With a fair answer in hand, an x that keeps growing is only drifting along a face of optima.
    for _ in range(2 if verdict.status is Status.INACCURATE else ROUNDS):
        program, inverse = balance(path.form.program, path.form.slack(path.point.s / path.point.tau))
        inverses.append(inverse)
        if not norm(np.r_[units, 1 / units, program.h]) < FARTHEST:
            break
        path, found = attempt(program, units=units)
        units, before = _units(path, found.status, start.form.columns), units
        is_final = found.status is Status.LIMIT or _is_proven(path, found.status)
        is_contradicted |= found.status in (Status.OPTIMAL, Status.UNBOUNDED)
        is_settled = norm(np.log(units / before)) < np.log(FAR)
        is_settled &= not _is_outside(path, found)
        if found.status is Status.OPTIMAL and _loses_constants(program, found.x):
            found = replace(found, status=Status.INACCURATE)
        if is_settled and found.status is Status.INACCURATE:
            is_final = program.is_polyhedral and verdict.status in CERTIFICATES
        elif is_settled and found.status is Status.OPTIMAL:
            # The gap's floor has grown with the units, and so has the room in each constraint.
            is_exact = path.best[2].gap <= path.tol * max(abs(found.objective), 1e-4 * start.form.cost)
            is_final = is_exact and (program.is_polyhedral or _has_interior(program, before, attempt))
        if is_final and (found.status not in CERTIFICATES or verdict.status in CERTIFICATES):
            for inverse in reversed(inverses):
                found = replace(found, duals=inverse(found.duals))
            return path, found
        if is_settled and found.status not in CERTIFICATES:
            break
    if verdict.status is Status.INFEASIBLE and is_contradicted and start.form.q.any():
        return start, replace(verdict, status=Status.FAILED)  # the constraints alone must decide
    return first


def _is_outside(path: Path, found: Solution) -> bool:
    program = path.form.program
    is_claimed = found.status is Status.OPTIMAL and not program.is_polyhedral and path.point.x_size > 1e-6
    return is_claimed and program.violation(found.x) > 1e3 * max(path.tol, 1e-8)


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
        partners = point.x[form.transposed(curved * np.abs(z), absolute=True) > 0]
    else:
        x = point.x * (np.abs(point.x) > NEGLIGIBLE * norm(point.x))
        sizes = cones.pool(form.times(np.abs(x), absolute=True))
        errors = np.append(cones.excess(-form.times(x)), np.abs(form.curvature(x)))
        terms = np.append(sizes, form.curvature(np.abs(x), absolute=True))
        partners = point.z[curved * sizes > 0]
    return bool((errors <= CANCELLED * terms).all()) and norm(partners) < FAR * point.tau


def _has_interior(program: Program, units: Array, attempt: Callable[..., Attempt]) -> bool:
    """Cones that never meet can come within any tolerance of each other, far enough out."""
    path, found = attempt(constraints_only(program), units=units)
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
