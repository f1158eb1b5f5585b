"""Matrices that are never held whole give what the whole ones do."""

import pickle

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp

import cvx_sa
from benchmarks.families import make
from cvx_sa.algorithms.step import merging
from cvx_sa.algorithms.stored import gathering, tracker
from cvx_sa.chunk import Chunk
from cvx_sa.ipm import pivoting, screening
from cvx_sa.lazy import Lazy
from cvx_sa.losses.log_sum_exp import LogSumExp
from cvx_sa.losses.norm import Norm
from cvx_sa.model import Part, Term
from cvx_sa.paired import paired
from cvx_sa.rows.access import is_in_memory
from cvx_sa.rows.columns import Field
from cvx_sa.rows.stored import Rows


@pytest.mark.parametrize("width", [1, 4, 7, 40, 41])
@pytest.mark.parametrize("loss", [LogSumExp(), Norm()], ids=repr)
def test_a_paired_hessian_agrees_with_finite_differences(loss, width):
    rng, scores = np.random.default_rng(width), tuple(range(5))
    batch = {0: rng.normal(size=(900, width)), 1: rng.random(900)}
    if width >= 40:
        batch[0] = sp.csr_array(batch[0] * (rng.random((900, width)) < 0.04))
    parts = Part(None, 1, -2.0, scores), Part(Field(0), width, Field(1), scores)
    size = 5 * (width + 1)
    term = Term(
        loss, Rows(batch), parts, sp.eye_array(size, format="csr"), np.zeros(size), 0.0, Field(1), scores=5
    )
    chunk, theta = Chunk(term, batch), rng.normal(size=size)

    def gradient(theta):
        return chunk.adjoint(chunk.losses(chunk.scores(theta))[1])

    differences = np.array([gradient(theta + step) - gradient(theta - step) for step in 1e-6 * np.eye(size)])
    half = paired(chunk, loss.curvature(chunk.scores(theta)), chunk.weight / 2)
    assert np.asarray(half + half) == pytest.approx(differences / 2e-6, abs=1e-5)


def test_a_lazy_matrix_acts_as_its_array():
    rng = np.random.default_rng(0)
    A, x, y = rng.normal(size=(3000, 50)), rng.normal(size=50), rng.normal(size=3000)
    lazy, some = Lazy(A.__getitem__, A.shape), y > 0
    assert np.array_equal(abs(lazy * y[:, None])[some] ** 2, (A * y[:, None])[some] ** 2)
    assert lazy @ x == pytest.approx(A @ x) and y @ lazy == pytest.approx(y @ A)
    assert (lazy[y > 9] @ x).shape == (0,)


@pytest.fixture
def lazy_rows(monkeypatch):
    """Small models then take the route of large ones."""
    made = []
    monkeypatch.setattr(gathering, "Lazy", lambda *fields: made.append(fields) or Lazy(*fields))
    for module, name in [
        *((gathering, "LEAST_LAZY_WIDTH"), (gathering, "LARGE_ENTRIES"), (gathering, "COSTLY_GRAM")),
        *((screening, "LEAST_WORK"), (screening, "ROUGH_WORK")),
    ]:
        monkeypatch.setattr(module, name, 0)
    monkeypatch.setattr(pivoting, "_most_unknowns", lambda *_: 0)
    monkeypatch.setattr(tracker, "LIVE_ROWS", 300)
    yield
    assert made


@pytest.mark.parametrize("name", ["svm", "quantile", "cvar", "cvar-qp"])
@pytest.mark.parametrize("fortran", [False, True])
def test_lazy_live_rows_give_clarabels_answer(name, fortran, lazy_rows):
    problem, _ = make(name, rows=2000, features=8, fortran=fortran).problem()
    assert problem.solve(solver=cvx_sa.SA_IPM) == pytest.approx(problem.solve(solver=cp.CLARABEL), rel=1e-7)


def test_lazy_row_constraints_give_clarabels_duals(lazy_rows):
    rng = np.random.default_rng(1)
    X, w = rng.normal(size=(3000, 6)), cp.Variable(6)
    limit = X @ w <= 1 + rng.random(3000)
    problem = cp.Problem(cp.Minimize(cp.sum_squares(w - 3)), [limit])
    ours, duals = problem.solve(solver=cvx_sa.SA_IPM), limit.dual_value
    assert ours == pytest.approx(problem.solve(solver=cp.CLARABEL), rel=1e-7)
    assert duals == pytest.approx(limit.dual_value, abs=1e-4)


def test_lazy_ties_are_merged_and_grouped(lazy_rows, monkeypatch):
    monkeypatch.setattr(merging, "MANY_ROWS", 0)
    monkeypatch.setattr(merging, "MANY_ROWS_PER_UNKNOWN", 20)
    rng = np.random.default_rng(2)
    X, w = rng.integers(0, 4, (3000, 4)).astype(float), cp.Variable(4)
    problem = cp.Problem(cp.Minimize(cp.mean(cp.abs(X @ w - X.sum(axis=1) - rng.integers(-1, 2, 3000)))))
    assert problem.solve(solver=cvx_sa.SA_IPM) == pytest.approx(problem.solve(solver=cp.CLARABEL), rel=1e-7)


def test_an_unpickled_array_is_in_memory_and_a_view_of_a_file_is_not(tmp_path):
    np.save(tmp_path / "table.npy", X := np.ones((2000, 3)))
    assert all(is_in_memory(pickle.loads(pickle.dumps(X, protocol))[5:]) for protocol in (4, 5))
    assert not is_in_memory(np.asarray(np.load(tmp_path / "table.npy", mmap_mode="r"))[5:])


def test_heavy_tails_after_a_rounded_pilot_leave_most_rows_folded(monkeypatch):
    counts = []
    monkeypatch.setattr(gathering, "_compact_jacobian", lambda term, live: counts.append(live.count))
    problem, _ = make("svm", rows=16_000, features=64, heavy_tails=True).problem()
    problem.solve(solver=cvx_sa.SA_IPM)
    assert problem.status == cp.OPTIMAL and 0 < max(counts) < 8000


def test_the_rows_of_an_indexed_variable_stay_sparse():
    rng, w = np.random.default_rng(0), cp.Variable(150)
    groups, y = rng.integers(0, 150, 30_000), rng.normal(size=30_000)
    cp.Problem(cp.Minimize(cp.sum(w)), [w[groups] >= y]).solve(solver=cvx_sa.SA_IPM)
    assert w.value == pytest.approx([y[groups == group].max() for group in range(150)], abs=1e-6)


@pytest.mark.parametrize("level", [0.5, 0.9])
def test_a_quantile_with_fixed_effects_takes_few_passes_and_sparse_live_rows(level, monkeypatch):
    made, compact = [], gathering._compact_jacobian
    monkeypatch.setattr(gathering, "_compact_jacobian", lambda *both: made.append(compact(*both)) or made[-1])
    rng = np.random.default_rng(0)
    groups = rng.choice(100, 40_000, p=rng.dirichlet(np.full(100, 3)))
    y = 5 * rng.normal(size=100)[groups] + rng.standard_t(4, len(groups))
    table = np.c_[np.ones(len(y)), np.eye(100)[groups, 1:]].astype(np.int8)  # bytes are not worth packing
    residuals = y - cvx_sa.data(table) @ cp.Variable(100)
    problem = cp.Problem(cp.Minimize(cp.sum(cp.maximum(level * residuals, (level - 1) * residuals))))
    left = (
        y - np.array([np.quantile(y[groups == k], level, method="inverted_cdf") for k in range(100)])[groups]
    )
    assert problem.solve(solver=cvx_sa.SA_IPM) == pytest.approx(left @ (level - (left < 0)), rel=1e-8)
    assert problem.solver_stats.extra_stats.passes < 10 and sp.issparse(made[-1])


def test_categories_of_very_different_spreads_leave_most_rows_folded(monkeypatch):
    counts = []
    monkeypatch.setattr(gathering, "_compact_jacobian", lambda term, live: counts.append(live.count))
    rng = np.random.default_rng(0)
    groups = rng.integers(60, size=60_000)
    y = np.geomspace(1, 30, 60)[groups] * rng.normal(size=len(groups))
    problem = cp.Problem(cp.Minimize(cp.norm1(np.eye(60)[groups] @ cp.Variable(60) - y)))
    medians = np.array([np.median(y[groups == k]) for k in range(60)])
    assert problem.solve(solver=cvx_sa.SA_IPM) == pytest.approx(np.abs(y - medians[groups]).sum(), rel=1e-8)
    assert max(counts) < 3000
