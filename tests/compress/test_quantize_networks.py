"""Quantising whole convolutional networks."""

from collections import Counter
from unittest import mock

import numpy as np
import onnx
import pytest

import workbench as wb
from tests.backends.test_networks import random_network
from tests.backends.test_tensors import graph, kinds
from tests.compress.peer import quantised_by_nncf, quantised_by_the_peer
from tests.compress.test_quantize import checked
from tests.helpers import noise, op_types, parse, reference, weights_of
from tests.tiers import portion
from workbench.backends._stage import Timing
from workbench.graph._session import open_session
from workbench.measure._engines import OpenVino
from workbench.measure._quality import drift

SAMPLES = [{"x": noise(3, 3, 24, 24, seed=seed)} for seed in range(12)]
FEEDS = {"x": noise(2, 3, 24, 24, seed=99)}
CONVOLUTIONS = ["stem", "expand", "depthwise", "squeeze", "excite", "project", "branch", "up", "head"]


def weight(*shape):
    return noise(*shape, seed=1) / np.float32(np.prod(shape[1:]) ** 0.5)


def network(loudness=1, **changes):
    """One of everything. The depthwise layer undoes the differences in `loudness` between its input's channels."""
    gains = np.geomspace(1 / loudness, 1, 32, dtype=np.float32).reshape(-1, 1, 1, 1)
    weights = {"w0": weight(16, 3, 3, 3), "b0": noise(16), "w1": weight(32, 16, 1, 1) * gains}
    weights |= {"w2": weight(32, 1, 3, 3) / gains, "w3": weight(8, 32, 1, 1), "w4": weight(32, 8, 1, 1)}
    weights |= {"w5": weight(16, 32, 1, 1), "w6": weight(16, 8, 3, 3), "w7": weight(32, 16, 2, 2)}
    weights |= {"w8": weight(32, 16, 1, 1), "w9": weight(10, 32), "zero": np.float32(0), "top": np.float32(1.5)}
    text = """g (float[N,3,24,24] x) => (float[N,10] y) {
        stem = Conv<strides=[2,2], pads=[1,1,1,1]>(x, w0, b0)  a = HardSwish(stem)
        expand = Conv(a, w1)  b = Clip(expand, zero, top)  depthwise = Conv<group=32, pads=[1,1,1,1]>(b, w2)
        c = Relu(depthwise)  mean = GlobalAveragePool(c)  squeeze = Conv(mean, w3)  d = Relu(squeeze)
        excite = Conv(d, w4)  gate = HardSigmoid(excite)  gated = Mul(c, gate)  project = Conv(gated, w5)
        sum = Add(project, a)  branch = Conv<group=2, pads=[1,1,1,1]>(sum, w6)  both = Concat<axis=1>(sum, branch)
        small = MaxPool<kernel_shape=[2,2], strides=[2,2]>(both)  up = ConvTranspose<strides=[2,2]>(small, w7)
        head = Conv(up, w8)  e = Relu(head)  pool = GlobalAveragePool(e)  flat = Flatten(pool)
        y = Gemm<transB=1>(flat, w9) }"""
    return parse(text, **weights | changes)


def quantised(proto, **options):
    return wb.quantize(wb.load(proto), calibration=SAMPLES, **options)


@pytest.fixture(scope="module")
def whole():
    return quantised(network())


def test_every_layer_is_in_integers_and_every_buffer_in_bytes(whole):
    assert 0.001 < checked(whole, network(), FEEDS) < 0.02
    assert ([each.name for each in whole.report.layers], whole.report.stayed_float) == ([*CONVOLUTIONS, "y"], {})
    assert all(0.001 < each.error < 0.03 for each in whole.report.layers)
    assert {"Clip", "Relu"}.isdisjoint(op_types(whole.model))
    (stage,) = wb.compile(whole.model)._code.stages
    stored = {group.places[at] for group in stage.program.groups for at in group.stored}
    assert [each.shape for each in stored if each.dtype.name != "UINT8" and each.size > 32] == []


def test_onnx_runtime_makes_every_conv_an_integer_one(whole, tmp_path):
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    ort.InferenceSession(whole.model.to_onnx().SerializeToString(), options)
    found = Counter(node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node)
    assert (found["QLinearConv"], found["Conv"], found["QLinearAdd"], found["QLinearConcat"]) == (8, 0, 1, 1)


def test_openvino_makes_every_conv_an_integer_one(whole):
    peer = OpenVino(whole.model, {"x": FEEDS["x"].shape}, 1)
    steps = [node.get_rt_info() for node in peer._request.get_compiled_model().get_runtime_model().get_ops()]
    assert [each["runtimePrecision"].astype(str) for each in steps if each["layerType"] == "Convolution"] == ["u8"] * 8
    assert drift(peer.run(FEEDS), reference(network(), FEEDS)) < 0.02


def two_layers(activation, u, v):
    text = (
        f"g (float[N,3,24,24] x) => (float[N,8,22,22] y) {{ c = Conv(x, u) r = {activation} y = Conv<group=8>(r, v) }}"
    )
    return parse(text, u=u, v=v, zero=np.float32(0), top=np.float32(2))


@pytest.mark.parametrize("activation", ["Relu(c)", "Clip(c, zero, top)", "HardSwish(c)"])
def test_quiet_channels_are_scaled_up_where_a_depthwise_layer_needs_them(activation):
    gains = np.geomspace(0.02, 1, 8, dtype=np.float32).reshape(-1, 1, 1, 1)
    proto = two_layers(activation, weight(8, 3, 1, 1) * gains, weight(8, 1, 3, 3) / gains)
    errors = [checked(quantised(proto, smooth=each, layers="all"), proto, FEEDS) for each in (True, False)]
    assert errors[0] < min(0.04, errors[1] / 2)


@pytest.mark.parametrize("smooth", [True, False])
def test_saturating_stands_for_a_clip_on_inputs_louder_than_any_sample(smooth):
    u = np.abs(weight(8, 3, 1, 1)) * np.geomspace(0.05, 3, 8, dtype=np.float32).reshape(-1, 1, 1, 1)
    proto = two_layers("Clip(c, zero, top)", u, np.abs(weight(8, 1, 3, 3)))
    model, loud = quantised(proto, layers="all", smooth=smooth).model, {"x": np.full((1, 3, 24, 24), 99, np.float32)}
    assert "Clip" not in op_types(model)
    assert 0.98 < (reference(model, loud)["y"] / reference(proto, loud)["y"]).max() < 1.02


def test_biases_make_up_for_the_mean_of_the_rounding():
    """A channel that is always 0.3 of a step is rounded to nothing."""
    samples = [{"x": np.abs(noise(1, 8, 9, 9, seed=seed))} for seed in range(4)]
    for each in samples:
        each["x"][:, 0], each["x"][:, 1, 0, 0] = 0.3, 255
    w = np.zeros((4, 8, 3, 3), np.float32)
    w[:, 0] = 1
    proto = parse("g (float[1,8,9,9] x) => (float[1,4,7,7] y) { y = Conv(x, w) }", w=w)
    result = wb.quantize(wb.load(proto), calibration=samples, layers="all")
    np.testing.assert_allclose(reference(result.model, samples[0])["y"], 2.7, rtol=0.02)


def test_no_pair_of_weights_can_saturate(whole):
    for name, numbers in weights_of(whole.model).items():
        if numbers.dtype == np.int8 and numbers.ndim == 4 and numbers.shape[1] > 1:
            rows = np.moveaxis(numbers, 0 if name.startswith("w7") else 1, -1).astype(int)
            sums = 2 * rows if rows.shape[-1] == 3 else rows[..., ::2] + rows[..., 1::2]
            assert 100 < np.abs(sums).max() <= 128, name


@pytest.mark.parametrize("scales", ["channel", "tensor"])
def test_no_four_weights_of_a_window_can_saturate(scales):
    """Its inputs are nearly alike, so that making up for rounding moves weights far."""
    text = "g (float[N,3,24,24] x) => (float[N,64,20,20] y) { a = Conv(x, u)  y = Conv(a, v) }"
    proto = parse(text, u=weight(1, 3, 3, 3) + weight(16, 3, 3, 3) / 50, v=weight(64, 16, 3, 3))
    result = quantised(proto, scales=scales, layers="all")
    eights = np.moveaxis(weights_of(result.model)["v.quantised"], 1, -1).reshape(-1, 8).astype(int)
    fours = np.concatenate([eights[:, [0, 1, 4, 5]], eights[:, [2, 3, 6, 7]]])
    assert 120 < max(fours.clip(min=0).sum(1).max(), -fours.clip(max=0).sum(1).min()) <= 128
    assert checked(result, proto, FEEDS) < 0.03


def fragile():
    """Its second layer takes the difference of two large channels that are nearly the same."""
    u = weight(16, 3, 3, 3)
    u[1] = u[0] + 0.002 * u[2]
    v = weight(16, 16, 3, 3)
    v[:, 0], v[:, 1] = 200 * v[:, 2], -200 * v[:, 2]
    text = """g (float[N,3,24,24] x) => (float[N,16,16,16] y) {
        a = Conv(x, t)  b = Conv(a, u)  c = Conv(b, v)  r = Relu(c)  d = Conv(r, w)  y = Conv(d, w) }"""
    return parse(text, t=weight(3, 3, 1, 1), u=u, v=v, w=weight(16, 16, 3, 3))


def test_a_layer_that_alone_moves_the_outputs_stays_float():
    result = quantised(fragile())
    assert list(result.report.stayed_float) == ["b", "c"]
    assert "it alone moved the outputs by" in result.report.stayed_float["c"]
    assert checked(result, fragile(), FEEDS) < 0.05 < checked(quantised(fragile(), layers="all"), fragile(), FEEDS)


@pytest.mark.parametrize("between", ["Identity(a)", "MaxPool<kernel_shape=[1,1]>(a)"])
def test_onnx_runtime_does_not_round_a_float_layer_between_two_integer_ones(between):
    """It would give the weight one scale, which the loud channel that nothing reads makes far too coarse."""
    u, v = weight(16, 16, 3, 3), weight(16, 16, 3, 3)
    u[0] *= 300
    v[:, 0], bias = 0, np.float32([-1e4] + [0] * 15)
    text = f"""g (float[N,3,24,24] x) => (float[N,16,18,18] y) {{
        a = Conv(x, t)  p = {between}  b = Conv(p, u, bias)  r = Relu(b)  y = Conv(r, v) }}"""
    proto = parse(text, t=weight(16, 3, 3, 3), u=u, v=v, bias=bias)
    model = quantised(proto, layers=["a", "y"], smooth=False).model
    assert drift(open_session(model, optimized=True).run(FEEDS), reference(model, FEEDS)) < 0.02


def test_a_layer_that_is_slower_in_integers_stays_float_if_timed():
    """The clock is simulated."""

    def profile(fn, feeds):
        slow = "int8" in next(kernel.kind for kernel in fn.report.fused if kernel.name == "branch")
        return [Timing(name, "", 2 if slow and name == "branch" else 1) for name in fn.report.layers]

    with mock.patch.object(wb.runtime.Function, "_profile", profile):
        assert quantised(network(), timed=True).report.stayed_float == {
            "branch": "in integers, it took 2.0 times as long here"
        }
    assert checked(quantised(network(), timed=True), network(), FEEDS) < 0.02


def test_the_order_of_the_samples_plays_no_part(whole):
    assert wb.quantize(wb.load(network()), calibration=SAMPLES[::-1]).model.to_onnx() == whole.model.to_onnx()


def test_without_calibration_windows_stay_float_and_say_why():
    report = wb.quantize(wb.load(network())).report
    assert report.stayed_float == dict.fromkeys(
        ["stem", "depthwise", "branch", "up"], "a window needs static scales, and so calibration="
    )


@pytest.mark.parametrize("seed", range(portion(20)))
def test_random_networks(seed):
    body, feeds, more = random_network(seed, 7)
    body = "first = Conv<pads=[1,1,1,1]>(x, own) " + body.replace("(x,", "(first,").replace("(x)", "(first)")
    proto = graph(body, feeds, own=weight(*[feeds["x"].shape[1]] * 2, 3, 3), **more)
    samples = [feeds, *({"x": noise(*feeds["x"].shape, seed=seed)} for seed in range(1, 6))]
    result = wb.quantize(wb.load(proto), calibration=samples, layers="all", dynamic=False)
    expected, got = reference(proto, feeds), reference(result.model, feeds)
    error = drift(got, expected)
    assert error < 0.1 or "QuantizeLinear" in body
    assert drift(wb.compile(result.model).run(feeds), got) < error / 2 + 1e-4
    assert drift(open_session(result.model, optimized=True).run(feeds), expected) < 2 * error + 0.01


@pytest.mark.parametrize("peer", ["onnxruntime", "nncf"])
def test_the_peers_models_take_the_same_kernels(peer, tmp_path):
    onnx.save(network(), source := tmp_path / "float.onnx")
    proto = (
        onnx.load(quantised_by_the_peer(source, "static", SAMPLES, True))
        if peer != "nncf"
        else quantised_by_nncf(source, SAMPLES)
    )
    fn = wb.compile(wb.load(proto), {"x": FEEDS["x"].shape})
    assert fn.fallback_nodes == []
    left_in_floats = 2 * (peer == "nncf")  # by the peer itself: the squeeze and the excitation
    assert sum("float32" in kind or kind in ("depthwise, last", "window, last") for kind in kinds(fn)) == left_in_floats
    assert drift(fn.run(FEEDS), reference(proto, FEEDS)) < 0.01


def awkward(body, inputs="", opset=19, samples=SAMPLES, layers="all", **weights):
    weights |= {"t": weight(24, 3, 3, 3) * np.geomspace(0.05, 1, 24, dtype=np.float32).reshape(-1, 1, 1, 1)}
    weights |= {"v": weight(24, 1, 3, 3) / np.geomspace(0.05, 1, 24, dtype=np.float32).reshape(-1, 1, 1, 1)}
    text = f"g (float[N,3,24,24] x{inputs}) => (y) {{ a = Conv<pads=[1,1,1,1]>(x, t)  {body} }}"
    proto = parse(text, opset, **weights)
    model = wb.quantize(wb.load(proto), calibration=samples, layers=layers).model
    expected = reference(proto, FEEDS)
    assert drift(reference(model, FEEDS), expected) < 0.05
    assert drift(open_session(model, optimized=True).run(FEEDS), expected) < 0.05
    return model


@pytest.mark.parametrize("options", ["dilations=[1,1]", "dilations=[2,2]", "ceil_mode=1, count_include_pad=1"])
def test_the_average_pools_that_onnx_runtime_gets_wrong_in_integers(options):
    awkward(f"p = AveragePool<kernel_shape=[3,3], strides=[2,2], {options}>(a)  y = Conv<group=24>(p, v)")


def test_factors_go_along_the_channels_of_a_value_of_unknown_rank():
    assert "Mul" in op_types(awkward("s = Squeeze(a)  h = Tanh(s)  y = Conv<group=24>(h, v)"))


def test_a_convolution_may_read_an_optional_input():
    body = "b = Conv<group=24, pads=[1,1,1,1]>(given, v)  y = Add(a, b)"
    awkward(
        body,
        ", float[1,24,24,24] given",
        given=noise(1, 24, 24, 24) * np.geomspace(0.05, 1, 24, dtype=np.float32)[:, None, None],
    )


def test_a_value_that_the_samples_leave_zero_is_not_rounded():
    text = "g (float[N,3,24,24] x) => (y) { a = Conv(x, t, b)  r = Relu(a)  y = Conv(r, v) }"
    proto = parse(text, t=np.abs(weight(8, 3, 3, 3)), b=np.full(8, -12, np.float32), v=weight(8, 8, 1, 1))
    result, awake = quantised(proto), {"x": np.full((1, 3, 24, 24), 3.5, np.float32)}
    assert list(result.report.stayed_float) == ["y"]
    assert reference(proto, awake)["y"].any()
    assert drift(reference(result.model, awake), reference(proto, awake)) < 0.1


def test_sparing_a_layer_makes_no_new_join():
    t = weight(8, 3, 3, 3)
    text = """g (float[N,3,24,24] x) => (y, p, q) { a = Conv(x, t)  u = Sigmoid(a)  v = Tanh(a)  p = Conv(u, w)
        q = Conv(v, w)  s = Mul(u, v)  h = HardSwish(s)  y = Conv(h, w) }"""
    model = wb.load(parse(text, t=t - t.mean((1, 2, 3), keepdims=True), w=weight(8, 8, 1, 1)))
    report = wb.quantize(model, calibration=[{"x": each["x"] + 100} for each in SAMPLES]).report
    assert list(report.stayed_float) == ["a"]


@pytest.mark.parametrize("ending", ["y = Sign(b)", "r = Relu(b)  y = Log(r)", "n = NonZero(b)  y = Cast<to=1>(n)"])
def test_outputs_that_jump_blame_no_layer(ending):
    text = f"g (float[N,3,24,24] x) => (y) {{ a = Conv(x, t)  c = Conv(a, v)  b = Round(c)  {ending} }}"
    assert quantised(parse(text, t=weight(8, 3, 3, 3), v=weight(8, 8, 3, 3))).report.stayed_float == {}


# With zeros


def wide():
    text = """g (float[N,3,24,24] x) => (float[N,8,22,22] y) { a = Conv(x, t, bias)  r = Relu(a)
        b = Conv(r, u, bias)  s = Relu(b)  c = Conv<pads=[1,1,1,1]>(s, v, bias)  y = Conv(c, w) }"""
    weights = {"t": weight(128, 3, 3, 3), "u": weight(128, 128, 1, 1), "v": weight(128, 128, 3, 3)}
    return parse(text, **weights, w=weight(8, 128, 1, 1), bias=noise(128))


@pytest.mark.parametrize("calibration", [None, SAMPLES[:3]], ids=["magnitude", "refitted"])
@pytest.mark.parametrize("prunes_first", [True, False])
def test_pruning_and_quantising_keep_each_other(prunes_first, calibration, tmp_path):
    def prune(model):
        return wb.prune(model, 0.9, pattern="int8", scope="layer", calibration=calibration).model

    def quantise(model):
        return wb.quantize(model, calibration=SAMPLES[:4], layers="all").model

    pruned = prune(dense := wb.load(wide()))
    model = quantise(pruned) if prunes_first else prune(quantise(dense))
    error = drift(reference(model, FEEDS), reference(dense, FEEDS))
    assert error < 1.2 * drift(reference(pruned, FEEDS), reference(dense, FEEDS))
    for numbers in (x for x in weights_of(model).values() if x.shape[:2] == (128, 128)):
        assert numbers.dtype == np.int8
        assert (numbers.reshape(128, 32, 4, -1) == 0).all(2).mean() == pytest.approx(0.9, abs=0.005)
        assert np.abs(numbers[:, ::2].astype(int) + numbers[:, 1::2]).max() <= 128

    fn, later = wb.compile(model, {"x": FEEDS["x"].shape}), wb.compile_without_constants(model, {"x": FEEDS["x"].shape})
    assert [name for name, choice in fn.report.layers.items() if choice.sparse] == ["b", "c"]
    assert sum(kind.startswith("sparse") for kind in kinds(fn)) == 2
    np.testing.assert_array_equal(fn.run(FEEDS)["y"], wb.compile(model, sparse=False).run(FEEDS)["y"])
    assert drift(fn.run(FEEDS), reference(model, FEEDS)) < 0.01
    later.collect_constants(model)
    fn.save(tmp_path / "f.wbf")
    for other in (later, wb.runtime.load(tmp_path / "f.wbf")):
        assert kinds(other) == kinds(fn)
        np.testing.assert_array_equal(other.run(FEEDS)["y"], fn.run(FEEDS)["y"])


def test_zeros_that_fill_no_words_leave_a_layer_dense():
    model = quantised(wb.prune(wb.load(wide()), 0.6, scope="layer").model.to_onnx(), layers="all").model
    choice = wb.compile(model).report.layers["b"]
    assert (choice.sparse, choice.zeros) == (False, pytest.approx(0.6**4, abs=0.02))
    assert "in runs of 4 inputs" in choice.reason


def test_pruning_by_magnitude_changes_no_number_that_stays():
    model = quantised(wide(), layers="all").model
    before, after = weights_of(model), weights_of(wb.prune(model, 0.5, pattern="int8").model)
    assert before.keys() == after.keys()
    for name, numbers in after.items():
        np.testing.assert_array_equal(numbers, before[name] * (numbers != 0 if numbers.dtype == np.int8 else 1))
    assert (after["v.quantised"] == 0).mean() > 0.5


def test_layers_in_integers_are_set_against_the_integer_peak():
    record = wb.measure.benchmark(quantised(wide(), layers=["b", "c"]).model, engines=["workbench"], seconds=0.05)
    rows = {row["name"]: row for row in record.tables["layers"]}
    for name, peak in {"a": "peak_gflops", "b": "peak_integer_gops"}.items():
        assert rows[name]["share_of_peak"] == pytest.approx(rows[name]["gflops"] / record.settings[peak])
    assert "GOP/s in integers" in str(record)
    assert any("in integers" in text.get_text() for text in wb.plots.roofline(record).axes[0].texts)
