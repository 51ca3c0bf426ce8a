"""Language models with the shapes of GPT-2 and Mistral, and random weights. They are for measuring, not for text.

A weight is made as it is read, so a model of any size takes no memory, and `wb.save` writes it in a stream.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from workbench._errors import WorkbenchError, check_count
from workbench.constants._storage import Noise
from workbench.constants._tensors import StoredTensor
from workbench.graph._model import Model

_MOST_LAYERS, _MOST_SIZE = 1024, 2**20


def gpt2(
    layers: int = 36, width: int = 1280, heads: int | None = None, vocabulary: int = 50257, *, seed: int = 0
) -> Model:
    """By default the shape of gpt2-large: 774 million random weights, in 3.1 GB. A head is 64 wide unless given.

    The embedding is tied to the output, and the weights lie behind Transpose, Split, and scalar and per-channel Mul.
    """
    net = _Decoder("gpt2", layers, width, vocabulary, seed)
    heads = net.count_heads(heads, 64)
    size, embedding = width // heads, net.weight("embedding", vocabulary, width)
    positions = net.op("Gather", net.weight("positions", 1024, width), net.positions)
    x = net.op("Add", net.op("Gather", embedding, net.tokens), positions)

    def norm(name: str, x: ir.Value) -> ir.Value:
        return net.op("LayerNormalization", x, net.gain(f"{name}.gain", width), net.weight(f"{name}.shift", width))

    def affine(name: str, x: ir.Value, matrix: ir.Value, outputs: int) -> ir.Value:
        return net.op("Add", net.op("MatMul", x, matrix), net.weight(f"{name}.bias", outputs))

    for layer in (f"h{number}" for number in range(layers)):
        normed = norm(f"{layer}.norm1", x)
        q, k, v = net.split(net.matrix(f"{layer}.qkv", width, 3 * width), 3, axis=1)
        q = net.op("Mul", q, net.number(1 / math.sqrt(size)))
        q, k, v = (
            net.to_heads(affine(f"{layer}.{name}", normed, matrix, width), size)
            for name, matrix in zip("qkv", (q, k, v), strict=True)
        )
        out = net.matrix(f"{layer}.out", width, width)
        x = net.op("Add", x, affine(f"{layer}.out", net.attend(q, k, v), out, width))

        up = net.op("Mul", net.matrix(f"{layer}.up", width, 4 * width), net.gain(f"{layer}.up.scale", 4 * width))
        hidden = net.op("Gelu", affine(f"{layer}.up", norm(f"{layer}.norm2", x), up, 4 * width), approximate="tanh")
        down = net.op("Mul", net.matrix(f"{layer}.down", 4 * width, width), net.number(1 / math.sqrt(2 * layers)))
        x = net.op("Add", x, affine(f"{layer}.down", hidden, down, width))
    return net.finish(net.op("MatMul", norm("norm", x), net.op("Transpose", embedding)))


def mistral(
    layers: int = 32, width: int = 4096, heads: int | None = None, vocabulary: int = 32000, *, seed: int = 0
) -> Model:
    """By default the shape of Mistral-7B: 7.2 billion random weights, in 29 GB. A head is 128 wide unless given.

    It has rotary positions, RMS norms, a gated layer 3.5 times as wide, and four heads to each of keys and values
    where that divides. Attention has no sliding window. The weights lie behind Transpose, as PyTorch exports them.
    """
    net = _Decoder("mistral", layers, width, vocabulary, seed)
    heads = net.count_heads(heads, 128)
    size, group, inner = width // heads, math.gcd(heads, 4), width * 7 // 2
    if size % 2:
        raise WorkbenchError(f"Rotary positions need heads of an even size, not {size}.")
    x = net.op("Gather", net.weight("embedding", vocabulary, width), net.tokens)
    column = net.op("Cast", net.op("Unsqueeze", net.positions, net.integers(1)), to=ir.DataType.FLOAT)
    angles = net.op("Mul", column, net.number(np.tile(10000 ** -(np.arange(0, size, 2) / size), 2)))
    cos, sin = net.op("Cos", angles), net.op("Sin", angles)

    def norm(name: str, x: ir.Value) -> ir.Value:
        mean = net.op("ReduceMean", net.op("Mul", x, x), net.integers(-1))
        unit = net.op("Div", x, net.op("Sqrt", net.op("Add", mean, net.number(1e-5))))
        return net.op("Mul", unit, net.gain(name, width))

    def linear(name: str, x: ir.Value, inputs: int, outputs: int) -> ir.Value:
        return net.op("MatMul", x, net.matrix(name, inputs, outputs))

    def rotated(x: ir.Value) -> ir.Value:
        low, high = net.split(x, 2, axis=3)
        turned = net.op("Concat", net.op("Neg", high), low, axis=3)
        return net.op("Add", net.op("Mul", x, cos), net.op("Mul", turned, sin))

    def shared(x: ir.Value) -> ir.Value:
        return net.op("Gather", x, net.integers(*(head // group for head in range(heads))), axis=1)

    for layer in (f"h{number}" for number in range(layers)):
        normed = norm(f"{layer}.norm1", x)
        q = rotated(net.to_heads(linear(f"{layer}.q", normed, width, width), size))
        k, v = (net.to_heads(linear(f"{layer}.{name}", normed, width, width // group), size) for name in "kv")
        mixed = net.attend(net.op("Mul", q, net.number(1 / math.sqrt(size))), shared(rotated(k)), shared(v))
        x = net.op("Add", x, linear(f"{layer}.out", mixed, width, width))

        normed = norm(f"{layer}.norm2", x)
        gate, up = (linear(f"{layer}.{name}", normed, width, inner) for name in ("gate", "up"))
        hidden = net.op("Mul", net.op("Mul", gate, net.op("Sigmoid", gate)), up)
        x = net.op("Add", x, linear(f"{layer}.down", hidden, inner, width))
    return net.finish(linear("head", norm("norm", x), width, vocabulary))


class _Decoder:
    """What the two have in common: a graph from tokens[batch, sequence] to logits, with causal attention."""

    def __init__(self, family: str, layers: int, width: int, vocabulary: int, seed: int) -> None:
        check_count("layers", layers, _MOST_LAYERS)
        self._width = check_count("width", width, _MOST_SIZE)
        self._vocabulary = check_count("vocabulary", vocabulary, _MOST_SIZE)
        if not isinstance(seed, int | np.integer) or seed < 0:
            raise WorkbenchError(f"seed must be a whole number from 0 up, not {seed!r}.")
        self._seed, self._label = seed, f"{family}-shaped, {layers} x {width}, random weights"
        self._literals: dict[tuple[Any, ...], ir.Value] = {}
        self.tokens = ir.val("tokens", ir.DataType.INT64, ["batch", "sequence"])
        self._graph = ir.Graph([self.tokens], [], nodes=[], opset_imports={"": 20}, name=self._label)

        length = self.op("Gather", self.op("Shape", self.tokens), self._literal(np.int64(1)))
        self.positions = self.op("Range", self._literal(np.int64(0)), length, self._literal(np.int64(1)))
        ahead = self.op("Greater", self.positions, self.op("Unsqueeze", self.positions, self.integers(1)))
        self._mask = self.op("Where", ahead, self.number(-1e4), self.number(0))

    def count_heads(self, heads: int | None, size: int) -> int:
        heads = max(self._width // size, 1) if heads is None else check_count("heads", heads)
        if self._width % heads:
            raise WorkbenchError(f"A width of {self._width} does not divide into {heads} heads.")
        return heads

    def op(self, op_type: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        return ir.node(op_type, inputs, attributes, graph=self._graph).outputs[0]

    def split(self, x: ir.Value, parts: int, axis: int) -> list[ir.Value]:
        attributes = {"axis": axis, "num_outputs": parts}
        return list(ir.node("Split", [x], attributes, num_outputs=parts, graph=self._graph).outputs)

    def weight(self, name: str, *shape: int, centre: float = 0) -> ir.Value:
        spread = math.sqrt(3 / shape[-1])  # a product with it keeps the variance
        noise = Noise((self._seed, len(self._graph.initializers)), centre - spread, centre + spread, shape)
        return self._constant(name, StoredTensor(noise, ir.DataType.FLOAT, shape))

    def gain(self, name: str, size: int) -> ir.Value:
        return self.weight(name, size, centre=1)

    def matrix(self, name: str, inputs: int, outputs: int) -> ir.Value:
        return self.op("Transpose", self.weight(name, outputs, inputs))

    def number(self, value: Any) -> ir.Value:
        return self._literal(np.float32(value))

    def integers(self, *values: int) -> ir.Value:
        return self._literal(np.array(values, np.int64))

    def to_heads(self, x: ir.Value, size: int) -> ir.Value:
        return self.op("Transpose", self.op("Reshape", x, self.integers(0, 0, -1, size)), perm=[0, 2, 1, 3])

    def attend(self, q: ir.Value, k: ir.Value, v: ir.Value) -> ir.Value:
        scores = self.op("Add", self.op("MatMul", q, self.op("Transpose", k, perm=[0, 1, 3, 2])), self._mask)
        mixed = self.op("Transpose", self.op("MatMul", self.op("Softmax", scores), v), perm=[0, 2, 1, 3])
        return self.op("Reshape", mixed, self.integers(0, 0, self._width))

    def finish(self, logits: ir.Value) -> Model:
        logits.name, logits.type = "logits", ir.TensorType(ir.DataType.FLOAT)
        logits.shape = ir.Shape(["batch", "sequence", self._vocabulary])
        self._graph.outputs.append(logits)
        note = f"{self._label}. It is for measuring, and has not been trained."
        return Model(ir.Model(self._graph, ir_version=10, producer_name="onnx-workbench", doc_string=note), self._label)

    def _literal(self, value: Any) -> ir.Value:
        array = np.asarray(value)
        if (key := (array.dtype, array.shape, array.tobytes())) not in self._literals:
            self._literals[key] = self._constant(f"literal{len(self._literals)}", ir.Tensor(array))
        return self._literals[key]

    def _constant(self, name: str, tensor: ir.TensorProtocol) -> ir.Value:
        value = ir.val(name, tensor.dtype, tensor.shape.numpy(), const_value=tensor)
        self._graph.register_initializer(value)
        return value
