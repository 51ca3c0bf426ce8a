import numpy as np
import pytest

import workbench as wb
from tests.helpers import (
    assert_same,
    dims,
    feeds_for,
    noise,
    op_types,
    optimized,
    parse,
    reference,
    refusals,
    weights_of,
)

STATISTICS = {"g": noise(4, seed=1), "s": noise(4, seed=2), "m": noise(4, seed=3), "v": np.abs(noise(4)) + 0.1}


def test_dead_chain_and_its_weights_go():
    text = "g (float[3] x) => (float[3] y) { a = Mul(x, w)  b = Neg(a)  y = Abs(x) }"
    result = optimized(parse(text, w=noise(3), spare=noise(2)), passes=["dead-nodes"])
    assert (op_types(result.model), weights_of(result.model)) == (["Abs"], {})
    assert [event.node for event in result.report.rewrites] == ["b", "a", "spare"]


def test_a_dead_if_frees_what_its_branches_read():
    text = """g (float[3] x) => (float[3] y) {
        inner = Mul(x, w)
        dead = If(c) <then_branch = t () => (float[3] p) { p = Neg(inner) },
                      else_branch = e () => (float[3] q) { q = Abs(w) }>
        y = Relu(x) }"""
    result = optimized(parse(text, w=noise(3), c=True), passes=["dead-nodes"])
    assert (op_types(result.model), weights_of(result.model)) == (["Relu"], {})


@pytest.mark.parametrize(
    ("node", "goes"),
    [
        ("Identity(a)", True),
        ("Dropout(a)", True),
        ("Cast<to=1>(a)", True),
        ("Transpose<perm=[0,1]>(a)", True),
        ("Transpose(a)", False),
        ("Reshape(a, same)", True),
        ("Pad(a, nothing)", True),
        ("Pad(a, shift)", False),
        ("Concat<axis=0>(a)", True),
    ],
)
def test_identities(node, goes):
    text = f"g (float[3,3] x) => (float[3,3] y) {{ a = Abs(x)  y = {node} }}"
    proto = parse(text, same=[3, 3], nothing=[0, 0, 0, 0], shift=[1, 0, -1, 0])
    assert (op_types(optimized(proto, passes=["identities"]).model) == ["Abs"]) == goes


def test_dropout_stays_in_training_or_for_its_mask():
    training = parse("g (float[3] x) => (float[3] y) { a = Abs(x)  y = Dropout(a, , on) }", on=True)
    assert "Dropout" in op_types(wb.optimize(wb.load(training)).model)
    masked = parse("g (float[3] x) => (float[3] y, bool[3] m) { a = Abs(x)  y, m = Dropout(a) }")
    assert "mask" in refusals(optimized(masked))


def test_common_subexpressions():
    text = """g (float[3] x) => (float[3] y) {
        a = LeakyRelu<alpha=0.1>(x)  b = LeakyRelu<alpha=0.1>(x)  c = LeakyRelu<alpha=0.2>(x)
        d = Mul(a, two)  e = Mul(b, also_two)  f = Mul(a, three)
        y = Sum(c, d, e, f) }"""
    two = np.float32(2)
    result = optimized(parse(text, two=two, also_two=two, three=two + 1), passes=["common-subexpressions"])
    assert [event.node for event in result.report.rewrites] == ["b", "e"]


def test_random_nodes_are_not_shared():
    text = "g (float[3] x) => (float[3] y) { a = RandomNormalLike(x)  b = RandomNormalLike(x)  y = Sub(a, b) }"
    result = wb.optimize(wb.load(parse(text)))
    assert "random" in refusals(result)
    assert reference(result.model, {"x": noise(3)})["y"].any()


def test_static_shape_arithmetic_folds_in_one_go():
    text = """g (float[2,3,4] x) => (float[2,12] y) {
        shape = Shape(x)  first = Gather(shape, zero)  target = Concat<axis=0>(first, rest)  y = Reshape(x, target) }"""
    assert op_types(optimized(parse(text, zero=[0], rest=[-1])).model) == ["Reshape"]


def test_a_stale_annotation_is_not_folded():
    text = "g (float[N,3] x) => (int64[2] y) <float[1,3] a> { a = Abs(x)  y = Shape(a) }"
    assert reference(wb.optimize(wb.load(parse(text))).model, {"x": noise(5, 3)})["y"].tolist() == [5, 3]


def test_an_overridable_shape_is_not_folded():
    text = "g (float[6] x, int64[2] to = {2, 3}) => (int64[2] y) { a = Reshape(x, to)  y = Shape(a) }"
    optimized(parse(text), {"x": noise(6), "to": np.array([3, 2])})


def test_an_operator_with_several_outputs_folds():
    text = "g (float[2] x) => (float[2] y) { a, b = Split(w)  c = Mul(x, a)  y = Add(c, b) }"
    assert op_types(optimized(parse(text, w=noise(4))).model) == ["Mul", "Add"]


def test_an_operator_with_an_omitted_output_folds():
    text = """g (float[1] x) => (float[1,1,2] y) { "", h = RNN<hidden_size=2>(s, w, r)  y = Add(x, h) }"""
    result = optimized(parse(text, s=noise(1, 1, 3), w=noise(1, 2, 3), r=noise(1, 2, 2)))
    assert (op_types(result.model), list(weights_of(result.model))) == (["Add"], ["h"])


def test_a_fold_that_fails_is_declined():
    text = "g (float[1] x) => (float[1] y) { a = Gather(w, far)  y = Add(x, a) }"
    result = wb.optimize(wb.load(parse(text, w=noise(4), far=[9])))
    assert op_types(result.model) == ["Gather", "Add"]
    assert "out of data bounds" in refusals(result)


def test_terabytes_are_declined_from_shapes():
    text = "g (float[1] x) => (float[A,B] y) { a = Expand(w, big)  y = Add(x, a) }"
    assert "grow the model by 4000.0 GB" in refusals(wb.optimize(wb.load(parse(text, w=noise(1), big=[10**6] * 2))))


def test_many_small_folds_stay_within_the_total():
    nodes = " ".join(f"a{i} = Expand(w{i}, size)" for i in range(40))
    text = f"g (float[1] x) => (float[15000] y) {{ {nodes} y = Sum(x, {dims(f'a{i}' for i in range(40))}) }}"
    result = optimized(parse(text, size=[15000], **{f"w{i}": noise(1, seed=i) for i in range(40)}))
    assert 2**19 < result.report.bytes_after - result.report.bytes_before <= 2**20 + 40 * 64
    assert "already grown" in refusals(result)


def test_a_shared_weight_is_not_duplicated():
    text = "g (float[1,2,200] x) => (float[1,2,200] y) { t = Transpose(w)  a = MatMul(x, w)  y = MatMul(a, t) }"
    assert "would grow" in refusals(optimized(parse(text, w=noise(200, 200))))


@pytest.mark.parametrize(
    ("layer", "x", "w", "y"),
    [
        ("Conv(x, w, b)", (2, 3, 5, 5), (4, 3, 3, 3), (2, 4, 3, 3)),
        ("Conv<group=2>(x, w)", (2, 4, 5), (4, 2, 2), (2, 4, 4)),
        ("Gemm<alpha=2.0, beta=0.5>(x, w, b)", (4, 4), (4, 4), (4, 4)),
        ("Gemm<transA=1, transB=1>(x, w, full)", (4, 4), (4, 4), (4, 4)),
        ("Gemm<beta=3.0>(x, w)", (2, 3), (3, 4), (2, 4)),
        ("MatMul(x, w)", (2, 4), (4, 4), (2, 4)),
    ],
)
def test_bias_and_batch_norm_fold(layer, x, w, y):
    text = f"""g (float[{dims(x)}] x) => (float[{dims(y)}] y) {{
        a = {layer}  c = Add(shift, a)  d = BatchNormalization(c, g, s, m, v)  y = Add(d, scalar) }}"""
    constants = {"w": noise(*w), "b": noise(4), "full": noise(4, 4, seed=9), "scalar": np.float32(3)}
    result = optimized(parse(text, shift=noise(4, *[1] * (len(y) - 2), seed=5), **constants, **STATISTICS))
    assert op_types(result.model) == ["Conv" if "Conv" in layer else "Gemm"]


@pytest.mark.parametrize("shape", [(4,), (4, 1), (4, 1, 1, 1), (4, 4, 4)])
def test_a_constant_along_another_axis_is_no_bias(shape):
    text = "g (float[4,4,4,4] x) => (float[4,4,4,4] y) { a = Conv(x, w)  y = Add(a, c) }"
    assert "not one number for each channel" in refusals(optimized(parse(text, w=noise(4, 4, 1, 1), c=noise(*shape))))


@pytest.mark.parametrize("layer", ["Conv(x, w)", "Conv(x, w, b)"])
@pytest.mark.parametrize("shape", [(), (4, 1, 1), (1, 4, 1, 1)])
def test_a_frozen_batch_norm_folds(layer, shape):
    text = f"g (float[2,4,4,4] x) => (float[2,4,4,4] y) {{ a = {layer}  c = Mul(scale, a)  y = Add(c, shift) }}"
    proto = parse(text, w=noise(4, 4, 1, 1), b=noise(4), scale=noise(*shape, seed=1), shift=noise(4, 1, 1, seed=2))
    assert op_types(optimized(proto).model) == ["Conv"]
    assert_same(wb.compile(wb.load(proto)).run(feeds := feeds_for(proto)), reference(proto, feeds))


@pytest.mark.parametrize(
    ("rest", "shape", "reason"),
    [
        ("y = Abs(c)", (4,), "each channel"),
        ("y = Conv(c, w)", (4, 1, 1), "shares its weight"),
        ("y = Round(c)", (), "quantisation"),
    ],
)
def test_a_scale_stays(rest, shape, reason):
    text = f"g (float[2,4,4,4] x) => (float[2,4,4,4] y) {{ a = Conv(x, w)  c = Mul(a, scale)  {rest} }}"
    assert reason in refusals(optimized(parse(text, w=noise(4, 4, 1, 1), scale=noise(*shape))))


def test_batch_norm_stays_when_the_convolution_is_read_elsewhere():
    text = """g (float[1,4,2,2] x) => (float[1,4,2,2] y, float[1,4,2,2] a) {
        a = Conv(x, w)  y = BatchNormalization(a, g, s, m, v) }"""
    assert "needed elsewhere" in refusals(optimized(parse(text, w=noise(4, 4, 1, 1), **STATISTICS)))


def test_batch_norm_stays_where_float16_would_overflow():
    text = "g (float16[1,1,1,1] x) => (float16[1,1,1,1] y) { a = Conv(x, w)  y = BatchNormalization(a, g, z, z, z) }"
    half = {"w": np.full((1, 1, 1, 1), 100, np.float16), "g": np.float16([10]), "z": np.float16([0])}
    assert "overflow" in refusals(wb.optimize(wb.load(parse(text, **half))))


@pytest.mark.parametrize(
    ("pad", "conv", "opset", "why"),
    [
        ("Pad(x, spatial)", "<pads=[1,0,0,2]>", 17, None),
        ("Pad(x, spatial)", '<auto_pad="VALID">', 17, None),
        ("Pad<pads=[0,0,1,2,0,0,3,0]>(x)", "", 10, None),
        ("Pad(x, two, , last)", "", 18, None),
        ("Pad(x, spatial, one)", "", 17, "zeros"),
        ('Pad<mode="edge">(x, spatial)', "", 17, "zeros"),
        ("Pad(x, crop)", "", 17, "crops"),
        ("Pad(x, spatial)", '<auto_pad="SAME_UPPER">', 17, "automatic"),
    ],
)
def test_pad(pad, conv, opset, why):
    text = f"g (float[1,2,5,5] x) => (float[1,3,H,W] y) {{ p = {pad}  y = Conv{conv}(p, w) }}"
    amounts = {"spatial": [0, 0, 1, 2, 0, 0, 3, 0], "crop": [0, 0, -1, 0, 0, 0, 0, 0], "two": [1, 2], "last": [-1]}
    result = optimized(parse(text, opset, w=noise(3, 2, 3, 3), one=np.float32(1), **amounts))
    assert op_types(result.model) == (["Pad", "Conv"] if why else ["Conv"])
    assert why in refusals(result) if why else not refusals(result)


def test_names_that_repeat_in_subgraphs_do_not_collide():
    text = """g (float[3] x) => (float[3] y, float[3] t) {
        a = Abs(x)
        y = If(c) <then_branch = p () => (float[3] t) { u = Neg(w)  t = Add(a, u) },
                   else_branch = q () => (float[3] t) { t = Identity(a) }>
        t = Identity(a) }"""
    for taken in (True, False):
        proto, feeds = parse(text, w=noise(3), c=taken), {"x": noise(3, seed=1)}
        expected = {"y": np.abs(feeds["x"]) - taken * noise(3), "t": np.abs(feeds["x"])}
        assert_same(reference(wb.optimize(wb.load(proto)).model, feeds), expected)
