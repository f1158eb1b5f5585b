"""A weighted sample of the rows near a kink, which says how a sharp loss bends.

A quadratic takes the rows' density at the kink to hold over any move. At the edge of a cluster of rows it can
be a hundred times too stiff, and between clusters far too slack. Rows are right at any range. The tallies
still give the tangent, from all rows, so the sample's error is only a fraction of a move.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from cvx_sa.algorithms.streaming.far import taken, uncounted
from cvx_sa.algorithms.streaming.softening import nearness
from cvx_sa.algorithms.streaming.stage import Stage
from cvx_sa.algorithms.streaming.tally import Glance
from cvx_sa.arrays import Array
from cvx_sa.chunk import Chunk
from cvx_sa.model import Term
from cvx_sa.rows.columns import COUNTS, Batch, row_count
from cvx_sa.rows.reader import joined

ROWS = (100, 4096)  # at least so many for each coefficient, and in all
GROWTH = 3  # times √(rows·coefficients), which is about how many rows lie within their error of the kink
SLACK = 1.4  # the factor by which it outgrows its size before it is thinned
PIECES = 64  # more are joined
ENTRIES, MOST_ROWS = 2**22, 2**15
EVEN_ODDS = 20  # rows for each coefficient at which the sample and the quadratic are trusted alike
DAMPING = 0.04  # with many more, a little of the quadratic still keeps steps finite


def _size(stage: Stage) -> int:
    width = len(stage.theta)
    wanted = max(ROWS[0] * width, ROWS[1], int(GROWTH * math.sqrt(stage.count * width)))
    return min(wanted, ENTRIES // width, MOST_ROWS)


@dataclass(frozen=True)
class KinkSample:
    """A row stays with the chance of its importance over the bar, and then counts for those that left."""

    pieces: tuple[Batch, ...] = ()  # each with its COUNTS
    count: int = 0  # the rows that it was drawn from
    bar: float = 0.0

    @cached_property
    def rows(self) -> Batch:
        return joined(self.pieces)

    @property
    def size(self) -> int:
        return sum(map(row_count, self.pieces))

    def extended(
        self, stage: Stage, batch: Batch, glances: list[Glance], left_out: Array, rng: np.random.Generator
    ) -> "KinkSample":
        """With a draw from a batch, less some of its rows."""
        if not stage.sharp:
            return KinkSample()
        importance = _importance(stage, glances)
        importance[left_out] = 0
        drawn = _drawn({**batch, COUNTS.key: np.ones(len(importance))}, importance, self.bar, rng)
        count = self.count + len(importance) - len(left_out)
        pieces = self.pieces if len(self.pieces) < PIECES else (self.rows,)
        return KinkSample(pieces + drawn, count, self.bar)._thinned(stage, rng)

    def _thinned(self, stage: Stage, rng: np.random.Generator) -> "KinkSample":
        """To the size that the stage wants, once it is well over that."""
        size = _size(stage)
        if self.size <= SLACK * size:
            return self
        importance = _importance(stage, stage.glances(uncounted(self.rows))) * self.rows[COUNTS.key]
        # If the k most important rows are sure to stay, the others share the remaining places.
        bar = float(np.min(np.cumsum(np.sort(importance))[::-1][:size] / (size - np.arange(size))))
        return replace(self, pieces=_drawn(self.rows, importance, bar, rng), bar=bar)


def trusts(sample: KinkSample, stage: Stage, count: int) -> Array:
    """For each term, the part of its bend that the quadratic gives, once `count` rows are folded."""
    parts = np.ones(len(stage.terms))
    if sample.pieces:
        scarcity = (EVEN_ODDS * len(stage.theta) / _size(stage)) ** 2
        doubt = scarcity * max(scarcity, DAMPING)
        parts[list(stage.sharp)] -= sample.count / count / (1 + doubt)
    return parts


def tangents(stage: Stage, sharp: Mapping[int, Term], rows: Batch) -> Array:
    """What a tally's values and gradient give up, if these terms on these rows stand beside it."""
    values, gradient = np.zeros(len(stage.terms)), np.zeros(len(stage.theta))
    for k, term in sharp.items() if rows else ():
        chunk, span = Chunk(term, rows), stage.spans[k]
        z = chunk.scores(stage.theta[span])
        values[k] = chunk.losses(z)[0].sum()
        gradient[span] = chunk.adjoint(Chunk(stage.soft[k], rows).losses(z)[1])
    return np.concatenate([values, gradient])


def _importance(stage: Stage, glances: list[Glance]) -> Array:
    """Half is nearness to a kink. Half is even, for long moves and so that ties do not take every place."""
    total = np.zeros(glances[0].chunk.count)
    for k, term in stage.sharp.items():
        glance = glances[k]
        reach = np.sqrt(np.clip(glance.leverage * (stage.count / len(term.shift)), 1, stage.count))
        near = nearness(term.loss, glance.z, reach * stage.widths[k])
        total += (glance.chunk.weight > 0) * reach * (near + stage.mean_nearness[k])
    return total


def _drawn(batch: Batch, importance: Array, bar: float, rng: np.random.Generator) -> tuple[Batch, ...]:
    rows = np.flatnonzero(bar * rng.random(len(importance)) < importance)
    if not (drawn := taken(batch, rows)):
        return ()
    return ({**drawn, COUNTS.key: drawn[COUNTS.key] * np.maximum(bar / importance[rows], 1)},)
