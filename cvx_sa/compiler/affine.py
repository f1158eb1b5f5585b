"""Affine functions of the unknowns, as coordinate lists: SciPy's constructors would outlast a small solve."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from cvx_sa.arrays import Array, Matrix

CANCELLED = 1e-14
_NONE = np.zeros(0, dtype=np.intp)


@dataclass(frozen=True, eq=False)
class Affine:
    """Entry rows[k] gains values[k]·x[columns[k]]. A matrix's entries are in Fortran order."""

    rows: Array
    columns: Array
    values: Array
    constant: Array

    @classmethod
    def fixed(cls, constant: Array | float) -> "Affine":
        return cls(_NONE, _NONE, np.zeros(0), np.asarray(constant, dtype=float).ravel(order="F"))

    @classmethod
    def unknowns(cls, start: int, size: int) -> "Affine":
        rows = np.arange(size)
        return cls(rows, rows + start, np.ones(size), np.zeros(size))

    @classmethod
    def stack(cls, blocks: Sequence["Affine"]) -> "Affine":
        if len(blocks) <= 1:
            return blocks[0] if blocks else cls.fixed(np.zeros(0))
        rows, start = [], 0
        for block in blocks:
            rows.append(block.rows + start)
            start += block.size
        return cls._joined(rows, blocks, np.concatenate([block.constant for block in blocks]))

    @classmethod
    def sum(cls, blocks: Sequence["Affine"]) -> "Affine":
        if len(blocks) <= 1:
            return blocks[0] if blocks else cls.fixed(0.0)
        return cls._joined([block.rows for block in blocks], blocks, sum(block.constant for block in blocks))

    @classmethod
    def _joined(cls, rows: list[Array], blocks: Sequence["Affine"], constant: Array | int) -> "Affine":
        columns = np.concatenate([block.columns for block in blocks])
        values = np.concatenate([block.values for block in blocks])
        return cls(np.concatenate(rows), columns, values, np.asarray(constant))

    @property
    def size(self) -> int:
        return len(self.constant)

    def __hash__(self) -> int:
        return hash((self.size, len(self.values), self.columns[:4].tobytes()))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Affine) and all(
            mine.shape == theirs.shape and (mine == theirs).all()
            for mine, theirs in zip(vars(self).values(), vars(other).values(), strict=True)
        )

    def __add__(self, other: "Affine") -> "Affine":
        return Affine.sum([self, other])

    def __sub__(self, other: "Affine") -> "Affine":
        return self + other * -1.0

    def __mul__(self, factor: Array | float) -> "Affine":
        """By one number, or by one for each entry."""
        if isinstance(factor, np.ndarray):
            return Affine(self.rows, self.columns, self.values * factor[self.rows], self.constant * factor)
        return (
            self
            if factor == 1
            else Affine(self.rows, self.columns, self.values * factor, self.constant * factor)
        )

    def __call__(self, x: Array) -> Array:
        return np.bincount(self.rows, self.values * x[self.columns], self.size) + self.constant

    def take(self, entries: Array) -> "Affine":
        order = np.argsort(self.rows, kind="stable")
        counts = np.bincount(self.rows, minlength=self.size)
        wanted = counts[entries]
        rows = np.repeat(np.arange(len(entries)), wanted)
        picked = order[np.arange(len(rows)) + (counts.cumsum()[entries] - wanted.cumsum())[rows]]
        return Affine(rows, self.columns[picked], self.values[picked], self.constant[entries])

    def spread(self, size: int) -> "Affine":
        """Itself, or its one entry that many times."""
        return self if size == self.size else self.take(np.zeros(size, dtype=np.intp))

    def grouped(self, groups: Array, size: int) -> "Affine":
        """Sums the entries of each group."""
        return Affine(groups[self.rows], self.columns, self.values, np.bincount(groups, self.constant, size))

    def total(self) -> "Affine":
        return Affine(np.zeros_like(self.rows), self.columns, self.values, self.constant.sum(keepdims=True))

    def mapped(self, matrix: Matrix) -> "Affine":
        """matrix @ self."""
        constant = matrix @ self.constant if self.constant.any() else np.zeros(matrix.shape[0])
        if sp.issparse(matrix) or len(self.values) > 2 * self.size:
            used, columns = np.unique(self.columns, return_inverse=True)
            product = sp.coo_array(
                matrix @ sp.csr_array((self.values, (self.rows, columns)), (self.size, len(used)))
            )
            return Affine(product.row.astype(np.intp), used[product.col], product.data, constant)
        product = matrix[:, self.rows] * self.values
        rows, entries = np.nonzero(product)
        return Affine(rows, self.columns[entries], product[rows, entries], constant)

    def separate(self) -> "Affine | None":
        """The same without zero coefficients, if each entry then holds one unknown at most."""
        kept = self if self.values.all() else self._where(self.values != 0)
        return kept if (kept.rows[1:] > kept.rows[:-1]).all() or np.bincount(kept.rows).max() == 1 else None

    def _where(self, mask: Array) -> "Affine":
        return Affine(self.rows[mask], self.columns[mask], self.values[mask], self.constant)

    def sparse(self, width: int) -> sp.csr_array:
        places, shape = (self.rows, self.columns), (self.size, width)
        matrix = sp.csr_array((self.values, places), shape)
        if matrix.nnz < len(self.values):
            matrix.data = _cleared(matrix.data, sp.csr_array((np.abs(self.values), places), shape).data)
            matrix.eliminate_zeros()
        return matrix

    def dense(self, width: int) -> Array:
        places = self.rows * width + self.columns
        flat = np.bincount(places, self.values, self.size * width).astype(float, copy=False)
        if np.count_nonzero(flat) < len(places):  # or else no two entries have met
            flat[places] = _cleared(flat[places], np.bincount(places, np.abs(self.values))[places])
        return flat.reshape(self.size, width)


def _cleared(sums: Array, magnitudes: Array) -> Array:
    """An intercept less its mean, 1 − n·(1/n), must vanish, or a huge one could make use of the rounding."""
    return np.where(np.abs(sums) < CANCELLED * magnitudes, 0.0, sums)
