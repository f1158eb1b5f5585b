"""The benchmark families state each model twice, and the race finds the right tolerance."""

import cvxpy as cp
import numpy as np
import pytest

from benchmarks import race
from benchmarks.families import FAMILIES, make


@pytest.mark.parametrize("name", FAMILIES)
def test_numpy_and_cvxpy_state_the_same_model(name):
    instance = make(name, rows=100, features=200 if name == "sparse-logistic" else 5, seed=1)
    problem, w = instance.problem()
    w.value = np.random.default_rng(0).dirichlet(np.ones(w.size)).reshape(w.shape)
    assert instance.objective(w.value) == pytest.approx(problem.objective.value, rel=1e-12)
    problem.solve(solver=cp.CLARABEL)
    assert instance.violation(w.value) < 1e-6


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize(("floor", "verdict", "tolerance"), [(0.0, "reached", 1e-4), (1e-5, "never", 1e-12)])
def test_a_peer_gets_the_loosest_tolerance_that_is_accurate(floor, verdict, tolerance):
    def peer(instance):
        return lambda tol: np.array([floor + tol / 200])

    outcome = race.climb("peer", peer, None, lambda w: w[0], cap=None)
    assert (outcome.verdict, race.TOLERANCES[outcome.rung]) == (verdict, pytest.approx(tolerance))
