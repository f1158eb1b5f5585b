"""The figures of a solve and of a comparison."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from cvx_sa.arrays import Array
from cvx_sa.report import Record

try:
    import matplotlib.pyplot as plt
    from matplotlib.ticker import MaxNLocator
except ModuleNotFoundError as error:
    raise ModuleNotFoundError('Plots need Matplotlib: pip install "cvx_sa[plot]"') from error

if TYPE_CHECKING:
    from cvx_sa.compare import Comparison, Row

FEW_POINTS = 60  # a longer curve has smaller dots
MARKERS = "osD^vP"


def plot_history(history: Sequence[Record]) -> Any:
    """The error, the barrier parameter and the sample size by iteration. An empty panel is left out."""

    def each(name: str) -> Array:
        return np.array([getattr(record, name) for record in history], dtype=float)

    objective = each("objective")
    errors = {"gap": each("gap"), "distance from the last objective": np.abs(objective - objective[-1:])}
    others = {"barrier parameter": each("mu"), "sample size": each("sample_size")}
    panels = {"error": errors} | {name: {name: v} for name, v in others.items() if _positive(v).any()}
    figure = plt.figure(figsize=(6.4, 2 + 1.6 * len(panels)), layout="constrained")
    heights = [1.6] + [1] * (len(panels) - 1)
    column = figure.subplots(len(panels), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    dot = 4 if len(history) <= FEW_POINTS else 1.5
    for axes, (title, curves) in zip(column, panels.items(), strict=True):
        for label, values in curves.items():
            shown = np.where(_positive(values), values, np.nan)
            axes.plot(each("iteration"), shown, marker="o", markersize=dot, label=label)
        is_shown = any(_positive(values).any() for values in curves.values())
        axes.set(ylabel=title, yscale="log" if is_shown else "linear")
        axes.grid(alpha=0.3)
    column[0].legend(frameon=False)
    column[-1].set_xlabel("iteration")
    column[-1].xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    figure.align_ylabels()
    return figure


def plot_comparison(comparison: "Comparison") -> Any:
    """Error against time: a curve for a solver with a history, and a mark where each one ended."""
    figure, axes = plt.subplots(figsize=(7, 4.2 + 0.2 * len(comparison.rows)), layout="constrained")
    curves = [_curve(row, comparison) for row in comparison.rows]
    errors = np.concatenate([errors for _, errors in curves])
    sizes = errors[_positive(errors)]
    # A logarithmic axis has no zero, so the best lies on a line of its own below the others.
    floor = 10 ** (np.floor(np.log10(min(sizes, default=1e-8))) - 1)
    for index, (row, (seconds, errors)) in enumerate(zip(comparison.rows, curves, strict=True)):
        if np.isfinite(row.distance):
            marker = MARKERS[index % len(MARKERS)]
            axes.plot(seconds, np.maximum(errors, floor), color=f"C{index}", marker=marker, markevery=[-1])
        elif row.status == "error":  # its time would only stretch the axis
            axes.plot([], [], color=f"C{index}", marker="x", linestyle="")
        else:
            axes.axvline(row.seconds, color=f"C{index}", linestyle="--")
    labels = [row.solver + ("" if row.status == "optimal" else f": {row.status}") for row in comparison.rows]
    for text in figure.legend(list(axes.lines), labels, loc="outside lower center", frameon=False).texts:
        text.set_parse_math(False)
    axes.axhline(floor, color="gray", linewidth=0.8, zorder=0)
    axes.text(0.01, floor / 1.2, "the best", color="gray", va="top", transform=axes.get_yaxis_transform())
    axes.set_ylim(floor / 10, 3 * max(sizes, default=100 * floor))
    axes.set(xscale="log", yscale="log", xlabel="seconds", ylabel="distance from the best objective")
    axes.grid(alpha=0.3)
    return figure


def _curve(row: "Row", comparison: "Comparison") -> tuple[Array, Array]:
    """The solver's own objective at each iteration, then the recomputed one at the end."""
    history = row.report.history[:-1] if row.report else []
    # The history's clock starts once the model is compiled.
    late = max(row.seconds - row.report.history[-1].seconds, 0) if row.report and history else 0
    seconds = [late + record.seconds for record in history]
    errors = [abs(comparison.sense * record.objective - comparison.best) for record in history]
    return np.array([*seconds, row.seconds]), np.array([*errors, row.distance])


def _positive(values: Array) -> Array:
    return np.isfinite(values) & (values > 0)
