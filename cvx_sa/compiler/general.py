"""The general route: CVXPY's own reductions turn whatever is left into cones."""

from collections.abc import Callable, Sequence
from typing import Any

import cvxpy as cp
import cvxpy.settings as s
import numpy as np
import scipy.sparse as sp
from cvxpy.constraints import SOC, ExpCone, PowCone3D, PowConeND, SvecPSD
from cvxpy.reductions.solvers.conic_solvers.conic_solver import ConicSolver
from cvxpy.utilities.psd_utils import TriangleKind

from cvx_sa.arrays import Array
from cvx_sa.compiler import small as cones
from cvx_sa.compiler.affine import Affine
from cvx_sa.compiler.small import Block, Small


class StandIn(cp.Variable):
    """Some of our unknowns, in the place of an expression. Its sign is looked up only if DCP asks."""

    def __init__(self, expr: Any, unknowns: Affine):
        self.expr_, self.unknowns = expr, unknowns
        super().__init__(expr.shape)

    def is_nonneg(self) -> bool:
        return bool(self.expr_.is_nonneg())

    def is_nonpos(self) -> bool:
        return bool(self.expr_.is_nonpos())

    def is_pos(self) -> bool:
        return False


class ConeFormat(ConicSolver):
    """Tells CVXPY which cones to reduce to."""

    SUPPORTED_CONSTRAINTS = [*ConicSolver.SUPPORTED_CONSTRAINTS, SOC, ExpCone, PowCone3D, SvecPSD, PowConeND]
    PSD_TRIANGLE_KIND = TriangleKind.UPPER
    PSD_SQRT2_SCALING = True
    EXP_CONE_ORDER = [0, 1, 2]

    def name(self) -> str:
        return "SA_IPM_CONES"

    def supports_quad_obj(self) -> bool:
        return True

    def import_solver(self) -> None: ...

    def cite(self, data: Any) -> None: ...

    def solve_via_data(self, *_: Any) -> None: ...


class Reduced:
    """Adds an objective and constraints to the small part."""

    def __init__(
        self,
        objective: Sequence[Any],
        constraints: Sequence[Any],
        small: Small,
        unknowns: Callable[[Any], Affine],
    ):
        problem = cp.Problem(cp.Minimize(sum(objective[1:], objective[0]) if objective else 0), constraints)
        known = {variable.id: unknowns(variable) for variable in problem.variables()}
        data, self._chain, self._inverse = problem.get_problem_data(ConeFormat(), ignore_dpp=True)
        self._width, self._zero = len(data[s.C]), data[ConicSolver.DIMS].zero
        places = np.full(self._width, -1)
        renamed, starts = self._chain.compose_var_id_map(), data[s.PARAM_PROB].var_id_to_col
        for variable_id, own in known.items():
            if (start := starts.get(renamed.get(variable_id, [variable_id])[0])) is not None:
                places[start : start + own.size] = own.columns
        places[places < 0] = small.unknowns(int((places < 0).sum())).columns

        offset = np.array([self._inverse[-1][s.OFFSET]], dtype=float).reshape(1)
        small.linear.append(Affine(np.zeros_like(places), places, data[s.C], offset))
        if s.P in data:
            P = sp.coo_array((data[s.P] + data[s.P].T) / 2)
            small.quadratic.append((places[P.row], places[P.col], P.data))
        A, dims, start = sp.csr_array(data[s.A]), data[ConicSolver.DIMS], 0
        powers = [(alpha, 1 - alpha) for alpha in dims.p3d] + [tuple(alphas) for alphas in dims.pnd]
        for kind, count, each in [
            (cones.ZERO, dims.zero, ()),
            (cones.NONNEG, dims.nonneg, ()),
            (cones.SOC, sum(dims.soc), dims.soc),
            (cones.PSD, sum(order * (order + 1) // 2 for order in dims.psd), dims.psd),
            (cones.EXP, 3 * dims.exp, ()),
            (cones.POWER, sum(len(alphas) + 1 for alphas in powers), powers),
        ]:
            pointers = A.indptr[start : start + count + 1]
            rows, span = np.repeat(np.arange(count), np.diff(pointers)), slice(pointers[0], pointers[-1])
            excess = Affine(rows, places[A.indices[span]], A.data[span], -data[s.B][start : start + count])
            small.blocks.append(Block(kind, excess, self, tuple(each)))
            start += count

    def duals(self, blocks: list[Array]) -> dict[int, Any]:
        """The constraints' duals by id. The map is linear, so it serves certificates too."""
        z = np.concatenate(blocks)
        solution = {"status": s.OPTIMAL, "value": 0.0, "primal": np.zeros(self._width)}
        solution |= {"eq_dual": z[: self._zero], "ineq_dual": z[self._zero :]}
        return dict(self._chain.invert(solution, self._inverse).dual_vars)
