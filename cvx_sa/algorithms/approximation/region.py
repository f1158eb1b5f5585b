"""The small part as these methods see it: a smooth objective on a region, and points in that region."""

from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse as sp

from cvx_sa.arrays import Array, Matrix
from cvx_sa.ipm.cones.product import Product, row_order
from cvx_sa.ipm.presolve import presolve
from cvx_sa.ipm.program import Program
from cvx_sa.ipm.solver import solve

TOL = 1e-10


@dataclass(frozen=True)
class Lifted:
    """A program in unknowns v, from which the model's are x = matrix @ v + base."""

    program: Program
    matrix: Matrix
    base: Array
    guess: Array

    def x(self, v: Array) -> Array:
        return self.matrix @ v + self.base


def lift(small: Program, guess: Array, halves: float | None) -> Lifted:
    """Write x − kink = β₊ − β₋ under the L1 penalty, guessing `halves` for the smaller. None keeps x."""
    program, _ = presolve(small)
    n, kink = program.size, program.kink
    guess = np.pad(guess, (0, n - small.size))
    penalised = (program.l1 > 0) & (halves is not None)
    side = (program.lower >= kink) * 1.0 - (program.upper <= kink)  # bounds may settle the sign
    split = penalised & (side == 0)
    base = np.where(split, kink, 0.0)
    identity = sp.eye_array(n, format="csc")
    matrix = sp.hstack([identity, -identity[:, split]], format="csr")
    P, G = sp.csr_array(program.P), sp.csr_array(program.G)
    padded = lambda values: np.pad(values, (0, split.sum()))  # noqa: E731
    slopes = np.concatenate([program.l1 * penalised * (side + split), program.l1[split]])
    above, below = (np.maximum(sign * (guess - kink), 0) + (halves or 0.0) for sign in (1, -1))
    lifted = replace(
        program,
        P=sp.csr_array(matrix.T @ P @ matrix),
        q=matrix.T @ (program.q + P @ base) + slopes,
        l1=padded(program.l1 * ~penalised),
        kink=padded(kink),
        lower=padded(np.where(split, 0.0, program.lower)),
        upper=np.concatenate([program.upper - base, (kink - program.lower)[split]]),
        G=G @ matrix,
        h=program.h - G @ base,
    )
    guess = np.concatenate([np.where(split, above, guess), below[split]])
    return Lifted(lifted, matrix[: small.size], base[: small.size], guess)


def with_objective(program: Program, curvature: Array, q: Array) -> Program:
    """The same constraints under ½ vᵀdiag(curvature)v + qᵀv."""
    P = sp.diags_array(curvature, format="csr")
    return replace(program, P=P, q=q, constant=0.0, l1=np.zeros(program.size))


def project(program: Program, v: Array, metric: Array | float = 1.0) -> Array:
    """The nearest point that satisfies the constraints, in a diagonal metric."""
    clipped = np.clip(v, program.lower, program.upper)
    slack = program.h - program.G @ clipped
    if not len(slack) or np.all(program.cones.excess(slack) <= 0):
        return clipped
    weights = np.full(len(v), metric / np.max(metric))
    return solve(with_objective(program, weights, -weights * v), TOL).x


def bounds_as_rows(program: Program) -> Program:
    """The bounds become the first nonnegative rows of G, lower before upper."""
    identity, G, zero = sp.eye_array(program.size, format="csr"), sp.csr_array(program.G), program.cones.zero
    lower, upper = program.lower > -np.inf, program.upper < np.inf
    return replace(
        program,
        lower=np.full(program.size, -np.inf),
        upper=np.full(program.size, np.inf),
        G=sp.vstack([G[:zero], -identity[lower], identity[upper], G[zero:]], format="csr"),
        h=np.concatenate([program.h[:zero], -program.lower[lower], program.upper[upper], program.h[zero:]]),
        cones=replace(program.cones, nonneg=program.cones.nonneg + int(lower.sum() + upper.sum())),
    )


def interior_point(program: Program, guess: Array) -> Array:
    """A point near the guess that keeps a distance of 1 from every boundary, or half of what is possible.

    Where the guess lies strictly inside a bound, it may stay as near to that bound as it is.
    """
    inward = np.minimum(1.0, (program.upper - program.lower) / 4)
    low, high = (
        np.where(slack > 0, np.minimum(slack, inward), inward)
        for slack in (guess - program.lower, program.upper - guess)
    )
    margins, share = np.zeros(len(program.h)), 1.0
    if len(program.h):
        cones, order, G = Product(program.cones), row_order(program.cones), sp.csr_array(program.G)
        norms = np.sqrt(cones.pool(G.power(2).sum(axis=1)[order], np.maximum))
        margins[order] = cones.unit() * norms
        bounds = np.concatenate([low[program.lower > -np.inf], high[program.upper < np.inf]])
        share = _widest(bounds_as_rows(program), np.insert(margins, program.cones.zero, bounds)) / 2
    lower, upper = program.lower + share * low, program.upper - share * high
    return project(replace(program, lower=lower, upper=upper, h=program.h - share * margins), guess)


def _widest(program: Program, margins: Array) -> float:
    """The largest multiple of the margins, up to 2, that the slacks can keep."""
    last = np.append(np.zeros(program.size), 1.0)
    widened = replace(
        program,
        q=last,
        kink=0 * last,
        lower=np.append(program.lower, 0.0),
        upper=np.append(program.upper, 2.0),
        G=sp.hstack([program.G, sp.csr_array(margins[:, None])], format="csr"),
    )
    return float(solve(with_objective(widened, 0 * last, -last), TOL).x[-1])
