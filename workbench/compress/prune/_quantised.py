"""Pruning a layer that is in int8: it is given float weights meanwhile, which then go back onto its grid."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from workbench.graph._layers import Layer, as_layer, as_quantised_layer
from workbench.graph._nodes import attributes, constant, count_uses, is_op, operand, required
from workbench.passes._editor import Editor


def symmetric_layer(node: ir.Node) -> Layer | None:
    """One in int8 with at most a scale for each channel, in which the number 0 is the weight 0."""
    layer = as_quantised_layer(node)
    return layer if layer and _is_plain(required(node, 1).producer(), layer.output_axis) else None


class InFloats:
    """The layers that read one quantised weight."""

    def __init__(self, layers: Sequence[Layer], editor: Editor) -> None:
        self._layers, self._editor, first = layers, editor, layers[0]
        self._sources = {(each.node, 1): required(each.node, 1) for each in layers}
        for layer in layers:
            bias = operand(layer.node, 2)
            if bias and len(layers) == count_uses(bias) == 1 and _is_plain(bias.producer(), 0):
                self._sources[layer.node, 2] = bias
        floats = {}
        for value in dict.fromkeys(self._sources.values()):
            numbers, scales = _parts(value, first.output_axis if value is required(first.node, 1) else 0)
            floats[value] = editor.add_constant(
                value, f"{value.name}.float", ir.Tensor((numbers * scales).astype(scales.dtype))
            )
        for (node, position), value in self._sources.items():
            editor.set_input(node, position, floats[value])
        self.layers = list(filter(None, (as_layer(each.node) for each in layers)))

    def put_back(self) -> None:
        """A channel whose weights have grown gets coarser steps, so that they and their pairs keep their bounds."""
        first, axis = self._layers[0], self._layers[0].output_axis
        old, scales = _parts(self._sources[first.node, 1], axis)
        floats = _values(required(first.node, 1))
        wanted, growth = old * (floats != 0), np.ones(scales.shape, np.float32)
        if not np.array_equal((wanted * scales).astype(floats.dtype), floats):  # it was refitted
            wanted = floats / np.where(scales == 0, 1, scales)
            growth = np.maximum(
                _sizes(wanted, axis, scales.shape) / np.clip(_sizes(old, axis, scales.shape), 63, 127), 1
            )
        for (node, position), value in self._sources.items():
            if position == 2:
                own = (scale := _parts(value, 0)[1]) * (growth.ravel() if scale.size == growth.size else 1)
                self._put(value, np.rint(_values(required(node, 2)) / own).clip(-(2**30), 2**30), own)
            elif node is first.node:
                self._put(value, np.rint(wanted / growth), scales * growth)
            self._editor.set_input(node, position, value)
        for node in (each.node for each in self._layers):
            layer = as_quantised_layer(node)
            assert layer is not None
            layer.record_zeros(layer.share_of_zeros(layer.weight.evaluate()))

    def _put(self, value: ir.Value, numbers: np.ndarray, scales: np.ndarray) -> None:
        node = value.producer()
        assert node is not None
        for position, array in enumerate((numbers, scales)):
            old = _values(held := required(node, position))
            new = array.astype(old.dtype).reshape(old.shape)
            self._editor.swap_constant(held, [(node, position)], ir.Tensor(new))


def _is_plain(node: ir.Node | None, axis: int) -> bool:
    if node is None or not is_op(node, "DequantizeLinear") or attributes(node).get("block_size"):
        return False
    if not all(constant(value) for value in node.inputs if value):
        return False
    numbers, scales, *zeros = (_values(value) for value in node.inputs if value)
    along = scales.size == 1 or node.attributes.get_int("axis", 1) % numbers.ndim == axis
    return along and numbers.dtype in (np.int8, np.int32) and not any(zero.any() for zero in zeros)


def _parts(value: ir.Value, axis: int) -> tuple[np.ndarray, np.ndarray]:
    """The numbers behind a DequantizeLinear, and scales that broadcast to them."""
    node = value.producer()
    assert node is not None
    numbers, scales = (_values(required(node, at)) for at in (0, 1))
    return numbers, scales.reshape([-1 if at == axis else 1 for at in range(numbers.ndim)])


def _sizes(weight: np.ndarray, axis: int, shape: Sequence[int]) -> np.ndarray:
    """For each scale, the largest number or sum of a pair of neighbouring inputs."""
    rows = weight.swapaxes(0, axis).astype(np.float32)
    pairs = np.abs(rows[:, :-1:2] + rows[:, 1::2]).reshape(len(rows), -1).max(1, initial=0)
    sizes = np.maximum(np.abs(rows).reshape(len(rows), -1).max(1), pairs)
    return (sizes if np.prod(shape) > 1 else sizes.max()).reshape(shape)


def _values(value: ir.Value) -> np.ndarray:
    recipe = constant(value)
    assert recipe is not None
    return recipe.evaluate()
