"""Each loss against finite differences, and the pieces of a fold against dense algebra."""

import numpy as np
import pytest
import scipy.sparse as sp

from cvx_sa import chunk
from cvx_sa.algorithms.leverage import leverage_sketch
from cvx_sa.algorithms.stored.draw import Request
from cvx_sa.algorithms.stored.fold import fold
from cvx_sa.algorithms.stored.gathering import gather
from cvx_sa.algorithms.stored.tracker import Tracker
from cvx_sa.losses.base import SmoothLoss
from cvx_sa.losses.exponential import Exponential
from cvx_sa.losses.extension import Extended
from cvx_sa.losses.huber import Huber, SharpHuber
from cvx_sa.losses.log_sum_exp import LogSumExp
from cvx_sa.losses.logarithm import NegativeEntropy, NegativeLog
from cvx_sa.losses.logistic import Logistic
from cvx_sa.losses.norm import Norm
from cvx_sa.losses.perspective import Perspective
from cvx_sa.losses.piecewise_linear import Hinge, Linear, Maximum
from cvx_sa.losses.power import AbsolutePower, FallingPower
from cvx_sa.losses.rounding import Rounded
from cvx_sa.losses.square import Square
from cvx_sa.model import Part, Term
from cvx_sa.rows.columns import Field
from cvx_sa.rows.stored import Rows
from cvx_sa.rows.threads import Workers

LOSSES = [
    *(Square(), Logistic(), Exponential(), NegativeLog(), NegativeEntropy()),
    *(Huber(-0.5, 0.5), Huber(0, np.inf), SharpHuber(Huber(-0.5, 0.5))),
    *(AbsolutePower(1.5), AbsolutePower(3, one_sided=True), FallingPower(-1), FallingPower(0.5)),
    *(Extended(NegativeLog(), 0.5, np.inf, 0.0), Extended(Exponential(), -np.inf, 0.5, 0.0)),
    *(Rounded(Hinge(), 0.3), Rounded(Maximum(), 0.3)),
    *(Hinge(), Linear(), Maximum(), LogSumExp(), Norm(), Perspective(Exponential())),
]


@pytest.mark.parametrize("loss", LOSSES, ids=repr)
def test_derivatives_agree_with_finite_differences(loss):
    rng = np.random.default_rng(0)
    z, move = rng.normal(size=(2, 2, 50) if loss.multiscore else (2, 50))
    if getattr(loss, "positive_domain", False) or isinstance(loss, Perspective):
        z = np.abs(z) + 0.3
    up, down = z + 1e-6 * move, z - 1e-6 * move

    def along(slopes):
        return np.atleast_2d(slopes * move).sum(axis=0)

    assert along(loss.slope(z)) == pytest.approx(
        (loss.value(up) - loss.value(down)) / 2e-6, rel=1e-6, abs=1e-8
    )
    if isinstance(loss, SmoothLoss):
        curvature = loss.curvature(z)
        bend = curvature.along(move[None]) if loss.multiscore else curvature * move**2
        assert bend == pytest.approx(along(loss.slope(up) - loss.slope(down)) / 2e-6, rel=1e-6, abs=1e-8)


@pytest.mark.parametrize(
    "inner", [NegativeLog(), NegativeEntropy(), FallingPower(0.5), FallingPower(-2), Exponential()]
)
def test_an_extension_lies_below_its_loss(inner):
    z = np.linspace(0.01, 6, 200)
    extended = Extended(inner, *((-np.inf, 2.0) if inner.explosive else (1.0, np.inf)), 0.0)
    assert np.all(extended.value(z) <= inner.value(z))
    assert np.any(extended.value(z) < inner.value(z))


def one_term(loss, X, offset):
    width = X.shape[1]
    rows = Rows({0: X, 1: offset})
    return Term(
        loss, rows, (Part(Field(0), width),), sp.eye_array(width, format="csr"), np.zeros(width), Field(1)
    )


def test_the_sampled_hessian_is_unbiased_and_sees_a_rare_column():
    rng = np.random.default_rng(1)
    X = np.column_stack([rng.standard_t(3, (20_000, 2)), np.arange(20_000) < 3])
    term = one_term(Logistic(), X, np.zeros(len(X)))
    theta = np.array([1.0, -1.0, 0.5])
    exact = X.T @ (X * Logistic().curvature(X @ theta)[:, None])
    requests = [Request(term, theta, (seed,), leverage_sketch(exact, 1, rng), 300) for seed in range(60)]
    draws = np.array([summary.hessian for summary in fold(term.rows, requests, Workers())])
    assert np.diag(draws.mean(axis=0)) == pytest.approx(np.diag(exact), rel=0.04)
    assert draws[:, 2, 2] == pytest.approx(exact[2, 2])


@pytest.mark.parametrize("steepness", [1.0, 2.0])
def test_live_rows_stand_in_for_all_rows_without_bias(steepness):
    rng = np.random.default_rng(2)
    X, offset = rng.normal(size=(70_000, 2)), rng.normal(size=70_000)
    term, step = one_term(Hinge(), X, offset), np.array([0.03, -0.02])

    def remainders(z, move):
        return np.maximum(z + move, 0) - np.maximum(z, 0) - (z > 0) * move

    estimates = []
    for seed in range(40):
        request = Request(term, np.zeros(2), (seed,), live_rows=1500, steepness=steepness)
        (summary,) = fold(term.rows, [request], Workers())
        live = gather(Tracker(term, term), term.rows, request, summary.live, 1.0)
        estimates.append(live.weight @ remainders(live.scores, live.moves(step)))
    assert np.mean(estimates) == pytest.approx(remainders(offset, X @ step).sum(), rel=0.05)


@pytest.mark.parametrize("place", [0, 1, 2])
def test_a_fold_of_squares_in_blocks_agrees_with_dense_algebra(place, monkeypatch):
    monkeypatch.setattr(chunk, "BLOCK_ENTRIES", 64)
    monkeypatch.setattr(chunk, "NEAR_ENTRIES", 64)
    rng = np.random.default_rng(0)
    X, offset, theta = rng.normal(size=(100, 3)), rng.normal(size=100), rng.normal(size=5)
    parts, columns = [Part(None, 1, 2.0), Part(None, 1, -1.0)], [np.full(100, 2.0), np.full(100, -1.0)]
    parts.insert(place, Part(Field(0), 3, 0.5))
    columns.insert(place, 0.5 * X)
    rows, J = Rows({0: X, 1: offset}), np.column_stack(columns)
    term = Term(Square(), rows, tuple(parts), sp.eye_array(5, format="csr"), np.zeros(5), Field(1), 3.0)
    (summary,), z = fold(rows, [Request(term, theta)], Workers()), J @ theta + offset
    assert summary.value == pytest.approx(3 * z @ z, rel=1e-13)
    assert summary.gradient == pytest.approx(6 * z @ J, rel=1e-12)
