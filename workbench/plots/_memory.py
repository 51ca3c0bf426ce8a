"""Figures of the memory and the time that optimising takes, measured or predicted."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from workbench._display import in_bytes
from workbench._errors import WorkbenchError, check_choice
from workbench.measure._engines import ENGINES
from workbench.measure._record import Record
from workbench.measure._verdicts import compared
from workbench.plots._figure import figure
from workbench.plots._parts import Rows, bars, caption, check_kind, log_scale, spread_of, three_digits
from workbench.plots._style import GREY, PALE, TOOL_STYLES, halo, shortened

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Row = Mapping[str, Any]
_RANGE = ("least_seconds", "seconds", "most_seconds")
_NAMED_SHARE = 0.025  # of the axis: a shorter step has no room for its name


def memory_over_time(record: Record) -> Figure:
    """Resident memory of each tool as it works, with the passes marked."""
    runs = _runs(record, "pipelines", "prediction")
    measured = record.kind == "pipelines"
    key, unit = ("seconds", 1) if measured else ("work_bytes", 1e9)
    end = max((row[key] for row in record.tables["samples"]), default=0) / unit or 1
    top = max(run["peak_bytes"] for run in runs) / 1e9 or 1
    legend = "Vertical lines divide the passes. The longer ones are named"
    with figure(_memory_finding(record), caption(record, legend), 1.3 + 1.15 * len(runs)) as fig:
        panels = fig.subplots(len(runs), sharex=True, sharey=True, squeeze=False)[:, 0]
        for axes, run in zip(panels, runs, strict=True):
            samples, marks = (_of(run["tool"], record.tables[name]) for name in ("samples", "marks"))
            x, y = spread_of(samples, key, "bytes") / [[unit], [1e9]]
            axes.plot(x, y, color=TOOL_STYLES[run["tool"]][0])
            axes.fill_between(x, y, color=TOOL_STYLES[run["tool"]][0], alpha=0.2, linewidth=0)
            _mark_steps(axes, [(mark["step"], mark[key] / unit) for mark in marks], end)
            axes.set_title(f"{_name(run)}: peak {in_bytes(run['peak_bytes'])}", loc="left", pad=3)
            axes.set(ylabel="GB", xlim=(0, 1.02 * end), ylim=(0, 1.08 * top))
        panels[-1].set_xlabel("Time from the start of the process (s)" if measured else "Computed and written (GB)")
    return fig


def peak_memory(record: Record, published: Mapping[str, float] | None = None) -> Figure:
    """A bar for each tool. `published` adds other people's figures, in bytes, by name."""
    runs, others = _runs(record, "pipelines", "prediction"), {} if published is None else published
    if not isinstance(others, Mapping) or not all(isinstance(n, numbers.Real) and n > 0 for n in others.values()):
        raise WorkbenchError(f"published maps names to numbers of bytes, and {published!r} does not.")
    names = [_name(run) + " (predicted)" * (record.kind == "prediction") for run in runs]
    names += [f"{shortened(name, 32)} (published)" for name in others]
    peaks = np.array([*(run["peak_bytes"] for run in runs), *others.values()], float) / 1e9
    colours = [TOOL_STYLES[run["tool"]][0] for run in runs] + [GREY] * len(others)
    with figure(_memory_finding(record), caption(record, "The whole process"), 1.5 + 0.42 * len(names)) as fig:
        bars(axes := fig.subplots(), np.array([peaks] * 3), colours, lambda peak: in_bytes(1e9 * peak))
        _label_bars(axes, names, "Peak resident memory (GB)")
    return fig


def compile_time(record: Record) -> Figure:
    """How long each tool takes from file to file, and how many constant nodes it leaves unfolded."""
    runs = _runs(record, "pipelines")
    done = sorted((run for run in runs if run["status"] == "done"), key=lambda run: run["seconds"])
    title = f"The least time is {_name(done[0])}'s {three_digits(done[0]['seconds'])} s" if done else "No run finished"
    if (repeats := record.settings["repeats"]) > 1:
        title += "".join(f". It runs {compared(done[0], run, _name(run), _RANGE)}" for run in done[1:2])
    else:
        title += ", in one run each, so the noise is not known"
    legend = f"Bars: median of {repeats} runs. Whiskers: range" if repeats > 1 else "One run each"
    with figure(title, caption(record, legend), 1.5 + 0.42 * len(runs)) as fig:
        spread = spread_of(runs, *_RANGE)
        bars(
            axes := fig.subplots(),
            spread,
            [TOOL_STYLES[run["tool"]][0] for run in runs],
            lambda time: f"{three_digits(time)} s",
        )
        names = [_name(run) + (f" ({run['unfolded']:,} unfolded)" if run.get("unfolded") else "") for run in runs]
        _label_bars(axes, names, "Time of the whole process (s)")
    return fig


def peak_against_size(records: Iterable[Record]) -> Figure:
    """Each tool's peak over models of several sizes. Predictions are drawn as dashed lines beside what was measured."""
    given = list(records) if isinstance(records, Iterable) else [records]
    series: dict[tuple[str, str], list[Row]] = {}
    for record in given:
        for run in _runs(record, "pipelines", "prediction"):
            if run.get("status", "done") == "done":
                series.setdefault((record.kind, run["tool"]), []).append({**run, **record.settings})
    if not series:
        raise WorkbenchError("There is no finished run to draw.")
    lines = {key: spread_of(rows, "model_bytes", "peak_bytes") / 1e9 for key, rows in sorted(series.items())}
    lines = {key: np.maximum(line[:, line[0].argsort()], 1e-9) for key, line in lines.items()}

    (kind, tool), (sizes, peaks) = min(lines.items(), key=lambda item: (item[0][0], item[1][1, -1]))
    title = f"With {sizes[-1] / sizes[0]:.0f}x the weights, {ENGINES.get(tool, tool)} takes "
    title += f"{peaks[-1] / peaks[0]:.1f}x the memory{' (predicted)' * (kind == 'prediction')}"
    legend = "Markers: measured. Dashed: predicted from shapes"
    with figure(title, caption(given[-1], legend).replace("Model: ", "The last model: ", 1), 4.4) as fig:
        axes, labelled = fig.subplots(), set()
        for (kind, tool), line in lines.items():
            colour, marker = TOOL_STYLES[tool]
            label = None if tool in labelled else ENGINES.get(tool, tool)
            predicted = ("prediction", tool) in lines
            style = "--" if kind == "prediction" else "none" if predicted else "-"
            axes.plot(*line, color=colour, marker=marker if kind == "pipelines" else "", linestyle=style, label=label)
            labelled.add(tool)
        log_scale(axes, "x")
        log_scale(axes, "y")
        axes.set(xlabel="Weights (GB, log scale)", ylabel="Peak resident memory (GB, log scale)")
        axes.grid(visible=True)
        axes.legend(loc="upper left")
    return fig


def _runs(record: Record, *kinds: str) -> Rows:
    check_kind(record, *kinds)
    if not record.tables.get("runs"):
        raise WorkbenchError("The record has no runs.")
    for run in record.tables["runs"]:
        check_choice("tool", run["tool"], TOOL_STYLES)
    return record.tables["runs"]


def _of(tool: str, rows: Rows) -> Rows:
    return [row for row in rows if row["tool"] == tool]


def _name(run: Row) -> str:
    tool, status = str(run["tool"]), run.get("status", "done")
    return ENGINES.get(tool, tool) + ("" if status == "done" else f" ({shortened(status)})")


def _memory_finding(record: Record) -> str:
    done = [run for run in record.tables["runs"] if run.get("status", "done") == "done"]
    if not done:
        return "No run finished"
    least, *others = sorted(done, key=lambda run: run["peak_bytes"])
    peak = f"{_name(least)} peaks at {in_bytes(least['peak_bytes'])}"
    title = f"Predicted: {peak}" if record.kind == "prediction" else f"Measured: {peak}"
    return title + "".join(f", and the next best, {_name(run)}, at {in_bytes(run['peak_bytes'])}" for run in others[:1])


def _mark_steps(axes: Axes, ends: list[tuple[str, float]], width: float) -> None:
    start, row = 0.0, 0
    for step, end in ends:
        axes.axvline(end, color=PALE, linewidth=0.8, zorder=0)
        if end - start >= _NAMED_SHARE * width:  # on three rows in turn, so that neighbours do not collide
            name = axes.text(start, 0.97 - 0.22 * (row % 3), f" {shortened(step)}", va="top", size=8, in_layout=False)
            name.set(transform=axes.get_xaxis_transform(), path_effects=halo())
            axes.axvline(start, color=GREY, linewidth=0.8, zorder=1)
            row += 1
        start = end


def _label_bars(axes: Axes, names: list[str], quantity: str) -> None:
    axes.set(xlabel=quantity, yticks=range(len(names)), yticklabels=names, ylim=(len(names) - 0.4, -0.6))
