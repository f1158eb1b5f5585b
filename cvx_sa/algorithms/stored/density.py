"""The curvature of a hinge or a maximum at a distance: the density of rows at its kink.

Far from the optimum so many rows cross the kink that their sum is nearly a quadratic. Newton steps on it
cost far less than live rows, and they end once few enough rows cross to keep them all live.
"""

from dataclasses import dataclass
from typing import cast

import numpy as np

from cvx_sa.algorithms.stored.live import TIE, Candidates
from cvx_sa.arrays import Array
from cvx_sa.chunk import Chunk
from cvx_sa.losses.base import Curvature
from cvx_sa.losses.piecewise_linear import Hinge, Maximum
from cvx_sa.model import Term
from cvx_sa.rows.columns import Batch
from cvx_sa.rows.stored import Cache, Rows, Sums
from cvx_sa.rows.threads import Workers

MOST_TIES = 0.3  # of the band; with more, the data is too discrete to have a density
FEWEST_PER_UNKNOWN = 2  # rows on each side of the kink
HESSIAN_ERROR = 0.1


@dataclass(frozen=True)
class Density:
    hessian: Array
    crowding: float  # times a step's squared length in the Hessian: the square of the rows it takes across

    def has_served(self, step: Array, live_rows: int) -> bool:
        """Whether the error that this step leaves is small enough for live rows, or as small as it will get.

        Sizes are counts of the rows within a typical move of the kink, on one side. The error comes from
        the Hessian's, and from the noise in those rows' signs.
        """
        crossings = np.sqrt(self.crowding * abs(step @ self.hessian @ step))
        left = np.hypot(HESSIAN_ERROR * crossings, np.sqrt(len(step) * crossings))
        return bool(8 * left < live_rows or left > 0.6 * crossings)


def density(band: Candidates, term: Term, rows: Rows, spread: float, workers: Workers) -> Density | None:
    """From the rows nearest the kink. Each has a bandwidth in proportion to its reach, so that the few rows
    of a rare column all count, but seldom one wider than the scores' `spread`."""
    loss = cast(Hinge | Maximum, term.loss)
    sides = (np.sum(band.scores > 0), np.sum(band.scores < 0))
    minority = len(band.keys) // 2 if loss.multiscore else int(min(sides))
    if minority < FEWEST_PER_UNKNOWN * len(term.shift) or band.tied_share > MOST_TIES:
        return None
    # In a tail, a band wider than the tail itself would take in the far denser bulk.
    threshold = np.sort(band.keys)[min(3 * minority, len(band.keys)) - 1]
    if threshold <= TIE:
        return None
    near = band.below(np.nextafter(threshold, np.inf))
    widths = np.minimum(threshold * near.reaches, np.maximum(loss.distance(near.scores), spread))
    factor = cast(Rows, term.rows).count / rows.count

    def fold(batch: Batch, start: int) -> Sums:
        chunk = Chunk(term, batch)
        weight = factor * np.broadcast_to(chunk.weight, chunk.count)
        own = slice(start, start + chunk.count)
        curvature = weight / (2 * widths[own])
        if isinstance(loss, Maximum):
            gram = chunk.gram(Curvature(None, loss.normal(near.scores[:, own]), 1.0), curvature)
        else:
            gram = chunk.gram(curvature)
        return Sums((gram, curvature.sum(), weight.mean() * chunk.count / len(widths)))

    hessian, total, mean_weight = rows.sample(near.indices).reduce(fold, workers, Cache(share=4))
    return Density(hessian, float(total / mean_weight**2))
