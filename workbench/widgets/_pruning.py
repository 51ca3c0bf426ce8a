from __future__ import annotations

from typing import Any

from workbench import measure, plots
from workbench.compress._prune import prune
from workbench.compress.prune._patterns import check_sparsity
from workbench.graph._model import Model, Result
from workbench.runtime._feeds import Shapes
from workbench.widgets._panel import Panel, image, menu
from workbench.zoo import Dataset

_ENGINES = ("numpy", "scipy", "onnxruntime", "workbench")


class PruningSlider(Panel):
    def __init__(self, model: Model, sparsity: float, shapes: Shapes | None, data: Dataset | None) -> None:
        self._model, self._shapes, self._data = model, shapes, data
        scopes = {"by each layer's size": "size", "over all layers": "global", "in each layer": "layer"}
        controls = {
            "sparsity": {"kind": "share", "label": "Zeros"},
            "scope": menu("Counted", scopes),
            "layers": menu("Layers", {"default": None, "all": "all"}),
        }
        super().__init__(controls, sparsity=check_sparsity(sparsity), scope="size", layers=None)

    def _compute(self, sparsity: float, scope: str, layers: str | None) -> tuple[Result[Any], str]:
        result = prune(self._model, sparsity, scope=scope, layers=layers)
        record = measure.benchmark(result.model, self._shapes, engines=_ENGINES, data=self._data, seconds=0.5)
        return result, image(plots.latency(record)) + image(plots.sparsity_patterns(result.model, layers=layers))
