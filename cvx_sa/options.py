"""The options of a solve, checked once."""

import difflib
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any

from cvx_sa.report import Record

ALGORITHMS = (
    "auto",
    "robbins-monro",
    "projected-gradient",
    "subgradient",
    "smoothed",
    "augmented-lagrangian",
)
STORED_TOL = 1e-8
STREAM_TOL = 1e-3


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass(frozen=True)
class Options:
    tol: float | None = None  # None: STORED_TOL or STREAM_TOL
    seed: int = 0
    time_limit: float | None = None
    max_passes: float | None = None
    max_samples: float | None = None
    algorithm: str = "auto"
    batch_size: int | None = None
    step: Callable[[int], float] | None = None
    threads: int = field(default_factory=_usable_cores)
    callback: Callable[[Record], Any] | None = None
    verbose: bool = False

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "Options":
        names = [option.name for option in fields(cls)]
        for name in given:
            if name not in names:
                raise ValueError(f"SA_IPM has no option {name!r}. The nearest is {_nearest(name, names)!r}.")
        return cls(**{name: value for name, value in given.items() if value is not None})

    def __post_init__(self) -> None:
        if self.algorithm not in ALGORITHMS:
            nearest = _nearest(str(self.algorithm), list(ALGORITHMS))
            raise ValueError(f"SA_IPM has no algorithm {self.algorithm!r}. The nearest is {nearest!r}.")
        for name in ("tol", "time_limit", "max_passes", "max_samples"):
            self._require(name, "a number, at least 0", lambda v: isinstance(v, Real) and float(v) >= 0)
        for name in ("batch_size", "threads"):
            self._require(name, "a positive integer", lambda v: isinstance(v, Integral) and int(v) > 0)
        self._require("seed", "an integer, at least 0", lambda v: isinstance(v, Integral) and int(v) >= 0)
        for name in ("step", "callback"):
            self._require(name, "a function", callable)

    def _require(self, name: str, wanted: str, holds: Callable[[Any], bool]) -> None:
        value = getattr(self, name)
        if value is not None and not holds(value):
            raise ValueError(f"The option {name} must be {wanted}, not {value!r}.")


def _nearest(word: str, valid: list[str]) -> str:
    return difflib.get_close_matches(word, valid, n=1, cutoff=0)[0]
