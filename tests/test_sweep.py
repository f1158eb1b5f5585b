"""Least squares on many rows, whose first pass is taken in pieces, against the normal equations."""

import cvxpy as cp
import numpy as np
import pytest

from cvx_sa import SA_IPM, data
from cvx_sa.algorithms.stored import sampling, search, stages

RNG = np.random.default_rng(0)
X = RNG.normal(size=(400_003, 6))
Y = X @ [1, -2, 0, 0, 0, 0] + RNG.normal(size=len(X))


@pytest.fixture(autouse=True)
def sweeps(monkeypatch):
    """Narrow tables then take the route of wider ones."""
    points, sweep = [], search.sweep
    monkeypatch.setattr(sampling, "wants_whole_hessian", lambda _: False)
    monkeypatch.setattr("cvx_sa.algorithms.stored.estimator.wants_whole_hessian", lambda _: False)
    monkeypatch.setattr(search, "sweep", lambda *all_: points.append(sweep(*all_)) or points[-1])
    return points


def lasso(table, targets, rest=0.0):
    w = cp.Variable(6)
    return cp.Problem(cp.Minimize(cp.sum_squares(table @ w - targets) + rest + 1e4 * cp.norm1(w)), [w <= 0.9])


def optimum(table, targets):
    R = np.linalg.qr(np.c_[table, targets], mode="r")
    return lasso(R[:6, :6], R[:6, 6], R[6, 6] ** 2).solve(solver=cp.CLARABEL, tol_gap_rel=1e-12)


@pytest.mark.parametrize("seed", range(4))
def test_two_passes_reach_the_optimum_and_the_gap_covers_the_error(seed, sweeps):
    problem = lasso(data(X), Y)
    error, report = problem.solve(solver=SA_IPM, seed=seed) - optimum(X, Y), problem.solver_stats.extra_stats
    assert sweeps and report.passes < 2.5
    assert -1e-4 < error <= report.gap + 1e-4 < 1e-8 * problem.value + 1e-4


@pytest.mark.parametrize("key", [Y, X[:, 0], np.abs(X[:, 1]), Y - X[:, 0] + 2 * X[:, 1]], ids=range(4))
def test_a_sorted_table_gives_the_same_answer_in_few_passes(key, sweeps):
    order = np.argsort(key)
    problem = lasso(data(X[order]), Y[order])
    assert problem.solve(solver=SA_IPM) == pytest.approx(optimum(X, Y), rel=1e-8)
    assert sweeps and problem.solver_stats.extra_stats.passes < 3.5


@pytest.mark.parametrize("row", [5, 200_001, 400_002])
def test_an_outlier_that_the_sample_misses_is_fitted(row, sweeps):
    table = X.copy()
    table[row] = 1e5
    assert lasso(data(table), Y).solve(solver=SA_IPM) == pytest.approx(optimum(table, Y), rel=1e-8)
    assert sweeps


def test_a_nan_that_the_sample_misses_is_named():
    table = X.copy()
    table[300_001, 2] = np.nan
    with pytest.raises(ValueError, match="NaN at row 300001, column 2"):
        lasso(data(table), Y).solve(solver=SA_IPM)


def test_the_threads_do_not_change_the_answer():
    assert len({lasso(data(X), Y).solve(solver=SA_IPM, threads=threads) for threads in (1, 3)}) == 1


@pytest.mark.parametrize("heavy", [1e4, 1e5])
def test_a_heavy_weight_in_the_sample_does_not_hide_the_error(heavy, monkeypatch):
    samples, draw = [], stages._one_from_each_stretch
    monkeypatch.setattr(stages, "_one_from_each_stretch", lambda *a: samples.append(draw(*a)) or samples[-1])
    table, weights, w = np.random.default_rng(1).normal(size=(len(Y), 30)), np.ones(len(Y)), cp.Variable(30)
    cp.Problem(cp.Minimize(cp.sum_squares(data(table) @ w - Y))).solve(solver=SA_IPM)
    weights[samples[0][77]] = heavy
    problem = cp.Problem(cp.Minimize(weights @ cp.square(data(table) @ w - Y)))
    best = np.linalg.solve(table.T * weights @ table, weights * Y @ table)
    error = problem.solve(solver=SA_IPM, tol=1e-5) - weights @ (table @ best - Y) ** 2
    assert error <= problem.solver_stats.extra_stats.gap <= 1e-5 * problem.value
