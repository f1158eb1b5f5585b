"""The first guess at x."""

from typing import Any

import numpy as np

from cvx_sa.arrays import Array
from cvx_sa.compiler.affine import Affine
from cvx_sa.compiler.terms import Draft
from cvx_sa.losses.exponential import Exponential
from cvx_sa.losses.perspective import Perspective


def start(
    variables: list[tuple[Any, Affine]], scales: list[Affine], drafts: list[Draft], size: int
) -> Array | None:
    """The variables' values, with each perspective's scale above zero."""
    given = [(variable.value, unknowns) for variable, unknowns in variables if variable.value is not None]
    if not (given or scales):
        return None
    x = np.zeros(size)
    for value, unknowns in given:
        x[unknowns.columns] = np.nan_to_num(np.ravel(value, order="F"), posinf=0, neginf=0)
    for scale in scales:
        if scale(x)[0] <= 0:
            x[scale.columns] = (1 - scale.constant[0]) / scale.values
    for draft in drafts:
        if draft.loss == Perspective(Exponential()):
            _level(draft, x)
    return x


def _level(draft: Draft, x: Array) -> None:
    """Σ t·exp(r / t) is meant to be about t, but starts N times larger. An unknown in every r mends that."""
    last = draft.parts[-1]
    if last.data is not None or last.scale != 1.0 or last.scores != (0, 1):
        return
    shift, scale = (draft.theta.take(np.array([draft.theta.size - back])) for back in (2, 1))
    unset = np.flatnonzero((x[shift.columns] == 0) & (shift.values != 0))
    if unset.size and isinstance(draft.weight, float) and isinstance(draft.table, int):
        x[shift.columns[unset[0]]] = (
            -scale(x)[0] * np.log(draft.weight * draft.table) / shift.values[unset[0]]
        )
