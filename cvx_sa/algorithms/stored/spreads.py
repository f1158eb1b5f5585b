"""How widely the scores of rows like a given one are spread, as they are in some categories and not others.

Distances from a kink are measured in that unit. Otherwise the wide categories would have no rows near it.
"""

from functools import partial

import numpy as np

from cvx_sa.arrays import Array
from cvx_sa.chunk import Chunk
from cvx_sa.model import Term
from cvx_sa.rows.columns import Batch
from cvx_sa.rows.stored import Rows, Sums
from cvx_sa.rows.threads import Workers

LOG_RANGE = (-2.0, 20.0)
WIDE = 0.6  # a standard deviation of their logarithms


def fit_spreads(term: Term, rows: Rows, theta: Array, least: float, workers: Workers) -> Array:
    """The regression of log(|z| + least), centred, on the rows. It takes one pass."""
    gram, moments, sums, total = rows.reduce(partial(_moments, term.detached, theta, least), workers)
    ridge = np.diag(1e-9 * gram.diagonal() + (gram.diagonal() == 0))
    return np.linalg.solve(gram + ridge, moments - total / rows.count * sums)


def spreads(chunk: Chunk, regression: Array) -> Array:
    return np.exp(np.clip(chunk.moves(regression[None])[0], *LOG_RANGE))


def differ_widely(few: Chunk, regression: Array) -> bool:
    return bool(np.log(spreads(few, regression)).std() > WIDE)


def _moments(term: Term, theta: Array, least: float, batch: Batch, start: int) -> Sums:
    chunk = Chunk(term, batch)
    logs, ones = np.log(np.abs(chunk.scores(theta)) + least), np.ones(chunk.count)
    return Sums((chunk.gram(ones), chunk.adjoint(logs), chunk.adjoint(ones), logs.sum()))
