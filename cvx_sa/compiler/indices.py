"""Which entry of an expression each row reads, and where that entry comes from in a rearranging atom."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from cvxpy.atoms.affine.broadcast_to import broadcast_to
from cvxpy.atoms.affine.concatenate import Concatenate
from cvxpy.atoms.affine.conj import conj
from cvxpy.atoms.affine.hstack import Hstack
from cvxpy.atoms.affine.index import index as Slice
from cvxpy.atoms.affine.index import special_index
from cvxpy.atoms.affine.promote import Promote
from cvxpy.atoms.affine.reshape import reshape
from cvxpy.atoms.affine.transpose import transpose
from cvxpy.atoms.affine.vstack import Vstack
from cvxpy.atoms.affine.wraps import Wrap

from cvx_sa.arrays import Array
from cvx_sa.compiler.errors import NoRule, Split

MAX_SCORES = 256  # the longest axis that counts as a row's own, and the most blocks in a stack

REPEATING = (Promote, broadcast_to, Wrap, conj)
STACKING = (Hstack, Vstack, Concatenate)
REARRANGING = (*REPEATING, *STACKING, Slice, special_index, reshape, transpose)


@dataclass(frozen=True, eq=False)
class Picks:
    """Positions in any order."""

    positions: Array

    def __len__(self) -> int:
        return len(self.positions)

    def __hash__(self) -> int:
        return hash((len(self), self.positions[:8].tobytes()))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Picks) and np.array_equal(self.positions, other.positions)


@dataclass(frozen=True)
class Draws:
    """All of a stream's rows, of which its fields have a nominal number."""

    stream: Any
    nominal: int

    def __len__(self) -> int:
        return self.nominal


Selector: TypeAlias = range | Picks | Draws  # one position along an axis for each row
Index: TypeAlias = tuple[Any, ...]  # for each axis a Selector, or an int that all rows share
Lane: TypeAlias = tuple[int | None, ...]  # an Index with None for the axis along which the rows run


def moving_axes(index: Index) -> list[int]:
    return [axis for axis, entry in enumerate(index) if not isinstance(entry, int)]


def put(index: Index, axis: int, entry: Any) -> Index:
    return (*index[:axis], entry, *index[axis + 1 :])


def along(lane: Lane, rows: Any) -> Index:
    return tuple(rows if entry is None else entry for entry in lane)


def lanes(shape: tuple[int, ...], axis: int | None = None) -> Iterator[Lane]:
    """Covers an array with lanes along an axis, by default its longest."""
    axis = shape.index(max(shape)) if axis is None else axis
    others = put(shape, axis, 1)
    if np.prod(others) > MAX_SCORES:
        raise NoRule()
    return (put(entry, axis, None) for entry in np.ndindex(others))


def narrowed(index: Index, shape: tuple[int, ...]) -> Index:
    """The index into an operand of this shape, which is broadcast."""
    index = (0,) * (len(shape) - len(index)) + index[max(len(index) - len(shape), 0) :]
    return tuple(
        0 if n == 1 and not _is_whole_stream(entry, n) else entry
        for entry, n in zip(index, shape, strict=True)
    )


def numpy_key(entry: Any) -> Any:
    if isinstance(entry, range):
        return slice(entry.start, entry.stop if entry.stop >= 0 else None, entry.step)
    return entry.positions if isinstance(entry, Picks) else entry


def positions(entry: Any) -> Any:
    if isinstance(entry, Draws):
        return np.arange(entry.nominal)
    return np.arange(entry.start, entry.stop, entry.step) if isinstance(entry, range) else numpy_key(entry)


def source(atom: Any, index: Index) -> tuple[Any, Index]:
    """The argument of a rearranging atom that holds these entries, and their index there."""
    argument = atom.args[0]
    if isinstance(atom, REPEATING):
        return argument, narrowed(index, argument.shape)
    if isinstance(atom, STACKING):
        return _unstacked(atom, index)
    if isinstance(atom, transpose):
        axes = range(len(index))[::-1] if atom.axes is None else atom.axes
        return argument, tuple(index[place] for place in np.argsort(np.mod(axes, len(index))))
    if isinstance(atom, Slice):
        return argument, _unsliced(atom, index)
    if isinstance(atom, special_index):
        flat = atom._select_mat[tuple(map(positions, index))]
        return argument, _simplified(np.unravel_index(flat, argument.shape, order="F"), index)
    return argument, _unreshaped(atom, index)


def _is_whole_stream(entry: Any, length: int) -> bool:
    return isinstance(entry, Draws) and entry.nominal == length


def _within(span: range, entry: Any) -> Any:
    """span[entry]."""
    if isinstance(entry, Draws):
        return _simplified([positions(span)], (entry,))[0]
    if isinstance(entry, Picks):
        return Picks(span.start + span.step * entry.positions)
    return span[numpy_key(entry)]


def _unsliced(atom: Any, index: Index) -> Index:
    shape = atom.args[0].shape
    key = list(atom._orig_key if isinstance(atom._orig_key, tuple) else [atom._orig_key])
    gap = key.index(Ellipsis) if Ellipsis in key else len(key)
    named = sum(part is not None and part is not Ellipsis for part in key)
    key[gap : gap + 1] = [slice(None)] * (len(shape) - named)
    entries, lengths, found = iter(index), iter(shape), []
    for part in key:
        if part is None:
            next(entries)
        elif isinstance(part, slice):
            found.append(_within(range(next(lengths))[part], next(entries)))
        else:
            found.append(int(part % next(lengths)))
    return tuple(found)


def _unreshaped(atom: Any, index: Index) -> Index:
    shape = atom.args[0].shape
    if [n for n in shape if n != 1] == [n for n in atom.shape if n != 1]:
        entries = (entry for entry, n in zip(index, atom.shape, strict=True) if n != 1)
        return tuple(0 if n == 1 else next(entries) for n in shape)
    flat = np.ravel_multi_index(tuple(map(positions, index)), atom.shape, order=atom.order)
    places = np.unravel_index(flat, shape, order=atom.order)
    if len(shape) == 2:
        starts = np.flatnonzero(np.diff(places[int(np.argmin(shape))])) + 1
        if 0 < len(starts) < min(shape):
            raise Split(starts.tolist())
    return _simplified(places, index)


def _unstacked(atom: Any, index: Index) -> tuple[Any, Index]:
    axis = atom.axis if isinstance(atom, Concatenate) else int(isinstance(atom, Hstack) and atom.ndim > 1)
    if axis is None or len(atom.args) > MAX_SCORES:
        raise NoRule("it stacks many separate expressions", "write them as one vector expression")
    shapes = [(1,) * (atom.ndim - block.ndim) + block.shape for block in atom.args]
    edges = np.cumsum([0, *(shape[axis] for shape in shapes)])
    blocks = np.atleast_1d(np.searchsorted(edges, positions(index[axis]), side="right") - 1)
    starts = np.flatnonzero(np.diff(blocks)) + 1
    if len(starts) >= MAX_SCORES:
        raise NoRule("its rows alternate between stacked blocks", "index each block, then stack")
    if len(starts):
        raise Split(starts.tolist())
    block, edge = atom.args[blocks[0]], int(edges[blocks[0]])
    inside = _within(range(-edge, int(edges[-1]) - edge), index[axis]) if edge else index[axis]
    return block, narrowed(put(index, axis, inside), block.shape)


def _simplified(places: Any, index: Index) -> Index:
    """Arrays of positions, as ints and ranges where they are such."""
    draws = [entry for entry in index if isinstance(entry, Draws)]
    found: list[Any] = []
    for place in map(np.atleast_1d, places):
        first, step = int(place[0]), int(place[min(1, len(place) - 1)] - place[0])
        if not (np.diff(place) == step).all():
            found.append(Picks(place))
        else:
            found.append(range(first, first + step * len(place), step) if step else first)
        if draws and not isinstance(found[-1], int):
            if found[-1] != range(draws[0].nominal):
                raise NotImplementedError("An expectation cannot pick or reorder a stream's rows.")
            found[-1] = draws[0]
    return tuple(found)
