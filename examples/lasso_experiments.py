"""The four Lasso experiments of Carbonetto, Schmidt and de Freitas (NIPS 2008), with all five methods.

Each method makes one pass over 100 rows, one row a step, with the step cap 1 / (k₀ + k). Its error is the
mean absolute difference from the exact solution.

    python examples/lasso_experiments.py    # writes lasso_experiments.png
"""

import warnings

import cvxpy as cp
import numpy as np
from matplotlib.figure import Figure

from cvx_sa import SA_IPM

METHODS = {
    "robbins-monro": "interior point",
    "projected-gradient": "projected gradient",
    "subgradient": "subgradient",
    "smoothed": "smoothed",
    "augmented-lagrangian": "augmented Lagrangian",
}
STYLES = ("o-", "s-", "^-", "x:", "D-")  # the smoothed method lies on the subgradient
BLOCKS = np.repeat([0.0, 2.0, 0.0, 2.0], 10)
SHRUNK = np.array([0.0, 0.0, 2.0, -4.0, 0.0, 0.0, -1.0, 3.0])
DEFAULTS = {"k0": 50, "nu": 1.0, "penalty": 1.25}
SWEEPS = {"k0": (0, 10, 25, 50, 100, 200), "nu": (0.25, 0.5, 1, 2, 4), "penalty": (0.1, 0.5, 1.25, 2.5, 5)}
LABELS = {"k0": "step offset k₀", "nu": "scale ν of the feature variances", "penalty": "penalty λ/n"}


def lasso(seed, truth, nu, penalty, rows=100):
    """A problem on correlated features, its variable, and its exact solution."""
    rng = np.random.default_rng(seed)
    variances = nu / rng.gamma(2.5, size=len(truth))
    X = rng.normal(size=(rows, len(truth))) * np.sqrt(variances) + rng.normal(size=(rows, 1))
    y = X @ truth + rng.normal(size=rows)
    beta = cp.Variable(len(truth))
    problem = cp.Problem(cp.Minimize(cp.sum_squares(y - X @ beta) / (2 * rows) + penalty * cp.norm1(beta)))
    problem.solve(solver=cp.CLARABEL)
    return problem, beta, beta.value


def approximate(problem, beta, method, k0, seed, passes=1):
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # the budget ends every solve
        problem.solve(
            solver=SA_IPM, algorithm=method, step=lambda k: 1 / (k0 + k), max_passes=passes, seed=seed
        )
    return beta.value


def errors(data_sets, k0, nu, penalty, methods=METHODS):
    """Each method's error, averaged over the data sets."""
    table = []
    for seed in range(data_sets):
        problem, beta, exact = lasso(seed, BLOCKS, nu, penalty)
        table.append([np.abs(approximate(problem, beta, each, k0, seed) - exact).mean() for each in methods])
    return np.mean(table, axis=0)


def sweep(axes, name, values, data_sets):
    table = np.array([errors(data_sets, **DEFAULTS | {name: value}) for value in values])
    print(f"\n| {LABELS[name]} | {' | '.join(map(str, values))} |\n|---|{'--:|' * len(values)}")
    for label, style, row in zip(METHODS.values(), STYLES, table.T, strict=True):
        print(
            f"| {label} | {' | '.join(f'{error:.2f}' if error < 100 else f'{error:.0e}' for error in row)} |"
        )
        axes.semilogy(values, row, style, markersize=4, label=label)
    axes.set(xlabel=LABELS[name], ylabel="error after one pass", ylim=(0.1, 100))
    return table


def shrinkage(axes):
    problem, beta, exact = lasso(0, SHRUNK, DEFAULTS["nu"], DEFAULTS["penalty"])
    bars = {"true": SHRUNK, "exact lasso": exact}
    for label, passes in ("interior point, one pass", 1), ("interior point, ten passes", 10):
        bars[label] = approximate(problem, beta, "robbins-monro", DEFAULTS["k0"], 0, passes)
    colours = "lightgrey", "black", "lightskyblue", "C0"
    for place, (label, heights) in enumerate(bars.items()):
        axes.bar(np.arange(1, 9) + (place - 1.5) / 5, heights, width=0.2, color=colours[place], label=label)
    axes.set(xlabel="coefficient", ylabel="value")
    axes.legend(fontsize=8)


def main(data_sets=20, sweeps=SWEEPS, path="lasso_experiments.png"):
    """Returns each sweep's errors, with a row for each value and a column for each method."""
    figure = Figure(figsize=(10, 7), layout="constrained")
    *panels, last = figure.subplots(2, 2).flat
    tables = {
        name: sweep(axes, name, sweeps[name], data_sets) for axes, name in zip(panels, sweeps, strict=False)
    }
    panels[0].legend(fontsize=8)
    shrinkage(last)
    figure.savefig(path, dpi=90)
    return tables


if __name__ == "__main__":
    main()
