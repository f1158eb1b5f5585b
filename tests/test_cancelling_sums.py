"""A constant column of a short table that the model centres, against Clarabel without that column."""

import cvxpy as cp
import numpy as np
import pytest

from cvx_sa import SA_IPM

MEANS = {
    "of the scores": lambda X, w, weights: cp.mean(X @ w),
    "of the columns": lambda X, w, weights: X.mean(axis=0) @ w,
    "weighted": lambda X, w, weights: weights @ (X @ w),
}
LOSSES = {
    "poisson": lambda z, y: cp.maximum(cp.sum(cp.exp(z)) - y @ z, -1e3),
    "3-norm": lambda z, y: cp.pnorm(z - y, 3),
}


@pytest.mark.parametrize("columns, level", [(3, 1.0), (40, 7.3)])
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("mean", MEANS)
def test_its_rounding_buys_no_intercept(mean, loss, columns, level):
    rng = np.random.default_rng(0)
    X, y, weights = rng.normal(size=(12, columns)), rng.poisson(3, 12) + 1.0, rng.dirichlet(np.ones(12))

    def solve(X, solver):
        w = cp.Variable(X.shape[1])
        fit = LOSSES[loss](X @ w - MEANS[mean](X, w, weights), y)
        return cp.Problem(cp.Minimize(fit + cp.sum_squares(w[:columns]))).solve(solver=solver)

    expected = solve(X, cp.CLARABEL)
    assert solve(np.column_stack([X, np.full(12, level)]), SA_IPM) == pytest.approx(expected, rel=1e-6)
