"""Online, its three kinds of learner, and the examples of the published experiments."""

import io
import os
import tracemalloc
from pathlib import Path

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp
from sklearn.linear_model import Lasso, LogisticRegression

from cvx_sa import SA_IPM, Online, Stream, expectation
from examples import lasso_experiments, spam_filter

WIDE = 3000
KINDS = {
    "summary": (8, {}),
    "coordinates": (WIDE, {}),
    "robbins-monro": (8, {"algorithm": "robbins-monro"}),
    "robbins-monro with step": (8, {"algorithm": "robbins-monro", "step": lambda k: 5 / (10 + k)}),
    "augmented-lagrangian": (8, {"algorithm": "augmented-lagrangian", "batch_size": 7}),
}


def words(rows, width, seed=0):
    """Sparse rows of Zipf-distributed words, the scores of a sparse truth, and labels of ±1."""
    rng, shares = np.random.default_rng(seed), 1 / np.arange(1, width + 1)
    columns = rng.choice(width, rows * 8, p=shares / shares.sum())
    X = sp.csr_array(
        (np.ones(rows * 8), columns.astype(np.int32), np.arange(rows + 1, dtype=np.int32) * 8), (rows, width)
    )
    X.sum_duplicates()
    scores = X @ np.pad([1.0, -2, 0, 1, 0, 0, -1, 2], (0, width - 8))
    return X, scores, np.where(rng.logistic(size=rows) < scores, 1.0, -1.0)


class Classifier:
    def __init__(self, width, source=None, penalty=1e-3):
        X0, _, y0 = words(3, width)
        self.X, self.y = Stream(source, example=(X0, y0)).fields
        self.w, self.b = cp.Variable(width), cp.Variable()
        self.score = self.X @ self.w + self.b
        self.loss = expectation(cp.logistic(-cp.multiply(self.y, self.score)))
        self.problem = cp.Problem(cp.Minimize(self.loss + penalty * cp.norm1(self.w)))


def batches(X, y, size):
    return [(X[start : start + size], y[start : start + size]) for start in range(0, len(y), size)]


def assert_same(state, other):
    assert state.keys() == other.keys()
    for name in state:
        np.testing.assert_array_equal(state[name], other[name], name)


@pytest.mark.parametrize("kind", KINDS)
def test_a_resumed_learner_matches_an_uninterrupted_one(kind):
    width, options = KINDS[kind]
    X, _, y = words(300, width)
    first, second = Classifier(width), Classifier(width)
    steady, resumed = Online(first.problem, **options), Online(second.problem, **options)
    for batch in batches(X, y, 75):
        file = io.BytesIO()
        np.savez(file, **resumed.state())
        resumed = Online(second.problem, state=np.load(io.BytesIO(file.getvalue())), **options)
        steady.update(*batch)
        resumed.update(*batch)
    assert steady.state()["learner"] == kind
    assert_same(steady.state(), resumed.state())
    assert steady.solution().samples == resumed.solution().samples == 300
    np.testing.assert_array_equal(first.w.value, second.w.value)
    assert np.logaddexp(0, -y * (X @ first.w.value + first.b.value)).mean() < 0.9 * np.log(2)
    np.testing.assert_allclose(steady.evaluate(first.score, X, y), X @ first.w.value + first.b.value)


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("pilot", 300),
        ("summary", 12_000),
        ("coordinates", 3000),
        ("robbins-monro", 300),
        ("augmented-lagrangian", 300),
    ],
)
def test_a_state_written_by_the_first_release_opens(name, rows):
    """Version 0.1.0 wrote these files, each with its solution as `expected`. They must never be rewritten."""
    state = dict(np.load(Path(__file__).parent / "states" / f"{name}.npz"))
    expected = state.pop("expected")
    width, options = KINDS.get(name, KINDS["summary"])
    model = Classifier(width)
    learner = Online(model.problem, state=state, **options)
    assert learner.solution().samples == rows
    np.testing.assert_allclose(np.append(model.w.value, model.b.value), expected, atol=1e-4)
    X, scores, y = words(2000, width, seed=1)
    learner.update(X, y)
    assert learner.solution().samples == rows + 2000
    loss = np.logaddexp(0, -y * (X @ model.w.value + model.b.value)).mean()
    assert loss < 1.1 * np.logaddexp(0, -y * scores).mean()


@pytest.mark.parametrize("kind", KINDS)
def test_a_bad_batch_changes_nothing(kind):
    width, options = KINDS[kind]
    X, _, y = words(40, width)
    learner = Online(Classifier(width).problem, **options)
    learner.update(X, y)
    before = learner.state()
    late = np.where(np.arange(40) == 39, 1.0, 0.0)
    bad = {
        "shape": (X[:, 1:], y),
        "nan": (X, np.where(late, np.nan, y)),
        "fields": (X,),
        "numbers of rows": (X, y[1:]),
    }
    for message, batch in bad.items():
        with pytest.raises(ValueError, match=message):
            learner.update(*batch)
    learner.update(X[:0], y[:0])
    assert_same(learner.state(), before)


@pytest.mark.parametrize("kind", ["coordinates", "robbins-monro", "augmented-lagrangian"])
def test_an_overflow_late_in_a_batch_is_rolled_back(kind):
    width, options = KINDS[kind]
    X, _, _ = words(50, width)
    A, b = Stream(example=(X, np.ones(50))).fields
    learner = Online(cp.Problem(cp.Minimize(expectation(cp.exp(A @ cp.Variable(width) + b)))), **options)
    before = learner.state()
    with pytest.raises(ValueError, match="overflows|diverged"):
        learner.update(X, np.r_[np.ones(49), 1e30])
    assert_same(learner.state(), before)


def test_a_row_costs_no_memory_in_proportion_to_the_width():
    X, _, y = words(3, 2**18)
    model = Classifier(2**18)
    learner = Online(model.problem)
    learner.update(X, y)
    tracemalloc.start()
    learner.update(X, y)
    scores = learner.evaluate(model.score, X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**17 and np.all(scores * y > 0)


def test_a_foreign_state_or_problem_is_refused():
    model = Classifier(WIDE)
    state = Online(model.problem).state()
    for message, wrong in {
        "version is 2": state | {"version": 2},
        "unknowns is": Online(Classifier(WIDE + 1).problem).state(),
        "learner is 'summary'": Online(Classifier(8).problem).state(),
        "lacks the array 'x'": {name: array for name, array in state.items() if name != "x"},
    }.items():
        with pytest.raises(ValueError, match=message):
            Online(model.problem, state=wrong)
    with pytest.raises(ValueError, match="max_samples"):
        Online(model.problem, max_samples=10)
    with pytest.raises(cp.SolverError, match="infeasible"):
        Online(
            cp.Problem(model.problem.objective, [model.w >= 1, cp.sum(model.w) <= 1]), algorithm="smoothed"
        )
    with pytest.raises(cp.SolverError, match="exactly one stream"):
        Online(cp.Problem(cp.Minimize(cp.square(model.b))))


@pytest.mark.parametrize("rows", [0, 1, 2500])
@pytest.mark.parametrize("store", [np.asarray, sp.csr_array])
def test_evaluate_takes_any_row_expression(rows, store):
    rng = np.random.default_rng(0)
    data, labels = rng.normal(size=(rows, 3)), rng.normal(size=rows)
    X, y = Stream(example=(store(np.ones((2, 3))), np.ones(2))).fields
    W = cp.Variable((3, 2), bounds=[np.arange(6.0).reshape(3, 2) + 1, 9])
    learner = Online(
        cp.Problem(cp.Minimize(expectation(cp.square(X @ W[:, 0] - y)))), algorithm="subgradient"
    )
    scores = data @ (np.arange(6.0).reshape(3, 2) + 1)
    for expr, expected in [
        (X @ W + 1, scores + 1),
        ((X @ W).T, scores.T),
        (cp.log_sum_exp(X @ W, axis=1) - y, np.logaddexp(*scores.T) - labels),
        (cp.abs((X @ W)[:, 1]) + cp.norm1(W[0]), np.abs(scores[:, 1]) + 3),
    ]:
        np.testing.assert_allclose(learner.evaluate(expr, store(data), labels), expected)
    assert W.value is None
    with pytest.raises(ValueError, match="each row alone"):
        learner.evaluate(y - cp.mean(y), store(data), labels)
    with pytest.raises(ValueError, match="not one of the problem's"):
        learner.evaluate(X @ cp.Variable(3), store(data), labels)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
def test_one_pass_over_a_wide_stream_nears_the_exact_fit():
    X, _, y = words(30_000, WIDE)
    model = Classifier(WIDE, batches(X, y, 1000))
    model.problem.solve(solver=SA_IPM)
    peer = LogisticRegression(l1_ratio=1, C=1 / 30, solver="liblinear", intercept_scaling=100).fit(X, y)

    def objective(w, b):
        return np.logaddexp(0, -y * (X @ w + b)).mean() + 1e-3 * np.abs(w).sum()

    assert objective(model.w.value, model.b.value) < 1.005 * objective(peer.coef_[0], peer.intercept_[0])
    assert 5 <= np.count_nonzero(model.w.value) < 60
    assert model.problem.value == pytest.approx(objective(model.w.value, model.b.value), rel=0.05)
    assert (model.problem.status, model.problem.solver_stats.extra_stats.gap) == ("user_limit", np.inf)


@pytest.mark.parametrize("units", [1e-6, 1e6])
def test_wide_least_squares_with_bounds_in_any_units(units):
    X, scores, _ = words(20_000, WIDE)
    y = scores + np.random.default_rng(1).normal(size=len(scores))
    A, b = Stream(example=(X[:2], y[:2])).fields
    w = cp.Variable(WIDE, nonneg=True)
    loss = expectation(cp.square(A @ w - b)) / 2
    learner = Online(cp.Problem(cp.Minimize(loss + 0.01 * units * cp.norm1(w))))
    for batch in batches(X, units * y, 500):
        learner.update(*batch)
    learner.solution()
    peer = Lasso(0.01, positive=True, fit_intercept=False).fit(X, y)
    np.testing.assert_allclose(w.value / units, peer.coef_, atol=0.1)
    assert w.value.min() == 0


@pytest.mark.parametrize(
    "loss",
    [
        lambda z, y: cp.pos(1 - cp.multiply(y, z)),
        lambda z, y: cp.maximum(0.9 * (y - z), 0.1 * (z - y)),
        lambda z, y: cp.huber(2 * z - y + 1),
        lambda z, y: cp.exp(z) - cp.multiply(y + 1, z),
    ],
    ids=["hinge", "pinball", "huber", "poisson"],
)
def test_wide_losses_near_the_fit_on_the_words_that_matter(loss):
    X, _, labels = words(10_000, WIDE)
    y = labels * np.random.default_rng(1).uniform(0.5, 1, len(labels))
    w, few = cp.Variable(WIDE), cp.Variable(8)

    def objective(mean, w):
        return cp.Minimize(mean + 0.005 * cp.norm1(w) + 0.005 * cp.sum_squares(w))

    A, b = Stream(example=(X[:2], y[:2])).fields
    learner = Online(cp.Problem(objective(expectation(loss(A @ w, b)), w)))
    for batch in batches(X, y, 500):
        learner.update(*batch)
    learner.solution()
    best = cp.Problem(objective(cp.mean(loss(X[:, :8] @ few, y)), few)).solve(solver=SA_IPM)
    assert learner.state()["learner"] == "coordinates"
    assert objective(cp.mean(loss(X @ w, y)), w).value < 1.02 * best


def test_the_lasso_experiments(tmp_path):
    sweeps = {"k0": (0, 10, 50), "nu": (2,), "penalty": (0.5,)}
    errors = lasso_experiments.main(2, sweeps, tmp_path / "lasso.png")["k0"]
    assert errors[:, 0].max() <= 0.65 and errors[0, 1:].min() > 100
    assert (tmp_path / "lasso.png").stat().st_size > 0


@pytest.mark.skipif("CVX_SA_DATA" not in os.environ, reason="needs the spam corpora")
def test_the_spam_filter_is_no_worse_than_vowpal_wabbit():
    pytest.importorskip("vowpalwabbit")
    losses = spam_filter.main(messages=1500, batch_sizes=(1,))
    for corpus in "SpamAssassin", "SMS":
        assert losses[corpus, "cvx_sa", 1] <= losses[corpus, "Vowpal Wabbit", 1]


def test_the_spam_filter_says_where_its_data_is_published(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("CVX_SA_DATA", str(tmp_path))
    assert spam_filter.main() == {}
    assert "UCI Machine Learning" in capsys.readouterr().out
