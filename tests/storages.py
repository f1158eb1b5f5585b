"""One table, in every kind of storage."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp


def table(count=1500, width=5):
    rng = np.random.default_rng(0)
    return rng.integers(-9, 10, (count, width)) * (rng.random((count, width)) < 0.4).astype(float)


def memory_map(X, folder, order="C"):
    np.save(folder / "X.npy", X.astype(np.float32, order=order))
    return np.load(folder / "X.npy", mmap_mode="r")


def untidy(kind, X):
    """Each entry stored as two halves, in no order."""
    tidy = kind(X)
    major = np.repeat(np.arange(len(tidy.indptr) - 1), np.diff(tidy.indptr))
    shuffled = np.random.default_rng(0).permutation(2 * tidy.nnz) % tidy.nnz
    order = shuffled[np.argsort(major[shuffled], kind="stable")]
    halves = (tidy.data[order] / 2).astype(np.float32)
    return kind((halves, tidy.indices[order], 2 * tidy.indptr), shape=X.shape)


def with_unknown_chunks(X):
    padded = da.from_array(np.vstack([np.full((300, X.shape[1]), 99.0), X]), chunks=(250, -1))
    return padded[da.arange(len(padded), chunks=250) >= 300]


# Whole numbers survive every dtype, and column 0 of a table may hold NaN.
STORAGE = {
    "C": lambda X, _: X,
    "Fortran": lambda X, _: np.asfortranarray(X),
    "float32": lambda X, _: X.astype(np.float32),
    "big-endian": lambda X, _: X.astype(">f8"),
    "strided": lambda X, _: np.repeat(X, 2, axis=1)[:, ::2],
    "unaligned": lambda X, _: np.frombuffer(b"." + X.tobytes(), offset=1).reshape(X.shape),
    "reversed": lambda X, _: X[::-1].copy()[::-1],
    "matrix": lambda X, _: X.view(np.matrix),
    "memory map": memory_map,
    "Fortran memory map": lambda X, folder: memory_map(X, folder, "F"),
    "CSR": lambda X, _: sp.csr_array(X),
    "CSR matrix of float32": lambda X, _: sp.csr_matrix(X, dtype=np.float32),
    "untidy CSR": lambda X, _: untidy(sp.csr_array, X),
    "CSC": lambda X, _: sp.csc_matrix(X),
    "untidy CSC": lambda X, _: untidy(sp.csc_array, X),
    "COO": lambda X, _: sp.coo_array(X),
    "frame": lambda X, _: pd.DataFrame(X),
    "mixed frame": lambda X, _: pd.DataFrame(X).astype({1: "float32", 2: "int8"}),
    "nullable frame": lambda X, _: pd.DataFrame(X).astype({0: "Float64", 1: "Int64", 2: "double[pyarrow]"}),
    "Dask": lambda X, _: da.from_array(X, chunks=(max(len(X) // 3, 1), 2)),
    "Dask of unknown chunks": lambda X, _: with_unknown_chunks(X),
    "Dask of sparse blocks": lambda X, _: da.from_array(X, chunks=(700, -1)).map_blocks(sp.csr_array),
    "Dask frame": lambda X, _: dd.from_pandas(pd.DataFrame(X).astype({2: "int8"}), npartitions=3),
}
every_storage = pytest.mark.parametrize("store", STORAGE.values(), ids=STORAGE)
