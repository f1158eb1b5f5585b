"""The way onto the small part's constraints from a guess, such as the optimum for other Parameters.

The nearest point takes no account of the data. A slight change in the coefficient of a year or an income can
throw every score far out, where a loss is flat or overflows.
"""

from typing import cast

import numpy as np
import scipy.sparse as sp

from cvx_sa.algorithms.step.subproblem import Step, nearest_feasible
from cvx_sa.algorithms.stored.small import projection
from cvx_sa.algorithms.stored.stages import few_rows
from cvx_sa.arrays import Array, square
from cvx_sa.chunk import Chunk
from cvx_sa.ipm.program import Status
from cvx_sa.ipm.scaling import typical
from cvx_sa.losses.base import KinkedLoss
from cvx_sa.losses.square import Square
from cvx_sa.model import Model, Term
from cvx_sa.options import STORED_TOL
from cvx_sa.rows.stored import Rows

GLIMPSE = 32  # rows
FAR = 10  # a move of the scores; no loss changes its nature over much less
HUGE = 1e6  # times a typical column
RIDGE = 1e-8  # of each column's own size


def entry(model: Model, x: Array) -> Step | None:
    """To the nearest point or, if that moves the scores far, the one that moves them least."""
    step = projection(model.small, x)
    if step is None or step.status != Status.OPTIMAL:
        return step
    is_far = any(_throws_scores(term, step.x - x) for term in model.terms)
    return (_moving_scores_least(model, x) if is_far else None) or step


def _throws_scores(term: Term, move: Array) -> bool:
    """Kinks and squares mind only the move of a huge column, beside which the others are rounded off."""
    glimpse, move = Chunk(term, cast(Rows, term.rows).slice(0, GLIMPSE)), term.coefficients @ move
    distance = np.abs(glimpse.moves(move[None])).mean()
    if not FAR < distance < np.inf:
        return False
    if not isinstance(term.loss, KinkedLoss | Square):
        return True
    sizes = np.ones(glimpse.count) @ abs(glimpse.jacobians()[0]) / glimpse.count
    return bool(distance > HUGE * typical(sizes) * np.abs(move).max())


def _moving_scores_least(model: Model, x: Array) -> Step | None:
    metric, diagonal = [], np.zeros(model.small.size)
    for term in model.terms:
        few = few_rows(term, cast(Rows, term.rows))
        gram = term.pull_back_hessian(np.sum([square(J) / few.count for J in few.jacobians()], axis=0))
        metric.append((term.columns, gram))
        diagonal[term.columns] += gram.diagonal()
    if not np.isfinite(diagonal).all():  # the solve says why
        return None
    ridge = np.arange(len(x)), sp.diags_array(RIDGE * diagonal)
    step = nearest_feasible(model.small, x, 1e-10, [*metric, ridge])
    return step if step.status == Status.OPTIMAL and model.small.violation(step.x) <= STORED_TOL else None
