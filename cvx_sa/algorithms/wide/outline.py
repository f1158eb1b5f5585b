"""A cheap likeness of the Newton matrix, from one pass over the rows, and its inverse."""

import numpy as np

from cvx_sa.algorithms.wide.bend import Bend
from cvx_sa.algorithms.wide.correlations import MOST_COLUMNS, Operator
from cvx_sa.algorithms.wide.design import Design
from cvx_sa.arrays import Array


class Outline:
    """Σ bends as their spikes, plus a diagonal, plus the correlations of the first one's dense columns.

    If `may_turn`, no unknown is ever fixed. A row's several scores are then turned to the axes of their mean
    curvature, along which they hardly interact. Its methods take any sorted subset of its unknowns.
    """

    def __init__(self, bends: list[Bend], unknowns: Array, may_turn: bool):
        self.unknowns, self._grid = unknowns, None
        if may_turn and len(bends) == 1 and bends[0].design.shape[0] > 1:
            self._grid = bends[0].design.grid
        if self._grid is not None:
            self._axes = np.linalg.eigh(bends[0].total())[1]
        parts = [bend.outline(None if self._grid is None else self._axes) for bend in bends]
        diagonals, spikes = [part[0] for part in parts], [part[1] for part in parts]
        nothing = np.zeros((0, len(unknowns)))
        self._diagonal, self._spikes = sum(diagonals, nothing.sum(axis=0)), np.vstack([nothing, *spikes])
        self._rows = bends[0].design.shape[1] if bends else 0
        self._variances = diagonals[0] - np.sum(spikes[0] ** 2, axis=0) if bends else self._diagonal

    def covers(self, unknowns: Array, may_turn: bool) -> bool:
        is_subset = np.isin(unknowns, self.unknowns, kind="table").all()
        return bool(is_subset and (self._grid is None or (may_turn and len(unknowns) == len(self.unknowns))))

    def diagonal(self, unknowns: Array) -> Array:
        return self._evened(self._diagonal)[np.searchsorted(self.unknowns, unknowns)]

    def inverse(self, unknowns: Array, extra: Array, whole: Design) -> Operator:
        """With diag(extra) added. `whole` is the first bend's design on all unknowns."""
        own, extra = np.searchsorted(self.unknowns, unknowns), self._evened(extra)
        spikes, diagonal = self._spikes[:, own], self._diagonal[own] + extra
        rest = np.maximum(diagonal - np.sum(spikes**2, axis=0), extra + 1e-8 * diagonal)
        base = self._correlated(unknowns, rest, self._variances[own], whole) or (lambda vector: vector / rest)
        # The spikes enter by Woodbury's identity.
        scaled = np.reshape([base(spike) for spike in spikes], spikes.shape)
        inner = np.linalg.solve(np.eye(len(spikes)) + scaled @ spikes.T, scaled)

        def solve(residual: Array) -> Array:
            return base(residual) - (scaled @ residual) @ inner

        if self._grid is None:
            return solve
        return lambda residual: self._mixed(self._axes, solve(self._mixed(self._axes.T, residual)))

    def _correlated(
        self, unknowns: Array, diagonal: Array, variances: Array, whole: Design
    ) -> Operator | None:
        """The inverse of a matrix with this diagonal, of which `variances` is from the correlated columns."""
        if whole.is_sparse:
            return None
        score, column, value = (each[unknowns] for each in whole.places)
        table = whole.strips[0].table
        held = (column >= 0) & (column < table.shape[1]) & (variances > 1e-6 * diagonal)
        columns = np.unique(column[held])
        # With fewer rows, much of the spectrum is the penalty's, and whitening would only spread it.
        if not 1 < len(columns) <= min(self._rows / 1.5, MOST_COLUMNS):
            return None
        known, correlations = table.correlations(columns, whole.pool)
        groups = [np.flatnonzero(held & (score == k)) for k in np.unique(score[held])]
        ridge = np.maximum(diagonal / variances - 1, 0)
        inverses = [correlations.inverse(np.searchsorted(known, column[own]), ridge[own]) for own in groups]
        scales = np.sign(value) / np.sqrt(variances)

        def solve(vector: Array) -> Array:
            answer, scaled = vector / diagonal, scales * vector
            for own, inverse in zip(groups, inverses, strict=True):
                answer[own] = scales[own] * inverse(scaled[own])
            return answer

        return solve

    def _evened(self, diagonal: Array) -> Array:
        """The nearest diagonal that turning leaves alone."""
        if self._grid is None:
            return diagonal
        return self._mixed(np.full_like(self._axes, 1 / len(self._axes)), diagonal)

    def _mixed(self, matrix: Array, vector: Array) -> Array:
        """Applies the matrix to each column's unknowns."""
        mixed = np.empty_like(vector)
        mixed[self._grid] = matrix @ vector[self._grid]
        return mixed
