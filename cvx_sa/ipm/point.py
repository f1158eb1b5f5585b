"""An iterate of the homogeneous embedding, with its residuals and their scales."""

from functools import cached_property

import numpy as np

from cvx_sa.arrays import Array
from cvx_sa.ipm.form import Form


def norm(v: Array) -> float:
    return float(np.abs(v).max(initial=0))


def floor(size: float) -> float:
    """The scale of an equation whose own terms all vanish, given the largest unknown."""
    return 1e-2 * min(max(size, 1e-4), 1) + 1e-6 * size


class Point:
    def __init__(self, form: Form, x: Array, s: Array, z: Array, tau: float, kappa: float) -> None:
        self.form, self.x, self.s, self.z, self.tau, self.kappa = form, x, s, z, tau, kappa
        self.Px, self.Atz, self.Ax = form.curvature(x), form.transposed(z), form.times(x)
        self.xPx, self.qx, self.bz, self.sz = x @ self.Px, form.q @ x, form.b @ z, s @ z
        self.rx = self.Px + self.Atz + tau * form.q
        self.rz = self.Ax + s - tau * form.b
        self.mu = (self.sz + tau * kappa) / (form.cones.degree + 1)
        self.x_size = norm(x[: form.n]) / tau
        self.z_size = max(norm(z), norm(self.Px[: form.n])) / tau

    @cached_property
    def row_scales(self) -> Array:
        """The size of the terms in each entry of rz."""
        form = self.form
        terms = self.tau * (np.abs(form.b) + form.inherited) + form.times(np.abs(self.x), absolute=True)
        return form.cones.pool(terms, np.maximum) + self.tau * floor(self.x_size)

    @cached_property
    def column_scales(self) -> Array:
        """The size of the terms in each entry of rx."""
        form = self.form
        terms = form.transposed(np.abs(self.z), absolute=True) + form.curvature(np.abs(self.x), absolute=True)
        return terms + self.tau * (np.abs(form.q) + floor(self.z_size))
