"""The homogeneous embedding, and the predictor-corrector step on it.

    Px + Aᵀz + qτ = 0,    Ax + s − bτ = 0,    κ + qᵀx + bᵀz + xᵀPx/τ = 0

If τ stays positive then (x, s, z)/τ is optimal. If κ does, then z or x is a certificate.
"""

import numpy as np

from cvx_sa.ipm.form import Form
from cvx_sa.ipm.kkt.base import KKT
from cvx_sa.ipm.newton import Direction, Newton
from cvx_sa.ipm.point import Point

CORRECTORS = 2
MANY_ROWS = 500
SHORT = 0.1
JOINED_MULTIPLIER = 30.0  # the path recovers faster from too large a guess than from too small a one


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


def correct(newton: Newton, sigma: float, predictor: Direction, weight: float) -> Direction:
    """Aim at σμ, allowing for this much of the predictor's second-order error."""
    p, cones = newton.point, newton.form.cones
    mu, rows = sigma * p.mu, cones.linear
    target = cones.target(mu, weight * predictor.s, predictor.z)
    tau_target = p.tau * p.kappa - mu + weight * predictor.tau * predictor.kappa
    d = newton.direction(sigma, target, tau_target)
    # Among many rows a few always block the step. Gondzio's correctors pull those back towards σμ.
    for _ in range(CORRECTORS if cones.orthant.degree >= MANY_ROWS else 0):
        if d.reach > 0.9:
            break
        aim = min(d.reach + 0.5, 1)
        pairs = (p.s[rows] + aim * d.s[rows]) * (p.z[rows] + aim * d.z[rows])
        target[rows] -= np.maximum(np.clip(pairs, mu / 3, 3 * mu) - pairs, -3 * mu) / p.z[rows]
        longer = newton.direction(sigma, target, tau_target)
        if not longer.reach > 1.01 * d.reach:
            break
        d = longer
    return d


def step_length(p: Point, d: Direction) -> float:
    """A step that stays inside the cones, and near enough to the central path."""
    cones = p.form.cones
    if not cones.curved:
        return 0.999 * d.reach
    step = 0.99 * d.reach
    while step > SHORT / 100:
        s, z = p.s + step * d.s, p.z + step * d.z
        if cones.is_central(s, z, float(s @ z) / cones.degree):
            break
        step *= 0.8
    return step


def advance(kkt: KKT, p: Point) -> tuple[Point, float]:
    """One Mehrotra step, and the factor by which it would shrink the residuals in exact arithmetic."""
    newton = Newton(kkt, p)
    predictor = newton.direction(0, p.s, p.tau * p.kappa)
    d = correct(newton, (1 - predictor.reach) ** 3, predictor, 1)
    step = step_length(p, d)
    if step < SHORT:
        # The point is off centre, where the predictor misleads.
        centring = correct(newton, max(d.sigma, 0.7), predictor, 0)
        if (longer := step_length(p, centring)) > step:
            d, step = centring, longer
    moved = (
        p.x + step * d.x,
        p.s + step * d.s,
        p.z + step * d.z,
        p.tau + step * d.tau,
        p.kappa + step * d.kappa,
    )
    return Point(p.form, *moved), 1 - step * (1 - d.sigma)


def towards_feasibility(kkt: KKT, p: Point) -> Point:
    """A step that holds τ and μ, and removes as much of the residuals as the cones allow.

    The embedding shrinks them only along with μ, so a part that is as small as μ never meets its equations.
    """
    cones = p.form.cones
    cones.update(p.s, p.z)
    kkt.factor(p)
    dx, dz, Hdz = kkt.solve(-p.rx, -p.rz)
    reach = cones.max_step(-Hdz, dz)
    step = step_length(p, Direction(dx, -Hdz, dz, 0.0, 0.0, 1.0, reach if reach == 1 else 0.9 * reach))
    return Point(p.form, p.x + step * dx, p.s - step * Hdz, p.z + step * dz, p.tau, p.kappa)
