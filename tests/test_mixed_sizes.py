"""Two groups of unknowns of very different sizes, each with its own limit.

Each limit is worked out again from the returned values. The optimum is Clarabel's, with both sizes 1.
"""

import cvxpy as cp
import numpy as np
import pytest

from cvx_sa import SA_IPM
from cvx_sa.ipm import attempt

MIX = np.random.default_rng(0).normal(size=(4, 3))


def through_a_variable(x, size):
    t = cp.Variable()
    return [(cp.sum_squares(x), t), (t, size**2 / 2)]


# Pairs of a left side and a positive right side.
LIMITS = {
    "norm": lambda x, size: [(cp.norm(MIX @ x), size)],
    "norm1": lambda x, size: [(cp.norm1(x), size)],
    "pnorm": lambda x, size: [(cp.pnorm(x, 3), size / 2)],
    "quad_form": lambda x, size: [(cp.quad_form(x, MIX.T @ MIX), size**2)],
    "cubes": lambda x, size: [(cp.sum(cp.power(cp.abs(x), 3)), size**3 / 4)],
    "square and line": lambda x, size: [(cp.sum_squares(x) + size / 4 * x[0], size**2 / 2)],
    "square under a variable": through_a_variable,
    "ratio": lambda x, size: [(cp.quad_over_lin(x, t := cp.Variable()), size**2 / 4), (t, 2.0)],
}


def fit(name, rows, sizes, weights):
    """The weights are those of the two groups in the scores."""
    rng, groups = np.random.default_rng(rows), [cp.Variable(3), cp.Variable(3)]
    tables = rng.normal(size=(2, rows, 3))
    target = tables.sum(axis=0) @ [3, -2, 1] + rng.normal(size=rows)
    parts = zip(tables, weights, sizes, groups, strict=True)
    scores = sum(X * (weight / size) @ x for X, weight, size, x in parts)
    limits = LIMITS[name](groups[0], sizes[0]) + LIMITS["norm"](groups[1], sizes[1])
    objective = cp.Minimize(cp.norm1(scores - target) / rows)
    return cp.Problem(objective, [left <= right for left, right in limits])


@pytest.mark.parametrize("rows", [12, 400])
@pytest.mark.parametrize(
    ("sizes", "weights"),
    [
        ((1e-7, 1.0), (1e-7, 1.0)),
        ((1e-3, 1e6), (1e-9, 1.0)),
        ((1e-6, 1e2), (1.0, 1.0)),
        ((1e4, 1e-9), (1.0, 1.0)),
    ],
    ids=["tiny", "beside a huge one", "tiny with huge columns", "huge with tiny columns"],
)
@pytest.mark.parametrize("name", LIMITS)
def test_each_limit_holds_to_its_own_terms(name, sizes, weights, rows):
    problem, expected = fit(name, rows, sizes, weights), fit(name, rows, (1.0, 1.0), weights)
    assert problem.solve(solver=SA_IPM) == pytest.approx(expected.solve(solver=cp.CLARABEL), rel=1e-7)
    assert problem.status == cp.OPTIMAL
    for limit in problem.constraints:
        left, right = (side.value for side in limit.args)
        assert left - right <= 1e-8 * (abs(left) + abs(right))


def test_a_stiff_tiny_part_does_not_widen_the_gap():
    """Its curvature sets the unit of the objective, and so the floor of the gap."""
    rng, x, w = np.random.default_rng(0), cp.Variable(3), cp.Variable(2)
    X, target = rng.normal(size=(12, 5)), 4 * rng.normal(size=12)

    def least(small, large, solver):
        scores = X[:, :3] * (1e-13 / small) @ x + X[:, 3:] / large @ w
        objective = cp.sum_squares(scores - target) / 12 + 1e-13 * cp.sum_squares(x / small)
        limits = [cp.norm(x[1:]) <= x[0], cp.sum(cp.exp(w / large)) <= 2.5, cp.norm_inf(w) <= 3 * large]
        limits.append(1e-13 * cp.sum(x) / small + cp.sum(w) / large <= 0.2)
        return cp.Problem(cp.Minimize(objective), limits).solve(solver=solver)

    assert least(1e-7, 1e6, SA_IPM) == pytest.approx(least(1.0, 1.0, cp.CLARABEL), rel=1e-7)


@pytest.mark.parametrize("seed", [0, 8])
def test_a_cone_that_vanishes_costs_no_exact_zero(seed, monkeypatch):
    rng, w = np.random.default_rng(seed), cp.Variable(12)
    X = rng.normal(size=(20, 12))
    errors = X @ w - X[:, :4] @ rng.normal(size=4) - rng.normal(size=20)
    objective = cp.Minimize(cp.sum_squares(errors) / 20 + 0.3 * cp.norm1(w))
    problem = cp.Problem(objective, [cp.norm(w) <= 0.5, cp.norm(w[6:9]) <= w[9]])
    problem.solve(solver=SA_IPM)
    is_zero = w.value == 0
    monkeypatch.setattr(attempt, "DUSTING_STEPS", 0)
    problem.solve(solver=SA_IPM, warm_start=False)
    assert is_zero[w.value == 0].all()
