"""Networks as a converter from TensorFlow emits them, written out here without any of the workbench's passes."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.helpers import noise, parse

_WRAPPED = {"Conv", "ConvTranspose", "MaxPool", "AveragePool", "GlobalAveragePool", "BatchNormalization"}
TO_LAST, TO_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]


def converted(original):
    """Every image is N, H, W, C, the input and the outputs too, with a pair of Transposes round each convolution."""
    model = onnx.ModelProto()
    model.CopyFrom(original)
    graph, nodes = model.graph, []
    if any(node.op_type == "Pad" for node in graph.node):
        graph.initializer.append(numpy_helper.from_array(np.add.outer([0, 4], TO_LAST).ravel(), "pad_order"))
    del graph.value_info[:]
    for info in (*graph.input, *graph.output):
        if len(dims := info.type.tensor_type.shape.dim) == 4:
            ordered = [onnx.TensorShapeProto.Dimension.FromString(dims[axis].SerializeToString()) for axis in TO_LAST]
            del dims[:]
            dims.extend(ordered)
    for node in graph.node:
        if node.op_type in {*_WRAPPED, "Resize"}:
            source, result = node.input[0], node.output[0]
            node.input[0], node.output[0] = f"{result}/in", f"{result}/out"
            nodes += [
                helper.make_node("Transpose", [source], [node.input[0]], f"{node.name}/to_first", perm=TO_FIRST),
                node,
                helper.make_node("Transpose", [node.output[0]], [result], f"{node.name}/to_last", perm=TO_LAST),
            ]
        else:
            if node.op_type == "Concat":
                node.attribute[0].i = 3
            if node.op_type == "Pad":
                nodes.append(helper.make_node("Gather", [node.input[1], "pad_order"], [f"{node.name}/pads"]))
                node.input[1] = f"{node.name}/pads"
            nodes.append(node)
    graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer))
    return model


class _Network:
    """With random weights, scaled so that activations stay near 1."""

    def __init__(self):
        self.lines, self.weights = [], {"twice": np.float32([1, 1, 2, 2])}

    def add(self, expression):
        self.lines.append(f"{(name := f'v{len(self.lines)}')} = {expression}")
        return name

    def weight(self, *shape, fan_in=1):
        self.weights[name := f"w{len(self.weights)}"] = noise(*shape, seed=len(self.weights)) / np.float32(fan_in**0.5)
        return name

    def conv(self, x, inputs, outputs, size=3, stride=1, relu=True):
        w, pads = self.weight(outputs, inputs, size, size, fan_in=inputs * size**2), ",".join([str(size // 2)] * 4)
        y = self.add(f"Conv<pads=[{pads}], strides=[{stride},{stride}]>({x}, {w}, {self.weight(outputs, fan_in=100)})")
        return self.add(f"Relu({y})") if relu else y

    def model(self, name, side, result):
        body = "\n".join(self.lines).replace(f"v{len(self.lines) - 1} =", "y =")
        used = {key: array for key, array in self.weights.items() if key in body}
        return parse(f"{name} (float[N,3,{side},{side}] x) => (float[{result}] y) {{ {body} }}", **used)


def resnet(side=224, width=64):
    """By default of ResNet-18's shape."""
    net = _Network()
    x = net.add(f"MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>({net.conv('x', 3, width, 7, 2)})")
    for stride in (1, 1, 2, 1, 2, 1, 2, 1):
        y = net.conv(net.conv(x, width, width * stride, 3, stride), width * stride, width * stride, relu=False)
        skip = x if stride == 1 else net.conv(x, width, 2 * width, 1, 2, relu=False)
        x, width = net.add(f"Relu({net.add(f'Add({y}, {skip})')})"), width * stride
    pooled = net.add(f"Flatten({net.add(f'GlobalAveragePool({x})')})")
    net.add(f"Gemm<transB=1>({pooled}, {net.weight(1000, width, fan_in=width)})")
    return net.model("resnet", side, "N,1000")


def unet(side=128, width=16, classes=4):
    """Its three levels go up in the three usual ways."""
    net, skips = _Network(), []
    x = net.conv(net.conv("x", 3, width), width, width)
    for _ in range(3):
        skips.append(x)
        x = net.add(f"MaxPool<kernel_shape=[2,2], strides=[2,2]>({x})")
        x, width = net.conv(net.conv(x, width, 2 * width), 2 * width, 2 * width), 2 * width
    for mode in (None, "nearest", "linear"):
        if mode:
            x, joined = net.add(f'Resize<mode="{mode}">({x}, , twice)'), width + width // 2
        else:
            w = net.weight(width, width // 2, 2, 2, fan_in=width)
            x, joined = net.add(f"ConvTranspose<strides=[2,2]>({x}, {w})"), width
        x, width = net.add(f"Concat<axis=1>({x}, {skips.pop()})"), width // 2
        x = net.conv(net.conv(x, joined, width), width, width)
    net.conv(x, width, classes, 1, relu=False)
    return net.model("unet", side, f"N,{classes},{side},{side}")
