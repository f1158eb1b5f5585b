"""Dense tables that are mostly zeros give the answers of exact solvers, in whatever form they are held."""

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from scipy.special import softmax

from cvx_sa import SA_IPM, data
from cvx_sa.algorithms.stored import compact
from cvx_sa.arrays import square
from cvx_sa.rows import packed as packing
from cvx_sa.rows.threads import Workers

RNG = np.random.default_rng(0)
GROUPS = RNG.integers(80, size=2500)
X = np.insert(np.eye(80)[GROUPS], 30, RNG.normal(size=2500).astype(np.float32), axis=1)
Y = X @ RNG.normal(size=81) / 3 + RNG.normal(size=2500)
FORMS = {
    "C order": lambda: X,
    "Fortran order": lambda: data(np.asfortranarray(X)),
    "float32": lambda: data(X.astype(np.float32)),
    "strided": lambda: data(np.repeat(X, 2, axis=1)[:, ::2]),
    "frame": lambda: data(pd.DataFrame(X).astype(dict.fromkeys(set(range(81)) - {30}, bool))),
}
LOSSES = {
    "squares": lambda z: cp.sum_squares(z - Y),
    "logistic": lambda z: cp.sum(cp.logistic(-cp.multiply(np.sign(Y), z))),
    "absolute": lambda z: cp.norm1(z - Y),
}


@pytest.fixture
def copies(monkeypatch):
    made = []
    monkeypatch.setattr(packing, "LEAST_WORK", 0)
    monkeypatch.setattr(compact, "packed", lambda *given: made.append(packing.packed(*given)) or made[-1])
    return made


def model(loss, table):
    return cp.Problem(cp.Minimize(LOSSES[loss](table @ (w := cp.Variable(81))) + cp.norm1(w)))


@pytest.mark.parametrize("loss", LOSSES)
def test_every_form_gives_clarabels_answer(loss, copies):
    expected = model(loss, X).solve(solver=cp.CLARABEL)
    for form in FORMS.values():
        assert model(loss, form()).solve(solver=SA_IPM) == pytest.approx(expected, rel=1e-7)
        is_full, full, others = copies.pop()
        assert np.array_equal(full, X[:, [30]]) and np.array_equal(others.toarray(), X[:, ~is_full])


@pytest.mark.parametrize("classes", [2, 5])
def test_a_multinomial_ends_where_its_gradient_vanishes(classes, copies):
    labels, W = np.eye(classes)[np.argsort(np.argsort(Y)) * classes // len(Y)], cp.Variable((81, classes))
    loss = cp.sum(cp.log_sum_exp(X @ W, axis=1)) - cp.sum(cp.multiply(labels, X @ W))
    problem = cp.Problem(cp.Minimize(loss + cp.sum_squares(W) / 2))
    problem.solve(solver=SA_IPM)
    gradient = X.T @ (softmax(X @ W.value, axis=1) - labels) + W.value
    assert copies and np.sum(gradient**2) / 2 < 1e-7 * problem.value  # the ridge makes this bound the gap


def test_the_duals_of_rows_are_those_of_the_table_as_given(copies):
    table, w, slack = np.tile(X, (2, 1)), cp.Variable(81), cp.Variable(5000, nonneg=True)
    y = np.tile(Y, 2) + np.random.default_rng(1).normal(size=5000)
    rows = table @ w - y <= slack
    cp.Problem(cp.Minimize(cp.sum(slack) - 0.3 * table.sum(axis=0) @ w), [rows]).solve(solver=SA_IPM)
    assert copies and rows.dual_value @ table == pytest.approx(0.3 * table.sum(axis=0), abs=1e-5)


@pytest.mark.parametrize("loss", LOSSES)
def test_sparse_fixed_effects_between_dense_covariates(loss):
    effects, covariates = sp.csr_array(np.eye(80)[GROUPS][:, 1:]), np.c_[X[:, 30], X[:, 30] ** 2]
    u, w, b = cp.Variable(79), cp.Variable(2), cp.Variable()
    problem = cp.Problem(cp.Minimize(cp.norm1(u) + LOSSES[loss](covariates @ w + effects @ u + b)))
    assert problem.solve(solver=SA_IPM) == pytest.approx(problem.solve(solver=cp.CLARABEL), rel=1e-7)


def test_a_copy_is_kept_for_a_warm_solve_and_never_stale(copies):
    table, w, penalty = X.copy(), cp.Variable(81), cp.Parameter(nonneg=True, value=1.0)
    problem = cp.Problem(cp.Minimize(cp.sum_squares(data(table) @ w - Y) + penalty * cp.sum_squares(w)))
    for penalty.value, entry in (1.0, 0.0), (2.0, 0.0), (3.0, 0.0), (3.0, 30.0):
        table[7, GROUPS[7] - 1] = entry
        problem.solve(solver=SA_IPM)
        expected = np.linalg.solve(table.T @ table + penalty.value * np.eye(81), Y @ table)
        assert w.value == pytest.approx(expected, abs=1e-7)
    assert len(copies) == 3  # borrowed data is known again from its second solve on


def test_a_nan_among_the_zeros_is_named(copies):
    table = X.copy()
    table[1234, 56] = np.nan
    with pytest.raises(ValueError, match="NaN at row 1234, column 56"):
        model("logistic", data(table)).solve(solver=SA_IPM)
    assert copies == [None]


def test_a_full_stretch_that_the_glimpse_misses_is_not_copied():
    table = np.ones((10_001, 60))
    table[::100] = 0
    assert packing.packed(table, packing.full_columns(table, False), Workers()) is None


def test_a_copy_is_never_much_of_the_memory_of_small_integers():
    assert packing.full_columns(np.eye(80, dtype=np.int8)[np.tile(GROUPS, 4)], False) is None


@pytest.mark.parametrize("full", [0, 5, 12])
def test_the_square_of_a_sparse_matrix_with_full_columns(full):
    table = RNG.normal(size=(300, 12)) * (RNG.random((300, 12)) < 0.05 + (RNG.permutation(12) < full))
    assert square(sp.csr_array(table)) == pytest.approx(table.T @ table)
