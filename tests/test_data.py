"""cvx_sa.data: a constant like any other, that copies nothing."""

import signal
import threading
import time
import tracemalloc

import cvxpy as cp
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from storages import STORAGE, every_storage, table

from benchmarks import large_data
from cvx_sa import SA_IPM, data
from cvx_sa.rows import progress, stored
from examples import parquet_folder

COUNT = 3000
X = table(COUNT)
NOISE = np.random.default_rng(1).standard_normal(COUNT)
Y = X @ np.arange(5.0) + NOISE
WEIGHTS = np.arange(COUNT) % 3


def weighted_fit(X, y, weights):
    w, b = cp.Variable(5), cp.Variable()
    return cp.Problem(cp.Minimize(weights @ cp.abs(X @ w + b - y) / COUNT + cp.norm1(w)), [w <= 3])


@pytest.fixture(scope="module")
def exact():
    return weighted_fit(X, Y, WEIGHTS).solve(solver=cp.CLARABEL)


@every_storage
def test_every_storage_gives_the_exact_answer(store, tmp_path, exact):
    problem = weighted_fit(data(store(X, tmp_path)), data(pd.Series(Y)), data(WEIGHTS))
    assert problem.solve(solver=SA_IPM) == pytest.approx(exact, rel=1e-7)
    assert problem.status == cp.OPTIMAL


@every_storage
def test_exact_solvers_take_every_storage(store, tmp_path):
    w = cp.Variable(5)
    residuals = data(store(X[:60], tmp_path)) @ w - data(Y[:60])
    cp.Problem(cp.Minimize(cp.sum_squares(residuals))).solve(solver=cp.CLARABEL)
    assert w.value == pytest.approx(np.linalg.lstsq(X[:60], Y[:60])[0], abs=1e-7)


def test_exact_solvers_tell_arrays_of_one_shape_apart():
    w, rows = cp.Variable(5), np.split(X[:600].astype(np.float32), 6)
    values = [
        cp.Problem(cp.Minimize(sum(cp.norm1(wrap(part) @ w - 1) for part in rows))).solve(solver=cp.CLARABEL)
        for wrap in (data, np.asarray)
    ]
    assert values[0] == pytest.approx(values[1], rel=1e-7)


def test_dask_labels_and_weights_mix_with_numpy_features(exact):
    y, weights = da.from_array(Y, chunks=700), da.from_array(WEIGHTS, chunks=1100)
    assert weighted_fit(X, data(y), data(weights)).solve(solver=SA_IPM) == pytest.approx(exact, rel=1e-7)


def test_the_sample_that_leaves_dask_grows_slower_than_the_rows():
    def largest_sample(count):
        y = data(da.random.default_rng(0).standard_normal(count, chunks=count // 2))
        problem = cp.Problem(cp.Minimize(cp.mean(cp.huber(cp.Variable() - y))))
        problem.solve(solver=SA_IPM)
        sizes = [record.sample_size for record in problem.solver_stats.extra_stats.history]
        return max(size for size in sizes if size < count)

    assert largest_sample(800_000) < 2.1 * largest_sample(200_000)


def test_boolean_and_read_only_arrays():
    indicators = X > 0
    indicators.flags.writeable = False
    exact = weighted_fit(indicators.astype(float), Y, WEIGHTS).solve(solver=cp.CLARABEL)
    assert weighted_fit(data(indicators), Y, WEIGHTS).solve(solver=SA_IPM) == pytest.approx(exact, rel=1e-7)


@pytest.mark.parametrize("wrap", [np.asarray, da.from_array, sp.csr_array, sp.csc_array])
@pytest.mark.parametrize("last", [-1, 0, 1])
@pytest.mark.parametrize("rest", [-2, 0, 2])
def test_signs_are_those_of_a_constant(rest, last, wrap):
    values = np.full((2000, 2), rest, dtype=np.float32)
    values[-1, 1] = last
    ours, theirs = data(wrap(values)), cp.Constant(values)
    assert (ours.sign, ours.is_pos()) == (theirs.sign, theirs.is_pos())


@every_storage
def test_products_and_column_sums(store, tmp_path):
    constant = data(store(X, tmp_path))
    assert np.array_equal(constant.times(X[:5].T), X @ X[:5].T)
    assert np.array_equal(constant.column_sums, X.sum(axis=0))


def test_scalars_and_lists():
    assert data(2).is_pos() and data(2).value == 2 and data([1, -1]).sign == "UNKNOWN"


@pytest.mark.parametrize("name", ["float32", "Fortran memory map", "mixed frame", "CSR", "CSC"])
def test_building_and_asking_for_signs_copy_nothing(name, tmp_path, monkeypatch):
    monkeypatch.setattr(stored, "CHUNK_ROWS", (256, 256))
    big = np.abs(table(40_000, 50))
    array = STORAGE[name](big, tmp_path)
    tracemalloc.start()
    constant = data(array)
    problem = cp.Problem(cp.Minimize(cp.sum(constant @ cp.square(cp.Variable(50)))))
    assert problem.is_dcp() and "data(40000 x 50)" in str(problem)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < big.nbytes / 10


@pytest.mark.parametrize("model", large_data.MODELS.values(), ids=large_data.MODELS)
def test_a_memory_map_is_never_loaded(model, tmp_path):
    large_data.write(tmp_path, 600_000)
    arrays = large_data.mapped(tmp_path, 600_000)
    peak, value = large_data.allocated(model, arrays)
    assert peak < 0.5 * arrays[0].nbytes
    assert value == pytest.approx(
        large_data.solve(model, [array.astype(float) for array in arrays])[1], rel=1e-7
    )


@pytest.mark.parametrize(
    "array, error, words",
    [
        (np.ones(3, complex), ValueError, "complex128"),
        (np.array(["a"]), ValueError, "real numbers"),
        (None, ValueError, "real numbers"),
        (pd.DataFrame({"age": [1], "town": ["Ely"]}), ValueError, "column 'town'"),
        (pd.Series(["a"], name="town", dtype="category"), ValueError, "column 'town'"),
        (np.ma.masked_less([1.0, 2.0], 2), ValueError, "masked"),
        (cp.Variable(2), TypeError, "not a CVXPY expression"),
    ],
)
def test_what_is_not_numbers_is_refused(array, error, words):
    with pytest.raises(error, match=words):
        data(array)


@pytest.mark.parametrize("wrap", [np.asarray, da.from_array])
def test_nan_in_weights_is_named_and_not_taken_for_a_sign(wrap):
    weights = WEIGHTS.astype(float)
    weights[2500] = np.nan
    with pytest.raises(ValueError, match="NaN at row 2500 of exposure"):
        weighted_fit(X, Y, data(wrap(weights), name="exposure")).solve(solver=SA_IPM)


@pytest.mark.parametrize("wrap", [np.asarray, da.from_array])
def test_verbose_shows_progress_and_leaves_no_threads(wrap, capsys, monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    before = set(threading.enumerate())
    weighted_fit(data(wrap(X)), Y, WEIGHTS).solve(solver=SA_IPM, verbose=True)
    assert "pass:" in capsys.readouterr().err and set(threading.enumerate()) <= before


def test_ctrl_c_in_a_pass_ends_it_and_leaves_no_threads(monkeypatch):
    before, read, main = set(threading.enumerate()), [], threading.main_thread().ident
    sliced = stored.Rows.slice

    def interrupting(rows, start, stop):
        if rows.count == COUNT and stop - start == 30:
            read.append(start)
            if start == 300:
                signal.pthread_kill(main, signal.SIGINT)
                time.sleep(0.05)  # the main thread needs the interpreter's lock to hear it
        return sliced(rows, start, stop)

    monkeypatch.setattr(stored, "CHUNK_ROWS", (30, 30))
    monkeypatch.setattr(stored.Rows, "slice", interrupting)
    with pytest.raises(KeyboardInterrupt):
        weighted_fit(data(X), Y, WEIGHTS).solve(solver=SA_IPM, threads=2)
    for thread in set(threading.enumerate()) - before:  # one that was just starting ends by itself
        thread.join(1)
    assert len(read) < 20 and set(threading.enumerate()) <= before


def test_ctrl_c_in_a_dask_pass_ends_it_and_leaves_no_threads():
    before, read, main = set(threading.enumerate()), [], threading.main_thread().ident

    def interrupting(block):
        read.append(block)
        if len(read) == 5:
            signal.pthread_kill(main, signal.SIGINT)
        return block

    lazy = da.from_array(X, chunks=(30, 5)).map_blocks(interrupting, meta=X[:0])
    with pytest.raises(KeyboardInterrupt):
        weighted_fit(data(lazy), Y, WEIGHTS).solve(solver=SA_IPM, threads=2)
    assert len(read) < 100 and set(threading.enumerate()) <= before


def test_the_parquet_example_agrees_with_an_exact_solver(tmp_path):
    parquet_folder.write_months(tmp_path, 2000)
    exact = parquet_folder.model(tmp_path)[0].solve(solver=cp.CLARABEL)
    assert parquet_folder.main(rows=2000).value == pytest.approx(exact, rel=1e-7)
