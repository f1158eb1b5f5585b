"""Random models on hard data against an independent answer: `python -m benchmarks.soak`."""

import argparse
import sys
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import cvxpy as cp

from benchmarks.random_models import WHOLE_ROWS, RandomModel, Verdict, draw_recipe, judge
from benchmarks.realistic_models import judge_realistic, realistic_model
from benchmarks.timing import print_header
from cvx_sa import SA_IPM

HANG = 60  # seconds


def trial(seed: int, with_clarabel: bool):
    recipe = draw_recipe(seed)
    model = RandomModel(recipe)
    try:
        ours = judge(model, SA_IPM, threads=1, time_limit=HANG)
    except Exception:
        ours = Verdict("crash", False, traceback.format_exc(limit=-2))
    small = with_clarabel and recipe.rows <= WHOLE_ROWS
    return recipe, ours, judge(model, cp.CLARABEL) if small else None


def realistic_trial(seed: int):
    try:
        return judge_realistic(seed, threads=1, time_limit=HANG)
    except Exception:
        return Verdict("crash", False, traceback.format_exc(limit=-2))


def table_row(name: str, verdicts: list[Verdict]) -> str:
    statuses = Counter(verdict.status for verdict in verdicts)
    faults = Counter(verdict.status for verdict in verdicts if verdict.fault)
    cells = [
        len(verdicts),
        f"{sum(verdict.solved for verdict in verdicts) / len(verdicts):.2%}",
        faults[cp.OPTIMAL] + faults["unchecked"],
        faults[cp.INFEASIBLE] + faults[cp.UNBOUNDED],
        statuses["crash"] + statuses[cp.USER_LIMIT],
        statuses["unchecked"],
    ]
    return f"| {name} | " + " | ".join(map(str, cells)) + " |"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=int, default=2000)
    parser.add_argument("--realistic", type=int, default=1000, help="models with the structure of real ones")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--without-clarabel", action="store_true", help="skip Clarabel's own row")
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.models)
    more_seeds = range(arguments.first_seed, arguments.first_seed + arguments.realistic)
    results, realistic = [], []
    with ProcessPoolExecutor(arguments.processes) as pool:
        for recipe, ours, theirs in pool.map(trial, seeds, [not arguments.without_clarabel] * len(seeds)):
            results.append((ours, theirs))
            if not ours.solved:
                print(recipe, ours.status, ours.fault, file=sys.stderr, flush=True)
        for seed, ours in zip(more_seeds, pool.map(realistic_trial, more_seeds), strict=True):
            realistic.append(ours)
            if not ours.solved:
                print(realistic_model(seed)[2], ours.status, ours.fault, file=sys.stderr, flush=True)
    wrong = "Wrong optimal or gap", "Wrong infeasible or unbounded"
    print_header("Solver", "Models", "Solved", *wrong, "Crash or time limit", "No reference")
    for name, verdicts in (
        ("SA_IPM", [ours for ours, _ in results]),
        ("SA_IPM, realistic structure", realistic),
    ):
        if verdicts:
            print(table_row(name, verdicts))
    if small := [pair for pair in results if pair[1] is not None]:
        print(table_row(f"SA_IPM, up to {WHOLE_ROWS:,} rows", [ours for ours, _ in small]))
        print(table_row(f"Clarabel, up to {WHOLE_ROWS:,} rows", [theirs for _, theirs in small]))
    return any(ours.fault for ours, _ in results) or any(ours.fault for ours in realistic)


if __name__ == "__main__":
    sys.exit(main())
