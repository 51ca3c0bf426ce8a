"""Quality against latency: of several models, or of what a search found, beside the peers."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from workbench._errors import check_choice
from workbench.measure._engines import ENGINES, OURS
from workbench.measure._record import Record
from workbench.measure._summary import quality_of, winner
from workbench.measure._verdicts import compared, fastest, level_with
from workbench.plots._figure import figure, legend_above
from workbench.plots._labels import label_points
from workbench.plots._parts import Rows, caption, check_kind, scored_peers, spread_of
from workbench.plots._style import BLUE, ENGINE_STYLES, GREEN, GREY, INK, ORANGE, PALE, RED, SKY, shortened

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_NEAR = 0.1  # Points within this of the best have the upper part of the axis to themselves
_OUR_SERIES = ((INK, "o"), (ORANGE, "^"), (GREEN, "v"), (SKY, ">"), (GREY, "<"))  # no peer's colour
_ROLES = {
    "original": ("{}", "full"),
    "smaller": ("{}, smaller images", "none"),
    "our model": ("{}, our model", "none"),
}


def tradeoff(record: Record) -> Figure:
    """Accuracy against measured latency, with a line for each name of `wb.measure.compare_models`."""
    check_kind(record, "tradeoff")
    rows, peers = record.tables["models"], scored_peers(record)
    good = [row for row in rows if row["accuracy"] >= rows[0]["accuracy"] - 0.01 - 1e-9]
    best, rival = fastest(good), fastest(peers or record.tables["engines"][:1])
    name = "the fastest rival, " * (len(peers) > 1) + ENGINES.get(rival["engine"], "the peer")
    is_alone = sum(row["series"] == best["series"] for row in rows) == 1
    which = "" if is_alone else f" at {best['zeros']:.0%} zeros"
    title = (
        f"Within a point of the original accuracy, our fastest is '{shortened(best['series'])}'{which}"
        f"{level_with(best, good, 'series')}. It runs {compared(best, rival, name)}"
    )
    labels = "Zeros are counted among all the weights. " * any(map(_zeros, rows))
    legend = f"{labels}Whiskers: quartiles of the time, and the 95% interval of the accuracy"
    with figure(title, caption(record, legend), 5.2) as fig:
        panels, handles = _panels(fig, [*rows, *peers], "accuracy"), list[Any]()
        styles = itertools.cycle(_OUR_SERIES)
        for name in dict.fromkeys(row["series"] for row in rows):
            style = (BLUE, "*") if name == best["series"] and is_alone else next(styles)
            own = sorted((row for row in rows if row["series"] == name), key=lambda row: row["zeros"])
            label = "Ours: " * bool(peers) + shortened(name, 32)
            label += "" if all(row["agrees"] for row in own) else " (outputs differ)"
            handles.append(_draw(panels, own, "accuracy", *style, label=label))
        for row in peers:
            style, name = ENGINE_STYLES[row["engine"]], ENGINES[row["engine"]]
            handles.append(_draw(panels, [row], "accuracy", *style, label=name))
        if not peers:
            label = f"ONNX Runtime on '{shortened(rows[0]['series'])}'"
            handles += [each.axvline(rival["median_ms"], color=RED, ls="--", label=label) for each in panels][:1]
        _finish(panels, handles, "Top-1 accuracy (%)")
        fig.draw_without_rendering()  # which settles where the points are
        for axes in panels:
            label_points(axes, [((x["median_ms"], 100 * x["accuracy"]), _zeros(x)) for x in (*rows, *peers)])
    return fig


def frontier(record: Record) -> Figure:
    """Accuracy, or without labels agreement, against latency, for the record of `wb.measure.frontier`."""
    check_kind(record, "frontier")
    points, quality = record.tables["points"], quality_of(record.tables["points"])
    chosen = next(row for row in points if row["role"] == "chosen")
    loss, top = record.settings["accuracy_loss"], points[0][quality]
    least = record.settings["agreement"] if quality == "agreement" else None if loss is None else top - loss
    budget = [] if least is None else [{quality + end: least for end in ("_low", "", "_high")}]  # to be kept in view
    legend = (
        f"The star is {shortened(chosen['what'], 90)}. Whiskers: quartiles, and the 90% interval. "
        "The peers' smaller images are shrunk at no cost in time"
    )
    with figure(winner(points), caption(record, legend), 5.4) as fig:
        panels, ours = _panels(fig, [*points, *budget], quality), [row for row in points if row["engine"] == OURS]
        handles = [_draw(panels, ours, quality, *ENGINE_STYLES[OURS], label="Our candidates", linestyle="none")]
        for engine, role in dict.fromkeys((row["engine"], row["role"]) for row in points if row["engine"] != OURS):
            check_choice("engine", engine, ENGINES)
            check_choice("role", role, _ROLES)
            own, (label, fill) = [x for x in points if (x["engine"], x["role"]) == (engine, role)], _ROLES[role]
            style = {"label": label.format(ENGINES[engine]), "fillstyle": fill}
            handles.append(_draw(panels, own, quality, *ENGINE_STYLES[engine], **style))
        _draw(panels, [chosen], quality, BLUE, "*", markeredgecolor=INK, markersize=17, zorder=4)
        if least is not None:
            handles += [each.axhline(100 * least, color=GREY, ls="--", label="The budget") for each in panels][:1]
        _finish(panels, handles, "Top-1 accuracy (%)" if quality == "accuracy" else "Agreement (%)")
    return fig


def _zeros(row: Mapping[str, Any]) -> str:
    return f"{row['zeros']:.0%} zeros" if row.get("zeros", 0) >= 0.1 else ""


def _panels(fig: Figure, rows: Rows, quality: str) -> list[Axes]:
    """One axis of quality, in two scales if some points are far worse. They would crowd the others into a corner."""
    low, middle, high = 100 * spread_of(rows, f"{quality}_low", quality, f"{quality}_high")
    near = middle >= middle.max() - 100 * _NEAR
    floor, top = low[near].min() - 0.5, high.max() + 0.5
    if not (middle < floor).any():
        return [fig.add_subplot(ylim=(low.min() - 0.5, top))]
    upper, lower = fig.subplots(2, sharex=True, height_ratios=[5, 2], gridspec_kw={"hspace": 0})
    upper.set(ylim=(floor, top))
    upper.spines.bottom.set_visible(False)
    upper.tick_params(bottom=False)
    lower.set(ylim=(low.min() - 0.25 * (floor - low.min()), floor), ylabel="Coarser scale", facecolor=PALE + "60")
    lower.locator_params(axis="y", nbins=5)
    return [upper, lower]


def _draw(panels: Sequence[Axes], rows: Rows, quality: str, colour: str, marker: str, **style: Any) -> Any:
    """Gives its handle for the legend."""
    x = spread_of(rows, "q1_ms", "median_ms", "q3_ms")
    y = 100 * spread_of(rows, f"{quality}_low", quality, f"{quality}_high")
    whiskers = np.abs(y[::2] - y[1]), np.abs(x[::2] - x[1])
    style = {"markersize": 12 if marker == "*" else 7, "linestyle": ":" if len(rows) > 1 else "none", **style}
    lines = []
    for axes in panels:
        axes.errorbar(x[1], y[1], *whiskers, fmt="none", color=colour, elinewidth=0.7, alpha=0.6)
        bottom, top = axes.get_ylim()
        inside = list((bottom <= y[1]) & (y[1] <= top))  # or the edge of a marker would show in the other panel
        lines += axes.plot(x[1], y[1], color=colour, marker=marker, markevery=inside, **style)
    return lines[0]


def _finish(panels: Sequence[Axes], handles: Sequence[Any], quality: str) -> None:
    for axes in panels:
        axes.grid(visible=True)
    panels[-1].set(xlabel="Latency (ms)", xlim=(0, 1.05 * panels[-1].get_xlim()[1]))
    panels[0].set_ylabel(quality)
    legend_above(panels[0], handles, 3)
