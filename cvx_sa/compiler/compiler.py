"""Compiles one problem, again after each change of its Parameters."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import cvxpy as cp
from cvxpy.atoms.affine.add_expr import AddExpression
from cvxpy.constraints import FiniteSet
from cvxpy.problems.problem_form import make_problem_form
from cvxpy.reductions.chain import Chain
from cvxpy.reductions.complex2real.complex2real import Complex2Real
from cvxpy.reductions.cvx_attr2constr import CvxAttr2Constr
from cvxpy.reductions.dgp2dcp.dgp2dcp import Dgp2Dcp
from cvxpy.reductions.eval_params import EvalParams

from cvx_sa.compiler.cancelling import with_own_sums, without_cancelled, without_their_noise
from cvx_sa.compiler.compiled import Compiled, Lowering
from cvx_sa.compiler.constraints import constrain, limit, read_slacks
from cvx_sa.compiler.errors import Keep
from cvx_sa.compiler.general import Reduced
from cvx_sa.compiler.respell import respell
from cvx_sa.compiler.shelf import Shelf, Table
from cvx_sa.compiler.slacks import Finder
from cvx_sa.compiler.small import Assembly
from cvx_sa.compiler.soft_labels import with_whole_labels
from cvx_sa.compiler.start import start
from cvx_sa.compiler.terms import Draft
from cvx_sa.compiler.trees import COMPLEX, DATA, DOMAIN, EXPECTATION, FEW_ROWS, MATRIX, NOISY, Trees, operands
from cvx_sa.compiler.units import in_own_units
from cvx_sa.compiler.walk import Walk
from cvx_sa.compiler.zero_limits import with_kinks
from cvx_sa.model import Model, NoisyTerm, Term
from cvx_sa.modeling.data import Data
from cvx_sa.modeling.expectation import Expectation
from cvx_sa.options import Options
from cvx_sa.rows.columns import keys

STRUCTURES = ("symmetric", "PSD", "NSD", "diag", "sparsity")


def compile_problem(problem: Any, options: Options | None = None, gp: bool = False) -> Compiled:
    return Compiler(problem, gp).compile(options or Options())


def require_problem(problem: Any) -> None:
    if not isinstance(problem, cp.Problem):
        raise TypeError(f"Expected a CVXPY problem, not {type(problem).__name__}.")


def require_convex(problem: Any, gp: bool = False) -> None:
    require_problem(problem)
    make_problem_form(problem, gp, False)  # raises unless the problem follows the rules of DCP or DGP
    if problem.is_mixed_integer() or any(isinstance(each, FiniteSet) for each in problem.constraints):
        raise NotImplementedError("It has integer variables, and only continuous ones are supported.")


class Compiler:
    """What does not change between solves keeps its identity: the rows, and each term."""

    def __init__(self, problem: Any, gp: bool = False):
        require_convex(problem, gp)
        self._problem, self._gp, self._parametric = problem, gp, bool(problem.parameters())
        self._lower()

    def _lower(self) -> None:
        problem, self._trees = self._problem, Trees()
        roots = [problem.objective.expr, *problem.constraints]
        self._has_domain = any(self._trees.holds(root, DOMAIN) for root in roots)
        constants = problem.constants() if any(self._trees.holds(root, DATA) for root in roots) else []
        self._data = [each for each in constants if isinstance(each, Data)]
        reductions: list[Any] = (
            [Complex2Real()] if any(self._trees.holds(root, COMPLEX) for root in roots) else []
        )
        reductions += [Dgp2Dcp()] if self._gp else []
        if reductions or any(v.attributes[name] for v in problem.variables() for name in STRUCTURES):
            reductions = [EvalParams(), *reductions, CvxAttr2Constr(reduce_bounds=False)]
        chain = Chain(reductions=reductions)
        lowered, inverse = chain.apply(problem)
        originals = defaultdict(list)
        if reductions:
            for copy, original in zip(self._expectations(lowered), self._expectations(problem), strict=True):
                originals[id(copy)].append(original)
        self._lowering = Lowering(lowered, chain, inverse, originals)
        self._sign = -1.0 if isinstance(lowered.objective, cp.Maximize) else 1.0
        self._respelled = respell(lowered, self._trees)
        self._finder = Finder(self._respelled.objective, self._sign, self._respelled.constraints, self._trees)
        long = [v for v in lowered.variables() if v.ndim <= 2 and max(v.shape, default=1) >= FEW_ROWS]
        self._candidates = list(filter(self._finder.is_candidate, long))
        self._slacks = self._finder.find(self._candidates)
        self._shelf = Shelf(self._trees)
        self._terms: dict[Any, Term] = {}
        self._beginnings: dict[Any, tuple[Walk, list[Any]]] = {}

    def compile(self, options: Options, warm_start: bool = False) -> Compiled:
        """With `warm_start`, the model starts from the variables' values."""
        for constant in self._data:
            constant.require_same_sign()
        if self._lowering.chain.reductions and (self._parametric or self._data):
            self._lower()  # the reductions wrote the old values into the tree
        self._trees.forget_changing()
        self._shelf.forget_changing(options.threads)
        while True:
            try:
                return self._walk(options, warm_start)
            except Keep as keep:
                self._candidates = [
                    variable for variable in self._candidates if variable.id != keep.variable_id
                ]
                self._slacks, self._beginnings = self._finder.find(self._candidates), {}

    def _expectations(self, problem: Any) -> list[Any]:
        def inside(node: Any) -> list[Any]:
            if isinstance(node, Expectation) or not self._trees.holds(node, EXPECTATION):
                return [node] if isinstance(node, Expectation) else []
            return [atom for arg in operands(node) for atom in inside(arg)]

        return [atom for root in [problem.objective.expr, *problem.constraints] for atom in inside(root)]

    def _may_change(self, expr: Any) -> bool:
        """CVXPY also lists the Parameters that are no operands, such as a Huber loss's limit."""
        return self._trees.holds(expr, DATA) or (self._parametric and bool(expr.parameters()))

    def _begin(self, variables: list[Any], plain: bool, threads: int) -> tuple[Walk, list[Any]]:
        """The part of the walk that no change of values affects, and the summands that it leaves."""
        walk, holds, objective = (
            Walk(self._shelf, self._slacks, plain, threads),
            self._trees.holds,
            self._respelled.objective,
        )
        for variable in variables:
            walk.declare(variable)
        summands = objective.args if isinstance(objective, AddExpression) else [objective]
        changing = list(filter(self._may_change, summands))
        if self._slacks or any(holds(each, MATRIX | DATA) for each in changing):
            return walk, summands  # sums over rows are read together, so that they can merge
        walk.minimise([each for each in summands if not self._may_change(each)], self._sign)
        return walk, changing

    def _walk(self, options: Options, warm_start: bool) -> Compiled:
        tree, slacks = self._respelled, self._slacks
        variables = [each for each in self._lowering.problem.variables() if each.id not in slacks]
        plain = options.algorithm != "auto" or self._trees.holds(tree.objective, NOISY)
        if (settings := (plain, options.threads)) not in self._beginnings:
            self._beginnings[settings] = self._begin(variables, *settings)
        beginning, summands = self._beginnings[settings]
        walk = beginning.fork()
        small, found = walk.small, walk.found
        for variable in variables:
            limit(variable, walk)
        read_slacks(walk)
        walk.minimise(summands, self._sign)
        own = [(variable, walk.affine(variable)) for variable in variables]
        is_tight = small.size == sum(each.size for _, each in own) and not (
            slacks or found.objective or self._gp
        )
        for constraint in [*tree.constraints, *(each for slack in slacks.values() for each in slack.implied)]:
            constrain(constraint, walk)
        if not found.estimates:  # a stream's tolerance is loose, and a saved state holds the cones' unknowns
            for trees in found.objective, found.constraints:
                trees[:] = [with_own_sums(tree, walk) for tree in tuple(trees)]
            found.constraints[:] = in_own_units(found.constraints, walk)
        needs_cvxpy = found.objective or found.constraints
        reduced = Reduced(found.objective, found.constraints, small, walk.affine) if needs_cvxpy else None
        declared = small.size
        assembly = Assembly(small)

        size, tables = small.size, self._tables(walk)
        known, self._terms = self._terms, {}
        checked = {(old.parts, old.theta, *rest): term.coefficients for (old, *rest), term in known.items()}

        def new_term(draft: Draft, rows: Any) -> Term:
            made, same = draft.term(rows, size), checked.get((draft.parts, draft.theta, rows, size))
            return (
                without_cancelled(made, options.threads) if same is None else replace(made, coefficients=same)
            )

        def term(draft: Draft) -> Term:
            key = draft, tables[draft.table], size
            made = known.pop(key, None)  # two equal drafts are still two terms
            self._terms[key] = made or new_term(draft, tables[draft.table])
            return self._terms[key]

        noisy = (
            NoisyTerm(a.flat_gradient, a.flat_value, u.sparse(size), u.constant, w) for a, u, w in found.noisy
        )
        terms = tuple(map(term, found.drafts))
        program = without_their_noise(assembly.program, found.drafts, terms)
        guess = start(own if warm_start else [], small.scales, terms, program)
        written = with_kinks(Model(program, terms, tuple(noisy), guess, self._parametric))
        model = with_whole_labels(written)
        return Compiled(
            model=model,
            is_as_written=model.terms == written.terms,
            sign=self._sign,
            is_tight=is_tight and size == declared,
            misses=list(walk.misses.found.values()),
            slacks=slacks,
            variables=own,
            lowering=self._lowering,
            respelled=tree,
            found=found,
            assembly=assembly,
            reduced=reduced,
            readings=[list(map(term, reading.drafts)) for reading in found.readings],
            tables=tables,
            threads=options.threads,
            has_domain=self._has_domain,
        )

    def _tables(self, walk: Walk) -> dict[Table, Any]:
        """One Rows object for each number of rows, with every array that is read there."""
        found = walk.found
        wanted: dict[Table, set[int]] = defaultdict(set)
        for draft in [*found.drafts, *(draft for reading in found.readings for draft in reading.drafts)]:
            wanted[draft.table] |= draft.keys()
        for remainder in found.remainders:
            wanted[remainder.table].update(*(keys(share.column()) for share in remainder.marks.values()))
        return {table: self._shelf.table(table, own) for table, own in wanted.items()}
