"""Grows a program in the step dx from a centre: more unknowns, costs, constraints and live rows."""

from dataclasses import dataclass, field, replace

import numpy as np
import scipy.sparse as sp

from cvx_sa.arrays import Array, Matrix, block, dense
from cvx_sa.ipm.balancing import balanced_at
from cvx_sa.ipm.program import Duals, Hinges, Program

DENSE_ENTRIES = 250_000  # below this a sparse matrix costs more to build than it saves

Block = tuple[Array, Matrix]  # columns, and a matrix over them


@dataclass
class Row:
    """A linear function of the unknowns that is at most 0, or the objective if it has no index."""

    index: int | None
    constant: float = 0.0
    entries: list[tuple[Array, Array]] = field(default_factory=list)

    def add(self, columns: Array, values: Array) -> None:
        self.entries.append((columns, values))

    def multiplier(self, duals: Duals) -> float:
        return 1.0 if self.index is None else float(duals.z[self.index])

    def vector(self, size: int) -> Array:
        total = np.zeros(size)
        for columns, values in self.entries:
            total[columns] += values
        return total


class Builder:
    def __init__(self, small: Program, centre: Array, sums: int):
        """`sums` is the number of rows that gather terms. They follow the small part's nonnegative rows."""
        self.centre = centre
        # The shift to the centre would round off the smaller base of a lopsided cone.
        self.small, self._restore = balanced_at(small, centre)
        self.size = small.size
        self.objective = Row(None)
        first = small.cones.zero + small.cones.nonneg
        self.sums = [Row(first + k) for k in range(sums)]
        self.hinges: list[Hinges] = []
        self.magnitude = 0.0  # of the objective's smooth terms
        self._squares: list[tuple[Array, Matrix]] = []
        self._nonneg: list[tuple[list[Block], Array]] = []
        self._second_order: list[tuple[list[Block], Array]] = []
        self._cone_sizes: list[int] = []

    def unknowns(self, count: int) -> Array:
        self.size += count
        return np.arange(self.size - count, self.size)

    def add_square(self, columns: Array, matrix: Matrix) -> None:
        """Adds ½ uᵀ matrix u to the objective, for the unknowns u in these columns."""
        self._squares.append((columns, matrix))

    def add_nonneg(self, blocks: list[Block], constant: Array) -> int:
        """Requires Σ blocks + constant >= 0. Returns a handle for `nonneg_duals`."""
        self._nonneg.append((blocks, constant))
        return len(self._nonneg) - 1

    def add_second_order(self, blocks: list[Block], constant: Array, size: int) -> int:
        """Requires each `size` entries of Σ blocks + constant to lie in a cone. Returns a handle."""
        self._second_order.append((blocks, constant))
        self._cone_sizes += [size] * (len(constant) // size)
        return len(self._second_order) - 1

    def program(self, with_objective: bool = True) -> Program:
        """The objective is the change from the centre, so a small decrease suffers no cancellation."""
        small, centre, own = self.small, self.centre, np.arange(self.small.size)
        kink = small.kink - centre
        q, l1, squares = self.objective.vector(self.size), np.zeros(self.size), self._squares
        if with_objective:
            q[own] += small.q + small.P @ centre
            l1[own] = small.l1
            squares = [(own, small.P), *squares]
        P = _assemble([(columns, columns, matrix) for columns, matrix in squares], (self.size, self.size))

        added = [*self._sum_rows(), *self._nonneg, *self._second_order]
        nonneg = len(self.sums) + sum(len(constant) for _, constant in self._nonneg)
        total = len(small.h) + nonneg + sum(self._cone_sizes)
        first = small.cones.zero + small.cones.nonneg
        self._small_rows = np.concatenate([np.arange(first), np.arange(total - len(small.h) + first, total)])
        # Added second-order cones go before the small part's, so all added rows are adjacent.
        pieces, h = [(self._small_rows, own, small.G)], np.empty(total)
        h[self._small_rows] = small.h - small.G @ centre
        self._places = []
        for blocks, constant in added:
            rows = np.arange(first, first := first + len(constant))
            pieces += [(rows, columns, -matrix) for columns, matrix in blocks]
            h[rows] = constant
            self._places.append(rows)
        cones = replace(
            small.cones, nonneg=small.cones.nonneg + nonneg, soc=(*self._cone_sizes, *small.cones.soc)
        )

        def padded(values: Array, fill: float) -> Array:
            return np.concatenate([values, np.full(self.size - small.size, fill)])

        return Program(
            P,
            q,
            self.objective.constant - float(l1[own] @ np.abs(kink)),
            l1,
            padded(kink, 0.0),
            padded(small.lower - centre, -np.inf),
            padded(small.upper - centre, np.inf),
            _assemble(pieces, (total, self.size)),
            h,
            cones,
            tuple(self.hinges),
            padded(centre, 0.0),
            self.magnitude,
        )

    def small_duals(self, duals: Duals) -> Duals:
        size = self.small.size
        return self._restore(Duals(duals.z[self._small_rows], duals.lower[:size], duals.upper[:size]))

    def nonneg_duals(self, z: Array, handle: int) -> Array:
        return z[self._places[len(self.sums) + handle]]

    def second_order_duals(self, z: Array, handle: int) -> Array:
        return z[self._places[len(self.sums) + len(self._nonneg) + handle]]

    def point(self, step: Array) -> Array:
        """The centre plus the step, exactly on each kink or bound that the step ends on."""
        step = step[: self.small.size]
        x = self.centre + step
        for edge in (self.small.kink, self.small.lower, self.small.upper):
            x = np.where(step == edge - self.centre, edge, x)
        return np.clip(x, self.small.lower, self.small.upper)

    def _sum_rows(self) -> list[tuple[list[Block], Array]]:
        everything = np.arange(self.size)
        return [
            ([(everything, -row.vector(self.size)[None])], np.array([-row.constant])) for row in self.sums
        ]


def _assemble(pieces: list[tuple[Array, Array, Matrix]], shape: tuple[int, int]) -> Matrix:
    """The sum of matrices, each placed at its rows and columns."""
    pieces = [piece for piece in pieces if piece[2].size]  # of a sparse matrix, the count of its entries
    if len(pieces) == 1 and pieces[0][2].shape == shape and not sp.issparse(pieces[0][2]):
        return pieces[0][2]
    filled = sum(matrix.size for _, _, matrix in pieces)
    if shape[0] * shape[1] <= max(DENSE_ENTRIES, 4 * filled):
        total = np.zeros(shape)
        for rows, columns, matrix in pieces:
            total[block(rows, columns)] += dense(matrix)
        return total
    total = sp.csr_array(shape)
    for rows, columns, matrix in pieces:
        entries = sp.coo_array(matrix)
        total = total + sp.csr_array((entries.data, (rows[entries.row], columns[entries.col])), shape)
    return total
