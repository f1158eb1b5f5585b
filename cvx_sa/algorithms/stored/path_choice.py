"""When the whole path costs less than live rows. Its limits are in rows for each row that would be live."""

from typing import cast

from cvx_sa.algorithms.stored.estimator import Estimator
from cvx_sa.algorithms.stored.rounded_sum import CORNERS
from cvx_sa.algorithms.stored.sampling import LIGHT_ENTRIES
from cvx_sa.algorithms.stored.tracker import Tracker
from cvx_sa.losses.norm import Norm
from cvx_sa.rows.stored import Rows

LEAST_WIDTH = 32  # narrower live hinges are cheap, by pivots or in groups
FEW_ROUNDS, MANY_ROUNDS = 12, 64  # of live hinges
MAXIMA, NORMS = 24, 250  # a live maximum needs an unknown of its own, and a live norm a whole cone
PASSES = 200  # that a budget must have left


def path_is_best(estimator: Estimator) -> bool:
    trackers, rows = estimator.trackers, sum(tracker.all_rows for tracker in estimator.trackers)
    has_room = estimator.monitor.rows_left >= PASSES * rows
    if not (has_room and all(map(_suits, trackers))):
        return False
    # Under curved cones each of the path's many steps is a long solve, so live rows are tried first.
    is_cheap = estimator.model.small.is_polyhedral
    return any(_defeats_live_rows(each) or (is_cheap and _has_small_categories(each)) for each in trackers)


def _suits(tracker: Tracker) -> bool:
    term = tracker.original
    is_plain = type(term.loss) in CORNERS and term.bound is None
    return is_plain and (term.scores > 1 or tracker.width >= LEAST_WIDTH) and cast(Rows, term.rows).is_at_hand


def _defeats_live_rows(tracker: Tracker) -> bool:
    """They would hold a crowd of ties, or all rows, or each is too dear."""
    holds_all, ratio = tracker.keeps_all_live(tracker.all_rows), tracker.all_rows / tracker.live_rows
    if isinstance(tracker.term.loss, Norm):
        return ratio <= NORMS or tracker.is_degenerate or tracker.effort > 1
    if tracker.term.scores > 1:
        return holds_all or tracker.is_degenerate or (tracker.effort > 1 and ratio <= MAXIMA)
    return tracker.keeps_ties or (tracker.effort > 1 and holds_all)


def _has_small_categories(tracker: Tracker) -> bool:
    """Live hinges are apt to misjudge them from a cold start. From a warm one they do as well as the path.

    They take many rounds if the categories differ in spread, or if a classifier's sit whole on its margin.
    """
    if tracker.term.scores > 1 or tracker.repeated or tracker.keeps_all_live(tracker.all_rows):
        return False
    is_misled = tracker.spreads_differ or (tracker.is_sparse and tracker.was_unbounded)
    limit = MANY_ROUNDS if is_misled or tracker.original.tilt == 0.0 else FEW_ROUNDS
    weight = max((tracker.sparse_entries or tracker.width) / LIGHT_ENTRIES, 1)  # of a row, in a Hessian
    is_short = weight * tracker.all_rows <= limit * tracker.live_rows
    return is_short and (is_misled or (tracker.is_sparse and tracker.effort <= 1))
