import json
from unittest import mock

import numpy as np
import onnx
import pytest

import workbench as wb
from tests.compress.peer import quantised_by_the_peer
from tests.helpers import HOSTILE, assert_same, noise, op_types, parse, reference, small_network, weights_of
from workbench.cli import main
from workbench.graph._session import open_session
from workbench.measure._quality import drift

TEXT = """g (float[N,6,64] x) => (float[N,6,6] y) {
    q = MatMul(x, u)  k = MatMul(x, v)  t = Transpose<perm=[0,2,1]>(k)  s = MatMul(q, t)  p = Softmax(s)
    c = MatMul(p, k)  y = MatMul(c, w) }"""
SAMPLES = [{"x": noise(8, 6, 64, seed=seed)} for seed in range(6)]


def attention(opset=17):
    return parse(TEXT, opset, u=noise(64, 32) / 20, v=noise(64, 32, seed=1) / 8, w=noise(32, 6))


def dense(w):
    return wb.load(parse(f"g (float[N,{len(w)}] x) => (float[N,{w.shape[1]}] y) {{ y = MatMul(x, w) }}", w=w))


def checked(result, proto, feeds):
    """Standard ONNX with the same interface, on which our kernels give ONNX Runtime's result. Gives its error."""
    after = result.model.to_onnx()
    onnx.checker.check_model(after, full_check=True)
    assert (list(after.graph.input), list(after.graph.output)) == (list(proto.graph.input), list(proto.graph.output))
    assert {node.domain for node in after.graph.node} == {""}
    fn = wb.compile(result.model, {name: x.shape for name, x in feeds.items()})
    assert fn.report.fallbacks == {}
    theirs, error = reference(after, feeds), drift(reference(after, feeds), reference(proto, feeds))
    assert drift(fn.run(feeds), theirs) < error / 10  # a sum in floats now and then rounds the other way
    optimised = open_session(result.model, optimized=True).run(feeds)  # as most people will run it
    assert drift(optimised, reference(proto, feeds)) < 2 * error + 0.01
    return error


@pytest.mark.parametrize("calibration", [None, SAMPLES], ids=["blind", "calibrated"])
@pytest.mark.parametrize("scales", [{"scales": "tensor"}, {"scales": "channel"}, {"group_size": 16}], ids=str)
@pytest.mark.parametrize(
    ("weights", "activations", "most"),
    [
        ("int8", "int8", 0.04),
        ("int8", "float", 0.02),
        ("int4", "int8", 0.3),
        ("int4", "float", 0.3),
        ("int4", "int4", 0.45),
    ],
)
def test_every_scheme(weights, activations, most, scales, calibration):
    result = wb.quantize(
        wb.load(attention()), weights=weights, activations=activations, calibration=calibration, **scales
    )
    assert most / 10 < checked(result, attention(), {"x": noise(3, 6, 64, seed=9)}) < most
    assert list(result.report.stayed_float) == (["s", "c"] if activations == "float" else [])
    assert result.report.opset_after == (21 if weights == "int4" or "group_size" in scales else 17)
    products = [k.kind for k in wb.compile(result.model).report.fused if k.kind.startswith(("product", "attention"))]
    assert ["float32" in kind for kind in products] == [activations == "float"] * 4
    assert sum(f"{weights} weights" in kind for kind in products) == 3


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_reported_error_is_the_real_one(dynamic):
    model, samples = dense(noise(64, 20)), [{"x": noise(50, 64) * np.abs(noise(64)) ** 3}]
    result = wb.quantize(model, weights="int4", activations="int8", calibration=samples, dynamic=dynamic)
    (layer,) = result.report.layers
    assert layer.error == pytest.approx(drift(reference(result.model, samples[0]), reference(model, samples[0])), 1e-3)


@pytest.mark.parametrize("dynamic", [False, True])
def test_smoothing_tames_loud_channels(dynamic):
    loud = np.where(np.arange(64) % 20, 1, 100).astype(np.float32)
    model, samples = dense(noise(64, 20) / loud[:, None]), [{"x": noise(200, 64) * loud}]
    plain, smoothed = (
        wb.quantize(model, calibration=samples, dynamic=dynamic, smooth=smooth).report.layers[0]
        for smooth in (False, True)
    )
    assert (plain.smoothed, smoothed.smoothed) == (False, True)
    assert smoothed.error < plain.error / 5


def test_loud_rows_get_a_scale_each_unless_that_is_ruled_out():
    model, calm = dense(noise(64, 20)), noise(400, 64)
    loud = calm * np.where(np.arange(400) % 50, 1, 100).astype(np.float32)[:, None]
    for x, dynamic, expected in [(calm, None, "static"), (loud, None, "dynamic"), (loud, False, "static")]:
        result = wb.quantize(model, calibration=[{"x": x}], dynamic=dynamic)
        assert result.report.layers[0].activations == expected
        assert result.report.layers[0].error < 0.06  # loud rows are not clipped
        assert ("ReduceMax" in op_types(result.model)) == (expected == "dynamic")


def test_compensated_rounding_beats_the_nearest_on_unseen_inputs():
    mixing = noise(8, 160)  # more inputs than a block of the solver, and they are correlated

    def inputs(seed):
        return {"x": noise(600, 8, seed=seed) @ mixing + 0.3 * noise(600, 160, seed=seed)}

    model, options = dense(noise(160, 30)), {"weights": "int4", "activations": "float"}
    nearest, compensated = (
        drift(reference(wb.quantize(model, calibration=given, **options).model, inputs(2)), reference(model, inputs(2)))
        for given in (None, [inputs(1)])
    )
    assert compensated < nearest / 3


@pytest.mark.parametrize(
    "options", [{}, {"weights": "int4"}, {"weights": "int4", "activations": "int8", "group_size": 16}]
)
def test_zeros_stay_and_an_empty_channel_is_no_trouble(options):
    w, x = noise(64, 20, zeros=0.7), noise(40, 64)
    w[:, 3] = w[5] = x[:, 7] = x[0] = 0
    for calibration in (None, [{"x": x}], [{"x": 0 * x}]):
        result = wb.quantize(dense(w), calibration=calibration, **options)
        stored = weights_of(result.model)
        assert not stored["w.quantised"].astype(int)[w == 0].any()
        assert all(np.isfinite(each.astype(float)).all() for each in stored.values())
        y = wb.compile(result.model, {"x": x.shape}).run({"x": x})["y"]
        assert np.isfinite(y).all()
        assert not y[:, 3].any()
        assert np.abs(y[0]).max() < 1e-4


@pytest.mark.parametrize(
    "options",
    [{"dynamic": True}, {"weights": "int4", "activations": "int8", "dynamic": True}, {"activations": "float"}],
)
def test_pointwise_convolutions_and_what_stays_float(options):
    feeds = {"x": noise(2, 3, 12, 12)}
    result = wb.quantize(wb.load(small_network()), calibration=[feeds], **options)
    assert checked(result, small_network(), feeds) < 0.3
    assert [(each.name, each.kind) for each in result.report.layers] == [
        ("expand", "pointwise"),
        ("project", "pointwise"),
        ("y", "matmul"),
    ]
    assert list(result.report.stayed_float) == ["stem", "depthwise"]


def test_a_dynamic_scale_goes_on_before_the_bias():
    text = """g (float[2,16,9,9] x) => (float[2,5] y) { c = Conv<strides=[2,2]>(x, u, a) f = Flatten(c)
        y = Gemm<alpha=0.5, beta=3.0, transB=1>(f, v, b) }"""
    proto = parse(text, 11, u=noise(4, 16, 1, 1), a=9 * noise(4), v=noise(5, 100), b=50 * noise(5))
    result = wb.quantize(wb.load(proto))
    assert checked(result, proto, {"x": noise(2, 16, 9, 9)}) < 0.02
    assert "opset raised from 11 to 13" in repr(result)


def test_raising_the_opset_keeps_notes_and_converts_nodes():
    text = "g (float[N,16,3,3] x) => (float[N,4] y) { c = Conv(x, w) y = ReduceMean<axes=[2,3], keepdims=0>(c) }"
    proto = parse(text, 13, w=noise(4, 16, 1, 1))
    model = wb.prune(wb.load(proto), 0.5, layers="all").model.with_dim_order({"x": "channels_last"})
    result = wb.quantize(model, weights="int4")
    assert result.model.dim_orders == model.dim_orders
    assert checked(result, model.to_onnx(), {"x": noise(2, 16, 3, 3)}) < 0.2


@pytest.mark.parametrize("before", ["Relu(x)", "Clip(x, low, high)", "MaxPool<kernel_shape=[1,1]>(x)"])
def test_four_bit_activations_survive_onnx_runtimes_optimiser(before):
    text = f"""g (float[2,8,4,4] x) => (float[2,8,4,4] y, float[2,8,4,4] z) {{
        a = {before} y = Conv(a, w) n = Neg(x) r = Relu(n) z = MatMul(a, r) }}"""
    proto, feeds = parse(text, w=noise(8, 8, 1, 1), low=np.float32(0), high=np.float32(1)), {"x": noise(2, 8, 4, 4)}
    result = wb.quantize(wb.load(proto), activations="int4", calibration=[feeds], smooth=False, dynamic=False)
    assert checked(result, proto, feeds) < 0.3


def test_a_nearly_dead_channel_keeps_its_bias():
    u, feeds = noise(16, 16, 1, 1), {"x": noise(2, 16, 4, 4)}
    u[::4] *= 1e-8
    text = "g (float[2,16,4,4] x) => (float[2,4,4,4] y) { h = Conv(x, u, b) y = Conv(h, v) }"
    proto = parse(text, u=u, b=5 + noise(16), v=noise(4, 16, 1, 1))
    assert checked(wb.quantize(wb.load(proto), calibration=[feeds], smooth=False), proto, feeds) < 0.03


def test_a_shared_weight_is_stored_once():
    text = "g (float[N,64] x) => (float[N,64] y) { a = MatMul(x, w) b = MatMul(a, w) y = MatMul(b, w) }"
    proto, feeds = parse(text, w=noise(64, 64) / 8), {"x": noise(50, 64) * np.abs(noise(64))}
    result = wb.quantize(wb.load(proto), weights="int4", calibration=[feeds])
    assert result.report.bytes_after < result.report.bytes_before / 6
    assert checked(result, proto, feeds) < 0.3


def test_every_product_is_quantised_or_named():
    text = """g (float[5,8] x) => (float[5,8] y) { a = local.Dense(x, w) t = Transpose(a) s = MatMul(x, t)
        y = Einsum<equation="ij,jk->ik">(s, a) }
        <domain: "local", opset_import: ["": 17]> Dense (i, j) => (k) { k = MatMul(i, j) }"""
    proto = parse(text, w=noise(8, 8))
    proto.opset_import.add(domain="local", version=1)
    report = wb.quantize(wb.load(proto)).report
    assert ([each.kind for each in report.layers], list(report.stayed_float)) == (["matmul", "attention"], ["y"])


def test_optimising_keeps_what_makes_onnx_runtime_right_about_groups():
    model, feeds = dense(noise(64, 32)), {"x": noise(1, 64)}
    result = wb.optimize(wb.quantize(model, group_size=32, calibration=[feeds]).model)
    assert drift(open_session(result.model, optimized=True).run(feeds), reference(model, feeds)) < 0.02


def test_onnx_runtime_multiplies_it_in_integers(tmp_path):
    import onnxruntime as ort

    proto = parse(
        "g (float[1,6,64] x) => (float[1,6,8] y) { p = MatMul(x, w) y = Add(b, p) }", w=noise(64, 8), b=noise(8)
    )
    options = ort.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "m.onnx"), 3
    model = wb.quantize(wb.load(proto), calibration=[{"x": noise(1, 6, 64)}]).model
    ort.InferenceSession(model.to_onnx().SerializeToString(), options)
    assert "MatMulIntegerToFloat" in [node.op_type for node in onnx.load(tmp_path / "m.onnx").graph.node]


def test_choosing_layers_and_quantising_again():
    first = wb.quantize(wb.load(attention()), layers=["q", "attention"], calibration=SAMPLES)
    assert list(first.report.stayed_float) == ["k", "y"]
    second = wb.quantize(first.model)
    assert [each.name for each in second.report.layers] == ["k", "y"]
    with pytest.raises(wb.WorkbenchError, match=r"Nothing to quantise.*quantised already"):
        wb.quantize(second.model)


def test_the_same_input_gives_the_same_bytes_and_is_not_changed():
    model = wb.load(attention())
    before, results = model.to_onnx(), [wb.quantize(model, weights="int4", calibration=SAMPLES) for _ in range(2)]
    assert results[0].model.to_onnx() == results[1].model.to_onnx()
    assert model.to_onnx() == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "int3"}, "Unknown width of weights 'int3'.*'int8', 'int4'"),
        ({"weights": 8}, "Unknown width of weights 8"),
        ({"activations": "float16"}, "Unknown width of activations"),
        ({"group_size": 24}, "multiple of 16"),
        ({"scales": "tensor", "group_size": 32}, "group_size is for"),
        ({"dynamic": False}, "need calibration"),
        ({"layers": ["nowhere"]}, "Unknown layer"),
        ({"calibration": [{"x": noise(1, 6, 63)}]}, "sample 1 does not fit"),
        ({"calibration": [SAMPLES[0], {"x": np.nan * noise(1, 6, 64)}]}, "sample 2 has NaN"),
        ({"calibration": [{"x": 1e30 * noise(1, 6, 64)}]}, "holds NaN or infinity"),
        ({"calibration": []}, "no samples"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.quantize(wb.load(attention()), **options)


def test_a_weight_with_nan_is_named():
    with pytest.raises(wb.WorkbenchError, match="weight of 'y' holds NaN"):
        wb.quantize(dense(np.nan * noise(4, 4)))


def test_a_sum_that_could_overflow_is_refused_and_groups_are_a_way_out():
    model = dense(noise(66560, 1))
    with pytest.raises(
        wb.WorkbenchError, match=r"'y' adds up 66,560 products, which can overflow int32.*scales='group'"
    ):
        wb.quantize(model)
    assert wb.quantize(model, scales="group").report.layers[0].scales == "groups of 128"


def test_names_are_escaped():
    proto = attention()
    proto.graph.node[0].name = HOSTILE
    assert "<script>" not in wb.quantize(wb.load(proto))._repr_html_()


def test_the_command(tmp_path, capsys):
    assert main(["quantize", "fashion-vit", "-o", str(tmp_path / "m.onnx"), "--weights=int4", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["weights"], report["layers"][0]["activations"], len(report["layers"])) == ("int4", "float", 25)
    assert "DequantizeLinear" in op_types(wb.load(tmp_path / "m.onnx"))
    assert main(["quantize", "fashion-vit", "-o", str(tmp_path / "n.onnx"), "--weights=int2"]) == 1
    assert "Unknown width" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(("weights", "loss"), [("int8", 0.01), ("int4", 0.02)])
def test_the_bundled_transformer_keeps_its_accuracy(weights, loss):
    model, data = wb.load("fashion-vit"), wb.zoo.dataset("fashion-mnist")
    result = wb.quantize(model, weights=weights, calibration=wb.zoo.dataset("fashion-mnist", "calibration")[:50])
    before, after = wb.measure.compare_models({"": [model, result.model]}, data, seconds=0.01).tables["models"]
    assert before["accuracy"] > 0.85
    assert after["accuracy"] >= before["accuracy"] - loss


@pytest.mark.slow
def test_dynamic_scales_do_not_join_the_whole_network_into_one_search():
    from workbench.passes.layout._frames import Search

    model, attempt = wb.quantize(wb.load("fashion-vit")).model, Search._try
    with mock.patch.object(Search, "_try", autospec=True, side_effect=attempt) as spy:
        wb.compile_without_constants(model)
    assert max(len(call.args[1]) for call in spy.call_args_list) < 200  # about one of its four blocks


def test_other_weights_are_collected_without_compiling():
    first, second = (wb.quantize(dense(noise(64, 20, seed=seed)), weights="int4").model for seed in (0, 1))
    fn, feeds = wb.compile_without_constants(first), {"x": noise(1, 64)}
    fn.collect_constants(second)
    assert_same(fn.run(feeds), reference(second, feeds))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fashion-vit", "fashion-mobilenetv2"])
@pytest.mark.parametrize("form", ["dynamic", "static"])
def test_models_that_onnx_runtime_quantised(name, form, tmp_path):
    data = wb.zoo.dataset("fashion-mnist", "calibration")[:8]
    wb.save(model := wb.optimize(wb.load(name)).model, tmp_path / "float.onnx")
    path = quantised_by_the_peer(tmp_path / "float.onnx", form, data, all_operators=form == "static")
    fn, feeds = wb.compile(wb.load(path)), next(iter(data))
    assert fn.report.fallbacks == {}
    assert any("int8 weights" in kernel.kind and "float32" not in kernel.kind for kernel in fn.report.fused)
    assert drift(fn.run(feeds), reference(path, feeds)) < drift(reference(path, feeds), reference(model, feeds))
