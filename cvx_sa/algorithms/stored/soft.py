"""Where a hinge stays rounded beyond the pilot, because a sample of it would be overfitted.

A sample has next to no rows on one side of the kink if that side is rare, or in a small category. Live rows
and densities are poor guides from such a start, and Newton steps on the rounded loss are not.
"""

from dataclasses import replace
from typing import cast

from cvx_sa.algorithms.stored.estimator import Estimator
from cvx_sa.algorithms.stored.stages import Stage, few_rows
from cvx_sa.algorithms.stored.survey import columns_of, has_rare_rows
from cvx_sa.arrays import Array
from cvx_sa.losses.rounding import Rounded
from cvx_sa.rows.stored import Rows

MANY_COLUMNS = 0.2  # the rows of fewer small categories can all be live


def run_up(estimator: Estimator, stage: Stage, x: Array) -> list[Stage]:
    """The stage, or a soft one before it or in its place."""
    for tracker in estimator.trackers:
        last, count = estimator.rows(tracker), stage.samples[cast(Rows, tracker.term.rows)].count
        if not isinstance(tracker.term.loss, Rounded) or tracker.keeps_all_live(count):
            continue
        few, soft = few_rows(tracker.term, last), replace(stage, noise=tracker.width / count, soft=True)
        if tracker.minority(count, few.scores(tracker.term.theta(x))) is not None:
            return [soft, stage]
        if has_rare_rows(
            few_rows(columns_of([tracker.term]), last), last.count if stage.final else count, MANY_COLUMNS
        ):
            return [soft, stage] if stage.final else [soft]
    return [stage]
