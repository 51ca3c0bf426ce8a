"""What pruning costs: by layer, and against the speed that it buys."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any

import numpy as np

from workbench._arithmetic import ceil_div
from workbench._errors import WorkbenchError
from workbench.compress.prune._report import PruneReport
from workbench.measure._engines import ENGINES
from workbench.measure._record import Record
from workbench.plots._figure import figure
from workbench.plots._parts import caption, check_kind, scored_peers, spread_of
from workbench.plots._style import BLUE, ENGINE_STYLES, GREY, ORANGE, RED, SERIES, shortened

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_DRAWN = {0.9: (RED, "s"), 0.7: (ORANGE, "^"), 0.5: (BLUE, "o")}
_MOST_NAMED = 60


def sensitivity(report: PruneReport) -> Figure:
    """For each layer, how far the outputs would drift if it alone were pruned, above the zeros that it was given."""
    layers = [each for each in report.layers if each.sensitivity] if isinstance(report, PruneReport) else []
    if not layers:
        raise WorkbenchError("This figure draws the report of wb.prune with calibration=.")
    curves, places = [dict(each.sensitivity) for each in layers], np.arange(len(layers))
    worst = max(layers, key=lambda each: each.sensitivity[-1][1])
    title = f"The outputs mind '{shortened(worst.name)}' most, and it was given {worst.zeros / worst.weights:.0%} zeros"
    legend = f"Drift is relative, and estimated from a small nudge before any refitting. {report._headline()}."
    with figure(title, legend, 5.4) as fig:
        drift, zeros = fig.subplots(2, sharex=True, height_ratios=[2, 1])
        for share, (colour, marker) in _DRAWN.items():
            if not np.isnan(drifts := [100 * curve.get(share, np.nan) for curve in curves]).all():
                drift.plot(
                    places, drifts, marker=marker, markersize=4, lw=1, color=colour, label=f"at {share:.0%} zeros"
                )
        drift.set_ylabel("Drift of the outputs (%)")
        drift.set_yscale("symlog", linthresh=0.1)
        drift.yaxis.set_major_formatter("{x:g}")
        drift.legend(handles=drift.lines, loc="lower left", bbox_to_anchor=(0, 1), ncols=3, borderaxespad=0.2)
        zeros.bar(places, [100 * each.zeros / each.weights for each in layers], color=GREY)
        zeros.set(ylabel="Zeros (%)", ylim=(0, 100), xlim=(-0.8, len(layers) - 0.2))
        named = places[:: ceil_div(len(layers), _MOST_NAMED)]
        zeros.set_xticks(named, [shortened(layers[place].name, 18) for place in named], rotation=90, size=7)
        for axes in (drift, zeros):
            axes.grid(axis="y")
    return fig


def tradeoff(record: Record) -> Figure:
    """Accuracy against measured latency, with a line for each name of `wb.measure.compare_models`."""
    check_kind(record, "tradeoff")
    rows, peer = record.tables["models"], record.tables["engines"][0]["median_ms"]
    best = min((row for row in rows if row["accuracy"] >= rows[0]["accuracy"] - 0.01), key=lambda row: row["median_ms"])
    title = (
        f"Within a point of '{shortened(rows[0]['series'])}', the fastest is '{shortened(best['series'])}': "
        f"{best['accuracy']:.1%} right, at {best['speedup']:.1f}x the speed of ONNX Runtime"
    )
    legend = "On our kernels. Labels: zeros among all weights. Whiskers: quartiles, and the 95% interval"
    with figure(title, caption(record, legend), 4.8) as fig:
        axes, handles = fig.subplots(), list[Any]()
        for name, (colour, marker) in zip(dict.fromkeys(row["series"] for row in rows), itertools.cycle(SERIES)):
            own = sorted((row for row in rows if row["series"] == name), key=lambda row: row["zeros"])
            x = spread_of(own, "q1_ms", "median_ms", "q3_ms")
            y = 100 * spread_of(own, "accuracy_low", "accuracy", "accuracy_high")
            whiskers = np.abs(y[::2] - y[1]), np.abs(x[::2] - x[1])
            label = shortened(name, 32) + ("" if all(row["agrees"] for row in own) else " (outputs differ)")
            handles.append(
                axes.errorbar(x[1], y[1], *whiskers, color=colour, marker=marker, elinewidth=0.7, label=label)
            )
            shift = (4, -11) if len(handles) % 2 else (-14, 8)  # neighbouring series lie close
            for row, place in zip(own, zip(x[1], y[1], strict=True), strict=True):
                if row["zeros"] >= 0.1:
                    axes.annotate(f"{row['zeros']:.0%}", place, shift, textcoords="offset points", size=8)
        for each in scored_peers(record):
            (colour, marker), place = ENGINE_STYLES[each["engine"]], (each["median_ms"], 100 * each["accuracy"])
            handles += axes.plot(*place, marker, color=colour, fillstyle="none", label=ENGINES[each["engine"]])
        handles.append(axes.axvline(peer, color=RED, linestyle="--", label="ONNX Runtime, on the first"))
        axes.margins(y=0.1)
        axes.set(xlabel="Latency (ms)", ylabel="Top-1 accuracy (%)", xlim=(0, None))
        axes.legend(handles=handles, loc="lower left", bbox_to_anchor=(0, 1), ncols=3, borderaxespad=0.2)
        axes.grid(visible=True)
    return fig
