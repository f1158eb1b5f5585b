import cvxpy as cp
import pytest


@pytest.fixture(autouse=True)
def restored_variables(request):
    """A value that one test left in a module's variable would be a warm start for the next."""
    before = [(each, each.value) for each in vars(request.module).values() if isinstance(each, cp.Variable)]
    yield
    for variable, value in before:
        variable.value = value
