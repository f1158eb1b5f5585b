"""Solving over streams, against exact solves on the same rows and against known optima."""

import itertools

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from scipy.stats import norm, poisson

from benchmarks import streams as known
from cvx_sa import SA_IPM, Online, Stream, chance, expectation, sample_average
from cvx_sa.algorithms.streaming import feed
from examples import streamed_portfolio

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

D = 4
TRUTH = np.array([0.5, -0.5, 0.25, 0.0])
w, b, W = cp.Variable(D), cp.Variable(), cp.Variable((D, 3))
E = expectation


def numbers(rng, n):
    X = rng.normal(size=(n, D))
    return X, X @ TRUTH + 1 + rng.normal(size=n)


def labels(rng, n):
    X = rng.normal(size=(n, D))
    return X, np.sign(2 * X @ TRUTH + rng.logistic(size=n))


def counts(rng, n):
    X = rng.normal(size=(n, D))
    return X, rng.poisson(np.exp(X @ TRUTH))


def classes(rng, n):
    X = rng.normal(size=(n, D))
    return X, np.eye(3)[np.argmax(X[:, :3] + rng.gumbel(size=(n, 3)), axis=1)]


def returns(rng, n):
    return 0.02 + 0.2 * rng.uniform(-1, 1, size=(n, D)) * (1 + TRUTH), np.zeros(n)


def rare_and_unscaled(rng, n):
    X = rng.normal(size=(n, D))
    X[:, :2] = rng.random((n, 2)) < [1e-3, 2e-4]
    y = np.sign(X @ [2, 2, 1, 0] - 2 + rng.logistic(size=n))
    return X * [1, 1, 1e-4, 1e4] + [0, 0, 0, 1e6], y


A, c = numbers(np.random.default_rng(9), 300)
MODELS = {
    "lasso": (numbers, lambda X, y: [E(cp.square(X @ w + b - y)) + 0.1 * cp.norm1(w)]),
    "repeated column": (numbers, lambda X, y: [E(cp.square(X[:, [0, 1, 2, 0]] @ w - y))]),
    "huber": (numbers, lambda X, y: [E(cp.huber(X @ w + b - y))]),
    "power": (numbers, lambda X, y: [E(cp.abs(X @ w + b - y) ** 1.5)]),
    "insensitive": (numbers, lambda X, y: [E(cp.pos(cp.abs(X @ w + b - y) - 0.5))]),
    "svm": (labels, lambda X, y: [E(cp.pos(1 - cp.multiply(y, X @ w))) + 0.01 * cp.sum_squares(w)]),
    "rare": (rare_and_unscaled, lambda X, y: [E(cp.logistic(-cp.multiply(y, X @ w + b)))]),
    "poisson": (counts, lambda X, y: [E(cp.exp(X @ w) - cp.multiply(y, X @ w))]),
    "softmax": (
        classes,
        lambda X, Y: [E(cp.log_sum_exp(X @ W, axis=1) - cp.sum(cp.multiply(Y, X @ W), axis=1))],
    ),
    "maximum": (
        classes,
        lambda X, Y: [E(cp.max(X @ W + 1 - Y, axis=1) - cp.sum(cp.multiply(Y, X @ W), axis=1))],
    ),
    "norm": (classes, lambda X, Y: [E(cp.norm(X @ W - Y, axis=1))]),
    "kelly": (returns, lambda R, _: [-E(cp.log(1 + R @ w)), w >= 0, cp.sum(w) <= 3]),
    "linear": (returns, lambda R, _: [-E(R @ w), cp.norm(w) <= 1]),
    "mean of a field": (numbers, lambda X, y: [E(y) + E(cp.square(X @ w - y))]),
    "stored beside": (numbers, lambda X, y: [E(cp.square(X @ w + b - y)) + cp.mean(cp.abs(A @ w - c))]),
    "worst of two": (numbers, lambda X, y: [cp.maximum(E(cp.abs(X @ w - y)), E(cp.square(X @ w - y / 2)))]),
    "neyman-pearson": (
        labels,
        lambda X, y: [
            E(cp.multiply(cp.pos(y), cp.logistic(-X @ w - b))),
            E(cp.multiply(cp.pos(-y), cp.logistic(X @ w + b))) <= 0.2,
        ],
    ),
}


def batches_of(draw, rows, size=5000):
    rng = np.random.default_rng(1)
    return [draw(rng, size) for _ in range(rows // size)]


def problem_of(name, source=None, **stream):
    draw, build = MODELS[name]
    objective, *constraints = build(*(Stream(**stream) if stream else Stream(source or draw)).fields)
    return cp.Problem(cp.Minimize(objective), constraints)


def solved(problem, **options):
    problem.solve(solver=SA_IPM, **options)
    return problem.solver_stats.extra_stats


@pytest.mark.parametrize("name", MODELS)
def test_one_pass_matches_the_exact_solve_on_the_same_rows(name):
    problem = problem_of(name, batches_of(MODELS[name][0], 40_000))
    report = solved(problem, tol=0)
    exact = sample_average(problem, 40_000)
    reached = exact.objective.value
    assert (problem.status, report.samples, report.passes) == (cp.USER_LIMIT, 40_000, 1)
    assert all(np.max(constraint.violation()) < 1e-5 for constraint in exact.constraints)
    assert problem.value == pytest.approx(problem.objective.value) == pytest.approx(reached, rel=1e-3)
    assert abs(reached - exact.solve(solver=SA_IPM)) < 0.1 * report.gap < 0.01 * abs(reached)
    for streamed, stored in zip(problem.constraints, exact.constraints, strict=True):
        np.testing.assert_allclose(streamed.dual_value, stored.dual_value, rtol=0.05, atol=1e-4)


@pytest.mark.parametrize("rows", [1, 3, 500])
def test_a_short_stream_is_solved_exactly_and_not_called_optimal(rows):
    problem = problem_of("lasso", [numbers(np.random.default_rng(0), rows)])
    report = solved(problem)
    assert problem.status == cp.USER_LIMIT and "stream ended" in report.message
    assert problem.value == pytest.approx(sample_average(problem, rows).solve(cp.CLARABEL), abs=1e-6)


@pytest.mark.parametrize("make", [known.logistic, known.cvar, known.ball])
def test_excess_risk_is_that_of_the_exact_solve(make):
    assert known.excess_risk_ratio(make(8), 60_000, seeds=3) <= 1.2


@pytest.mark.parametrize("make", [known.logistic, known.cvar])
def test_the_bound_covers_the_true_gap_and_is_near_it(make):
    covered, ratio = known.coverage(make(5), seeds=100)
    assert covered >= 0.95 and ratio <= 5


def test_it_stops_by_itself_at_the_tolerance_and_repeats_with_the_seed():
    problem, points = problem_of("lasso"), []
    for seed, tol in (0, 1e-3), (0, 1e-4), (0, 1e-4), (1, 1e-4):
        report = solved(problem, seed=seed, tol=tol, warm_start=False)
        assert problem.status == cp.OPTIMAL and tol / 5 < report.gap / problem.value <= tol
        assert report.history[-1].gap == report.gap and w.value[3] == 0
        points.append(w.value.tolist())
    assert points[1] == points[2] != points[3]
    np.testing.assert_allclose(points[1], TRUTH - 0.05 * np.sign(TRUTH), atol=0.02)


@pytest.mark.parametrize("scale", [1e-12, 1e9])
def test_the_objectives_scale_changes_nothing(scale):
    plain = problem_of("huber")
    report, point = solved(plain), w.value
    scaled = solved(cp.Problem(cp.Minimize(scale * plain.objective.expr)))
    assert scaled.samples == report.samples and scaled.gap == pytest.approx(scale * report.gap, rel=0.01)
    np.testing.assert_allclose(w.value, point, atol=1e-4)


@pytest.mark.parametrize("loss", [cp.square, cp.abs])
def test_an_optimum_of_zero_is_reached(loss):
    X, _ = Stream(numbers).fields
    problem = cp.Problem(cp.Minimize(E(loss(X @ w - X @ TRUTH))))
    solved(problem, max_samples=300_000)
    assert problem.status == cp.OPTIMAL
    np.testing.assert_allclose(w.value, TRUTH, atol=1e-7)


@pytest.mark.parametrize("rate", [2.7, 3.2])  # at 2.7 the median is 3, but only just
def test_rows_that_tie_on_the_kink_get_an_honest_bound(rate):
    (y,) = Stream(lambda rng, n: rng.poisson(rate, n)).fields
    values = np.arange(40)
    for seed in range(3):
        report = solved(cp.Problem(cp.Minimize(E(cp.abs(y - b)))), seed=seed, max_samples=500_000)
        gap = poisson.pmf(values, rate) @ (abs(values - b.value) - abs(values - 3))
        assert gap <= min(report.gap, 2e-3)


def test_a_rare_row_keeps_the_point_inside_the_domain():
    batches = batches_of(returns, 40_000)
    batches[4][0][7] = -0.5
    R, _ = Stream(batches).fields
    problem = cp.Problem(cp.Maximize(E(cp.log(1 + R @ w))), [w >= 0, cp.sum(w) <= 3])
    report = solved(problem, tol=0)
    exact = sample_average(problem, 40_000)
    reached = exact.objective.value
    assert w.value.sum() < 2 and exact.solve(solver=SA_IPM) - reached <= report.gap


def test_a_column_that_appears_late_is_learnt_in_full():
    batches = batches_of(numbers, 60_000)
    for X, y in batches[:8]:
        y -= X[:, 0] * TRUTH[0]
        X[:, 0] = 0
    X, y = Stream(batches).fields
    solved(cp.Problem(cp.Minimize(E(cp.square(X @ w + b - y)))), tol=0)
    np.testing.assert_allclose(w.value, TRUTH, atol=0.03)


def test_a_drifting_stream_is_not_called_optimal():
    batches = [(X, y + 0.02 * k * X[:, 0]) for k, (X, y) in enumerate(batches_of(numbers, 200_000))]
    problem = problem_of("huber", batches)
    assert solved(problem, tol=1e-4).gap > 1e-2 and problem.status == cp.USER_LIMIT


@pytest.mark.parametrize("source", [list, iter])
def test_sorted_rows_are_read_to_the_end_and_not_called_optimal(source):
    X, y = numbers(np.random.default_rng(0), 60_000)
    order = np.argsort(X[:, 3])  # a column without effect, so that no gradient betrays it
    problem = problem_of("lasso", source((X[rows], y[rows]) for rows in np.split(order, 20)))
    report = solved(problem)
    assert (problem.status, report.samples, report.gap) == (cp.USER_LIMIT, 60_000, np.inf)
    assert "not in random order" in report.message


@pytest.mark.parametrize("name", ["lasso", "rare"])
def test_a_list_is_read_to_its_end_before_any_claim(name):
    problem = problem_of(name, batches_of(MODELS[name][0], 100_000))
    assert solved(problem, tol=1e-2).samples == 100_000 and problem.status == cp.OPTIMAL
    assert "not read" in solved(problem, tol=1e-2, max_samples=50_000).message
    assert problem.status == cp.USER_LIMIT


def test_a_generator_whose_first_rows_look_alike_is_read_to_its_end():
    first, last = (batches_of(numbers, 100_000) for _ in range(2))
    batches = first + [(X, y + X[:, 0]) for X, y in last]
    problem = problem_of("huber", batches)
    solved(problem, tol=0)
    expected = w.value
    problem = problem_of("huber", (batch for batch in batches))
    assert solved(problem, tol=1e-2).samples == 200_000 and problem.status == cp.USER_LIMIT
    np.testing.assert_allclose(w.value, expected)
    assert w.value[0] == pytest.approx(TRUTH[0] + 0.5, abs=0.1)


@pytest.mark.parametrize(("batches", "budget"), [(20, None), (np.inf, 100_000)])
def test_an_endless_generator_still_ends_as_optimal(batches, budget, monkeypatch):
    monkeypatch.setattr(feed, "ENDLESS_BATCHES", batches)
    rng = np.random.default_rng(0)
    problem = problem_of("huber", (numbers(rng, 2000) for _ in itertools.count()))
    report = solved(problem, tol=1e-2, max_samples=budget)
    assert (problem.status, report.message) == (cp.OPTIMAL, "") and report.samples <= 100_000


def test_a_list_whose_first_rows_are_infeasible_is_not_called_so():
    noise = np.random.default_rng(0).normal(size=(8, 50_000))
    (y,) = Stream([*(2 * noise[:6]), *(0 * noise[6:])]).fields
    problem = cp.Problem(cp.Minimize(b), [E(cp.square(y - b)) <= 3.5])
    assert "not in random order" in solved(problem).message and problem.status == cp.USER_LIMIT


def test_noise_alone_gives_no_verdict():
    (y,) = Stream(lambda rng, n: rng.normal(size=n)).fields
    barely, flat = (
        cp.Problem(cp.Minimize(b), [E(cp.square(y - b)) <= 1.0001]),
        cp.Problem(cp.Minimize(E(y * b))),
    )
    for problem, seed in itertools.product([barely, flat], range(3)):
        solved(problem, seed=seed, max_samples=20_000)
        assert problem.status == cp.USER_LIMIT


def test_a_problem_without_an_objective_finds_a_feasible_point():
    (y,) = Stream(lambda rng, n: rng.normal(3, 1, n)).fields
    problem = cp.Problem(cp.Minimize(0), [E(cp.square(y - b)) <= 1.2])
    solved(problem)
    assert problem.status == cp.OPTIMAL and 1 + (b.value - 3) ** 2 <= 1.2


def test_an_outlier_does_not_overflow_an_exponential():
    batches = batches_of(counts, 40_000)
    batches[2][0][0] = [2000, 0, 0, 0]
    problem = problem_of("poisson", batches)
    report, exact = solved(problem, tol=0), sample_average(problem, 40_000)
    reached = exact.objective.value
    assert reached - exact.solve(solver=SA_IPM) < min(report.gap, 0.05)


def test_two_streams_are_read_side_by_side():
    (u,), (v,) = Stream(lambda rng, n: rng.normal(1, 1, n)).fields, Stream([np.tile([4.0, 6], 50)]).fields
    solved(cp.Problem(cp.Minimize(E(cp.square(b - u)) + E(cp.square(b - v)))), max_samples=100_000)
    assert b.value == pytest.approx(3, abs=0.01)


def test_an_expectation_constraint_has_its_interval():
    X, y = Stream(numbers).fields
    error = E(cp.square(X @ w + 1 - y))
    problem, covered = cp.Problem(cp.Minimize(cp.sum_squares(w)), [3 * error <= 3.6]), 0
    for seed in range(10):
        ((low, high),) = solved(problem, seed=seed, max_samples=20_000).intervals
        assert error.value == pytest.approx(1.2) == pytest.approx((low + high) / 2)
        assert high - low == pytest.approx(2 * 1.96 * 1.2 * np.sqrt(2 / 20_000), rel=0.1)
        covered += low <= 1 + np.sum((w.value - TRUTH) ** 2) <= high
    assert covered >= 8


def test_a_chance_constraint_is_the_cvar_bound_and_holds():
    (y,) = Stream(lambda rng, n: rng.normal(size=n)).fields
    solved(cp.Problem(cp.Minimize(b), [chance(y <= b, 0.9)]), max_samples=200_000)
    assert b.value == pytest.approx(norm.pdf(norm.ppf(0.9)) / 0.1, abs=0.02)
    assert 0.95 <= known.chance_held(50_000) < 0.995


def test_statuses():
    X, y = Stream(numbers).fields
    error = E(cp.square(X @ w + b - y))
    for objective, constraints, status in [
        (error, [w >= 1, cp.sum(w) <= 1], cp.INFEASIBLE),
        (cp.norm1(w), [error <= 0.5], cp.INFEASIBLE),
        (E(cp.multiply(y, X @ w)), [], cp.UNBOUNDED),
    ]:
        problem = cp.Problem(cp.Minimize(objective), constraints)
        solved(problem)
        assert problem.status == status


def test_separable_rows_are_not_called_optimal():
    X, _ = Stream(numbers).fields
    problem = cp.Problem(cp.Minimize(E(cp.logistic(-cp.abs(X[:, 0]) * b))))
    solved(problem, max_samples=100_000)
    assert problem.status == cp.USER_LIMIT and b.value > 10


def large_gamma(X, y, mean):
    return mean(X @ w + b + cp.multiply(cp.pos(y), cp.exp(-(X @ w + b))))


def table_and_loss(name):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(5000, D))
    if name == "gamma on large targets":
        return X, 2e5 * rng.gamma(5, np.exp(X @ TRUTH) / 5), large_gamma
    if name == "large scores":
        y = np.sign(60 * X @ TRUTH - 60 + rng.logistic(size=5000))
        return X, y, lambda X, y, mean: mean(cp.logistic(-cp.multiply(y, X @ w + b)))
    X = np.round(3 * X) + 20
    y = np.sign(X[:, 0] - 24.5)
    return X, y, lambda X, y, mean: mean(cp.pos(1 - cp.multiply(y, X @ w + b))) + 0.01 * cp.norm1(w)


@pytest.mark.parametrize(
    ("name", "share"), [("gamma on large targets", 1e-3), ("large scores", 1e-3), ("a hinge on counts", 2e-2)]
)
def test_rows_drawn_from_a_table_reach_its_optimum(name, share):
    X, y, objective = table_and_loss(name)
    whole = cp.Problem(cp.Minimize(objective(X, y, cp.mean)))
    least = whole.solve(solver=cp.CLARABEL)
    w.value = b.value = None

    def draw(rng, n):
        rows = rng.integers(len(y), size=n)
        return X[rows], y[rows]

    problem = cp.Problem(cp.Minimize(objective(*Stream(draw).fields, E)))
    problem.solve(solver=SA_IPM, max_samples=600_000)
    assert whole.objective.value - least <= min(problem.solver_stats.extra_stats.gap, share * least)


def test_budgets_and_the_cap(monkeypatch):
    problem = problem_of("lasso")
    for budget in 0, 100, 20_001:
        assert solved(problem, tol=0, max_samples=budget).samples == budget
        assert problem.status == cp.USER_LIMIT
    assert len(solved(problem, tol=0, callback=lambda record: record.iteration == 2).history) == 2
    assert solved(problem, tol=0, time_limit=0).gap == np.inf and problem.status == cp.USER_LIMIT
    monkeypatch.setattr(feed, "ENDLESS_CAP", 30_000)
    report = solved(problem, tol=0)
    assert report.samples == 30_000 and "cap" in report.message


def point_from(source):
    assert solved(problem_of("huber", source), tol=0).samples == 30_000
    return w.value


def test_batches_of_any_kind_give_the_same_answer():
    batches, buffer = batches_of(numbers, 30_000, size=300), np.empty((300, D))
    kinds = itertools.cycle([sp.csr_matrix, pd.DataFrame, np.asfortranarray])

    def refilled():
        for buffer[:], y in batches:
            yield buffer, y

    for source in ((next(kinds)(X), pd.Series(y)) for X, y in batches), refilled():
        np.testing.assert_allclose(point_from(source), point_from(batches), atol=1e-9)


def test_batch_sizes_matter_far_less_than_the_sampling_error():
    X, y = numbers(np.random.default_rng(0), 30_000)
    ends = [0, 1, 1, 8, 700, 9000, 9001, 9100, 30_000]
    uneven = [(X[start:stop], y[start:stop]) for start, stop in itertools.pairwise(ends)]
    np.testing.assert_allclose(point_from(uneven), point_from([(X, y)]), atol=0.2 / np.sqrt(30_000))


def test_memory_does_not_grow_with_the_stream():
    case = known.logistic(10, penalty=0)
    batches = batches_of(case.draw, 10_000)
    small, large = (known.peak_memory(case, batches, rows) for rows in (100_000, 1_000_000))
    assert large < 1.1 * small


@pytest.mark.parametrize("fault", [ValueError, KeyError])
def test_a_failing_source_keeps_what_was_learnt(fault):
    def source():
        yield from batches_of(numbers, 20_000)
        yield (np.full((2, D), np.nan), np.zeros(2)) if fault is ValueError else {}["lost"]

    w.value = np.ones(D)
    with pytest.raises(fault, match="batch 5") as caught:
        solved(problem_of("huber", source()), tol=0)
    assert w.value.tolist() == [1] * D
    np.testing.assert_allclose(caught.value.values[w], TRUTH, atol=0.03)


def test_a_stream_without_rows_says_so():
    problem = problem_of("lasso", iter(batches_of(numbers, 5000)))
    solved(problem)
    for spent in problem, problem_of("lasso", [(A[:0], c[:0])]):
        with pytest.raises(ValueError, match="empty"):
            solved(spent)
    with pytest.raises(ValueError, match="only an example"):
        solved(problem_of("lasso", example=(A, c)))


@pytest.mark.parametrize("name, pause", [("svm", 3), ("svm", 22), ("kelly", 22)])
def test_a_learner_resumes_bit_for_bit(name, pause):
    batches = batches_of(MODELS[name][0], 12_000, size=400)
    problem = problem_of(name, example=batches[0])
    first = Online(problem)
    for batch in batches[:pause]:
        first.update(*batch)
    second = Online(problem, state=first.state())
    first.solution()
    for batch in batches[pause:]:
        first.update(*batch)
        second.update(*batch)
    np.testing.assert_equal(first.state(), second.state())


def test_the_example_runs():
    assert streamed_portfolio.main(draws=30_000) >= 0.95
