"""The calls that open a widget. Each checks its arguments, and only then loads ipywidgets and IPython."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from workbench.compress._samples import listed_samples
from workbench.graph._model import Model, check_model
from workbench.measure._configuration import Configuration
from workbench.measure._inputs import Inputs
from workbench.measure._layouts import trace_layouts
from workbench.measure._trials import GivenFeeds
from workbench.plots._memory_order import check_small_shape
from workbench.runtime._feeds import Feeds, Shapes
from workbench.zoo import Dataset

if TYPE_CHECKING:
    from workbench.widgets._panel import Panel
    from workbench.widgets.explorer._widget import Explorer


def explore(
    model: Model,
    *,
    shapes: Shapes | None = None,
    data: Dataset | None = None,
    feeds: GivenFeeds | None = None,
    calibration: Iterable[Feeds] | None = None,
    **settings: Any,
) -> Explorer:
    """The pass explorer: toggle passes, prune and quantise, and see the graph, the error, the memory and the speed.

    shapes:      of the inputs, where they are not static. By default those of `wb.measure.example_feeds`.
    data:        pictures to run on. With labels, accuracy is measured too.
    feeds:       to compare results on, or a list of several, in place of made-up ones. The first are timed.
    calibration: samples for quantising, and for pruning by reconstruction.
    settings:    where the controls start: passes, disable, options, layout, constants, sparsity, pattern, scope,
                 reconstruct, weights, activations, layers, backend, threads and schedules.
    """
    from workbench.widgets.explorer._widget import Explorer

    check_model(model)
    configuration = Configuration.of(settings)
    return Explorer(model, Inputs.of(model, shapes, data, feeds), listed_samples(calibration), configuration)


def pass_switches(model: Model, *, shapes: Shapes | None = None, feeds: GivenFeeds | None = None) -> Panel:
    """A checkbox for each pass. Shows what `wb.optimize` does with those that are ticked."""
    from workbench.widgets._passes import PassSwitches

    check_model(model)
    return PassSwitches(model, shapes, feeds)


def pruning_slider(
    model: Model, sparsity: float = 0.8, *, shapes: Shapes | None = None, data: Dataset | None = None
) -> Panel:
    """A slider for `wb.prune`. Shows the sparsity patterns, and each engine's latency and accuracy on `data`."""
    from workbench.widgets._pruning import PruningSlider

    check_model(model)
    return PruningSlider(model, sparsity, shapes, data)


def permutations(shape: Sequence[int] = (1, 3, 2, 4)) -> Panel:
    """Two permutations to compose. Shows a small tensor in the memory order that they give together."""
    from workbench.widgets._layouts import Permutations

    return Permutations(check_small_shape(shape))


def layout_steps(model: Model, *, shapes: Shapes | None = None, layout: str | None = "channels_last") -> Panel:
    """A slider over the steps of `wb.measure.trace_layouts`. Shows the graph, coloured by layout."""
    from workbench.widgets._layouts import LayoutSteps

    return LayoutSteps(trace_layouts(model, shapes, layout=layout))
