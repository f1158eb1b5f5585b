"""A sample for tables with rare categories, drawn by leverage in one pass.

A plain sample holds few or none of a rare category's rows, and sends its coefficient far astray. From there
Newton's method on a smooth loss overshoots, and each try on all rows costs a pass.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from cvx_sa.algorithms.leverage import leverage_sketch
from cvx_sa.arrays import Array, dense
from cvx_sa.chunk import Chunk
from cvx_sa.losses.square import Square
from cvx_sa.model import Part, Term
from cvx_sa.rows.columns import COUNTS, Batch, row_count
from cvx_sa.rows.stored import Rows, Sums
from cvx_sa.rows.threads import Workers

FEWEST = 40  # rows of a category, in a sample that can be trusted with it


def columns_of(terms: Sequence[Term]) -> Term:
    """A term of one score, with each column that these read."""
    parts = dict.fromkeys(
        Part(part.data, part.width, part.scale if len(part.scores) == 1 else 1.0)
        for term in terms
        for part in term.parts
    )
    width = sum(part.width for part in parts)
    return replace(terms[0].detached, loss=Square(), parts=tuple(parts), shift=np.zeros(width), scores=1)


def has_rare_rows(few: Chunk, size: int, share: float = 0.0) -> bool:
    """Whether a few rows would make up most of over this share of the columns, in a sample of this size."""
    squares = dense(few.jacobian(np.ones(few.count)))
    is_seen = squares.any(axis=0)
    with np.errstate(all="ignore"):
        squares -= squares.mean(axis=0)
        squares *= squares
        rows = np.where(is_seen, squares.sum(axis=0) / squares.max(axis=0), 1)  # NaN for a constant
    return bool(np.mean(rows * size < FEWEST * few.count) > share)


def survey(
    terms: Sequence[Term], rows: Rows, pilot: Rows, size: int, rng: np.random.Generator, workers: Workers
) -> Rows:
    """`size` rows drawn evenly, and about as many more by their leverage in the pilot's Gram matrix."""
    columns = columns_of(terms)
    with np.errstate(all="ignore"):  # bad data is named by the first fold that meets it
        gram = pilot.reduce(lambda batch, _: Chunk(columns, batch).gram(np.ones(row_count(batch))), workers)
        sketch = leverage_sketch(gram * (rows.count / pilot.count * len(gram) / size), 1, rng)
    draw = partial(_draw, columns, sketch, size / rows.count, int(rng.integers(2**63)))
    indices, chances = map(np.concatenate, rows.reduce(draw, workers))
    return Rows({**rows.sample(indices).arrays, COUNTS.key: len(indices) / rows.count / chances}, rows.names)


def _draw(columns: Term, sketch: Array, least: float, seed: int, batch: Batch, start: int) -> Sums:
    """One row from each stretch whose chances add up to 1, which is fair to a sorted file."""
    moves = Chunk(columns, batch).moves(sketch)
    chances = np.fmin(least + np.einsum("dn,dn->n", moves, moves), 1.0)
    marks = np.floor(np.cumsum(chances) + np.random.default_rng([seed, start]).random())
    drawn = np.flatnonzero(np.diff(marks, prepend=0))
    return Sums(([start + drawn], [chances[drawn]]))
