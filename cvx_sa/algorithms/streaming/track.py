"""What a learner knows of one stream, and how it folds more rows in."""

from dataclasses import dataclass, replace

import numpy as np

from cvx_sa.algorithms.leverage import leverage_sketch
from cvx_sa.algorithms.streaming.softening import band_width, has_domain, softened, tied_weight
from cvx_sa.algorithms.streaming.tally import Tally, diagonal_blocks, fold, metric
from cvx_sa.arrays import Array
from cvx_sa.chunk import Chunk
from cvx_sa.losses.base import KinkedLoss
from cvx_sa.model import Term
from cvx_sa.rows.columns import Batch, row_count
from cvx_sa.rows.reader import copied, joined, sliced

WITNESS_ROWS = 2048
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
        self.theta = np.concatenate([term.theta(x) for term in terms])
        self.share = max(MATRIX_ROWS[0] * len(self.theta), MATRIX_ROWS[1]) / count
        self.widths, self.soft, self.directions = [], [], []
        rng = np.random.default_rng(count)
        for term, span in zip(terms, self.spans, strict=True):
            chunk = Chunk(term, witness)
            z = chunk.scores(self.theta[span])
            move = z - chunk.scores(term.theta(before))
            width = band_width(term.loss, z, move, np.sqrt(min(len(term.shift) / count, 1)))
            self.widths.append(width)
            self.soft.append(replace(term, loss=softened(term.loss, width)))
            sketch = leverage_sketch(gram[span, span], term.scores, rng)
            sketch = sketch[:SKETCH] * np.sqrt(len(sketch) / len(sketch[:SKETCH]))
            self.directions.append(np.vstack([self.theta[span], sketch]))

    def fold(self, batch: Batch, rng: np.random.Generator) -> Tally:
        with np.errstate(all="ignore"):
            tally = fold(self.soft, self.directions, batch, max(self.share * row_count(batch), 64), rng)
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

    @classmethod
    def begin(cls, terms: tuple[Term, ...], x: Array, pilot: Batch, seed: int) -> "Track":
        chunks = [Chunk(term, pilot) for term in terms]
        gram = diagonal_blocks([metric(chunk) for chunk in chunks])
        tied = [tied_weight(c.term.loss, c.scores(c.term.theta(x)), c.weight, len(gram)) for c in chunks]
        stage = Stage(terms, x, x, pilot, gram, row_count(pilot))
        empty, witness = Tally.empty(len(terms), len(gram)), copied(sliced(pilot, slice(WITNESS_ROWS)))
        track = cls(stage, empty, empty, empty, witness, sliced(witness, slice(0)), {}, np.array(tied))
        return track.fold(pilot, seed).moved(x)

    @property
    def count(self) -> int:
        return self.past.count + self.fresh.count

    @property
    def total(self) -> Tally:
        return self.past + self.fresh

    def fold(self, batch: Batch, seed: int) -> "Track":
        rng = np.random.default_rng([seed, self.past.count, self.fresh.count])
        edge = self.edge
        if any(has_domain(term.loss) for term in self.stage.terms):
            edge = self.stage.edge(joined([edge, self.stage.edge(batch)]))
        recent = self.recent
        if not recent and any(isinstance(term.loss, KinkedLoss) for term in self.stage.terms):
            recent = copied(sliced(batch, slice(WITNESS_ROWS)))
        return replace(self, fresh=self.fresh + self.stage.fold(batch, rng), edge=edge, recent=recent)

    def rises(self, x: Array) -> Array:
        """Of each recent row's loss, from the stage's point to x."""
        chunks = [Chunk(term, self.recent) for term in self.stage.terms]
        after, before = (
            sum(c.losses(c.scores(c.term.theta(at)))[0] for c in chunks) for at in (x, self.stage.x)
        )
        return np.asarray(after - before)

    def moved(self, x: Array) -> "Track":
        """The track as a new stage begins at x."""
        terms, spans, total = self.stage.terms, self.stage.spans, self.total
        witness = joined([sliced(self.witness, slice(WITNESS_ROWS)), self.edge])
        stage = Stage(terms, x, self.stage.x, witness, total.metric, total.count)
        step = stage.theta - self.stage.theta
        last = self.fresh if 2 * self.fresh.count >= self.last.count else self.last + self.fresh
        empty = Tally.empty(len(terms), len(step))
        past, last = total.moved(step, spans), last.moved(step, spans)
        return replace(self, stage=stage, past=past, last=last, fresh=empty, witness=witness, recent={})


def spans_of(terms: tuple[Term, ...]) -> list[slice]:
    """Where each term's θ lies when they are joined."""
    ends = np.cumsum([len(term.shift) for term in terms])
    return [slice(end - len(term.shift), end) for term, end in zip(terms, ends, strict=True)]
