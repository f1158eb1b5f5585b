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
        pieces = [column[rows] for column in self.columns]
        joined = np.empty((len(pieces[0]), len(pieces)), order="F")
        for j, piece in enumerate(pieces):
            joined[:, j] = piece  # a nullable column gives NaN for a missing value
        return joined

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[:], dtype=dtype)


def from_pandas(table: Any) -> Array | Frame:
    """A frame's or a series' numbers, where they lie."""
    require_numbers(table)
    if table.ndim == 1:
        return np.asarray(table, dtype=None if isinstance(table.dtype, np.dtype) else float)
    # pandas gives a view only of a frame that is one array. Trying one row tells, without the copy.
    columns = [_values(column) for _, column in table.items()]
    plain = all(isinstance(column, np.ndarray) for column in columns)
    if not table.size or (plain and np.may_share_memory(table.iloc[:1].to_numpy(), columns[0])):
        return table.to_numpy(dtype=None if table.size else float)
    return Frame(columns)


def require_numbers(table: Any) -> None:
    for name, dtype in table.dtypes.items() if table.ndim == 2 else [(table.name, table.dtype)]:
        if dtype.kind not in "biuf":
            raise ValueError(f"The column {name!r} holds {dtype}, not real numbers.")


def _values(column: Any) -> Any:
    return column.to_numpy() if isinstance(column.dtype, np.dtype) else column.array
