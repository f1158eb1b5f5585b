"""How the columns of a dense table lean on each other, from a sample of its rows."""

import functools
from collections.abc import Callable

import numpy as np
import scipy.linalg
import scipy.sparse as sp

from cvx_sa.arrays import Array, square
from cvx_sa.rows.threads import Workers

NEIGHBOURS, CANDIDATES = 4, 8  # the spare ones stand in for those outside the working set
SIGNIFICANT = 4.5  # standard errors
FACTORS, GAP = 24, 5  # at most; and the ratio of variances that sets them apart
LEAST_SHRINKAGE = 1e-4
MOST_COLUMNS = 8000
SLAB = 256

Operator = Callable[[Array], Array]


class AllCorrelations:
    """Of every pair of a few columns, as the mean over several samples."""

    def __init__(self, sample: Callable[[int], Array], count: int, pool: Workers):
        def share(k: int) -> Array:
            Z = _standardised(sample(k))
            return square(Z) + np.diag(_shrinkage(Z) / count)

        total = pool.sum(share, range(count))
        scales = np.where(total.diagonal() > 0, total.diagonal(), np.inf) ** -0.5
        self._matrix = scales * total * scales[:, None]
        np.fill_diagonal(self._matrix, 1 + LEAST_SHRINKAGE)

    def inverse(self, columns: Array, ridge: Array) -> Operator:
        """Of these columns' correlations + diag(ridge)."""
        return cholesky(self._matrix[np.ix_(columns, columns)], ridge)


class Correlations:
    """Of each column with its nearest few, without the few factors that are common to many of them.

    Conjugate gradients spend about one product on each such factor, but no few neighbours explain it.
    """

    def __init__(self, sample: Array, pool: Workers):
        Z = _without_factors(_standardised(sample))
        count, width = len(Z), Z.shape[1]
        variances = np.einsum("ij,ij->j", Z, Z)
        self._diagonal = np.where(variances > 0, variances + _shrinkage(Z) + LEAST_SHRINKAGE, 1.0)
        # The matrix is held up to the end of each slab of its rows, which is little more than half of it.
        self._starts = np.r_[0, np.minimum((np.arange(width) // SLAB + 1) * SLAB, width).cumsum()]
        self._lower = np.empty(self._starts[-1], np.float32)
        self._candidates = np.full((width, CANDIDATES), -1)
        scales = np.float32(count**0.25) / np.sqrt(self._diagonal, dtype=np.float32)

        def fill(start: int) -> None:
            stop = min(start + SLAB, width)
            slab = self._lower[self._starts[start] : self._starts[stop]].reshape(-1, stop)
            np.matmul(Z[:, start:stop].T, Z[:, :stop], out=slab)
            slab[:, start:] = np.tril(slab[:, start:], -1)
            strengths = np.abs(slab) * scales[:stop]
            lines = np.arange(stop - start)
            for rank in range(CANDIDATES):
                best = strengths.argmax(axis=1)
                is_real = strengths[lines, best] * scales[start:stop] > SIGNIFICANT
                if not is_real.any():
                    break
                self._candidates[start:stop, rank] = np.where(is_real, best, -1)
                strengths[lines, best] = 0

        pool.map(fill, range(0, width, SLAB)[::-1])  # the longest first

    def inverse(self, columns: Array, ridge: Array) -> Operator:
        root = self.whitener(columns, ridge)
        transposed = root.T
        return lambda vector: transposed @ (root @ vector)

    def whitener(self, columns: Array, ridge: Array) -> sp.csr_array:
        """A sparse L with LᵀL near the inverse of (these columns' correlations + diag(ridge)).

        Row j is what is left of column j after a regression on its neighbours among the earlier columns.
        """
        count, place = len(columns), np.full(len(self._diagonal) + 1, -1)
        place[columns] = np.arange(count)
        near = place[self._candidates[columns]]
        near = np.take_along_axis(near, np.argsort(near < 0, axis=1, kind="stable")[:, :NEIGHBOURS], axis=1)
        own = np.arange(count)[:, None]
        near = np.hstack([np.where(near < 0, own, near), own])
        used = np.hstack([near[:, :-1] != own, np.ones_like(own, dtype=bool)])
        a, b = columns[near][:, :, None], columns[near][:, None, :]
        blocks = self._lower[self._starts[np.maximum(a, b)] + np.minimum(a, b)] * (
            used[:, :, None] & used[:, None, :]
        )
        identity = np.eye(NEIGHBOURS + 1)
        blocks = blocks + identity * (self._diagonal[columns] + ridge)[near][:, None]
        weights = np.linalg.solve(blocks, identity[:, -1:])[..., 0]
        weights /= np.sqrt(weights[:, -1:])
        starts = np.arange(count + 1) * len(identity)
        return sp.csr_array((weights.ravel(), near.ravel(), starts), (count, count))


def cholesky(matrix: Array, diagonal: Array) -> Operator:
    """The inverse of matrix + diag(diagonal). It reads the upper triangle, and spoils the matrix."""
    matrix[np.diag_indices_from(matrix)] += diagonal
    lower = scipy.linalg.cho_factor(matrix.T, lower=True, overwrite_a=True, check_finite=False)[0]
    solve = functools.partial(scipy.linalg.blas.dtrsv, lower, lower=True)  # cho_solve is slow on one vector
    return lambda right: solve(solve(right), trans=1)


def _shrinkage(Z: Array) -> Array:
    """A column's correlations are shrunk by their error, which is large if it rests on few rows."""
    return np.einsum("ij,ij,ij,ij->j", Z, Z, Z, Z) * _inverse_norms(Z) ** 2


def _standardised(sample: Array) -> Array:
    """Centred unit columns, in which no row outweighs the others. It spoils the sample."""
    sample -= sample.mean(axis=0)
    Z = np.multiply(sample, _inverse_norms(sample), out=np.empty(sample.shape, np.float32))
    Z *= _inverse_norms(Z.T)[:, None]
    Z *= _inverse_norms(Z)
    return Z


def _inverse_norms(Z: Array) -> Array:
    norms = np.sqrt(np.einsum("ij,ij->j", Z, Z))
    return 1 / np.where(norms > 0, norms, np.inf)


def _without_factors(Z: Array) -> Array:
    """The factors are the leading principal components, down to the last that is far above the next."""
    basis = np.linalg.qr(Z @ (Z.T @ (Z @ Z[: min(FACTORS, Z.shape[1] // 2)].T)))[0]
    loadings = basis.T @ Z
    strengths, axes = np.linalg.eigh(loadings @ loadings.T)
    strong = axes[:, 1:][:, np.logical_or.accumulate(strengths[1:] > GAP * strengths[:-1])]
    return Z - (basis @ strong) @ (strong.T @ loadings) if strong.size else Z
