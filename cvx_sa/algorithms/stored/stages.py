"""The growing samples that lead up to all rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from cvx_sa.algorithms.monitor import BudgetEnded, Monitor
from cvx_sa.arrays import Array
from cvx_sa.chunk import Chunk
from cvx_sa.model import Term
from cvx_sa.rows.stored import Rows

PILOT_ROWS = 1000
PILOT_ROWS_PER_UNKNOWN = 16
GROWTH = 16
SAMPLE_ENTRIES = (4_000_000, 2**24)  # past the first, a sample grows more slowly; past the second, not at all


@dataclass(frozen=True)
class Stage:
    samples: dict[Rows, Rows]  # by the rows that each stands for
    noise: float  # the share of the objective that sampling leaves in doubt

    @property
    def final(self) -> bool:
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


def stages(terms: Sequence[Term], rng: np.random.Generator, monitor: Monitor) -> Iterator[Stage]:
    """A pilot, a larger sample and all rows, without those that are too close in size to pay.

    The data is read once, for the larger sample, so files and clusters see no scattered reads for the pilot.
    """
    pilots, samples, unknowns = {}, {}, 1
    for rows, positions in tables(terms).items():
        width = max(sum(part.width for part in terms[position].parts) for position in positions)
        freedom = max(terms[position].freedom for position in positions)
        if monitor.rows_left < 2:
            raise BudgetEnded
        pilot = min(max(PILOT_ROWS, PILOT_ROWS_PER_UNKNOWN * freedom), max(monitor.rows_left / 8, 1))
        size = max(
            pilot,
            min(
                rows.count / GROWTH,
                np.clip(rows.count * width / 64, *SAMPLE_ENTRIES) / width,
                rows.sample_limit(width),
                monitor.rows_left / 8,
            ),
        )
        samples[rows] = rows if rows.count <= 3 * pilot else _sample(rows, int(size), rng, monitor)
        pilots[rows] = (
            samples[rows] if size <= 3 * pilot else _sample(samples[rows], int(pilot), rng, monitor)
        )
        unknowns = max(unknowns, *(len(terms[position].shift) for position in positions))
    for chosen in [pilots] if pilots == samples else [pilots, samples]:
        sizes = [sample.count for rows, sample in chosen.items() if sample is not rows]
        if sizes:
            yield Stage(chosen, min(unknowns / min(sizes), 0.05))
    yield all_rows(terms)


def spaced(rows: Rows, most: int = PILOT_ROWS) -> Array:
    """The indices of a few rows from all over."""
    return np.arange(0, rows.count, -(-rows.count // most))


def few_rows(term: Term, rows: Rows, most: int = PILOT_ROWS) -> Chunk:
    """The term on a few rows from all over."""
    return Chunk(term, rows.take(spaced(rows, most)))


def _sample(rows: Rows, size: int, rng: np.random.Generator, monitor: Monitor) -> Rows:
    monitor.visit(size)
    return rows.sample(_one_from_each_stretch(rows.count, size, rng))


def _one_from_each_stretch(count: int, size: int, rng: np.random.Generator) -> Array:
    """Fair to a sorted file, in order, and in memory that follows the sample's size."""
    edges = np.arange(size + 1) * count // size
    return rng.integers(edges[:-1], edges[1:])
