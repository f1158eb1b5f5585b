"""Noisy terms, the published step and its rivals, and the smooth absolute value."""

import cvxpy as cp
import numpy as np
import pytest

import cvx_sa
from cvx_sa import SA_IPM, noisy, smooth_abs

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # a budget ends nearly every solve

RIVALS = ["projected-gradient", "subgradient", "smoothed", "augmented-lagrangian"]
METHODS = ["robbins-monro", *RIVALS]
CENTRE = np.array([1.0, -1.0, 2.0, 0.5])
RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 5)) + RNG.normal(size=(60, 1))
Y = X @ [0, 2, 0, -1, 3] + RNG.normal(size=60)


def noisy_quadratic(x, queries=None, noise=1.0):
    def gradient(value, rng):
        if queries is not None:
            queries.append(value)
        return value - CENTRE + noise * rng.normal(size=4)

    return noisy(x, gradient, lambda value: np.sum((value - CENTRE) ** 2) / 2)


def exact(objective, constraints, x):
    problem = cp.Problem(cp.Minimize(objective), constraints)
    problem.solve(solver=cp.CLARABEL)
    best, x.value = x.value, None
    return best, problem.value


def lasso(penalty=0.5):
    w = cp.Variable(5)
    return cp.sum_squares(Y - X @ w) / 120 + penalty * cp.norm1(w), w


def test_noisy_quadratic_under_bounds_a_ball_and_an_equality():
    x, queries = cp.Variable(4), []
    constraints = [x >= 0, x <= 0.8, cp.norm(x) <= 0.85, cp.sum(x) == 1.2]
    best, value = exact(cp.sum_squares(x - CENTRE) / 2, constraints, x)
    duals = [constraint.dual_value for constraint in constraints]
    problem = cp.Problem(cp.Minimize(noisy_quadratic(x, queries)), constraints)
    problem.solve(solver=SA_IPM, max_samples=20_000)
    report, queries = problem.solver_stats.extra_stats, np.array(queries)
    assert np.linalg.norm(x.value - best) < 0.03
    assert problem.value == pytest.approx(value, abs=2e-3)
    assert (problem.status, report.gap, report.samples, len(queries)) == (
        "user_limit",
        np.inf,
        20_000,
        20_000,
    )
    assert queries.min() > 0 and queries.max() < 0.8 and np.linalg.norm(queries, axis=1).max() < 0.85
    np.testing.assert_allclose(queries.sum(axis=1), 1.2, atol=1e-8)
    for constraint, dual in zip(constraints, duals, strict=True):
        np.testing.assert_allclose(constraint.dual_value, dual, atol=0.1)


# Each is a constraint f(x) <= 0 that is active at the minimum.
CONES = {
    "linear": lambda x: cp.norm1(x) - 1.5,
    "second-order": lambda x: cp.sum_squares(x) - 1,
    "exponential": lambda x: cp.log_sum_exp(x) - 1.5,
    "entropy": lambda x: 0.5 - cp.sum(cp.entr(x)),
    "power": lambda x: cp.pnorm(x, 3, approx=False) - 1,
    "n-d power": lambda x: 1 - cp.geo_mean(x, approx=False),
    "semidefinite": lambda x: cp.sigma_max(cp.reshape(x, (2, 2), order="F")) - 1,
}


@pytest.mark.parametrize("step", [None, lambda k: 5 / (5 + k)], ids=["untuned", "published"])
@pytest.mark.parametrize("cone", CONES)
def test_the_simulator_stays_strictly_inside_every_cone(cone, step):
    x, queries = cp.Variable(4), []
    excess = CONES[cone](x)
    best, _ = exact(cp.sum_squares(x - CENTRE) / 2, [excess <= 0], x)
    problem = cp.Problem(cp.Minimize(noisy_quadratic(x, queries, noise=0.1)), [excess <= 0])
    problem.solve(solver=SA_IPM, max_samples=120, step=step)
    assert np.linalg.norm(x.value - best) < (0.3 if step else 0.05)
    for x.value in queries:
        assert excess.value < 0


@pytest.mark.parametrize(
    "gradient, best, units",
    [
        (lambda x, rng: x - 1e3 * CENTRE + rng.normal(size=4), 1e3 * CENTRE, 1),
        (lambda x, rng: np.logspace(0, 3, 4) * (x - CENTRE) + rng.normal(size=4), CENTRE, 1),
        (lambda x, rng: 1e-12 * (x / 1e4 - CENTRE + rng.normal(size=4)), 1e4 * CENTRE, 1e4),
        (lambda x, rng: (x > rng.exponential(100, 4)) - 0.8, 100 * np.log(5), 200),
    ],
    ids=["far", "ill-conditioned", "rescaled", "newsvendor"],
)
def test_no_tuning_is_needed(gradient, best, units):
    x = cp.Variable(4)
    cp.Problem(cp.Minimize(noisy(x, gradient))).solve(solver=SA_IPM, max_samples=3000)
    assert np.abs(x.value - best).max() < 4 * units / np.sqrt(3000)


def test_many_unknowns_on_the_simplex():
    x, best, queries = cp.Variable(500, nonneg=True), (np.arange(500) < 5) / 5, []

    def gradient(value, rng):
        queries.append(value)
        return value - 5 * best + 0.1 * rng.normal(size=500)

    cp.Problem(cp.Minimize(noisy(x, gradient)), [cp.sum(x) == 1]).solve(solver=SA_IPM, max_samples=200)
    np.testing.assert_allclose(x.value, best, atol=0.03)
    np.testing.assert_allclose(np.sum(queries, axis=1), 1, atol=1e-8)
    assert np.min(queries) > 0


def test_noisy_composes_with_affine_maps_exact_terms_and_rows():
    W, target = cp.Variable((2, 3)), np.arange(6.0).reshape(2, 3)
    rest = cp.norm1(W) + cp.mean(cp.abs(X[:, :3] @ W[0] - Y))
    best, value = exact(3 * cp.sum_squares(2 * W + 1 - target) / 2 + rest, [W[1, 1] == 1], W)
    term = noisy(2 * W + 1, lambda u, rng: u - target, lambda u: np.sum((u - target) ** 2) / 2)
    problem = cp.Problem(cp.Maximize(-3 * term - rest), [W[1, 1] == 1])
    problem.solve(solver=SA_IPM, max_samples=10_000)
    np.testing.assert_allclose(W.value, best, atol=0.01)
    assert problem.value == pytest.approx(-value, rel=1e-3)


def test_the_seed_decides_the_answer_and_the_callback_stops_it():
    x = cp.Variable(4)
    problem = cp.Problem(cp.Minimize(noisy_quadratic(x)))

    def run(seed):
        problem.solve(
            solver=SA_IPM, seed=seed, warm_start=False, callback=lambda record: record.iteration == 30
        )
        assert problem.solver_stats.extra_stats.samples == 30
        return tuple(x.value)

    assert run(1) == run(1) != run(2)


def test_bad_noisy_models_are_refused():
    x = cp.Variable(4)

    def solve(term, constraints=(), **options):
        problem = cp.Problem(cp.Minimize(term), list(constraints))
        problem.solve(solver=SA_IPM, max_samples=5, **options)
        return problem.status

    assert solve(noisy_quadratic(x), [x >= 1, cp.norm(x) <= 1]) == "infeasible"
    with pytest.raises(cp.SolverError, match="no room"):
        solve(noisy_quadratic(x), [cp.sum(x) >= 1, cp.sum(x) <= 1])
    with pytest.raises(ValueError, match=r"shape \(3,\)"):
        solve(noisy(x, lambda value, rng: value[:3]))
    with pytest.raises(ValueError, match="NaN"):
        solve(noisy(x, lambda value, rng: value * np.nan))
    with pytest.raises(ValueError, match=r"step\(1\) is -1"):
        solve(noisy_quadratic(x), step=lambda k: -1)
    with pytest.raises(cp.DCPError):
        solve(-noisy_quadratic(x))
    (draws,) = cvx_sa.Stream(lambda rng, n: rng.normal(size=(n, 4))).fields
    with pytest.raises(cp.SolverError, match="known exactly"):
        solve(noisy_quadratic(x), [cvx_sa.expectation(cp.square(draws @ x)) <= 1])


def test_what_was_learnt_outlives_a_failing_simulator():
    x, calls = cp.Variable(4), iter(range(100))

    def gradient(value, rng):
        return value - CENTRE + 0 / (99 - next(calls))

    with pytest.raises(ZeroDivisionError) as caught:
        cp.Problem(cp.Minimize(noisy(x, gradient))).solve(solver=SA_IPM)
    np.testing.assert_allclose(caught.value.values[x], CENTRE, atol=1e-2)


def published(method, rows, penalty, step):
    """The papers' formulas, on β₊ and β₋."""
    signs, halves, z = np.array([[1.0], [-1.0]]), np.ones((2, 5)), np.ones((2, 5))
    beta, multipliers = np.zeros(5), np.zeros((2, 5))
    for k, (a, b) in enumerate(rows, start=1):
        pull, cap = a * (b - a @ beta), step(k)
        if method in ("subgradient", "smoothed"):
            beta = beta + cap * (
                pull - penalty * (np.sign(beta) if method == "subgradient" else np.tanh(50 * beta))
            )
            continue
        if method == "robbins-monro":
            mu = max(0.5 * np.mean(z * halves), 1e-9)
            change = (signs * pull - penalty + mu / halves) / (1 + z / halves)
            dz = mu / halves - z - change * z / halves
            length = min(cap, 0.995 / max(np.max(-change / halves), np.max(-dz / z), 1e-300))
            halves, z = halves + length * change, z + length * dz
        elif method == "projected-gradient":
            halves = np.maximum(halves + cap * (signs * pull - penalty), 0)
        else:
            multipliers = np.maximum(multipliers - 50 * cap**0.1 * halves, 0)
            halves = halves + cap * (signs * pull - penalty + multipliers)
        beta = halves[0] - halves[1]
    return (
        beta if method in ("subgradient", "smoothed") else np.maximum(halves[0], 0) - np.maximum(halves[1], 0)
    )


@pytest.mark.parametrize("method, k0", [("robbins-monro", 0), *((method, 40) for method in METHODS)])
def test_with_a_step_each_method_is_the_published_one(method, k0):
    A, b = cvx_sa.Stream([(X, Y)]).fields
    w = cp.Variable(5, value=np.full(5, 7.0))
    problem = cp.Problem(cp.Minimize(cvx_sa.expectation(cp.square(b - A @ w)) / 2 + 1.25 * cp.norm1(w)))
    problem.solve(solver=SA_IPM, algorithm=method, step=lambda k: 1 / (k0 + k))
    expected = published(method, zip(X, Y, strict=True), 1.25, lambda k: 1 / (k0 + k))
    np.testing.assert_allclose(w.value, expected, rtol=1e-8, atol=1e-10)


@pytest.mark.parametrize("rows", [1, 3, 60])
def test_stored_rows_are_drawn_without_replacement(rows):
    """With steps of 1/k, one pass over (y − w)² / 2 is the running mean."""
    w = cp.Variable()
    problem = cp.Problem(cp.Minimize(cp.sum_squares(Y[:rows] - w) / (2 * rows)))
    problem.solve(solver=SA_IPM, algorithm="robbins-monro", step=lambda k: 1 / k, max_passes=1)
    assert w.value == pytest.approx(Y[:rows].mean(), abs=1e-12)
    assert problem.solver_stats.extra_stats.passes == 1


@pytest.mark.parametrize("method", METHODS)
def test_without_a_step_each_method_nears_the_lasso(method):
    objective, w = lasso()
    _, value = exact(objective, [w <= 2.5], w)
    problem = cp.Problem(cp.Minimize(objective), [w <= 2.5])
    problem.solve(solver=SA_IPM, algorithm=method, max_passes=400)
    assert problem.value == pytest.approx(objective.value) == pytest.approx(value, rel=2e-3)
    assert w.value.max() <= 2.5


def test_the_untuned_delta_rule_gives_exact_zeros():
    objective, w = lasso(1.0)
    best, _ = exact(objective, [], w)
    cp.Problem(cp.Minimize(objective)).solve(solver=SA_IPM, algorithm="robbins-monro", max_passes=200)
    assert (w.value == 0).any()
    np.testing.assert_array_equal(w.value == 0, np.abs(best) < 1e-6)


@pytest.mark.parametrize("method", ["robbins-monro", "projected-gradient", "augmented-lagrangian"])
def test_on_a_bounded_set_the_gap_is_a_bound(method):
    w = cp.Variable(5)
    objective, constraints = cp.mean(cp.logistic(X @ w - Y)), [cp.norm(w) <= 1, cp.sum(w) == 0]
    _, value = exact(objective, constraints, w)
    problem = cp.Problem(cp.Minimize(objective), constraints)
    problem.solve(solver=SA_IPM, algorithm=method, max_passes=150, tol=0.05)
    gap = problem.solver_stats.extra_stats.gap
    assert -1e-7 < problem.value - value <= gap + 1e-7 and gap <= 0.05 * problem.value
    assert problem.status == "optimal"
    assert max(constraint.violation() for constraint in constraints) < 1e-8


def test_divergence_is_reported():
    problem = cp.Problem(cp.Minimize(lasso()[0]))
    problem.solve(solver=SA_IPM, algorithm="subgradient", step=lambda k: 100.0)
    assert problem.status == "user_limit" and "diverged" in problem.solver_stats.extra_stats.message


def test_smooth_abs_keeps_its_bound_without_overflow():
    x = np.array([-1e3, -1, -1e-6, 0, 1e-7, 1e-5, 1, 1e3])
    with np.errstate(over="raise"):
        excess = smooth_abs(x, 1e6).value - np.abs(x)
    assert np.all(excess >= 0) and excess.max() == excess[3] == pytest.approx(2 * np.log(2) / 1e6, rel=1e-12)
    variable = cp.Variable(value=0.3)
    assert smooth_abs(variable, 4).grad[variable] == pytest.approx(np.tanh(0.6))
    with pytest.raises(ValueError, match="alpha"):
        smooth_abs(variable, 0)


def test_smoothed_solutions_approach_the_lasso():
    objective, w = lasso(1.0)
    best, value = exact(objective, [], w)
    errors = []
    for alpha in 1, 1e2, 1e4, 1e6:
        problem = cp.Problem(cp.Minimize(cp.sum_squares(Y - X @ w) / 120 + cp.sum(smooth_abs(w, alpha))))
        problem.solve(solver=SA_IPM)
        assert problem.status == "optimal"
        assert -1e-6 < problem.value - value < 5 * 2 * np.log(2) / alpha + 1e-6
        errors.append(np.abs(w.value - best).max())
    assert errors == sorted(errors, reverse=True) and errors[-1] < 1e-4


def test_a_normal_end_says_what_it_means():
    x = cp.Variable()
    problem = cp.Problem(cp.Minimize(cvx_sa.noisy(x, lambda x, rng: x - 1 + rng.normal())))
    with pytest.warns(UserWarning, match="usual 2,000 steps.*estimate"):
        problem.solve(solver=SA_IPM)
    assert problem.status == "user_limit" and x.value == pytest.approx(1, abs=0.05)
