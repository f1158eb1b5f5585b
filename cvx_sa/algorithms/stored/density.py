"""A hinge's curvature at a distance: the density of rows at its kink.

Far from the optimum so many rows cross the kink that their sum is nearly a quadratic. Newton steps on it
cost far less than live rows, and they end once few enough rows cross to keep them all live.
"""

from dataclasses import dataclass

import numpy as np

from cvx_sa.algorithms.stored.live import TIE, Candidates
from cvx_sa.arrays import Array
from cvx_sa.chunk import Chunk

MOST_TIES = 0.3  # of the band; with more, the data is too discrete to have a density
FEWEST_PER_UNKNOWN = 2  # rows on each side of the kink
HESSIAN_ERROR = 0.1


@dataclass(frozen=True)
class Density:
    hessian: Array
    crowding: (
        float  # times a step's squared length in the Hessian, the square of the rows that it takes across
    )

    def has_served(self, step: Array, live_rows: int) -> bool:
        """Whether the error that this step leaves is small enough for live rows, or as small as it will get.

        Sizes are counts of the rows within a typical move of the kink, on one side. The error comes from
        the Hessian's, and from the noise in those rows' signs.
        """
        crossings = np.sqrt(self.crowding * abs(step @ self.hessian @ step))
        left = np.hypot(HESSIAN_ERROR * crossings, np.sqrt(len(step) * crossings))
        return bool(8 * left < live_rows or left > 0.6 * crossings)


def density(band: Candidates, chunk: Chunk, spread: float, factor: float) -> Density | None:
    """From the rows nearest the kink. Each has a bandwidth in proportion to its reach, so that the few rows
    of a rare column all count, but seldom one wider than the scores' `spread`."""
    minority = min(int(np.sum(band.scores > 0)), int(np.sum(band.scores < 0)))
    if minority < FEWEST_PER_UNKNOWN * len(chunk.term.shift) or np.mean(band.keys <= TIE) > MOST_TIES:
        return None
    # In a tail, a band wider than the tail itself would take in the far denser bulk.
    threshold = np.sort(band.keys)[min(3 * minority, len(band.keys)) - 1]
    if threshold <= TIE:
        return None
    weight = factor * np.broadcast_to(chunk.weight, chunk.count)
    widths = np.minimum(threshold * band.reaches, np.maximum(np.abs(band.scores), spread))
    curvature = (band.keys <= threshold) * weight / (2 * widths)
    return Density(chunk.gram(curvature), float(curvature.sum() / weight.mean() ** 2))
