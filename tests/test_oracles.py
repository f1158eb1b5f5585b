import cvxpy as cp
import numpy as np
import pytest

import cvx_sa
from benchmarks.spelled import SPELLINGS, Table, build

STEP = 1e-6


def set_values(problem, x):
    for variable in problem.variables():
        variable.save_value(x[: variable.size].reshape(variable.shape, order="F"))
        x = x[variable.size :]


def differences(function, x, directions):
    return np.array([(function(x + STEP * d) - function(x - STEP * d)) / (2 * STEP) for d in directions]).T


def assert_unbiased(draw, truth, draws=300):
    samples = np.array([draw() for _ in range(draws)])
    error = samples.std(axis=0) / np.sqrt(draws)
    assert error.max() > 0, "nothing was sampled"
    assert np.all(np.abs(samples.mean(axis=0) - truth) <= 4.5 * error + 1e-10)


@pytest.mark.parametrize("name", [name for name in SPELLINGS if "loop of" not in name or "losses" in name])
def test_values_agree_with_cvxpy_and_derivatives_with_finite_differences(name):
    table = Table(40, 3)
    problem = build(name, table)
    oracles = cvx_sa.oracles(problem)
    x, directions = table.rng.uniform(0.1, 0.4, oracles.size), table.rng.normal(size=(2, oracles.size))
    set_values(problem, x)
    sign = -1 if isinstance(problem.objective, cp.Maximize) else 1
    if name == "power with a domain":  # CVXPY's value is that of the polynomial
        table.b.value += 10
        x[-1] += 10
    assert oracles.objective(x) == pytest.approx(sign * problem.objective.value, rel=1e-10)
    for values, derivative in [
        (oracles.objective, oracles.gradient),
        (oracles.constraints, oracles.jacobian),
        (oracles.equalities, oracles.equality_jacobian),
    ]:
        np.testing.assert_allclose(
            derivative(x) @ directions.T, differences(values, x, directions), 1e-5, 1e-6
        )


@pytest.mark.parametrize(
    "name",
    [
        "weights @ loss",
        "pinball as maximum",
        "row mask",
        "multinomial, indexed",
        "norm",
        "var",
        "cvar",
        "log_sum_exp over rows",
        "worst group",
        "robust hinge",
    ],
)
def test_sample_gradient_is_unbiased(name):
    table = Table(100, 3)
    oracles = cvx_sa.oracles(build(name, table))
    x = table.rng.normal(size=oracles.size)
    assert_unbiased(lambda: oracles.sample_gradient(x, table.rng, 8), oracles.gradient(x), draws=150)


def test_sample_constraints_is_unbiased():
    table = Table(100, 3)
    oracles = cvx_sa.oracles(build("Neyman-Pearson", table))
    x = table.rng.normal(size=oracles.size)
    assert_unbiased(lambda: oracles.sample_constraints(x, table.rng, 5), oracles.constraints(x))


def test_constraints_come_in_order_and_then_the_attributes():
    W, t = cp.Variable((2, 2)), cp.Variable(nonneg=True)
    problem = cp.Problem(cp.Maximize(cp.sum(W) - t), [W <= 1, cp.trace(W) == t, t >= 3])
    oracles, x = cvx_sa.oracles(problem), np.array([1.0, 2, 3, 4, 7])
    assert oracles.objective(x) == -3
    assert oracles.constraints(x).tolist() == [0, 1, 2, 3, -4, -7]
    assert oracles.equalities(x).tolist() == [-2]


@pytest.mark.parametrize(
    ("cone", "inside", "outside"),
    [
        (lambda v: cp.SOC(v[0], v[1:]), [2, 1, 1], [1, 1, 1]),
        (lambda v: cp.ExpCone(v[0], v[1], v[2]), [1, 1, 3], [1, 1, 2]),
        (lambda v: cp.PowCone3D(v[0], v[1], v[2], 0.3), [1, 2, -1.5], [1, 2, 1.7]),
        (lambda v: cp.PowConeND(v[:2], v[2], np.array([0.3, 0.7])), [1, 2, -1.5], [1, 2, 1.7]),
        (lambda v: cp.bmat([[v[0], v[1]], [v[1], v[2]]]) >> 0, [2, 1, 1], [1, 2, 1.5]),
    ],
)
def test_a_cone_is_a_function_that_is_at_most_zero_on_it(cone, inside, outside):
    oracles = cvx_sa.oracles(cp.Problem(cp.Minimize(0), [cone(cp.Variable(3))]))
    assert oracles.constraints(inside) < 0 < oracles.constraints(outside)
    x = np.array(outside, dtype=float)
    np.testing.assert_allclose(oracles.jacobian(x), differences(oracles.constraints, x, np.eye(3)), atol=1e-6)


def test_a_stream_has_only_the_noisy_oracles():
    (X,) = cvx_sa.Stream(lambda rng, n: rng.normal(size=(n, 2))).fields
    w, x, rng = cp.Variable(2), np.array([1.0, -2.0]), np.random.default_rng(0)
    risk = cvx_sa.expectation(cp.square(X @ w))
    oracles = cvx_sa.oracles(cp.Problem(cp.Minimize(risk + cp.sum(w)), [risk <= 1]))
    assert_unbiased(lambda: oracles.sample_gradient(x, rng, 10), 2 * x + 1)
    assert_unbiased(lambda: oracles.sample_constraints(x, rng, 10), [4.0])
    with pytest.raises(NotImplementedError, match="only the noisy oracles"):
        oracles.gradient(x)


def test_a_noisy_term_is_sampled_through_its_simulator():
    w, x, rng = cp.Variable(2), np.array([1.0, -2.0]), np.random.default_rng(0)
    term = cvx_sa.noisy(3 * w, lambda u, rng: 2 * u + rng.normal(size=2))
    oracles = cvx_sa.oracles(cp.Problem(cp.Minimize(term)))
    assert_unbiased(lambda: oracles.sample_gradient(x, rng, 2), 18 * x)


def test_oracles_follow_the_parameters():
    w, scale = cp.Variable(), cp.Parameter(nonneg=True, value=1.0)
    oracles = cvx_sa.oracles(cp.Problem(cp.Minimize(scale * cp.sum(cp.abs(w - np.arange(4))))))
    assert oracles.objective([0]) == 6
    scale.value = 2.0
    assert oracles.objective([0]) == 12


def test_bad_arguments_are_named():
    w = cp.Variable(2)
    oracles = cvx_sa.oracles(cp.Problem(cp.Minimize(cp.norm1(w))))
    with pytest.raises(ValueError, match=r"shape \(2,\)"):
        oracles.gradient(np.zeros(3))
    with pytest.raises(ValueError, match="sample size"):
        oracles.sample_gradient(np.zeros(2), np.random.default_rng(0), 0)
    with pytest.raises(cp.DCPError):
        cvx_sa.oracles(cp.Problem(cp.Maximize(cp.norm1(w))))
