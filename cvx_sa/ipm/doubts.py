"""Signs that an optimum has lost a small part of its program beside a large one.

Tolerances have floors that follow the largest unknown, because an equation whose unknowns all vanish has no
scale of its own. These tests need no units. Each equation must hold to a share of its own terms, and if it
does not, its unknowns are taken for dust and set to zero. A part is lost if that does not mend it.
"""

import numpy as np

from cvx_sa.arrays import Array
from cvx_sa.ipm.misses import beyond_dust, dust_share, loses_constraints
from cvx_sa.ipm.program import Program, Solution
from cvx_sa.ipm.scaling import entry_sizes


def unless_doubtful(program: Program, solution: Solution | None, tol: float) -> Solution | None:
    if solution is None or loses_constraints(program, solution.x, tol):
        return None
    return None if lost_costs(program, solution, tol).any() else solution


def lost_costs(program: Program, solution: Solution, tol: float, gap: float | None = None) -> Array:
    """The unknowns whose cost the multipliers do not balance, and which have room for it to matter.

    In a step a curved unknown's slope vanishes, so it is tested only against the `gap` that the step allows.
    Hinges give their unknowns fair units, unless a cone that was balanced near its tip outweighs them.
    """
    p, curvature = program, program.P.diagonal()
    is_tested = (curvature == 0) | (p.origin is None or gap is not None)
    for hinges in p.hinges:
        is_tested[hinges.columns] &= (p.q[hinges.columns] != 0) & (not p.is_polyhedral)
    if not (len(p.h) and is_tested.any()) or p.origin is not None and not p.q[is_tested].any():
        return np.zeros(p.size, bool)
    share, slopes, sizes = dust_share(tol), p.q + p.P @ solution.x, entry_sizes(p.G.T)
    own = np.abs(p.q) + p.l1 + entry_sizes(p.P) @ np.abs(solution.x)
    for hinges, duals in () if p.is_polyhedral else zip(p.hinges, solution.duals.hinges, strict=True):
        np.add.at(slopes, hinges.columns, duals @ hinges.matrix)
        np.add.at(own, hinges.columns, duals @ entry_sizes(hinges.matrix))
    least = share * abs(solution.objective) + 10 * (gap or 0.0) * (curvature > 0)

    def failing(z: Array) -> Array:
        gradient = slopes + z @ p.G
        errors = np.abs(gradient) - p.l1
        room = np.where(gradient > 0, solution.x - p.lower, p.upper - solution.x)
        room = np.minimum(room, errors / curvature)
        return is_tested & (errors > share * (own + sizes @ np.abs(z))) & (errors * room > least)

    lost, _ = beyond_dust(failing, sizes, solution.duals.z, 0.0)
    # Near an optimum of zero, the slopes of squares are dust as well.
    is_clear = abs(solution.objective - solution.dual_objective) < share * abs(solution.objective)
    return lost & (p.q[lost].any() or is_clear and slopes[lost].any())
