"""What one solve leaves for the next on the same rows."""

from dataclasses import dataclass, replace

import numpy as np

from cvx_sa.algorithms.step.subproblem import Step
from cvx_sa.algorithms.stored.centre import Centre
from cvx_sa.algorithms.stored.estimator import Estimator
from cvx_sa.algorithms.stored.tracker import Tracker
from cvx_sa.arrays import Array
from cvx_sa.model import Model


@dataclass(frozen=True)
class Memory:
    trackers: list[Tracker]
    centre: Centre
    step: Step | None

    def fits(self, model: Model) -> bool:
        return len(self.trackers) == len(model.terms) and all(
            old.original.rows is new.rows and old.original.loss == new.loss and old.width == len(new.shift)
            for old, new in zip(self.trackers, model.terms, strict=True)
        )

    def resume(self, estimator: Estimator, x: Array) -> Centre:
        """Goes straight to all rows. If only the small part has changed, even the last fold still holds."""
        model = estimator.model
        pairs = list(zip(self.trackers, model.terms, strict=True))
        estimator.trackers = [old.carried_over(new) for old, new in pairs]
        unchanged = all(old.original is new for old, new in pairs) and np.array_equal(x, self.centre.x)
        if unchanged and all(tracker.exact_metric for tracker in estimator.trackers if tracker.quadratic):
            return replace(self.centre, small=model.small, live=dict(self.centre.live))
        return estimator.restart(x)
