"""Figures of latency, each with the quality of the answers beside it."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from workbench._errors import WorkbenchError, check_choice
from workbench.measure._engines import ENGINES, OURS, PEERS
from workbench.measure._record import Record
from workbench.measure._summary import peaks
from workbench.measure._verdicts import compared, fastest, level_with
from workbench.plots._figure import figure, legend_above, panels
from workbench.plots._parts import Rows, bars, caption, check_kind, log_scale, spread_of, three_digits
from workbench.plots._style import BLUE, ENGINE_STYLES, GREY, INK, shortened

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def latency(record: Record) -> Figure:
    """A bar for each engine of a benchmark, and its accuracy if that was scored."""
    rows = _table(record, "benchmark", "engines")
    scored = "accuracy" in rows[0]
    legend = "Bars: median. Whiskers: quartiles" + ", and the 95% interval" * scored
    title = _finding(rows) + "".join(
        f", with {x['accuracy']:.1%} accuracy" for x in rows if scored and x["engine"] == OURS
    )
    with figure(title, caption(record, legend), 1.5 + 0.42 * len(rows)) as fig:
        drawn = panels(fig, [3, 2][: 1 + scored], sharey=True)
        names = [ENGINES[row["engine"]] + " (outputs differ)" * (row["agrees"] is False) for row in rows]
        colours = [ENGINE_STYLES[row["engine"]][0] for row in rows]
        bars(drawn[0], spread_of(rows, "q1_ms", "median_ms", "q3_ms"), colours, lambda time: f"{three_digits(time)} ms")
        drawn[0].set(xlabel="Latency (ms)", yticks=range(len(rows)), yticklabels=names, ylim=(len(rows) - 0.4, -0.6))
        if scored:
            bars(drawn[1], 100 * spread_of(rows, "accuracy_low", "accuracy", "accuracy_high"), colours, "{:.1f}%")
            drawn[1].set(xlabel="Top-1 accuracy (%)", xlim=(0, 125), xticks=range(0, 101, 25))
    return fig


def sweep(record: Record) -> Figure:
    """Latency against sparsity for each engine of a sweep, beside what the pruning costs."""
    rows = sorted(_table(record, "sweep", "engines"), key=lambda row: row["sparsity"])
    quality = sorted(record.tables["quality"], key=lambda row: row["sparsity"])
    first, last = quality[0], quality[-1]
    title = f"{_finding([r for r in rows if r['sparsity'] == last['sparsity']])} at {last['sparsity']:.0%} zeros"
    if "accuracy" in last:
        title += f"; accuracy goes from {first['accuracy']:.0%} to {last['accuracy']:.0%}"

    with figure(
        title,
        caption(record, "Pruned by magnitude. Lines: median. Bands: quartiles, and the 95% interval"),
        4.2,
    ) as fig:
        speed, cost = panels(fig, [3, 2], sharex=True)
        for engine in dict.fromkeys(row["engine"] for row in rows):
            own = [row for row in rows if row["engine"] == engine]
            _line(speed, own, spread_of(own, "q1_ms", "median_ms", "q3_ms"), *ENGINE_STYLES[engine], ENGINES[engine])
        times = [row["median_ms"] for row in rows]
        if max(times) > 6 * min(times):
            log_scale(speed, "y")
            speed.set_ylabel("Latency (ms, log scale)")
        else:
            speed.set(ylabel="Latency (ms)", ylim=(0, None))
        legend_above(speed, speed.lines, 2)

        if "accuracy" in last:
            _line(cost, quality, 100 * spread_of(quality, "accuracy_low", "accuracy", "accuracy_high"), INK, "o")
            cost.set(ylabel="Top-1 accuracy (%)", ylim=(0, 100))
        else:
            _line(cost, quality, 100 * spread_of(quality, "drift", "drift", "drift"), INK, "o")
            cost.set(ylabel="Drift of the outputs (%)", ylim=(0, None))
    return fig


def layers(record: Record) -> Figure:
    """The slowest layers of a benchmark, and how near each comes to the machine's measured peak."""
    everything = _table(record, "benchmark", "layers")
    rows = sorted(everything, key=lambda row: -row["median_ms"])[:15]
    share = sum(row["share_of_time"] for row in rows)
    title = f"The slowest {len(rows)} of {len(everything)} steps take {share:.0%} of the time"
    legend = f"Bars: median. Whiskers: quartiles. The peak is {peaks(record.settings)}"
    with figure(title, caption(record, legend), 1.5 + 0.25 * len(rows)) as fig:
        time, peak = panels(fig, [3, 2], sharey=True)
        bars(time, 1e3 * spread_of(rows, "q1_ms", "median_ms", "q3_ms"), BLUE, three_digits)
        names = [f"{shortened(row['name'])} ({row['kernel']})" for row in rows]
        time.set(xlabel="Time (µs)", yticks=range(len(rows)), yticklabels=names, ylim=(len(rows) - 0.4, -0.6))
        peak.barh(range(len(rows)), [100 * (row["share_of_peak"] or 0) for row in rows], color=GREY, height=0.7)
        peak.set(xlabel="Share of the peak (%)", xlim=(0, 100))
        peak.grid(axis="x")
    return fig


def _table(record: Record, kind: str, name: str) -> Rows:
    check_kind(record, kind)
    if not record.tables.get(name):
        raise WorkbenchError(f"The record has no {name}. Measure with the engine '{OURS}' among the others.")
    for row in record.tables.get("engines", ()):
        check_choice("engine", row["engine"], ENGINES)
    return record.tables[name]


def _finding(rows: Rows) -> str:
    ours, peers = ([row for row in rows if row["engine"] in names] for names in ([OURS], PEERS))
    if ours and peers:
        helped, best = " (with fallback nodes)" if ours[0]["fallback_nodes"] else "", fastest(peers)
        name = "the fastest rival, " * (len(peers) > 1) + ENGINES[best["engine"]]
        return f"Our kernels{helped} run {compared(ours[0], best, name)}"
    best = fastest(named := [{**row, "name": ENGINES[row["engine"]]} for row in rows])
    return f"The fastest is '{best['name']}'{level_with(best, named, 'name')}"


def _line(axes: Axes, rows: Rows, spread: np.ndarray, colour: str, marker: str, label: str | None = None) -> None:
    zeros = [100 * row["sparsity"] for row in rows]
    axes.plot(zeros, spread[1], color=colour, marker=marker, markersize=5, label=label)
    axes.fill_between(zeros, spread[0], spread[2], color=colour, alpha=0.2, linewidth=0)
    axes.set_xlabel("Zeros in the pruned layers (%)")
    axes.grid(visible=True)
