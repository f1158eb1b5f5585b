"""Every kind of storage gives the same rows."""

import threading
import tracemalloc

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from storages import STORAGE, every_storage, table, untidy, with_unknown_chunks

from cvx_sa.arrays import dense
from cvx_sa.rows import stored
from cvx_sa.rows.columns import Field, read
from cvx_sa.rows.tables import extremes, require_finite, shared, stored_rows
from cvx_sa.rows.threads import Workers, workers


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(stored, "CHUNK_ROWS", (256, 256))


def listed(batch, start):
    return [(start, dense(read(Field(0), batch)), read(Field(1), batch))]


@every_storage
def test_a_pass_sees_each_row_once_and_in_order(store, tmp_path):
    X, numbers = table(), np.arange(1500)
    with workers(2) as pool:
        chunks = stored_rows({0: store(X, tmp_path), 1: numbers}, {}).reduce(listed, pool)
    assert all(start == seen[0] and len(seen) <= 256 for start, _, seen in chunks)
    assert np.array_equal(np.vstack([chunk[1] for chunk in chunks]), X)
    assert np.array_equal(np.concatenate([chunk[2] for chunk in chunks]), numbers)


@every_storage
def test_take_gives_the_rows_asked_for(store, tmp_path):
    X = table()
    rows = stored_rows({0: store(X, tmp_path), 1: np.arange(1500)}, {})
    for indices in map(np.array, ([0, 3, 3, 499, 500, 1499], [1200], np.arange(0))):
        _, taken, numbers = listed(rows.take(indices), 0)[0]
        assert np.array_equal(taken, X[indices]) and np.array_equal(numbers, indices)


@every_storage
def test_the_first_flaw_is_named(store, tmp_path):
    X, y = table(), np.zeros(1500)
    names = {0: "X", 1: "y"}
    require_finite(stored_rows({0: store(X.copy(), tmp_path), 1: y}, names), Workers())
    X[1100, 0], X[700, 4], X[700, 3], y[701] = np.nan, np.nan, -np.inf, np.nan
    with pytest.raises(ValueError, match="-inf at row 700, column 3 of X"):
        require_finite(stored_rows({0: store(X, tmp_path), 1: y}, names), Workers())
    y[699] = np.nan
    with pytest.raises(ValueError, match="NaN at row 699 of y"):
        require_finite(stored_rows({0: store(X, tmp_path), 1: y}, names), Workers())


@every_storage
def test_extremes_count_zeros_and_skip_nan(store, tmp_path):
    X = np.abs(table())
    X[1400, 3], X[5, 0] = 20, np.nan
    assert extremes(stored_rows({0: store(X, tmp_path)}, {}), Workers()) == (0, 20)


def test_a_missing_value_in_a_nullable_column_is_nan():
    frame = pd.DataFrame({"a": [1.0, 2.0], "b": pd.array([True, None], dtype="boolean")})
    with pytest.raises(ValueError, match="NaN at row 1, column 1 of X"):
        require_finite(stored_rows({0: frame}, {0: "X"}), Workers())


@pytest.mark.parametrize("kind", [sp.csr_array, sp.csc_array])
def test_untidy_sparse_matrices_are_left_as_they_are(kind):
    matrix = untidy(kind, table(200))
    before = matrix.data.copy(), matrix.indices.copy(), matrix.indptr.copy()
    stored_rows({0: matrix}, {}).reduce(lambda batch, _: abs(read(Field(0), batch)).sum(), Workers())
    assert all(map(np.array_equal, before, (matrix.data, matrix.indices, matrix.indptr)))


def test_a_csr_chunk_and_its_transpose_are_views():
    matrix = sp.csr_array(table())
    chunk = stored_rows({0: matrix}, {}).slice(100, 200)[0].T
    assert np.shares_memory(chunk.data, matrix.data) and np.shares_memory(chunk.indices, matrix.indices)


@pytest.mark.parametrize(
    "name", [name for name in STORAGE if not name.startswith(("Dask", "COO", "untidy CSC"))]
)
def test_reading_copies_no_array_whole(name, tmp_path):
    X = table(20_000, 40)
    array = STORAGE[name](X, tmp_path)
    tracemalloc.start()
    rows = stored_rows({0: array}, {})
    rows.take(np.arange(0, len(X), 100))
    total = rows.reduce(lambda batch, _: read(Field(0), batch).sum(), Workers())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert total == X.sum() and peak < X.nbytes / 10


@pytest.mark.parametrize("scheduler", ["threads", "synchronous"])
def test_dask_arrays_with_unequal_chunks_are_aligned_and_leave_no_threads(scheduler):
    X, before = table(), set(threading.enumerate())
    arrays = {0: da.from_array(X, chunks=(40, 3)), 1: da.arange(1500, chunks=333), 2: sp.csc_array(X)}
    with dask.config.set(scheduler=scheduler), workers(2) as pool:
        rows = stored_rows(arrays, {})
        chunks = rows.reduce(listed, pool)
        assert rows.reduce(lambda batch, _: abs(batch[2] - batch[0]).sum(), pool) == 0
    assert all(np.array_equal(seen, X[numbers.astype(int)]) for _, seen, numbers in chunks)
    assert [start for start, _, _ in chunks] == list(range(0, 1500, 40))
    assert set(threading.enumerate()) <= before


def test_the_callers_dask_array_keeps_its_unknown_chunks():
    array = with_unknown_chunks(table())
    assert shared(array).shape == (1500, 5) and np.isnan(array.shape[0])
