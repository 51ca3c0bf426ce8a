"""Tiles and their padding, fused kernels, and what quantising costs and buys."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING

import numpy as np

from workbench._arithmetic import ceil_div
from workbench._display import counted
from workbench._errors import WorkbenchError, check_count
from workbench._timing import speedup
from workbench.compress.quantize._report import QuantizeReport
from workbench.measure._engines import ENGINES
from workbench.measure._record import Record
from workbench.measure._verdicts import compared, fastest, level_with
from workbench.passes.rules._tiles import TileChoice
from workbench.plots._figure import figure, legend_above, panels
from workbench.plots._parts import bars, caption, check_kind, scored_peers, spread_of, three_digits
from workbench.plots._style import (
    BLUE,
    ENGINE_STYLES,
    GREEN,
    GREY,
    INK,
    ORANGE,
    PALE,
    PURPLE,
    RED,
    shortened,
    tint,
)
from workbench.runtime._function import Function

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_LINES, _BOXES = 64, 10
_KINDS = {
    "matmul": (BLUE, "o"),
    "pointwise": (GREEN, "v"),
    "depthwise": (PURPLE, "D"),
    "convolution": (INK, "s"),
    "attention": (ORANGE, "^"),
}
_ROLES = {
    "product": (tint(BLUE), ("Conv", "ConvInteger", "Gemm", "MatMul", "MatMulInteger", "QLinearMatMul")),
    "view: no work": ("white", ("Expand", "Flatten", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze")),
    "quantisation": (tint(ORANGE), ("Cast", "DequantizeLinear", "DynamicQuantizeLinear", "QuantizeLinear", "Round")),
    "other arithmetic": (PALE, ()),
}
_SHORT = {"DequantizeLinear": "DQ", "QuantizeLinear": "Q", "DynamicQuantizeLinear": "DynamicQ"}
_SHORT |= {"LayerNormalization": "LayerNorm", "MatMulInteger": "MatMulInt"}


def tiles(choice: TileChoice) -> Figure:
    """A product's three matrices on their tiles, with the padding. `choice` is from `wb.passes.choose_tile`."""
    if not isinstance(choice, TileChoice):
        raise WorkbenchError("This figure draws what wb.passes.choose_tile gives, or one of a tile report's products.")
    if choice.tile is None:
        raise WorkbenchError(f"There is no tile to draw: {choice.refusal}.")
    verdict = "refused" if choice.refusal else "padded" if any(choice.padding) else "legal as it is"
    title = (
        f"{choice.dtype}, M, K, N = {str(choice.shape)[1:-1]}: {verdict}"
        + f", for {choice.work:.2f}x the work" * any(choice.padding)
    )
    legend = f"Tiles of {str(choice.tile)[1:-1]}. Hatched: padding." + f" Refused: {choice.refusal}." * bool(
        choice.refusal
    )
    with figure(title, legend, 3.3) as fig:
        for axes, (name, *sides) in zip(fig.subplots(1, 3), (("A", 0, 1), ("B", 1, 2), ("A B", 0, 2)), strict=True):
            _draw_matrix(axes, name, choice, sides)
    return fig


def _draw_matrix(axes: Axes, name: str, choice: TileChoice, sides: list[int]) -> None:
    from matplotlib.patches import Rectangle

    assert choice.tile is not None
    sizes = [choice.shape[side] or 0 for side in sides]
    padded = [size + choice.padding[side] for size, side in zip(sizes, sides, strict=True)]
    axes.add_patch(Rectangle((0, 0), padded[1], padded[0], facecolor=tint(RED), edgecolor=RED, hatch="////", lw=0))
    axes.add_patch(Rectangle((0, 0), sizes[1], sizes[0], facecolor=tint(BLUE), lw=0))
    for side, size, whole, axis, line in zip(
        sides, sizes, padded, (axes.yaxis, axes.xaxis), (axes.axhline, axes.axvline), strict=True
    ):
        edges = range(0, whole + 1, choice.tile[side])
        for edge in edges if len(edges) <= _MOST_LINES else ():
            line(edge, color=INK, lw=0.6)
        axis.set_ticks([0, whole])
        axis.set_label_text(f"{'MKN'[side]} = {size}" + f" + {whole - size}" * (whole > size))
    axes.set(
        title=name,
        xlim=(0, padded[1]),
        ylim=(padded[0], 0),
        aspect="equal" if max(padded) <= 8 * min(padded) else "auto",
    )
    axes.spines[:].set_visible(True)


def fusion(function: Function, kernels: int = 12) -> Figure:
    """The first kernels of a compiled function, each with the nodes that it stands for."""
    from matplotlib.patches import Patch

    if not isinstance(function, Function) or not (fused := function.report.fused):
        raise WorkbenchError("This figure draws a compiled function that has kernels: one for the CPU or for CUDA.")
    types = {node.name: node.op_type for node in function._code.source.model.graph}
    shown = fused[: check_count("kernels", kernels, 40)]
    lines = [max(ceil_div(len(kernel.nodes), _BOXES), 1) for kernel in shown]
    tops = list(itertools.accumulate((count + 0.3 for count in lines), initial=0))
    title = f"{counted(sum(len(kernel.nodes) for kernel in fused), 'node')} run as {counted(len(fused), 'kernel')}"
    legend = "Only a kernel's results reach memory." + f" The first {len(shown)} are shown." * (len(shown) < len(fused))
    with figure(
        title, f"{legend} {function._code.source.label}; {function.report.target}.", 1.4 + 0.3 * tops[-1]
    ) as fig:
        axes = fig.add_subplot(xlim=(-0.05, _BOXES), ylim=(tops[-1] - 0.7, -0.6), xticks=[])
        for kernel, top in zip(shown, tops, strict=False):
            for place, name in enumerate(kernel.nodes):
                colour = next((own for own, members in _ROLES.values() if types[name] in members), PALE)
                y, x = top + place // _BOXES, place % _BOXES
                axes.barh(y, 0.94, 0.8, x, color=colour, edgecolor=GREY, lw=0.6)
                axes.text(
                    x + 0.47, y, shortened(_SHORT.get(types[name], types[name]), 10), ha="center", va="center", size=7
                )
            if not kernel.nodes:
                axes.text(0.05, top, "prepares an operand of the next", va="center", size=7, color=GREY)
        axes.set_yticks(tops[:-1], [kernel.kind for kernel in shown], size=8)
        axes.spines[:].set_visible(False)
        handles = [Patch(facecolor=colour, edgecolor=GREY, label=role) for role, (colour, _) in _ROLES.items()]
        legend_above(axes, handles, 4)
    return fig


def quantisation_error(report: QuantizeReport) -> Figure:
    """The error of each product that `wb.quantize` changed: of its result if it had samples, and else of its weight."""
    if not isinstance(report, QuantizeReport):
        raise WorkbenchError("This figure draws the report of wb.quantize.")
    errors = 100 * np.array([each.error if report.samples else each.weight_error for each in report.layers], float)
    if np.isnan(errors).all():
        raise WorkbenchError("No error was measured: these products have no weights, and there was no calibration=.")
    what, worst = "result" if report.samples else "weight", int(np.argmax(np.nan_to_num(errors)))
    title = f"'{shortened(report.layers[worst].name, 40)}' loses most: {errors[worst]:.1f}% of its {what}"
    with figure(title, f"Each product alone, on float32 inputs. {report._headline()}.", 3.4) as fig:
        axes = fig.subplots()
        for kind, (colour, marker) in _KINDS.items():
            if own := [at for at, each in enumerate(report.layers) if each.kind == kind and np.isfinite(errors[at])]:
                axes.plot(own, errors[own], marker, color=colour, markersize=5, label=kind)
        axes.set(xlabel="Products, in running order", ylabel=f"Error of the {what} (%)", ylim=(0, None))
        legend_above(axes, axes.lines, 5)
        axes.grid(axis="y")
    return fig


def side_by_side(record: Record) -> Figure:
    """The size, accuracy and latency of each model of `wb.measure.compare_models`."""
    check_kind(record, "tradeoff")
    rows, peer = record.tables["models"], record.tables["engines"][0]["median_ms"]
    ours, peers = len(rows), scored_peers(record)
    rows = [*rows, *(row | {"series": ENGINES[row["engine"]]} for row in map(dict, peers))]
    first, best = rows[0], fastest(rows)
    title = f"The fastest is '{shortened(best['series'])}'{level_with(best, rows, 'series')}"
    if not speedup(best, first).is_open:
        title += f", {compared(best, first, repr(shortened(first['series'])))}"
    legend = f"On our kernels{', but for the peers' * bool(peers)}. Dashed: ONNX Runtime on the first. "
    legend += "Whiskers: the 95% interval, and quartiles"
    with figure(title, caption(record, legend), 1.7 + 0.4 * len(rows)) as fig:
        size, right, time = panels(fig, [1, 1, 1], sharey=True)
        bars(size, 1e-6 * spread_of(rows[:ours], *["bytes"] * 3), GREY, three_digits)
        bars(right, 100 * spread_of(rows, "accuracy_low", "accuracy", "accuracy_high"), GREEN, "{:.1f}")
        colours = [BLUE] * ours + [ENGINE_STYLES[row["engine"]][0] for row in peers]
        bars(time, spread_of(rows, "q1_ms", "median_ms", "q3_ms"), colours, three_digits)
        time.axvline(peer, color=RED, linestyle="--")
        names = [shortened(row["series"]) + " (outputs differ)" * (row["agrees"] is False) for row in rows]
        size.set(xlabel="Weights (MB)", yticks=range(len(rows)), yticklabels=names, ylim=(len(rows) - 0.4, -0.6))
        right.set(xlabel="Top-1 accuracy (%)", xlim=(0, 120), xticks=[0, 50, 100])
        time.set(xlabel="Latency (ms)", xlim=(0, max(1.05 * peer, 1.08 * time.get_xlim()[1])))
    return fig
