"""float16 and bfloat16. ONNX Runtime has few kernels for the second, so the reference is the same graph in float32."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import workbench as wb
from tests.decoders import decoder, encoder, no_past, tokens
from tests.helpers import assert_same, noise, parse, reference

TYPES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
each_type = pytest.mark.parametrize("name", TYPES)


def narrowed(proto, name):
    """In that type throughout, and in float32 with the same rounded weights."""
    narrow, wide = (onnx.ModelProto.FromString(proto.SerializeToString()) for _ in range(2))
    for own, other in zip(narrow.graph.initializer, wide.graph.initializer, strict=True):
        if own.data_type == onnx.TensorProto.FLOAT:
            own.CopyFrom(numpy_helper.from_array(array := numpy_helper.to_array(own).astype(TYPES[name]), own.name))
            other.CopyFrom(numpy_helper.from_array(array.astype(np.float32), own.name))
    for value in (*narrow.graph.input, *narrow.graph.output):
        if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT:
            value.type.tensor_type.elem_type = getattr(onnx.TensorProto, name.upper())
    narrow.opset_import[0].version = wide.opset_import[0].version = 22
    return narrow, wide


def assert_rounded(found, wanted, name, steps=1):
    assert {array.dtype for array in found.values()} == {np.dtype(TYPES[name])}
    widened = {key: array.astype(np.float32) for key, array in found.items()}
    assert_same(widened, wanted, steps * float(ml_dtypes.finfo(TYPES[name]).eps))


@each_type
def test_every_number_converts_as_in_numpy(name, isa):
    every = np.arange(2**16, dtype=np.uint16).view(TYPES[name])
    wide = wb.compile(wb.load(parse(f"g ({name}[65536] x) => (float[65536] y) {{ y = Cast<to=1>(x) }}")))
    np.testing.assert_array_equal(exact := wide.run({"x": every})["y"], every.astype(np.float32))

    # Halfway between two of them, and the floats on either side of that.
    with np.errstate(invalid="ignore"):  # some of them are signalling NaNs
        ties = (exact[:-1].astype(float) + np.nan_to_num(exact[1:].astype(float), posinf=0, neginf=0)) / 2
    x = np.concatenate(
        [exact, *(ties.astype(np.float32).view(np.int32).__add__(step).view(np.float32) for step in (-1, 0, 1))]
    )
    x = np.append(x, np.float32([65519.996, 65520, 1e5, 3.4e38, -3.4e38]))
    to = getattr(onnx.TensorProto, name.upper())
    body = f"y = Cast<to={to}>(x)  again = Cast<to={to}>(x)  back = Cast<to=1>(again)"
    text = f"g (float[{len(x)}] x) => (y, back) {{ {body} }}"
    fn = wb.compile(wb.load(parse(text)))
    with np.errstate(over="ignore", invalid="ignore"):
        wanted = x.astype(TYPES[name]).astype(np.float32)
    assert fn.fallback_nodes == []
    for found in fn.run({"x": x}).values():
        np.testing.assert_array_equal(found.astype(np.float32), wanted)


@each_type
@pytest.mark.parametrize("shapes", [None, {"ids": (2, 19)}], ids=str)
@pytest.mark.slow
def test_a_transformer_keeps_its_weights_narrow_and_sums_in_float32(name, shapes, isa):
    narrow, wide = narrowed(encoder(), name)
    fn = wb.compile(wb.load(narrow), shapes)
    assert fn.fallback_nodes == []
    assert fn.bundle.constant_bytes < 0.55 * wb.compile_without_constants(wb.load(wide), shapes).bundle.constant_bytes
    for feeds in (tokens(2, 19), tokens(1, 1))[: 1 if shapes else 2]:
        assert_rounded(fn.run(feeds), reference(wide, feeds), name)


@each_type
def test_a_cache(name):
    narrow, wide = narrowed(decoder(), name)
    cache, past = wb.compile(wb.load(narrow)).cache(), no_past(2)
    for count in (19, 1, 1):
        wanted = reference(wide, (feeds := tokens(2, count, cache.length)) | past)
        assert_rounded(cache.run(feeds), {"y": wanted["y"]}, name, steps=8)
        past = {"past_k": wanted["present_k"], "past_v": wanted["present_v"]}


@each_type
@pytest.mark.parametrize("options", [{}, {"sparse": True}, {"layout": "channels_first"}], ids=str)
def test_convolutions_and_a_saved_function(name, options, tmp_path):
    text = """g (float[N,3,12,12] x) => (float[N,5] y) {
        a = Conv<pads=[1,1,1,1]>(x, w, b)  r = Relu(a)  d = Conv<group=16>(r, each)  p = Conv(d, point)
        m = MaxPool<kernel_shape=[2,2]>(p)  g = GlobalAveragePool(m)  f = Flatten(g)  y = Gemm(f, last) }"""
    weights = {"w": noise(16, 3, 3, 3), "b": noise(16), "each": noise(16, 1, 3, 3), "point": noise(24, 16, 1, 1)}
    narrow, wide = narrowed(parse(text, **weights, last=noise(24, 5)), name)
    wb.compile(wb.load(narrow), **options).save(tmp_path / "f.wbf")
    fn, x = wb.runtime.load(tmp_path / "f.wbf"), noise(2, 3, 12, 12).astype(TYPES[name])
    assert fn.fallback_nodes == []
    assert_rounded(fn.run({"x": x}), reference(wide, {"x": x.astype(np.float32)}), name)
