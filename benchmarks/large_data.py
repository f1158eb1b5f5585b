"""Models on a float32 memory map: memory, agreement with float64 in memory, and time against rows.

    python -m benchmarks.large_data [rows]

The default writes a 2 GB file to the temporary folder, and the float64 solve takes 4 GB. Linux only.
The cap is RLIMIT_DATA, which binds all that the process allocates, but not the kernel's cache of the file.
"""

import multiprocessing
import os
import resource
import sys
import tempfile
import time
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import cvxpy as cp
import numpy as np

import cvx_sa

FEATURES = 50
BLOCK = 2**16
CAP_SHARE = 0.45  # of the file
LEAST_CAP = 2**29  # the interpreter and the libraries need this much, so a small run has no real cap


def write(folder, rows):
    """Features with correlation 0.8^|i − j|. The mean drifts along the file, so its head is no sample."""
    rng = np.random.default_rng(0)
    lags = np.abs(np.subtract.outer(np.arange(FEATURES), np.arange(FEATURES)))
    root = np.linalg.cholesky(0.8**lags).T.astype(np.float32)
    truth = rng.standard_normal(FEATURES) * (np.arange(FEATURES) % 5 == 0) / 3
    with (
        open(folder / "X", "wb") as X,
        open(folder / "y", "wb") as y,
        open(folder / "labels", "wb") as labels,
    ):
        for start in range(0, rows, BLOCK):
            block = rng.standard_normal((min(BLOCK, rows - start), FEATURES), dtype=np.float32) @ root
            block += np.float32(2 * start / rows - 1)
            block[:, 0] = 1
            target = (block @ truth + rng.logistic(size=len(block))).astype(np.float32)
            block.tofile(X)
            target.tofile(y)
            np.where(target > 0, 1, -1).astype(np.float32).tofile(labels)


def mapped(folder, rows):
    X = np.memmap(folder / "X", np.float32, "r", shape=(rows, FEATURES))
    return X, *(np.memmap(folder / name, np.float32, "r", shape=rows) for name in ("y", "labels"))


def l1_logistic(X, y, labels, w):
    return cp.mean(cp.logistic(-cp.multiply(labels, X @ w))) + 0.002 * cp.norm1(w)


def quantile(X, y, labels, w):
    residuals = y - X @ w
    return cp.mean(cp.maximum(0.9 * residuals, -0.1 * residuals))


MODELS = {"L1 logistic": l1_logistic, "quantile": quantile}


def solve(model, arrays):
    """Seconds from building the model to its value, the value, and the passes."""
    started = time.perf_counter()
    problem = cp.Problem(cp.Minimize(model(*map(cvx_sa.data, arrays), cp.Variable(FEATURES))))
    problem.solve(solver=cvx_sa.SA_IPM)
    assert problem.status == cp.OPTIMAL, problem.status
    return time.perf_counter() - started, problem.value, problem.solver_stats.extra_stats.passes


def allocated(model, arrays):
    """The most bytes held at once, and the value."""
    tracemalloc.start()
    try:
        value = solve(model, arrays)[1]
        return tracemalloc.get_traced_memory()[1], value
    finally:
        tracemalloc.stop()


def evict(path):
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def under_cap(folder, rows, cap):
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    print(f"\nA {rows * FEATURES * 4 / 1e9:.2f} GB file under a cap of {cap / 1e9:.2f} GB\n")
    print("| model | rows | file | seconds | seconds a million rows | passes |\n|---|--:|---|--:|--:|--:|")
    for name, model in MODELS.items():
        solve(model, mapped(folder, rows // 100))
        evict(folder / "X")
        for count, where in [(rows, "on disk"), *((rows * k // 10, "cached") for k in (10, 5, 2, 1))]:
            seconds, _, passes = solve(model, mapped(folder, count))
            figures = f"{seconds:.2f} | {seconds / count * 1e6:.3f} | {passes:.1f}"
            print(f"| {name} | {count:,} | {where} | {figures} |", flush=True)


def against_memory(folder, rows):
    arrays = mapped(folder, rows)
    loaded = [np.array(array, dtype=float) for array in arrays]
    print("| model | allocated, of the file's size | relative difference from float64 |\n|---|--:|--:|")
    for name, model in MODELS.items():
        peak, value = allocated(model, arrays)
        reference = solve(model, loaded)[1]
        print(f"| {name} | {peak / arrays[0].nbytes:.1%} | {abs(value / reference - 1):.1e} |", flush=True)


def main(rows=10_000_000):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write(folder, rows)
        against_memory(folder, rows)
        cap = max(int(CAP_SHARE * (folder / "X").stat().st_size), LEAST_CAP)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            process.submit(under_cap, folder, rows, cap).result()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
