"""The threads of one solve: our own pool for passes, with BLAS held to one thread."""

import functools
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

T = TypeVar("T")
R = TypeVar("R")


class _SerialBlas:
    """BLAS settings belong to the process, so the first solve in sets them and the last out restores them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._solves = 0
        self._limit: Any = None

    @functools.cached_property
    def _controller(self) -> ThreadpoolController:
        return ThreadpoolController()

    def __enter__(self) -> None:
        with self._lock:
            if not self._solves:
                self._limit = self._controller.limit(limits=1, user_api="blas")
                self._give_up_control()
            self._solves += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._solves -= 1
            if not self._solves:
                self._limit.restore_original_limits()
                self._give_up_control()

    def _give_up_control(self) -> None:
        """threadpoolctl ignores other threads until the one that set a limit leaves a `with` block."""
        with self._controller.limit():
            pass


serial_blas = _SerialBlas()


class Workers:
    """Runs a pass's chunks. Results come in order, so sums do not depend on the number of threads."""

    def __init__(self, pool: ThreadPoolExecutor | None = None, threads: int = 1, progress: bool = False):
        self._pool = pool
        self.threads = threads
        self.progress = progress

    def map(self, function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
        results = self._ordered(function, items)
        if not self.progress:
            return results
        from cvx_sa.rows.progress import PassBar

        return iter(PassBar(results, total=len(items), unit="chunk"))

    def _ordered(self, function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
        if self._pool is None or len(items) == 1:
            yield from map(function, items)
            return
        # A short queue bounds the memory of waiting results, and the wait after Ctrl-C.
        pending: deque[Future[R]] = deque()
        for item in items:
            pending.append(self._pool.submit(function, item))
            if len(pending) > 2 * self.threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


@contextmanager
def workers(threads: int, progress: bool = False) -> Iterator[Workers]:
    pool = ThreadPoolExecutor(threads, thread_name_prefix="cvx_sa") if threads > 1 else None
    try:
        with serial_blas:
            yield Workers(pool, threads, progress)
    finally:
        if pool is not None:
            pool.shutdown(cancel_futures=True)
