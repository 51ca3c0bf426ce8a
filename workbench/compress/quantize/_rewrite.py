"""Putting QuantizeLinear and DequantizeLinear round a product."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from workbench.compress.quantize._activations import LEAST_SCALE, Quantiser
from workbench.compress.quantize._convolution import Numbers
from workbench.compress.quantize._sites import Site
from workbench.compress.quantize._ties import Tie
from workbench.compress.quantize._weights import Grid, Rounded
from workbench.graph._layers import as_quantised_layer
from workbench.graph._nodes import attributes, constant, is_op, name_of, only_reader, operand, rank, required
from workbench.graph._quantisation import NIBBLES, dequantising
from workbench.passes._editor import Editor
from workbench.passes._permuting import set_argument

_VANISHING = ("Cast", "Dropout", "Expand", "Identity", "Pad")  # if they change nothing
Quantised = tuple[ir.Value, ir.Value | None]  # the operand, and a scale that the product's result still needs


class Rewriter:
    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._weights: dict[object, tuple[ir.Value, ...]] = {}
        self._shared: dict[tuple[ir.Value, int], Quantised] = {}

    def put_weight(self, site: Site, weight: Rounded) -> None:
        assert site.layer is not None
        node, shape, channels = site.node, site.layer.weight.shape, site.layer.output_axis
        name, grid = name_of(required(node, 1)), weight.grid

        def laid_out(matrix: np.ndarray) -> np.ndarray:
            return np.ascontiguousarray(matrix.reshape(*matrix.shape, *shape[2:]).swapaxes(0, channels))

        if grid.group:
            scales, given = laid_out(weight.scales), {"axis": 1 - channels, "block_size": grid.group}
        else:
            scales, given = weight.scales.reshape(-1 if grid.per_channel else ()), {"axis": channels}
        if (key := site.weight_key) not in self._weights:  # beside the weight, where all of its readers see them
            numbers = self._constant(key[0], f"{name}.quantised", laid_out(weight.numbers), grid.dtype)
            self._weights[key] = numbers, self._constant(key[0], f"{name}.scale", scales)
        result = self._add(node, f"{name}.dequantised", "DequantizeLinear", self._weights[key], **given)
        self._give_weight(site, result, name, grid)

    def put_table(self, site: Site, weight: Rounded, tie: Tie, factors: np.ndarray | None) -> None:
        """One constant serves the head and the lookups. Those undo the `factors` that smoothing put in it."""
        name, grid, dtype = name_of(tie.table), weight.grid, tie.head.weight.dtype
        scales = weight.scales if grid.group else weight.scales.reshape(-1 if grid.per_channel else ())
        given = {"axis": 1, "block_size": grid.group} if grid.group else {"axis": 0}
        stored = (
            self._constant(tie.table, f"{name}.quantised", np.ascontiguousarray(weight.numbers), grid.dtype),
            self._constant(tie.table, f"{name}.scale", scales),
        )
        for node in tie.lookups:
            rows = self._rows(node, *stored, weight)
            if factors is not None:
                undoing = self._constant(node, f"{name}.factors", factors)
                rows = self._add(node, f"{node.name}.unsmoothed", "Mul", [rows, undoing])
            if dtype != ir.DataType.FLOAT:
                rows = self._add(node, f"{node.name}.cast", "Cast", [rows], to=int(dtype))
            self._editor.replace(node, rows, keep_names=True)
        table = self._add(site.node, f"{name}.dequantised", "DequantizeLinear", stored, **given)
        if tie.head.output_axis:
            table = self._add(site.node, f"{name}.transposed", "Transpose", [table], perm=[1, 0])
        self._give_weight(site, table, name, grid)

    def _rows(self, lookup: ir.Node, numbers: ir.Value, scales: ir.Value, weight: Rounded) -> ir.Value:
        """Only the rows that are picked are dequantised."""
        name, ids, grid, width = lookup.name, required(lookup, 1), weight.grid, weight.numbers.shape[1]
        if grid.dtype in NIBBLES:  # which Gather does not take. A runtime folds this Cast as it loads the model
            numbers = self._add(lookup, f"{name}.bytes", "Cast", [numbers], to=int(ir.DataType.INT8))
        rows = self._add(lookup, f"{name}.numbers", "Gather", [numbers, ids])
        if grid.per_channel:
            scales = self._add(lookup, f"{name}.scales", "Gather", [scales, ids])
        if grid.group:  # OpenVINO refuses a DequantizeLinear in blocks on a symbolic shape
            groups = self._constant(lookup, f"{name}.groups", np.arange(width) // grid.group, ir.DataType.INT64)
            scales = self._add(lookup, f"{name}.spread", "Gather", [scales, groups], axis=-1)
        else:
            last = self._constant(lookup, f"{name}.axes", [-1], ir.DataType.INT64)
            scales = self._add(lookup, f"{name}.spread", "Unsqueeze", [scales, last])
        rows = self._add(lookup, f"{name}.floats", "Cast", [rows], to=int(ir.DataType.FLOAT))
        return self._add(lookup, f"{name}.rows", "Mul", [rows, scales])

    def _give_weight(self, site: Site, result: ir.Value, name: str, grid: Grid) -> None:
        assert site.layer is not None
        node, shape = site.node, site.layer.weight.shape
        if (grid.group and grid.dtype == ir.DataType.INT8) or not (site.scheme.has_activations or is_op(node, "Conv")):
            # Without this Reshape, ONNX Runtime's optimiser takes int8 groups for channels, and it rounds float
            # activations to int8. Either gives a wrong result.
            same = self._constant(node, f"{name}.shape", shape, ir.DataType.INT64)
            result = self._add(node, f"{name}.whole", "Reshape", [result, same])
        self._editor.set_input(node, 1, result)
        record_zeros(node)

    def put_convolution(self, node: ir.Node, numbers: Numbers, site: Site) -> None:
        assert site.layer is not None
        weight = required(node, 1).name, numbers.weight, numbers.scales, site.layer.output_axis
        bias = f"{node.name}.bias", numbers.bias, numbers.bias_scales, 0
        for position, (name, integers, scales, axis) in enumerate((weight, bias), 1):
            stored = self._constant(node, f"{name}.quantised", integers, ir.DataType.from_numpy(integers.dtype))
            inputs = stored, self._constant(node, f"{name}.scale", scales)
            self._editor.set_input(
                node, position, self._add(node, f"{name}.dequantised", "DequantizeLinear", inputs, axis=axis)
            )
        record_zeros(node)

    def put_point(
        self, before: ir.Node, x: ir.Value, quantiser: Quantiser, carried: np.ndarray | None, rank: int
    ) -> ir.Value:
        """`x` has the `carried` factors on, which need no Mul if they are the very ones of the quantiser."""
        name, factors = x.name, quantiser.factors
        if factors is not carried:
            missing = np.divide(1 if factors is None else factors, 1 if carried is None else carried)
            x = self._by_channel(before, x, f"{name}.smooth", missing, rank)
        steps = [self._constant(before, f"{name}.scale", quantiser.scale)]
        if quantiser.zero:
            steps.append(self._constant(before, f"{name}.zero", quantiser.zero, quantiser.dtype))
        numbers = self._add(before, f"{name}.quantised", "QuantizeLinear", [x, *steps])
        return self._add(before, f"{name}.dequantised", "DequantizeLinear", [numbers, *steps])

    def unscaled(self, before: ir.Node, x: ir.Value, quantiser: Quantiser, rank: int) -> ir.Value:
        factors = quantiser.factors
        return x if factors is None else self._by_channel(before, x, f"{x.name}.unsmooth", 1 / factors, rank)

    def _by_channel(self, before: ir.Node, x: ir.Value, stem: str, factors: np.ndarray, rank: int) -> ir.Value:
        constant = self._constant(before, f"{stem}ing", factors.reshape(-1, *[1] * (rank - 2)))
        return self._add(before, f"{stem}ed", "Mul", [x, constant])

    def shield(self, node: ir.Node) -> None:
        """A Max that changes nothing hides a DequantizeLinear from ONNX Runtime's optimiser. That would round the
        weights of a float layer after it with one scale for all, and its integer AveragePool lacks two options."""
        given = attributes(node)
        if is_op(node, "AveragePool") and set(given.get("dilations", ())) == {1}:
            del node.attributes["dilations"]
        overhangs = given.get("ceil_mode") and given.get("count_include_pad")
        is_odd_pool = is_op(node, "AveragePool") and (overhangs or "dilations" in node.attributes)
        is_float_layer = is_op(node, "Conv", "ConvTranspose", "Gemm") and constant(node.inputs[1])
        if (is_odd_pool or is_float_layer) and dequantising(x := required(node, 0), _VANISHING):
            least = self._constant(node, f"{x.name}.least", -np.inf, x.dtype or ir.DataType.FLOAT)
            self._editor.set_input(node, 0, self._add(node, f"{x.name}.shielded", "Max", [x, least]))

    def put_activations(self, site: Site, quantisers: Sequence[Quantiser]) -> None:
        """Products that read one value through one quantiser share its nodes."""
        node, scales = site.node, []
        if quantisers and is_op(node, "MatMul"):
            self._spread_bias(node)
        for position, quantiser in enumerate(quantisers):
            if (key := (required(node, position), id(quantiser))) not in self._shared:
                self._shared[key] = self._quantised(site, position, quantiser)
            value, scale = self._shared[key]
            self._editor.set_input(node, position, value)
            scales += [scale] if scale else []
        if scales:
            self._rescale(site, scales)

    def _spread_bias(self, node: ir.Node) -> None:
        """Given static shapes and a bias of one axis, ONNX Runtime makes a float Gemm, and no integer product."""
        add, count = only_reader(node.outputs[0]), rank(node.outputs[0]) or 0
        for position, value in enumerate(add.inputs if add and is_op(add, "Add") and count > 2 else ()):
            if add and value and (bias := constant(value)) and len(bias.shape) == 1:
                spread = self._editor.add_constant(
                    node, f"{value.name}.spread", bias.reshape(*[1] * (count - 1), *bias.shape)
                )
                self._editor.set_input(add, position, spread)

    def _quantised(self, site: Site, position: int, quantiser: Quantiser) -> Quantised:
        node, x, late = site.node, required(site.node, position), None
        name, pixels = x.name, [1] * (len(site.layer.weight.shape) - 2 if site.layer else 0)
        if quantiser.factors is not None:
            factors = self._constant(node, f"{name}.smoothing", quantiser.factors.reshape(-1, *pixels))
            x = self._add(node, f"{name}.smoothed", "Mul", [x, factors])
        if quantiser.scale is None:
            # A scale for each row has no standard Q/DQ form, so the numbers go through with a scale of 1.
            late = self._largest(node, x, site.shared_axes(position), quantiser.bounds[1])
            x = self._add(node, f"{name}.steps", "Div", [x, late])
        scale = self._constant(node, f"{name}.scale", quantiser.scale or 1)
        zero = self._constant(node, f"{name}.zero", np.array(quantiser.zero), quantiser.dtype)
        divisor = scale
        if quantiser.scale is not None and quantiser.dtype in NIBBLES:
            # ONNX Runtime's optimiser mishandles a 4-bit QuantizeLinear right after a Relu, a Clip or a MaxPool.
            x, divisor = self._add(node, f"{name}.steps", "Div", [x, scale]), self._constant(node, f"{name}.one", 1)
        numbers = self._add(node, f"{name}.quantised", "QuantizeLinear", [x, divisor, zero])
        # Code is compiled without reading constants. Only a zero point that is left out is known to cost nothing.
        inputs = [numbers, scale, zero][: 3 if quantiser.zero else 2]
        return self._add(node, f"{name}.dequantised", "DequantizeLinear", inputs), late

    def _largest(self, node: ir.Node, x: ir.Value, axes: Sequence[int], steps: int) -> ir.Value:
        largest = self._add(node, f"{x.name}.largest", "ReduceMax", [self._add(node, f"{x.name}.size", "Abs", [x])])
        reduction = largest.producer()
        assert reduction is not None
        set_argument(reduction, "axes", 1, axes, self._editor)
        step = self._add(node, f"{x.name}.step", "Div", [largest, self._constant(node, f"{x.name}.count", steps)])
        return self._add(node, f"{x.name}.scale", "Max", [step, self._constant(node, f"{x.name}.least", LEAST_SCALE)])

    def _rescale(self, site: Site, scales: Sequence[ir.Value]) -> None:
        """The node's bias must wait until after."""
        node, steps = site.node, [("Mul", scale) for scale in scales]
        if bias := operand(node, 2):
            if is_op(node, "Conv"):
                assert site.layer is not None
                pixels = range(1, len(site.layer.weight.shape) - 1)
                axes = self._constant(node, f"{bias.name}.axes", pixels, ir.DataType.INT64)
                bias = self._add(node, f"{bias.name}.unsqueezed", "Unsqueeze", [bias, axes])
            elif beta := node.attributes.pop("beta", None):
                bias = self._add(node, f"{bias.name}.scaled", "Mul", [bias, self._constant(node, "beta", beta.value)])
            steps.append(("Add", bias))
        result = node.outputs[0]
        for op_type, other in steps:
            result = self._editor.add_after(result, "unscaled" if op_type == "Mul" else "unbiased", op_type, {})
            added = result.producer()
            assert added is not None
            self._editor.set_input(added, 1, other)
        node.resize_inputs(2)

    def _constant(
        self, beside: ir.Node | ir.Value, name: str, values: Any, dtype: ir.DataType = ir.DataType.FLOAT
    ) -> ir.Value:
        return self._editor.add_constant(beside, name, ir.Tensor(np.asarray(values).astype(dtype.numpy()), dtype))

    def _add(self, node: ir.Node, name: str, op_type: str, inputs: Sequence[ir.Value], **given: Any) -> ir.Value:
        return self._editor.add_node(node, name, op_type, inputs, given)


def record_zeros(node: ir.Node) -> None:
    """Of a pruned layer's, those that a kernel for bytes can skip."""
    if (layer := as_quantised_layer(node)) and layer.recorded_zeros is not None:
        layer.record_zeros(layer.share_of_zeros(layer.weight.evaluate()))
