"""Every spelling at 300,000 rows and 10 features: `python -m benchmarks.spellings [names]`."""

import sys
import warnings

import cvxpy as cp

from benchmarks.spelled import SPELLINGS, Table, build
from benchmarks.timing import duration, print_header, print_row, timed
from cvx_sa import SA_IPM

ROWS, LOOP_ROWS, FEATURES, TIME_LIMIT = 300_000, 3_000, 10, 5


def main(names):
    warnings.simplefilter("ignore")
    print_header("Spelling", "Rows", "Solve", "Passes", "Status")
    tables = {rows: Table(rows, FEATURES) for rows in (ROWS, LOOP_ROWS)}
    for name in names:
        table = tables[LOOP_ROWS if name.startswith("loop") else ROWS]
        problem = build(name, table)
        try:
            seconds, _ = timed(problem.solve, solver=SA_IPM, warm_start=False, time_limit=TIME_LIMIT)
        except cp.SolverError:
            print_row(name, f"{table.n:,}", "", "", "failed")
        else:
            passes = problem.solver_stats.extra_stats.passes
            print_row(name, f"{table.n:,}", duration(seconds), f"{passes:.1f}", problem.status)


if __name__ == "__main__":
    main(sys.argv[1:] or SPELLINGS)
