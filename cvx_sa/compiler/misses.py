"""Large parts that take the general route, and whether they fit in memory there."""

import os
from dataclasses import dataclass
from typing import Any

import cvxpy as cp
import scipy.sparse as sp

from cvx_sa.compiler.errors import NoRule
from cvx_sa.compiler.trees import Trees, operands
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
    def __init__(self, trees: Trees):
        self._trees = trees
        self.found: dict[str, Miss] = {}

    def note(self, node: Any, rows: int, failure: NoRule) -> None:
        """A long expression without tall data, such as a penalty on many unknowns, is where it belongs."""
        if rows >= LARGE and failure.reason and 4 * self._trees.tall(node) >= max(LARGE, rows // 64):
            self._add(node, Miss(rows, failure.reason, failure.advice))

    def note_general(self, node: Any) -> None:
        if isinstance(node, cp.Variable) and max(node.shape) >= LARGE and not self.found:
            reason = f"{node.name()} is an unknown for each row"
            self._add(node, Miss(max(node.shape), reason, "solve the dual problem, if it has few unknowns"))

    def _add(self, node: Any, miss: Miss) -> None:
        self.found.setdefault(miss.reason, miss)
        needed, memory = BYTES_PER_ENTRY * _entries(node) + BYTES_PER_ROW * miss.rows, physical_memory()
        if needed > memory:
            raise NotImplementedError(
                f"{miss} As written it needs about {needed / 1e9:,.0f} GB, of {memory / 1e9:,.0f} GB in all."
            )


def physical_memory() -> float:
    return (
        os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else float("inf")
    )


def _entries(node: Any) -> int:
    if not isinstance(node, cp.Constant | cp.Parameter):
        return sum(map(_entries, operands(node)))
    array = node.source if isinstance(node, Data) else node._value
    return int(array.nnz if sp.issparse(array) else node.size)
