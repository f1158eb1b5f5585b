"""An optimum meets each constraint as CVXPY evaluates it, relative to that constraint's own two sides."""

import cvxpy as cp
import numpy as np
import pytest

from cvx_sa import SA_IPM

TIGHT = {"solver": cp.CLARABEL, "tol_gap_abs": 1e-12, "tol_gap_rel": 1e-12, "tol_feas": 1e-12}


def table(seed, rows):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, 6))
    return X, X @ rng.normal(size=6) * 2 + rng.normal(size=rows), rng.normal(size=(11, 3))


def check(model, unit):
    """`model(unit)` has the same optimum in any unit."""
    problem = model(unit)
    assert problem.solve(solver=SA_IPM) == pytest.approx(model(1.0).solve(**TIGHT), rel=2e-8)
    assert problem.status == cp.OPTIMAL
    for left, right in ((side.value for side in each.args) for each in problem.constraints):
        assert left - right <= 1e-9 * (abs(left) + abs(right))


# Each with its degree.
SIZES = {
    "squares": (cp.sum_squares, 2),
    "norm": (cp.norm, 1),
    "power": (lambda x: cp.sum(cp.power(cp.abs(x), 1.5)), 1.5),
}


@pytest.mark.parametrize("unit, weight, price", [(1e-7, 1e-7, 1.0), (1e-3, 1.0, 100.0)])
@pytest.mark.parametrize("rows", [12, 200])
@pytest.mark.parametrize("name", SIZES)
def test_a_limit_that_vanishes_with_its_unknowns(name, rows, unit, weight, price):
    (X, y, A), (size, degree) = table(0, rows), SIZES[name]

    def model(unit):
        x, t, w = cp.Variable(3), cp.Variable(), cp.Variable(3)
        loss = cp.norm1(weight / unit * X[:, :3] @ x + X[:, 3:] @ w - y) / rows
        cost = weight * price / unit**degree * t
        return cp.Problem(cp.Minimize(loss + cost), [size(x) <= t, cp.pnorm(A @ w, 3) <= 1])

    check(model, unit)


@pytest.mark.parametrize("seed", range(4))
def test_the_misses_in_a_chain_of_cones_do_not_add_up(seed):
    X, y, A = table(seed, 12)

    def model(_):
        w = cp.Variable(3)
        chain = cp.square(cp.sigma_max(cp.reshape(A[:9] @ w, (3, 3), order="F")))
        return cp.Problem(cp.Minimize(cp.norm1(X[:, :3] @ w - y) / 12), [chain <= 0.5])

    check(model, 1.0)


@pytest.mark.parametrize("unit", [1e-10, 1e-12])
def test_a_huge_price_on_a_tiny_limit_is_no_optimum_of_zero(unit):
    X, y, _ = table(1, 300)

    def model(unit):
        x, t, w = cp.Variable(3), cp.Variable(), cp.Variable(3)
        loss = cp.mean(cp.logistic(-cp.multiply(np.sign(y), X[:, :3] / unit @ x + X[:, 3:] @ w)))
        return cp.Problem(cp.Minimize(loss + t / unit**2), [cp.sum_squares(x) <= t, cp.sum(w) >= 0.1])

    check(model, unit)


@pytest.mark.parametrize("seed", range(6))
def test_cones_that_vanish_with_the_residuals_of_an_exact_fit_are_no_misses(seed):
    rng, w = np.random.default_rng(seed), cp.Variable(5)
    X, truth = rng.normal(size=(6, 5)), rng.uniform(-1, 1, 5)
    problem = cp.Problem(cp.Minimize(cp.sum(cp.power(X @ w - X @ truth, 4))), [cp.norm(w) <= 3])
    assert problem.solve(solver=SA_IPM) == pytest.approx(0, abs=1e-15) and problem.status == cp.OPTIMAL
