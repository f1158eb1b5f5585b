"""How near an iterate is to an optimum or to a certificate."""

from dataclasses import dataclass

import numpy as np

from cvx_sa.ipm.form import Form
from cvx_sa.ipm.point import Point, floor, norm

ROUNDING = 1e-11  # a smaller margin, relative to its terms, proves nothing


@dataclass(frozen=True)
class Quality:
    """Values are in the program's units."""

    objective: float
    dual_objective: float
    gap: float
    allowed_gap: float
    terms: float  # the sizes of the objective's parts
    residual: float
    error: float  # the worse of the gap and the residual, as a multiple of what is allowed
    rank: tuple[float, float]  # lower is better, also when the allowed gap is out of reach
    exhausted: bool  # the gap is down to rounding


class Judge:
    def __init__(self, form: Form, tol: float, gap: float | None) -> None:
        self.form, self.tol, self.gap = form, tol, gap
        self.b_sizes, self.q_sizes = (
            form.cones.pool(np.abs(form.b) + form.inherited, np.maximum),
            np.abs(form.q),
        )
        self.least_margins = ROUNDING * self.b_sizes + min(tol, 1e-8) * form.inherited
        # Slight curvature still ends a ray, so P x is measured against P itself.
        self.curvature = 1.0 if form.P is None else min(norm(form.P.diagonal()), 1)
        # What x = 0 violates shows how large x must be.
        self.reach = max(norm(form.cones.excess(form.b)), 1)

    def quality(self, point: Point) -> Quality:
        form, tau = self.form, point.tau
        quadratic = point.xPx / tau**2 / 2
        primal, dual = quadratic + point.qx / tau, -quadratic - point.bz / tau
        apart = max(abs(primal - dual), point.sz / tau**2, point.kappa / tau)
        # Each residual, priced by its partner, is an error in one of the two values.
        dual -= np.abs(point.x) @ np.abs(point.rx) / tau**2
        dual = min(dual, primal) - np.abs(point.z) @ np.abs(point.rz) / tau**2
        gap = max(primal - dual, apart)
        primal, dual = primal + form.constant, dual + form.constant
        x_size, z_size = point.x_size, point.z_size
        terms = self.q_sizes @ np.abs(point.x) / tau + quadratic + abs(form.constant)
        least = 1e-5 * terms + 1e-4 * min(max(x_size * z_size, 1e-4), 1)
        relative = self.tol * max(min(abs(primal), abs(dual)), least)
        allowed = relative if self.gap is None else self.gap / form.cost
        # The full scales cost a pass over A, so they wait until they could end the solve.
        row_sizes, column_sizes = self.b_sizes + floor(x_size), self.q_sizes + floor(z_size)
        residual = max(norm(point.rz / row_sizes), norm(point.rx / column_sizes)) / tau
        if residual > self.tol and gap < 1e4 * max(allowed, relative):
            residual = max(norm(point.rz / point.row_scales), norm(point.rx / point.column_scales))
        error = max(gap / max(allowed, 1e-300), residual / self.tol)
        rank = max(max(gap / max(allowed, relative), residual / self.tol), 1), gap
        values = primal * form.cost, dual * form.cost, gap * form.cost, allowed * form.cost, terms * form.cost
        return Quality(*values, residual, error, rank, residual <= self.tol and gap < 1e-15 * terms)

    def infeasibility(self, point: Point) -> float:
        """z shows that no feasible x is shorter than the reciprocal of this, in the data's units."""
        if not (point.kappa > point.tau and -point.bz > self.least_margins @ np.abs(point.z)):
            return np.inf
        return certificate_error(norm(point.Atz), float(-point.bz / self.reach), norm(point.z))

    def unboundedness(self, point: Point) -> float:
        """x shows the same of the multipliers."""
        if not (point.kappa > point.tau and -point.qx > ROUNDING * (self.q_sizes @ np.abs(point.x))):
            return np.inf
        residual = max(norm(point.Px / self.curvature), norm(point.Ax + point.s))
        return certificate_error(residual, -point.qx / max(norm(self.q_sizes), 1), norm(point.x))


def certificate_error(residual: float, margin: float, size: float) -> float:
    """residual / margin, discounted once the residual is mere rounding, which a thin margin cannot outrun."""
    ratio = np.divide(residual, margin)
    return min(ratio, max(1e-7 * ratio, 1e4 * residual / size))
