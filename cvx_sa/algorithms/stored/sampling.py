"""What to ask of a pass: how many rows to draw and in what precision, by what they cost and save."""

from typing import cast

import numpy as np

from cvx_sa.algorithms.leverage import Condition, condition, leverage_sketch
from cvx_sa.algorithms.stored.draw import Request
from cvx_sa.algorithms.stored.stages import PILOT_ROWS, few_rows
from cvx_sa.algorithms.stored.survey import has_rare_rows
from cvx_sa.algorithms.stored.tracker import Tracker
from cvx_sa.arrays import Array
from cvx_sa.chunk import Chunk
from cvx_sa.model import Term
from cvx_sa.rows.stored import Rows

TIES_PER_LIVE_ROW = (1, 64)  # at first, and once it is known that they have to be live
TIED_ENTRIES = 300_000  # so many cost less live than the passes that would balance them
EXACT_SQUARES_WIDTH = 80  # up to here, double precision costs less than the pass that would check single
# Where the Gram matrix of all rows costs less than the passes it saves: (unknowns, rows for each), at most.
WHOLE_SQUARES = ((36, np.inf), (56, 60_000), (EXACT_SQUARES_WIDTH, 12_000), (250, 4000), (np.inf, 64))
WHOLE_UNEVEN_SQUARES = ((128, np.inf), (250, 3000), (np.inf, 256))  # rare rows make a sample cost more
COSTLY_GRAM = 1e8  # multiplications, from which single precision is tried before it is known to be enough
LIGHT_ENTRIES = 24  # in a row, up to which its part of the Hessian costs no more than its sketch
LIGHT_ROWS_PER_UNKNOWN = 1000  # several scores cost more, so on taller data a sample wins again
BAND_ROWS_PER_UNKNOWN = 150
CURVATURE_ROWS_PER_UNKNOWN = 40  # puts the sampled Hessian within about 35% of the true one
LEAST_ROWS_PER_UNKNOWN = 16  # and within 60%, where more would cost several passes


def request_for(
    tracker: Tracker,
    x: Array,
    step: Array | None,
    count: int,
    refresh: bool,
    live: bool,
    rng: np.random.Generator,
) -> Request:
    """What to ask of a pass over `count` rows at x. `refresh` asks for a new metric."""
    term, theta, live_rows, steepness = tracker.term, tracker.term.theta(x), 0, np.inf
    if tracker.approaching and (refresh or tracker.density is None):
        live_rows = int(np.clip(BAND_ROWS_PER_UNKNOWN * tracker.width, min(count / 100, 10_000), count / 4))
    elif tracker.kinked and (live or tracker.constraint) and not tracker.approaching:
        live_rows = count if tracker.keeps_all_live(count) else tracker.live_rows
        # Far rows need no stand-ins where curvature speaks for them, or where they add nothing.
        steepness = np.inf if tracker.smooth or tracker.constraint else tracker.steepness
    final = count == tracker.all_rows
    tied_rows = max(TIES_PER_LIVE_ROW[tracker.keeps_ties] * live_rows, TIED_ENTRIES // tracker.width)
    curvature_rows = _curvature_rows(tracker, count, final) if tracker.smooth or live_rows else 0.0
    chordal = tracker.chord_steps > 0
    if not (chordal or tracker.chordal) and not _wants_metric(
        tracker, refresh, step is None, curvature_rows, count
    ):
        curvature_rows = 0.0
    wants_strain = chordal or (tracker.asymptotic and final)
    sampling = 0 < curvature_rows < count or 0 < live_rows < count
    may_prove_even = not final and (tracker.quadratic or (curvature_rows and not tracker.is_uneven))
    sketched = not tracker.even and (sampling or may_prove_even)
    return Request(
        term,
        theta,
        (int(rng.integers(2**63)),),
        _sketch(tracker, count, rng) if sketched and tracker.metric is not None else None,
        curvature_rows,
        single=_single_will_do(tracker, count, whole=final and curvature_rows == np.inf),
        chordal=chordal,
        live_rows=live_rows,
        tied_rows=tied_rows,
        summand=float(np.max(np.abs(theta) * tracker.column_sizes)),
        spreads=tracker.spreads,
        steepness=steepness,
        step=term.coefficients @ step if step is not None and wants_strain else None,
    )


def wants_whole_hessian(tracker: Tracker) -> bool:
    limits = WHOLE_UNEVEN_SQUARES if tracker.has_rare_rows else WHOLE_SQUARES
    pays = any(tracker.width <= most and tracker.all_rows <= each * tracker.width for most, each in limits)
    pays |= _is_light(tracker)
    return tracker.quadratic and (tracker.repeated or pays)


def glimpse_squares(tracker: Tracker) -> None:
    """Tells from a few rows whether a sample would serve for the Hessian, and whether float32 would."""
    rows = cast(Rows, tracker.term.rows)
    if not tracker.quadratic or _wants_exact_hessian(tracker) or not rows.is_at_hand:
        return
    few = few_rows(tracker.term, rows)
    tracker.has_rare_rows = has_rare_rows(few, 2 * PILOT_ROWS)
    if wants_whole_hessian(tracker) and 4 * tracker.width <= few.count:
        gram = few.gram(np.ones(few.count))
        if (seen := gram.diagonal() > 0).any() and condition(gram[np.ix_(seen, seen)]) < Condition.GOOD:
            tracker.condition = Condition.MAYBE_FLAT


def sparse_entries(term: Term) -> float | None:
    """How many a row of its Jacobian holds. None unless that is sparse."""
    rows = cast(Rows, term.rows)
    if rows.has_sparse and (few := Chunk(term, rows.slice(0, PILOT_ROWS))).is_sparse:
        return few.entries / few.count
    return None


def _is_light(tracker: Tracker) -> bool:
    """Whether the Hessian of all rows costs less than drawing rows for it by their leverage."""
    scores, entries = tracker.term.scores, tracker.sparse_entries
    if entries is not None and (
        scores == 1 or scores * tracker.all_rows <= LIGHT_ROWS_PER_UNKNOWN * tracker.width
    ):
        return entries <= scores * LIGHT_ENTRIES
    return scores == 1 and tracker.width <= LIGHT_ENTRIES


def _wants_exact_hessian(tracker: Tracker) -> bool:
    """With it, a sum of squares needs no further pass, in this solve or the next."""
    is_cheap = tracker.is_sparse or tracker.width <= EXACT_SQUARES_WIDTH
    return wants_whole_hessian(tracker) and (tracker.repeated or is_cheap)


def metric_cost(tracker: Tracker) -> float:
    """Of drawing it again, in passes over all rows."""
    return tracker.metric_rows / tracker.all_rows * (tracker.width + 140) / 55


def _wants_metric(tracker: Tracker, refresh: bool, restarting: bool, rows: float, count: int) -> bool:
    """Where rows are all alike, a large sample's metric serves for all of them."""
    if not tracker.smooth:
        return not tracker.even and (restarting or tracker.metric is None)
    if tracker.metric is None:
        return True
    if tracker.kinked or (tracker.quadratic and tracker.exact_metric):
        return tracker.kinked  # its curvature leaves out the live rows, which are chosen anew
    serves = tracker.even and (3 if tracker.quadratic else 2) * tracker.metric_rows >= rows
    if tracker.quadratic and tracker.effort == 1:  # its Hessian is the same everywhere
        return refresh and not (serves or tracker.metric_rows >= count)
    return refresh and not (restarting and serves)


def _single_will_do(tracker: Tracker, count: int, whole: bool) -> bool:
    costly = count * tracker.width**2 >= COSTLY_GRAM
    # Slow steps on squares can only be the precision's fault. Other losses have their own bend to blame.
    is_suspect = tracker.effort > (1 if tracker.quadratic else 32)
    if tracker.is_sparse or whole and (_wants_exact_hessian(tracker) or is_suspect or not costly):
        return False
    # Several scores often share a direction that changes nothing, and then the metric is singular.
    return costly and tracker.term.scores == 1 if tracker.condition is None else tracker.well_conditioned


def _curvature_rows(tracker: Tracker, count: int, final: bool) -> float:
    """On all rows, a sample that costs about half a pass, which balances the passes that it saves."""
    is_plain = tracker.quadratic or (tracker.even and tracker.smooth)
    if tracker.metric is None or (wants_whole_hessian(tracker) if final else is_plain):
        return np.inf
    if _is_light(tracker) and tracker.smooth and not tracker.even:
        return np.inf
    rows: float = CURVATURE_ROWS_PER_UNKNOWN * tracker.term.freedom
    if tracker.smooth and final:
        rows = min(rows, max(count / 6, LEAST_ROWS_PER_UNKNOWN * tracker.term.freedom))
        rows = tracker.effort * max(rows, 10 * (count + 100_000) / (tracker.width + 70))
    spare = (count - rows) * tracker.width**2
    dearer = 4 if tracker.smooth and not tracker.even else 2  # a drawn row, with its part of any sketch
    return np.inf if dearer * rows > count and spare < 2 * COSTLY_GRAM else rows


def _sketch(tracker: Tracker, count: int, rng: np.random.Generator) -> Array:
    assert tracker.metric is not None
    metric = tracker.metric * (count / tracker.all_rows)  # of the stage's own rows
    sketch = leverage_sketch(metric, tracker.term.scores, rng)
    if tracker.missed is None:
        return sketch
    length = np.sqrt(max(float(tracker.missed @ metric @ tracker.missed), 1e-200) / len(tracker.missed))
    return np.vstack([sketch, tracker.missed / length])
