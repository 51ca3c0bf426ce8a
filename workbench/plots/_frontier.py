"""Quality against latency: what a search found, and the peers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from workbench._errors import check_choice
from workbench.measure._engines import ENGINES, OURS
from workbench.measure._record import Record
from workbench.measure._summary import quality_of, winner
from workbench.plots._figure import figure
from workbench.plots._parts import Rows, caption, check_kind, spread_of
from workbench.plots._style import ENGINE_STYLES, GREY, INK, shortened

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_BELOW = 0.12  # the original. Points that are worse stand on the lower edge
_ROLES = {
    "original": ("{}", "full"),
    "smaller": ("{}, smaller pictures", "none"),
    "our model": ("{}, our model", "none"),
}


def frontier(record: Record) -> Figure:
    """Accuracy, or without labels agreement, against latency, for the record of `wb.measure.frontier`."""
    check_kind(record, "frontier")
    points, quality = record.tables["points"], quality_of(record.tables["points"])
    chosen, top = next(row for row in points if row["role"] == "chosen"), points[0][quality]
    floor = min(top - _MOST_BELOW, chosen[f"{quality}_low"] - 0.01)
    legend = (
        f"The star is {shortened(chosen['what'], 90)}. Whiskers: quartiles, and the 90% interval. "
        "The peers' smaller pictures are shrunk at no cost in time"
    )
    with figure(winner(points), caption(record, legend), 5.6) as fig:
        axes, ours = fig.subplots(), [row for row in points if row["engine"] == OURS]
        handles = [_draw(axes, ours, quality, floor, label="Our candidates", linestyle="none")]
        for engine, role in dict.fromkeys((row["engine"], row["role"]) for row in points if row["engine"] != OURS):
            check_choice("engine", engine, ENGINES)
            check_choice("role", role, _ROLES)
            own, (label, fill) = [x for x in points if (x["engine"], x["role"]) == (engine, role)], _ROLES[role]
            handles.append(
                _draw(axes, own, quality, floor, label=label.format(ENGINES[engine]), fillstyle=fill, ls=":")
            )
        place = chosen["median_ms"], 100 * chosen[quality]
        axes.plot(*place, "*", color=ENGINE_STYLES[OURS][0], markeredgecolor=INK, markersize=17, zorder=4)
        loss = record.settings["accuracy_loss"]
        least = record.settings["agreement"] if quality == "agreement" else None if loss is None else top - loss
        if least is not None and least >= floor:
            handles.append(axes.axhline(100 * least, color=GREY, linestyle="--", label="The budget"))
        axes.set_xlim(left=0)
        axes.set(xlabel="Latency (ms)", ylabel="Top-1 accuracy (%)" if quality == "accuracy" else "Agreement (%)")
        axes.legend(handles=handles, loc="lower left", bbox_to_anchor=(0, 1), ncols=2, borderaxespad=0.2, fontsize=9)
        axes.grid(visible=True)
    return fig


def _draw(axes: Axes, rows: Rows, quality: str, floor: float, **style: Any) -> Any:
    x = spread_of(rows, "q1_ms", "median_ms", "q3_ms")
    y = 100 * spread_of(rows, f"{quality}_low", quality, f"{quality}_high")
    for ms, value in zip(x[1], y[1], strict=True):
        if value < 100 * floor:
            upright: dict[str, Any] = {"textcoords": "offset points", "size": 8, "rotation": 90, "ha": "center"}
            axes.annotate(f"\u2190{value:.0f}", (ms, 100 * floor), (0, 7), **upright)
    y, (colour, marker) = np.where(y[1] < 100 * floor, 100 * floor, y), ENGINE_STYLES[rows[0]["engine"]]
    whiskers = np.abs(y[::2] - y[1]), np.abs(x[::2] - x[1])
    return axes.errorbar(x[1], y[1], *whiskers, color=colour, marker=marker, elinewidth=0.5, **style)
