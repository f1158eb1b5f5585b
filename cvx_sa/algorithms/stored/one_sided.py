"""The coefficients of categories that have a single label, or no events: they can only gain by growing.

Newton's method would walk down each one's exponential tail by 1 a step. Instead they are pinned so far down
that their rows vanish, and the other unknowns converge as if the model had a minimiser.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import numpy as np

from cvx_sa.algorithms.stored.centre import Centre, Prices
from cvx_sa.algorithms.stored.fold import Summary
from cvx_sa.algorithms.stored.stages import spaced
from cvx_sa.arrays import Array
from cvx_sa.chunk import Chunk
from cvx_sa.ipm.program import Program
from cvx_sa.losses.base import SmoothLoss
from cvx_sa.losses.exponential import Exponential
from cvx_sa.losses.logistic import Logistic
from cvx_sa.model import Model, Term
from cvx_sa.rows.columns import Batch
from cvx_sa.rows.stored import Cache, Rows
from cvx_sa.rows.threads import Workers

FAR = 40  # the move of their rows' scores
GLIMPSE = 64  # rows
ROUNDING = 1e-11
NEGLIGIBLE = 1e-12  # of a term


@dataclass
class OneSided:
    far: Array  # their values, and 0 for the other unknowns
    bounds: set[int | None]  # of the terms that hold their rows
    is_pinned: bool = True  # whether all still are

    def pinned(self, small: Program) -> Program:
        values, held = np.clip(self.far, small.lower, small.upper), self.far != 0
        lower, upper = (np.where(held, values, bounds) for bounds in (small.lower, small.upper))
        return replace(small, lower=lower, upper=upper)

    def check(self, term: Term, summary: Summary) -> None:
        """Lets a term's go if their rows have not vanished. What is left of a tail is its slope."""
        left = np.abs(term.pull_back(summary.gradient) * self.far[term.columns]) / FAR
        if left.sum() > NEGLIGIBLE * summary.magnitude:
            self.far[term.columns[left > 0]], self.is_pinned = 0.0, False

    def is_endless(self, centre: Centre, prices: Prices, worthless: float) -> bool:
        """Whether the objective gains by them, which it does not through a limit with room to spare."""
        return any(j is None or prices.sums[j] * centre.scales[j] > worthless for j in self.bounds)


def one_sided(model: Model, levels: Iterable[Callable[[Rows], Rows]], workers: Workers) -> OneSided | None:
    """Each level gives more rows, until no unknown is suspect.

    Signed by the way in which their rows fall, a column's nonzero entries must all be equal. That is the
    case of equality in the Cauchy-Schwarz inequality.
    """
    small, is_suspect = model.small, _are_free(model)
    for level in [lambda rows: Rows(rows.take(spaced(rows, GLIMPSE))), *levels]:
        if not (terms := [term for term in model.terms if is_suspect[term.columns].any()]):
            return None
        moments = [_moments(term, level(cast(Rows, term.rows)), workers) for term in terms]
        with np.errstate(all="ignore"):  # bad data is named by the first fold that meets it
            counts, sums, squares = np.sum(moments, axis=0)
            units = sums / squares
            is_suspect &= (counts == 0) | (np.abs(units * sums / counts - 1) <= ROUNDING)
    is_suspect &= (counts > 0) & np.isinf(np.where(units > 0, small.upper, small.lower))
    bounds = {term.bound for term, own in zip(terms, moments, strict=True) if own[0, is_suspect].any()}
    return OneSided(np.where(is_suspect, FAR * units, 0.0), bounds) if bounds else None


def _are_free(model: Model) -> Array:
    """Whether nothing but bounds and losses with an exponential tail depends on each unknown."""
    small = model.small
    is_free = (small.P.diagonal() == 0) & (small.l1 == 0) & (small.q == 0) & (abs(small.G).sum(axis=0) == 0)
    for term in model.terms:
        is_free[term.columns] &= isinstance(term.loss, Logistic | Exponential)
    is_free[[term.bound for term in model.terms if term.bound is not None]] = False
    return is_free


def _moments(term: Term, rows: Rows, workers: Workers) -> Array:
    """Of each unknown's nonzero entries, the sums of the powers 0, 1 and 2."""
    matrix, in_theta = term.coefficients, rows.reduce(partial(_fold, term.detached), workers, Cache(share=8))
    each = np.repeat(in_theta, np.diff(matrix.indptr), axis=1) * matrix.data ** np.arange(3)[:, None]
    return np.array([np.bincount(matrix.indices, entries, matrix.shape[1]) for entries in each])


def _fold(term: Term, batch: Batch, start: int) -> Array:
    chunk = Chunk(term, batch)
    matters = np.broadcast_to(1.0 * ((chunk.weight > 0) | (chunk.tilt != 0)), chunk.count)
    # A row falls for ever towards the end where its loss's slope only just balances its tilt.
    slopes, ends = chunk.balancing_slopes(), cast(SmoothLoss, term.loss).end_slopes
    left, right = ((np.abs(slopes - end) <= ROUNDING * slopes) & (chunk.weight > 0) for end in ends)
    counts = chunk.mapped(lambda entries: 1.0 * (entries != 0)).adjoint(matters)
    squares = chunk.mapped(lambda entries: entries**2).adjoint(matters)
    return np.array([counts, chunk.adjoint(matters * right - matters * left), squares])
