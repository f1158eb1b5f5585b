"""The smooth absolute value of Schmidt, Fung and Rosales."""

from numbers import Real
from typing import Any

import cvxpy as cp
import numpy as np


def smooth_abs(x: Any, alpha: float) -> Any:
    """(log(1 + exp(−αx)) + log(1 + exp(αx))) / α, elementwise. It exceeds |x| by at most 2·log(2) / α."""
    if not (isinstance(alpha, Real) and 0 < float(alpha) < np.inf):
        raise ValueError(f"smooth_abs needs a positive, finite number for alpha, not {alpha!r}.")
    scaled = cp.multiply(float(alpha), x)
    return (cp.logistic(-scaled) + cp.logistic(scaled)) / float(alpha)
