"""The interior-point loop: follow the central path to an optimum, a certificate or a stall."""

from collections.abc import Callable

import numpy as np

from cvx_sa.arrays import Array
from cvx_sa.ipm.cleaning import binding, guess_places, snap
from cvx_sa.ipm.deadline import is_overdue
from cvx_sa.ipm.embedding import advance, start, towards_feasibility
from cvx_sa.ipm.form import Form
from cvx_sa.ipm.kkt.base import KKT
from cvx_sa.ipm.point import Point, norm
from cvx_sa.ipm.program import Solution, Status
from cvx_sa.ipm.stopping import Judge

Watch = Callable[[float, float, float, float], bool | None]

MAX_ITERATIONS = 300
PATIENCE = 8  # iterations without progress
FINISHING_STEPS = 4
CERTAIN, CONVINCING = 1e-13, 1e-10  # a certificate that ends the solve, and one that explains a stall
ROUNDED = 1e-13  # of the terms of an equation
USABLE = 1e-4  # the largest relative error of an inaccurate answer


class Path:
    def __init__(self, form: Form, kkt: KKT, tol: float, gap: float | None) -> None:
        self.form, self.kkt, self.tol, self.judge = form, kkt, tol, Judge(form, tol, gap)
        self.point = self.previous = start(form)
        if not np.isfinite(self.point.rx.sum() + self.point.rz.sum()):
            raise ValueError("the program has NaN or infinite data")
        self.iterations = self.idle = 0
        self.quality = self.judge.quality(self.point)
        self.best = self.point, self.previous, self.quality
        self.least_mu, self.longest = self.point.mu, 0.0
        self.certificates = dict.fromkeys([Status.INFEASIBLE, Status.UNBOUNDED], (np.inf, self.point))

    def follow(self, watch: Watch | None) -> Solution:
        while True:
            quality = self.quality
            is_stopped = watch and watch(
                quality.objective, quality.gap, quality.residual, self._mu(self.point)
            )
            if is_stopped or is_overdue():
                return self._conclude(Status.LIMIT, CERTAIN)
            certain = any(error <= CERTAIN for error, _ in self.certificates.values())
            if quality.error <= 1 or quality.exhausted or certain or not self._step():
                return self._conclude(Status.INACCURATE, CONVINCING)

    def _step(self) -> bool:
        """Move on, unless the iteration has stalled."""
        if self.idle >= PATIENCE or self.iterations >= MAX_ITERATIONS:
            return False
        old = self.point
        try:
            new, shrink = advance(self.kkt, old)
        except np.linalg.LinAlgError:
            return False
        if not (0 < new.mu < np.inf and np.isfinite(new.rx).all()):
            return False
        # Refinement doubles the cost of a solve, so it starts when rounding first shows in a residual.
        for before, after, size in (old.rx, new.rx, new.z_size), (old.rz, new.rz, new.x_size):
            most = max(0.1 * norm(after), 1e-4 * self.tol * min(size, 1) * new.tau)
            if not self.kkt.careful and norm(stray := after - shrink * before) > most:
                # An equation of huge terms, as an outlier has, is off by their rounding in any case.
                # A certificate cannot afford even that.
                scales = new.column_scales if after is new.rx else new.row_scales
                self.kkt.careful = bool(
                    np.any(np.abs(stray) > most + ROUNDED * scales * (new.tau > new.kappa))
                )
        self.previous, self.point, self.quality = old, new, self.judge.quality(new)
        self.iterations += 1
        self._record(new, 1 - shrink)
        return True

    def _record(self, point: Point, length: float) -> None:
        progress = 1e-16 < point.mu < 0.9 * self.least_mu or self.quality.error < 0.9 * self.best[2].error
        if progress:
            self.least_mu = min(self.least_mu, point.mu)
        # From a start that is far off centre, the steps are tiny at first but grow steadily.
        progress |= length > 1.5 * self.longest
        self.longest = max(self.longest, length)
        if self.quality.rank < self.best[2].rank:
            self.best = point, self.previous, self.quality
        errors = self.judge.infeasibility(point), self.judge.unboundedness(point)
        for status, error in zip(self.certificates, errors, strict=True):
            progress |= error < 0.5 * self.certificates[status][0]
            if error < self.certificates[status][0]:
                self.certificates[status] = error, point
        self.idle = 0 if progress else self.idle + 1

    def _mu(self, point: Point) -> float:
        return point.mu / point.tau**2 * self.form.cost

    def _conclude(self, status: Status, convincing: float) -> Solution:
        quality = self.best[2]
        if quality.error <= 1:
            return self._finish(
                FINISHING_STEPS if status is not Status.LIMIT and self.judge.gap is None else 0
            )
        feasible = quality.residual <= max(USABLE, self.tol)
        near = quality.gap <= USABLE * max(abs(quality.objective), self.form.cost)
        # A certificate reaches only as far as the reciprocal of its error, and the optimum may lie there.
        sizes = self.best[0].x_size, self.best[0].z_size
        for (kind, (error, point)), size in zip(self.certificates.items(), sizes, strict=True):
            if error <= convincing and not (feasible and near and error * size > 0.01):
                return self._certificate(kind, point)
        usable = feasible and (near or self.judge.gap is not None)
        return self._answer(status if usable or status is Status.LIMIT else Status.FAILED, None)

    def _finish(self, steps: int) -> Solution:
        """Go a little further if that may give exact zeros, or errors that owe nothing to their floors."""
        while True:
            point, earlier, quality = self.best
            x = snap(
                point, guess_places(point, binding(point, earlier)), quality, self.tol, self.judge.gap is None
            )
            is_close = quality.gap <= self.tol * abs(quality.objective)
            done = not steps or (x is not None and is_close and self.form.program.violation(x) <= self.tol)
            if done or is_overdue() or not self._step():
                return self._answer(Status.OPTIMAL, x)
            steps -= 1

    def mend(self) -> Solution | None:
        """The optimum, with smaller residuals at the same gap. None if that fails."""
        point, earlier, _ = self.best
        try:
            new = towards_feasibility(self.kkt, point)
        except np.linalg.LinAlgError:
            return None
        has_gained = norm(new.rx) < 0.9 * norm(point.rx) or norm(new.rz) < 0.9 * norm(point.rz)
        if not (has_gained and (quality := self.judge.quality(new)).error <= 1):
            return None
        self.point, self.best = new, (new, earlier, quality)
        self.iterations += 1
        return self._finish(0)

    def _answer(self, status: Status, x: Array | None) -> Solution:
        form, program, (point, earlier, quality) = self.form, self.form.program, self.best
        if x is None:
            x = np.clip(form.primal(point.x / point.tau), program.lower, program.upper)
        values = program.objective(x), float(quality.dual_objective), float(self._mu(point))
        places = guess_places(point, binding(point, earlier))
        return Solution(status, x, form.duals(point.z / point.tau), *values, self.iterations, places)

    def _certificate(self, status: Status, point: Point) -> Solution:
        """Scaled so that the dual objective rises, or the objective falls, by 1 along it."""
        form = self.form
        if status is Status.INFEASIBLE:
            duals = form.duals(point.z / (-point.bz * form.cost))
            return Solution(status, np.zeros(form.n), duals, np.inf, np.inf, 0.0, self.iterations)
        ray = form.primal(point.x / (-point.qx * form.cost))
        return Solution(status, ray, form.duals(0 * point.z), -np.inf, -np.inf, 0.0, self.iterations)

    def binding_multipliers(self) -> Array:
        """The best z of the program, with zeros in the inequalities that do not bind."""
        point, earlier, _ = self.best
        keep = binding(point, earlier)
        keep[: self.form.cones.zero] = True
        return self.form.duals(point.z * keep / point.tau).z
