"""Reads the rows that a pass has chosen to be live."""

from functools import partial

import numpy as np
import scipy.sparse as sp

from cvx_sa.algorithms.step.remainders import LiveRows
from cvx_sa.algorithms.stored.draw import Request
from cvx_sa.algorithms.stored.live import TIE, Candidates
from cvx_sa.algorithms.stored.stages import spaced
from cvx_sa.algorithms.stored.tracker import Tracker
from cvx_sa.arrays import Array, Matrix, is_mostly_zeros
from cvx_sa.chunk import Chunk
from cvx_sa.lazy import Lazy
from cvx_sa.losses.base import KinkedLoss
from cvx_sa.losses.piecewise_linear import Hinge, Nonpositive
from cvx_sa.model import Term
from cvx_sa.rows.stored import Cache, Rows, Sums
from cvx_sa.rows.threads import Workers

COSTLY_GRAM = 2e7  # multiplications
LARGE_ENTRIES = 2**19
LEAST_LAZY_WIDTH = 100  # narrower rows are solved all together, so they are held anyway


def gather(tracker: Tracker, rows: Rows, request: Request, chosen: Candidates, factor: float) -> LiveRows:
    """`factor` scales a sample's weights up to all rows."""
    term = tracker.term
    assert isinstance(term.loss, KinkedLoss)
    indices = np.union1d(chosen.indices, tracker.pinned) if tracker.constraint else chosen.indices
    live = rows.sample(indices)
    chances = np.ones(len(indices))
    if request.steepness < np.inf:
        distances = np.where(chosen.keys <= TIE, TIE, term.loss.distance(chosen.scores) / chosen.reaches)
        chances = np.minimum(1.0, chosen.threshold / distances) ** request.steepness
    if (jacobian := _compact_jacobian(term, live)) is not None:
        jacobians, read = (
            [jacobian],
            live.reduce(lambda batch, _: _read(Chunk(term, batch), request), Workers()),
        )
    else:
        jacobians = _jacobians(chunk := Chunk(term, live.slice(0, live.count)))
        read = _read(chunk, request)
    weight, scores = map(np.concatenate, read)
    return LiveRows(
        term.loss,
        indices,
        term.columns,
        jacobians,
        scores if tracker.constraint else chosen.scores,
        factor * weight / chances,
        chances,
        chosen.threshold == np.inf,
        chosen.is_crowded,
    )


def _compact_jacobian(term: Term, live: Rows) -> Matrix | None:
    """Sparse if dense data is mostly zeros, as dummies are, or lazy if it is large. None if neither pays."""
    width, is_dense = len(term.columns), not live.has_sparse
    if not (is_dense and isinstance(term.loss, Hinge | Nonpositive) and live.count * width**2 > COSTLY_GRAM):
        return None
    if sp.issparse(few := _jacobian(term, live, spaced(live, 30))):  # as it is for an indexed variable
        return None
    if is_mostly_zeros(np.count_nonzero(few), few.size):
        pieces = live.reduce(
            lambda batch, _: [sp.csr_array(_jacobians(Chunk(term, batch))[0])], Workers(), Cache(share=8)
        )
        return sp.vstack(pieces, "csr")
    is_large = width > LEAST_LAZY_WIDTH and live.count * width > LARGE_ENTRIES
    return Lazy(partial(_jacobian, term, live), (live.count, width)) if is_large else None


def _read(chunk: Chunk, request: Request) -> Sums:
    """The rows' weights, and a constraint's scores, since the pass has not carried those of pinned rows."""
    is_constraint = isinstance(chunk.term.loss, Nonpositive)
    scores = chunk.scores(request.theta) if is_constraint else np.zeros(0)
    return Sums(([np.broadcast_to(chunk.weight, chunk.count)], [scores]))


def _jacobians(chunk: Chunk) -> list[Matrix]:
    return [chunk.term.pull_back(jacobian.T).T for jacobian in chunk.jacobians()]


def _jacobian(term: Term, live: Rows, places: Array) -> Array:
    return _jacobians(Chunk(term, live.take(places)))[0]
