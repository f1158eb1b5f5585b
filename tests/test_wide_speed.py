"""What makes the method for wide data quick, by counts of passes, and that it changes no answer."""

import tracemalloc

import cvxpy as cp
import numpy as np
import pytest

import cvx_sa
from benchmarks.families import make
from cvx_sa import SA_IPM
from cvx_sa.algorithms import wide
from cvx_sa.algorithms.wide import factor
from cvx_sa.algorithms.wide.correlations import Correlations
from cvx_sa.rows.threads import Workers


@pytest.fixture(autouse=True)
def wide_without_factors(monkeypatch):
    monkeypatch.setattr(wide, "NARROW", 1)
    monkeypatch.setattr(wide, "WIDE", 1)
    monkeypatch.setattr(wide, "LARGEST_MATRIX", 0)
    monkeypatch.setattr(factor, "LARGEST_FACTOR", 0)


def passes(problem):
    problem.solve(solver=SA_IPM)
    assert problem.status == cp.OPTIMAL
    return problem.solver_stats.extra_stats.passes


def exact(problem):
    fresh = cp.Problem(problem.objective, problem.constraints)
    return fresh.solve(solver=cp.CLARABEL, tol_gap_abs=1e-10, tol_gap_rel=1e-10, tol_feas=1e-10)


@pytest.mark.parametrize("step", [1, 2], ids=["all columns", "every other"])
@pytest.mark.parametrize("ridge", [0.0, 1.0])
def test_the_whitener_inverts_a_chain_of_correlations(step, ridge):
    rng = np.random.default_rng(0)
    truth = 0.9 ** np.abs(np.subtract.outer(np.arange(300), np.arange(300)))
    sample = rng.standard_normal((1000, 300)) @ np.linalg.cholesky(truth).T * np.logspace(-30, 30, 300)
    columns = np.arange(0, 300, step)
    root = Correlations(sample, Workers()).whitener(columns, np.full(len(columns), ridge)).toarray()
    matrix = truth[np.ix_(columns, columns)] + ridge * np.eye(len(columns))
    assert np.linalg.cond(root @ matrix @ root.T) < 3


def test_correlated_columns_in_any_order_sign_and_place_take_few_passes():
    instance, rng = make("logistic", rows=3000, features=150), np.random.default_rng(0)
    X = instance.X[:, 1 + rng.permutation(149)] + 5
    scores = X @ cp.multiply(rng.choice([-2.0, 3.0], 149), cp.Variable(149)) + cp.Variable()
    problem = cp.Problem(cp.Minimize(cp.mean(cp.logistic(-cp.multiply(instance.y, scores)))))
    assert passes(problem) < 60
    plain, _ = instance.problem()
    assert problem.value == pytest.approx(plain.solve(solver=SA_IPM), rel=2e-8)


def test_common_factors_do_not_mislead_the_preconditioner():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((3000, 200)) + rng.standard_normal((3000, 2)) @ rng.standard_normal((2, 200))
    y = X @ rng.standard_normal(200) + rng.standard_normal(3000)
    problem = cp.Problem(cp.Minimize(cp.sum_squares(X @ cp.Variable(200) - y)))
    assert passes(problem) < 50
    assert problem.value == pytest.approx(np.linalg.lstsq(X, y)[1][0], rel=1e-8)


def test_a_multinomial_takes_few_passes():
    assert passes(make("multinomial", rows=3000, features=60).problem()[0]) < 50


@pytest.mark.parametrize("extra", ["nothing", "bounds", "weighted ridge", "centred"])
def test_a_multinomial_with_intercepts_that_gains_a_lasso(extra):
    instance = make("multinomial", rows=120, features=9)
    W, b, penalty = cp.Variable((8, 3)), cp.Variable((1, 3)), cp.Parameter(nonneg=True)
    scores, labels = instance.X[:, 1:] @ W + np.ones((120, 1)) @ b, np.eye(3)[instance.y % 3]
    loss = cp.sum(cp.log_sum_exp(scores, axis=1)) - cp.sum(cp.multiply(labels, scores))
    ridge = cp.sum_squares(W @ np.diag([1, 5, 0.1]) if extra == "weighted ridge" else W) + cp.sum_squares(b)
    constraints = {"bounds": [W >= -0.1], "centred": [cp.sum(W, axis=1) == 0]}.get(extra, [])
    problem = cp.Problem(cp.Minimize(loss + ridge / 10 + penalty * cp.sum(cp.abs(W))), constraints)
    for penalty.value in (0.0, 0.02, 2.0):
        assert problem.solve(solver=SA_IPM) == pytest.approx(exact(problem), rel=2e-8)


def test_a_path_is_cheap_and_ends_at_the_cold_answer():
    instance, penalty = make("l1-logistic", rows=1500, features=100), cp.Parameter(nonneg=True)
    values, instance.penalty = instance.largest_penalty * np.geomspace(0.01, 0.008, 5), penalty
    problem, _ = instance.problem()
    for penalty.value in values:
        warm = passes(problem)
    cold, _ = instance.problem()
    assert warm < passes(cold) / 2
    assert problem.value == pytest.approx(cold.value, rel=2e-8)


def test_warm_starts_follow_targets_weights_and_data_that_change():
    rng = np.random.default_rng(0)
    X, w = rng.standard_normal((200, 20)), cp.Variable(20)
    y, weights = cp.Parameter(200), cp.Parameter(200, nonneg=True)
    problem = cp.Problem(cp.Minimize(weights @ cp.square(cvx_sa.data(X) @ w - y)))
    y.value, weights.value = rng.standard_normal(200), np.ones(200)
    for changed in (y, weights, X, y, weights):
        problem.solve(solver=SA_IPM)
        if changed is X:
            X *= rng.uniform(0.1, 10, X.shape)
        else:
            changed.value = rng.exponential(size=200)
        roots = np.sqrt(weights.value)
        optimum = np.linalg.lstsq(X * roots[:, None], y.value * roots)[1][0]
        assert problem.solve(solver=SA_IPM) == pytest.approx(optimum, rel=1e-8)


def test_a_tall_multinomial_with_a_spread_spectrum_takes_few_passes():
    instance, rng = make("multinomial", rows=5000, features=30), np.random.default_rng(0)
    instance.X = instance.X / np.arange(1, 31) @ np.linalg.qr(rng.standard_normal((30, 30)))[0] * 30
    assert passes(instance.problem()[0]) < 70


def test_a_lasso_finds_its_face_in_few_passes():
    assert passes(make("lasso", rows=4000, features=400).problem()[0]) < 45


def test_a_multinomial_needs_under_a_quarter_of_its_datas_memory():
    instance = make("multinomial", rows=20_000, features=200)
    problem, _ = instance.problem()
    tracemalloc.start()
    problem.solve(solver=SA_IPM, threads=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < instance.X.nbytes / 4
