"""Categories that a plain sample would miss, against closed forms: with dummies alone, each has its mean."""

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp
from scipy.special import expit, xlogy

from cvx_sa import SA_IPM, data
from cvx_sa.algorithms.stored.stages import few_rows
from cvx_sa.algorithms.stored.survey import columns_of, has_rare_rows, survey
from cvx_sa.compiler import compile_problem
from cvx_sa.losses.log_sum_exp import LogSumExp
from cvx_sa.rows.columns import COUNTS
from cvx_sa.rows.threads import Workers

SIZES = np.array([3, 20_000, 7, 12, 9000, 30, 100, 11_000])  # the first is the reference category
GROUPS = np.repeat(np.arange(len(SIZES)), SIZES)
X = np.c_[np.ones(len(GROUPS)), np.eye(len(SIZES))[GROUPS, 1:]]


def fit(loss, y, weights):
    """Unlike weights keep the rows from being merged."""
    scores = X @ cp.Variable(X.shape[1])
    problem = cp.Problem(cp.Minimize(weights @ (loss(scores) - cp.multiply(y, scores))))
    totals = np.bincount(GROUPS, weights)
    means = np.bincount(GROUPS, weights * y) / totals
    others = means if loss is cp.exp else -xlogy(1 - means, 1 - means)
    return problem, totals @ (others - xlogy(means, means))


@pytest.mark.parametrize("seed", range(3))
def test_rare_categories_take_few_passes(seed):
    rng = np.random.default_rng(seed)
    problem, least = fit(cp.exp, rng.poisson(rng.uniform(30, 70, 8)[GROUPS]), rng.uniform(1, 2, len(X)))
    assert problem.solve(solver=SA_IPM, seed=seed) == pytest.approx(least, rel=1e-8)
    assert problem.status == cp.OPTIMAL
    assert problem.solver_stats.extra_stats.passes < 7


@pytest.mark.filterwarnings("ignore:Solution may be inaccurate")
@pytest.mark.parametrize("group", [0, 3, 6, 7])
@pytest.mark.parametrize("loss", [cp.logistic, cp.exp])
def test_a_category_with_one_label_is_named_as_the_cause_in_few_passes(loss, group):
    rng = np.random.default_rng(group)
    problem, least = fit(loss, np.arange(len(X)) % 2 * (group != GROUPS), rng.uniform(1, 2, len(X)))
    with pytest.warns(UserWarning, match="separable"):
        assert problem.solve(solver=SA_IPM) == pytest.approx(least, rel=3e-8)
    assert problem.solver_stats.extra_stats.passes < 13


def test_a_survey_holds_the_rare_rows_and_its_weights_are_fair():
    terms = compile_problem(fit(cp.exp, np.ones(len(X)), np.ones(len(X)))[0]).model.terms
    columns, rows, rng = columns_of(terms), terms[0].rows, np.random.default_rng(0)
    assert has_rare_rows(few_rows(columns, rows), 2500)
    sample = survey(terms, rows, rows.sample(np.arange(5, rows.count, 40)), 2500, rng, Workers())
    table = few_rows(columns, sample, sample.count).jacobians()[0]
    counts = sample.arrays[COUNTS.key] * rows.count / sample.count
    assert sample.count < 7500
    assert counts @ table == pytest.approx(X.sum(axis=0), rel=0.05)


@pytest.mark.filterwarnings("ignore:Solution may be inaccurate")
@pytest.mark.parametrize("classes", [3, 5])
@pytest.mark.parametrize("seed", range(3))
def test_a_multinomial_with_no_penalty_and_a_category_of_one_class(classes, seed):
    rng, groups = np.random.default_rng(seed), np.append(GROUPS[:52], GROUPS[52::10])
    labels = np.where(groups == 2, 0, rng.integers(classes, size=len(groups)))
    weights, scores = rng.uniform(1, 2, len(groups)), np.eye(8)[groups] @ cp.Variable((8, classes))
    losses = cp.log_sum_exp(scores, axis=1) - cp.sum(cp.multiply(np.eye(classes)[labels], scores), axis=1)
    totals = np.bincount(groups * classes + labels, weights, 8 * classes).reshape(8, classes)
    least = -xlogy(totals, totals / totals.sum(axis=1, keepdims=True).clip(1e-300)).sum()
    with pytest.warns(UserWarning, match="separable"):
        assert cp.Problem(cp.Minimize(weights @ losses)).solve(SA_IPM) == pytest.approx(least, rel=3e-8)


def test_a_share_near_one_keeps_the_digits_of_its_slope_and_curvature():
    """With two classes they are the logistic loss's."""
    loss, z = LogSumExp(), np.array([0.0, 3.0, 30.0, 60.0])
    scores, tilts = np.array([z, 0 * z]), np.outer([-0.1, 0.0], np.ones(4))
    slopes = loss.tilted(loss.slope(scores), 0.1, tilts)
    assert slopes == pytest.approx(np.outer([-0.1, 0.1], expit(-z)), rel=1e-12, abs=0)
    bends = np.tile(expit(z) * expit(-z), (2, 1))
    assert loss.curvature(scores).own() == pytest.approx(bends, rel=1e-12, abs=0)


def test_least_squares_with_many_rare_categories_forms_one_gram_matrix(monkeypatch):
    """Its raw years would not fit in single precision, and a sample would miss the categories."""
    monkeypatch.setattr("cvx_sa.rows.packed.LEAST_WORK", np.inf)
    rng = np.random.default_rng(0)
    table = np.c_[np.eye(89)[rng.zipf(1.5, 280_000) % 89], rng.integers(1990, 2010, 280_000)]
    y = table @ rng.normal(size=90) + rng.normal(size=len(table))
    problem = cp.Problem(cp.Minimize(cp.sum_squares(data(table.astype(np.int16)) @ cp.Variable(90) - y)))
    residuals = table @ np.linalg.solve(table.T @ table, y @ table) - y
    assert problem.solve(solver=SA_IPM) == pytest.approx(residuals @ residuals, rel=1e-8)
    assert problem.solver_stats.extra_stats.passes <= 2


@pytest.mark.filterwarnings("ignore:Solution may be inaccurate")
@pytest.mark.parametrize("seed", range(4))
def test_a_separable_category_that_the_sample_misses_is_not_plainly_optimal(seed, monkeypatch):
    """Rows in a file or on a cluster are not surveyed."""
    monkeypatch.setattr("cvx_sa.algorithms.stored.stages._needs_survey", lambda *_: False)
    rng = np.random.default_rng(seed)
    table = sp.csr_array(np.c_[X[:, 1:] * 3, GROUPS == 0, rng.integers(1990, 2010, len(X))])
    scores = table @ cp.Variable(9) + cp.Variable()
    labels = (rng.random(len(X)) < 0.9) * (GROUPS != 2)
    problem = cp.Problem(cp.Minimize(cp.sum(cp.logistic(scores) - cp.multiply(labels, scores))))
    with pytest.warns(UserWarning, match="separable"):
        problem.solve(solver=SA_IPM, seed=seed)


def test_a_quantile_far_from_zero_takes_no_more_passes():
    """A rounding as wide as the targets pushes all residuals to one side, which must not keep it wide."""
    rng = np.random.default_rng(0)
    X = np.c_[np.ones(40_000), rng.normal(size=(40_000, 39))]
    y = X[:, 1] + rng.normal(size=len(X))

    def solve(shift):
        residuals = y + shift - X @ cp.Variable(40)
        problem = cp.Problem(cp.Minimize(cp.mean(cp.maximum(0.9 * residuals, -0.1 * residuals))))
        return problem.solve(solver=SA_IPM), problem.solver_stats.extra_stats.passes

    (value, passes), (far_value, far_passes) = solve(0), solve(1000)
    assert far_value == pytest.approx(value, rel=2e-8)
    assert far_passes < passes + 2


def test_a_huber_fit_of_years_finds_its_zone_in_a_few_steps():
    """At the start no row is in the quadratic zone, so the Hessian says nothing."""
    rng = np.random.default_rng(0)
    X = np.c_[np.ones(20_000), rng.normal(size=20_000), np.eye(60)[rng.zipf(1.3, 20_000) % 60, 1:]]
    y, w = 1990 + X @ rng.normal(size=61) + 5 * rng.normal(size=len(X)), cp.Variable(61)
    problem = cp.Problem(cp.Minimize(cp.mean(cp.huber(X @ w - y, 1.35))))
    problem.solve(solver=SA_IPM)
    assert problem.status == cp.OPTIMAL and problem.solver_stats.extra_stats.passes <= 10
    assert np.clip(X @ w.value - y, -1.35, 1.35) @ X / len(X) == pytest.approx(0, abs=1e-5)


def test_a_class_too_rare_to_pay_for_any_weight_takes_few_passes():
    """At the optimum all rows are given the common label, so each rare one loses 2."""
    rng = np.random.default_rng(0)
    X, labels = rng.normal(size=(12_000, 35)), -np.ones(12_000)
    labels[np.argsort(-X[:, 0] - 2 * rng.normal(size=len(X)))[:20]] = 1
    w = cp.Variable(35)
    loss = cp.mean(cp.pos(1 - cp.multiply(labels, X @ w + cp.Variable())))
    problem = cp.Problem(cp.Minimize(loss + 1e-3 * cp.norm1(w)))
    assert problem.solve(solver=SA_IPM) == pytest.approx(2 * 20 / len(X), rel=1e-8)
    assert problem.solver_stats.extra_stats.passes < 10
