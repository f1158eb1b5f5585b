"""What a loss is: a convex function of one row's score, or of its few scores.

A loss of one score gets an array of shape (rows,), and a loss of several gets (scores, rows).
"""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

import numpy as np

from cvx_sa.arrays import Array


class Curvature(NamedTuple):
    """Each row's Hessian in its several scores: diag(diagonal) + sign · vector vectorᵀ."""

    diagonal: Array | None
    vector: Array
    sign: float

    def take(self, rows: Array | slice) -> "Curvature":
        diagonal = None if self.diagonal is None else self.diagonal[:, rows]
        return self._replace(diagonal=diagonal, vector=self.vector[:, rows])

    def own(self) -> Array:
        """The second derivative in each score alone."""
        return np.maximum((0.0 if self.diagonal is None else self.diagonal) + self.sign * self.vector**2, 0.0)

    def along(self, moves: Array) -> Array:
        """Each row's curvature along moves of shape (directions, scores, rows), summed over directions."""
        total = self.sign * (np.einsum("dkn,kn->dn", moves, self.vector) ** 2).sum(axis=0)
        if self.diagonal is not None:
            total += np.einsum("kn,kn->n", np.einsum("dkn,dkn->kn", moves, moves), self.diagonal)
        return np.abs(total)


class Loss(ABC):
    """Losses are frozen dataclasses, so that equal losses of one score can be merged."""

    #: Class names of the elementwise CVXPY atoms that this loss stands for.
    atoms: ClassVar[tuple[str, ...]] = ()
    #: Whether it takes several scores a row.
    multiscore: ClassVar[bool] = False
    #: Whether it has a minimum, and that is zero.
    least_is_zero: ClassVar[bool] = False

    @classmethod
    def from_atom(cls, atom: Any) -> "Loss | None":
        """The loss equal to a convex atom, or to minus a concave one. None if this class does not fit."""
        return cls()

    @property
    def name(self) -> str:
        return type(self).__name__

    @abstractmethod
    def value(self, z: Array) -> Array: ...

    @abstractmethod
    def slope(self, z: Array) -> Array:
        """The derivative in each score; at a kink, a subgradient."""

    def value_and_slope(self, z: Array) -> tuple[Array, Array]:
        return self.value(z), self.slope(z)

    def tilted_value(self, z: Array, values: Array, weight: Array | float, tilt: Array | float) -> Array:
        """Each row's share of a term, from this loss's values."""
        total = weight * values
        total += (tilt * z).sum(axis=0) if z.ndim == 2 else tilt * z
        return total

    def tilted(self, slopes: Array, weight: Array | float, tilt: Array | float) -> Array:
        """A term's derivatives in the scores, from this loss's."""
        return weight * slopes + tilt

    def recession(self, move: Array) -> Array:
        """The loss's rate of growth far along a move of the scores. This suits a homogeneous loss."""
        return self.value(move)


class SmoothLoss(Loss):
    """A loss with a continuous slope, which a quadratic summarises near a point."""

    #: The loss's slope far to the left and far to the right. An infinite one bars that direction.
    end_slopes: tuple[float, float] = (-np.inf, np.inf)
    #: Whether it is defined for positive scores only.
    positive_domain: bool = False
    #: Whether it grows exponentially to the right.
    explosive: bool = False
    #: Whether it flattens out for ever without reaching its tangent, so that a minimiser may not exist.
    asymptotic: bool = False

    @abstractmethod
    def curvature(self, z: Array) -> Any:
        """The second derivative, or a `Curvature` for several scores."""

    def chord(self, z: Array, slope: Array | float) -> Any:
        """A curvature with which no row's Newton step goes far past where the loss has that slope."""
        return self.curvature(z)

    def recession(self, move: Array) -> Array:
        left, right = self.end_slopes
        return np.where(move < 0, left, np.where(move > 0, right, 0.0)) * move

    def strain(self, z: Array, move: Array) -> Array:
        """For an asymptotic loss, about the logarithm of the factor by which a move changes the curvature."""
        return np.abs(move / z if self.positive_domain else move)


class FusedLoss(SmoothLoss):
    """A smooth loss whose value and slope share their work, and so are written once, together."""

    def value(self, z: Array) -> Array:
        return self.value_and_slope(z)[0]

    def slope(self, z: Array) -> Array:
        return self.value_and_slope(z)[1]

    @abstractmethod
    def value_and_slope(self, z: Array) -> tuple[Array, Array]: ...


class KinkedLoss(Loss):
    """A loss with a kink. Rows near it stay live in the Newton system."""

    @abstractmethod
    def distance(self, z: Array) -> Array:
        """How far each row's scores are from the kink."""
