"""What a learner knows of one stream, and how it folds more rows in."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from cvx_sa.algorithms.streaming.far import ROOM, Held, dominant, taken, without
from cvx_sa.algorithms.streaming.softening import (
    has_domain,
    kink_of,
    tied_weight,
)
from cvx_sa.algorithms.streaming.stage import Stage
from cvx_sa.algorithms.streaming.tally import Tally, diagonal_blocks, metric
from cvx_sa.arrays import Array
from cvx_sa.chunk import Chunk
from cvx_sa.model import Term
from cvx_sa.rows.columns import Batch, row_count
from cvx_sa.rows.reader import copied, joined, sliced

WITNESS_ROWS = 2048
HANDFUL, PATIENCE = 32, 2**18  # rows; under heavy tails a handful is all that there will ever be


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
