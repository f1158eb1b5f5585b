"""Evidence that a wide model has no minimiser, or none nearby."""

from dataclasses import replace

import numpy as np

from cvx_sa.algorithms.wide.hessian import Hessian, Preconditioners
from cvx_sa.algorithms.wide.layout import column_norms
from cvx_sa.algorithms.wide.objective import Objective, Point
from cvx_sa.algorithms.wide.sums import SmoothSum
from cvx_sa.arrays import Array

NOISE = 1e-9  # in a ray
WEAK = 1e8  # a leeway
FADED = 1e-6  # the share of a column's squares that is in rows that have a say
FAR = 30  # Newton steps, each of which divides an exponential tail by e


def loose_unknowns(objective: Objective, point: Point) -> Array:
    """Those that no penalty or bound keeps from going on for ever."""
    small, x = objective.small, point.x
    unbounded = np.isinf(np.where(x > 0, small.upper, small.lower)) & (small.lower < x) & (x < small.upper)
    return np.flatnonzero(unbounded & (small.l1 == 0) & (objective.ridge == 0))


def leeway(objective: Objective, point: Point) -> Array:
    """How far each one's penalty and bounds let it go: a squared distance in the metric, over the size."""
    small, x, size = objective.small, point.x, point.size
    room = np.maximum(small.upper - x, x - small.lower)
    room = np.fmin(room, np.fmin(size / small.l1, np.sqrt(size / objective.ridge)))
    return objective.metric * room**2 / size


def weakly_held(objective: Objective, point: Point) -> Array:
    """Those that are off their kinks and bounds, and may go far."""
    return np.flatnonzero(objective.is_free(point.x) & (leeway(objective, point) > WEAK))


def hides_gain(objective: Objective, point: Point, residual: Array, weak: Array, least: float) -> bool:
    """Whether some unknown gains this much by a short move, in the units of the rows that have a say.

    Huge entries in a few rows, such as a code for a missing value, set their column's unit in the metric.
    Once they are down a tail or past a hinge, the slope of all the other rows looks like nothing in it.
    """
    if not (len(weak) and (objective.kinked or _tailed(objective))):
        return False
    curved = np.zeros(len(weak))
    for each, z in zip(objective.sums, objective.scores(point.x), strict=True):
        say = each.curvature(z).traces if isinstance(each, SmoothSum) else np.abs(each.multipliers(z)[0])
        rows = say > 0.01 * say.mean()
        curved += each.typical_curvature(z) * column_norms(each.design.on_unknowns(weak), each.weight * rows)
    is_faded = (curved > 0) & (curved < FADED * objective.metric[weak])
    for j, curvature in zip(weak[is_faded], curved[is_faded], strict=True):
        x = point.x.copy()
        x[j] -= np.sign(residual[j]) * np.sqrt(least / curvature)
        if objective.at(objective.inside(x)).merit < point.merit - least:
            return True
    return False


def _tailed(objective: Objective) -> list[int]:
    return [
        k for k, each in enumerate(objective.sums) if isinstance(each, SmoothSum) and each.loss.asymptotic
    ]


class Probe:
    """An undamped Newton step in some unknowns."""

    def __init__(
        self, objective: Objective, point: Point, residual: Array, loose: Array, kept: Preconditioners
    ):
        self.objective, self.point, self.loose = objective, point, loose
        if len(loose):
            self.designs = [each.design.on_unknowns(loose) for each in objective.sums]
            kept.factor = None  # its damping would hide things
            hessian = Hessian(objective, point, loose, self.designs, 1e-15, lambda: True, replace(kept))
            target = 1e-6 * residual[loose] ** 2 @ (1 / hessian.diagonal)
            self.step = hessian.solve(-residual[loose], np.ones(len(loose), dtype=bool), target)

    def fall(self) -> float:
        """What the step gains. Columns that nearly cancel can hide much behind a tiny gradient."""
        return self._fall(self.step) if len(self.loose) > 1 else 0.0

    def is_separated(self) -> bool:
        """Whether those unknowns can go on far, along the step or along x, at no cost.

        Near a minimiser the step moves no score by much. On an exponential tail it moves some by 1.
        """
        tailed = _tailed(self.objective)
        if not tailed or not len(self.loose):
            return False
        rounding = 1e-15 * self.objective.reach(self.point)
        for direction in (FAR * self.step, self.point.x[self.loose]):
            moves = (self.designs[k].times(direction) for k in tailed)
            # Moving all of a row's several scores alike changes nothing.
            widest = max((np.ptp(move, axis=0) if len(move) > 1 else np.abs(move)).max() for move in moves)
            if widest > 0.1 * FAR and self._fall(direction) >= -rounding:
                return True
        return False

    def _fall(self, direction: Array) -> float:
        far = self.point.x.copy()
        far[self.loose] += direction
        return self.point.merit - self.objective.at(self.objective.inside(far)).merit


def is_ray(objective: Objective, ray: Array) -> bool:
    """Whether the objective falls at a steady rate along this direction, within all constraints."""
    small, metric = objective.small, objective.metric
    noise = NOISE * np.sqrt(metric @ ray**2 / metric)
    ray = np.where(np.abs(ray) > noise, ray, 0.0)
    blocked = np.isfinite(np.where(ray > 0, small.upper, small.lower)) & (ray != 0)
    if blocked.any() or (np.abs(objective.P @ ray) > abs(objective.P) @ noise).any():
        return False
    rate, size = small.q @ ray + small.l1 @ np.abs(ray), np.abs(small.q) @ np.abs(ray)
    for each in objective.sums:
        move = each.design.times(ray)
        move[move**2 <= each.design.times(noise**2, squared=True)] = 0.0
        rates = each.recession(move)
        rate, size = rate + rates.sum(), size + np.abs(rates).sum()
    return bool(rate < -NOISE * size)
