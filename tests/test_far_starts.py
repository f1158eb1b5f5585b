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


@pytest.mark.parametrize("penalty", [cp.norm, cp.sum_squares])
@pytest.mark.parametrize("loss", [cp.sum_squares, cp.norm, cp.norm1, cp.norm_inf])
def test_a_budget_is_not_met_through_a_huge_column(loss, penalty):
    """The huge column's coefficient is too small to count in the budget or the penalty."""
    (X, y), w = table(200), cp.Variable(3)
    exact = cp.Problem(cp.Minimize(loss(X @ w - y) + penalty(w[1:])), [cp.sum(w[1:]) == 1])
    problem = cp.Problem(cp.Minimize(loss(X * [1e18, 1, 1] @ w - y) + penalty(w)), [cp.sum(w) == 1])
    expected = exact.solve(solver=cp.CLARABEL)
    assert problem.solve(solver=SA_IPM, warm_start=False) == pytest.approx(expected, rel=1e-7)


def test_steps_end_once_the_objective_is_below_its_floor():
    assert judge_realistic(800224, max_passes=20).solved


def test_a_faint_ridge_holds_separable_classes():
    """The loss is 1e-10 of the scores that cancel in it. The optimum is checked by its gradient."""
    (X, _), W, ridge = table(100), cp.Variable((3, 3)), 1e-15
    X = X + 2 * (labels := np.eye(3)[X.argmax(axis=1)])
    losses = cp.log_sum_exp(X @ W, axis=1) - cp.sum(cp.multiply(labels, X @ W), axis=1)
    problem = cp.Problem(cp.Minimize(cp.mean(losses) + ridge * cp.sum_squares(W)))
    problem.solve(solver=SA_IPM)
    scores = X @ W.value
    others = np.exp(scores - scores.max(axis=1, keepdims=True)) * (1 - labels)
    slopes = others - labels * others.sum(axis=1, keepdims=True)
    assert problem.status == cp.OPTIMAL
    assert X.T @ slopes / len(X) / ridge == pytest.approx(-2 * W.value, abs=1e-2)


def test_a_step_that_breaks_a_slack_limit_by_1e16_is_refused():
    assert judge_realistic(1900218).solved
