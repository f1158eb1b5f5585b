"""Takes a pass's rounding errors out of a gradient, where the core would take them for a slope."""

import numpy as np
from scipy.linalg import lapack, solve_triangular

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
    scale = np.sqrt(np.abs(np.diag(hessian)))
    is_empty = scale == 0  # such a column has no unit in which a slope could be called small
    scale[is_empty] = 1.0
    R, pivots, rank, _ = lapack.dpstrf(hessian / scale / scale[:, None], tol=1e-14 * len(scale))
    if rank in (0, len(scale)):
        return gradient
    curved, flat, unit = pivots[:rank] - 1, pivots[rank:] - 1, gradient / scale
    implied = solve_triangular(R[:rank, :rank], unit[curved], trans="T", check_finite=False) @ R[:rank, rank:]
    is_noise = ((unit[flat] - implied) ** 2 < NOISE**2 * magnitude) & ~is_empty[flat]
    level = gradient.copy()
    level[flat[is_noise]] = (implied * scale[flat])[is_noise]
    return level
