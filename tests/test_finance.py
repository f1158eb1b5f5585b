"""Libraries built on CVXPY run unchanged, and the examples agree with an exact solver."""

import numpy as np
import pytest

from benchmarks import finance
from cvx_sa import SA_IPM
from examples import cvar_portfolio, fair_classifier, kelly_bet


@pytest.fixture(scope="module")
def market():
    pytest.importorskip("skfolio")
    return finance.market().iloc[-500:]


@pytest.mark.filterwarnings("error:A part with")
@pytest.mark.parametrize("name", finance.MODELS)
def test_a_library_agrees_with_clarabel(name, market, monkeypatch):
    pytest.importorskip("pypfopt" if name.startswith("PyPortfolioOpt") else "skfolio")
    monkeypatch.setattr("cvx_sa.compiler.misses.LARGE", len(market))  # so that the general route would warn
    weights, value = finance.MODELS[name](market, SA_IPM)
    exact_weights, exact = finance.MODELS[name](market, "CLARABEL")
    assert value == pytest.approx(exact, rel=1e-6, abs=1e-8)  # Clarabel stops at that absolute gap
    np.testing.assert_allclose(weights, exact_weights, atol=1e-3)


@pytest.mark.filterwarnings("error:The objective has no finite minimiser")
@pytest.mark.parametrize("example, rows", [(fair_classifier, 2000), (cvar_portfolio, 600), (kelly_bet, 600)])
def test_an_example_agrees_with_its_exact_solver(example, rows):
    ours, exact = example.main(rows).rows
    assert ours.status == exact.status == "optimal"
    assert ours.objective == pytest.approx(exact.objective, rel=1e-6)
