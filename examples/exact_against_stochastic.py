"""One constrained quantile regression, solved by SA_IPM and by Clarabel."""

import cvxpy as cp
import numpy as np

import cvx_sa


def main(rows=30_000, features=30):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, features))
    y = X @ rng.normal(size=features) + rng.standard_t(3, rows)

    w, b = cp.Variable(features), cp.Variable()
    residual = y - X @ w - b
    loss = cp.mean(cp.maximum(0.9 * residual, -0.1 * residual))
    problem = cp.Problem(cp.Minimize(loss + 0.01 * cp.norm1(w)), [cp.sum(w) == 0, w >= -1])

    print(cvx_sa.explain(problem), end="\n\n")
    comparison = cvx_sa.compare(problem, solvers=[cvx_sa.SA_IPM, cp.CLARABEL], time_limit=40)
    print(comparison)
    return comparison


if __name__ == "__main__":
    main()
