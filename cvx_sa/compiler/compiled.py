"""A compiled problem: its model, and the way back from a result to CVXPY's variables and constraints."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import cvxpy as cp
import cvxpy.settings as s
import numpy as np
from cvxpy.constraints import ExpCone
from cvxpy.reductions.chain import Chain
from cvxpy.reductions.solution import Solution, failure_solution

from cvx_sa.arrays import Array
from cvx_sa.compiler import recovery
from cvx_sa.compiler.affine import Affine
from cvx_sa.compiler.found import Found
from cvx_sa.compiler.general import Reduced
from cvx_sa.compiler.misses import Miss
from cvx_sa.compiler.recovery import Request
from cvx_sa.compiler.respell import Respelled
from cvx_sa.compiler.slacks import Slack
from cvx_sa.compiler.small import Assembly
from cvx_sa.ipm.program import Status
from cvx_sa.losses.piecewise_linear import Nonpositive
from cvx_sa.model import Model, Term
from cvx_sa.report import Result
from cvx_sa.rows.stored import Rows
from cvx_sa.rows.threads import workers


@dataclass(frozen=True)
class Lowering:
    """CVXPY's reductions of complex numbers, log-log programs and structured matrices, if any were needed."""

    problem: Any
    chain: Chain
    inverse: list[Any]
    expectations: dict[int, list[Any]]  # the user's atoms behind each copy

    def invert(self, solution: Solution) -> Solution:
        return self.chain.invert(solution, self.inverse)


@dataclass(frozen=True)
class Compiled:
    model: Model
    is_as_written: bool  # whether no labels were rescaled
    sign: float  # the model's objective times this is the problem's
    is_tight: bool  # whether the model's objective is the problem's at every x, having no unknowns of ours
    misses: list[Miss]
    slacks: dict[int, Slack]
    variables: list[tuple[Any, Affine]]  # the problem's variables that are unknowns
    lowering: Lowering
    respelled: Respelled
    found: Found
    assembly: Assembly
    reduced: Reduced | None
    readings: list[list[Term]]
    tables: Mapping[Any, Any]
    threads: int
    has_domain: bool  # whether some atom has one

    @property
    def domains(self) -> list[Term]:
        """The row constraints that may stand for an atom's domain, outside which CVXPY has no value."""
        if not (self.has_domain and self.model.is_stored):
            return []
        pairs = zip(self.found.drafts, self.model.terms, strict=True)
        return [term for draft, term in pairs if isinstance(term.loss, Nonpositive) and not any(draft.marks)]

    def values(self, x: Array) -> dict[int, Array]:
        """The variables' values by id. Slacks take a pass over their rows."""
        primal = self._primal(x, self._recover(x, None))
        return dict(self.lowering.invert(Solution(s.OPTIMAL, 0.0, primal, {}, {})).primal_vars)

    def point(self, default: Array | None = None) -> Array:
        """An x that holds the variables' values where they have any."""
        x = np.zeros(self.model.small.size) if default is None else default.copy()
        for variable, unknowns in self.variables:
            if variable.value is not None:
                x[unknowns.columns] = np.ravel(variable.value, order="F")
        return x

    def solution(self, result: Result) -> Solution:
        """For `Problem.unpack`. It also sets the values of the variables and the expectations."""
        attributes = {s.NUM_ITERS: len(result.report.history), s.EXTRA_STATS: result.report}
        has_point = result.status not in (Status.INFEASIBLE, Status.UNBOUNDED)
        small = {} if result.status == Status.UNBOUNDED else self.assembly.duals(result.duals)
        recovered = {} if result.status == Status.UNBOUNDED else self._recover(result.x, (result, small))
        primal = self._primal(result.x, recovered) if has_point else {}
        for variable in self.lowering.problem.variables():
            variable.save_value(primal.get(variable.id))
        self._estimate(result if has_point else None)
        duals = {} if result.status == Status.UNBOUNDED else self._duals(small, recovered)
        solution = failure_solution(result.status.value, attributes, duals)
        solution.primal_vars = primal
        solution.opt_val = self.sign * (result.objective if has_point else solution.opt_val)
        return self.lowering.invert(solution)

    def _primal(self, x: Array, recovered: dict[Any, Array]) -> dict[int, Array]:
        primal = {v.id: x[unknowns.columns].reshape(v.shape, order="F") for v, unknowns in self.variables}
        return primal | {key: recovered["slack", key] for key in self.slacks}

    def _recover(self, x: Array, dual: tuple[Result, dict[Any, list[Array]]] | None) -> dict[Any, Array]:
        """Slacks by ("slack", id), the arguments of cones by (id, place), and duals by constraint id."""
        shapes: dict[Any, tuple[int, ...]] = {
            ("slack", key): slack.variable.shape for key, slack in self.slacks.items()
        }
        requests = [
            Request(term.rows, recovery.values(term, x), [(reading.target, reading.entries)])  # type: ignore[arg-type]
            for reading, terms in zip(self.found.readings, self.readings, strict=True)
            for term in terms
        ]
        if dual is not None:
            requests += self._dual_requests(*dual)
            asked = {constraint.id for constraint in self.respelled.constraints}
            for constraint in (each for each in self.found.marked if each.id in asked):
                is_cone = isinstance(constraint, ExpCone)
                shapes[constraint.id] = constraint.args[0].shape if is_cone else constraint.shape
                shapes |= {(constraint.id, place): shapes[constraint.id] for place in range(3 * is_cone)}
        if not shapes:
            return {}
        with workers(self.threads) as pool:
            return recovery.recover(requests, shapes, pool)

    def _dual_requests(self, result: Result, small: dict[Any, list[Array]]) -> list[Request]:
        requests = []
        for draft, term, own in zip(self.found.drafts, self.model.terms, result.terms, strict=False):
            marks = [
                (mark, j, share) for j, shares in enumerate(draft.marks) for mark, share in shares.items()
            ]
            if marks and own.multiplier and isinstance(term.rows, Rows):
                job = recovery.sensitivities(
                    term, result.x, own, [(j, share.column()) for _, j, share in marks]
                )
                requests.append(
                    Request(term.rows, job, [(mark.constraint, mark.index) for mark, *_ in marks])
                )
        for count, shares, term_index, owner in self.found.remainders:
            multiplier = float(result.status != Status.INFEASIBLE)
            if term_index is not None:
                multiplier = result.terms[term_index].multiplier
            elif owner is not None:
                multiplier = float(small[owner][0][0])
            job = recovery.columns(multiplier, [share.column() for share in shares.values()])
            requests.append(
                Request(self.tables[count], job, [(mark.constraint, mark.index) for mark in shares])
            )
        return requests

    def _duals(self, small: dict[Any, list[Array]], recovered: dict[Any, Array]) -> dict[int, Any]:
        general = self.reduced.duals(small[self.reduced]) if self.reduced else {}
        duals: dict[int, Any] = {}
        dual: Any
        for constraint in self.respelled.constraints:
            key = constraint.id
            if key in small:
                dual = (
                    small[key][0].reshape(constraint.shape, order="F")
                    if constraint.shape
                    else float(small[key][0][0])
                )
            elif key in recovered and isinstance(constraint, ExpCone):
                dual = self._cone_dual(constraint, recovered)
            elif (dual := recovered.get(key, general.get(key))) is None:
                continue
            if key in self.respelled.loops:
                members = zip(self.respelled.loops[key], dual.tolist(), strict=True)
                duals |= {
                    member.id: np.full(member.shape, own) if member.shape else own for member, own in members
                }
            elif key in self.respelled.cones:
                duals |= _second_order_dual(self.respelled.cones[key], float(np.sum(dual)))
            else:
                duals[key] = dual
        return duals

    def _cone_dual(self, cone: Any, recovered: dict[Any, Array]) -> Array:
        """The multiplier times minus the gradient of the inequality that stood for the cone."""
        x, y, z = (recovered[cone.id, place].ravel(order="F") for place in range(3))
        multiplier = recovered[cone.id].ravel(order="F")
        is_upper = any(
            slack.side < 0 and any(c is cone for c in slack.constraints) for slack in self.slacks.values()
        )
        with np.errstate(all="ignore"):
            ratio = np.log(z / y) if is_upper else x / y
            first = -multiplier * (1.0 if is_upper else np.exp(ratio))
            last = multiplier * (np.exp(-ratio) if is_upper else 1.0)
            return np.column_stack([first, first * (1 - ratio), last]).ravel()

    def _estimate(self, result: Result | None) -> None:
        """Sets each expectation's estimate, and turns the bounds' intervals into the expectations' own."""
        streamed = [
            term for term in self.model.terms if term.bound is not None and not isinstance(term.rows, Rows)
        ]
        intervals = result.report.intervals if result else []
        spreads = {
            bound: (high - low) / 2
            for bound, (low, high) in zip(dict.fromkeys(t.bound for t in streamed), intervals, strict=False)
        }
        own: dict[int, tuple[float, float]] = {}
        for atom, weight, places, affine, shared in self.found.estimates:
            estimate = None
            if result and weight:
                parts = [result.terms[place].value for place in places] + [
                    c * np.sum(e.value) for c, e in shared
                ]
                estimate = float(sum(parts) + affine(result.x)[0]) / weight
                for bound in {self.model.terms[place].bound for place in places} & spreads.keys():
                    own[id(atom)] = (
                        estimate - spreads[bound] / abs(weight),
                        estimate + spreads[bound] / abs(weight),
                    )
            for each in [atom, *self.lowering.expectations.get(id(atom), [])]:
                each.estimate = estimate
        intervals[:] = own.values()


def _second_order_dual(cone: cp.Constraint, multiplier: float) -> dict[int, Array]:
    vector = cone.args[1].value
    if vector is None:
        return {}
    vector = np.ravel(vector, order="F")
    return {cone.id: multiplier * np.concatenate([[1.0], -vector / (np.linalg.norm(vector) or 1.0)])}
