"""Per-row data as recipes, evaluated on one batch of rows at a time.

A recipe holds no data. So one term reads slices of arrays, blocks on a Dask worker, samples and the
batches of a stream alike, and `-y` or `1 - y` never takes memory for all rows.
"""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import scipy.sparse as sp

Batch: TypeAlias = Mapping[int, Any]  # the same rows of several arrays, by key


@dataclass(frozen=True)
class Field:
    """One of the batch's arrays."""

    key: int


@dataclass(frozen=True)
class Derived:
    """A function of other columns that treats each row alone. It must pickle, to reach Dask workers."""

    function: Callable[..., Any]
    inputs: tuple["Column", ...]


Column: TypeAlias = Field | Derived | float  # a float is the same in every row

EMPTY = Field(-1)  # has no columns, and gives its length to a batch that may have no other array
COUNTS = Field(-2)  # where a batch has it, how many rows each one stands for


def read(column: Column, batch: Batch) -> Any:
    """The column on these rows, in float64. Rows run along the first axis."""
    if isinstance(column, Field):
        values = batch[column.key]
        return values.astype(float, copy=False) if sp.issparse(values) else np.asarray(values, dtype=float)
    if isinstance(column, Derived):
        return column.function(*(read(source, batch) for source in column.inputs))
    return column


def keys(column: Column | None) -> set[int]:
    """The keys of the arrays that the column reads."""
    if isinstance(column, Field):
        return {column.key}
    if isinstance(column, Derived):
        return set().union(*map(keys, column.inputs))
    return set()


def factored(column: Column) -> tuple[float, tuple[Column, ...]]:
    """A number, and the columns that it multiplies."""
    if isinstance(column, Derived) and column.function is operator.mul:
        number, columns = factored(column.inputs[0])
        return number, (*columns, column.inputs[1])
    return (1.0, (column,)) if isinstance(column, Field | Derived) else (column, ())


def row_count(batch: Batch) -> int:
    return int(next(iter(batch.values())).shape[0])
