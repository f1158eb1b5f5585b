from dataclasses import dataclass
from typing import Any

import numpy as np

from cvx_sa.arrays import Array
from cvx_sa.losses.base import KinkedLoss, Loss, SmoothLoss


@dataclass(frozen=True)
class Huber(SmoothLoss):
    """z² between two limits, continued by its tangents. Limits of 0 and ∞ give the squared hinge."""

    low: float
    high: float

    atoms = ("HuberAtom", "huber")
    least_is_zero = True

    @classmethod
    def from_atom(cls, atom: Any) -> Loss:
        limit = float(atom.M.value)
        return cls(-limit, limit)

    @property
    def end_slopes(self) -> tuple[float, float]:  # type: ignore[override]
        return 2 * self.low, 2 * self.high

    def value(self, z: Array) -> Array:
        inner = np.clip(z, self.low, self.high)
        return inner * (2 * z - inner)

    def slope(self, z: Array) -> Array:
        return 2 * np.clip(z, self.low, self.high)

    def curvature(self, z: Array) -> Array:
        return 2.0 * ((self.low <= z) & (z <= self.high))

    def chord(self, z: Array, slope: Array | float) -> Array:
        """That of the parabola which is least at 0, as in reweighted least squares."""
        return np.divide(self.slope(z), z, out=np.full(z.shape, 2.0), where=z != 0)

    def strain(self, z: Array, move: Array) -> Array:
        return np.abs(move) / (self.high - self.low)


@dataclass(frozen=True)
class SharpHuber(KinkedLoss):
    """A Huber loss whose quadratic zone holds so few rows that it acts as a kink."""

    huber: Huber

    def value(self, z: Array) -> Array:
        return self.huber.value(z)

    def slope(self, z: Array) -> Array:
        return self.huber.slope(z)

    def distance(self, z: Array) -> Array:
        return np.abs(z - np.clip(z, self.huber.low, self.huber.high))

    def recession(self, move: Array) -> Array:
        return self.huber.recession(move)
