import cvxpy as cp
import pytest


@pytest.fixture(autouse=True)
def cold_variables(request):
    """A value that another test left in a module's variable would be a warm start."""
    for member in vars(request.module).values():
        if isinstance(member, cp.Variable):
            member.value = None
