"""A convex objective term that only a simulator knows."""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from cvxpy.atoms.atom import Atom
from cvxpy.error import SolverError

from cvx_sa.arrays import Array

Gradient = Callable[[Any, np.random.Generator], Any]


def noisy(x: Any, gradient: Gradient, value: Callable[[Any], float] | None = None) -> "Noisy":
    """A convex function f of the affine expression `x`, for the objective.

    `gradient(x_value, rng)` returns an unbiased estimate of f's gradient, in the shape of `x`.
    `value(x_value)` returns f, and serves only to report the objective, which is NaN without it.
    """
    if not callable(gradient):
        raise TypeError(f"noisy needs a function gradient(x_value, rng), not {gradient!r}.")
    if value is not None and not callable(value):
        raise TypeError(f"noisy needs a function value(x_value), or None, not {value!r}.")
    return Noisy(x, gradient, value)


class Noisy(Atom):
    """The atom behind `noisy`. Its flat methods take the argument's entries in Fortran order."""

    def __init__(self, x: Any, gradient: Gradient, value: Callable[[Any], float] | None = None):
        self._gradient = gradient
        self._function = value
        super().__init__(x)

    def flat_gradient(self, u: Array, rng: np.random.Generator) -> Array:
        shape = self.args[0].shape
        gradient = np.asarray(self._gradient(self._shaped(u), rng), dtype=float)
        if gradient.shape != shape and np.squeeze(gradient).shape != tuple(n for n in shape if n != 1):
            raise ValueError(f"The noisy gradient has shape {gradient.shape}, but its argument has {shape}.")
        if not np.isfinite(gradient).all():
            raise ValueError(f"The noisy gradient holds NaN or infinity at x = {self._shaped(u)}.")
        return gradient.ravel(order="F")

    def flat_value(self, u: Array) -> float:
        return np.nan if self._function is None else float(np.asarray(self._function(self._shaped(u))).item())

    def _shaped(self, u: Array) -> Array:
        """A copy, so that the simulator may keep or change it."""
        return np.array(u, dtype=float).reshape(self.args[0].shape, order="F")

    def numeric(self, values: list[Any]) -> float:
        return self.flat_value(np.ravel(values[0], order="F"))

    def get_data(self) -> list[Any]:
        return [self._gradient, self._function]

    def name(self) -> str:
        return f"noisy({self.args[0].name()})"

    def shape_from_args(self) -> tuple[int, ...]:
        return ()

    def sign_from_args(self) -> tuple[bool, bool]:
        return False, False

    def is_atom_convex(self) -> bool:
        return True

    def is_atom_concave(self) -> bool:
        return False

    def is_incr(self, idx: int) -> bool:
        return False

    def is_decr(self, idx: int) -> bool:
        return False

    def _grad(self, values: list[Any]) -> list[None]:
        return [None]

    def graph_implementation(self, *_: Any) -> NoReturn:
        raise SolverError("Only SA_IPM solves a problem with a noisy term.")
