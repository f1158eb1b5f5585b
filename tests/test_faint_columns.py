"""Columns that a mix of the others nearly matches give the same optimum as the centred data."""

from fractions import Fraction

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp

import cvx_sa
from cvx_sa import SA_IPM

EPOCH = 1.7e9


def table(kind, rows):
    """Raw columns, clean ones with the same span, and a response. The first two columns are shared."""
    rng = np.random.default_rng(0)
    plain, ones, times = rng.normal(size=(rows, 2)), np.ones(rows), EPOCH + 3600 * rng.random(rows)
    hours, dummies = (times - EPOCH) / 3600, np.eye(3)[np.arange(rows) % 3]
    years, ends = rng.integers(1990, 2021, (rows, 1)), times + rng.exponential(100, rows)
    is_rare = np.arange(rows) < 12
    raw, clean = {
        "an hour": ([times, ones], [hours, ones]),
        "nanoseconds": ([2.0**30 * times, ones], [hours, ones]),
        "dummies": ([times, dummies], [hours, dummies]),
        "a dummy trap": ([times, dummies, ones], [hours, dummies]),
        "a rare group's trend": ([times * is_rare, is_rare, ones], [hours * is_rare, is_rare, ones]),
        "start, end and length": ([times, ends, ends - times, ones], [hours, (ends - times) / 100, ones]),
        "a cubic": ([years ** np.arange(4)], [((years - 2005) / 16) ** np.arange(4)]),
    }[kind]
    raw, clean = np.column_stack([plain, *raw]), np.column_stack([plain, *clean])
    return raw, clean, clean @ rng.normal(size=clean.shape[1]) / 2 + rng.normal(size=rows)


MODELS = {
    "squares": lambda z, y: (cp.mean(cp.square(z - y)), []),
    "logistic": lambda z, y: (cp.mean(cp.logistic(cp.multiply(np.sign(np.median(y) - y), z))), []),
    "absolute": lambda z, y: (cp.mean(cp.abs(z - y)), []),
    "cvar": lambda z, y: (cp.cvar(cp.abs(z - y), 0.8), []),
    "envelope": lambda z, y: (cp.mean(z), [z >= y]),
}


def posed(model, X, y):
    w = cp.Variable(X.shape[1])
    loss, constraints = MODELS[model](X @ w, y)
    return cp.Problem(cp.Minimize(loss + 0.01 * cp.norm1(w[:2])), constraints)


def exact(problem):
    return problem.solve(solver=cp.CLARABEL, tol_gap_rel=1e-9, tol_gap_abs=1e-9, tol_feas=1e-9)


def assert_reaches(problem, expected, **options):
    problem.solve(solver=SA_IPM, **options)
    assert problem.status == cp.OPTIMAL
    assert (problem.value, problem.objective.value) == pytest.approx((expected, expected), rel=2e-8)


KINDS = "an hour", "nanoseconds", "dummies", "a dummy trap", "start, end and length", "a cubic"


@pytest.mark.parametrize("rows", [25, 200])
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("kind", KINDS)
def test_raw_columns(kind, model, rows):
    raw, clean, y = table(kind, rows)
    assert_reaches(posed(model, raw, y), exact(posed(model, clean, y)))


@pytest.mark.parametrize("model", ["squares", "logistic", "absolute"])
@pytest.mark.parametrize("kind", ["a dummy trap", "a rare group's trend"])
def test_rows_that_are_sampled(kind, model):
    raw, clean, y = table(kind, 10_000)
    assert_reaches(posed(model, raw, y), posed(model, clean, y).solve(solver=SA_IPM))


def in_blocks(X):
    return pytest.importorskip("dask.array").from_array(X, (150, -1))


@pytest.mark.parametrize("stored", [sp.csr_array, sp.csc_array, in_blocks])
def test_storage(stored):
    raw, clean, y = table("dummies", 300)
    assert_reaches(posed("squares", cvx_sa.data(stored(raw)), y), exact(posed("squares", clean, y)))


@pytest.mark.parametrize("model", ["squares", "logistic", "absolute"])
def test_more_columns_than_rows(model):
    (raw, clean, y), more = table("an hour", 40), np.random.default_rng(1).normal(size=(40, 60))

    def lasso(X, unit):
        w, b = cp.Variable(63), cp.Variable()
        loss = MODELS[model](np.c_[X[:, :3], more] @ w + b, y)[0]
        return cp.Problem(cp.Minimize(loss + 0.1 * np.r_[1, 1, unit, np.ones(60)] @ cp.abs(w)))

    assert_reaches(lasso(raw, 1), exact(lasso(clean, 1 / 3600)))


def test_classes():
    raw, clean, y = table("an hour", 200)
    labels = np.eye(3)[np.digitize(y, np.quantile(y, [0.3, 0.7]))]

    def multinomial(X):
        Z = X @ cp.Variable((4, 3))
        return cp.Problem(cp.Minimize(cp.mean(cp.log_sum_exp(Z, axis=1) - cp.sum(cp.multiply(labels, Z), 1))))

    assert_reaches(multinomial(raw), exact(multinomial(clean)))


@pytest.mark.parametrize("model", ["squares", "absolute"])
@pytest.mark.parametrize("penalty", [cp.norm1, cp.sum_squares])
def test_a_path_with_penalties_and_bounds_on_the_columns_that_cancel(model, penalty):
    (raw, clean, y), weight = table("dummies", 200), cp.Parameter(nonneg=True)
    units = np.array([1, 1, 1 / 3600, 1e5, 1e5, 1e5])
    w, v = cp.Variable(6, bounds=[-2 * units, 2 * units]), cp.Variable(6)
    meant = cp.hstack([v[:3], (v[3:] - EPOCH / 3600 * v[2]) / 1e5])
    limits = w[0] <= -1, v[0] <= -1

    def fit(z, coefficients, *constraints):
        return cp.Problem(
            cp.Minimize(MODELS[model](z, y)[0] + weight * penalty(coefficients)), list(constraints)
        )

    ours, theirs = fit(raw @ w, w / units, limits[0]), fit(clean @ v, meant, limits[1], cp.abs(meant) <= 2)
    for weight.value in 1e-3, 1e-2, 0.0, 10.0:
        assert_reaches(ours, exact(theirs))
        assert limits[0].dual_value == pytest.approx(limits[1].dual_value, rel=1e-4)


@pytest.mark.parametrize("rows", [25, 200])
def test_redundant_columns_give_a_penalty_or_a_limit_no_slack(rows):
    raw, clean, y = table("a dummy trap", rows)

    def limited(X, unit):
        w = cp.Variable(X.shape[1])
        penalty = 0.1 * cp.norm(cp.multiply([1, 1, unit], w[:3]))
        return cp.Problem(cp.Minimize(cp.norm(X @ w - y) + penalty), [cp.mean(X @ w) <= y.mean() - 0.3])

    assert_reaches(limited(raw, 3600), exact(limited(clean, 1)))


def test_the_duals_of_row_constraints():
    raw, clean, y = table("an hour", 200)
    ours, theirs = posed("envelope", raw, y), posed("envelope", clean, y)
    assert_reaches(ours, exact(theirs))
    assert ours.constraints[0].dual_value == pytest.approx(theirs.constraints[0].dual_value, abs=1e-6)


@pytest.mark.parametrize("model", ["squares", "absolute"])
def test_a_signal_in_a_columns_twelfth_digit(model):
    """The coefficients' own rounding then moves a kinked loss by more than the tolerance."""
    rng = np.random.default_rng(0)
    base, signal = rng.integers(-(2**20), 2**20, (2, 300)) / 2**20
    raw = np.c_[
        rng.normal(size=(300, 2)), base, 2**17 + base + 2.0**-15 * np.round(signal, 0) / 16, np.ones(300)
    ]
    clean, y = np.c_[raw[:, :3], np.round(signal), raw[:, 4]], signal + rng.normal(size=300)
    problem, expected = posed(model, raw, y), exact(posed(model, clean, y))
    if model == "squares":
        assert (problem.solve(solver=SA_IPM), problem.status) == (
            pytest.approx(expected, rel=1e-8),
            cp.OPTIMAL,
        )
    else:
        with pytest.warns(UserWarning, match="more digits"):
            assert problem.solve(solver=SA_IPM) == pytest.approx(expected, rel=1e-5)
        assert problem.status == cp.OPTIMAL_INACCURATE
        assert problem.solver_stats.extra_stats.gap >= 0.9 * (problem.value - expected)


def powers_of_years(degree):
    rng = np.random.default_rng(0)
    years, powers = rng.integers(1990, 2021, (300, 1)), np.arange(degree + 1.0)
    return years**powers, ((years - 2005) / 16) ** powers, np.sin(years[:, 0] / 3) + rng.normal(size=300)


@pytest.mark.parametrize("model", ["squares", "logistic", "absolute"])
@pytest.mark.parametrize("degree", [6, 9])
def test_a_power_that_is_lost_in_rounding_is_not_called_optimal(degree, model):
    raw, _, y = powers_of_years(degree)
    problem = cp.Problem(cp.Minimize(MODELS[model](raw @ cp.Variable(degree + 1), y)[0]))
    with pytest.warns(UserWarning, match="more digits"):
        problem.solve(solver=SA_IPM)
    assert (problem.status, problem.solver_stats.extra_stats.gap) == (cp.OPTIMAL_INACCURATE, np.inf)


def assert_ridge_is_exact(X, y):
    """Against elimination in fractions."""
    rows, w = np.vectorize(Fraction)(np.c_[X, y]), cp.Variable(X.shape[1])
    gram = rows.T @ rows + np.diag([0, *[1] * (w.size - 1), 0])
    for j in range(w.size):
        gram[j + 1 :] -= np.outer(gram[j + 1 :, j] / gram[j, j], gram[j])
    problem = cp.Problem(cp.Minimize(cp.sum_squares(X @ w - y) + cp.sum_squares(w[1:])))
    assert problem.solve(solver=SA_IPM) == pytest.approx(float(gram[-1, -1]), rel=1e-8)
    assert problem.status == cp.OPTIMAL


def test_a_ridge_leaves_no_use_for_a_lost_power():
    raw, _, y = powers_of_years(6)
    assert_ridge_is_exact(raw, y)


def test_a_short_table_of_powers():
    rng = np.random.default_rng(0)
    shares, powers = rng.random((25, 1)), np.arange(17)
    y = np.sin(6 * shares[:, 0]) + rng.normal(size=25) / 3
    assert_ridge_is_exact((1 + shares) ** powers, y)
    w = cp.Variable(7)
    squares = cp.sum_squares((EPOCH + 3e6 * shares) ** powers[:7] @ w - y)
    with pytest.warns(UserWarning, match="more digits"):
        cp.Problem(cp.Minimize(squares + cp.sum_squares(w[1:]) / 1000)).solve(solver=SA_IPM)


def test_a_ridge_that_only_just_outweighs_a_lost_power_proves_no_optimum():
    """Elimination in fractions gives a least value that is lower by 5e-8 of itself."""
    rng, w = np.random.default_rng(8), cp.Variable(9)
    years = 1990.0 + rng.integers(0, 31, 12)
    y = np.sin(6 * (years - 1990) / 31) + 0.3 * rng.normal(size=12)
    squares = cp.sum_squares(years[:, None] ** np.arange(9) @ w - y)
    problem = cp.Problem(cp.Minimize(squares + 1e-3 * cp.sum_squares(w[1:])))
    with pytest.warns(UserWarning, match="more digits"):
        assert problem.solve(solver=SA_IPM) == pytest.approx(0.452988552, rel=1e-3)
    assert problem.status == cp.OPTIMAL_INACCURATE


def test_a_repeated_power_is_not_lost():
    raw, clean, y = powers_of_years(4)
    problem = cp.Problem(cp.Minimize(cp.sum_squares(np.c_[raw, raw[:, 4] / 3] @ cp.Variable(6) - y)))
    assert problem.solve(solver=SA_IPM) == pytest.approx(np.linalg.lstsq(clean, y)[1][0], rel=1e-8)
    assert problem.status == cp.OPTIMAL


def test_a_column_that_is_a_rounded_sum_of_others_is_not_fitted():
    _, X, y = table("an hour", 5000)
    problem = posed("squares", np.c_[X, 0.1 * X[:, 0] + 0.7 * X[:, 2] + 0.3], y)
    problem.solve(solver=SA_IPM)
    assert problem.status == cp.OPTIMAL and np.abs(problem.variables()[0].value).max() < 100


@pytest.mark.parametrize("others", ["linear", "squared"])
def test_a_column_that_is_redundant_only_in_the_rows_that_have_weight(others):
    (raw, clean, y), share = table("an hour", 200), cp.Parameter(nonneg=True)
    first = 1.0 * (np.arange(200) < 150)

    def fit(X):
        w = cp.Variable(5)
        z = np.c_[X, first] @ w
        squares = cp.square(z - y - 3 * first)
        rest = (1 - first) @ z if others == "linear" else cp.sum(squares)
        return cp.Problem(cp.Minimize(first @ squares + share * rest), [cp.abs(w[4]) <= 5])

    ours, theirs = fit(raw), fit(clean)
    for share.value in 0.0, 1.0:
        assert_reaches(ours, exact(theirs))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("model", ["squares", "logistic", "absolute"])
def test_a_budget_that_ends_at_the_change_of_basis_keeps_the_progress(model):
    raw, _, y = table("an hour", 20_000)
    y += 3 * raw[:, 0]
    values = [posed(model, raw, y).solve(solver=SA_IPM, max_passes=passes) for passes in (2, 3, 4, None)]
    assert max(values) < 1.02 * values[-1]


def test_a_faint_column_in_rows_that_gain_weight_in_a_warm_solve():
    rng, share = np.random.default_rng(0), cp.Parameter(nonneg=True)
    later, plain, times = 1.0 * (np.arange(400) >= 100), rng.normal(size=400), EPOCH + rng.random(400) / 20
    y = plain + 60 * (times - EPOCH) + rng.normal(size=400)

    def fit(column):
        squares = cp.square(np.c_[plain, column * later, later] @ cp.Variable(3) - y)
        return cp.Problem(cp.Minimize((1 - later) @ squares + share * cp.sum(squares)))

    ours, theirs = fit(times), fit(20 * (times - EPOCH))
    for share.value in 0.0, 1.0:
        assert ours.solve(solver=SA_IPM) == pytest.approx(exact(theirs), rel=1e-6)
