"""Two Dask worker processes on loopback give the local answers."""

import os

import numpy as np
import pytest
from threadpoolctl import threadpool_info

from benchmarks import cluster
from benchmarks.families import make
from cvx_sa.rows import progress
from cvx_sa.rows.tables import stored_rows
from cvx_sa.rows.threads import Workers

INSTANCE = make("logistic", rows=80_000, features=5)
X, Y = INSTANCE.X, INSTANCE.y


@pytest.fixture(scope="module")
def client():
    with cluster.two_workers() as client:
        yield client


@pytest.fixture(scope="module")
def remote(client):
    return cluster.spread(X, 20_000), cluster.spread(Y, 30_000)


def test_folds_run_on_the_workers_and_only_their_sum_comes_back(client, remote):
    def fold(batch, start):
        blas = max(pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas")
        return np.array([len(batch[0]), batch[1] @ batch[0][:, 1], os.getpid() == here, blas > 1])

    here, client.received = os.getpid(), 0
    total = stored_rows({0: remote[0], 1: Y}, {}).reduce(fold, Workers())
    assert total == pytest.approx([len(X), Y @ X[:, 1], 0, 0])
    assert 0 < client.received < 1000


def test_a_long_pass_shows_progress(remote, capsys, monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 1e-6)
    assert stored_rows({0: remote[0]}, {}).reduce(
        lambda batch, _: len(batch[0]), Workers(progress=True)
    ) == len(X)
    assert "100%" in capsys.readouterr().out


@pytest.mark.parametrize("model", cluster.MODELS)
def test_a_solve_agrees_with_the_local_one(model, client, remote):
    client.received = 0
    assert cluster.solve(model, *remote).value == pytest.approx(cluster.solve(model, X, Y).value, rel=1e-7)
    assert client.received < X.nbytes / 2


def test_a_worker_that_dies_in_a_pass_changes_nothing(remote, tmp_path):
    def fatal_once(block):
        try:
            (tmp_path / "armed").rename(tmp_path / "died")
        except FileNotFoundError:
            return block
        os._exit(1)

    def arm(record):
        if record.iteration == 1:
            (tmp_path / "armed").touch()

    undisturbed = cluster.solve("kinked", *remote).value
    fragile = remote[0].map_blocks(fatal_once, meta=X[:0])
    assert cluster.solve("kinked", fragile, remote[1], callback=arm).value == undisturbed
    assert (tmp_path / "died").exists()
