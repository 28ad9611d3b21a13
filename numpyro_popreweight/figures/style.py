"""The look that all figures share."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

BEFORE, AFTER, ACCENT = "#8c8c8c", "#0072b2", "#d55e00"
AS_WRITTEN: dict[str, Any] = {"parse_math": False, "usetex": False}
"""For users' names, in which a ``$`` does not start mathematics."""


def new_figure(width: float, height: float) -> Figure:
    from matplotlib import pyplot  # Only here, because importing it chooses a backend.

    return pyplot.figure(figsize=(width, height), layout="constrained")


def finish(ax: Axes, label: str) -> Axes:
    ax.set_xlabel(label, **AS_WRITTEN)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def legend_above(ax: Axes) -> None:
    legend = ax.legend(frameon=False, fontsize="small", ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1))
    for line in legend.get_lines():  # With many events, the marks themselves are too faint for a key.
        line.set(alpha=1, markersize=4)
