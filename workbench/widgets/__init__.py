"""Controls for notebooks. Each shows the result of one call, and keeps it in `.result`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from workbench.graph._model import Model, check_model
from workbench.runtime._feeds import Shapes
from workbench.zoo import Dataset

if TYPE_CHECKING:
    from workbench.widgets._panel import Panel

__all__ = ["pass_switches", "pruning_slider"]


def pass_switches(model: Model, *, shapes: Shapes | None = None) -> Panel:
    """A checkbox for each pass. Shows what `wb.optimize` does with those that are ticked."""
    from workbench.widgets._passes import PassSwitches  # loads ipywidgets and IPython

    check_model(model)
    return PassSwitches(model, shapes)


def pruning_slider(
    model: Model, sparsity: float = 0.8, *, shapes: Shapes | None = None, data: Dataset | None = None
) -> Panel:
    """A slider for `wb.prune`. Shows the sparsity patterns, and each engine's latency and accuracy on `data`."""
    from workbench.widgets._pruning import PruningSlider

    check_model(model)
    return PruningSlider(model, sparsity, shapes, data)
