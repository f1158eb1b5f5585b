"""Functions of the scores, all smooth: a kink or a constraint enters by its augmented Lagrangian."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from cvx_sa.algorithms.wide.design import Design
from cvx_sa.arrays import Array
from cvx_sa.chunk import Chunk
from cvx_sa.losses.base import Curvature

FEW_ROWS = 10
STIFFEST = 1e6  # times the first stiffness; beyond it, rounding in the scores spoils the multipliers


class Reading(NamedTuple):
    """A sum at some scores."""

    value: float  # of the true function
    merit: float  # of the smooth one that the Newton steps descend
    size: float  # of the numbers that make up the value
    slopes: Array
    slack: float = 0.0  # how far the value is above the linear lower bound that has these slopes


@dataclass
class SmoothSum:
    design: Design
    offset: Array
    chunk: Chunk  # has the weights and tilts

    def read(self, z: Array) -> Reading:
        values, slopes = self.chunk.losses(self._shaped(z))
        total = float(values.sum())
        return Reading(total, total, float(np.abs(values).sum()), np.atleast_2d(slopes))

    def curvature(self, z: Array) -> "Bend":
        curvature, weight = self.loss.curvature(self._shaped(z)), self.chunk.weight
        if not isinstance(curvature, Curvature):
            return Bend(self.design, (weight * curvature)[None])
        diagonal = np.zeros_like(z) if curvature.diagonal is None else weight * curvature.diagonal
        return Bend(self.design, diagonal, np.sqrt(weight) * curvature.vector, curvature.sign)

    @property
    def weight(self) -> Any:
        return self.chunk.weight

    def typical_curvature(self, z: Array) -> float:
        """A positive number for the loss near these scores. A secant stands in on a linear stretch."""
        if self.loss.asymptotic and not (self.loss.explosive or self.loss.positive_domain):
            return 0.25  # the most that a logistic loss has; its tails say nothing about the unknowns' units
        mean = self.curvature(z).diagonal.mean() / np.mean(self.weight)
        if mean > 0:
            return mean
        values, slopes = self.loss.value_and_slope(self._shaped(z))
        secant = np.sum(slopes**2) / np.abs(values).sum()
        return secant if secant > 0 else 1.0

    def recession(self, move: Array) -> Array:
        """Each row's rate of growth far along a move of the scores."""
        weight, tilted = self.chunk.weight, np.sum(self.chunk.tilt * move, axis=0)
        return np.where(weight > 0, weight * self.loss.recession(self._shaped(move)), 0.0) + tilted

    @property
    def loss(self) -> Any:
        return self.chunk.term.loss

    def _shaped(self, z: Array) -> Array:
        return z if self.loss.multiscore else z[0]


@dataclass
class KinkedSum:
    """Σ tilt·z + max(u·z over low <= u <= high), less ½(u − centre)² / stiffness inside the maximum.

    The interval is [0, weight] for a hinge, [0, ∞) for z <= 0 and the whole line for z = 0.
    """

    design: Design
    offset: Array
    low: Any
    high: Any
    tilt: Any = 0.0
    is_constraint: bool = False
    weight: Any = 1.0
    shares_unit: bool = True  # as the rows of a table do, and the small part's constraints need not
    centre: Any = 0.0
    unit: Any = 1.0  # each row's first stiffness
    growth: float = 1.0
    last_motion: float = np.inf
    widest: float = 0.0

    def multipliers(self, z: Array) -> Array:
        return np.clip(self.centre + self.growth * self.unit * z, self.low, self.high)

    def read(self, z: Array) -> Reading:
        u = self.multipliers(z)
        bound = u * z
        values = np.zeros_like(z) if self.is_constraint else np.maximum(self.low * z, self.high * z)
        slack = float(np.abs(values - bound).sum())
        tilted = self.tilt * z
        values += tilted
        merit = float(np.sum(bound + tilted)) - self.motion(z) / 2
        return Reading(float(values.sum()), merit, float(np.abs(values).sum()), u + self.tilt, slack)

    def curvature(self, z: Array) -> "Bend":
        u = self.multipliers(z)
        return Bend(self.design, self.growth * self.unit * ((self.low < u) & (u < self.high)))

    def typical_curvature(self, z: Array) -> float:
        """A kink's change of slope, spread over the offsets' size or else the scores', which may vanish."""
        if self.is_constraint:
            return 0.0
        spread = np.abs(self.offset).mean() or np.abs(z).mean()
        self.widest = max(self.widest, spread)
        return 1 / (max(spread, 1e-3 * self.widest) or 1.0)

    def recession(self, move: Array) -> Array:
        return np.where(move == 0, 0.0, (np.where(move < 0, self.low, self.high) + self.tilt) * move)

    def motion(self, z: Array) -> float:
        """How far the multipliers are from their centre, in the objective's units."""
        return float(np.sum((self.multipliers(z) - self.centre) ** 2 / self.unit)) / self.growth

    def recentre(self, z: Array, was_easy: bool) -> None:
        """The method of multipliers. It stiffens the kinks when that is needed and affordable."""
        motion, self.centre = self.motion(z), self.multipliers(z)
        if was_easy and motion > self.last_motion / 100:
            self.growth = min(3 * self.growth, STIFFEST)
        self.last_motion = motion

    def violation(self, sizes: Array, z: Array) -> tuple[float, float]:
        """The worst, relative to that constraint's own terms, and the price of tightening all by as much."""
        excess = np.where(self.low < 0, np.abs(z), z)
        if not self.is_constraint or not (excess > 0).any():
            return 0.0, 0.0
        bounds, terms = np.abs(self.offset), np.sqrt(self.design.times(sizes**2, squared=True))
        if not self.shares_unit:  # large terms that cancel are little excuse for missing a small bound
            terms = np.where(bounds > 0, np.clip(100 * bounds, terms / 100, terms), terms)
        scales = bounds + terms
        worst = float(np.max(excess[excess > 0] / scales[excess > 0]))
        tightening = excess.max() if self.shares_unit else worst * scales
        return worst, 2 * float(np.sum(np.abs(self.multipliers(z)) * tightening))


Sum = SmoothSum | KinkedSum


@dataclass(frozen=True)
class Bend:
    """A sum's Hessian in x. In each row's scores it is diag(weights) + sign·vector·vectorᵀ."""

    design: Design
    weights: Array
    vector: Array | None = None
    sign: float = 0.0

    @property
    def diagonal(self) -> Array:
        if self.vector is None:
            return self.weights
        return np.maximum(self.weights + self.sign * self.vector**2, 0.0)

    def on(self, design: Design) -> "Bend":
        """With a design on fewer unknowns. The rows without curvature are dropped, if they are most."""
        curved = np.flatnonzero(self.diagonal.any(axis=0))
        bend = replace(self, design=design)
        return bend if 2 * len(curved) > design.shape[1] else bend.on_rows(curved)

    def on_rows(self, rows: Array) -> "Bend":
        vector = None if self.vector is None else self.vector[:, rows]
        return Bend(self.design.on_rows(rows), self.weights[:, rows], vector, self.sign)

    def roots(self) -> Iterator[Array]:
        """Factors f, one for each score, with Σ f·fᵀ each row's Hessian."""
        root = np.sqrt(self.weights)
        if self.vector is None:
            yield root
            return
        u = np.divide(self.vector, root, where=root > 0, out=np.zeros_like(root))
        shrink = self.sign / (1 + np.sqrt(np.maximum(1 + self.sign * np.sum(u**2, axis=0), 0.0)))
        for score, only in enumerate(np.eye(len(root))):
            yield root * only[:, None] + shrink * u[score] * self.vector

    def axes(self) -> Array:
        """The eigenvectors of the rows' mean Hessian."""
        assert self.vector is not None
        return np.linalg.eigh(np.diag(self.weights.sum(axis=1)) + self.sign * self.vector @ self.vector.T)[1]

    def turned(self, axes: Array) -> "Bend":
        """In the scores along these axes, without what couples them."""
        weights = axes.T**2 @ self.weights + self.sign * (axes.T @ self.vector) ** 2
        return Bend(self.design, np.maximum(weights, 0.0))

    def spikes(self) -> Array:
        """Rows s with Σ s·sᵀ a part of the Hessian: each of a few rows, or else each score's mean row.

        Uncentred columns, such as counts, share one direction with far more curvature than any other.
        """
        design, weights = self.design, self.diagonal
        scores, count = design.shape
        if scores == 1 and count <= FEW_ROWS:
            return np.array([design.adjoint(np.sqrt(weights) * row) for row in np.eye(count)])
        totals = weights.sum(axis=1, keepdims=True)
        means = design.adjoint(weights * design.signs / np.sqrt(np.where(totals > 0, totals, 1.0)))
        return means[None] if scores == 1 else means * (design.places[0] == np.arange(scores)[:, None])

    def times(self, direction: Array) -> Array:
        def slopes(moves: Array, rows: slice) -> Array:
            own = self.weights[:, rows] * moves
            if self.vector is None:
                return own
            vector = self.vector[:, rows]
            return own + self.sign * np.einsum("kn,kn->n", vector, moves) * vector

        return self.design.there_and_back(direction, slopes)
