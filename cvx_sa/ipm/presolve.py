"""Rewrites that give a program an interior, balanced cones and only 3-D power cones. Each has its inverse."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import scipy.sparse as sp

from cvx_sa.arrays import Array, Matrix
from cvx_sa.ipm.balancing import BALANCES
from cvx_sa.ipm.program import Duals, Hinges, Program, Rewrite

Rule = Callable[[Program], Rewrite | None]


def presolve(program: Program, trust_h: bool = True) -> Rewrite:
    """The program's x is the start of the new one's, and the function maps the multipliers back."""
    rewrites: list[Rule] = [drop_free_rows, drop_idle_hinges, fix_by_equalities, split_power_cones]
    if trust_h and program.origin is not None and not program.is_polyhedral:
        rewrites.append(lambda step: balance(step, step.h))  # h is the slack at a point near the answer
    return _in_turn(program, rewrites)


def balance(program: Program, slack: Array) -> Rewrite:
    return _in_turn(program, [partial(each, slack=slack) for each in BALANCES])


def _in_turn(program: Program, rewrites: list[Rule]) -> Rewrite:
    inverses = []
    for rewrite in rewrites:
        if result := rewrite(program):
            program, inverse = result
            inverses.append(inverse)

    def restore(duals: Duals) -> Duals:
        for inverse in reversed(inverses):
            duals = inverse(duals)
        return duals

    return program, restore


def _scatter(values: Array, mask: Array) -> Array:
    result = np.zeros(len(mask))
    result[mask] = values
    return result


def _rows(matrix: Matrix, mask: Array) -> Matrix:
    return (matrix.tocsr() if sp.issparse(matrix) else matrix)[mask]


def drop_idle_hinges(program: Program) -> Rewrite | None:
    """A hinge of weight 0 leaves its multiplier no room, and one at −∞ has no finite slack."""
    masks = [(h.offset != -np.inf) & (True if h.weight is None else h.weight != 0) for h in program.hinges]
    if all(mask.all() for mask in masks):
        return None
    hinges = tuple(map(Hinges.take, program.hinges, masks))
    return replace(program, hinges=hinges), lambda d: replace(d, hinges=tuple(map(_scatter, d.hinges, masks)))


def drop_free_rows(program: Program) -> Rewrite | None:
    """An inequality with h = ∞ says nothing."""
    mask = program.h != np.inf
    if mask.all():
        return None
    places, hinges = np.cumsum(mask) - 1, []
    for block in program.hinges:
        if block.row is not None:
            assert block.weight is not None
            row = int(places[block.row]) if mask[block.row] else None
            block = replace(block, weight=block.weight * mask[block.row], row=row)
        hinges.append(block)
    cones = replace(program.cones, nonneg=program.cones.nonneg - int((~mask).sum()))
    smaller = replace(program, G=_rows(program.G, mask), h=program.h[mask], cones=cones, hinges=tuple(hinges))
    return smaller, lambda duals: replace(duals, z=_scatter(duals.z, mask))


def fix_by_equalities(program: Program) -> Rewrite | None:
    """Equal bounds have no interior, so they become the first rows of G."""
    fixed = program.lower == program.upper
    count = int(fixed.sum())
    if not count:
        return None
    picks = sp.eye_array(program.size, format="csr")[fixed]
    result = replace(
        program,
        lower=np.where(fixed, -np.inf, program.lower),
        upper=np.where(fixed, np.inf, program.upper),
        G=sp.vstack([picks, program.G])
        if sp.issparse(program.G)
        else np.vstack([picks.toarray(), program.G]),
        h=np.concatenate([program.lower[fixed], program.h]),
        cones=replace(program.cones, zero=program.cones.zero + count),
        hinges=tuple(h if h.row is None else replace(h, row=h.row + count) for h in program.hinges),
    )

    def restore(duals: Duals) -> Duals:
        z = _scatter(duals.z[:count], fixed)
        lower, upper = duals.lower + np.maximum(-z, 0), duals.upper + np.maximum(z, 0)
        return replace(duals, z=duals.z[count:], lower=lower, upper=upper)

    return result, restore


def split_power_cones(program: Program) -> Rewrite | None:
    """A weighted geometric mean is a balanced tree of means of two, with a new unknown at each inner node."""
    if all(len(exponents) == 2 for exponents in program.cones.power):
        return None
    n, m = program.size, len(program.h)
    row = m - sum(len(exponents) + 1 for exponents in program.cones.power)
    sources, pairs, extra = list(range(row)), [], 0  # a source is an old row, or m + a new unknown's number
    for exponents in program.cones.power:
        leaves = [(alpha, row + k) for k, alpha in enumerate(exponents) if alpha > 0]
        nodes = leaves * 2 if len(leaves) == 1 else leaves
        row += len(exponents) + 1
        for k in range(0, 2 * len(nodes) - 2, 2):
            (a, left), (b, right) = nodes[k : k + 2]
            is_root = k + 2 == len(nodes)
            nodes.append((a + b, row - 1 if is_root else m + extra))
            extra += not is_root
            sources += [left, right, nodes[-1][1]]
            pairs.append((a / (a + b), b / (a + b)))
    select = sp.eye_array(m + extra, format="csr")[sources]

    def pad(v: Array, value: float = 0) -> Array:
        return np.concatenate([v, np.full(extra, value)])

    result = replace(
        program,
        P=sp.block_diag([sp.coo_array(program.P), sp.coo_array((extra, extra))], format="csr"),
        origin=None if program.origin is None else pad(program.origin),
        q=pad(program.q),
        l1=pad(program.l1),
        kink=pad(program.kink),
        lower=pad(program.lower, -np.inf),
        upper=pad(program.upper, np.inf),
        G=select @ sp.block_diag([sp.coo_array(program.G), -sp.eye_array(extra)], format="csr"),
        h=select @ pad(program.h),
        cones=replace(program.cones, power=tuple(pairs)),
    )
    return result, lambda d: replace(d, z=(d.z @ select)[:m], lower=d.lower[:n], upper=d.upper[:n])
