"""A few of the hardest and the plainest Netlib and Maros-Meszaros problems."""

import os

import pytest

from benchmarks.standard_sets import attempt, published
from cvx_sa import SA_IPM

CASES = {
    "netlib": ["AFIRO", "DEGEN2", "ETAMACRO", "SHARE1B", "bgprtr", "ex72a", "klein1"],
    "maros_meszaros": ["DUAL1", "GOULDQP2", "GOULDQP3", "HS268", "QAFIRO", "YAO"],
}


@pytest.mark.skipif("CVX_SA_DATA" not in os.environ, reason="CVX_SA_DATA names no folder of test data")
@pytest.mark.parametrize(
    ("collection", "name"), [(key, name) for key, names in CASES.items() for name in names]
)
def test_reaches_the_published_value(collection, name):
    _, status, right = attempt(*published(collection)[name], SA_IPM)
    assert right, status
