"""Per-row coefficients as polynomials in the data's columns, so that y + (1 − y) is seen to be 1."""

import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from cvx_sa.arrays import Array, dense
from cvx_sa.compiler.errors import NOT_FINITE
from cvx_sa.rows.columns import Column, Derived

Monomial = tuple[Column, ...]

ROUNDING = 8 * np.finfo(float).eps


class Polynomial:
    __slots__ = ("terms",)

    def __init__(self, terms: dict[Monomial, float]):
        self.terms = terms

    @classmethod
    def of(cls, column: Column) -> "Polynomial":
        if isinstance(column, float):
            return cls({(): column} if column else {})
        return cls({(column,): 1.0})

    @classmethod
    def _collected(cls, terms: Iterable[tuple[Monomial, float]]) -> "Polynomial":
        total: dict[Monomial, float] = {}
        for monomial, coefficient in terms:
            both = total.pop(monomial, 0.0) + coefficient
            if not abs(both) < ROUNDING * abs(coefficient) and both:
                total[monomial] = both
        return cls(total)

    def __bool__(self) -> bool:
        return bool(self.terms)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(frozenset(self.terms.items()))

    def __add__(self, other: "Polynomial") -> "Polynomial":
        return self._collected([*self.terms.items(), *other.terms.items()])

    def __sub__(self, other: "Polynomial") -> "Polynomial":
        return self + other * -1.0

    def __mul__(self, other: "Polynomial | float") -> "Polynomial":
        if not isinstance(other, Polynomial):
            return Polynomial({monomial: c * other for monomial, c in self.terms.items()} if other else {})
        if (number := other.number) is not None:
            return self * number
        return self._collected(
            (tuple(sorted(a + b, key=repr)) if a else b, c * d)
            for a, c in self.terms.items()
            for b, d in other.terms.items()
        )

    @property
    def number(self) -> float | None:
        """Its value, if that is the same in every row."""
        return self.terms.get(()) if len(self.terms) == 1 else None if self.terms else 0.0

    def leading(self) -> tuple[Monomial, float]:
        if len(self.terms) == 1:
            return next(iter(self.terms.items()))
        return max(self.terms.items(), key=lambda term: (len(term[0]), list(map(repr, term[0]))))

    def monic(self) -> "Polynomial":
        lead = self.leading()[1]
        return Polynomial({factors: 1.0 if c is lead else c / lead for factors, c in self.terms.items()})

    def over(self, divisor: "Polynomial") -> "Polynomial | None":
        """The quotient, if long division leaves nothing."""
        factors, scale = divisor.leading()
        quotient, rest = ZERO, self
        while rest:
            monomial, coefficient = rest.leading()
            left = list(monomial)
            for factor in factors:
                if factor not in left:
                    return None
                left.remove(factor)
            step = Polynomial({tuple(left): coefficient / scale})
            quotient, rest = quotient + step, rest - step * divisor
            rest.terms.pop(monomial, None)  # it cancels, unless a coefficient is not finite
        return quotient

    def reciprocal(self) -> "Polynomial":
        number = self.number
        return Polynomial.of(Derived(np.reciprocal, (self.column(),)) if number is None else _inverse(number))

    def column(self) -> Column:
        if not all(map(math.isfinite, self.terms.values())):
            raise ValueError(NOT_FINITE)
        products = [
            _chain(operator.mul, factors if coefficient == 1 and factors else (float(coefficient), *factors))
            for factors, coefficient in self.terms.items()
        ]
        return _chain(operator.add, products) if products else 0.0


ZERO = Polynomial({})
ONE = Polynomial.of(1.0)


def pick(matrix: Column, place: int) -> Polynomial:
    """One column of a per-row matrix."""
    return Polynomial.of(Derived(_pick, (matrix, float(place))))


def indicator(labels: Column, label: int) -> Polynomial:
    return Polynomial.of(Derived(_indicator, (labels, float(label))))


def side_by_side(entries: Sequence[Polynomial], ruler: Column) -> Column:
    """The matrix with these columns. `ruler` is any column of the same rows, for their number."""
    terms = [entry.leading() for entry in entries if len(entry.terms) == 1]
    picks = [factors[0] for factors, scale in terms if len(factors) == 1 and scale == terms[0][1]]
    inputs = [column.inputs for column in picks if isinstance(column, Derived) and column.function is _pick]
    if len(inputs) == len(entries) and len({matrix for matrix, _ in inputs}) == 1:
        chosen = Derived(_pick_several, (inputs[0][0], *(place for _, place in inputs)))
        return (Polynomial.of(chosen) * terms[0][1]).column()
    return Derived(_stack, (ruler, *(entry.column() for entry in entries)))


def _inverse(number: float) -> float:
    return 1 / number if number else np.inf


def _chain(function: Any, columns: Sequence[Column]) -> Column:
    return functools.reduce(lambda left, right: Derived(function, (left, right)), columns)


def _pick(matrix: Any, place: float) -> Array:
    return dense(matrix[:, int(place) : int(place) + 1])[:, 0]


def _pick_several(matrix: Any, *places: float) -> Any:
    wanted = np.array(places, dtype=int)
    return matrix[:, wanted[0] : wanted[-1] + 1] if (np.diff(wanted) == 1).all() else matrix[:, wanted]


def _indicator(labels: Array, label: float) -> Array:
    return (labels == label).astype(float)


def _stack(ruler: Any, *columns: Any) -> Array:
    matrix = np.empty((len(columns), ruler.shape[0]))
    for place, column in enumerate(columns):
        matrix[place] = column
    return matrix.T
