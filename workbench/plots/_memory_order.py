"""A small tensor's elements, where they stand and where they lie in memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from workbench._arithmetic import ceil_div
from workbench._errors import WorkbenchError, check_count
from workbench.graph._dim_order import DimOrder, resolve_order
from workbench.graph._permutations import inverse, permute
from workbench.plots._figure import figure
from workbench.plots._style import BLUE, GREEN, GREY, INK, ORANGE, PURPLE, RED, SKY, tint

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_NAMES = {1: "C", 2: "NC", 3: "NCW", 4: "NCHW", 5: "NCDHW"}
_COLOURS = (BLUE, ORANGE, GREEN, PURPLE, RED, SKY)
_MOST_ELEMENTS, _ROW = 96, 24
_GAP, _LABEL = 0.5, 0.7  # in cells: between matrices, and above them


def memory_order(shape: Sequence[int] = (1, 3, 2, 4), order: DimOrder = "channels_last") -> Figure:
    """A tensor of up to 96 elements in logical order and in memory order, with its strides.

    `order` is "channels_first", "channels_last", or the axes as they lie in memory, from the outermost in.
    """
    shape = check_small_shape(shape)
    perm, names = resolve_order("order", order, len(shape)), axis_names(len(shape))
    lying = permute(shape, perm)
    offsets = np.arange(math.prod(shape)).reshape(lying).transpose(inverse(perm))
    strides = permute([math.prod(lying[place + 1 :]) for place in range(len(shape))], inverse(perm))
    channels = np.indices(shape)[names.index("C")]

    # The last two axes make a matrix. The matrices go on in reading order.
    rows, columns = (1, *shape)[-2:]
    across = min(max(1, int((_ROW + _GAP) // (columns + _GAP))), math.prod(shape[:-2]))
    if len(shape) > 2 and shape[-3] <= across:
        across = across - across % shape[-3]
    heights = ceil_div(math.prod(shape[:-2]), across) * (rows + _LABEL), ceil_div(offsets.size, _ROW) * (1 + _LABEL)
    width = max(columns, min(offsets.size, _ROW), across * (columns + _GAP), _ROW / 2)
    title = f"In dim order {perm}, {''.join(permute(names, perm))}, the strides are {strides}"
    caption = (
        f"The shape is {shape}, {names}. Elements are numbered in logical order, and coloured by channel. "
        "Small numbers are offsets in memory. Strides and offsets count elements."
    )
    with figure(title, caption, 1.6 + min(7.6 / width * sum(heights), 14)) as fig:
        logical, memory = fig.subplots(2, height_ratios=heights)
        for number, index in enumerate(np.ndindex(shape)):
            matrix, (row, column) = number // (rows * columns), (0, *index)[-2:]
            x, y = matrix % across * (columns + _GAP), matrix // across * (rows + _LABEL)
            if row == column == 0:
                roomy = columns >= len(index) - 2
                label = _assigned(names, index[:-2]) if roomy else ",".join(map(str, index[:-2]))
                logical.text(x, y - 0.1, label, size=7, color=GREY)
            offset, colour = int(offsets[index]), _COLOURS[channels[index] % len(_COLOURS)]
            _cell(logical, x + column, y + row, number, colour)
            _cell(memory, x := offset % _ROW, y := offset // _ROW * (1 + _LABEL), number, colour)
            memory.text(x + 0.5, y - 0.1, str(offset), size=7, color=GREY, ha="center")
        for axes, name, height in zip((logical, memory), ("Logical order", "Memory order"), heights, strict=True):
            axes.set(xlim=(-0.05, width + 0.05), ylim=(height - _LABEL + 0.05, -_LABEL))
            axes.set_title(name, loc="left")
            axes.set_axis_off()
    return fig


def check_small_shape(shape: Sequence[int]) -> tuple[int, ...]:
    if not np.iterable(shape) or len(sizes := list(shape)) not in _NAMES:
        raise WorkbenchError(f"shape is one to five sizes, such as (1, 3, 2, 4), not {shape!r:.200}.")
    checked = tuple(check_count("Each size", size, _MOST_ELEMENTS) for size in sizes)
    if math.prod(checked) > _MOST_ELEMENTS:
        raise WorkbenchError(f"A tensor of shape {checked} is past the limit of {_MOST_ELEMENTS} elements to draw.")
    return checked


def axis_names(rank: int) -> str:
    return _NAMES[rank]


def _assigned(names: str, index: Sequence[int]) -> str:
    return " ".join(f"{name}={place}" for name, place in zip(names, index, strict=False))


def _cell(axes: Axes, x: float, y: float, number: int, colour: str) -> None:
    from matplotlib.patches import Rectangle

    axes.add_patch(Rectangle((x, y), 1, 1, facecolor=tint(colour), edgecolor=INK, linewidth=0.5))
    axes.text(x + 0.5, y + 0.53, str(number), ha="center", va="center", size=9)
