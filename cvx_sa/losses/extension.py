"""Losses made safe for rows that no sample has seen.

Outside a trusted interval a loss is replaced by its Taylor quadratic. That is finite everywhere, convex
and below the loss, so a solution with every score inside the interval solves the true problem.
"""

from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from cvx_sa.arrays import Array
from cvx_sa.losses.base import FusedLoss, Loss, SmoothLoss
from cvx_sa.losses.perspective import Perspective

FIRST_FLOOR = 1e-2  # of the typical score, for a loss with a domain
NARROWING = 5  # a steeper fall makes a stiff penalty, on which Newton steps zigzag
FIRST_CEILING = 4.0  # for a loss that grows exponentially
LAST_CEILING = 300.0  # its square must not overflow


@dataclass(frozen=True)
class Extended(FusedLoss):
    inner: SmoothLoss
    low: float
    high: float
    lowest: float  # below this, rounding hides the scores

    def value_and_slope(self, z: Array) -> tuple[Array, Array]:
        if self.low <= z.min() and z.max() <= self.high:
            return self.inner.value_and_slope(z)
        inside = np.clip(z, self.low, self.high)
        value, slope = self.inner.value_and_slope(inside)
        bend = self.inner.curvature(inside) * (z - inside)
        return value + (slope + bend / 2) * (z - inside), slope + bend

    def curvature(self, z: Array) -> Array:
        return self.inner.curvature(np.clip(z, self.low, self.high))

    def chord(self, z: Array, slope: Array | float) -> Array:
        return self.inner.chord(np.clip(z, self.low, self.high), slope)

    def recession(self, move: Array) -> Array:
        return self.inner.recession(move)

    def strain(self, z: Array, move: Array) -> Array:
        return self.inner.strain(z, move)


def needs_extension(loss: Loss) -> bool:
    inner = loss.inner if isinstance(loss, Perspective) else loss
    return isinstance(inner, SmoothLoss) and (inner.positive_domain or inner.explosive)


def extended(loss: Loss, z: Array) -> SmoothLoss:
    """The loss with a first trusted interval, given some rows' scores."""
    if isinstance(loss, Perspective):
        return Perspective(extended(loss.inner, z[0] / z[1]))
    assert isinstance(loss, SmoothLoss)
    low = FIRST_FLOOR * (float(np.median(np.abs(z))) or 1.0) if loss.positive_domain else -np.inf
    return Extended(loss, low, FIRST_CEILING if loss.explosive else np.inf, 1e-12 * low)


def score_range(loss: Loss, z: Array) -> tuple[float, float]:
    """The range of the arguments that an extended loss gets; empty for any other loss."""
    if isinstance(loss, Perspective):
        return score_range(loss.inner, z[0] / z[1])
    return (z.min(), z.max()) if isinstance(loss, Extended) else (np.inf, -np.inf)


def is_inside(loss: Loss, least: float, greatest: float) -> bool:
    inner = loss.inner if isinstance(loss, Perspective) else loss
    return not isinstance(inner, Extended) or inner.low <= least and greatest <= inner.high


def widened(loss: Loss, least: float, greatest: float) -> Loss:
    """The loss with an interval that reaches towards these arguments; an equal one at the limit."""
    if isinstance(loss, Perspective):
        return Perspective(cast(SmoothLoss, widened(loss.inner, least, greatest)))
    if not isinstance(loss, Extended):
        return loss
    if least < loss.low:
        return replace(loss, low=max(loss.low / NARROWING, loss.lowest))
    if greatest > loss.high:
        # The exponential has, at high + log1p(excess), the slope that its extension has at the greatest.
        return replace(loss, high=min(loss.high + np.log1p(greatest - loss.high) + 2, LAST_CEILING))
    return loss


def reaching(loss: Loss, slope: float) -> Loss:
    """An exponential's extension, with a higher ceiling if it gets that slope only far beyond its own."""
    if isinstance(loss, Extended) and slope > np.exp(loss.high + 1):
        return replace(loss, high=min(np.log(slope) + FIRST_CEILING, LAST_CEILING))
    return loss
