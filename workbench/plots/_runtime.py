"""Figures of compiled functions: what compiling costs, the memory plan, and the devices that hold them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from workbench._display import counted, in_bytes
from workbench._errors import WorkbenchError, check_choice
from workbench.measure._record import Record
from workbench.measure._snapshots import plan_of
from workbench.measure._summary import WAY_NAMES
from workbench.plots._figure import figure, legend_above, panels
from workbench.plots._parts import bars, caption, check_kind, spread_of
from workbench.plots._style import BLUE, GREEN, GREY, INK, ORANGE, RED, SKY, shortened
from workbench.runtime import Device, Function, Provisioner

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_WAY_COLOURS = {"early": ORANGE, "late": BLUE, "cached": SKY, "onnxruntime": RED}
_HOLDERS = {True: ("In the arena", SKY, ""), False: ("Allocated by NumPy or ONNX Runtime", ORANGE, "//")}
_BOX = ("first", "last", "offset", "bytes")
_USES = {
    "constant_bytes": ("Constants", BLUE, ""),
    "activation_bytes": ("Activations", ORANGE, "//"),
    "io_bytes": ("Inputs and outputs", GREEN, ".."),
}


def compiling(record: Record) -> Figure:
    """The time of each phase, and the peak of memory by its end, with constants early and late."""
    check_kind(record, "compiling")
    if not (rows := record.tables.get("phases")):
        raise WorkbenchError("No run of this record finished a phase.")
    for row in rows:
        check_choice("way", row["way"], _WAY_COLOURS)
    repeats, colours = record.settings["repeats"], [_WAY_COLOURS[row["way"]] for row in rows]
    legend = f"Fresh processes. Median and range of {repeats} runs" if repeats > 1 else "One fresh process each"
    legend += "".join(f"; {c['way']} {c['status']}" for c in record.tables["checks"] if c["status"] != "done")
    with figure(_compiling_finding(record), caption(record, legend), 1.6 + 0.3 * len(rows)) as fig:
        time, memory = panels(fig, [1, 1], sharey=True)
        bars(time, spread_of(rows, "least_seconds", "seconds", "most_seconds"), colours, "{:.2f} s")
        bars(memory, spread_of(rows, *["peak_bytes"] * 3) / 1e6, colours, "{:,.0f} MB")
        names = [f"{WAY_NAMES[row['way']]}: {shortened(row['phase'])}" for row in rows]
        time.set(xlabel="Time (s)", yticks=range(len(rows)), yticklabels=names, ylim=(len(rows) - 0.4, -0.6))
        memory.set(xlabel="Peak resident memory so far (MB)")
        for axes in (time, memory):
            axes.set_xlim(0, 1.12 * axes.get_xlim()[1])
    return fig


def memory_plan(function: Function | Record) -> Figure:
    """Each activation as a box: its place in memory, against the steps for which it lives."""
    from matplotlib.collections import PatchCollection
    from matplotlib.patches import Patch, Rectangle

    if not isinstance(function, Function | Record):
        raise WorkbenchError(f"This figure draws a compiled function, not a {type(function).__name__}.")
    check_kind(record := plan_of(function) if isinstance(function, Function) else function, "plan")
    if not (rows := record.tables["activations"]):
        raise WorkbenchError("The function has no activations of a known size to draw.")
    whole, arena, live = (record.settings[f"{name}_bytes"] for name in ("activation", "arena", "peak_live"))
    unit, scale = ("MB", 1e6) if whole >= 1e6 else ("kB", 1e3)
    title = (
        f"{in_bytes(sum(row['bytes'] for row in rows))} of activations fit in {in_bytes(whole)}: "
        f"{whole / live:.2f}x the most that is live at once"
    )
    note, unsized = caption(record, counted(len(rows), "activation")), record.settings["unsized"]
    note += f" Not shown: {counted(unsized, 'value')} of unknown size." * bool(unsized)
    with figure(title, note, 4.4) as fig:
        axes, handles = fig.subplots(), []
        for native, (label, colour, hatch) in _HOLDERS.items():
            own = spread_of([row for row in rows if (row["offset"] < arena) == native], *_BOX).T
            boxes = [Rectangle((first, at / scale), last - first + 1, size / scale) for first, last, at, size in own]
            style: dict[str, Any] = {"facecolor": colour, "edgecolor": INK, "linewidth": 0.4, "hatch": hatch}
            axes.add_collection(PatchCollection(boxes, **style))
            handles += [Patch(label=label, **style)] * bool(boxes)
        peak = axes.axhline(live / scale, color=RED, linestyle="--", label="Peak of live bytes")
        axes.set(xlim=(0, record.settings["steps"]), ylim=(0, 1.04 * whole / scale))
        axes.set(xlabel="Step", ylabel=f"Offset ({unit})")
        axes.locator_params(axis="x", integer=True)
        legend_above(axes, [*handles, peak], 3)
    return fig


def devices(given: Provisioner | Device | Iterable[Device]) -> Figure:
    """What each device holds, within its budget."""
    from matplotlib.patches import Patch

    shown = list(given.devices if isinstance(given, Provisioner) else given if isinstance(given, Iterable) else [given])
    if not shown or not all(isinstance(device, Device) for device in shown):
        raise WorkbenchError(f"This figure draws a Provisioner or devices, not {given!r:.200}.")
    usages = [device.functions for device in shown]
    shared = sum(usage.shared_bytes for functions in usages for usage in functions.values())
    title = (
        f"{counted(len({name for functions in usages for name in functions}), 'function')} in "
        f"{in_bytes(sum(device.used for device in shown))} on {counted(sum(map(bool, usages)), 'device')}"
    ) + f"; shared constants save {in_bytes(shared)}" * bool(shared)
    note = "Simulated devices: each outline is a budget within this process's memory."
    widest = max(device.memory for device in shown) / 1e6
    with figure(title, note, 1.7 + 0.62 * len(shown)) as fig:
        axes = fig.subplots()
        for row, (device, functions) in enumerate(zip(shown, usages, strict=True)):
            axes.barh(row, device.memory / 1e6, 0.5, fill=False, edgecolor=GREY)
            start = 0.0
            for usage in functions.values():
                for field, (_, colour, hatch) in _USES.items():
                    size = getattr(usage, field) / 1e6
                    axes.barh(row, size, 0.5, start, color=colour, hatch=hatch, edgecolor="white", linewidth=0.5)
                    start += size
                axes.vlines(start, row - 0.25, row + 0.25, color=INK)
            sizes = [f"{shortened(name)}: {in_bytes(usage.total_bytes)}" for name, usage in functions.items()]
            axes.text(0, row - 0.28, " " + " | ".join(sizes), va="bottom", size=8, clip_on=True)
        axes.set(xlabel="Memory (MB)", xlim=(0, 1.01 * widest), ylim=(len(shown) - 0.6, -0.7))
        axes.set(yticks=np.arange(len(shown)), yticklabels=[shortened(device.name) for device in shown])
        keys = [Patch(label=n, facecolor=colour, hatch=hatch, edgecolor="white") for n, colour, hatch in _USES.values()]
        legend_above(axes, keys, 3)
    return fig


def _compiling_finding(record: Record) -> str:
    phases = {(row["way"], row["phase"]): row for row in record.tables["phases"]}
    way = "late" if ("late", "new weights") in phases else "cached"
    if (way, "new weights") not in phases:
        return "The time and memory of compiling"
    code, again = phases[way, "compile"], phases[way, "new weights"]
    return (
        f"Without constants, the code is ready in {code['seconds']:.2f} s and {code['peak_bytes'] / 1e6:,.0f} MB; "
        f"new weights then take {again['seconds']:.2f} s"
    )
