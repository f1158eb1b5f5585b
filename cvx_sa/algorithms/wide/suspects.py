"""The unknowns whose columns may be faint. Wide data has too many to orthogonalise them all."""

import numpy as np

from cvx_sa.algorithms.stored.basis import Basis
from cvx_sa.algorithms.stored.faint import faint_in_data, is_nonlinear
from cvx_sa.algorithms.stored.rebasing import MOST_TIES
from cvx_sa.algorithms.wide.loop import Budget
from cvx_sa.algorithms.wide.objective import Objective
from cvx_sa.algorithms.wide.table import FEW_SAMPLE_ROWS
from cvx_sa.algorithms.wide.verdicts import leeway
from cvx_sa.arrays import Array, Matrix, dense
from cvx_sa.model import Model

UNHELD = 1e12  # a leeway that reaches what is left of a column when six digits cancel
FEW, MOST = 64, 256  # unknowns that are all suspects; and the most suspects in one score
PARALLEL = 0.999  # a cosine
SLAB = 256


def unheld(objective: Objective) -> Array:
    return np.flatnonzero(~(leeway(objective, objective.origin) < UNHELD))


def better_basis(model: Model, objective: Objective, weak: Array, budget: Budget) -> Basis | None:
    """None if no suspect is faint, or if it would take too many equations to tie the unknowns."""
    among = _suspects(objective, weak)
    is_held = is_nonlinear(model)[among]
    if is_held.sum() > FEW:  # as in a dictionary of like columns with nonnegative weights
        among = among[~is_held]
    if not len(among):
        return None
    budget.monitor.visit_regardless(budget.rows)
    if not (faint := faint_in_data(model, among, objective.pool)):
        return None
    basis = Basis.of(model, faint)
    return basis if len(basis.tied) <= MOST_TIES else None


def _suspects(objective: Objective, weak: Array) -> Array:
    """Of the unknowns that little holds: all, if they are few, or those with a nearly parallel column."""
    designs = [layout.design for layout in objective.layouts.values()]
    if len(weak) <= FEW:
        return weak if len(weak) > min(design.shape[0] for design in designs) else weak[:0]
    found = []
    for design in designs:
        scores, count = design.shape
        # More unknowns than scores would only interpolate.
        largest = weak[np.argsort(-objective.metric[weak])[: scores * count]]
        some = design.on_rows(np.unique(np.arange(FEW_SAMPLE_ROWS) * count // FEW_SAMPLE_ROWS))
        for only in np.eye(scores):
            found.append(largest[_parallel(some.matrix(np.outer(only, np.ones(some.shape[1])))[:, largest])])
    return np.unique(np.concatenate(found))


def _parallel(sample: Matrix) -> Array:
    """The columns that are nearest to another. One that is mostly zeros has too few entries to tell."""
    full = np.flatnonzero(4 * (sample != 0).sum(axis=0) > FEW_SAMPLE_ROWS)
    columns, cosines = dense(sample[:, full]), np.zeros(len(full))
    columns = (columns / np.linalg.norm(columns, axis=0)).astype(np.float32)
    for start in range(0, len(full), SLAB):
        slab = np.abs(columns[:, start : start + SLAB].T @ columns)
        np.fill_diagonal(slab[:, start:], 0)
        cosines[start : start + SLAB] = slab.max(axis=1)
    nearest = np.argsort(-cosines)[:MOST]
    return full[nearest[cosines[nearest] > PARALLEL]]
