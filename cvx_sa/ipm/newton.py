"""Newton's equations for the homogeneous embedding, with g = dτ/τ and with ds and dκ eliminated.

    P dx + Aᵀdz + τq·g                       = rx
    A dx − H dz − τb·g                       = rz
    (q + 2Px/τ)ᵀdx + bᵀdz − (κ + xᵀPx/τ)·g   = rτ

Near a certificate the first two are singular in (dx, dz), though all three are not, so refinement works on
all three together.
"""

from typing import NamedTuple

import numpy as np

from cvx_sa.arrays import Array
from cvx_sa.ipm.kkt.base import KKT
from cvx_sa.ipm.kkt.refinement import refine
from cvx_sa.ipm.point import Point

POOR = 1e-8  # a larger error after refinement calls for another regularisation


class Direction(NamedTuple):
    x: Array
    s: Array
    z: Array
    tau: float
    kappa: float
    sigma: float
    reach: float  # the step to the boundary


class Newton:
    def __init__(self, kkt: KKT, p: Point) -> None:
        self.kkt, self.point, self.form = kkt, p, p.form
        self.slope, self.corner = p.form.q + 2 / p.tau * p.Px, p.kappa + p.xPx / p.tau
        self.rtau = self.corner + p.qx + p.bz
        p.form.cones.update(p.s, p.z)
        self._factor(kkt.shift)
        self.tuned = False
        if kkt.careful:
            terms = np.abs(self.slope) @ np.abs(p.x) + np.abs(p.form.b) @ np.abs(p.z) + self.corner
            self.scales = np.concatenate([p.column_scales, p.row_scales + np.abs(p.s), [terms]])
            # Errors must stay well below the gap, or below τ on the way to a certificate.
            self.accuracy = min(max(1e-3 * min(p.sz / p.tau / terms, p.tau / p.kappa), 1e-15), 1e-10)

    def _factor(self, shift: float) -> None:
        """Also find (dx, dz, H dz) for g = 1."""
        p, form, kkt = self.point, self.form, self.kkt
        kkt.shift = shift
        kkt.factor(p)
        if p.tau > p.kappa:
            # Near an optimum it is the point itself plus a small correction, which is free of cancellation.
            vx, vz, Hvz = kkt.solve(-p.rx, 2 * p.s - p.rz)
            self.response = vx + p.x, vz + p.z, Hvz + p.s
        else:
            self.response = kkt.solve(-p.tau * form.q, p.tau * form.b)
        self.stiffness = self.slope @ self.response[0] + form.b @ self.response[1] - self.corner

    def _solve(self, rx: Array, rz: Array, rtau: float) -> tuple[Array, Array, Array, float]:
        (ux, uz, Huz), (vx, vz, Hvz) = self.kkt.solve(rx, rz), self.response
        g = (rtau - self.slope @ ux - self.form.b @ uz) / self.stiffness
        return ux + g * vx, uz + g * vz, Huz + g * Hvz, g

    def _unpack(self, v: Array) -> tuple[Array, Array, Array, float]:
        n, m = len(self.form.q), len(self.form.b)
        return v[:n], v[n : n + m], v[n + m : -1], v[-1]

    def _precondition(self, rhs: Array) -> Array:
        rx, rz, _, rtau = self._unpack(rhs)
        *vectors, g = self._solve(rx, rz, rtau)
        return np.concatenate([*vectors, [g]])

    def _multiply(self, v: Array) -> Array:
        form, (dx, dz, Hdz, g) = self.form, self._unpack(v)
        top = form.curvature(dx) + form.transposed(dz) + g * self.point.tau * form.q
        middle = form.times(dx) - Hdz - g * self.point.tau * form.b
        return np.concatenate([top, middle, [self.slope @ dx + form.b @ dz - self.corner * g]])

    def _solve_carefully(self, rx: Array, rz: Array, rtau: float) -> tuple[Array, Array, Array, float]:
        system = (
            self._precondition,
            self._multiply,
            np.concatenate([rx, rz, [rtau]]),
            self.scales,
            self.accuracy,
        )
        solution, error = refine(*system)
        if error > POOR and not self.tuned:
            self.tuned, best = True, self.kkt.shift
            for shift in self.kkt.other_shifts():
                self._factor(shift)
                if (trial := refine(*system))[1] < error:
                    (solution, error), best = trial, shift
            if best != self.kkt.shift:
                self._factor(best)
        return self._unpack(solution)

    def direction(self, sigma: float, target: Array, tau_target: float) -> Direction:
        """Shrink the residuals by σ, with ds + H dz = −target and κ dτ + τ dκ = −tau_target."""
        p, cut = self.point, sigma - 1
        solve = self._solve_carefully if self.kkt.careful else self._solve
        dx, dz, Hdz, g = solve(cut * p.rx, target + cut * p.rz, tau_target / p.tau + cut * self.rtau)
        ds, dkappa = -target - Hdz, -tau_target / p.tau - g * p.kappa
        reach = min(self.form.cones.max_step(ds, dz), -1 / min(g, dkappa / p.kappa, -1))
        return Direction(dx, ds, dz, g * p.tau, dkappa, sigma, reach)
