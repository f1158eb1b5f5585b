"""The benchmark models, each written twice: in CVXPY, and in NumPy to judge any solver's answer.

instance = make("quantile", rows=100_000, heavy_tails=True)
problem, w = instance.problem()
problem.solve(solver=SA_IPM)
instance.objective(w.value), instance.violation(w.value)
"""

from dataclasses import replace

import cvxpy as cp
import numpy as np
from scipy.special import logsumexp

from benchmarks.datasets import TABLES, Variant, dataset


class Family:
    """A subclass gives `model(X, w)`, the CVXPY objective and constraints, and `objective(w)`."""

    name: str
    kind: str  # of data
    size = (1_000_000, 50)

    def __init__(self, X, y):
        self.X, self.y = X, y
        self.rows, self.features = X.shape
        self.shape = (self.features,)

    def problem(self, wrap=lambda X: X):
        """A new problem and its variable. `wrap` may be `cvx_sa.data`."""
        w = cp.Variable(self.shape)
        objective, constraints = self.model(wrap(self.X), w)
        return cp.Problem(cp.Minimize(objective), constraints), w

    def violation(self, w):
        """The worst violation, each relative to its own constraint."""
        return 0.0


def mean_logistic(margins):
    return np.logaddexp(0, -margins).mean()


def cvar(losses, level):
    threshold = np.quantile(losses, level, method="inverted_cdf")
    return threshold + np.maximum(losses - threshold, 0).mean() / (1 - level)


class Lasso(Family):
    """`penalty` may be set to a Parameter before `problem` is called."""

    name, kind, size = "lasso", "real", (1_000_000, 100)
    slope_at_zero = 1.0  # of the loss, in units of −y

    def __init__(self, X, y):
        super().__init__(X, y)
        gradient = self.slope_at_zero * np.abs(y @ X) / self.rows
        self.largest_penalty = gradient.max()  # the least at which the solution is zero
        self.penalty = 0.05 * np.median(gradient)

    def model(self, X, w):
        return cp.sum_squares(X @ w - self.y) / (2 * self.rows) + self.penalty * cp.norm1(w), []

    def objective(self, w):
        return np.mean((self.X @ w - self.y) ** 2) / 2 + self.penalty * np.abs(w).sum()


class Logistic(Family):
    name, kind, size = "logistic", "label", (1_000_000, 100)

    def model(self, X, w):
        return cp.mean(cp.logistic(-cp.multiply(self.y, X @ w))), []

    def objective(self, w):
        return mean_logistic(self.y * (self.X @ w))


class L1Logistic(Lasso):
    name, kind = "l1-logistic", "label"
    slope_at_zero = 0.5

    def model(self, X, w):
        return cp.mean(cp.logistic(-cp.multiply(self.y, X @ w))) + self.penalty * cp.norm1(w), []

    def objective(self, w):
        return mean_logistic(self.y * (self.X @ w)) + self.penalty * np.abs(w).sum()


class SparseLogistic(L1Logistic):
    """L1 logistic regression on words, at liblinear's C = 0.1, which keeps a few thousand of them."""

    name, kind, size = "sparse-logistic", "words", (200_000, 100_000)

    def __init__(self, X, y):
        super().__init__(X, y)
        self.penalty = 10 / self.rows


class Multinomial(Family):
    name, kind, size = "multinomial", "class", (500_000, 50)

    def __init__(self, X, y):
        super().__init__(X, y)
        self.shape = (self.features, int(y.max()) + 1)
        self.one_hot = np.eye(self.shape[1])[y]
        self.penalty = 1 / self.rows  # scikit-learn's default, C = 1

    def model(self, X, w):
        scores = X @ w
        loss = cp.sum(cp.log_sum_exp(scores, axis=1)) - cp.sum(cp.multiply(self.one_hot, scores))
        return loss / self.rows + self.penalty / 2 * cp.sum_squares(w), []

    def objective(self, w):
        scores = self.X @ w
        losses = logsumexp(scores, axis=1) - scores[np.arange(self.rows), self.y]
        return losses.mean() + self.penalty / 2 * np.sum(w**2)


class Poisson(Family):
    name, kind = "poisson", "count"

    def model(self, X, w):
        scores = X @ w
        return cp.mean(cp.exp(scores) - cp.multiply(self.y, scores)), []

    def objective(self, w):
        scores = self.X @ w
        return np.mean(np.exp(scores) - self.y * scores)


class Huber(Family):
    name, kind = "huber", "real"

    def __init__(self, X, y):
        super().__init__(X, y)
        self.limit = float(y.std())

    def model(self, X, w):
        return cp.mean(cp.huber(X @ w - self.y, self.limit)), []

    def objective(self, w):
        size = np.abs(self.X @ w - self.y)
        return np.where(size <= self.limit, size**2, self.limit * (2 * size - self.limit)).mean()


class Svm(Family):
    name, kind = "svm", "label"
    penalty = 1e-4

    def model(self, X, w):
        return cp.mean(cp.pos(1 - cp.multiply(self.y, X @ w))) + self.penalty / 2 * cp.sum_squares(w), []

    def objective(self, w):
        return np.maximum(1 - self.y * (self.X @ w), 0).mean() + self.penalty / 2 * w @ w


class Quantile(Family):
    name, kind = "quantile", "real"
    level = 0.9

    def model(self, X, w):
        residuals = self.y - X @ w
        return cp.mean(cp.maximum(self.level * residuals, (self.level - 1) * residuals)), []

    def objective(self, w):
        residuals = self.y - self.X @ w
        return np.mean(residuals * (self.level - (residuals < 0)))


class NeymanPearson(Family):
    """The least logistic loss on the positives, with that on the negatives held to a limit."""

    name, kind = "neyman-pearson", "label"
    limit = 0.3

    def __init__(self, X, y):
        super().__init__(X, y)
        order = "F" if X.flags.f_contiguous else "C"
        self.positives, self.negatives = (np.asarray(X[side], order=order) for side in (y > 0, y < 0))

    def problem(self, wrap=lambda X: X):
        w = cp.Variable(self.shape)
        misses = cp.mean(cp.logistic(-(wrap(self.positives) @ w)))
        alarms = cp.mean(cp.logistic(wrap(self.negatives) @ w))
        return cp.Problem(cp.Minimize(misses), [alarms <= self.limit]), w

    def objective(self, w):
        return mean_logistic(self.positives @ w)

    def violation(self, w):
        return max(mean_logistic(-(self.negatives @ w)) / self.limit - 1, 0.0)


class Portfolio(Family):
    """Weights on the simplex, for the returns X."""

    kind = "returns"
    level = 0.95

    def simplex(self, w):
        return [cp.sum(w) == 1, w >= 0]

    def violation(self, w):
        return max(abs(w.sum() - 1), -w.min())


class Kelly(Portfolio):
    name = "kelly"

    def model(self, X, w):
        return -cp.mean(cp.log(1 + X @ w)), self.simplex(w)

    def objective(self, w):
        return -np.log1p(self.X @ w).mean()


class MinimumCvar(Portfolio):
    name = "cvar"

    def model(self, X, w):
        return cp.cvar(-(X @ w), self.level), self.simplex(w)

    def objective(self, w):
        return cvar(-(self.X @ w), self.level)


class CvarQp(Portfolio):
    """Mean and variance, with no more CVaR than equal weights have."""

    name = "cvar-qp"

    def __init__(self, X, y):
        super().__init__(X, y)
        self.mean = X.mean(axis=0)
        self.covariance = X.T @ X / self.rows - np.outer(self.mean, self.mean)
        self.limit = cvar(-X.mean(axis=1), self.level)

    def model(self, X, w):
        objective = cp.quad_form(w, self.covariance, assume_PSD=True) / 2 - self.mean @ w
        return objective, [cp.cvar(-(X @ w), self.level) <= self.limit, *self.simplex(w)]

    def objective(self, w):
        return w @ self.covariance @ w / 2 - self.mean @ w

    def violation(self, w):
        return max(super().violation(w), (cvar(-(self.X @ w), self.level) - self.limit) / abs(self.limit))


# Families of one size are neighbours, so that they share one draw of the features.
FAMILIES = {
    family.name: family
    for family in (
        *(Lasso, Logistic, L1Logistic),
        *(Poisson, Huber, Svm, Quantile, NeymanPearson, Kelly, MinimumCvar, CvarQp),
        *(Multinomial, SparseLogistic),
    )
}

VARIANTS = {
    "another seed": Variant(rows=200_000, seed=741),
    "100,000 rows": Variant(rows=100_000, seed=742),
    "5,000,000 rows": Variant(rows=5_000_000, features=50, seed=743),
    "10 features": Variant(rows=500_000, features=10, seed=744),
    "500 features": Variant(rows=50_000, features=500, seed=745),
    "heavy tails": Variant(rows=200_000, seed=746, heavy_tails=True),
    "1% positives": Variant(rows=200_000, seed=747, rare_positives=True),
    "badly scaled": Variant(rows=200_000, seed=748, badly_scaled=True),
    "Fortran order": Variant(rows=200_000, seed=749, fortran=True),
    **{name: Variant(table=name) for name in TABLES},
}


def applies(name: str, variant: Variant) -> bool:
    """Whether the variant means anything for the family's kind of data."""
    kind = FAMILIES[name].kind
    if kind == "words":
        return variant == Variant(rows=variant.rows, seed=variant.seed)
    if variant.rare_positives:
        return kind == "label"
    return kind != "returns" or not (variant.table or variant.badly_scaled)


def make(name: str, variant: Variant | None = None, **changes) -> Family:
    """An instance of a family. `changes` are fields of `Variant`."""
    family, variant = FAMILIES[name], replace(variant or Variant(), **changes)
    if not variant.table:
        rows, features = family.size
        variant = replace(variant, rows=variant.rows or rows, features=variant.features or features)
    return family(*dataset(family.kind, variant))
