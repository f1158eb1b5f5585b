"""Logarithms on streams whose rows come near the end of the domain."""

import cvxpy as cp
import numpy as np
import pytest

from cvx_sa import SA_IPM, Stream, expectation

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

w = cp.Variable(3, nonneg=True)


def normal(rng, n):
    return rng.normal([0.04, 0.06, 0.08], [0.12, 0.15, 0.2], (n, 3))


def kelly(draw, leverage, **options):
    (R,) = Stream(draw).fields
    problem = cp.Problem(cp.Maximize(expectation(cp.log(1 + R @ w))), [cp.sum(w) <= leverage])
    problem.solve(solver=SA_IPM, **options)
    return problem, problem.solver_stats.extra_stats


def test_a_bet_that_the_worst_rows_limit_reaches_the_optimum_of_its_table():
    table = normal(np.random.default_rng(0), 20_000)
    whole = cp.Problem(cp.Maximize(cp.mean(cp.log(1 + table @ w))), [cp.sum(w) <= 10])
    best = whole.solve(solver=SA_IPM)
    problem, report = kelly(lambda rng, n: table[rng.integers(len(table), size=n)], 10, max_samples=2**21)
    assert problem.status == cp.OPTIMAL and best - whole.objective.value <= report.gap


def test_a_bet_that_later_rows_would_ruin_is_not_called_optimal():
    problem, report = kelly(normal, 2.5, max_samples=300_000)
    assert (problem.status, report.gap) == (cp.USER_LIMIT, np.inf) and "domain" in report.message
    assert kelly(normal, 0.5)[0].status == cp.OPTIMAL


def test_small_densities_in_a_mixture_raise_no_doubt():
    def densities(rng, n):
        y = rng.normal(size=n) + 2 * rng.choice(3, n, p=[0.5, 0.3, 0.2])
        return np.exp(-(np.subtract.outer(y, [0, 2, 4]) ** 2) / 2)

    (F,) = Stream(densities).fields
    problem = cp.Problem(cp.Maximize(expectation(cp.log(F @ w))), [cp.sum(w) == 1])
    problem.solve(solver=SA_IPM, max_samples=100_000)
    assert problem.status == cp.OPTIMAL
    np.testing.assert_allclose(w.value, [0.5, 0.3, 0.2], atol=0.015)
