"""Finds faint columns: those that a mix of the others nearly, but not quite, matches.

Unix times beside an intercept are one, and so is the cube of a year beside its lower powers. A Gram matrix
squares what is left of such a column, and so loses it. Orthogonalising the data itself does not.
"""

from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import connected_components

from cvx_sa.algorithms.flats import flats
from cvx_sa.algorithms.stored.tracker import Tracker
from cvx_sa.arrays import Array, Matrix, dense, scale_rows
from cvx_sa.chunk import Chunk, by_score
from cvx_sa.model import Model, Term
from cvx_sa.rows.columns import Batch, Column, Derived, Field, read, row_count
from cvx_sa.rows.stored import Cache, Rows, Sums
from cvx_sa.rows.threads import Workers

FAINT = 1e-4  # what is left of a faint column, as a share of the terms that cancel
NOISE = 1e-14  # and of a redundant one
FADED = 1e-9  # and of the last in a run of ever fainter ones, if the next may be lost in the noise
LARGEST = 64  # penalised columns that are examined, where the rows are too few for all
HASHES = 3  # rows of a sketch that each row of the data is added to


class Faint(NamedTuple):
    unknown: int
    direction: Array  # in x, and 1 in that unknown; the data times it is the column's remnant
    is_redundant: bool  # it is a mix of remnants, whose rounding would pass for information
    is_lost: bool = False  # or it only seems so, like the sixth power of a year


def blind_direction(tracker: Tracker) -> tuple[Array, float] | None:
    """A direction in θ along which the metric is all but singular, and its relative error. Or None."""
    if tracker.metric is None or tracker.well_conditioned:
        return None
    term, direction, error = tracker.term, np.zeros(tracker.width), NOISE
    for score in {part.scores[0] for part in term.parts}:  # one by one: a move of all may change no loss
        places = places_of(term, score)
        found = flats(tracker.metric[np.ix_(places, places)], (3 * FAINT) ** 2)
        if len(found.unknowns):
            direction[places] = found.directions @ np.random.default_rng(0).uniform(1, 2, len(found.unknowns))
            error = max(error, NOISE / found.least_pivot)
    return (direction, error) if direction.any() else None


def moves_scores(term: Term, direction: Array, error: float, workers: Workers) -> bool:
    """By more than the direction's error. Along redundant columns they stay put."""
    uncancelled = direction * np.random.default_rng(0).standard_normal(len(direction))
    moves = partial(_squared_moves, term.detached, np.array([direction, uncancelled]))
    left, terms = cast(Rows, term.rows).reduce(moves, workers)
    return bool(left > error**2 * terms)


def _squared_moves(term: Term, directions: Array, batch: Batch, start: int) -> Array:
    moves = Chunk(term, batch).moves(directions) * _counts(term, batch)
    return np.array([np.vdot(move, move) for move in moves])


def _counts(term: Term, batch: Batch) -> Array:
    """Whether each row has a weight or a tilt."""
    return (read(term.weight, batch) != 0) | np.atleast_2d(by_score(read(term.tilt, batch))).any(axis=0)


def faint_in_data(model: Model, among: Array, workers: Workers) -> list[Faint]:
    """Among some unknowns, in the rows of the terms. It takes a pass for each."""
    rows = max(cast(Rows, term.rows).count for term in model.terms)
    sketches = [each for term in model.terms for each in _sketches(term, among, workers)]
    uses = sp.csr_array([abs(coefficients).sum(axis=0) > 0 for _, coefficients in sketches])
    # Scores that share no unknown, as a multinomial's, are examined apart.
    count, groups = connected_components(uses @ uses.T)
    found: list[Faint] = []
    for members in (np.flatnonzero(groups == group) for group in range(count)):
        columns = np.unique(uses[members].indices)
        own = [(sketches[k][0], sketches[k][1][:, columns]) for k in members]
        matrix = np.vstack([data @ coefficients for data, coefficients in own])
        terms = np.linalg.norm([np.linalg.norm(data, axis=0) @ abs(each) for data, each in own], axis=0)
        found += _faint_columns(model, among[columns], matrix, terms, rows)
    return found


def faint_in_constraints(model: Model) -> list[Faint]:
    """In the small part's rows, where any table lies that is too short to make a term.

    These rows have no common unit, so a remnant counts only where it is faint beside its own row's terms.
    """
    G = dense(model.small.G)
    found = _faint_columns(model, np.arange(model.small.size), G, np.linalg.norm(G, axis=0), len(G))
    for direction in (each.direction for each in found if not each.is_redundant):
        remnant, terms = np.abs(G @ direction), np.abs(G) @ np.abs(direction)
        if np.linalg.norm(remnant[remnant < 10 * FAINT * terms]) > np.linalg.norm(remnant) / 3:
            return found
    return []


def is_nonlinear(model: Model) -> Array:
    """The unknowns that have a penalty or a bound, or bound a term."""
    small = model.small
    found = (small.P.diagonal() > 0) | (small.l1 > 0) | np.isfinite([small.lower, small.upper]).any(axis=0)
    found[[term.bound for term in model.terms if term.bound is not None]] = True
    return found


def _faint_columns(model: Model, among: Array, matrix: Array, terms: Array, rows: int) -> list[Faint]:
    """A column is matched by those before it, and their unknowns change. So free ones go first.

    With few rows, any column is a mix of enough others. So large ones go next: a penalty holds them least.
    """
    is_held = is_nonlinear(model)[among]
    order = np.lexsort((-terms, abs(model.small.G).sum(axis=0)[among] > 0, is_held))
    order = order[terms[order] > 0]
    if rows <= len(order):
        order = order[: np.count_nonzero(~is_held) + LARGEST]
    left = np.abs(np.diag(np.linalg.qr(matrix[:, order] / terms[order], "r")))
    if not ((left > NOISE) & (left < 10 * FAINT)).any():
        return []
    return [
        Faint(among[j], np.bincount(among, direction, model.small.size), *kind)
        for j, direction, *kind in _eliminate(
            matrix, terms, order[: np.flatnonzero(left < 10 * FAINT)[-1] + 1], rows
        )
    ]


def _eliminate(matrix: Array, terms: Array, order: Array, rows: int) -> list[Faint]:
    """Gram-Schmidt. Row k of Q is the mix W[k] of the columns, where a faint one counts as its remnant."""
    found: list[Faint] = []
    size, lengths, rank = len(terms), terms.copy(), 0
    Q, W = np.zeros((len(order), len(matrix))), np.zeros((len(order), size))
    for j in order:
        rest, mix = matrix[:, j].copy(), np.eye(1, size, j)[0]
        for _ in range(2):  # the second round removes the first one's rounding
            shares = Q[:rank] @ rest
            rest -= shares @ Q[:rank]
            mix -= shares @ W[:rank]
        left, parts = np.linalg.norm(rest), np.abs(mix) * lengths
        noise = NOISE * np.linalg.norm(_in_x(mix, found) * terms)
        # Small parts are left in the remnant, so that their unknowns need not change.
        needed = mix * ((parts > 3 * max(left, noise)) | (np.arange(size) == j))
        if left > noise:
            if left < FAINT * parts.sum():
                found.append(Faint(j, _in_x(needed, found), is_redundant=False))
                mix, lengths[j] = mix - needed, left
                mix[j] = 1
            Q[rank], W[rank], rank = rest / left, mix / left, rank + 1
        elif rank < rows and any(needed[each.unknown] for each in found):
            doubt = sum(noise / lengths[k] * np.abs(direction) for k, direction, *_ in found if needed[k])
            found.append(_redundant(j, np.abs(_in_x(needed, found)) > doubt, matrix, terms))
    return found


def _redundant(j: int, takes_part: Array, matrix: Array, terms: Array) -> Faint:
    """Fitted again on just the columns that take part: a penalty would lean on any trace of the others."""
    others, direction = np.setdiff1d(np.flatnonzero(takes_part), j), np.eye(1, len(terms), j)[0]
    shares, _, _, spectrum = np.linalg.lstsq(matrix[:, others] / terms[others], matrix[:, j], rcond=0)
    direction[others] = -shares / terms[others]
    is_lost = len(others) > 2 and spectrum[-1] < FADED and spectrum[-2] < 10 * FAINT
    return Faint(j, direction, is_redundant=True, is_lost=is_lost)


def _in_x(mix: Array, found: list[Faint]) -> Array:
    """The direction for a mix in which the faint columns count as their remnants."""
    own = mix.copy()
    own[[each.unknown for each in found]] = 0
    return own + sum(mix[each.unknown] * each.direction for each in found)


def _sketches(term: Term, among: Array, workers: Workers) -> list[tuple[Array, sp.csr_array]]:
    """For each score, a short matrix whose columns mix as its data's do, and their coefficients."""
    rows, scores = cast(Rows, term.rows), sorted({s for part in term.parts for s in part.scores})
    maps = [term.coefficients[places_of(term, score)][:, among] for score in scores]
    masks = [np.diff(coefficients.indptr) > 0 for coefficients in maps]
    height = 2 * min(max(int(mask.sum()) for mask in masks), rows.count) + 200
    hashed = partial(_hashed, list(map(partial(data_of, term), scores, masks)), term.detached, height)
    found = zip(rows.reduce(hashed, workers, Cache(share=8)), maps, masks, strict=True)
    return [(total / np.sqrt(rows.count), coefficients[mask]) for total, coefficients, mask in found]


def _hashed(columns: list[Column], term: Term, height: int, batch: Batch, start: int) -> Sums:
    """Each row that counts is added, times random factors, to a few random rows of the sketch."""
    count, rng = row_count(batch), np.random.default_rng(start)
    factors = rng.uniform(-1, 1, (count, HASHES)) * _counts(term, batch)[:, None]
    targets, starts = rng.integers(height, size=count * HASHES), HASHES * np.arange(count + 1)
    hashing = sp.csc_array((factors.ravel(), targets, starts), (height, count))
    return Sums(dense(hashing @ read(column, batch)) for column in columns)


def places_of(term: Term, score: int) -> Array:
    """The entries of θ that add to one score."""
    owners = [np.repeat(part.scores, part.width) for part in term.parts]
    return np.flatnonzero(np.concatenate(owners) == score)


def data_of(term: Term, score: int, wanted: Array) -> Column:
    """The data that those entries multiply, for the ones that a mask wants."""
    inputs: list[Column] = [Field(next(iter(cast(Rows, term.rows).arrays)))]
    picks, start = [], 0
    for part in (part for part in term.parts if score in part.scores):
        own = wanted[start : start + part.width]
        picks.append((slice(None) if own.all() else np.flatnonzero(own), part.scores.index(score)))
        inputs += [1.0 if part.data is None else part.data, part.scale]
        start += part.width
    return Derived(partial(_join, picks), tuple(inputs))


def _join(picks: list[tuple[Any, int]], any_field: Matrix, *inputs: Any) -> Matrix:
    count, blocks = any_field.shape[0], []
    for (own, place), data, scale in zip(picks, inputs[::2], inputs[1::2], strict=True):
        data = data if np.ndim(data) else np.ones((count, 1))
        scale = dense(scale)[:, place] if np.ndim(scale) == 2 else np.broadcast_to(scale, count)
        blocks.append(scale_rows(data[:, own], scale))
    if any(map(sp.issparse, blocks)):
        return sp.hstack(list(map(sp.csr_array, blocks)), "csr")
    return np.hstack(blocks)
