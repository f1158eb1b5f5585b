"""The product of all the cones of a program."""

from collections import Counter

import numpy as np

from cvx_sa.arrays import Array
from cvx_sa.ipm.cones.base import Cone
from cvx_sa.ipm.cones.nonsymmetric import Exponential, Power
from cvx_sa.ipm.cones.orthant import Orthant
from cvx_sa.ipm.cones.second_order import SecondOrder
from cvx_sa.ipm.cones.semidefinite import Semidefinite
from cvx_sa.ipm.program import Cones


def row_order(cones: Cones) -> Array:
    """The rows of G as `Product` wants them: like cones together, and the nonnegative rows last."""
    ranks = [-2] * cones.zero + [np.inf] * cones.nonneg + [-1] * len(cones.soc) + [*cones.psd]
    ranks += [max(cones.psd, default=0) + 1] * (cones.exp + len(cones.power))
    return np.argsort(np.repeat(ranks, cones.sizes()), kind="stable")


class Product:
    """Zero rows, then the curved cones, then one orthant with `extra` more rows. Power cones are 3-D."""

    def __init__(self, cones: Cones, extra: int = 0) -> None:
        families: list[Cone] = [SecondOrder(cones.soc)] if cones.soc else []
        families += [Semidefinite(order, count) for order, count in sorted(Counter(cones.psd).items())]
        if cones.exp:
            families.append(Exponential(cones.exp))
        if cones.power:
            families.append(Power(np.array([exponents[0] for exponents in cones.power])))
        self.orthant = Orthant(cones.nonneg + extra)
        self.zero = self.size = cones.zero
        self.parts: list[tuple[Cone, slice]] = []
        for cone in [*families, self.orthant]:
            self.parts.append((cone, slice(self.size, self.size + len(cone.unit))))
            self.size += len(cone.unit)
        self.curved, self.linear = self.parts[:-1], self.parts[-1][1]
        self.degree = sum(cone.degree for cone, _ in self.parts)

    def _join(self, pieces: list[Array]) -> Array:
        return pieces[0] if len(pieces[0]) == self.size else np.concatenate([np.zeros(self.zero), *pieces])

    def unit(self) -> Array:
        return self._join([cone.unit for cone, _ in self.parts])

    def pool(self, v: Array, combine: np.ufunc = np.add) -> Array:
        """Replace each entry, in place, by the sum (or the like) over its cone."""
        for cone, rows in self.curved:
            v[rows] = combine.reduceat(v[rows], np.cumsum(cone.sizes) - cone.sizes).repeat(cone.sizes)
        return v

    def excess(self, s: Array) -> Array:
        """For each row, how far s is outside that row's cone."""
        pieces = [cone.excess(s[rows]).repeat(cone.sizes) for cone, rows in self.parts]
        return np.concatenate([np.abs(s[: self.zero]), *pieces])

    def update(self, s: Array, z: Array) -> None:
        for cone, rows in self.parts:
            cone.update(s[rows], z[rows])

    def hessian(self, v: Array) -> Array:
        return self._join([cone.hessian(v[rows]) for cone, rows in self.parts])

    def target(self, mu: float, ds: Array, dz: Array) -> Array:
        return self._join([cone.target(mu, ds[rows], dz[rows]) for cone, rows in self.parts])

    def max_step(self, ds: Array, dz: Array) -> float:
        return min(cone.max_step(ds[rows], dz[rows]) for cone, rows in self.parts)

    def is_central(self, s: Array, z: Array, mu: float) -> bool:
        return all(cone.is_central(s[rows], z[rows], mu) for cone, rows in self.curved)
