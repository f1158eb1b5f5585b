"""The published method and its rivals. Each turns a noisy gradient y into the next point v.

A step's size comes from the user's `cap`, or else from a learnt matrix H.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse as sp

from cvx_sa.algorithms.approximation.barrier import Barrier
from cvx_sa.algorithms.approximation.region import bounds_as_rows, interior_point, project
from cvx_sa.arrays import Array
from cvx_sa.ipm.program import Program

SIGMA, LEAST_MU, BOUNDARY_FRACTION = 0.5, 1e-9, 0.995  # of the published experiments
NEWTON_STEPS = 6
ALPHA = 100.0  # of the smooth absolute value


class InteriorPoint:
    """The step of Carbonetto, Schmidt and de Freitas. On β± >= 0 it is their L1 delta rule."""

    splits = True
    hold = 1e-6  # how firmly H holds an unknown that no gradient touches: it should follow the constraints
    STATE = ("barrier", "model", "mu")

    def __init__(self, program: Program, guess: Array):
        self.barrier = Barrier(program, interior_point(program, guess))
        if not self.barrier.is_interior:
            raise NotImplementedError(
                "robbins-monro stays strictly inside the inequality constraints, and these leave no room."
                " Write those that can only hold with equality as equalities."
            )
        self.barrier.reset(1.0)
        self.model, self.mu = np.zeros(program.size), 0.0

    @property
    def v(self) -> Array:
        return self.barrier.v

    def capped(self, y: Array, cap: float) -> None:
        self.mu = max(SIGMA * self.barrier.mu, LEAST_MU)
        self.barrier.step(y, np.ones(len(y)), self.mu, cap, BOUNDARY_FRACTION)

    def adaptive(self, y: Array, k: int, H: Array, noise: float) -> None:
        """Cap the new gradient's share of a running mean, instead of the step.

        Away from the boundaries that is the same step, −H⁻¹y. But the multipliers then see the mean
        gradient, so that one noisy gradient cannot lift the point off an active constraint.
        """
        barrier, share = self.barrier, 3 / (k + 2)
        if k == 1:
            barrier.reset(float(np.abs(y).max()) or 1.0)
        self.model, H = (1 - share) * self.model + share * y, share * H
        # One gradient moves the mean's minimum value by about share·noise/k: μ need not go far below that.
        most = share * noise / barrier.count
        least = max(0.01 * most / k, 1e-11 * barrier.largest_force)
        self.mu = max(SIGMA * barrier.mu, least)
        for _ in range(NEWTON_STEPS):
            before = barrier.v
            length = barrier.step(self.model, H, self.mu, 1.0, 0.9)
            move = barrier.v - before
            self.model = self.model + (H * move if H.ndim == 1 else H @ move)
            if length > 0.9:
                break
            if barrier.is_curved:  # a point too near a curved boundary cannot slide along it
                self.mu = max(self.mu, min(4 * self.mu, most))


class ProjectedGradient:
    """A gradient step on β±, then the nearest feasible point. The other rivals vary its parts."""

    splits = True
    STATE: tuple[str, ...] = ("v",)
    hold, mu = InteriorPoint.hold, 0.0

    def __init__(self, program: Program, guess: Array):
        self.program, self.v = program, project(program, guess)

    def capped(self, y: Array, cap: float) -> None:
        self._descend(y, cap)

    def adaptive(self, y: Array, k: int, H: Array, noise: float) -> None:
        self._descend(y, 1 / H)

    def _descend(self, y: Array, steps: Array | float) -> None:
        self.v = project(self.program, self.v - steps * y, 1 / steps)

    @staticmethod
    def sign(v: Array) -> Array:
        """What stands for the derivative of |v|."""
        return np.sign(v)


class Subgradient(ProjectedGradient):
    splits = False


class Smoothed(Subgradient):
    @staticmethod
    def sign(v: Array) -> Array:
        return np.tanh(ALPHA * v / 2)


class AugmentedLagrangian(ProjectedGradient):
    """Wang and Spall's method: a gradient step on the augmented Lagrangian, and a multiplier update."""

    hold = 1.0  # here the constraints act only through the gradient step
    STATE = ("v", "multipliers")

    def __init__(self, program: Program, guess: Array):
        super().__init__(program, guess)
        self.rows = rows = bounds_as_rows(program)
        self._magnitudes, self.multipliers = abs(rows.G), np.zeros(len(rows.h))

    def capped(self, y: Array, cap: float) -> None:
        self._penalised(y, cap, 50 * cap**0.1)  # the paper's 50 / (k₀ + k)^0.1

    def adaptive(self, y: Array, k: int, H: Array, noise: float) -> None:
        """The largest penalty under which the step is stable."""
        stiffness = (self._magnitudes.T @ self._magnitudes.sum(axis=1) / H).max()
        self._penalised(y, 1 / H, 1 / (stiffness or 1.0))

    def _penalised(self, y: Array, steps: Array | float, penalty: float) -> None:
        trial = self.multipliers + penalty * (self.rows.G @ self.v - self.rows.h)
        self.multipliers = trial + self._nearest_slack(-trial)  # Moreau: the projection on the dual cones
        self.v = self.v - steps * (y + self.multipliers @ self.rows.G)

    def _nearest_slack(self, s: Array) -> Array:
        cones = self.rows.cones
        linear = cones.zero + cones.nonneg
        curved = s[linear:]
        if size := len(curved):
            zeros, free = np.zeros(size), np.full(size, np.inf)
            G, alone = -sp.eye_array(size, format="csr"), replace(cones, zero=0, nonneg=0)
            curved = project(Program(G, zeros, 0.0, zeros, zeros, -free, free, G, zeros, alone), curved)
        return np.concatenate([np.zeros(cones.zero), np.maximum(s[cones.zero : linear], 0), curved])


METHODS: dict[str, Any] = {
    "auto": InteriorPoint,
    "robbins-monro": InteriorPoint,
    "projected-gradient": ProjectedGradient,
    "subgradient": Subgradient,
    "smoothed": Smoothed,
    "augmented-lagrangian": AugmentedLagrangian,
}
