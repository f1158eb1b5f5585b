"""Every spelling becomes row terms, and agrees with Clarabel."""

import cvxpy as cp
import numpy as np
import pytest

from benchmarks.spelled import SPELLINGS, Table, build
from cvx_sa import SA_IPM
from cvx_sa.compiler import compile_problem

EXACT = {
    "solver": cp.CLARABEL,
    "ignore_dpp": True,
    "tol_gap_abs": 1e-10,
    "tol_gap_rel": 1e-10,
    "tol_feas": 1e-10,
}


def duals(problem):
    values = [variable.value for constraint in problem.constraints for variable in constraint.dual_variables]
    return [np.shape(value) for value in values], np.concatenate([np.zeros(0), *map(np.ravel, values)])


def assert_solves_as_clarabel(problem):
    value = problem.solve(solver=SA_IPM)
    assert problem.status == cp.OPTIMAL
    assert value == pytest.approx(problem.objective.value, rel=1e-7, abs=1e-12)
    for constraint in problem.constraints:
        if isinstance(constraint, cp.ExpCone):  # its own residual takes a solve
            x, y, z = (arg.value for arg in constraint.args)
            assert np.all(y * np.exp(x / y) <= z + 1e-9)
        else:
            assert np.max(constraint.violation()) <= 1e-7 * max(1, np.abs(constraint.args[0].value).max())
    shapes, ours = duals(problem)
    for variable in problem.variables():
        variable.value = None  # CVXPY 1.9 cannot reduce a cvar whose argument has a value
    assert value == pytest.approx(problem.solve(**EXACT), rel=1e-6, abs=1e-10)
    assert shapes == duals(problem)[0]
    theirs = duals(problem)[1]
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-3 * np.abs(theirs).max(initial=0) + 1e-8)


@pytest.mark.filterwarnings("ignore:Solution may be inaccurate")
@pytest.mark.parametrize("name", SPELLINGS)
def test_spelling(name):
    problem = build(name, Table(120, 4))
    small = compile_problem(problem).model.small
    assert small.size + len(small.h) < 50, "the rows reached the small part"
    assert_solves_as_clarabel(problem)
