"""The interior-point core against Clarabel, closed forms and the optimality conditions."""

import copy
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import scipy.sparse as sp
from programs import clarabel_value, interior, program, random_program, rescaled

from cvx_sa.arrays import dense
from cvx_sa.ipm import pivoting, screening, solver
from cvx_sa.ipm.program import Cones, Hinges, Status
from cvx_sa.ipm.solver import solve

KINDS = ["nonneg", "hinges", "soc", "psd", "exp", "power", "mixed"]
SEEDS = range(5)


@pytest.fixture(params=["dense", "sparse"])
def factorisation(request, monkeypatch):
    monkeypatch.setattr(solver, "_is_sparse", lambda program: request.param == "sparse")


@cache
def reference(kind, seed):
    return clarabel_value(random_program(kind, seed))


def pull(p, duals):
    """The constraints' and hinges' part of the Lagrangian: its gradient, and its value at x = 0."""
    gradient = duals.z @ p.G + duals.upper - duals.lower
    value = -duals.z @ p.h
    for multipliers, bounds in (duals.lower, p.lower), (-duals.upper, p.upper):
        value += multipliers[multipliers != 0] @ bounds[multipliers != 0]
    for block, z in zip(p.hinges, duals.hinges, strict=True):
        gradient[block.columns] += z @ block.matrix
        value += z @ block.offset
    return gradient, value


def assert_stationary(p, solution):
    """The multipliers make x a minimiser of the Lagrangian, whose value there is the objective."""
    x, duals = solution.x, solution.duals
    gradient, value = pull(p, duals)
    smooth, kinks = p.P @ x + p.q + gradient, p.l1 * np.abs(x - p.kink)
    assert np.all(np.abs(smooth) <= p.l1 + 1e-5)
    assert smooth * (p.kink - x) == pytest.approx(kinks, abs=1e-5)
    lagrangian = x @ p.P @ x / 2 + (p.q + gradient) @ x + value + p.constant + kinks.sum()
    assert lagrangian == pytest.approx(solution.objective, rel=1e-6, abs=1e-6)
    assert min(duals.lower.min(), duals.upper.min()) >= 0
    assert duals.z @ interior(p.cones, np.random.default_rng(0)) >= 0


@pytest.mark.parametrize("kind", KINDS)
def test_agrees_with_clarabel(kind, factorisation):
    for seed in SEEDS:
        p = random_program(kind, seed)
        solution = solve(p)
        assert solution.status is Status.OPTIMAL
        assert solution.objective == pytest.approx(reference(kind, seed), rel=1e-6, abs=1e-6)
        assert solution.dual_objective == pytest.approx(solution.objective, rel=1e-7)
        assert p.violation(solution.x) < 1e-7
        assert np.all((p.lower <= solution.x) & (solution.x <= p.upper))
        assert_stationary(p, solution)


@pytest.mark.parametrize("kind", KINDS)
def test_units_do_not_matter(kind, factorisation):
    for seed, cost in zip(SEEDS, [1e-12, 1e12, 1.0], strict=False):
        solution = solve(rescaled(random_program(kind, seed), seed, 6, cost))
        assert solution.status is Status.OPTIMAL
        assert solution.objective / cost == pytest.approx(reference(kind, seed), rel=1e-6, abs=1e-6)


def infeasible_program(kind, seed):
    p, rng = random_program(kind, seed), np.random.default_rng(seed)
    z = interior(p.cones, rng, dual=True)
    return replace(p, G=p.G - np.outer(z, z @ p.G) / (z @ z), h=p.h - z * (z @ p.h + 1) / (z @ z))


def unbounded_program(kind, seed):
    """One more unknown, which only loosens the constraints and the hinges, and earns a little."""
    p, rng = random_program(kind, seed), np.random.default_rng(seed)
    hinges = tuple(
        replace(
            h, matrix=np.c_[dense(h.matrix), -rng.random(len(h.offset))], columns=np.r_[h.columns, p.size]
        )
        for h in p.hinges
    )
    last = {"q": -0.1, "l1": 0, "kink": 0, "lower": -np.inf, "upper": np.inf}
    vectors = {name: np.r_[getattr(p, name), value] for name, value in last.items()}
    return replace(p, P=np.pad(p.P, (0, 1)), G=np.c_[p.G, -interior(p.cones, rng)], hinges=hinges, **vectors)


@pytest.mark.parametrize("kind", KINDS)
def test_certifies_infeasibility(kind, factorisation):
    for seed in range(3):
        p = infeasible_program(kind, seed)
        solution = solve(p)
        assert solution.status is Status.INFEASIBLE
        gradient, value = pull(p, solution.duals)
        assert np.abs(gradient).max() < 1e-7 * value


@pytest.mark.parametrize("kind", KINDS)
def test_finds_a_ray(kind, factorisation):
    for seed in range(3):
        p = unbounded_program(kind, seed)
        solution = solve(p)
        assert solution.status is Status.UNBOUNDED
        ray = solution.x
        assert np.abs(p.P @ ray).max() < 1e-7
        assert p.objective(1e6 * ray) < -5e5
        assert p.cones.excess(-p.G @ ray).max() < 1e-7


@pytest.mark.parametrize(
    ("p", "value"),
    [
        (program(0, constant=3.0), 3),
        (program(2), 0),
        (program(1, q=[1]), -np.inf),
        (program(2, P=[[1, 1], [1, 1]], q=[1, 1]), -0.5),
        (program(2, P=[[1, 1], [1, 1]], q=[1, 1.001]), -np.inf),
        (program(2, P=[[1, 0], [0, 0]], q=[1, 1e-9]), -np.inf),
        (program(2, q=[1, -1], l1=[2, 1], kink=[3, 4]), -1),
        (program(1, q=[1], l1=[0.999]), -np.inf),
        (program(1, lower=[1], upper=[0]), np.inf),
        (program(2, q=[1, 1], lower=[2, 0], upper=[2, 5]), 2),
        (program(2, q=[1, 1], G=[[1, 1], [2, 2]], h=[1, 2], cones=Cones(zero=2)), 1),
        (program(2, G=[[1, 1], [2, 2]], h=[1, 3], cones=Cones(zero=2)), np.inf),
        (program(1, G=[[0]], h=[-1], cones=Cones(nonneg=1)), np.inf),
        (program(1, q=[-1], G=[[1], [1]], h=[np.inf, 2], cones=Cones(nonneg=2)), -2),
        # No interior; infeasible by a hair; infeasible beside a huge row; infeasible but with a ray.
        (program(2, P=np.eye(2), G=[[1, 1], [-1, -1]], h=[2, -2], cones=Cones(nonneg=2)), 1),
        (program(1, q=[1], G=[[0], [1]], h=[0, 5], cones=Cones(soc=(2,))), 5),
        (program(2, q=[1, 1], G=[[1, 1], [-1, -1]], h=[1 - 1e-6, -1], cones=Cones(nonneg=2)), np.inf),
        (program(2, q=[1, 1], lower=[1e9, 1], G=[[0, 1]], h=[0.5], cones=Cones(nonneg=1)), np.inf),
        (program(2, q=[-1e3, 0], lower=[0, 1], G=[[0, 1]], h=[0.99], cones=Cones(nonneg=1)), np.inf),
        # An optimum far from the data's scale, and one far inside huge bounds.
        (program(1, q=[1], G=[[0], [0], [-1]], h=[25, 1, 0], cones=Cones(exp=1)), np.exp(25)),
        (
            program(
                2,
                q=[1, 0],
                upper=[1e12, 1e12],
                G=[[-1, 0], [0, -1], [0, 0]],
                h=[0, 3, 4],
                cones=Cones(soc=(3,)),
            ),
            4,
        ),
        (program(1, q=[-1], G=[[0], [-1]], h=[3, 0], cones=Cones(power=((1.0,),))), -3),
    ],
)
def test_closed_forms(p, value, factorisation):
    solution = solve(p)
    assert solution.status is {np.inf: Status.INFEASIBLE, -np.inf: Status.UNBOUNDED}.get(
        value, Status.OPTIMAL
    )
    assert solution.objective == pytest.approx(value, rel=1e-7, abs=1e-10)


def quantile_table(seed, rows=1500):
    """Indicators beside an intercept, a repeated column and an empty one, with tied responses."""
    rng = np.random.default_rng(seed)
    X = np.c_[np.ones(rows), np.eye(6)[rng.integers(6, size=rows)], rng.integers(4, size=(rows, 4))]
    X, weight = np.c_[X, X[:, -1], np.zeros(rows)], 10 ** rng.uniform(0, 3, rows) * (rng.random(rows) < 0.95)
    hinges = Hinges(X, np.arange(13), rng.poisson(2, rows) - 2.5 * X[:, 1], weight)
    return program(13, q=-0.3 * weight @ X, hinges=(hinges,))


def test_degenerate_hinges():
    p = quantile_table(0)
    solution = solve(rescaled(p, 0, 6))
    assert solution.status is Status.OPTIMAL
    assert solution.objective == pytest.approx(clarabel_value(p), rel=1e-7)
    assert solution.iterations <= 20


@pytest.mark.parametrize("role", ["objective", "sum in a constraint", "row constraints"])
@pytest.mark.parametrize("distance", [0, 0.02, 0.1, 1])
def test_screening_keeps_the_answer_and_the_duals(role, distance, monkeypatch):
    rng, n, rows = np.random.default_rng(0), 8, 1000
    X, offset, weight = rng.normal(size=(rows, n)), rng.normal(size=rows), np.full(rows, 1 / rows)
    fields = {"P": np.eye(n), "q": rng.normal(size=n)}
    hinges = Hinges(X, np.arange(n), offset, weight)
    if role == "sum in a constraint":
        hinges = replace(hinges, row=0)
        fields |= {"G": np.zeros((1, n)), "h": [hinges.total(np.zeros(n)) + 0.01], "cones": Cones(nonneg=1)}
    elif role == "row constraints":
        hinges = replace(hinges, offset=-np.abs(offset) - 1, weight=None)
    p = program(n, hinges=(hinges,), **fields)
    best, value = solve(p, 1e-10).x, clarabel_value(p)
    centre = best + distance * rng.normal(size=n)
    shifted = replace(hinges, offset=hinges.residuals(centre))
    step = replace(p, q=p.q + centre, constant=0.0, hinges=(shifted,), origin=centre)
    monkeypatch.setattr(pivoting, "_most_unknowns", lambda *_: 0)
    for name in "LEAST_WORK", "ROUGH_WORK":
        monkeypatch.setattr(screening, name, 0)
    assert screening.solve_screened(step, 1e-8, 1e-9, solve) is not None or distance > 0.02
    solution = solve(step, gap=1e-9)
    assert p.objective(centre + solution.x) == pytest.approx(value, rel=1e-7)
    assert step.violation(solution.x) < 1e-8
    assert_stationary(step, solution)


def test_absolute_gap():
    p = quantile_table(1)
    value, loose, tight = clarabel_value(p), solve(p, tol=1e-2, gap=1e3), solve(p, tol=1e-2, gap=1e-4)
    assert loose.status is tight.status is Status.OPTIMAL
    assert loose.iterations < tight.iterations
    for solution, gap in (loose, 1e3), (tight, 1e-4):
        assert abs(solution.objective - solution.dual_objective) <= gap
        assert solution.objective == pytest.approx(value, abs=gap, rel=1e-8)
    hopeless = solve(random_program("soc", 0), gap=1e-40)
    assert hopeless.status is Status.INACCURATE
    assert [hopeless.objective, hopeless.dual_objective] == pytest.approx([reference("soc", 0)] * 2, rel=1e-6)


def test_watch_stops_the_solve():
    gaps = []
    solution = solve(quantile_table(0), watch=lambda objective, gap, *_: gaps.append(gap) or len(gaps) == 4)
    assert (solution.status, solution.iterations) == (Status.LIMIT, 3)
    assert gaps[-1] < gaps[0]


def lasso(seed, n=40, **fields):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(2 * n, n)) + rng.normal(size=(2 * n, 1))
    return program(
        n, P=X.T @ X / n, q=rng.normal(size=n), l1=np.full(n, 0.5), kink=rng.normal(size=n) / 9, **fields
    )


@pytest.mark.parametrize(
    "fields", [{}, {"lower": [0] * 40, "G": [[1] * 40], "h": [1], "cones": Cones(zero=1)}]
)
def test_active_set_needs_no_interior_iterations(fields):
    p = lasso(0, **fields)
    cold = solve(p, watch=lambda *_: True)
    warm = solve(replace(p, q=p.q * (1 + 1e-6)), warm=cold, watch=lambda *_: True)
    assert cold.status is warm.status is Status.OPTIMAL
    assert cold.objective == pytest.approx(clarabel_value(p), rel=1e-7)
    assert warm.iterations == 1
    assert_stationary(p, cold)


def test_a_misleading_warm_start_does_no_harm():
    for seed in SEEDS:
        p = random_program("nonneg", seed)
        other = solve(replace(p, q=-p.q, P=np.eye(p.size)))
        assert solve(p, warm=other).objective == pytest.approx(reference("nonneg", seed), rel=1e-6, abs=1e-6)


def test_interior_answers_lie_exactly_on_kinks_and_bounds(factorisation):
    p = lasso(1, lower=[-0.1] * 40, G=[[1] * 40], h=[1], cones=Cones(zero=1))
    idle = Hinges(np.ones((1, 1)), np.arange(1), np.array([-100.0]), np.ones(1))
    exact, x = solve(p).x, solve(replace(p, hinges=(idle,))).x
    for marks in p.kink, p.lower:
        assert (x == marks).any()
        assert np.array_equal(x == marks, np.abs(exact - marks) < 1e-9)


def test_one_long_cone_and_many_short_ones():
    rng, n = np.random.default_rng(0), 20_000
    point = rng.normal(size=n)
    G = sp.vstack([sp.csr_array((1, n)), sp.eye_array(n)])
    ball = program(n, q=point, G=G, h=np.r_[1, np.zeros(n)], cones=Cones(soc=(n + 1,)))
    assert solve(ball).objective == pytest.approx(-np.linalg.norm(point), rel=1e-7)
    # Minimise Σ exp(x_i) − c_i x_i, with the unknowns (x_i, t_i).
    c = rng.uniform(0.1, 10, 1000)
    G, h = sp.kron(sp.eye_array(1000), [[-1, 0], [0, 0], [0, -1]]), np.tile([0.0, 1, 0], 1000)
    conjugate = program(2000, q=np.c_[-c, np.ones(1000)].ravel(), G=G, h=h, cones=Cones(exp=1000))
    assert solve(conjugate).objective == pytest.approx(c @ (1 - np.log(c)), rel=1e-7)


def test_refuses_what_cannot_fit():
    order = 2000
    n = order * (order + 1) // 2
    with pytest.raises(NotImplementedError, match="memory"):
        solve(program(n, G=-sp.eye_array(n), h=np.zeros(n), cones=Cones(psd=(order,))))


def test_refuses_nan():
    with pytest.raises(ValueError, match="NaN"):
        solve(program(2, P=np.eye(2), q=[1, np.nan]))


def test_leaves_the_program_unchanged(factorisation):
    p = random_program("mixed", 0)
    before = copy.deepcopy(p)
    solve(p)
    np.testing.assert_equal(vars(replace(p, hinges=())), vars(replace(before, hinges=())))
    for block, old in zip(p.hinges, before.hinges, strict=True):
        assert np.array_equal(dense(block.matrix), dense(old.matrix))


def test_violation_is_relative_to_each_constraint():
    p = program(2, G=[[1e9, 0], [0, 1e-9]], h=[1e9, 1e-9], cones=Cones(nonneg=2))
    assert p.violation(np.array([1.0, 1.0])) == 0
    assert p.violation(np.array([3.0, 1.0])) == pytest.approx(0.5, rel=1e-3)
    assert p.violation(np.array([1.0, 3.0])) == pytest.approx(0.5, rel=1e-3)
    for kind in KINDS:
        assert infeasible_program(kind, 0).violation(solve(random_program(kind, 0)).x) > 1e-4


@pytest.mark.parametrize("cones", [Cones(nonneg=2), Cones(zero=2), Cones(nonneg=2, soc=(1,))])
def test_rounding_from_a_shift_is_not_infeasibility(cones, factorisation):
    rows = len(cones.sizes())
    G, h = np.array([[1.0, 1], [-1, -1], [0, 0]])[:rows], np.array([-3e-16, 1e-16, 1e-16])[:rows]
    step = program(2, P=np.eye(2), q=[1, 0], G=G, h=h, cones=cones)
    solution = solve(replace(step, origin=np.ones(2)), gap=1e-9)
    assert solution.status is Status.OPTIMAL
    assert solution.objective == pytest.approx(-0.25, abs=1e-8)
    assert solve(replace(step, h=h * 1e12, origin=np.ones(2))).status is Status.INFEASIBLE


@pytest.mark.parametrize("tiny", [1e-8, 1e-16, 1e-30])
def test_a_tiny_bound_does_not_set_the_scale(tiny, factorisation):
    G = [[0, -1, 0], [0, 0, -1]]
    solution = solve(program(3, P=np.eye(3), q=[1, -1, 0], G=G, h=[tiny, 0], cones=Cones(soc=(2,))))
    assert solution.status is Status.OPTIMAL
    assert solution.objective == pytest.approx(-1, rel=1e-7)


@pytest.mark.parametrize("origin", [None, np.eye(5)[0]])
def test_hinges_tied_to_within_rounding(origin):
    rng = np.random.default_rng(0)
    offset = np.where(rng.random(300) < 0.7, -1e-16, rng.normal(size=300))
    hinges = Hinges(rng.normal(size=(300, 5)), np.arange(5), offset, np.full(300, 0.01))
    simplex = {"lower": [-1, 0, 0, 0, 0], "G": [[1] * 5], "h": [1e-16], "cones": Cones(zero=1)}
    p = program(5, q=3 * rng.normal(size=5), hinges=(hinges,), origin=origin, **simplex)
    solution = solve(p)
    assert solution.status is Status.OPTIMAL
    assert solution.objective == pytest.approx(clarabel_value(p), rel=1e-6)
