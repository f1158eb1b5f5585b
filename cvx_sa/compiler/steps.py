"""The steps of a tape: their values and derivatives, exact or sampled."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from cvx_sa.arrays import Array, Matrix
from cvx_sa.chunk import Chunk
from cvx_sa.compiler.affine import Affine
from cvx_sa.compiler.trees import kind
from cvx_sa.model import Term
from cvx_sa.modeling.noisy import Noisy
from cvx_sa.rows.columns import Batch, row_count
from cvx_sa.rows.reader import Reader
from cvx_sa.rows.threads import workers

UNSEEN = "On a stream only the noisy oracles exist, for expectations that are not inside another atom."


class Noise(NamedTuple):
    rng: np.random.Generator
    size: int


class Step(ABC):
    """A function of earlier entries of u, which is x followed by each step's value."""

    inputs: Array

    @abstractmethod
    def value(self, u: Array, noise: Noise | None) -> Any: ...

    @abstractmethod
    def jacobian(self, u: Array, noise: Noise | None) -> Matrix: ...


class AtomStep(Step):
    def __init__(self, atom: Any, args: list[Any]):
        self._atom, self._args = atom, args
        self.inputs = np.concatenate([arg.columns for arg in args if isinstance(arg, Affine)])

    def _arguments(self, u: Array) -> list[Any]:
        pairs = zip(self._args, self._atom.args, strict=True)
        return [
            arg(u).reshape(own.shape, order="F") if isinstance(arg, Affine) else arg for arg, own in pairs
        ]

    def value(self, u: Array, noise: Noise | None) -> Array:
        return np.ravel(self._atom.numeric(self._arguments(u)), order="F")

    def jacobian(self, u: Array, noise: Noise | None) -> Matrix:
        total = sp.csr_array((self._atom.size, len(u)))
        for arg, gradient in zip(self._args, self._atom._grad(self._arguments(u)), strict=False):
            if isinstance(arg, Affine):
                own = _checked(gradient, self._atom).reshape(arg.size, self._atom.size)
                total = total + sp.csr_array(own).T @ arg.sparse(len(u))
        return total


class NoisyStep(Step):
    def __init__(self, atom: Noisy, argument: Affine):
        self._atom, self._argument, self.inputs = atom, argument, argument.columns

    def value(self, u: Array, noise: Noise | None) -> float:
        return self._atom.flat_value(self._argument(u))

    def jacobian(self, u: Array, noise: Noise | None) -> Matrix:
        if noise is None:
            raise NotImplementedError("A noisy term has only a sampled gradient.")
        draws = [self._atom.flat_gradient(self._argument(u), noise.rng) for _ in range(noise.size)]
        return (self._argument * np.mean(draws, axis=0)).total().dense(len(u))


class Lane:
    """One function on one table's rows."""

    def __init__(self, terms: list[Term], thetas: list[Affine], rows: Any, is_stream: bool, threads: int):
        self.thetas, self.rows = thetas, rows
        self._terms, self._is_stream, self._threads = terms, is_stream, threads
        self._reader: Reader | None = None

    def each_row(self, u: Array) -> Array:
        return np.concatenate(self._reduce(partial(_row_values, self._terms, self._at(u))))

    def total(self, u: Array, weights: Array | None = None) -> tuple[float, Array]:
        """Σ weight·value, and its gradient in u."""
        return self._pulled(self._reduce(partial(_fold, self._terms, self._at(u), weights)), len(u))

    def sample(self, u: Array, noise: Noise, weights: Array | None = None) -> tuple[float, Array]:
        """An unbiased estimate of the total. Rows are drawn in proportion to their weights."""
        if self._is_stream:
            batch = self._draw(noise)
            factors = np.full(row_count(batch), 1 / row_count(batch))
        elif weights is None:
            batch = self.rows.take(np.sort(noise.rng.integers(self.rows.count, size=noise.size)))
            factors = np.full(noise.size, self.rows.count / noise.size)
        elif mass := np.abs(weights).sum():
            chosen = np.sort(noise.rng.choice(len(weights), noise.size, p=np.abs(weights) / mass))
            batch, factors = self.rows.take(chosen), np.sign(weights[chosen]) * mass / noise.size
        else:
            return 0.0, np.zeros(len(u))
        return self._pulled(_fold(self._terms, self._at(u), factors, batch, 0), len(u))

    def _draw(self, noise: Noise) -> Batch:
        """A sampler draws from the caller's generator. Given batches are read on from call to call."""
        if self._reader is None or self.rows.has_sampler:
            self._reader = Reader(self.rows, noise.rng)
        if not (batch := self._reader.take(noise.size)):
            raise ValueError("The stream has ended.")
        return batch

    def _at(self, u: Array) -> list[Array]:
        return [theta(u) for theta in self.thetas]

    def _reduce(self, fold: Any) -> Any:
        if self._is_stream:
            raise NotImplementedError(UNSEEN)
        with workers(self._threads) as pool:
            return self.rows.reduce(fold, pool)

    def _pulled(self, folded: Array, size: int) -> tuple[float, Array]:
        return folded[0], (Affine.stack(self.thetas) * folded[1:]).total().dense(size)[0]


class SumStep(Step):
    def __init__(self, lanes: list[Lane]):
        self._lanes = lanes
        self.inputs = Affine.stack([theta for lane in lanes for theta in lane.thetas]).columns

    def value(self, u: Array, noise: Noise | None) -> float:
        return sum((lane.sample(u, noise) if noise else lane.total(u))[0] for lane in self._lanes)

    def jacobian(self, u: Array, noise: Noise | None) -> Matrix:
        pairs = zip(self._lanes, self._weights(u), strict=True)
        gradients = [(lane.sample(u, noise, own) if noise else lane.total(u, own))[1] for lane, own in pairs]
        return np.sum(gradients, axis=0)[None]

    def _weights(self, u: Array) -> Sequence[Array | None]:
        return [None] * len(self._lanes)


class SymmetricStep(SumStep):
    """Its gradient is a sum over rows, with weights from one pass that is kept until the point moves."""

    def __init__(self, atom: Any, lanes: list[Lane]):
        super().__init__(lanes)
        self._atom = atom
        self._kept: tuple[Array, float, list[Array]] | None = None

    def value(self, u: Array, noise: Noise | None) -> float:
        return self._pass(u)[1]

    def _weights(self, u: Array) -> Sequence[Array | None]:
        return self._pass(u)[2]

    def _pass(self, u: Array) -> tuple[Array, float, list[Array]]:
        if self._kept is None or not np.array_equal(self._kept[0], u[self.inputs]):
            parts = [lane.each_row(u) for lane in self._lanes]
            values = [np.concatenate(parts).reshape(self._atom.args[0].shape, order="F")]
            weights = sp.coo_array(_checked(self._atom._grad(values)[0], self._atom).reshape(-1, 1)).toarray()
            edges = np.cumsum([len(part) for part in parts])[:-1]
            self._kept = u[self.inputs], np.sum(self._atom.numeric(values)), np.split(weights[:, 0], edges)
        return self._kept


def _checked(gradient: Any, atom: Any) -> Any:
    if gradient is None:
        raise ValueError(f"The atom {kind(atom)} has no gradient at this point.")
    return gradient if sp.issparse(gradient) else np.asarray(gradient, dtype=float)


def _row_values(terms: list[Term], thetas: list[Array], batch: Batch, start: int) -> list[Array]:
    chunks = [(Chunk(term, batch), theta) for term, theta in zip(terms, thetas, strict=True)]
    return [
        sum((chunk.losses(chunk.scores(theta))[0] for chunk, theta in chunks), np.zeros(row_count(batch)))
    ]


def _fold(terms: list[Term], thetas: list[Array], weights: Array | None, batch: Batch, start: int) -> Array:
    """The weighted sum, followed by its gradient in each θ."""
    own = 1.0 if weights is None else weights[start : start + row_count(batch)]
    value, gradients = 0.0, []
    for term, theta in zip(terms, thetas, strict=True):
        chunk = Chunk(term, batch)
        values, slopes = chunk.losses(chunk.scores(theta))
        value += np.sum(own * values)
        gradients.append(chunk.adjoint(own * slopes))
    return np.concatenate([[value], *gradients])
