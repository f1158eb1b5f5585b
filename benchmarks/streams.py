"""Streams: excess risk against the exact solve, the 95% bound's coverage, throughput and memory.

    python -m benchmarks.streams [risk] [coverage] [throughput]

The rows are Gaussian, so each true risk has a closed form and each true optimum is known.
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

from cvx_sa import SA_IPM, Stream, chance, expectation, sample_average

NODES, WEIGHTS = np.polynomial.hermite_e.hermegauss(80)
WEIGHTS = WEIGHTS / WEIGHTS.sum()


@dataclass
class Case:
    name: str
    draw: Callable
    build: Callable  # from a stream to a problem
    gap: Callable  # the true gap at the variables' values

    def solve(self, source=None, **options):
        problem = self.build(Stream(source or self.draw))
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


def coverage(case, seeds, **options):
    """How often the bound covers the true gap, and the ratio of their means."""
    bounds, gaps = np.array([(case.solve(seed=seed, **options).gap, case.gap()) for seed in range(seeds)]).T
    return np.mean(bounds >= gaps), bounds.mean() / gaps.mean()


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


def report_coverage():
    print("| Default options, 200 seeds | Bound covers the gap | Mean bound ÷ mean gap |\n|---|---|---|")
    for case in logistic(10), cvar(5), ball(5):
        covered, ratio = coverage(case, 200)
        print(f"| {case.name} | {covered:.1%} | {ratio:.1f} |", flush=True)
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
