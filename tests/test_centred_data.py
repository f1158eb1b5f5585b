"""The means of centred columns are rounding noise, which must not set the units of a solve."""

import cvxpy as cp
import numpy as np
import pytest

from cvx_sa import SA_IPM


def standardised(rows, dtype):
    """With a response that is always positive, so at the start every row pulls the same way."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, 6)).astype(dtype)
    X = ((X - X.mean(axis=0)) / X.std(axis=0)).astype(float)
    return X, 100 + X @ np.arange(6) + rng.normal(size=rows)


def assert_agrees(problem):
    expected = problem.solve(solver=cp.CLARABEL, tol_gap_rel=1e-10, tol_gap_abs=1e-10)
    problem.solve(solver=SA_IPM, warm_start=False)
    assert problem.status == cp.OPTIMAL
    assert problem.objective.value == pytest.approx(expected, rel=1e-7)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("loss", [cp.abs, cp.huber, lambda r: cp.maximum(0.9 * r, -0.1 * r)])
@pytest.mark.parametrize("group_penalty", [0, 0.01])
def test_robust_regression_on_standardised_columns(dtype, loss, group_penalty):
    (X, y), w, b = standardised(400, dtype), cp.Variable(6), cp.Variable()
    penalty = group_penalty and group_penalty * (cp.norm(w[:2]) + cp.norm(w[2:]))
    assert_agrees(cp.Problem(cp.Minimize(cp.mean(loss(y - X @ w - b)) + penalty)))


@pytest.mark.parametrize("loss", [cp.abs, cp.square])
@pytest.mark.parametrize("penalty", [cp.tv, lambda w: cp.norm(w[:2]) + cp.norm(w[2:])])
def test_a_constraint_on_the_mean_prediction(loss, penalty):
    (X, y), w, b = standardised(400, np.float64), cp.Variable(6), cp.Variable()
    objective = cp.mean(loss(y - X @ w - b)) + 0.01 * penalty(w)
    assert_agrees(cp.Problem(cp.Minimize(objective), [cp.mean(X @ w + b) >= 100.5]))


@pytest.mark.parametrize("rows", [49, 394])  # for both, n·(1/n) is not 1
@pytest.mark.parametrize("loss", [cp.abs, cp.huber, cp.square, lambda r: cp.exp(r / 10)])
@pytest.mark.parametrize("constant", [0.1, 7.3, "intercept"])
def test_a_constant_less_its_mean_is_no_feature(rows, loss, constant):
    (X, y), w, b = standardised(rows, np.float64), cp.Variable(7), cp.Variable()
    y = y + np.random.default_rng(1).exponential(3, rows)
    plain = cp.Problem(cp.Minimize(cp.mean(loss(X @ w[:6] - y + y.mean()))))
    expected = plain.solve(solver=cp.CLARABEL)
    if constant == "intercept":
        residual = X @ w[:6] + b - y
    else:
        residual = np.column_stack([X, np.full(rows, constant)]) @ w - y
    problem = cp.Problem(cp.Minimize(cp.mean(loss(residual - cp.mean(residual)))))
    assert problem.solve(solver=SA_IPM) == pytest.approx(expected, rel=1e-6)
    assert problem.status == cp.OPTIMAL
    assert all(np.abs(variable.value).max() < 1e3 for variable in problem.variables())


def test_a_column_that_is_constant_only_at_first_is_kept():
    X, w = np.full((1000, 1), 5.0), cp.Variable(1)
    X[-2:, 0] = 4, 6
    problem = cp.Problem(cp.Minimize(cp.norm1(X @ w - cp.mean(X @ w) - 3 * (X[:, 0] - 5))))
    problem.solve(solver=SA_IPM)
    assert w.value == pytest.approx([3])


@pytest.mark.parametrize("rows", [1000, 20_000])
def test_a_day_of_unix_times_beside_an_intercept(rows):
    (X, y), w, b = standardised(rows, np.float64), cp.Variable(7), cp.Variable()
    days = np.random.default_rng(1).random(rows)
    least = np.linalg.lstsq(np.column_stack([X, days, np.ones(rows)]), y + days)[1][0]
    residual = np.column_stack([X, 1.7e9 + 86_400 * days]) @ w + b - (y + days)
    problem = cp.Problem(cp.Minimize(cp.sum_squares(residual)))
    assert problem.solve(solver=SA_IPM) == pytest.approx(least, rel=1e-8)
    assert problem.status == cp.OPTIMAL


@pytest.mark.parametrize("seed", range(10))
def test_redundant_columns_leave_a_gamma_model_bounded(seed):
    rng = np.random.default_rng(seed)
    X = np.c_[rng.normal(size=(300, 3)), np.eye(3)[rng.integers(0, 3, 300)]]
    y, w = rng.poisson(np.exp(X[:, 0] / 2)) + 1.0, cp.Variable(7)

    def gamma(z):
        return cp.Problem(cp.Minimize(cp.mean(z + cp.multiply(y, cp.exp(-z)))))

    expected = gamma(X @ cp.Variable(6)).solve(solver=cp.CLARABEL)
    twins = np.c_[X, X[:, 0]]
    problem = gamma(twins @ w - twins.mean(axis=0) @ w + cp.Variable())
    for _ in range(2):  # the second solve starts where the gradient is only rounding
        assert (problem.solve(solver=SA_IPM), problem.status) == (pytest.approx(expected), cp.OPTIMAL)
