from __future__ import annotations

from typing import Any

import ipywidgets

from workbench import measure, plots
from workbench.compress._prune import prune
from workbench.compress.prune._patterns import check_sparsity
from workbench.graph._model import Model, Result
from workbench.runtime._feeds import Shapes
from workbench.widgets._panel import Panel, image
from workbench.zoo import Dataset

_ENGINES = ("numpy", "scipy", "onnxruntime", "workbench")


class PruningSlider(Panel):
    def __init__(self, model: Model, sparsity: float, shapes: Shapes | None, data: Dataset | None) -> None:
        self._model, self._shapes, self._data = model, shapes, data
        self._slider = ipywidgets.FloatSlider(
            check_sparsity(sparsity),
            min=0,
            max=1,
            step=0.05,
            description="Zeros",
            readout_format=".0%",
            continuous_update=False,
            layout={"width": "28em"},
        )
        self._scope = ipywidgets.Dropdown(
            options={"by each layer's size": "size", "over all layers": "global", "in each layer": "layer"},
            description="Counted",
            layout={"width": "18em"},
        )
        controls = [self._slider, self._scope]
        super().__init__(controls, ipywidgets.HBox(controls))

    def _compute(self) -> tuple[Result[Any], str]:
        result = prune(self._model, self._slider.value, scope=self._scope.value)
        self._say(f"Compiling and measuring at {result.report.sparsity:.0%} zeros…")
        record = measure.benchmark(result.model, self._shapes, engines=_ENGINES, data=self._data, seconds=0.5)
        return result, image(plots.latency(record)) + image(plots.sparsity_patterns(result.model))
