"""What the methods that run the model need of it, and of its samples."""

from __future__ import annotations

import onnx_ir as ir

from workbench._errors import WorkbenchError
from workbench.compress._pruning import Pruning
from workbench.graph._model import Model
from workbench.graph._session import refuse_sticks
from workbench.passes._pipeline import optimize


def prepared(model: Model) -> Model:
    """With each layer's padding, bias and batch normalisation in the layer itself, in standard operators."""
    refuse_sticks(model._ir.graph)
    return optimize(model).model


def check_float32(pruning: Pruning) -> None:
    for target in pruning.targets:
        target.rows()  # refuses NaN
        if target.layer.weight.dtype != ir.DataType.FLOAT:
            raise WorkbenchError(f"'{target.layer.name}' is not float32, so it can be pruned by magnitude only.")
