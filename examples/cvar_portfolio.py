"""The best expected return under two limits on the tail loss, with trading costs, beside an exact solver."""

import cvxpy as cp
import numpy as np

import cvx_sa


def main(scenarios=5_000, assets=30):
    rng = np.random.default_rng(0)
    betas = rng.uniform(0.2, 1.6, assets)
    market = 0.01 * rng.standard_t(4, (scenarios, 1))
    returns = 0.002 * betas + market * betas + 0.008 * rng.standard_t(5, (scenarios, assets))

    w = cp.Variable(assets, nonneg=True)
    net = returns @ w - 0.0002 * cp.norm1(w - 1 / assets)
    limits = [cp.cvar(-net, 0.95) <= 0.02, cp.cvar(-net, 0.99) <= 0.035]
    problem = cp.Problem(cp.Maximize(cp.mean(net)), [*limits, cp.sum(w) == 1, w <= 0.15])

    problem.solve(solver=cvx_sa.SA_IPM)
    print(cvx_sa.explain(problem))
    print(f"Expected return {problem.value:.3%}, from {np.count_nonzero(w.value)} of {assets} assets")
    print("Return gained for each unit of the two limits:", [round(limit.dual_value, 4) for limit in limits])
    comparison = cvx_sa.compare(problem, solvers=[cvx_sa.SA_IPM, cp.CLARABEL], time_limit=60)
    print(comparison)
    return comparison


if __name__ == "__main__":
    main()
