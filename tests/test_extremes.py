"""Solutions far from the data's scale, cones with entries of many sizes, and rows on a domain's edge."""

from dataclasses import replace

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp
from programs import program

from benchmarks.random_models import RandomModel, draw_recipe, judge
from benchmarks.realistic_models import realistic_model
from cvx_sa import SA_IPM
from cvx_sa.algorithms.stored import edges
from cvx_sa.ipm.misses import loses_constraints
from cvx_sa.ipm.program import Cones, Status
from cvx_sa.ipm.solver import solve

x, y, chain, S = cp.Variable(), cp.Variable(), cp.Variable(20), cp.Variable((2, 2), PSD=True)

FAR = {
    "chain": (cp.Minimize(chain[-1]), [chain[0] >= 1, chain[1:] >= 10 * chain[:-1]], 1e19),
    "chain of limits": (cp.Maximize(chain[-1]), [chain[0] <= 1, chain[1:] <= 10 * chain[:-1]], 1e19),
    "chain of equations": (
        cp.Minimize(cp.sum_squares(chain)),
        [chain[0] == 1, chain[1:] == 10 * chain[:-1]],
        1e40 / 99,
    ),
    "exp": (cp.Minimize(cp.exp(x)), [x >= 100], np.exp(100)),
    "log": (cp.Minimize(x), [cp.log(x) >= 40], np.exp(40)),
    "entropy": (cp.Maximize(x), [cp.entr(x) + 30 * x >= 0], np.exp(30)),
    "square": (cp.Minimize(y), [cp.square(x) <= y, x >= 1e8], 1e16),
    "root": (cp.Maximize(1e8 * cp.sqrt(x) - x), [], 2.5e15),
    "reciprocal": (cp.Minimize(x), [cp.inv_pos(x) <= 1e-9], 1e9),
    "power": (cp.Minimize(cp.power(x, 5, approx=False)), [x >= 1e5], 1e25),
    "matrix": (cp.Minimize(S[0, 0]), [S[0, 1] == 1, S[1, 1] <= 1e-13], 1e13),
    "big and small": (cp.Minimize(x + y), [x + y >= 1e18, y <= 1, y >= 0.5], 1e18),
    "thin wedge": (cp.Minimize(x), [y >= x + 1, y <= (1 + 2.0**-35) * x], 2.0**35),
    "beside a near unknown": (cp.Maximize(y), [cp.inv_pos(x) <= 1e-12, y <= 5], 5),
}


@pytest.mark.parametrize("name", FAR)
def test_a_far_solution_is_found(name):
    objective, constraints, value = FAR[name]
    problem = cp.Problem(objective, constraints)
    assert problem.solve(solver=SA_IPM) == pytest.approx(value, rel=1e-6)
    assert problem.status == cp.OPTIMAL


def test_a_far_solution_has_its_duals():
    floor = cp.log(x) >= 40
    cp.Problem(cp.Minimize(x), [floor]).solve(solver=SA_IPM)
    assert floor.dual_value == pytest.approx(np.exp(40), rel=1e-4)


@pytest.mark.parametrize(
    "constraints",
    [
        [cp.inv_pos(x) <= y, y <= 0],
        [cp.norm(cp.hstack([x, 1])) <= x - 1e-3],
        [x - y >= 1e-6, x - y <= 0, y >= 1],
        [cp.log(x) >= 40, x <= 1e16],
    ],
)
def test_what_only_seems_feasible_from_afar_is_infeasible(constraints):
    assert cp.Problem(cp.Minimize(x), constraints).solve(solver=SA_IPM) == np.inf


def test_a_point_does_not_drift_out_along_a_face_of_optima():
    assert not judge(RandomModel(draw_recipe(79490)), SA_IPM).fault


def test_a_start_far_off_centre_is_no_stall():
    """Its slight kinks start with far less complementarity than the row constraints beside them."""
    assert judge(RandomModel(draw_recipe(60330)), SA_IPM).solved


def test_pivots_do_not_drift_along_redundant_columns_that_cost_nothing():
    assert judge(RandomModel(draw_recipe(1000579)), SA_IPM).solved


BIG = 1e12


@pytest.mark.parametrize("store", [np.asarray, sp.csr_array])
@pytest.mark.parametrize(
    ("cones", "slopes", "h"),
    [
        (Cones(soc=(3,)), [0, 0, 2 * BIG**0.5], [BIG + 1, BIG - 1, 0]),
        (Cones(exp=1), [1, 0, 0], [np.log(BIG) - 1, 1, BIG]),
        (Cones(power=((0.5, 0.5),)), [0, 0, BIG**0.5], [BIG, 1, 0]),
        (Cones(psd=(2,)), [0, (2 * BIG) ** 0.5, 0], [BIG, 0, 1]),
    ],
)
def test_a_large_entry_hides_no_violation_of_its_cone(cones, slopes, h, store):
    """Each cone says x <= 1."""
    p = program(1, G=-np.c_[slopes], h=h, cones=cones)
    p = replace(p, G=store(p.G))
    assert p.violation(np.array([0.99])) == 0
    assert p.violation(np.array([1.0])) < 1e-12
    assert 0.03 < p.violation(np.array([1.2])) < 0.2


def table(rows=200):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, 3))
    return X, X @ [3, 4, 5] + rng.normal(size=rows), cp.Variable(3)


@pytest.mark.parametrize("loss", [cp.square, cp.abs])
@pytest.mark.parametrize(
    "at_most_one",
    [
        lambda t: cp.bmat([[BIG, BIG**0.5 * t], [BIG**0.5 * t, 1]]) >> 0,
        lambda t: cp.inv_pos(1e9 * (2 - t)) <= 1e-9,
    ],
    ids=["matrix", "reciprocal"],
)
def test_a_fit_keeps_to_a_lopsided_cone(at_most_one, loss):
    X, b, w = table()
    fit = cp.Minimize(cp.mean(loss(X @ w - b)))
    expected = cp.Problem(fit, [w[0] <= 1]).solve(solver=cp.CLARABEL)
    assert cp.Problem(fit, [at_most_one(w[0])]).solve(solver=SA_IPM) == pytest.approx(expected, rel=1e-6)


def beside_a_fit(name, rows, share):
    """A fit plus `share` times the far objective at a size of 1, and the optimum."""
    (X, b, w), (objective, constraints, value) = table(rows), FAR[name]
    share *= 1 if isinstance(objective, cp.Minimize) else -1
    problem = cp.Problem(cp.Minimize(cp.sum_squares(X @ w - b) + share / value * objective.expr), constraints)
    return problem, np.linalg.lstsq(X, b)[1][0] + share


@pytest.mark.parametrize(
    ("name", "rows", "share"),
    [(name, 10, 1) for name in FAR if name != "thin wedge"]
    + [(name, 200, 0) for name in ("chain", "chain of equations", "reciprocal", "log")]
    + [
        (name, 200, 1)
        for name in ("chain", "chain of limits", "exp", "log", "root", "big and small", "square")
    ],
)
def test_a_far_part_and_a_fit_do_not_hide_one_another(name, rows, share):
    problem, expected = beside_a_fit(name, rows, share)
    assert problem.solve(solver=SA_IPM) == pytest.approx(expected, rel=1e-7)
    assert problem.status == cp.OPTIMAL
    for each in problem.constraints:
        assert np.all(np.abs(each.residual) <= 1e-6 * np.abs(each.args[0].value))


@pytest.mark.parametrize("rows", [20, 2000])
@pytest.mark.parametrize("dust", [-1e-13, 1e-17])
def test_limits_that_carry_the_noise_of_another_solve(dust, rows):
    X, _, w = table(rows)
    risk, rules = cp.Minimize(cp.cvar(X @ w, 0.9)), [w >= 0, cp.sum(w) == 1]
    expected = cp.Problem(risk, [*rules, w[0] + w[1] <= 0]).solve(solver=cp.CLARABEL)
    problem = cp.Problem(risk, [*rules, w[0] + w[1] <= dust])
    assert problem.solve(solver=SA_IPM) == pytest.approx(expected, rel=1e-7)
    assert problem.status == cp.OPTIMAL


def test_a_large_violation_is_not_taken_for_dust():
    budget = program(2, G=np.ones((1, 2)), h=np.ones(1), cones=Cones(nonneg=1))
    assert loses_constraints(budget, np.array([1.0, 0.5]), 1e-8)
    assert not loses_constraints(replace(budget, h=np.zeros(1)), np.array([1e-12, 1e-13]), 1e-8)


def test_a_faint_row_that_no_unknown_can_mend_is_infeasible():
    w = cp.Variable(3)
    problem = cp.Problem(cp.Minimize(cp.norm(w - 1)), [np.array([[1, 1, 1], [0, 0, 0]]) @ w <= [1, -1e-13]])
    assert problem.solve(solver=SA_IPM) == np.inf


def test_a_step_from_within_rounding_of_a_cones_apex():
    h = np.array([2.17550763e-21, 5.08992574e-21, 2.17555933e-21])
    G, q = -np.diag([1, 2**0.5, 1]), [0.27, -0.8, 0.27]
    step = program(3, P=np.diag([0.0, 2, 0]), q=q, G=G, h=h, cones=Cones(psd=(2,)), origin=h / [1, 2**0.5, 1])
    solution = solve(step, 1e-9, 1e-10)
    assert solution.status is Status.OPTIMAL
    assert solution.objective == pytest.approx(-(0.13**2), rel=1e-7)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", ["log", "sqrt", "power"])
def test_cvxpy_can_evaluate_a_solution_on_the_edge_of_a_domain(name, seed):
    rng, w = np.random.default_rng(seed), cp.Variable(6)
    z, weights = 1 + rng.normal(size=(300, 6)) @ w, np.arange(300) % 3 == 0
    losses = {
        "log": -weights.astype(float) @ cp.log(z),
        "sqrt": -(weights * 1.0) @ cp.sqrt(z),
        "power": cp.sum(z**1.5),
    }
    problem = cp.Problem(cp.Minimize(losses[name] + 100 * cp.sum(w)))
    value = problem.solve(solver=SA_IPM)
    assert 0 < z.value.min() < 1e-8
    assert problem.objective.value == pytest.approx(value, rel=1e-10)
    with np.errstate(invalid="ignore"):
        problem.solve(solver=cp.CLARABEL)
    assert value == pytest.approx(problem.solution.opt_val, rel=1e-6)


def test_a_point_that_is_moved_off_an_edge_is_measured_again(monkeypatch):
    w = cp.Variable(6)
    z = 1 + np.random.default_rng(0).normal(size=(300, 6)) @ w
    problem = cp.Problem(cp.Minimize(cp.sum(z**1.5) + 100 * cp.sum(w)))
    least = problem.solve(solver=SA_IPM)
    monkeypatch.setattr(edges, "MARGIN", 1e-7)
    with pytest.warns(UserWarning, match="edge|inaccurate"):
        moved = problem.solve(solver=SA_IPM, tol=1e-10)
    assert problem.status == cp.OPTIMAL_INACCURATE
    assert moved == pytest.approx(problem.objective.value, rel=1e-13)
    assert problem.solver_stats.extra_stats.gap == pytest.approx(moved - least, rel=0.1)


@pytest.mark.parametrize("seed", [2, 11, 54])
def test_a_logarithm_in_a_limit_with_heavy_tails(seed):
    """The limit has room for one row on the edge, and no price while no row is near it."""
    recipe = replace(draw_recipe(seed), loss="log", role="limit", rows=3001, hard=("heavy tails",))
    assert judge(RandomModel(recipe), SA_IPM).solved


@pytest.mark.parametrize("cash", [0, 1e-4])
def test_entropic_value_at_risk_can_end_all_in_cash(cash):
    returns = 0.01 * np.random.default_rng(0).standard_t(5, size=(400, 5))
    returns[:, 0] = cash
    w, level, scale, bounds = cp.Variable(5), cp.Variable(), cp.Variable(nonneg=True), cp.Variable(400)
    cone = cp.ExpCone(-returns @ w - level, scale * np.ones(400), bounds)
    constraints = [cp.sum(w) == 1, w >= 0, cone, cp.sum(bounds) <= scale]
    problem = cp.Problem(cp.Minimize(level - scale * np.log(0.05 * 400)), constraints)
    assert problem.solve(solver=SA_IPM) == pytest.approx(-cash, abs=1e-13)
    assert problem.status == cp.OPTIMAL
    assert problem.value + cash <= 1.1 * problem.solver_stats.extra_stats.gap
    problem.solve(solver=SA_IPM)
    assert problem.status == cp.OPTIMAL


@pytest.mark.parametrize("wealth", [1e-4, 1e6, 1e10])
def test_entropic_value_at_risk_follows_the_unit_of_wealth(wealth):
    returns = 0.01 * np.random.default_rng(0).standard_t(5, size=(400, 6))

    def least_risk(wealth, solver):
        w, level, scale, bounds = cp.Variable(6), cp.Variable(), cp.Variable(nonneg=True), cp.Variable(400)
        cone = cp.ExpCone(-returns @ w - level, scale * np.ones(400), bounds)
        constraints = [cp.sum(w) == wealth, w >= 0, cone, cp.sum(bounds) <= scale]
        return cp.Problem(cp.Minimize(level - scale * np.log(0.05 * 400)), constraints).solve(solver=solver)

    assert least_risk(wealth, SA_IPM) == pytest.approx(wealth * least_risk(1, cp.CLARABEL), rel=1e-5)


@pytest.mark.parametrize("rows", [10, 200])
def test_a_wedge_that_opens_in_the_fourteenth_digit_is_not_infeasible(rows):
    rng, w = np.random.default_rng(0), cp.Variable(3)
    X, target = rng.normal(size=(rows, 3)), rng.normal(size=rows)
    wedge = [y >= x + 1, y <= (1 + 2.0**-43) * x]
    problem = cp.Problem(cp.Minimize(cp.sum_squares(X @ w - target) + 2.0**-43 * x), wedge)
    assert problem.solve(solver=SA_IPM) == pytest.approx(np.linalg.lstsq(X, target)[1][0] + 1, rel=1e-3)


@pytest.mark.parametrize("seed", [64, 78])
def test_the_largest_residual_of_an_exact_fit_is_not_unbounded(seed):
    """A ray can be huge along redundant columns, and must not hide there what it does to the rows."""
    rng, w = np.random.default_rng(seed), cp.Variable(19)
    rows, units = rng.integers(0, 15, 60), 10.0 ** rng.integers(-6, 7, 19)
    X, target = (rng.normal(size=(15, 19)) + 1e5 * np.eye(19)[1]) * units, rng.normal(size=15)
    worst = cp.max(cp.abs(X[rows] @ w + cp.Variable() - target[rows]))
    assert cp.Problem(cp.Minimize(worst), [units @ w == 1]).solve(solver=SA_IPM) == pytest.approx(0, abs=1e-8)


@pytest.mark.parametrize("seed", [2, 5])
def test_a_minimax_fit_that_starts_at_the_tip_of_a_norm(seed):
    rng, offsets = np.random.default_rng(seed), np.r_[2.0**9, 2.0**20, np.zeros(10)]
    X, units = np.round(rng.normal(size=(4000, 12)), 3), 2.0 ** rng.integers(-10, 30, 12)
    target, dummies = X @ rng.normal(size=12) / 2 + rng.standard_t(4, 4000), np.eye(4)[np.arange(4000) % 4]

    def least(X, units):
        w = cp.Variable(16)
        worst, u = cp.max(cp.abs(np.c_[X, dummies] @ w + cp.Variable() - target)), cp.multiply(units, w[:12])
        return cp.Problem(cp.Minimize(worst + 0.03 * cp.norm(u)), [cp.sum(u) == 1]).solve(solver=SA_IPM)

    assert least((X + offsets) * units, units) == pytest.approx(least(X, 1))


def test_a_logarithm_that_a_row_in_small_units_stops_is_not_unbounded():
    a, x = np.random.default_rng(0).uniform(0.1, 1, 200), cp.Variable()
    rows = np.append(-a, 1e-12) * x <= np.append(np.ones(200), 1e-6)
    problem = cp.Problem(cp.Maximize(cp.mean(cp.log(1 + a * x))), [rows])
    assert problem.solve(solver=SA_IPM) == pytest.approx(np.log1p(1e6 * a).mean(), rel=1e-7)


def test_a_logarithm_whose_limit_has_huge_terms_that_cancel_is_not_unbounded():
    A, w, c = np.random.default_rng(0).random((200, 2)) + 0.1, cp.Variable(2, nonneg=True), cp.Variable(2)
    limits = [cp.sum(w) + c[0] - c[1] <= 1e4, c[0] >= c[1], c[1] >= 1e18]
    with pytest.raises(cp.SolverError, match="stopped making progress"):
        cp.Problem(cp.Maximize(cp.mean(cp.log(1 + A @ w))), limits).solve(solver=SA_IPM)


def test_a_pair_of_inequalities_that_makes_an_equation_needs_no_interior():
    """An outlier makes the limit huge, so the optimum comes from a retry."""
    model, w = RandomModel(draw_recipe(1800121)), cp.Variable(16)
    residuals = cp.multiply(np.sqrt(model.weights / model.limit), model.X @ w - model.y)
    plain = cp.Problem(
        cp.Minimize(cp.sum_squares(w + model.truth) + model.strength * cp.sum_squares(w)),
        [cp.norm(residuals) <= 1, model.A[0] @ w == 0.1, w[0] == 0],
    )
    expected = plain.solve(cp.CLARABEL, tol_gap_abs=1e-11, tol_gap_rel=1e-11, tol_feas=1e-11)
    problem, _ = model.posed()
    assert problem.solve(solver=SA_IPM) == pytest.approx(expected, rel=2e-8) and problem.status == cp.OPTIMAL


def test_a_step_that_has_lost_costs_gives_way_to_an_inaccurate_retry():
    """Otherwise the steps promise nothing while far from the optimum, and many are wasted."""
    problem = realistic_model(1800325)[0]
    problem.solve(solver=SA_IPM)
    assert problem.status == cp.OPTIMAL and problem.solver_stats.num_iters <= 12


def test_a_certificate_is_refined_until_a_thin_margin_shows():
    verdict = judge(RandomModel(draw_recipe(1901082)), SA_IPM)
    assert verdict.status == cp.INFEASIBLE and verdict.solved
