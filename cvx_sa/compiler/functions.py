"""Functions of one row, and the algebra that brings the many spellings of one to the same form."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cvx_sa.compiler.affine import Affine
from cvx_sa.compiler.errors import NoRule
from cvx_sa.compiler.indices import Index
from cvx_sa.compiler.polynomial import ONE, ZERO, Polynomial
from cvx_sa.losses.base import Loss
from cvx_sa.losses.piecewise_linear import Hinge, Maximum, Nonpositive
from cvx_sa.rows.columns import Column

MAX_PIECES = 1024


@dataclass(frozen=True)
class Shared:
    """A convex or concave scalar that every row holds. Left as a tree, it can still become a penalty."""

    key: int
    expr: Any = field(compare=False)


class Product(NamedTuple):
    """data_i · θ(x), or the scalar θ(x) without data."""

    data: Column | None
    theta: Affine | Shared


@dataclass(frozen=True)
class Mark:
    """A zero added to entries of a constraint. The Lagrangian's derivative in it is their dual."""

    constraint: int
    index: Index


OFFSET = "offset"


class Score(dict[Any, Polynomial]):
    """An affine function of a row: the per-row coefficient of each Product, each Mark and the OFFSET."""

    def __add__(self, other: "Score") -> "Score":
        total = Score(self)
        for key, coefficient in other.items():
            total[key] = total[key] + coefficient if key in total else coefficient
            if not total[key]:
                del total[key]
        return total

    def __sub__(self, other: "Score") -> "Score":
        return self + other * -1.0

    def __mul__(self, factor: Polynomial | float) -> "Score":
        return Score({key: coefficient * factor for key, coefficient in self.items()} if factor else {})

    @classmethod
    def fixed(cls, offset: Polynomial) -> "Score":
        return cls({OFFSET: offset} if offset else {})

    @classmethod
    def shared(cls, scalar: Affine) -> "Score":
        """Normalised, so that b and 2·b + 1 hold the same Product."""
        score = cls.fixed(Polynomial.of(float(scalar.constant[0])))
        if scalar.values.any():
            scale = float(scalar.values[scalar.values != 0][0])
            theta = Affine(scalar.rows, scalar.columns, scalar.values / scale, Affine.fixed(0.0).constant)
            score[Product(None, theta)] = Polynomial.of(scale)
        return score

    @property
    def offset(self) -> Polynomial:
        return self.get(OFFSET, ZERO)

    def only(self, kind: type) -> "Score":
        return Score({key: coefficient for key, coefficient in self.items() if isinstance(key, kind)})

    def unmarked(self) -> "Score":
        return Score({key: coefficient for key, coefficient in self.items() if not isinstance(key, Mark)})

    def share_of(self, other: "Score") -> Polynomial | None:
        """The multiple of `other` that matches this score in other's main Product."""
        main = min(other.only(Product), key=lambda product: product.data is None, default=None)
        return None if main is None else self.get(main, ZERO).over(other[main])

    def as_line(self, other: "Score") -> tuple[float, float] | None:
        """Numbers (a, b) with self = a·other + b, marks aside."""
        share = self.share_of(other)
        if share is None or share.number is None:
            return None
        rest = (self - other * share).unmarked()
        if rest.keys() - {OFFSET} or rest.offset.number is None:
            return None
        return share.number, rest.offset.number


class Summand(NamedTuple):
    """weight_i·loss(scores_i). With the loss Nonpositive it is a domain, whatever its weight."""

    loss: Loss
    weight: Polynomial
    scores: tuple[Score, ...]

    def scaled(self, factor: Polynomial | float) -> "Summand":
        """A factor of zero leaves the loss's domain, as in CVXPY."""
        if isinstance(self.loss, Nonpositive):
            return self
        if not factor and has_domain(self.loss):
            return Summand(Nonpositive(), ONE, (self.scores[-1] * -1.0,))
        return self._replace(weight=self.weight * factor)


@dataclass(frozen=True)
class RowFunction:
    linear: Score = field(default_factory=Score)
    summands: tuple[Summand, ...] = ()

    @classmethod
    def of(cls, loss: Loss, *scores: Score) -> "RowFunction":
        return cls(Score(), (Summand(loss, ONE, scores),))

    @classmethod
    def fixed(cls, offset: Polynomial) -> "RowFunction":
        return cls(Score.fixed(offset))

    @classmethod
    def sum(cls, functions: Iterable["RowFunction"]) -> "RowFunction":
        return sum(functions, cls())

    def __add__(self, other: "RowFunction") -> "RowFunction":
        return RowFunction(self.linear + other.linear, self.summands + other.summands)

    def __sub__(self, other: "RowFunction") -> "RowFunction":
        return self + other * -1.0

    def __mul__(self, factor: Polynomial | float) -> "RowFunction":
        scaled = (summand.scaled(factor) for summand in self.summands)
        return RowFunction(self.linear * factor, tuple(summand for summand in scaled if summand.weight))

    def scores(self) -> list[Score]:
        return [self.linear, *(score for summand in self.summands for score in summand.scores)]

    def affine(self, inside: str) -> Score:
        if self.summands:
            raise nested(self.summands[0].loss, inside)
        return self.linear

    def pieces(self, inside: str) -> list[Score]:
        """The affine functions whose largest it is, given that it is convex."""
        pieces = [self.linear]
        for loss, weight, scores in self.summands:
            if not isinstance(loss, Hinge | Maximum) or (weight.number or 0) < 0:
                raise nested(loss, inside)
            options = (Score(), *scores) if isinstance(loss, Hinge) else scores
            if len(pieces) * len(options) > MAX_PIECES:
                raise NoRule(f"{inside} takes a sum of many kinks in each row")
            pieces = [piece + option * weight for piece in pieces for option in options]
            pieces = _envelope(pieces) or pieces
        return pieces


def has_domain(loss: Loss) -> bool:
    return isinstance(loss, Nonpositive) or getattr(loss, "positive_domain", False)


def largest(pieces: Sequence[Score]) -> RowFunction:
    """A chain of hinges if the pieces are lines in one score, and otherwise a loss of several scores."""
    chain = _envelope(pieces) or pieces
    if len(chain) > 2 and not _envelope(chain):
        return around_common_part(lambda scores: RowFunction.of(Maximum(), *scores), chain)
    # From a piece that is zero, if there is one, pos(|r| − ε) needs no linear part.
    base = min(range(len(chain)), key=lambda place: len(chain[place].unmarked()))
    steps = [*itertools.pairwise(chain[base:]), *itertools.pairwise(chain[base::-1])]
    return RowFunction(chain[base], tuple(Summand(Hinge(), ONE, (far - near,)) for near, far in steps))


def around_common_part(rule: Callable[[list[Score]], RowFunction], scores: Sequence[Score]) -> RowFunction:
    """For a rule with f(z + c) = f(z) + c: what all the scores hold stays outside the loss."""
    common = Score()
    for key, coefficient in scores[0].items():
        others = [score.get(key, ZERO).terms.items() for score in scores[1:]]
        terms = dict(term for term in coefficient.terms.items() if all(term in other for other in others))
        if terms:
            common[key] = Polynomial(terms)
    return rule([score - common for score in scores]) + RowFunction(common)


def _envelope(pieces: Sequence[Score]) -> list[Score] | None:
    """If the pieces differ by lines in one score: those that are ever the largest, in order of slope."""
    differences = [piece - pieces[0] for piece in pieces]
    ruler = next((difference for difference in differences if difference.only(Product)), None)
    if ruler is None:
        return None
    lines = []
    for place, difference in enumerate(differences):
        if (line := difference.as_line(ruler)) is None:
            return None
        lines.append((*line, place))
    kept: list[tuple[float, float, int]] = []
    for a, b, place in sorted(lines):
        while kept and (kept[-1][0] == a or (len(kept) > 1 and _is_hidden(kept[-2], kept[-1], a, b))):
            kept.pop()
        kept.append((a, b, place))
    return [pieces[place] for *_, place in kept]


def _is_hidden(left: tuple[float, ...], middle: tuple[float, ...], a: float, b: float) -> bool:
    """Whether the steepest line (a, b) overtakes the left one no later than the middle one does."""
    return (left[1] - b) * (middle[0] - left[0]) <= (left[1] - middle[1]) * (a - left[0])


def nested(loss: Loss, inside: str) -> NoRule:
    return NoRule(
        f"the {loss.name} loss of each row is inside {inside}, and no loss is their composition",
        "apply one loss to an affine expression, or bound that expression in place of its loss",
    )
