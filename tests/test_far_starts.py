"""Starts whose scores are far from those of the optimum."""

import cvxpy as cp
import numpy as np
import pytest

from benchmarks.realistic_models import judge_realistic
from cvx_sa import SA_IPM


def table(rows):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, 3))
    return X, X @ [1, 2, 3] + rng.normal(size=rows)


def softest_maximum(errors):
    return cp.log_sum_exp(cp.hstack([errors, -errors]))


@pytest.mark.parametrize("shift", [100, -1e3, 1e5])
@pytest.mark.parametrize("rows", [150, 20_000])
def test_a_log_sum_exp_of_scores_that_start_far_out(rows, shift):
    (X, y), w, b = table(rows), cp.Variable(3), cp.Variable()
    for problem in (
        lambda shift: cp.Problem(cp.Minimize(softest_maximum(X @ w + b - y - shift))),
        lambda shift: cp.Problem(cp.Minimize(cp.log_sum_exp(shift - X @ w) - shift), [cp.sum(w) == 1]),
    ):
        far, near = (problem(each).solve(solver=SA_IPM, warm_start=False) for each in (shift, 0))
        assert far == pytest.approx(near, rel=1e-7)


def test_a_power_whose_newton_step_mirrors_the_scores():
    (X, y), w, b = table(300), cp.Variable(3), cp.Variable()
    problem = cp.Problem(cp.Minimize(cp.mean(cp.power(cp.abs(X @ w + b - y - 30), 1.5))))
    expected = cp.Problem(cp.Minimize(cp.mean(cp.power(cp.abs(X @ w + b - y), 1.5)))).solve(cp.CLARABEL)
    assert problem.solve(solver=SA_IPM, warm_start=False) == pytest.approx(expected, rel=1e-6)
    assert problem.solver_stats.extra_stats.passes < 40


@pytest.mark.parametrize("limit", [lambda w, size: cp.norm(w) <= size, lambda w, size: cp.sum(w) == size])
def test_a_new_limit_does_not_throw_the_scores_of_raw_columns(limit):
    (X, y), size = table(200), cp.Parameter()
    spreads, means = np.array([1, 2, 3e4]), np.array([0, 1990, 5e4])

    def problem(X, units):
        w = cp.Variable(3)
        errors = X @ w + cp.Variable() - y
        return cp.Problem(cp.Minimize(softest_maximum(errors)), [limit(w / units, size)])

    raw, clean = problem(X * spreads + means, np.ones(3)), problem(X, spreads)
    for size.value in 1.0, 0.3, 0.1:
        assert raw.solve(solver=SA_IPM) == pytest.approx(
            clean.solve(solver=SA_IPM, warm_start=False), rel=1e-7
        )


@pytest.mark.parametrize("seed", [1500170, 1500308])
def test_a_budget_of_a_million_does_not_start_from_the_least_variance(seed):
    assert judge_realistic(seed).solved
