"""Takes a pass's rounding errors out of a gradient, where the core would take them for a slope."""

import numpy as np

from cvx_sa.algorithms.flats import flats
from cvx_sa.arrays import Array

NOISE = 1e-13  # of √(the term's magnitude × its curvature)


def without_noise(gradient: Array, hessian: Array, magnitude: float, each_entry: bool) -> Array:
    """At a sum's own minimum its gradient is noise, which would mislead the core's scaling.

    An objective should drop all or none: a part could leave a slope along a flat direction.
    """
    is_real = gradient**2 > NOISE**2 * magnitude * np.diag(hessian)
    return gradient * (is_real if each_entry else is_real.any())


def level_where_flat(gradient: Array, hessian: Array, magnitude: float) -> Array:
    """Along redundant columns, or a shift of all of a multinomial's scores, noise would fall for ever."""
    directions, unknowns, _ = flats(hessian, 1e-14 * len(hessian))
    slopes, level = gradient @ directions, gradient.copy()
    units = np.sqrt(np.abs(np.diag(hessian)[unknowns]))  # 0 for an empty column, whose slope is left alone
    level[unknowns] -= np.where(slopes**2 < NOISE**2 * magnitude, slopes * units, 0.0)
    return level
