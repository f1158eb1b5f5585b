"""Batches and tracks as flat dictionaries of plain arrays, and back."""

import itertools
from collections.abc import Mapping
from dataclasses import fields

import numpy as np
import scipy.sparse as sp

from cvx_sa.algorithms.streaming.far import uncounted
from cvx_sa.algorithms.streaming.kinks import KinkSample
from cvx_sa.algorithms.streaming.stage import Stage
from cvx_sa.algorithms.streaming.tally import Tally
from cvx_sa.algorithms.streaming.track import Track
from cvx_sa.arrays import Array
from cvx_sa.model import Term
from cvx_sa.rows.columns import COUNTS, Batch

TALLIES = ("past", "last", "fresh")
BATCHES = ("witness", "edge", "held")
CSR = ("data", "indices", "indptr", "shape")


def batch_arrays(batch: Batch, name: str) -> dict[str, Array]:
    arrays: dict[str, Array] = {}
    for key, array in batch.items():
        parts = {part: getattr(array, part) for part in CSR} if sp.issparse(array) else {"dense": array}
        arrays |= {f"{name}.{key}.{part}": np.array(values) for part, values in parts.items()}
    return arrays


def saved_batch(state: Mapping[str, Array], name: str) -> Batch:
    batch = {}
    for key in itertools.count():
        if f"{name}.{key}.dense" in state:
            batch[key] = np.array(state[f"{name}.{key}.dense"])
        elif f"{name}.{key}.data" in state:
            *parts, shape = (state[f"{name}.{key}.{part}"] for part in CSR)
            batch[key] = sp.csr_array(tuple(parts), shape=tuple(shape), copy=True)
        else:
            break
    return batch


def track_arrays(track: Track, name: str) -> dict[str, Array]:
    arrays = {
        f"{name}.{tally}.{part.name}": np.array(getattr(getattr(track, tally), part.name))
        for tally in TALLIES
        for part in fields(Tally)
    }
    for batch in BATCHES:
        arrays |= batch_arrays(getattr(track, batch), f"{name}.{batch}")
    stage, sample = track.stage, track.sample
    arrays |= batch_arrays(uncounted(sample.rows), f"{name}.sample")
    others = {
        "before": stage.before,
        "gram": stage.gram,
        "count": stage.count,
        "sample.count": sample.count,
        "sample.bar": sample.bar,
        "sample.counts": sample.rows.get(COUNTS.key, ()),
        "lag": track.lag,
    }
    return arrays | {f"{name}.{key}": np.array(value) for key, value in others.items()}


def saved_track(state: Mapping[str, Array], name: str, terms: tuple[Term, ...], x: Array) -> Track:
    def tally(which: str) -> Tally:
        count, *sums = (np.array(state[f"{name}.{which}.{part.name}"]) for part in fields(Tally))
        return Tally(int(count), *sums)

    past, last, fresh = map(tally, TALLIES)
    witness, edge, held = (saved_batch(state, f"{name}.{batch}") for batch in BATCHES)
    # States from up to version 0.2.4 lack these three, and have no held rows.
    lag = np.array(state.get(f"{name}.lag", np.zeros_like(past.gradient)))
    gram, count = state.get(f"{name}.gram", past.metric), state.get(f"{name}.count", past.count)
    stage = Stage(terms, x, np.array(state[f"{name}.before"]), witness, np.array(gram), int(count))
    sample = _saved_sample(state, f"{name}.sample")
    return Track(stage, past, last, fresh, witness, edge, sample, held, lag)


def _saved_sample(state: Mapping[str, Array], name: str) -> KinkSample:
    """States from up to version 0.2.5 have none, so their quadratics alone stand for the rows until then."""
    rows = saved_batch(state, name)
    pieces = ({**rows, COUNTS.key: np.array(state[f"{name}.counts"])},) if rows else ()
    return KinkSample(pieces, int(state.get(f"{name}.count", 0)), float(state.get(f"{name}.bar", 0)))
