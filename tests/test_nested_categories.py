"""Towns within regions: redundant columns, tiny groups and exact fits, against each town solved alone."""

import cvxpy as cp
import numpy as np
import pytest
from scipy.optimize import minimize_scalar

from cvx_sa import SA_IPM


def towns(rows, count=40, seed=0):
    rng = np.random.default_rng(seed)
    town = rng.zipf(1.3, rows) % count
    X = np.c_[np.ones(rows), np.eye(count // 5)[town // 5, 1:], np.eye(count)[town, 1:]]
    return X, town, 2000.0 + rng.integers(30, size=rows)


def town_by_town(loss, town, y):
    groups = (y[town == k] - 2000 for k in np.unique(town))
    return sum(minimize_scalar(lambda b, own=own: loss(b - own).sum(), (0, 30)).fun for own in groups) / len(
        y
    )


@pytest.mark.parametrize("seed", range(3))
def test_two_terms_whose_slopes_cancel_along_redundant_columns(seed):
    X, town, y = towns(20_000, seed=seed)
    r = X @ cp.Variable(X.shape[1]) - y
    problem = cp.Problem(cp.Minimize(cp.mean(0.9 * cp.square(cp.neg(r)) + 0.1 * cp.square(cp.pos(r)))))
    expected = town_by_town(lambda r: np.where(r < 0, 0.9, 0.1) * r**2, town, y)
    assert problem.solve(solver=SA_IPM) == pytest.approx(expected, rel=1e-8) and problem.status == cp.OPTIMAL


@pytest.mark.parametrize("seed", range(3))
def test_a_power_of_three_halves_on_towns_of_one_row(seed):
    """A Newton step only mirrors such a row's residual."""
    X, town, y = towns(700, 150, seed)
    problem = cp.Problem(cp.Minimize(cp.mean(cp.power(cp.abs(X @ cp.Variable(X.shape[1]) - y), 1.5))))
    expected = town_by_town(lambda r: np.abs(r) ** 1.5, town, y)
    assert problem.solve(solver=SA_IPM) == pytest.approx(expected, rel=1e-8) and problem.status == cp.OPTIMAL


def test_a_minimax_fit_keeps_what_its_sample_found():
    """Its objective alone would always prefer the start."""
    _, town, _ = towns(20_000)
    y = 5 + np.random.default_rng(0).standard_t(4, len(town))
    problem = cp.Problem(cp.Minimize(cp.norm_inf(np.eye(40)[town] @ cp.Variable(40) - y)))
    assert problem.solve(solver=SA_IPM) == pytest.approx(max(np.ptp(y[town == k]) for k in range(40)) / 2)
    assert problem.solver_stats.extra_stats.passes < 12


@pytest.mark.parametrize("dust", [1e-6, 1e-30])
@pytest.mark.parametrize("loss", [lambda r: cp.mean(cp.pos(r)), cp.norm_inf])
def test_the_dust_of_absent_categories_hides_no_gain(loss, dust):
    """Only a ridge holds their coefficients, which a warm start finds near zero."""
    rng = np.random.default_rng(0)
    X = np.c_[rng.normal(size=(300, 3)), np.zeros((300, 80))]
    labels, w = np.sign(X[:, 0] + rng.normal(size=300)), cp.Variable(83)
    objective = cp.Minimize(loss(1 + X[:, 1] - cp.multiply(labels, X @ w)) + 1e-4 * cp.sum_squares(w[3:]))
    expected = cp.Problem(objective).solve(solver=cp.CLARABEL)
    w.value = np.append(np.full(3, 0.01), np.full(80, dust))
    assert cp.Problem(objective).solve(solver=SA_IPM, warm_start=True) == pytest.approx(expected, rel=1e-7)
