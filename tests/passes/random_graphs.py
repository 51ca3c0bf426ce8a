"""Seeded random graphs full of Transposes, and the bytes that a model transposes, counted without the workbench."""

import math
import random
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnx.inliner
from onnx import helper, numpy_helper

FLOAT = onnx.TensorProto.FLOAT


class RandomGraph:
    """In half of them all extents are equal, so that a wrong permutation still fits, and only the values tell."""

    def __init__(self, seed, spatial=False):
        self.random = random.Random(seed)
        self.rng = np.random.default_rng(seed)
        self.opset = self.random.choice([11, 13, 17, 18, 21])
        self.nodes, self.constants, self.inputs, self.shapes = [], [], [], {}
        rank = self.random.choice([2, 3, 4, 4, 4, 5])
        sizes = [3] if seed % 2 else [1, 2, 2, 3, 4, 5]
        self.feed([self.random.choice(sizes) for _ in range(rank)])
        steps = [self.transpose] * 7 + [self.unary, self.binary] * 3
        steps += [self.concat, self.split, self.slice, self.pad, self.reduce, self.softmax, self.quantise, self.where]
        steps += [self.tile, self.squeeze, self.unsqueeze, self.reshape, self.gather, self.product, self.barrier]
        steps += [self.conv, self.conv, self.pool, self.resize] * spatial
        for _ in range(self.random.randint(3, 24)):
            recent = list(self.shapes)[-self.random.choice([1, 1, 1, 2, 4, 30]) :]
            if len(self.shapes[x := self.random.choice(recent)]) > 0 and math.prod(self.shapes[x]) < 3000:
                self.random.choice(steps)(x, self.shapes[x])
        self.transpose(last := list(self.shapes)[-1], self.shapes[last])

    def model(self):
        read = {name for node in self.nodes for name in node.input}
        made = [name for node in self.nodes for name in node.output if name in self.shapes]
        outputs = [name for name in made if name not in read or self.random.random() < 0.05]
        interface = [
            [helper.make_tensor_value_info(n, FLOAT, self.shapes[n]) for n in x] for x in (self.inputs, outputs)
        ]
        graph = helper.make_graph(self.nodes, "random", *interface, self.constants)
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", self.opset)])

    def feed(self, shape):
        self.inputs.append(name := f"x{len(self.inputs)}")
        self.shapes[name] = tuple(shape)
        return name

    def constant(self, array):
        self.constants.append(numpy_helper.from_array(np.asarray(array), name := f"c{len(self.constants)}"))
        return name

    def weight(self, shape):
        return self.constant(self.rng.standard_normal(shape).astype(np.float32))

    def add(self, op_type, inputs, shape, **attributes):
        """With no shape it is not float32, and nothing else picks it up."""
        name = f"v{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        if shape is not None:
            self.shapes[name] = tuple(shape)
        return name

    def with_axes(self, op_type, x, axes, shape, since, **attributes):
        if self.opset >= since:
            return self.add(op_type, [x, self.constant(axes)], shape, **attributes)
        return self.add(op_type, [x], shape, axes=axes, **attributes)

    def perm(self, rank):
        usual = [[0, *range(2, rank), 1], [0, rank - 1, *range(1, rank - 1)]] * (rank > 2)
        return self.random.choice([self.random.sample(range(rank), rank), *usual])

    def axis(self, shape):
        return self.random.randrange(-len(shape), len(shape))

    def partner(self, shape):
        """A value of this shape: one that is there, a constant or an input, and often behind a Transpose."""
        perm = self.perm(len(shape)) if shape and self.random.random() < 0.5 else None
        before = tuple(shape[axis] for axis in np.argsort(perm)) if perm else tuple(shape)
        fitting = [name for name, own in self.shapes.items() if own == before]
        if fitting and self.random.random() < 0.6:
            value = self.random.choice(fitting)
        else:
            value = self.random.choice([self.weight, self.feed])(before)
        return self.add("Transpose", [value], shape, perm=perm) if perm else value

    def broadcast_partner(self, shape):
        if self.random.random() < 0.5:
            return self.partner(shape)
        tail = shape[self.random.randint(0, len(shape)) :]
        return self.partner([size if self.random.random() < 0.7 else 1 for size in tail])

    def transpose(self, x, shape):
        if len(shape) < 2 or self.random.random() < 0.05:
            self.add("Transpose", [x], shape[::-1])
        else:
            perm = self.perm(len(shape))
            self.add("Transpose", [x], [shape[axis] for axis in perm], perm=perm)

    def unary(self, x, shape):
        if self.random.random() < 0.15:
            self.add("Cast", [self.add("Cast", [x], None, to=onnx.TensorProto.DOUBLE)], shape, to=FLOAT)
        elif self.random.random() < 0.15:
            self.add("Clip", [x, self.constant(np.float32(-1)), self.constant(np.float32(2))], shape)
        else:
            self.add(self.random.choice(["Relu", "Tanh", "Neg", "Sin", "Abs", "LeakyRelu"]), [x], shape)

    def binary(self, x, shape):
        op_type, operands = (
            self.random.choice(["Add", "Sub", "Mul", "Max", "PRelu"]),
            [x, self.broadcast_partner(shape)],
        )
        self.add(op_type, operands if op_type == "PRelu" else self.random.sample(operands, 2), shape)

    def where(self, x, shape):
        condition = self.add("Less", [self.feed(shape[self.random.randrange(len(shape)) :]), self.weight([])], None)
        self.add("Where", [condition, x, self.broadcast_partner(shape)], shape)

    def concat(self, x, shape):
        axis, result = self.axis(shape), list(shape)
        others = [self.partner(shape) for _ in range(self.random.randint(1, 2))]
        result[axis] *= 1 + len(others)
        self.add("Concat", [x, *others], result, axis=axis)

    def split(self, x, shape):
        if shape[axis := self.axis(shape)] > 1:
            sizes, names = [1, shape[axis] - 1], [f"v{len(self.nodes)}{part}" for part in "ab"]
            inputs, given = ([x, self.constant(sizes)], {}) if self.opset >= 13 else ([x], {"split": sizes})
            self.nodes.append(helper.make_node("Split", inputs, names, names[0], axis=axis, **given))
            for name, size in zip(names, sizes, strict=True):
                self.shapes[name] = tuple(size if a == axis % len(shape) else n for a, n in enumerate(shape))

    def slice(self, x, shape):
        axis, step = self.random.choice([0, self.axis(shape)]), self.random.choice([1, 2, -1])
        start, end, result = *((0, max(shape[axis] - 1, 1)) if step > 0 else (-1, -99)), list(shape)
        result[axis] = len(range(shape[axis])[start:end:step])
        dtype = self.random.choice([np.int32, np.int64])
        numbers = [start, end] if (axis, step) == (0, 1) else [start, end, axis, step]
        self.add("Slice", [x, *(self.constant(np.array([number], dtype)) for number in numbers)], result)

    def pad(self, x, shape):
        pads, mode = self.rng.integers(0, 2, (2, len(shape))), self.random.choice(["constant", "edge"])
        if self.random.random() < 0.4:
            pads[:, :2] = 0
        result, axes = (shape + pads.sum(0)).tolist(), self.perm(len(shape))
        if self.opset >= 18 and self.random.random() < 0.5:
            self.add("Pad", [x, self.constant(pads[:, axes].ravel()), "", self.constant(axes)], result, mode=mode)
        else:
            self.add("Pad", [x, self.constant(pads.ravel())], result, mode=mode)

    def reduce(self, x, shape):
        op_type = self.random.choice(["ReduceMean", "ReduceSum", "ReduceMax", "ReduceL2", "ArgMax"])
        count = 1 if op_type == "ArgMax" else self.random.randint(1, min(2, len(shape)))
        axes, keep = self.random.sample(range(len(shape)), count), self.random.randint(0, 1)
        result = [1 if axis in axes else size for axis, size in enumerate(shape) if keep or axis not in axes]
        if op_type == "ArgMax":
            index = self.add(
                op_type, [self.add("Add", [x, self.weight(shape)], shape)], None, axis=axes[0], keepdims=keep
            )
            self.add("Cast", [index], result, to=FLOAT)
        else:
            axes = [axis - len(shape) * self.random.randint(0, 1) for axis in axes]
            self.with_axes(op_type, x, axes, result, 13 if op_type == "ReduceSum" else 18, keepdims=keep)

    def softmax(self, x, shape):
        given = {"axis": self.axis(shape)} if len(shape) < 2 or self.random.random() < 0.7 else {}
        self.add(self.random.choice(["Softmax", "LogSoftmax"]), [x], shape, **given)

    def quantise(self, x, shape):
        given = {"axis": self.axis(shape)} if self.opset >= 13 and self.random.random() < 0.5 else {}
        count = [shape[given["axis"]]] if given else []
        scale = self.constant(self.rng.uniform(0.1, 0.3, count).astype(np.float32))
        zero = self.constant(self.rng.integers(-9, 9, count).astype(np.int8))
        self.add(
            "DequantizeLinear",
            [self.add("QuantizeLinear", [x, scale, zero], None, **given), scale, zero],
            shape,
            **given,
        )

    def tile(self, x, shape):
        repeats = self.rng.choice([1, 1, 2], len(shape))
        self.add("Tile", [x, self.constant(repeats)], (shape * repeats).tolist())

    def squeeze(self, x, shape):
        if 1 in shape:
            axis = self.random.choice([axis for axis, size in enumerate(shape) if size == 1])
            self.with_axes("Squeeze", x, [axis], shape[:axis] + shape[axis + 1 :], 13)

    def unsqueeze(self, x, shape):
        if len(shape) < 5:
            axis = self.random.randint(0, len(shape))
            self.with_axes("Unsqueeze", x, [axis], (*shape[:axis], 1, *shape[axis:]), 13)

    def reshape(self, x, shape):
        if len(shape) > 1:
            axis = self.random.randrange(len(shape) - 1)
            (a, b), before, after = shape[axis : axis + 2], shape[:axis], shape[axis + 2 :]
            result = (*before, *self.random.choice([[a * b], [b, a]]), *after)
            self.add("Reshape", [x, self.constant(result)], result)

    def gather(self, x, shape):
        axis = self.random.randrange(len(shape))
        indices = self.rng.integers(0, shape[axis], self.random.choice([(), (3,)]))
        self.add("Gather", [x, self.constant(indices)], (*shape[:axis], *indices.shape, *shape[axis + 1 :]), axis=axis)

    def product(self, x, shape):
        if len(shape) == 2 and self.random.random() < 0.5:
            a, b = self.random.randint(0, 1), self.random.randint(0, 1)
            other = self.partner((3, shape[1 - a]) if b else (shape[1 - a], 3))
            bias = [self.weight([3])] * self.random.randint(0, 1)
            self.add("Gemm", [x, other, *bias], (shape[a], 3), transA=a, transB=b, alpha=0.5)
        elif len(shape) > 1:
            batch = shape[self.random.choice([0, -2]) : -2]
            self.add("MatMul", [x, self.partner((*batch, shape[-1], 3))], (*shape[:-1], 3))

    def barrier(self, x, shape):
        indices = self.constant(self.rng.integers(0, shape[-1], shape))
        self.add("GatherElements", [x, indices], shape, axis=-1)

    def conv(self, x, shape):
        if len(shape) > 2:
            spatial, bias = len(shape) - 2, [self.weight([3])] * self.random.randint(0, 1)
            weight = self.weight((3, shape[1], *[3] * spatial))
            self.add("Conv", [x, weight, *bias], (shape[0], 3, *shape[2:]), pads=[1] * 2 * spatial)

    def pool(self, x, shape):
        if (spatial := len(shape) - 2) > 0:
            op_type = self.random.choice(["MaxPool", "AveragePool", "GlobalAveragePool", "BatchNormalization"])
            if op_type == "BatchNormalization":
                variance = self.constant(self.rng.uniform(0.5, 2, shape[1]).astype(np.float32))
                self.add(op_type, [x, *(self.weight(shape[1:2]) for _ in range(3)), variance], shape)
            elif op_type == "GlobalAveragePool":
                self.add(op_type, [x], (*shape[:2], *[1] * spatial))
            else:
                self.add(op_type, [x], shape, kernel_shape=[3] * spatial, pads=[1] * 2 * spatial)

    def resize(self, x, shape):
        if len(shape) == 4:
            scales, nothing = self.random.choice([[1, 1, 2, 2], [1, 2, 2, 1]]), self.constant(np.float32([]))
            result, mode = np.multiply(shape, scales).tolist(), self.random.choice(["nearest", "linear"])
            sizing = (
                [self.constant(np.float32(scales))] if self.random.random() < 0.5 else [nothing, self.constant(result)]
            )
            self.add("Resize", [x, nothing, *sizing], result, mode=mode)


def bytes_transposed(model):
    """With the functions inlined, so that none hides in a body."""
    graph = onnx.shape_inference.infer_shapes(onnx.inliner.inline_local_functions(model), data_prop=True).graph
    types = {info.name: info.type.tensor_type for info in (*graph.value_info, *graph.output)}
    results = [types[node.output[0]] for node in graph.node if node.op_type == "Transpose"]
    return sum(
        math.prod(dim.dim_value for dim in each.shape.dim) * helper.tensor_dtype_to_np_dtype(each.elem_type).itemsize
        for each in results
    )


def as_onnxruntime_leaves_it(model):
    """At its basic level, the highest that keeps to standard operators. That has its Transpose optimiser."""
    import onnxruntime as ort

    with tempfile.TemporaryDirectory() as folder:
        options = ort.SessionOptions()
        options.graph_optimization_level, options.log_severity_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC, 4
        options.optimized_model_filepath, options.intra_op_num_threads = str(Path(folder, "m.onnx")), 1
        ort.InferenceSession(model.SerializeToString(), options)
        return onnx.load(options.optimized_model_filepath)
