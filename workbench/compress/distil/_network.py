"""An ONNX classifier as something that PyTorch can train, and its weights back again."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from workbench._errors import WorkbenchError, listed
from workbench.compress.distil._torch_ops import OPERATORS
from workbench.graph._layers import as_layer
from workbench.graph._nodes import (
    attributes,
    constant,
    dims_of,
    held_by,
    is_op,
    name_of,
    only_reader,
    operand,
    required,
)

TYPICAL = 0.1  # the root mean square that a normalised weight starts with
_EPSILON = 1e-5
_LEARNED = {"Add": (0, 1), "BatchNormalization": (1, 2), "LayerNormalization": (1, 2)}  # inputs, besides a layer's

Feeds = Mapping[str, np.ndarray]


@dataclass
class _Norm:
    gain: Tensor
    shift: Tensor
    mean: Tensor
    variance: Tensor


class Network:
    """It gives the scores of the graph's first output, before any final Softmax."""

    def __init__(self, model: ir.Model, device: torch.device) -> None:
        graph, self._device = model.graph, device
        if unknown := {n.op_type: n.name for n in graph if not is_op(n, "Constant", *OPERATORS)}:
            raise WorkbenchError(
                f"Retraining has no gradient for {listed(unknown)}, as in the node '{next(iter(unknown.values()))}'. "
                "wb.prune with calibration= takes any operator."
            )
        last = graph.outputs[0].producer()
        while last and is_op(last, "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"):
            last = required(last, 0).producer()
        self.drops_softmax = is_op(last, "Softmax")
        self._scores = required(last, 0) if last and self.drops_softmax else graph.outputs[0]
        self._nodes = [node for node in graph if not is_op(node, "Constant")]
        common = {"opset": model.opset_imports[""], "batch": (dims_of(graph.inputs[0]) or [None])[0]}
        self._given = {node: attributes(node) | common | {"outputs": len(node.outputs)} for node in self._nodes}
        self._inputs = {name_of(value): value for value in graph.inputs}
        read = dict.fromkeys(value for node in self._nodes for value in node.inputs if value)
        self.tensors = {value: self._tensor(recipe.evaluate()) for value in read if (recipe := held_by(value))}
        self._norms: dict[ir.Node, _Norm] = {}

    def __call__(self, feeds: Feeds, training: bool = False, watch: Callable[..., object] = lambda *_: None) -> Tensor:
        values = self.tensors | {self._inputs[name]: self._tensor(array) for name, array in feeds.items()}
        for node in self._nodes:
            inputs, norm = [values[value] if value else None for value in node.inputs], self._norms.get(node)
            try:
                result = OPERATORS[node.op_type](self._given[node], *(inputs[:2] if norm else inputs))
            except (RuntimeError, ValueError, TypeError, KeyError, IndexError) as error:
                raise WorkbenchError(f"PyTorch cannot run the {node.op_type} node '{node.name}': {error}") from error
            if isinstance(result, Tensor) and norm:
                statistics = norm.mean, norm.variance, norm.gain, norm.shift
                result = torch.nn.functional.batch_norm(result, *statistics, training, eps=_EPSILON)
            watch(node, result)
            values.update(zip(node.outputs, [result] if isinstance(result, Tensor) else result, strict=False))
        return values[self._scores].flatten(1)

    def add_norms(self, batches: Iterable[Feeds]) -> None:
        """Put a batch normalisation after each convolution, such that the results stay as they are.

        An exported model has had its own folded away, and without them a heavily pruned network hardly recovers.
        """
        moments: dict[ir.Node, list[Tensor]] = {node: [] for node in self._nodes if _takes_a_norm(node)}

        def watch(node: ir.Node, result: Tensor) -> None:
            if node in moments:
                channels = result.transpose(0, 1).flatten(1).double()
                moments[node].append(torch.stack([channels.mean(1), channels.square().mean(1)]))

        for feeds in batches:
            self(feeds, watch=watch)
        for node, seen in moments.items():
            first, second = torch.stack(seen).mean(0)
            mean, variance = first.float(), (second - first**2).clamp(min=0).float()
            weight, bias = self.tensors[required(node, 1)], self.tensors[b] if (b := operand(node, 2)) else 0
            size = weight.flatten(1).square().mean(1).sqrt()
            scale = torch.where(size > 1e-12, TYPICAL / size, 1)
            weight *= _along_rows(scale, weight)
            variance *= scale**2
            self._norms[node] = _Norm((variance + _EPSILON).sqrt() / scale, mean, scale * (mean - bias), variance)

    def parameters(self) -> dict[str, Tensor]:
        return {name_of(value): self.tensors[value] for value in self._learned()} | self._of_norms("gain", "shift")

    def statistics(self) -> dict[str, Tensor]:
        return self._of_norms("mean", "variance")

    def _of_norms(self, *keys: str) -> dict[str, Tensor]:
        return {f"{node.name}/{key}": getattr(norm, key) for node, norm in self._norms.items() for key in keys}

    @torch.no_grad()
    def folded(self) -> tuple[dict[ir.Value, np.ndarray], dict[ir.Node, np.ndarray]]:
        """What it has learned, by constant, and the new bias of each convolution that had a norm."""
        learned, biases = {value: self.tensors[value] for value in self._learned()}, {}
        for node, norm in self._norms.items():
            scale, weight = norm.gain / (norm.variance + _EPSILON).sqrt(), learned[required(node, 1)]
            learned[required(node, 1)] = weight * _along_rows(scale, weight)
            biases[node] = to_numpy(norm.shift - norm.mean * scale)
        return {value: to_numpy(tensor) for value, tensor in learned.items()}, biases

    def _learned(self) -> Iterator[ir.Value]:
        for node in self._nodes:
            positions = (1,) if node in self._norms else (1, 2) if as_layer(node) else _LEARNED.get(node.op_type, ())
            for value in filter(None, (operand(node, position) for position in positions)):
                tensor = None if value.is_graph_input() else self.tensors.get(value)
                if tensor is not None and tensor.is_floating_point() and (tensor.numel() > 1 or as_layer(node)):
                    yield value

    def _tensor(self, array: np.ndarray) -> Tensor:
        tensor = torch.tensor(array, device=self._device)
        return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


def to_numpy(tensor: Tensor) -> np.ndarray:
    return tensor.detach().contiguous().cpu().numpy()


def _takes_a_norm(node: ir.Node) -> bool:
    own = all(only_reader(value) and constant(value) for value in node.inputs[1:] if value)
    return is_op(node, "Conv") and own and as_layer(node) is not None


def _along_rows(vector: Tensor, weight: Tensor) -> Tensor:
    return vector.reshape(-1, *[1] * (weight.ndim - 1))
