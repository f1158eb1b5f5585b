"""What one solve leaves for the next on the same rows."""

from dataclasses import dataclass, replace

import numpy as np

from cvx_sa.algorithms.step.subproblem import Step
from cvx_sa.algorithms.stored.centre import Centre
from cvx_sa.algorithms.stored.estimator import Estimator
from cvx_sa.algorithms.stored.fold import Summary
from cvx_sa.algorithms.stored.guide import Guide
from cvx_sa.algorithms.stored.tracker import Tracker
from cvx_sa.arrays import Array
from cvx_sa.model import Model


@dataclass(frozen=True)
class Memory:
    trackers: list[Tracker]
    centre: Centre
    step: Step | None
    guide: Guide | None
    scale: float  # the objective's magnitude at the cold start

    def fits(self, model: Model) -> bool:
        return len(self.trackers) == len(model.terms) and all(
            old.original.rows is new.rows and old.original.loss == new.loss and old.width == len(new.shift)
            for old, new in zip(self.trackers, model.terms, strict=True)
        )

    def factors(self, model: Model) -> list[float]:
        """By which each term has grown since; 0 where it has changed in any other way."""
        return [new.multiple_of(old.original) for old, new in zip(self.trackers, model.terms, strict=True)]

    def resume(self, estimator: Estimator, factors: list[float], x: Array, tol: float) -> Centre:
        """Goes straight to all rows. If the terms have changed only by factors, the last fold still holds."""
        model, last = estimator.model, self.centre
        trackers = estimator.trackers = list(map(Tracker.carried_over, self.trackers, model.terms, factors))
        has_hessians = all(tracker.exact_metric for tracker in trackers if tracker.quadratic)
        if not (all(factors) and has_hessians and np.array_equal(x, last.x)):
            return estimator.restart(x)
        requests = [replace(old, term=new.term) for old, new in zip(last.requests, trackers, strict=True)]
        live = {k: rows for k, rows in last.live.items() if factors[k] == 1}
        centre = Centre(model.small, x, requests, list(map(Summary.scaled, last.summaries, factors)), live)
        if self.guide is not None and self.guide.suits(estimator):
            return self.guide.lead(estimator, centre, tol)
        return centre
