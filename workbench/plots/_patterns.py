"""Where a model's zeros are."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from workbench.graph._model import Model, check_model
from workbench.measure._record import Record
from workbench.measure._snapshots import CORNER, zeros_of
from workbench.plots._figure import figure, is_narrow
from workbench.plots._parts import caption, check_kind, spread_of
from workbench.plots._style import BLUE, shortened

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def sparsity_patterns(model: Model | Record, layers: Iterable[str] | None = None) -> Figure:
    """A corner of four weight matrices, from early to late, above the share of zeros in each layer.

    `layers` is as in `wb.prune`.
    """
    from matplotlib import colors, ticker

    if not isinstance(model, Record):
        check_model(model)
        model = zeros_of(model, layers)
    check_kind(model, "zeros")
    chosen = model.tables["masks"]
    rows, columns, zeros = spread_of(chosen, "rows", "columns", "zeros")
    sizes, shown = rows * columns, [index for index, layer in enumerate(chosen) if layer["corner"]]

    title = f"{np.average(zeros, weights=sizes):.0%} of the {sizes.sum():,.0f} weights in these layers are zero"
    legend = f"A dark cell is a weight that is kept; a row is an output channel. At most {CORNER}x{CORNER} are shown"
    with figure(title, caption(model, legend), 4.4) as fig:
        grid = fig.add_gridspec(2, len(shown), height_ratios=[2, 1])
        for column, index in enumerate(shown):
            layer, axes = chosen[index], fig.add_subplot(grid[0, column])
            kept, palette = [list(map(int, line)) for line in layer["corner"].split()], ["white", BLUE]
            axes.imshow(kept, cmap=colors.ListedColormap(palette), vmin=0, vmax=1, interpolation="nearest")
            name = f"{index + 1}: {shortened(layer['name'], 9 if is_narrow() else 18)}"
            axes.set_title(f"{name}\n{rows[index]:.0f} x {columns[index]:.0f}", size=9)
            axes.set(xticks=[], yticks=[], anchor="N")
            axes.spines[:].set_visible(True)
        axes = fig.add_subplot(grid[1, :])
        axes.bar(np.arange(len(chosen)) + 1, 100 * zeros, color=BLUE)
        axes.set(xlabel="Layer", ylabel="Zeros (%)", ylim=(0, 100), xlim=(0.3, len(chosen) + 0.7))
        axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(axis="y")
    return fig
