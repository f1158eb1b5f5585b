"""What the algorithm keeps about one term from step to step."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import cast

import numpy as np

from cvx_sa.algorithms.leverage import Condition, condition
from cvx_sa.algorithms.stored.density import MOST_TIES, Density
from cvx_sa.algorithms.stored.draw import Request
from cvx_sa.algorithms.stored.fold import Summary
from cvx_sa.algorithms.stored.stages import Stage
from cvx_sa.arrays import Array
from cvx_sa.losses.base import KinkedLoss, Loss, SmoothLoss
from cvx_sa.losses.exponential import Exponential
from cvx_sa.losses.extension import extended, needs_extension, reaching
from cvx_sa.losses.huber import Huber, SharpHuber
from cvx_sa.losses.log_sum_exp import LogSumExp
from cvx_sa.losses.logistic import Logistic
from cvx_sa.losses.piecewise_linear import Hinge, Maximum, Nonpositive
from cvx_sa.losses.rounding import Rounded
from cvx_sa.losses.square import Square
from cvx_sa.model import Term
from cvx_sa.rows.stored import Rows

LIVE_ROWS = 1600  # half as many where each needs an unknown of its own
LIVE_ROWS_PER_UNKNOWN = 14
EVEN = 15  # the largest sketched leverage over the mean, at most, among rows that are all alike
SOFT_PILOT_WIDTH = 32  # from here, Newton steps on a rounded hinge cost less than keeping the pilot live
LOPSIDED = 0.035  # of the rows on one side of a hinge; the pilot then has half as many as unknowns
MINORITY_PER_UNKNOWN = 20  # with more such rows, their density is the better guide
LIVE_PER_MINORITY, LEAST_EFFORT = 3, 0.35
CHORD_STEPS, REWEIGHTINGS = 8, 3
MANY_CATEGORIES = 48  # unknowns; from here, a sample of uneven rows sends some of them astray
ARRIVED = 1.0  # a strain below which a chord is no better than the curvature


@dataclass
class Tracker:
    original: Term
    term: Term  # with the loss that the subproblems use
    repeated: bool = False  # whether more solves are expected
    metric: Array | None = None  # the Hessian of a smooth loss, or the Gram matrix of a kinked one
    exact_metric: bool = False  # whether every row of the stage went into it
    metric_rows: float = 0  # how many rows went into it
    curved_rows: int = 0
    condition: Condition | None = None  # of the metric, once that is known
    even: bool = False  # whether a sample found all rows alike, so that no sketch is needed
    has_rare_rows: bool = False  # whether a glimpse found some; only least squares takes one
    sparse_entries: float | None = None  # in a row of its Jacobian, if that is sparse
    unevenness: float = 0.0  # the most that a sketch has found in this stage, since one alone can miss it
    gram: Array | None = None  # the metric of the damping
    sample_gram: Array | None = None  # what the metric will be once a rounded hinge is sharp
    column_sizes: Array | float = 0.0  # of the data, for each entry of θ
    effort: float = 1.0  # multiplies the sizes of the samples
    approaching: bool = False  # whether a kink is stood in for by its density
    density: Density | None = None
    spreads: Array | None = None  # of a hinge's scores, as a regression on the rows
    steepness: float = 1.0
    chord_steps: int = 0  # how many more metrics may be made of chords
    chordal: bool = False  # whether this one is
    keeps_ties: bool = False
    spreads_differ: bool = False  # widely, between its categories
    was_unbounded: bool = False  # a step on its live rows
    is_degenerate: bool = False  # whether many rows have tied, or a density has been far too thin
    pinned: Array = field(default_factory=lambda: np.arange(0))  # row constraints that stay live
    missed: Array | None = None  # a direction in θ along which the live rows were too few

    @property
    def smooth(self) -> bool:
        return isinstance(self.term.loss, SmoothLoss)

    @property
    def kinked(self) -> bool:
        return isinstance(self.term.loss, KinkedLoss)

    @property
    def constraint(self) -> bool:
        return isinstance(self.term.loss, Nonpositive)

    @property
    def asymptotic(self) -> bool:
        return isinstance(self.original.loss, SmoothLoss) and self.original.loss.asymptotic

    @property
    def classifies(self) -> bool:
        return isinstance(self.original.loss, Logistic | LogSumExp)

    @property
    def is_robust(self) -> bool:
        """Whether it is a Huber loss that is linear on both sides, and has not been sharpened."""
        return isinstance(loss := self.term.loss, Huber) and bool(np.isfinite(loss.high - loss.low))

    @property
    def has_chords(self) -> bool:
        """Not in a limit, where their excess of curvature would make a step seem infeasible."""
        is_poisson = isinstance(self.original.loss, Exponential) and self.original.tilt != 0.0
        return self.term.bound is None and (
            is_poisson or self.is_robust or isinstance(self.term.loss, Rounded | Logistic | LogSumExp)
        )

    @property
    def quadratic(self) -> bool:
        return isinstance(self.term.loss, Square)

    @property
    def bounds_below(self) -> bool:
        """Whether its subproblem can be a true lower bound, rather than an estimate."""
        return not self.approaching and (not self.smooth or (self.quadratic and self.exact_metric))

    @property
    def all_rows(self) -> int:
        return cast(Rows, self.term.rows).count

    @property
    def width(self) -> int:
        return len(self.term.shift)

    @property
    def well_conditioned(self) -> bool:
        return self.condition == Condition.GOOD

    @property
    def may_be_flat(self) -> bool:
        return self.condition in (None, Condition.MAYBE_FLAT)

    @property
    def is_uneven(self) -> bool:
        """Whether a sketch has shown that already."""
        return self.unevenness >= EVEN

    @property
    def is_sparse(self) -> bool:
        return self.sparse_entries is not None

    @property
    def live_rows(self) -> int:
        least = LIVE_ROWS if isinstance(self.term.loss, Hinge | Nonpositive) else LIVE_ROWS // 2
        return int(self.effort * (least + LIVE_ROWS_PER_UNKNOWN * self.width))

    def keeps_all_live(self, count: int) -> bool:
        """Sparse rows cost little beside the matrix of the unknowns, so a second sample seldom pays."""
        is_cheap = self.is_sparse and self.effort > 1 and self.term.scores == 1
        return count <= (6 if is_cheap else 1.5) * self.live_rows

    def use_loss(self, loss: Loss) -> None:
        self.term, self.metric_rows = replace(self.term, loss=loss), 0

    def carried_over(self, term: Term, factor: float) -> "Tracker":
        """For a warm start on the same rows. The term is `factor` times the old one, unless that is 0."""
        used = self.term if term is self.original else replace(term, loss=self.term.loss)
        if not factor:
            fresh = Tracker(term, used, True, self.metric, condition=Condition.MAYBE_FLAT)
            return replace(fresh, column_sizes=self.column_sizes, sparse_entries=self.sparse_entries)
        metric, density = self.metric, self.density
        if self.smooth and metric is not None:
            metric = factor * metric
        if density is not None:
            density = Density(factor * density.hessian, density.crowding / factor)
        carried = replace(self, original=term, term=used, repeated=True, effort=1.0)
        return replace(carried, metric=metric, density=density, approaching=density is not None)

    def outgrows_ceiling(self, summary: Summary) -> bool:
        """Under too low a ceiling, huge counts would fling the scores of small ones out of all reach."""
        if (loss := reaching(self.term.loss, summary.balancing_slope)) == self.term.loss:
            return False
        self.use_loss(loss)
        self.use_chords()
        self.even = False
        return True

    def use_chords(self) -> None:
        """One for a separable tail or a narrow Huber zone, where the steps would never seem to arrive."""
        self.chord_steps = self.has_chords * (1 if self.classifies or self.is_robust else CHORD_STEPS)

    def begin_stage(
        self, stage: Stage, count: int, first: bool, again: bool, scores: Callable[[], Array]
    ) -> None:
        """`again` if the last stage had the same rows. `scores` gives those of some of them."""
        minority = self.minority(count, scores()) if again and isinstance(self.term.loss, Rounded) else None
        self.exact_metric, self.gram, self.effort, self.pinned = False, None, 1.0, np.arange(0)
        if isinstance(self.term.loss, SharpHuber | Rounded):
            self.term, self.chordal = self.original, False
        loss, was_even = self.term.loss, self.even
        self.density, self.steepness, self.even = None, 1.0, self.even and stage.final
        self.unevenness, self.chord_steps = self.unevenness * stage.final, 0
        if not (first or was_even) and self.width >= MANY_CATEGORIES:
            self.chord_steps = int(self.has_chords)
        if first and self.is_robust and self.has_chords:  # few rows may start in its zone
            self.chord_steps = REWEIGHTINGS
        if first and needs_extension(loss):
            self.use_loss(extended(loss, np.nan_to_num(scores())))
        least_width = SOFT_PILOT_WIDTH * (1 if self.term.bound is None else 2)
        is_costly = isinstance(loss, Maximum) or (isinstance(loss, Hinge) and self.width >= least_width)
        if stage.soft and is_costly:
            self.soften(scores())
            self.use_chords()
        is_many = not (first or self.keeps_all_live(count))
        self.approaching = isinstance(self.term.loss, Hinge | Maximum) and is_many and minority is None
        if minority is not None:  # the nearest rows hold all that can matter, so none need stand in
            self.steepness, self.effort = (
                np.inf,
                max(LIVE_PER_MINORITY * minority / self.live_rows, LEAST_EFFORT),
            )

    def minority(self, count: int, scores: Array) -> float | None:
        """How many of `count` rows lie on the emptier side of a rounded hinge. None unless they are few."""
        if self.term.loss.multiscore:
            return None
        above = float(self.term.loss.slope(scores).mean())
        rows = count * min(above, 1 - above)
        return rows if rows < min(LOPSIDED * count, MINORITY_PER_UNKNOWN * self.width) else None

    def soften(self, scores: Array) -> bool:
        """Rounds a kink over a part of its scores' spread. False if it is about that sharp already."""
        sharp = cast(Hinge | Maximum, self.original.loss)
        distances = sharp.distance(scores) if sharp.multiscore else scores
        if sharp.multiscore and not distances.any():  # as the wrong classes are at the start
            distances = np.ptp(scores, axis=0)
        sides = [side for side in (distances[distances > 0], -distances[distances < 0]) if len(side)]
        if isinstance(self.term.loss, Rounded) and not sharp.multiscore and self.term.tilt != 0.0:
            # A wide rounding pushes all scores to one side, so their spread may be far less than that.
            # A classifier has no tilt, and its common class crowds there at any width.
            sides.append(2 * (gaps := np.abs(scores - np.median(scores)))[gaps > 0])
        width = 0.35 * min((float(np.median(side)) for side in sides if len(side)), default=np.inf)
        if not width < (self.term.loss.width / 2 if isinstance(self.term.loss, Rounded) else np.inf):
            return False
        self.use_loss(Rounded(sharp, width))
        return True

    def sharpen(self, regardless: bool) -> bool:
        """Treats a Huber loss as kinked if too few rows are in its quadratic zone to give it a Hessian."""
        if not self.is_robust:
            return False
        if not regardless and self.curved_rows >= min(10 * self.width, self.all_rows / 4):
            return False
        self.use_loss(SharpHuber(cast(Huber, self.term.loss)))
        self.metric, self.effort, self.chord_steps, self.chordal = None, 1.0, 0, False
        return True

    def learn(self, request: Request, summary: Summary, count: int) -> None:
        """Takes in the fold of an accepted point."""
        if summary.hessian is not None:
            self.metric, self.curved_rows = summary.hessian, summary.curved_rows
            self.metric_rows, self.chordal = min(request.curvature_rows, count), request.chordal
            has_arrived = request.step is not None and summary.strain < ARRIVED
            self.chord_steps = 0 if has_arrived else self.chord_steps - 1
            # Single precision is exact enough for a sample, once a sketch has told if its rows are alike.
            is_precise = not request.single or (count < self.all_rows and request.sketch is not None)
            self.exact_metric = request.curvature_rows == np.inf and is_precise
            self.condition = condition(self.metric)
        self.is_degenerate |= summary.live is not None and summary.live.tied_share > MOST_TIES
        self.unevenness = max(self.unevenness, summary.unevenness)
        self.even = (
            self.well_conditioned
            and not (self.smooth and self.kinked)
            and (self.even if request.sketch is None else not self.is_uneven)
        )

    def drops_coarse_metric(self, request: Request) -> bool:
        """Forgets a metric of all the stage's rows that single precision has proved unable to hold."""
        if request.single and request.curvature_rows == np.inf and not self.well_conditioned:
            self.metric = None
            return True
        return False

    def correct(self, before: tuple[Array, Array], after: tuple[Array, Array]) -> None:
        """A BFGS update from the θ and gradient of two points, unless they differ by rounding noise."""
        if self.metric is None or self.bounds_below or not self.smooth:
            return
        step, change = after[0] - before[0], after[1] - before[1]
        predicted = self.metric @ step
        expected, seen = step @ predicted, step @ change
        if 0 < 0.25 * expected < seen < 4 * expected:
            pair = np.array([change, predicted])
            update = pair.T / [seen, -expected] @ pair
            self.metric = np.add(self.metric, update, out=update)

    def pin(self, rows: Array) -> None:
        self.pinned = np.union1d(self.pinned, rows)

    def try_harder(self, more_rows: bool = True) -> None:
        self.effort, self.even = max(self.effort * (2 if more_rows else 1), 1.0), False
