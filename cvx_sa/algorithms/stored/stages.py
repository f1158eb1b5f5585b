"""The growing samples that lead up to all rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from cvx_sa.algorithms.monitor import BudgetEnded, Monitor
from cvx_sa.algorithms.stored.survey import columns_of, has_rare_rows, survey
from cvx_sa.arrays import Array
from cvx_sa.chunk import Chunk
from cvx_sa.losses.base import KinkedLoss, SmoothLoss
from cvx_sa.losses.square import Square
from cvx_sa.model import Term
from cvx_sa.rows.columns import COUNTS
from cvx_sa.rows.stored import Rows
from cvx_sa.rows.threads import Workers

PILOT_ROWS = 1000
PILOT_ROWS_PER_UNKNOWN = 16
GROWTH = 16
SMALL_WORK, LOSS_ENTRIES = 300_000, 10  # entries; a row's loss costs as much as so many
SAMPLE_ENTRIES = (4_000_000, 2**24)  # past the first, a sample grows more slowly; past the second, not at all


@dataclass(frozen=True)
class Stage:
    samples: dict[Rows, Rows]  # by the rows that each stands for
    noise: float  # the share of the objective that sampling leaves in doubt
    soft: bool = False  # whether maxima and wide hinges are rounded

    @property
    def final(self) -> bool:
        return self.whole and not self.soft

    @property
    def whole(self) -> bool:
        return all(sample is rows for rows, sample in self.samples.items())

    @property
    def size(self) -> int:
        return sum(sample.count for sample in self.samples.values())


def tables(terms: Sequence[Term]) -> dict[Rows, list[int]]:
    """The positions of the terms over each set of rows."""
    found: dict[Rows, list[int]] = {}
    for position, term in enumerate(terms):
        found.setdefault(cast(Rows, term.rows), []).append(position)
    return found


def all_rows(terms: Sequence[Term]) -> Stage:
    return Stage({rows: rows for rows in tables(terms)}, 0.0)


def stages(
    terms: Sequence[Term], rng: np.random.Generator, monitor: Monitor, workers: Workers
) -> Iterator[Stage]:
    """A pilot, a larger sample and all rows, without those that are too close in size to pay.

    The data is read once, for the larger sample, so files and clusters see no scattered reads for the pilot.
    """
    pilots, samples = {}, {}
    for rows, positions in tables(terms).items():
        own = [terms[position] for position in positions]
        pilot, size = _sizes(own, rows, monitor)
        if rows.count <= 3 * pilot or _is_small(own, rows, monitor):
            samples[rows] = rows
        elif _needs_survey(own, rows, size, monitor):
            samples[rows] = survey(own, rows, _sample(rows, pilot, rng, monitor), size, rng, workers)
            monitor.visit(rows.count + samples[rows].count)
        else:
            samples[rows] = _sample(rows, size, rng, monitor)
        pilots[rows] = samples[rows] if size <= 3 * pilot else _sample(samples[rows], pilot, rng, monitor)
    unknowns = max(len(term.shift) for term in terms)
    for chosen in [pilots] if pilots == samples else [pilots, samples]:
        sizes = [sample.count for rows, sample in chosen.items() if sample is not rows]
        if sizes:
            yield Stage(chosen, min(unknowns / min(sizes), 0.05), soft=chosen is pilots)
    yield all_rows(terms)


def spaced(rows: Rows, most: int = PILOT_ROWS) -> Array:
    """The indices of a few rows from all over."""
    return np.arange(0, rows.count, -(-rows.count // most))


def few_rows(term: Term, rows: Rows, most: int = PILOT_ROWS) -> Chunk:
    """The term on a few rows from all over."""
    return Chunk(term, rows.take(spaced(rows, most)))


def _sizes(terms: Sequence[Term], rows: Rows, monitor: Monitor) -> tuple[int, int]:
    """Of the pilot and the larger sample."""
    if monitor.rows_left < 2:
        raise BudgetEnded
    width, budget = max(sum(part.width for part in term.parts) for term in terms), monitor.rows_left / 8
    pilot = min(max(PILOT_ROWS, PILOT_ROWS_PER_UNKNOWN * max(term.freedom for term in terms)), max(budget, 1))
    entries = np.clip(rows.count * width / 64, *SAMPLE_ENTRIES)
    entries *= 2 if all(isinstance(term.loss, Square) for term in terms) else 1  # they read it only once
    most = min(entries / width, rows.sample_limit(width), budget)
    return int(pilot), int(max(pilot, min(rows.count / GROWTH, most)))


def _is_small(terms: Sequence[Term], rows: Rows, monitor: Monitor) -> bool:
    """Whether a Newton step on all rows costs about what one on a sample does, and saves some."""
    work = (rows.entries + LOSS_ENTRIES * rows.count) * sum(term.scores for term in terms)
    is_smooth = all(isinstance(term.loss, SmoothLoss) for term in terms)
    return is_smooth and work <= SMALL_WORK and monitor.rows_left >= GROWTH * rows.count


def _needs_survey(terms: Sequence[Term], rows: Rows, size: int, monitor: Monitor) -> bool:
    """It repays its pass only under losses whose curvature dies away, since only there do steps overshoot."""
    losses = [term.loss for term in terms if isinstance(term.loss, SmoothLoss)]
    if len(losses) < len(terms):
        return False
    if any(isinstance(loss, Square | KinkedLoss) or loss.positive_domain for loss in losses):
        return False
    if COUNTS.key in rows.arrays or not rows.is_at_hand:
        return False
    if any(loss.explosive for loss in losses):  # the most extreme rows count, however large the sample
        size = min(size, 2 * PILOT_ROWS)
    return monitor.can_spare_a_pass(rows.count) and has_rare_rows(few_rows(columns_of(terms), rows), size)


def _sample(rows: Rows, size: int, rng: np.random.Generator, monitor: Monitor) -> Rows:
    monitor.visit(size)
    return rows.sample(_one_from_each_stretch(rows.count, size, rng))


def _one_from_each_stretch(count: int, size: int, rng: np.random.Generator) -> Array:
    """Fair to a sorted file, in order, and in memory that follows the sample's size."""
    edges = np.arange(size + 1) * count // size
    return rng.integers(edges[:-1], edges[1:])
