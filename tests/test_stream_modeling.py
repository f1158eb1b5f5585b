"""Streams as expressions: shapes, batches as users hold them, and sample averages."""

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

from cvx_sa.modeling.expectation import chance, expectation, sample_average
from cvx_sa.modeling.stream import Stream

rng = np.random.default_rng(0)
A, b = rng.normal(size=(40, 3)), rng.normal(size=40)
w, c, W, row = cp.Variable(3), cp.Variable(), cp.Variable((3, 2)), cp.Variable((1, 2))
w.value, c.value, W.value, row.value = np.ones(3), 0.5, rng.normal(size=(3, 2)), np.array([[1.0, -2.0]])

ROW_EXPRESSIONS = [
    lambda X, y: cp.square(X @ w + c - y),
    lambda X, y: cp.logistic(-cp.multiply(y, w @ X.T)),
    lambda X, y: cp.abs(X[:, 1:] @ w[:2] - X[:, 0]),
    lambda X, y: cp.pos(X[:, [0, 2]] @ w[1:] - 1),
    lambda X, y: cp.log_sum_exp(X @ W + row, axis=1),
    lambda X, y: cp.norm(X @ W + w[:2], axis=1),
    lambda X, y: cp.multiply(cp.pos(y), cp.huber(X @ w)),
    lambda X, y: cp.log_sum_exp(cp.vstack([np.zeros(X.shape[0]), X @ w]), axis=0),
    lambda X, y: cp.square(X @ W[:, :1] - cp.reshape(y, (-1, 1), order="F")),
]


@pytest.mark.parametrize("rows", ROW_EXPRESSIONS)
@pytest.mark.parametrize("n", [1, 3, 40])
def test_sample_average_is_the_mean_on_the_first_rows(rows, n):
    stream = Stream([(A[:7], b[:7]), (A[7:], b[7:])])
    problem = cp.Problem(cp.Minimize(expectation(rows(*stream.fields))))
    expected = rows(cp.Constant(A), cp.Constant(b)).value[:n].mean()
    assert problem.is_dcp() and problem.objective.value is None
    assert sample_average(problem, n).objective.value == pytest.approx(expected)


def test_expectation_has_the_curvature_and_sign_of_its_rows():
    X, y = Stream(example=(A, b)).fields
    assert expectation(X @ w).is_affine() and not expectation(y).is_constant()
    assert expectation(cp.abs(X @ w)).curvature == "CONVEX" and expectation(cp.abs(X @ w)).is_nonneg()
    assert expectation(cp.log(X @ w)).curvature == "CONCAVE"
    assert not expectation(cp.multiply(y, cp.abs(X @ w))).is_dcp()


def test_a_field_used_twice_is_the_same_draw_and_streams_are_independent():
    def draw(rng, n):
        return rng.normal(size=n)

    (u,), (v,) = Stream(draw).fields, Stream(draw).fields
    same, different = (cp.Problem(cp.Minimize(expectation(u) - expectation(other))) for other in (u, v))
    assert sample_average(same, 50).objective.value == 0
    values = [sample_average(different, 50, seed).objective.value for seed in (1, 1, 2)]
    assert values[0] == values[1] != values[2]


def test_chance_is_the_cvar_bound_and_joins_a_rows_entries():
    (X,) = Stream([A]).fields
    level = cp.Variable()
    sample_average(cp.Problem(cp.Minimize(level), [chance(level >= X, 0.9)]), 40).solve(solver=cp.CLARABEL)
    assert level.value == pytest.approx(np.sort(A.max(axis=1))[-4:].mean(), abs=1e-6)


def test_peeking_keeps_the_first_batch_of_an_iterator():
    (X,) = Stream(iter([A[:30], A[30:]])).fields
    problem = cp.Problem(cp.Minimize(expectation(X @ w)))
    assert sample_average(problem, 40).objective.value == pytest.approx(A.sum() / 40)


def test_batches_as_users_hold_them_give_the_same_arrays():
    whole = np.round(10 * A)
    frame = pd.DataFrame(whole, columns=["u", "v", "t"])
    stream = Stream(example=(frame, b))
    for X, y in [
        (frame[["t", "u", "v"]], pd.Series(b)),
        (frame.astype("Int64"), pd.DataFrame(b)),
        (sp.coo_matrix(whole), list(b)),
        (np.asfortranarray(whole, dtype=np.float32), b[:, None]),
        (whole.astype(int).tolist(), b),
    ]:
        batch = stream.check((X, y))
        np.testing.assert_array_equal(sp.csr_array(batch[0]).toarray(), whole)
        np.testing.assert_array_equal(batch[1], b)


def spoiled(value):
    X = A.copy()
    X[5, 2] = value
    return X


@pytest.mark.parametrize(
    "batch, message",
    [
        ((A[:, :2], b), r"Field 0 of batch 2 has rows of shape \(2,\), but the stream's have \(3,\)"),
        ((spoiled(np.nan), b), "Field 0 of batch 2 holds nan in row 5, column 2"),
        ((sp.csc_array(spoiled(np.inf)), b), "holds inf in row 5, column 2"),
        ((A, np.ma.masked_array(b, np.arange(40) == 7)), "Field 1 of batch 2 holds nan in row 7"),
        ((pd.DataFrame(A).rename(columns={1: "new"}), b), r"lacks the columns \[1\]"),
        ((A, b[1:]), "different numbers of rows"),
        (A, "2 fields, but batch 2 has 1"),
        ((A, ["yes"] * 40), "not an array of real numbers"),
        ((A * 1j, b), "complex"),
        ((A[0], b[0]), "shape"),
    ],
)
def test_a_bad_batch_is_named(batch, message):
    X, y = Stream([(pd.DataFrame(A), b), batch]).fields
    with pytest.raises(ValueError, match=message):
        sample_average(cp.Problem(cp.Minimize(expectation(X @ w - y))), 50)


def test_misuse_is_explained():
    X, y = Stream([(A, b)]).fields
    problem = cp.Problem(cp.Minimize(expectation(cp.abs(X @ w - y))))
    for call, error, message in [
        (lambda: Stream([]), ValueError, "empty"),
        (lambda: Stream(), ValueError, "needs a sampler"),
        (lambda: Stream(A), TypeError, "iterable of batches"),
        (lambda: expectation(w), ValueError, "exactly one stream"),
        (lambda: expectation(y + Stream([b]).fields[0]), ValueError, "exactly one stream"),
        (lambda: expectation(cp.sum(X @ w)), ValueError, "one entry for each row"),
        (lambda: chance(X @ w == y, 0.9), ValueError, "inequality"),
        (lambda: chance(X @ w <= y, 95), ValueError, "between 0 and 1"),
        (lambda: sample_average(problem, 41), ValueError, "ended after 40"),
        (lambda: sample_average(problem, 0), ValueError, "positive integer"),
        (lambda: sample_average(cp.Problem(cp.Minimize(cp.sum(X @ w))), 5), ValueError, "inside"),
        (lambda: problem.solve(solver=cp.CLARABEL), cp.SolverError, "sample_average"),
    ]:
        with pytest.raises(error, match=message):
            call()
