"""The interior path through all rows, against exact solvers and the optimality conditions."""

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp

from cvx_sa import SA_IPM
from cvx_sa.algorithms.stored import path_choice, whole_path

TIGHT = {"solver": cp.CLARABEL, "tol_gap_abs": 1e-11, "tol_gap_rel": 1e-11, "tol_feas": 1e-11}


@pytest.fixture
def proofs(monkeypatch):
    found, follow = [], whole_path.WholePath.follow
    monkeypatch.setattr(
        whole_path.WholePath, "follow", lambda *given: found.append(follow(*given)) or found[-1]
    )
    return found


@pytest.fixture
def forced(monkeypatch, proofs):
    monkeypatch.setattr(path_choice, "LEAST_WIDTH", 0)
    monkeypatch.setattr(path_choice, "_defeats_live_rows", lambda tracker: True)
    return proofs


def panel(rows, levels, seed=0):
    """One covariate, two factors, and a response whose spread differs a thousandfold between categories."""
    rng = np.random.default_rng(seed)
    first, second = rng.integers(levels, size=(2, rows))
    X = np.c_[rng.normal(size=rows), np.eye(levels)[first], np.eye(levels)[second, 1:]]
    return X, np.geomspace(1, 1000, levels)[first] * rng.lognormal(size=rows) + X[:, 0]


X, Y = panel(400, 5)
LABELS, WEIGHTS = np.sign(Y - np.median(Y)), np.arange(400) % 4
MODELS = {
    "weighted median": lambda w: (WEIGHTS @ cp.abs(X @ w - Y), []),
    "lasso": lambda w: (cp.norm1(X @ w - Y) + 20 * cp.norm1(w), []),
    "box and budget": lambda w: (cp.norm1(X @ w - Y), [w >= 0, w <= 100, cp.sum(w) == 300]),
    "ball": lambda w: (cp.sum(cp.pos(1 - cp.multiply(LABELS, X @ w))), [cp.norm(w) <= 1]),
    "ties": lambda w: (cp.mean(cp.pos(1 - cp.multiply(LABELS, X @ w))) + 1e-4 * cp.sum_squares(w), []),
    "two hinges": lambda w: (cp.cvar(cp.abs(X @ w - Y), 0.8), []),
    "three pieces": lambda w: (cp.sum(cp.maximum(X @ w - Y, Y - X @ w, X @ w[::-1] + 50)), []),
    "tiny": lambda w: (1e-12 * cp.norm1(X @ w - Y), []),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_gap_bounds_the_distance_from_an_exact_solver(name, forced):
    objective, constraints = MODELS[name](cp.Variable(10))
    problem, unit = cp.Problem(cp.Minimize(objective), constraints), 1e-12 if name == "tiny" else 1.0
    ours, gap = problem.solve(solver=SA_IPM), problem.solver_stats.extra_stats.gap
    assert problem.status == cp.OPTIMAL and forced[0] and gap <= 1e-8 * ours
    assert ours == pytest.approx(objective.value, rel=1e-9)
    duals = [constraint.dual_value for constraint in constraints]
    exact = unit * cp.Problem(cp.Minimize(objective / unit), constraints).solve(**TIGHT)
    assert -1e-9 * ours <= ours - exact <= gap + 1e-10 * ours
    for dual, constraint in zip(duals, constraints, strict=True):
        assert dual == pytest.approx(constraint.dual_value, rel=1e-3, abs=1e-3)


def beside_covariates(table):
    """Too full for a sparse copy, so only the spreads speak for the path."""
    return np.c_[table, np.random.default_rng(1).normal(size=(len(table), 15))]


@pytest.mark.parametrize("held", [np.asarray, sp.csr_array, beside_covariates])
def test_a_quantile_of_many_small_categories_has_duals_that_prove_it(held, proofs):
    table, y = panel(9000, 45)
    table, above, below = held(table), cp.Variable(9000, nonneg=True), cp.Variable(9000, nonneg=True)
    fit = table @ cp.Variable(table.shape[1]) + above - below == y
    problem = cp.Problem(cp.Minimize(0.9 * cp.sum(above) + 0.1 * cp.sum(below)), [fit])
    problem.solve(solver=SA_IPM)
    slopes = -fit.dual_value
    assert problem.status == cp.OPTIMAL and proofs[0]
    assert slopes.min() >= -0.1 - 1e-12 and slopes.max() <= 0.9 + 1e-12
    assert slopes @ table == pytest.approx(0, abs=1e-6)
    assert slopes @ y == pytest.approx(problem.value, rel=1e-8)


def test_curved_cones_try_live_rows_first(proofs):
    table, y = panel(9000, 45)
    w = cp.Variable(90)
    fit, barrier = cp.norm1(table @ w - y), -10 * cp.sum(cp.log(w))
    problem = cp.Problem(cp.Minimize(fit + barrier))
    problem.solve(solver=SA_IPM)
    assert problem.status == cp.OPTIMAL and not proofs
    assert problem.value == pytest.approx(fit.value + barrier.value, rel=1e-8)


@pytest.mark.parametrize("classes", [4, 6])
def test_classes_that_are_not_worth_predicting(classes, proofs):
    """The duals are feasible for the multi-class SVM's own dual, and close its gap."""
    rng, rows = np.random.default_rng(classes), 6000
    table = np.c_[np.ones(rows), rng.normal(size=(rows, 3))]
    one_hot = np.eye(classes)[np.argsort(np.argsort(table[:, 1] + rng.logistic(size=rows))) * classes // rows]
    W, tops = cp.Variable((4, classes)), cp.Variable(rows)
    below = [table @ W[:, k] + 1 - one_hot[:, k] <= tops for k in range(classes)]
    loss = cp.sum(tops) - cp.sum(cp.multiply(one_hot, table @ W))
    problem = cp.Problem(cp.Minimize(loss + cp.sum_squares(W) / 2), below)
    problem.solve(solver=SA_IPM)
    shares = np.column_stack([each.dual_value for each in below])
    assert problem.status == cp.OPTIMAL and proofs[0]
    assert shares.min() >= 0 and shares.sum(axis=1) == pytest.approx(1)
    bound = np.sum(shares * (1 - one_hot)) - np.sum((table.T @ (shares - one_hot)) ** 2) / 2
    assert bound == pytest.approx(problem.value, rel=1e-8)


def test_a_penalty_gives_exact_zeros_where_ties_hold_them_too(forced):
    """A rare class is not worth predicting, so only the intercept is left."""
    w, b, labels = cp.Variable(10), cp.Variable(), np.where(np.arange(400) % 10, -1, 1)
    loss = cp.mean(cp.pos(1 - cp.multiply(labels, X @ w + b)))
    assert cp.Problem(cp.Minimize(loss + 1e-4 * cp.norm1(w))).solve(solver=SA_IPM) == pytest.approx(
        0.2, rel=1e-8
    )
    assert forced[0] and not w.value.any()


def test_an_optimum_of_zero_is_left_to_live_rows(forced):
    truth, w = np.arange(10.0), cp.Variable(10)
    problem = cp.Problem(cp.Minimize(cp.norm1(X @ w - X @ truth)))
    problem.solve(solver=SA_IPM)
    assert forced and problem.status == cp.OPTIMAL and w.value == pytest.approx(truth, abs=1e-9)


def test_a_path_that_starts_at_an_exact_fit_gives_up_at_once(forced):
    truth, w = np.linspace(0.1, 1, 10), cp.Variable(10)
    w.value = truth + 1e-13
    problem = cp.Problem(cp.Minimize(cp.norm1(X @ w - X @ truth)))
    problem.solve(solver=SA_IPM, warm_start=True)
    assert forced == [None] and problem.status == cp.OPTIMAL and w.value == pytest.approx(truth, abs=1e-9)
    assert problem.solver_stats.num_iters < 10


def test_an_unbounded_model_says_so(forced):
    w = cp.Variable(10)
    problem = cp.Problem(cp.Minimize(cp.sum(cp.pos(X @ w - Y)) + w[1]))
    problem.solve(solver=SA_IPM)
    assert forced == [None] and problem.status == cp.UNBOUNDED


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_callback_gets_the_best_point_so_far(forced):
    objective = cp.norm1(X @ cp.Variable(10) - Y)
    problem = cp.Problem(cp.Minimize(objective))
    problem.solve(solver=SA_IPM, callback=lambda record: record.iteration == 6)
    history = problem.solver_stats.extra_stats.history
    assert problem.status == cp.USER_LIMIT and len(history) == 6
    assert objective.value == pytest.approx(min(record.objective for record in history), rel=1e-12)


def test_threads_and_warm_starts_do_not_change_the_answer(forced):
    table, y = panel(70_000, 3)
    w, penalty = cp.Variable(6), cp.Parameter(nonneg=True, value=10.0)
    problem = cp.Problem(cp.Minimize(cp.norm1(table @ w - y) + penalty * cp.norm1(w)))
    cold = [problem.solve(solver=SA_IPM, threads=threads, warm_start=False) for threads in (1, 2)]
    for penalty.value in 1000.0, 10.0:
        problem.solve(solver=SA_IPM)
    assert all(forced) and cold[0] == cold[1] == pytest.approx(problem.value, rel=1e-8)
