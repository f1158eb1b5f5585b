"""The columns of a pandas frame, read as one matrix."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cvx_sa.arrays import Array


class Frame:
    """Columns that lie apart in memory, each with its own dtype. Only the rows asked for are joined."""

    ndim = 2
    dtype = np.dtype(float)

    def __init__(self, columns: Sequence[Any]):
        self.columns = columns
        self.shape = (len(columns[0]), len(columns))

    def __getitem__(self, rows: slice | Array) -> Array:
        return np.array([column[rows] for column in self.columns], dtype=float).T

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[:], dtype=dtype)


def from_pandas(table: Any) -> Array | Frame:
    """A frame's or a series' numbers, where they lie."""
    if table.ndim == 1:
        return np.asarray(_numbers(table), dtype=None if isinstance(table.dtype, np.dtype) else float)
    columns = [_numbers(column) for _, column in table.items()]
    if all(isinstance(column, np.ndarray) for column in columns):
        # pandas gives a view only of a frame that is one array. Trying one row tells, without the copy.
        if not table.size or np.may_share_memory(table.iloc[:1].to_numpy(), columns[0]):
            return table.to_numpy()
    return Frame(columns)


def _numbers(column: Any) -> Any:
    if column.dtype.kind not in "biuf":
        raise ValueError(f"The column {column.name!r} holds {column.dtype}, not real numbers.")
    return column.to_numpy() if isinstance(column.dtype, np.dtype) else column.array
