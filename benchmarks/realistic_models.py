"""Seeded random models with the structure of real ones, which Gaussian columns never have.

Such structure makes optima that are zero, tied, degenerate or not unique. Any feasible point that Clarabel
finds can refute an answer, so the reference need not be accurate.
"""

import warnings

import cvxpy as cp
import numpy as np

from benchmarks.random_models import Verdict

MOST_ROWS = 6000  # enough to be sampled, and few enough for the reference


class Draw:
    """A random generator that remembers its choices by name."""

    def __init__(self, seed: int, most_rows: int):
        self.rng, self.choices = np.random.default_rng([seed, 2]), []
        self.rows = int(np.exp(self.rng.uniform(np.log(most_rows / 150), np.log(most_rows))))
        self.choices.append(f"seed {seed}, {self.rows} rows")

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def has(self, name: str, chance: float = 0.2) -> bool:
        if is_chosen := self.rng.random() < chance:
            self.choices.append(name)
        return is_chosen

    def one_of(self, **makers):
        self.choices.append(name := self.pick(*makers))
        return makers[name]()


def returns(draw: Draw):
    rng, n, d = draw.rng, draw.rows, draw.pick(4, 6, 12)
    own = 0 if draw.has("factors alone", 0.1) else rng.uniform(0.002, 0.02, d) * rng.normal(size=(n, d))
    R = rng.uniform(-1e-4, 1e-3, d) + 0.01 * rng.standard_t(5, (n, 2)) @ rng.random((2, d)) + own
    if draw.has("rounded"):
        R = np.round(R, draw.pick(2, 3))
    if draw.has("late listing"):
        R[: n // 2, 1] = 0
    if draw.has("holidays"):
        R[rng.random(n) < draw.pick(0.05, 0.3)] = 0
    if draw.has("inverse fund"):
        R[:, 2] = draw.pick(0, -1e-4, 2e-4) - R[:, 1]
    if draw.has("cash", 0.5):
        R[:, 0] = draw.pick(0, 1e-4)
    if draw.has("index fund"):
        R[:, -1] = R[:, :-1].mean(axis=1)
    return R[rng.integers(n // 4, size=n)] if draw.has("bootstrap") else R


def portfolio(draw: Draw):
    R, wealth = returns(draw), draw.pick(1, 1, 1e6)
    w, held = cp.Variable(R.shape[1]), wealth * draw.rng.dirichlet(np.ones(R.shape[1]))
    gains, mean, unit = R @ w, R.mean(axis=0) @ w, 0.01 * wealth
    active = (
        gains - R @ held - (0 if draw.has("replicable", 0.4) else 0.1 * unit * draw.rng.normal(size=len(R)))
    )

    def risk():
        return draw.one_of(
            cvar=lambda: cp.cvar(-gains, draw.pick(0.5, 0.95)),
            worst=lambda: cp.max(-gains),
            deviation=lambda: cp.std(gains),
            variance=lambda: cp.sum_squares(gains - mean) / len(R) / unit,
            absolute=lambda: cp.mean(cp.abs(gains - mean)),
            shortfall=lambda: cp.mean(cp.neg(gains)),
            semivariance=lambda: cp.mean(cp.square(cp.neg(gains))) / unit,
            tracking=lambda: cp.norm(active) / np.sqrt(len(R)),
            lagging=lambda: cp.mean(cp.neg(active)),
            entropic=lambda: unit * (cp.log_sum_exp(-gains / unit) - np.log(len(R))),
            kelly=lambda: -wealth * cp.mean(cp.log(1 + gains / wealth)),
        )

    constraints = [cp.sum(w) <= wealth if draw.has("idle money") else cp.sum(w) == wealth]
    constraints += draw.one_of(
        long=lambda: [w >= 0],
        leverage=lambda: [cp.norm1(w) <= 1.6 * wealth],
        box=lambda: [w >= -0.2 * wealth, w <= 0.6 * wealth],
    )
    if draw.has("turnover"):
        constraints.append(cp.norm1(w - held) <= draw.pick(0.05, 0.5) * wealth)
    cost = draw.pick(1e-4, 1e-3) * cp.norm1(w - held) if draw.has("costs") else 0
    if draw.has("limits", 0.4):
        constraints += [
            _limit(risk(), {w: held}, draw.pick(0.1, 0.5, 1, 1.2)) for _ in range(draw.pick(1, 2))
        ]
        return cp.Problem(cp.Minimize(cost - mean), constraints), unit
    return cp.Problem(cp.Minimize(risk() + cost - draw.pick(0, 1, 30) * mean), constraints), unit


def table(draw: Draw):
    """Features, and a score that they explain."""
    rng, n = draw.rng, draw.rows
    X, group = rng.normal(size=(n, draw.pick(3, 6))), rng.choice(3, n, p=[0.7, 0.27, 0.03])
    X = np.round(X) if draw.has("counts") else X
    score, time = X @ rng.normal(size=X.shape[1]) / 2 + group / 2, np.sort(rng.random(n))
    extras = {
        "dummies": np.eye(3)[group],
        "constant": np.full(n, draw.pick(0, 1, 7.3)),
        "year": 2015 + np.floor(10 * time),
        "timestamp": 1.7e9 + 3e7 * time,
        "income": np.round(5e4 * np.exp(X[:, 1])),
        "total": X[:, 0] + X[:, 2],
    }
    X = np.column_stack([X, *(column for name, column in extras.items() if draw.has(name))])
    if draw.has("centred"):
        X = X - X.mean(axis=0)
    if draw.has("standardised"):
        X = (X - X.mean(axis=0)) / np.where(X.std(axis=0) > 1e-9, X.std(axis=0), 1)
    return X, score + time, group


def regression(draw: Draw):
    rng, (X, score, group) = draw.rng, table(draw)
    y = score + rng.standard_t(4, len(X)) + draw.pick(0, 0, 100)
    y = draw.one_of(real=lambda: y, whole=lambda: np.round(y), censored=lambda: np.maximum(y, np.median(y)))
    labels = np.sign(score + rng.logistic(size=len(X)) - draw.pick(0, 4))
    counts = rng.poisson(np.exp(np.clip(score, -4, 3)))
    rows = rng.integers(len(X) // 3, size=len(X)) if draw.has("duplicates") else np.arange(len(X))
    w, b = cp.Variable(X.shape[1]), cp.Variable()
    z = X[rows] @ w + b - (X.mean(axis=0) @ w if draw.has("centred in the model") else 0)
    r, margins = z - y[rows], cp.multiply(labels[rows], z)
    losses = draw.one_of(
        squares=lambda: cp.square(r),
        huber=lambda: cp.huber(r),
        absolute=lambda: cp.abs(r),
        quantile=lambda: 0.5 * cp.abs(r) - 0.4 * r,
        tube=lambda: cp.pos(cp.abs(r) - 1),
        logistic=lambda: cp.logistic(-margins),
        hinge=lambda: cp.pos(1 - margins),
        squared_hinge=lambda: cp.square(cp.pos(1 - margins)),
        poisson=lambda: cp.exp(z) - cp.multiply(counts[rows], z),
    )
    penalty = draw.pick(1e-4, 1e-2, 0.3) * draw.one_of(
        none=lambda: cp.Constant(0),
        lasso=lambda: cp.norm1(w),
        ridge=lambda: cp.sum_squares(w),
        groups=lambda: cp.norm(w[:2]) + cp.norm(w[2:]),
        fused=lambda: cp.norm1(cp.diff(w)),
    )
    constraints = (
        [w >= 0] if draw.has("signs", 0.1) else [cp.diff(w[:3]) >= 0] if draw.has("order", 0.1) else []
    )
    major = np.append(group[rows][:-1] == group[rows][0], False)
    minor = ~major
    if draw.has("parity", 0.15):
        constraints.append(cp.abs(cp.mean(z[major]) - cp.mean(z[minor])) <= draw.pick(0, 0.05))
    if draw.has("budget", 0.15):
        constraints.append(_limit(cp.mean(losses[minor]), {w: 0 * X[0], b: 0}, draw.pick(0.9, 1.05)))
    fit = (
        cp.maximum(cp.mean(losses[major]), cp.mean(losses[minor]))
        if draw.has("worst group")
        else cp.mean(losses)
    )
    return cp.Problem(cp.Minimize(fit + penalty), constraints), 1.0


def _limit(expression, point, factor: float):
    """At most this multiple of its value at the point."""
    for variable, value in point.items():
        variable.value = value
    limit = expression <= factor * expression.value
    for variable in point:
        variable.value = None
    return limit


def realistic_model(seed: int, most_rows: int = MOST_ROWS):
    """The problem, a typical size of its objective, and a description."""
    draw = Draw(seed, most_rows)
    return *draw.one_of(portfolio=lambda: portfolio(draw), fit=lambda: regression(draw)), ", ".join(
        draw.choices
    )


def _measured(problem, unit: float, solver: str, **options):
    """The status, and at the point returned the objective and the worst relative violation."""
    try:
        problem.solve(solver=solver, **options)
    except cp.SolverError:
        return "solver_error", np.nan, np.nan
    if any(variable.value is None for variable in problem.variables()):
        return problem.status, np.nan, np.nan
    shares = [
        np.max(each.violation()) / (unit + max(np.max(np.abs(side.value)) for side in each.args))
        for each in problem.constraints
    ]
    return problem.status, problem.objective.value, max(shares, default=0.0)


def judge_realistic(seed: int, most_rows: int = MOST_ROWS, **options) -> Verdict:
    problem, unit, _ = realistic_model(seed, most_rows)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        status, ours, violation = _measured(problem, unit, "SA_IPM", **options)
        claimed, report = problem.value, problem.solver_stats and problem.solver_stats.extra_stats
        _, other, excess = _measured(
            problem, unit, cp.CLARABEL, tol_gap_abs=1e-12, tol_gap_rel=1e-11, tol_feas=1e-12
        )
    allowed = 2e-8 * abs(ours) + 1e-10 * unit
    faults = {
        cp.OPTIMAL: {
            f"violation {violation:.1e}": not violation <= 1e-7,
            f"{ours - other:.1e} above the reference": excess < 1e-11 and ours - other > allowed,
            "the value differs from the objective": not abs((claimed or 0.0) - ours) <= allowed,
        },
        cp.INFEASIBLE: {f"the reference reaches {other}": excess < 1e-11},
        cp.UNBOUNDED: {"every one of these models is bounded": True},
    }
    fault = ", ".join(text for text, holds in faults.get(status, {}).items() if holds)
    is_answer = status in faults or "no finite minimiser" in getattr(report, "message", "")
    return Verdict(status, is_answer and not fault, fault)
