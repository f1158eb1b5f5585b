"""Streams: excess risk against the exact solve, the 95% bound's coverage, throughput and memory.

    python -m benchmarks.streams [risk] [coverage] [throughput]

Each true optimum is known. Gaussian rows have a risk in closed form, and other rows are drawn with
replacement from a table, which is solved whole.
"""

import itertools
import sys
import timeit
import tracemalloc
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import cvxpy as cp
import numpy as np
from scipy.special import expit
from scipy.stats import norm

from benchmarks.datasets import Variant, dataset
from cvx_sa import SA_IPM, Stream, chance, data, expectation, sample_average
from cvx_sa.options import STREAM_TOL

NODES, WEIGHTS = np.polynomial.hermite_e.hermegauss(80)
WEIGHTS = WEIGHTS / WEIGHTS.sum()

#: Objectives in the scores z, the targets y, the coefficients w, a threshold t and a mean over rows.
LOSSES = {
    "absolute": lambda z, y, w, t, mean: mean(cp.abs(z - y)),
    "quantile": lambda z, y, w, t, mean: mean(cp.maximum(0.9 * (y - z), 0.1 * (z - y))),
    "CVaR": lambda z, y, w, t, mean: t + 10 * mean(cp.pos(cp.abs(z - y) - t)),
    "SVM": lambda z, y, w, t, mean: mean(cp.pos(1 - cp.multiply(y, z))) + 0.01 * cp.sum_squares(w),
    "squares": lambda z, y, w, t, mean: mean(cp.square(z - y)),
    "Huber": lambda z, y, w, t, mean: mean(cp.huber(z - y)),
    "logistic": lambda z, y, w, t, mean: mean(cp.logistic(-cp.multiply(y, z))),
}
KINKED, CLASSIFIERS = ("absolute", "quantile", "CVaR", "SVM"), ("SVM", "logistic")


@dataclass
class Case:
    name: str
    draw: Callable
    build: Callable  # from a stream to a problem
    gap: Callable  # the true gap at the variables' values

    def solve(self, source=None, **options):
        problem = self.problem = self.build(Stream(source or self.draw))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "After .* rows|Solution may be inaccurate")
            problem.solve(solver=SA_IPM, **options)
        return problem.solver_stats.extra_stats


def correlation(d):
    return 0.8 ** np.abs(np.subtract.outer(np.arange(d), np.arange(d)))


def logistic(d, penalty=0.003):
    S, w = correlation(d), cp.Variable(d)
    root, truth = (
        np.linalg.cholesky(S),
        np.where(np.arange(d) % 3 == 0, (-1.0) ** np.arange(d), 0) * 3 / d**0.5,
    )

    def slope(v):  # Stein's lemma: E[x·expit(x·v)] = S v·E[expit′(x·v)]
        p = expit(np.sqrt(v @ S @ v) * NODES)
        return S @ v * (WEIGHTS @ (p * (1 - p)))

    def risk(v):
        return (
            WEIGHTS @ np.logaddexp(0, np.sqrt(v @ S @ v) * NODES) - slope(truth) @ v + penalty * abs(v).sum()
        )

    def draw(rng, n):
        X = rng.standard_normal((n, d)) @ root.T
        return X, np.where(rng.random(n) < expit(X @ truth), 1.0, -1.0)

    def build(stream):
        X, y = stream.fields
        loss = expectation(cp.logistic(-cp.multiply(y, X @ w)))
        return cp.Problem(cp.Minimize(loss + penalty * cp.norm1(w) if penalty else loss))

    best, pull = truth, slope(truth)
    for _ in range(5000 if penalty else 0):  # proximal gradient steps on the true risk
        best = best - 0.4 * (slope(best) - pull)
        best = np.sign(best) * np.maximum(abs(best) - 0.4 * penalty, 0)
    case = Case(
        f"{'L1 ' * bool(penalty)}logistic, {d} features",
        draw,
        build,
        lambda v=None: risk(w.value if v is None else v) - risk(best),
    )
    return case


def returns(d):
    scale = np.linspace(0.02, 0.05, d)
    mean, root = 0.1 * scale, scale[:, None] * np.linalg.cholesky(0.2 + 0.8 * np.eye(d))
    return mean, root, lambda rng, n: mean + rng.standard_normal((n, d)) @ root.T


def cvar(d, level=0.95):
    (mean, root, draw), w, t = returns(d), cp.Variable(d, nonneg=True), cp.Variable()
    tail = norm.pdf(norm.ppf(level)) / (1 - level)
    best = cp.Problem(cp.Minimize(tail * cp.norm(root.T @ w) - mean @ w), [cp.sum(w) == 1]).solve(cp.CLARABEL)

    def build(stream):
        (R,) = stream.fields
        return cp.Problem(cp.Minimize(t + expectation(cp.pos(-R @ w - t)) / (1 - level)), [cp.sum(w) == 1])

    def gap():
        spread = np.linalg.norm(root.T @ w.value)
        u = (-mean @ w.value - t.value) / spread
        return t.value + spread * (norm.pdf(u) + u * norm.cdf(u)) / (1 - level) - best

    return Case(f"CVaR on the simplex, {d} assets", draw, build, gap)


def ball(d):
    S, w, truth = correlation(d), cp.Variable(d), np.cos(np.arange(d))
    root, inside = np.linalg.cholesky(S), [cp.norm(w) <= 0.6 * np.linalg.norm(truth)]
    risk = np.sqrt(2 / np.pi) * cp.norm(cp.hstack([root.T @ (w - truth), 1]))
    best = cp.Problem(cp.Minimize(risk), inside).solve(cp.CLARABEL)

    def draw(rng, n):
        X = rng.standard_normal((n, d)) @ root.T
        return X, X @ truth + rng.standard_normal(n)

    def build(stream):
        X, y = stream.fields
        return cp.Problem(cp.Minimize(expectation(cp.abs(X @ w - y))), inside)

    return Case(f"Absolute error in a norm ball, {d} features", draw, build, lambda: risk.value - best)


def from_table(X, y, loss, solver=SA_IPM):
    """Rows drawn with replacement. A classifier's label is whether y is above its median."""
    y = np.where(y > np.median(y), 1.0, -1.0) if loss in CLASSIFIERS else y
    w, t = cp.Variable(X.shape[1]), cp.Variable()

    def problem(X, y, mean):
        return cp.Problem(cp.Minimize(LOSSES[loss](X @ w, y, w, t, mean)))

    def draw(rng, n):
        rows = rng.integers(len(y), size=n)
        return X[rows], y[rows]

    whole = problem(data(X), y, cp.mean)
    best = whole.solve(solver=solver)
    return Case(
        loss, draw, lambda stream: problem(*stream.fields, expectation), lambda: whole.objective.value - best
    )


def with_outliers(place, every, size, rows=100_000, d=6):
    """A linear model in which one row in `every` has `size` written over a feature, or over the target."""
    rng = np.random.default_rng(every)
    X = np.column_stack([np.ones(rows), rng.standard_normal((rows, d - 1))])
    y = X @ np.cos(np.arange(d)) + rng.standard_normal(rows)
    {"feature": X[:, 1], "target": y}[place][::every] = size
    return X, y


def excess_risk_ratio(case, rows, seeds):
    """The mean excess risk after one pass, over that of the exact solve on the same rows."""
    streamed, exact = [], []
    for seed in range(seeds):
        batches = [case.draw(np.random.default_rng([seed, k]), rows // 20) for k in range(20)]
        case.solve(batches, tol=0)
        streamed.append(case.gap())
        sample_average(case.build(Stream(batches)), rows).solve(solver=SA_IPM)
        exact.append(case.gap())
    return np.mean(streamed) / np.mean(exact)


def runs(case, seeds):
    """For each seed: the relative bound and true gap, the rows read, and whether it ended as optimal."""
    for seed in seeds:
        report, size = case.solve(seed=seed, warm_start=False), abs(case.problem.value)
        yield report.gap / size, case.gap() / size, report.samples, case.problem.status == cp.OPTIMAL


def coverage(case, seeds):
    """How often the bound covers the true gap, and the ratio of their means."""
    bounds, gaps, _, _ = np.array(list(runs(case, range(seeds)))).T
    return np.mean(bounds >= gaps), bounds.mean() / gaps.mean()


def coverage_groups():
    """Each line of the table: its name, its cases, and the seeds for each case."""

    def drawn(tables, losses):
        return (from_table(*table, loss) for table in tables for loss in losses)

    def real(*names):
        return (dataset("real", Variant(table=name)) for name in names)

    def outliers(place):
        return (with_outliers(place, *each) for each in ((1000, 50), (2500, 200), (4000, 1e5)))

    mixed = "squares", "absolute", "Huber", "logistic", "SVM"
    yield from ((case.name, [case], 200) for case in (logistic(10), cvar(5), ball(5)))
    yield "Heavy tails", drawn([dataset("real", Variant(200_000, 10, heavy_tails=True))], mixed), 40
    yield "Outliers in a feature", drawn(outliers("feature"), mixed), 15
    yield "Outliers in the target", drawn(outliers("target"), mixed), 15
    yield (
        "Real tables, kinked losses",
        drawn(real("prestige", "stops", "labour", "schooling", "budgets"), KINKED),
        10,
    )
    yield "Births, SVM", drawn(real("births"), ["SVM"]), 30


def chance_held(rows, d=10):
    """The share of fresh draws on which a loss limit holds, when 95% is asked for."""
    (_, _, draw), w = returns(d), cp.Variable(d, nonneg=True)

    def build(stream):
        (R,) = stream.fields
        return cp.Problem(cp.Maximize(expectation(R @ w)), [cp.sum(w) == 1, chance(-R @ w <= 0.04, 0.95)])

    Case("", draw, build, float).solve(max_samples=rows)
    return np.mean(-draw(np.random.default_rng(1), 500_000) @ w.value <= 0.04)


def peak_memory(case, batches, rows):
    tracemalloc.start()
    case.solve(itertools.cycle(batches), tol=0, max_samples=rows)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def report_risk():
    print("| 200,000 rows, 10 seeds | Excess risk, one pass ÷ exact solve |\n|---|---|")
    for case in logistic(50), cvar(20), ball(20):
        print(f"| {case.name} | {excess_risk_ratio(case, 200_000, 10):.2f} |", flush=True)


def coverage_line(name, cases, seeds):
    table = np.array([run for case in cases for run in runs(case, range(2000, 2000 + seeds))])
    covered, (bounds, gaps, rows, _) = np.mean(table[:, 0] >= table[:, 1]), table[table[:, 3] > 0].T
    return (
        f"| {name} | {len(table)} | {covered:.1%} | {len(gaps)} | {bounds.mean() / gaps.mean():.1f}"
        f" | {gaps.max() / STREAM_TOL:.1f} | {np.median(rows):,.0f} |"
    )


def report_coverage():
    print("| Stream | Solves | Covered | Optimal | Mean bound ÷ mean gap | Worst gap ÷ tol | Median rows |")
    print("|---" * 7 + "|")
    for group in coverage_groups():
        print(coverage_line(*group), flush=True)
    print(f"\nA 95% chance constraint holds on {chance_held(200_000):.1%} of fresh draws.")


def report_throughput(rows=4_000_000, size=10_000):
    from sklearn.linear_model import SGDClassifier

    case, rng = logistic(50, penalty=0), np.random.default_rng(0)
    batches = [case.draw(rng, size) for _ in range(rows // size)]
    seconds, gap = min(timeit.repeat(lambda: case.solve(batches, tol=0), repeat=3, number=1)), case.gap()

    def fit(peer):
        for X, y in batches:
            peer.partial_fit(X, y, classes=[-1, 1])

    print(f"| {rows:,} rows, 50 features | Rows a second | Speed-up | Excess risk |\n|---|---|---|---|")
    print(f"| SA_IPM | {rows / seconds:,.0f} | | {gap:.1e} |")
    for name, options in ("defaults", {}), ("averaged", {"average": True}):
        peers = [SGDClassifier("log_loss", fit_intercept=False, random_state=0, **options) for _ in range(3)]
        own, gap = (
            min(timeit.timeit(partial(fit, peer), number=1) for peer in peers),
            case.gap(peers[0].coef_[0]),
        )
        print(f"| SGDClassifier, {name} | {rows / own:,.0f} | {own / seconds:.1f} | {gap:.1e} |")
    small, large = (peak_memory(case, batches, count) / 2**20 for count in (1_000_000, 10_000_000))
    print(f"\nPeak memory: {small:.1f} MB at 1,000,000 rows, {large:.1f} MB at 10,000,000.")


if __name__ == "__main__":
    parts = {"risk": report_risk, "coverage": report_coverage, "throughput": report_throughput}
    for name in sys.argv[1:] or parts:
        parts[name]()
        print()
