"""skfolio and PyPortfolioOpt, unchanged, on many scenarios: `python -m benchmarks.finance`."""

import warnings
from functools import partial

import numpy as np
import pandas as pd

from benchmarks.timing import duration, print_header, print_row, timed, times
from cvx_sa import SA_IPM

SCENARIOS = 200_000


def market():
    """Daily returns of 20 stocks of the S&P 500, as skfolio ships them."""
    from skfolio.datasets import load_sp500_dataset
    from skfolio.preprocessing import prices_to_returns

    return prices_to_returns(load_sp500_dataset())


def scenarios(count, seed=0):
    """The market's days drawn with replacement, each blurred so that no two are equal."""
    days, rng = market(), np.random.default_rng(seed)
    drawn = days.to_numpy()[rng.integers(len(days), size=count)]
    return pd.DataFrame(drawn + rng.normal(scale=0.002, size=drawn.shape), columns=days.columns)


def mean_risk(measure, returns, solver):
    """The weights of the greatest utility, and the objective there."""
    from skfolio import RiskMeasure
    from skfolio.optimization import MeanRisk, ObjectiveFunction

    model = MeanRisk(
        objective_function=ObjectiveFunction.MAXIMIZE_UTILITY,
        risk_measure=RiskMeasure[measure],
        transaction_costs=0.0002,
        previous_weights=1 / returns.shape[1],
        solver=solver,
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The EVaR problem will be relaxed")
        model.fit(returns)
    return model.weights_, model.problem_values_["objective"]


def frontier(name, method, arguments, returns, solver):
    import pypfopt

    model = getattr(pypfopt, name)(252 * returns.mean(), returns, solver=solver)
    getattr(model, method)(*arguments)
    return model.weights, model._opt.value


MEASURES = ["CVAR", "SEMI_VARIANCE", "MEAN_ABSOLUTE_DEVIATION", "WORST_REALIZATION", "EVAR"]
FRONTIERS = [
    ("EfficientCVaR", "min_cvar", ()),
    ("EfficientCVaR", "efficient_risk", (0.03,)),
    ("EfficientSemivariance", "min_semivariance", ()),
    ("EfficientSemivariance", "efficient_risk", (0.17,)),
]
MODELS = {f"skfolio {measure}": partial(mean_risk, measure) for measure in MEASURES} | {
    f"PyPortfolioOpt {each[0]}.{each[1]}": partial(frontier, *each) for each in FRONTIERS
}


def main():
    days, many = market(), scenarios(SCENARIOS)
    print_header(
        "Model",
        f"SA_IPM on {SCENARIOS:,} scenarios",
        f"Lead over Clarabel on {len(days):,} days",
        "Difference",
    )
    for name, fit in MODELS.items():
        seconds, (_, value) = timed(fit, days, SA_IPM)
        try:
            exact_seconds, (_, exact) = timed(fit, days, "CLARABEL")
            comparison = times(exact_seconds / seconds), f"{abs(value - exact):.0e} in {abs(exact):.0e}"
        except Exception as error:  # each library wraps a solver's failure in an error of its own
            comparison = f"Clarabel fails: {type(error).__name__}", ""
        print_row(name, duration(timed(fit, many, SA_IPM)[0]), *comparison)


if __name__ == "__main__":
    main()
