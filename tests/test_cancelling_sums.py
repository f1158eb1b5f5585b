"""A constant column that the model centres, against answers without that column."""

import cvxpy as cp
import numpy as np
import pytest

from cvx_sa import SA_IPM

MEANS = {
    "of the scores": lambda X, w, weights: cp.mean(X @ w),
    "of the columns": lambda X, w, weights: X.mean(axis=0) @ w,
    "weighted": lambda X, w, weights: weights @ (X @ w),
}
LOSSES = {
    "poisson": lambda z, y: cp.maximum(cp.sum(cp.exp(z)) - y @ z, -1e3),
    "3-norm": lambda z, y: cp.pnorm(z - y, 3),
}


@pytest.mark.parametrize("columns, level", [(3, 1.0), (40, 7.3)])
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("mean", MEANS)
def test_its_rounding_buys_no_intercept(mean, loss, columns, level):
    rng = np.random.default_rng(0)
    X, y, weights = rng.normal(size=(12, columns)), rng.poisson(3, 12) + 1.0, rng.dirichlet(np.ones(12))

    def solve(X, solver):
        w = cp.Variable(X.shape[1])
        fit = LOSSES[loss](X @ w - MEANS[mean](X, w, weights), y)
        return cp.Problem(cp.Minimize(fit + cp.sum_squares(w[:columns]))).solve(solver=solver)

    expected = solve(X, cp.CLARABEL)
    assert solve(np.column_stack([X, np.full(12, level)]), SA_IPM) == pytest.approx(expected, rel=1e-6)


LIMITS = {
    "parity": lambda X, w, z, group: cp.mean(z[group]) == cp.mean(z[~group]),
    "mean score": lambda X, w, z, group: cp.mean(z) <= 1,
    "contrast": lambda X, w, z, group: (group / group.sum() - ~group / np.sum(~group)) @ z <= 0.05,
    "means of groups": lambda X, w, z, group: (X[group].mean(axis=0) - X[~group].mean(axis=0)) @ w == 0,
}


def long_table():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(4000, 3))
    return X, X @ [1, 2, 3] + rng.normal(size=4000) + 5, X[:, 0] + rng.normal(size=4000) > 0.5


@pytest.mark.parametrize("level", [7.3, 1.7e9 + 0.3])
@pytest.mark.parametrize("limit", LIMITS)
def test_its_rounding_lifts_no_limit_on_a_mean_of_many_rows(limit, level):
    X, y, group = long_table()

    def solve(X, solver):
        w = cp.Variable(X.shape[1])
        z = X @ w + cp.Variable() - X.mean(axis=0) @ w
        problem = cp.Problem(cp.Minimize(cp.sum_squares(z - y) / len(y)), [LIMITS[limit](X, w, z, group)])
        return problem.solve(solver=solver), problem.objective.value

    expected = solve(X, cp.CLARABEL)
    assert solve(np.column_stack([X, np.full(len(X), level)]), SA_IPM) == pytest.approx(expected, rel=1e-7)


@pytest.mark.parametrize("share", [1.0, 0.005])
def test_a_budget_keeps_the_entry_of_a_huge_constant_column(share):
    """That unknown costs nothing, so it takes up the budget."""
    X, y, _ = long_table()
    table, w = np.column_stack([X, np.full(len(X), 1.7e15)]), cp.Variable(4)
    loss = cp.sum_squares(table @ w - table.mean(axis=0) @ w - y)
    cp.Problem(cp.Minimize(loss), [np.array([1, 1, 1, share]) @ w == 0]).solve(solver=SA_IPM)
    assert w.value[:3] == pytest.approx(np.linalg.lstsq(X - X.mean(axis=0), y)[0], rel=1e-6)
