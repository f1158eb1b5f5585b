"""The outer loops, and the choice among them."""

from cvx_sa.model import Model
from cvx_sa.options import Options
from cvx_sa.report import Result


def solve(model: Model, options: Options, previous: Result | None = None) -> Result:
    """`previous` is the last result for a model with the same unknowns, to start from."""
    if options.algorithm != "auto" or model.noisy:
        from cvx_sa.algorithms.approximation import solve_by_approximation

        return solve_by_approximation(model, options)
    if not model.is_stored:
        from cvx_sa.algorithms.streaming.loop import solve_stream

        return solve_stream(model, options)
    from cvx_sa.algorithms.stored.solver import solve_stored
    from cvx_sa.algorithms.wide import is_wide, solve_wide

    return (solve_wide if is_wide(model) else solve_stored)(model, options, previous)
