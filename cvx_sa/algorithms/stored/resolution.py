"""The least objective that can be told from zero, where the data alone sets no scale.

A portfolio's risk has no offsets, so at a riskless point the scores, their rounding errors and the objective
all vanish together. The scale then comes from the constraints: each unknown has a natural size, and is known
only to a small share of it.
"""

from dataclasses import replace
from typing import cast

import numpy as np
import scipy.sparse as sp

from cvx_sa.algorithms.stored.centre import Centre
from cvx_sa.algorithms.stored.draw import Request
from cvx_sa.algorithms.stored.estimator import Estimator
from cvx_sa.algorithms.stored.stages import Stage, few_rows, spaced, tables
from cvx_sa.arrays import Array
from cvx_sa.chunk import Chunk
from cvx_sa.ipm.program import Program
from cvx_sa.losses.exponential import Exponential
from cvx_sa.losses.perspective import Perspective
from cvx_sa.losses.piecewise_linear import Linear, Maximum
from cvx_sa.model import Model, Term
from cvx_sa.rows.stored import Rows

RESOLUTION = 1e-13  # of an unknown's natural size
ROUNDS = 3  # in which sizes spread from one constraint to the next


def least_move(estimator: Estimator, x: Array) -> Centre | None:
    """The model at the least move from the origin that counts. None if some term has a scale of its own."""
    small, terms = estimator.model.small, estimator.model.terms
    if not all(map(_vanishes_at_origin, terms)):
        return None
    move = (
        RESOLUTION
        * _natural_sizes(small, x, np.concatenate([term.columns for term in terms]))
        * estimator.rng.uniform(-1, 1, small.size)
    )
    requests = [Request(term, term.theta(move)) for term in terms]
    glimpse = estimator.on(Stage({rows: rows.sample(spaced(rows)) for rows in tables(terms)}, 0.0))
    summaries = glimpse.fold_all(requests, counted=False)
    return Centre(replace(small, kink=np.zeros(small.size)), move, requests, summaries)


def least_scores(term: Term, small: Program) -> tuple[Chunk, Array]:
    """Some rows, and how far the least moves that count can take their first score."""
    chunk = few_rows(term, cast(Rows, term.rows))
    moves = abs(term.coefficients) @ (RESOLUTION * _natural_sizes(small, np.zeros(small.size), term.columns))
    return chunk, abs(chunk.jacobians()[0]) @ moves


def above_apexes(model: Model) -> Model:
    """Keeps the scale t of each Σ t·exp(r / t) at what can be told from zero, where it has no value.

    Entropic value at risk ends there if the best portfolio is riskless.
    """
    lower = model.small.lower.copy()
    for term in (term for term in model.terms if term.loss == Perspective(Exponential())):
        chunk, scores = least_scores(term, model.small)
        scale = np.ravel(chunk.jacobians()[1][:1] @ term.coefficients.toarray())
        if len(own := np.flatnonzero(scale)) == 1 and lower[own] == 0 < model.small.upper[own]:
            lower[own] = np.nan_to_num(scores.mean() / abs(scale[own]), posinf=0)
    return (
        replace(model, small=replace(model.small, lower=lower))
        if (lower > model.small.lower).any()
        else model
    )


def _vanishes_at_origin(term: Term) -> bool:
    is_zero_at_zero = term.loss.least_is_zero or isinstance(term.loss, Linear | Maximum)
    return is_zero_at_zero and term.offset == 0.0 and not term.shift.any()


def _natural_sizes(small: Program, x: Array, scored: Array) -> Array:
    """How far each unknown can move before it outweighs the rest of some constraint. It follows the units.

    All are 1 if none of the `scored` unknowns has any size.
    """
    G, bounds = abs(sp.coo_array(small.G)).tocoo(), np.abs([small.lower, small.upper])
    bound, sizes = np.where(bounds > 0, bounds, np.inf).min(axis=0), np.zeros(small.size)
    for _ in range(ROUNDS):
        rows, reach = (np.abs(small.h) + G @ sizes)[G.row], bound.copy()
        np.minimum.at(reach, G.col[rows > 0], (rows / G.data)[rows > 0])
        sizes = np.where((sizes == 0) & (reach < np.inf), reach, sizes)
    sizes = np.maximum(sizes, np.abs(x))
    return sizes if sizes[scored].any() else np.ones(small.size)
