"""How a stream's rows are folded while the point stands still."""

from dataclasses import replace
from functools import reduce
from operator import or_
from typing import Any

import numpy as np

from cvx_sa.algorithms.leverage import leverage_sketch
from cvx_sa.algorithms.streaming.far import Ruler, farthest, taken
from cvx_sa.algorithms.streaming.softening import (
    band_width,
    crowded_weight,
    has_domain,
    nearness,
    sharpened,
    softened,
)
from cvx_sa.algorithms.streaming.tally import Glance, Tally, fold
from cvx_sa.arrays import Array, dense
from cvx_sa.chunk import Chunk
from cvx_sa.model import Term
from cvx_sa.rows.columns import Batch, row_count

SKETCH = 3  # directions; with θ, one product of four columns reads a batch
#: While a stream doubles, its matrices see this many rows for each unknown, and at least the second number.
MATRIX_ROWS = (100, 4000)


class Stage:
    def __init__(
        self, terms: tuple[Term, ...], x: Array, before: Array, witness: Batch, gram: Array, count: int
    ):
        """The last step led from `before` to x. `gram` is the metric of all `count` rows so far."""
        self.terms, self.spans, self.x, self.before = terms, _spans(terms), x, before
        self.gram, self.count = gram, count
        self.theta = np.concatenate([term.theta(x) for term in terms])
        self.share = max(MATRIX_ROWS[0] * len(self.theta), MATRIX_ROWS[1]) / count
        self.widths, self.crowds, self.soft, self.directions, self.rulers = [], [], [], [], []
        self.sharp: dict[int, Term] = {}  # by position, the terms whose bend a sample of rows gives
        self.mean_nearness: dict[int, float] = {}  # of their rows to the kink
        rng = np.random.default_rng(count)
        for k, (term, span) in enumerate(zip(terms, self.spans, strict=True)):
            chunk = Chunk(term, witness)
            z = chunk.scores(self.theta[span])
            move = z - chunk.scores(term.theta(before))
            error = np.sqrt(min(len(term.shift) / count, 1))
            width = band_width(term.loss, z, move, error)
            self.widths.append(width)
            if kinked := sharpened(term, z, width):
                self.sharp[k] = kinked
                self.mean_nearness[k] = max(nearness(kinked.loss, z, width).mean(), error / 2)
            self.crowds.append(crowded_weight(term.loss, z, chunk.weight, width))
            loss: Any = softened(term.loss, width)
            self.soft.append(replace(term, loss=loss))
            sketch = leverage_sketch(gram[span, span], term.scores, rng)
            sketch = sketch[:SKETCH] * np.sqrt(len(sketch) / len(sketch[:SKETCH]))
            self.directions.append(np.vstack([self.theta[span], sketch]))
            usual = np.median(loss.curvature(z)) if has_domain(term.loss) else None
            self.rulers.append(Ruler(self.soft[k], gram[span, span], count, self.theta[span], usual))

    def sift(
        self, batch: Batch, glances: list[Glance], room: int, rng: np.random.Generator
    ) -> tuple[Tally, Array]:
        """The tally of the batch less its far rows, or the farthest `room` of them; and their indices."""
        with np.errstate(all="ignore"):
            pairs = zip(glances, self.rulers, strict=True)
            tests = (own.leverage * ruler.steepness(own.z) > ruler.limit / 2 for own, ruler in pairs)
            suspects = np.flatnonzero(reduce(or_, tests))
            far = suspects[farthest(self.rulers, taken(batch, suspects), room)]
            tally = fold(glances, far, self.count, max(self.share * row_count(batch), 64), rng)
        if len(far):  # one that overflows is refused now, and does not spoil each later step
            self.fold(taken(batch, far))
        return self._finite(tally), far

    def fold(self, batch: Batch) -> Tally:
        """The tally of a few rows, with nothing sampled or left out."""
        with np.errstate(all="ignore"):
            tally = fold(self.glances(batch), np.arange(0), self.count, np.inf, np.random.default_rng(0))
        return self._finite(tally)

    def parts(self, batch: Batch) -> Array:
        """Each row's part in a tally's values and gradient, joined."""
        glances = self.glances(batch)
        values, slopes = zip(*(glance.chunk.losses(glance.z) for glance in glances), strict=True)
        gradients = (dense(glance.chunk.jacobian(own)) for glance, own in zip(glances, slopes, strict=True))
        return np.column_stack([*values, *gradients])

    def glances(self, batch: Batch) -> list[Glance]:
        with np.errstate(all="ignore"):
            return [Glance(term, batch, own) for term, own in zip(self.soft, self.directions, strict=True)]

    def _finite(self, tally: Tally) -> Tally:
        with np.errstate(all="ignore"):
            finite = np.isfinite(tally.value.sum() + tally.moments.sum() + tally.curvature.sum())
        if not finite:
            names = " or ".join(term.loss.name for term in self.terms)
            raise ValueError(f"The {names} loss is not finite on some rows of the stream: look for outliers.")
        return tally


def _spans(terms: tuple[Term, ...]) -> list[slice]:
    """Where each term's θ lies when they are joined."""
    ends = np.cumsum([len(term.shift) for term in terms])
    return [slice(end - len(term.shift), end) for term, end in zip(terms, ends, strict=True)]
