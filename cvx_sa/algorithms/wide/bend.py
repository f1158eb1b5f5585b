"""A sum's Hessian in x, as its design and the curvature in each row's scores."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from cvx_sa.algorithms.wide.design import Design
from cvx_sa.arrays import Array

FEW_ROWS = 10


@dataclass(frozen=True)
class Bend:
    """For one score a row, whose curvature is the row's weight."""

    design: Design
    weights: Array

    @property
    def traces(self) -> Array:
        """Of each row's Hessian, but for a factor that is the same at all points."""
        return self.weights

    def on(self, design: Design, room: float) -> "Bend":
        """With a design on fewer unknowns. If few rows have curvature, they are copied to spare the rest."""
        bend, share = replace(self, design=design), np.count_nonzero(self.weights) / len(self.weights)
        is_worth_it = share <= 0.5 and share * design.strips[0].table.entries <= room
        return bend.on_rows(np.flatnonzero(self.weights)) if is_worth_it else bend

    def on_rows(self, rows: Array) -> "Bend":
        return Bend(self.design.on_rows(rows), self.weights[rows])

    def times(self, direction: Array) -> Array:
        return self.design.there_and_back(direction, self._slopes)

    def roots(self) -> Iterator[Array]:
        """Factors f, one for each score, with Σ f·fᵀ each row's Hessian."""
        yield np.sqrt(self.weights)[None]

    def total(self) -> Array:
        """The sum of the rows' Hessians."""
        return self.weights.sum().reshape(1, 1)

    def outline(self, axes: Array | None = None) -> tuple[Array, Array]:
        """The diagonal, and spikes s with Σ s·sᵀ a part of the Hessian, for the scores along these axes.

        The spikes are each of a few rows, or else each score's mean row: uncentred columns, such as counts,
        share one direction with far more curvature than any other.
        """
        design, (scores, count) = self.design, self.design.shape
        turn = np.eye(scores) if axes is None else axes
        totals = np.diag(turn.T @ self.total() @ turn)[:, None]
        units = np.where(totals > 0, totals, 1.0) ** -0.5
        diagonal, means = design.adjoints(
            (lambda rows: self._along(turn, rows), True),
            (lambda rows: self._along(turn, rows) * (design.signs(rows) * units), False),
        )
        if scores == 1 and count <= FEW_ROWS:
            return diagonal, np.array([design.adjoint(root[None]) for root in np.diag(np.sqrt(self.weights))])
        if scores == 1:
            return diagonal, means[None]
        return diagonal, means * (design.places[0] == np.arange(scores)[:, None])

    def _slopes(self, moves: Array, rows: slice) -> Array:
        return self.weights[rows] * moves

    def _along(self, axes: Array, rows: slice) -> Array:
        """These rows' curvature along each axis."""
        return self.weights[None, rows]


@dataclass(frozen=True)
class SoftmaxBend(Bend):
    """A row's curvature along a move is its weight times the move's variance under the row's shares."""

    shares: Array  # in single precision, since they are as many as the scores

    @property
    def traces(self) -> Array:
        return np.maximum(1 - np.einsum("kn,kn->n", self.shares, self.shares), 1e-6)

    def on_rows(self, rows: Array) -> "Bend":
        return SoftmaxBend(self.design.on_rows(rows), self.weights[rows], self.shares[:, rows])

    def roots(self) -> Iterator[Array]:
        shares = self._shares(slice(None))
        for only, share in zip(np.eye(len(shares)), shares, strict=True):
            yield np.sqrt(self.weights * share) * (only[:, None] - shares)

    def total(self) -> Array:
        def products(rows: slice) -> Array:
            shares = self._shares(rows)
            return (self.weights[rows] * shares) @ shares.T

        # Each row of the Hessian sums to zero.
        pairs = self.design.pool.sum(products, self.design.bands)
        np.fill_diagonal(pairs, 0.0)
        return np.diag(pairs.sum(axis=1)) - pairs

    def _slopes(self, moves: Array, rows: slice) -> Array:
        shares = self._shares(rows)
        centred = moves - np.einsum("kn,kn->n", shares, moves)
        centred *= shares
        centred *= self.weights[rows]
        return centred

    def _along(self, axes: Array, rows: slice) -> Array:
        shares = self._shares(rows)
        return self.weights[rows] * np.maximum(axes.T**2 @ shares - (axes.T @ shares) ** 2, 0.0)

    def _shares(self, rows: slice) -> Array:
        """They add up to 1 in double precision, so that moving all scores alike has no curvature."""
        shares = self.shares[:, rows].astype(float)
        shares *= 1 / shares.sum(axis=0)
        return shares
