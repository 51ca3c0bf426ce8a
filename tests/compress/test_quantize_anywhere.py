"""Models as they come, and files that are right on every processor."""

import platform
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from tests.helpers import ROOT, assert_same, noise, parse, reference, weights_of
from tests.tiers import portion
from workbench.graph._opset import with_opset
from workbench.graph._session import open_session
from workbench.measure._quality import drift

NETWORK = """g (float[2,64,4,4] x) => (float[32,16] y) {
    c = Conv(x, k) r = Relu(c) e = Conv(r, l) t = Transpose<perm=[0,2,3,1]>(e) f = Reshape(t, tokens)
    q = MatMul(f, u) g = Transpose<perm=[0,2,1]>(f) s = MatMul(q, g) h = Reshape(s, rows) y = Gemm<transB=1>(h, v) }"""


def everywhere(result, proto, feeds):
    """The worst error of ONNX Runtime, with and without its optimisations, and of ours."""
    onnx.checker.check_model(after := result.model.to_onnx(), full_check=True)
    assert (list(after.graph.input), list(after.graph.output)) == (list(proto.graph.input), list(proto.graph.output))
    engines = [open_session(result.model, optimized=each) for each in (False, True)] + [wb.compile(result.model)]
    return max(drift(engine.run(feeds), reference(proto, feeds)) for engine in engines)


def write_models(folder):
    weights = {"k": noise(64, 64, 1, 1), "l": noise(64, 64, 1, 1, seed=1), "u": noise(64, 64), "v": noise(16, 16)}
    model = wb.load(parse(NETWORK, tokens=np.int64([2, 16, 64]), rows=np.int64([32, 16]), **weights))
    samples = [{"x": noise(2, 64, 4, 4, seed=seed) * np.abs(noise(64, 1, 1))} for seed in range(4)]
    ways = [{}, {"calibration": samples}, {"scales": "tensor"}, {"activations": "float"}]
    for number, options in enumerate(ways):
        wb.save(small := wb.quantize(model, **options).model, f"{folder}/{number}.onnx")
        apart = drift(open_session(small, optimized=True).run(samples[0]), reference(small, samples[0]))
        assert apart < 0.005, (options, apart)


@pytest.mark.slow
def test_a_processor_without_vnni_writes_the_same_files_and_runs_them_rightly(tmp_path):
    if platform.machine() != "x86_64" or not (qemu := shutil.which("qemu-x86_64")):
        pytest.skip("it needs qemu-user, on x86-64")
    (here := tmp_path / "here").mkdir()
    (there := tmp_path / "there").mkdir()
    write_models(here)
    code = f"import sys; sys.path[:0] = {sys.path!r}; from {__name__} import write_models; write_models(sys.argv[1])"
    subprocess.run([qemu, "-cpu", "Haswell", sys.executable, "-c", code, there], check=True, cwd=ROOT)
    for path in here.iterdir():
        assert path.read_bytes() == (there / path.name).read_bytes(), path.name


@given(st.integers(1, 9), st.integers(1, 4), st.sampled_from(["tensor", "channel"]), st.booleans(), st.integers(0, 99))
@settings(max_examples=portion(40))
def test_no_pair_of_products_can_overflow_16_bits(depth, width, scales, ties, seed):
    w = np.sign(noise(depth, width, seed=seed)) if ties else noise(depth, width, seed=seed)
    proto = parse(f"g (float[2,{depth}] x) => (float[2,{width}] y) {{ y = MatMul(x, w) }}", w=w)
    stored = weights_of(wb.quantize(wb.load(proto), scales=scales).model)
    pairs = np.pad(stored["w.quantised"].astype(int), [(0, depth % 2), (0, 0)]).reshape(-1, 2, width)
    assert 255 * max(pairs.clip(min=0).sum(1).max(), -pairs.clip(max=0).sum(1).min()) < 2**15
    np.testing.assert_allclose(stored["w.quantised"] * stored["w.scale"], w, atol=np.abs(w).max() / 126)


def largest_sum_of_eight(numbers):
    """Of one sign, among the weights whose products our kernels may add up in 16 bits."""
    words = numbers.astype(int).reshape(-1, 4, 2, 2, numbers.shape[1])
    return max((sign * words).clip(min=0).sum((1, 3)).max() for sign in (1, -1))


@pytest.mark.parametrize("scales", ["tensor", "channel"])
@pytest.mark.parametrize(("rows", "depth", "bounded"), [(16, 256, True), (15, 256, False), (16, 240, False)])
def test_a_long_sum_over_many_rows_bounds_eight_weights_together(rows, depth, bounded, scales):
    w, feeds = noise(depth, 24), {"x": noise(rows, depth)}
    proto = parse(f"g (float[{rows},{depth}] x) => (float[{rows},24] y) {{ y = MatMul(x, w) }}", w=w)
    result = wb.quantize(wb.load(proto), calibration=[feeds], scales=scales)
    assert (largest_sum_of_eight(weights_of(result.model)["w.quantised"]) <= 128) == bounded
    assert everywhere(result, proto, feeds) < 0.035


def test_a_language_model_keeps_its_bits():
    text = """g (int64[1,T] ids) => (float[1,T,300] y) {
        e = Gather(table, ids) p = MatMul(e, w) h = Tanh(p) y = MatMul(h, head) }"""
    proto = parse(text, table=noise(300, 256), w=noise(256, 256) / 16, head=noise(256, 300))
    stored = weights_of(wb.quantize(wb.load(proto), calibration=[{"ids": np.arange(300)[None]}]).model)
    assert min(largest_sum_of_eight(stored[f"{name}.quantised"]) for name in ("w", "head")) > 128


@pytest.mark.parametrize("product", ["MatMul(x, w)", "Gemm(x, w)"])
@pytest.mark.parametrize("options", [{}, {"weights": "int4"}, {"weights": "int4", "scales": "channel"}], ids=str)
def test_float_activations_stay_float_in_onnx_runtime(product, options):
    w, x = noise(128, 16), noise(8, 128)
    w[0], x[:, 0] = 0, 300
    proto = parse(f"g (float[8,128] x) => (float[8,16] y) {{ y = {product} }}", w=w)
    small = wb.quantize(wb.load(proto), activations="float", **options).model
    for model in (small, wb.optimize(small).model):
        assert_same(open_session(model, optimized=True).run({"x": x}), reference(small, {"x": x}))


@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.parametrize(("weights", "most"), [("int8", 0.04), ("int4", 0.25)])
def test_float16(weights, most, calibrated):
    text = """g (float16[2,6,32] x) => (float16[12,8] y) { q = MatMul(x, w) k = MatMul(q, w)
        t = Transpose<perm=[0,2,1]>(k) s = MatMul(q, t) r = Reshape(s, rows) y = Gemm(r, v, b) }"""
    halves = {"w": noise(32, 32) / 6, "v": noise(6, 8), "b": noise(8)}
    proto = parse(text, rows=np.int64([12, 6]), **{name: each.astype("f2") for name, each in halves.items()})
    feeds = {"x": noise(2, 6, 32).astype("f2")}
    result = wb.quantize(wb.load(proto), weights=weights, calibration=[feeds] if calibrated else None)
    assert len(result.report.layers) == (4 if weights == "int8" else 3)
    assert everywhere(result, proto, feeds) < most
    assert [each.dtype.kind != "f" for each in weights_of(result.model).values() if each.size == 32 * 32] == [True]


BRANCHES = """g (float[8,32] x, bool cached) => (float[8,32] y) { h = MatMul(x, v) y = If(cached) <
    then_branch = a () => (float[8,32] p) { p = MatMul(h, w) },
    else_branch = b () => (float[8,32] q) { m = MatMul(h, w) q = MatMul(m, v) }> }"""
LOOP = """g (float[8,32] x, bool cached) => (float[8,32] y) { h = MatMul(x, v) y = Loop(three, cached, h) <
    body = a (int64 i, bool on, float[8,32] s) => (bool still, float[8,32] t) {
        still = Identity(on) m = MatMul(s, w) t = MatMul(m, v) }> }"""


@pytest.mark.parametrize(("text", "count"), [(BRANCHES, 4), (LOOP, 3)], ids=["If", "Loop"])
@pytest.mark.parametrize(("weights", "most"), [("int8", 0.05), ("int4", 0.3)])
def test_products_in_subgraphs(text, count, weights, most):
    proto = parse(text, v=noise(32, 32) / 6, w=noise(32, 32, seed=1) / 6, three=np.int64(3))
    given = [{"x": noise(8, 32), "cached": np.array(each)} for each in (True, False)]
    for calibration in (None, given):
        result = wb.quantize(wb.load(proto), weights=weights, calibration=calibration)
        assert (len(result.report.layers), result.report.stayed_float) == (count, {})
        assert result.report.bytes_after < result.report.bytes_before / 3  # each weight is stored once
        assert max(everywhere(result, proto, feeds) for feeds in given) < most
    static = wb.quantize(wb.load(proto), calibration=given, dynamic=False).report
    assert ([each.name for each in static.layers], len(static.stayed_float)) == (["h"], count - 1)


TENSORFLOW = 'Resize<mode="{}", nearest_mode="{}", coordinate_transformation_mode="tf_half_pixel_for_nn">(x, none, s)'


@pytest.mark.parametrize(
    ("opset", "node"),
    [
        (10, "Resize(x, s)"),
        (10, "Resize(x, fed)"),
        (10, 'Resize<mode="linear">(x, s)'),
        *[(11, TENSORFLOW.format("nearest", each)) for each in ("floor", "ceil", "round_prefer_floor")],
        (11, TENSORFLOW.format("linear", "floor")),
        (11, "LayerNormalization(x, gain)"),
        (14, "SimplifiedLayerNormalization(x, gain)"),
        (9, "ThresholdedRelu(x)"),
        (18, "GroupNormalization<num_groups=2>(x, pair, pair)"),
    ],
)
def test_raising_the_opset_keeps_the_meaning_of_old_nodes(opset, node):
    for factors in [(2, 1.5), (0.6, 0.7), (2, 0.6)][: 3 if "Resize" in node else 1]:
        s = np.float32([1, 1, *factors])
        text = f"g (float[1,4,5,6] x, float[4] fed) => (float[n,c,h,w] y) {{ y = {node} }}"
        proto = parse(text, opset, s=s, none=np.float32([]), gain=noise(6), pair=noise(2))
        raised, feeds = wb.load(with_opset(wb.load(proto).to_ir(), 21)), {"x": noise(1, 4, 5, 6), "fed": s}
        assert_same(reference(raised, feeds), reference(proto, feeds))
        assert ("tf_half" in raised.to_text()) == ("tf_half" in node and ('"ceil"' in node or "linear" in node))


def test_int4_is_in_small_groups_with_float_activations():
    proto = parse("g (float[8,128] x) => (float[8,16] y) { y = MatMul(x, w) }", w=noise(128, 16))
    (layer,) = wb.quantize(wb.load(proto), weights="int4").report.layers
    assert (layer.weights, layer.scales, layer.activations) == ("int4", "groups of 32", "float")


@pytest.mark.parametrize(
    ("options", "head"),
    [
        ({}, ("int8", "float")),
        ({"weights": "int4"}, ("int8", "float")),
        ({"weights": "int4", "activations": "int8"}, ("int8", "dynamic")),
        ({"calibration": [{"ids": np.arange(40)}], "dynamic": True}, ("int8", "dynamic")),
        ({"weights": "int4", "layers": "all"}, ("int4", "float")),
    ],
)
def test_a_language_models_head_is_spared(options, head):
    text = """g (int64[N] ids) => (float[N,100] y) {
        e = Gather(table, ids) h = MatMul(e, w) t = Transpose(table) y = MatMul(h, t) }"""
    report = wb.quantize(wb.load(parse(text, table=noise(100, 64), w=noise(64, 64))), **options).report
    body, last = report.layers
    assert (body.weights, last.weights, last.activations) == (options.get("weights", "int8"), *head)
