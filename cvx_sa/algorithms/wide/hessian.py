"""The Newton matrix on a working set: its products, and conjugate gradients."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from cvx_sa.algorithms.wide.bend import Bend
from cvx_sa.algorithms.wide.correlations import Operator
from cvx_sa.algorithms.wide.design import Design
from cvx_sa.algorithms.wide.factor import Factor, factor_price
from cvx_sa.algorithms.wide.objective import Objective, Point
from cvx_sa.algorithms.wide.outline import Outline
from cvx_sa.arrays import Array

MOST_PRODUCTS = 500  # for one linear system
FEW_PRODUCTS = 5  # that a system needs even with a recent factor


@dataclass
class Preconditioners:
    """What earlier Newton matrices leave for later ones, each with the rows' curvatures at the time."""

    outline: Outline | None = None
    outlined: list[Array] = field(default_factory=list)
    factor: Factor | None = None
    factored: list[Array] = field(default_factory=list)
    regret: float = 0.0  # products that a new factor would have saved
    patience: float = 0.0  # products that are known to be too few with an outline


class Hessian:
    """Σ bends + P + diag(extra).

    An outline or an old factor preconditions it, until that has cost as much as a new factor would.
    """

    def __init__(
        self,
        objective: Objective,
        point: Point,
        unknowns: Array,
        designs: list[Design],
        damping: float,
        spend: Callable[[], bool],
        kept: Preconditioners,
    ):
        whole = [each.curvature(z) for each, z in zip(objective.sums, objective.scores(point.x), strict=True)]
        self.bends = _restricted(whole, designs)
        self.P, self.extra = objective.P[unknowns][:, unknowns], damping * objective.metric[unknowns]
        self._objective, self._unknowns, self._spend, self._kept = objective, unknowns, spend, kept
        self._curvatures = [bend.traces for bend in whole]
        self._whole = max((bend.design for bend in whole), key=lambda design: design.entries)
        if (
            kept.outline is None
            or not kept.outline.covers(unknowns, self._is_loose(unknowns))
            or self._changed(kept.outlined, 2)
        ):
            kept.outline, kept.outlined = self._new_outline(whole, designs), self._curvatures
        self._outline = kept.outline
        self._last: tuple[Array, Operator] | None = None
        self.diagonal = self._outline.diagonal(unknowns) + self.P.diagonal() + self.extra

    def times(self, direction: Array) -> Array:
        return sum(bend.times(direction) for bend in self.bends) + self.P @ direction + self.extra * direction

    def solve(self, right: Array, free: Array, target: float) -> Array:
        """Moves the free unknowns until the residual's square, scaled by the diagonal, is below target."""
        solution, residual, kept = np.zeros_like(right), right * free, self._kept
        if not free.any() or self._descend_cheaply(solution, residual, free, target) or not self._spend():
            return solution
        kept.factor = Factor(self.bends, self.P, self.diagonal, self._unknowns, self._objective.pool)
        kept.factored, kept.regret = self._curvatures, 0.0
        precondition = kept.factor.inverse(self._unknowns[free], self.extra[free])
        self._descend(solution, residual, precondition, free, target, 50)
        return solution

    def guess(self, right: Array, free: Array) -> Array:
        """What `solve` would roughly give, without a pass."""
        solution = np.zeros_like(right)
        solution[free] = self._outlined(free)(right[free])
        return solution

    def _descend_cheaply(self, solution: Array, residual: Array, free: Array, target: float) -> bool:
        """With an old factor or the outline. False if it is time for a new factor."""
        kept, unknowns, price = self._kept, self._unknowns[free], factor_price(self.bends)
        old = self._old_factor(unknowns, price)
        if not (kept.regret < price and (old or price > 2 * kept.patience)):
            return False
        precondition = old.inverse(unknowns, self.extra[free]) if old else self._outlined(free)
        most = int(min(price - kept.regret + FEW_PRODUCTS, MOST_PRODUCTS))
        products = self._descend(solution, residual, precondition, free, target, most)
        kept.regret += max(products - FEW_PRODUCTS, 0)
        if products < most or kept.regret + 1 < price:
            return True
        kept.patience = kept.patience if old else products
        return False

    def _old_factor(self, unknowns: Array, price: float) -> Factor | None:
        """If it is worth a try. At a kink, each row that has changed since costs a product."""
        factor = self._kept.factor
        if factor is None or not factor.covers(unknowns):
            return None
        return (
            None if self._objective.kinked and self._changed(self._kept.factored, 4) > price / 2 else factor
        )

    def _outlined(self, free: Array) -> Operator:
        if self._last is None or not np.array_equal(self._last[0], free):
            extra = (self.P.diagonal() + self.extra)[free]
            self._last = free.copy(), self._outline.inverse(self._unknowns[free], extra, self._whole)
        return self._last[1]

    def _descend(
        self, solution: Array, residual: Array, precondition: Operator, free: Array, target: float, most: int
    ) -> int:
        """Conjugate gradients, in place. Gives the count of products."""
        direction, last, inverse = np.zeros_like(solution), 1.0, free / self.diagonal
        for products in range(most):
            if residual @ (inverse * residual) <= target or not self._spend():
                return products
            preconditioned = precondition(residual[free])
            energy = float(residual[free] @ preconditioned)
            direction[free] = preconditioned + energy / last * direction[free]
            product = self.times(direction)
            curvature = direction @ product
            if not (energy > 0 and curvature > 0):  # only rounding is left
                return products
            solution += energy / curvature * direction
            residual -= energy / curvature * product
            last = energy
        return most

    def _changed(self, old: list[Array], ratio: float) -> int:
        """The count of rows whose curvature has moved by more than this ratio."""
        pairs = zip(old, self._curvatures, strict=True)
        return sum(int(np.count_nonzero((a > ratio * b) | (b > ratio * a))) for a, b in pairs)

    def _new_outline(self, whole: list[Bend], designs: list[Design]) -> Outline:
        """Of all unknowns, where that reads no more data, since it then serves later working sets too."""
        size, unknowns = self._objective.small.size, self._unknowns
        reads_all = all(a.design.entries == b.entries for a, b in zip(whole, designs, strict=True))
        if reads_all and size > len(unknowns) > size / 10 and not self._objective.kinked:
            return Outline(_restricted(whole, [bend.design for bend in whole]), np.arange(size), False)
        return Outline(self.bends, unknowns, self._is_loose(unknowns))

    def _is_loose(self, unknowns: Array) -> bool:
        """Whether no kink or bound can fix any of them."""
        small = self._objective.small
        return not small.l1[unknowns].any() and bool(
            np.isinf([small.lower[unknowns], small.upper[unknowns]]).all()
        )


def _restricted(whole: list[Bend], designs: list[Design]) -> list[Bend]:
    """The bends that are left on these designs, the largest sum's first."""
    pairs = sorted(zip(whole, designs, strict=True), key=lambda pair: -pair[0].design.entries)
    bends = (bend.on(design, bend.design.strips[0].table.room) for bend, design in pairs if design.entries)
    return [bend for bend in bends if bend.design.entries]
