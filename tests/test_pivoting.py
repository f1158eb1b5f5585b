"""Steps with hinges that are solved from kink to kink, against Clarabel and closed forms."""

from dataclasses import replace

import numpy as np
import pytest
from programs import clarabel_value, program, rescaled

from cvx_sa.ipm.pivoting import solve_by_pivots
from cvx_sa.ipm.program import Cones, Hinges, Status


def random_step(seed):
    """Feasible at 0, with some bounds and rows that hold there. Every third has ties and equal columns."""
    rng = np.random.default_rng(seed)
    n, m, zero, nonneg = rng.integers([2, 60, 0, 0], [16, 300, 2, 6])
    matrix, offset = rng.normal(size=(m, n)), rng.normal(size=m)
    if seed % 3 == 0:
        matrix, offset = np.round(matrix), np.round(offset)
        matrix[:, 0] = matrix[:, 1]
    weight, root = rng.exponential(size=m), rng.normal(size=(rng.choice([0, 1, 2 * n]), n))
    hinges = [Hinges(matrix, np.arange(n), offset, weight)]
    if seed % 2:
        hinges.append(Hinges(rng.normal(size=(30, 2)), rng.permutation(n)[:2], -rng.random(30), None))

    def slacks(count):
        return rng.exponential(size=count) * (rng.random(count) < 0.7)

    return program(
        n,
        P=root.T @ root * 10 ** rng.uniform(-4, 2),
        q=-(weight * rng.uniform(0, 1, m)) @ matrix,
        l1=rng.exponential(10, n) * (rng.random(n) < 0.3),
        kink=slacks(n) / 10,
        lower=np.where(rng.random(n) < 0.3, -slacks(n), -np.inf),
        upper=np.where(rng.random(n) < 0.3, slacks(n), np.inf),
        G=rng.normal(size=(zero + nonneg, n)),
        h=np.concatenate([np.zeros(zero), slacks(nonneg)]),
        cones=Cones(int(zero), int(nonneg)),
        hinges=tuple(hinges),
        origin=np.ones(n),
    )


def stationarity(p, found):
    """By how much the multipliers miss the l1 terms' subgradients."""
    duals = found.duals
    gradient = p.P @ found.x + p.q + duals.z @ p.G - duals.lower + duals.upper
    for hinges, slopes in zip(p.hinges, duals.hinges, strict=True):
        gradient[hinges.columns] += slopes @ hinges.matrix
    gradient += p.l1 * np.sign(found.x - p.kink)
    return np.max(np.abs(gradient) - p.l1 * (found.x == p.kink))


@pytest.mark.parametrize("seed", range(30))
def test_agrees_with_clarabel_in_any_units(seed):
    p = random_step(seed)
    found, value = solve_by_pivots(p, 1e-9, None), clarabel_value(p)
    assert found.status is Status.OPTIMAL
    assert found.dual_objective <= found.objective == pytest.approx(value, rel=1e-7)
    assert p.violation(found.x) <= 1e-13 and stationarity(p, found) <= 1e-9
    other = replace(rescaled(p, seed, 4, cost=1e-9), origin=np.full(p.size, 1e-4))
    assert solve_by_pivots(other, 1e-9, None).objective == pytest.approx(1e-9 * found.objective, rel=1e-9)


def median_step(values, slope=0.5):
    hinges = Hinges(np.ones((len(values), 1)), np.arange(1), -values, np.ones(len(values)))
    return program(1, q=[-slope * len(values)], hinges=(hinges,), origin=np.zeros(1))


def test_one_pivot_passes_many_kinks():
    values = np.random.default_rng(0).normal(5, 1, 1001)
    found = solve_by_pivots(median_step(values), 1e-9, None)
    assert (found.x[0], found.iterations) == (pytest.approx(np.median(values), rel=1e-15), 1)


def test_a_step_from_the_last_answer_takes_no_pivot():
    hinges = random_step(1).hinges[0]
    p = program(
        len(hinges.columns), q=-hinges.weight @ hinges.matrix / 2, hinges=(hinges,), origin=hinges.columns
    )
    moved = replace(hinges, offset=hinges.residuals(solve_by_pivots(p, 1e-9, None).x))
    assert solve_by_pivots(replace(p, hinges=(moved,)), 1e-9, 1e-9).iterations == 0


def test_a_ray_falls_by_one_and_a_level_direction_is_none():
    values = np.arange(10.0)
    found = solve_by_pivots(median_step(values, slope=1.5), 1e-9, None)
    assert (found.status, found.x[0]) == (Status.UNBOUNDED, pytest.approx(1 / 5))
    assert solve_by_pivots(median_step(values, slope=1.0), 1e-9, None).objective == pytest.approx(-45)


def test_leaves_an_infeasible_start_to_the_interior():
    assert solve_by_pivots(replace(median_step(np.arange(9.0)), lower=np.ones(1)), 1e-9, None) is None
