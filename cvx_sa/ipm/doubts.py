"""Signs that an optimum has lost a small part of its program beside a large one.

Tolerances have floors that follow the largest unknown, because an equation whose unknowns all vanish has no
scale of its own. These tests need no units. Each equation must hold to a share of its own terms, and if it
does not, its unknowns are taken for dust and set to zero. A part is lost if that does not mend it.
"""

from collections.abc import Callable

import numpy as np
import scipy.sparse as sp

from cvx_sa.arrays import Array, Matrix
from cvx_sa.ipm.program import ROUNDING, Program, Solution

INHERITED = 1e-12  # of its terms; the error that a step's shift may have left in a constant
CURVED_SHARE = 0.003  # no face polishes a curved cone, so it is held to about the tolerance itself


def unless_doubtful(program: Program, solution: Solution | None, tol: float) -> Solution | None:
    if solution is None or loses_constraints(program, solution.x, tol):
        return None
    return None if lost_costs(program, solution, tol).any() else solution


def loses_constraints(program: Program, x: Array, tol: float, forgiving: bool = False) -> bool:
    """`forgiving` allows each unknown an error within `tol` of the largest row that it is in.

    That is for data that are infeasible by their own noise, as with w >= 0 and w = −1e-12 from another solve.
    """
    if not len(program.h):
        return False
    share, origin = _share(tol), 0.0 * x if program.origin is None else program.origin
    h, errors = program.h + program.G @ origin, program.G @ x - program.h
    errors[: program.cones.zero] = np.abs(errors[: program.cones.zero])
    if program.is_polyhedral and (errors <= share * np.abs(h)).all():  # the usual case, at little cost
        return False
    sizes, cones, linear = abs(program.G), program.cones, program.cones.zero + program.cones.nonneg
    noise = INHERITED * (sizes @ np.abs(origin))
    if forgiving:
        entries, reach = sp.coo_array(sizes), np.zeros(program.size)
        np.maximum.at(reach, entries.col, (sizes @ np.abs(origin + x))[entries.row] / entries.data)
        noise += max(tol, 1e-8) * (sizes @ reach)
    joined = [hinges.row for hinges in program.hinges if hinges.row is not None]

    def failing(x: Array) -> Array:
        slack, terms = h - program.G @ x, np.abs(h) + sizes @ np.abs(x)
        errors = -slack[:linear]
        errors[: cones.zero] = np.abs(errors[: cones.zero])
        errors[joined] = 0
        fails = errors > (share * terms + noise)[:linear]
        if program.is_polyhedral:
            return fails
        z = cones.normals(slack)
        own = np.abs(z @ h) + abs(z @ program.G) @ np.abs(x)
        # A step's cones are balanced, and the tangents of some have no terms but the step itself.
        rounding = ROUNDING if program.origin is None else tol
        outside = -(z @ slack) > CURVED_SHARE * share * own + abs(z) @ (rounding * terms + noise)
        outside |= (cones.excess(slack) > np.maximum.reduceat(share * terms + noise, cones.starts()))[linear:]
        return np.append(fails, outside).repeat(cones.sizes())

    point, rest = origin + x, np.clip(0, program.lower + origin, program.upper + origin)
    may_be_dust = np.abs(point - rest) <= 1e-6 * np.abs(point).max(initial=1)
    return bool(_beyond_dust(failing, sizes, point, np.where(may_be_dust, rest, point)).any())


def lost_costs(program: Program, solution: Solution, tol: float, gap: float | None = None) -> Array:
    """The unknowns whose cost the multipliers do not balance, and which have room for it to matter.

    In a step a curved unknown's slope vanishes, so it is tested only against the `gap` that the step allows.
    """
    p, curvature = program, program.P.diagonal()
    is_tested = (curvature == 0) | (p.origin is None or gap is not None)
    if not (len(p.h) and is_tested.any()):
        return np.zeros(p.size, bool)
    for hinges in p.hinges:
        is_tested[hinges.columns] = False
    if p.origin is not None and not p.q[is_tested].any():
        return np.zeros(p.size, bool)
    share, slopes, sizes = _share(tol), p.q + p.P @ solution.x, abs(p.G).T
    own = np.abs(p.q) + p.l1 + abs(p.P) @ np.abs(solution.x)
    least = share * abs(solution.objective) + 10 * (gap or 0.0) * (curvature > 0)

    def failing(z: Array) -> Array:
        gradient = slopes + z @ p.G
        errors = np.abs(gradient) - p.l1
        room = np.where(gradient > 0, solution.x - p.lower, p.upper - solution.x)
        room = np.minimum(room, errors / curvature)
        return is_tested & (errors > share * (own + sizes @ np.abs(z))) & (errors * room > least)

    lost = _beyond_dust(failing, sizes, solution.duals.z, 0.0)
    # Near an optimum of zero, the slopes of squares are dust as well.
    is_clear = abs(solution.objective - solution.dual_objective) < share * abs(solution.objective)
    return lost & (p.q[lost].any() or is_clear and slopes[lost].any())


def rounds_off_constants(program: Program, x: Array) -> bool:
    """CVXPY writes ‖v‖² <= ct as a cone that starts with t + c and t − c. A step from a huge t has no c."""
    cones, moved = program.cones, program.G @ x
    first = cones.starts()[cones.zero + cones.nonneg :][np.flatnonzero(np.array(cones.soc) > 2)]
    first = first[moved[first] == moved[first + 1]]
    given, seen = (h[first] - h[first + 1] for h in (program.h, program.h - moved))
    is_lost = (np.abs(seen - given) > 1e-6 * np.abs(given)) | (np.abs(given) < 1e-14 * np.abs(moved[first]))
    return bool(is_lost[given != 0].any())


def _share(tol: float) -> float:
    """Setting dust to zero costs some accuracy."""
    return 1e3 * max(tol, 1e-8)


def _beyond_dust(failing: Callable[[Array], Array], sizes: Matrix, v: Array, rest: Array | float) -> Array:
    """The equations that fail as the entries of v in failing ones are put to rest, unless all end well."""
    failed = fails = failing(v)
    while fails.any():
        before, v = v, np.where(fails @ sizes > 0, rest, v)
        if np.array_equal(before, v):
            return failed
        failed = failed | (fails := failing(v))
    return fails
