"""Pictures of a lazy constant's chain, and of where stickification puts a tensor."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from workbench._arithmetic import ceil_div
from workbench._display import counted, in_bytes
from workbench._errors import WorkbenchError
from workbench.constants._constant import Constant, place_of
from workbench.constants._recipe import Recipe, literal
from workbench.constants._stickified import Stickified
from workbench.constants._sticks import PAGE, PAGE_BYTES, STICK
from workbench.constants._stream import materialize
from workbench.measure._record import Record
from workbench.plots._figure import figure
from workbench.plots._parts import check_kind
from workbench.plots._style import BLUE, GREY, INK, PALE, SKY, shortened

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_COLUMNS, _MOST_STEPS, _CORNER = 5, 20, 8
_MOST_PAGES = 12


def chain(constant: Constant) -> Figure:
    """Each step of a constant, with a corner of its values. Only those corners are read."""
    if not isinstance(constant, Constant):
        raise WorkbenchError(f"Expected a wb.Constant, as in model.constants, not a {type(constant).__name__}.")
    steps = list(constant._recipe.walk(stop=lambda step: step.stored))
    numbers, shown = {step: number for number, step in enumerate(steps, 1)}, steps[-_MOST_STEPS:]
    pending, held = constant.pending, sum(step.stored.resident for step in steps if step.stored)
    title = f"A constant of {in_bytes(constant.nbytes)}: {counted(pending, 'pending step')}, {in_bytes(held)} in memory"
    caption = f"The first {_CORNER}x{_CORNER} values of the last two axes. Red is positive and blue is negative."
    caption += f" The first {len(steps) - len(shown):,} steps are left out." * (len(shown) < len(steps))
    columns = len(shown) if len(shown) <= _COLUMNS + 1 else _COLUMNS
    rows = ceil_div(len(shown), columns)
    with figure(title, caption, 0.8 + 2 * rows) as fig:
        for position, step in enumerate(shown, 1):
            axes = fig.add_subplot(rows, columns, position)
            operands = [] if step.stored else [str(numbers[operand]) for operand in step.operands]
            of = f"({', '.join(operands[:3])}{', …' * (len(operands) > 3)})" if operands else ""
            axes.set_title(f"{numbers[step]}: {shortened(step.label, 14)}{of}", size=9)
            _draw_corner(axes, step)
            shape = shortened(" x ".join(map(str, step.shape)) or "scalar", 22)
            axes.set_xlabel(f"{shape}\n{step.dtype.numpy()}, {place_of(step)}", size=8)
            axes.spines[:].set(visible=True, linestyle="-" if step.stored else (0, (3, 3)), color=INK)
    return fig


def _draw_corner(axes: Axes, step: Recipe) -> None:
    for axis, n in enumerate(step.shape):
        step = step.slice(axis, range(min(n, _CORNER if axis >= len(step.shape) - 2 else 1)))
    if all(step.shape):
        values = np.atleast_2d(materialize(step).reshape(step.shape[-2:]).real.astype(np.float64))
        most = np.abs(values[np.isfinite(values)]).max(initial=0) or 1
        axes.imshow(values, cmap="RdBu_r", vmin=-most, vmax=most)
        if values.size == 1:
            axes.text(0.8, 0, f"{values.item():.4g}", va="center", size=9)
    axes.set(xticks=[], yticks=[], xlim=(-0.5, _CORNER - 0.5), ylim=(_CORNER - 0.5, -0.5), aspect="equal")


def stick_layout(data: Stickified | Record) -> Figure:
    """Which block of the tensor goes to which page, and how much of each page is padding. No value is read."""
    from matplotlib.patches import Rectangle

    if isinstance(data, Record):
        check_kind(data, "sticks")
        data = Stickified(literal(0, np.float32).expand(*data.settings["shape"]), data.settings["layout"])
    if not isinstance(data, Stickified):
        raise WorkbenchError(f"Expected the result of wb.stickify, not a {type(data).__name__}.")
    if not data.nbytes:
        raise WorkbenchError(f"A tensor of shape {list(data.shape)} has no pages.")
    geometry, pages = data._geometry, data.nbytes // PAGE_BYTES
    (d4, d3, d2, d1), shown = geometry.extents, min(pages, _MOST_PAGES)
    caption = (
        f"The extents are D4={d4}, D3={d3}, D2={d2}, D1={d1}. A row of a page is a stick: {STICK} DLFloat16 values. "
        f"A page is {PAGE} sticks, in {PAGE_BYTES} bytes. Grey is padding."
    ) + f" The first {shown} pages are shown." * (shown < pages)

    def block(axes: Axes, x: int, y: int, width: int, height: int, page: int) -> None:
        axes.add_patch(Rectangle((x, y), width, height, facecolor=SKY, edgecolor=BLUE))
        axes.text(x + 2, y + 1, str(page), va="top", size=8)

    with figure(data._headline(), caption, 4.2) as fig:
        tensor, memory = fig.subplots(1, 2)
        for page in range(shown):
            at = dict(zip(geometry.order, np.unravel_index(page, geometry.stored_shape[:-2]), strict=False))
            row, column = PAGE * int(at[2]), STICK * int(at[4])
            width, height = min(STICK, d1 - column), min(PAGE, d2 - row)
            block(tensor, column, int(at[0] * d3 + at[1]) * d2 + row, width, height, page)
            x, y = page % 3 * (STICK + 8), page // 3 * (PAGE + 8)
            memory.add_patch(Rectangle((x, y), STICK, PAGE, facecolor=PALE, edgecolor=GREY))
            block(memory, x, y, width, height, page)
        for axes in (tensor, memory):
            axes.autoscale_view()
            axes.invert_yaxis()
        tensor.set(title="The tensor, by page", xlabel="D1", ylabel="D4 x D3 x D2" if d4 * d3 > 1 else "D2")
        memory.set(title="The pages, in the order of memory", aspect="equal", anchor="N")
        memory.set_axis_off()
    return fig
