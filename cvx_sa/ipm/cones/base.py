"""What the interior-point method asks of a family of cones."""

from abc import ABC, abstractmethod

import numpy as np

from cvx_sa.arrays import Array


class Cone(ABC):
    """Many cones of one kind, laid end to end.

    At an interior pair (s, z) the scaling H = WᵀW has Hz = s, and complementarity is linearised as
    ds + H dz = −target.
    """

    sizes: Array  # rows of each cone
    degree: int
    unit: Array  # s = z = unit is on the central path at μ = 1
    lifted = 0  # extra unknowns that keep H sparse

    @abstractmethod
    def excess(self, s: Array) -> Array:
        """For each cone, a bound on the distance from s to it, which is zero inside."""

    @abstractmethod
    def update(self, s: Array, z: Array) -> None:
        """Move the scaling to this pair."""

    @abstractmethod
    def hessian(self, v: Array) -> Array:
        """H v."""

    @abstractmethod
    def whiten(self, v: Array) -> Array:
        """W⁻ᵀ v, for a vector or for each row of a matrix."""

    @abstractmethod
    def unwhiten(self, v: Array) -> Array:
        """W⁻¹ v."""

    @abstractmethod
    def target(self, mu: float, ds: Array, dz: Array) -> Array:
        """The target that aims at the central point for μ, corrected for the predictor (ds, dz)."""

    @abstractmethod
    def max_step(self, ds: Array, dz: Array) -> float:
        """The step, at most 1, that reaches the boundary."""

    @abstractmethod
    def pattern(self) -> tuple[Array, Array]:
        """Rows and columns of the upper triangle of H, with the extra unknowns last."""

    @abstractmethod
    def entries(self) -> Array:
        """The values that go with `pattern`."""

    def is_central(self, s: Array, z: Array, mu: float) -> bool:
        """Whether the scaling would be good at this pair. Symmetric cones have a good one everywhere."""
        return True


def block_pattern(count: int, size: int) -> tuple[Array, Array]:
    """The upper triangles of `count` dense blocks along a diagonal."""
    rows, columns = np.triu_indices(size)
    starts = size * np.arange(count)[:, None]
    return (starts + rows).ravel(), (starts + columns).ravel()
