"""Random chains of lazy operators: cut into tiny pieces, they give the bytes that eager folding and execution give."""

import math
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

import workbench as wb
from tests.helpers import noise, reference, saved, tiny_chunks, weights_of
from tests.tiers import portion
from workbench.constants._elementwise import INEXACT
from workbench.constants._pool import Pool
from workbench.passes._driver import run_passes
from workbench.passes.rules._fold_constants import FOLD_WEIGHTS


class Chain:
    """Builds a graph, and keeps track of the shapes by doing the same to empty arrays."""

    def __init__(self, draw):
        self.draw, self.nodes, self.weights = draw, [], []
        shape = draw(st.lists(st.integers(1, 9), min_size=1, max_size=4))
        self.value, self.shape = self.weight(10 * noise(*shape, seed=1)), tuple(shape)
        self.earlier = []

    def weight(self, array):
        self.weights.append(numpy_helper.from_array(np.asarray(array), name := f"w{len(self.weights)}"))
        return name

    def integers(self, values):
        return self.weight(np.array(values, np.int64))

    def op(self, op_type, *inputs, outputs=1, **attributes):
        names = [f"v{len(self.nodes)}_{i}" for i in range(outputs)]
        self.nodes.append(helper.make_node(op_type, inputs, names, **attributes))
        return names[0] if outputs == 1 else names

    def step(self, op_type, *others, shape=None, **attributes):
        self.earlier.append((self.value, self.shape))
        self.value = self.op(op_type, self.value, *others, **attributes)
        self.shape = self.shape if shape is None else tuple(shape)

    def axis(self):
        return self.draw(st.integers(-len(self.shape), len(self.shape) - 1))

    def resized(self, axis, n):
        shape = list(self.shape)
        shape[axis] = n
        return shape

    def operand(self):
        twins = [name for name, shape in self.earlier if shape == self.shape]
        if twins and self.draw(st.booleans()):
            return self.draw(st.sampled_from(twins))
        kept = self.shape[self.draw(st.integers(0, len(self.shape))) :]
        return self.weight(noise(*(self.draw(st.sampled_from([1, n])) for n in kept), seed=len(self.nodes)))

    def transpose(self):
        perm = self.draw(st.permutations(range(len(self.shape))))
        self.step("Transpose", perm=perm, shape=[self.shape[axis] for axis in perm])

    def reshape(self):
        left, shape = math.prod(self.shape), []
        for _ in range(self.draw(st.integers(0, 3))):
            shape.append(self.draw(st.sampled_from([n for n in range(1, left + 1) if left % n == 0])))
            left //= shape[-1]
        self.step("Reshape", self.integers([*shape, -1]), shape=[*shape, left])

    def expand(self):
        shape = [self.draw(st.integers(1, 3)) if n == 1 else n for n in (1, *self.shape)[-5:]]
        self.step("Expand", self.integers(shape), shape=shape)

    def slice(self):
        axis, step = self.axis(), self.draw(st.sampled_from([1, 1, 2, 3, -1, -2]))
        n = self.shape[axis]
        start, end = self.draw(st.integers(0, n - 1)), 99999 * np.sign(step)
        arguments = [self.integers([each]) for each in (start, end, axis, step)]
        self.step("Slice", *arguments, shape=self.resized(axis, len(range(n)[start:end:step])))

    def split(self):
        axis = self.axis()
        if (n := self.shape[axis]) > 1:
            cut, side = self.draw(st.integers(1, n - 1)), self.draw(st.integers(0, 1))
            parts = self.op("Split", self.value, self.integers([cut, n - cut]), outputs=2, axis=axis)
            self.value, self.shape = parts[side], tuple(self.resized(axis, [cut, n - cut][side]))

    def concat(self):
        axis, n = self.axis(), self.draw(st.integers(1, 4))
        other = self.weight(noise(*self.resized(axis, n), seed=2))
        self.step("Concat", other, self.value, axis=axis, shape=self.resized(axis, 2 * self.shape[axis] + n))

    def pad(self):
        axis, mode = self.axis(), self.draw(st.sampled_from(["constant", "edge", "reflect", "wrap"]))
        pads = [self.draw(st.integers(0, min(self.shape[axis] - 1, 3))) for _ in range(2)]
        arguments = self.integers(pads), self.weight(np.float32(1.5)), self.integers([axis])
        self.step("Pad", *arguments, mode=mode, shape=self.resized(axis, self.shape[axis] + sum(pads)))

    def cast(self):
        self.step("Clip", self.weight(np.float32(-1000)), self.weight(np.float32(1000)))
        types = [TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE, TensorProto.INT32, TensorProto.BOOL]
        self.step("Cast", to=self.draw(st.sampled_from(types)))
        self.step("Cast", to=TensorProto.FLOAT)
        del self.earlier[-1]  # it has another type

    def unary(self):
        self.step(self.draw(st.sampled_from(["Abs", "Ceil", "Floor", "Neg", "Relu", "Round", "Sign"])))

    def binary(self):
        self.step(self.draw(st.sampled_from(["Add", "Sub", "Mul", "Max", "Min"])), self.operand())

    def divide(self):
        self.step("Div", self.op("Sqrt", self.op("Add", self.op("Abs", self.operand()), self.weight(np.float32(1)))))

    def where(self):
        self.value = self.op("Where", self.op("Less", self.value, self.operand()), self.operand(), self.value)

    def inexact(self):
        if (op_type := self.draw(st.sampled_from(sorted(INEXACT)))) == "Pow":
            self.step(op_type, self.operand())
        else:
            self.step(op_type)


EXACT = "transpose transpose reshape reshape expand slice split concat pad cast unary binary divide where".split()


@st.composite
def chains(draw, steps):
    chain = Chain(draw)
    for name in draw(st.lists(st.sampled_from(steps), min_size=1, max_size=8)):
        if math.prod(chain.shape) < 3000:
            getattr(chain, name)()
    output = helper.make_tensor_value_info(chain.op("Neg", chain.value), TensorProto.FLOAT, chain.shape)
    graph = helper.make_graph(chain.nodes, "chain", [], [output], chain.weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


def folded(model, pipeline):
    """With no bound on growth, so that every step folds."""
    run_passes(copy := model.to_ir(), [FOLD_WEIGHTS], Pool(pipeline))
    assert {node.op_type for node in copy.graph} <= {"Identity"}
    return wb.load(copy)


@settings(max_examples=portion(150))
@given(chains([*EXACT, "inexact", "inexact"]), st.sampled_from([128, 512, 4096]), st.booleans())
def test_lazy_in_pieces_writes_the_bytes_of_eager_in_one(proto, tile, side_file):
    with tempfile.TemporaryDirectory() as name:
        onnx.save(proto, source := Path(name, "source.onnx"))
        eager = saved(folded(wb.load(proto), "eager"), Path(name, "eager"), side_file=side_file)
        with tiny_chunks(tile):
            assert saved(folded(wb.load(source), "lazy"), Path(name, "lazy"), side_file=side_file) == eager


@settings(max_examples=portion(150))
@given(chains(EXACT))
def test_folded_equals_executed(proto):
    (expected,) = reference(proto, {}).values()
    with tiny_chunks():
        model = folded(wb.load(proto), "lazy")
        result = model.constants[model.to_ir().graph[0].inputs[0].name]
        np.testing.assert_array_equal(result.numpy(), expected, strict=True)
        np.testing.assert_array_equal(np.concatenate(list(result.chunks())), expected.ravel())


@pytest.mark.parametrize("op_type", sorted(set(INEXACT) - {"Pow"}))
def test_inexact_functions_are_close_to_execution(op_type):
    values = 1 + abs(noise(500)) if op_type in ("Acosh", "Log") else np.tanh(noise(500))
    output = helper.make_tensor_value_info("y", TensorProto.FLOAT, [500])
    nodes, weights = [helper.make_node(op_type, ["w"], ["y"])], [numpy_helper.from_array(values, "w")]
    graph = helper.make_graph(nodes, "g", [], [output], weights)
    proto = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    (result,) = weights_of(folded(wb.load(proto), "lazy")).values()
    np.testing.assert_allclose(result, reference(proto, {})["y"], rtol=1e-6, atol=2e-7)
