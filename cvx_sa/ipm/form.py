"""A program in equilibrated conic form.

    minimize ½ xᵀPx + qᵀx + constant   subject to   Ax + s = b,  s in the cones

Here x ends with one unknown t >= max(r, 0) for each weighted hinge. An l1 term is a hinge too, since
|r| = 2·max(r, 0) − r. The rows of A are those of G, the bounds, the weightless hinges, r − t <= 0 for the
weighted ones, and −t <= 0. A is never assembled unless the factorisation is sparse.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from cvx_sa.arrays import Array, Matrix, dense
from cvx_sa.ipm.cones.product import Product, row_order
from cvx_sa.ipm.equilibration import Limits, equilibrate
from cvx_sa.ipm.program import ORIGIN_SHARE, Duals, Hinges, Program
from cvx_sa.ipm.scaling import entry_sizes, reciprocal, rescale, squares, typical
from cvx_sa.lazy import Lazy

NOISE = 1e-12  # beside the largest of its kind, a smaller size is not typical, however many share it


@dataclass
class Block:
    """Rows of A that are matrix @ x[columns]."""

    rows: slice
    columns: Array
    matrix: Matrix

    @cached_property
    def magnitudes(self) -> Matrix:
        return entry_sizes(self.matrix)

    @cached_property
    def transpose(self) -> Matrix:
        return self.matrix.T


def _own_copy(matrix: Matrix) -> Matrix:
    """To scale in place, if dense. Long columns make the fastest loops, but a lazy matrix is wide anyway."""
    if isinstance(matrix, Lazy):
        return dense(matrix)
    return matrix if sp.issparse(matrix) else np.array(matrix, float, order="F")


def _above_noise(sizes: Array) -> Array:
    return sizes > NOISE * sizes.max(initial=0)


class Form:
    def __init__(
        self, program: Program, sparse: bool, trust_b: bool = True, units: Array | None = None
    ) -> None:
        """Unless `trust_b`, the right-hand sides have no say in the unit of x. `units` settle it."""
        self.program, self.n, self.trust_b, self.units = program, program.size, trust_b, units
        self._lay_out()
        convert = sp.csr_array if sparse else dense
        G, curvature = convert(program.G), program.P.diagonal()
        G = G[self.order] if (np.diff(self.order) < 0).any() else G
        matrices = [_own_copy(hinges.matrix) for hinges in program.hinges]
        spreads = list(map(self._column_sizes, program.hinges, matrices))
        row_factors, columns = self._equilibrate(G, curvature, spreads)
        self._fill_rows(G, matrices, row_factors, columns)
        self._allow_for_rounding(columns)
        self._fill_objective(curvature, columns, spreads)
        self.P = (
            rescale(convert(program.P), self.columns / self.cost, self.columns) if curvature.any() else None
        )

    def _lay_out(self) -> None:
        program = self.program
        self.order = row_order(program.cones)
        self.lower = np.flatnonzero(program.lower != -np.inf)
        self.upper = np.flatnonzero(program.upper != np.inf)
        self.kinked = np.flatnonzero(program.l1)
        end = 0

        def take(count: int) -> slice:
            nonlocal end
            end += count
            return slice(end - count, end)

        self.G_rows = take(len(program.h))
        numbered = list(enumerate(program.hinges))
        spans = {k: take(len(hinges.offset)) for k, hinges in numbered if hinges.weight is None}
        self.lower_rows, self.upper_rows = take(len(self.lower)), take(len(self.upper))
        self.kink_rows = take(len(self.kinked))
        spans |= {k: take(len(hinges.offset)) for k, hinges in numbered if hinges.weight is not None}
        self.hinge_rows = [spans[k] for k, _ in numbered]
        self.soft_rows = slice(self.kink_rows.start, end)
        self.t_rows = take(end - self.kink_rows.start)
        # Bounds and kinks are rows ±x[picks].
        self.pick_rows = slice(self.lower_rows.start, self.kink_rows.stop)
        self.picks = np.concatenate([self.lower, self.upper, self.kinked])
        self.signs = np.ones(len(self.picks))
        self.signs[: len(self.lower)] = -1
        self.cones = Product(program.cones, end - len(program.h))

    def _column_sizes(self, hinges: Hinges, matrix: Matrix) -> Array:
        mean_squares = squares(matrix, 0) / max(len(hinges.offset), 1)
        return np.sqrt(np.bincount(hinges.columns, mean_squares, self.n))

    def _joined_row(self, row: int) -> int:
        return int(np.flatnonzero(self.order == row)[0])

    def _equilibrate(self, G: Matrix, curvature: Array, spreads: list[Array]) -> tuple[Array, Array]:
        slopes = np.abs(self.program.q) + self.program.l1
        for hinges, spread in zip(self.program.hinges, spreads, strict=True):
            if hinges.weight is not None and hinges.row is None:
                slopes += hinges.weight.sum() * spread  # in a centred column, q is only the rounding of these
            elif hinges.weight is not None and hinges.row is not None:
                row = np.arange(G.shape[0])[:, None] == self._joined_row(hinges.row)
                addition = hinges.weight.sum() * spread[None]
                G = abs(G) + (
                    sp.csr_array(row) @ sp.csr_array(addition) if sp.issparse(G) else row * addition
                )
        if self.units is not None:
            terms = self.cones.pool(abs(G) @ self.units + np.abs(self.program.h[self.order]), np.maximum)
            return reciprocal(terms), self.units
        if self.program.origin is not None:  # near the optimum, q is only the rounding of such terms
            slopes = np.maximum(slopes, np.abs(curvature * self.program.origin))
            # A slope of dust would ask for a unit in which the unknown's curvature drowns the hinges.
            slopes = np.maximum(
                slopes, 0.01 * np.sqrt(np.abs(curvature) * self._hinges_cost(slopes, spreads))
            )
        proxies = [*spreads, np.sqrt(np.abs(curvature)), slopes]
        return equilibrate(G, np.array(proxies), self.cones, self._limits)

    def _hinges_cost(self, slopes: Array, spreads: list[Array]) -> float:
        """About what it costs to move their rows by as much as they are from their kinks."""
        pairs = zip(self.program.hinges, spreads, strict=True)
        costs = (
            typical(slopes * reciprocal(spread) * (spread > 0)) * np.abs(each.offset).mean()
            for each, spread in pairs
            if len(each.offset)
        )
        return max(costs, default=0.0)

    def _limits(self) -> Limits:
        """Those of the rows and the bounds are as they were before any shift to an origin."""
        p, curvature = self.program, self.program.P.diagonal()
        origin = np.zeros(self.n) if p.origin is None else p.origin
        h, bounds = p.h + p.G @ origin, np.nan_to_num(np.abs([p.lower + origin, p.upper + origin]), posinf=0)
        h *= np.abs(h) > NOISE * np.abs(p.h)
        offsets = [np.abs(hinges.offset).sum() / max(len(hinges.offset), 1) for hinges in p.hinges]
        gain = np.maximum(p.q**2 * reciprocal(curvature), curvature * origin**2)[curvature > 0].max(initial=0)
        return Limits(np.r_[h[self.order], offsets, np.sqrt(gain), 0], bounds.max(axis=0), origin)

    def _fill_rows(self, G: Matrix, matrices: list[Matrix], row_factors: Array, columns: Array) -> None:
        program = self.program
        self.factors, self.b = factors, b = np.ones(self.cones.size), np.zeros(self.cones.size)
        self.G = rescale(G, row_factors, columns)
        self.blocks = [Block(self.G_rows, np.arange(self.n), self.G)] if len(program.h) else []
        factors[self.G_rows], b[self.G_rows] = row_factors, program.h[self.order]
        factors[self.pick_rows] = 1 / columns[self.picks]
        b[self.lower_rows], b[self.upper_rows] = -program.lower[self.lower], program.upper[self.upper]
        b[self.kink_rows] = program.kink[self.kinked]
        for hinges, matrix, rows in zip(program.hinges, matrices, self.hinge_rows, strict=True):
            scales = columns[hinges.columns]
            if sp.issparse(matrix):
                factors[rows] = reciprocal(np.sqrt(squares(rescale(matrix, factors[rows], scales), 1)))
                matrix = rescale(matrix, factors[rows], scales)
            else:
                matrix *= scales
                factors[rows] = reciprocal(np.sqrt(squares(matrix, 1)))
                matrix *= factors[rows, None]
            b[rows] = -hinges.offset
            self.blocks.append(Block(rows, hinges.columns, matrix))
        factors[self.t_rows] = factors[self.soft_rows]
        b *= factors

    def _allow_for_rounding(self, columns: Array) -> None:
        """A shift to the origin has left rounding in b, which must not empty a thin interior."""
        self.inherited = np.zeros(len(self.b))  # what each constraint's scale owes to the origin
        if self.program.origin is not None:
            sizes = np.abs(self.program.origin) / columns
            self.inherited[self.pick_rows] = sizes[self.picks]
            for block in self.blocks:
                if block.rows.start < self.soft_rows.start:
                    self.inherited[block.rows] = block.magnitudes @ sizes[block.columns]
                else:  # hinges have rows of length 1, and this bound on their terms saves a pass
                    self.inherited[block.rows] = np.linalg.norm(sizes[block.columns])
            inequalities = slice(self.cones.linear.start, self.pick_rows.start)
            self.b[inequalities] += 1e-14 * self.inherited[inequalities]
            self.inherited *= ORIGIN_SHARE

    def _typical_length(self, columns: Array, curvature: Array) -> float:
        """A guess at the size of x: from b, else from a Newton step, else from the origin."""
        b = self.b * (np.abs(self.b) > 1e-4 * self.inherited + NOISE * self.inherited.max(initial=0))
        violated = np.concatenate(
            [np.abs(b[: self.cones.zero]), -b[self.cones.linear.start : self.soft_rows.start]]
        )
        violated = violated[violated > 0]
        is_curved = _above_noise(np.sqrt(np.abs(curvature)))
        newton = (self.program.q * columns)[is_curved] / curvature[is_curved]
        from_b = max(typical(b), violated.mean() if len(violated) else 0)
        return (
            self.trust_b * from_b
            or min(typical(newton), 1e100)
            or typical(self.inherited) / ORIGIN_SHARE
            or 1.0
        )

    def _fill_objective(self, diagonal: Array, columns: Array, spreads: list[Array]) -> None:
        """Also choose the units of x and of the objective, which equilibration leaves open."""
        program, first = self.program, self.soft_rows.start
        curvature, slopes = diagonal * columns**2, (np.abs(program.q) + program.l1) * columns
        length = self._typical_length(columns, curvature) if self.units is None else 1.0
        self.b /= length
        self.inherited /= length
        self.factors /= length
        self.columns = columns * length

        weights = np.zeros(self.t_rows.start - first)
        weights[: len(self.kinked)] = 2 * program.l1[self.kinked]
        # A row of G, some of t, and their weights in that row.
        self.joins: list[tuple[int, slice, Array]] = []
        for hinges, rows, spread in zip(program.hinges, self.hinge_rows, spreads, strict=True):
            span = slice(rows.start - first, rows.stop - first)
            if hinges.weight is not None and hinges.row is None:
                weights[span] = hinges.weight
                slopes += hinges.weight.sum() * spread * columns
            elif hinges.weight is not None and hinges.row is not None:
                row = self._joined_row(hinges.row)
                self.joins.append((row, span, hinges.weight * self.factors[row] / self.factors[rows]))
        weights /= self.factors[self.soft_rows]
        costs = slopes * length + curvature * length**2
        self.cost = typical(costs[_above_noise(costs)]) or typical(weights) or 1.0
        if self.units is not None:
            self.cost = max(self.cost, (slopes + curvature).max())
        self.q = np.concatenate([(program.q - program.l1) * self.columns, weights]) / self.cost
        self.constant = (program.constant + program.l1[self.kinked] @ program.kink[self.kinked]) / self.cost

    def curvature(self, x: Array, absolute: bool = False) -> Array:
        """P x, or |P| x."""
        result = np.zeros(len(x))
        if self.P is not None:
            result[: self.n] = (entry_sizes(self.P) if absolute else self.P) @ x[: self.n]
        return result

    def live(self, x: Array, absolute: bool = False) -> Array:
        """A x without the part that t plays, and without the rows −t <= 0 filled in."""
        result = np.empty(len(self.b))
        for block in self.blocks:
            result[block.rows] = (block.magnitudes if absolute else block.matrix) @ x[block.columns]
        result[self.pick_rows] = x[self.picks] if absolute else self.signs * x[self.picks]
        return result

    def live_transposed(self, z: Array, absolute: bool = False) -> Array:
        """The first n entries of Aᵀz."""
        picked = z[self.pick_rows] if absolute else self.signs * z[self.pick_rows]
        result = np.bincount(self.picks, picked, self.n) if len(picked) else np.zeros(self.n)
        for block in self.blocks:
            own = z[block.rows]
            np.add.at(result, block.columns, own @ block.magnitudes if absolute else block.transpose @ own)
        return result

    def times(self, x: Array, absolute: bool = False) -> Array:
        """A x, or |A| x."""
        result, t = self.live(x, absolute), x[self.n :]
        result[self.t_rows] = t if absolute else -t
        result[self.soft_rows] += result[self.t_rows]
        for row, span, weights in self.joins:
            result[row] += weights @ t[span]
        return result

    def transposed(self, z: Array, absolute: bool = False) -> Array:
        """Aᵀz, or |A|ᵀz."""
        both = z[self.soft_rows] + z[self.t_rows]
        result = np.concatenate([self.live_transposed(z, absolute), both if absolute else -both])
        for row, span, weights in self.joins:
            result[self.n :][span] += weights * z[row]
        return result

    def assemble(self) -> Matrix:
        """A as a sparse matrix."""
        rows, columns = np.arange(len(self.b)), np.arange(len(self.q))
        t = columns[self.n :]
        parts = [(self.signs, rows[self.pick_rows], self.picks)]
        parts += [(-np.ones(len(t)), rows[span], t) for span in (self.soft_rows, self.t_rows)]
        parts += [(weights, np.full(len(weights), row), t[span]) for row, span, weights in self.joins]
        for block in self.blocks:
            entries = sp.coo_array(block.matrix)
            parts.append((entries.data, rows[block.rows][entries.row], columns[block.columns][entries.col]))
        values, i, j = map(np.concatenate, zip(*parts, strict=True))
        return sp.coo_array((values, (i, j)), shape=(len(rows), len(columns)))

    def primal(self, x: Array) -> Array:
        """The program's x."""
        return x[: self.n] * self.columns

    def slack(self, s: Array) -> Array:
        """The program's s."""
        slack = np.empty(len(self.order))
        slack[self.order] = (s / self.factors)[self.G_rows]
        return slack

    def duals(self, z: Array) -> Duals:
        """The program's multipliers."""
        z = z * self.factors * self.cost
        rows, lower, upper = np.empty(len(self.order)), np.zeros(self.n), np.zeros(self.n)
        rows[self.order] = z[self.G_rows]
        lower[self.lower], upper[self.upper] = z[self.lower_rows], z[self.upper_rows]
        return Duals(rows, lower, upper, tuple(z[span] for span in self.hinge_rows))
