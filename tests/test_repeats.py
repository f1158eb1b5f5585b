"""Tables with few distinct rows, against an exact solver on those rows with their counts."""

import cvxpy as cp
import numpy as np
import pytest

from cvx_sa import SA_IPM
from cvx_sa.rows.distinct import distinct_rows
from cvx_sa.rows.stored import Rows
from cvx_sa.rows.threads import Workers

RNG = np.random.default_rng(0)
X, Y, CLASSES = RNG.normal(size=(150, 4)), RNG.normal(size=150), np.eye(3)[RNG.integers(3, size=150)]
PICKS = np.append(np.arange(150), RNG.zipf(1.3, 20_000) % 150)
COUNTS = np.bincount(PICKS)


def multi_class(rows, counts):
    scores = X[rows] @ (W := cp.Variable((4, 3)))
    losses = cp.max(scores + 1 - CLASSES[rows], axis=1) - cp.sum(cp.multiply(CLASSES[rows], scores), axis=1)
    return counts @ losses + cp.sum_squares(W), []


def limited(rows, counts):
    residuals = X[rows] @ cp.Variable(4) - Y[rows]
    return counts @ cp.square(residuals), [cp.abs(residuals) <= 0.97 * np.abs(Y).max()]


def slack_form(rows, counts):
    slack, residuals = cp.Variable(len(rows)), X[rows] @ cp.Variable(4) - Y[rows]
    return counts @ slack, [slack >= 0.9 * residuals, slack >= -0.1 * residuals]


def multinomial(rows, counts):
    scores = X[rows] @ cp.Variable((4, 3))
    return counts @ (cp.log_sum_exp(scores, axis=1) - cp.sum(cp.multiply(CLASSES[rows], scores), axis=1)), []


def smooth_slack_form(rows, counts):
    slack, scores = cp.Variable(len(rows)), X[rows] @ cp.Variable(4)
    return counts @ slack, [slack >= cp.exp(scores) - cp.multiply(Y[rows] ** 2, scores)]


@pytest.mark.parametrize("model", [multi_class, limited, slack_form, multinomial, smooth_slack_form])
def test_the_value_and_the_duals(model):
    (objective, constraints), (short, own) = model(PICKS, np.ones(len(PICKS))), model(np.arange(150), COUNTS)
    problem = cp.Problem(cp.Minimize(objective), constraints)
    exact = cp.Problem(cp.Minimize(short), own).solve(cp.CLARABEL, tol_gap_rel=1e-11, tol_gap_abs=1e-11)
    assert problem.solve(solver=SA_IPM) == pytest.approx(exact, rel=1e-8)
    assert problem.solver_stats.extra_stats.passes < 2.5
    for long, merged in zip(constraints, own, strict=True):
        assert merged.dual_value.max() > 0.1
        assert np.bincount(PICKS, long.dual_value) == pytest.approx(merged.dual_value, rel=1e-4, abs=1e-4)


def test_a_warm_solve_does_not_sort_the_rows_again():
    w, penalty = cp.Variable(4), cp.Parameter(nonneg=True)
    problem = cp.Problem(cp.Minimize(cp.norm1(X[PICKS] @ w - Y[PICKS]) + penalty * cp.norm1(w)))
    short = cp.Problem(cp.Minimize(COUNTS @ cp.abs(X @ w - Y) + penalty * cp.norm1(w)))
    for penalty.value in (3000, 300, 3):
        assert problem.solve(solver=SA_IPM) == pytest.approx(short.solve(cp.CLARABEL), rel=1e-7)
    assert problem.solver_stats.extra_stats.passes < 0.5


def test_rows_that_differ_by_less_than_their_keys_can_show_are_not_merged():
    table = X[PICKS].copy()
    assert distinct_rows(Rows({0: table}), Workers())[0].count == 150
    table[:, 0] = 1e-30 * (np.arange(len(table)) == 9000)
    assert distinct_rows(Rows({0: table}), Workers()) is None
