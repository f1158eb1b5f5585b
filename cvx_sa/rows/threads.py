"""The threads of one solve: our own pool for passes, with BLAS held to one thread."""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, TypeVar

import numpy as np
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
    """Runs a pass's chunks. Results are added in order, so sums do not depend on the number of threads."""

    def __init__(self, pool: ThreadPoolExecutor | None = None, threads: int = 1, progress: bool = False):
        self._pool = pool
        self.threads = threads
        self.progress = progress

    def map(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        return self.sum(lambda item: [function(item)], items) if items else []

    def sum(self, function: Callable[[T], R], items: Sequence[T]) -> R:
        """The calling thread works too: one that only woke to collect results would interrupt the others."""
        with (
            self._bar(len(items)) as bar,
            (job := _OrderedSum(function, items, 2 * self.threads, bar)).guard(),
        ):
            others = range(min(self.threads, len(items)) - 1)
            helpers = [self._pool.submit(job.work) for _ in others] if self._pool else []
            job.work()
            for helper in helpers:
                if not helper.cancel():
                    helper.result()
        return job.total

    def _bar(self, chunks: int) -> AbstractContextManager[Any]:
        if not self.progress:
            return nullcontext()
        from cvx_sa.rows.progress import PassBar

        return PassBar(total=chunks, unit="chunk")


class _OrderedSum:
    """Threads take the items in turn. At most `lead` are begun but not added, which bounds the memory."""

    def __init__(self, function: Callable[[Any], Any], items: Sequence[Any], lead: int, bar: Any):
        self._function, self._items, self._lead, self._bar = function, items, lead, bar
        self._begun = self._added = 0
        self._failed = False
        self._ready: dict[int, Any] = {}
        self._change = threading.Condition()
        self.total: Any = None

    def work(self) -> None:
        # Non-finite data and wild trial points show in the sums, where the caller tells them apart.
        with self.guard(), np.errstate(all="ignore"):
            while (place := self._begin()) < len(self._items):
                self._add(place, self._function(self._items[place]))

    @contextmanager
    def guard(self) -> Iterator[None]:
        """An error or Ctrl-C in one thread stops the others."""
        try:
            yield
        except BaseException:
            with self._change:
                self._failed = True
                self._change.notify_all()
            raise

    def _begin(self) -> int:
        with self._change:
            self._change.wait_for(lambda: self._failed or self._begun < self._added + self._lead)
            place, self._begun = self._begun, min(self._begun + 1, len(self._items))
            return len(self._items) if self._failed else place

    def _add(self, place: int, result: Any) -> None:
        with self._change:
            self._ready[place] = result
            while self._added in self._ready:
                result = self._ready.pop(self._added)
                self.total = self.total + result if self._added else result
                self._added += 1
                if self._bar is not None:
                    self._bar.update()
            self._change.notify_all()


_current: ContextVar[Workers | None] = ContextVar("workers", default=None)


def current_workers() -> Workers:
    """The threads of the solve under way, for work between its passes."""
    return _current.get() or Workers()


@contextmanager
def workers(threads: int, progress: bool = False) -> Iterator[Workers]:
    pool = ThreadPoolExecutor(threads - 1, thread_name_prefix="cvx_sa") if threads > 1 else None
    token = _current.set(Workers(pool, threads))
    try:
        with serial_blas:
            yield Workers(pool, threads, progress)
    finally:
        _current.reset(token)
        if pool is not None:
            pool.shutdown(cancel_futures=True)
