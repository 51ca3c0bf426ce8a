"""What the samples decide, and what the reports say of it."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from tests.helpers import noise, parse, reference, small_network, weights_of
from tests.tiers import portion
from workbench.compress import _moved, _samples
from workbench.graph._session import open_session
from workbench.measure._quality import drift

PRODUCT = "g (float[8,32] x) => (float[8,16] y) { y = MatMul(x, w) }"
AFTER_RELU = "g (float[8,32] x) => (float[8,16] y) { r = Relu(x) y = MatMul(r, w) }"


def samples(*shape, count=16):
    return [{"x": noise(*shape, seed=seed)} for seed in range(count)]


def error(result, proto, feeds):
    """In ONNX Runtime as most people run it."""
    return drift(open_session(result.model, optimized=True).run(feeds), reference(proto, feeds))


@given(st.sampled_from([1e-3, 0.1, 4, 50]), st.permutations(range(7)), st.sampled_from([None, False]))
@settings(max_examples=portion(15))
def test_an_odd_sample_is_served_wherever_it_stands(loudness, order, dynamic):
    proto, usual = parse(PRODUCT, w=noise(32, 16)), samples(8, 32, count=6)
    calibration = [{"x": loudness * noise(8, 32, seed=9)}, *usual]
    first, second = (
        wb.quantize(wb.load(proto), calibration=each, dynamic=dynamic)
        for each in (calibration, [calibration[at] for at in order])
    )
    assert first.model.to_onnx() == second.model.to_onnx()
    errors = [error(first, proto, feeds) for feeds in calibration]
    if dynamic is None:  # one scale cannot serve them all
        assert max(errors) < 0.03
    assert errors[0 if loudness > 1 else 1] < 0.03
    assert first.report.drift == pytest.approx(max(errors), rel=0.01)
    assert first.report.layers[0].error == pytest.approx(max(errors), rel=0.4)


def test_both_operands_of_attention_serve_an_odd_sample():
    proto = parse("g (float[4,8,16] a, float[4,16,8] b) => (float[4,8,8] y) { y = MatMul(a, b) }")
    usual = [{"a": noise(4, 8, 16, seed=seed), "b": noise(4, 16, 8, seed=seed)} for seed in range(6)]
    for name in "ab":
        calibration = [usual[0] | {name: 40 * usual[0][name]}, *usual]
        result = wb.quantize(wb.load(proto), calibration=calibration)
        assert max(error(result, proto, feeds) for feeds in calibration) < 0.03


@pytest.mark.parametrize("heard", [0, 1e-3])
@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_a_layer_that_the_samples_leave_silent_scales_itself(heard, weights):
    proto, calibration = parse(AFTER_RELU, w=noise(32, 16)), [{"x": -abs(each["x"])} for each in samples(8, 32)]
    for feeds in calibration:
        feeds["x"][0, 0] = heard
    result = wb.quantize(wb.load(proto), weights=weights, activations="int8", calibration=calibration)
    assert error(result, proto, {"x": noise(8, 32, seed=99)}) < (0.03 if weights == "int8" else 0.15)


def test_it_stays_float_if_its_scale_must_be_static():
    proto = parse(
        AFTER_RELU.replace("y = MatMul(r, w)", "a = MatMul(r, w) b = MatMul(x, w) y = Add(a, b)"), w=noise(32, 16)
    )
    calibration = [{"x": -abs(noise(8, 32))}]
    report = wb.quantize(wb.load(proto), calibration=calibration, dynamic=False).report
    assert ([each.name for each in report.layers], list(report.stayed_float)) == (["b"], ["a"])
    with pytest.raises(wb.WorkbenchError, match=r"Nothing to quantise.*'a'.*zero on every sample"):
        wb.quantize(wb.load(proto), calibration=calibration, dynamic=False, layers=["a"])


def test_a_dead_channel_of_a_shared_weight_keeps_every_readers_bias():
    w = noise(16, 16, 1, 1) * np.float32([1e-9] * 4 + [0.25] * 12)[:, None, None, None]
    text = """g (float[1,16,4,4] x) => (float[1,16,4,4] y) {
        a = Conv(x, w, none) b = Conv(a, w, bias) c = Conv(b, w, bias) d = Conv(c, w, none) y = Conv(d, v) }"""
    proto = parse(text, w=w, none=np.zeros(16, "f"), bias=np.full(16, 2, "f"), v=noise(16, 16, 1, 1, seed=3))
    result = wb.quantize(wb.load(proto), calibration=(given := samples(1, 16, 4, 4)))
    assert error(result, proto, given[0]) < 0.06
    assert sum(name.endswith(".quantised") for name in weights_of(result.model)) == 2


MASKED = {
    "matmul": ("g (float[8,32] x, bool[8,1] real) => (float[8,16] y) { p = MatMul(x, w) y = Where(real, p, zero) }"),
    "conv": ("g (float[1,32,8] x, bool[8] real) => (float[1,16,8] y) { p = Conv(x, w) y = Where(real, p, zero) }"),
}


@pytest.mark.parametrize("hidden", [np.nan, -np.inf])
@pytest.mark.parametrize("kind", MASKED)
def test_what_a_mask_hides_does_no_harm(kind, hidden):
    is_conv = kind == "conv"
    proto = parse(MASKED[kind], w=noise(16, 32, 1) if is_conv else noise(32, 16), zero=np.float32(0))
    real = (np.arange(8) < 6).reshape(-1, *[1] * (not is_conv))
    given = [
        {"x": np.where(real, each["x"], np.float32(hidden)), "real": real}
        for each in samples(*((1, 32, 8) if is_conv else (8, 32)))
    ]
    for calibration in (given, None):
        result = wb.quantize(wb.load(proto), calibration=calibration)
        assert error(result, proto, given[0]) < 0.03
        assert drift(wb.compile(result.model).run(given[0]), reference(proto, given[0])) < 0.03
    assert error(wb.prune(wb.load(proto), 0.3, calibration=given, layers="all"), proto, given[0]) < 0.2


def test_samples_pass_through_another_domains_operators():
    text = """g (float[8,32] x) => (float[8,16] y) { a = MatMul(x, u) b = com.microsoft.FastGelu(a) c = MatMul(b, v)
        d = com.microsoft.TransposeMatMul(c, u) y = MatMul(d, w) }"""
    proto, given = parse(text, u=noise(32, 32), v=noise(32, 32, seed=1), w=noise(32, 16)), samples(8, 32)
    proto.opset_import.add(domain="com.microsoft", version=1)
    for weights, most in (("int8", 0.05), ("int4", 0.25)):
        result = wb.quantize(wb.load(proto), weights=weights, calibration=given)
        assert ([each.name for each in result.report.layers], list(result.report.stayed_float)) == ([*"acy"], ["d"])
        assert error(result, proto, given[0]) < most
    assert error(wb.prune(wb.load(proto), 0.3, calibration=given, layers=["c", "y"]), proto, given[0]) < 0.2


@pytest.mark.parametrize("call", [wb.quantize, lambda model, **given: wb.prune(model, 0.5, **given)])
def test_a_report_leads_with_how_far_the_outputs_moved(call, monkeypatch):
    model = wb.load(small_network())
    blind, feeds = call(model), wb.measure.example_feeds(model)
    assert blind.report.drift == pytest.approx(drift(reference(blind.model, feeds), reference(model, feeds)), 1e-3)
    assert str(blind.report).startswith(f"The outputs moved by up to {blind.report.drift:.1%} on made-up inputs.")

    monkeypatch.setattr(_samples, "_MOST_BYTES", 20 * noise(2, 3, 12, 12).nbytes - 1)
    report = call(model, calibration=samples(2, 3, 12, 12, count=50)).report
    assert (report.samples, report.offered) == (20, 50)
    assert "on 16 of the samples" in repr(report)
    assert "20 of 50 samples" in repr(report)

    monkeypatch.setattr(_moved, "_MOST_BYTES", 100)
    assert str(call(model).report).startswith("The outputs could not be compared: the model is over 100 B")


def test_a_small_output_does_not_hide_behind_a_large_one():
    text = "g (float[8,32] x) => (float[8,32] large, float[8,16] y) { large = Mul(x, much) y = MatMul(x, w) }"
    assert wb.prune(wb.load(parse(text, much=np.float32(1e6), w=noise(32, 16))), 1, layers="all").report.drift == 1


def test_a_model_that_cannot_be_run_is_still_quantised():
    proto = parse(PRODUCT.replace("y = MatMul(x, w)", "p = MatMul(x, w) y = unknown.Operator(p)"), w=noise(32, 16))
    proto.opset_import.add(domain="unknown", version=1)
    report = wb.quantize(wb.load(proto)).report
    assert (report.drift, len(report.layers)) == (None, 1)
    assert "cannot load the graph" in report.drift_note
