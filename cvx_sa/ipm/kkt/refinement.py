"""Iterative refinement by the conjugate residual method."""

from collections.abc import Callable

import numpy as np

from cvx_sa.arrays import Array

MAX_STEPS = 20
PATIENCE = 3

Operator = Callable[[Array], Array]


def refine(
    solve: Operator, multiply: Operator, rhs: Array, scales: Array, accuracy: float
) -> tuple[Array, float]:
    """Solve with a regularised solver, and give the error relative to each equation's scale.

    Each correction is made orthogonal to the earlier ones, which removes in a few steps the small
    eigenvalues on which plain refinement stalls.
    """
    solution = solve(rhs)
    residual = (rhs - multiply(solution)) / scales
    best, error, idle = solution, np.linalg.norm(residual), 0
    history: list[tuple[Array, Array]] = []
    while error > accuracy and idle < PATIENCE and len(history) < MAX_STEPS:
        step = solve(residual * scales)
        image = multiply(step) / scales
        for old_step, old_image in history:
            overlap = old_image @ image
            step, image = step - overlap * old_step, image - overlap * old_image
        norm = np.linalg.norm(image)
        history.append((step / norm, image / norm))
        solution = solution + (residual @ image) / norm**2 * step
        residual = (rhs - multiply(solution)) / scales
        idle += 1
        if (remaining := np.linalg.norm(residual)) < 0.9 * error:
            best, error, idle = solution, remaining, 0
    return best, float(error) if error < np.inf else np.inf
