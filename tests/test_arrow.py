"""Programs with a few shared unknowns and one for each group of rows, as maxima of several scores give."""

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp

from cvx_sa.ipm import solver
from cvx_sa.ipm.deadline import within
from cvx_sa.ipm.embedding import advance, start
from cvx_sa.ipm.form import Form
from cvx_sa.ipm.kkt.arrow import ArrowKKT
from cvx_sa.ipm.program import Cones, Hinges, Program, Status

SHARED, GROUPS, SCORES = 6, 300, 3


def maxima(is_limited):
    """½‖w‖² plus hinges, with Σw = 1. The mean of the maxima is added, or has a limit."""
    rng, n = np.random.default_rng(0), SHARED + GROUPS
    A, b = rng.normal(size=(SCORES * GROUPS, SHARED)), rng.normal(size=SCORES * GROUPS)
    is_own = np.arange(n) >= SHARED
    scores = sp.hstack([A, -sp.vstack([sp.eye_array(GROUPS)] * SCORES)])
    G = sp.vstack([sp.csr_array([1.0 * ~is_own, is_limited * is_own / GROUPS]), scores], format="csr")
    hinges = Hinges(rng.normal(size=(50, SHARED)), np.arange(SHARED), rng.normal(size=50), np.ones(50))
    P, q, zeros = sp.diags_array(1.0 * ~is_own).tocsr(), (not is_limited) * is_own / GROUPS, np.zeros(n)
    bounds, cones = (zeros - np.inf, zeros + np.inf), Cones(zero=1, nonneg=len(b) + 1)
    return Program(P, q, 0.0, zeros, zeros, *bounds, G, np.r_[1, 0.93, b], cones, (hinges,))


@pytest.mark.parametrize("is_limited", [False, True])
def test_its_solution_multiplies_back(is_limited):
    form = Form(maxima(is_limited), sparse=True)
    kkt, point, rng = ArrowKKT.of(form), start(form), np.random.default_rng(1)
    for _ in range(3):
        point = advance(kkt, point)[0]
    rx, rz = rng.normal(size=len(point.x)), rng.normal(size=len(point.z))
    dx, dz, Hdz = kkt.solve(rx, rz)
    assert form.curvature(dx) + form.transposed(dz) == pytest.approx(rx, abs=1e-7)
    assert form.times(dx) - Hdz == pytest.approx(rz, abs=1e-7)
    assert Hdz == pytest.approx(form.cones.hessian(dz))


@pytest.mark.parametrize("is_limited", [False, True])
def test_it_reaches_the_optimum(is_limited, monkeypatch):
    monkeypatch.delattr(solver, "SparseKKT")
    p, x = maxima(is_limited), cp.Variable(SHARED + GROUPS)
    hinges = cp.sum(cp.pos(p.hinges[0].matrix @ x[:SHARED] + p.hinges[0].offset))
    objective = cp.Minimize(cp.sum_squares(x[:SHARED]) / 2 + p.q @ x + hinges)
    rules = [p.G[:1] @ x == p.h[:1], p.G[1:] @ x <= p.h[1:]]
    expected, found = cp.Problem(objective, rules).solve(solver=cp.CLARABEL), solver.solve(p)
    assert found.status is Status.OPTIMAL and found.objective == pytest.approx(expected, rel=1e-7)
    assert found.duals.z[1] == pytest.approx(rules[1].dual_value[0], rel=1e-3, abs=1e-6)
    assert (found.duals.z[1] > 0.1) == is_limited


def test_nothing_is_set_up_once_time_is_over(monkeypatch):
    monkeypatch.delattr(solver, "Form")
    with within(-1.0):
        found = solver.solve(maxima(True))
    assert found.status is Status.LIMIT and found.dual_objective == -np.inf
