"""An account of what SA_IPM makes of a problem."""

from collections import Counter
from typing import Any

import numpy as np

from cvx_sa.compiler import Compiled, compile_problem
from cvx_sa.ipm.program import Program
from cvx_sa.losses.piecewise_linear import Nonpositive
from cvx_sa.model import Term
from cvx_sa.rows.stored import Rows


class Explanation(str):
    """Text that a prompt or a notebook shows as it is."""

    def __repr__(self) -> str:
        return str(self)


def explain(problem: Any) -> Explanation:
    """Which terms are sampled, what is handled exactly, and why any large part cannot be sampled."""
    try:
        compiled = compile_problem(problem)
    except NotImplementedError as refusal:
        return Explanation(f"SA_IPM cannot solve this problem. {refusal}")
    sections = {
        "Sampled": _sampled(compiled) or ["nothing"],
        "Eliminated": [
            f"{s.variable.name()}, with {s.variable.size:,} entries" for s in compiled.slacks.values()
        ],
        "Exact": _exact(compiled.model.small),
        "Not sampled": list(map(str, compiled.misses)),
    }
    blocks = (
        title + ":" + "".join(f"\n  {line}" for line in lines) for title, lines in sections.items() if lines
    )
    return Explanation("\n".join(blocks))


def _sampled(compiled: Compiled) -> list[str]:
    lines = Counter(map(_describe, compiled.model.terms))
    noisy = [f"a noisy term of {_counted(len(term.shift), 'argument')}" for term in compiled.model.noisy]
    return [line if count == 1 else f"{line} ({count} such terms)" for line, count in lines.items()] + noisy


def _describe(term: Term) -> str:
    rows = _counted(term.rows.count, "row") if isinstance(term.rows, Rows) else "a stream"
    size = f"{rows}, {_counted(sum(part.width for part in term.parts), 'column')}"
    if isinstance(term.loss, Nonpositive):
        return f"a constraint on each row: {size}"
    loss = ("root of the " if term.root else "") + f"{term.loss.name} loss"
    loss += f" of {term.scores} scores" if term.scores > 1 else ""
    loss += " plus a linear part" if term.tilt != 0.0 else ""
    return f"{loss}, {'in the objective' if term.bound is None else 'bounded by an unknown'}: {size}"


def _exact(small: Program) -> list[str]:
    cones = small.cones
    counts = {
        "L1 weight": np.count_nonzero(small.l1),
        "squared unknown": np.count_nonzero(small.P.diagonal()),
        "bound": np.isfinite(small.lower).sum() + np.isfinite(small.upper).sum(),
        "equation": cones.zero,
        "linear inequality": cones.nonneg,
        "second-order cone": len(cones.soc),
        "semidefinite cone": len(cones.psd),
        "exponential cone": cones.exp,
        "power cone": len(cones.power),
    }
    return [_counted(small.size, "unknown"), *(_counted(int(n), noun) for noun, n in counts.items() if n)]


def _counted(count: int, noun: str) -> str:
    plural = noun[:-1] + "ies" if noun.endswith("y") else noun + "s"
    return f"{count:,} {noun if count == 1 else plural}"
