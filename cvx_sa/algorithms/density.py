"""A hinge's curvature at a distance: the density of rows at its kink.

Far from the optimum so many rows cross the kink that their sum is nearly a quadratic. Newton steps on it
cost far less than live rows, and they end once few enough rows cross to keep them all live.
"""

from dataclasses import dataclass

import numpy as np

from cvx_sa.algorithms.live import TIE, Candidates
from cvx_sa.arrays import Array
from cvx_sa.chunk import Chunk

MOST_TIES = 0.3  # of the band; with more, the data is too discrete to have a density
HESSIAN_ERROR = 0.1


@dataclass(frozen=True)
class Density:
    hessian: Array
    crowding: float  # times a step's squared length in the Hessian, the square of `crossings`

    def crossings(self, step: Array) -> float:
        """The number of rows within a typical move of the kink, on one side."""
        return float(np.sqrt(self.crowding * abs(step @ self.hessian @ step)))

    def crossings_after(self, step: Array) -> float:
        """The same for the error that the step leaves: the Hessian's, and the noise of those rows' signs."""
        crossings = self.crossings(step)
        return float(np.hypot(HESSIAN_ERROR * crossings, np.sqrt(len(step) * crossings)))


def density(band: Candidates, chunk: Chunk, typical_score: float, factor: float) -> Density | None:
    """From the rows nearest the kink. Each has a bandwidth in proportion to its reach, so that the few rows
    of a rare column all count."""
    if not TIE < band.threshold < np.inf or np.mean(band.keys <= TIE) > MOST_TIES:
        return None
    weight = factor * np.broadcast_to(chunk.weight, chunk.count)
    widths = np.minimum(band.threshold * band.reaches, np.maximum(np.abs(band.scores), typical_score))
    curvature = weight / (2 * widths)
    return Density(chunk.gram(curvature), float(curvature.sum() / weight.mean() ** 2))
