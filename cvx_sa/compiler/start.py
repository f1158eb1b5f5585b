"""The first guess at x."""

from typing import Any

import numpy as np

from cvx_sa.algorithms.step.subproblem import nearest_feasible
from cvx_sa.arrays import Array
from cvx_sa.chunk import Chunk
from cvx_sa.compiler.affine import Affine
from cvx_sa.ipm.program import Program, Status
from cvx_sa.losses.exponential import Exponential
from cvx_sa.losses.perspective import Perspective
from cvx_sa.model import Term
from cvx_sa.rows.stored import Rows
from cvx_sa.rows.threads import serial_blas

GLIMPSE = 1000  # rows


def start(
    variables: list[tuple[Any, Affine]], scales: list[Affine], terms: tuple[Term, ...], small: Program
) -> Array | None:
    """The variables' values, with each perspective's scale above zero."""
    given = [(variable.value, unknowns) for variable, unknowns in variables if variable.value is not None]
    if not (given or scales):
        return None
    x = np.zeros(small.size)
    for value, unknowns in given:
        x[unknowns.columns] = np.nan_to_num(np.ravel(value, order="F"), posinf=0, neginf=0)
    is_unset = x == 0
    for scale in scales:
        if scale(x)[0] <= 0:
            x[scale.columns] = (1 - scale.constant[0]) / scale.values
    for term in filter(_is_entropic, terms):
        _level(term, x, is_unset, small)
    return x


def _is_entropic(term: Term) -> bool:
    """Whether it is a stored Σ t·exp(r / t) whose θ ends with a shift of every r, and t."""
    last = term.parts[-1]
    is_plain = isinstance(term.rows, Rows) and isinstance(term.weight, float)
    ends_so = last.data is None and last.scale == 1.0 and last.scores == (0, 1)
    return term.loss == Perspective(Exponential()) and is_plain and ends_so


def _level(term: Term, x: Array, is_unset: Array, small: Program) -> None:
    """Gives t the size of the spread of r, whatever the data's units, and shifts r so that the sum is t."""
    assert isinstance(term.rows, Rows)
    shift, scale = term.coefficients[-2:].toarray()
    shifts = np.flatnonzero(shift * is_unset)
    if not len(shifts):
        return
    with serial_blas, np.errstate(all="ignore"):
        nearest = nearest_feasible(small, x, 1e-6)
        theta = term.theta(nearest.x if nearest.status is Status.OPTIMAL else x)
        r = Chunk(term, term.rows.slice(0, GLIMPSE)).scores(theta)[0]
    if not np.isfinite(r).all():  # the solve says why
        return
    spread, own = np.ptp(r) / 4, np.flatnonzero(scale)
    if spread > 1e-9 * np.abs(r).max() and len(own) == 1 and is_unset[own[0]]:
        x[own] = (spread - term.shift[-1]) / scale[own]
    t = term.theta(x)[-1]
    level = r.max() + t * np.log(np.mean(np.exp((r - r.max()) / t)) * term.weight * term.rows.count)
    x[shifts[0]] -= level / shift[shifts[0]]
