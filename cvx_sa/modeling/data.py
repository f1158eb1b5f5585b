"""A CVXPY constant that shares the caller's memory."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import cvxpy as cp
import numpy as np
import scipy.sparse as sp
from cvxpy.reductions.dgp2dcp.canonicalizers import CANON_METHODS as LOG_LOG_RULES

from cvx_sa.arrays import Array, dense
from cvx_sa.options import Options
from cvx_sa.rows.columns import Batch, Field, read
from cvx_sa.rows.stored import Rows
from cvx_sa.rows.tables import extremes, shared, stored_rows
from cvx_sa.rows.threads import Workers, workers

HEAD = 1024  # rows that are tried first for entries of both signs


def data(array: Any, name: str | None = None) -> "Data":
    """A constant that reads `array` where it lies, and never changes it.

    It takes a NumPy array or memory map, a SciPy sparse matrix, a pandas frame or series, or a Dask array
    or frame. Each solve reads the array afresh, but its sign is settled once. Messages call it by `name`.
    """
    if isinstance(array, cp.Expression):
        raise TypeError("cvx_sa.data takes an array, not a CVXPY expression.")
    source = shared(array)
    if source.dtype.kind not in "biuf":
        raise ValueError(f"cvx_sa.data takes real numbers, but the array holds {source.dtype}.")
    return Data(source, name)


class Data(cp.Constant):
    """`source` is the array where it lies. `value` is all of it in float64, for the exact solvers."""

    def __init__(self, source: Any, name: str | None = None):
        self.source: Any = np.zeros(())  # Constant's constructor reads the value, so it gets a scalar
        super().__init__(0.0, name)
        del self._value
        self.source = source
        self._shape = tuple(int(length) for length in source.shape)
        self._sparse = sp.issparse(getattr(source, "_meta", source))
        self._boolean = source.dtype == bool
        # Without this CVXPY tells constants apart by id(value), which a later temporary can repeat.
        self._value_source_id = id(source)
        self._was_compiled = False

    @property
    def is_lazy(self) -> bool:
        return hasattr(self.source, "dask")

    @property
    def value(self) -> Any:
        whole = self.source.compute() if self.is_lazy else self.source
        if sp.issparse(whole):
            return sp.csc_array(whole, copy=True).astype(float, copy=False)
        return np.asarray(whole, dtype=float)

    def times(self, right: Array) -> Array:
        """The product of this matrix and an array, from one pass."""
        return np.concatenate(self._reduce(partial(_product, right)))

    @property
    def column_sums(self) -> Array:
        """The sum along the first axis, from one pass."""
        return self._reduce(_column_sums)

    def name(self) -> str:
        return self._name or f"data({' x '.join(map(str, self.shape))})"

    def is_complex(self) -> bool:
        return False

    def is_imag(self) -> bool:
        return False

    def is_nonneg(self) -> bool:
        return self._signs[0] >= 0

    def is_nonpos(self) -> bool:
        return self._signs[1] <= 0

    def is_pos(self) -> bool:
        return self._signs[0] > 0

    def get_bounds(self) -> tuple[Any, Any]:
        value = self.value
        return value.copy(), value.copy()

    def require_same_sign(self) -> None:
        """For each compilation. CVXPY never asks for the sign again, and convexity can rest on it."""
        if self._was_compiled and "_signs" in vars(self) and (self.is_nonneg() or self.is_nonpos()):
            least, greatest = self._read_signs()
            if (self.is_nonneg() and least < 0) or (self.is_nonpos() and greatest > 0):
                raise ValueError(
                    f"The sign of {self.name()} has changed. Call cvx_sa.data and build the problem again."
                )
        self._was_compiled = True

    @cached_property
    def _signs(self) -> tuple[float, float]:
        return self._read_signs()

    def _read_signs(self) -> tuple[float, float]:
        """Two numbers with the signs of the extremes. The first rows of a table usually settle them."""
        least, greatest = extremes(Rows(self._rows().slice(0, HEAD)), Workers())
        if least < 0 < greatest or not self.shape or self.shape[0] <= HEAD:
            return least, greatest
        with workers(Options().threads) as pool:
            return extremes(self._rows(), pool)

    def _reduce(self, fold: Callable[[Batch, int], Any]) -> Any:
        with workers(Options().threads) as pool:
            return self._rows().reduce(fold, pool)

    def _rows(self) -> Rows:
        return stored_rows({0: self.source if self.shape else self.source.reshape(1)}, {})


# CVXPY finds this rule by the exact type, and without one would leave the data as if it were its logarithm.
LOG_LOG_RULES[Data] = LOG_LOG_RULES[cp.Constant]


def _product(right: Array, batch: Batch, start: int) -> list[Array]:
    return [dense(read(Field(0), batch) @ right)]


def _column_sums(batch: Batch, start: int) -> Array:
    return read(Field(0), batch).sum(axis=0)
