"""A kernel's time under each schedule."""

from __future__ import annotations

from typing import TYPE_CHECKING

from workbench._timing import speedup
from workbench.measure._record import Record
from workbench.measure._verdicts import compared, fastest
from workbench.plots._figure import figure
from workbench.plots._parts import bars, caption, check_kind, spread_of, three_digits
from workbench.plots._style import BLUE, ORANGE, shortened

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_BARS = 30


def schedules(record: Record) -> Figure:
    """The fastest 30 schedules of `wb.measure.compare_schedules`, and the one that the function had."""
    check_kind(record, "schedules")
    own, *others = record.tables["schedules"]
    others = sorted(others, key=lambda row: row["median_ms"])[:_MOST_BARS]
    best, kernel = fastest([own, *(row for row in others if row["agrees"])]), shortened(record.settings["kernel"])
    if best is own or speedup(best, own).is_open:
        title = f"None of these beats the schedule of '{kernel}' by more than the noise"
    else:
        title = f"With '{shortened(best['schedule'], 60)}', '{kernel}' runs {compared(best, own, 'its own schedule')}"
    rows = sorted([own, *others], key=lambda row: row["median_ms"])
    legend = "Timed within calls of the whole function. Bars: median. Whiskers: quartiles"
    with figure(title, caption(record, legend), 1.5 + 0.28 * len(rows)) as fig:
        axes, colours = fig.subplots(), [ORANGE if row is own else BLUE for row in rows]
        bars(axes, 1e3 * spread_of(rows, "q1_ms", "median_ms", "q3_ms"), colours, three_digits)
        names = [
            "Its own: " * (row is own) + shortened(row["schedule"], 60) + " (outputs differ)" * (not row["agrees"])
            for row in rows
        ]
        axes.set(xlabel="Time (µs)", yticks=range(len(rows)), yticklabels=names, ylim=(len(rows) - 0.4, -0.6))
    return fig
