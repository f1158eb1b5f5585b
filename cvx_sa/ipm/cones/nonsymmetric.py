"""Exponential and power cones in three dimensions, with a primal-dual scaling and a third-order corrector."""

from abc import abstractmethod
from typing import NamedTuple

import numpy as np

from cvx_sa.arrays import Array
from cvx_sa.ipm.cones.base import Cone, block_pattern

NEIGHBOURHOOD = 100
NEWTON_STEPS = 6  # enough for full precision in the scalar equations of `shadow`


class Barrier(NamedTuple):
    """The dual barrier f(z) = −Σ_k log ψ_k(z) − Σ_i c_i log |z_i| at a point, with the cones on axis −2.

    Each concave ψ_k has the same Hessian −curvature·bend·bendᵀ, where bend_i is 0 or ±1/z_i.
    """

    psi: Array
    gradients: Array
    curvature: Array
    curvature_slope: Array  # the gradient of log(curvature)
    bend: Array
    c: Array
    reciprocal: Array  # 1/z_i, or 0 where the barrier has no use for it


def dot(a: Array, b: Array) -> Array:
    return np.einsum("...i,...i->...", a, b)[..., None]


def times(matrices: Array, v: Array) -> Array:
    return np.einsum("nij,nj->ni", matrices, v.reshape(-1, 3))


class Nonsymmetric(Cone):
    """Points are held as one row a cone."""

    def __init__(self, unit: Array) -> None:
        self.sizes = np.full(len(unit), 3)
        self.degree = unit.size
        self.unit = unit.ravel()

    @abstractmethod
    def barrier(self, z: Array) -> Barrier: ...

    @abstractmethod
    def shadow(self, s: Array) -> Array:
        """The z at which −∇f(z) = s."""

    @abstractmethod
    def inside(self, s: Array, z: Array) -> Array:
        """For each cone, whether both points are interior."""

    @staticmethod
    def _descent(f: Barrier) -> Array:
        """−∇f."""
        return (f.gradients / f.psi).sum(axis=0) + f.c * f.reciprocal

    def update(self, s: Array, z: Array) -> None:
        self.s, self.z = s, z = s.reshape(-1, 3), z.reshape(-1, 3)
        self.f = f = self.barrier(z)
        # ∇²f = UᵀU is too ill-conditioned to form, so U comes from its rank-one terms.
        bend = np.sqrt(f.curvature * (1 / f.psi).sum(axis=0)) * f.bend
        logs = np.eye(3)[:, None, :] * (np.sqrt(f.c) * f.reciprocal)
        terms = np.concatenate([f.gradients / f.psi, bend[None], logs]).swapaxes(0, 1)
        U = np.asarray(np.linalg.qr(terms, mode="r"))
        self.U_inverse = np.linalg.inv(U)
        # Where ∇²f = I, update μI by BFGS so that it maps z to s, and the shadow of s to that of z.
        mu = dot(s, z) / 3
        s_hat, z_hat = times(self.U_inverse.mT, s) / mu, times(U, z)
        ds, dz = s_hat - z_hat, z_hat - mu * times(U, self.shadow(s))
        normal, offset = np.cross(z_hat, dz), dot(ds, dz)
        rows = [s_hat / np.sqrt(3), ds / np.sqrt(offset), normal / np.sqrt(dot(normal, normal))]
        central = ~(offset > 1e-8) | ~(offset > 1e-3 * np.sqrt(dot(ds, ds) * dot(dz, dz)))
        root = np.where(central[:, None], np.eye(3), np.stack(rows, axis=1)) * np.sqrt(mu)[:, None]
        self.W, self.W_inverse = root @ U, self.U_inverse @ np.linalg.inv(root)

    def hessian(self, v: Array) -> Array:
        return times(self.W.mT, times(self.W, v)).ravel()

    def whiten(self, v: Array) -> Array:
        return (self.W_inverse.mT @ v.T.reshape(len(self.sizes), 3, -1)).reshape(v.T.shape).T

    def unwhiten(self, v: Array) -> Array:
        return times(self.W_inverse, v).ravel()

    def target(self, mu: float, ds: Array, dz: Array) -> Array:
        newton = times(self.U_inverse, times(self.U_inverse.mT, ds))
        correction = -self._third_derivative(dz.reshape(-1, 3), newton) / 2
        return (self.s - mu * self._descent(self.f) + correction).ravel()

    def _third_derivative(self, p: Array, q: Array) -> Array:
        """∇³f[p, q]."""
        f = self.f
        g, k = f.gradients / f.psi, f.curvature / f.psi
        gp, gq, bp, bq = dot(g, p), dot(g, q), dot(f.bend, p), dot(f.bend, q)
        turn = -f.bend * f.reciprocal * p
        along_bend = dot(f.curvature_slope, p) * bq + dot(turn, q) - bp * gq - bq * gp
        faces = k * (along_bend * f.bend + bq * turn) - (k * bp * bq + 2 * gp * gq) * g
        return faces.sum(axis=0) - 2 * f.c * f.reciprocal**3 * p * q

    def max_step(self, ds: Array, dz: Array) -> float:
        ds, dz = ds.reshape(-1, 3), dz.reshape(-1, 3)

        def allows(step: float) -> bool:
            return bool(self.inside(self.s + step * ds, self.z + step * dz).all())

        step = 1.0
        while step > 1e-9 and not allows(step):
            step /= 2
        if step < 1:
            for increase in step / 2 ** np.arange(1, 7):
                step += increase * allows(step + increase)
        return step

    def is_central(self, s: Array, z: Array, mu: float) -> bool:
        s, z = s.reshape(-1, 3), z.reshape(-1, 3)
        # The shadows' product is 3/μ on the central path, and grows without bound towards the boundary.
        return bool((mu * dot(self._descent(self.barrier(z)), self.shadow(s)) < 3 * NEIGHBOURHOOD).all())

    def pattern(self) -> tuple[Array, Array]:
        return block_pattern(len(self.sizes), 3)

    def entries(self) -> Array:
        rows, columns = np.triu_indices(3)
        return (self.W.mT @ self.W)[:, rows, columns].ravel()


class Exponential(Nonsymmetric):
    """y·exp(x/y) <= z. The dual cone is ψ = v − u − u·log(−w/u) >= 0 with u < 0 < w."""

    def __init__(self, count: int) -> None:
        super().__init__(np.tile([-1.051383945322714, 0.556409619469370, 1.258967884768947], (count, 1)))

    def excess(self, s: Array) -> Array:
        x, y, z = s.reshape(-1, 3).T
        with np.errstate(all="ignore"):
            to_face = np.maximum(x, 0) + np.abs(y) + np.maximum(-z, 0)
            raise_z = np.where(y > 0, y * np.exp(x / y) - z, np.inf)
            lower_x = np.where((y > 0) & (z > 0), x - y * np.log(z / y), np.inf)
        return np.maximum(np.minimum(to_face, np.minimum(raise_z, lower_x)), 0)

    def normal(self, s: Array) -> Array:
        x, y, z = s.reshape(-1, 3).T
        with np.errstate(all="ignore"):
            ratio = np.nan_to_num(np.where(z > 0, np.log(z / y), x / y)).clip(-300, 300)
        tangent = np.column_stack([-np.ones(len(x)), ratio - 1, np.exp(-ratio)])
        return np.where(y[:, None] < 0, [0.0, 1, 0], tangent).ravel()

    def inside(self, s: Array, z: Array) -> Array:
        (a, b, c), (u, v, w) = s.T, z.T
        return (b > 0) & (u < 0) & (b * np.log(c / b) > a) & (v - u > u * np.log(-w / u))

    def barrier(self, z: Array) -> Barrier:
        u, v, w = np.hsplit(z, 3)
        log = np.log(-w / u)
        reciprocal = np.hstack([1 / u, 0 * v, 1 / w])
        gradient = np.hstack([-log, np.ones_like(v), -u / w])
        slope, bend = reciprocal * [1, 0, 0], reciprocal * [1, 0, -1]
        return Barrier((v - u - u * log)[None], gradient[None], -u, slope, bend, np.ones(3), reciprocal)

    def shadow(self, s: Array) -> Array:
        a, b, c = s.T
        margin = np.log(c / b) - a / b
        y = margin / 2
        for _ in range(NEWTON_STEPS):
            y -= (y + np.log1p(y) - margin) * (1 + y) / (2 + y)
        u, w = -1 / (y * b), (1 + 1 / y) / c
        return np.column_stack([u, 1 / b + u + u * np.log(-w / u), w])


class Power(Nonsymmetric):
    """x^α·y^(1−α) >= |z|. The dual cone is ψ = φ ± w >= 0 with φ = (u/α)^α·(v/(1−α))^(1−α)."""

    def __init__(self, alpha: Array) -> None:
        self.exponents = np.column_stack([alpha, 1 - alpha])
        super().__init__(np.column_stack([np.sqrt(1 + self.exponents), 0 * alpha]))

    def _mean(self, pairs: Array) -> Array:
        return np.exp(dot(self.exponents, np.log(pairs)))

    def excess(self, s: Array) -> Array:
        return Means(self.exponents).excess(s)

    def inside(self, s: Array, z: Array) -> Array:
        primal = self._mean(s[:, :2]) > np.abs(s[:, 2:])
        return primal & (self._mean(z[:, :2] / self.exponents) > np.abs(z[:, 2:]))

    def barrier(self, z: Array) -> Barrier:
        phi, w = self._mean(z[:, :2] / self.exponents), z[:, 2:]
        reciprocal, alpha = np.hstack([1 / z[:, :2], 0 * w]), np.hstack([self.exponents, 0 * w])
        slope, last = alpha * reciprocal, np.array([0, 0, 1])
        psi, gradients = np.stack([phi + w, phi - w]), np.stack([phi * slope + last, phi * slope - last])
        curvature = phi * self.exponents.prod(axis=1, keepdims=True)
        return Barrier(psi, gradients, curvature, slope, reciprocal * [1, -1, 0], 1 - alpha, reciprocal)

    def shadow(self, s: Array) -> Array:
        alpha, mean, last = self.exponents, self._mean(s[:, :2]), s[:, 2:]
        margin = np.minimum(np.log(mean / np.abs(last)), 40)
        # With y = −1/(last·w), solve Σ α·log(1 + rate·y) − ½ log(1 + 2y) = margin, in logarithms.
        rate, y = 1 + 1 / alpha, np.expm1(2 * margin) / 4
        for _ in range(NEWTON_STEPS):
            value = dot(alpha, np.log1p(rate * y)) - np.log1p(2 * y) / 2
            slope = y * (dot(alpha, rate / (1 + rate * y)) - 1 / (1 + 2 * y))
            y *= (margin / value) ** (value / slope)
        return np.hstack([(alpha / y + 1 + alpha) / s[:, :2], -np.sign(last) * np.exp(margin) / (y * mean)])


class Means:
    """Power cones Π u^α >= |w| in any one dimension, with a row of exponents each. They are only measured."""

    def __init__(self, exponents: Array) -> None:
        self.exponents = exponents

    def _lifted(self, bases: Array, last: Array) -> Array:
        """What each base would have to be for the cone to hold, given the others."""
        powers = np.maximum(bases, 0) ** self.exponents
        positive = np.where(powers > 0, powers, 1)
        alone = (powers == 0).sum(axis=1, keepdims=True) == (powers == 0)
        others = positive.prod(axis=1, keepdims=True) / positive * alone
        return (np.abs(last) / others) ** (1 / self.exponents)

    @np.errstate(all="ignore")
    def excess(self, s: Array) -> Array:
        """Shrink the last entry, or else raise one base."""
        s = s.reshape(len(self.exponents), -1)
        bases, last = np.maximum(s[:, :-1], 0), s[:, -1:]
        shrink = np.abs(last[:, 0]) - (bases**self.exponents).prod(axis=1)
        lift = np.fmin.reduce(self._lifted(bases, last) - bases, axis=1)
        return np.maximum(np.fmin(shrink, lift), 0) + (bases - s[:, :-1]).sum(axis=1)

    @np.errstate(all="ignore")
    def normal(self, s: Array) -> Array:
        """The gradient of Π u^α − |w| with a zero base lifted, or a normal of the faces that u is past."""
        s = s.reshape(len(self.exponents), -1)
        bases, last = s[:, :-1], s[:, -1:]
        if not bases.all():
            bases = np.where(bases == 0, np.nan_to_num(self._lifted(bases, last), posinf=0), bases)
        outside = (bases <= 0).any(axis=1, keepdims=True)
        slopes = self.exponents * (bases**self.exponents).prod(axis=1, keepdims=True) / bases
        return np.hstack([np.where(outside, bases < 0, slopes), -np.sign(last) * ~outside]).ravel()
