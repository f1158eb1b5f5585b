"""Optima at which the scores vanish, so that the data gives the objective no scale."""

import cvxpy as cp
import numpy as np
import pytest

from benchmarks.realistic_models import realistic_model
from cvx_sa import SA_IPM

ROWS = 2500
RISKS = {
    "deviation": lambda gains, mean: cp.norm(gains - mean) / np.sqrt(ROWS),
    "absolute deviation": lambda gains, mean: cp.mean(cp.abs(gains - mean)),
    "semivariance": lambda gains, mean: cp.sum_squares(cp.neg(gains - mean)) / ROWS,
    "cvar": lambda gains, _: cp.cvar(-gains, 0.9),
    "worst": lambda gains, _: cp.max(-gains),
}


def portfolio(risk, cash=None, unit=1.0):
    returns = 0.01 + 0.1 * np.random.default_rng(0).normal(size=(ROWS, 4))
    if cash is not None:
        returns[:, 0] = cash
    w = cp.Variable(4, nonneg=True)
    mean = unit * returns.mean(axis=0) @ w
    return w, RISKS[risk](unit * returns @ w, mean), mean


def solved(objective, constraints):
    problem = cp.Problem(cp.Minimize(objective), constraints)
    problem.solve(solver=SA_IPM)
    assert problem.status == cp.OPTIMAL
    return problem


@pytest.mark.parametrize("unit", [1e-9, 1.0, 1e9])
@pytest.mark.parametrize("risk", RISKS)
def test_the_least_risk_is_to_stay_out(risk, unit):
    w, measure, _ = portfolio(risk, unit=unit)
    solved(measure, [cp.sum(w) <= 1])
    assert w.value == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize("cash", [0.0, 0.001])
@pytest.mark.parametrize("risk", RISKS)
def test_the_least_risk_is_all_in_cash(risk, cash):
    w, measure, _ = portfolio(risk, cash)
    solved(measure, [cp.sum(w) == 1])
    assert w.value == pytest.approx([1, 0, 0, 0], abs=1e-7)


@pytest.mark.parametrize("risk", ["absolute deviation", "semivariance", "cvar"])
def test_a_limit_of_no_risk(risk):
    w, measure, mean = portfolio(risk, cash=0.0 if risk == "cvar" else 0.001)
    problem = solved(-mean, [cp.sum(w) == 1, measure <= 0])
    assert w.value == pytest.approx([1, 0, 0, 0], abs=1e-7)
    assert problem.solver_stats.extra_stats.gap < 1e-10


@pytest.mark.parametrize("seed", range(8))
def test_mean_and_variance_with_a_riskless_asset(seed):
    """Centring leaves its column as rounding noise, of either sign."""
    rng, w = np.random.default_rng(seed), cp.Variable(3, nonneg=True)
    returns = np.column_stack([np.full(ROWS, 0.01), 0.03 + 0.2 * rng.normal(size=(ROWS, 2))])
    mean, covariance = returns.mean(axis=0), np.cov(returns[:, 1:].T, bias=True)
    problem = solved(cp.sum_squares(returns @ w - mean @ w) / ROWS - mean @ w, [cp.sum(w) <= 1])
    excess = mean[1:] - 0.01
    assert problem.value == pytest.approx(-0.01 - excess @ np.linalg.solve(covariance, excess) / 4, rel=1e-8)


def test_a_tiny_optimum_in_a_loose_box_is_not_taken_for_zero():
    X, w = 1e6 * np.random.default_rng(0).normal(size=(ROWS, 1)), cp.Variable(1)
    problem = solved(cp.sum_squares(cp.pos(X @ w)) - cp.sum(w), [w <= 1e9, w >= -1e9])
    assert problem.value == pytest.approx(-0.25 / np.sum(np.maximum(X, 0) ** 2), rel=1e-8, abs=0)


@pytest.mark.parametrize("noise", [1e-3, 1e-6, 1e-9])
def test_the_norm_of_a_nearly_exact_fit(noise):
    rng, w = np.random.default_rng(0), cp.Variable(4)
    X = rng.normal(size=(ROWS, 4))
    y = X @ np.arange(4) + noise * rng.normal(size=ROWS)
    least = np.sqrt(np.linalg.lstsq(X, y)[1][0])
    assert solved(cp.norm(X @ w - y), []).value == pytest.approx(least, rel=1e-8, abs=1e-13)


@pytest.mark.parametrize("unit", [1.0, 1e9])
@pytest.mark.parametrize("share", [0.9, 1.1])
def test_the_least_penalty_within_a_budget_for_the_loss(share, unit):
    rng, w = np.random.default_rng(0), cp.Variable(4)
    X = rng.normal(size=(300, 4))
    y = X @ np.arange(4) + rng.normal(size=300)
    penalty = cp.norm1(cp.diff(w)) + cp.norm(w[:2]) + cp.norm(w[2:])
    limits = [cp.sum_squares(by * X @ w - by * y) <= share * by**2 * y @ y for by in (unit, 1.0)]
    ours = solved(penalty, limits[:1]).value
    assert ours == pytest.approx(cp.Problem(cp.Minimize(penalty), limits[1:]).solve(cp.CLARABEL), abs=1e-6)


SMOOTH_RISKS = {
    "variance": cp.var,
    "deviation": cp.std,
    "semivariance": lambda gains: cp.sum_squares(cp.neg(gains - cp.mean(gains))),
    "huber": lambda gains: cp.mean(cp.huber(gains - cp.mean(gains))),
    "fourth moment": lambda gains: cp.mean(cp.power(gains - cp.mean(gains), 4)),
}


@pytest.mark.parametrize(
    ("risk", "limit"),
    [(risk, 0.0) for risk in SMOOTH_RISKS] + [("variance", 2e-35), ("deviation", 2e-35), ("deviation", 1e-9)],
)
def test_a_smooth_risk_limited_to_zero_finds_the_best_hedge(risk, limit):
    """Cash pays 0.001, and equal parts of the next two assets pay 0.01."""
    returns = 0.01 + 0.1 * np.random.default_rng(0).normal(size=(ROWS, 5))
    returns[:, 0], returns[:, 2] = 0.001, 0.02 - returns[:, 1]
    w = cp.Variable(5, nonneg=True)
    constraints = [SMOOTH_RISKS[risk](returns @ w) <= limit, cp.sum(w) == 1]
    assert solved(-returns.mean(axis=0) @ w, constraints).value == pytest.approx(-0.01, rel=1e-7)


def test_the_worst_loss_is_least_with_cash_or_nothing_held():
    """Its steps come ever nearer to zero, where all the rows tie."""
    problem, _, description = realistic_model(3062, most_rows=60_000)
    assert "cash, idle money, box, worst" in description
    assert problem.solve(solver=SA_IPM) == pytest.approx(0, abs=1e-15)
    assert problem.status == cp.OPTIMAL


def test_a_cost_that_is_only_noise_does_not_upset_the_steps():
    returns = np.random.default_rng(0).normal(size=(2000, 5))
    returns += np.eye(5)[1] - returns.mean(axis=0)
    w = cp.Variable(5)
    constraints = [cp.sum(w) == 1, w >= -0.2, w <= 0.6, cp.std(returns @ w) <= 2]
    assert solved(-returns.mean(axis=0) @ w, constraints).value == pytest.approx(-0.6, rel=1e-7)


def test_a_start_far_out_does_not_make_a_fit_pass_for_perfect():
    rng, w = np.random.default_rng(0), cp.Variable(3)
    X, y = rng.normal(size=(100, 3)), rng.normal(size=100)
    w.value = np.full(3, 1e14)
    problem = cp.Problem(cp.Minimize(cp.sum_squares(X @ w - y)))
    assert problem.solve(solver=SA_IPM, warm_start=True) == pytest.approx(
        np.linalg.lstsq(X, y)[1][0], rel=1e-8
    )


def test_a_wild_price_of_a_limit_does_not_excuse_the_objective():
    rng = np.random.default_rng(0)
    returns, w = rng.uniform(0, 0.03, 4) + 0.1 * rng.normal(size=(12_000, 4)), cp.Variable(4, nonneg=True)
    returns[:, 0] = 0.001
    mean = returns.mean(axis=0) @ w
    constraints = [cp.mean(cp.huber(returns @ w - mean, 0.1)) <= 2e-35, cp.sum(w) <= 1]
    assert solved(-mean, constraints).value == pytest.approx(-0.001, rel=1e-7)


@pytest.mark.parametrize("spread", [lambda X, w: cp.std(w), lambda X, w: cp.std(X @ w)], ids=["w", "scores"])
def test_a_minimax_fit_of_zeros_under_a_limit_that_sizes_no_coefficient(spread):
    X, w = np.random.default_rng(0).normal(size=(200, 8)), cp.Variable(8)
    problem = cp.Problem(cp.Minimize(cp.max(cp.abs(X @ w - np.zeros(200)))), [spread(X, w) <= 10])
    assert problem.solve(solver=SA_IPM) == pytest.approx(0, abs=1e-12) and problem.status == cp.OPTIMAL
    assert w.value == pytest.approx(0, abs=1e-12)
