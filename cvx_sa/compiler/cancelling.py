"""Unknowns whose parts cancel in every row, as those of a constant column and its mean do.

Rounding would leave each a column of noise, which a huge coefficient could fit.
"""

from dataclasses import replace
from functools import partial

import numpy as np
import scipy.sparse as sp

from cvx_sa.arrays import Array, dense
from cvx_sa.chunk import Chunk
from cvx_sa.model import Term
from cvx_sa.rows.columns import Batch
from cvx_sa.rows.stored import Rows
from cvx_sa.rows.threads import workers

GLIMPSE = 8  # rows
LEVEL = 1e-9  # of the parts: the rounding of a mean over millions of rows
SPREAD = 1e-14  # and that of one row


def without_cancelled(term: Term, threads: int) -> Term:
    """It takes a pass only if the first rows show such an unknown."""
    C, rows = term.coefficients, term.rows
    if not isinstance(rows, Rows) or len(term.columns) == C.nnz:
        return term
    with np.errstate(all="ignore"):
        jacobian = sp.vstack(list(map(sp.csr_array, Chunk(term, rows.slice(0, GLIMPSE)).jacobians())))
        sizes, left = (
            dense(each.max(axis=0)).ravel() for each in (abs(jacobian) @ abs(C), abs(jacobian @ C))
        )
    suspects = np.flatnonzero(left < LEVEL * sizes)
    if not len(suspects):
        return term
    with workers(threads) as pool:
        ends = np.array(rows.reduce(partial(_ends, term.detached, C[:, suspects].T.toarray()), pool))
    level, spread = ends.max(axis=(0, 2)), np.ptp(ends, axis=0).max(axis=1)
    kept = np.ones(C.shape[1])
    kept[suspects[(level <= LEVEL * sizes[suspects]) & (spread <= SPREAD * sizes[suspects])]] = 0
    return replace(term, coefficients=sp.csr_array(C @ sp.diags_array(kept)).sorted_indices())


def _ends(term: Term, directions: Array, batch: Batch, start: int) -> list[Array]:
    """The least and the greatest move of each score along each direction."""
    with np.errstate(all="ignore"):
        moves = np.abs(Chunk(term, batch).moves(directions)).reshape(len(directions), term.scores, -1)
    return [moves.min(axis=2), moves.max(axis=2)]
