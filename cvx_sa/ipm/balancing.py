"""Maps of a cone onto itself that bring the entries of its slack at x = 0 to one size.

Equilibration has one factor for a whole cone. Where t bounds the square of a sum over rows, that would
lose the cone's constant 1 in the tolerance on t, and with it the constraint.
"""

from dataclasses import replace

import numpy as np
import scipy.sparse as sp

from cvx_sa.ipm.program import Program, Rewrite
from cvx_sa.ipm.scaling import rescale, squares

IMBALANCE = 100  # a cone whose entries are within this factor of one another is left alone


def balance_power_cones(program: Program) -> Rewrite | None:
    """(x, y, z) and (x/a, y/b, z/(a^α·b^(1−α))) lie in the same cone."""
    if not program.cones.power:
        return None
    exponents = np.array(program.cones.power)
    first = len(program.h) - 3 * len(exponents)
    entries = np.abs(program.h[first:]).reshape(-1, 3)
    bases = entries[:, :2].copy()  # a and b
    for own, other in (0, 1), (1, 0):  # a base that is too small for the cone has yet to grow
        needed = (entries[:, 2] / bases[:, other] ** exponents[:, other]) ** (1 / exponents[:, own])
        can_grow = np.isfinite(needed) & (squares(program.G, 1)[first + own :: 3] > 0)
        bases[:, own] = np.where(can_grow, np.maximum(bases[:, own], needed), bases[:, own])
    uneven = (bases.min(axis=1) > 0) & (bases.max(axis=1) > IMBALANCE * bases.min(axis=1))
    if not uneven.any():
        return None
    units = np.column_stack([bases, (bases**exponents).prod(axis=1)])
    factors = np.concatenate([np.ones(first), 1 / np.where(uneven[:, None], units, 1).ravel()])
    result = replace(program, G=rescale(program.G, factors, np.ones(program.size)), h=program.h * factors)
    return result, lambda duals: replace(duals, z=duals.z * factors)


def balance_squares(program: Program) -> Rewrite | None:
    """(a + b, a − b, v) is in a second-order cone if 4ab >= ‖v‖², which a·c and b/c keep.

    CVXPY bounds a square in this way, with one of a and b constant.
    """
    cones, m = program.cones, len(program.h)
    sizes = np.array(cones.soc, dtype=int)
    starts = cones.zero + cones.nonneg + np.cumsum(sizes) - sizes
    first, sizes = starts[sizes > 2], sizes[sizes > 2]
    if not len(first):
        return None
    second, G, h = first + 1, program.G, program.h
    G = sp.csr_array(G) if sp.issparse(G) else G
    a, b = (h[first] + h[second]) / 2, (h[first] - h[second]) / 2
    a_is_fixed, b_is_fixed = (squares(G[first] + sign * G[second], 1) == 0 for sign in (1, -1))
    v_squared = np.add.reduceat(np.append(h, 0) ** 2, np.column_stack([first + 2, first + sizes]).ravel())[
        ::2
    ]
    fixed, other = np.where(a_is_fixed, [a, b], [b, a])
    ratio = np.maximum(other, v_squared / (4 * fixed)) / fixed
    uneven = (a_is_fixed | b_is_fixed) & (fixed > 0) & (ratio > IMBALANCE)
    if not uneven.any():
        return None
    c, first, second = (ratio ** np.where(a_is_fixed, 0.5, -0.5))[uneven], first[uneven], second[uneven]
    # From a pair of rows to its sum and difference. Applied by itself, it cancels t exactly.
    diagonal, factors = np.ones(m), np.ones(m)
    diagonal[second], factors[first], factors[second] = -1, c / 2, 1 / (2 * c)
    pairs = sp.csr_array((np.ones(len(first)), (first, second)), shape=(m, m))
    mix = sp.diags_array(diagonal) + pairs + pairs.T
    back = mix @ sp.diags_array(factors)
    result = replace(program, G=back @ (mix @ G), h=back @ (mix @ h))
    return result, lambda duals: replace(duals, z=mix @ (back.T @ duals.z))
