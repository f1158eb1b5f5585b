"""Warm solves along a path, on enough rows to be sampled, against Newton's method and against cold solves."""

import cvxpy as cp
import numpy as np
import pytest
from scipy.special import expit

from cvx_sa import SA_IPM

ROWS, FEATURES = 40_000, 8


def labelled(kind):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(ROWS, FEATURES))
    if kind == "heavy tails":
        X /= np.sqrt(rng.chisquare(3, (ROWS, 1)))
    if kind == "rare column":
        X[:, 1] = rng.random(ROWS) < 0.002
    signal = X @ rng.normal(size=FEATURES) * (30 if kind == "nearly separable" else 0.5)
    return X, np.sign(signal + rng.logistic(size=ROWS))


def ridge_optimum(margins, penalty, w):
    for _ in range(6):
        p = expit(-margins @ w)
        hessian = (margins.T * (p * (1 - p))) @ margins + penalty * np.eye(FEATURES)
        w = w - np.linalg.solve(hessian, penalty * w - p @ margins)
    return np.logaddexp(0, -margins @ w).sum() + penalty * w @ w / 2


@pytest.mark.parametrize("weighs_loss", [False, True])
@pytest.mark.parametrize("kind", ["plain", "heavy tails", "rare column", "nearly separable"])
def test_each_point_of_a_logistic_path_is_within_its_gap(kind, weighs_loss):
    (X, y), w, parameter = labelled(kind), cp.Variable(FEATURES), cp.Parameter(nonneg=True)
    loss, ridge = cp.sum(cp.logistic(-cp.multiply(y, X @ w))), cp.sum_squares(w) / 2
    problem = cp.Problem(cp.Minimize(parameter * loss + ridge if weighs_loss else loss + parameter * ridge))
    for penalty in [*np.geomspace(1e4, 1e-2, 25), 1e3, 1e3, 1.0]:
        parameter.value, scale = (1 / penalty, 1 / penalty) if weighs_loss else (penalty, 1.0)
        problem.solve(solver=SA_IPM)
        optimum, gap = (
            scale * ridge_optimum(X * y[:, None], penalty, w.value),
            problem.solver_stats.extra_stats.gap,
        )
        assert problem.status == cp.OPTIMAL
        assert problem.value == pytest.approx(problem.objective.value, rel=1e-12)
        assert problem.value - optimum <= gap + 1e-13 * optimum <= 1.001e-8 * optimum


def test_a_penalty_path_takes_about_one_pass_a_solve():
    (X, y), w, penalty = labelled("plain"), cp.Variable(FEATURES), cp.Parameter(nonneg=True)
    problem = cp.Problem(cp.Minimize(cp.mean(cp.logistic(-cp.multiply(y, X @ w))) + penalty * cp.norm1(w)))
    passes = []
    for penalty.value in np.geomspace(0.1, 1e-4, 50):
        problem.solve(solver=SA_IPM)
        passes.append(problem.solver_stats.extra_stats.passes)
    assert np.median(passes) < 1.5


LOSSES = {
    "squares": lambda z, y: cp.sum_squares(z - y),
    "norm": lambda z, y: cp.norm(z - y),
    "hinge": lambda z, y: cp.sum(cp.pos(1 - cp.multiply(y, z))),
    "absolute": lambda z, y: cp.norm1(z - y - np.sin(np.arange(ROWS))),
    "poisson": lambda z, y: cp.sum(cp.exp(z) - cp.multiply(y + 1, z)),
    "huber": lambda z, y: (y + 2) @ cp.huber(z - y),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_parameter_that_weighs_the_loss(name):
    (X, y), w, weight = labelled("plain"), cp.Variable(FEATURES), cp.Parameter(nonneg=True)
    objective = cp.Minimize(weight * LOSSES[name](X @ w, y) + 300 * cp.norm1(w))
    problem = cp.Problem(objective)
    for weight.value in (0.1, 0.12, 0.15, 3.0, 0.0, 1.0):
        warm, cold = problem.solve(solver=SA_IPM), cp.Problem(objective).solve(solver=SA_IPM)
        assert warm == pytest.approx(cold, rel=2e-8, abs=1e-12)
