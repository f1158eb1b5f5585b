"""CVXPY's own tests for a solver, with default options. They check values, duals and certificates."""

import pytest
from cvxpy.tests import solver_test_helpers as helpers

from cvx_sa import SA_IPM

# One needs another package, and two inspect the cone program that CVXPY builds for other solvers.
INAPPLICABLE = {"test_lp_7", "test_lp_bound_attr", "test_qp_bound_attr"}
GROUPS = "LPs", "QPs", "SOCPs", "SDPs", "ECPs", "PCPs", "MixedCPs", "InfeasibleProblems"
CASES = {
    name: getattr(group, name)
    for group in (getattr(helpers, f"StandardTest{kind}") for kind in GROUPS)
    for name in dir(group)
    if name.startswith("test_") and not name.startswith("test_mi_") and name not in INAPPLICABLE
}


@pytest.mark.parametrize("name", CASES)
def test_standard_case(name):
    CASES[name](solver=SA_IPM)
