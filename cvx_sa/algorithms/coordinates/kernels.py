"""The per-nonzero loops of the per-coordinate learner. Importing this module imports Numba.

Row j of `summary` is (h, z, first h): the rows so far, as the quadratic ½·h·x_j² + z·x_j.
Row j of `penalty` is (l1, kink, lower, upper, p, q), and counts once for each row seen.
Indices are unsigned where they can be, which spares Numba a test for negative ones.
"""

import math

import numba
import numpy as np

from cvx_sa.arrays import Array

kernel = numba.njit(cache=True, nogil=True, error_model="numpy")


@kernel
def place(
    starts: Array, indices: Array, data: Array, scales: Array, slots: Array, count: int,
    cursors: Array, columns: Array, values: Array,
) -> Array:  # fmt: skip
    """Append a CSR matrix to each row of another, which numbers the columns as they appear, from `count`.

    Returns those columns. `slots` is scratch space, and is zero before and after.
    """
    distinct, found = np.empty(len(indices), np.intp), 0
    for i in range(len(cursors)):
        cursor, scale = cursors[i], scales[i]
        for k in range(np.uint64(starts[i]), np.uint64(starts[i + 1])):
            j = np.uint64(indices[k])
            slot, distinct[found] = slots[j], j
            found += slot == 0
            slots[j] = slot = found if slot == 0 else slot
            columns[cursor], values[cursor] = count + slot - 1, scale * data[k]
            cursor += np.uint64(1)
        cursors[i] = cursor
    for j in distinct[:found]:
        slots[j] = 0
    return distinct[:found]


@kernel
def gather(
    coordinates: Array, x: Array, summary: Array, penalties: Array, kinds: Array
) -> tuple[Array, Array, Array]:
    count = len(coordinates)
    own_x, own_summary, penalty = np.empty(count), np.empty((count, 3)), np.empty((count, 6))
    for k, j in enumerate(coordinates):
        own_x[k] = x[j]
        for field in range(3):
            own_summary[k, field] = summary[j, field]
    for k, j in enumerate(coordinates):
        for field in range(6):
            penalty[k, field] = penalties[kinds[j], field]
    return own_x, own_summary, penalty


@kernel
def scatter(coordinates: Array, new_x: Array, new_summary: Array, x: Array, summary: Array) -> None:
    for k, j in enumerate(coordinates):
        x[j] = new_x[k]
        for field in range(3):
            summary[j, field] = new_summary[k, field]


@kernel
def products(starts: Array, columns: Array, values: Array, x: Array) -> Array:
    result = np.empty(len(starts) - 1)
    for i in range(len(result)):
        total = 0.0
        for k in range(starts[i], starts[i + 1]):
            total += values[k] * x[columns[k]]
        result[i] = total
    return result


@numba.njit(inline="always")
def minimiser(h: float, z: float, penalty: Array, j: int, seen: int) -> float:
    """The x_j that minimises its summary plus `seen` times its penalty: a soft threshold, then a clip."""
    kink, threshold = penalty[j, 1], seen * penalty[j, 0]
    curvature = h + seen * penalty[j, 4]
    slope = z + seen * penalty[j, 5] + curvature * kink
    excess = slope - min(max(slope, -threshold), threshold)
    return min(max(kink - excess / curvature, penalty[j, 2]), penalty[j, 3])


@kernel
def settle(coordinates: Array, x: Array, summary: Array, penalties: Array, kinds: Array, seen: int) -> None:
    for j in coordinates:
        if summary[j, 0] + penalties[kinds[j], 4] > 0:
            x[j] = minimiser(summary[j, 0], summary[j, 1], penalties, kinds[j], seen)


@kernel
def learn(
    starts: Array, columns: Array, values: Array, anchors: Array, slopes: Array, curvatures: Array,
    prior: float, least_square: float, x: Array, summary: Array, penalty: Array, seen: int,
) -> None:  # fmt: skip
    """Learn rows one after another, each as a quadratic in its product with x, expanded at its anchor.

    Read h as the precision of x_j. A row then is a Kalman update that keeps only each coordinate's margin.
    """
    for i in range(len(slopes)):
        first, last = starts[i], starts[i + 1]
        product = variance = 0.0
        for k in range(first, last):
            j, a = columns[k], values[k]
            if summary[j, 0] == 0:
                summary[j, 0] = summary[j, 2] = prior * (last - first) * max(a * a, least_square)
                summary[j, 1] = -summary[j, 0] * x[j]
            product += a * x[j]
            variance += a * a / summary[j, 0]
        curvature = curvatures[i]
        # The slope after the step rather than before it, so that no step overshoots.
        slope = (slopes[i] + curvature * (product - anchors[i])) / (1 + curvature * variance)
        for k in range(first, last):
            j, a = columns[k], values[k]
            h = summary[j, 0]
            # The relative gain in precision. Correlated columns make a diagonal overconfident, so the
            # root lets h grow more slowly than the rows.
            gain = curvature * a * a / (h + curvature * max(variance * h - a * a, 0.0))
            gain *= math.sqrt(summary[j, 2] / h)
            z = summary[j, 1] + slope * a * (1 + gain) - gain * h * x[j]
            summary[j, 0], summary[j, 1] = h + gain * h, z
            x[j] = minimiser(h + gain * h, z, penalty, j, seen + i + 1)
