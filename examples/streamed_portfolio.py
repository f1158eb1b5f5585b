"""A portfolio chosen from a simulator of fat-tailed returns, beside an exact solve on a few of its draws."""

import cvxpy as cp
import numpy as np

import cvx_sa

ASSETS, WORST_LOSS = 20, 0.03
VOLATILITY = np.linspace(0.01, 0.04, ASSETS)


def draw(rng, n):
    shocks = 0.5 * rng.standard_normal((n, 1)) + rng.standard_normal((n, ASSETS))
    return VOLATILITY * (0.2 + shocks * np.sqrt(4 / rng.chisquare(6, (n, 1))))


def main(draws=2_000_000):
    (returns,) = cvx_sa.Stream(draw).fields
    w = cp.Variable(ASSETS, nonneg=True)
    problem = cp.Problem(
        cp.Maximize(cvx_sa.expectation(returns @ w)),
        [cp.sum(w) == 1, cvx_sa.chance(-returns @ w <= WORST_LOSS, 0.95)],
    )
    fresh = draw(np.random.default_rng(1), draws)

    def judge(name):
        gains = fresh @ w.value
        tail = -np.sort(gains)[: draws // 20].mean()
        held = np.mean(-gains <= WORST_LOSS)
        print(f"{name:28} mean {gains.mean():.5f}, CVaR {tail:.5f}, limit held on {held:.1%} of fresh draws")
        return held

    cvx_sa.sample_average(problem, 2000).solve(solver=cp.CLARABEL)
    judge("Clarabel, 2,000 draws")
    problem.solve(solver=cvx_sa.SA_IPM, tol=1e-2, max_samples=draws)
    report = problem.solver_stats.extra_stats
    print(
        f"SA_IPM ends as {problem.status}; with 95% confidence it is within {report.gap:.1e} of the best mean"
    )
    return judge(f"SA_IPM, {report.samples:,} draws")


if __name__ == "__main__":
    main()
