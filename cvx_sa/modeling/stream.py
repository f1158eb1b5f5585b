"""A source of batches, and the leaves that stand for its arrays in an expression."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

import numpy as np
from cvxpy.error import SolverError
from cvxpy.expressions.leaf import Leaf

from cvx_sa.modeling.batches import checked, layouts_of
from cvx_sa.rows.columns import Batch, row_count

#: An expression needs a shape, so a field has this many rows: a prime that no other axis is likely to have.
NOMINAL_ROWS = 1013
PEEK_ROWS = 16
OUTSIDE = (
    "A stream's fields belong inside cvx_sa.expectation or cvx_sa.chance, and only SA_IPM solves over a"
    " stream. For other solvers, use cvx_sa.sample_average."
)


class Stream:
    """Rows that arrive in batches, each an array or a tuple of arrays: dense, sparse or pandas.

    `source` is a sampler `draw(rng, n)` or an iterable of batches. A stream whose rows are pushed to
    `Online` has no source, and takes its shapes from an `example` batch.
    """

    def __init__(self, source: Callable[..., Any] | Iterable[Any] | None = None, *, example: Any = None):
        if source is None and example is None:
            raise ValueError("A Stream needs a sampler draw(rng, n), an iterable of batches, or an example.")
        if hasattr(source, "shape") or not (
            source is None or callable(source) or isinstance(source, Iterable)
        ):
            kind = type(source).__name__
            raise TypeError(f"A Stream takes a sampler draw(rng, n) or an iterable of batches, not {kind}.")
        self._source: Any = source
        self._peeked: Iterator[Any] | None = None
        self._layouts = layouts_of(self._peek() if example is None else example)
        self.rows = NOMINAL_ROWS
        while any(self.rows in layout.shape for layout in self._layouts):
            self.rows += 6  # 1019 is a prime too
        self.fields = tuple(
            StreamField(self, key, layout.shape, layout.sparse) for key, layout in enumerate(self._layouts)
        )

    @property
    def has_sampler(self) -> bool:
        return callable(self._source)

    @property
    def is_sized(self) -> bool:
        """Whether the source is known to end, as a list is."""
        return isinstance(self._source, Sized) and not self.has_sampler

    def check(self, batch: Any, name: str = "the batch") -> Batch:
        """The batch as float64 arrays by field key, dense or CSR. A ValueError names any fault."""
        return checked(batch, self._layouts, name)

    def batches(self, rng: np.random.Generator, sizes: Iterator[int]) -> Iterator[Batch]:
        """Checked batches, none empty. A list starts again at each call; an iterator goes on."""
        if self._source is None:
            raise ValueError("This Stream has only an example. Give it a source, or push batches to Online.")
        if self.has_sampler:
            given: Iterator[Any] = (self._source(rng, size) for size in sizes)
        else:
            given, self._peeked = self._peeked or iter(self._source), None
        for number in itertools.count(1):
            try:
                raw = next(given)
            except StopIteration:
                return
            except Exception as error:
                error.add_note(f"Raised by the stream's source, when asked for batch {number}.")
                raise
            batch = self.check(raw, f"batch {number}")
            if row_count(batch):
                yield batch
            elif self.has_sampler:
                raise ValueError(f"The stream's sampler returned no rows for batch {number}.")

    def _peek(self) -> Any:
        if self.has_sampler:
            return self._source(np.random.default_rng(0), PEEK_ROWS)
        rest = iter(self._source)
        for first in rest:
            self._peeked = itertools.chain(iter([first]), rest)
            return first
        raise ValueError("The stream is empty: its source gave no batch.")

    def __deepcopy__(self, memo: dict[int, Any]) -> "Stream":
        return self  # a source cannot be copied


class StreamField(Leaf):
    """One array of a stream's batches: constant, of unknown sign, and without a value."""

    def __init__(self, stream: Stream, key: int, row_shape: tuple[int, ...], sparse: bool):
        self.stream = stream
        self.key = key
        self.sparse = sparse  # in the first batch
        super().__init__((stream.rows, *row_shape))

    def name(self) -> str:
        return f"field{self.key}"

    def __repr__(self) -> str:
        return f"StreamField({self.key}, rows of shape {self.shape[1:]})"

    @property
    def value(self) -> None:
        return None

    @property
    def grad(self) -> dict[Any, Any]:
        return {}

    def canonicalize(self) -> Any:
        raise SolverError(OUTSIDE)


def fields_in(expr: Any) -> list[StreamField]:
    if isinstance(expr, StreamField):
        return [expr]
    return [field for arg in expr.args for field in fields_in(arg)]
