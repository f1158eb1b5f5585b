"""What a learner knows of one stream, and how it folds more rows in."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from cvx_sa.algorithms.streaming.domains import edge_rows, may_overrun
from cvx_sa.algorithms.streaming.far import PRIOR_ROWS, ROOM, Held, dominant, novelty, taken
from cvx_sa.algorithms.streaming.kinks import KinkSample, tangents, trusts
from cvx_sa.algorithms.streaming.softening import has_domain, softened
from cvx_sa.algorithms.streaming.stage import Stage
from cvx_sa.algorithms.streaming.tally import Tally, diagonal_blocks, metric
from cvx_sa.arrays import Array
from cvx_sa.chunk import Chunk
from cvx_sa.model import Term
from cvx_sa.rows.columns import COUNTS, Batch, row_count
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
    sample: KinkSample  # of the folded rows, if a term is sharp
    held: Batch  # the far rows, which are in no tally
    lag: Array  # θ, less the mean of those at which the past rows were folded

    @classmethod
    def begin(cls, terms: tuple[Term, ...], x: Array, pilot: Batch, seed: int) -> "Track":
        gram = _gram(terms, pilot)
        stage = Stage(terms, x, x, pilot, gram, row_count(pilot))
        empty, witness = Tally.empty(len(terms), len(gram)), copied(sliced(pilot, slice(WITNESS_ROWS)))
        edge = sliced(witness, slice(0))
        track = cls(stage, empty, empty, empty, witness, edge, KinkSample(), {}, 0 * stage.theta)
        return track.fold(pilot, seed).moved(x, seed)

    @property
    def count(self) -> int:
        return self.past.count + self.fresh.count + self.held_count

    @property
    def held_count(self) -> int:
        return row_count(self.held) if self.held else 0

    @property
    def keeps_rows(self) -> bool:
        return bool(self.held or self.sample.pieces)

    @property
    def total(self) -> Tally:
        return self.past + self.fresh

    @property
    def wants_more(self) -> bool:
        """Whether a direction rests on a handful of rows, which may all be alike by chance."""
        leverages = (ruler.leverage(self.held).max() for ruler in self.stage.rulers if self.held)
        return self.count < PATIENCE and max(leverages, default=0.0) > 1 / HANDFUL

    @property
    def may_overrun(self) -> bool:
        return any(may_overrun(term, self.stage.x, self.edge, self.count) for term in self.stage.terms)

    def folded(self) -> "Track":
        """With no rows kept: all is in the quadratics."""
        past = self.past + self.stage.fold(self.held) if self.held else self.past
        return replace(self, past=past, sample=KinkSample(), held={})

    @cached_property
    def held_terms(self) -> list[Held]:
        """With a prior of rows that are least at the mean slope, which keeps a separable category finite."""
        stage, terms = self.stage, []
        for k, span in enumerate(stage.spans) if self.held else ():
            term = stage.sharp.get(k, stage.terms[k])
            usual = Chunk(term, self.witness)
            weight = np.broadcast_to(usual.weight, usual.count)
            slope = (
                softened(term.loss, stage.widths[k]).slope(usual.scores(stage.theta[span]))
                @ weight
                / (weight.sum() or 1.0)
            )
            prior = PRIOR_ROWS * novelty(Chunk(stage.terms[k], self.held), self.total.metric[span, span])
            terms.append(Held(term, self.held, self.count, prior, slope))
        return terms

    @cached_property
    def trusts(self) -> Array:
        """For each term, the part of its bend that the quadratic gives. The sample gives the rest."""
        return trusts(self.sample, self.stage, self.past.count + self.fresh.count)

    def split(self, tally: Tally, times: Array | float = 1.0) -> tuple[Tally, Batch]:
        """A quadratic and rows of the sample, each counted so many `times`, that stand for a tally's rows."""
        if not (rows := self.sample.rows):
            return tally, {}
        counts = times * rows[COUNTS.key] * ((1 - self.trusts.min()) * tally.count / self.sample.count)
        rows = taken({**rows, COUNTS.key: counts}, np.flatnonzero(counts))
        factors = np.repeat(self.trusts, [len(term.shift) for term in self.stage.terms])
        rest = tally.shaken(-tangents(self.stage, self.stage.sharp, rows))
        return replace(rest, curvature=factors * tally.curvature), rows

    def fold(self, batch: Batch, seed: int) -> "Track":
        rng = np.random.default_rng([seed, self.past.count, self.fresh.count])
        stage, edge = self.stage, self.edge
        if any(has_domain(term.loss) for term in stage.terms):
            edge = edge_rows(stage.terms, stage.x, joined([edge, edge_rows(stage.terms, stage.x, batch)]))
        glances = stage.glances(batch)
        tally, rows = stage.sift(batch, glances, ROOM - self.held_count, rng)
        sample = self.sample.extended(stage, batch, glances, rows, rng)
        far = taken(batch, rows)
        held = joined([self.held, far]) if self.held and far else self.held or far
        return replace(self, fresh=self.fresh + tally, edge=edge, sample=sample, held=held)

    def moved(self, x: Array, seed: int) -> "Track":
        """The track as a new stage begins at x."""
        terms, spans, total = self.stage.terms, self.stage.spans, self.total
        witness = joined([sliced(self.witness, slice(WITNESS_ROWS)), self.edge])
        gram = total.metric + _gram(terms, self.held) if self.held else total.metric
        stage = Stage(terms, x, self.stage.x, witness, gram, self.count)
        last = self.fresh if 2 * self.fresh.count >= self.last.count else self.last + self.fresh
        past, last = self._carried(total, stage), self._carried(last, stage)
        lag = stage.theta - self.stage.theta + self.lag * (self.past.count / total.count)
        far = dominant(stage.rulers, [total.metric[span, span] for span in spans], self.held)
        sample = self.sample if stage.sharp else KinkSample()
        rng = np.random.default_rng([seed, self.count])
        for freed, part in self._freed(far, last.count):
            tally = stage.fold(freed)
            past, last = past + tally, last + tally.resized(round(part * tally.count))
            sample = sample.extended(stage, freed, stage.glances(freed), np.arange(0), rng)
        empty, held = Tally.empty(len(terms), len(lag)), taken(self.held, far)
        return Track(stage, past, last, empty, witness, self.edge, sample, held, lag)

    def _freed(self, far: Array, latest: int) -> list[tuple[Batch, float]]:
        """The held rows that are not `far`, from before this stage and from it, each with the part of them
        that is among the `latest` rows."""
        rows = np.delete(np.arange(self.held_count), far)
        is_old = rows < self.stage.count - self.past.count
        part = (latest - self.fresh.count) / self.past.count if self.past.count else 1.0
        groups = (rows[is_old], part), (rows[~is_old], 1.0)
        return [(taken(self.held, own), part) for own, part in groups if len(own)]

    def _carried(self, tally: Tally, stage: Stage) -> Tally:
        """The tally about the point of the next stage."""
        rest, rows = self.split(tally)
        carried = replace(rest.moved(stage.theta - self.stage.theta, stage.spans), curvature=tally.curvature)
        return carried.shaken(tangents(stage, self.stage.sharp, rows))


def _gram(terms: tuple[Term, ...], batch: Batch) -> Array:
    return diagonal_blocks([metric(Chunk(term, batch)) for term in terms])
