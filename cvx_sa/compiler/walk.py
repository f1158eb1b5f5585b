"""One walk over a problem: row terms are taken out, and what is left joins the small part.

A convex expression is replaced by an affine one that bounds it from above, and a concave one from below.
The monotonicity rules of DCP make that valid wherever it stands.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np
from cvxpy.constraints import ExpCone

from cvx_sa.arrays import Array
from cvx_sa.compiler import exact, terms
from cvx_sa.compiler.affine import Affine
from cvx_sa.compiler.errors import Keep, NoRule
from cvx_sa.compiler.functions import Mark, Product, RowFunction, Score, Shared
from cvx_sa.compiler.general import StandIn
from cvx_sa.compiler.indices import Draws, Index, along, lanes
from cvx_sa.compiler.misses import Misses
from cvx_sa.compiler.polynomial import indicator
from cvx_sa.compiler.reader import Reader
from cvx_sa.compiler.shelf import Shelf
from cvx_sa.compiler.slacks import EQUALITIES, INEQUALITIES, Finder, Slack, Slacks, excess_of
from cvx_sa.compiler.small import ZERO, Block, Small, undone_on_failure
from cvx_sa.compiler.sums import FEW_ROWS, Reductions, Sum, Total
from cvx_sa.compiler.terms import Draft, Merged, Table
from cvx_sa.compiler.trees import EXPECTATION, NOISY, Trees, operands, with_operands
from cvx_sa.losses.piecewise_linear import Nonpositive
from cvx_sa.modeling.expectation import Expectation
from cvx_sa.modeling.noisy import Noisy
from cvx_sa.rows.columns import Field, keys

ROW_CONSTRAINTS = 50  # this many constraints are a row term, if they are several for each data column


class Estimate(NamedTuple):
    """weight·atom is the sum of some terms, an affine part and some scalar expressions."""

    atom: Any
    weight: float
    terms: range
    affine: Affine
    shared: list[tuple[float, Any]]


class Remainder(NamedTuple):
    """Marks in the linear part of a sum, and where to find that sum's multiplier."""

    count: int
    marks: Score
    term: int | None = None
    owner: Any = None  # with neither, the sum is the objective


class Reading(NamedTuple):
    """Entries of a slack or of a cone's argument, to be evaluated at the solution."""

    target: Any
    index: Index
    drafts: list[Draft]


@dataclass
class Found:
    """Everything is appended, so that a rule that gives up halfway can be undone."""

    affines: dict[int, tuple[Affine, Any]] = field(default_factory=dict)
    drafts: list[Draft] = field(default_factory=list)
    noisy: list[tuple[Any, Affine, float]] = field(default_factory=list)
    objective: list[Any] = field(default_factory=list)  # for the general route, as are the constraints
    constraints: list[Any] = field(default_factory=list)
    remainders: list[Remainder] = field(default_factory=list)
    estimates: list[Estimate] = field(default_factory=list)
    readings: list[Reading] = field(default_factory=list)
    marked: list[Any] = field(default_factory=list)  # constraints whose duals come from their marks


class Walk:
    def __init__(
        self, trees: Trees, shelf: Shelf, finder: Finder, slacks: dict[int, Slack], plain: bool, threads: int
    ):
        self.trees, self.shelf, self._finder, self._threads = trees, shelf, finder, threads
        self.plain_sums_only = plain  # for the algorithms that sample the objective alone
        self.few_rows = 2 if plain else FEW_ROWS
        self.small, self.found, self.misses = Small(), Found(), Misses(trees)
        self.objective = Total()
        self.slacks, self.reader = Slacks(self, slacks), Reader(self)
        self.reductions = Reductions(self)

    def declare(self, variables: list[Any]) -> None:
        for variable in variables:
            if variable.id not in self.slacks.found:
                unknowns = self.small.unknowns(variable.size)
                self.found.affines[id(variable)] = unknowns, variable
                for excess in exact.attribute_limits(variable, unknowns, self.trees):
                    self.small.at_most_zero(excess)
        for slack in self.slacks.found.values():
            self._read_later(slack.variable, slack.variable)

    def minimise(self, expr: Any, sign: float) -> None:
        self.gather(expr, sign, self.objective)
        self.small.linear.append(self.close(self.objective))

    def constrain(self, constraint: Any) -> None:
        if constraint.id in self.slacks.defining:
            self.found.marked.append(constraint)
            for place in (0, 1, 2) if isinstance(constraint, ExpCone) else ():
                self._read_later((constraint.id, place), constraint.args[place])
        elif not isinstance(constraint, INEQUALITIES + EQUALITIES) or not (
            self._constrain_rows(constraint) or self._without_cvxpy(lambda: self._constrain_small(constraint))
        ):
            self.found.constraints.append(self._for_cvxpy(constraint))

    def gather(self, expr: Any, weight: Array | float, total: Total) -> None:
        """Adds Σ weight·expr, given one weight or one for each entry."""
        is_objective = total is self.objective
        if self.trees.is_constant(expr):
            total.exact.append((self.affine(expr) * weight).total())
        elif isinstance(expr, Expectation):
            self.reductions.add_expectation(expr, float(np.sum(weight)), total)
        elif isinstance(expr, Noisy) and is_objective:
            self.found.noisy.append((expr, self.affine(expr.args[0]), float(np.sum(weight))))
        elif self._gather_rows(expr, weight, total):
            pass
        elif (summands := exact.summands(expr, weight, self.trees)) is not None:
            for summand, share in summands:
                self.gather(summand, share, total)
        elif not is_objective:
            total.exact.append((self._remembered(expr, self._atom) * weight).total())
        elif not exact.penalise(expr, weight, self) and not self._without_cvxpy(
            lambda: total.exact.append((self._remembered(expr, self._atom) * weight).total())
        ):
            weights = np.reshape(weight, expr.shape, order="F") if np.ndim(weight) else weight
            self.found.objective.append(cp.sum(cp.multiply(weights, self._for_cvxpy(expr))))

    def affine(self, expr: Any) -> Affine:
        """The expression itself if it is affine, and otherwise a bound on it."""
        return self._remembered(expr, self._any)

    def signed(self, expr: Any, sign: float) -> Affine:
        """A bound from above on sign·expr, which is convex."""
        if expr.size == 1 and self.trees.holds(expr, EXPECTATION):  # even an affine one has only bounds
            return self._bound(expr, sign)
        return self.affine(expr) * sign

    def is_affine(self, expr: Any) -> bool:
        return bool(expr.is_affine()) and not self._slack_sense(expr)

    def sense(self, expr: Any) -> float:
        """−1 if the expression is concave once its slacks are replaced, and otherwise 1."""
        if expr.is_affine():
            return self._slack_sense(expr) or 1.0
        return 1.0 if expr.is_convex() else -1.0

    def close(self, total: Total) -> Affine:
        """Makes terms of a total's sums. Returns the rest, with an unknown that bounds the terms."""
        drafts, marks = self.found.drafts, []
        own: list[int] = []
        while total.sums:  # a penalty inside a sum can hold sums of its own
            sums, total.sums = _joined(total.sums), []
            for each in sums:
                made, left = self._make_terms(each, total)
                own += made
                marks += [(each.table, left)] if left else []
        rest = Affine.sum(total.exact)
        own = [place for place in own if not isinstance(drafts[place].loss, Nonpositive)]
        source: dict[str, Any] = {}
        if total is not self.objective:
            if own:
                bound = self.small.unknowns()
                rest += bound
                for place in own:
                    drafts[place] = replace(drafts[place], bound=int(bound.columns[0]))
            if plain := [place for place in own if not drafts[place].root]:
                source = {"term": plain[0]}
            elif marks:  # an equation gives the sum a multiplier
                copy, source = self.small.unknowns(), {"owner": object()}
                self.small.blocks.append(Block(ZERO, rest - copy, source["owner"]))
                rest = copy
        self.found.remainders += [Remainder(count, left, **source) for count, left in marks]
        return rest

    def _make_terms(self, each: Sum, total: Total) -> tuple[range, Score]:
        merged, rest = terms.merge(self._guarded(each))
        exact_part, shared, left = [], [], Score()
        for key, coefficient in rest.unmarked().items():
            data, theta = key if isinstance(key, Product) else (None, Affine.fixed(1.0))
            if isinstance(each.table, Draws) and (data is not None or coefficient.number is None):
                left[key] = coefficient
                continue
            factor = coefficient.leading()[1] * self._column_sums(
                data, coefficient.monic().column(), each.table
            )
            if isinstance(theta, Shared) and not self._is_in_scores(key, merged):
                shared.append((float(factor[0]), theta.expr))
            else:
                exact_part.append(
                    ((self.affine(theta.expr) if isinstance(theta, Shared) else theta) * factor).total()
                )
        made = [self._draft(one, each.table) for one in merged + ([Merged.linear(left)] if left else [])]
        places = range(len(self.found.drafts), len(self.found.drafts) + len(made))
        self.found.drafts += [replace(one, root=True) for one in made] if each.root else made
        total.exact += exact_part
        if each.expectation:
            self.found.estimates.append(Estimate(*each.expectation, places, Affine.sum(exact_part), shared))
        for factor, expr in shared:
            self.gather(expr, factor, total)
        return places, rest.only(Mark)

    def _is_in_scores(self, key: Product, merged: list[Merged]) -> bool:
        is_resolved = isinstance(key.theta, Shared) and key.theta.key in self.found.affines
        return is_resolved or any(key in score for one in merged for score in one.scores)

    def _guarded(self, each: Sum) -> RowFunction:
        """Where a loss with a domain has no weight, only its domain is left, and its edge is allowed."""
        function = RowFunction(each.function.linear)
        for summand in each.function.summands:
            loss, weight, scores = summand
            if (
                getattr(loss, "positive_domain", False)
                and weight.number is None
                and isinstance(each.table, int)
            ):
                idle = indicator(weight.monic().column(), 0)
                if self._column_sums(None, idle.column(), each.table)[0]:
                    edge = scores[0] * idle
                    summand = summand._replace(scores=(scores[0] - edge + Score.fixed(idle),))
                    function += RowFunction.of(Nonpositive(), Score.fixed(idle - terms.ONE) - edge)
            function += RowFunction(Score(), (summand,))
        return function

    def _column_sums(self, data: Any, weight: Any, table: Table) -> Array:
        if data is None and isinstance(weight, float):
            return np.array([weight * (table if isinstance(table, int) else 1)])
        return self.shelf.total(data, weight, table, self._threads)  # type: ignore[arg-type]

    def _draft(self, merged: Merged, table: Table) -> Draft:
        return terms.draft(
            merged,
            table,
            self.affine,
            lambda: self.shelf.ruler(table) if isinstance(table, int) else Field(0),
        )

    def _read_later(self, target: Any, expr: Any) -> None:
        try:
            for index, count, function in self._by_rows(
                expr.shape, lambda index: self.reader.at(expr, index)
            ):
                merged, rest = terms.merge(function)
                parts = [*merged, Merged.linear(rest.unmarked())]
                self.found.readings.append(
                    Reading(target, index, [self._draft(each, count) for each in parts])
                )
        except NoRule:
            raise Keep(next(v.id for v in expr.variables() if v.id in self.slacks.found)) from None

    def _by_rows(
        self, shape: tuple[int, ...], read: Callable[[Index], RowFunction]
    ) -> list[tuple[Index, int, RowFunction]]:
        return [
            (along(lane, rows), len(rows), function)
            for lane in lanes(shape)
            for rows, function in self.reader.segments(
                lambda rows, lane=lane: read(along(lane, rows)), range(max(shape))
            )
        ]

    def _attempt(self, rule: Callable[[], Any], expr: Any, count: int, *totals: Total) -> bool:
        try:
            with undone_on_failure(self.small, self.found, *totals):
                rule()
        except NoRule as failure:
            self.misses.note(expr, count, failure)
            return False
        return True

    def _without_cvxpy(self, rule: Callable[[], Any]) -> bool:
        """Undoes a rule that needs CVXPY's reductions and finds no rows: they then take the piece whole."""
        before = len(self.found.constraints), len(self.found.drafts), len(self.found.remainders)

        def checked() -> None:
            rule()
            if (
                len(self.found.constraints) > before[0]
                and (len(self.found.drafts), len(self.found.remainders)) == before[1:]
            ):
                raise NoRule()

        return self._attempt(checked, None, 0, self.objective)

    def _gather_rows(self, expr: Any, weight: Array | float, total: Total) -> bool:
        def each_entry() -> None:
            for entry, share in enumerate(np.broadcast_to(weight, expr.size).tolist()):
                self.reductions.add(expr, entry, share, total)

        if length := self.reductions.length(expr):
            return self._attempt(each_entry, expr, length, total)
        if isinstance(weight, float) and max(expr.shape, default=1) >= self.few_rows:
            return self._attempt(
                lambda: self.reductions.add_entries(expr, weight, total), expr, expr.size, total
            )
        return False

    def _constrain_rows(self, constraint: Any) -> bool:
        def rule() -> None:
            if isinstance(constraint, EQUALITIES):
                raise NoRule()
            found = self._by_rows(constraint.shape, lambda index: self.slacks.excess(constraint, index))
            count, function = max(
                ((count, function) for _, count, function in found), key=lambda each: each[0]
            )
            width, filled = self.reductions.width(function)
            is_few = count < max(ROW_CONSTRAINTS, (4 if filled == np.inf else 10) * width)
            if not self._holds_slack(constraint) and (is_few or not self._has_finite_limits(found)):
                raise NoRule()
            self.reductions.constrain([(count, function) for _, count, function in found])
            self.found.marked.append(constraint)

        count = max(constraint.shape, default=1)
        return count >= FEW_ROWS and self._attempt(rule, constraint, count)

    def _has_finite_limits(self, found: list[tuple[Index, int, RowFunction]]) -> bool:
        """An infinite limit, which CVXPY allows, is no data for a row term."""
        offsets = [function.linear.offset for *_, function in found]
        arrays = [self.shelf.array(key) for offset in offsets for key in keys(offset.column())]
        numbers = [np.array([*offset.terms.values()]) for offset in offsets]
        return not any(
            np.isinf(each).any() for each in arrays + numbers if type(each) is np.ndarray and each.ndim == 1
        )

    def _constrain_small(self, constraint: Any) -> None:
        expr, sign = excess_of(constraint)
        if isinstance(constraint, EQUALITIES):
            self.small.blocks.append(Block(ZERO, self.affine(expr), constraint.id))
        else:
            self.small.at_most_zero(self.signed(expr, sign), constraint.id)

    def _remembered(self, expr: Any, rule: Callable[[Any], Affine]) -> Affine:
        if id(expr) not in self.found.affines:
            self.found.affines[id(expr)] = rule(expr), expr
        return self.found.affines[id(expr)][0]

    def _any(self, expr: Any) -> Affine:
        if self.trees.is_constant(expr):
            return Affine.fixed(self.trees.flat(expr))
        if expr.size > 1 or self.trees.longest(expr) < self.few_rows or isinstance(expr, cp.Variable):
            return self._reduction(expr) or self._atom(expr)
        sense = self.sense(expr)
        bound = self._bound(expr, sense)
        if self.trees.holds(expr, EXPECTATION) and self.is_affine(expr):
            self.small.blocks.append(Block(ZERO, bound + self._bound(expr, -sense)))
        return bound * sense

    def _bound(self, expr: Any, sign: float) -> Affine:
        total = Total()
        self.gather(expr, sign, total)
        return self.close(total)

    def _reduction(self, expr: Any) -> Affine | None:
        entries: list[Affine] = []

        def each_entry() -> None:
            sense = self.sense(expr)
            for entry in range(expr.size):
                self.reductions.add(expr, entry, sense, total := Total())
                entries.append(self.close(total) * sense)

        length = self.reductions.length(expr)
        return Affine.stack(entries) if length and self._attempt(each_entry, expr, length) else None

    def _atom(self, expr: Any) -> Affine:
        if isinstance(expr, StandIn):
            return expr.unknowns
        if isinstance(expr, cp.Variable):
            raise Keep(expr.id)
        if (own := exact.apply(expr, self)) is not None:
            return own
        bound, tree = StandIn(expr, self.small.unknowns(expr.size)), self._for_cvxpy(expr)
        self.found.constraints.append(
            tree == bound if tree.is_affine() else tree <= bound if tree.is_convex() else tree >= bound
        )
        return bound.unknowns

    def _for_cvxpy(self, node: Any) -> Any:
        """The tree with stand-ins for its reductions over rows."""
        if isinstance(node, Noisy):
            raise NotImplementedError("A noisy term can only be added to the objective.")
        if self.trees.longest(node) < self.few_rows and not self.trees.holds(node, NOISY):
            return node
        if self.trees.is_constant(node):
            self.trees.require_stored(node)
            return node
        self.misses.note_general(node)
        own = self.affine(node) if isinstance(node, Expectation) else self._reduction(node)
        if own is None:
            return with_operands(node, [self._for_cvxpy(arg) for arg in operands(node)])
        return StandIn(node, self.small.plain(own))

    def _holds_slack(self, node: Any) -> bool:
        return bool(self.slacks.found) and any(
            variable.id in self.slacks.found for variable in node.variables()
        )

    def _slack_sense(self, expr: Any) -> float:
        for variable in expr.variables() if self.slacks.sides else ():
            if side := self.slacks.sides.get(variable.id):
                return float(side * np.sign(max(self._finder.trends(expr, variable))))
        return 0.0


def _joined(sums: list[Sum]) -> list[Sum]:
    """Plain sums over the same number of stored rows become one, whose losses and tilts can merge."""
    plain: dict[Table, RowFunction] = {}
    for each in sums:
        if not (each.root or each.expectation):
            plain[each.table] = plain.get(each.table, RowFunction()) + each.function
    return [Sum(*each) for each in plain.items()] + [each for each in sums if each.root or each.expectation]
