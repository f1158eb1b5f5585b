"""The walk over an expression: row terms are taken out, and what is left joins the small part.

A convex expression is replaced by an affine one that bounds it from above, and a concave one from below.
The monotonicity rules of DCP make that valid wherever it stands.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import cvxpy as cp
import numpy as np

from cvx_sa.arrays import Array
from cvx_sa.compiler import exact
from cvx_sa.compiler.affine import Affine
from cvx_sa.compiler.closing import close
from cvx_sa.compiler.errors import Keep, NoRule
from cvx_sa.compiler.found import Found, Total
from cvx_sa.compiler.general import StandIn
from cvx_sa.compiler.misses import BYTES_PER_ENTRY, Misses, require_room
from cvx_sa.compiler.reader import Reader
from cvx_sa.compiler.shelf import Shelf
from cvx_sa.compiler.slacks import Slack
from cvx_sa.compiler.small import ZERO, Block, Small, undone_on_failure
from cvx_sa.compiler.substitution import Substitution
from cvx_sa.compiler.sums import Reductions
from cvx_sa.compiler.trees import AWKWARD, DATA, EXPECTATION, FEW_ROWS, MATRIX, NOISY, operands, with_operands
from cvx_sa.modeling.data import Data
from cvx_sa.modeling.expectation import Expectation
from cvx_sa.modeling.noisy import Noisy


class Walk:
    """`plain_sums_only` is for the algorithms that sample the objective alone, however few its rows."""

    def __init__(self, shelf: Shelf, slacks: dict[int, Slack], plain_sums_only: bool, threads: int):
        self.shelf, self.trees, self.threads = shelf, shelf.trees, threads
        self.plain_sums_only = plain_sums_only
        self.few_rows = 2 if plain_sums_only else FEW_ROWS
        self.small, self.found, self.misses, self.objective = Small(), Found(), Misses(), Total()
        self.slacks, self.reader = Substitution(self, slacks), Reader(self)
        self.reductions = Reductions(self)

    def fork(self) -> "Walk":
        """A walk that goes on from here, and leaves this one as it is."""
        new = Walk(self.shelf, self.slacks.found, self.plain_sums_only, self.threads)
        for mine, its in (self.small, new.small), (self.found, new.found):
            vars(its).update({name: part.copy() for name, part in vars(mine).items()})
        new.misses.found |= self.misses.found
        return new

    def least_rows(self, expr: Any) -> int:
        """Sums over fewer of its rows belong in the small part."""
        return 2 if self.trees.holds(expr, AWKWARD) else self.few_rows

    def declare(self, variable: Any) -> Affine:
        require_room(BYTES_PER_ENTRY * variable.size, f"{variable.name()} has {variable.size:,} unknowns.")
        return self._remembered(variable, lambda _: self.small.unknowns(variable.size))

    def minimise(self, summands: list[Any], sign: float) -> None:
        for summand in summands:
            self.gather(summand, sign, self.objective)
        if summands:
            self.small.linear.append(close(self.objective, self))

    def gather(self, expr: Any, weight: Array | float, total: Total) -> None:
        """Adds Σ weight·expr, given one weight or one for each entry."""

        def add(rule: Callable[[Any], Affine]) -> None:
            total.exact.append((self._remembered(expr, rule) * weight).total())

        if self.trees.is_constant(expr):
            add(self._any)
        elif isinstance(expr, Expectation):
            self.reductions.add_expectation(expr, float(np.sum(weight)), total)
        elif isinstance(expr, Noisy) and total is self.objective:
            self.found.noisy.append((expr, self.affine(expr.args[0]), float(np.sum(weight))))
        elif self._gather_rows(expr, weight, total):
            pass
        elif (summands := exact.summands(expr, weight, self.trees)) is not None:
            for summand, share in summands:
                self.gather(summand, share, total)
        elif total is not self.objective:
            add(self._atom)
        elif not (exact.penalise(expr, weight, self) or self.without_cvxpy(lambda: add(self._atom))):
            weights = np.reshape(weight, expr.shape, order="F") if np.ndim(weight) else weight
            self.found.objective.append(cp.sum(cp.multiply(weights, self.for_cvxpy(expr))))

    def affine(self, expr: Any) -> Affine:
        """The expression itself if it is affine, and otherwise a bound on it."""
        return self._remembered(expr, self._any)

    def signed(self, expr: Any, sign: float) -> Affine:
        """A bound from above on sign·expr, which is convex."""
        if expr.size == 1 and self.trees.holds(expr, EXPECTATION):  # even an affine one has only bounds
            return self._bound(expr, sign)
        return self.affine(expr) * sign

    def is_affine(self, expr: Any) -> bool:
        return bool(expr.is_affine()) and not self.slacks.sense(expr)

    def sense(self, expr: Any) -> float:
        """−1 if the expression is concave once its slacks are replaced, and otherwise 1."""
        if expr.is_affine():
            return self.slacks.sense(expr) or 1.0
        return 1.0 if expr.is_convex() else -1.0

    def attempt(self, rule: Callable[[], Any], rows: int, *totals: Total) -> bool:
        """Whether the rule applied. If not, it leaves nothing behind but its reason."""
        try:
            with undone_on_failure(self.small, self.found, *totals):
                rule()
        except NoRule as failure:
            self.misses.note(rows, failure)
            return False
        return True

    def without_cvxpy(self, rule: Callable[[], Any]) -> bool:
        """Undoes a rule that needs CVXPY's reductions and finds no rows: they then take the piece whole."""
        found = self.found
        general, rowwise = len(found.constraints), len(found.drafts) + len(found.remainders)

        def checked() -> None:
            rule()
            if len(found.constraints) > general and len(found.drafts) + len(found.remainders) == rowwise:
                raise NoRule()

        return self.attempt(checked, 0, self.objective)

    def for_cvxpy(self, node: Any) -> Any:
        """The tree with stand-ins for its reductions over rows."""
        if isinstance(node, Noisy):
            raise NotImplementedError("A noisy term can only be added to the objective.")
        if self.trees.longest(node) < self.least_rows(node) and not self.trees.holds(node, NOISY | DATA):
            return node
        if self.trees.is_constant(node):
            self.trees.require_stored(node)
            return self._current(node)
        self.misses.admit(node, max(getattr(node, "shape", ()), default=1))
        own = self.affine(node) if isinstance(node, Expectation) else self._reduction(node)
        if own is None:
            return with_operands(node, [self.for_cvxpy(arg) for arg in operands(node)])
        return StandIn(node, self.small.plain(own))

    def _current(self, constant: Any) -> Any:
        """With copies of the shared data as it is now, since CVXPY remembers what it made of a constant."""
        if isinstance(constant, Data):
            return cp.Constant(constant.value)
        is_shared = self.trees.holds(constant, DATA)
        return (
            with_operands(constant, list(map(self._current, operands(constant)))) if is_shared else constant
        )

    def _gather_rows(self, expr: Any, weight: Array | float, total: Total) -> bool:
        def each_entry() -> None:
            for entry, share in enumerate(np.broadcast_to(weight, expr.size).tolist()):
                self.reductions.add(expr, entry, share, total)

        if length := self.reductions.length(expr):
            if self.attempt(each_entry, length, total):
                return True
            self._admit_data(next(arg for arg in expr.args if not self.trees.is_constant(arg)), length)
            return False
        if not isinstance(weight, float):
            return False
        if max(expr.shape, default=1) >= self.least_rows(expr):
            return self.attempt(partial(self.reductions.add_entries, expr, weight, total), expr.size, total)
        may_run_off = total is self.objective and expr.size and self.trees.holds(expr, MATRIX)
        return bool(may_run_off) and self.attempt(
            partial(self.reductions.add_few, expr, weight, total), 0, total
        )

    def _admit_data(self, expr: Any, rows: int) -> None:
        if 2 * self.trees.tall(expr) >= rows:  # rows of data, and not just many unknowns
            self.misses.admit(expr, rows)

    def _remembered(self, expr: Any, rule: Callable[[Any], Affine]) -> Affine:
        if id(expr) not in self.found.affines:
            self.found.affines[id(expr)] = rule(expr), expr
        return self.found.affines[id(expr)][0]

    def _any(self, expr: Any) -> Affine:
        if self.trees.is_constant(expr):
            return Affine.fixed(self.trees.flat(expr))
        if expr.size > 1 or self.trees.longest(expr) < self.least_rows(expr):
            return self._reduction(expr) or self._atom(expr)
        sense = self.sense(expr)
        bound = self._bound(expr, sense)
        if self.trees.holds(expr, EXPECTATION) and self.is_affine(expr):  # bounds from both sides, that meet
            self.small.blocks.append(Block(ZERO, bound + self._bound(expr, -sense)))
        return bound * sense

    def _bound(self, expr: Any, sign: float) -> Affine:
        total = Total()
        self.gather(expr, sign, total)
        return close(total, self)

    def _reduction(self, expr: Any) -> Affine | None:
        entries: list[Affine] = []

        def each_entry() -> None:
            sense = self.sense(expr)
            for entry in range(expr.size):
                self.reductions.add(expr, entry, sense, total := Total())
                entries.append(close(total, self) * sense)

        length = self.reductions.length(expr)
        return Affine.stack(entries) if length and self.attempt(each_entry, length) else None

    def _atom(self, expr: Any) -> Affine:
        if isinstance(expr, StandIn):
            return expr.unknowns
        if isinstance(expr, cp.Variable):  # a slack, where no rule for rows reads it
            raise Keep(expr.id)
        self._admit_data(expr, max(expr.shape, default=1))
        if (own := exact.apply(expr, self)) is not None:
            return own
        bound, tree = StandIn(expr, self.small.unknowns(expr.size)), self.for_cvxpy(expr)
        relation = tree == bound if tree.is_affine() else tree <= bound if tree.is_convex() else tree >= bound
        self.found.constraints.append(relation)
        return bound.unknowns
