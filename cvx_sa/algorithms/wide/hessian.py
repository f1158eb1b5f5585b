"""The Newton matrix on a working set: its products, its preconditioners and conjugate gradients."""

import functools
import operator
from collections.abc import Callable

import numpy as np
import scipy.linalg
import scipy.sparse as sp

from cvx_sa.algorithms.wide.design import Design
from cvx_sa.algorithms.wide.objective import Objective, Point
from cvx_sa.arrays import Array, Matrix, dense, scale_rows

LARGEST_FACTOR = 4000  # the order of a dense matrix that may be formed
LARGEST_ROOT = 2**28  # entries
MOST_PRODUCTS = 500  # for one linear system
JITTER = 1e-11  # of the diagonal, so that a singular matrix has a factor
# Costs, in multiplications inside a dense matrix product.
STREAMED, SCATTERED, CALL = 25, 150, 2e6

Operator = Callable[[Array], Array]


class Hessian:
    """Σ bends + P + diag(extra).

    The diagonal and the spikes precondition it for as many products as a Cholesky factor would cost, and
    then the factor does. `patience` is how many products are known to be too few without it.
    """

    def __init__(
        self,
        objective: Objective,
        point: Point,
        unknowns: Array,
        designs: list[Design],
        damping: float,
        spend: Callable[[], bool],
        patience: float,
    ):
        triples = zip(objective.sums, point.scores, designs, strict=True)
        bends = [each.curvature(z).on(design) for each, z, design in triples if design.entries]
        self.bends = [bend for bend in bends if bend.design.entries]
        self.P, self.extra = objective.P[unknowns][:, unknowns], damping * objective.metric[unknowns]
        self.patience, self._pool, self._spend = patience, objective.pool, spend
        self._data_diagonal = (
            sum(b.design.adjoint(b.diagonal, squared=True) for b in self.bends) + self.P.diagonal()
        )
        self._rows = sum(bend.weights.size for bend in self.bends)

    @property
    def diagonal(self) -> Array:
        return self._data_diagonal + self.extra

    def times(self, direction: Array) -> Array:
        return sum(bend.times(direction) for bend in self.bends) + self.P @ direction + self.extra * direction

    def solve(self, right: Array, free: Array, target: float) -> Array:
        """Moves the free unknowns until the residual's square, scaled by the diagonal, is below target."""
        inverse = free / self.diagonal
        solution, residual = np.zeros_like(right), right * free
        price = self._factor_price()
        if price > 2 * self.patience:
            most = int(min(price, MOST_PRODUCTS))
            if (
                self._descend(solution, residual, self._spiked_diagonal(free), inverse, target, most)
                or price > most + 1
            ):
                return solution
            self.patience = price
        if self._spend():
            self._descend(solution, residual, self._factor(free), inverse, target, 50)
        return solution

    def _descend(
        self,
        solution: Array,
        residual: Array,
        precondition: Operator,
        inverse: Array,
        target: float,
        most: int,
    ) -> bool:
        """Conjugate gradients, in place. False if `most` products were too few."""
        direction, last = np.zeros_like(solution), 1.0
        for _ in range(most):
            if residual @ (inverse * residual) <= target or not self._spend():
                return True
            preconditioned = precondition(residual)
            energy = float(residual @ preconditioned)
            direction = preconditioned + energy / last * direction
            product = self.times(direction)
            curvature = direction @ product
            if not (energy > 0 and curvature > 0):  # only rounding is left
                return True
            solution += energy / curvature * direction
            residual -= energy / curvature * product
            last = energy
        return False

    def _spiked_diagonal(self, free: Array) -> Operator:
        """The inverse of the spikes plus the rest of the diagonal, by Woodbury's identity."""
        spikes, diagonal = self._spikes, self.diagonal
        inverse = free / np.maximum(diagonal - np.sum(spikes**2, axis=0), self.extra + 1e-8 * diagonal)
        scaled = spikes * inverse
        inner = np.linalg.solve(np.eye(len(spikes)) + scaled @ spikes.T, scaled)
        return lambda residual: inverse * residual - (scaled @ residual) @ inner

    @functools.cached_property
    def _spikes(self) -> Array:
        return np.reshape([spike for bend in self.bends for spike in bend.spikes()], (-1, len(self.extra)))

    def _factor_price(self) -> float:
        """In products."""
        size, order = len(self.extra), min(len(self.extra), self._rows)
        entries = sum(bend.design.entries for bend in self.bends)
        if order > LARGEST_FACTOR or not self.bends:
            return np.inf
        longer = max(size, self._rows)
        stored = (
            sum(b.design.entries * len(b.weights) for b in self.bends)
            if self._is_sparse
            else size * self._rows
        )
        square = SCATTERED * stored**2 / longer if self._is_sparse else longer * order**2 / 2
        price = (square + order**3 / 3 + 2 * SCATTERED * stored) / (2 * STREAMED * entries + CALL)
        return price if stored <= LARGEST_ROOT else np.inf

    def _factor(self, free: Array) -> Operator:
        """The inverse of RᵀR + diag(extra) on the free unknowns, through the shorter side of the root R."""
        extra = (self.extra + JITTER * self.diagonal)[free]
        if len(free) <= self._rows:
            solve = _cholesky(self._gram[np.ix_(free, free)], extra)
        else:
            root, extra = self._root[:, free], extra + self.P.diagonal()[free]
            outer = self._square(scale_rows(root.T, extra**-0.5))
            inner = _cholesky(outer, 1 + 1e-14 * outer.diagonal())

            def solve(right: Array) -> Array:
                return (right - root.T @ inner(root @ (right / extra))) / extra

        def precondition(residual: Array) -> Array:
            answer = np.zeros_like(residual)
            answer[free] = solve(residual[free])
            return answer

        return precondition

    @property
    def _is_sparse(self) -> bool:
        return max(self.bends, key=lambda bend: bend.design.entries).design.is_sparse

    @functools.cached_property
    def _root(self) -> Matrix:
        pieces = [bend.design.matrix(factors) for bend in self.bends for factors in bend.roots()]
        if self._is_sparse:
            return sp.vstack(list(map(sp.csr_array, pieces)), format="csr")
        return pieces[0] if len(pieces) == 1 else np.vstack(list(map(dense, pieces)))

    @functools.cached_property
    def _gram(self) -> Array:
        return self._square(self._root) + dense(self.P)

    def _square(self, tall: Matrix) -> Array:
        count, width = tall.shape
        length = max(-(-count // 4), width, 1)
        slabs = [tall[start : start + length] for start in range(0, max(count, 1), length)]
        return functools.reduce(operator.iadd, self._pool.map(lambda slab: dense(slab.T @ slab), slabs))


def _cholesky(matrix: Array, diagonal: Array) -> Operator:
    matrix[np.diag_indices_from(matrix)] += diagonal
    factor = scipy.linalg.cho_factor(matrix.T, lower=True, overwrite_a=True, check_finite=False)
    return functools.partial(scipy.linalg.cho_solve, factor, check_finite=False)
