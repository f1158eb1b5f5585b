"""Unbiased estimates of the sampled terms and of their gradient."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cvx_sa.arrays import Array
from cvx_sa.chunk import Chunk
from cvx_sa.model import Model, Term
from cvx_sa.rows.columns import Batch, row_count
from cvx_sa.rows.reader import Reader
from cvx_sa.rows.stored import Rows


class Estimate(NamedTuple):
    values: Array  # one for each of the model's row terms
    gradient: Array
    samples: int

    def __add__(self, other: Any) -> "Estimate":  # type: ignore[override]
        return Estimate(
            self.values + other.values, self.gradient + other.gradient, self.samples + other.samples
        )


def fold(terms: Sequence[Term], rows: Any, batch: Batch, x: Array, scale: float) -> Estimate:
    """`scale` times the sum over the batch, for those terms that read `rows`."""
    values, gradient = np.zeros(len(terms)), np.zeros(len(x))
    with np.errstate(all="ignore"):
        for j, term in enumerate(terms):
            if term.rows is rows:
                chunk = Chunk(term, batch)
                losses, slopes = chunk.losses(chunk.scores(term.theta(x)))
                values[j] = scale * losses.sum()
                gradient += scale * chunk.adjoint(slopes) @ term.coefficients
    # Outside its domain a loss has no value, but its slope's formula may still give a number.
    return Estimate(values, gradient if np.isfinite(values).all() else np.nan * gradient, row_count(batch))


class Shuffled:
    """Stored rows drawn without replacement, in a new order on each pass."""

    def __init__(self, rows: Rows, rng: np.random.Generator):
        self._rows, self._rng, self._left = rows, rng, np.arange(0)

    def take(self, count: int) -> Batch:
        if count >= self._rows.count:
            return self._rows.take(np.arange(self._rows.count))
        if count > len(self._left):
            self._left = np.concatenate([self._left, self._rng.permutation(self._rows.count)])
        chosen, self._left = self._left[:count], self._left[count:]
        return self._rows.take(np.sort(chosen))


class Sources:
    """The model's stored rows, streams and simulators."""

    def __init__(self, model: Model, seed: int):
        self._model = model
        rngs = (np.random.default_rng([seed, index]) for index in range(len(model.terms) + 1))
        self._readers = {
            rows: Shuffled(rows, next(rngs)) if isinstance(rows, Rows) else Reader(rows, next(rngs))
            for rows in dict.fromkeys(term.rows for term in model.terms)
        }
        self._rng = next(rngs)
        self.count = len(self._readers) + len(model.noisy)
        self.stored = [rows for rows in self._readers if isinstance(rows, Rows)]

    def draw(self, x: Array, rows: int, calls: int) -> Estimate | None:
        """From so many rows of each source, and calls of each simulator. None once a stream has ended."""
        total = Estimate(np.zeros(len(self._model.terms)), np.zeros(len(x)), 0)
        for source, reader in self._readers.items():
            if not (batch := reader.take(rows)):
                return None
            population = source.count if isinstance(source, Rows) else 1
            total += fold(self._model.terms, source, batch, x, population / row_count(batch))
        for term in self._model.noisy:
            u = term.coefficients @ x + term.shift
            mean = sum(term.gradient(u, self._rng) for _ in range(calls)) / calls
            total += Estimate(0 * total.values, term.weight * mean @ term.coefficients, calls)
        return total
