"""Turns the sums that a total has gathered into terms, and their linear rest into column sums."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from cvx_sa.arrays import Array
from cvx_sa.compiler import terms
from cvx_sa.compiler.affine import Affine
from cvx_sa.compiler.floors import with_hinges_for_floors
from cvx_sa.compiler.found import Estimate, Remainder, Sum, Total
from cvx_sa.compiler.functions import Mark, Product, RowFunction, Score, has_domain
from cvx_sa.compiler.indices import Draws
from cvx_sa.compiler.polynomial import ONE, Polynomial, indicator
from cvx_sa.compiler.shelf import Table
from cvx_sa.compiler.small import ZERO, Block
from cvx_sa.compiler.terms import Draft, Merged
from cvx_sa.losses.piecewise_linear import Nonpositive
from cvx_sa.rows.columns import Column

if TYPE_CHECKING:
    from cvx_sa.compiler.walk import Walk


def close(total: Total, walk: "Walk") -> Affine:
    """The total's affine part. Outside the objective it includes an unknown that bounds the terms."""
    drafts, made, marks = walk.found.drafts, [], []
    while total.sums:  # a penalty inside a sum can hold sums of its own
        sums, total.sums = _joined(total.sums), []
        for each in sums:
            places, left = _make_terms(each, total, walk)
            made += [place for place in places if not isinstance(drafts[place].loss, Nonpositive)]
            marks += [(each.table, left)] if left else []
    rest, witness, equation = Affine.sum(total.exact), None, None
    if total is not walk.objective:
        if made:
            bound = walk.small.unknowns()
            rest += bound
            for place in made:
                drafts[place] = replace(drafts[place], bound=int(bound.columns[0]))
        witness = next((place for place in made if not drafts[place].root), None)
        if marks and witness is None:  # an equation gives the sum a multiplier
            copy, equation = walk.small.unknowns(), object()
            walk.small.blocks.append(Block(ZERO, rest - copy, equation))
            rest = copy
    walk.found.remainders += [Remainder(table, left, witness, equation) for table, left in marks]
    return rest


def drafts_of(function: RowFunction, table: Table, walk: "Walk") -> list[Draft]:
    """Terms whose rows add up to the function's own value in each row."""
    merged, rest = terms.merge(function)
    return _drafts(merged, rest.unmarked(), table, walk)


def _drafts(merged: list[Merged], linear: Score, table: Table, walk: "Walk") -> list[Draft]:
    losses = [*merged, Merged.linear(linear)] if linear else merged
    return [terms.draft(each, table, walk.affine, walk.shelf) for each in losses]


def _joined(sums: list[Sum]) -> list[Sum]:
    """Plain sums over the same number of stored rows become one, whose losses and tilts can merge."""
    plain: dict[Table, RowFunction] = {}
    for each in sums:
        if not (each.root or each.expectation):
            plain[each.table] = plain.get(each.table, RowFunction()) + each.function
    return [Sum(*each) for each in plain.items()] + [each for each in sums if each.root or each.expectation]


def _make_terms(each: Sum, total: Total, walk: "Walk") -> tuple[range, Score]:
    """The places of the new terms, and the marks that are left in the linear part."""
    function = _guarded(each, walk)
    if isinstance(each.table, int) and not walk.plain_sums_only:
        function = with_hinges_for_floors(function, walk.small)
    merged, rest = terms.merge(function)
    exact, penalties, sampled = [], [], Score()
    for key, coefficient in rest.unmarked().items():
        data, theta = key if isinstance(key, Product) else (None, Affine.fixed(1.0))
        if isinstance(each.table, Draws) and (data is not None or coefficient.number is None):
            sampled[key] = coefficient
            continue
        sums = _column_sums(data, coefficient, each.table, walk)
        if isinstance(theta, Affine):
            exact.append((theta * sums).total())
        elif theta.key in walk.found.affines or any(key in score for one in merged for score in one.scores):
            exact.append(walk.affine(theta.expr) * sums)  # the same bound as inside the losses
        else:
            penalties.append((float(sums[0]), theta.expr))
    made = _drafts(merged, sampled, each.table, walk)
    places = range(len(walk.found.drafts), len(walk.found.drafts) + len(made))
    walk.found.drafts += [replace(one, root=True) for one in made] if each.root else made
    total.exact += exact
    if each.expectation:
        walk.found.estimates.append(Estimate(*each.expectation, places, Affine.sum(exact), penalties))
    for weight, penalty in penalties:
        walk.gather(penalty, weight, total)
    return places, rest.only(Mark)


def _guarded(each: Sum, walk: "Walk") -> RowFunction:
    """In a row where a loss with a domain has no weight, only the domain is left, with its edge allowed."""
    function = RowFunction(each.function.linear)
    for summand in each.function.summands:
        loss, weight, (score, *_) = summand
        if has_domain(loss) and weight.number is None and isinstance(each.table, int):
            idle = indicator(weight.monic().column(), 0)
            if _column_sums(None, idle, each.table, walk)[0]:
                summand = summand._replace(scores=(score * (ONE - idle) + Score.fixed(idle),))
                function += RowFunction.of(Nonpositive(), Score.fixed(idle - ONE) - score * idle)
        function += RowFunction(Score(), (summand,))
    return function


def _column_sums(data: Column | None, weight: Polynomial, table: Any, walk: "Walk") -> Array:
    if data is None and weight.number is not None:
        return np.array([weight.number * (1 if isinstance(table, Draws) else table)])
    return weight.leading()[1] * walk.shelf.total(data, weight.monic().column(), walk.threads)
