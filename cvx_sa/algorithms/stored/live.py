"""The choice of live rows, by priority sampling.

Each row draws the key u^(1/γ)·distance, with u uniform and the distance from the kink measured in units of
the row's reach, which is how far a step can move it. The rows below a threshold τ go live, so a row does with
probability min(1, τ / distance)^γ: surely if it is near, and otherwise as a weighted stand-in for others.
"""

from dataclasses import dataclass, replace

import numpy as np

from cvx_sa.arrays import Array

TIE = 1e-100  # the distance given to a row that is on its kink


@dataclass(frozen=True)
class Candidates:
    """The rows with the smallest keys. Adding keeps the smallest of both."""

    places: int
    tie_places: int  # more places, for rows on the kink
    threshold: float
    keys: Array
    indices: Array
    reaches: Array
    scores: Array  # rows last; carried along so that a row on its kink keeps the side that the fold saw

    @property
    def is_crowded(self) -> bool:
        """Whether some rows on the kink are left out."""
        return 0 < self.threshold <= TIE

    @property
    def tied_share(self) -> float:
        return int(np.count_nonzero(self.keys <= TIE)) / max(len(self.keys), 1)

    def __add__(self, other: "Candidates") -> "Candidates":
        if other.threshold < self.threshold:
            self = self.below(other.threshold)
        else:
            other = other.below(self.threshold)
        joined = replace(
            self,
            keys=np.concatenate([self.keys, other.keys]),
            indices=np.concatenate([self.indices, other.indices]),
            reaches=np.concatenate([self.reaches, other.reaches]),
            scores=np.concatenate([self.scores, other.scores], axis=-1),
        )
        return joined.trimmed()

    def trimmed(self) -> "Candidates":
        if len(self.keys) <= self.places:
            return self
        room = self.places + min(int(np.count_nonzero(np.abs(self.keys) <= TIE)), self.tie_places)
        return self if len(self.keys) <= room else self.below(float(np.partition(self.keys, room)[room]))

    def below(self, threshold: float) -> "Candidates":
        keep = np.flatnonzero(self.keys < threshold if threshold > 0 else self.keys <= threshold)
        return Candidates(
            self.places,
            self.tie_places,
            threshold,
            self.keys[keep],
            self.indices[keep],
            self.reaches[keep],
            self.scores[..., keep],
        )
