"""The homogeneous embedding, and the predictor-corrector step on it.

    Px + Aᵀz + qτ = 0,    Ax + s − bτ = 0,    κ + qᵀx + bᵀz + xᵀPx/τ = 0

If τ stays positive then (x, s, z)/τ is optimal. If κ does, then z or x is a certificate.
"""

from typing import NamedTuple

import numpy as np

from cvx_sa.arrays import Array
from cvx_sa.ipm.form import Form
from cvx_sa.ipm.kkt.base import KKT
from cvx_sa.ipm.point import Point

CORRECTORS = 2
MANY_ROWS = 500
JOINED_MULTIPLIER = 30.0  # the path recovers faster from too large a guess than from too small a one


class Direction(NamedTuple):
    x: Array
    s: Array
    z: Array
    tau: float
    kappa: float


def start(form: Form) -> Point:
    """x = 0, with every pair central, and with each hinge's own equations satisfied."""
    size = form.cones.pool(np.maximum(np.abs(form.b), 1), np.maximum)
    unit = form.cones.unit()
    s, z = unit * size, unit / size
    weights, r = form.q[form.n :].copy(), -form.b[form.soft_rows]
    for row, span, joined in form.joins:
        z[row] = JOINED_MULTIPLIER / size[row]
        weights[span] = joined * z[row]
    first = form.soft_rows.start
    for rows in [form.kink_rows, *form.hinge_rows]:
        if first <= rows.start < rows.stop:
            span = slice(rows.start - first, rows.stop - first)
            mu = np.mean(weights[span] * size[rows])
            width = mu / weights[span]
            smaller = width + 2 * width**2 / (np.sqrt(r[span] ** 2 + 4 * width**2) + np.abs(r[span]))
            s[rows], s[form.t_rows][span] = (
                smaller + np.maximum(-r[span], 0),
                smaller + np.maximum(r[span], 0),
            )
            z[rows], z[form.t_rows][span] = mu / s[rows], mu / s[form.t_rows][span]
    x = np.concatenate([np.zeros(form.n), s[form.t_rows]])
    return Point(form, x, s, z, 1.0, s @ z / form.cones.degree if form.cones.degree else 1.0)


def advance(form: Form, kkt: KKT, point: Point) -> tuple[Point, float]:
    """One Mehrotra step, and the factor by which it would shrink the residuals in exact arithmetic."""
    cones, x, s, z, tau, kappa = form.cones, point.x, point.s, point.z, point.tau, point.kappa
    cones.update(s, z)
    kkt.factor(point)
    # The response to dτ = τ is the point itself plus this small correction, which is free of cancellation.
    vx, vz, Hvz = kkt.solve(-point.rx, 2 * s - point.rz)
    # The third equation follows from the others and from complementarity, which is the more accurate form.
    products = point.sz + tau * kappa
    stiffness = point.rx @ vx - point.rz @ vz - products
    vx, vs, vz = vx + x, -s - Hvz, vz + z

    def direction(reduction: float, target: Array, tau_target: float) -> Direction:
        ux, uz, Huz = kkt.solve(-reduction * point.rx, target - reduction * point.rz)
        growth = (tau_target + z @ target - reduction * products - point.rx @ ux + point.rz @ uz) / stiffness
        ds = growth * vs - target - Huz
        return Direction(
            ux + growth * vx, ds, uz + growth * vz, growth * tau, -tau_target / tau - growth * kappa
        )

    def max_step(d: Direction) -> float:
        return min(cones.max_step(d.s, d.z), -1 / min(d.tau / tau, d.kappa / kappa, -1))

    d = direction(1, s, tau * kappa)
    reach = max_step(d)
    sigma = (1 - reach) ** 3
    mu = sigma * point.mu
    target, tau_target = cones.target(mu, d.s, d.z), tau * kappa - mu + d.tau * d.kappa
    d = direction(1 - sigma, target, tau_target)
    reach, rows = max_step(d), cones.linear
    # Among many rows a few always block the step. Gondzio's correctors pull those back towards μ.
    for _ in range(CORRECTORS if cones.orthant.degree >= MANY_ROWS else 0):
        if reach > 0.9:
            break
        aim = min(reach + 0.5, 1)
        pairs = (s[rows] + aim * d.s[rows]) * (z[rows] + aim * d.z[rows])
        target[rows] -= np.maximum(np.clip(pairs, mu / 3, 3 * mu) - pairs, -3 * mu) / z[rows]
        corrected = direction(1 - sigma, target, tau_target)
        if not (longer := max_step(corrected)) > 1.01 * reach:
            break
        d, reach = corrected, longer
    step = (0.99 if cones.curved else 0.999) * reach
    while True:
        moved = s + step * d.s, z + step * d.z
        if not step > 1e-3 or cones.is_central(*moved, moved[0] @ moved[1] / max(cones.degree, 1)):
            break
        step *= 0.8
    new = Point(form, x + step * d.x, *moved, tau + step * d.tau, kappa + step * d.kappa)
    return new, 1 - step * (1 - sigma)
