"""The shared iteration, on rows that are pushed to it."""

from collections.abc import Mapping

import numpy as np

from cvx_sa.algorithms.approximation.answer import infeasibility, multipliers, objective
from cvx_sa.algorithms.approximation.iteration import Iteration
from cvx_sa.algorithms.approximation.sources import fold
from cvx_sa.arrays import Array
from cvx_sa.ipm.program import Status
from cvx_sa.model import Model
from cvx_sa.options import Options
from cvx_sa.report import Report, Result, TermResult
from cvx_sa.rows.columns import Batch, row_count
from cvx_sa.rows.reader import sliced


class StepLearner(Iteration):
    """For a model whose terms all read one stream."""

    STATE = (*Iteration.STATE, "seen")

    def __init__(self, model: Model, options: Options, state: Mapping[str, Array] | None = None):
        if any(term.rows is not model.terms[0].rows for term in model.terms):
            raise NotImplementedError("The named algorithms cannot mix stored rows with pushed ones.")
        if infeasibility(model):
            raise NotImplementedError("Its constraints are infeasible.")
        super().__init__(model, options)
        self._model, self.seen = model, 0
        if state is not None:
            self.restore(state)

    @property
    def x(self) -> Array:
        return self.solution(clean=True)

    def update(self, batch: Batch) -> None:
        before, terms, done = self.state(), self._model.terms, 0
        try:
            while done < row_count(batch):
                piece = sliced(batch, slice(done, done + self.rows))
                estimate = fold(terms, terms[0].rows, piece, self.query, 1 / row_count(piece))
                with np.errstate(all="ignore"):
                    self.advance(estimate)
                done += estimate.samples
        except BaseException as error:
            self.restore(before)
            if isinstance(error, FloatingPointError):
                raise ValueError(f"This batch was not learnt. {error}") from error
            raise
        self.seen += done

    def result(self) -> Result:
        x, values = self.x, self.values.mean * (1 if self.seen else np.nan)
        duals = multipliers(self._model.small, x, self.gradient.mean)
        terms = tuple(TermResult(float(value)) for value in values)
        report = Report(samples=self.seen, passes=1.0, message="Nothing bounds the gap.")
        return Result(Status.LIMIT, x, objective(self._model, x, values), duals, terms, report)
