"""The largest of three or more scores in each row, against Clarabel."""

import cvxpy as cp
import numpy as np
import pytest

import cvx_sa
from cvx_sa import SA_IPM
from cvx_sa.algorithms.stored import tracker

RNG = np.random.default_rng(0)
X = RNG.normal(size=(3500, 4))
Y = X @ [1, -1, 0.5, 0] + RNG.standard_t(5, len(X))
LABELS = np.eye(4)[np.argmax(2 * X + RNG.gumbel(size=X.shape), axis=1)]
WEIGHTS = RNG.random(len(X)) * (RNG.random(len(X)) < 0.8)


def cvar(r, s):
    return cp.cvar(cp.abs(r), 0.9), []


def lopsided(r, s):
    return 2 * s + cp.mean(cp.maximum(3 * r - s, 1 - r - s, 0)) * 5, []


def below_the_tip(r, s):
    return WEIGHTS @ cp.pos(cp.abs(r) - s), [s <= -0.5]


def above_a_moving_floor(r, s):
    return cp.mean(cp.maximum(cp.abs(r), 2 * s + 1)) - s, []


def limited(r, s):
    return cp.sum(r[:9]), [cp.sum_largest(cp.abs(r), 100) <= 550]


@pytest.mark.parametrize("model", [cvar, lopsided, below_the_tip, above_a_moving_floor, limited])
def test_a_v_above_a_floor_is_solved_as_hinges(model):
    objective, limits = model(X @ cp.Variable(4) - Y, cp.Variable())
    problem = cp.Problem(cp.Minimize(objective), limits)
    assert "Maximum" not in str(cvx_sa.explain(problem))
    ours, duals = problem.solve(solver=SA_IPM), [limit.dual_value for limit in limits]
    assert ours == pytest.approx(problem.objective.value, rel=1e-8)
    assert ours == pytest.approx(problem.solve(solver=cp.CLARABEL), rel=1e-7)
    assert duals == pytest.approx([limit.dual_value for limit in limits], rel=1e-4)


@pytest.fixture
def few_live_rows(monkeypatch):
    monkeypatch.setattr(tracker, "LIVE_ROWS", 400)


def test_rows_that_act_as_hinges_give_the_duals_of_every_piece(few_live_rows):
    r, s, slack = X @ cp.Variable(4) - Y, cp.Variable(), cp.Variable(len(X))
    limits = [slack >= r - s, slack >= -r - s, slack >= 0]
    problem = cp.Problem(cp.Minimize(0.1 * len(X) * s + cp.sum(slack)), limits)
    ours, duals = problem.solve(solver=SA_IPM), np.array([limit.dual_value for limit in limits])
    assert ours == pytest.approx(problem.solve(solver=cp.CLARABEL), rel=1e-7)
    assert duals == pytest.approx(np.array([limit.dual_value for limit in limits]), abs=1e-3)


@pytest.mark.parametrize("seed", range(3))
def test_a_multi_class_svm(seed, few_live_rows):
    scores = X @ (W := cp.Variable((4, 4)))
    losses = cp.max(scores + 1 - LABELS, axis=1) - cp.sum(cp.multiply(LABELS, scores), axis=1)
    problem = cp.Problem(cp.Minimize(cp.sum(losses) + 10.0**seed * cp.sum_squares(W)))
    assert problem.solve(solver=SA_IPM, seed=seed) == pytest.approx(
        problem.solve(solver=cp.CLARABEL), rel=1e-7
    )
