"""Solutions that lie many orders of magnitude from the scale of the data.

In floating point a certificate only shows that no solution is near. So an answer that is in doubt is
followed by retries, each in the units of the last iterate. What it takes to overturn the answer depends on
whether it is an optimum, a certificate or a stall.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from cvx_sa.ipm.attempt import CERTIFICATES, FAR, Attempt
from cvx_sa.ipm.auxiliary import constraints_only
from cvx_sa.ipm.misses import loses_constraints
from cvx_sa.ipm.point import norm
from cvx_sa.ipm.presolve import balance, presolve
from cvx_sa.ipm.program import Duals, Status

FARTHEST = 1e100  # its square must not overflow
NEAR = 30  # an optimum that has lost a part is given up once no unit changes by more
ROUNDS = 12  # each gains about ten digits
DUSTING_ROUNDS = 2

Solver = Callable[..., Attempt]  # takes a program, and its `units`


@dataclass(frozen=True)
class Retry(Attempt):
    inverses: tuple[Callable[[Duals], Duals], ...]  # of the balancings since the first attempt
    is_settled: bool  # whether its own units are about those that it suggests

    def restored(self, answer: Attempt | None = None) -> Attempt:
        """Its own answer, or another to its program, with the duals of the first program."""
        answer = answer or self
        duals = answer.found.duals
        for inverse in reversed(self.inverses):
            duals = inverse(duals)
        return Attempt(answer.path, replace(answer.found, duals=duals))


def follow_far(first: Attempt, solve: Solver) -> Attempt:
    """The first answer, unless other units give one that is beyond doubt."""
    if _is_left_to_the_search(first):
        is_doubtful = first.status is Status.UNBOUNDED and not first.is_proven
        return Attempt(first.path, replace(first.found, is_doubtful=True)) if is_doubtful else first
    if first.status is Status.OPTIMAL:
        return _without_dust(first, solve) if first.focus is None else _doubt_optimum(first, solve)
    if first.status in CERTIFICATES:
        return first if first.is_proven else _doubt_certificate(first, solve)
    return first if first.status is Status.LIMIT else _get_past_stall(first, solve)


def _is_left_to_the_search(first: Attempt) -> bool:
    """A step is in the units of its origin, so damping or restoration answers most of its failures sooner."""
    program, path = first.program, first.path
    is_projection = first.status is Status.INFEASIBLE and path.judge.gap is None and not program.hinges
    is_within_reach = first.ran_away and path.point.x_size < FAR**3
    is_lacking = first.status is Status.OPTIMAL or not program.is_polyhedral and first.is_lacking
    return not (program.origin is None or is_lacking or is_projection or is_within_reach)


def _without_dust(first: Attempt, solve: Solver) -> Attempt:
    """What stays dust in finer units vanishes at the optimum, as a power of an exact fit's residual does."""
    for retry in _retries(first, solve, DUSTING_ROUNDS) if first.has_dust else ():
        if retry.status is Status.OPTIMAL and retry.focus is None and not retry.has_dust:
            return retry.restored()
    return first


def _doubt_optimum(first: Attempt, solve: Solver) -> Attempt:
    """It has lost a small part of its program."""
    attempts = [first]
    for retry in _retries(first, solve):
        if retry.status is Status.LIMIT:
            return _best_effort(attempts).but(Status.LIMIT)
        if retry.status is Status.INFEASIBLE:
            is_noise = not loses_constraints(first.program, first.found.x, first.path.tol, forgiving=True)
            return first if is_noise else retry.restored(follow_far(retry, solve))
        if retry.status is Status.OPTIMAL and _bears_out(first, retry):
            return first
        if _is_final(retry):
            return retry.restored()
        if whole := _completed(attempts, retry):
            return whole
    return _best_effort(attempts).but(Status.INACCURATE)


def _doubt_certificate(first: Attempt, solve: Solver) -> Attempt:
    """It may only show that no solution is near."""
    is_contradicted = False
    for retry in _retries(first, solve):
        is_fair = retry.status is Status.INACCURATE and retry.is_settled and retry.program.is_polyhedral
        if is_fair or retry.is_proven or _is_final(retry) and not _may_be_mirage(first, retry, solve):
            return retry.restored()
        is_contradicted |= retry.status in {Status.OPTIMAL, Status.UNBOUNDED} - {first.status}
    # After a failure, the constraints alone decide.
    return first.but(Status.FAILED) if is_contradicted and first.path.form.q.any() else first


def _get_past_stall(first: Attempt, solve: Solver) -> Attempt:
    """With a fair answer in hand, an x that keeps growing is only drifting along a face of optima."""
    is_fair = first.status is Status.INACCURATE
    is_step = is_fair and first.program.origin is not None  # which the search will put to the test
    attempts = [first]
    for retry in _retries(first, solve, 2 if is_fair and first.focus is None else ROUNDS):
        if retry.status is Status.LIMIT:
            return _best_effort(attempts).but(Status.LIMIT)
        whole = retry.restored() if _is_final(retry) else _completed(attempts, retry)
        if whole and (is_step or not _may_be_mirage(first, whole, solve)):
            return whole
    return _best_effort(attempts).but(Status.INACCURATE) if is_fair else first


def _retries(first: Attempt, solve: Solver, rounds: int = ROUNDS) -> Iterator[Retry]:
    """Until the units stop changing, unless a certificate says that there is further to go."""
    last, given, inverses = first, first.path.form.columns, []
    units = first.next_units(given)
    for _ in range(rounds):
        form, point = last.path.form, last.path.point
        program, inverse = balance(form.program, form.slack(point.s / point.tau))
        inverses.append(inverse)
        if not norm(np.r_[units, 1 / units, program.h]) < FARTHEST:
            return
        had_failed, last = last.status is Status.FAILED, solve(program, units=units)
        before, units = units, last.next_units(np.minimum(given, units))
        is_lacking = last.status is Status.OPTIMAL and last.is_lacking
        is_settled = norm(np.log(units / before)) < np.log(NEAR if is_lacking else FAR)
        yield Retry(last.path, last.found, tuple(inverses), is_settled)
        has_recovered = (
            had_failed and last.status is not Status.FAILED
        )  # its cones were balanced by a bad guess
        if is_settled and last.status not in CERTIFICATES and not has_recovered:
            return


def _is_final(retry: Retry) -> bool:
    """Whether it is an optimum that has lost nothing, or time is up."""
    return retry.status is Status.LIMIT or retry.status is Status.OPTIMAL and retry.focus is None


def _bears_out(first: Attempt, retry: Retry) -> bool:
    """Whether the first optimum lost only costs, and these buy nothing in units that show them."""
    if first.program.cones.exp and first.program.origin is None:
        return False  # it bends too far for one change of units to show
    is_no_better = retry.found.dual_objective >= first.found.objective - 10 * first.path.best[2].allowed_gap
    return is_no_better and not first.loses_rows


def _completed(attempts: list[Attempt], retry: Retry) -> Attempt | None:
    """Adds the retry. An x that has lost no rows is an optimum if it meets a bound that has lost no costs."""
    if retry.status in (Status.OPTIMAL, Status.INACCURATE):
        attempts.append(retry.restored())
    optima = [each for each in attempts if each.status is Status.OPTIMAL]
    for point, bound in product(optima, optima):
        gap = abs(point.found.objective - bound.found.dual_objective)
        if gap <= bound.path.best[2].allowed_gap and not (point.loses_rows or bound.loses_bound):
            return Attempt(point.path, replace(bound.found, x=point.found.x, objective=point.found.objective))
    return None


def _best_effort(attempts: list[Attempt]) -> Attempt:
    return min(attempts, key=lambda each: (each.loses_rows, each.loses_rows or each.found.objective))


def _may_be_mirage(first: Attempt, far: Attempt, solve: Solver) -> bool:
    """An optimum's gap has a floor that grows with the units, and so does the room in each constraint."""
    path = far.path
    return far.status is Status.OPTIMAL and (
        path.best[2].gap > path.tol * max(abs(far.found.objective), 1e-4 * first.path.form.cost)
        or _loses_constants(far)
        or not (far.program.is_polyhedral or _has_interior(far, solve))
    )


def _loses_constants(far: Attempt) -> bool:
    """Whether x is so large that a linear row holds to the tolerance without regard to its own constant."""
    program = far.program
    linear = slice(program.cones.zero + program.cones.nonneg)
    excess = program.cones.excess(program.h - program.G @ far.found.x)[linear]
    constants = np.abs(program.h[linear])
    return bool(((excess > 1e-6 * constants) & (constants > 0)).any())


def _has_interior(far: Attempt, solve: Solver) -> bool:
    """Cones that never meet can come within any tolerance of each other, far enough out.

    Linear rows need no interior, and a pair of them that makes an equation has none.
    """
    check = solve(presolve(constraints_only(far.program), trust_h=False)[0], units=far.path.form.columns)
    form, x = check.path.form, check.path.point.x / check.path.point.tau
    terms = form.cones.pool(np.abs(form.b) + form.times(np.abs(x), absolute=True), np.maximum)
    margins = 1e-10 * terms * form.cones.unit()
    margins[form.cones.linear] *= -1e-3
    excess = form.cones.excess(form.b - form.times(x) - margins)
    return check.status is Status.OPTIMAL and not excess[form.cones.zero :].any()
