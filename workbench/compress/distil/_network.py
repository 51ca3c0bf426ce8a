"""An ONNX graph as something that PyTorch can train, and its weights back again."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from workbench._errors import WorkbenchError
from workbench.backends._partition import cut_out
from workbench.compress._outputs import maker_of
from workbench.compress.distil._torch_ops import OPERATORS
from workbench.graph._layers import as_layer, may_be_layer
from workbench.graph._model import Model
from workbench.graph._nodes import (
    attributes,
    constant,
    dims_of,
    held_by,
    is_op,
    name_of,
    only_reader,
    operand,
    reads,
    required,
)
from workbench.graph._session import open_session

_TYPICAL = 0.1  # the root mean square that a normalised weight starts with
_EPSILON = 1e-5
_LEARNED = {"Add": (0, 1), "BatchNormalization": (1, 2), "LayerNormalization": (1, 2)}  # inputs, besides a layer's

Feeds = Mapping[str, np.ndarray]
Tensors = dict[str, Tensor]


@dataclass
class _Norm:
    gain: Tensor
    shift: Tensor
    mean: Tensor
    variance: Tensor

    def folded(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        scale = self.gain / (self.variance + _EPSILON).sqrt()
        return weight * _along_rows(scale, weight), self.shift - self.mean * scale


class Network:
    """Nodes that need no gradient, such as those that make a mask, may be of any operator: ONNX Runtime runs them."""

    def __init__(self, model: ir.Model, device: torch.device) -> None:
        self.model, self.device, graph = model, device, model.graph
        self.outputs = {name_of(value): _before_softmax(value) for value in graph.outputs}  # and what stands for each
        common = {"opset": model.opset_imports[""], "batch": (dims_of(graph.inputs[0]) or [None])[0]}
        self._given = {node: attributes(node) | common | {"outputs": len(node.outputs), "node": node} for node in graph}
        self._inputs = {name_of(value): value for value in graph.inputs}
        self._norms, self._borrowed = dict[ir.Node, _Norm](), dict[ir.Node, Callable[..., dict[str, np.ndarray]]]()
        read = dict.fromkeys([*(value for node in graph for value in reads(node)), *graph.outputs])
        self.tensors = {value: self._tensor(recipe.evaluate()) for value in read if (recipe := held_by(value))}
        self._nodes = []
        for node in (node for node in graph if not is_op(node, "Constant")):
            if is_op(node, "DequantizeLinear") and all(constant(value) for value in node.inputs if value):
                self.tensors[node.outputs[0]] = self._laid_out(self._apply(node, self.tensors, False)[0])
            else:
                self._nodes.append(node)
        self._sizes = {name_of(v): self.tensors[v].square().mean().sqrt().item() for v in self._learned()}
        self._last_readers = {value: node for node in self._nodes for value in reads(node)}

    def __call__(self, feeds: Feeds, wanted: Collection[str], live: bool = False) -> Tensors:
        """The values of these names. `live` norms go by the batch's own statistics."""
        values = self.tensors | {self._inputs[name]: self._tensor(array) for name, array in feeds.items()}
        for node in self._nodes:
            values.update(zip(node.outputs, self._apply(node, values, live), strict=False))
            for value in node.inputs:
                if value and self._last_readers[value] is node and value.name not in wanted:
                    values.pop(value, None)
        return {name_of(value): tensor for value, tensor in values.items() if value.name in wanted}

    def features(self) -> list[str]:
        """The sums of residual branches, or where there are none, what the layers read."""
        learned, sums, inputs = set(self._learned()), [], []
        for node in self._nodes:
            varying = [value for value in node.inputs if value in learned and value not in self.tensors]
            sums += [node.outputs[0]] * (is_op(node, "Add") and len(varying) == 2)
            inputs += varying[: may_be_layer(node)]
            if not learned.isdisjoint(node.inputs) and not is_op(node, "Shape"):
                learned.update(node.outputs)
        return list(dict.fromkeys(map(name_of, sums or inputs)))

    @torch.no_grad()
    def add_norms(self, batches: Iterable[Feeds]) -> None:
        """Put a batch normalisation after each convolution, such that the results stay as they are.

        An exported model has had its own folded away, and without them a heavily pruned network hardly recovers.
        """
        moments = {node: list[Tensor]() for node in self._nodes if _takes_a_norm(node)}
        for feeds in batches if moments else ():
            results = self(feeds, {name_of(node.outputs[0]) for node in moments})
            for node, seen in moments.items():
                channels = results.pop(name_of(node.outputs[0])).transpose(0, 1).flatten(1).double()
                seen.append(torch.stack([channels.mean(1), channels.square().mean(1)]))
        for node, seen in moments.items():
            first, second = torch.stack(seen).mean(0)
            mean, variance = first.float(), (second - first**2).clamp(min=0).float()
            weight, bias = self.tensors[required(node, 1)], self.tensors[b] if (b := operand(node, 2)) else 0
            size = weight.flatten(1).square().mean(1).sqrt()
            scale = torch.where(size > 1e-12, _TYPICAL / size, 1)
            weight *= _along_rows(scale, weight)
            variance *= scale**2
            self._sizes[name_of(required(node, 1))] = _TYPICAL
            self._norms[node] = _Norm((variance + _EPSILON).sqrt() / scale, mean, scale * (mean - bias), variance)

    def parameters(self) -> Tensors:
        return {name_of(value): self.tensors[value] for value in self._learned()} | self._of_norms("gain", "shift")

    def rate_for(self, weight: str) -> float:
        """Adam's steps do not shrink with a weight, so a small one that nothing normalises needs a lower rate."""
        return min(1.0, round(self._sizes[weight] / _TYPICAL, 2))

    def statistics(self) -> Tensors:
        return self._of_norms("mean", "variance")

    @torch.no_grad()
    def folded(self) -> tuple[dict[ir.Value, np.ndarray], dict[ir.Node, np.ndarray]]:
        """What it has learned, by constant, and the new bias of each convolution that had a norm."""
        learned, biases = {value: self.tensors[value] for value in self._learned()}, {}
        for node, norm in self._norms.items():
            learned[required(node, 1)], bias = norm.folded(learned[required(node, 1)])
            biases[node] = to_numpy(bias)
        return {value: to_numpy(tensor) for value, tensor in learned.items()}, biases

    def _apply(self, node: ir.Node, values: Mapping[ir.Value, Tensor], live: bool) -> Sequence[Tensor]:
        if not is_op(node, *OPERATORS):
            return self._by_onnx_runtime(node, {name_of(v): values[v] for v in reads(node) if v in values})
        inputs = [values[value] if value else None for value in node.inputs]
        if norm := self._norms.get(node):
            inputs[1:] = inputs[1:2] if live else norm.folded(values[required(node, 1)])
        try:
            result = OPERATORS[node.op_type](self._given[node], *inputs)
        except (RuntimeError, ValueError, TypeError, KeyError, IndexError) as error:
            raise WorkbenchError(f"PyTorch cannot run the {node.op_type} node '{node.name}': {error}") from error
        if isinstance(result, Tensor) and norm and live:
            statistics = norm.mean, norm.variance, norm.gain, norm.shift
            result = torch.nn.functional.batch_norm(result, *statistics, True, eps=_EPSILON)
        return [result] if isinstance(result, Tensor) else result

    def _by_onnx_runtime(self, node: ir.Node, inputs: Tensors) -> list[Tensor]:
        arrays = {name: to_numpy(x.float() if x.dtype == torch.bfloat16 else x) for name, x in inputs.items()}
        if node not in self._borrowed:
            given = [value for value in dict.fromkeys(reads(node)) if value.name in arrays and not constant(value)]
            piece = cut_out(self.model, [node], given, [value for value in node.outputs if value.name])
            for value in piece.graph.inputs:
                value.type = ir.TensorType(ir.DataType.from_numpy(arrays[name_of(value)].dtype))
            for value in (*piece.graph.inputs, *piece.graph.outputs):
                value.shape = value.const_value = None
            session = open_session(Model(piece, "node"), threads=1, optimized=False, spin=False)
            self._borrowed[node] = functools.partial(_picking, session.run, list(map(name_of, given)))
        outputs = self._borrowed[node](arrays)
        results = [self._tensor(outputs.get(name_of(value), np.empty(0, bool))) for value in node.outputs]
        if any(x.requires_grad for x in inputs.values()) and any(x.is_floating_point() for x in results):
            raise WorkbenchError(
                f"Retraining has no gradient for '{node.op_type}', as in the node '{node.name}'. "
                "wb.prune with calibration= takes any operator."
            )
        return results

    def _of_norms(self, *keys: str) -> Tensors:
        return {f"{node.name}/{key}": getattr(norm, key) for node, norm in self._norms.items() for key in keys}

    def _learned(self) -> Iterator[ir.Value]:
        """Of a layer in integers, only the bias: its weights are paired so that sums cannot saturate."""
        for node in self._nodes:
            of_layer = (1, 2) if as_layer(node) else (2,) if may_be_layer(node) else ()
            positions = (1,) if node in self._norms else of_layer or _LEARNED.get(node.op_type, ())
            for value in filter(None, (operand(node, position) for position in positions)):
                tensor = None if value.is_graph_input() else self.tensors.get(value)
                is_own = constant(value) or (of_layer and _is_bias_in_steps(value))
                if tensor is not None and tensor.dtype == torch.float32 and is_own and (tensor.numel() > 1 or of_layer):
                    yield value

    def _tensor(self, array: np.ndarray) -> Tensor:
        if not isinstance(array, np.ndarray | np.generic) or array.dtype.kind in "OSU":
            raise WorkbenchError("Retraining is for graphs of numbers, without strings or sequences.")
        known = array if array.dtype.kind in "fiub" else array.astype(np.float32)  # as for 4 bits
        return self._laid_out(torch.tensor(known, device=self.device))

    @staticmethod
    def _laid_out(tensor: Tensor) -> Tensor:
        return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


def to_numpy(tensor: Tensor) -> np.ndarray:
    return tensor.detach().contiguous().cpu().numpy()


def _picking(run: Callable[[Feeds], dict[str, np.ndarray]], names: list[str], arrays: Feeds) -> dict[str, np.ndarray]:
    return run({name: arrays[name] for name in names})


def _before_softmax(output: ir.Value) -> str:
    last = maker_of(output)
    return name_of(required(last, 0) if last and is_op(last, "Softmax") else output)


def _is_bias_in_steps(value: ir.Value) -> bool:
    node = value.producer()
    return node is not None and required(node, 0).dtype == ir.DataType.INT32 and operand(node, 2) is None


def _takes_a_norm(node: ir.Node) -> bool:
    own = all(only_reader(value) and constant(value) for value in node.inputs[1:] if value)
    layer = as_layer(node) if is_op(node, "Conv") and own else None
    return layer is not None and layer.weight.dtype == ir.DataType.FLOAT


def _along_rows(vector: Tensor, weight: Tensor) -> Tensor:
    return vector.reshape(-1, *[1] * (weight.ndim - 1))
