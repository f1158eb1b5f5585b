"""Losses with a domain, such as a logarithm: the rows nearest its end, and whether others may lie beyond."""

import math
from collections.abc import Sequence

import numpy as np

from cvx_sa.algorithms.streaming.far import taken
from cvx_sa.algorithms.streaming.softening import has_domain
from cvx_sa.arrays import Array
from cvx_sa.chunk import Chunk
from cvx_sa.model import Term
from cvx_sa.rows.columns import Batch, row_count

EDGE_ROWS = (4, 32)  # for each coefficient, and at least
HORIZON = 1_000_000  # rows to come, or as many as have come, that must be likely to lie inside
OVERRUN = (
    "The rows come so near the end of a loss's domain that later ones may lie beyond it, so nothing bounds"
    " the gap. Add constraints that keep every possible row inside, such as a limit on leverage."
)


def edge_rows(terms: Sequence[Term], x: Array, batch: Batch) -> Batch:
    """A copy of the rows nearest to the end of each term's domain."""
    rows = np.unique(np.concatenate([_least(term, x, batch) for term in terms if has_domain(term.loss)]))
    return {key: array[rows] for key, array in batch.items()}


def may_overrun(term: Term, x: Array, edge: Batch, count: int) -> bool:
    """Whether rows to come have over a 5% chance to leave the domain, if the `edge` of `count` rows has an
    exponential tail.

    A score is measured against the sum of its parts' sizes. One that has no negative part is safe, however
    small, as a mixture's density is.
    """
    if not has_domain(term.loss) or not (rows := taken(edge, _least(term, x, edge))):
        return False
    chunk, theta = Chunk(term, rows), term.theta(x)
    sizes = chunk.mapped(abs).moves(np.abs(theta)[None])[0] + np.abs(chunk.offset)
    counted = np.broadcast_to(chunk.weight > 0, chunk.count) & (sizes > 0)
    margins = chunk.scores(theta)[counted] / sizes[counted]
    if not len(margins):
        return False
    decay = np.mean(margins.max() - margins)
    return bool(margins.max() < decay * math.log(20 * len(margins) * max(HORIZON / count, 1)))


def _least(term: Term, x: Array, batch: Batch) -> Array:
    most = min(max(EDGE_ROWS[0] * len(term.shift), EDGE_ROWS[1]), row_count(batch))
    chunk = Chunk(term, batch)
    return np.argpartition(np.where(chunk.weight > 0, chunk.scores(term.theta(x)), np.inf), most - 1)[:most]
