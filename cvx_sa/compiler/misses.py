"""Large parts that take the general route, and whether they fit in memory there."""

from dataclasses import dataclass
from typing import Any

import cvxpy as cp
import scipy.sparse as sp

from cvx_sa.compiler.errors import NoRule
from cvx_sa.compiler.trees import operands
from cvx_sa.ipm.kkt.base import physical_memory
from cvx_sa.modeling.data import Data

LARGE = 10_000  # rows
BYTES_PER_ENTRY, BYTES_PER_ROW = 150, 1500  # what the general route and its factorisation take, roughly


@dataclass(frozen=True)
class Miss:
    rows: int
    reason: str
    advice: str

    def __str__(self) -> str:
        advice = f" To be faster, {self.advice}." if self.advice else ""
        return f"A part with {self.rows:,} rows cannot be sampled: {self.reason}.{advice}"


class Misses:
    def __init__(self) -> None:
        self.found: dict[str, Miss] = {}
        self._failure = NoRule("no rule reads it as a sum over rows", "write it as a sum of losses")

    def note(self, rows: int, failure: NoRule) -> None:
        """Keeps the reason, for the part that is about to take the general route."""
        if rows >= LARGE:
            self._failure = failure

    def admit(self, node: Any, rows: int) -> None:
        """Called before an expression's rows are written out in the small part."""
        miss = Miss(rows, self._failure.reason, self._failure.advice)
        if rows >= LARGE and miss.reason:
            self.found.setdefault(miss.reason, miss)
            require_room(BYTES_PER_ENTRY * _entries(node) + BYTES_PER_ROW * rows, str(miss))


def require_room(needed: float, cause: str) -> None:
    if needed > (memory := physical_memory()):
        sizes = f"about {needed / 1e9:,.0f} GB, and the machine has {memory / 1e9:,.0f} GB"
        raise NotImplementedError(f"{cause} As written it needs {sizes}.")


def _entries(node: Any) -> int:
    if not isinstance(node, cp.Constant | cp.Parameter):
        return sum(map(_entries, operands(node)))
    array = node.source if isinstance(node, Data) else node._value
    return int(array.nnz if sp.issparse(array) else node.size)
