"""Functions of the scores, all smooth: a kink or a constraint enters by its augmented Lagrangian."""

from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np

from cvx_sa.algorithms.wide.bend import Bend, SoftmaxBend
from cvx_sa.algorithms.wide.design import Design
from cvx_sa.algorithms.wide.table import Rowwise
from cvx_sa.arrays import Array
from cvx_sa.chunk import Chunk
from cvx_sa.model import Term
from cvx_sa.rows.stored import Rows

TO_THE_EDGE = 0.9  # of the way to a domain's edge, in one step; a score that comes too near returns slowly
STIFFEST = 1e6  # times the first stiffness; beyond it, rounding in the scores spoils the multipliers


class Reading(NamedTuple):
    """A sum at the scores z + length·move."""

    value: float  # of the true function
    merit: float  # of the smooth one that the Newton steps descend
    size: float  # of the numbers that make up the value
    rate: float  # of the merit along the move
    slack: float = 0.0  # how far the value is above the linear lower bound that the multipliers give
    multipliers: Any = None  # of a kinked sum


@dataclass
class SmoothSum:
    """It works on a band of rows at a time, since several scores a row are a good part of the data's size."""

    design: Design
    offset: Array
    weight: Any
    term: Term  # with only the loss, the weights and the tilts

    def read(self, z: Array, move: Array | None = None, length: float = 0.0) -> Reading:
        def share(rows: slice) -> Array:
            own = z[:, rows] if move is None else z[:, rows] + length * move[:, rows]
            values, slopes = self._chunk(rows).losses(self._shaped(own))
            if self.loss.positive_domain:  # a whole power's formula is finite beyond its pole
                values[own[0] < 0] = np.inf
            rate = 0.0 if move is None else np.einsum("kn,kn->", np.atleast_2d(slopes), move[:, rows])
            return np.array([values.sum(), np.abs(values).sum(), rate])

        total, size, rate = self.design.pool.sum(share, self.design.bands).tolist()
        return Reading(total, total, size, rate)

    def longest(self, z: Array, move: Array) -> float:
        """The part of a move that may be taken."""
        return TO_THE_EDGE / np.max(-move / z, initial=TO_THE_EDGE) if self.loss.positive_domain else 1.0

    def gradient(self, z: Array) -> Array:
        return self.design.adjoint(
            self._filled(np.empty_like(z), lambda rows: self._slopes(z[:, rows], rows))
        )

    def scores_and_gradient(self, x: Array) -> tuple[Array, Array]:
        """In one read of the data, unless a copy of few columns gives the scores or it is read by column."""
        used, table = np.flatnonzero(x), self.design.strips[0].table
        design = self.design.on_unknowns(used)
        if table.by_column or not design.strips or design.strips[0].table is not table:
            z = design.times(x[used])
            z += self.offset
            return z, self.gradient(z)
        z = np.empty(design.shape)

        def turn(moves: Array, rows: slice) -> Array:
            return self._slopes(np.add(moves, self.offset[:, rows], out=z[:, rows]), rows)

        return z, self.design.there_and_back(x, turn)

    def curvature(self, z: Array) -> Bend:
        if not self.loss.multiscore:
            return Bend(self.design, self.weight * self.loss.curvature(z[0]))
        shares = self._filled(np.empty(z.shape, np.float32), lambda rows: self.loss.slope(z[:, rows]))
        return SoftmaxBend(self.design, np.broadcast_to(self.weight, z.shape[1]), shares)

    def typical_curvature(self, z: Array) -> float:
        """A positive number for the loss near these scores. A secant stands in on a linear stretch."""
        if self.loss.asymptotic and not (self.loss.explosive or self.loss.positive_domain):
            return 0.25  # the most that a logistic loss has; its tails say nothing about the unknowns' units
        if self.loss.positive_domain:  # a row near the edge would make the mean
            return float(self.loss.curvature(np.median(z)))
        mean = self.curvature(z).weights.mean() / np.mean(self.weight)
        if mean > 0:
            return mean
        values, slopes = self.loss.value_and_slope(z[0])
        secant = np.sum(slopes**2) / np.abs(values).sum()
        return secant if secant > 0 else 1.0

    def recession(self, move: Array) -> Array:
        """Each row's rate of growth far along a move of the scores."""
        tilted = np.sum(self._chunk(slice(0, move.shape[1])).tilt * move, axis=0)
        return np.where(self.weight > 0, self.weight * self.loss.recession(self._shaped(move)), 0.0) + tilted

    @property
    def loss(self) -> Any:
        return self.term.loss

    def _slopes(self, z: Array, rows: slice) -> Array:
        weight = self.weight[rows] if isinstance(self.weight, np.ndarray) else self.weight
        tilt = self.term.tilt if isinstance(self.term.tilt, float) else self._chunk(rows).tilt
        return weight * self.loss.slope(z) + tilt

    def _chunk(self, rows: slice) -> Chunk:
        return Chunk(self.term, cast(Rows, self.term.rows).slice(rows.start, rows.stop))

    def _filled(self, array: Array, part: Rowwise) -> Array:
        self.design.pool.map(lambda rows: np.copyto(array[:, rows], part(rows)), self.design.bands)
        return array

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
    margin: float = 0.0  # by which the multipliers aim inside a constraint
    least_violation: float = 0.0  # that any excess counts as

    def multipliers(self, z: Array) -> Array:
        return np.clip(self.centre + self.growth * self.unit * (z + self.margin), self.low, self.high)

    def read(self, z: Array, move: Array | None = None, length: float = 0.0) -> Reading:
        z = z if move is None else z + length * move
        u = self.multipliers(z)
        bound = u * z
        values = np.zeros_like(z) if self.is_constraint else np.maximum(self.low * z, self.high * z)
        slack = float(np.abs(values - bound).sum())
        tilted = self.tilt * z
        values += tilted
        merit = float(np.sum(bound + tilted) + self.margin * u.sum()) - self.motion(z) / 2
        rate = 0.0 if move is None else float(np.vdot(u + self.tilt, move))
        return Reading(float(values.sum()), merit, float(np.abs(values).sum()), rate, slack, u)

    def gradient(self, z: Array) -> Array:
        return self.design.adjoint(self.multipliers(z) + self.tilt)

    def curvature(self, z: Array) -> Bend:
        u = self.multipliers(z)
        return Bend(self.design, (self.growth * self.unit * ((self.low < u) & (u < self.high)))[0])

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

    def tighten(self, z: Array, tol: float) -> bool:
        """From now on, the rows' constraints must hold exactly. Whether some do not."""
        if self.is_constraint and self.shares_unit:
            self.margin, self.least_violation = max(float(z.max()), 0.0), tol
        return self.margin > 0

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
        return max(worst, self.least_violation), 2 * float(np.sum(np.abs(self.multipliers(z)) * tightening))


Sum = SmoothSum | KinkedSum
