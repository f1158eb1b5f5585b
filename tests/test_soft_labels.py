"""A multinomial's labels that add up to 1 only within rounding give the result of exact ones."""

import cvxpy as cp
import numpy as np
import pytest
from scipy.special import softmax

import cvx_sa
from cvx_sa import SA_IPM


def sample(rows):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, 3))
    return X, softmax(X @ rng.normal(size=(3, 4)) + rng.normal(size=(rows, 4)), axis=1)


def multinomial(X, labels, ridge=0.0, box=None):
    bounds = box and [-box, box]
    W, b = cp.Variable((3, 4), bounds=bounds), cp.Variable((1, 4), bounds=bounds)
    Z = X @ W + b
    loss = cp.sum(cp.log_sum_exp(Z, axis=1)) - cp.sum(cp.multiply(labels, Z))
    return cp.Problem(cp.Minimize(loss / len(X) + ridge * cp.sum_squares(W)))


def in_blocks(labels):
    return cvx_sa.data(pytest.importorskip("dask.array").from_array(labels.astype(np.float32), (100, -1)))


@pytest.mark.parametrize(
    ("rows", "ridge", "held"),
    [
        (25, 0.0, np.float32),
        (200, 0.0, np.float32),
        (200, 0.01, np.float32),
        (200, 0.0, lambda labels: labels * (1 + 1e-5)),
        (200, 0.0, in_blocks),
    ],
)
def test_rounded_labels(rows, ridge, held):
    X, labels = sample(rows)
    problem, clean = multinomial(X, held(labels), ridge), multinomial(X, labels, ridge)
    expected = clean.solve(cp.CLARABEL)
    assert problem.solve(solver=SA_IPM) == pytest.approx(problem.objective.value, rel=1e-12)
    assert problem.status == cp.OPTIMAL
    for theirs, ours in zip(clean.variables(), problem.variables(), strict=True):
        theirs.value = ours.value
    assert clean.objective.value == pytest.approx(expected, rel=1e-7)
    assert max(np.abs(variable.value).max() for variable in problem.variables()) < 10


def test_labels_are_taken_as_written_where_bounds_hold_every_shift():
    X, labels = sample(200)
    problem = multinomial(X, labels * (1 + 1e-5), box=10)
    expected = problem.solve(cp.CLARABEL)
    assert problem.solve(solver=SA_IPM) == pytest.approx(expected, rel=2e-6)
    assert problem.objective.value == pytest.approx(problem.value, rel=1e-12)


def test_labels_that_add_up_to_more_are_unbounded():
    X, labels = sample(200)
    assert multinomial(X, 1.01 * labels).solve(solver=SA_IPM) == -np.inf


@pytest.mark.parametrize("hold", ["rows", "term", "bound"])
def test_labels_are_taken_as_written_where_anything_else_holds_the_shift(hold):
    X, labels = sample(200)
    W, b = cp.Variable((3, 4)), cp.Variable((1, 4), bounds=[100, None] if hold == "bound" else None)
    Z, labels = X @ W + b, np.floor(labels * 1e5) / 1e5
    loss = (cp.sum(cp.log_sum_exp(Z, axis=1)) - cp.sum(cp.multiply(labels, Z))) / 200 + cp.sum_squares(
        W
    ) / 100
    loss += cp.sum_squares(Z[:, 0] - 50) / 1e5 if hold == "term" else 0
    problem = cp.Problem(cp.Minimize(loss), [Z[:, 0] <= 30, Z[:, 0] >= -30] if hold == "rows" else [])
    assert problem.solve(solver=SA_IPM) == pytest.approx(problem.solve(cp.CLARABEL), rel=1e-6)


@pytest.mark.parametrize(
    ("bounds", "total"), [([0, None], 1 + 1e-7), ([100, None], 1 + 4e-5), ([None, -3], 1 - 1e-7)]
)
def test_a_bound_on_the_other_side_does_not_hold_the_shift(bounds, total):
    X, labels = sample(200)
    W, b = cp.Variable((3, 4)), cp.Variable((1, 4), bounds=bounds)
    Z = X @ W + b

    def problem(labels):
        loss = cp.sum(cp.log_sum_exp(Z, axis=1)) - cp.sum(cp.multiply(labels, Z))
        return cp.Problem(cp.Minimize(loss / 200 + cp.sum_squares(W) / 100))

    clean, rounded = problem(labels), problem(total * labels)
    expected = clean.solve(cp.CLARABEL)
    rounded.solve(solver=SA_IPM, warm_start=False)
    assert (rounded.status, clean.objective.value) == (cp.OPTIMAL, pytest.approx(expected, rel=1e-7))
