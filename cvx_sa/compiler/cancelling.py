"""Unknowns whose parts cancel in every row, as those of a constant column and its mean do.

Rounding would leave each a column of noise, which a huge coefficient could fit.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import cvxpy as cp
import numpy as np
import scipy.sparse as sp
from cvxpy.atoms.affine.add_expr import AddExpression

from cvx_sa.arrays import Array, dense
from cvx_sa.chunk import Chunk
from cvx_sa.compiler.affine import Affine
from cvx_sa.compiler.errors import NoRule
from cvx_sa.compiler.general import StandIn
from cvx_sa.compiler.terms import Draft
from cvx_sa.compiler.trees import MATRIX, operands, with_operands
from cvx_sa.compiler.walk import Walk
from cvx_sa.ipm.program import Program
from cvx_sa.ipm.scaling import reciprocal
from cvx_sa.model import Term
from cvx_sa.rows.columns import Batch
from cvx_sa.rows.stored import Rows
from cvx_sa.rows.threads import workers

GLIMPSE = 8  # rows
LEVEL = 1e-9  # of the parts: the rounding of a mean over millions of rows
SPREAD = 1e-14  # and that of one row
SMALL = 0.01  # beside a constraint's largest entry


def without_cancelled(term: Term, threads: int) -> Term:
    """It takes a pass only if the first rows show such an unknown."""
    C, rows = term.coefficients, term.rows
    if not isinstance(rows, Rows) or len(term.columns) == C.nnz:
        return term
    with np.errstate(all="ignore"):
        sizes, left = _glimpse(term)
    suspects = np.flatnonzero(left < LEVEL * sizes)
    if not len(suspects):
        return term
    with workers(threads) as pool:
        ends = np.array(rows.reduce(partial(_ends, term.detached, C[:, suspects].T.toarray()), pool))
    level, spread = ends.max(axis=(0, 2)), np.ptp(ends, axis=0).max(axis=1)
    kept = np.ones(C.shape[1])
    kept[suspects[(level <= LEVEL * sizes[suspects]) & (spread <= SPREAD * sizes[suspects])]] = 0
    return replace(term, coefficients=sp.csr_array(C @ sp.diags_array(kept)).sorted_indices())


def without_their_noise(small: Program, drafts: Sequence[Draft], terms: Sequence[Term]) -> Program:
    """No loss holds such unknowns, so noise in a mean of their column would lift any constraint on it."""
    written = [
        draft.term(term.rows, small.size)
        for draft, term in zip(drafts, terms, strict=True)
        if isinstance(term.rows, Rows) and len(draft.theta.columns) > term.coefficients.nnz
    ]
    if not written:
        return small
    is_cancelled = np.zeros(small.size, bool)
    is_cancelled[np.concatenate([term.columns for term in written])] = True
    is_cancelled[np.concatenate([term.columns for term in terms])] = False
    if not is_cancelled.any():
        return small
    units = reciprocal(sizes := np.max([_glimpse(term)[0] for term in written], axis=0)) * (sizes > 0)
    rounding = np.finfo(float).eps * max(cast(Rows, term.rows).count for term in written)
    rows = sp.vstack([sp.csr_array(small.q[None]), sp.csr_array(small.G)], "coo")
    suspects = np.flatnonzero(is_cancelled[rows.col] & _are_slight(rows, units, rounding))
    # Rounding leaves no short decimal, so one such as 0.005 is meant.
    rows.data[[k for k in suspects if float(f"{rows.data[k]:.6g}") != rows.data[k]]] = 0
    rows = rows.tocsr()
    rows.eliminate_zeros()
    return replace(small, q=dense(rows[:1])[0], G=rows[1:] if sp.issparse(small.G) else dense(rows[1:]))


def _are_slight(rows: sp.coo_array, units: Array, rounding: float) -> Array:
    """Whether each entry is rounding in its column's units, and small as it stands, unlike a budget's."""

    def shares(values: Array) -> Array:
        np.maximum.at(largest := np.zeros(rows.shape[0]), rows.row, values)
        return values * reciprocal(largest)[rows.row]

    entries = np.abs(rows.data)
    return (shares(entries * units[rows.col]) < rounding) & (shares(entries) < SMALL)


def _glimpse(term: Term) -> tuple[Array, Array]:
    """For each unknown, the largest sum in the first rows of its parts' sizes, and of the parts."""
    C, first = term.coefficients, Chunk(term, cast(Rows, term.rows).slice(0, GLIMPSE))
    jacobian = sp.vstack(list(map(sp.csr_array, first.jacobians())))
    sizes, left = (dense(each.max(axis=0)).ravel() for each in (abs(jacobian) @ abs(C), abs(jacobian @ C)))
    return sizes, left


def _ends(term: Term, directions: Array, batch: Batch, start: int) -> list[Array]:
    """The least and the greatest move of each score along each direction."""
    with np.errstate(all="ignore"):
        moves = np.abs(Chunk(term, batch).moves(directions)).reshape(len(directions), term.scores, -1)
    return [moves.min(axis=2), moves.max(axis=2)]


def with_own_sums(node: Any, walk: Walk) -> Any:
    """The tree with each sum in which an unknown cancels worked out. CVXPY would keep its noise."""
    if walk.trees.is_constant(node) or not walk.trees.holds(node, MATRIX):
        return node
    may_cancel = isinstance(node, AddExpression) and node.is_affine() and _repeats_a_variable(node)
    if may_cancel and walk.attempt(partial(_require_cancelling, node, walk), 0):
        return _written_out(walk.affine(node), node.shape)
    return with_operands(node, [with_own_sums(arg, walk) for arg in operands(node)])


def _repeats_a_variable(total: Any) -> bool:
    return sum(len(arg.variables()) for arg in total.args) > len(total.variables())


def _require_cancelling(total: Any, walk: Walk) -> None:
    size, entries = walk.small.size, walk.affine(total)
    if walk.small.size > size:  # it holds an atom that is left to CVXPY
        raise NoRule()
    if entries.sparse(size).nnz >= replace(entries, values=np.abs(entries.values)).sparse(size).nnz:
        raise NoRule()


def _written_out(entries: Affine, shape: tuple[int, ...]) -> Any:
    used = np.unique(entries.columns)
    unknowns = StandIn(cp.Variable(len(used)), Affine.unknowns(0, used[-1] + 1).take(used))
    return cp.reshape(entries.sparse(used[-1] + 1)[:, used] @ unknowns + entries.constant, shape, order="F")
