"""What a CVXPY tree holds, and the values of its constant branches, each worked out once."""

import operator
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np
import scipy.sparse as sp
from cvxpy.atoms.affine.binary_operators import MulExpression, multiply
from cvxpy.atoms.affine.index import index as Slice
from cvxpy.atoms.affine.index import special_index
from cvxpy.atoms.affine.promote import Promote
from cvxpy.atoms.affine.unary_operators import NegExpression
from cvxpy.atoms.atom import Atom
from cvxpy.atoms.elementwise.power import PowerApprox
from cvxpy.constraints.constraint import Constraint
from cvxpy.expressions.leaf import Leaf
from cvxpy.utilities.power_tools import is_power2

from cvx_sa.algorithms.stored.faint import FAINT, NOISE
from cvx_sa.arrays import Array, dense
from cvx_sa.compiler.indices import STACKING
from cvx_sa.ipm.scaling import reciprocal
from cvx_sa.modeling.data import Data
from cvx_sa.modeling.expectation import Expectation
from cvx_sa.modeling.noisy import Noisy
from cvx_sa.modeling.stream import OUTSIDE, StreamField

FEW_ROWS = 32  # fewer rows than this belong in the small part

VARIABLE, PARAMETER, DATA, FIELD, EXPECTATION, NOISY, COMPLEX, MATRIX, DOMAIN = (1 << bit for bit in range(9))
AWKWARD = DOMAIN << 1  # rows that are no good in the small part, however few
UNKNOWN = VARIABLE | EXPECTATION | NOISY
CHANGING = PARAMETER | DATA
KINDS = {
    cp.Variable: VARIABLE,
    cp.Parameter: PARAMETER,
    Data: DATA,
    StreamField: FIELD,
    Expectation: EXPECTATION,
    Noisy: NOISY,
}


class Facts(NamedTuple):
    kinds: int
    longest: int
    tall: int
    node: Any  # kept alive, so that no other takes its id


class Trees:
    def __init__(self) -> None:
        self._facts: dict[int, Facts] = {}
        self._kinds: dict[type, int] = {}
        self._values: dict[int, Any] = {}
        self._current: dict[int, Any] = {}
        self._diagonals: dict[int, Any] = {}

    def forget_changing(self) -> None:
        self._current.clear()

    def holds(self, node: Any, kinds: int) -> bool:
        return bool(self._survey(node).kinds & kinds)

    def longest(self, node: Any) -> int:
        """The longest axis anywhere in the tree."""
        return self._survey(node).longest

    def tall(self, node: Any) -> int:
        """The most rows in a constant matrix of the tree that has several rows for each column."""
        return self._survey(node).tall

    def is_constant(self, node: Any) -> bool:
        return not self._survey(node).kinds & UNKNOWN

    def require_stored(self, node: Any) -> None:
        if self.holds(node, FIELD):
            raise ValueError(OUTSIDE)

    def value(self, node: Any) -> Any:
        """A constant branch as a dense or sparse array. It may be the caller's own."""
        known = self._current if self.holds(node, CHANGING) else self._values
        if id(node) not in known:
            self.require_stored(node)
            if (value := self._evaluate(node)) is None:
                raise cp.error.ParameterError(f"The Parameter {node.name()} has no value.")
            known[id(node)] = (
                value if sp.issparse(value) and node.ndim == 2 else dense(value).reshape(node.shape)
            )
        return known[id(node)]

    def flat(self, node: Any) -> Array:
        return np.asarray(dense(self.value(node)), dtype=float).ravel(order="F")

    def diagonal(self, matrix: Any) -> Any:
        """A constant for the diagonal of a sparse matrix that has nothing else, or None."""
        if matrix.shape[0] != matrix.shape[1] or self.holds(matrix, CHANGING | FIELD):
            return None
        if id(matrix) not in self._diagonals:
            value = self.value(matrix)
            fits = sp.issparse(value) and value.count_nonzero() == np.count_nonzero(value.diagonal())
            self._diagonals[id(matrix)] = cp.Constant(value.diagonal()) if fits else None
        return self._diagonals[id(matrix)]

    def number(self, node: Any) -> float | None:
        """The value of a constant that is a scalar, or one promoted to a shape."""
        if isinstance(node, Promote):
            return self.number(node.args[0])
        if node.size == 1:
            return float(self.flat(node)[0]) if self.is_constant(node) else None
        number = self.number(node.args[0]) if isinstance(node, NegExpression) else None
        return None if number is None else -number

    def factors(self, node: Any) -> tuple[Any, Any]:
        """A product's constant factor and its other one. Of two constants, the smaller comes first."""
        left, right = node.args
        if self.is_constant(left) and not (self.is_constant(right) and self.number(right) is not None):
            return left, right
        return right, left

    def _evaluate(self, node: Any) -> Any:
        if not node.args:
            return node.value if getattr(node, "sparse_idx", None) is None else node.value_sparse
        if isinstance(node.args[0], Data) and (streamed := self._streamed(node)) is not None:
            return streamed
        if not node.size:
            return np.zeros(node.shape)
        values = list(map(self.value, node.args))
        # NumPy's stacking takes no sparse block.
        return node.numeric(list(map(dense, values)) if isinstance(node, STACKING) else values)

    def _streamed(self, node: Any) -> Array | None:
        """A sum or product of shared data from one pass, without loading it."""
        data, *others = node.args
        if kind(node) == "Sum" and data.ndim and node.axis in (None, 0):
            return np.sum(data.column_sums) if node.axis is None else data.column_sums
        is_product = kind(node) == "MulExpression" and data.ndim == 2
        return data.times(dense(self.value(others[0]))) if is_product else None

    def _survey(self, node: Any) -> Facts:
        facts = self._facts.get(id(node))
        if facts is None:
            if type(node) not in self._kinds:
                self._kinds[type(node)] = sum(bit for each, bit in KINDS.items() if isinstance(node, each))
            shape = getattr(node, "_shape", ())
            kinds, longest, tall = self._kinds[type(node)], max(shape, default=1), 0
            for below in map(self._survey, operands(node)):
                kinds, longest, tall = kinds | below.kinds, max(longest, below.longest), max(tall, below.tall)
            if isinstance(node, Leaf):
                kinds |= COMPLEX if node.is_complex() else 0
                if len(shape) == 2 and not kinds & VARIABLE:
                    kinds, tall = kinds | MATRIX, longest if longest >= 4 * min(shape) else 0
                    kinds |= AWKWARD if _is_short_and_faint(node) else 0
            elif isinstance(node, Slice | special_index) and kinds & MATRIX and _picks_few_losses(node):
                kinds |= AWKWARD
            elif not operands(node):
                kinds |= VARIABLE | PARAMETER
            elif not kinds & UNKNOWN and node.parameters():  # such as an exponent, which is no operand
                kinds |= PARAMETER
            elif kinds & VARIABLE and limits_domain(node):
                kinds |= DOMAIN
            facts = self._facts[id(node)] = Facts(kinds, longest, tall, node)
        return facts


def _is_short_and_faint(matrix: Any) -> bool:
    """Whether its columns and an intercept nearly cancel: an equation holds only to a share of its terms."""
    rows, columns = matrix.shape
    if not (2 < rows < FEW_ROWS and columns < FEW_ROWS and type(matrix) is cp.Constant):
        return False
    table = np.column_stack([dense(matrix.value), np.ones(rows)])
    if not np.isfinite(table).all():
        return False
    if np.any((np.ptp(table, axis=0) == 0) & (table.mean(axis=0) != table[0])):
        return True  # less its mean it is noise, which would reach CVXPY's reductions beside a stream
    spectrum = np.linalg.svd(table * reciprocal(np.abs(table).max(axis=0)), compute_uv=False)
    return bool(((spectrum / spectrum[0] > NOISE) & (spectrum / spectrum[0] < FAINT)).any())


def _picks_few_losses(index: Any) -> bool:
    """CVXPY would give cones to all the rows that are not picked, and nothing would bound their unknowns."""
    return bool(1 < index.size < FEW_ROWS <= index.args[0].size and not index.args[0].is_affine())


def kind(node: Any) -> str:
    return type(node).__name__.removesuffix("Approx")


def is_matrix_product(node: Any) -> bool:
    return isinstance(node, MulExpression) and not isinstance(node, multiply)


def is_even(atom: Any) -> bool:
    """Whether it rises with the absolute values of its first argument."""
    match kind(atom):
        case "Pnorm":
            return bool(atom.p > 1)
        case "Power":
            # Other powers have a domain, in the cones that CVXPY makes of them.
            p = atom.p_used or 0
            return bool(p > 1 and (is_power2(p) if isinstance(atom, PowerApprox) else p % 2 == 0))
    return kind(atom) in ("abs", "norm1", "norm_inf", "quad_over_lin", "HuberAtom", "huber")


def limits_domain(atom: Any) -> bool:
    if kind(atom) == "Power":
        return not is_even(atom)
    return kind(atom) in ("log", "log1p", "entr", "kl_div", "rel_entr")


def operands(node: Any) -> list[Any]:
    """None for an expression that wraps a whole problem or its constraints."""
    return node.args if isinstance(node, Atom | Constraint) else []


def with_operands(node: Any, new: list[Any]) -> Any:
    return node if all(map(operator.is_, new, operands(node))) else node.copy(new)
