"""One primal-dual interior-point step from a gradient, on the core's cones and Newton system.

With the constraints as Av + s = b, s in the cones, and their scaling S (s/z for an inequality):

    H Δv + AᵀΔz = −(y + Aᵀz),        Δs = −AΔv,        Δs + S Δz = −(s − μ/z)

Eliminating Δz gives the published equations, with c = −s and J = A.
"""

import numpy as np
import scipy.sparse as sp

from cvx_sa.algorithms.approximation.region import with_objective
from cvx_sa.arrays import Array
from cvx_sa.ipm.cones.nonsymmetric import Nonsymmetric
from cvx_sa.ipm.form import Form
from cvx_sa.ipm.kkt.dense import DenseKKT
from cvx_sa.ipm.kkt.sparse import SparseKKT
from cvx_sa.ipm.point import Point
from cvx_sa.ipm.program import Program

DENSE_UNKNOWNS = 400
ROUNDING = 1e-14  # a slack below this share of its row's terms may be an artefact
BACKTRACKS = 40


class Barrier:
    """A strictly feasible point v and its multipliers z. Arguments are in the program's own units."""

    STATE = ("v", "z")

    def __init__(self, program: Program, start: Array):
        self._sparse = program.size > DENSE_UNKNOWNS
        nothing = np.zeros(program.size)
        self._form = form = Form(with_objective(program, nothing, nothing), self._sparse)
        self._cones, self._unit = form.cones, form.cones.unit()
        self.v, self.z = start, self._unit / form.factors
        self.is_curved = bool(form.cones.curved)
        self.is_interior = self._is_interior(start / form.columns)

    def reset(self, size: float) -> None:
        """Set every multiplier to `size`. In a nonsymmetric cone, take the central one instead."""
        s, self.z = self._slack(self.v / self._form.columns), size * self._unit / self._form.factors
        mu = (self._unit * size / self._form.factors) @ np.maximum(s, 0) / max(self._cones.degree, 1)
        for cone, rows in self._cones.curved:
            if isinstance(cone, Nonsymmetric):
                self.z[rows] = mu * cone.shadow(s[rows].reshape(-1, 3)).ravel()

    @property
    def count(self) -> int:
        return max(self._cones.degree, 1)

    @property
    def mu(self) -> float:
        """−zᵀc / m."""
        inequalities = slice(self._cones.zero, None)
        return (
            float(self._slack(self.v / self._form.columns)[inequalities] @ self.z[inequalities]) / self.count
        )

    @property
    def largest_force(self) -> float:
        """The largest multiplier times the size of its row. A μ far below this is lost in rounding."""
        return float(
            np.max(np.abs(self.z * self._unit) * self._sizes(self.v / self._form.columns), initial=0)
        )

    def pinned(self, v: Array, diagonal: Array) -> Array:
        """The point with exact bounds where the barrier holds a coordinate more firmly than H does."""
        form = self._form
        s = self._slack(self.v / form.columns)
        held = self.z > s * (diagonal * form.columns**2)[form.picks]
        bounds = np.concatenate([form.program.lower[form.lower], form.program.upper[form.upper]])
        v = v.copy()
        v[form.picks[held]] = bounds[held]
        return v

    def step(self, y: Array, H: Array, mu: float, cap: float, fraction: float) -> float:
        """Move by the longest step, the same for v and z, within the cap and a fraction of the way out."""
        form, cones, columns = self._form, self._cones, self._form.columns
        H = H * (columns**2 if H.ndim == 1 else np.outer(columns, columns))
        cost = float(np.median(H if H.ndim == 1 else H.diagonal()))  # the core expects entries near 1
        x, z, mu = self.v / columns, self.z / cost, mu / cost
        residual = self._slack(x)
        s = np.concatenate([np.zeros(cones.zero), residual[cones.zero :]])
        cones.update(s, z)
        rx, rz = -y * columns / cost - form.transposed(z), cones.target(mu, 0 * s, 0 * z) + residual - s
        dx, dz = self._direction(H / cost, x, s, z, rx, rz)
        ds, reach = -form.times(dx), cap / fraction
        length = cap * cones.max_step(reach * ds, reach * dz)
        for _ in range(BACKTRACKS):
            s_new, z_new = s + length * ds, z + length * dz
            mean = s_new[cones.zero :] @ z_new[cones.zero :] / self.count
            central = length < 1e-3 * cap or cones.is_central(s_new, z_new, mean)
            if central and self._is_interior(x + length * dx):
                self.v, self.z = (x + length * dx) * columns, z_new * cost
                return length
            length *= 0.7
        return 0.0

    def _direction(self, H: Array, x: Array, s: Array, z: Array, rx: Array, rz: Array) -> tuple[Array, Array]:
        form = self._form
        if H.ndim == 1 and not len(form.program.h):
            # Under bounds alone the system is diagonal: the delta rule, at O(d) a step.
            dx = (rx + form.transposed(rz * z / s)) / (H + np.bincount(form.picks, z / s, form.n))
            return dx, (form.times(dx) - rz) * z / s
        if H.ndim == 1:
            H = sp.diags_array(H, format="csr") if self._sparse else np.diag(H)
        form.P = H
        kkt = SparseKKT(form) if self._sparse else DenseKKT(form)
        kkt.factor(Point(form, x, s, z, 1.0, 0.0))
        return kkt.solve(rx, rz)[:2]

    def _slack(self, x: Array) -> Array:
        return self._form.b - self._form.times(x)

    def _sizes(self, x: Array) -> Array:
        return self._cones.pool(np.abs(self._form.b) + self._form.times(np.abs(x), absolute=True))

    def _is_interior(self, x: Array) -> bool:
        """Strictly, and by more than the rounding of any other way to evaluate the constraints."""
        margin = ROUNDING * self._sizes(x) + np.finfo(float).tiny
        return bool(np.all(self._cones.excess(self._slack(x) - margin * self._unit)[self._cones.zero :] <= 0))
