"""From an interior point to one that lies exactly on its bounds and kinks."""

import numpy as np
import scipy.sparse as sp

from cvx_sa.arrays import Array
from cvx_sa.ipm.active_set import UNPRICED, segments
from cvx_sa.ipm.point import Point
from cvx_sa.ipm.program import Place
from cvx_sa.ipm.stopping import Quality

NOISE = 1e-12  # a smaller x, in the data's units, is taken for 0


def binding(point: Point, earlier: Point) -> Array:
    """For each row, whether its slack is vanishing faster than its multiplier, which needs no units."""
    return point.s * earlier.z < point.z * earlier.s


def guess_places(point: Point, tight: Array) -> Array:
    form = point.form
    places = np.full(form.n, Place.ABOVE)
    above, below = tight[form.kink_rows], tight[form.t_rows][: len(form.kinked)]
    places[form.kinked] = Place.KINK + above.astype(int) - below
    places[form.lower[tight[form.lower_rows]]] = Place.LOWER
    places[form.upper[tight[form.upper_rows]]] = Place.UPPER
    return places


def snap(point: Point, places: Array, quality: Quality, tol: float, is_final: bool) -> Array | None:
    """The program's x, moved onto these places, or None if that would spoil the residuals or the gap."""
    form, program, inner = point.form, point.form.program, point.form.primal(point.x / point.tau)
    low, high = segments(program, places)
    x = np.clip(inner if point.x_size > NOISE else 0 * inner, low, high)
    if np.array_equal(x, inner):
        return x
    if form.cones.zero and not sp.issparse(form.G):
        # The free unknowns make up what the equalities lost, each in proportion to its room.
        room = np.minimum(np.minimum(x - low, high - x) / form.columns, point.x_size)
        rows, b = form.G[: form.cones.zero], form.b[: form.cones.zero]
        step = room * np.linalg.lstsq(rows * room, b - rows @ (x / form.columns))[0]
        x = np.clip(x + step * form.columns, low, high)
    scaled = x / form.columns
    scaled = np.concatenate(
        [scaled, np.maximum(form.live(scaled)[form.soft_rows] - form.b[form.soft_rows], 0)]
    )
    excess = form.cones.excess(form.b - form.times(scaled))[: form.soft_rows.start]
    if excess.any():
        # The gap has priced the iterate's own residuals. A larger one could hide any loss in the objective.
        priced = form.cones.pool(np.abs(point.rz), np.maximum) + min(tol, UNPRICED) * point.row_scales
        allowed = np.minimum(priced, tol * point.row_scales) if is_final else tol * point.row_scales
        if not (excess * point.tau <= allowed[: len(excess)]).all():
            return None
    value = (scaled @ (form.curvature(scaled) / 2 + form.q) + form.constant) * form.cost
    return x if value - quality.dual_objective <= quality.allowed_gap else None
