"""A batch as users hold it, turned into checked float64 arrays."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse as sp

from cvx_sa.arrays import Matrix
from cvx_sa.rows.columns import Batch

LARGEST = 1e60  # the variance of a squared error must not overflow


@dataclass(frozen=True)
class Layout:
    """What every batch of one field shares."""

    shape: tuple[int, ...]  # of one row
    columns: tuple[Any, ...] | None  # a data frame's labels
    sparse: bool


def layouts_of(batch: Any) -> tuple[Layout, ...]:
    layouts = []
    for key, values in enumerate(_split(batch)):
        array = _numbers(values, f"Field {key} of the first batch")
        layouts.append(Layout(array.shape[1:], _labels(values), sp.issparse(array)))
    if not layouts:
        raise ValueError("The first batch has no fields.")
    return tuple(layouts)


def checked(batch: Any, layouts: tuple[Layout, ...], name: str) -> Batch:
    """The batch's arrays by position, dense or CSR. They may share the caller's memory."""
    fields = _split(batch)
    if len(fields) != len(layouts):
        raise ValueError(f"The stream has {len(layouts)} fields, but {name} has {len(fields)}.")
    arrays = {
        key: _field(fields[key], layout, f"Field {key} of {name}") for key, layout in enumerate(layouts)
    }
    counts = [array.shape[0] for array in arrays.values()]
    if len(set(counts)) > 1:
        raise ValueError(f"The fields of {name} have different numbers of rows: {counts}.")
    return arrays


def _split(batch: Any) -> tuple[Any, ...]:
    several = isinstance(batch, tuple) or (isinstance(batch, list) and any(map(_is_array, batch[:1])))
    return tuple(batch) if several else (batch,)


def _is_array(values: Any) -> bool:
    return getattr(values, "ndim", 0) > 0


def _labels(values: Any) -> tuple[Any, ...] | None:
    return tuple(values.columns) if hasattr(values, "columns") else None


def _field(values: Any, layout: Layout, name: str) -> Matrix:
    array = _numbers(values, name)
    if array.shape[0] == 0:
        return np.empty((0, *layout.shape))
    if {array.shape[1:], layout.shape} == {(), (1,)}:
        array = (array.toarray() if sp.issparse(array) else array).reshape(-1, *layout.shape)
    if array.shape[1:] != layout.shape:
        raise ValueError(f"{name} has rows of shape {array.shape[1:]}, but the stream's have {layout.shape}.")
    _require_finite(array, name)
    labels = _labels(values)
    if labels is None or layout.columns in (None, labels):
        return array
    if missing := [label for label in layout.columns if label not in labels]:
        raise ValueError(f"{name} lacks the columns {missing} of the stream's first batch.")
    return array[:, [labels.index(label) for label in layout.columns]]


def _numbers(values: Any, name: str) -> Matrix:
    try:
        if np.iscomplexobj(values):
            raise TypeError("it is complex")
        if sp.issparse(values):
            array = sp.csr_array(values, dtype=float) if values.ndim == 2 else values.toarray().astype(float)
        elif hasattr(values, "iloc"):
            array = values.to_numpy(dtype=float, na_value=np.nan)
        elif np.ma.isMaskedArray(values):
            array = np.ma.filled(values.astype(float), np.nan)
        else:
            array = np.asarray(values, dtype=float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} is not an array of real numbers: {error}.") from error
    if array.ndim not in (1, 2):
        raise ValueError(f"{name} has shape {array.shape}. It must be (rows,) or (rows, columns).")
    return array


def _require_finite(array: Matrix, name: str) -> None:
    entries = array.data if sp.issparse(array) else array.ravel(order="K")
    with np.errstate(all="ignore"):
        if entries @ entries <= LARGEST**2 or (np.abs(entries) <= LARGEST).all():  # the first is faster
            return
    table = sp.coo_array(array.reshape(array.shape[0], -1))
    first = np.flatnonzero(~(np.abs(table.data) <= LARGEST))[0]
    column = f", column {table.col[first]}" if array.ndim == 2 else ""
    raise ValueError(f"{name} holds {table.data[first]} in row {table.row[first]}{column}.")
