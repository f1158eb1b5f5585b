"""Finds each peer's time at the loosest tolerance that comes within 1e-6 of the optimum."""

import warnings
from dataclasses import dataclass
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.timing import QUICK, REPEATS, capped, duration

ACCURACY = 1e-6
TOLERANCES = tuple(10.0**-k for k in range(-1, 13))
FIRST = TOLERANCES.index(0.1)
LEAST_CAP = 0.6  # seconds; a peer's first run at full size can be several times its best
FINALISTS = 8  # a peer this many times slower than the best in the heat does not run at full size


@dataclass(frozen=True)
class Outcome:
    peer: str
    seconds: float
    rung: int  # in TOLERANCES
    verdict: str  # "reached", "capped", "never" or "failed"
    w: np.ndarray | None = None

    def __str__(self):
        return {
            "reached": f"{duration(self.seconds)} at tolerance {TOLERANCES[self.rung]:g}",
            "capped": f"over {duration(self.seconds)}",
            "never": f"never within 1e-6 ({duration(self.seconds)} at its tightest)",
            "failed": "fails",
        }[self.verdict]

    @property
    def rank(self):
        return ["reached", "capped", "never", "failed"].index(self.verdict), self.seconds


def error(instance, w, optimum):
    """The relative distance from the optimum, or the violation if that is larger."""
    with np.errstate(all="ignore"):
        distance = np.max([(instance.objective(w) - optimum) / abs(optimum), instance.violation(w)])
    return np.nan_to_num(distance, nan=np.inf)


def warmed(peers, tiny):
    """The peers, compiled here for every child to inherit, and run once more in each child."""

    def rehearse(name, peer):
        if not name.startswith("R "):
            peer(tiny)(1e-2)

    def prepare(name, peer, instance):
        rehearse(name, peer)
        return peer(instance)

    # OpenMP's threads would not survive a fork, so none may start here.
    with threadpool_limits(1), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name, peer in peers.items():
            rehearse(name, peer)
    return {name: partial(prepare, name, peer) for name, peer in peers.items()}


def climb(name, peer, instance, judge, cap, rung=FIRST):
    """From a first tolerance, loosen while the answer is good enough, or tighten until it is."""
    with capped(peer, instance) as attempt:
        best, missed = None, None
        while 0 <= rung < len(TOLERANCES):
            seconds, w = attempt(TOLERANCES[rung], cap)
            if w is None:
                return best or Outcome(name, cap, rung, "capped")
            distance = np.inf if isinstance(w, str) else judge(w)
            if distance <= ACCURACY:
                settled = best is not None and seconds > QUICK and seconds > 0.9 * best.seconds
                if best is None or seconds < best.seconds:
                    best = Outcome(name, seconds, rung, "reached", w)
                if missed or settled:
                    break
                rung -= 1
            elif best:
                break
            else:
                missed = Outcome(name, seconds, rung, "never" if np.isfinite(distance) else "failed")
                rung += 1
        for _ in range(REPEATS - 1 if best and best.seconds < QUICK else 0):
            seconds, w = attempt(TOLERANCES[best.rung], cap)
            if w is None:
                break
            best = Outcome(name, min(seconds, best.seconds), best.rung, "reached", best.w)
        return best or missed


def heat(peers, instance, judge, cap):
    """All peers on a small instance, best first. Each gets a few times the best time so far."""
    outcomes = []
    for name, peer in peers.items():
        outcomes.append(climb(name, peer, instance, judge, cap))
        if outcomes[-1].verdict == "reached":
            cap = min(cap, FINALISTS * outcomes[-1].seconds + 0.05)
    return sorted(
        outcomes, key=lambda outcome: outcome.rank[0] if outcome.w is None else -1 / outcome.seconds
    )


def final(peers, heats, instance, judge, cap):
    """Peers at full size, best first: those near the heat's winner, and the others until one is accurate.

    Each gets the best time so far, or enough for a quick peer's first run.
    """
    outcomes = []
    for early in heats:
        near = early.verdict == "reached" and early.seconds <= FINALISTS * heats[0].seconds
        if near or not any(outcome.verdict == "reached" for outcome in outcomes):
            # A run that is capped at too tight a tolerance would flatter us, so start one looser.
            rung = max(early.rung - 1, 0) if early.verdict in ("reached", "capped") else FIRST
            outcomes.append(climb(early.peer, peers[early.peer], instance, judge, cap, rung))
            if outcomes[-1].verdict == "reached":
                cap = min(cap, max(outcomes[-1].seconds, LEAST_CAP / 3))
    return sorted(outcomes, key=lambda outcome: outcome.rank)
