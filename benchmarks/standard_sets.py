"""The Netlib and Maros-Meszaros problems, against their published values and Clarabel's time.

CVX_SA_DATA names a folder with `netlib/` and `maros_meszaros/`, each holding MAT files and `optimal.csv`.
"""

import csv
import os
import warnings
from pathlib import Path

import cvxpy as cp
import numpy as np
import scipy.io
import scipy.sparse as sp

from benchmarks.timing import duration, print_header, print_row, timed, times
from cvx_sa import SA_IPM

SETS = "netlib", "maros_meszaros"
INFINITY = 1e19  # as the Maros-Meszaros files write it


def published(collection):
    """Each problem's file and optimal value, which is infinite if it is infeasible."""
    folder = Path(os.environ["CVX_SA_DATA"], collection)
    files = {path.stem: path for path in folder.rglob("*.mat")}
    with open(folder / "optimal.csv") as table:
        return {
            row["name"]: (files[row["name"]], float(row["optimal"] or "inf")) for row in csv.DictReader(table)
        }


def between(lower, A, x, upper):
    A, equal = sp.csr_array(A, dtype=float), lower == upper
    below, above = ~equal & (upper < INFINITY), ~equal & (lower > -INFINITY)
    constraints = [A[equal] @ x == upper[equal]] if equal.any() else []
    constraints += [A[below] @ x <= upper[below]] if below.any() else []
    return constraints + ([A[above] @ x >= lower[above]] if above.any() else [])


def load(path):
    data = scipy.io.loadmat(path)

    def vector(name):
        return data[name].ravel().astype(float)

    if "P" in data:
        x, P = cp.Variable(len(vector("q"))), sp.csc_array(data["P"], dtype=float)
        objective = cp.quad_form(x, cp.psd_wrap(P)) / 2 + vector("q") @ x + vector("r")[0]
        return cp.Problem(cp.Minimize(objective), between(vector("l"), data["A"], x, vector("u")))
    x = cp.Variable(len(vector("c")))
    A = sp.vstack([data["A_eq"], data["A_ub"], sp.eye_array(x.size)])
    lower = np.concatenate([vector("b_eq"), np.full(len(vector("b_ub")), -np.inf), vector("lb")])
    upper = np.concatenate([vector("b_eq"), vector("b_ub"), vector("ub")])
    return cp.Problem(cp.Minimize(vector("c") @ x), between(lower, A, x, upper))


def attempt(path, value, solver):
    """The seconds that a cold solve takes, its status, and whether its answer is the published one."""
    problem = load(path)
    try:
        seconds, found = timed(problem.solve, solver=solver)
    except cp.SolverError:
        return 0.0, "error", False
    if value == np.inf:
        return seconds, problem.status, problem.status == cp.INFEASIBLE
    return (
        seconds,
        problem.status,
        problem.status == cp.OPTIMAL and abs(found - value) <= 1e-6 * max(1, abs(value)),
    )


def main():
    warnings.simplefilter("ignore")
    problems = published(SETS[0]) | published(SETS[1])
    solvers = SA_IPM, cp.CLARABEL
    results = {
        solver: {name: attempt(*case, solver) for name, case in problems.items()} for solver in solvers
    }
    totals = {solver: sum(seconds for seconds, _, _ in runs.values()) for solver, runs in results.items()}
    print_header("Solver", f"Right, of {len(problems)}", "Time", "Against Clarabel", "Missed")
    for solver, runs in results.items():
        missed = [f"{name} ({status})" for name, (_, status, right) in runs.items() if not right]
        ratio = times(totals[solver] / totals[cp.CLARABEL])
        print_row(solver, len(runs) - len(missed), duration(totals[solver]), ratio, ", ".join(missed))


if __name__ == "__main__":
    main()
