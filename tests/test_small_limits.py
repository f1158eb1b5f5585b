"""Squares and powers under a limit far from 1, against Clarabel on the same model in units of that limit."""

import cvxpy as cp
import numpy as np
import pytest

from cvx_sa import SA_IPM

RNG = np.random.default_rng(0)
X = RNG.normal(size=(200, 4))
Y = X @ [3, -2, 1, 0] + RNG.normal(size=200)
COVARIANCE = np.cov(X.T + X[:, 0])
# Each with its degree.
SIZES = {
    "square": (cp.square, 2),
    "sum_squares": (cp.sum_squares, 2),
    "quad_form": (lambda w: cp.quad_form(w, COVARIANCE), 2),
    "weighted": (lambda w: cp.sum_squares(w[1:]) / 2 + cp.sum(cp.multiply([3, 1], cp.square(w[:2]))), 2),
    "cubes": (lambda w: cp.max(cp.power(cp.abs(w), 3)), 3),
}


@pytest.mark.parametrize("unit", [1e-5, 1e-2, 1e3])
@pytest.mark.parametrize("rows", [20, 200])
@pytest.mark.parametrize("name", SIZES)
def test_the_limit_holds_and_has_its_dual(name, rows, unit):
    size, degree = SIZES[name]

    def solve(unit, solver):
        w = cp.Variable(4)
        limit = size(w) <= unit**degree
        value = cp.Problem(cp.Minimize(cp.norm1(X[:rows] / unit @ w - Y[:rows])), [limit]).solve(
            solver=solver
        )
        return value, limit.dual_value * unit**degree, np.max(size(w).value) / unit**degree

    (value, dual, used), (expected, its_dual, _) = solve(unit, SA_IPM), solve(1.0, cp.CLARABEL)
    assert value == pytest.approx(expected, rel=1e-7) and used < 1 + 1e-7
    assert dual == pytest.approx(its_dual, rel=1e-3, abs=1e-3)


def test_a_tracking_error_follows_its_parameter():
    w, limit, means = cp.Variable(4), cp.Parameter(nonneg=True), np.array([4.0, 1, 2, 3])
    problem = cp.Problem(cp.Maximize(means @ w), [cp.quad_form(w, 1e-4 * COVARIANCE) <= limit])
    for limit.value in 1e-6, 1e-12, 1.0:
        expected = np.sqrt(limit.value * 1e4 * means @ np.linalg.solve(COVARIANCE, means))
        assert problem.solve(solver=SA_IPM) == pytest.approx(expected, rel=1e-7)


def test_a_limit_that_a_linear_part_can_offset_sets_no_unit():
    w = cp.Variable(4)
    problem = cp.Problem(cp.Maximize(w[0]), [cp.sum_squares(w) - 2 * w[0] <= 1e-14])
    assert problem.solve(solver=SA_IPM) == pytest.approx(2, rel=1e-7)


@pytest.mark.parametrize("rows", [20, 200])
@pytest.mark.parametrize("unit", [1e-9, 1e-12])
def test_a_limit_that_is_a_bounded_unknown(rows, unit):
    def solve(unit, solver):
        w, t = cp.Variable(4), cp.Variable()
        loss = cp.sum_squares(X[:rows] / unit @ w - Y[:rows])
        problem = cp.Problem(cp.Minimize(loss), [cp.sum_squares(w) <= t, t <= unit**2])
        return problem.solve(solver=solver), problem.status

    assert solve(unit, SA_IPM) == (pytest.approx(solve(1.0, cp.CLARABEL)[0], rel=1e-7), cp.OPTIMAL)
