"""From the caller's arrays to rows: the choice of storage, and the checks on what it holds."""

import math
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse as sp

from cvx_sa.rows.columns import Batch, Field, read
from cvx_sa.rows.frame import Frame, from_pandas, require_numbers
from cvx_sa.rows.stored import Rows
from cvx_sa.rows.threads import Workers


def shared(array: Any) -> Any:
    """The same memory as a NumPy array, a CSR or CSC array, a Frame or a Dask array of known shape."""
    if _is(array, "pandas", "DataFrame", "Series"):
        return from_pandas(array)
    if _is(array, "dask.dataframe", "DataFrame", "Series"):
        require_numbers(array._meta)
        array = array.astype(float).to_dask_array()
    if _is(array, "dask.array", "Array"):
        return array.copy().compute_chunk_sizes() if np.isnan(array.shape).any() else array
    if sp.issparse(array):
        if array.ndim != 2:
            return array.toarray()
        return sp.csc_array(array) if array.format == "csc" else sp.csr_array(array)
    if np.ma.is_masked(array):
        raise ValueError("The array has masked entries. Fill them, or drop their rows.")
    return array if isinstance(array, Frame) else np.asarray(array)


def stored_rows(arrays: Mapping[int, Any], names: Mapping[int, str]) -> Rows:
    """Rows over arrays of one length. `names` says how an error message calls each."""
    arrays = {key: shared(array) for key, array in arrays.items()}
    if any(_is(array, "dask.array", "Array") for array in arrays.values()):
        from cvx_sa.rows.dask_rows import DaskRows

        return DaskRows(arrays, names)
    return Rows(arrays, names)


def extremes(rows: Rows, workers: Workers) -> tuple[float, float]:
    """The least and the greatest entry, NaN aside."""
    found = rows.reduce(_extremes, workers)
    return found.least, found.greatest


def require_finite(rows: Rows, workers: Workers) -> None:
    """Raises ValueError with the place of the first NaN or infinity, if there is one."""
    flaw = rows.reduce(_first_flaw, workers)
    if flaw.place:
        row, *column = flaw.place
        where = f"row {row}" + "".join(f", column {index}" for index in column)
        what = "NaN" if np.isnan(flaw.value) else flaw.value
        raise ValueError(f"Found {what} at {where} of {rows.names.get(flaw.key, 'the data')}.")


@dataclass(frozen=True)
class _Range:
    least: float = np.inf
    greatest: float = -np.inf

    def __add__(self, other: "_Range") -> "_Range":
        return _Range(min(self.least, other.least), max(self.greatest, other.greatest))


def _extremes(batch: Batch, start: int) -> _Range:
    found = _Range()
    for array in batch.values():
        values = array
        if sp.issparse(array):
            array.sum_duplicates()
            values = array.data
            found += _Range(0.0, 0.0) if array.nnz < math.prod(array.shape) else _Range()
        if values.size:
            # min and max keep their first argument against NaN, which is all that an all-NaN chunk gives.
            found += _Range(float(np.fmin.reduce(values, None)), float(np.fmax.reduce(values, None)))
    return found


@dataclass(frozen=True)
class _Flaw:
    """Adding keeps the earlier row's."""

    place: tuple[int, ...] = ()
    key: int = 0
    value: float = 0.0

    def __add__(self, other: "_Flaw") -> "_Flaw":
        return other if not self.place or (other.place and other.place[0] < self.place[0]) else self


def _first_flaw(batch: Batch, start: int) -> _Flaw:
    first = _Flaw()
    for key in batch:
        values = read(Field(key), batch)
        if not np.isfinite(values.data if sp.issparse(values) else values).all():
            entries = sp.coo_array(values.reshape(values.shape[0], -1))
            bad = np.flatnonzero(~np.isfinite(entries.data))
            at = bad[np.lexsort((entries.col[bad], entries.row[bad]))[0]]
            place = (start + int(entries.row[at]), int(entries.col[at]))
            first += _Flaw(place[: values.ndim], key, float(entries.data[at]))
    return first


def _is(array: Any, module: str, *classes: str) -> bool:
    """isinstance, without importing an optional package that the caller has not used."""
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(array, tuple(getattr(loaded, name) for name in classes))
