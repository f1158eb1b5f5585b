"""Maps of a cone onto itself that bring the entries of a given slack to one size.

Equilibration has one factor for a whole cone. Where t bounds the square of a sum over rows, that would
lose the cone's constant 1 in the tolerance on t, and with it the constraint.
"""

from dataclasses import replace

import numpy as np
import scipy.sparse as sp

from cvx_sa.arrays import Array
from cvx_sa.ipm.program import Program, Rewrite
from cvx_sa.ipm.scaling import rescale, squares

IMBALANCE = 100  # a cone whose bases are within this factor of one another is left alone


def balance_power_cones(program: Program, slack: Array) -> Rewrite | None:
    """The cone a^α·b^(1−α) >= |z| keeps its form if a, b and z are divided by A, B and A^α·B^(1−α)."""
    if not program.cones.power:
        return None
    exponents = np.array(program.cones.power)
    first = len(program.h) - 3 * len(exponents)
    entries, varies = slack[first:].reshape(-1, 3), squares(program.G, 1)[first:].reshape(-1, 3) > 0
    units = _units(entries[:, :2], np.abs(entries[:, 2]), exponents, varies[:, :2])
    factors = np.append(np.ones(first), 1 / np.column_stack([units, (units**exponents).prod(axis=1)]))
    return _scaled(program, factors)


def balance_exponential_cones(program: Program, slack: Array) -> Rewrite | None:
    """The cone y·exp(x/y) <= z keeps its form if z is divided by c and y·log(c) is taken from x."""
    cones, h = program.cones, program.h
    y = len(h) - 3 * len(cones.power) - 3 * np.arange(cones.exp) - 2
    c, diagonal = slack[y + 1] / slack[y], np.ones(len(h))
    # A step can take a tiny z as it is, since no constant is lost beside it.
    chosen = (slack[y] > 0) & ((c > IMBALANCE) | (program.origin is None) & (c > 0) & (c < 1 / IMBALANCE))
    if not chosen.any():
        return None
    y, c = y[chosen], c[chosen]
    diagonal[y + 1] = 1 / c
    mix = sp.diags_array(diagonal) - sp.csr_array((np.log(c), (y - 1, y)), shape=(len(h), len(h)))
    return replace(program, G=mix @ program.G, h=mix @ h), lambda duals: replace(duals, z=mix.T @ duals.z)


def balance_squares(program: Program, slack: Array) -> Rewrite | None:
    """CVXPY writes ab >= ‖v‖² as the second-order cone (a + b, a − b, 2v), which a/c and b·c keep."""
    cones, h = program.cones, program.h
    sizes = np.array(cones.soc, dtype=int)
    starts = cones.zero + cones.nonneg + np.cumsum(sizes) - sizes
    first, sizes = starts[sizes > 2], sizes[sizes > 2]
    if not len(first):
        return None
    second, G = first + 1, sp.csr_array(program.G) if sp.issparse(program.G) else program.G
    bases = np.column_stack([slack[first] + slack[second], slack[first] - slack[second]]) / 2
    varies = np.column_stack([squares(G[first] + sign * G[second], 1) > 0 for sign in (1, -1)])
    constants = np.column_stack([h[first] + h[second], h[first] - h[second]]) / 2
    bases = np.where(varies, bases, constants)  # which the slack loses beside a huge base
    spans = np.column_stack([first + 2, first + sizes]).ravel()
    norms = np.sqrt(np.add.reduceat(np.append(slack, 0) ** 2, spans)[::2]) / 2
    units = _units(bases, norms, np.full(bases.shape, 0.5), varies)
    is_product = squares(G[first] * G[second], 1) > 0  # the two rows of a plain norm share no unknown
    chosen = is_product & (units != 1).any(axis=1)
    if not chosen.any():
        return None
    c, first, second = np.sqrt(units[chosen, 0] / units[chosen, 1]), first[chosen], second[chosen]
    diagonal, factors = np.ones(len(h)), np.ones(len(h))
    diagonal[second], factors[first], factors[second] = -1, 1 / (2 * c), c / 2
    pairs = sp.csr_array((np.ones(len(first)), (first, second)), shape=(len(h), len(h)))
    # From two rows to their sum and difference. It is applied alone, so that the larger base cancels exactly.
    mix = sp.diags_array(diagonal) + pairs + pairs.T
    back = mix @ sp.diags_array(factors)
    result = replace(program, G=back @ (mix @ G), h=back @ (mix @ h))
    return result, lambda duals: replace(duals, z=mix @ (back.T @ duals.z))


def balanced_at(program: Program, x: Array) -> Rewrite:
    """With its squares balanced at x. No other cone adds a small entry to a large one."""
    rewrite = balance_squares(program, program.h - program.G @ x) if program.cones.soc else None
    return rewrite or (program, lambda duals: duals)


def balance_matrices(program: Program, slack: Array) -> Rewrite | None:
    """A matrix stays semidefinite if a row and its column are divided by the root of their diagonal entry."""
    cones, factors = program.cones, np.ones(len(slack))
    start = cones.zero + cones.nonneg + sum(cones.soc)
    for order in cones.psd:
        i, j = np.tril_indices(order)
        rows, start = slice(start, start + len(i)), start + len(i)
        diagonal = slack[rows][i == j]
        if 0 < IMBALANCE * diagonal.min() < diagonal.max():
            factors[rows] = (diagonal[i] * diagonal[j]) ** -0.5
    return _scaled(program, factors)


BALANCES = balance_power_cones, balance_exponential_cones, balance_squares, balance_matrices


def _scaled(program: Program, factors: Array) -> Rewrite | None:
    if (factors == 1).all():
        return None
    result = replace(program, G=rescale(program.G, factors, np.ones(program.size)), h=program.h * factors)
    return result, lambda duals: replace(duals, z=duals.z * factors)


@np.errstate(all="ignore")
def _units(bases: Array, means: Array, exponents: Array, varies: Array) -> Array:
    """The sizes of each cone's two bases, or ones if they are alike. A base grows until the cone holds."""
    units = np.abs(bases)
    for own, other in (0, 1), (1, 0):
        needed = (means / units[:, other] ** exponents[:, other]) ** (1 / exponents[:, own])
        np.maximum(units[:, own], needed, out=units[:, own], where=varies[:, own] & np.isfinite(needed))
    least, most = units.min(axis=1, keepdims=True), units.max(axis=1, keepdims=True)
    return np.where((least > 0) & (most > IMBALANCE * least), units, 1.0)
