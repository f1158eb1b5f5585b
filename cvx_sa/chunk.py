"""A term on one batch of rows: the linear map from θ to scores, its adjoint and its Gram matrix."""

import copy
from collections.abc import Callable
from functools import reduce
from operator import add
from typing import Any

import numpy as np
import scipy.sparse as sp

from cvx_sa.arrays import Array, Matrix, block, dense, product
from cvx_sa.blocks import Block, side_by_side, square_of, stays_sparse
from cvx_sa.losses.base import Curvature
from cvx_sa.model import Term
from cvx_sa.rows.columns import COUNTS, Batch, read, row_count

BLOCK_ENTRIES = 2**17
NEAR_ENTRIES = 100_000  # they fit in a cache of 1 MB
GRAM_ENTRIES = 2**19
SPARSE_COLUMNS = 0.75


class Chunk:
    """Scores have the shape that the loss takes: (rows,), or (scores, rows) for a loss of several."""

    def __init__(self, term: Term, batch: Batch):
        self.term = term
        self.count = row_count(batch)
        self.weight = read(term.weight, batch)
        self.offset = by_score(read(term.offset, batch))
        self.tilt = by_score(read(term.tilt, batch))
        if (counts := batch.get(COUNTS.key)) is not None:
            self.weight, self.tilt = counts * self.weight, 0.0 if _is(self.tilt, 0.0) else counts * self.tilt
        self._data = [None if part.data is None else read(part.data, batch) for part in term.parts]
        self._scales = [by_score(read(part.scale, batch)) for part in term.parts]

    def take(self, rows: Array | slice) -> "Chunk":
        """Some of these rows."""

        def pick(values: Any) -> Any:
            return values if np.ndim(values) == 0 else values[..., rows]

        taken = copy.copy(self)
        taken.count = len(range(self.count)[rows] if isinstance(rows, slice) else rows)
        taken.weight, taken.offset, taken.tilt = pick(self.weight), pick(self.offset), pick(self.tilt)
        taken._data = [None if data is None else _rows(data, rows) for data in self._data]
        taken._scales = [pick(scale) for scale in self._scales]
        return taken

    def mapped(self, function: Callable[[Any], Any]) -> "Chunk":
        """With a function that respects products, such as a power, applied to each entry of the Jacobian."""
        mapped = copy.copy(self)
        mapped._data = [None if data is None else function(data) for data in self._data]
        mapped._scales = list(map(function, self._scales))
        return mapped

    def scores(self, theta: Array) -> Array:
        shape = (self.term.scores, self.count) if self.term.loss.multiscore else self.count
        z = self.moves(theta[None])[0] if theta.any() else np.zeros(shape)
        if not _is(self.offset, 0.0):
            z += self.offset
        return z

    def moves(self, directions: Array) -> Array:
        """The change in the scores along each of several directions in θ, in one read of the data."""
        count, everywhere = len(directions), tuple(range(self.term.scores))
        total: Any = None
        start = 0
        for part, data, scale in zip(self.term.parts, self._data, self._scales, strict=True):
            stop = start + part.width * len(part.scores)
            own = directions[:, start:stop].reshape(-1, part.width)
            move = (own.copy() if data is None else own @ data.T).reshape(count, len(part.scores), -1)
            if not _is(scale, 1.0):
                move = move * scale if data is None else np.multiply(move, scale, out=move)
            if total is None and part.scores == everywhere and move.shape[2] == self.count:
                total = move
            else:
                total = np.zeros((count, len(everywhere), self.count)) if total is None else total
                total[:, slice(None) if part.scores == everywhere else part.scores] += move
            start = stop
        return total if self.term.loss.multiscore else total[:, 0]

    def adjoint(self, slopes: Array) -> Array:
        """The gradient in θ of Σ slopes·scores."""
        slopes = np.atleast_2d(slopes)
        pieces = []
        for part, data, scale in zip(self.term.parts, self._data, self._scales, strict=True):
            own = slopes if part.scores == tuple(range(len(slopes))) else slopes[list(part.scores)]
            own = own if _is(scale, 1.0) else own * scale
            pieces.append(own.sum(axis=1) if data is None else product(own, data).ravel())
        return np.concatenate(pieces)

    def squares(self, theta: Array, precision: Any) -> tuple[Array, Array, Any] | None:
        """z, the gradient of ½ Σ z², and its Hessian if a precision is given.

        Nothing but a sum stands between the products, so they can take turns on blocks small enough to stay
        in a near cache. For other losses the calls on each block would cost more than that saves. None unless
        the data is one plain matrix with its rows in order.
        """
        matrices = [(k, data) for k, data in enumerate(self._data) if data is not None]
        if len(matrices) != 1 or not self._is_plain or not matrices[0][1].flags.c_contiguous:
            return None
        (k, data), scales = matrices[0], np.repeat(self._scales, [part.width for part in self.term.parts])
        own, scaled, width = slice(k, k + data.shape[1]), scales * theta, data.shape[1]
        z = np.broadcast_to(self.offset, self.count) + (scaled[:k].sum() + scaled[own.stop :].sum())
        total, coefficients, moves = np.zeros(width), scaled[own], scaled[own].any()
        hessian: Any = 0.0
        size = _gram_rows(width) if precision else max(NEAR_ENTRIES // width, 1)
        for start in range(0, self.count, size):  # kept bare, since the other threads wait while Python runs
            near, scores = data[start : start + size], z[start : start + size]
            if precision:
                hessian += self._plain_gram(1.0, precision, slice(start, start + size))
            if moves:
                scores += near.dot(coefficients)
            total += scores.dot(near)
        adjoint = np.full(len(theta), z.sum() if len(self._data) > 1 else 0.0)
        adjoint[own] = total
        return z, scales * adjoint, hessian

    def losses(self, z: Array) -> tuple[Array, Array]:
        """Each row's share of the term, and its derivative in the scores, with weights and tilts."""
        values, slopes = self.term.loss.value_and_slope(z)
        if _is(self.tilt, 0.0):
            return self.weight * values, self.weight * slopes
        values = self.term.loss.tilted_value(z, values, self.weight, self.tilt)
        return values, self.term.loss.tilted(slopes, self.weight, self.tilt)

    def balancing_slopes(self) -> Array:
        """The loss's slope at which each row's share is least, such as a Poisson row's count."""
        return -np.divide(self.tilt, np.where(self.weight > 0, self.weight, np.inf))

    def jacobian(self, factors: Array) -> Matrix:
        """Row i is the gradient in θ of factors_i·z_i."""
        return side_by_side(self._blocks(np.atleast_2d(factors))[0], is_sparse=self.is_sparse)

    def gram(
        self, curvature: Array | Curvature, weight: Array | float = 1.0, precision: Any = np.float64
    ) -> Array:
        """Σ_i weight_i·J_iᵀ curvature_i J_i, where J_i is the Jacobian of row i's scores in θ."""
        width, several = len(self.term.shift), isinstance(curvature, Curvature)
        size = max(GRAM_ENTRIES // width, 1000) if several else _gram_rows(width)
        if self.is_sparse:
            size = max(size, BLOCK_ENTRIES * self.count // max(self.entries, 1))
        if self.count > 1.5 * size:  # the Jacobian is a copy, and with several scores many times the data
            weight = np.broadcast_to(weight, self.count)
            spans = (slice(start, start + size) for start in range(0, self.count, size))
            return reduce(
                add,
                (self.take(rows).gram(_bends(curvature, rows), weight[rows], precision) for rows in spans),
            )
        if not isinstance(curvature, Curvature):
            factors = np.sqrt(weight * curvature)
            if self._is_plain and factors.size and factors.min() == factors.max():
                return self._plain_gram(factors[0], precision)
            return square_of(self._blocks(factors[None])[0], precision)
        total = square_of(self._blocks(np.sqrt(weight) * curvature.vector)[0], precision)
        total *= curvature.sign
        if curvature.diagonal is not None:
            roots = np.sqrt(weight * curvature.own())
            for score in range(self.term.scores):
                blocks, places = self._blocks(roots, score)
                if blocks:
                    total[block(places, places)] = square_of(blocks, precision)
        return total

    def shared_data(self) -> Matrix | None:
        """The parts side by side, if every score reads them all alike."""
        everywhere, pairs = tuple(range(self.term.scores)), list(zip(self._data, self._scales, strict=True))
        is_alike = all(part.scores == everywhere for part in self.term.parts)
        if not is_alike or any(np.ndim(scale) == 2 for scale in self._scales):
            return None
        if len(pairs) == 1 and isinstance(pairs[0][0], np.ndarray) and _is(pairs[0][1], 1.0):
            return pairs[0][0]
        return side_by_side(self._blocks(np.ones((1, self.count)), 0)[0], is_sparse=self.is_sparse)

    def jacobians(self) -> list[Matrix]:
        """For each score, the matrix whose row i is the gradient in θ of row i's score."""
        return [self.jacobian(np.outer(unit, np.ones(self.count))) for unit in np.eye(self.term.scores)]

    @property
    def entries(self) -> int:
        """Those that the Jacobian stores."""
        sizes = (self.count if data is None else data.size for data in self._data)
        return sum(size * len(part.scores) for size, part in zip(sizes, self.term.parts, strict=True))

    @property
    def is_sparse(self) -> bool:
        """Whether most columns are in sparse matrices that are mostly zeros."""
        pairs = zip(self.term.parts, self._data, strict=True)
        columns = sum(part.width * len(part.scores) for part, data in pairs if stays_sparse(data))
        return columns >= SPARSE_COLUMNS * len(self.term.shift)

    @property
    def _is_plain(self) -> bool:
        """Whether the Jacobian is dense data side by side, with no scale for each row."""
        return not any(map(sp.issparse, self._data)) and not any(map(np.ndim, self._scales))

    def _plain_gram(self, factor: float, precision: Any, rows: slice = slice(None)) -> Array:
        """Without scaling the data."""
        count = len(range(self.count)[rows])
        blocks = [np.ones((count, 1)) if data is None else data[rows] for data in self._data]
        blocks = [data.astype(precision, copy=False) for data in blocks]
        scaled = list(zip(blocks, np.multiply(factor, self._scales), strict=True))
        grid = [[product(left.T, right) * (a * b) for right, b in scaled] for left, a in scaled]
        return np.block(grid) if len(grid) > 1 else grid[0][0]

    def _blocks(self, factors: Array, only: int | None = None) -> tuple[list[Block], Array]:
        """The Jacobian's columns for all scores or only one, and their places in θ."""
        blocks: list[Block] = []
        places, start = [np.arange(0)], 0
        for part, data, scale in zip(self.term.parts, self._data, self._scales, strict=True):
            for j, score in enumerate(part.scores):
                if only in (None, score):
                    own = scale[j] if np.ndim(scale) == 2 else scale
                    blocks.append((np.ones((self.count, 1)) if data is None else data, factors[score] * own))
                    places.append(np.arange(start, start + part.width))
                start += part.width
        return blocks, np.concatenate(places)


def _gram_rows(width: int) -> int:
    """In a block: few enough to stay in cache, and enough to outweigh adding up the blocks' matrices."""
    return max(BLOCK_ENTRIES // width, 4 * width)


def _rows(data: Matrix, rows: Array | slice) -> Matrix:
    gathers = isinstance(rows, np.ndarray) and isinstance(data, np.ndarray) and data.flags.c_contiguous
    return data.take(rows, axis=0) if gathers else data[rows]


def _bends(curvature: Array | Curvature, rows: slice) -> Array | Curvature:
    return curvature.take(rows) if isinstance(curvature, Curvature) else curvature[rows]


def by_score(values: Any) -> Any:
    return values if np.isscalar(values) else dense(values).T


def _is(values: Any, constant: float) -> bool:
    return isinstance(values, float) and values == constant
