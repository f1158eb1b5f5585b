"""Stochastic approximation: one noisy gradient a step. The published method, and its four rivals."""

from cvx_sa.algorithms.approximation.loop import solve_by_approximation

__all__ = ["solve_by_approximation"]
