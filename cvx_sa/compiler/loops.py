"""Stacks the scalars that a Python loop over rows has built into one vector expression."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import cvxpy as cp
import numpy as np
import scipy.sparse as sp
from cvxpy.atoms.affine.add_expr import AddExpression
from cvxpy.atoms.affine.binary_operators import DivExpression, multiply
from cvxpy.atoms.affine.index import index as Slice
from cvxpy.atoms.affine.unary_operators import NegExpression
from cvxpy.atoms.axis_atom import AxisAtom
from cvxpy.atoms.elementwise.elementwise import Elementwise

from cvx_sa.compiler.errors import NoRule
from cvx_sa.compiler.trees import is_matrix_product, kind, operands

LOOP = 16  # this many scalars of one form are stacked

Loop = tuple[list[Any], Any]  # some members, and the vector of their scalars


def find_loops(members: Sequence[Any], scalars: Sequence[Any]) -> tuple[list[Loop], list[Any]]:
    """Groups of members whose scalars stack into one vector, and the members left over."""
    groups = defaultdict(list)
    for member, scalar in zip(members, scalars, strict=True):
        groups[_form(scalar)].append((member, scalar))
    loops, rest = [], []
    for group in groups.values():
        own, nodes = map(list, zip(*group, strict=True))
        try:
            vector = _stack(nodes) if len(group) >= LOOP else None
        except NoRule:
            vector = None
        # Constants of mixed signs can hide from DCP what each scalar showed.
        if vector is None or not (
            vector.is_affine() or (vector.is_dcp() and not all(n.is_affine() for n in nodes))
        ):
            rest += own
        else:
            loops.append((own, vector))
    return loops, rest


def _form(node: Any) -> Any:
    """Equal for trees that differ only in their constants' values and their slices' places."""
    if type(node) is cp.Constant:
        return node.shape, sp.issparse(node.value)
    if not operands(node):
        return id(node)
    if isinstance(node, Slice):
        return node.shape, id(node.args[0])
    return type(node), node.shape, _setting(node.get_data()), tuple(map(_form, node.args))


def _setting(value: Any) -> Any:
    """An exact key for an atom's axis, exponent or indices. Printed forms are shortened, and names repeat."""
    if isinstance(value, cp.Expression):
        return _setting(value.value) if type(value) is cp.Constant else id(value)
    if isinstance(value, list | tuple):
        return tuple(map(_setting, value))
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        return array.dtype, array.shape, array.tobytes()
    return repr(value)


def _stack(nodes: list[Any]) -> Any:
    """The scalars as a vector, or the vectors as a matrix's rows. None if they are all the same."""
    first, count = nodes[0], len(nodes)
    if all(node is first for node in nodes):
        return None
    shape = (count,) if first.size == 1 else (count, first.size)
    if type(first) is cp.Constant and sp.issparse(first.value) and first.size == max(first.shape) > 1:
        return cp.Constant(sp.vstack([node.value.reshape(1, -1) for node in nodes]))
    if type(first) is cp.Constant and not sp.issparse(first.value):
        values = _distinct_rows(first, [node.value for node in nodes], shape)
        return None if values is None else cp.Constant(values)
    if isinstance(first, Slice):
        whole = first.args[0]
        entries = np.arange(whole.size).reshape(whole.shape, order="F")
        places = _distinct_rows(first, [entries[node._orig_key] for node in nodes], shape)
        if places is None:
            return None
        is_whole = places.shape == whole.shape and (places == entries).all()
        return whole if is_whole else whole[np.unravel_index(places, whole.shape, order="F")]
    if not operands(first):
        raise NoRule()
    if (
        kind(first) == "Sum"
        and first.size == 1
        and isinstance(first.args[0], multiply)
        and first.args[0].size > 1
    ):
        return _products([node.args[0] for node in nodes], shape)
    if is_matrix_product(first):
        return _products(nodes, shape)
    args = [_stack([node.args[place] for node in nodes]) for place in range(len(first.args))]
    if all(arg is None for arg in args):
        return None
    _require_vector(first)
    if isinstance(first, Elementwise | AddExpression | NegExpression | multiply | DivExpression):
        return first.copy([_spread(arg, own, shape) for arg, own in zip(args, first.args, strict=True)])
    if kind(first) in ("reshape", "transpose", "conj", "Promote") or (
        kind(first) == "Sum" and first.args[0].size == first.size
    ):
        return _spread(args[0], first, shape)
    if isinstance(first, AxisAtom) and first.size == 1 and all(arg is None for arg in args[1:]):
        return _reduced(first, args[0] if args[0].ndim == 2 else args[0][:, None])
    raise NoRule()


def _require_vector(node: Any) -> None:
    if node.size != max(node.shape, default=1):
        raise NoRule()


def _distinct_rows(first: Any, arrays: list[Any], shape: tuple[int, ...]) -> Any:
    rows = np.array(arrays)
    if (rows == rows[0]).all():
        return None
    _require_vector(first)
    return rows.reshape(shape)


def _spread(stacked: Any, own: Any, shape: tuple[int, ...]) -> Any:
    """A stacked operand, or the shared one that stands for it, in the given shape."""
    if stacked is None:
        return cp.promote(cp.sum(own), shape) if own.size == 1 else cp.broadcast_to(own.flatten("F"), shape)
    return stacked if stacked.shape == shape else cp.broadcast_to(stacked[:, None], shape)


def _products(nodes: list[Any], shape: tuple[int, ...]) -> Any:
    left, right = (_stack([node.args[place] for node in nodes]) for place in (0, 1))
    if left is None and right is None:
        return None
    if left is not None and right is not None:
        raise NoRule()
    rows, shared = (left, nodes[0].args[1]) if right is None else (right, nodes[0].args[0].T)
    rows = rows if rows.ndim == 2 else rows[:, None]
    if shared.size != rows.shape[1] * (shape[1:] or (1,))[0]:
        raise NoRule()
    wanted = (rows.shape[1], *shape[1:])
    return rows @ (shared if shared.shape == wanted else cp.reshape(shared, wanted, order="F"))


def _reduced(atom: Any, rows: Any) -> Any:
    if kind(atom) in ("Sum", "max", "min", "norm1", "norm_inf", "log_sum_exp", "quad_over_lin"):
        return type(atom)(rows, *atom.args[1:], axis=1)
    if kind(atom) == "Pnorm" and atom.p == 2:
        return cp.norm(rows, 2, axis=1)
    raise NoRule()
