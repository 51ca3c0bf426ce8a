"""Small models that come with any number of sets of weights, and between them take every path to a stage."""

from unittest import mock

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir

import workbench as wb
from tests.helpers import assert_same, feeds_for, noise, parse, reference

BACKENDS = ["cpu", "interpreter"]


def block(seed, zeros=0.0):
    """Everything here is folded, fused or packed on its way to a kernel."""
    text = """block (float[N,3,12,12] x) => (float[N,5] y) {
        padded = Pad(x, pads)
        stem = Conv<strides=[2,2]>(padded, w0)
        normed = BatchNormalization(stem, gain, shift, mean, var)
        w1 = Cast<to=1>(half)
        expand = Conv(normed, w1, b1)
        clipped = Clip(expand, low, high)
        depthwise = Conv<group=24, pads=[1,1,1,1]>(clipped, w2)
        grouped = Conv<group=2, pads=[1,1,1,1]>(depthwise, w5)
        project = Conv(grouped, w3)
        sum = Add(project, normed)
        pool = ReduceMean<axes=[2,3]>(sum)
        flat = Reshape(pool, rows)
        y = Gemm<alpha=0.5, beta=2.0>(flat, w4, b4)
    }"""
    shapes = {"w0": (8, 3, 3, 3), "b1": (24,), "w2": (24, 1, 3, 3), "w5": (22, 12, 3, 3), "w4": (8, 5), "b4": (1,)}
    shapes |= dict.fromkeys(["gain", "shift", "mean"], (8,))
    return parse(
        text,
        **{name: noise(*shape, seed=100 * seed + i) for i, (name, shape) in enumerate(shapes.items())},
        var=0.5 + abs(noise(8, seed=seed)),
        half=noise(24, 8, 1, 1, seed=seed, zeros=zeros).astype(np.float16),
        w3=noise(8, 22, 1, 1, seed=seed, zeros=zeros),
        low=np.float32(-seed),
        high=np.float32(3 + seed),
        pads=[0, 0, 0, 0, 0, 0, 1, 1],
        rows=[-1, 8],
    )


def weight_norm(seed):
    """ReduceL2 has no lazy form, so it waits for the collection."""
    text = """g (float[2,6] x) => (float[2,4] y) {
        norm = ReduceL2<axes=[0]>(v)  unit = Div(v, norm)  w = Mul(unit, gain)  y = MatMul(x, w) }"""
    return parse(text, v=noise(6, 4, seed=seed), gain=noise(4, seed=seed))


def reshuffled(seed):
    text = """g (float[2,6] x) => (float[2,9] y) {
        t = Transpose(v)  a, b = Split<axis=1>(t)  r = Slice(a, back, far, zero, back)  p = Pad(b, pads)
        e = Expand(column, box)  w = Concat<axis=1>(r, p, e)  y = MatMul(x, w) }"""
    integers = {"back": [-1], "far": [-99], "zero": [0], "pads": [0, 1, 0, 0], "box": [6, 2]}
    return parse(text, v=noise(6, 6, seed=seed), column=noise(6, 1, seed=seed), **integers)


def mixed(seed):
    """Two parts for ONNX Runtime read one table, round a native layer."""
    text = """g (float[2,40] x) => (float[2,40] y) {
        a = Einsum<equation="ij,jk->ik">(x, table)  b = MatMul(a, w)
        c = Einsum<equation="ij,kj->ik">(b, table)  y = Einsum<equation="ij,j->ij">(c, gain) }"""
    return parse(text, table=noise(40, 40, seed=seed), w=noise(40, 40, seed=seed + 50), gain=noise(40, seed=seed))


def branches(seed):
    """Weights in subgraphs: as an operand, from outside, as an output, and under one name in both branches."""
    text = f"""g (float[2,3] x) => (float[2,3] y, float[3] z, float[2,300] big) {{
        total = ReduceSum<keepdims=0>(x)  yes = Greater(total, limit)
        y, z, big = If(yes) <
            then_branch = t () => (float[2,3] p, float[3] k, float[2,300] q) {{
                k = Constant<value = float[3] {{1, 2, {seed}}}>()  p = Mul(x, k)  q = MatMul(x, outer) }},
            else_branch = e () => (float[2,3] p, float[3] m, float[2,300] q) <float[3] k = {{{seed}, 5, 6}}> {{
                p = Add(x, k)  m = Neg(k)  n = Softmax(outer)  q = MatMul(x, n) }}> }}"""
    return parse(text, outer=noise(3, 300, seed=seed), limit=np.float32(99 if seed % 2 else -99))


def loose_ends(seed):
    """A default, a Constant node, and outputs that no node computes."""
    text = f"""g (float[2,3] x, float[3] d) => (float[2,3] y, float[3] w, float[3] k, float[3] n, float[2,3] x) {{
        k = Constant<value_floats = [1.0, 2.0, {seed}.0]>()  n = Neg(w)  a = Mul(x, k)  y = Add(a, d) }}"""
    return parse(text, w=noise(3, seed=seed), d=noise(3, seed=seed + 50))


def quantised(seed):
    """Small integers are weights too, though two of them are equal in the first set."""
    text = """g (float[2,64] x) => (float[2,64] y) {
        a = DequantizeLinear(w, scale, zero)  b = DequantizeLinear(w, scale, other)
        c = DequantizeLinear(nibbles, scale)  d = MatMul(x, a)  e = MatMul(d, b)  y = MatMul(e, c) }"""
    w = (20 * noise(64, 64, seed=seed)).astype(np.int8)
    nibbles = (w // 16).astype(ml_dtypes.int4)
    return parse(text, 21, w=w, nibbles=nibbles, scale=np.float32(0.1 + seed), zero=np.int8(0), other=np.int8(seed))


def in_a_function(seed):
    text = f"""<ir_version: 10, opset_import: ["": 17, "mine": 1]>
        g (float[2,2] x) => (float[2,2] y) {{ a = mine.Layer(x)  y = mine.Layer(a) }}
        <domain: "mine", opset_import: ["": 17]>
        Layer (p) => (q) {{ w = Constant<value = float[2,2] {{1, {seed}, -3, 4}}>()  q = MatMul(p, w) }}"""
    return onnx.parser.parse_model(text)


NETWORKS = [block, weight_norm, reshuffled, mixed, branches, loose_ends, quantised, in_a_function]


def check(run, proto, batch=1):
    """`run` computes what ONNX Runtime computes with this model."""
    feeds = feeds_for(proto, size=batch)
    assert_same(run(feeds), reference(proto, feeds))


def edited(proto, **weights):
    """With other weights, or without those that are None."""
    copy = onnx.ModelProto.FromString(proto.SerializeToString())
    kept = [tensor for tensor in proto.graph.initializer if tensor.name not in weights]
    new = [onnx.numpy_helper.from_array(np.asarray(a), name) for name, a in weights.items() if a is not None]
    del copy.graph.initializer[:]
    copy.graph.initializer.extend(kept + new)
    return wb.load(copy)


def failing_at(proto, name, error):
    model = ir.from_proto(proto)
    tensor = model.graph.initializers[name].const_value
    model.graph.initializers[name].const_value = ir.LazyTensor(mock.Mock(side_effect=error), tensor.dtype, tensor.shape)
    return wb.load(model)
