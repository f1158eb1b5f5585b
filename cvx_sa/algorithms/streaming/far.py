"""Far rows, such as outliers, rare categories and rows near the end of a domain, which are held as they are.

Where a few rows decide a direction, their curvature holds only over a tiny move and their noise is not
normal. A quadratic of them would pin the point, and hide its gap.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, cast

import numpy as np

from cvx_sa.algorithms.leverage import leverage_axes, leverages, unit_axes
from cvx_sa.algorithms.streaming.tally import metric
from cvx_sa.arrays import Array
from cvx_sa.chunk import Chunk
from cvx_sa.losses.base import SmoothLoss
from cvx_sa.model import Term
from cvx_sa.rows.columns import COUNTS, Batch, Field, row_count
from cvx_sa.rows.stored import Rows

FEW = 1024  # a direction that rests on more rows than this is folded, and no more are held after a step
ROOM = 4 * FEW  # between steps
DOMINANCE = 1.5  # the factor by which they must raise the metric there
STEEP = 4  # or by which their own curvature must exceed the usual
PRIOR_ROWS = 0.1  # in each direction that only held rows explore


@dataclass(frozen=True)
class Ruler:
    """Measures one term's rows against `gram`, the metric of `count` rows."""

    term: Term
    gram: Array
    count: int
    theta: Any = None
    usual: float | None = None  # a row's curvature at θ, if the loss has a domain

    @property
    def limit(self) -> float:
        """The leverage beyond which a row is far. Normal rows never reach the second figure."""
        return max(1 / FEW, (4 * len(self.gram) + 50) / self.count)

    def leverage(self, batch: Batch) -> Array:
        chunk = Chunk(self.term, batch)
        return leverages(chunk.moves(self._axes), chunk.weight)

    def steepness(self, z: Array) -> Array | float:
        """The factor by which nearness to the end of the domain raises a row's share of the curvature."""
        loss = cast(SmoothLoss, self.term.loss)
        return 1.0 if self.usual is None else np.maximum(loss.curvature(z) / self.usual, 1)

    def steepness_of(self, batch: Batch) -> Array | float:
        return 1.0 if self.usual is None else self.steepness(Chunk(self.term, batch).scores(self.theta))

    @cached_property
    def _axes(self) -> Array:
        return leverage_axes(self.gram)


def farthest(rulers: Sequence[Ruler], batch: Batch, most: int = FEW) -> Array:
    """The indices of the far rows, or of the farthest `most` of them."""
    if not batch or not most:
        return np.arange(0)
    distance = np.max(
        [ruler.leverage(batch) * ruler.steepness_of(batch) / ruler.limit for ruler in rulers], axis=0
    )
    rows = np.argsort(-distance, kind="stable")[:most]
    return np.sort(rows[distance[rows] > 1])


def dominant(rulers: Sequence[Ruler], folded: Sequence[Array], held: Batch) -> Array:
    """The indices of the held rows that are still far, and are steep or outweigh the folded rows."""
    rows = farthest(rulers, held)
    if not (far := taken(held, rows)):
        return rows
    pairs = zip(rulers, folded, strict=True)
    tests = [
        (replace(ruler, gram=gram).leverage(far) > DOMINANCE * ruler.leverage(far))
        | (ruler.steepness_of(far) > STEEP)
        for ruler, gram in pairs
    ]
    return rows[np.any(tests, axis=0)]


def taken(batch: Batch, rows: Array) -> Batch:
    """A copy of these rows. Without any, it has no arrays."""
    return {key: array[rows] for key, array in batch.items()} if len(rows) else {}


def without(batch: Batch, rows: Array) -> Batch:
    return batch and taken(batch, np.delete(np.arange(row_count(batch)), rows))


def uncounted(batch: Batch) -> Batch:
    return {key: array for key, array in batch.items() if key != COUNTS.key}


def novelty(far: Chunk, others: Array) -> Array:
    """Each far row's leverage in the directions that the metric of the other rows leaves free.

    Only there is a prior safe. On an outlier, even a slight one would outweigh all the other rows.
    """
    scale, sizes, axes = unit_axes(others, metric(far).diagonal())
    free = axes[:, sizes < 1e-13 * len(sizes)].T / scale
    if not len(free):
        return np.zeros(far.count)
    moves = (far.moves(free) * np.sqrt(far.weight)).reshape(len(free), -1)
    shares = moves * np.linalg.solve(moves @ moves.T + 1e-10 * np.eye(len(free)), moves)
    return np.maximum(shares.reshape(-1, far.count).sum(axis=0), 0)


class Held:
    """One term on rows that are kept, as their part of the mean over `count` rows.

    Where a method takes `times`, that is how often each row counts.
    """

    def __init__(
        self, term: Term, rows: Batch, count: float, prior: Array | float = 0.0, slope: Array | float = 0.0
    ):
        """`prior` rows are added to each, whose loss is least where it has this `slope`."""
        self.term, self.rows, self.count, self.slope = term, uncounted(rows), count, slope
        self._chunk = Chunk(term, rows)
        self._prior = np.broadcast_to(prior * self._chunk.weight, self._chunk.count)

    def value(self, x: Array, times: Array | float) -> float:
        values, _ = self._chunk.losses(self._chunk.scores(self.term.theta(x)))
        return float(np.sum(times * values)) / self.count

    def stored(self, times: Array | float) -> Term:
        weight = times * self._chunk.weight + self._prior
        tilt = times * self._chunk.tilt - np.multiply.outer(self.slope, self._prior)
        key = max(self.rows) + 1
        rows = Rows({**self.rows, key: weight / self.count, key + 1: tilt.T / self.count})
        return replace(self.term, rows=rows, weight=Field(key), tilt=Field(key + 1))
