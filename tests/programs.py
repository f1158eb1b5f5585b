"""Seeded random programs for the interior-point core, and Clarabel's answers to them."""

from dataclasses import replace

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from cvx_sa.arrays import dense
from cvx_sa.ipm.program import Cones, Hinges, Program


def program(n, **fields):
    """A program in n unknowns, with nothing in it but these fields."""
    empty = Program(
        P=sp.csr_array((n, n)),
        q=np.zeros(n),
        constant=0.0,
        l1=np.zeros(n),
        kink=np.zeros(n),
        lower=np.full(n, -np.inf),
        upper=np.full(n, np.inf),
        G=np.zeros((0, n)),
        h=np.zeros(0),
        cones=Cones(),
    )
    arrays = {key: np.array(value, dtype=float) for key, value in fields.items() if isinstance(value, list)}
    return replace(empty, **(fields | arrays))


def triangle(matrix):
    columns, rows = np.tril_indices(len(matrix))
    return matrix[rows, columns] * np.where(rows == columns, 1, np.sqrt(2))


def interior(cones, rng, dual=False):
    """A point inside the cones, or inside their duals."""
    parts = [rng.normal(size=cones.zero) * dual, rng.exponential(size=cones.nonneg)]
    for size in cones.soc:
        tail = rng.normal(size=size - 1)
        parts.append([np.linalg.norm(tail) + rng.exponential(), *tail])
    for order in cones.psd:
        root = rng.normal(size=(order, order + 1))
        parts.append(triangle(root @ root.T / order))
    for _ in range(cones.exp):
        x, y = rng.normal(), rng.uniform(0.5, 2)
        z = y * np.exp(x / y) + rng.exponential()
        parts.append([-y, -x - y, z] if dual else [x, y, z])
    for alpha in cones.power:
        bases = rng.uniform(0.2, 2, len(alpha))
        parts.append([*bases, rng.uniform(-1, 1) * np.prod(bases ** np.array(alpha))])
    return np.concatenate(parts)


def random_cones(kind, rng):
    count = int(rng.integers(1, 6))
    choices = {
        "soc": tuple(rng.integers(1, 9, count).tolist()),
        "psd": tuple(rng.integers(1, 5, count).tolist()),
        "exp": count,
        "power": tuple(tuple(rng.dirichlet(np.full(rng.integers(2, 6), 3.0))) for _ in range(count)),
    }
    chosen = {key: value for key, value in choices.items() if kind in (key, "mixed")}
    return Cones(zero=int(rng.integers(3)), nonneg=int(rng.integers(1, 12)), **chosen)


def random_program(kind, seed):
    """Feasible and bounded. The kind is a field of Cones, "mixed" or "hinges"."""
    rng = np.random.default_rng(seed)
    n, cones = int(rng.integers(3, 20)), random_cones(kind, rng)
    s, z, x = interior(cones, rng), interior(cones, rng, dual=True), rng.normal(size=n)
    G = rng.normal(size=(len(s), n)) * (rng.random((len(s), n)) < 0.7)
    root = rng.normal(size=(rng.choice([0, n // 2, 2 * n]), n))
    h, hinges = G @ x + s, []
    for role in rng.choice(["objective", "joined", "hard"], 3 * (kind in ("hinges", "mixed"))):
        rows, columns = int(rng.integers(1, 60)), rng.permutation(n)[: rng.integers(1, n + 1)]
        matrix = rng.normal(size=(rows, len(columns)))
        if role == "hard":
            hinges.append(Hinges(matrix, columns, -matrix @ x[columns] - rng.exponential(size=rows), None))
            continue
        row = cones.zero + int(rng.integers(cones.nonneg)) if role == "joined" else None
        matrix = sp.csr_array(matrix) if rng.random() < 0.3 else matrix
        hinges.append(Hinges(matrix, columns, rng.normal(size=rows), 10 ** rng.uniform(-2, 1, rows), row))
        if row is not None:
            h[row] += hinges[-1].total(x)
    return Program(
        P=root.T @ root,
        q=-G.T @ z + root.T @ rng.normal(size=len(root)),
        constant=rng.normal(),
        l1=rng.exponential(size=n) * (rng.random(n) < rng.choice([0, 0.7])),
        kink=rng.normal(size=n),
        lower=np.where(rng.random(n) < 0.3, x - rng.exponential(size=n), -np.inf),
        upper=np.where(rng.random(n) < 0.3, x + rng.exponential(size=n), np.inf),
        G=G,
        h=h,
        cones=cones,
        hinges=tuple(hinges),
    )


def rescaled(p, seed, decades, cost=1.0):
    """The same program in other units, with its value multiplied by `cost`."""
    rng = np.random.default_rng(seed)
    d = 10 ** rng.uniform(-decades, decades, p.size)
    e = np.repeat(10 ** rng.uniform(-decades, decades, len(p.cones.sizes())), p.cones.sizes())
    hinges = [
        replace(
            block,
            matrix=dense(block.matrix) * d[block.columns],
            weight=None
            if block.weight is None
            else block.weight * (cost if block.row is None else e[block.row]),
        )
        for block in p.hinges
    ]
    objective = cost * dense(p.P) * d * d[:, None], cost * p.q * d, cost * p.constant, cost * p.l1 * d
    rows = dense(p.G) * d * e[:, None], p.h * e
    return Program(*objective, p.kink / d, p.lower / d, p.upper / d, *rows, p.cones, tuple(hinges))


def clarabel_value(p):
    x = cp.Variable(p.size, bounds=[p.lower, p.upper])
    objective = (
        cp.quad_form(x, cp.psd_wrap(dense(p.P))) / 2 + p.q @ x + p.constant + p.l1 @ cp.abs(x - p.kink)
    )
    s, constraints = p.h - p.G @ x if len(p.h) else None, []
    for block in p.hinges:
        r = block.matrix @ x[block.columns] + block.offset
        if block.weight is None:
            constraints.append(r <= 0)
        elif block.row is None:
            objective += block.weight @ cp.pos(r)
        else:
            total = cp.Variable()
            constraints.append(block.weight @ cp.pos(r) <= total)
            s = s - total * np.eye(len(p.h))[block.row]
    cones, end = p.cones, 0

    def take(size):
        nonlocal end
        end += size
        return s[end - size : end]

    constraints += [take(cones.zero) == 0] if cones.zero else []
    constraints += [take(cones.nonneg) >= 0] if cones.nonneg else []
    for v in map(take, cones.soc):
        constraints.append(cp.SOC(v[0], v[1:]) if v.size > 1 else v >= 0)
    for order in cones.psd:
        matrix, (columns, rows) = cp.Variable((order, order), PSD=True), np.tril_indices(order)
        constraints.append(
            cp.multiply(matrix[rows, columns], triangle(np.ones((order, order)))) == take(len(rows))
        )
    constraints += [cp.ExpCone(take(1), take(1), take(1)) for _ in range(cones.exp)]
    for alpha in cones.power:  # as a chain of 3-D cones, on which Clarabel is more reliable
        mean = take(1)
        for k in range(1, len(alpha)):
            base, previous, mean = take(1), mean, cp.Variable(1)
            constraints.append(cp.PowCone3D(base, previous, mean, alpha[k] / sum(alpha[: k + 1])))
        constraints.append(cp.abs(take(1)) <= mean)
    return cp.Problem(cp.Minimize(objective), constraints).solve(solver=cp.CLARABEL)
