"""A problem as functions of one vector, for algorithms of your own."""

from collections.abc import Iterator
from numbers import Integral
from typing import Any

import cvxpy as cp
import numpy as np
from cvxpy.constraints import PSD, SOC, ExpCone, PowCone3D, PowConeND

from cvx_sa.arrays import Array
from cvx_sa.compiler.compiler import require_convex
from cvx_sa.compiler.respell import respell
from cvx_sa.compiler.slacks import EQUALITIES, INEQUALITIES, excess_of
from cvx_sa.compiler.steps import Noise
from cvx_sa.compiler.tape import Tape
from cvx_sa.compiler.trees import COMPLEX, Trees


def oracles(problem: Any) -> "Oracles":
    return Oracles(problem)


class Oracles:
    """minimize f(x) subject to c(x) <= 0 and the equalities, at the Parameters' current values.

    x joins `problem.variables()`, each flattened in Fortran order. f is negated for `Maximize`. c is
    lhs − rhs in the order of the constraints, then the variables' attributes. A kink gives a subgradient.
    """

    def __init__(self, problem: Any):
        require_convex(problem)
        trees = Trees()
        if any(trees.holds(root, COMPLEX) for root in [problem.objective.expr, *problem.constraints]):
            raise NotImplementedError("There are no oracles for complex numbers.")
        self._problem, self._variables = problem, problem.variables()
        self.size: int = sum(variable.size for variable in self._variables)
        objective = respell(problem, trees).objective
        constraints = [*problem.constraints, *(each for v in self._variables for each in v.domain)]
        self._expressions = {
            "objective": [-objective if isinstance(problem.objective, cp.Maximize) else objective],
            "constraints": [
                e for each in constraints if not isinstance(each, EQUALITIES) for e in _excesses(each)
            ],
            "equalities": [each.expr for each in constraints if isinstance(each, EQUALITIES)],
        }
        self._tapes: dict[str, Tape] = {}
        self._parameters: list[Any] = []

    def objective(self, x: Array) -> float:
        return float(self._tape("objective").values(self._point(x))[0])

    def gradient(self, x: Array) -> Array:
        return self._tape("objective").jacobian(self._point(x))[0]

    def constraints(self, x: Array) -> Array:
        return self._tape("constraints").values(self._point(x))

    def jacobian(self, x: Array) -> Array:
        return self._tape("constraints").jacobian(self._point(x))

    def equalities(self, x: Array) -> Array:
        return self._tape("equalities").values(self._point(x))

    def equality_jacobian(self, x: Array) -> Array:
        return self._tape("equalities").jacobian(self._point(x))

    def sample_gradient(self, x: Array, rng: np.random.Generator, size: int) -> Array:
        """An unbiased estimate of the gradient, from `size` rows of each sum."""
        return self._tape("objective").jacobian(self._point(x), _noise(rng, size))[0]

    def sample_constraints(self, x: Array, rng: np.random.Generator, size: int) -> Array:
        """An unbiased estimate of c(x), from `size` rows of each sum."""
        return self._tape("constraints").values(self._point(x), _noise(rng, size))

    def _tape(self, name: str) -> Tape:
        current = [parameter.value for parameter in self._problem.parameters()]
        if not all(old is new for old, new in zip(self._parameters, current, strict=False)):
            self._tapes = {}
        self._parameters = current
        if name not in self._tapes:
            self._tapes[name] = Tape(self._variables, self._expressions[name])
        return self._tapes[name]

    def _point(self, x: Array) -> Array:
        x = np.asarray(x, dtype=float)
        if x.shape != (self.size,):
            raise ValueError(f"x must have shape ({self.size},), not {x.shape}.")
        return x


def _noise(rng: np.random.Generator, size: int) -> Noise:
    if not (isinstance(size, Integral) and size > 0):
        raise ValueError(f"The sample size must be a positive integer, not {size!r}.")
    return Noise(rng, int(size))


def _excesses(constraint: Any) -> Iterator[Any]:
    """Convex expressions that are at most zero where the constraint holds."""
    args = constraint.args
    if isinstance(constraint, INEQUALITIES):
        expr, sign = excess_of(constraint)
        yield expr if sign > 0 else -expr
    elif isinstance(constraint, SOC):
        yield cp.pnorm(args[1], 2, axis=constraint.axis if args[1].ndim == 2 else None) - args[0]
    elif isinstance(constraint, PSD):
        yield cp.lambda_max(-(args[0] + args[0].T) / 2)
    elif isinstance(constraint, ExpCone):
        yield args[0] + cp.rel_entr(args[1], args[2])
    elif isinstance(constraint, PowCone3D):
        x, y, z = (arg.flatten("F") for arg in args)
        for i, alpha in enumerate(np.ravel(constraint.alpha.value, order="F")):
            yield cp.abs(z[i]) - cp.geo_mean(cp.hstack([x[i], y[i]]), [alpha, 1 - alpha], approx=False)
    elif isinstance(constraint, PowConeND):
        bases, alphas = (each.T if constraint.axis else each for each in (args[0], constraint.alpha.value))
        bases, alphas = bases.reshape((len(alphas), -1), order="F"), alphas.reshape(len(alphas), -1)
        for i in range(alphas.shape[1]):
            yield cp.abs(args[1][i]) - cp.geo_mean(bases[:, i], list(alphas[:, i]), approx=False)
    else:
        raise NotImplementedError(f"There are no oracles for the constraint {type(constraint).__name__}.")
