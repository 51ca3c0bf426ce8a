"""Tile legalisation, and the chain that spells a quantise out."""

import ml_dtypes
import numpy as np
import pytest

import workbench as wb
from tests.helpers import assert_same, dims, noise, op_types, optimized, parse, reference, refusals
from workbench.graph._shapes import infer_shapes

BYTES_AND_HALVES = ["float16", "int8"]

# From TVM's test_pass_legalize_tensorcore.py, and then its rule on ties and at the limit. None is a refusal.
TABLE = [
    (BYTES_AND_HALVES, (8, 16, 32), (0, 0, 0)),
    (BYTES_AND_HALVES, (7, 16, 32), (1, 0, 0)),
    (BYTES_AND_HALVES, (8, 15, 32), (0, 1, 0)),
    (BYTES_AND_HALVES, (8, 16, 31), (0, 0, 1)),
    (BYTES_AND_HALVES, (7, 15, 31), (1, 1, 1)),
    (BYTES_AND_HALVES, (3, 16, 32), (5, 0, 0)),
    (BYTES_AND_HALVES, (2, 16, 32), None),
    (["int4"], (8, 32, 32), (0, 0, 0)),
    (["int4"], (7, 31, 31), (1, 1, 1)),
    (["int4"], (3, 32, 32), (5, 0, 0)),
    (["int4"], (8, 16, 32), (0, 16, 0)),
    (["int4"], (2, 16, 32), None),
    (["float16"], (50, 64, 50), (14, 0, 6)),
    (["float16"], (8, 16, 16), (8, 0, 0)),
    (["float16"], (1, 768, 768), None),
    (["int4"], (4, 32, 8), (4, 0, 0)),
]
CASES = [(dtype, shape, padding) for dtypes, shape, padding in TABLE for dtype in dtypes]


def product(dtype, m, k, n):
    """Its operands are small whole numbers, so that every sum is exact."""
    a, w = np.rint(noise(2, m, k)), np.rint(noise(k, n))
    if dtype == "float16":
        text = f"g (float16[N,{m},{k}] a) => (float16[N,{m},{n}] y) {{ y = MatMul(a, w) }}"
        return parse(text, 21, w=w.astype(dtype)), {"a": a.astype(dtype)}
    text = f"""g (float[N,{m},{k}] a) => (float[N,{m},{n}] y) {{ q = QuantizeLinear(a, one, z)
        x = DequantizeLinear(q, one, z) v = DequantizeLinear(w, s) y = MatMul(x, v) }}"""
    kind = getattr(ml_dtypes, dtype, dtype)
    scales = {"one": np.float32(1), "s": 2 ** np.rint(noise(n))}
    return parse(text, 21, w=w.astype(kind), z=np.array(2).astype(kind), **scales), {"a": a}


def inner_shapes(model):
    infer_shapes(copy := model.to_ir())
    graph = copy.graph
    (node,) = (node for node in graph if node.op_type.startswith(("MatMul", "Gemm")))
    return [tuple(value.shape[-2:]) for value in node.inputs[:2]]


@pytest.mark.parametrize(("dtype", "shape", "padding"), CASES)
def test_tvms_table(dtype, shape, padding):
    proto, feeds = product(dtype, *shape)
    result = wb.passes.legalise_tiles(wb.load(proto))
    choice = result.report.products["y"]
    assert choice == wb.passes.choose_tile(dtype, shape)
    assert (None if choice.refusal else choice.padding) == padding
    m, k, n = np.add(shape, padding or 0)
    assert inner_shapes(result.model) == [(m, k), (k, n)]
    assert_same(reference(result.model, feeds), reference(proto, feeds), 0)
    if dtype != "float16":
        fn = wb.compile(result.model, {"a": feeds["a"].shape})
        assert_same(fn.run(feeds), reference(proto, feeds), 0)
        assert not fn.fallback_nodes


def test_the_limit_and_the_tiles_are_adjustable():
    refused = wb.passes.choose_tile("int8", (1, 768, 768))
    assert (refused.tile, refused.work) == ((8, 16, 32), 8)
    assert refused.refusal == "padding would make it 8x the work, and the limit is 3x"
    model = wb.load(product("int8", 1, 16, 32)[0])
    assert inner_shapes(wb.passes.legalise_tiles(model, limit=8).model) == [(8, 16), (16, 32)]
    own = wb.passes.legalise_tiles(model, tiles={"int8": [(3, 4, 16)]})
    assert inner_shapes(own.model)[0] == (3, 16)  # exactly three times the work is allowed
    assert "1 padded" in str(own.report)


@pytest.mark.parametrize(
    ("dtype", "shape", "why"),
    [
        ("float32", (8, 8, 8), "no tile for float32"),
        ("int8", (None, 16, 16), "not static"),
        ("int8", (0, 3, 3), "empty"),
    ],
)
def test_reasons(dtype, shape, why):
    assert why in wb.passes.choose_tile(dtype, shape).refusal


@pytest.mark.parametrize(
    "options",
    [{"limit": 0.5}, {"limit": "3"}, {"limit": np.nan}, {"tiles": [(8, 8, 8)]}, {"tiles": {"int8": [(8, 0, 8)]}}],
)
def test_bad_options(options):
    with pytest.raises(wb.WorkbenchError, match="limit" if "limit" in options else "tile"):
        wb.passes.choose_tile("int8", (8, 8, 8), **options)


@pytest.mark.parametrize("flags", [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_all_four_forms_pad_the_right_axes(flags):
    a, b = (shape[:: -1 if flag else 1] for shape, flag in zip([(7, 13), (13, 30)], flags, strict=True))
    text = f"""g (float16[{dims(a)}] a, float16[{dims(b)}] b, float16[7,1] c) => (float16[7,30] y) {{
        y = Gemm<transA={flags[0]}, transB={flags[1]}>(a, b, c) }}"""
    feeds = {name: np.rint(noise(*shape)).astype("f2") for name, shape in zip("abc", (a, b, (7, 1)), strict=True)}
    result = optimized(parse(text), feeds, passes=["legalise-tiles"])
    assert inner_shapes(result.model) == [(8, 16)[:: 1 - 2 * flags[0]], (16, 32)[:: 1 - 2 * flags[1]]]


def test_the_inner_axis_is_padded_with_the_zero_point():
    text = "g (uint8[7,13] a, uint8 za) => (int32[7,30] y) { y = MatMulInteger(a, b, za, zb) }"
    bytes_of = np.random.default_rng(0).integers(0, 127, (14, 30), np.uint8)
    feeds = {"a": bytes_of[:7, :13], "za": np.array(9, np.uint8)}
    result = optimized(parse(text, b=bytes_of[1:], zb=bytes_of[0]), feeds, passes=["legalise-tiles"])
    assert op_types(result.model) == ["Pad", "MatMulInteger", "Slice"]


@pytest.mark.slow
def test_a_quantised_transformer_keeps_its_answers():
    data = wb.zoo.dataset("fashion-mnist", "calibration")[:4]
    model = wb.quantize(
        wb.load("fashion-vit"), weights="int4", activations="int8", group_size=64, calibration=data
    ).model
    result, feeds = wb.passes.legalise_tiles(wb.optimize(model).model), next(iter(data))
    assert {each.refusal for each in result.report.products.values()} == {None, "its shape is not static"}
    assert_same(wb.compile(result.model).run(feeds), wb.compile(model).run(feeds), 0)


def chain(body, dtype="int8", opset=13, **numbers):
    text = f"g (float[2,300] x) => ({dtype}[2,300] y) {{ {body} y = Cast<to={3 if dtype == 'int8' else 2}>(c) }}"
    given = {"f": 4, "low": -128, "high": 127, "z": 3} | numbers
    return parse(text, opset, **{name: np.float32(n) for name, n in given.items() if f" {name}" in body})


TVM = "m = Mul(x, f) r = Round(m) c = Clip(r, low, high)"
STEPS = {"x": np.arange(-300, 300, dtype=np.float32).reshape(2, 300) / 8}


@pytest.mark.parametrize(
    ("proto", "left"),
    [
        (chain(TVM), ["QuantizeLinear"]),
        (chain(TVM, f=3.7), ["Mul", "QuantizeLinear"]),
        (chain(TVM, low=-8, high=7), ["QuantizeLinear", "Clip"]),
        (chain("m = Div(x, f) l = Clip(m, low, high) c = Round(l)", f=0.3), ["QuantizeLinear"]),
        (chain("r = Round(x) a = Add( z, r) c = Clip(a, low, high)", "uint8", low=0, high=255), ["QuantizeLinear"]),
    ],
)
def test_the_chain_is_recognised(proto, left):
    assert op_types(optimized(proto, STEPS).model) == left


@pytest.mark.parametrize(
    ("proto", "why"),
    [(chain(TVM, high=100.5), "not all int8"), (chain(TVM, high=7, opset=11), "needs opset 12")],
)
def test_near_misses_say_why(proto, why):
    assert why in refusals(optimized(proto, STEPS))


def test_the_chain_and_its_views_fold_into_the_producer():
    """As it stands before each batch matmul of a vision transformer that TVM has quantised."""
    half = """{0}0 = MatMul(x, w{0}) {0}1 = Reshape({0}0, heads) {0}2 = Transpose<perm={1}>({0}1) {0}3 = Mul({0}2, f)
        {0}4 = Round({0}3) {0}5 = Clip({0}4, low, high) {0} = Cast<to=3>({0}5) """
    body = half.format("q", [0, 2, 1, 3]) + half.format("k", [0, 2, 3, 1])
    numbers = {"f": np.float32(0.37), "low": np.float32(-127), "high": np.float32(127), "heads": [1, 9, 3, 16]}
    weights = {f"w{name}": np.rint(9 * noise(20, 48, seed=at)) for at, name in enumerate("qk")}
    proto = parse(
        f"g (float[1,9,20] x) => (int32[1,3,9,9] y) {{ {body} y = MatMulInteger(q, k) }}", **numbers, **weights
    )
    feeds = {"x": np.rint(5 * noise(1, 9, 20))}
    for model in (wb.load(proto), wb.optimize(wb.load(proto)).model):
        fn = wb.compile(model)
        assert [kernel.name for kernel in fn.report.fused] == ["q0", "k0", "y"]
        assert not fn.fallback_nodes
        assert_same(fn.run(feeds), reference(proto, feeds), 0)
