"""The contract with CVXPY: registration, statuses, errors, and solving again."""

import copy
import pickle
import subprocess
import sys
import warnings

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp

import cvx_sa
from benchmarks.spelled import Table, build
from cvx_sa import SA_IPM
from cvx_sa.compiler import Compiler, misses
from cvx_sa.options import Options

pytestmark = pytest.mark.filterwarnings("ignore:.*not DPP")


def least_deviations(X, y):
    return cp.Problem(cp.Minimize(cp.norm1(X @ cp.Variable(X.shape[1]) - y)))


def test_it_is_installed_but_never_the_default():
    assert SA_IPM in cp.installed_solvers()
    problem = build("mean", Table(60, 2))
    problem.solve()
    assert problem.solver_stats.solver_name != SA_IPM
    problem.solve(solver_path=[("sa_ipm", {"seed": 1}), cp.CLARABEL])
    stats = problem.solver_stats
    assert stats.solver_name == SA_IPM
    assert stats.num_iters > 0 and stats.solve_time > 0 and stats.setup_time > 0
    assert isinstance(stats.extra_stats, cvx_sa.Report)


def test_skfolio_sees_it_when_imported_first():
    pytest.importorskip("skfolio")
    script = "from skfolio.optimization import MeanRisk; import cvx_sa, numpy as np;"
    script += "MeanRisk(solver='SA_IPM').fit(np.random.default_rng(0).normal(size=(60, 3)))"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_failure_names_its_likely_causes():
    with pytest.raises(cp.SolverError, match="may be unbounded"):
        cp.Problem(cp.Minimize(-cp.log(cp.Variable()))).solve(solver=SA_IPM)


def test_the_value_takes_no_pass_of_cvxpys(monkeypatch):
    problem = build("cvar", Table(100, 3))
    with monkeypatch.context() as patch:
        patch.setattr(cp.Minimize, "value", property(lambda _: pytest.fail("evaluated again")))
        value = problem.solve(solver=SA_IPM)
    assert value == pytest.approx(problem.objective.value, rel=1e-8)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ["cvar", "worst group", "maximised concave sum", "slack", "norm_inf"])
def test_a_stopped_solve_reports_the_objective_at_its_point(name):
    problem = build(name, Table(20_000, 3))
    value = problem.solve(solver=SA_IPM, callback=lambda record: True)
    assert problem.status == cp.USER_LIMIT
    assert value == pytest.approx(problem.objective.value, rel=1e-10)


def test_unsupported_problems_are_refused_with_the_reason():
    x = cp.Variable(2, integer=True)
    integer = cp.Problem(cp.Minimize(cp.sum_squares(x)))
    with pytest.raises(cp.SolverError, match="integer"):
        integer.solve(solver=SA_IPM)
    assert "integer" in cvx_sa.explain(integer)
    with pytest.raises(cp.DCPError):
        cp.Problem(cp.Minimize(cp.log(cp.Variable()))).solve(solver=SA_IPM)
    with pytest.raises(ValueError, match="'tol'"):
        build("mean", Table(60, 2)).solve(solver=SA_IPM, tolerance=1)


@pytest.mark.parametrize(("flaw", "word"), [(np.nan, "NaN"), (np.inf, "inf")])
def test_a_flaw_in_the_data_is_named(flaw, word):
    t = Table(200, 3)
    t.X[17, 2] = flaw
    for objective in [cp.norm1(t.r), cp.mean(t.z) + t.ridge]:
        with pytest.raises(ValueError, match=f"{word} at row 17, column 2 of the 200 x 3 matrix"):
            cp.Problem(cp.Minimize(objective)).solve(solver=SA_IPM)
    for constraint in [t.X[15:18] @ t.w == 1, t.w >= t.X[17], cp.exp(t.X[17] @ t.w) <= 1]:
        with pytest.raises(ValueError, match="NaN or Inf"):
            cp.Problem(cp.Minimize(t.ridge), [constraint]).solve(solver=SA_IPM)


@pytest.mark.parametrize("rows", [5, 200])
def test_infinite_limits_are_no_constraints(rows):
    t = Table(rows, 2)
    limits = np.where(np.arange(rows) % 2, np.inf, t.weights)
    constraints = [t.X @ t.w <= limits, t.w >= [-np.inf, -5]]
    value = cp.Problem(cp.Minimize(cp.sum_squares(t.w - 3)), constraints).solve(solver=SA_IPM)
    assert np.abs(constraints[0].dual_value[1::2]).max() < 1e-7
    finite = cp.Problem(cp.Minimize(cp.sum_squares(t.w - 3)), [t.X[::2] @ t.w <= limits[::2]])
    assert value == pytest.approx(finite.solve(solver=cp.CLARABEL), rel=1e-6, abs=1e-9)


def test_infeasible_rows_come_with_a_certificate():
    t = Table(300, 3)
    rows, bounds = t.X @ t.w <= t.y, t.w >= -10
    problem = cp.Problem(cp.Maximize(cp.sum(t.w)), [rows, bounds])
    assert problem.solve(solver=SA_IPM) == -np.inf
    assert problem.status == cp.INFEASIBLE and t.w.value is None
    weights, shortfall = rows.dual_value, -(rows.dual_value @ t.y + 10 * bounds.dual_value.sum())
    assert weights.min() >= 0 and shortfall > 0
    np.testing.assert_allclose(weights @ t.X, bounds.dual_value, atol=1e-7 * shortfall)


def test_crossed_bounds_come_with_a_certificate():
    x = cp.Variable()
    low, high = x >= 2, 3 * x <= 3
    assert cp.Problem(cp.Minimize(x), [low, high]).solve(solver=SA_IPM) == np.inf
    assert low.dual_value == pytest.approx(3 * high.dual_value) and low.dual_value > 0


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_unbounded_rows():
    t = Table(200, 3)
    problem = cp.Problem(cp.Minimize(cp.mean(t.u) - 5 * t.b), [t.u >= t.r, t.u >= 0])
    assert problem.solve(solver=SA_IPM) == -np.inf
    assert problem.status == cp.UNBOUNDED and t.u.value is None


@pytest.mark.parametrize("rows", [1, 2, 7])
@pytest.mark.parametrize("reduce", [cp.mean, lambda loss: np.ones(loss.size) @ loss])
def test_separable_data_is_not_plainly_optimal_however_few_its_rows(rows, reduce):
    t = Table(rows, 3)
    problem = cp.Problem(cp.Minimize(reduce(cp.logistic(-cp.multiply(np.sign(t.signal), t.X @ t.w)))))
    with pytest.warns(UserWarning):
        problem.solve(solver=SA_IPM)
    assert problem.status != cp.OPTIMAL


def test_a_problem_without_variables():
    assert cp.Problem(cp.Minimize(3), [cp.Constant(1) <= 2]).solve(solver=SA_IPM) == 3


def geometric():
    x = cp.Variable(2, pos=True)
    return cp.Problem(cp.Maximize(x[0] * x[1]), [x[0] + 2 * x[1] <= cp.Parameter(pos=True, value=4)])


def complex_valued():
    z, t = cp.Variable(3, complex=True), Table(40, 3)
    return cp.Problem(cp.Minimize(cp.sum_squares((t.X + 1j * t.R) @ z - t.y)), [cp.sum(z) == 1j])


def semidefinite_over_rows():
    S, t = cp.Variable((2, 2), PSD=True), Table(80, 4)
    return cp.Problem(cp.Minimize(cp.norm1(t.X @ cp.vec(S, order="F") - t.y)), [cp.trace(S) == 1])


def structured():
    D, S = cp.Variable((3, 3), diag=True), cp.Variable((3, 3), symmetric=True)
    target = np.arange(9.0).reshape(3, 3)
    return cp.Problem(
        cp.Minimize(cp.norm(D - target, "fro") + cp.norm1(S - target) + cp.sum_squares(S)), [D <= 5]
    )


def bounded():
    top = cp.Parameter(3, value=[0.1, 0.2, 3.0])
    x, y = cp.Variable(3, bounds=[-1, top]), cp.Variable((2, 2), nonpos=True)
    objective = cp.log_sum_exp(-x) + cp.sum_squares(x) / 9 + cp.sum_squares(y - np.array([[1, -2], [3, -4]]))
    return cp.Problem(cp.Minimize(objective))


def kinks_on_one_coordinate():
    x, target = cp.Variable(4), np.array([1.0, -2, 3, 0.5])
    penalties = cp.norm1(x - target) + 0.7 * cp.norm1(cp.multiply([0, 1, 2, 3], x) + 1) + cp.norm1(cp.diff(x))
    form = cp.quad_form(2 * x[::-1] - 1, np.eye(4) + 0.1)
    return cp.Problem(
        cp.Minimize(penalties + form / 9 + cp.cvar(x, 0.6)), [x <= 0.4, 2 * x <= 0.6, x[0] >= x[1] + 1]
    )


def matrix_products():
    t, V = Table(5, 3), cp.Variable((3, 4))
    image = t.X @ V @ sp.csr_array(t.X[:4])
    objective = cp.sum_squares(image - t.Y) + cp.sum(cp.maximum(V, 0.2)) + cp.norm_inf(cp.cumsum(V[0]))
    return cp.Problem(cp.Minimize(objective + cp.sum_squares(V)), [cp.sum(V, axis=0) == 1, V.T[1:] >= -0.1])


def inner_problem():
    x, y, s = cp.Variable(), cp.Variable(), cp.Variable(nonneg=True)
    inner = cp.transforms.partial_optimize.partial_optimize(
        cp.Problem(cp.Minimize(cp.abs(y - 3) + cp.abs(x - y))), [y]
    )
    return cp.Problem(cp.Minimize(inner + cp.exp(x) + cp.perspective(cp.exp(1 - x), s) - cp.log(s)))


def drawdown():
    t = Table(80, 3)
    chain = [t.u[1:] >= t.u[:-1] - t.R[1:] @ t.w, t.u >= 0]
    return cp.Problem(cp.Minimize(cp.sum_squares(t.u)), [*chain, *t.simplex])


def slack_that_is_not_pressed():
    t = Table(80, 3)
    return cp.Problem(cp.Minimize(cp.sum_squares(t.u - t.weights) + t.ridge), [t.u >= t.X @ t.w - t.y])


def slack_stopped_by_a_domain():
    t = Table(80, 3)
    return cp.Problem(cp.Minimize(cp.mean(t.u**3) + t.ridge), [t.u >= t.X @ t.w - t.y])


def long_cone():
    t = Table(1000, 3)
    return cp.Problem(cp.Minimize(t.b + cp.norm1(t.w)), [cp.SOC(t.b, t.X @ t.w - t.y)])


@pytest.mark.parametrize(
    "make",
    [
        geometric,
        complex_valued,
        semidefinite_over_rows,
        structured,
        bounded,
        kinks_on_one_coordinate,
        matrix_products,
        inner_problem,
        drawdown,
        slack_that_is_not_pressed,
        slack_stopped_by_a_domain,
        long_cone,
    ],
)
def test_any_convex_problem_agrees_with_clarabel(make):
    found = []
    for solver in (SA_IPM, cp.CLARABEL):
        problem = make()
        value = problem.solve(solver=solver, gp=make is geometric)
        leaves = [*problem.variables(), *(dual for c in problem.constraints for dual in c.dual_variables)]
        found.append(
            (
                value,
                [
                    sp.coo_array(np.atleast_2d(x.value) if not sp.issparse(x.value) else x.value).toarray()
                    for x in leaves
                ],
            )
        )
    assert found[0][0] == pytest.approx(found[1][0], rel=1e-6)
    for ours, theirs in zip(found[0][1], found[1][1], strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-3 * max(1, np.abs(theirs).max()))


def test_no_change_of_a_parameter_is_missed():
    t = Table(150, 3)
    X, y = cp.Parameter(t.X.shape, value=t.X), cp.Parameter(t.n, value=t.y)
    penalty, limit, width = (cp.Parameter(nonneg=True, value=1.0) for _ in range(3))
    objective = cp.sum(cp.huber(X @ t.w - y, width)) + penalty * cp.norm1(t.w) + cp.mean(X @ t.w)
    problem = cp.Problem(cp.Minimize(objective), [cp.sum(cp.exp(t.w)) <= 2 + limit])
    changes = [
        lambda: setattr(penalty, "value", 0.0),
        lambda: setattr(penalty, "value", 20.0),
        lambda: setattr(limit, "value", 0.2),
        lambda: setattr(width, "value", 0.3),
        lambda: setattr(y, "value", -t.y),
        lambda: y.value.__imul__(2),
        lambda: setattr(X, "value", t.X[::-1]),
        lambda: X.value.__iadd__(t.X),
    ]
    for change in changes:
        problem.solve(solver=SA_IPM)
        change()
        fresh = cp.Problem(problem.objective, problem.constraints)
        assert problem.solve(solver=SA_IPM) == pytest.approx(
            fresh.solve(solver=cp.CLARABEL, ignore_dpp=True), rel=1e-6
        )


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda problem: pickle.loads(pickle.dumps(problem))])
def test_a_solved_problem_can_be_copied(duplicate):
    problem = build("parameters", Table(60, 2))
    value = problem.solve(solver=SA_IPM)
    twin = duplicate(problem)
    twin.parameters()[0].value = 2 * problem.parameters()[0].value
    assert twin.solve(solver=SA_IPM) == pytest.approx(2 * value, rel=1e-7)


def test_shared_data_may_change_between_solves():
    t = Table(150, 3)
    problem = least_deviations(cvx_sa.data(t.X), cvx_sa.data(t.y))
    before = problem.solve(solver=SA_IPM)
    t.y *= 3
    assert problem.solve(solver=SA_IPM) == pytest.approx(3 * before, rel=1e-7)


def test_unchanged_terms_and_rows_keep_their_identity():
    t = Table(150, 3)
    y, penalty, weight = (
        cp.Parameter(t.n, value=t.y),
        cp.Parameter(nonneg=True, value=1),
        cp.Parameter(nonneg=True, value=1),
    )
    compiler = Compiler(cp.Problem(cp.Minimize(weight * cp.norm1(t.z - y) + penalty * cp.norm1(t.w))))
    (first,) = compiler.compile(Options()).model.terms
    penalty.value = 2
    assert compiler.compile(Options()).model.terms[0] is first
    weight.value = 2
    (heavier,) = compiler.compile(Options()).model.terms
    assert heavier is not first and heavier.rows is first.rows
    y.value = -t.y
    assert compiler.compile(Options()).model.terms[0].rows is not first.rows


def test_a_warm_start_begins_at_the_variables_values():
    t = Table(60, 3)
    t.w.value = np.array([1.0, 2, 3])
    compiler = Compiler(cp.Problem(cp.Minimize(cp.norm1(t.r))))
    assert compiler.compile(Options(), warm_start=True).model.start.tolist() == [1, 2, 3, 0]
    assert compiler.compile(Options()).model.start is None


@pytest.mark.parametrize(
    "name",
    [
        "log likelihood",
        "cross entropy",
        "pinball as pos and neg",
        "Poisson",
        "multinomial, one-hot",
        "split residual",
    ],
)
def test_the_functions_of_one_score_are_one_term_on_one_matrix(name):
    t = Table(60, 4)
    model = Compiler(build(name, t)).compile(Options()).model
    (term,) = model.terms
    assert [array.shape for array in term.rows.arrays.values()].count(t.X.shape) == 1
    assert not model.small.q.any()


def test_penalties_and_bounds_stay_per_coordinate_without_a_scan_of_the_signs():
    t = Table(60, 3)
    X = cp.Constant(t.X)
    loss = cp.sum(cp.logistic(-cp.multiply(t.signs, X @ t.w)) + cp.norm1(t.w - 2) / 60)
    small = (
        Compiler(cp.Problem(cp.Minimize(loss + cp.sum_squares(t.w)), [2 * t.w <= 1]))
        .compile(Options())
        .model.small
    )
    assert small.size == 3 and not len(small.h) and X._nonneg is None
    assert (small.l1 == 1).all() and (small.kink == 2).all() and (small.upper == 0.5).all()
    assert (2 * np.eye(3) == small.P).all()


def test_a_sparse_program_belongs_in_the_small_part():
    x, A = cp.Variable(20_000), sp.eye_array(20_000) - sp.eye_array(20_000, k=1)
    compiled = Compiler(cp.Problem(cp.Minimize(cp.norm1(A @ x)), [A.T @ x <= 1])).compile(Options())
    assert not compiled.model.terms and not compiled.misses


def test_explain_tells_what_is_sampled_and_what_is_exact():
    text = cvx_sa.explain(build("scaled slack with a cost", Table(2000, 5)))
    for line in ["Hinge loss, in the objective: 2,000 rows, 6 columns", "with 2,000 entries", "1 equation"]:
        assert line in text
    assert "Not sampled" not in text and repr(text) == text


def without_a_rule(rows):
    t = Table(rows, 2)
    return cp.Problem(cp.Minimize(cp.cvar(cp.square(t.r), 0.9) + cp.norm1(cp.cumsum(t.z)) / rows))


def test_a_large_part_without_a_rule_solves_with_one_warning(monkeypatch):
    monkeypatch.setattr(misses, "LARGE", 200)
    problem = without_a_rule(200)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        value = problem.solve(solver=SA_IPM)
    assert len(caught) == 1 and "200 rows cannot be sampled" in str(caught[0].message)
    assert value == pytest.approx(problem.solve(solver=cp.CLARABEL), rel=1e-6)
    text = cvx_sa.explain(problem)
    assert "Square loss of each row" in text and "To be faster" in text and "cumsum ties the rows" in text


def test_a_part_that_cannot_fit_in_memory_is_refused_before_trying(monkeypatch):
    monkeypatch.setattr(misses, "physical_memory", lambda: 8e9)
    X = cvx_sa.data(np.broadcast_to(np.arange(100.0), (10**6, 100)))
    problem = cp.Problem(cp.Minimize(cp.cvar(cp.exp(X @ cp.Variable(100)), 0.9)))
    with pytest.raises(cp.SolverError, match="cannot be sampled.*GB"):
        problem.solve(solver=SA_IPM)
