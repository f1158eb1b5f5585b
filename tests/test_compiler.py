"""Random trees of affine atoms are read as CVXPY evaluates them, as rows and as the small part."""

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

import cvx_sa
from cvx_sa.chunk import Chunk
from cvx_sa.compiler import compile_problem

ROWS = 70


def random_tree(rng, storage):
    """An affine expression, grown from a data matrix times a variable."""

    def numbers(*shape):
        return rng.normal(size=shape)

    def draw(*options):
        return options[rng.integers(len(options))]

    def data():
        X = storage(numbers(ROWS, 4))
        return draw(
            lambda: X,
            lambda: -2 * cp.Expression.cast(X),
            lambda: cp.Expression.cast(X) - numbers(4),
            lambda: cp.Expression.cast(X)[::-1, [3, 0, 1, 1]],
            lambda: cp.multiply(numbers(ROWS, 1), X),
            lambda: cp.hstack([cp.Expression.cast(X)[:, 1:], np.ones((ROWS, 1))]),
            lambda: cp.Expression.cast(X) @ numbers(4, 4),
        )()

    def key(length):
        mask = np.arange(length) % 3 != 1
        return draw(slice(None, None, -1), slice(length // 4, None), mask, rng.permutation(length), -1)

    def varied(e):
        axis = rng.integers(e.ndim)
        return draw(
            lambda: e.T,
            lambda: e + numbers(*e.shape),
            lambda: e - cp.Variable(),
            lambda: e + (cp.Variable(e.shape[-1]) if e.shape[-1] < 9 else numbers(e.shape[-1])),
            lambda: cp.multiply(numbers(*e.shape), e),
            lambda: e / (1 + numbers(*e.shape[-1:]) ** 2),
            lambda: e[(slice(None),) * axis + (key(e.shape[axis]),)],
            lambda: e[:, None] if e.ndim == 1 else e[..., 0],
            lambda: cp.reshape(e, draw((e.size,), (1, e.size), e.shape[::-1]), order=draw("F", "C")),
            lambda: draw(cp.hstack, cp.vstack)([e, 2 * e - 1]),
            lambda: cp.concatenate([e, numbers(*e.shape)], axis=int(axis)),
            lambda: cp.sum(e, axis=int(axis), keepdims=draw(True, False)),
            lambda: e - cp.mean(e, axis=int(axis), keepdims=True),
            lambda: e @ numbers(e.shape[-1], 2),
            lambda: numbers(2, e.shape[0]) @ e,
            lambda: (
                e[np.arange(e.shape[0]), rng.integers(e.shape[1], size=e.shape[0])] if e.ndim == 2 else -e
            ),
        )()

    expr = data() @ cp.Variable(draw((4,), (4, 1), (4, 3), (np.int64(4), np.int64(3))))
    for _ in range(rng.integers(5)):
        expr = varied(expr) if expr.ndim else expr
    return expr


def model_objective(compiled):
    """At the variables' values. The unknowns that copy an affine expression are solved for."""
    small, x = compiled.model.small, compiled.point()
    declared = sum(variable.size for variable, _ in compiled.variables)
    G = sp.csr_array(small.G).toarray()
    x[declared:] = np.linalg.solve(G[:, declared:], small.h - G @ x)
    chunks = [(Chunk(term, term.rows.slice(0, term.rows.count)), term) for term in compiled.model.terms]
    return small.objective(x) + sum(
        chunk.losses(chunk.scores(term.theta(x)))[0].sum() for chunk, term in chunks
    )


STORAGES = [
    np.asarray,
    sp.csr_array,
    cvx_sa.data,
    lambda X: cvx_sa.data(sp.csc_array(X)),
    lambda X: cvx_sa.data(pd.DataFrame({j: column.copy() for j, column in enumerate(X.T)})),
]


@pytest.mark.parametrize("seed", range(150))
def test_a_random_affine_tree(seed):
    rng = np.random.default_rng(seed)
    expr = random_tree(rng, STORAGES[seed % len(STORAGES)])
    problem = cp.Problem(cp.Minimize(cp.sum_squares(expr) + cp.sum(expr)))
    for variable in problem.variables():
        variable.value = rng.normal(size=variable.shape)
    reference = cp.Problem(
        cp.Minimize(
            cp.sum_squares(dense := random_tree(np.random.default_rng(seed), np.asarray)) + cp.sum(dense)
        )
    )
    for mine, theirs in zip(problem.variables(), reference.variables(), strict=True):
        theirs.value = mine.value
    assert model_objective(compile_problem(problem)) == pytest.approx(reference.objective.value, rel=1e-9)
