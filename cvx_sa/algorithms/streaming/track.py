"""What a learner knows of one stream, and how it folds more rows in."""

from dataclasses import dataclass, replace
from functools import cached_property, reduce
from operator import or_

import numpy as np

from cvx_sa.algorithms.leverage import leverage_sketch
from cvx_sa.algorithms.streaming.far import ROOM, Held, Ruler, dominant, farthest, taken, without
from cvx_sa.algorithms.streaming.softening import (
    band_width,
    crowded_weight,
    has_domain,
    kink_of,
    softened,
    tied_weight,
)
from cvx_sa.algorithms.streaming.tally import Glance, Tally, diagonal_blocks, fold, metric
from cvx_sa.arrays import Array, dense
from cvx_sa.chunk import Chunk
from cvx_sa.model import Term
from cvx_sa.rows.columns import Batch, row_count
from cvx_sa.rows.reader import copied, joined, sliced

WITNESS_ROWS = 2048
HANDFUL, PATIENCE = 32, 2**18  # rows; under heavy tails a handful is all that there will ever be
SKETCH = 3  # directions; with θ, one product of four columns reads a batch
#: While a stream doubles, its matrices see this many rows for each unknown, and at least the second number.
MATRIX_ROWS = (100, 4000)


class Stage:
    """How a stream's terms are folded while the point stands still."""

    def __init__(
        self, terms: tuple[Term, ...], x: Array, before: Array, witness: Batch, gram: Array, count: int
    ):
        """The last step led from `before` to x. `gram` is the metric of all `count` rows so far."""
        self.terms, self.spans, self.x, self.before = terms, spans_of(terms), x, before
        self.gram, self.count = gram, count
        self.theta = np.concatenate([term.theta(x) for term in terms])
        self.share = max(MATRIX_ROWS[0] * len(self.theta), MATRIX_ROWS[1]) / count
        self.widths, self.crowds, self.soft, self.directions, self.rulers = [], [], [], [], []
        rng = np.random.default_rng(count)
        for term, span in zip(terms, self.spans, strict=True):
            chunk = Chunk(term, witness)
            z = chunk.scores(self.theta[span])
            move = z - chunk.scores(term.theta(before))
            width = band_width(term.loss, z, move, np.sqrt(min(len(term.shift) / count, 1)))
            self.widths.append(width)
            self.crowds.append(crowded_weight(term.loss, z, chunk.weight, width))
            self.soft.append(replace(term, loss=softened(term.loss, width)))
            sketch = leverage_sketch(gram[span, span], term.scores, rng)
            sketch = sketch[:SKETCH] * np.sqrt(len(sketch) / len(sketch[:SKETCH]))
            self.directions.append(np.vstack([self.theta[span], sketch]))
            self.rulers.append(Ruler(term, gram[span, span], count))

    def sift(self, batch: Batch, room: int, rng: np.random.Generator) -> tuple[Tally, Batch]:
        """The tally of the batch less its far rows, or the farthest `room` of them; and a copy of those."""
        with np.errstate(all="ignore"):
            glances = self._glances(batch)
            pairs = zip(glances, self.rulers, strict=True)
            suspects = np.flatnonzero(reduce(or_, (own.leverage > ruler.limit / 2 for own, ruler in pairs)))
            far = suspects[farthest(self.rulers, taken(batch, suspects), room)]
            tally = fold(glances, far, self.count, max(self.share * row_count(batch), 64), rng)
        if held := taken(batch, far):
            self.fold(held)  # one that overflows is refused now, and does not spoil each later step
        return self._finite(tally), held

    def fold(self, batch: Batch) -> Tally:
        """The tally of a few rows, with nothing sampled or left out."""
        with np.errstate(all="ignore"):
            tally = fold(self._glances(batch), np.arange(0), self.count, np.inf, np.random.default_rng(0))
        return self._finite(tally)

    def parts(self, batch: Batch) -> Array:
        """Each row's part in a tally's values and gradient, joined."""
        glances = self._glances(batch)
        values, slopes = zip(*(glance.chunk.losses(glance.z) for glance in glances), strict=True)
        gradients = (dense(glance.chunk.jacobian(own)) for glance, own in zip(glances, slopes, strict=True))
        return np.column_stack([*values, *gradients])

    def _glances(self, batch: Batch) -> list[Glance]:
        return [Glance(term, batch, own) for term, own in zip(self.soft, self.directions, strict=True)]

    def _finite(self, tally: Tally) -> Tally:
        with np.errstate(all="ignore"):
            finite = np.isfinite(tally.value.sum() + tally.moments.sum() + tally.curvature.sum())
        if not finite:
            names = " or ".join(term.loss.name for term in self.terms)
            raise ValueError(f"The {names} loss is not finite on some rows of the stream: look for outliers.")
        return tally

    def edge(self, batch: Batch) -> Batch:
        """A copy of the rows nearest to the end of a loss's domain."""
        rows = [np.arange(0)]
        for term, span in zip(self.terms, self.spans, strict=True):
            if has_domain(term.loss):
                chunk, most = Chunk(term, batch), min(4 * len(term.shift), row_count(batch))
                z = np.where(chunk.weight > 0, chunk.scores(self.theta[span]), np.inf)
                rows.append(np.argpartition(z, most - 1)[:most])
        return {key: array[np.unique(np.concatenate(rows))] for key, array in batch.items()}


@dataclass(frozen=True)
class Track:
    """The tallies are expanded about the stage's θ."""

    stage: Stage
    past: Tally  # the rows before this stage
    last: Tally  # the latest of them
    fresh: Tally  # the rows of this stage
    witness: Batch  # the first rows of the stream, then the edge as the stage began
    edge: Batch
    recent: Batch  # the first rows of this stage, which try the next step
    tied: Array  # for each term, the weight of the pilot's rows that tie on its kink
    held: Batch  # the far rows, which are in no tally
    lag: Array  # θ, less the mean of those at which the past rows were folded

    @classmethod
    def begin(cls, terms: tuple[Term, ...], x: Array, pilot: Batch, seed: int) -> "Track":
        chunks = [Chunk(term, pilot) for term in terms]
        gram = _gram(terms, pilot)
        tied = [tied_weight(c.term.loss, c.scores(c.term.theta(x)), c.weight, len(gram)) for c in chunks]
        stage = Stage(terms, x, x, pilot, gram, row_count(pilot))
        empty, witness = Tally.empty(len(terms), len(gram)), copied(sliced(pilot, slice(WITNESS_ROWS)))
        track = cls(
            stage,
            empty,
            empty,
            empty,
            witness,
            sliced(witness, slice(0)),
            {},
            np.array(tied),
            {},
            0 * stage.theta,
        )
        return track.fold(pilot, seed).moved(x)

    @property
    def count(self) -> int:
        return self.past.count + self.fresh.count + self.held_count

    @property
    def held_count(self) -> int:
        return row_count(self.held) if self.held else 0

    @property
    def total(self) -> Tally:
        return self.past + self.fresh

    @property
    def wants_more(self) -> bool:
        """Whether a direction rests on a handful of rows, which may all be alike by chance."""
        leverages = (ruler.leverage(self.held).max() for ruler in self.stage.rulers if self.held)
        return self.count < PATIENCE and max(leverages, default=0.0) > 1 / HANDFUL

    def folded(self) -> "Track":
        """With no rows held."""
        return replace(self, past=self.past + self.stage.fold(self.held), held={}) if self.held else self

    @cached_property
    def held_terms(self) -> list[Held]:
        stage, terms = self.stage, []
        for term, soft, span in zip(stage.terms, stage.soft, stage.spans, strict=True) if self.held else ():
            usual = Chunk(soft, self.witness)
            weight = np.broadcast_to(usual.weight, usual.count)
            slope = soft.loss.slope(usual.scores(stage.theta[span])) @ weight / (weight.sum() or 1.0)
            terms.append(Held(term, self.held, self.count, self.total.metric[span, span], slope))
        return terms

    def fold(self, batch: Batch, seed: int) -> "Track":
        rng = np.random.default_rng([seed, self.past.count, self.fresh.count])
        edge = self.edge
        if any(has_domain(term.loss) for term in self.stage.terms):
            edge = self.stage.edge(joined([edge, self.stage.edge(batch)]))
        recent = self.recent
        if not recent and any(kink_of(term.loss) for term in self.stage.terms):
            recent = copied(sliced(batch, slice(WITNESS_ROWS)))
        tally, far = self.stage.sift(batch, ROOM - self.held_count, rng)
        held = joined([self.held, far]) if self.held and far else self.held or far
        return replace(self, fresh=self.fresh + tally, edge=edge, recent=recent, held=held)

    def moved(self, x: Array) -> "Track":
        """The track as a new stage begins at x."""
        terms, spans, total = self.stage.terms, self.stage.spans, self.total
        witness = joined([sliced(self.witness, slice(WITNESS_ROWS)), self.edge])
        gram = total.metric + _gram(terms, self.held) if self.held else total.metric
        stage = Stage(terms, x, self.stage.x, witness, gram, self.count)
        step = stage.theta - self.stage.theta
        last = self.fresh if 2 * self.fresh.count >= self.last.count else self.last + self.fresh
        empty = Tally.empty(len(terms), len(step))
        past, last = total.moved(step, spans), last.moved(step, spans)
        lag = step + self.lag * (self.past.count / total.count)
        far = dominant(stage.rulers, [total.metric[span, span] for span in spans], self.held)
        if freed := without(self.held, far):
            tally = stage.fold(freed)  # they came from every stage, and the latest gets its part
            past, last = past + tally, last + tally.resized(round(tally.count * last.count / past.count))
        return Track(stage, past, last, empty, witness, self.edge, {}, self.tied, taken(self.held, far), lag)


def _gram(terms: tuple[Term, ...], batch: Batch) -> Array:
    return diagonal_blocks([metric(Chunk(term, batch)) for term in terms])


def spans_of(terms: tuple[Term, ...]) -> list[slice]:
    """Where each term's θ lies when they are joined."""
    ends = np.cumsum([len(term.shift) for term in terms])
    return [slice(end - len(term.shift), end) for term, end in zip(terms, ends, strict=True)]
