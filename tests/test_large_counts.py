"""Log-link fits whose responses span many orders of size, as trade flows do, against closed forms."""

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp

from cvx_sa import SA_IPM
from cvx_sa.losses.exponential import Exponential


def trade(countries, years, scale, seed=0):
    """Exporter and importer effects. In a full table, the Poisson fit is the product of the margins."""
    rng = np.random.default_rng(seed)
    sizes, shape = rng.lognormal(0, 3, countries), (countries, countries, years)
    flows = scale * sizes[:, None, None] * sizes[:, None] * rng.lognormal(0, 1.5, shape)
    flows[..., 1:] *= rng.random(shape)[..., 1:] > 0.3
    exporter, importer, _ = np.indices(shape).reshape(3, -1)
    dummies = np.eye(countries)
    X = np.column_stack([np.ones(flows.size), dummies[exporter, 1:], dummies[importer, 1:]])
    fit = flows.mean(axis=(1, 2))[exporter] * flows.mean(axis=(0, 2))[importer] / flows.mean()
    return X, flows.ravel(), fit


def poisson(X, y):
    scores = X @ cp.Variable(X.shape[1])
    return cp.Problem(cp.Minimize(cp.mean(cp.exp(scores) - cp.multiply(y, scores))))


def assert_fits(problem, y, fit):
    problem.solve(solver=SA_IPM)
    assert problem.status == cp.OPTIMAL
    assert problem.value == pytest.approx(np.mean(fit - y * np.log(fit)), rel=1e-8)


@pytest.mark.parametrize("held", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("scale", [1e-6, 1, 1e4, 1e9])
@pytest.mark.parametrize(("countries", "years"), [(25, 3), (12, 150)])
def test_trade_flows_in_any_unit(countries, years, scale, held):
    X, y, fit = trade(countries, years, scale)
    assert_fits(poisson(held(X), y), y, fit)


def test_a_warm_solve_in_a_far_smaller_unit():
    X, y, fit = trade(12, 40, 1e8)
    flows = cp.Parameter(len(y), value=y / y.max())
    problem = poisson(X, flows)
    assert_fits(problem, y / y.max(), fit / y.max())
    flows.value = y
    assert_fits(problem, y, fit)


def test_one_huge_count_that_no_sample_sees():
    rng = np.random.default_rng(0)
    group, y = rng.integers(8, size=60_000), rng.poisson(2, 60_000).astype(float)
    y[12_345] = 999_999_999
    means = np.bincount(group, y) / np.bincount(group)
    assert_fits(poisson(np.eye(8)[group], y), y, means[group])


def test_a_step_along_a_chord_ends_where_the_row_is_least():
    z, counts = np.array([-900.0, -3, 0, 2, 2, 2]), np.array([5, 1e9, 1, 3, 0, -1])
    with np.errstate(all="ignore"):
        chords = Exponential().chord(z, counts)
    np.testing.assert_allclose((z + (counts - np.exp(z)) / chords)[:3], np.log(counts[:3]))
    np.testing.assert_allclose(chords[3:], np.exp(2))
