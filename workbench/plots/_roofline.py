"""Each layer against the machine's measured limits: the roofline of Williams, Waterman and Patterson (2009)."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING

import numpy as np

from workbench._errors import WorkbenchError
from workbench.measure._record import Record
from workbench.plots._figure import figure
from workbench.plots._parts import caption, check_kind, log_scale, spread_of
from workbench.plots._style import GREY, INK, SERIES, shortened

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def roofline(record: Record) -> Figure:
    """The speed of each layer of a benchmark, against the arithmetic that it does for each byte that it touches."""
    check_kind(record, "benchmark")
    rows = [row for row in record.tables.get("layers", ()) if row["multiply_adds"] and row["bytes"]]
    if not rows or "near_gb_per_s" not in record.settings:
        raise WorkbenchError("The record has no layers with arithmetic on our kernels, or no measured bandwidth.")
    peak, near, far = (record.settings[key] for key in ("peak_gflops", "near_gb_per_s", "far_gb_per_s"))
    work, size, share = spread_of(rows, "multiply_adds", "bytes", "share_of_time")
    intensity, (low, speed, high) = 2 * work / size, 2e-6 * work / spread_of(rows, "q3_ms", "median_ms", "q1_ms")

    floats, peak = peak, record.settings.get("peak_integer_gops", peak)
    own_peaks = np.array([peak if row.get("in_integers") else floats for row in rows])
    reached = np.average(speed / np.minimum(own_peaks, near * intensity), weights=share)
    title = f"Weighted by their time, the layers run at {reached:.0%} of what the processor and its cache allow"
    legend = "Area: share of the time. Whiskers: quartiles. Skipped zeros do not count"
    with figure(title, caption(record, legend, scored=False), 4.8) as fig:
        axes, kernels = fig.subplots(), np.array([row["kernel"] for row in rows])
        x = np.geomspace(intensity.min() / 1.5, max(1.5 * intensity.max(), 1.3 * peak / far), 200)
        for name, bandwidth, style in (("Cache", near, "-"), ("Beyond the cache", far, "--")):
            label = f"{name}: {bandwidth:.0f} GB/s"
            axes.plot(x, np.minimum(peak, bandwidth * x), style, color=INK, linewidth=1, label=label)
        words = f"Peak: {floats:.0f} GFLOP/s"
        if peak != floats:  # the lower roof runs among the layers, so the legend names it
            axes.hlines(floats, floats / near, x[-1], color=INK, linestyle=":", linewidth=1, label=words)
            words = f"Peak in integers: {peak:.0f} GOP/s"
        axes.annotate(words, (x[-1], peak), (0, 4), textcoords="offset points", ha="right")
        axes.vlines(intensity, low, high, color=GREY, linewidth=0.7)
        for kernel, (colour, marker) in zip(dict.fromkeys(kernels), itertools.cycle(SERIES[1:])):
            own = kernels == kernel
            areas = 12 + 250 * share[own] / share.max()
            axes.scatter(intensity[own], speed[own], areas, colour, marker=marker, alpha=0.7, linewidths=0)
            axes.plot([], [], marker, color=colour, label=shortened(kernel, 32))
        for side in "xy":
            log_scale(axes, side)
        axes.set(xlabel="FLOP for each byte (log scale)", ylabel="GFLOP/s (log scale)", ylim=(None, 1.6 * peak))
        axes.legend(loc="lower right")
        axes.grid(visible=True)
    return fig
