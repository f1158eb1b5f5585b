"""What a walk over a problem finds, besides the small part."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cvx_sa.compiler.affine import Affine
from cvx_sa.compiler.functions import RowFunction, Score
from cvx_sa.compiler.indices import Index
from cvx_sa.compiler.shelf import Table
from cvx_sa.compiler.terms import Draft


class Sum(NamedTuple):
    table: Table
    function: RowFunction
    root: bool = False
    expectation: tuple[Any, float] | None = None  # the atom, and its weight


@dataclass
class Total:
    """A convex scalar being gathered: the objective, or something to be bounded from above."""

    exact: list[Affine] = field(default_factory=list)
    sums: list[Sum] = field(default_factory=list)


class Estimate(NamedTuple):
    """weight·atom is the sum of some terms, an affine part and multiples of some scalar expressions."""

    atom: Any
    weight: float
    terms: range
    affine: Affine
    shared: list[tuple[float, Any]]


class Remainder(NamedTuple):
    """Marks in the linear part of a sum, whose multiplier is a term's, an equation's or the objective's."""

    table: Table
    marks: Score
    term: int | None
    equation: Any


class Reading(NamedTuple):
    """Entries of a slack or of a cone's argument, to be evaluated at the solution."""

    target: Any
    entries: Index
    drafts: list[Draft]


@dataclass
class Found:
    """Everything is appended, so that a rule that gives up halfway can be undone."""

    affines: dict[int, tuple[Affine, Any]] = field(default_factory=dict)
    drafts: list[Draft] = field(default_factory=list)
    noisy: list[tuple[Any, Affine, float]] = field(default_factory=list)
    objective: list[Any] = field(default_factory=list)  # for the general route, as are the constraints
    constraints: list[Any] = field(default_factory=list)
    remainders: list[Remainder] = field(default_factory=list)
    estimates: list[Estimate] = field(default_factory=list)
    readings: list[Reading] = field(default_factory=list)
    marked: list[Any] = field(default_factory=list)  # constraints whose duals come from their marks
