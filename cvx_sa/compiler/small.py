"""Gathers the small part, and assembles it into a Program."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from cvx_sa.arrays import Array, Matrix
from cvx_sa.compiler.affine import Affine
from cvx_sa.compiler.errors import NOT_FINITE, NoRule
from cvx_sa.ipm.program import Cones, Duals, Program

DENSE_ENTRIES = 20_000  # a matrix up to this size is dense
ZERO, NONNEG, SOC, PSD, EXP, POWER = range(6)  # the order of the cones in G


class Block(NamedTuple):
    """The constraint −excess in some cones of one kind. The owner reads its dual."""

    kind: int
    excess: Affine
    owner: Any = None
    cones: tuple[Any, ...] = ()  # as Cones lists them


@dataclass
class Small:
    """Everything is appended, so that a rule that gives up halfway can be undone."""

    ends: list[int] = field(default_factory=lambda: [0])
    linear: list[Affine] = field(default_factory=list)
    quadratic: list[tuple[Array, Array, Array]] = field(default_factory=list)  # entries of P
    absolute: list[Affine] = field(default_factory=list)  # Σ |entry|, of one unknown each
    limits: list[Block] = field(default_factory=list)  # inequalities in one unknown each
    blocks: list[Block] = field(default_factory=list)
    scales: list[Affine] = field(default_factory=list)  # unknowns that must start above zero

    @property
    def size(self) -> int:
        return self.ends[-1]

    def unknowns(self, size: int = 1) -> Affine:
        self.ends.append(self.size + size)
        return Affine.unknowns(self.ends[-2], size)

    def at_most_zero(self, excess: Affine, owner: Any = None) -> None:
        single = excess.separate()
        if single is not None and len(single.rows) == excess.size:
            self.limits.append(Block(NONNEG, single, owner))
        else:
            self.blocks.append(Block(NONNEG, excess, owner))

    def above(self, floors: list[Affine], size: int) -> Affine:
        """New unknowns that are at least each of the floors."""
        bound = self.unknowns(size)
        for floor in floors:
            count = max(size, floor.size)
            self.at_most_zero(floor.spread(count) - bound.spread(count))
        return bound

    def norm(self, entries: Affine) -> Affine:
        bound = self.unknowns()
        self.blocks.append(Block(SOC, Affine.stack([bound, entries]) * -1.0, None, (entries.size + 1,)))
        return bound

    def separated(self, entries: Affine) -> Affine:
        """The same with one unknown an entry at most, through new unknowns if need be."""
        return entries.separate() or self._copied(entries)

    def plain(self, entries: Affine) -> Affine:
        """The same as unknowns, through new ones if need be."""
        is_plain = np.array_equal(entries.rows, np.arange(entries.size)) and (entries.values == 1).all()
        return entries if is_plain and not entries.constant.any() else self._copied(entries)

    def _copied(self, entries: Affine) -> Affine:
        copies = self.unknowns(entries.size)
        self.blocks.append(Block(ZERO, entries - copies))
        return copies

    def positive(self, scale: Affine) -> Affine:
        """A perspective's scale."""
        scale = self.separated(scale)
        self.at_most_zero(scale * -1.0)
        self.scales.append(scale)
        return scale

    def add_squares(self, entries: Affine, weights: Array) -> None:
        """Adds Σ weight·entry² to the objective."""
        e = self.separated(entries)
        slopes = 2 * weights[e.rows] * e.values
        self.quadratic.append((e.columns, e.columns, slopes * e.values))
        self._add_slopes(e, slopes * e.constant[e.rows], weights @ e.constant**2)

    def add_form(self, entries: Affine, matrix: Matrix) -> None:
        """Adds entriesᵀ·matrix·entries to the objective."""
        e = self.separated(entries)
        both = (matrix + matrix.T)[e.rows][:, e.rows]
        i, j = both.nonzero()
        values = np.ravel(both[i, j]) if len(i) else np.zeros(0)
        self.quadratic.append((e.columns[i], e.columns[j], values * e.values[i] * e.values[j]))
        pull = matrix @ e.constant + matrix.T @ e.constant
        self._add_slopes(e, pull[e.rows] * e.values, pull @ e.constant / 2)

    def _add_slopes(self, entries: Affine, slopes: Array, constant: float) -> None:
        if entries.constant.any():
            self.linear.append(
                Affine(np.zeros_like(entries.rows), entries.columns, slopes, np.array([constant]))
            )


@contextmanager
def undone_on_failure(*records: Any) -> Iterator[None]:
    """After NoRule, takes back what was appended to the lists and dictionaries of these dataclasses."""
    parts = [part for record in records for part in vars(record).values()]
    lengths = list(map(len, parts))
    try:
        yield
    except NoRule:
        for part, length in zip(parts, lengths, strict=True):
            while len(part) > length:
                part.popitem() if isinstance(part, dict) else part.pop()
        raise


class Assembly:
    """The Program, and the way from its duals back to each block's."""

    def __init__(self, small: Small):
        l1, kink = _kinks(small)
        n = small.size
        self._limits = small.limits
        lower, upper = bounds_of(self._limits, n)
        blocks = small.blocks
        if (lower > upper).any():  # as rows of G, the limits get a certificate
            blocks, self._limits = blocks + self._limits, []
            lower, upper = bounds_of(self._limits, n)
        self._blocks = sorted(blocks, key=lambda block: block.kind)
        rows = Affine.stack([_without_idle_rows(block) for block in self._blocks])
        objective = Affine.sum(small.linear)
        i, j, values = (np.concatenate(each) for each in zip(*small.quadratic or [_NO_ENTRIES], strict=True))
        numbers = [objective.values, objective.constant, values, l1, kink, rows.values, rows.constant]
        if (
            not all(np.isfinite(each).all() for each in numbers)
            or not (lower < np.inf).all()
            or not (upper > -np.inf).all()
        ):
            raise ValueError(NOT_FINITE)
        P = _matrix(Affine(i, j, values, np.zeros(n)), n)
        l1, kink = (np.concatenate([each, np.zeros(n - len(each))]) for each in (l1, kink))
        q, constant = objective.dense(n)[0], float(objective.constant[0])
        self.program = Program(
            P, q, constant, l1, kink, lower, upper, _matrix(rows, n), -rows.constant, self._cones()
        )

    def duals(self, duals: Duals) -> dict[Any, list[Array]]:
        """Each owner's multipliers, block by block."""
        found: dict[Any, list[Array]] = {}
        start = 0
        for block in self._blocks:
            found.setdefault(block.owner, []).append(duals.z[start : start + block.excess.size])
            start += block.excess.size
        # A bound's multiplier goes to one of the constraints that set it, the user's own first.
        unclaimed = np.stack([duals.lower, duals.upper])
        bounds = np.stack([self.program.lower, self.program.upper])
        claims = np.empty(bounds.shape, dtype=np.intp)
        for _, e, owner, _ in (block for block in self._limits if block.owner is not None):
            places = (e.values > 0).astype(np.intp), e.columns
            tight = np.flatnonzero(_limit(e) == bounds[places])
            places = places[0][tight], places[1][tight]
            claims[places] = tight
            dual = np.zeros(e.size)
            dual[e.rows[tight]] = (claims[places] == tight) * unclaimed[places] / np.abs(e.values[tight])
            unclaimed[places] = 0
            found[owner] = [dual]
        return found

    def _cones(self) -> Cones:
        sizes = [
            sum(block.excess.size for block in self._blocks if block.kind == kind)
            for kind in (ZERO, NONNEG, EXP)
        ]
        soc, psd, power = (
            tuple(cone for block in self._blocks if block.kind == kind for cone in block.cones)
            for kind in (SOC, PSD, POWER)
        )
        return Cones(sizes[0], sizes[1], soc, psd, sizes[2] // 3, power)


_NO_ENTRIES = np.zeros(0, dtype=np.intp), np.zeros(0, dtype=np.intp), np.zeros(0)


def bounds_of(limits: list[Block], n: int) -> tuple[Array, Array]:
    lower, upper = np.full(n, -np.inf), np.full(n, np.inf)
    for block in limits:
        e, limit = block.excess, _limit(block.excess)
        if not np.isfinite(e.values).all():
            limit = limit * np.nan
        with np.errstate(invalid="ignore"):
            np.maximum.at(lower, e.columns, np.where(e.values < 0, limit, -np.inf))
            np.minimum.at(upper, e.columns, np.where(e.values < 0, np.inf, limit))
    return lower, upper


def _limit(entries: Affine) -> Array:
    """Where each entry is zero."""
    return -entries.constant[entries.rows] / entries.values + 0.0


def _kinks(small: Small) -> tuple[Array, Array]:
    """Each coordinate's L1 weight and kink. A second kink on one coordinate takes a new unknown."""
    l1, kink = np.zeros(small.size), np.zeros(small.size)
    for e in small.absolute:
        roots = _limit(e)
        kink[e.columns] = np.where(l1[e.columns] > 0, kink[e.columns], roots)
        fits = kink[e.columns] == roots
        np.add.at(l1, e.columns[fits], np.abs(e.values[fits]))
        if len(e.rows) < e.size or not fits.all():
            small.linear.append(Affine.fixed(np.abs(np.delete(e.constant, e.rows)).sum()))
            rest = e.take(e.rows[~fits])
            if rest.size:
                small.linear.append(small.above([rest, rest * -1.0], rest.size).total())
    return l1, kink


def _without_idle_rows(block: Block) -> Affine:
    """A row that says `at most infinity` becomes 0 <= 1."""
    e = block.excess
    idle = e.constant == -np.inf
    if block.kind != NONNEG or not idle.any():
        return e
    return Affine(e.rows, e.columns, e.values * ~idle[e.rows], np.where(idle, -1.0, e.constant))


def _matrix(entries: Affine, width: int) -> Matrix:
    if entries.size * width <= max(DENSE_ENTRIES, 2 * len(entries.values)):
        return entries.dense(width)
    matrix = entries.sparse(width)
    matrix.eliminate_zeros()
    return matrix
