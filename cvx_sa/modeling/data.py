"""A CVXPY constant that shares the caller's memory."""

from typing import Any

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from cvx_sa.rows.tables import shared


class Data(cp.Constant):
    """`source` is the array where it lies. `value` is all of it in float64, for the exact solvers."""

    def __init__(self, source: Any, name: str | None = None):
        self.source = np.zeros(())  # Constant's constructor reads the value, so it gets a scalar to read
        super().__init__(0.0, name)
        self.source = source
        self._shape = tuple(int(length) for length in source.shape)
        self._sparse = sp.issparse(source)

    @property
    def value(self) -> Any:
        if sp.issparse(self.source):
            return sp.csc_array(self.source, dtype=float)
        return np.asarray(self.source, dtype=float)

    def is_complex(self) -> bool:
        return False


def data(array: Any, name: str | None = None) -> Data:
    return Data(shared(array), name)
