"""Figures of a layout trace: the graph at one step, and the Transposes at every step."""

from __future__ import annotations

import numbers
from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from workbench._arithmetic import ceil_div
from workbench._display import counted, in_bytes
from workbench._errors import WorkbenchError
from workbench.graph._permutations import CHANNELS_FIRST, CHANNELS_LAST
from workbench.graph._portable import PREFIXES
from workbench.measure._record import Record
from workbench.plots._figure import figure, legend_above, panels
from workbench.plots._parts import Rows, bars, caption, check_kind, spread_of, three_digits
from workbench.plots._style import BLUE, GREY, INK, ORANGE, PALE, RED, shortened, tint

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_COLUMNS, _MOST_BOXES = 10, 240
_HALF_WIDTH, _HALF_HEIGHT = 0.3, 0.22  # of a box, in a cell of 1 by 1
_BOXES: dict[str | None, tuple[str, str, str]] = {  # its name, colour and corners
    CHANNELS_FIRST: ("channels first", tint(BLUE), "square,pad=0"),
    CHANNELS_LAST: ("channels last", tint(ORANGE), "round,pad=0,rounding_size=0.14"),
    None: ("no image, or another order", PALE, "square,pad=0"),
}
_MARK: dict[str, Any] = {"marker": "D", "markersize": 4.5, "color": RED, "markeredgecolor": INK, "markeredgewidth": 0.5}
_SHORT = {"BatchNormalization": "BN", "GlobalAveragePool": "GAP", "AveragePool": "AvgPool", "ConvTranspose": "ConvT"}
_SHORT |= {"DimOrderCopy": "Copy", "DimOrderView": "View", "LayerNormalization": "LN", "ReduceMean": "Mean"}


def transposes(record: Record) -> Figure:
    """How many Transposes there are at each step of a trace, and the bytes that they move."""
    check_kind(record, "layouts")
    steps = record.tables["steps"]
    title = f"From {_moved(steps[0])} to {_moved(steps[-1])}"
    legend = "After each pass that changed the graph"
    legend += ". At a star, some sizes are not known until it runs" * any(row["unsized"] for row in steps)
    with figure(title, caption(record, legend), 1.5 + 0.32 * len(steps)) as fig:
        count, size = panels(fig, [1, 1], sharey=True)
        bars(count, spread_of(steps, *["transposes"] * 3), RED, "{:,.0f}")
        unit, scale = ("MB", 1e-6) if max(row["bytes"] for row in steps) >= 10**6 else ("kB", 1e-3)
        bars(size, scale * spread_of(steps, *["bytes"] * 3), GREY, three_digits)
        names = [f"{row['step']}: {shortened(row['pass'])}{'*' * bool(row['unsized'])}" for row in steps]
        count.set(xlabel="Transposes", yticks=range(len(steps)), yticklabels=names, ylim=(len(steps) - 0.4, -0.6))
        count.locator_params(axis="x", integer=True, nbins=5)
        size.set(xlabel=f"Moved in one run ({unit})")
    return fig


def layout_graph(record: Record, step: int = -1) -> Figure:
    """The graph at a step of a trace, by default the last, coloured by layout and with its Transposes marked."""
    from matplotlib.lines import Line2D
    from matplotlib.patches import Patch

    check_kind(record, "layouts")
    steps = record.tables["steps"]
    if not isinstance(step, numbers.Integral) or not -len(steps) <= step < len(steps):
        raise WorkbenchError(f"step must be from 0 to {len(steps) - 1}, or count back from -1, not {step!r}.")
    now = steps[step]
    nodes, edges = ([row for row in record.tables[name] if row["step"] == now["step"]] for name in ("nodes", "edges"))
    # Transposes take no place of their own, so that the operators stay where they are from step to step.
    boxes = [index for index, row in enumerate(nodes) if row["role"] != "transpose"]
    centres = {index: _centre(place) for place, index in enumerate(boxes[:_MOST_BOXES])}
    rows = ceil_div(len(centres), _COLUMNS)

    title = f"Step {now['step']}, {'after ' * bool(now['step'])}{now['pass']}: {_moved(now)}"
    legend = "The graph winds down the page. A box has the colour of its result"
    legend += f". The first {_MOST_BOXES} of {len(boxes):,} boxes are shown" * (len(boxes) > _MOST_BOXES)
    with figure(title, caption(record, legend), 1.4 + 0.5 * rows) as fig:
        axes = fig.add_subplot(xlim=(-0.6, _COLUMNS - 0.4), ylim=(rows - 0.5, -0.7))
        axes.set_axis_off()
        _draw_edges(axes, nodes, edges, centres)
        for index, centre in centres.items():
            _draw_box(axes, nodes[index], centre)
        keys = [Patch(facecolor=colour, edgecolor=GREY, label=name) for name, colour, _ in _BOXES.values()]
        mark = Line2D([], [], linestyle="", label="Transpose", **_MARK)
        legend_above(axes, [*keys, mark], 4)
    return fig


def _moved(step: Mapping[str, Any]) -> str:
    moving = f"moving {'at least ' * bool(step['unsized'])}{in_bytes(step['bytes'])}"
    return f"{counted(step['transposes'], 'Transpose')} {moving}" if step["transposes"] else "no Transpose"


def _centre(place: int) -> np.ndarray:
    row, column = divmod(place, _COLUMNS)
    return np.array([_COLUMNS - 1 - column if row % 2 else column, row], float)


def _draw_box(axes: Axes, node: Mapping[str, Any], centre: np.ndarray) -> None:
    from matplotlib.patches import FancyBboxPatch

    _, colour, corners = _BOXES.get(node["layout"], _BOXES[None])
    x, y = centre
    shape = (x - _HALF_WIDTH, y - _HALF_HEIGHT), 2 * _HALF_WIDTH, 2 * _HALF_HEIGHT, corners
    axes.add_patch(FancyBboxPatch(*shape, facecolor=colour, edgecolor=GREY, lw=0.6, mutation_aspect=1.5, zorder=3))
    name = node["op_type"] or node["role"]
    prefix = next((each for each in PREFIXES.values() if name.startswith(each)), "")
    name = name.removeprefix(prefix)
    label = f"{prefix}\n".lstrip() + shortened(_SHORT.get(name, name)[:7])
    weight = "normal" if node["op_type"] else "bold"
    axes.text(x, y + 0.01, label, ha="center", va="center", size=6.5, linespacing=0.95, weight=weight, zorder=4)


def _draw_edges(axes: Axes, nodes: Rows, edges: Rows, centres: Mapping[int, np.ndarray]) -> None:
    """A line from box to box. A Transpose that several lines share is marked on the first."""
    from matplotlib.collections import LineCollection

    sources, marked = defaultdict[int, list[int]](list), set[int]()
    for edge in edges:
        sources[edge["target"]].append(edge["source"])
    lines, marks = [], []
    for target, end in centres.items():
        for source in sources[target]:
            on_the_way = set()
            while nodes[source]["role"] == "transpose" and source not in on_the_way:
                on_the_way.add(source)
                source = next(iter(sources[source]), source)
            start = centres.get(source, end - [0, 0.75])  # a stub, from a constant
            count, marked = len(on_the_way - marked), marked | on_the_way
            spacing = min(0.17, 0.36 / max(count, 1)) / max(1.0, float(np.linalg.norm(end - start)))
            lines.append(_curve(start, end, np.linspace(0, 1, 24)))
            marks.append(_curve(start, end, 0.5 + spacing * (np.arange(count) - (count - 1) / 2)))
    axes.add_collection(LineCollection(lines, colors=GREY, linewidths=0.8))
    axes.plot(*np.concatenate([np.empty((0, 2)), *marks]).T, linestyle="", zorder=5, **_MARK)


def _curve(start: np.ndarray, end: np.ndarray, along: np.ndarray) -> np.ndarray:
    """Points on an edge. It is straight between neighbours, and bows over the boxes that it skips in a row."""
    step, t = end - start, along[:, None]
    bow = np.array([0, -0.5]) if step[1] == 0 and abs(step[0]) > 1 else np.zeros(2)
    return start + t * step + bow * (4 * t * (1 - t)) ** 0.6
