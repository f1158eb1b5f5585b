"""SA_IPM against the fastest specialised solver of each family.

The peers first race on a twentieth of the rows. The winner and those near it then run at full size, each at
the loosest tolerance that comes within 1e-6 of the optimum. A capped run counts as its cap, so its ratio is
a lower bound.
"""

import argparse
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from benchmarks import race
from benchmarks.datasets import PANELS, Variant
from benchmarks.families import FAMILIES, VARIANTS, applies, make
from benchmarks.peers import PEERS
from benchmarks.timing import Solved, duration, peak_bytes, print_header, print_row, solve_cold, timed, times

PLOT = Path(__file__).parents[1] / "docs" / "images" / "speed.png"
SETS = {
    "main": {"main": Variant()},
    "variants": VARIANTS,
    "middle": {"2,000 features": Variant(rows=20_000, features=2000, seed=750)},
    "hard": {
        **{name: Variant(table=name) for name in PANELS},
        "1% positives, 500 features": Variant(rows=50_000, features=500, seed=751, rare_positives=True),
    },
}
HEAT_SHARE = 20
GRACE = 0.02  # seconds on top of half the peer's time, for peers that take milliseconds


@dataclass(frozen=True)
class Line:
    family: str
    variant: str
    shape: str
    ours: Solved
    error: float
    product_seconds: float
    memory_share: float
    heats: list[race.Outcome]
    finals: list[race.Outcome]

    @property
    def ratio(self):
        return self.finals[0].seconds / self.ours.seconds

    @property
    def speedup(self):
        return ("" if self.finals[0].verdict == "reached" else "> ") + times(self.ratio)

    @property
    def meets_bar(self):
        """A separable table has no minimiser, and the right status there is `optimal_inaccurate`."""
        accurate = (self.ours.status == "optimal" or self.ours.is_endless) and self.error <= race.ACCURACY
        return accurate and self.ours.seconds <= self.finals[0].seconds / 2 + GRACE

    def cells(self):
        ours, peer = self.ours, self.finals[0]
        return (
            *(self.family, self.variant, self.shape),
            duration(ours.seconds) + ("" if ours.status == "optimal" else f" ({ours.status})"),
            *(duration(ours.build_seconds), f"{peer.peer}: {peer}", self.speedup, f"{ours.passes:.1f}"),
            times(ours.seconds / self.product_seconds),
            f"{self.memory_share:.0%}",
            f"{self.error:.0e}",
        )


HEADER = (
    *("Family", "Instance", "Size", "SA_IPM", "Building", "Fastest peer", "Speed-up", "Passes"),
    *("Time over one `X @ w`", "Extra memory over data", "Our error"),
)


def shrunk(name, variant, rows, features):
    if FAMILIES[name].kind == "words":
        return make(name, variant, rows=rows, features=rows // 2)
    return make(name, variant, rows=rows, features=features)


def judge(instance, ours):
    return partial(race.error, instance, optimum=instance.objective(ours.w))


def _heat_rows(instance):
    least = 2000 if sp.issparse(instance.X) else max(2000, 4 * instance.features)
    return max(instance.rows // HEAT_SHARE, least) // 20 * 20


def measure(name, peers, label, variant, settings):
    if settings.rows:
        instance = shrunk(name, variant, settings.rows, variant.features)
    else:
        instance = make(name, variant)
    X = instance.X
    ours = solve_cold(instance)
    data_bytes = X.data.nbytes + X.indices.nbytes if sp.issparse(X) else X.nbytes
    memory_share = peak_bytes(instance) / data_bytes
    product_seconds = min(timed(X.__matmul__, np.ones(instance.features))[0] for _ in range(3))

    cap = min(settings.cap, max(settings.cap_ratio * ours.seconds, race.LEAST_CAP))
    small = shrunk(name, variant, _heat_rows(instance), instance.features)
    heats = race.heat(peers, small, judge(small, solve_cold(small, repeats=1)), max(cap / 8, 0.1))
    finals = race.final(peers, heats, instance, judge(instance, ours), cap)

    feasible = [peer.w for peer in finals if peer.w is not None and instance.violation(peer.w) <= 1e-12]
    error = race.error(instance, ours.w, min(map(instance.objective, [ours.w, *feasible])))
    shape = f"{instance.rows:,} × {instance.features:,}"
    return Line(name, label, shape, ours, error, product_seconds, memory_share, heats, finals)


def summarise(lines, failures):
    worst = min(lines, key=lambda line: line.ratio)
    mean = np.exp(np.mean([np.log(line.ratio) for line in lines]))
    short = [f"{line.family} ({line.variant})" for line in lines if not line.meets_bar] + failures
    count = len(lines) + len(failures)
    print(f"\nGeometric mean: {times(mean)}. Worst case: {worst.speedup}, {worst.family} ({worst.variant}).")
    print(f"Optimal in half the peer's time plus 20 ms: {count - len(short)} of {count}.")
    print(f"Short of that: {', '.join(short) or 'none'}.")


def print_peers(lines):
    print()
    print_header("Family", "Peer", "On a twentieth of the rows", "At full size")
    for line in lines:
        finals = {outcome.peer: outcome for outcome in line.finals}
        for early in line.heats:
            print_row(line.family, early.peer, early, finals.get(early.peer, ""))


def plot(lines, path):
    from matplotlib.figure import Figure

    lines = sorted(lines, key=lambda line: line.ratio)
    figure = Figure(figsize=(8.5, 1.3 + 0.42 * len(lines)), layout="constrained")
    axes, places = figure.subplots(), np.arange(len(lines))
    ours, theirs = [line.ours.seconds for line in lines], [line.finals[0].seconds for line in lines]
    axes.barh(places + 0.19, ours, 0.36, color="#1b6ca8", label="SA_IPM")
    bars = axes.barh(places - 0.19, theirs, 0.36, color="#b5b5b5", label="fastest specialised solver")
    axes.bar_label(bars, [f"{line.finals[0].peer}, {line.speedup}" for line in lines], padding=3, fontsize=8)
    axes.set_yticks(places, [f"{line.family}\n{line.shape}" for line in lines], fontsize=8)
    axes.set(xscale="log", xlim=(min(ours + theirs) / 2, max(ours + theirs) * 8))
    axes.set_xlabel("seconds to come within 1e-6 of the optimum (>: the peer was stopped short of it)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)


def parse(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--set", choices=SETS, default="main")
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--variants", nargs="+", choices=VARIANTS)
    parser.add_argument("--rows", type=int, help="in place of each instance's own, for a quick look")
    parser.add_argument("--cap", type=float, default=12.0, help="seconds for one run of a peer")
    parser.add_argument("--cap-ratio", type=float, help="the cap as a multiple of our time (variants: 3)")
    parser.add_argument("--plot", type=Path, help="by default, a whole main run draws docs/images/speed.png")
    settings = parser.parse_args(arguments)
    settings.cap_ratio = settings.cap_ratio or (np.inf if settings.set == "main" else 3.0)
    if settings.set == "main" and settings.families == list(FAMILIES) and not settings.rows:
        settings.plot = settings.plot or PLOT
    return settings


def main(arguments=None):
    settings = parse(arguments)
    names = [name for name in settings.families if PEERS[name]]
    peers = {name: race.warmed(PEERS[name], shrunk(name, Variant(), 400, 5)) for name in names}
    for name in names:  # loads our own modules
        solve_cold(shrunk(name, Variant(), 4000, 5), repeats=1)
    variants = {
        label: each for label, each in SETS[settings.set].items() if label in (settings.variants or [label])
    }
    print_header(*HEADER)
    lines, failures = [], []
    for label, variant in variants.items():
        for name in names:
            if not applies(name, variant):
                continue
            try:
                lines.append(measure(name, peers[name], label, variant, settings))
                print_row(*lines[-1].cells())
            except cp.SolverError as error:
                failures.append(f"{name} ({label})")
                print_row(name, label, "", error)
    summarise(lines, failures)
    if settings.set == "main":
        print_peers(lines)
    if settings.plot:
        plot(lines, settings.plot)


if __name__ == "__main__":
    main()
