"""From a function of one row to the model's terms: one for each loss of each score, with its tilt."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cvx_sa.compiler.affine import Affine
from cvx_sa.compiler.errors import NOT_FINITE
from cvx_sa.compiler.functions import Mark, Product, RowFunction, Score, Shared, Summand
from cvx_sa.compiler.polynomial import ONE, ZERO, Polynomial, side_by_side
from cvx_sa.compiler.shelf import Shelf, Table
from cvx_sa.losses.base import Loss
from cvx_sa.losses.logistic import Logistic
from cvx_sa.losses.piecewise_linear import Hinge, Linear, Nonpositive
from cvx_sa.model import Part, Term
from cvx_sa.rows.columns import Column, Field, keys


@dataclass
class Merged:
    """`marks` holds, for each score, the weight times that score's derivative in each Mark."""

    loss: Loss
    weight: Polynomial
    scores: tuple[Score, ...]
    marks: list[Score]
    tilts: list[Polynomial] = field(default_factory=list)

    @classmethod
    def linear(cls, score: Score) -> "Merged":
        return cls(Linear(), ONE, (score,), [Score()], [ZERO])


@dataclass(frozen=True)
class Draft:
    """A term before the number of unknowns is known. Equal drafts give the same Term object."""

    loss: Loss
    table: Table
    parts: tuple[Part, ...]
    theta: Affine
    offset: Column
    weight: Column
    tilt: Column
    scores: int
    bound: int | None = None
    root: bool = False
    marks: tuple[Score, ...] = field(default=(), compare=False)

    def keys(self) -> set[int]:
        columns = [self.offset, self.weight, self.tilt]
        columns += [column for part in self.parts for column in (part.data, part.scale) if column is not None]
        columns += [share.column() for marks in self.marks for share in marks.values()]
        return set().union(*map(keys, columns))

    def term(self, rows: Any, size: int) -> Term:
        coefficients, shift = self.theta.sparse(size), self.theta.constant
        if not (np.isfinite(self.theta.values).all() and np.isfinite(shift).all()):
            raise ValueError(NOT_FINITE)
        own = self.offset, self.weight, self.tilt, self.scores, self.bound, self.root
        return Term(self.loss, rows, self.parts, coefficients, shift, *own)


def merge(function: RowFunction) -> tuple[list[Merged], Score]:
    """The distinct losses, and the linear part that none of them can carry as a tilt."""
    merged: list[Merged] = []
    rest = function.linear
    for summand in function.summands:
        for target in merged:
            if ratio := _ratio(summand, target):
                break
        else:
            target, ratio = Merged(summand.loss, ZERO, tuple(s.unmarked() for s in summand.scores), []), 1.0
            target.marks = [Score() for _ in summand.scores]
            merged.append(target)
        if ratio < 0:  # both losses that come here have loss(z) = loss(−z) + z
            rest += summand.scores[0] * summand.weight
        target.weight += summand.weight * abs(ratio)
        for j, score in enumerate(summand.scores):
            target.marks[j] += score.only(Mark) * summand.weight * float(np.sign(ratio))
    for target in merged:
        for score in target.scores:
            tilt = None if isinstance(target.loss, Nonpositive) else rest.share_of(score)
            target.tilts.append(tilt or ZERO)
            rest -= score * target.tilts[-1]
    return merged, rest


def _ratio(summand: Summand, target: Merged) -> float:
    """The number by which the target's score must be multiplied to give the summand's; 0 if they differ."""
    if summand.loss != target.loss or len(target.scores) > 1 or isinstance(target.loss, Nonpositive):
        return 0.0
    ratio, shift = summand.scores[0].as_line(target.scores[0]) or (0.0, 0.0)
    scales = (
        isinstance(target.loss, Hinge) or ratio == 1 or (isinstance(target.loss, Logistic) and ratio == -1)
    )
    return ratio if scales and not shift else 0.0


def draft(merged: Merged, table: Table, resolve: Callable[[Any], Affine], shelf: Shelf) -> Draft:
    """Products of the same data and per-row scale become one part, within a score and across scores."""
    groups: dict[tuple[Column | None, Polynomial], dict[int, Affine]] = {}
    for j, score in enumerate(merged.scores):
        for (data, theta), coefficient in score.only(Product).items():
            lead = coefficient.leading()[1]
            own = (resolve(theta.expr) if isinstance(theta, Shared) else theta) * lead
            thetas = groups.setdefault((data, coefficient.monic()), {})
            thetas[j] = thetas[j] + own if j in thetas else own
    groups = groups or {(None, ONE): {0: Affine.fixed(0.0)}}
    ordered = sorted(groups.items(), key=lambda group: group[0][0] is None)
    parts = tuple(
        Part(data, next(iter(thetas.values())).size, scale.column(), tuple(thetas))
        for (data, scale), thetas in ordered
    )

    def by_score(entries: Sequence[Polynomial]) -> Column:
        if not merged.loss.multiscore or (entries[0].number is not None and len(set(entries)) == 1):
            return entries[0].column()
        read = [keys(entry.column()) for entry in entries] + [keys(part.data) for part in parts]
        return side_by_side(
            entries, next((Field(min(own)) for own in read if own), None) or shelf.ruler(table)
        )

    theta = Affine.stack([theta for _, thetas in ordered for theta in thetas.values()])
    offset, tilt = by_score([score.offset for score in merged.scores]), by_score(merged.tilts)
    weight, count = merged.weight.column(), len(merged.scores)
    return Draft(merged.loss, table, parts, theta, offset, weight, tilt, count, marks=tuple(merged.marks))
