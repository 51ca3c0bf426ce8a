"""Transposes merge, move and fold. Extents are equal where they can be, so that only the values tell a wrong order."""

import itertools

import numpy as np
import onnx
import pytest

import workbench as wb
from tests.helpers import (
    HOSTILE,
    allocating_less_than,
    assert_same,
    feeds_for,
    noise,
    op_types,
    optimized,
    parse,
    reference,
    refusals,
)
from tests.passes.random_graphs import bytes_transposed
from workbench.passes.layout._frames import Search

CUBE = "float[3,3,3,3]"
FIRST, LAST = "Transpose<perm=[0,3,1,2]>", "Transpose<perm=[0,2,3,1]>"


def reasons(result):
    return {each.node: each.detail for each in result.report.refusals if each.pass_name == "move-transposes"}


@pytest.mark.parametrize("first", list(itertools.permutations(range(3))))
def test_two_in_a_row_become_one_or_none(first):
    for second in itertools.permutations(range(3)):
        body = f"a = Transpose<perm={list(first)}>(x)  b = Transpose<perm={list(second)}>(a)  y = Relu(b)"
        result = optimized(parse(f"g (float[3,3,3] x) => (float[3,3,3] y) {{ {body} }}"), passes=["merge-transposes"])
        assert result.report.transposes_after == (list(second) != np.argsort(first).tolist())


@pytest.mark.parametrize(
    ("middle", "result"),
    [
        ("b = Tanh(a)", CUBE),
        ("b = Mul(a, channels)", CUBE),
        ("b = Sub(row, a)", CUBE),
        ("b = PRelu(a, channels)", CUBE),
        ("t = Tanh(a)  b = Concat<axis=-3>(a, t)", "float[3,3,3,6]"),
        ("p, q, r = Split<axis=1>(a)  b = Sum(p, q, r)", "float[3,3,3,1]"),
        ("b = Slice(a, one, three, one)", "float[3,3,3,2]"),
        ("b = Pad(a, pads)", "float[3,4,5,3]"),
        ("b = ReduceMax<axes=[2]>(a)", "float[3,1,3,3]"),
        ("b = Softmax<axis=1>(a)", CUBE),
        ("b = Softmax(a)", CUBE),
        ("q = QuantizeLinear(a, scales, zeros)  b = DequantizeLinear(q, scales, zeros)", CUBE),
    ],
)
def test_a_pair_cancels_across(middle, result):
    constants = {
        "channels": noise(3, 1, 1),
        "row": noise(3),
        "one": [1],
        "three": [3],
        "pads": [0, 0, 1, 0, 0, 0, 0, 2],
    }
    constants |= {"scales": np.float32([0.1, 0.2, 0.3]), "zeros": np.int8([1, 2, 3])}
    proto = parse(f"g ({CUBE} x) => ({result} y) {{ a = {FIRST}(x)  {middle}  y = {LAST}(b) }}", **constants)
    assert "Transpose" not in op_types(optimized(proto).model)
    assert op_types(optimized(proto, disable=["move-transposes", "fold-transposes"]).model).count("Transpose") == 2


@pytest.mark.parametrize(
    ("body", "result", "elements"),
    [
        (f"a = {FIRST}(x)  y = Slice(a, one, two)", "float[1,3,3,3]", 27),  # down, to after the Slice
        (f"a = Tile(x, twice)  y = {FIRST}(a)", "float[6,6,6,6]", 81),  # up, to before the Tile
        (f"a = {FIRST}(x)  b = Tanh(a)  y = Tile(b, twice)", "float[6,6,6,6]", 81),  # nowhere
    ],
)
def test_it_goes_where_the_tensor_is_smallest(body, result, elements):
    proto = parse(f"g ({CUBE} x) => ({result} y) {{ {body} }}", one=[1], two=[2], twice=[2] * 4)
    assert bytes_transposed(optimized(proto).model.to_onnx()) == 4 * elements


def test_a_region_moves_as_a_whole_where_no_single_node_gains():
    body = f"""a = {FIRST}(x)  b = Tanh(a)  c = Sin(a)  d = Abs(a)
        e = Add(b, c)  f = Mul(c, d)  g = Sub(e, f)  h = Max(g, a)  y = {LAST}(h)"""
    assert "Transpose" not in op_types(optimized(parse(f"g ({CUBE} x) => ({CUBE} y) {{ {body} }}")).model)


def test_it_transposes_the_narrower_type():
    text = f"g ({CUBE} x) => (double[3,3,3,3] y) {{ a = Cast<to=11>(x)  y = {FIRST}(a) }}"
    assert op_types(optimized(parse(text)).model) == ["Transpose", "Cast"]


def test_a_constant_takes_one_over_without_being_read():
    side, whole = 128, "float[1,128,128,128]"
    text = f"g ({whole} x) => ({whole} y) {{ a = {FIRST}(x)  b = Add(a, w)  y = {LAST}(b) }}"
    proto = parse(text, w=noise(side, side, side))
    model = wb.load(proto)
    with allocating_less_than(side**3):
        result = wb.optimize(model)
    assert op_types(result.model) == ["Add"]
    assert_same(reference(result.model, feeds := feeds_for(proto)), reference(proto, feeds))


@pytest.mark.parametrize(("x", "y", "left"), [("N,3,1,1", "N,1,1,3", "Reshape"), ("N,3,3,1", "N,3,1,3", "Transpose")])
def test_only_unit_axes_make_a_reshape(x, y, left):
    assert op_types(optimized(parse(f"g (float[{x}] x) => (float[{y}] y) {{ y = {LAST}(x) }}")).model) == [left]


def product(op, shape, flips):
    perm = [*range(shape.count(",") - 1), shape.count(","), shape.count(",") - 1]
    a, b = (f"Transpose<perm={perm}>" if flip else "Identity" for flip in flips)
    body = f"p = {a}(a)  q = {b}(b)  y = {op}(p, q)"
    return parse(f"g (float[{shape}] a, float[{shape}] b) => (float[{shape}] y) {{ {body} }}")


@pytest.mark.parametrize("op", ["MatMul", "Gemm", "Gemm<transA=1>", "Gemm<transB=1, alpha=2.0>"])
@pytest.mark.parametrize("flips", [(0, 1), (1, 0), (1, 1)])
def test_gemm_takes_flags(op, flips):
    assert op_types(optimized(product(op, "3,3", flips)).model) == ["Gemm"]


def test_a_shared_weight_is_transposed_by_a_flag():
    text = "g (float[1,200] x) => (float[1,200] y) { t = Transpose(w)  a = MatMul(x, w)  y = MatMul(a, t) }"
    result = optimized(parse(text, w=noise(200, 200)))
    assert op_types(result.model) == ["MatMul", "Gemm"]
    assert result.report.bytes_after == result.report.bytes_before


@pytest.mark.parametrize("shape", ["3,3,3", "3,3,3,3"])
@pytest.mark.parametrize(("flips", "form"), [((0, 0), ""), ((0, 1), "NT"), ((1, 0), "TN"), ((1, 1), "TT")])
def test_batched_matmul_in_all_four_forms(shape, flips, form):
    proto = product("MatMul", shape, flips)
    model, feeds = wb.optimize(wb.load(proto), layout="channels_last").model, feeds_for(proto)
    a, b = (feeds[name].swapaxes(-1, -2) if flip else feeds[name] for name, flip in zip("ab", flips, strict=True))
    assert op_types(model) == [f"MatMul{form}"]
    for outputs in (reference(model, feeds), wb.compile(model).run(feeds)):
        assert_same(outputs, {"y": a @ b})


def test_without_a_layout_a_batched_matmul_stays_standard_and_says_why():
    result = optimized(product("MatMul", "3,3,3", (0, 1)))
    assert op_types(result.model) == ["Transpose", "MatMul"]
    assert "`batched-matmul-flags` would give it a flag" in reasons(result)["q"]


def test_a_reason_names_both_ends():
    text = f"g ({CUBE} x) => ({CUBE} y) {{ a = {FIRST}(x)  b = Tanh(a)  y = Conv(b, w) }}"
    (reason,) = reasons(optimized(parse(text, w=noise(3, 3, 1, 1)))).values()
    assert "between the input 'x' and Conv 'y' (it needs its channels first)" in reason


def test_an_unknown_operator_is_a_barrier():
    proto = parse(f"g ({CUBE} x) => ({CUBE} y) {{ a = {FIRST}(x)  b = custom.Thing(a)  y = {LAST}(b) }}")
    proto.opset_import.append(onnx.helper.make_opsetid("custom", 1))
    for layout in (None, "channels_last"):
        result = wb.optimize(wb.load(proto), layout=layout)
        assert op_types(result.model) == ["Transpose", "Thing", "Transpose"]
        assert "Thing 'b' (its operator is unknown)" in reasons(result)["a"]
        assert "the rank of 'b' is unknown" in reasons(result)["y"]


def test_an_unknown_rank_is_a_barrier():
    proto = parse(
        "g (float[] x) => (float[] y) { a = Transpose(x)  b = Relu(a)  c = Transpose(b)  y = LRN<size=3>(c) }"
    )
    result = wb.optimize(wb.load(proto), layout="channels_last")
    assert op_types(result.model) == ["Transpose", "Relu", "Transpose", "LRN"]
    assert all(f"the rank of '{name}' is unknown" in refusals(result) for name in "xbc")


@pytest.mark.parametrize("perm", [[0, 0, 1], [0, 1, 3], [-1, 0, 1], [1, 0], [0, 1, 2, 3]], ids=str)
@pytest.mark.parametrize("use", [wb.optimize, wb.compile])
def test_an_invalid_perm_is_an_error_that_names_the_node(perm, use):
    proto = parse(f"g (float[3,3,3] x) => (y) {{ y = Transpose<perm={perm}>(x) }}")
    proto.graph.node[0].name = HOSTILE[:8]
    with pytest.raises(wb.WorkbenchError, match=r"perm of the Transpose node '<script>' must name each of"):
        use(wb.load(proto))


@pytest.mark.slow
def test_a_deep_chain_needs_no_recursion():
    chain = "  ".join(f"v{i + 1} = Tanh(v{i})" for i in range(3000))
    proto = parse(f"g ({CUBE} x) => ({CUBE} y) {{ v0 = {FIRST}(x)  {chain}  y = {LAST}(v3000) }}")
    assert wb.optimize(wb.load(proto)).report.transposes_after == 0


def test_a_loop_bodys_declared_sizes_are_not_trusted():
    body = "b (int64 i, bool c, float[1,K] s) => (bool d, float[?,?] o) { d = Identity(c)  o = Transpose(s) }"
    proto = parse(f"g (float[N,3] x) => (float[?,?] y) {{ y = Loop(n, , x) <body = {body}> }}", n=np.int64(1))
    feeds = {"x": noise(3, 3)}
    for outputs in (
        reference(wb.optimize(wb.load(proto)).model, feeds),
        wb.compile(wb.load(proto), {"x": (3, 3)}).run(feeds),
    ):
        assert_same(outputs, {"y": feeds["x"].T})


@pytest.mark.parametrize("layout", [None, "channels_last"])
@pytest.mark.parametrize(
    ("x", "body"),
    [
        ("16,8", "t = Transpose(x)  y = MatMul(t, w)"),
        ("16,8", "t = Transpose(x)  m = MatMul(t, w)  y = Transpose(m)"),
        ("8,16", "m = Gemm(x, w)  y = Transpose(m)"),
        ("2,16,8", "t = Transpose<perm=[0,2,1]>(x)  m = MatMul(t, w)  y = Transpose<perm=[0,2,1]>(m)"),
    ],
)
def test_a_layer_that_took_flags_is_still_a_layer(x, body, layout):
    proto = parse(f"g (float[{x}] x) => (y) {{ {body} }}", w=noise(16, 24))
    model, feeds = wb.load(proto), feeds_for(proto)
    flagged = wb.optimize(model, layout=layout).model
    expected = reference(wb.prune(model, 0.5, layers="all").model, feeds)
    assert_same(reference(wb.prune(flagged, 0.5, layers="all").model, feeds), expected)
    fn = wb.compile(flagged)
    assert list(fn.report.layers) == list(wb.compile(model).report.layers)
    assert_same(fn.run(feeds), reference(proto, feeds))


@pytest.mark.parametrize("opset", [19, 21])
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("layer", ["Conv(d, w)", f"{LAST}(d)"])
def test_onnxruntimes_optimiser_loads_int8_graphs(layer, channels, opset):
    import onnxruntime as ort

    body = f"q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)  y = {layer}"
    constants = {"s": np.float32(0.1), "z": np.int8(0), "w": noise(8, channels, 1, 1)}
    proto = parse(f"g (float[1,{channels},8,8] x) => (y) {{ {body} }}", opset, **constants)
    after, feeds = wb.optimize(wb.load(proto), layout="channels_last").model.to_onnx(), feeds_for(proto)
    (y,) = ort.InferenceSession(after.SerializeToString()).run(None, feeds)
    assert_same({"y": y}, reference(proto, feeds))


@pytest.mark.slow
def test_the_search_grows_with_the_graph_where_nothing_helps(monkeypatch):
    offers, attempt = [], Search._try
    monkeypatch.setattr(Search, "_try", lambda self, proposal: offers.append(len(proposal)) or attempt(self, proposal))
    link = "t{0} = Transpose<perm=[0,2,1,3]>(v{0})  a{0} = Add(t{0}, v{0})  v{1} = Tanh(a{0})  "
    body = "".join(link.format(i, i + 1) for i in range(500))
    wb.optimize(wb.load(parse(f"g ({CUBE} v0) => ({CUBE} v500) {{ {body} }}")))
    assert sum(offers) < 40_000  # of 250,000, were every seed to spread over all the rest
