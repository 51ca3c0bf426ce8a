"""Random nodes of the operators that work out a size. Many are invalid, and ONNX Runtime says which."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.helpers import noise

ENDS = [-(2**63), -(2**31), -99, -3, -2, -1, 0, 1, 2, 3, 99, 2**31 - 1, 2**63 - 1]
SCALES = [0.1, 0.3, 1 / 3, 0.5, 0.6, 0.7, 0.9, 1, 1.1, 1.3, 1.4, 5 / 3, 1.9, 2, 2.1, 2.3]


class Draw:
    """Each kind gives an operator, the shape of its first input, its other inputs and its attributes."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.opset, self.outputs = self.one(11, 13, 18, 19, 22), 1

    def one(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def ints(self, low, high, count):
        return self.rng.integers(low, high + 1, count).tolist()

    def some(self, **options):
        return {name: value for name, value in options.items() if self.one(True, False)}

    def axes(self, rank, count=None):
        chosen = self.rng.permutation(rank)[: self.rng.integers(rank + 1) if count is None else count]
        return np.array([axis - self.one(0, rank) for axis in chosen], np.int64)

    def tensor(self):
        return self.ints(self.one(0, 1), 4, self.one(1, 2, 3))

    def window(self):
        rank = self.one(1, 2, 2)
        taps = self.ints(1, 4, rank)
        padding = self.one(
            {"pads": [int(self.rng.integers(size)) for size in taps * 2]},
            {"auto_pad": self.one("SAME_UPPER", "SAME_LOWER", "VALID", "NOTSET")},
        )
        steps = self.some(dilations=self.ints(1, 2, rank)) | {"strides": self.ints(1, 4, rank)}
        return [1, 2, *self.ints(1, 9, rank)], taps, padding | steps

    def pool(self):
        (shape, taps, given), op_type = self.window(), self.one("MaxPool", "AveragePool", "LpPool")
        self.outputs = self.one(1, 2) if op_type == "MaxPool" else 1
        counts = self.some(count_include_pad=1) if op_type == "AveragePool" else {}
        return op_type, shape, [], given | counts | self.some(ceil_mode=1) | {"kernel_shape": taps}

    def conv(self):
        shape, taps, given = self.window()
        return "Conv", shape, [noise(3, 2, *taps)], given

    def conv_transpose(self):
        shape, taps, given = self.window()
        given |= self.some(output_padding=[int(self.rng.integers(stride)) for stride in given["strides"]])
        wanted = [size * stride - self.one(0, 1) for size, stride in zip(shape[2:], given["strides"], strict=True)]
        given |= self.one({}, {}, {"output_shape": self.one([], [1, 3]) + wanted})
        return "ConvTranspose", shape, [noise(2, 3, *taps)], given

    def resize(self):
        self.opset = self.one(7, 9, 10, self.opset, self.opset)
        shape, scales = [1, 2, *(self.one(3, 7, 10, 20, 30) for _ in "hw")], [self.one(*SCALES) for _ in "hw"]
        given, every = {"mode": self.one("nearest", "linear")}, np.float32([1, 1, *scales])
        if self.opset == 7:
            return "Upsample", shape, [], given | {"scales": every.tolist()}
        if self.opset < 11:
            return "Upsample" if self.opset == 9 else "Resize", shape, [every], given
        region = np.float32([])
        if self.one(0, 0, 1):
            given["coordinate_transformation_mode"] = "tf_crop_and_resize"
            region = np.float32([0, 0, 0.2, 0.1, 1, 1, 0.7, 0.9])
        if self.opset >= 18 and self.one(0, 1):
            axes = self.one([2, 3], [3, 2], [-2, -1])
            return "Resize", shape, [None, np.float32(scales)], {"mode": given["mode"], "axes": axes}
        return "Resize", shape, [region, every], given

    def resize_to_sizes(self):
        self.opset, axes = self.one(18, 19), self.one([2, 3], [3, 2], [-1], [-2, -1], None)
        sizes = self.ints(1, 25, len(axes)) if axes else [1, 2, *self.ints(1, 25, 2)]
        given = {"keep_aspect_ratio_policy": self.one("stretch", "not_larger", "not_smaller"), "axes": axes}
        return "Resize", [1, 2, *self.ints(1, 20, 2)], [None, None, np.array(sizes)], given

    def range(self):
        dtype, step = self.one("f4", "f4", "f8", "i8", "i4"), self.one(0.1, 0.3, 0.7, 1, 2, 3, -0.1, -1, -2)
        start = self.one(0, 0.1, 1, -0.7, 5)
        return (
            "Range",
            None,
            [np.array(x).astype(dtype) for x in (start, start + step * self.one(-2, 3, 7, 10), step)],
            {},
        )

    def slice(self):
        shape = self.tensor()
        axes = self.axes(len(shape), self.one(1, len(shape)))
        starts, ends = (np.array([self.one(*ENDS) for _ in axes]) for _ in range(2))
        return "Slice", shape, [starts, ends, axes, np.array([self.one(1, 2, -1, -2, 99) for _ in axes])], {}

    def split(self):
        self.outputs = self.one(1, 2, 3, 4)
        return "Split", self.ints(0, 9, 2), [], {"axis": self.one(0, -1), "num_outputs": self._since(18, self.outputs)}

    def squeeze(self):
        shape = self.ints(1, 2, 3)
        return self._with_axes(self.one("Squeeze", "Unsqueeze"), shape, 13, {})

    def reduce(self):
        op_type = f"Reduce{self.one('Sum', 'Mean', 'Max', 'L2', 'Prod')}"
        since = 13 if op_type == "ReduceSum" else 18
        given = self.some(keepdims=0, noop_with_empty_axes=self._since(since, 1))
        return self._with_axes(op_type, self.tensor(), since, given)

    def reshape(self):
        shape = self.tensor()
        target = [self.one(size, size, 0, -1) for size in self.rng.permutation([*shape, *self.one([], [1])])]
        return "Reshape", shape, [np.array(target)], self.some(allowzero=self._since(14, 1))

    def pad(self):
        shape = self.tensor()
        return "Pad", shape, [np.array(self.ints(-2, 2, 2 * len(shape)))], {"mode": self.one("constant", "edge")}

    def spectrum(self):
        self.opset, shape = self.one(17, 20), [1, *self.ints(8, 20, 1), 1]
        step, length, given = np.array(self.one(1, 3)), np.array(self.one(4, 5, 8)), self.some(onesided=self.one(0, 1))
        return self.one(
            ("STFT", shape, [step, None, length], given),
            ("STFT", shape, [step, noise(int(length))], given),
            ("DFT", shape, self.one([], [length]), given | self.some(inverse=1)),
        )

    def other(self):
        shape, self.opset = self.tensor(), 18
        rank, axis = len(shape), int(self.axes(len(shape), 1)[0])
        return self.one(
            ("ArgMax", shape, [], {"axis": axis, "keepdims": self.one(0, 1)}),
            ("CenterCropPad", shape, [np.array(self.ints(1, 5, 1))], {"axes": [axis]}),
            ("Concat", shape, [noise(*self.one(shape, [0], self.tensor()))], {"axis": axis}),
            ("Einsum", shape, [noise(*self.tensor())], {"equation": self.one("...i,...i", "ij,jk", "ba,c", "i,i->i")}),
            ("Expand", shape, [np.array(self.ints(0, 2, self.one(1, 2, 3)))], {}),
            ("Flatten", shape, [], {"axis": self.one(axis, rank)}),
            ("Gather", shape, [np.zeros(self.ints(0, 2, self.one(0, 1, 2)), np.int64)], {"axis": axis}),
            ("MatMul", shape, [noise(*self.one([], [2]), shape[-1], *self.one([], [0], [3]))], {}),
            ("PRelu", shape, [noise(*self.tensor())], {}),
            ("Tile", shape, [np.array(self.ints(0, 2, rank))], {}),
        )

    def _since(self, opset, value):
        return value if self.opset >= opset else None

    def _with_axes(self, op_type, shape, since, given):
        axes = self.axes(len(shape))
        if self.opset >= since:
            return op_type, shape, self.one([axes], [axes], []), given
        return op_type, shape, [], given | {"axes": axes.tolist() or None}


KINDS = """pool conv conv_transpose resize resize_to_sizes range slice split squeeze reduce reshape pad spectrum
other""".split()
PLACES = ("graph", "branch", "function")


def sized_node(kind, seed, place="graph", symbolic=False):
    """A model that gives the node's results and their shapes, and its feeds."""
    draw = Draw(seed)
    op_type, shape, operands, given = getattr(draw, kind)()
    constants = {f"c{at}": each for at, each in enumerate(operands) if each is not None}
    inputs = ["x"] * (shape is not None) + [f"c{at}" * (each is not None) for at, each in enumerate(operands)]
    results, opsets = [f"y{at}" for at in range(draw.outputs)], [helper.make_opsetid("", draw.opset)]
    inner = results if place == "graph" else [f"inner_{name}" for name in results]
    nodes = [
        *(helper.make_node("Constant", [], [name], value=numpy_helper.from_array(a)) for name, a in constants.items()),
        helper.make_node(op_type, inputs, inner, **given),
    ]
    feeds, functions = {"x": noise(*shape or ())}, []
    if place == "branch":
        branch = helper.make_graph(nodes, "branch", [], [onnx.ValueInfoProto(name=name) for name in inner])
        nodes, feeds["c"] = (
            [helper.make_node("If", ["c"], results, then_branch=branch, else_branch=branch)],
            np.array(True),
        )
    elif place == "function":
        functions = [helper.make_function("own", "Sized", ["x"], inner, nodes, opsets)]
        nodes, opsets = (
            [helper.make_node("Sized", ["x"], results, domain="own")],
            [*opsets, helper.make_opsetid("own", 1)],
        )
    nodes += [helper.make_node("Shape", [name], [f"{name}_shape"]) for name in results]
    declared = [
        helper.make_tensor_value_info(
            name,
            helper.np_dtype_to_tensor_dtype(feed.dtype),
            [draw.one(size, size, "?", -1, None) if symbolic else size for size in feed.shape],
        )
        for name, feed in feeds.items()
    ]
    outputs = [onnx.ValueInfoProto(name=name + suffix) for name in results for suffix in ("", "_shape")]
    graph = helper.make_graph(nodes, kind, declared, outputs)
    return helper.make_model(graph, opset_imports=opsets, functions=functions, ir_version=10), feeds
