"""A teacher, and the students that it trains. This is where models go into PyTorch and come back."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from workbench._dataset import Dataset, check_scores
from workbench._errors import WorkbenchError
from workbench.compress._pool import Pool
from workbench.compress.distil._checkpoint import Checkpoint
from workbench.compress.distil._network import Network
from workbench.compress.distil._schedule import Schedule, Views
from workbench.compress.distil._setup import device_named, runs_together
from workbench.compress.distil._training import Trainer
from workbench.compress.prune._cutting import array_of, put_constant
from workbench.compress.prune._patterns import as_rows
from workbench.compress.prune._pruning import Pruning, put_bias
from workbench.graph._layers import layers_of
from workbench.graph._model import Model
from workbench.graph._nodes import constant, operand, required, static_shape
from workbench.passes._editor import Editor

_ROUNDED_RATE, _ROUNDED_BATCH = 4e-5, 16


@dataclass(frozen=True)
class Trained:
    views: int
    losses: tuple[float, ...]


class Teacher:
    def __init__(self, model: ir.Model, data: Dataset | Pool, device: str | None) -> None:
        """A dataset has labels, which are then learned too."""
        self._data, self._network = data, Network(model, device_named(device))
        self.is_on_gpu = self._network.device.type != "cpu"
        if isinstance(data, Pool):
            self._together = runs_together(self._network, [data[0], data[1]])
            return
        name, first = next(iter(self._network.outputs)), data._batch([0])
        self._together = runs_together(self._network, [first, data._batch([1])], fixed_batch(model))
        check_scores(name, self._network(first, [name])[name].numel(), data)
        if not self._together:
            raise WorkbenchError(
                f"PyTorch and ONNX Runtime disagree on '{name}' for a batch of two, so it cannot be retrained. "
                "Export the model with a symbolic batch, or use wb.prune with calibration=."
            )

    def train(
        self,
        editor: Editor,
        schedule: Schedule,
        until: float = math.inf,
        pruning: Pruning | None = None,
        start: Model | None = None,
        checkpoint: Checkpoint | None = None,
    ) -> Trained:
        """The editor's model, in place. It may `start` from the weights of a pruned copy."""
        student, views = Network(editor.model, self._network.device), Views(self._data, schedule)
        views.together = self._together
        for layer, own in _same_layers(editor.model, start._ir) if start else ():
            for value, given in zip(own.inputs[1:], layer.inputs[1:], strict=False):
                if value in student.tensors and (recipe := constant(given)):
                    tensor = student.tensors[value]
                    tensor.copy_(tensor.new_tensor(recipe.evaluate()).reshape(tensor.shape))
        trainer = Trainer(student, self._network, views, schedule, pruning)
        losses = trainer.run(until - time.monotonic(), checkpoint)
        _take_weights(student, editor, pruning)
        return Trained(trainer.views_seen, tuple(losses))

    def with_rounding(self, quantised: Model, schedule: Schedule, seconds: float) -> tuple[Model, Trained]:
        """After some steps through its very roundings, in which the biases and what is still in floats learn."""
        own = replace(schedule, epochs=None, minutes=seconds / 60, learning_rate=_ROUNDED_RATE)
        own = own if self.is_on_gpu else replace(own, batch=min(own.batch, _ROUNDED_BATCH))
        trained = self.train(editor := Editor(quantised.to_ir()), own, time.monotonic() + seconds)
        return Model(editor.model, quantised._label), trained


def fixed_batch(model: ir.Model) -> int:
    """To run one picture, it is filled with copies."""
    return (static_shape(model.graph.inputs[0]) or [1])[0]


def _same_layers(model: ir.Model, pruned: ir.Model) -> list[tuple[ir.Node, ir.Node]]:
    own = {layer.name: layer.node for layer in layers_of(model)}
    return [(layer.node, own[layer.name]) for layer in layers_of(pruned) if layer.name in own]


def _take_weights(network: Network, editor: Editor, pruning: Pruning | None) -> None:
    learned, biases = network.folded()
    for target in pruning.targets if pruning else ():
        assert pruning is not None
        pruning.put(target, as_rows(learned.pop(target.value), target.layer.output_axis))
    for value, array in learned.items():
        if constant(value):
            editor.swap_constant(value, list(value.uses()), ir.Tensor(array))
        elif (node := value.producer()) and operand(node, 1):  # a bias in steps
            steps = np.rint(array / array_of(required(node, 1)).astype(float)).clip(-(2**30), 2**30)
            put_constant(editor, node, 0, steps.astype(np.int32))
    for node, bias in biases.items():
        put_bias(editor, node, bias)
