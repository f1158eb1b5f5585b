"""compare, and the two plots."""

import ctypes
import math
import os

import cvxpy as cp
import dask.array as da
import matplotlib.pyplot as plt
import numpy as np
import pytest
from cvxpy.reductions.solvers.conic_solvers.clarabel_conif import CLARABEL

import cvx_sa
from cvx_sa import SA_IPM, compare
from cvx_sa.compare import Comparison, Row
from cvx_sa.plots import plot_history
from cvx_sa.report import Record, Report

plt.switch_backend("agg")
RNG = np.random.default_rng(0)
X = RNG.standard_normal((2000, 4))
Y = X @ [1, -2, 3, 0] + RNG.standard_normal(2000)


def misbehaving(action):
    class Solver(CLARABEL):
        def name(self):
            return "MISBEHAVING"

        def solve_via_data(self, data, *args, **kwargs):
            action(data)
            return super().solve_via_data(data, *args, **kwargs)

    return Solver()


def fit(X=X):
    w = cp.Variable(4, nonneg=True)
    return cp.Problem(cp.Maximize(5 - cp.mean(cp.abs(X @ w - Y))), [cp.sum(w) <= 2])


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def test_rows_agree_and_the_problem_is_left_as_it_was():
    exact = fit().solve(solver=cp.CLARABEL)
    problem = fit(cvx_sa.data(da.from_array(X, chunks=(700, 4))))
    problem.solve(solver=cp.SCS, eps=1e-2)
    (w,), (limit,) = problem.variables(), problem.constraints

    def state():
        caches = problem._cache.key, list(problem._solver_cache)
        return problem.value, problem.status, problem.solver_stats, list(w.value), limit.dual_value, caches

    before = state()
    comparison = compare(problem, [SA_IPM, cp.CLARABEL, (SA_IPM, {"max_passes": 0.2})], time_limit=60)
    assert state() == before
    ours, theirs, brief = comparison.rows
    assert [row.solver for row in comparison.rows] == ["SA_IPM", "CLARABEL", "SA_IPM (max_passes=0.2)"]
    assert [row.status for row in comparison.rows] == ["optimal", "optimal", "user_limit"]
    assert [ours.objective, theirs.objective, comparison.best] == pytest.approx([exact] * 3, rel=1e-7)
    assert max(ours.violation, theirs.violation) < 1e-7
    assert brief.distance == comparison.best - brief.objective > 0
    curve = comparison.plot().axes[0].lines[0]
    assert len(curve.get_xdata()) == len(ours.report.history) and curve.get_xdata()[-1] == ours.seconds


def test_each_solve_is_cold():
    problem = fit()
    first, second = compare(problem, [SA_IPM, SA_IPM]).rows
    assert problem.status is None and problem.variables()[0].value is None
    problem.solve(solver=SA_IPM)
    (third,) = compare(problem, [SA_IPM]).rows
    assert first.report.samples == second.report.samples == third.report.samples


def test_solvers_that_hang_crash_or_fail_get_rows():
    # Through PyDLL, the call holds the interpreter's lock: no signal handler or thread of Python's can run.
    hanging = misbehaving(lambda _: ctypes.PyDLL(None).sleep(60))
    crashing = misbehaving(lambda _: os._exit(3))
    comparison = compare(fit(), [hanging, crashing, "<NONE>", (SA_IPM, {"tole": 1})], time_limit=0.5)
    assert [row.status for row in comparison.rows] == ["time_limit", "error", "error", "error"]
    for row, words in zip(comparison.rows, ["0.5 s", "code 3", "not installed", "'tol'"], strict=True):
        assert words in row.message and math.isnan(row.objective)
    assert len(comparison.plot().legends[0].texts) == 4


def test_an_infeasible_point_is_not_the_best():
    x = cp.Variable(2)
    problem = cp.Problem(cp.Minimize(x[0] + 2 * x[1]), [cp.sum(x) >= 1, x >= 0])
    lax = misbehaving(lambda data: data.update(b=data["b"] + 0.25))
    cheat, exact = compare(problem, [lax, SA_IPM]).rows
    assert [cheat.objective, cheat.violation, cheat.distance] == pytest.approx([0.5, 0.25, 0.5])
    assert exact.distance == 0


def test_exponential_cones_are_judged_exactly():
    w, u = cp.Variable(4), cp.Variable(len(X))
    problem = cp.Problem(cp.Minimize(cp.mean(u)), [cp.ExpCone(X @ w - Y, np.ones(len(X)), u)])
    assert compare(problem, [SA_IPM]).rows[0].violation < 1e-12
    t = cp.Variable()
    lax = misbehaving(lambda data: data.update(b=data["b"] + [0, 0, 0.25]))
    (row,) = compare(cp.Problem(cp.Minimize(t), [cp.ExpCone(-1, 1, t)]), [lax]).rows
    assert row.violation == pytest.approx(0.25)


@pytest.mark.parametrize("call", [compare, cvx_sa.explain, cvx_sa.oracles])
def test_an_expression_is_not_a_problem(call):
    with pytest.raises(TypeError, match="CVXPY problem, not Variable"):
        call(cp.Variable())


def test_an_infeasible_problem_has_no_numbers():
    x = cp.Variable()
    (row,) = compare(cp.Problem(cp.Minimize(x), [x >= 1, x <= 0]), [SA_IPM]).rows
    assert row.status == cp.INFEASIBLE and math.isnan(row.distance)


def test_points_on_a_stream_are_judged_on_the_same_fresh_rows():
    (y,) = cvx_sa.Stream(lambda rng, n: 3 + rng.standard_normal(n)).fields
    x = cp.Variable()
    loss = cvx_sa.expectation(cp.square(x - y))
    entries = [(SA_IPM, {"max_samples": 20}), (SA_IPM, {"max_samples": 20_000}), cp.CLARABEL]
    few, many, exact = compare(cp.Problem(cp.Minimize(loss)), entries).rows
    assert few.objective > many.objective == pytest.approx(1, abs=0.02)
    assert exact.status == "error" and "stream" in exact.message
    assert loss.value is None


@pytest.mark.parametrize(
    "arguments",
    [{"solvers": []}, {"solvers": SA_IPM}, {"solvers": [(SA_IPM, 1)]}, {"solvers": [3]}, {"time_limit": -1}],
)
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(ValueError, match="solver|time_limit"):
        compare(fit(), **arguments)


def test_text_stays_text():
    name = r"<b>_$\oops{$"
    rows = [Row(name, "optimal", 1.5, 2.0, 0.0, 0.0), Row("_B", "error", 0.25, message="x < y\n& z")]
    comparison = Comparison(rows, 2.0)
    assert str(comparison).splitlines() == [
        "solver        status   seconds  objective  violation  distance  message",
        name + "  optimal    1.500          2    0.0e+00   0.0e+00",
        "_B            error      0.250          -          -         -  x < y & z",
    ]
    page = comparison._repr_html_()
    assert "&lt;b&gt;" in page and "x &lt; y &amp; z" in page and "<b>" not in page
    figure = comparison.plot()
    figure.canvas.draw()
    assert [text.get_text() for text in figure.legends[0].texts] == [name, "_B: error"]


def test_the_history_plot_shows_what_is_finite():
    history = [
        Record(k, 0.1 * k, 4.0 - k, gap, 0.0, 0.0, 4**k, k) for k, gap in [(1, np.inf), (2, 0.1), (3, 1e-9)]
    ]
    error, size = Report(history=history).plot().axes
    curves = [line.get_ydata() for line in error.lines]
    np.testing.assert_array_equal(curves, [[np.nan, 0.1, 1e-9], [2, 1, np.nan]])
    assert list(size.lines[0].get_ydata()) == [4, 16, 64]
    plot_history([]).canvas.draw()
