"""Optima at which most rows tie on their kink, against closed forms and the optimality conditions."""

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp

from cvx_sa import SA_IPM

ROWS = 30_000


def table(rows=ROWS, features=6, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, features))
    return X, X[:, 0] + rng.logistic(size=rows)


def solved(objective, constraints=()):
    problem = cp.Problem(cp.Minimize(objective), list(constraints))
    problem.solve(solver=SA_IPM)
    assert problem.status == cp.OPTIMAL
    return problem


@pytest.mark.parametrize("held", [np.asarray, np.sign, lambda X: sp.csr_array(np.sign(X))])
def test_a_rare_class_is_never_predicted_and_the_duals_prove_it(held):
    X, latent = table()
    X, y = held(X), np.where(latent > np.quantile(latent, 0.97), 1.0, -1.0)
    w, b, slack = cp.Variable(6), cp.Variable(), cp.Variable(ROWS)
    margins = cp.multiply(y, X @ w + b) >= 1 - slack
    problem = solved(cp.sum(slack) + cp.sum_squares(w) / 2, [margins, slack >= 0])
    assert problem.value == pytest.approx(2 * np.sum(y > 0), rel=1e-8)
    alpha = margins.dual_value
    assert alpha.min() >= -1e-7 and alpha.max() <= 1 + 1e-7
    assert alpha @ y == pytest.approx(0, abs=1e-5)
    assert alpha.sum() - np.sum(((alpha * y) @ X) ** 2) / 2 == pytest.approx(problem.value, rel=1e-7)


def test_the_median_of_mostly_zeros():
    X, latent = table()
    y, w = np.maximum(latent - 2.5, 0), cp.Variable(6)
    assert solved(cp.norm1(X @ w + cp.Variable() - y)).value == pytest.approx(y.sum(), rel=1e-8)


@pytest.mark.parametrize("long_only", [False, True])
def test_the_least_risk_is_all_in_cash(long_only):
    returns = np.column_stack([np.full(ROWS, 0.01), 0.02 + 0.1 * table()[0]])
    w = cp.Variable(7, nonneg=long_only)
    assert solved(cp.cvar(-returns @ w, 0.9), [cp.sum(w) == 1]).value == pytest.approx(-0.01, rel=1e-8)


def test_classes_that_the_features_hardly_tell_apart():
    X, latent = table()
    one_hot, W = np.eye(3)[(latent > 3.5).astype(int) + (latent > 4.5)], cp.Variable((7, 3))
    scores = np.column_stack([X, np.ones(ROWS)]) @ W
    losses = cp.max(scores + 1 - one_hot, axis=1) - cp.sum(cp.multiply(one_hot, scores), axis=1)
    assert solved(cp.sum(losses)).value == pytest.approx(2 * one_hot[:, 1:].sum(), rel=1e-8)


@pytest.mark.parametrize("share", [0.2, 0.26, 0.3, 0.35])
def test_ties_that_are_only_just_optimal_or_only_just_not(share):
    X, latent = table(rows=9000, features=2, seed=1)
    y, w = np.where(latent > np.quantile(latent, 1 - share), 1.0, -1.0), cp.Variable(2)
    problem = solved(cp.mean(cp.pos(1 - cp.multiply(y, X @ w + cp.Variable()))))
    ours, tight = problem.value, {"tol_gap_abs": 1e-11, "tol_gap_rel": 1e-11, "tol_feas": 1e-11}
    assert ours == pytest.approx(problem.solve(solver=cp.CLARABEL, **tight), rel=1e-8)


def test_a_cvar_limit_with_room_to_spare_costs_no_more_passes():
    rng, w = np.random.default_rng(0), cp.Variable(5)
    returns, target = rng.normal(size=(200_000, 5)), rng.normal(size=5)
    objective = cp.Minimize(1 + cp.sum_squares(w - target))
    problem = cp.Problem(objective, [cp.cvar(-returns @ w, 0.95) <= 100])
    problem.solve(solver=SA_IPM)
    assert problem.status == cp.OPTIMAL and w.value == pytest.approx(target, abs=1e-4)
    assert problem.solver_stats.extra_stats.passes < 4


def lopsided(seed, rows=6000, features=64):
    X, latent = table(rows, features, seed)
    return X, latent + 3 * seed * X[:, 1]


@pytest.mark.parametrize("seed", [0, 1])
def test_a_rare_class_among_many_features_agrees_with_its_dual(seed):
    """With the first seed the class is not worth predicting, and with the second it is."""
    X, latent = lopsided(seed)
    y = np.where(latent > np.quantile(latent, 0.99), 1.0, -1.0)
    w, b, slack = cp.Variable(64), cp.Variable(), cp.Variable(len(y))
    margins = cp.multiply(y, X @ w + b) >= 1 - slack
    problem = solved(cp.sum(slack) + cp.sum_squares(w) / 2, [margins, slack >= 0])
    alpha = margins.dual_value
    assert alpha.min() >= -1e-7 and alpha.max() <= 1 + 1e-7
    assert alpha @ y == pytest.approx(0, abs=1e-5)
    assert alpha.sum() - np.sum(((alpha * y) @ X) ** 2) / 2 == pytest.approx(problem.value, rel=1e-7)


def test_a_far_quantile_among_many_features_has_balanced_slopes():
    X, y = lopsided(2)
    w, above, below = cp.Variable(64), cp.Variable(len(y)), cp.Variable(len(y))
    fit = X @ w + cp.Variable() + above - below == y
    problem = solved(0.99 * cp.sum(above) + 0.01 * cp.sum(below), [fit, above >= 0, below >= 0])
    slopes = -fit.dual_value
    assert slopes.min() >= -0.01 - 1e-8 and slopes.max() <= 0.99 + 1e-8
    np.testing.assert_allclose([*slopes @ X, slopes.sum()], 0, atol=1e-6)
    assert slopes @ y == pytest.approx(problem.value, rel=1e-8)
