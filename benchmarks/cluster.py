"""Two Dask worker processes on loopback: agreement with the local solve, traffic, and a race with dask-glm.

python -m benchmarks.cluster [rows]
"""

import sys
import time
import warnings
from contextlib import contextmanager

import cvxpy as cp
import dask.array as da
import numpy as np
from distributed import Client, LocalCluster, wait
from distributed.protocol import serialize_bytelist

import cvx_sa
from benchmarks.families import make

BLOCK_ROWS = 125_000
ACCURACY = 1e-6
PEER_SECONDS = 5  # a peer whose run takes longer is not tried with more iterations

MODELS = {
    "smooth": lambda X, y, w: (cp.mean(cp.logistic(-cp.multiply(y, X @ w))), []),
    "kinked": lambda X, y, w: (cp.mean(cp.pos(1 - cp.multiply(y, X @ w))) + 1e-3 * cp.norm1(w), []),
    "row-constrained": lambda X, y, w: (cp.sum_squares(w - 1), [X @ w <= 2 + y]),
}


class CountingClient(Client):
    """Counts the bytes of the results that it fetches."""

    received = 0

    async def _gather(self, *args, **kwargs):
        results = await super()._gather(*args, **kwargs)
        self.received += sum(
            memoryview(frame).nbytes for frame in serialize_bytelist(results, compression=None)
        )
        return results


@contextmanager
def two_workers():
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "silence_logs": 50}
    ports = {
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0", "dashboard": False},
    }
    with LocalCluster(**options, **ports) as cluster, CountingClient(cluster) as client:
        yield client


def spread(array, block_rows=BLOCK_ROWS):
    """The array in the workers' memory. Blocks arrive unaligned, which slows BLAS, so they are copied."""
    with warnings.catch_warnings(action="ignore"):  # about sending much data
        spread = (
            da.from_array(array, chunks=(block_rows, *array.shape[1:]), name=False)
            .map_blocks(np.copy)
            .persist()
        )
    wait(spread)
    return spread


def solve(model, X, y, **options):
    w = cp.Variable(X.shape[1])
    objective, constraints = MODELS[model](cvx_sa.data(X), cvx_sa.data(y), w)
    problem = cp.Problem(cp.Minimize(objective), constraints)
    problem.solve(solver=cvx_sa.SA_IPM, **options)
    assert problem.status == cp.OPTIMAL, problem.status
    return problem


def timed(function, *args, **kwargs):
    started = time.perf_counter()
    result = function(*args, **kwargs)
    return time.perf_counter() - started, result


def agreement(client, rows):
    instance = make("logistic", rows=4 * rows, features=10)
    print("| model | rows | relative difference from the local solve | MB to the client | of the data |")
    print("|---|--:|--:|--:|--:|")
    for count in (rows, 4 * rows):
        X, y = instance.X[:count], instance.y[:count]
        remote = spread(X), spread(y)
        for model in MODELS:
            client.received = 0
            difference = abs(solve(model, *remote).value / solve(model, X, y).value - 1)
            traffic = f"{client.received / 1e6:.2f} | {client.received / (X.nbytes + y.nbytes):.2%}"
            print(f"| {model} | {count:,} | {difference:.1e} | {traffic} |", flush=True)


def race(rows):
    from dask_glm import algorithms

    instance = make("logistic", rows=rows, features=50)
    X, y, labels = spread(instance.X), spread(instance.y), spread((instance.y > 0).astype(float))
    solve("smooth", X, y)  # the workers import the package
    ours, problem = timed(solve, "smooth", X, y)
    print(f"\n| logistic, {rows:,} x 50 | seconds | relative error | times ours |\n|---|--:|--:|--:|")
    print(f"| SA_IPM | {ours:.2f} | | 1 |")
    # Its two gradient methods are left out: they are slower than these by far.
    peers = {
        "newton": ({"tol": 0}, range(1, 12)),
        "lbfgs": ({"tol": 0}, (20, 25, 30, 40, 60, 100)),
        "admm": ({"regularizer": "l2", "lamduh": 0.0, "abstol": 0, "reltol": 0}, (1, 2, 3, 5, 10, 30)),
    }
    for name, (options, budgets) in peers.items():
        for budget in budgets:  # the fewest iterations that reach the accuracy
            with warnings.catch_warnings(action="ignore"):
                seconds, w = timed(
                    getattr(algorithms, name), X, labels, max_iter=budget, normalize=False, **options
                )
            error = instance.objective(np.asarray(w)) / problem.value - 1
            if error <= ACCURACY or seconds > PEER_SECONDS:
                break
        over = "" if error <= ACCURACY else "over "
        figures = f"{over}{seconds:.2f} | {error:.1e} | {over}{seconds / ours:.1f}"
        print(f"| dask-glm {name}, max_iter={budget} | {figures} |", flush=True)


def main(rows=1_000_000):
    with two_workers() as client:
        agreement(client, rows)
        race(rows)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
