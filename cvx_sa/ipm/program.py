"""The problem that the interior-point core solves, and its answer.

    minimize    ½ xᵀPx + qᵀx + constant + Σ_i l1_i |x_i − kink_i| + hinge sums
    subject to  lower <= x <= upper
                Gx + hinge sums + s = h,   s in the cones

The Lagrangian adds zᵀ(Gx + hinge sums − h), with z in the dual cones.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import numpy as np
import scipy.sparse as sp

from cvx_sa.arrays import Array, Matrix
from cvx_sa.ipm.cones.nonsymmetric import Exponential, Means
from cvx_sa.ipm.cones.second_order import SecondOrder
from cvx_sa.ipm.cones.semidefinite import Semidefinite
from cvx_sa.ipm.scaling import entry_sizes

ROUNDING = 1e-15  # of a sum, relative to its terms
ORIGIN_SHARE = 1e-3  # how much the origin counts in the scale of a constraint


class Status(StrEnum):
    """How a solve ended, in CVXPY's words."""

    OPTIMAL = "optimal"
    INACCURATE = "optimal_inaccurate"
    INFEASIBLE = "infeasible"
    UNBOUNDED = "unbounded"
    LIMIT = "user_limit"
    FAILED = "solver_error"


class Place:
    """Where an unknown lies, from left to right. One that has no kink counts as above it."""

    LOWER, BELOW, KINK, ABOVE, UPPER = range(5)


@dataclass(frozen=True)
class Cones:
    """The cones that the rows of G fall in, in the order of these fields."""

    zero: int = 0
    nonneg: int = 0
    soc: tuple[int, ...] = ()  # sizes of (t, v) with ‖v‖ <= t
    psd: tuple[int, ...] = ()  # orders; upper triangles by column, off-diagonal entries times √2
    exp: int = 0  # triples with y·exp(x / y) <= z
    power: tuple[tuple[float, ...], ...] = ()  # exponents α of (u, w) with Π u_i^α_i >= |w|

    def sizes(self) -> Array:
        """The number of rows in each cone, counting a zero or nonnegative row as one cone."""
        psd = [order * (order + 1) // 2 for order in self.psd]
        power = [len(exponents) + 1 for exponents in self.power]
        return np.array(
            [1] * (self.zero + self.nonneg) + [*self.soc, *psd] + [3] * self.exp + power, dtype=int
        )

    def excess(self, s: Array) -> Array:
        """For each cone, a bound on the distance from s to it."""
        excess = -s[self.starts()]
        excess[: self.zero] = np.abs(excess[: self.zero])
        for members, rows, family in self._families():
            excess[members] = family.excess(s[rows])
        return excess

    def normal(self, s: Array) -> Array:
        """For each curved cone, a z in the dual cone. If s is outside, zᵀs is usually negative."""
        z = np.zeros(len(s))
        for _, rows, family in self._families():
            z[rows] = family.normal(s[rows])
        return z

    def apart(self, z: Array) -> Matrix:
        """A row for each curved cone, with its own part of z."""
        return sp.csr_array((z, np.arange(len(z)), np.append(self.starts(), len(z))))[
            self.zero + self.nonneg :
        ]

    def starts(self) -> Array:
        sizes = self.sizes()
        return np.cumsum(sizes) - sizes

    def _families(self) -> Iterator[tuple[Array, Array, Any]]:
        """Curved cones that can be treated at once, with their places and their rows."""
        linear, sizes = self.zero + self.nonneg, self.sizes()
        if self.soc:
            yield linear + np.arange(len(self.soc)), linear + np.arange(sum(self.soc)), SecondOrder(self.soc)
        first = linear + len(self.soc)
        kinds = np.repeat([0, 1, 2], [len(self.psd), self.exp, len(self.power)])
        for kind, size in set(zip(kinds.tolist(), sizes[first:].tolist(), strict=True)):
            members = first + np.flatnonzero((kinds == kind) & (sizes[first:] == size))
            rows = (self.starts()[members, None] + np.arange(size)).ravel()
            if kind == 0:
                yield members, rows, Semidefinite(self.psd[members[0] - first], len(members))
            elif kind == 1:
                yield members, rows, Exponential(len(members))
            else:
                yield members, rows, Means(np.array([self.power[k - len(sizes)] for k in members]))


@dataclass(frozen=True)
class Hinges:
    """Live rows r = matrix @ x[columns] + offset, which the Newton system eliminates in closed form.

    With weights they are the sum Σ_i weight_i·max(r_i, 0). Without, each is the constraint r_i <= 0.
    """

    matrix: Matrix
    columns: Array
    offset: Array
    weight: Array | None
    row: int | None = None  # the nonnegative-cone row of G that the sum joins; None for the objective

    def residuals(self, x: Array) -> Array:
        return self.matrix @ x[self.columns] + self.offset

    def take(self, mask: Array) -> "Hinges":
        matrix = self.matrix.tocsr() if sp.issparse(self.matrix) else self.matrix
        weight = None if self.weight is None else self.weight[mask]
        return Hinges(matrix[mask], self.columns, self.offset[mask], weight, self.row)

    def total(self, x: Array) -> float:
        return 0.0 if self.weight is None else float(self.weight @ np.maximum(self.residuals(x), 0))


@dataclass(frozen=True)
class Program:
    P: Matrix  # symmetric, with both triangles
    q: Array
    constant: float
    l1: Array
    kink: Array
    lower: Array
    upper: Array
    G: Matrix
    h: Array
    cones: Cones
    hinges: tuple[Hinges, ...] = ()
    origin: Array | None = None  # if x is a step from here, the constraints are as uncertain as its rounding
    magnitude: float = 0.0  # of the losses behind P and q, whose rounding errors are in q

    @property
    def size(self) -> int:
        return len(self.q)

    @property
    def is_polyhedral(self) -> bool:
        """Whether every row of G is an equation or a linear inequality."""
        return len(self.h) == self.cones.zero + self.cones.nonneg

    def objective(self, x: Array) -> float:
        smooth = x @ (self.P @ x / 2 + self.q) + self.constant
        hinge_sums = sum(hinges.total(x) for hinges in self.hinges if hinges.row is None)
        return float(smooth + self.l1 @ np.abs(x - self.kink) + hinge_sums)

    def holds(self, x: Array) -> Array:
        """Which unknowns rest on a bound or a kink."""
        return (x == self.lower) | (x == self.upper) | (self.l1 > 0) & (x == self.kink)

    def magnitudes(self, x: Array, units: Array | float = 1.0) -> Array:
        """|x|, with a floor for the equations whose own unknowns all vanish."""
        sizes = np.abs(x) + 1e-4 * np.abs(x / units).max(initial=0) * units
        return sizes if self.origin is None else sizes + ORIGIN_SHARE * np.abs(self.origin)

    def violation(self, x: Array) -> float:
        """The worst violation of a constraint, relative to the size of that constraint's own terms."""
        sizes = self.magnitudes(x)
        outside = np.maximum(self.lower - x, x - self.upper)
        pairs = [(outside, sizes + np.abs(np.clip(x, self.lower, self.upper)))]
        slack, scales = self.h - self.G @ x, np.abs(self.h) + entry_sizes(self.G) @ sizes
        for hinges in self.hinges:
            if hinges.weight is None or hinges.row is not None:
                terms = entry_sizes(hinges.matrix) @ sizes[hinges.columns] + np.abs(hinges.offset)
                if hinges.weight is None:
                    pairs.append((hinges.residuals(x), terms))
                else:
                    slack[hinges.row] -= hinges.total(x)
                    scales[hinges.row] += hinges.weight @ (terms * (hinges.residuals(x) > 0))
        if len(slack):
            excess = self.cones.excess(slack)
            pairs.append((excess, np.maximum.reduceat(scales, self.cones.starts())))
            if excess[self.cones.zero + self.cones.nonneg :].any():
                # A cone's large entries can hide a small one. Its tangent is a constraint with its own terms.
                z = self.cones.apart(self.cones.normal(slack))
                beyond_rounding = -(z @ slack) - ROUNDING * (abs(z) @ scales)
                pairs.append((beyond_rounding, np.abs(z @ self.h) + abs(z @ self.G) @ sizes))
        excess, scale = map(np.concatenate, zip(*pairs, strict=True))
        violated = ~(excess <= 0)
        return float((excess[violated] / scale[violated]).max(initial=0))


@dataclass(frozen=True)
class Duals:
    z: Array
    lower: Array  # nonnegative, and zero where there is no bound
    upper: Array
    hinges: tuple[Array, ...] = ()  # the Lagrangian's derivative in each live row's r


Rewrite = tuple[Program, Callable[[Duals], Duals]]  # an equivalent program, and the way back for its duals


@dataclass(frozen=True)
class Solution:
    """If infeasible, `duals` is a Farkas certificate. If unbounded, `x` is a ray of descent."""

    status: Status
    x: Array
    duals: Duals
    objective: float
    dual_objective: float
    mu: float
    iterations: int
    places: Array | None = None  # the Place of each unknown, for a warm start
    is_doubtful: bool = False  # a step's ray that other units could overturn
