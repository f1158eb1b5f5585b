"""Random models from losses × spellings × penalties × constraints × storage agree with Clarabel."""

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

import cvx_sa
from benchmarks.spelled import Table

STORAGES = [
    lambda X: X,
    np.asfortranarray,
    sp.csr_array,
    sp.csc_matrix,
    lambda X: cp.Parameter(X.shape, value=X),
    lambda X: cvx_sa.data(X.astype(np.float32)),
    lambda X: cvx_sa.data(sp.csr_array(X)),
    lambda X: cvx_sa.data(pd.DataFrame({j: column.copy() for j, column in enumerate(X.T)})),
]


def named(t, expr, constraints):
    name = cp.Variable(t.n)
    constraints.append(2 * name == 2 * expr)
    return name


def slack(t, constraints, *floors):
    above = cp.Variable(t.n)
    constraints += [3 * above >= 3 * floor for floor in floors]
    return above


def split(t, residual, constraints):
    up, down = cp.Variable(t.n, nonneg=True), cp.Variable(t.n, nonneg=True)
    constraints.append(residual == up - down)
    return 0.3 * up + 0.7 * down


SCORES = [
    lambda t, X, c: X @ t.w,
    lambda t, X, c: X @ t.w + t.b,
    lambda t, X, c: t.w @ X.T - 0.5 * t.b,
    lambda t, X, c: (X @ cp.reshape(t.w, (t.d, 1), order="F"))[:, 0],
    lambda t, X, c: (X @ (2 * t.w[::-1] + 0.1))[::-1] / t.weights,
    lambda t, X, c: named(t, X @ t.w + t.b, c),
]
LOSSES = [
    lambda t, z, c: cp.square(z - t.y),
    lambda t, z, c: cp.huber(z - t.y, 0.5),
    lambda t, z, c: cp.abs(z - t.y),
    lambda t, z, c: cp.scalene(z - t.y, 0.2, 0.8),
    lambda t, z, c: cp.pos(cp.abs(t.y - z) - 0.2),
    lambda t, z, c: cp.pos(1 - cp.multiply(t.signs, z)),
    lambda t, z, c: cp.square(cp.neg(cp.multiply(t.signs, z) - 1)),
    lambda t, z, c: cp.logistic(-cp.multiply(t.signs, z)),
    lambda t, z, c: cp.logistic(z) - cp.multiply(t.bits, z),
    lambda t, z, c: cp.exp(z) - cp.multiply(t.counts, z),
    lambda t, z, c: slack(t, c, z - t.y, 0.5 * (t.y - z)),
    lambda t, z, c: cp.square(slack(t, c, 1 - cp.multiply(t.signs, z), 0)),
    lambda t, z, c: split(t, z - t.y, c),
]
REDUCTIONS = [
    lambda t, loss: cp.mean(loss),
    lambda t, loss: cp.sum(loss + 0.01 * cp.norm1(t.w)) / t.n,
    lambda t, loss: (t.weights / t.n) @ loss,
    lambda t, loss: cp.sum(cp.multiply(t.mask / t.n, loss)),
    lambda t, loss: cp.maximum(cp.mean(loss[::2]), cp.mean(loss[1::2])),
    lambda t, loss: cp.cvar(loss, 0.65),
]
PENALTIES = [
    lambda t: 0.02 * cp.sum_squares(t.w),
    lambda t: 0.03 * cp.norm1(t.w),
    lambda t: 0.02 * cp.norm1(t.w - 0.1) + 0.01 * cp.sum(cp.square(t.w)),
    lambda t: 0.05 * cp.norm(t.w),
    lambda t: 0.03 * cp.tv(t.w) + 0.01 * cp.norm_inf(t.w),
    lambda t: 0.02 * cp.sum(cp.huber(t.w, 0.1)),
]
CONSTRAINTS = [
    lambda t, X: [],
    lambda t, X: [t.w >= -0.1, t.w <= 0.2],
    lambda t, X: t.simplex,
    lambda t, X: [cp.norm(t.w) <= 0.3],
    lambda t, X: [cp.log_sum_exp(t.w) <= np.log(t.d) - 0.1],
    lambda t, X: [X @ t.w <= t.weights],
    lambda t, X: [cp.mean(cp.abs(X @ t.w)) <= 0.2, cp.mean(X @ t.w) >= -0.001],
    lambda t, X: [cp.cvar(X @ t.w, 0.8) <= 0.3, cp.sum_squares(X @ t.w) <= 0.1 * t.n],
]


def random_problem(seed):
    rng = np.random.default_rng(seed)
    t = Table(int(rng.integers(70, 300)), int(rng.integers(2, 7)), seed)

    def draw(options):
        return options[rng.integers(len(options))]

    X, constraints = draw(STORAGES)(t.X), []
    loss = draw(REDUCTIONS)(t, draw(LOSSES)(t, draw(SCORES)(t, X, constraints), constraints))
    objective = loss + draw(PENALTIES)(t)
    constraints += draw(CONSTRAINTS)(t, X)
    return cp.Problem(cp.Maximize(-objective) if rng.random() < 0.3 else cp.Minimize(objective), constraints)


def exact_value(problem):
    for variable in problem.variables():
        variable.value = None  # CVXPY 1.9 cannot reduce a cvar whose argument has a value
    return problem.solve(solver=cp.CLARABEL, ignore_dpp=True)


def lagrangian_bound(problem):
    """The least of the Lagrangian at the constraints' duals, within a box around the solution."""
    sign = -1 if isinstance(problem.objective, cp.Maximize) else 1
    prices = sum(cp.sum(cp.multiply(each.dual_value, each.expr)) for each in problem.constraints)
    box = [cp.abs(variable - variable.value) <= 0.1 for variable in problem.variables()]
    relaxed = cp.Problem(cp.Minimize(sign * problem.objective.expr + prices), box)
    return sign * exact_value(relaxed)


@pytest.mark.filterwarnings("ignore:Solution may be inaccurate")
@pytest.mark.parametrize("seed", range(40))
def test_random_model(seed):
    problem = random_problem(seed)
    value = problem.solve(solver=cvx_sa.SA_IPM)
    assert problem.status == cp.OPTIMAL
    assert value == pytest.approx(problem.objective.value, rel=1e-7)
    assert all(np.max(constraint.violation()) <= 1e-6 for constraint in problem.constraints)
    assert value == pytest.approx(lagrangian_bound(problem), rel=1e-5), "the duals are not optimal"
    assert value == pytest.approx(exact_value(problem), rel=1e-6)
