"""Stand-ins for losses whose own derivatives cannot summarise a stream.

In a tally, a kink is spread over a narrow band: its curvature becomes the density of rows at it.
Values stay exact, so that the estimates carry no bias from the band.
"""

import operator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from cvx_sa.arrays import Array
from cvx_sa.losses.base import Curvature, KinkedLoss, Loss, SmoothLoss
from cvx_sa.losses.extension import Extended
from cvx_sa.losses.huber import Huber, SharpHuber
from cvx_sa.losses.log_sum_exp import LogSumExp
from cvx_sa.losses.norm import Norm
from cvx_sa.losses.piecewise_linear import Hinge, Linear, Maximum
from cvx_sa.model import Term
from cvx_sa.rows.columns import Derived

BAND = 2.5  # the band's half-width, in units of a score's sampling error
CORE = 0.1  # the part of the band in which the slope turns; a wider turn moves the minimum
AT_THE_TIP = 0.05  # the share of a norm's rows in the band that makes it sharp
HEADROOM = 4.0  # above the largest typical score of an exponential


@dataclass(frozen=True)
class Softened(SmoothLoss):
    exact: Any
    width: Any  # one for all rows, or one for each

    def value(self, z: Array) -> Array:
        return self.exact.value(z)


class Flat(Softened):
    def slope(self, z: Array) -> Array:
        return np.ones_like(z)

    def curvature(self, z: Array) -> Array:
        return np.zeros_like(z)


class SoftHinge(Softened):
    def slope(self, z: Array) -> Array:
        return np.clip(0.5 + z / (2 * CORE * self.width), 0, 1)

    def curvature(self, z: Array) -> Array:
        return (np.abs(z) < self.width) / (2 * self.width)


class SoftHuber(Softened):
    """The loss itself, unless its quadratic zone is narrower than the band and so acts as a kink."""

    def slope(self, z: Array) -> Array:
        limit = self.exact.high
        return 2 * np.clip(z * (limit / np.maximum(limit, CORE * self.width)), -limit, limit)

    def curvature(self, z: Array) -> Array:
        zone = np.maximum(self.exact.high, self.width)
        return (np.abs(z) <= zone) * (2 * self.exact.high / zone)


class SoftMaximum(Softened):
    multiscore = True

    def slope(self, z: Array) -> Array:
        return LogSumExp().slope(3 * z / (CORE * self.width))  # as spread out as the hinge's

    def curvature(self, z: Array) -> Curvature:
        shares, sharpness = LogSumExp().slope(3 * z / self.width), 3 / self.width
        return Curvature(sharpness * shares, np.sqrt(sharpness) * shares, -1.0)


class SoftNorm(Softened):
    multiscore = True

    def slope(self, z: Array) -> Array:
        return z / np.maximum(self.value(z), self.width)

    def curvature(self, z: Array) -> Curvature:
        size = np.maximum(self.value(z), self.width)
        return Curvature(np.broadcast_to(1 / size, z.shape), z * (size > self.width) / size**1.5, -1.0)


STAND_INS: dict[type, type[Softened]] = {Linear: Flat, Hinge: SoftHinge, Maximum: SoftMaximum, Norm: SoftNorm}


def has_domain(loss: Loss) -> bool:
    return isinstance(loss, SmoothLoss) and loss.positive_domain


def kink_of(loss: Loss) -> KinkedLoss | None:
    """The loss as a kinked one, if it is one or may act as one."""
    if isinstance(loss, Huber) and -loss.low == loss.high < np.inf:
        return SharpHuber(loss)
    return loss if isinstance(loss, KinkedLoss) else None


def can_soften(loss: Loss) -> bool:
    return type(loss) in STAND_INS or isinstance(loss, SmoothLoss)


def softened(loss: Loss, width: float) -> Loss:
    if isinstance(loss, SmoothLoss) and loss.positive_domain:
        return Extended(loss, width, np.inf, width)
    if isinstance(loss, SmoothLoss) and loss.explosive:
        return Extended(loss, -np.inf, width, -np.inf)
    if isinstance(kink_of(loss), SharpHuber):
        return SoftHuber(loss, width)
    return STAND_INS[type(loss)](loss, width) if type(loss) in STAND_INS else loss


def band_width(loss: Loss, z: Array, move: Array, error: float) -> float:
    """The width for typical scores `z`, whose sampling error is the fraction `error` of their spread.

    For a loss with a domain, or one that could overflow, it is the score past which the loss is extended.
    """
    if has_domain(loss):
        return float(z[z > 0].min(initial=np.abs(z).max() or 1.0) / 2)
    if isinstance(loss, SmoothLoss) and loss.explosive:
        return float(z.max() + HEADROOM)
    if (kink := kink_of(loss)) is None:
        return 0.0
    # A crowd at the kink, as of one class along an SVM's margin, pins the scores as a smaller spread would.
    distance = kink.distance(z)
    spread = _spread(distance)
    width = BAND * error * np.clip(4 * np.quantile(distance, 0.25), spread / 10, spread)
    # A step over the band would miss the curvature of rows that tie there, and the next would be longer.
    # Only those rows count: the far ones move most, and a wider band would lengthen the next step again.
    nearest = np.minimum(distance, kink.distance(z - move))
    is_near = nearest <= max(width, np.quantile(nearest, 0.01))
    return float(max(width, np.quantile(np.abs(move[..., is_near]), 0.9), 1e-30))


def sharpened(term: Term, z: Array, width: float) -> Term | None:
    """The term as a kinked one, if it is *sharp*: if it bends mostly within the band."""
    loss = term.loss
    if isinstance(loss, Norm):
        return term if np.mean(loss.distance(z) < width) > AT_THE_TIP else None
    if zone := narrow_zone(loss, width):  # 2·zone·|z| is far quicker to solve
        weight = Derived(partial(operator.mul, 4 * zone), (term.weight,))
        return replace(term, loss=Hinge(), weight=weight, tilt=Derived(_less_half, (term.tilt, weight)))
    return term if isinstance(loss, KinkedLoss) else None


def narrow_zone(loss: Loss, width: float) -> float:
    """Half of a Huber loss's quadratic zone, if that lies within the band. Otherwise zero."""
    return loss.high if isinstance(loss, Huber) and kink_of(loss) and loss.high < width else 0.0


def nearness(loss: Any, z: Array, width: Array | float) -> Array:
    """One on a kinked loss's kink, and a quarter at the edge of the band."""
    return (width / (width + loss.distance(z))) ** 2


def crowded_weight(loss: Loss, z: Array, weight: Array | float, width: float) -> float:
    """The mean weight by which the band surely holds more rows than one four times as wide suggests.

    To a band they are as good as tied.
    """
    kink = kink_of(loss)
    if kink is None or (isinstance(loss, Huber) and not narrow_zone(loss, width)):
        return 0.0
    distance, jump = kink.distance(z), 4 * loss.high if isinstance(loss, Huber) else 1.0
    excess = jump * weight * (4 * (distance < width) - (distance < 4 * width)) / 3
    return float(max(excess.mean() - 2 * excess.std() / np.sqrt(len(excess)), 0))


def _less_half(tilt: Array, weight: Array) -> Array:
    return tilt - weight / 2


def _spread(distance: Array) -> float:
    """A typical distance that neither outliers nor ties decide."""
    return float(np.minimum(distance, np.quantile(distance, 0.99)).mean())
