"""A dense matrix too large to keep copies of: its rows are made as they are read, a block at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from cvx_sa.arrays import Array

BLOCK_ENTRIES = 2**16


@dataclass(frozen=True)
class Lazy:
    make: Callable[[Array], Array]  # the rows at these indices
    shape: tuple[int, int]

    __array_ufunc__ = None  # so that `vector @ lazy` is left to this class

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1]

    def __getitem__(self, rows: Array) -> "Lazy":
        chosen = np.arange(self.shape[0])[rows]
        return Lazy(lambda some: self.make(chosen[some]), (len(chosen), self.shape[1]))

    def __mul__(self, column: Array) -> "Lazy":
        return Lazy(lambda rows: self.make(rows) * column[rows], self.shape)

    def __pow__(self, exponent: int) -> "Lazy":
        return Lazy(lambda rows: self.make(rows) ** exponent, self.shape)

    def __abs__(self) -> "Lazy":
        return Lazy(lambda rows: abs(self.make(rows)), self.shape)

    def __matmul__(self, vector: Array) -> Array:
        return np.concatenate([np.zeros(0), *(self.make(rows) @ vector for rows in self._blocks())])

    def __rmatmul__(self, vector: Array) -> Array:
        return sum((vector[rows] @ self.make(rows) for rows in self._blocks()), np.zeros(self.shape[1]))

    def __array__(self, *_: Any, **__: Any) -> Array:
        matrix = np.empty(self.shape)
        for rows in self._blocks():
            matrix[rows] = self.make(rows)
        return matrix

    def _blocks(self) -> Iterator[Array]:
        count, size = self.shape[0], max(BLOCK_ENTRIES // self.shape[1], 1)
        return (np.arange(start, min(start + size, count)) for start in range(0, count, size))
