"""Options, budgets, clean points, warm starts and threads, on stored rows."""

from concurrent.futures import ThreadPoolExecutor

import cvxpy as cp
import numpy as np
import pytest
from threadpoolctl import threadpool_info

from benchmarks.families import make
from cvx_sa import SA_IPM

pytestmark = pytest.mark.filterwarnings("ignore:A budget", "ignore:Solution may be inaccurate")
FAMILIES = ["lasso", "l1-logistic", "quantile", "kelly", "cvar-qp", "neyman-pearson", "multinomial"]


def solved(name, rows=100_000, features=8, **options):
    instance = make(name, rows=rows, features=features)
    problem, w = instance.problem()
    problem.solve(solver=SA_IPM, **options)
    return instance, problem, w.value, problem.solver_stats.extra_stats


@pytest.mark.parametrize("name", FAMILIES)
def test_a_seed_gives_the_same_bits_on_one_thread_and_two(name):
    (_, one, first, _), (_, two, second, _) = (solved(name, seed=3, threads=threads) for threads in (1, 2))
    assert one.value == two.value
    assert np.array_equal(first, second)


BUDGETS = [
    *({"max_passes": passes} for passes in (0, 0.1, 1.5, 2.5)),
    {"max_samples": 5000},
    {"time_limit": 0},
    *({"callback": lambda record, last=last: record.iteration == last} for last in (1, 4)),
]


@pytest.mark.parametrize("name", ["kelly", "cvar"])
def test_a_stopped_solve_gives_a_feasible_point_and_an_honest_gap(name):
    best = solved(name)[1].value
    for budget in BUDGETS:
        instance, problem, w, report = solved(name, **budget)
        assert problem.status == cp.USER_LIMIT or report.gap <= 1e-8 * abs(best), budget
        assert instance.violation(w) < 1e-8
        assert problem.value == pytest.approx(instance.objective(w), rel=1e-8)
        assert problem.value - best <= report.gap + 1e-12
        assert report.passes <= budget.get("max_passes", np.inf)
        assert report.samples <= budget.get("max_samples", np.inf)


def test_a_fraction_of_a_pass_gets_most_of_the_way():
    instance, problem, _, _ = solved("l1-logistic", max_passes=0.3)
    best, start = solved("l1-logistic")[1].value, instance.objective(np.zeros(8))
    assert problem.value - best < 0.02 * (start - best)


@pytest.mark.parametrize("name", ["l1-logistic", "quantile", "lasso"])
def test_no_tolerance_runs_to_a_budget(name):
    _, problem, _, _ = solved(name, rows=20_000, tol=0, max_passes=12)
    assert problem.status == cp.USER_LIMIT
    assert problem.value == pytest.approx(solved(name, rows=20_000)[1].value, rel=1e-8)


def test_a_looser_tolerance_takes_fewer_passes_and_still_holds():
    (_, loose, _, quick), (_, tight, _, slow) = (
        solved("logistic", features=40, tol=1e-3),
        solved("logistic", features=40),
    )
    assert quick.passes < slow.passes
    assert loose.value - tight.value <= quick.gap <= 1e-3 * loose.value


def test_each_iteration_is_recorded_printed_and_passed_to_the_callback(capsys):
    seen = []
    _, problem, _, report = solved("quantile", verbose=True, callback=seen.append)
    assert seen == report.history and len(seen) == problem.solver_stats.num_iters
    assert seen[0].sample_size < seen[-1].sample_size == 100_000
    assert report.samples == pytest.approx(100_000 * report.passes)
    assert f"{seen[-1].objective:.8e}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"max_pases": 1}, "'max_passes'"),
        ({"algorithm": "robins"}, "robbins-monro"),
        ({"tol": -1}, "at least 0"),
        ({"threads": 0}, "positive"),
    ],
)
def test_a_bad_option_is_explained(options, words):
    with pytest.raises(ValueError, match=words):
        solved("lasso", rows=100, **options)


@pytest.mark.parametrize("loss", [cp.square, cp.abs, cp.huber])
def test_zeros_and_bounds_are_exact(loss):
    rng = np.random.default_rng(0)
    X, w = rng.normal(size=(30_000, 6)), cp.Variable(6)
    y = X @ [2, -2, 0.4, 0, 0, 0] + rng.normal(size=30_000)
    cp.Problem(cp.Minimize(cp.mean(loss(X @ w - y)) + 0.05 * cp.norm1(w)), [w <= 0.7, w >= -1.1]).solve(
        solver=SA_IPM
    )
    assert w.value[[0, 1, 3, 4, 5]].tolist() == [0.7, -1.1, 0, 0, 0]


@pytest.mark.parametrize("name", ["lasso", "l1-logistic", "svm"])
def test_a_warm_path_agrees_with_cold_solves_in_fewer_passes(name):
    instance = make(name, rows=60_000, features=10)
    instance.penalty = penalty = cp.Parameter(nonneg=True)
    (warm, _), passes = instance.problem(), np.zeros(2)
    for penalty.value in np.geomspace(0.05, 0.01, 8):
        cold, _ = instance.problem()
        assert warm.solve(solver=SA_IPM) == pytest.approx(cold.solve(solver=SA_IPM), rel=2e-8)
        passes += [problem.solver_stats.extra_stats.passes for problem in (warm, cold)]
    assert passes[0] < passes[1]


def test_solves_on_several_threads_disturb_nothing():
    alone = [solved(name, rows=40_000)[2] for name in FAMILIES]
    problems = [make(name, rows=40_000, features=8).problem() for name in FAMILIES]
    np.random.seed(5)
    before = threadpool_info()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda pair: pair[0].solve(solver=SA_IPM), problems))
        assert threadpool_info() == before
    assert np.random.random() == np.random.RandomState(5).random()
    assert all(np.array_equal(w.value, expected) for (_, w), expected in zip(problems, alone, strict=True))


def test_a_callback_stops_steps_that_take_no_pass():
    X, w, seen = np.random.default_rng(0).normal(size=(200, 3)), cp.Variable(3), []
    problem = cp.Problem(cp.Minimize(cp.sum_squares(X @ w - 1)))
    with pytest.warns(UserWarning):
        problem.solve(solver=SA_IPM, tol=0, callback=lambda record: seen.append(record) or len(seen) == 2)
    assert (problem.status, len(seen)) == (cp.USER_LIMIT, 2)
