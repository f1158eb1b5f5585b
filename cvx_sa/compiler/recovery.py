"""The values of slacks and the duals of per-row constraints, from one pass at the solution."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from cvx_sa.arrays import Array
from cvx_sa.chunk import Chunk
from cvx_sa.compiler.indices import Index, Picks, numpy_key, positions
from cvx_sa.losses.base import Loss
from cvx_sa.model import Term
from cvx_sa.report import TermResult
from cvx_sa.rows.columns import Batch, Column, read, row_count
from cvx_sa.rows.stored import Rows
from cvx_sa.rows.threads import Workers

Job = Callable[[Batch, int], list[Array]]


@dataclass(frozen=True)
class Request:
    """A job gives some vectors with an entry a row. Each is added to entries of its target array."""

    rows: Rows
    job: Job
    targets: list[tuple[Any, Index]]


def values(term: Term, x: Array) -> Job:
    return partial(_values, term.detached, term.theta(x))


def sensitivities(term: Term, x: Array, result: TermResult, shares: list[tuple[int, Column]]) -> Job:
    """multiplier·share·loss′, for shares in given scores."""
    return partial(_sensitivities, term.detached, term.theta(x), result, shares)


def columns(multiplier: float, shares: list[Column]) -> Job:
    return partial(_columns, multiplier, shares)


def recover(
    requests: Sequence[Request], shapes: dict[Any, tuple[int, ...]], workers: Workers
) -> dict[Any, Array]:
    arrays = {target: np.zeros(shape) for target, shape in shapes.items()}
    by_rows = defaultdict(list)
    for request in requests:
        by_rows[request.rows].append(request)
    for rows, own in by_rows.items():
        chunks = rows.reduce(partial(_run, [request.job for request in own]), workers)
        for place, (target, index) in enumerate(target for request in own for target in request.targets):
            if target in arrays:
                found = np.concatenate([chunk[place] for chunk in chunks])
                if any(isinstance(entry, Picks) for entry in index):
                    np.add.at(arrays[target], tuple(map(positions, index)), found)
                else:
                    arrays[target][tuple(map(numpy_key, index))] += found
    return arrays


def _run(jobs: list[Job], batch: Batch, start: int) -> list[list[Array]]:
    with np.errstate(all="ignore"):
        return [[np.broadcast_to(found, row_count(batch)) for job in jobs for found in job(batch, start)]]


def _values(term: Term, theta: Array, batch: Batch, start: int) -> list[Array]:
    chunk = Chunk(term, batch)
    return [chunk.losses(chunk.scores(theta))[0]]


def _sensitivities(
    term: Term, theta: Array, result: TermResult, shares: list[tuple[int, Column]], batch: Batch, start: int
) -> list[Array]:
    chunk = Chunk(term, batch)
    loss, theta = result.tangent or (term.loss, theta)
    slopes = _slopes(loss, chunk.scores(theta), result, start)
    return [result.multiplier * read(share, batch) * slopes[score] for score, share in shares]


def _slopes(loss: Loss, z: Array, result: TermResult, start: int) -> Array:
    slopes = np.array(loss.slope(z), ndmin=2)
    if result.live is not None and result.slopes is not None:
        inside = slice(*np.searchsorted(result.live, [start, start + slopes.shape[1]]))
        slopes[:, result.live[inside] - start] = np.atleast_2d(result.slopes)[:, inside]
    return slopes


def _columns(multiplier: float, shares: list[Column], batch: Batch, start: int) -> list[Array]:
    return [multiplier * read(share, batch) for share in shares]
