"""The iteration that all five methods share, whoever supplies its gradients."""

from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any

import numpy as np

from cvx_sa.algorithms.approximation.methods import METHODS, InteriorPoint
from cvx_sa.algorithms.approximation.metric import FIRST_RADIUS, Metric
from cvx_sa.algorithms.approximation.region import lift, project
from cvx_sa.algorithms.approximation.sources import Estimate
from cvx_sa.arrays import Array
from cvx_sa.losses.piecewise_linear import Nonpositive
from cvx_sa.model import Model
from cvx_sa.options import Options

FULL_METRIC_UNKNOWNS = 100
DIVERGED = 1e100


class Average:
    """A weighted mean that drops the approach from the start: the first 1/16 to 1/4 of the steps."""

    STATE = ("mean", "weight", "recent", "recent_weight")

    def __init__(self, start: Array):
        self.mean = self.recent = start
        self.weight = self.recent_weight = 0.0

    def add(self, k: int, weight: float, value: Array) -> None:
        if k == 4 ** (k.bit_length() // 2):
            self.mean, self.weight, self.recent_weight = self.recent, self.recent_weight, 0.0
        self.weight, self.recent_weight = self.weight + weight, self.recent_weight + weight
        self.mean = self.mean + weight / self.weight * (value - self.mean)
        self.recent = self.recent + weight / self.recent_weight * (value - self.recent)


class Iteration:
    """With the option `step` it runs as published. Without, it learns a metric and averages its points.

    No array is ever changed in place, so a `state` is a snapshot that costs nothing.
    """

    STATE: tuple[str, ...] = ("k", "v", "method", "metric", "point", "gradient", "values", "diagonal")

    def __init__(self, model: Model, options: Options):
        if any(
            term.bound is not None or term.root or isinstance(term.loss, Nonpositive) for term in model.terms
        ):
            raise NotImplementedError(
                "Noisy terms and the named algorithms need constraints that are known exactly. An expectation"
                " must be a plain term of the objective."
            )
        self._options, method = options, METHODS[options.algorithm]
        guess = np.zeros(model.small.size) if model.start is None or options.step else model.start
        halves = 1.0 if options.step else FIRST_RADIUS
        self._lifted = lifted = lift(model.small, guess, halves if method.splits else None)
        self._adjoint = lifted.matrix.T.tocsr()
        self.method: Any = method(lifted.program, lifted.guess)
        full = method is InteriorPoint and not options.step and lifted.program.size <= FULL_METRIC_UNKNOWNS
        self.metric = Metric(self.method.v, full, method.hold)
        self.k, self.v, self.point = 0, self.method.v, Average(self.method.v)
        self.gradient, self.values = Average(0 * guess), Average(np.zeros(len(model.terms)))
        self.diagonal = np.full(lifted.program.size, np.inf)  # of the last Newton matrix

    @property
    def query(self) -> Array:
        """Where the next gradient is wanted."""
        return self._lifted.x(self.v)

    @property
    def rows(self) -> int:
        """How many rows the next gradient should average."""
        return self._options.batch_size or (1 if self._options.step else 8 + self.k)

    @property
    def calls(self) -> int:
        """How many of a simulator's gradients the next one should average."""
        return self._options.batch_size or (1 if self._options.step else 1 + self.k // 100)

    def advance(self, estimate: Estimate) -> None:
        """Step with an estimate of the sampled terms at `query`."""
        program, method, k, v = self._lifted.program, self.method, self.k + 1, self.v
        y = self._adjoint @ estimate.gradient + program.P @ v + program.q
        if not method.splits:
            y += program.l1 * method.sign(v - program.kink)
        _require_moderate(y)
        if self._options.step:
            method.capped(y, self._cap(k))
        else:
            self.metric.observe(k, y, v - self.point.mean)
            H, noise = self.metric.matrix()
            method.adaptive(y, k, H, noise)
            self.diagonal = (H if H.ndim == 1 else H.diagonal()) / k
        _require_moderate(method.v)
        self.k, self.v, weight = k, method.v, k * max(estimate.samples, 1)
        self.point.add(k, weight, self.v)
        self.gradient.add(k, weight, estimate.gradient)
        self.values.add(k, weight, estimate.values)

    def _cap(self, k: int) -> float:
        assert self._options.step is not None
        cap = self._options.step(k)
        if not (isinstance(cap, Real) and 0 < float(cap) < np.inf):
            raise ValueError(f"The option step must give positive numbers, but step({k}) is {cap!r}.")
        return float(cap)

    def solution(self, clean: bool) -> Array:
        """The last iterate as published, or else the average; if `clean`, with exact zeros and bounds."""
        program, method = self._lifted.program, self.method
        v = self.v if self._options.step else self.point.mean
        if not isinstance(method, InteriorPoint):
            v = project(program, v)
        elif clean and not self._options.step and not len(program.h):
            v = method.barrier.pinned(v, self.diagonal)
        return self._lifted.x(v)

    def state(self) -> dict[str, Array]:
        return {name: np.asarray(getattr(owner, field)) for name, owner, field in _fields(self)}

    def restore(self, state: Mapping[str, Array]) -> None:
        for name, owner, field in _fields(self):
            setattr(owner, field, state[name] if state[name].ndim else state[name].item())


def _require_moderate(values: Array) -> None:
    if not np.abs(values).max() < DIVERGED:
        raise FloatingPointError("The iterates diverged, or left the domain of a loss.")


def _fields(owner: Any) -> Iterator[tuple[str, Any, str]]:
    """Every array or number that `STATE` leads to: its name in a state, its owner and its attribute."""
    for field in owner.STATE:
        value = getattr(owner, field)
        if hasattr(value, "STATE"):
            yield from ((f"{field}.{name}", *place) for name, *place in _fields(value))  # type: ignore[misc]
        else:
            yield field, owner, field
