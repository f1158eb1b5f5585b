"""Columns of very different sizes, whose coefficients share a norm, a box or a budget."""

import cvxpy as cp
import numpy as np
import pytest

from cvx_sa import SA_IPM

HOLDS = {
    "box": lambda w: [cp.abs(w) <= 0.2],
    "ball": lambda w: [cp.norm(w) <= 0.3],
    "loose ball": lambda w: [cp.norm(w) <= 100],
    "diamond": lambda w: [cp.norm1(w) <= 0.4],
    "two balls": lambda w: [cp.norm(w[:2]) <= 0.3, cp.norm(w[2:]) <= 0.3],
    "budget": lambda w: [cp.sum(w) == 0.3],
    "two budgets": lambda w: [w >= 0, cp.sum(w[:2]) == 1, cp.sum(w[2:]) == 1],
}
LOSSES = {
    "squares": lambda r: cp.mean(cp.square(r)),
    "exponential": lambda r: cp.mean(cp.exp(r)),
    "absolute": lambda r: cp.mean(cp.abs(r)),
}


def table(rows):
    """Two ordinary columns, and six more that outnumber them."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, 8))
    return X, np.sign(X[:, 0] + X[:, -1] + 2 * rng.normal(size=rows))


def sizes(size):
    return np.r_[1, 1, np.full(6, size)]


def posed(loss, X, y, hold, units=1.0):
    w = cp.Variable(8)
    margins = cp.multiply(y, X @ w + cp.Variable())
    return cp.Problem(cp.Minimize(LOSSES[loss](1 - margins)), HOLDS[hold](cp.multiply(units, w)))


def assert_agrees(problem, clean):
    expected = clean.solve(solver=cp.CLARABEL)
    assert (problem.solve(solver=SA_IPM), problem.status) == (pytest.approx(expected, rel=1e-7), cp.OPTIMAL)


@pytest.mark.parametrize("hold", ["box", "ball", "diamond", "two balls", "two budgets"])
@pytest.mark.parametrize(("rows", "size"), [(20, 1e-36), (300, 1e-20)])
@pytest.mark.parametrize("loss", LOSSES)
def test_columns_of_noise_count_as_zeros(loss, rows, size, hold):
    X, y = table(rows)
    assert_agrees(posed(loss, X * sizes(size), y, hold), posed(loss, X * sizes(0), y, hold))


@pytest.mark.parametrize("hold", ["box", "ball", "loose ball", "diamond", "budget"])
@pytest.mark.parametrize(("rows", "size", "unit"), [(25, 1e12, 1), (300, 1e18, 1), (300, 1e16, 1e8)])
@pytest.mark.parametrize("loss", LOSSES)
def test_the_coefficients_of_huge_columns_count_for_nothing_in_a_limit(loss, rows, size, unit, hold):
    """Identifiers and times in nanoseconds are so large. `unit` is the size of the other coefficients."""
    X, y = table(rows)
    assert_agrees(posed(loss, X * sizes(size) / unit, y, hold, 1 / unit), posed(loss, X, y, hold, sizes(0)))


def test_a_budget_does_not_start_a_logistic_loss_where_it_is_flat():
    X, y = table(400)

    def problem(X, units):
        w = cp.Variable(8)
        loss = cp.mean(cp.logistic(-cp.multiply(y, X @ w + cp.Variable())))
        return cp.Problem(cp.Minimize(loss), [units @ w == 0.3])

    assert_agrees(problem((X + 2) * sizes(3e6), sizes(1)), problem(X + 2, 1 / sizes(3e6)))
