"""The ways people write models with many rows. Each spelling gives an objective and constraints."""

from functools import cached_property

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

CLASSES = np.int64(3)  # as labels.max() + 1 gives it
SPELLINGS = {}


class Table:
    """Seeded data, and fresh variables."""

    def __init__(self, rows, features, seed=0):
        rng = self.rng = np.random.default_rng(seed)
        self.n, self.d = np.int64(rows), np.int64(features)
        self.X = rng.normal(size=(rows, features))
        self.signal = self.X @ rng.normal(size=features) / np.sqrt(features)
        self.y = self.signal + rng.normal(size=rows)
        self.signs, self.bits = np.sign(self.y), (self.y > 0).astype(float)
        self.counts = rng.poisson(np.exp(self.signal / 2)).astype(float)
        self.weights = rng.uniform(0.5, 2, rows)
        self.Y = self.X @ rng.normal(size=(features, CLASSES)) + rng.normal(size=(rows, CLASSES))
        self.labels = self.Y.argmax(axis=1)
        self.one_hot = np.eye(CLASSES)[self.labels]
        self.mask = rng.random(rows) < 0.4
        self.R = 0.02 * self.X + rng.uniform(0, 0.004, features)
        self.w, self.b = cp.Variable(features, name="w"), cp.Variable(name="b")
        self.W, self.B = cp.Variable((features, CLASSES), name="W"), cp.Variable(CLASSES, name="B")
        self.u = cp.Variable(rows, name="u")

    @cached_property
    def z(self):
        return self.X @ self.w + self.b

    @cached_property
    def r(self):
        return self.z - self.y

    @cached_property
    def Z(self):
        return self.X @ self.W

    @property
    def simplex(self):
        return [cp.sum(self.w) == 1, self.w >= 0]

    @property
    def ridge(self):
        return 0.01 * cp.sum_squares(self.w)

    @property
    def cost(self):
        return 0.002 * cp.norm1(self.w - np.linspace(0, 2, self.d) / self.d)


def build(name, table):
    made = SPELLINGS[name](table)
    objective, *constraints = made if isinstance(made, list) else [made]
    return cp.Problem(
        objective if isinstance(objective, cp.Maximize) else cp.Minimize(objective), constraints
    )


def spelling(function):
    SPELLINGS[function.__name__.replace("_", " ")] = function
    return function


def parameter(value, **attributes):
    return cp.Parameter(np.shape(value), value=value, **attributes)


def margin(t):
    return cp.multiply(t.signs, t.z)


def pinball(r):
    return cp.maximum(0.8 * r, -0.2 * r)


SPELLINGS |= {
    # Reducing over rows
    "sum": lambda t: cp.sum(cp.square(t.r)),
    "mean": lambda t: cp.mean(cp.abs(t.r)),
    "divided by N": lambda t: cp.sum(cp.huber(t.r, 0.7)) / t.n,
    "weights @ loss": lambda t: t.weights @ cp.logistic(-margin(t)),
    "loss @ weights": lambda t: cp.abs(t.r) @ t.weights,
    "sum of weighted loss": lambda t: cp.sum(cp.multiply(t.weights * t.mask, cp.abs(t.r))),
    "vdot": lambda t: cp.vdot(t.weights, cp.square(t.r)),
    "maximised concave sum": lambda t: cp.Maximize(cp.sum(-cp.logistic(-margin(t))) - cp.norm1(t.w)),
    "penalty inside the sum": lambda t: cp.sum(cp.logistic(-margin(t)) + 0.02 * cp.norm1(t.w)),
    # The score
    "several variables": lambda t: cp.norm1(t.X[:, :2] @ t.w[:2] + t.X[:, 2:] @ cp.Variable(t.d - 2) - t.y),
    "affine image": lambda t: cp.sum_squares(t.X @ (np.tril(np.ones((t.d, t.d))) @ t.w + 1) - t.y),
    "w @ X.T": lambda t: cp.norm1(t.w @ t.X.T - t.y),
    "transposed constant": lambda t: cp.norm1(t.w @ -cp.Constant(t.X).T - t.y),
    "column shapes": lambda t: cp.norm1(t.X @ cp.Variable((t.d, 1)) + cp.Variable((1, 1)) - t.y[:, None]),
    "row shapes": lambda t: cp.sum(cp.abs(cp.Variable((1, t.d)) @ t.X.T - t.y[None])),
    "reshape": lambda t: cp.sum_squares(cp.reshape(t.z, (t.n, 1), order="C") - t.y[:, None]),
    "row mask": lambda t: cp.norm1(t.z[t.mask] - t.y[t.mask]) + cp.sum(cp.square(t.r)[~t.mask]),
    "row slices": lambda t: cp.norm1(t.r[: t.n // 2]) + cp.sum_squares(t.r[::-2]),
    "hstack of rows": lambda t: cp.norm1(
        cp.hstack([t.r, 2 * t.z[: t.n // 2] - t.counts[: t.n // 2] * t.weights[: t.n // 2]]) - 1
    ),
    "vstack of rows": lambda t: cp.sum_squares(cp.vstack([t.Z - t.Y, t.Z[: t.n // 2]])),
    "scaled rows": lambda t: cp.sum_squares(sp.diags_array(t.weights) @ t.r) + cp.norm1(t.r / t.weights),
    "sparse data": lambda t: cp.norm1(sp.csr_array(t.X * (t.X > 0)) @ t.w - t.y),
    "group effects": lambda t: cp.norm1(t.X @ t.w + t.B[t.labels] - t.y),
    "one column": lambda t: cp.norm1(t.X[:, 0] * t.b - t.y),
    "parameters": lambda t: parameter(t.weights, nonneg=True) @ cp.abs(parameter(t.X) @ t.w - parameter(t.y)),
    # Least squares
    "sum_squares": lambda t: [cp.sum_squares(t.r), *t.simplex],
    "norm squared": lambda t: cp.norm(t.r) ** 2,
    "norm": lambda t: cp.norm(t.r) + cp.norm1(t.w),
    "Frobenius norm": lambda t: cp.norm(t.Z - t.Y, "fro"),
    "3-norm": lambda t: cp.norm(t.r, 3),
    "quad_over_lin": lambda t: cp.quad_over_lin(t.r, t.n),
    "unknown denominator": lambda t: cp.quad_over_lin(t.X @ t.w - t.y, t.b) / t.n + t.b,
    "var": lambda t: [cp.var(t.R @ t.w), *t.simplex],
    "std": lambda t: [cp.std(t.R @ t.w) - cp.mean(t.R @ t.w), *t.simplex],
    # Logistic
    "logistic of the margin": lambda t: cp.mean(cp.logistic(-margin(t))) + 0.02 * cp.norm1(t.w),
    "log likelihood": lambda t: cp.Maximize(cp.sum(cp.multiply(t.bits, t.X @ t.w) - cp.logistic(t.X @ t.w))),
    "cross entropy": lambda t: t.bits @ cp.logistic(-t.z) + (1 - t.bits) @ cp.logistic(t.z),
    "log_sum_exp with zeros": lambda t: cp.sum(
        cp.log_sum_exp(cp.vstack([np.zeros(t.n), -margin(t)]), axis=0)
    ),
    "log_sum_exp with a zero column": lambda t: cp.sum(
        cp.log_sum_exp(cp.hstack([np.zeros((t.n, 1)), -margin(t)[:, None]]), axis=1)
    ),
    # Kinks
    "hinge": lambda t: cp.mean(cp.pos(1 - margin(t))) + t.ridge,
    "neg": lambda t: cp.mean(cp.neg(margin(t) - 1)) + t.ridge,
    "pinball as abs": lambda t: cp.sum(0.5 * cp.abs(t.r) + 0.3 * t.r),
    "pinball as pos and neg": lambda t: 0.8 * cp.sum(cp.pos(t.r)) + 0.2 * cp.sum(cp.neg(t.r)),
    "pinball as maximum": lambda t: cp.sum(pinball(t.r)),
    "insensitive": lambda t: cp.sum(cp.pos(cp.abs(t.r) - 0.3)),
    "pieces of one score": lambda t: cp.sum(cp.maximum(-t.r, 0.5 * t.r, 2 * t.r - 1, -1)),
    "minimum of two scores": lambda t: cp.Maximize(
        cp.mean(cp.minimum(t.r, t.signal - 2 * t.X @ t.w)) - t.b**2
    ),
    "maximum of three scores": lambda t: cp.sum(cp.maximum(t.r, t.signal - t.X @ t.w, t.counts - t.b)),
    # Compositions
    "squared hinge": lambda t: cp.sum(cp.square(cp.pos(1 - margin(t)))),
    "semivariance": lambda t: [cp.sum_squares(cp.neg(t.R @ t.w)), *t.simplex],
    "semideviation": lambda t: [cp.norm(cp.neg(t.R @ t.w)), *t.simplex],
    "squared insensitive": lambda t: cp.sum_squares(cp.pos(cp.abs(t.r) - 0.3)),
    "huber hinge": lambda t: cp.sum(cp.huber(cp.pos(1 - margin(t)), 0.5)),
    "power of abs": lambda t: cp.sum(cp.power(cp.abs(t.r), 1.5)),
    "fourth power": lambda t: cp.mean(t.r**4),
    "power with a domain": lambda t: cp.mean(cp.power(t.r, 3)),
    "Poisson": lambda t: cp.mean(cp.exp(t.z) - cp.multiply(t.counts, t.z)),
    "Kelly": lambda t: [cp.Maximize(cp.mean(cp.log(1 + 5 * t.R @ t.w))), *t.simplex],
    "log1p": lambda t: [cp.Maximize(t.weights @ cp.log1p(5 * t.R @ t.w)), *t.simplex],
    "entr": lambda t: [cp.Maximize(cp.mean(cp.entr(np.exp(t.X) @ t.w))), *t.simplex],
    "kl_div": lambda t: [cp.mean(cp.kl_div(t.counts, np.exp(t.X) @ t.w)), t.w >= 0],
    "rel_entr": lambda t: [cp.mean(cp.rel_entr(np.exp(t.X) @ t.w, t.weights)), *t.simplex],
    "inv_pos": lambda t: [cp.mean(cp.inv_pos(np.exp(t.X) @ t.w)), *t.simplex],
    "sqrt": lambda t: [cp.Maximize(cp.mean(cp.sqrt(np.exp(t.X) @ t.w))), *t.simplex],
    # Tails and extremes
    "cvar": lambda t: [cp.cvar(-t.R @ t.w, 0.9), *t.simplex],
    "cvar of abs": lambda t: cp.cvar(cp.abs(t.r), 0.8),
    "sum_largest": lambda t: [cp.sum_largest(-t.R @ t.w, t.n // 7), *t.simplex],
    "sum_smallest": lambda t: [cp.Maximize(cp.sum_smallest(t.R @ t.w, t.n // 7)), *t.simplex],
    "threshold plus pos": lambda t: [t.b + cp.mean(cp.pos(-t.R @ t.w - t.b)) / 0.107, *t.simplex],
    "max": lambda t: [cp.max(-t.R @ t.w), *t.simplex],
    "min": lambda t: [cp.Maximize(cp.min(t.R @ t.w)), *t.simplex],
    "norm_inf": lambda t: cp.norm_inf(t.r),
    "max of abs": lambda t: cp.max(cp.abs(t.r)),
    "log_sum_exp over rows": lambda t: [cp.log_sum_exp(-50 * t.R @ t.w), *t.simplex],
    # Several scores a row
    "multinomial, one-hot": lambda t: (
        cp.mean(cp.log_sum_exp(t.Z, axis=1))
        - cp.sum(cp.multiply(t.one_hot, t.Z)) / t.n
        + cp.sum_squares(t.W) / 99
    ),
    "multinomial, indexed": lambda t: (
        cp.mean(cp.log_sum_exp(t.Z + t.B, axis=1) - (t.Z + t.B)[np.arange(t.n), t.labels])
        + (cp.sum_squares(t.W) + cp.sum_squares(t.B)) / 99
    ),
    "multinomial, vdot": lambda t: (
        (cp.sum(cp.log_sum_exp(t.Z.T, axis=0)) - cp.vdot(t.one_hot, t.Z)) / t.n + cp.sum_squares(t.W) / 99
    ),
    "multi-class hinge": lambda t: (
        cp.mean(cp.max(t.Z + 1 - t.one_hot, axis=1) - cp.sum(cp.multiply(t.one_hot, t.Z), axis=1))
        + cp.sum_squares(t.W) / 99
    ),
    "multi-output": lambda t: cp.sum_squares(t.Z + cp.Variable((1, CLASSES)) - t.Y) + cp.sum(cp.abs(t.W)),
    "row-wise norms": lambda t: cp.sum(cp.norm(t.Z - t.Y, 2, axis=1)),
    "geometric median": lambda t: cp.sum(cp.norm(t.Y - t.B, 2, axis=1)),
    "worst output": lambda t: cp.max(cp.mean(cp.square(t.Z - t.Y), axis=0)) + cp.sum_squares(t.W) / 99,
    # Terms in constraints and in other atoms
    "Neyman-Pearson": lambda t: [
        cp.mean(cp.logistic(-t.z[t.signs > 0])),
        cp.mean(cp.logistic(t.z[t.signs < 0])) <= 0.3,
    ],
    "CVaR limits": lambda t: [
        cp.Maximize(cp.mean(t.R @ t.w)),
        cp.cvar(-t.R @ t.w, 0.9) <= 0.01,
        cp.cvar(-t.R @ t.w, 0.97) <= 0.013,
        t.w >= 0,
    ],
    "risk-limited Kelly": lambda t: [
        cp.Maximize(cp.mean(cp.log(1 + 5 * t.R @ t.w))),
        cp.log_sum_exp(np.log(t.weights / t.weights.sum()) - 8 * cp.log(1 + 5 * t.R @ t.w)) <= 0,
        cp.sum(t.w) <= 1,
        t.w >= 0,
    ],
    "fairness": lambda t: [
        cp.mean(cp.logistic(-margin(t))),
        cp.abs(cp.mean(cp.multiply(t.X[:, 0], t.z))) <= 0.01,
    ],
    "bounded norm": lambda t: [cp.norm1(t.w), cp.norm(t.r) <= 0.95 * np.linalg.norm(t.y)],
    "worst group": lambda t: cp.maximum(cp.mean(cp.abs(t.r[t.mask])), cp.mean(cp.square(t.r[~t.mask]))),
    "inside a cone": lambda t: cp.exp(cp.mean(cp.abs(t.r))) + cp.power(cp.norm(t.r), 3) / t.n**1.5,
    # A constraint for each row
    "row constraints": lambda t: [cp.Maximize(cp.sum(t.w)), t.X @ t.w <= t.weights],
    "band": lambda t: [t.b, cp.abs(t.X @ t.w - t.y) <= t.b],
    "matrix of constraints": lambda t: [cp.sum_squares(t.W - 1), 1 + np.abs(t.Y) >= t.Z],
    "curves that may not cross": lambda t: [
        cp.sum(pinball(t.Z[:, 0] - t.y)) + cp.sum(pinball(t.y - t.Z[:, 1] - t.b)) + cp.sum_squares(t.W),
        t.Z[:, 0] + 0.1 * t.y + 1.5 <= t.Z[:, 1] + t.b,
    ],
    # A shared convex part
    "cost in every row": lambda t: [cp.cvar(t.cost - t.R @ t.w, 0.9), *t.simplex],
    "robust hinge": lambda t: cp.mean(cp.pos(1 - margin(t) + 0.1 * cp.norm(t.w))),
    # A variable for each row
    "slack": lambda t: [cp.mean(t.u) + t.ridge, t.u >= 1 - margin(t), t.u >= 0],
    "two-sided slack": lambda t: [t.weights @ t.u, -t.u <= t.r, t.r <= t.u],
    "squared slack": lambda t: [cp.sum_squares(t.u), t.u >= 1 - margin(t)],
    "normed slack": lambda t: [cp.norm(t.u), t.u >= -t.R @ t.w, t.u >= 0, *t.simplex],
    "slack above a loss": lambda t: [cp.mean(t.u), cp.logistic(-margin(t)) <= t.u],
    "slack from below": lambda t: [cp.Maximize(cp.mean(t.u) - t.ridge), t.u <= margin(t), t.u <= 1],
    "capped slack": lambda t: [cp.mean(t.u), t.u >= cp.abs(t.r), t.u <= 0.97 * np.abs(t.y).max()],
    "slack in a limit": lambda t: [
        cp.Maximize(cp.mean(t.R @ t.w)),
        t.b + cp.mean(t.u) / 0.107 <= 0.01,
        t.R @ t.w + t.b + t.u >= 0,
        t.u >= 0,
        t.w >= 0,
    ],
    "named score": lambda t: [cp.sum(cp.huber(t.u - t.y)), t.u == t.X @ t.w],
    "named score in a sum": lambda t: [cp.sum_squares(t.w), t.u == t.X @ t.w + t.y, t.y @ t.u == 0],
    "exponential cones": lambda t: [
        cp.mean(t.u - cp.multiply(t.counts, t.z)),
        cp.ExpCone(t.z, np.ones(t.n), t.u),
    ],
    "logarithmic cones": lambda t: [
        cp.Maximize(cp.mean(t.u)),
        cp.ExpCone(t.u, np.ones(t.n), 1 + 5 * t.R @ t.w),
        *t.simplex,
    ],
}


@spelling
def scaled_slack_with_a_cost(t):
    v, s = cp.Variable(t.n, nonneg=True), cp.Constant(7.0)
    return [t.b + cp.mean(v) / 0.107, t.R @ t.w * s - t.cost * s + t.b * s + v * s >= 0, *t.simplex]


@spelling
def split_residual(t):
    above, below = cp.Variable(t.n), cp.Variable(t.n, nonneg=True)
    return [0.8 * cp.sum(above) + 0.2 * cp.sum(below), t.r == above - below, above >= 0]


@spelling
def half_of_a_split_residual(t):
    p, n = cp.Variable(t.n, nonneg=True), cp.Variable(t.n, nonneg=True)
    return [cp.sum(cp.square(n)), t.R @ t.w - p + n == 0, *t.simplex]


@spelling
def matrix_of_slacks(t):
    V = cp.Variable((t.n, CLASSES), nonneg=True)
    return [cp.sum(V) / t.n + cp.sum_squares(t.W) / 99, 1 - cp.multiply(2 * t.one_hot - 1, t.Z) <= V]


@spelling
def EVaR(t):
    scale = cp.Variable(nonneg=True)
    cone = cp.ExpCone(-t.R @ t.w - t.b, np.ones(t.n) * scale, t.u)
    return [t.b - scale * np.log(0.1 * t.n), cp.sum(t.u) <= scale, cone, *t.simplex]


@spelling
def loop_of_losses(t):
    return sum(cp.logistic(-t.signs[i] * (t.X[i] @ t.w + t.b)) for i in range(t.n)) + t.ridge


@spelling
def loop_of_constraints(t):
    return [
        cp.Maximize(cp.sum(t.w)),
        *(t.w @ row <= limit for row, limit in zip(t.X, t.weights, strict=True)),
    ]


@spelling
def loop_of_slacks(t):
    rows = (t.signs[i] * (cp.sum(cp.multiply(t.X[i], t.w)) + t.b) >= 1 - t.u[i] for i in range(t.n))
    return [cp.mean(t.u) + t.ridge, t.u >= 0, *rows]


@spelling
def loop_of_distances(t):
    return cp.sum(cp.hstack([cp.norm(t.B - point) for point in t.Y]))
