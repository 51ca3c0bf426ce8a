"""What pruning costs, by layer."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from workbench._arithmetic import ceil_div
from workbench._errors import WorkbenchError
from workbench.compress.prune._report import PruneReport
from workbench.plots._figure import figure, legend_above
from workbench.plots._style import BLUE, GREY, ORANGE, RED, shortened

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
    title = f"The most sensitive layer, '{shortened(worst.name)}', was given {worst.zeros / worst.weights:.0%} zeros"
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
        legend_above(drift, drift.lines, 3)
        zeros.bar(places, [100 * each.zeros / each.weights for each in layers], color=GREY)
        zeros.set(ylabel="Zeros (%)", ylim=(0, 100), xlim=(-0.8, len(layers) - 0.2))
        named = places[:: ceil_div(len(layers), _MOST_NAMED)]
        zeros.set_xticks(named, [shortened(layers[place].name, 18) for place in named], rotation=90, size=7)
        for axes in (drift, zeros):
            axes.grid(axis="y")
    return fig
