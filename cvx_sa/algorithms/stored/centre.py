"""A point with its terms folded: its objective, its violations and their scales."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from cvx_sa.algorithms.step.remainders import LiveRows
from cvx_sa.algorithms.stored.draw import Request
from cvx_sa.algorithms.stored.fold import Summary
from cvx_sa.arrays import Array
from cvx_sa.ipm.program import Program
from cvx_sa.losses.extension import Extended, is_inside
from cvx_sa.losses.piecewise_linear import Nonpositive

ROUNDING = 32 * np.finfo(float).eps
CANCELLATION = 1e-3  # an objective counts as no smaller than this share of the parts that add up to it


@dataclass(frozen=True)
class Prices:
    """The weights of a merit function: an exact penalty, when they exceed the multipliers."""

    objective: float = 1.0
    sums: Mapping[int, float] = field(default_factory=dict)  # by bounding unknown
    rows: Mapping[int, float] = field(default_factory=dict)  # by the position of a row constraint's term

    def raised_to(self, other: "Prices", factor: float, ease: bool) -> "Prices":
        """Prices that never fall rule out cycles. `ease` lets the wild multipliers of early steps fade."""

        def larger(old: Mapping[int, float], new: Mapping[int, float]) -> dict[int, float]:
            return {
                key: max(old.get(key, 0.0) / (4 if ease else 1), factor * price) for key, price in new.items()
            }

        return Prices(other.objective, larger(self.sums, other.sums), larger(self.rows, other.rows))

    def lowered_to(self, other: "Prices") -> "Prices":
        sums = {key: min(price, other.sums[key]) for key, price in self.sums.items()}
        return Prices(
            other.objective,
            sums,
            {key: min(price, other.rows.get(key, 0.0)) for key, price in self.rows.items()},
        )


@dataclass(frozen=True)
class Centre:
    small: Program
    x: Array
    requests: list[Request]
    summaries: list[Summary]
    live: dict[int, LiveRows] = field(default_factory=dict)  # gathered when first needed

    @cached_property
    def values(self) -> list[float]:
        return [request.term.finish(summary.value) for request, summary in self._pairs]

    @cached_property
    def objective(self) -> float:
        return self.small.objective(self.x) + self._total(None, self.values)

    @cached_property
    def magnitude(self) -> float:
        small, x = self.small, self.x
        own = x @ (small.P @ x) / 2 + np.abs(small.q) @ np.abs(x) + small.l1 @ np.abs(x - small.kink)
        return float(own) + self._total(None, self._magnitudes)

    @cached_property
    def size(self) -> float:
        """What the gap is relative to."""
        return max(abs(self.objective), CANCELLATION * self.magnitude)

    @cached_property
    def rounding(self) -> float:
        """How far rounding can move the objective."""
        return ROUNDING * (self.magnitude + self._total(None, self._sensitivities))

    @cached_property
    def dust(self) -> float:
        """Where a penalty alone is minimised, its unknowns can vanish beside others that do not.

        Those others may be in far larger units, as a sum of squares is, so their size counts only up to 1.
        """
        pairs = zip(self.requests, self.summaries, strict=True)
        if any(request.term.bound is None and summary.value for request, summary in pairs):
            return 0.0
        slopes = np.abs(self.small.q) + self.small.l1
        return 1e-20 * slopes[slopes > 0].min() * min(np.abs(self.x).max(), 1.0) if slopes.any() else 0.0

    @cached_property
    def violation(self) -> float:
        """Of the small part's constraints."""
        return self.small.violation(self.x)

    @cached_property
    def excesses(self) -> dict[int, float]:
        """How far each sum of terms lies above its bound."""
        return {bound: max(self._total(bound, self.values) - self.x[bound], 0.0) for bound in self._bounds}

    @cached_property
    def scales(self) -> dict[int, float]:
        """What each excess is relative to."""
        return {bound: size if (size := self.bound_size(bound)) > 1e-150 else 1.0 for bound in self._bounds}

    @property
    def strain(self) -> float:
        """The most by which the step to here has changed a row's curvature, as a logarithm."""
        return max(summary.strain for summary in self.summaries)

    @property
    def finite(self) -> bool:
        return all(np.isfinite(summary.value + summary.gradient.sum()) for summary in self.summaries)

    @cached_property
    def relies_on_extension(self) -> bool:
        """Whether some score lies where its loss is replaced by a quadratic."""
        return any(
            not is_inside(request.term.loss, summary.least, summary.greatest)
            for request, summary in self._pairs
        )

    @property
    def has_stiff_extension(self) -> bool:
        """Whether a domain's quadratic is so steep that rows far outside it would take many steps back."""
        losses = (request.term.loss for request in self.requests)
        return any(isinstance(loss, Extended) and 0 < loss.low < 1e10 * loss.lowest for loss in losses)

    def bound_size(self, bound: int) -> float:
        sizes = self._total(bound, self._magnitudes) + 1e-5 * self._total(bound, self._sensitivities)
        return sizes + abs(self.x[bound])

    def tangent(self, k: int) -> tuple[Array, Array]:
        """A term's θ and gradient."""
        return self.requests[k].theta, self.summaries[k].gradient

    def penalty(self, prices: Prices) -> float:
        sums = sum(price * self.excesses[bound] for bound, price in prices.sums.items())
        return sums + sum(price * self.summaries[k].excess for k, price in prices.rows.items())

    def unused_worth(self, prices: Prices) -> float:
        """Of the room left in the limits. If it is much, the step was held back by its own regularisation."""
        return sum(
            price * max(self.x[j] - self._total(j, self.values), 0) for j, price in prices.sums.items()
        )

    def repair_cost(self, prices: Prices) -> float:
        """What meeting the constraints may add to the objective.

        One violation can move all that share its unknown, and the multipliers are only nearly right.
        """
        rows = [
            (price, self.summaries[k].excess, self.summaries[k].typical_score)
            for k, price in prices.rows.items()
        ]
        sums = [(price, self.excesses[bound], self.scales[bound]) for bound, price in prices.sums.items()]
        return 2 * sum(
            max((excess / scale for _, excess, scale in kind if excess), default=0.0)
            * sum(price * scale for price, _, scale in kind)
            for kind in (rows, sums)
        )

    def merit(self, prices: Prices) -> float:
        return prices.objective * self.objective + self.penalty(prices) if self.finite else np.inf

    def merit_rounding(self, prices: Prices) -> float:
        if not (prices.sums or prices.rows):
            return prices.objective * self.rounding
        sums = sum(price * self.bound_size(bound) for bound, price in prices.sums.items())
        rows = sum(price * self.summaries[k].typical_score for k, price in prices.rows.items())
        return prices.objective * self.rounding + ROUNDING * (sums + rows)

    @property
    def _pairs(self) -> list[tuple[Request, Summary]]:
        return list(zip(self.requests, self.summaries, strict=True))

    @cached_property
    def _bounds(self) -> list[int]:
        return sorted({request.term.bound for request in self.requests if request.term.bound is not None})

    @cached_property
    def _magnitudes(self) -> list[float]:
        return [request.term.finish(summary.magnitude) for request, summary in self._pairs]

    @cached_property
    def _sensitivities(self) -> list[float]:
        return [
            summary.sensitivity / (np.sqrt(summary.value) or 1.0)
            if request.term.root
            else summary.sensitivity
            for request, summary in self._pairs
        ]

    def _total(self, bound: int | None, numbers: list[float]) -> float:
        terms = (request.term for request in self.requests)
        pairs = zip(terms, numbers, strict=True)
        return sum(n for term, n in pairs if term.bound == bound and not isinstance(term.loss, Nonpositive))
