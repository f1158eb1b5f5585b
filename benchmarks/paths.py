"""A path of 50 penalties: warm starts through a Parameter, against cold solves and the peers' own paths.

A peer runs at the loosest tolerance that keeps every fifth point within 1e-6 of its optimum. The time of 50
cold solves is five times that of those ten.
"""

import argparse
import copy
import gc
from functools import partial

import celer
import cvxpy as cp
import glum
import numpy as np
import skglm
from sklearn.linear_model import lasso_path

from benchmarks import race
from benchmarks.families import make
from benchmarks.peers import MANY, by_column
from benchmarks.timing import (
    QUICK,
    REPEATS,
    duration,
    print_header,
    print_row,
    settle,
    solve_cold,
    timed,
    times,
)
from cvx_sa import SA_IPM

POINTS = 50
CHECKED = range(2, POINTS, 5)


def penalties(instance):
    return instance.largest_penalty * np.geomspace(1, 1e-3, POINTS)


def at(instance, penalty):
    changed = copy.copy(instance)
    changed.penalty = penalty
    return changed


def path_peer(path):
    """`path(X, y, penalties, tol)` gives one row of coefficients a penalty."""
    return lambda instance: partial(path, by_column(instance.X), instance.y, penalties(instance))


def sklearn_lasso(X, y, alphas, tol):
    return lasso_path(X, y, alphas=alphas, tol=tol, precompute=True, copy_X=False, max_iter=MANY)[1].T


def celer_lasso(X, y, alphas, tol):
    return celer.celer_path(X, y, "lasso", alphas=alphas, tol=tol, max_iter=1000)[1].T


def celer_logistic(X, y, alphas, tol):
    return celer.celer_path(X, y, "logreg", alphas=alphas * len(y), tol=tol, max_iter=1000, use_PN=True)[1].T


def skglm_logistic(X, y, alphas, tol):
    model = skglm.SparseLogisticRegression(tol=tol, fit_intercept=False, warm_start=True, max_iter=MANY)
    return np.array([model.set_params(alpha=alpha).fit(X, y).coef_.flatten() for alpha in alphas])


def glum_logistic(X, y, alphas, tol):
    settings = {"family": "binomial", "l1_ratio": 1, "fit_intercept": False, "alpha_search": True}
    return (
        glum.GeneralizedLinearRegressor(alpha=list(alphas), gradient_tol=tol, **settings)
        .fit(X, y > 0)
        .coef_path_
    )


PATHS = {
    "lasso": {"scikit-learn Gram": sklearn_lasso, "celer": celer_lasso},
    "l1-logistic": {"glum": glum_logistic, "skglm": skglm_logistic, "celer": celer_logistic},
}


def our_path(instance):
    penalty = cp.Parameter(nonneg=True)
    problem, w = at(instance, penalty).problem()

    def solve(value):
        penalty.value = value
        problem.solve(solver=SA_IPM, warm_start=True)
        return w.value

    gc.collect()  # as before a cold solve
    settle()
    return timed(lambda: np.array([solve(value) for value in penalties(instance)]))


def quickest_path(instance):
    """A quick run is repeated, as a peer's is."""
    runs = [our_path(instance)]
    runs += [our_path(instance) for _ in range(REPEATS - 1 if runs[0][0] < QUICK else 0)]
    return min(runs, key=lambda run: run[0])


def judge(instance, best):
    """The worst error of a path at the checked points."""
    points = {k: at(instance, penalties(instance)[k]) for k in CHECKED}
    optima = {k: point.objective(best[k]) for k, point in points.items()}
    return lambda path: max(race.error(point, path[k], optima[k]) for k, point in points.items())


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", nargs="+", choices=PATHS, default=list(PATHS))
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--cap-ratio", type=float, default=3, help="a peer's cap, over our time")
    settings = parser.parse_args(arguments)
    print_header(
        "Family", "Size", "Our path", "Share of 50 cold solves", "Fastest peer", "Speed-up", "Our error"
    )
    for name in settings.families:
        peers = {peer: path_peer(path) for peer, path in PATHS[name].items()}
        peers = race.warmed(peers, make(name, rows=400, features=5))
        small, instance = make(name, rows=settings.rows // 20), make(name, rows=settings.rows)
        seconds, path = our_path(small)
        heats = race.heat(peers, small, judge(small, path), settings.cap_ratio * seconds)
        seconds, path = quickest_path(instance)
        cold = {k: solve_cold(at(instance, penalties(instance)[k]), repeats=1) for k in CHECKED}
        cold_seconds = POINTS * np.mean([run.seconds for run in cold.values()])
        error = judge(instance, {k: run.w for k, run in cold.items()})
        peer = race.final(peers, heats, instance, error, max(settings.cap_ratio * seconds, race.LEAST_CAP))[0]
        speedup = ("" if peer.verdict == "reached" else "> ") + times(peer.seconds / seconds)
        print_row(
            *(name, f"{instance.rows:,} × {instance.features}", duration(seconds)),
            *(f"{seconds / cold_seconds:.1%}", f"{peer.peer}: {peer}", speedup, f"{error(path):.0e}"),
        )


if __name__ == "__main__":
    main()
