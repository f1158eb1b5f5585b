"""Evidence that a wide model has no minimiser."""

import numpy as np

from cvx_sa.algorithms.wide.hessian import Hessian
from cvx_sa.algorithms.wide.objective import Objective, Point
from cvx_sa.algorithms.wide.sums import SmoothSum
from cvx_sa.arrays import Array

NOISE = 1e-9  # in a ray
FAR = 30  # Newton steps, each of which divides an exponential tail by e


def is_separated(objective: Objective, point: Point, gradient: Array) -> bool:
    """Whether the unpenalised unknowns can go on far, along a Newton step or along x, at no cost.

    Near a minimiser the step moves no score by much. On an exponential tail it moves some by 1.
    """
    small, x = objective.small, point.x
    tailed = [
        k for k, each in enumerate(objective.sums) if isinstance(each, SmoothSum) and each.loss.asymptotic
    ]
    unbounded = np.isinf(np.where(x > 0, small.upper, small.lower)) & (small.lower < x) & (x < small.upper)
    loose = np.flatnonzero(unbounded & (small.l1 == 0) & (objective.ridge == 0))
    if not tailed or not len(loose):
        return False
    designs = [each.design.on_unknowns(loose) for each in objective.sums]
    hessian = Hessian(objective, point, loose, designs, 1e-15, lambda: True, 0.0)
    slope = gradient[loose]
    step = hessian.solve(-slope, np.ones(len(loose), dtype=bool), 1e-4 * slope**2 @ (1 / hessian.diagonal))
    for direction in (FAR * step, x[loose]):
        moves = [designs[k].times(direction) for k in tailed]
        # Moving all of a row's several scores alike changes nothing.
        if max((np.ptp(move, axis=0) if len(move) > 1 else np.abs(move)).max() for move in moves) > 0.1 * FAR:
            far = x.copy()
            far[loose] += direction
            if objective.at(objective.inside(far)).merit <= point.merit + 1e-15 * objective.reach(point):
                return True
    return False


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
