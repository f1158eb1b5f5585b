"""The exact solve on the first rows of the streams."""

import operator
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import scipy.sparse as sp

from cvx_sa.algorithms.leverage import leverage_sketch, leverages
from cvx_sa.algorithms.stored.solver import solve_stored
from cvx_sa.algorithms.streaming.far import Ruler, farthest, novelty, without
from cvx_sa.algorithms.streaming.surrogate import SOLVED, mapped
from cvx_sa.algorithms.streaming.tally import metric
from cvx_sa.arrays import Array
from cvx_sa.chunk import Chunk
from cvx_sa.ipm.program import Program
from cvx_sa.model import Model, Term
from cvx_sa.options import Options
from cvx_sa.report import Result
from cvx_sa.rows.columns import Batch, row_count
from cvx_sa.rows.stored import Rows
from cvx_sa.rows.stream import StreamRows

PRIOR_ROWS = (0.02, 1.0)  # the weight of the pilot's prior, with many rows for each unknown and with few
MODERATE = 3.0  # a score


def solve_pilot(
    model: Model, pilots: Mapping[StreamRows, Batch], options: Options, near: Array | None = None
) -> Result:
    """The exact solution on these rows. A prior that is slight `near` a point keeps separable ones finite."""
    rows = {stream: Rows(batch) for stream, batch in pilots.items()}
    terms, small = [], model.small
    for term in model.terms:
        if not isinstance(term.rows, Rows):
            batch = pilots[term.rows]
            term = replace(scaled(term, 1 / row_count(batch)), rows=rows[term.rows])
            if near is not None and _takes_prior(term):
                small = with_ridge(small, term, _prior(term, batch, near))
        terms.append(term)
    return solve_stored(replace(model, small=small, terms=tuple(terms)), options)


def solve_with_prior(model: Model, pilots: Mapping[StreamRows, Batch], options: Options, x: Array) -> Result:
    """A second time, if the scores are much larger than at x, and so the prior was not slight."""
    result = solve_pilot(model, pilots, options, x)
    terms = list(filter(_takes_prior, model.terms))
    chunks = [Chunk(term, batch) for rows, batch in pilots.items() for term in terms if term.rows is rows]
    if result.status in SOLVED and any(_easing(c, result.x) < _easing(c, x) / 3 for c in chunks):
        return solve_pilot(replace(model, start=result.x), pilots, options, result.x)
    return result


def with_ridge(small: Program, term: Term, hessian: Array) -> Program:
    """With ½ θᵀ·hessian·θ added, but for a constant."""
    C = term.coefficients
    P = sp.csr_array(C.T @ sp.csr_array(hessian) @ C)
    return replace(small, P=small.P + P, q=small.q + C.T @ (hessian @ term.shift))


def scaled(term: Term, factor: float) -> Term:
    times = partial(operator.mul, factor)
    return replace(term, weight=mapped(times, term.weight), tilt=mapped(times, term.tilt))


def _takes_prior(term: Term) -> bool:
    return term.bound is None and getattr(term.loss, "asymptotic", False)


def _prior(term: Term, batch: Batch, x: Array) -> Array:
    """The Hessian of Σ leverage·z² / 2, which is the same fraction of one row in every direction."""
    chunk, width = Chunk(term, batch), len(term.shift)
    ruler = Ruler(term, metric(chunk), chunk.count)
    sketch = leverage_sketch(ruler.gram, term.scores, np.random.default_rng(0))
    leverage = leverages(chunk.moves(sketch), chunk.weight)
    if len(far := farthest([ruler], batch)):
        leverage[far] = novelty(chunk.take(far), metric(Chunk(term, without(batch, far))))
    strength = np.clip(5 * width / chunk.count, *PRIOR_ROWS) * _easing(chunk, x)
    if getattr(term.loss, "explosive", False) and np.any(chunk.tilt):
        # At its best, the curvature of weight·exp(z) is the tilt, which can be far below the weight.
        strength *= min(np.mean(np.abs(chunk.tilt)) / (np.mean(chunk.weight) or 1.0), 1)
    return metric(chunk, strength * np.minimum(leverage, 1))


def _easing(chunk: Chunk, x: Array) -> float:
    """Large scores pay no more than moderate ones."""
    squares = float(np.mean(chunk.moves(chunk.term.theta(x)[None]) ** 2))
    return MODERATE**2 / max(squares, MODERATE**2)
