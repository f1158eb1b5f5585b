"""Data that misleads a sample, for smooth, kinked and row-constrained models, with default options."""

import cvxpy as cp
import numpy as np
import pytest

from benchmarks.random_models import HARD, RandomModel, Recipe, draw_recipe, judge
from benchmarks.realistic_models import judge_realistic, realistic_model
from cvx_sa import SA_IPM

KINDS = {
    "squares": {"loss": "squares"},
    "logistic": {"loss": "logistic", "penalty": "ridge"},
    "pinball": {"loss": "pinball"},
    "hinge": {"loss": "hinge", "penalty": "ridge"},
    "minimax": {"loss": "absolute", "role": "minimax"},
    "row constraints": {"loss": "huber", "role": "row constraints", "penalty": "l1"},
}


def assert_solved(recipe):
    verdict = judge(RandomModel(recipe), SA_IPM)
    assert (verdict.status, verdict.fault) == (cp.OPTIMAL, "")


@pytest.mark.parametrize("hard", HARD)
@pytest.mark.parametrize("kind", KINDS)
def test_hard_data(kind, hard):
    assert_solved(Recipe(rows=20_000, features=5, hard=(hard,), **KINDS[kind]))


@pytest.mark.parametrize(("rows", "features"), [(1, 3), (60, 150)])
@pytest.mark.parametrize("kind", KINDS)
def test_more_unknowns_than_rows(kind, rows, features):
    assert_solved(Recipe(rows=rows, features=features, **KINDS[kind]))


@pytest.mark.parametrize("kind", KINDS)
def test_a_feasible_set_without_an_interior(kind):
    assert_solved(Recipe(rows=20_000, features=5, constraint="no interior", **KINDS[kind]))


@pytest.mark.parametrize(
    "seed",
    [12, 35, 129, 147, 246, 323, 399, 443, 595, 728, 1059, 1071, 1142, 1355, 2753, 10896, 20732, 21828]
    + [61, 30470, 71225, 75312, 91993, 80318, 91885, 100906, 81354, 410069, 800760, 800994, 801222],
)
def test_models_that_the_soak_found_hard(seed):
    verdict = judge(RandomModel(draw_recipe(seed)), SA_IPM)
    assert verdict.solved, verdict


MODELS = {
    "smooth": lambda X, y, w: (cp.sum(cp.huber(X @ w - y)), []),
    "kinked": lambda X, y, w: (cp.norm1(X @ w - y), []),
    "row-constrained": lambda X, y, w: (-cp.sum(w), [X @ w <= 2 + y]),
}


def read_only(X):
    X = X.astype(float)
    X.flags.writeable = False
    return X


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize(
    "held", [np.asarray, np.int8, np.asmatrix, read_only, lambda X: np.repeat(1.0 * X, 2, axis=1)[:, ::2]]
)
@pytest.mark.parametrize("kind", MODELS)
def test_arrays_as_users_hold_them(kind, held):
    rng = np.random.default_rng(0)
    X, y, w = rng.random((3500, 4)) < 0.5, rng.integers(5, size=3500), cp.Variable(4)

    def problem(X, y):
        objective, constraints = MODELS[kind](X, y, w)
        return cp.Problem(cp.Minimize(objective), constraints)

    assert problem(held(X), y).solve(solver=SA_IPM) == pytest.approx(
        problem(1.0 * X, 1.0 * y).solve(cp.CLARABEL), rel=1e-7
    )


def test_the_one_binding_row_in_a_million_is_found():
    rng = np.random.default_rng(0)
    A = rng.uniform(0, 1, (1_000_000, 2))
    limits = np.full(len(A), 10.0)
    A[765_432], limits[765_432] = 1e-3, 1e-3
    w = cp.Variable(2, nonneg=True)
    rows = A @ w <= limits
    assert cp.Problem(cp.Maximize(2 * w[0] + w[1]), [rows]).solve(solver=SA_IPM) == pytest.approx(
        2.0, rel=1e-8
    )
    assert rows.dual_value[765_432] == pytest.approx(2000, rel=1e-6)
    assert np.delete(rows.dual_value, 765_432).max() < 1e-6


def test_the_one_row_that_bounds_the_problem_is_found():
    A = -np.random.default_rng(0).uniform(1, 2, (100_000, 2))
    A[54_321] = 1e-3
    w = cp.Variable(2, nonneg=True)
    assert cp.Problem(cp.Maximize(cp.sum(w)), [A @ w <= 1]).solve(solver=SA_IPM) == pytest.approx(
        1000, rel=1e-8
    )


SIZES = {
    "rows": lambda r: cp.norm_inf(r),
    "smooth sum": lambda r: cp.mean(cp.huber(r)),
    "kinked sum": lambda r: cp.mean(cp.abs(r)),
}


@pytest.mark.parametrize("size", SIZES)
def test_barely_feasible_and_barely_infeasible_limits(size):
    rng = np.random.default_rng(0)
    X, w = rng.normal(size=(8000, 3)), cp.Variable(3)
    measure = SIZES[size](X @ w - X @ [1, 2, 3] - rng.normal(size=8000))
    least = cp.Problem(cp.Minimize(measure)).solve(cp.CLARABEL, tol_gap_abs=1e-11, tol_gap_rel=1e-11)
    loose, tight = (
        cp.Problem(cp.Minimize(cp.sum(w)), [measure <= least * share]) for share in (1 + 1e-6, 1 - 1e-6)
    )
    value = loose.solve(solver=SA_IPM)
    assert loose.status == cp.OPTIMAL
    assert measure.value <= least * (1 + 1e-6 + 2e-8)
    assert value == pytest.approx(loose.solve(cp.CLARABEL), rel=1e-5)
    tight.solve(solver=SA_IPM)
    assert tight.status == cp.INFEASIBLE


@pytest.mark.parametrize("rows", [200, 100_000])
@pytest.mark.parametrize("separated", ["all rows", "one rare group"])
def test_separable_data_is_never_plainly_optimal(rows, separated):
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.normal(size=(rows, 3)), np.arange(rows) % (rows // 2) == 7])
    labels = np.sign(X[:, 0] + (0 if separated == "all rows" else rng.logistic(size=rows) + 100 * X[:, 3]))
    w = cp.Variable(4)
    loss = cp.mean(cp.logistic(-cp.multiply(labels, X @ w)))
    problem = cp.Problem(cp.Minimize(loss))
    with pytest.warns(UserWarning, match="separable"):
        problem.solve(solver=SA_IPM)
    assert problem.status == cp.OPTIMAL_INACCURATE
    penalised = cp.Problem(cp.Minimize(loss + 1e-7 * cp.sum_squares(w)))
    penalised.solve(solver=SA_IPM)
    assert penalised.status == cp.OPTIMAL


def test_a_logarithm_that_no_point_keeps_positive_is_infeasible():
    X, w = np.random.default_rng(0).normal(size=(5000, 2)), cp.Variable(2)
    problem = cp.Problem(cp.Maximize(cp.sum(cp.log(X @ w - 1))))
    problem.solve(solver=SA_IPM)
    assert problem.status == cp.INFEASIBLE


def test_a_feasibility_problem():
    rng = np.random.default_rng(0)
    X, w = rng.normal(size=(8000, 3)), cp.Variable(3)
    error = cp.mean(cp.square(X @ w - X @ [1, 2, 3] - rng.normal(size=8000)))
    problem = cp.Problem(cp.Minimize(0), [error <= 2])
    problem.solve(solver=SA_IPM)
    assert problem.status == cp.OPTIMAL and error.value <= 2 + 1e-8


def test_a_minute_of_unix_times():
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.normal(size=1000), 1.7e9 + rng.uniform(0, 60, 1000)])
    y, centred = X[:, 0] + (X[:, 1] - 1.7e9) / 60 + rng.normal(size=1000), X - X.mean(axis=0)
    least = np.linalg.lstsq(centred, y - y.mean())[1][0]
    for data in X, centred:
        problem = cp.Problem(cp.Minimize(cp.sum_squares(data @ cp.Variable(2) + cp.Variable() - y)))
        assert (problem.solve(SA_IPM), problem.status) == (pytest.approx(least, rel=1e-8), cp.OPTIMAL)


@pytest.mark.parametrize("seed", [*range(12), 33, 1412, 7128])
def test_models_with_realistic_structure(seed):
    verdict = judge_realistic(seed, most_rows=2500)
    assert verdict.solved, verdict


@pytest.mark.parametrize("seed", [800224, 800307, 902574, 1000037])
def test_the_worst_of_two_small_groups(seed):
    """In the first both losses end at zero. In the second a group of coefficients nearly does.

    In the others a few losses are picked from a table, whose other rows must not join the small part.
    """
    verdict = judge_realistic(seed)
    assert verdict.solved, verdict


def test_a_constant_column_of_a_short_table_is_centred_to_nothing():
    assert judge_realistic(2222, most_rows=900).solved


@pytest.mark.parametrize("size", [1e-9, 3e-15, 1e-30])
@pytest.mark.parametrize("penalty", ["l1", "priced", "elastic", "budget"])
@pytest.mark.parametrize("loss", [cp.square, cp.logistic, cp.abs])
def test_a_column_of_rounding_noise_excuses_no_other(loss, penalty, size):
    """Standardising a constant column leaves one. Its coefficient costs far more than it could gain."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, 4))
    y = np.sign(X[:, 0] + rng.normal(size=400))

    def problem(X):
        w = cp.Variable(X.shape[1], nonneg=penalty == "priced")
        cost = cp.sum(w) if penalty == "priced" else cp.norm1(w) + (penalty == "elastic") * cp.sum_squares(w)
        fit = cp.mean(loss(1 - cp.multiply(y, X @ w + cp.Variable())))
        return cp.Problem(cp.Minimize(fit + cost / 20), [cp.sum(w) == -0.3] if penalty == "budget" else [])

    expected = problem(np.c_[X, np.zeros(400)]).solve(solver=cp.CLARABEL)
    assert problem(np.c_[X, np.full(400, size)]).solve(solver=SA_IPM) == pytest.approx(expected, rel=1e-7)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_worst_case_that_can_be_hedged_away_is_zero():
    """An index fund against its members is riskless, so all rows tie."""
    problem, unit, _ = realistic_model(1710157)
    assert abs(problem.solve(solver=SA_IPM)) < 1e-12 * unit


@pytest.mark.parametrize("seed", range(2))
def test_a_wide_huber_loss_that_a_linear_term_outweighs_is_unbounded(seed):
    rng, w = np.random.default_rng(seed), cp.Variable(40)
    table, prices = rng.normal(size=(400, 40)), 3 * rng.normal(size=40)
    assert prices @ prices > 2 * np.abs(table @ prices).mean()  # so it falls for ever along -prices
    problem = cp.Problem(cp.Minimize(cp.mean(cp.huber(table @ w - rng.normal(size=400))) + prices @ w))
    problem.solve(solver=SA_IPM, max_passes=15)
    assert problem.status == cp.UNBOUNDED


def test_a_huber_fit_whose_quadratics_stall_goes_on_in_exact_form():
    problem, _, _ = realistic_model(1800325)
    assert problem.solve(solver=SA_IPM) == pytest.approx(problem.solve(solver=cp.CLARABEL), rel=1e-6)
