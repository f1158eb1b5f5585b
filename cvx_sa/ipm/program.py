"""The problem that the interior-point core solves, and its answer.

    minimize    ½ xᵀPx + qᵀx + constant + Σ_i l1_i |x_i − kink_i| + hinge sums
    subject to  lower <= x <= upper
                Gx + hinge sums + s = h,   s in the cones

The Lagrangian adds zᵀ(Gx + hinge sums − h), with z in the dual cones.
"""

from dataclasses import dataclass
from enum import StrEnum

from cvx_sa.arrays import Array, Matrix


class Status(StrEnum):
    """How a solve ended, in CVXPY's words."""

    OPTIMAL = "optimal"
    INACCURATE = "optimal_inaccurate"
    INFEASIBLE = "infeasible"
    UNBOUNDED = "unbounded"
    LIMIT = "user_limit"
    FAILED = "solver_error"


@dataclass(frozen=True)
class Cones:
    """The cones that the rows of G fall in, in the order of these fields."""

    zero: int = 0
    nonneg: int = 0
    soc: tuple[int, ...] = ()  # sizes of (t, v) with ‖v‖ <= t
    psd: tuple[int, ...] = ()  # orders; upper triangles by column, off-diagonal entries times √2
    exp: int = 0  # triples with y·exp(x / y) <= z
    power: tuple[tuple[float, ...], ...] = ()  # exponents α of (u, w) with Π u_i^α_i >= |w|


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

    @property
    def size(self) -> int:
        return len(self.q)


@dataclass(frozen=True)
class Duals:
    z: Array
    lower: Array  # nonnegative, and zero where there is no bound
    upper: Array
    hinges: tuple[Array, ...] = ()  # the Lagrangian's derivative in each live row's r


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
