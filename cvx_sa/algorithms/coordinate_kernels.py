"""The per-nonzero loops of the per-coordinate learner. Importing this module imports Numba.

Row j of `summary` is (h, z, first h): the rows so far, as the quadratic ½·h·x_j² + z·x_j.
Row j of `penalty` is (l1, kink, lower, upper, p, q), and counts once for each row seen.
"""

import math

import numba

from cvx_sa.arrays import Array

kernel = numba.njit(cache=True, nogil=True, error_model="numpy")


@kernel
def place(
    starts: Array, indices: Array, data: Array, scales: Array, unknowns: Array, factors: Array,
    cursors: Array, columns: Array, values: Array,
) -> None:  # fmt: skip
    """Append one part's CSR entries to each row of the Jacobian in x."""
    for i in range(len(cursors)):
        shift = cursors[i] - starts[i]
        for k in range(starts[i], starts[i + 1]):
            columns[k + shift] = unknowns[indices[k]]
            values[k + shift] = scales[i] * data[k] * factors[indices[k]]
        cursors[i] += starts[i + 1] - starts[i]


@kernel
def products(starts: Array, columns: Array, values: Array, x: Array, out: Array) -> None:
    for i in range(len(out)):
        total = 0.0
        for k in range(starts[i], starts[i + 1]):
            total += values[k] * x[columns[k]]
        out[i] = total


@kernel
def minimiser(j: int, summary: Array, penalty: Array, seen: int) -> float:
    """The x_j that minimises its summary plus `seen` times its penalty: a soft threshold, then a clip."""
    kink, threshold = penalty[j, 1], seen * penalty[j, 0]
    curvature = summary[j, 0] + seen * penalty[j, 4]
    slope = summary[j, 1] + seen * penalty[j, 5] + curvature * kink
    excess = slope - min(max(slope, -threshold), threshold)
    return min(max(kink - excess / curvature, penalty[j, 2]), penalty[j, 3])


@kernel
def settle(coordinates: Array, x: Array, summary: Array, penalty: Array, seen: int) -> None:
    for j in coordinates:
        x[j] = minimiser(j, summary, penalty, seen)


@kernel
def learn(
    starts: Array, columns: Array, values: Array, anchors: Array, slopes: Array, curvatures: Array,
    prior: float, least_square: float, x: Array, summary: Array, penalty: Array, seen: int,
) -> None:  # fmt: skip
    """Learn rows one after another, each as a quadratic in its product with x, expanded at its anchor.

    Read h as the precision of x_j. A row then is a Kalman update that keeps only each coordinate's margin.
    """
    for i in range(len(slopes)):
        entries = range(starts[i], starts[i + 1])
        product = variance = 0.0
        for k in entries:
            j, a = columns[k], values[k]
            if summary[j, 0] == 0:
                summary[j, 0] = summary[j, 2] = prior * len(entries) * max(a * a, least_square)
                summary[j, 1] = -summary[j, 0] * x[j]
            product += a * x[j]
            variance += a * a / summary[j, 0]
        curvature = curvatures[i]
        # The slope after the step rather than before it, so that no step overshoots.
        slope = (slopes[i] + curvature * (product - anchors[i])) / (1 + curvature * variance)
        for k in entries:
            j, a = columns[k], values[k]
            h = summary[j, 0]
            gain = curvature * a * a / (1 + curvature * max(variance - a * a / h, 0.0))
            # Correlated columns make a diagonal overconfident, so h grows more slowly than the rows.
            gain *= math.sqrt(summary[j, 2] / h)
            summary[j, 0] += gain
            summary[j, 1] += slope * a * (1 + gain / h) - gain * x[j]
            x[j] = minimiser(j, summary, penalty, seen + i + 1)
