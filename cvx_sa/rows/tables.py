"""From the caller's arrays to rows: the choice of storage, and the checks on what it holds."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse as sp

from cvx_sa.rows.columns import Batch, Field, read
from cvx_sa.rows.frame import from_pandas
from cvx_sa.rows.stored import Rows
from cvx_sa.rows.threads import Workers


def shared(array: Any) -> Any:
    """The same memory as a NumPy array, a CSR or CSC array, a Frame or a Dask array of known shape."""
    if _is(array, "pandas", "DataFrame", "Series"):
        return from_pandas(array)
    if sp.issparse(array):
        return sp.csc_array(array) if array.format == "csc" else sp.csr_array(array)
    return np.asarray(array) if isinstance(array, np.ndarray) else array


def stored_rows(arrays: Mapping[int, Any], names: Mapping[int, str]) -> Rows:
    """Rows over arrays of one length. `names` says how an error message calls each."""
    arrays = {key: shared(array) for key, array in arrays.items()}
    return Rows(arrays, names)


def require_finite(rows: Rows, workers: Workers) -> None:
    """Raises ValueError with the place of the first NaN or infinity, if there is one."""
    flaw = rows.reduce(_first_flaw, workers)
    if flaw.place:
        row, *column = flaw.place
        where = f"row {row}" + "".join(f", column {index}" for index in column)
        what = "NaN" if np.isnan(flaw.value) else flaw.value
        raise ValueError(f"Found {what} at {where} of {rows.names.get(flaw.key, 'the data')}.")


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
