"""SA_IPM against Clarabel, both through CVXPY, and the passes that SA_IPM takes on ten times the rows.

A capped run counts as its cap. Agreement is checked on a fiftieth of the rows, where Clarabel finishes.
"""

import argparse

import cvxpy as cp

from benchmarks.families import make
from benchmarks.timing import capped, duration, print_header, print_row, solve_cold, times

NAMES = ["lasso", "l1-logistic", "svm", "quantile", "cvar"]


def clarabel(instance):
    problem, _ = instance.problem()
    return lambda solver: problem.solve(solver=solver)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--cap-ratio", type=float, default=150, help="Clarabel's cap, over our time")
    settings = parser.parse_args(arguments)
    rows = settings.rows
    header = "Family", "Size", "SA_IPM", "Clarabel", "Speed-up", f"Difference at {rows // 50:,} rows"
    print_header(*header, f"SA_IPM at {10 * rows:,} rows", "Passes there")
    for name in settings.families:
        small = make(name, rows=rows // 50)
        found = small.objective(solve_cold(small, repeats=1).w)
        with capped(clarabel, small) as attempt:
            difference = abs(found / attempt(cp.CLARABEL, None)[1] - 1)
        instance = make(name, rows=rows)
        ours = solve_cold(instance)
        with capped(clarabel, instance) as attempt:
            seconds, value = attempt(cp.CLARABEL, settings.cap_ratio * ours.seconds)
        over = "> " if value is None else ""
        large = solve_cold(make(name, rows=10 * rows), repeats=1)
        print_row(
            *(name, f"{rows:,} × {instance.features}", f"{duration(ours.seconds)}, {ours.status}"),
            *(over + duration(seconds), over + times(seconds / ours.seconds), f"{difference:.0e}"),
            *(f"{duration(large.seconds)}, {large.status}", f"{large.passes:.1f}"),
        )


if __name__ == "__main__":
    main()
