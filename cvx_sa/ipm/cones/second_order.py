"""Second-order cones of any sizes, with the Nesterov-Todd scaling."""

import numpy as np

from cvx_sa.arrays import Array
from cvx_sa.ipm.cones.base import Cone


class SecondOrder(Cone):
    """W = η·(I + (ρ − 1) ppᵀ + (1/ρ − 1) mmᵀ), where p, m = (1, ±axis)/√2: a stretch and a squeeze."""

    def __init__(self, sizes: tuple[int, ...]) -> None:
        self.sizes = np.array(sizes)
        self.degree = len(sizes)
        self.heads = np.cumsum(self.sizes) - self.sizes
        self.unit = np.zeros(self.sizes.sum())
        self.unit[self.heads] = 1
        self.tail = 1 - self.unit
        self.mirror = self.unit - self.tail
        self.lifted = 2 * self.degree

    def _sum(self, v: Array) -> Array:
        return np.add.reduceat(v, self.heads, axis=-1)

    def _each(self, v: Array) -> Array:
        return v.repeat(self.sizes, axis=-1)

    def _tail_norm(self, v: Array) -> Array:
        return np.sqrt(self._sum(v * v * self.tail))

    def _radius(self, v: Array) -> Array:
        head, tail = v[self.heads], self._tail_norm(v)
        return np.sqrt((head - tail) * (head + tail))

    def excess(self, s: Array) -> Array:
        return np.maximum(self._tail_norm(s) - s[self.heads], 0)

    def normal(self, s: Array) -> Array:
        length = self._tail_norm(s)
        return self.unit - s * self.tail / self._each(np.where(length > 0, length, 1))

    def update(self, s: Array, z: Array) -> None:
        s_radius, z_radius = self._radius(s), self._radius(z)
        s_unit, z_unit = s / self._each(s_radius), z / self._each(z_radius)
        gamma = np.sqrt((1 + self._sum(s_unit * z_unit)) / 2)
        w = (s_unit - z_unit) * self.tail
        length = self._tail_norm(w)
        axis = w / self._each(np.where(length > 0, length, 1))
        length /= 2 * gamma
        self.rho = np.sqrt(1 + length**2) + length
        self.p, self.m = (self.unit + axis) / np.sqrt(2), (self.unit - axis) / np.sqrt(2)
        self.eta = self._each(np.sqrt(s_radius / z_radius))
        self.s, self.point, self.radius = s, self._power(z, 1), np.sqrt(s_radius * z_radius)

    def _power(self, v: Array, exponent: int) -> Array:
        """W to a power, times v."""
        rho = self.rho**exponent
        result = v + self._each((rho - 1) * self._sum(self.p * v)) * self.p
        result += self._each((1 / rho - 1) * self._sum(self.m * v)) * self.m
        result *= self.eta**exponent
        return result

    def hessian(self, v: Array) -> Array:
        return self._power(v, 2)

    def whiten(self, v: Array) -> Array:
        return self._power(v, -1)

    unwhiten = whiten

    def target(self, mu: float, ds: Array, dz: Array) -> Array:
        a, b, point, heads = self._power(ds, -1), self._power(dz, 1), self.point, self.heads
        product = self._each(a[heads]) * b + self._each(b[heads]) * a
        product[heads] = self._sum(a * b) - mu
        # Divide by the scaled point, in the cone's Jordan algebra.
        head = self._sum(self.mirror * point * product) / self.radius**2
        quotient = (product - self._each(head) * point) / self._each(point[heads])
        quotient[heads] = head
        return self.s + self._power(quotient, 1)

    def max_step(self, ds: Array, dz: Array) -> float:
        # A Lorentz boost takes the scaled point to the unit, from where the boundary is easy to see.
        point = self.point / self._each(self.radius)
        worst = 1.0
        for d in self._power(ds, -1), self._power(dz, 1):
            head = self._sum(self.mirror * point * d)
            tail = d - self._each((head + d[self.heads]) / (point[self.heads] + 1)) * point
            worst = max(worst, ((self._tail_norm(tail) - head) / self.radius).max())
        return 1 / worst

    def pattern(self) -> tuple[Array, Array]:
        size = len(self.unit)
        rows, diagonal = np.arange(size), np.arange(size + 2 * self.degree)
        stretch = size + self._each(np.arange(self.degree))
        return np.r_[diagonal, rows, rows], np.r_[diagonal, stretch, stretch + self.degree]

    def entries(self) -> Array:
        stretch = self.eta * self._each(np.sqrt(self.rho**2 - 1)) * self.p
        squeeze = self.eta * self._each(np.sqrt(1 - self.rho**-2)) * self.m
        return np.concatenate([self.eta**2, np.repeat([-1.0, 1.0], self.degree), stretch, squeeze])
