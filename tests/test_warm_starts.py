"""Whatever happens between two solves, the second gives what an exact solver gives on the new numbers."""

from types import SimpleNamespace

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp

import cvx_sa
from cvx_sa import SA_IPM
from cvx_sa.compiler import Compiler
from cvx_sa.options import Options

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ROWS, FEATURES = 120, 4
SIGNED = ("X", "y", "labels", "centre", "budget")


def draw(rng, rows=ROWS):
    X = rng.normal(size=(rows, FEATURES))
    y = X @ rng.normal(size=FEATURES) + rng.normal(size=rows)
    return {
        "X": X,
        "y": y,
        "labels": np.sign(y) * rng.choice([-1, 1], rows, p=[0.2, 0.8]),
        "weights": rng.exponential(size=rows) * (rng.random(rows) < rng.choice([0.5, 1])) / rows,
        "penalty": np.array(rng.choice([0, 1, 1, 1]) * rng.uniform(0.01, 0.5)),
        "limit": np.array(rng.uniform(0.1, 2)),
        "level": np.array(rng.uniform(0.1, 0.9)),
        "rest": np.array(rng.uniform(0.1, 0.9)),
        "radii": rng.uniform(0.1, 1, FEATURES),
        "centre": rng.normal(size=FEATURES),
        "budget": np.array(rng.uniform(-0.3, 0.3)),
    }


def residual(v):
    return v.y - v.X @ v.w


def margin(v):
    return cp.multiply(v.labels, v.X @ v.w)


def with_slacks(v):
    slack = cp.Variable(v.X.shape[0], nonneg=True)
    return v.limit * cp.mean(slack) + cp.sum_squares(v.w), [margin(v) >= 1 - slack]


def with_bounds(v):
    w = cp.Variable(FEATURES, bounds=[-v.radii, v.radii])
    return cp.mean(cp.square(v.X @ w - v.y)), []


def with_matrix(v):
    S = cp.Variable((2, 2), PSD=True)
    return cp.mean(cp.square(residual(v))) + v.limit * cp.trace(S), [S[0, 1] == v.w[0] - v.budget]


#: Each model, and the inputs that change in it.
MODELS = {
    "lasso": (lambda v: (cp.mean(cp.square(residual(v))) + v.penalty * cp.norm1(v.w), []), "penalty y X"),
    "weighted": (lambda v: (v.weights @ cp.square(residual(v)), [cp.abs(v.w) <= v.radii]), "weights radii"),
    "shifted": (
        lambda v: (cp.mean(cp.square(v.X @ (v.w + v.centre) - v.y)) + v.radii @ cp.abs(v.w), []),
        "centre radii",
    ),
    "logistic": (
        lambda v: (v.weights @ cp.logistic(-margin(v)) + v.limit * cp.norm1(v.w - v.centre) / 50, []),
        "weights labels X limit centre",
    ),
    "huber": (lambda v: (cp.mean(cp.huber(residual(v), v.limit)) + cp.norm1(v.w) / 9, []), "limit"),
    "small huber": (lambda v: (cp.norm1(residual(v)) / 99 + cp.sum(cp.huber(v.w, v.limit)), []), "limit y"),
    "quantile": (
        lambda v: (cp.mean(v.level * cp.pos(residual(v)) + v.rest * cp.neg(residual(v))), []),
        "level rest y X",
    ),
    "tilted": (
        lambda v: (cp.mean(cp.abs(residual(v))) + v.budget * cp.mean(residual(v)), [cp.sum(v.w) == v.level]),
        "budget level X",
    ),
    "column sums": (
        lambda v: (cp.sum_squares(v.w) + cp.sum(v.X, axis=0) @ v.w + cp.sum(v.y) * v.w[0], []),
        "X y",
    ),
    "risk limit": (
        lambda v: (cp.sum_squares(v.w - v.centre), [cp.cvar(v.X @ v.w, 0.9) <= v.limit]),
        "limit centre X",
    ),
    "row limits": (lambda v: (v.centre @ v.w, [v.X @ v.w <= cp.abs(v.y) + v.limit]), "centre y limit X"),
    "root": (lambda v: (v.limit * cp.norm(residual(v)) + v.penalty * cp.norm(v.w), []), "limit penalty y"),
    "no rows": (
        lambda v: (cp.sum(cp.exp(v.w - v.centre)) + v.limit * cp.norm1(v.w), [v.radii @ v.w >= v.budget]),
        "centre limit radii budget",
    ),
    "cones": (
        lambda v: (cp.log_sum_exp(v.w + cp.square(v.centre)) - cp.sum(cp.log(cp.multiply(v.radii, v.w))), []),
        "centre radii",
    ),
    "slacks": (with_slacks, "limit labels"),
    "bounds": (with_bounds, "radii"),
    "matrix": (with_matrix, "limit budget y"),
}


def posed(name, inputs):
    objective, constraints = MODELS[name][0](SimpleNamespace(w=cp.Variable(FEATURES), **inputs))
    return cp.Problem(cp.Minimize(objective), constraints)


def parameter(key, value):
    return cp.Parameter(value.shape, nonneg=key not in SIGNED, value=value.copy())


def assert_exact(problem, name, values):
    exact = posed(name, values)
    assert problem.solve(solver=SA_IPM) == pytest.approx(exact.solve(solver=cp.CLARABEL), rel=1e-6, abs=1e-7)
    assert problem.status == cp.OPTIMAL
    assert problem.objective.value == pytest.approx(exact.value, rel=1e-6, abs=1e-7)


@pytest.mark.parametrize("name", MODELS)
def test_each_parameter_is_read_again(name):
    rng = np.random.default_rng(0)
    for key in MODELS[name][1].split():
        values = draw(rng)
        own = parameter(key, values[key])
        problem = posed(name, values | {key: own})
        problem.solve(solver=SA_IPM)
        own.value = values[key] = draw(rng)[key]
        assert_exact(problem, name, values)
        if own.shape:
            problem.solve(solver=SA_IPM)
            own.value[...] = values[key] = draw(rng)[key]
            assert_exact(problem, name, values)


@pytest.mark.parametrize("name", [name for name in MODELS if name not in ("huber", "bounds")])
def test_shared_data_is_read_again(name):
    rng = np.random.default_rng(1)
    values = draw(rng)
    arrays = {key: values[key].astype(np.float32) for key in MODELS[name][1].split() if values[key].ndim}
    problem = posed(name, values | {key: cvx_sa.data(array) for key, array in arrays.items()})
    problem.solve(solver=SA_IPM)
    for key, array in arrays.items():
        problem.solve(solver=SA_IPM)
        array[...] = draw(rng)[key]
        assert_exact(problem, name, values | arrays)


def test_shared_sparse_data_is_read_again():
    values = draw(np.random.default_rng(2))
    X = values["X"] = sp.csr_array(values["X"])
    problem = posed("lasso", values | {"X": cvx_sa.data(X)})
    problem.solve(solver=SA_IPM)
    X.data[::3] = 1
    assert_exact(problem, "lasso", values)


def flip_two_signs(X):
    X[[3, 4], 1] *= -1


def swap_rows(X):
    X[[3, 4]] = X[[4, 3]]


def swap_within_a_row(X):
    X[3, [1, 2]] = X[3, [2, 1]]


def nudge(X):
    X[0, 1] = np.nextafter(X[0, 1], np.inf, dtype=X.dtype)


@pytest.mark.parametrize("edit", [flip_two_signs, swap_rows, swap_within_a_row, nudge])
@pytest.mark.parametrize("kind", ["C", "Fortran", "strided", "float32", "sparse", "Dask", "Parameter"])
def test_borrowed_data_keeps_its_term_until_any_edit(kind, edit):
    values = draw(np.random.default_rng(2))
    X = values["X"]
    X[0, 0] = 1e30
    X = {
        "Fortran": np.asfortranarray(X),
        "strided": np.repeat(X, 2, 1)[:, ::2],
        "float32": X.astype("f"),
    }.get(kind, X)
    if kind == "sparse":
        leaf = cvx_sa.data(sp.csr_array(X))
        X = leaf.source.data.reshape(X.shape)
    elif kind == "Dask":
        blocks = pytest.importorskip("dask.array").zeros(X.shape, chunks=(50, -1))
        leaf = cvx_sa.data(blocks.map_blocks(lambda _, block_id: X[50 * block_id[0] :][:50], meta=X[:0]))
    elif kind == "Parameter":
        leaf = cp.Parameter(X.shape, value=X)
        X = leaf.value
    else:
        leaf = cvx_sa.data(X)
    compiler = Compiler(posed("lasso", values | {"X": leaf}))

    def term():
        return compiler.compile(Options()).model.terms[0]

    _, second, third = term(), term(), term()
    edit(X)
    edited = term()
    assert second is third and edited.rows is not third.rows and term() is edited


def test_shared_data_in_a_geometric_program_is_read_again():
    floors, x = np.array([1.0, 2.0]), cp.Variable(2, pos=True)
    problem = cp.Problem(cp.Minimize(cp.sum(x)), [x >= cvx_sa.data(floors)])
    assert problem.solve(solver=SA_IPM, gp=True) == pytest.approx(3)
    floors *= 2
    assert problem.solve(solver=SA_IPM, gp=True) == pytest.approx(6)
    assert problem.solve(solver=cp.CLARABEL, gp=True) == pytest.approx(6)


def test_shared_data_that_loses_the_sign_that_made_the_problem_convex_is_refused():
    values = draw(np.random.default_rng(3))
    problem = posed("weighted", values | {"weights": cvx_sa.data(values["weights"], name="weights")})
    problem.solve(solver=SA_IPM)
    values["weights"][7] = -1
    with pytest.raises(ValueError, match="sign of weights has changed"):
        problem.solve(solver=SA_IPM)


def interrupt(problem):
    with pytest.raises(ZeroDivisionError):
        problem.solve(solver=SA_IPM, callback=lambda record: 1 / 0)


def spoil_values(problem):
    for variable in problem.variables():
        variable.value = np.full(variable.shape, 1e6)


BETWEEN = {
    "values set": spoil_values,
    "values changed in place": lambda problem: [each.value.fill(7) for each in problem.variables()],
    "another solver": lambda problem: problem.solve(solver=cp.CLARABEL),
    "another algorithm": lambda problem: problem.solve(solver=SA_IPM, algorithm="subgradient", max_passes=1),
    "a budget": lambda problem: problem.solve(solver=SA_IPM, max_passes=0.3),
    "a loose tolerance": lambda problem: problem.solve(solver=SA_IPM, tol=0.3),
    "an exception": interrupt,
}


@pytest.mark.parametrize("event", BETWEEN)
@pytest.mark.parametrize(("name", "key"), [("lasso", "y"), ("quantile", "level"), ("logistic", "limit")])
def test_nothing_between_two_solves_misleads_the_second(name, key, event):
    rng = np.random.default_rng(4)
    values = draw(rng)
    own = parameter(key, values[key])
    problem = posed(name, values | {key: own})
    problem.solve(solver=SA_IPM)
    own.value = draw(rng)[key]
    BETWEEN[event](problem)
    own.value = values[key]
    assert_exact(problem, name, values)


@pytest.mark.parametrize("name", ["risk limit", "row limits"])
def test_a_solve_after_an_infeasible_one(name):
    values = draw(np.random.default_rng(5))
    limit = cp.Parameter()
    problem = posed(name, values | {"limit": limit})
    for limit.value in 1.0, -9.0, 0.5:
        if limit.value > 0:
            assert_exact(problem, name, values | {"limit": limit.value})
        else:
            assert problem.solve(solver=SA_IPM) == np.inf


@pytest.mark.parametrize(("name", "key"), [("lasso", "penalty"), ("tilted", "level"), ("logistic", "limit")])
def test_without_a_warm_start_the_last_solve_leaves_no_trace(name, key):
    values = draw(np.random.default_rng(6), rows=20_000)
    own = parameter(key, np.array(0.9))
    used, fresh = (posed(name, values | {key: own}) for _ in range(2))
    used.solve(solver=SA_IPM)
    own.value = 0.1
    assert used.solve(solver=SA_IPM, warm_start=False) == fresh.solve(solver=SA_IPM)
    np.testing.assert_array_equal(used.variables()[0].value, fresh.variables()[0].value)


@pytest.mark.parametrize("power", [1.5, 3])
def test_a_path_that_passes_through_no_trade(power):
    """There every cone of the trading cost is at its tip."""
    rng = np.random.default_rng(0)
    returns, held = rng.uniform(0, 1e-3, 6) + 0.01 * rng.normal(size=(500, 6)), rng.dirichlet(np.ones(6))
    w, appetite = cp.Variable(6), cp.Parameter(nonneg=True)
    cost = 1e-3 * (cp.norm1(w - held) + cp.sum(cp.abs(w - held) ** power))
    growth = cp.mean(cp.log(1 + returns @ w))
    problem = cp.Problem(cp.Minimize(cost - appetite * growth), [cp.sum(w) == 1, w >= 0])
    values = []
    for appetite.value in (10, 1e-3, 0, 10):
        values.append(problem.solve(solver=SA_IPM))
        assert problem.status == cp.OPTIMAL
    assert values[2] == pytest.approx(0, abs=1e-14)
    assert values[3] == pytest.approx(values[0], rel=1e-7)


@pytest.mark.parametrize("size", [1e-7, 1e-10])
def test_a_start_does_not_make_a_single_point_infeasible(size):
    rng = np.random.default_rng(0)
    X, w, t = rng.normal(size=(3000, 5)), cp.Variable(5), cp.Variable()
    y = X.sum(axis=1) + rng.normal(size=3000)
    w.value, t.value = size * np.linspace(0.5, 1, 5), -(size**2)
    problem = cp.Problem(cp.Minimize(cp.sum_squares(X @ w - y) / 3000 + t), [cp.sum_squares(w) <= t, t <= 0])
    assert problem.solve(solver=SA_IPM, warm_start=True) == pytest.approx(np.mean(y**2), rel=1e-8)
