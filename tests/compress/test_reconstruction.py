import numpy as np
import onnx
import pytest

import workbench as wb
from tests.helpers import (
    allocating_less_than,
    assert_same,
    dims,
    feeds_for,
    noise,
    parse,
    reference,
    small_network,
    weights_of,
)
from workbench.compress import _frontier, _samples
from workbench.compress.prune import _regression
from workbench.compress.prune._patterns import Pattern
from workbench.compress.prune._reconstruct import Reconstruction


def drift(model, proto, feeds):
    got, expected = (next(iter(reference(each, feeds).values())) for each in (model, proto))
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


def redundant(shape, axis, seed):
    """Each channel comes twice, so half of the weights can go at no cost, if their twins take over."""
    half = [size // 2 if index == axis % len(shape) else size for index, size in enumerate(shape)]
    return np.repeat(1 + noise(*half, seed=seed), 2, axis)


@pytest.mark.parametrize(
    ("body", "x", "axis", "w"),
    [
        ("y = Conv(x, w, b)", (2, 8, 6, 6), 1, (6, 8, 1, 1)),
        ("y = Conv<strides=[2,1], dilations=[1,2], pads=[1,0,2,1]>(x, w)", (2, 8, 9, 9), 1, (6, 8, 3, 2)),
        ('y = Conv<group=2, auto_pad="SAME_LOWER">(x, w, b)', (2, 8, 20), 1, (6, 4, 4)),
        ("a = Conv(x, w, b)  y = Relu(a)", (2, 8, 3, 3, 3), 1, (6, 8, 2, 2, 2)),
        ("a = Conv(x, w)  s = Add(a, x)  y = Clip(s, low, high)", (2, 8, 6, 6), 1, (8, 8, 1, 1)),
        ("y = Gemm<alpha=0.5, transB=1>(x, w, b)", (30, 16), 1, (6, 16)),
        ("y = Gemm<beta=2.0, transA=1>(x, w, b)", (16, 30), 0, (16, 6)),
        ("a = MatMul(x, w)  y = Relu(a)", (2, 20, 16), -1, (16, 6)),
    ],
)
def test_weights_that_stay_take_over(body, x, axis, w):
    constants = {"w": noise(*w), "b": noise(6), "low": np.float32(-1), "high": np.float32(3)}
    proto = parse(f"g (float[{dims(x)}] x) => (y) {{ {body} }}", **constants)
    samples, feeds = [{"x": redundant(x, axis, seed)} for seed in range(12)], {"x": redundant(x, axis, 99)}
    result = wb.prune(wb.load(proto), 0.5, layers="all", calibration=iter(samples))
    by_magnitude = wb.prune(wb.load(proto), 0.5, layers="all").model
    assert (result.report.sparsity, result.report.samples) == (0.5, 12)
    assert drift(result.model, proto, feeds) < 0.6 * drift(by_magnitude, proto, feeds)


def test_of_the_layers_that_stay_dense_only_the_next_is_refitted():
    text = "g (float[30,8] x) => (y) { a = MatMul(x, t)  b = MatMul(a, u)  c = MatMul(b, v)  y = MatMul(c, w) }"
    given = {name: noise(8, 8, seed=seed) for seed, name in enumerate("tuvw")}
    model, samples = wb.load(parse(text, **given)), [{"x": noise(30, 8, seed=seed)} for seed in range(8)]
    second = wb.prune(model, 0, layers="all", passes=[]).report.layers[1].name
    method = Reconstruction(model, (), samples, "all", "layer", Pattern.named("unstructured"))
    pruned = method.prune({second: 0.5}).model.to_onnx()
    stored = {each.name: onnx.numpy_helper.to_array(each) for each in pruned.graph.initializer}
    after = [stored[node.input[1]] for node in pruned.graph.node]
    assert list(map(np.array_equal, given.values(), after)) == [True, False, False, True]
    assert [np.mean(each == 0) for each in after] == [0, 0.5, 0, 0]


@pytest.fixture(scope="module")
def refitted(fashion):
    return wb.prune(fashion, 0.8, calibration=wb.zoo.dataset("fashion-mnist", "calibration")[:60])


@pytest.mark.slow
def test_the_bundled_model_keeps_its_accuracy_where_magnitude_loses_it(fashion, refitted):
    data = wb.zoo.dataset("fashion-mnist")[:300]
    models = {"dense": fashion, "magnitude": wb.prune(fashion, 0.8, scope="global").model, "refitted": refitted.model}
    dense, magnitude, ours = wb.measure.compare_models(models, data, seconds=0.1).tables["models"]
    assert refitted.report.sparsity == pytest.approx(0.8, abs=1e-4)
    assert ours["accuracy"] > dense["accuracy"] - 0.05 > magnitude["accuracy"] + 0.3
    assert ours["bytes"] < 0.6 * dense["bytes"]
    onnx.checker.check_model(refitted.model.to_onnx(), full_check=True)
    assert list(refitted.model.to_onnx().graph.output) == list(fashion.to_onnx().graph.output)


@pytest.mark.slow
def test_the_sensitivity_is_drawn(refitted):
    drifts, zeros = wb.plots.sensitivity(refitted.report).axes
    layers = refitted.report.layers
    assert list(drifts.lines[0].get_ydata()) == [100 * dict(layer.sensitivity)[0.9] for layer in layers]
    assert [bar.get_height() for bar in zeros.patches] == [100 * layer.zeros / layer.weights for layer in layers]
    with pytest.raises(wb.WorkbenchError, match="calibration="):
        wb.plots.sensitivity(wb.prune(wb.load(small_network()), 0.5).report)


def test_a_layer_that_the_output_hardly_minds_gives_up_more():
    text = "g (float[9,16] x) => (y) { a = MatMul(x, u)  b = MatMul(x, w)  c = Mul(b, little)  y = Add(a, c) }"
    proto = parse(text, u=noise(16, 16), w=noise(16, 16, seed=1), little=np.float32(0.01))
    samples = [feeds_for(proto, seed=seed) for seed in range(9)]
    loud, quiet = wb.prune(wb.load(proto), 0.5, layers="all", calibration=samples).report.layers
    assert (loud.zeros, quiet.zeros) == (64, 192)  # the most that a layer may have
    assert dict(loud.sensitivity)[0.5] / dict(quiet.sensitivity)[0.5] == pytest.approx(100, rel=0.5)


def test_memory_is_bounded_however_many_samples_come(monkeypatch):
    monkeypatch.setattr(_samples, "_MOST_BYTES", 2**20)
    monkeypatch.setattr(_frontier, "_KEPT_BYTES", 2**21)
    monkeypatch.setattr(_regression, "_MOST_BYTES", 2**20)
    model, endless = wb.load(small_network()), ({"x": noise(8, 3, 12, 12, seed=seed)} for seed in range(10**9))
    wb.prune(model, 0.5, calibration=[next(endless)])
    with allocating_less_than(6 * 2**20):
        assert wb.prune(model, 0.5, calibration=endless).report.samples == 76


def test_sizes_may_differ_and_what_cannot_be_fitted_goes_by_magnitude():
    text = """g (float[1,S,8] x, float[8] gain) => (y) {
        a = MatMul(x, shared)  b = MatMul(a, shared)  c = Mul(b, gain)  y = MatMul(c, w) }"""
    proto = parse(text, shared=noise(8, 8), w=noise(8, 8, seed=1), gain=np.ones(8, "f"))
    result = wb.prune(wb.load(proto), 0.5, layers="all", calibration=[{"x": noise(1, size, 8)} for size in (3, 40, 7)])
    assert [(layer.zeros, layer.error is None) for layer in result.report.layers] == [
        (32, True),
        (32, True),
        (32, False),
    ]


def test_no_zeros_change_nothing():
    model = wb.optimize(wb.load(small_network())).model
    after = weights_of(wb.prune(model, 0, calibration=[feeds_for(small_network())]).model)
    assert_same(dict(sorted(after.items())), dict(sorted(weights_of(model).items())), 0)


X = noise(1, 3, 12, 12)


@pytest.mark.parametrize(
    ("calibration", "cause"),
    [
        ({"x": X}, "iterable of feeds"),
        ([], "no samples"),
        ([X], "sample 1 does not fit"),
        ([{"x": X}, {"x": X[..., :5]}], "sample 2 does not fit"),
        ([{"image": X}], "input 'image'"),
        ([{"x": X.astype(float)}], "float64"),
        ([{"x": X * np.nan}], "NaN or infinity in 'x'"),
        ([{"x": X * np.float32(1e37)}], "NaN or infinity"),
    ],
)
def test_bad_calibration(calibration, cause):
    with pytest.raises(wb.WorkbenchError, match=cause):
        wb.prune(wb.load(small_network()), 0.5, calibration=calibration)


def test_nan_weights_and_nothing_to_prune():
    for text, cause in (("y = MatMul(x, w)", "'w' of 'y' holds NaN"), ("y = Add(x, w)", "Nothing to prune")):
        model = wb.load(parse(f"g (float[2,2] x) => (y) {{ {text} }}", w=np.full((2, 2), np.nan, "f")))
        with pytest.raises(wb.WorkbenchError, match=cause):
            wb.prune(model, 0.5, layers="all", calibration=[{"x": noise(2, 2)}])


def test_zeros_that_it_had_stay():
    pruned = wb.prune(wb.load(small_network()), 0.9).model
    after = weights_of(wb.prune(pruned, 0.5, calibration=[{"x": X}]).model)
    np.testing.assert_array_equal(after["w1"] == 0, weights_of(pruned)["w1"] == 0)


def test_an_empty_sample_and_a_residual_that_broadcasts():
    proto = parse("g (float[N,8] x, float[M,8] r) => (y) { a = Gemm(x, w)  y = Add(a, r) }", w=noise(8, 8))
    samples = [{"x": noise(rows, 8), "r": noise(others, 8)} for rows, others in ((40, 1), (0, 1), (1, 5))]
    assert wb.prune(wb.load(proto), 0.5, layers="all", calibration=samples).report.layers[0].error < 0.5
