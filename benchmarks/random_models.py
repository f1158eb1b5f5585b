"""Seeded random models on hard data, each with an answer that owes nothing to SA_IPM.

A model is posed as a user would hold it, badly scaled or not. The reference solves the same model in
clean units with Clarabel: whole if it is small, and otherwise a local model of it at the point under test.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass

import cvxpy as cp
import numpy as np
import scipy.sparse as sp
from scipy.special import expit

WHOLE_ROWS = 3000  # up to here the reference solves the whole model
NEAR_ROWS = 1500  # rows that a local model keeps exact


@dataclass(frozen=True)
class RowLoss:
    """Functions of the scores z and targets y. `limit` is where the Huber loss turns linear."""

    target: str
    rows: Callable
    slope: Callable
    curvature: Callable | None = None
    kink: Callable | None = None  # the distance from the kink, for a loss without curvature
    degree: int = 0  # in which it is homogeneous, if it is


LOSSES = {
    "squares": RowLoss(
        "real",
        lambda z, y, _: cp.square(z - y),
        lambda z, y, _: 2 * (z - y),
        lambda z, y, _: 2 + 0 * z,
        degree=2,
    ),
    "huber": RowLoss(
        "real",
        lambda z, y, limit: cp.huber(z - y, limit) / limit,
        lambda z, y, limit: 2 * np.clip((z - y) / limit, -1, 1),
        kink=lambda z, y: abs(z - y),
        curvature=lambda z, y, limit: 2 * (abs(z - y) <= limit) / limit,
        degree=1,
    ),
    "logistic": RowLoss(
        "label",
        lambda z, y, _: cp.logistic(-cp.multiply(y, z)),
        lambda z, y, _: -y * expit(-y * z),
        lambda z, y, _: expit(z) * expit(-z),
    ),
    "squared hinge": RowLoss(
        "label",
        lambda z, y, _: cp.square(cp.pos(1 - cp.multiply(y, z))),
        lambda z, y, _: -2 * y * np.maximum(1 - y * z, 0),
        lambda z, y, _: 2.0 * (y * z < 1),
    ),
    "poisson": RowLoss(
        "count",
        lambda z, y, _: cp.exp(z) - cp.multiply(y, z),
        lambda z, y, _: np.exp(z) - y,
        lambda z, y, _: np.exp(z),
    ),
    "log": RowLoss(
        "none", lambda z, y, _: -cp.log(1 + z), lambda z, y, _: -1 / (1 + z), lambda z, y, _: (1 + z) ** -2.0
    ),
    "absolute": RowLoss(
        "real",
        lambda z, y, _: cp.abs(z - y),
        lambda z, y, _: np.sign(z - y),
        kink=lambda z, y: abs(z - y),
        degree=1,
    ),
    "pinball": RowLoss(
        "real",
        lambda z, y, _: cp.maximum(0.9 * (y - z), 0.1 * (z - y)),
        lambda z, y, _: np.where(z > y, 0.1, -0.9),
        kink=lambda z, y: abs(z - y),
        degree=1,
    ),
    "hinge": RowLoss(
        "label",
        lambda z, y, _: cp.pos(1 - cp.multiply(y, z)),
        lambda z, y, _: -y * (y * z < 1),
        kink=lambda z, y: abs(1 - y * z),
    ),
}
ROLES = ("objective", "limit", "row constraints", "minimax")
PENALTIES = ("none", "l1", "ridge", "elastic net")
CONSTRAINTS = ("none", "box", "simplex", "linear", "ball", "no interior")
HARD = (
    "sorted",
    "scaled columns",
    "tiny objective",
    "huge targets",
    "repeated and zero columns",
    "column of one row",
    "outlier",
    "rare positives",
    "duplicates",
    "zero weights",
    "zero optimum",
    "heavy tails",
    "indicators",
)
STORAGE = {"dense": lambda X: X, "fortran": np.asfortranarray, "sparse": sp.csr_array}


@dataclass(frozen=True)
class Recipe:
    loss: str
    rows: int
    features: int
    role: str = "objective"
    penalty: str = "none"
    constraint: str = "none"
    hard: tuple[str, ...] = ()
    storage: str = "dense"
    seed: int = 0


def draw_recipe(seed: int, most_rows: int = 200_000) -> Recipe:
    rng = np.random.default_rng(seed)

    def pick(options, chances=None):
        return list(options)[rng.choice(len(options), p=chances)]

    return Recipe(
        pick(LOSSES),
        int(np.exp(rng.uniform(np.log(10), np.log(most_rows)))),
        int(rng.integers(2, 25)),
        pick(ROLES, [0.6, 0.15, 0.15, 0.1]),
        pick(PENALTIES),
        pick(CONSTRAINTS, [0.4, 0.15, 0.15, 0.15, 0.1, 0.05]),
        tuple(sorted({pick(HARD) for _ in range(rng.integers(4))})),
        pick(STORAGE, [0.7, 0.15, 0.15]),
        seed,
    )


class RandomModel:
    def __init__(self, recipe: Recipe):
        self.recipe, hard = recipe, recipe.hard
        self.loss = LOSSES["absolute" if recipe.role == "minimax" else recipe.loss]
        rng = np.random.default_rng([recipe.seed, 1])
        self.X = _features(recipe, rng) * (0.1 if self.loss.target == "none" else 1.0)
        self.truth = rng.normal(size=recipe.features) / np.sqrt(recipe.features)
        self.y = _targets(self.loss.target, self.X @ self.truth, hard, rng)
        if "outlier" in hard:
            row = rng.integers(recipe.rows)
            self.X[row, 1:] *= 1e3 if self.loss.target != "count" else 30
            self.y[row] += 1e4 * (self.loss.target == "real")
        if "duplicates" in hard:
            copies = np.where(
                rng.random(recipe.rows) < 0.99, rng.integers(8, size=recipe.rows), np.arange(recipe.rows)
            )
            self.X, self.y = self.X[copies % recipe.rows], self.y[copies % recipe.rows]
        if "sorted" in hard:
            order = np.argsort(self.y, kind="stable")
            self.X, self.y = self.X[order], self.y[order]
        self.weights = np.ones(recipe.rows)
        if "zero weights" in hard:
            self.weights[1:] = rng.exponential(size=recipe.rows - 1) * (rng.random(recipe.rows - 1) < 0.5)
        self.weights /= self.weights.sum()
        self.column_units = (
            10 ** rng.uniform(-6, 6, recipe.features)
            if "scaled columns" in hard
            else np.ones(recipe.features)
        )
        self.target_unit = 1e9 if "huge targets" in hard and self.loss.degree else 1.0
        self.objective_unit = (
            1e-12 if "tiny objective" in hard else 1.0
        ) * self.target_unit**self.loss.degree
        self.huber_limit = 1e-4 if self.target_unit > 1 else 1.0
        self.strength = 10 ** rng.uniform(-4, -1)
        self.A = rng.normal(size=(3, recipe.features))
        self.ceiling = np.abs(self.X).sum(axis=1) / recipe.features * rng.uniform(1, 2, recipe.rows)
        at_zero = self.loss.rows(np.zeros(recipe.rows), self.y, self.huber_limit).value @ self.weights
        self.limit = at_zero - rng.uniform(-0.05, 0.3) * (abs(at_zero) or 0.01)

    def posed(self):
        """The problem as the user holds it, and a function that gives its solution in clean units."""
        unit, v = self.target_unit, cp.Variable(self.recipe.features)
        X = STORAGE[self.recipe.storage](self.X * self.column_units)
        z = X @ v
        losses = self.loss.rows(z, unit * self.y, unit * self.huber_limit)
        in_clean_units = unit == 1 and "scaled columns" not in self.recipe.hard
        w = v if in_clean_units else cp.multiply(self.column_units / unit, v)
        total = cp.max(losses) if self.recipe.role == "minimax" else self.weights @ losses
        objective, constraints = self._complete(w, total / unit**self.loss.degree, z <= unit * self.ceiling)
        return cp.Problem(cp.Minimize(self.objective_unit * objective), constraints), lambda: w.value

    def clean(self):
        w = cp.Variable(self.recipe.features)
        z = self.X @ w
        losses = self.loss.rows(z, self.y, self.huber_limit)
        total = cp.max(losses) if self.recipe.role == "minimax" else self.weights @ losses
        objective, constraints = self._complete(w, total, z <= self.ceiling)
        return cp.Problem(cp.Minimize(objective), constraints), w

    def local(self, point):
        """Rows near a kink or a bound are exact, and the others are their tangents plus any curvature."""
        w, z, loss = cp.Variable(self.recipe.features), self.X @ point, self.loss
        tight = self._nearest((self.ceiling - z) / np.linalg.norm(self.X, axis=1))
        if self.recipe.role == "minimax":
            near = self._nearest(-abs(z - self.y))
            total = cp.max(cp.abs(self.X[near] @ w - self.y[near]))
        else:
            weights, total, z = self.weights.copy(), 0.0, np.where(self.weights > 0, z, 0.0)
            if loss.kink is not None:
                near, shares = self._nearest(np.where(weights > 0, loss.kink(z, self.y), np.inf), weights)
                total = shares @ loss.rows(self.X[near] @ w, self.y[near], self.huber_limit)
            total += weights @ loss.rows(z, self.y, self.huber_limit).value
            total += (weights * loss.slope(z, self.y, self.huber_limit)) @ self.X @ (w - point)
            if loss.curvature is not None:
                roots = np.sqrt(weights * loss.curvature(z, self.y, self.huber_limit) / 2)
                total += cp.sum_squares(np.linalg.qr(self.X * roots[:, None], mode="r") @ (w - point))
        objective, constraints = self._complete(w, total, self.X[tight] @ w <= self.ceiling[tight])
        return cp.Problem(cp.Minimize(objective), constraints), w

    def _nearest(self, distances, weights=None):
        """The nearest distinct rows. Given weights, it moves those of all their copies to them."""
        _, first, copy_of = np.unique(
            self.X @ np.sqrt(np.arange(2, len(self.truth) + 2))
            + np.pi * self.y
            + (self.ceiling if weights is None else 0),
            True,
            True,
        )
        kept = np.argsort(distances[first] if weights is None else _least(distances, copy_of))[:NEAR_ROWS]
        if weights is None:
            return first[kept]
        shares = np.bincount(copy_of, weights)[kept]
        weights[np.isin(copy_of, kept)] = 0
        return first[kept], shares

    def _complete(self, w, total, row_constraints):
        recipe = self.recipe
        penalty = {
            "none": 0.0,
            "l1": self.strength * cp.norm1(w),
            "ridge": self.strength * cp.sum_squares(w),
            "elastic net": self.strength * (cp.norm1(w) + cp.sum_squares(w)),
        }[recipe.penalty]
        constraints = {
            "none": [],
            "box": [w >= -0.2, w <= 0.3],
            "simplex": [w >= 0, cp.sum(w) == 1],
            "linear": [self.A[0] @ w == 0.1, self.A[1:] @ w <= -0.1],
            "ball": [cp.norm(w) <= 0.5],
            "no interior": [self.A[0] @ w <= 0.1, self.A[0] @ w >= 0.1, w[0] >= 0, w[0] <= 0],
        }[recipe.constraint]
        if recipe.role == "limit":
            return cp.sum_squares(w + self.truth) + penalty, [total <= self.limit, *constraints]
        return total + penalty, [
            row_constraints,
            *constraints,
        ] if recipe.role == "row constraints" else constraints


def _least(values, groups):
    least = np.full(groups.max() + 1, np.inf)
    np.minimum.at(least, groups, values)
    return least


def _features(recipe: Recipe, rng):
    rows, features, hard = recipe.rows, recipe.features, recipe.hard
    X = rng.standard_t(2.5, (rows, features)) if "heavy tails" in hard else rng.normal(size=(rows, features))
    X += rng.normal(size=(rows, 1))
    if "indicators" in hard:
        X[:, 1:] = rng.geometric(0.4, (rows, 1)) % (features - 1) == np.arange(features - 1)
    X[:, 0] = 1
    if "repeated and zero columns" in hard and features > 3:
        X[:, 2], X[:, 3] = X[:, 1], 0
    if "column of one row" in hard:
        X[:, -1] = np.arange(rows) == rng.integers(rows)
    return X


def _targets(kind: str, scores, hard, rng):
    rows = len(scores)
    if kind == "label":
        noisy = scores + rng.logistic(size=rows)
        return np.where(noisy >= (np.quantile(noisy, 0.9999) if "rare positives" in hard else 0), 1.0, -1.0)
    if kind == "count":
        return rng.poisson(np.exp(np.clip(scores, -5, 3))).astype(float)
    return scores + (0 if "zero optimum" in hard else rng.normal(size=rows))


@dataclass(frozen=True)
class Verdict:
    status: str
    solved: bool
    fault: str = ""


def judge(model: RandomModel, solver: str, **options) -> Verdict:
    """Solves the posed model, and holds the answer against the reference."""
    posed, solution = model.posed()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            posed.solve(solver=solver, **options)
        except cp.SolverError:
            return Verdict("solver_error", False)
        status, report = posed.status, posed.solver_stats.extra_stats
        if status in (cp.INFEASIBLE, cp.UNBOUNDED):
            other = _challenge(model, None)
            wrong = other.violation < 1e-9 and (
                status == cp.INFEASIBLE or other.status == cp.OPTIMAL and other.norm < 1e4
            )
            return Verdict(status, not wrong, f"the reference reaches {other.objective}" if wrong else "")
        if solution() is None or status == cp.USER_LIMIT:
            return Verdict(status, False)
        ours, other = _measure(model, solution()), _challenge(model, solution())
    if status != cp.OPTIMAL:
        # Without a finite minimiser, the right answer is to say so, at a point as good as any other.
        named = "no finite minimiser" in getattr(report, "message", "")
        return Verdict(status, named and not ours.objective > other.objective + 1e-6)
    excess, size = ours.objective - other.objective, abs(ours.objective) + 1e-3 * ours.magnitude
    rounding = 1e-11 * (1 + size)
    gap, tol = (report.gap / model.objective_unit, 1e-8) if solver == "SA_IPM" else (np.inf, 1e-6)
    faults = {
        f"violation {ours.violation:.1e}": not ours.violation <= 10 * tol,
        f"{excess:.1e} above the reference": excess > tol * size + rounding,
        f"gap {gap:.1e} below the true {excess:.1e}": excess > gap + rounding,
        "the value differs from the objective": not abs(posed.value / model.objective_unit - ours.objective)
        <= tol * size + rounding,
    }
    fault = ", ".join(text for text, holds in faults.items() if holds)
    return Verdict(status if np.isfinite(other.objective) else "unchecked", not fault, fault)


@dataclass(frozen=True)
class Measured:
    objective: float = np.inf
    violation: float = np.inf
    magnitude: float = 0.0
    norm: float = 0.0
    status: str = ""


def _measure(model: RandomModel, point, multipliers=None, status: str = "") -> Measured:
    """On all rows. With multipliers, the objective pays for any violation."""
    problem, w = model.clean()
    w.value = point
    if np.isnan(problem.objective.value):  # a row of no weight lies on the edge of the logarithm's domain
        w.value = point = point * (1 - 1e-10)
    violations = [np.max(constraint.violation()) for constraint in problem.constraints]
    scales = [
        1 + max(np.max(np.abs(side.value)) for side in constraint.args) for constraint in problem.constraints
    ]
    objective = problem.objective.value + (2 * np.dot(multipliers, violations) if multipliers else 0.0)
    magnitude = model.weights @ np.abs(model.loss.rows(model.X @ point, model.y, model.huber_limit).value)
    worst = max(np.divide(violations, scales), default=0.0)
    return Measured(np.nan_to_num(objective, nan=np.inf), worst, magnitude, np.abs(point).max(), status)


def _challenge(model: RandomModel, point) -> Measured:
    """The best that Clarabel finds. A large model takes a few local steps, each with a line search."""
    whole = model.recipe.rows <= WHOLE_ROWS
    best, at = Measured(), np.zeros(model.recipe.features) if point is None else point
    for _ in range(1 if whole else 2 if point is not None else 8):
        problem, w = model.clean() if whole else model.local(at)
        for accuracy in (1e-11, 1e-8):
            try:
                problem.solve(cp.CLARABEL, tol_gap_abs=accuracy, tol_gap_rel=accuracy, tol_feas=accuracy)
                break
            except cp.SolverError:
                continue
        if w.value is None:
            break
        multipliers = [np.abs(constraint.dual_value).sum() for constraint in problem.constraints]
        points = [w.value] if whole else [at + length * (w.value - at) for length in (1, 0.3, 0.03)]
        status = problem.status if whole or np.abs(w.value - at).max() < 1e-3 else "moving"
        found, at = min(
            ((_measure(model, p, multipliers, status), p) for p in points), key=lambda pair: pair[0].objective
        )
        if not np.isfinite(found.objective):
            break
        if found.violation < 1e-6 and found.objective < best.objective:
            best = found
    planted = _measure(model, model.truth)
    return (
        planted
        if planted.violation == 0
        and planted.objective < best.objective
        and "zero optimum" in model.recipe.hard
        else best
    )
