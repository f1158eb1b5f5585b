"""The losses from which every piecewise-linear function of a row is built."""

from dataclasses import dataclass

import numpy as np

from cvx_sa.arrays import Array
from cvx_sa.losses.base import KinkedLoss, Loss


@dataclass(frozen=True)
class Linear(Loss):
    """z."""

    def value(self, z: Array) -> Array:
        return z

    def slope(self, z: Array) -> Array:
        return np.ones_like(z)


@dataclass(frozen=True)
class Hinge(KinkedLoss):
    """max(z, 0). With a term's tilt it is the absolute value and the pinball loss too."""

    least_is_zero = True

    def value(self, z: Array) -> Array:
        return np.maximum(z, 0.0)

    def slope(self, z: Array) -> Array:
        return (z > 0).astype(float)

    def distance(self, z: Array) -> Array:
        return np.abs(z)


@dataclass(frozen=True)
class Nonpositive(KinkedLoss):
    """The constraint z <= 0 on each row. It adds nothing to the objective."""

    least_is_zero = True

    def value(self, z: Array) -> Array:
        return np.zeros_like(z)

    def slope(self, z: Array) -> Array:
        return np.zeros_like(z)

    def distance(self, z: Array) -> Array:
        """Negative where the row is violated."""
        return -z

    def recession(self, move: Array) -> Array:
        return np.where(move > 0, np.inf, 0.0)


@dataclass(frozen=True)
class Maximum(KinkedLoss):
    """The largest of a row's scores."""

    multiscore = True

    def value(self, z: Array) -> Array:
        return z.max(axis=0)

    def slope(self, z: Array) -> Array:
        return (np.arange(len(z))[:, None] == z.argmax(axis=0)).astype(float)

    def distance(self, z: Array) -> Array:
        second, first = np.partition(z, -2, axis=0)[-2:]
        return first - second

    def normal(self, z: Array) -> Array:
        """The gradient, in the scores, of the second largest less the largest."""
        order, places = np.argsort(-z, axis=0, kind="stable"), np.arange(len(z))[:, None]
        return (places == order[1]).astype(float) - (places == order[0])
