"""Rows in Dask arrays: the same folds, run where the blocks are."""

import functools
import math
import operator
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, TypeVar

import dask
import dask.array as da
import dask.threaded
import numpy as np
import scipy.sparse as sp
from tqdm.dask import TqdmCallback

from cvx_sa.arrays import Array
from cvx_sa.rows import progress
from cvx_sa.rows.columns import Batch
from cvx_sa.rows.stored import JUST_THE_DATA, Cache, Rows
from cvx_sa.rows.threads import Workers, serial_blas

S = TypeVar("S")

FAN_IN = 16  # sums joined by one task
SCRATCH_BYTES, HEAP_PIECE = 2**25, 120_000  # glibc puts a larger piece outside the heap


class DaskRows(Rows):
    """Arrays of which at least one is a Dask array. All are cut at the rows where the largest is."""

    def __init__(self, arrays: Batch, names: Mapping[int, str] | None = None):
        super().__init__(arrays, names)
        lazy = {key: array for key, array in arrays.items() if isinstance(array, da.Array)}
        lengths = max(lazy.values(), key=lambda array: math.prod(array.shape)).chunks[0]
        edges = np.cumsum([0, *lengths]).tolist()
        blocks = {key: _blocks(array, lengths) for key, array in lazy.items()}
        for key in arrays.keys() - lazy.keys():
            # Persisting sends an array of the client's to a cluster once, and not with every pass.
            pieces = map(self._readers[key].slice, edges, edges[1:])
            blocks[key] = dask.persist(*(dask.delayed(piece, traverse=False) for piece in pieces))
        self._blocks = [
            (edges[i], edges[i + 1], [blocks[key][i] for key in arrays])
            for i, length in enumerate(lengths)
            if length or not self.count
        ]

    def sample(self, indices: Array) -> Rows:
        return Rows(self.take(indices), self.names)

    def take(self, indices: Array) -> Batch:
        tasks: list[Any] = []
        for start, stop, blocks in self._blocks:
            own = indices[slice(*np.searchsorted(indices, [start, stop]))]
            if own.size or not (tasks or indices.size):  # no rows at all still have a width and a format
                tasks.append(dask.delayed(_take_block)(list(self.arrays), blocks, own - start))
        pieces = _compute(dask.delayed(list)(tasks))
        return {key: _stack([piece[key] for piece in pieces]) for key in self.arrays}

    def sample_limit(self, unknowns: int) -> float:
        """A sample travels to the client, so it grows only as the square root of the rows."""
        return 8 * math.sqrt(self.count * unknowns)

    def slice(self, start: int, stop: int) -> Batch:
        return self.take(np.arange(start, min(stop, self.count)))

    def reduce(self, fold: Callable[[Batch, int], S], workers: Workers, cache: Cache = JUST_THE_DATA) -> S:
        shared_fold = dask.delayed(_Opaque((fold, cache)), traverse=False)
        sums = [
            dask.delayed(_fold_block)(list(self.arrays), blocks, shared_fold, start)
            for start, _, blocks in self._blocks
        ]
        while len(sums) > 1:
            sums = [dask.delayed(_add)(sums[i : i + FAN_IN]) for i in range(0, len(sums), FAN_IN)]
        return _compute(sums[0], workers.threads, workers.progress)


class _Opaque:
    """Hides a value from Dask, which would search a tuple or a dataclass for tasks and rebuild it."""

    def __init__(self, value: Any):
        self.value = value


def _blocks(array: da.Array, lengths: tuple[int, ...]) -> Sequence[Any]:
    whole_rows = array.rechunk((lengths, *array.shape[1:]))
    return whole_rows.to_delayed().ravel()


def _take_block(keys: list[int], blocks: list[Any], indices: Array) -> Batch:
    return Rows(dict(zip(keys, blocks, strict=True))).take(indices)


def _fold_block(keys: list[int], blocks: list[Any], shared: _Opaque, first: int) -> Any:
    rows, (fold, cache) = Rows(dict(zip(keys, blocks, strict=True))), shared.value
    with serial_blas, _scratch_heap():
        return rows.reduce(lambda batch, start: fold(batch, first + start), Workers(), cache)


@contextmanager
def _scratch_heap() -> Iterator[None]:
    """Holds a gap open in the heap, where the temporaries of one chunk after another reuse the same pages.

    Dask starts its workers with glibc set to give freed memory back at once. Every temporary then faults
    its pages in anew, which triples the time of a pass. glibc keeps a gap that lies below memory in use.
    """
    pieces = [np.empty(HEAP_PIECE, np.uint8) for _ in range(SCRATCH_BYTES // HEAP_PIECE)]
    pieces[:] = [max(pieces, key=lambda piece: piece.__array_interface__["data"])]
    yield


def _add(sums: list[Any]) -> Any:
    return functools.reduce(operator.add, sums)


def _stack(pieces: list[Any]) -> Any:
    return sp.vstack(pieces, format="csr") if sp.issparse(pieces[0]) else np.concatenate(pieces)


def _compute(task: Any, threads: int | None = None, show_progress: bool = False) -> Any:
    """Runs the task on the scheduler that the caller chose."""
    scheduler = dask.base.get_scheduler(collections=[task])
    distributed, client = sys.modules.get("distributed"), getattr(scheduler, "__self__", None)
    if distributed and isinstance(client, distributed.Client):
        future = client.compute(task)
        try:
            if show_progress and not _finishes(future, progress.QUIET_SECONDS):
                distributed.progress(future, notebook=False, complete=False)
            return future.result()
        finally:
            future.release()  # after Ctrl-C this cancels the rest of the pass
    with TqdmCallback(tqdm_class=progress.PassBar, unit="task") if show_progress else nullcontext():
        if scheduler is not dask.threaded.get or dask.config.get("pool", None):
            return task.compute()
        # The threads of Dask's default pool would outlive the solve.
        with ThreadPoolExecutor(threads or dask.system.CPU_COUNT, thread_name_prefix="cvx_sa") as pool:
            return task.compute(pool=pool)


def _finishes(future: Any, seconds: float) -> bool:
    with suppress(TimeoutError):
        future.exception(timeout=seconds)
    return future.done()
