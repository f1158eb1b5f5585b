"""The method for wide data, against Clarabel, liblinear and closed forms."""

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from sklearn.linear_model import LogisticRegression

import cvx_sa
from benchmarks.families import make
from benchmarks.random_models import RandomModel, Recipe, judge
from cvx_sa import SA_IPM
from cvx_sa.algorithms import wide
from cvx_sa.algorithms.wide import factor, table

pytestmark = pytest.mark.filterwarnings("ignore:Solution may be inaccurate")


@pytest.fixture
def always_wide(monkeypatch):
    """Small models take the wide method, in several blocks, with no narrow one to fall back on."""
    monkeypatch.setattr(wide, "NARROW", 1)
    monkeypatch.setattr(wide, "WIDE", 1)
    monkeypatch.setattr(wide, "LARGEST_MATRIX", 0)
    monkeypatch.setattr(table, "BLOCK_ENTRIES", 2000)


def sample(rows=300, features=40, sparse=False, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((rows, features)) + rng.standard_normal((rows, 1)) + 0.5
    if sparse:
        X = sp.csr_array(X * (rng.random(X.shape) < 0.1))
    y = X @ (rng.standard_normal(features) * (np.arange(features) % 8 == 0)) + rng.standard_normal(rows)
    return X, y


def logistic(z, y):
    return cp.mean(cp.logistic(-cp.multiply(np.sign(y), z)))


def hinge(z, y):
    return cp.mean(cp.pos(1 - cp.multiply(np.sign(y), z)))


def squares(z, y):
    return cp.sum_squares(z - y) / len(y)


MODELS = {
    "lasso": lambda z, y, w: (squares(z, y) + 0.05 * cp.norm1(w), []),
    "lasso about a point": lambda z, y, w: (squares(z, y) + 0.05 * cp.norm1(w - 0.1), []),
    "ridge logistic": lambda z, y, w: (logistic(z, y) + 0.01 * cp.sum_squares(w), []),
    "smooth coefficients": lambda z, y, w: (
        logistic(z, y) + cp.quad_form(w, np.eye(w.size) + 0.5, assume_PSD=True) / 50,
        [],
    ),
    "bounded Huber": lambda z, y, w: (cp.mean(cp.huber(z - y)) + cp.sum_squares(w) / 9, [w >= 0, w <= 0.2]),
    "Poisson": lambda z, y, w: (cp.mean(cp.exp(z) - cp.multiply(np.abs(y) // 1, z)) + cp.norm1(w) / 20, []),
    "two losses": lambda z, y, w: (logistic(z, y) + squares(z, y) + 0.05 * cp.norm1(w), []),
    "linear constraints": lambda z, y, w: (
        logistic(z, y) + 0.02 * cp.norm1(w),
        [cp.sum(w) == 0, cp.sum(w[:5]) >= 2, cp.sum(w[5:9]) <= 50],
    ),
    "simplex": lambda z, y, w: (squares(z, y), [cp.sum(w) == 1, w >= 0]),
    "SVM": lambda z, y, w: (hinge(z, y) + 0.05 * cp.sum_squares(w), []),
    "L1 median": lambda z, y, w: (cp.norm1(z - y) / len(y) + 0.03 * cp.norm1(w), []),
    "row constraints": lambda z, y, w: (squares(z, y) + cp.sum_squares(w), [z <= y + 1]),
}


def build(name, X, y):
    w, b = cp.Variable(X.shape[1]), cp.Variable()
    objective, constraints = MODELS[name](X @ w + b, y, w)
    return cp.Problem(cp.Minimize(objective), constraints), w


def exact(problem):
    return problem.solve(solver=cp.CLARABEL, tol_gap_abs=1e-10, tol_gap_rel=1e-10, tol_feas=1e-10)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("shape", [(300, 40, False), (210, 260, True)], ids=["dense", "sparse"])
def test_agrees_with_clarabel(always_wide, name, shape):
    problem, _ = build(name, *sample(*shape))
    value = problem.solve(solver=SA_IPM)
    duals, report = [each.dual_value for each in problem.constraints], problem.solver_stats.extra_stats
    assert problem.status == cp.OPTIMAL
    assert value == pytest.approx(problem.objective.value, rel=1e-10)
    assert all(np.max(each.violation()) <= 1e-7 for each in problem.constraints)
    optimum = exact(problem)
    assert value == pytest.approx(optimum, rel=2e-8)
    assert value - optimum <= report.gap + 1e-10
    for dual, constraint in zip(duals, problem.constraints, strict=True):
        np.testing.assert_allclose(dual, constraint.dual_value, atol=2e-5)


@pytest.mark.parametrize("name", ["lasso", "SVM", "linear constraints"])
def test_needs_no_factorisation(always_wide, monkeypatch, name):
    monkeypatch.setattr(factor, "LARGEST_FACTOR", 0)
    problem, _ = build(name, *sample(210, 260, sparse=True))
    assert problem.solve(solver=SA_IPM) == pytest.approx(exact(problem), rel=2e-8)


def test_multinomial_agrees_with_scikit_learn(always_wide):
    instance = make("multinomial", rows=400, features=30)
    problem, w = instance.problem()
    problem.solve(solver=SA_IPM)
    peer = LogisticRegression(solver="newton-cg", tol=1e-12, fit_intercept=False).fit(instance.X, instance.y)
    assert problem.status == cp.OPTIMAL
    assert instance.objective(w.value) == pytest.approx(instance.objective(peer.coef_.T), rel=1e-8)


def test_words_agree_with_liblinear_zeros_included():
    instance = make("sparse-logistic", rows=3000, features=20_000)
    problem, w = instance.problem()
    problem.solve(solver=SA_IPM)
    peer = LogisticRegression(
        C=0.1, l1_ratio=1, solver="liblinear", tol=1e-6, fit_intercept=False, random_state=0
    )
    theirs = peer.fit(instance.X, instance.y).coef_[0]
    assert problem.status == cp.OPTIMAL
    assert instance.objective(w.value) == pytest.approx(instance.objective(theirs), rel=1e-8)
    np.testing.assert_array_equal(w.value != 0, theirs != 0)


def test_more_unknowns_than_rows_has_the_closed_form():
    X, y = sample(60, 3000)
    w = cp.Variable(3000)
    cp.Problem(cp.Minimize(cp.sum_squares(X @ w - y) + 0.01 * cp.sum_squares(w))).solve(solver=SA_IPM)
    np.testing.assert_allclose(w.value, X.T @ np.linalg.solve(X @ X.T + 0.01 * np.eye(60), y), atol=1e-6)


def test_an_optimum_of_zero_is_optimal(always_wide):
    X, y = sample(210, 300)
    problem = cp.Problem(cp.Minimize(squares(X @ cp.Variable(300), y)))
    assert problem.solve(solver=SA_IPM) < 1e-20
    assert problem.status == cp.OPTIMAL


@pytest.mark.parametrize("name", ["lasso", "SVM", "linear constraints"])
@pytest.mark.parametrize("factor", [1e-12, 1e9])
def test_the_objectives_unit_does_not_matter(always_wide, name, factor):
    problem, _ = build(name, *sample())
    scaled = cp.Problem(cp.Minimize(factor * problem.objective.expr), problem.constraints)
    assert scaled.solve(solver=SA_IPM) / factor == pytest.approx(exact(problem), rel=2e-8)
    assert scaled.status == cp.OPTIMAL


def test_hard_columns_and_a_large_offset(always_wide):
    X, y = sample()
    hard = np.column_stack([X * np.logspace(-6, 6, 40), X[:, 0], np.zeros(300), np.eye(300)[0], np.ones(300)])
    plain = np.column_stack([X, np.eye(300)[0], np.ones(300)])
    problem = cp.Problem(cp.Minimize(cp.sum_squares(hard @ cp.Variable(44) - (y + 1e6))))
    assert problem.solve(solver=SA_IPM) == pytest.approx(np.linalg.lstsq(plain, y)[1][0], rel=1e-8)
    assert problem.status == cp.OPTIMAL


HARD = {
    "zero at the start": Recipe("log", 36, 14, penalty="ridge", seed=378),
    "unknowns without curvature": Recipe("absolute", 60, 6, "minimax", "l1", hard=("tiny objective",)),
    "a bound just below its rows": Recipe("absolute", 77, 23, "minimax", "ridge", seed=317),
    "a maximum in tiny units": Recipe("absolute", 951, 18, "minimax", hard=("tiny objective",), seed=256),
    "a maximum of scaled columns": Recipe("absolute", 186, 15, "minimax", hard=("scaled columns",), seed=533),
    "large terms that cancel": Recipe(
        "log", 79, 17, "objective", "l1", "linear", ("column of one row",), seed=228
    ),
    "constraints in mixed units": Recipe(
        "squares", 114, 11, "objective", "ridge", "linear", ("indicators", "scaled columns"), seed=1631
    ),
}


@pytest.mark.parametrize("name", HARD)
def test_optimal_and_the_gap_are_honest(always_wide, monkeypatch, name):
    verdict = judge(RandomModel(HARD[name]), SA_IPM)
    assert (verdict.status, verdict.fault) == (cp.OPTIMAL, "")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_columns_that_nearly_cancel_do_not_loosen_the_tolerance(always_wide):
    X, y = sample()
    extra = np.random.default_rng(1).normal(size=300)
    y, twins = y + 0.1 * extra, np.column_stack([X, X[:, 0] + 1e-6 * extra])
    problem = cp.Problem(cp.Minimize(cp.sum_squares(twins @ cp.Variable(41) - y)))
    value, optimum = problem.solve(solver=SA_IPM), np.linalg.lstsq(np.column_stack([X, extra]), y)[1][0]
    gap = problem.solver_stats.extra_stats.gap
    assert value - optimum <= gap and (problem.status != cp.OPTIMAL or gap <= 1e-8 * value)


def with_repeated_entries(X):
    rows, columns = X.nonzero()
    pointers = 2 * np.searchsorted(rows, np.arange(len(X) + 1))
    return sp.csr_array((np.repeat(X[rows, columns] / 2, 2), np.repeat(columns, 2), pointers), X.shape)


LAYOUTS = {
    "Fortran": np.asfortranarray,
    "float32": lambda X: X.astype(np.float32),
    "integers": lambda X: X.astype(np.int8),
    "strided": lambda X: np.repeat(X, 2, axis=1)[:, ::2],
    "frame": lambda X: pd.DataFrame(X).astype({0: int}),
    "CSR": sp.csr_array,
    "CSC": lambda X: sp.csc_matrix(X.astype(np.int32)),
    "repeated entries": with_repeated_entries,
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["lasso", "SVM"])
def test_layouts_and_threads_agree(always_wide, layout, name):
    X, y = sample(210, 400, sparse=True)
    X = np.round(2 * X.toarray())
    stored, answers = LAYOUTS[layout](X), []
    for threads in (1, 2):
        problem, w = build(name, cvx_sa.data(stored), y)
        problem.solve(solver=SA_IPM, threads=threads)
        answers.append(w.value)
    np.testing.assert_array_equal(*answers)
    np.testing.assert_array_equal(stored.toarray() if sp.issparse(stored) else stored, X)
    assert problem.value == pytest.approx(build(name, X, y)[0].solve(solver=SA_IPM), rel=2e-8)


def test_warm_starts_are_cheaper_and_never_stale(always_wide):
    X, y = sample(210, 260, sparse=True)
    w, penalty = cp.Variable(260), cp.Parameter(nonneg=True, value=0.005)
    problem = cp.Problem(cp.Minimize(logistic(cvx_sa.data(X) @ w, y) + penalty * cp.norm1(w)))
    problem.solve(solver=SA_IPM)
    cold, penalty.value = problem.solver_stats.extra_stats.passes, 0.0049
    warm = problem.solve(solver=SA_IPM)
    assert problem.solver_stats.extra_stats.passes < cold
    assert warm == pytest.approx(exact(problem), rel=2e-8)
    X.data[::2] *= -3
    fresh = cp.Problem(cp.Minimize(logistic(X @ w, y) + penalty * cp.norm1(w)))
    assert problem.solve(solver=SA_IPM) == pytest.approx(exact(fresh), rel=2e-8)


@pytest.mark.parametrize("name", ["lasso", "SVM", "linear constraints"])
@pytest.mark.parametrize(
    "budget", [{"max_passes": 0.5}, {"max_passes": 9}, {"callback": lambda record: True}]
)
def test_a_budget_returns_a_feasible_point_and_an_honest_gap(always_wide, name, budget):
    problem, _ = build(name, *sample())
    with pytest.warns(UserWarning, match="budget"):
        value = problem.solve(solver=SA_IPM, **budget)
    report = problem.solver_stats.extra_stats
    assert problem.status == cp.USER_LIMIT
    assert report.passes <= budget.get("max_passes", np.inf)
    assert all(np.max(each.violation()) <= 1e-8 for each in problem.constraints)
    assert 0 < value - exact(problem) <= report.gap


@pytest.mark.parametrize("cause", ["all rows", "one rare column", "two columns that differ in a few rows"])
def test_separable_data_is_not_plainly_optimal(always_wide, cause):
    X, y = sample(600, 10)
    y = X[:, 0] if cause == "all rows" else y
    rare = (y > 0) & (np.arange(600) < 8)
    X = np.column_stack([X, rare if cause == "one rare column" else X[:, 1] + rare])
    problem = cp.Problem(cp.Minimize(logistic(X @ cp.Variable(11), y)))
    with pytest.warns(UserWarning, match="separable"):
        problem.solve(solver=SA_IPM)
    assert problem.status == cp.OPTIMAL_INACCURATE


def test_a_slight_ridge_gives_separable_data_a_minimiser(always_wide):
    X, y = sample(210, 300)
    w = cp.Variable(300)
    problem = cp.Problem(cp.Minimize(logistic(X @ w + cp.Variable(), y) + 1e-9 * cp.sum_squares(w)))
    problem.solve(solver=SA_IPM)
    assert problem.status == cp.OPTIMAL


def test_infeasible_and_unbounded(always_wide):
    X, y = sample()
    w = cp.Variable(40)
    falling = cp.Minimize(logistic(X @ w, y) - 100 * cp.sum(w[1:]))
    cases = [([], cp.UNBOUNDED), ([w >= 0, cp.sum(w) == -1], cp.INFEASIBLE)]
    cases.append(([w[0] + w[1] >= 1, w[0] + w[1] <= 0], cp.INFEASIBLE))
    for constraints, status in cases:
        problem = cp.Problem(falling, constraints)
        problem.solve(solver=SA_IPM)
        assert problem.status == status


@pytest.mark.parametrize("layout", [np.asarray, sp.csc_array])
def test_nan_is_named(always_wide, layout):
    X, y = sample()
    X[17, 3] = np.nan
    with pytest.raises(ValueError, match="NaN at row 17, column 3"):
        build("lasso", cvx_sa.data(layout(X)), y)[0].solve(solver=SA_IPM)


def test_other_models_go_to_the_narrow_method_or_are_refused(always_wide, monkeypatch):
    X, y = sample()
    w = cp.Variable(40)
    problem = cp.Problem(cp.Minimize(logistic(X @ w, y)), [cp.norm(w) <= 1])
    with pytest.raises(cp.SolverError, match="40 coefficients.*nonlinear cone"):
        problem.solve(solver=SA_IPM)
    monkeypatch.setattr(wide, "LARGEST_MATRIX", 40)
    assert problem.solve(solver=SA_IPM) == pytest.approx(exact(problem), rel=1e-7)


def test_a_stall_goes_to_the_narrow_method(always_wide, monkeypatch):
    monkeypatch.setattr(wide, "LARGEST_MATRIX", 41)
    monkeypatch.setattr("cvx_sa.algorithms.wide.loop.MOST_STEPS", 2)
    problem, _ = build("SVM", *sample())
    assert problem.solve(solver=SA_IPM) == pytest.approx(exact(problem), rel=1e-7)


@pytest.mark.parametrize("seed", range(3))
def test_rows_of_no_weight_end_inside_a_logarithms_domain(always_wide, seed):
    X, y = sample(120, 25, seed=seed)
    counts, rates = np.maximum(np.round(y), 0), 1 + X @ cp.Variable(25)
    problem = cp.Problem(cp.Minimize(cp.sum(rates - cp.multiply(counts, cp.log(rates)))))
    value = problem.solve(solver=SA_IPM)
    assert problem.status == cp.OPTIMAL
    assert 0 < rates.value.min() < 1e-7
    assert problem.objective.value == pytest.approx(value, rel=1e-8)
    problem.solve(solver=cp.CLARABEL, tol_gap_abs=1e-10, tol_gap_rel=1e-10, tol_feas=1e-10)
    assert value == pytest.approx(problem.solution.opt_val, rel=2e-8)


@pytest.mark.parametrize("power", [-1, -2])
def test_a_negative_power_stays_on_its_side_of_the_pole(always_wide, power):
    rng = np.random.default_rng(0)
    X, costs = rng.standard_normal((40, 60)), rng.uniform(1, 1000, 40)
    z = 1 + X @ cp.Variable(60)
    problem = cp.Problem(cp.Minimize(costs @ z + cp.sum(cp.power(z, power))))
    problem.solve(solver=SA_IPM)
    assert problem.status == cp.OPTIMAL
    np.testing.assert_allclose(z.value, (costs / -power) ** (1 / (power - 1)), rtol=1e-4)


@pytest.mark.parametrize("layout", [np.asarray, sp.csc_array])
@pytest.mark.parametrize("name", ["lasso", "bounded Huber", "ridge logistic", "L1 median"])
def test_raw_times_beside_an_intercept(always_wide, name, layout):
    X, y = sample(120, 10)
    X[:, 3] = np.round(3 * y) + np.arange(120) % 7
    optimum = exact(build(name, X, y)[0])
    X[:, 3] += 1.7e9
    problem, _ = build(name, layout(X), y)
    for _ in "cold", "warm":
        assert problem.solve(solver=SA_IPM) == pytest.approx(optimum, rel=2e-8)
        assert problem.status == cp.OPTIMAL


def test_raw_times_beside_many_dummies_hide_no_gain(always_wide):
    """No one column is parallel to them, so they keep their basis."""
    times, groups = np.arange(400.0) % 11, np.eye(80)[np.arange(400) % 80]
    y = times + np.random.default_rng(0).normal(size=400)
    optimum = np.linalg.lstsq(np.c_[times, groups], y)[1][0]
    problem = cp.Problem(cp.Minimize(cp.sum_squares(np.c_[times + 1.7e9, groups] @ cp.Variable(81) - y)))
    with pytest.warns(UserWarning, match="budget"):
        assert problem.solve(solver=SA_IPM, max_passes=40) - optimum <= problem.solver_stats.extra_stats.gap
    with pytest.raises(cp.SolverError, match="mean is about .* times its spread"):
        problem.solve(solver=SA_IPM)


@pytest.mark.parametrize("features", [40, 100])
@pytest.mark.parametrize("share", [2.0**-27, 2.0**-38, 0])
def test_columns_that_agree_to_many_digits_count_as_two(always_wide, share, features):
    X, y = sample(features=features)
    X, extra = np.round(256 * X) / 256, np.random.default_rng(1).integers(-3, 4, 300)
    y, twins = y + 0.1 * extra, np.c_[X, X[:, 0] + share * extra]
    problem = cp.Problem(cp.Minimize(cp.sum_squares(twins @ cp.Variable(features + 1) - y)))
    optimum = np.linalg.lstsq(np.c_[X, extra] if share else X, y)[1][0]
    assert problem.solve(solver=SA_IPM) == pytest.approx(optimum, rel=1e-8)
    assert problem.status == cp.OPTIMAL


def test_a_path_whose_penalty_lets_go_of_columns_that_nearly_cancel(always_wide):
    X, y = sample()
    X, extra = np.round(256 * X) / 256, np.random.default_rng(1).integers(-3, 4, 300)
    y, twins = y + 0.1 * extra, np.c_[X, X[:, 0] + 2.0**-38 * extra]
    w, weight = cp.Variable(41), cp.Parameter(nonneg=True)
    problem = cp.Problem(cp.Minimize(cp.sum_squares(twins @ w - y) + weight * cp.sum_squares(w)))
    for weight.value in 1.0, 0.0:
        problem.solve(solver=SA_IPM)
    assert problem.value == pytest.approx(np.linalg.lstsq(np.c_[X, extra], y)[1][0], rel=1e-8)


def test_a_slight_penalty_on_columns_that_nearly_cancel(always_wide):
    X, y = sample()
    extra = np.random.default_rng(1).normal(size=300)
    y, twins, w = y + 0.1 * extra, np.column_stack([X, X[:, 0] + 1e-8 * extra]), cp.Variable(41)
    problem = cp.Problem(cp.Minimize(cp.sum_squares(twins @ w - y) + 1e-16 * cp.sum_squares(w)))
    stacked, padded = np.vstack([twins, 1e-8 * np.eye(41)]), np.r_[y, np.zeros(41)]
    assert problem.solve(solver=SA_IPM) == pytest.approx(np.linalg.lstsq(stacked, padded)[1][0], rel=1e-8)


@pytest.mark.parametrize("seed", range(3))
def test_a_large_intercept_does_not_loosen_the_constraints_gap(always_wide, seed):
    X, y = sample(60, 25, seed=seed)
    w, b = cp.Variable(25), cp.Variable()
    plain, shifted = (
        cp.Problem(cp.Minimize(squares(X @ w + b, targets)), [cp.diff(w[:6]) >= 0])
        for targets in (y, y + 1e6)
    )
    assert shifted.solve(solver=SA_IPM) == pytest.approx(exact(plain), rel=1e-8)
    assert shifted.status == cp.OPTIMAL


def test_a_multinomial_whose_ridge_hardly_holds_its_large_columns(always_wide):
    instance = make("multinomial", rows=400, features=30)
    instance.X = instance.X * np.where(np.arange(30) % 2, 1e4, 1.0)
    problem, w = instance.problem()
    problem.solve(solver=SA_IPM)
    peer = LogisticRegression(solver="newton-cholesky", tol=1e-12, fit_intercept=False)
    theirs = peer.fit(instance.X, instance.y).coef_.T
    assert problem.status == cp.OPTIMAL
    assert instance.objective(w.value) == pytest.approx(instance.objective(theirs), rel=1e-8)
