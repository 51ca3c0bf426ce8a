"""Where a model's zeros are."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from workbench.compress._prunable import prunable_layers
from workbench.graph._model import Model, check_model
from workbench.plots._style import BLUE, figure, shortened

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PANELS, _SIDE = 4, 64


def sparsity_patterns(model: Model, layers: Iterable[str] | None = None) -> Figure:
    """A corner of four weight matrices, from early to late, above the share of zeros in each layer.

    `layers` is as in `wb.prune`.
    """
    from matplotlib import colors, ticker

    check_model(model)
    chosen = prunable_layers(model.to_ir(), layers)
    sizes = np.array([np.prod(layer.weight.shape) for layer in chosen])
    zeros = np.array([np.mean(layer.matrix() == 0) for layer in chosen])
    shown = np.unique(np.linspace(0, len(chosen) - 1, _PANELS).round().astype(int))

    title = f"{np.average(zeros, weights=sizes):.0%} of the {sizes.sum():,} weights in these layers are zero"
    caption = f"A dark cell is a weight that is kept; a row is an output channel. At most {_SIDE}x{_SIDE} are shown."
    with figure(title, caption, 4.4) as fig:
        grid = fig.add_gridspec(2, len(shown), height_ratios=[2, 1])
        for column, index in enumerate(shown):
            kept, axes = chosen[index].matrix() != 0, fig.add_subplot(grid[0, column])
            palette = colors.ListedColormap(["white", BLUE])
            axes.imshow(kept[:_SIDE, :_SIDE], cmap=palette, vmin=0, vmax=1, interpolation="nearest")
            axes.set_title(f"{index + 1}: {shortened(chosen[index].name, 18)}\n{len(kept)} x {kept.shape[1]}", size=9)
            axes.set(xticks=[], yticks=[], anchor="N")
            axes.spines[:].set_visible(True)
        axes = fig.add_subplot(grid[1, :])
        axes.bar(np.arange(len(chosen)) + 1, 100 * zeros, color=BLUE)
        axes.set(xlabel="Layer", ylabel="Zeros (%)", ylim=(0, 100), xlim=(0.3, len(chosen) + 0.7))
        axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(axis="y")
    return fig
