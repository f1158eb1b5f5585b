"""What a solve found, as plain data."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cvx_sa.arrays import Array
from cvx_sa.ipm.program import Duals, Status


@dataclass(frozen=True)
class Record:
    """One iteration. The objective is that of the minimisation, on the rows that the iteration saw."""

    iteration: int
    seconds: float
    objective: float
    gap: float
    residual: float
    mu: float
    sample_size: int
    passes: float


@dataclass
class Report:
    """`problem.solver_stats.extra_stats`."""

    gap: float = np.inf  # in the objective's units; on a stream, a 95% upper confidence bound
    passes: float = 0.0
    samples: int = 0
    history: list[Record] = field(default_factory=list, repr=False)
    message: str = ""  # why the status is not plainly optimal
    #: On a stream, a 95% interval for each expectation in a constraint.
    intervals: list[tuple[float, float]] = field(default_factory=list)

    def plot(self) -> Any:
        """A Matplotlib figure of the error, the barrier parameter and the sample size by iteration."""
        from cvx_sa.plots import plot_history

        return plot_history(self.history)


@dataclass(frozen=True)
class TermResult:
    """A term's value at the returned point, and its part in the dual solution.

    The Lagrangian's derivative in row i's scores is multiplier·(weight_i·loss′(z_i) + tilt_i), with the
    subgradient in `slopes` for loss′ in the `live` rows. For a row constraint that is the row's dual.
    """

    value: float
    multiplier: float = 1.0
    live: Array | None = None
    slopes: Array | None = None
    tangent: tuple[Any, Array] | None = (
        None  # a loss and a θ, which give loss′ in the other rows of a kinked loss
    )


@dataclass(frozen=True)
class Result:
    """If infeasible, the duals and multipliers are a certificate. If unbounded, `x` is a ray."""

    status: Status
    x: Array
    objective: float
    duals: Duals  # of the model's small part
    terms: tuple[TermResult, ...]
    report: Report
    memory: Any = None  # what the algorithm wants back for a warm start
