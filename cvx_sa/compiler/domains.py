"""Moves a solution off the edge of a domain, where rounding would make CVXPY's own evaluation NaN.

A row can rest there if its loss has no weight, or is finite at the edge, as z^1.5 is.
"""

from functools import partial
from typing import cast

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import lsmr

from cvx_sa.arrays import Array, Matrix
from cvx_sa.chunk import Chunk
from cvx_sa.ipm.program import Program
from cvx_sa.ipm.scaling import reciprocal, rescale
from cvx_sa.model import Term
from cvx_sa.rows.columns import Batch
from cvx_sa.rows.stored import Rows
from cvx_sa.rows.threads import workers

MARGIN = 1e-13  # of a score's terms: more than rounding, and much less than any tolerance


def moved_inside(x: Array, domains: list[Term], small: Program, reach: float, threads: int) -> Array:
    """A point with the domains' scores below zero, if no unknown must change by over `reach` of itself."""
    with workers(threads) as pool:
        edges = [
            (scores, sp.csr_array(jacobian) @ term.coefficients)
            for term in domains
            for scores, jacobian in cast(Rows, term.rows).reduce(
                partial(_edge, term.detached, term.theta(x)), pool
            )
        ]
    scores, jacobian = (
        np.concatenate([each[0] for each in edges]),
        sp.vstack([each[1] for each in edges], "csr"),
    )
    units = reciprocal(abs(jacobian) @ np.abs(x))
    excess = scores * units + MARGIN
    if not (excess > MARGIN / 2).any():
        return x
    is_held = (x == small.lower) | (x == small.upper) | (small.l1 > 0) & (x == small.kink)
    near, sizes = excess > -reach, np.abs(x) * ~is_held
    shares = lsmr(
        rescale(jacobian[near], units[near], sizes), -np.maximum(excess[near], 0), atol=1e-12, btol=1e-12
    )[0]
    return np.clip(x + sizes * shares, small.lower, small.upper) if np.abs(shares).max() <= reach else x


def _edge(term: Term, theta: Array, batch: Batch, start: int) -> list[tuple[Array, Matrix]]:
    chunk = Chunk(term, batch)
    scores = chunk.scores(theta)
    rows = np.flatnonzero(scores >= 1e-6 * scores.min())
    return [(scores[rows], chunk.take(rows).jacobian(np.ones(len(rows))))]
