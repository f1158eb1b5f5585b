"""The fastest growth of wealth under a limit on the risk of a drawdown, beside an exact solver.

If the mean of growth^(−λ) is at most 1, then wealth ever falls to a share α of its start with a probability
of at most α^λ.
"""

import cvxpy as cp
import numpy as np

import cvx_sa


def main(outcomes=2_000, bets=10, share=0.7, probability=0.1):
    rng = np.random.default_rng(0)
    spreads = np.linspace(0.15, 0.5, bets)
    payoffs = np.exp(spreads * rng.normal(size=(outcomes, bets)) - 0.2 * spreads**2)
    payoffs[:, 0] = 1  # keeping the money

    stakes = cp.Variable(bets, nonneg=True)
    growth = payoffs @ stakes
    rate = cp.Maximize(cp.mean(cp.log(growth)))
    aversion = np.log(probability) / np.log(share)
    risk = cp.log_sum_exp(-aversion * cp.log(growth) - np.log(outcomes))
    kelly = cp.Problem(rate, [cp.sum(stakes) == 1])
    limited = cp.Problem(rate, [cp.sum(stakes) == 1, risk <= 0])

    paths = rng.integers(outcomes, size=(2_000, 100))
    for name, problem in [("Kelly", kelly), ("risk-limited", limited)]:
        problem.solve(solver=cvx_sa.SA_IPM)
        falls = np.mean(growth.value[paths].cumprod(axis=1).min(axis=1) < share)
        print(f"{name}: {problem.value:.2%} growth a round; {falls:.1%} of paths fall below {share:.0%}")
    comparison = cvx_sa.compare(limited, solvers=[cvx_sa.SA_IPM, cp.CLARABEL], time_limit=60)
    print(comparison)
    return comparison


if __name__ == "__main__":
    main()
