"""Sums of the norms of rows' residuals, which take the whole path, against Clarabel."""

import cvxpy as cp
import numpy as np
import pytest

from cvx_sa import SA_IPM

TIGHT = {"solver": cp.CLARABEL, "tol_gap_abs": 1e-10, "tol_gap_rel": 1e-10, "tol_feas": 1e-10}


def model(noise, extra, seed=0):
    rng = np.random.default_rng(seed)
    X, errors, W = rng.standard_t(3, (300, 5)), rng.normal(size=(300, 3)), cp.Variable((5, 3))
    errors *= {"even": 1.0, "mostly none": rng.random((300, 1)) < 0.3, "uneven": [1, 1e-3, 1e-3]}[noise]
    norms = cp.norm(X @ W - X @ rng.normal(size=(5, 3)) - errors, axis=1)
    weights = rng.exponential(size=300) * (rng.random(300) < 0.8)
    objective, constraints = {
        "none": (cp.sum(norms), []),
        "weights and l1": (weights @ norms + 50 * cp.sum(cp.abs(W)), []),
        "a hinge": (cp.sum(norms) + cp.sum(cp.pos(X @ W[:, 0])), [W >= -0.5]),
        "ball": (cp.mean(norms), [cp.norm(W, "fro") <= 1]),
    }[extra]
    return cp.Problem(cp.Minimize(objective), constraints)


@pytest.mark.parametrize("extra", ["none", "weights and l1", "a hinge", "ball"])
@pytest.mark.parametrize("noise", ["even", "mostly none", "uneven"])
def test_the_gap_bounds_the_distance_from_an_exact_solver(noise, extra):
    problem, exact = model(noise, extra), model(noise, extra).solve(**TIGHT)
    value = problem.solve(solver=SA_IPM)
    assert problem.status == cp.OPTIMAL and value == pytest.approx(exact, rel=1e-8)
    assert value - exact <= problem.solver_stats.extra_stats.gap + 1e-9 * exact


def test_a_path_that_runs_away_ends_in_a_ray():
    rng = np.random.default_rng(11)
    X, W = np.eye(8)[rng.integers(8, size=1200)], cp.Variable((8, 3))
    Y = np.round(X @ rng.normal(size=(8, 3)) + rng.normal(size=(1200, 3)))
    weights = np.exp(2 * rng.normal(size=1200)) / 1200
    problem = cp.Problem(cp.Minimize(weights @ cp.norm(X @ W - Y, axis=1) + 13 * cp.sum(W)))
    problem.solve(solver=SA_IPM)
    assert problem.status == cp.UNBOUNDED
