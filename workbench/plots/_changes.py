"""Two graphs side by side, and configurations compared."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from workbench._errors import WorkbenchError
from workbench.graph._drawing import Box, Drawing, Mark, marks_of
from workbench.graph._model import Model
from workbench.graph._nodes import count_nodes
from workbench.measure._diff import named
from workbench.measure._record import Record
from workbench.measure._verdicts import fastest, level_with
from workbench.plots._figure import figure, panels
from workbench.plots._parts import bars, caption, check_kind, three_digits
from workbench.plots._style import BLUE, GREEN, GREY, ORANGE, PURPLE, RED, shortened, tint

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_ROWS, _MOST_BARS = 20, 40
_MARKS = {"added": ("+ ", GREEN), "removed": ("\N{MINUS SIGN} ", RED), "changed": ("~ ", BLUE)}
_PANELS: Sequence[
    tuple[tuple[str, ...], float, str, str, str | Callable[[float], str]]
] = [  # the fields of the low end, the middle and the high end; their factor; and how it is drawn
    (("q1_ms", "median_ms", "q3_ms"), 1, "Latency (ms)", BLUE, three_digits),
    (("accuracy_low", "accuracy", "accuracy_high"), 100, "Accuracy (%)", GREEN, "{:.1f}"),
    (("drift",) * 3, 100, "Drift (%)", ORANGE, "{:.2g}"),
    (("bytes",) * 3, 1e-6, "Weights (MB)", GREY, three_digits),
    (("peak_bytes",) * 3, 1e-6, "Peak (MB)", PURPLE, "{:.0f}"),
]


def graph_changes(before: Model, after: Model, start: int | None = None) -> Figure:
    """Twenty nodes of each graph in running order, with what was added, removed and changed.

    start: the first of `before` to show. By default, the one above the first change.
    """
    if start is not None and (not isinstance(start, numbers.Integral) or start < 0):
        raise WorkbenchError(f"start is the place of a node, from 0, not {start!r}.")
    old, new = (named(model)._ir.graph for model in (before, after))
    drawings = Drawing(old), Drawing(new)
    left, right = marks_of(*drawings)
    if start is None:
        added = next((at for at, mark in enumerate(right) if mark.change), len(left))
        start = max(min(next((at for at, mark in enumerate(left) if mark.change), len(left)), added) - 1, 0)
        start = max(min(start, len(left) - _ROWS), 0)
    other = max((mark.twin for mark in left[: start + 1] if mark.twin is not None), default=0)
    counts = {kind: sum(mark.change == kind for mark in (right if kind == "added" else left)) for kind in _MARKS}
    title = f"{count_nodes(old):,} nodes become {count_nodes(new):,}: " + ", ".join(
        f"{n:,} {kind}" for kind, n in counts.items()
    )
    rows = max(min(len(left) - start, _ROWS), min(len(right) - other, _ROWS), 1)
    with figure(title, f"{before._label}. In running order; an arc skips nodes.", 1.2 + 0.27 * rows) as fig:
        sides = zip(fig.subplots(1, 2), ("Before", "After"), drawings, (left, right), (start, other), strict=True)
        for axes, name, drawing, marks, first in sides:
            axes.set(title=name, xlim=(-0.02, 1.25), ylim=(first + rows - 0.5, first - 0.5))
            axes.set_axis_off()
            _draw_column(axes, drawing.boxes, marks, range(first, min(first + rows, len(marks))))
    return fig


def _draw_column(axes: Axes, boxes: Sequence[Box], marks: Sequence[Mark], shown: range) -> None:
    turn = np.linspace(0, np.pi, 24)
    for at in shown:
        box, (sign, colour) = boxes[at], _MARKS.get(marks[at].change, ("", GREY))
        axes.barh(at, 1, 0.72, color=tint(colour) if sign else "white", edgecolor=colour, lw=0.8, zorder=2)
        axes.text(0.02, at, sign + shortened(box.op_type, 20), va="center", size=8, weight="bold")
        axes.text(0.98, at, shortened(box.name, 26), va="center", ha="right", size=7)
        for source, _ in box.sources:
            x, y = 1 + min(0.04 * (at - source), 0.22) * np.sin(turn), source + (at - source) * (1 - np.cos(turn)) / 2
            axes.plot(*(([0.5, 0.5], [source, at]) if source == at - 1 else (x, y)), color=GREY, lw=0.8, zorder=1)


def configurations(record: Record) -> Figure:
    """Latency, accuracy or drift, size and peak memory, for the first 40 rows of a grid or of an explorer's pins."""
    check_kind(record, "grid")
    if not (rows := record.tables["configurations"][:_MOST_BARS]):
        raise WorkbenchError("This record has no configurations. Pin some first.")
    quantities = [panel for panel in _PANELS if any(row.get(panel[0][1]) is not None for row in rows)] or _PANELS[:1]
    if any("accuracy" in row for row in rows):
        quantities = [panel for panel in quantities if "drift" not in panel[0]]
    title = "No configuration has been timed"
    if timed := [row for row in rows if row.get("median_ms")]:
        best = fastest(timed)
        title = f"The shortest time is for '{shortened(best['label'], 50)}'{level_with(best, timed, 'label')}"
        title += f", at {three_digits(best['median_ms'])} ms"
        title += f" and {best['accuracy']:.1%} accuracy" if "accuracy" in best else ""
    legend = "Each row was timed on its own. Whiskers: quartiles, and the 95% interval. No bar: not measured"
    with figure(title, caption(record, legend), 1.7 + 0.32 * len(rows)) as fig:
        grid = panels(fig, [1] * len(quantities), sharey=True)
        for axes, (fields, factor, name, colour, form) in zip(grid, quantities, strict=True):
            spread = factor * np.array([[row.get(field) for row in rows] for field in fields], float)
            bars(axes, spread, colour, form)
            axes.set(xlabel=name, xlim=(0, 1.25 * axes.get_xlim()[1]))
        names = [
            shortened(row["label"], 30) + f" ({shortened(row['status'])})" * (row["status"] != "done") for row in rows
        ]
        grid[0].set(yticks=range(len(rows)), yticklabels=names, ylim=(len(rows) - 0.4, -0.6))
    return fig
