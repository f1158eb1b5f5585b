"""Small problems, where overhead rules: SA_IPM against Clarabel, both through CVXPY, and the import."""

import argparse
import compileall
import subprocess
import sys
from pathlib import Path

import cvxpy as cp

import cvx_sa
from benchmarks.families import FAMILIES, make
from benchmarks.timing import duration, print_header, print_row, solve_cold, times

IMPORT = "import time, cvxpy; t = time.perf_counter(); import cvx_sa; print(time.perf_counter() - t)"


def main(arguments=None):
    names = [name for name, family in FAMILIES.items() if family.kind != "words"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", nargs="+", choices=names, default=names)
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("--features", type=int, default=20)
    settings = parser.parse_args(arguments)
    print_header(f"{settings.rows:,} × {settings.features}", "SA_IPM", "Clarabel", "Speed-up", "Difference")
    for name in settings.families:
        instance = make(name, rows=settings.rows, features=settings.features)
        ours, exact = solve_cold(instance, repeats=7), solve_cold(instance, cp.CLARABEL, repeats=7)
        difference = abs(instance.objective(ours.w) / instance.objective(exact.w) - 1)
        seconds = duration(ours.seconds), duration(exact.seconds)
        print_row(name, *seconds, times(exact.seconds / ours.seconds), f"{difference:.0e}")
    compileall.compile_dir(Path(cvx_sa.__file__).parent, quiet=1)  # as an installation does
    added = min(float(subprocess.check_output([sys.executable, "-c", IMPORT])) for _ in range(3))
    print(f"\n`import cvx_sa` adds {duration(added)} to `import cvxpy`.")


if __name__ == "__main__":
    main()
