"""Models at the edge of a compiler rule, where applying it carelessly would give a wrong answer."""

import cvxpy as cp
import numpy as np
import pytest

from benchmarks.random_models import RandomModel, draw_recipe, judge
from cvx_sa import SA_IPM
from cvx_sa.compiler import compile_problem
from cvx_sa.ipm import path
from cvx_sa.ipm.active_set import ActiveSet

pytestmark = pytest.mark.filterwarnings("ignore:.*not DPP", "ignore:invalid value")

ROWS = 120
rng = np.random.default_rng(1)
X = rng.normal(size=(ROWS, 3))
y = X @ [2.0, -1.0, 1.0] + rng.normal(size=ROWS)
w, u, v = cp.Variable(3), cp.Variable(ROWS), cp.Variable(ROWS)
r, z, ridge = X @ w - y, X @ w + 1, cp.sum_squares(w)


def assert_agrees(objective, constraints=()):
    problem = cp.Problem(cp.Minimize(objective), list(constraints))
    value = problem.solve(solver=SA_IPM)
    assert problem.status == cp.OPTIMAL
    assert value == pytest.approx(problem.solve(solver=cp.CLARABEL, ignore_dpp=True), rel=1e-6)
    return problem


DROPPED = {
    "mask": lambda: -cp.sum(cp.sqrt(z)[y > 0]),
    "slice": lambda: cp.sum(cp.power(z, 3)[:40]),
    "loop": lambda: -sum(map(cp.sqrt(z).__getitem__, range(40))),
}


@pytest.mark.parametrize("name", DROPPED)
def test_rows_that_are_dropped_keep_their_domain(name):
    assert_agrees(DROPPED[name]() + cp.sum_squares(r))


@pytest.mark.parametrize("nothing", [0 * cp.sum(cp.log(z)), np.zeros(ROWS) @ cp.log(z)])
def test_a_factor_of_zero_keeps_the_domain(nothing):
    value = cp.Problem(cp.Minimize(cp.sum_squares(r) - nothing)).solve(solver=SA_IPM)
    assert value == pytest.approx(cp.Problem(cp.Minimize(cp.sum_squares(r)), [z >= 0]).solve(cp.CLARABEL))


def test_a_loop_tells_parameters_of_one_name_apart():
    thresholds = [cp.Parameter(nonneg=True, name="M", value=0.1 * k + 0.1) for k in range(20)]
    assert_agrees(sum(cp.huber(X[k] @ w - y[k], M) for k, M in enumerate(thresholds)))


def test_a_loop_tells_long_masks_apart():
    groups, x = np.pad(np.arange(1000) % 20, 5, constant_values=-1), cp.Variable(1010)
    assert_agrees(sum(cp.square(cp.sum(x[groups == k]) - k) for k in range(20)) + cp.sum_squares(x))


def test_a_threshold_applied_to_data_may_change():
    M = cp.Parameter(nonneg=True)
    problem = cp.Problem(cp.Minimize(cp.sum(cp.multiply(cp.huber(y, M), X @ w)) + ridge))
    for M.value in 1.0, 0.1:
        assert problem.solve(solver=SA_IPM) == pytest.approx(-np.sum((cp.huber(y, M).value @ X) ** 2) / 4)


def test_an_exponent_may_be_a_parameter():
    x = cp.Variable(pos=True)
    problem = cp.Problem(cp.Minimize(x ** cp.Parameter(value=3.0)), [x >= 2])
    assert problem.solve(solver=SA_IPM, gp=True) == pytest.approx(8)


@pytest.mark.parametrize(
    "constraints",
    [
        [u >= r - cp.mean(u), u >= 0, v == 0],
        [u == r - cp.mean(u), v >= cp.abs(u)],
        [u >= r + 0.1 * cp.mean(v), v >= -r + 0.1 * cp.mean(u), u >= 0, v >= 0],
    ],
)
def test_a_slack_may_appear_in_its_own_bound(constraints):
    assert_agrees(cp.sum(u) + cp.sum(v) + ridge, constraints)


@pytest.mark.parametrize(
    "worst",
    [
        cp.max(cp.square(r)),
        cp.max(cp.huber(r)),
        cp.max(cp.square(cp.minimum(r, 0))),
        cp.max(cp.logistic(r)),
        cp.max(cp.inv_pos(z)) + cp.sum_squares(r),
        -cp.min(cp.log(z)) + cp.sum_squares(r),
    ],
)
def test_the_worst_row_of_a_smooth_loss_is_sampled(worst):
    assert compile_problem(assert_agrees(worst + ridge)).model.small.size < 20


def test_the_worst_row_of_a_cube_keeps_the_domain():
    assert_agrees(cp.max(cp.power(z, 3)) + cp.sum_squares(r))


@pytest.mark.parametrize(
    "squared",
    [
        cp.square,
        cp.sum_squares,
        lambda total: cp.huber(total, 1e12),
        lambda total: cp.power(total, 2, approx=False),
    ],
)
def test_a_bound_on_the_square_of_a_large_sum(squared):
    total, limit = cp.norm1(2000 * r), 2000 * 1.5 * ROWS
    direct = cp.Problem(cp.Minimize(ridge), [cp.norm1(r) <= 1.5 * ROWS])
    problem = cp.Problem(cp.Minimize(ridge), [squared(total) <= limit**2])
    assert problem.solve(solver=SA_IPM) == pytest.approx(direct.solve(solver=cp.CLARABEL), rel=1e-6)
    assert problem.status == cp.OPTIMAL
    dual = 2 * limit * 2000 * problem.constraints[0].dual_value
    assert dual == pytest.approx(direct.constraints[0].dual_value, rel=1e-3)


def test_exact_zeros_do_not_cost_the_optimum_beside_a_huge_row():
    assert judge(RandomModel(draw_recipe(3445)), SA_IPM).solved


@pytest.mark.parametrize("p", [2, 4.0, 6])
def test_an_exact_even_power_has_no_domain(p):
    size = cp.power(cp.abs(z), p)
    value = cp.Problem(cp.Minimize(cp.mean(cp.power(z, p, approx=False)) + 9 * cp.sum_squares(r))).solve(
        SA_IPM
    )
    assert value == pytest.approx(
        cp.Problem(cp.Minimize(cp.mean(size) + 9 * cp.sum_squares(r))).solve(SA_IPM)
    )
    assert z.value.min() < 0


def test_a_power_of_a_long_sum():
    scores = np.tile(X, (100, 1)) @ w - np.tile(y, 100)
    problem = cp.Problem(cp.Minimize(ridge), [cp.power(cp.norm1(scores), 3) <= (150.0 * ROWS) ** 3])
    direct = cp.Problem(cp.Minimize(ridge), [cp.norm1(r) <= 1.5 * ROWS])
    assert problem.solve(solver=SA_IPM) == pytest.approx(direct.solve(solver=cp.CLARABEL), rel=1e-6)


def test_a_cone_model_ends_at_a_point_that_is_already_optimal():
    t = cp.Variable()
    assert_agrees(cp.quad_over_lin(cp.pos(r), cp.sqrt(t)) + t + ridge)


def test_a_logarithm_of_a_large_sum():
    limit = 1e5 * 1.5 * ROWS
    problem = cp.Problem(cp.Minimize(ridge), [cp.log(2 * limit - cp.norm1(1e5 * r)) >= np.log(limit)])
    direct = cp.Problem(cp.Minimize(ridge), [cp.norm1(r) <= 1.5 * ROWS])
    assert problem.solve(solver=SA_IPM) == pytest.approx(direct.solve(solver=cp.CLARABEL), rel=1e-6)
    dual = problem.constraints[0].dual_value * 1e5 / limit
    assert dual == pytest.approx(direct.constraints[0].dual_value, rel=1e-3)


def test_many_violated_rows_are_not_factored_as_one_face(monkeypatch):
    orders, factor = [], ActiveSet._factor
    monkeypatch.setattr(ActiveSet, "_factor", lambda *own: orders.append(own[2].sum()) or factor(*own))
    tensor, W = np.random.default_rng(0).normal(size=(400, 2, 3)), cp.Variable((2, 3))
    value = cp.Problem(cp.Minimize(cp.sum(cp.max(tensor - W, axis=0)) + cp.sum_squares(W))).solve(SA_IPM)
    assert value == pytest.approx(tensor.max(axis=0).sum() - 6 / 4)
    assert max(orders) < 400


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("role", ["limit", "penalty"])
def test_risk_constrained_kelly_is_sampled_wherever_its_risk_stands(role):
    def posed(rows):
        returns = np.exp(0.05 + 0.2 * np.random.default_rng(0).normal(size=(rows, 4)))
        returns[:, 0] = 1
        bets = cp.Variable(4, nonneg=True)
        growth = cp.log(returns @ bets)
        risk = cp.log_sum_exp(-12 * growth) - np.log(rows)
        limits = [risk / 12 <= 0] if role == "limit" else []
        objective = cp.Maximize(cp.mean(growth) - (0 if limits else 0.1 * risk))
        return cp.Problem(objective, [cp.sum(bets) == 1, *limits])

    assert posed(300).solve(solver=SA_IPM) == pytest.approx(posed(300).solve(solver=cp.CLARABEL), rel=1e-6)
    large = posed(10_000)
    large.solve(solver=SA_IPM)
    assert large.status == cp.OPTIMAL
    assert large.value == pytest.approx(large.objective.value, rel=1e-8)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("with_rows", [False, True])
def test_out_of_time_only_a_projection_runs(with_rows, monkeypatch):
    X, w, steps = np.random.default_rng(0).normal(size=(200, 4)), cp.Variable(4), []
    advance = path.advance
    monkeypatch.setattr(path, "advance", lambda kkt, point: steps.append(point) or advance(kkt, point))
    limit = cp.cvar(cp.square(X @ w - 1), 0.9) <= 1.5
    problem = cp.Problem(cp.Minimize(cp.mean(cp.abs(X @ w - 1)) if with_rows else cp.sum(w)), [limit])
    problem.solve(solver=SA_IPM, time_limit=1e-9)
    assert problem.status == cp.USER_LIMIT and limit.violation() <= 1e-8
    assert not any(point.form.program.q.any() for point in steps)
