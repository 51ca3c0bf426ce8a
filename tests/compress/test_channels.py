"""Pruning whole channels and heads."""

import numpy as np
import onnx
import pytest

import workbench as wb
from tests.helpers import assert_same, noise, parse, reference, small_network, weights_of


def doubled(weight, axis=0):
    """Each channel twice, so that half of them can go at no cost."""
    return np.concatenate([weight, weight], axis)


def pictures(count, shape=(1, 3, 12, 12)):
    return [{"x": noise(*shape, seed=seed)} for seed in range(count)]


def narrowed(proto, share, feeds, **options):
    result = wb.prune(wb.load(proto), share, pattern="channels", calibration=feeds, **options)
    onnx.checker.check_model(result.model.to_onnx(), full_check=True)
    return result


U, D = doubled(noise(8, 3, 1, 1)), doubled(noise(8, 1, 3, 3))
LINKED = {
    "a depthwise layer": "a = Conv(x, u)  b = Relu(a)  c = Conv<group=16>(b, d)  y = Conv(c, v)",
    "a residual": "a = Conv(x, u)  b = Relu(a)  c = Conv(x, other)  e = Add(b, c)  y = Conv(e, v)",
    "a gate": "a = Conv(x, u)  p = GlobalAveragePool(x)  h = Conv(p, other)  s = Sigmoid(h)  "
    "e = Mul(a, s)  y = Conv(e, v)",
    "a norm and a pool": "a = Conv(x, u)  b = BatchNormalization(a, n, n, n, positive)  c = Relu(b)  "
    "e = MaxPool<kernel_shape=[2,2]>(c)  y = Conv(e, v)",
    "a Concat": "a = Conv(x, u)  b = Relu(a)  c = Concat<axis=1>(x, b)  y = Conv(c, wide)",
    "a Flatten": "a = Conv(x, u)  b = Relu(a)  c = AveragePool<kernel_shape=[6,6], strides=[6,6]>(b)  f = Flatten(c)  "
    "y = MatMul(f, flat)",
    "a Reshape": "a = Conv(x, u)  b = Relu(a)  c = GlobalMaxPool(b)  f = Reshape(c, row)  y = MatMul(f, m)",
}
WEIGHTS = {"u": U, "d": D, "other": doubled(noise(8, 3, 1, 1, seed=1)), "v": noise(5, 16, 1, 1), "m": noise(16, 5)}
WEIGHTS |= {"wide": noise(5, 19, 1, 1), "flat": noise(64, 5), "row": [1, 16]}
WEIGHTS |= {"n": doubled(noise(8)), "positive": doubled(1 + noise(8) ** 2)}


@pytest.mark.parametrize("link", LINKED)
def test_channels_that_repeat_others_go_at_no_cost(link):
    proto = parse(f"g (float[1,3,12,12] x) => (y) {{ {LINKED[link]} }}", **WEIGHTS)
    result = narrowed(proto, 0.4, pictures(200), passes=[])
    assert (16, 8) in [layer.channels for layer in result.report.layers]
    feeds = {"x": noise(1, 3, 12, 12, seed=999)}
    assert_same(reference(result.model, feeds), reference(proto, feeds), 0.08)


def test_heads_that_say_nothing_go_and_any_length_still_runs():
    text = """g (float[1,L,16] x) => (y) {
        q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)
        q1 = Reshape(q, heads)  k1 = Reshape(k, heads)  v1 = Reshape(v, heads)
        q2 = Transpose<perm=[0,2,1,3]>(q1)  k2 = Transpose<perm=[0,2,3,1]>(k1)  v2 = Transpose<perm=[0,2,1,3]>(v1)
        s = MatMul(q2, k2)  p = Softmax(s)  c = MatMul(p, v2)  c1 = Transpose<perm=[0,2,1,3]>(c)  c2 = Reshape(c1, all)
        o = MatMul(c2, wo)  r = Add(o, x)  y = LayerNormalization(r, gain) }"""
    weights = {f"w{name}": noise(16, 32, seed=seed) / 4 for seed, name in enumerate("qkv")}
    quiet = noise(32, 16) * np.float32([1, 1e-5, 1e-5, 1]).repeat(8)[:, None]
    proto = parse(text, **weights, wo=quiet, heads=[1, -1, 4, 8], all=[1, -1, 32], gain=noise(16))
    result = narrowed(proto, 0.5, pictures(20, (1, 9, 16)))
    assert sorted(x.shape for x in weights_of(result.model).values() if x.ndim == 2) == [(16, 16)] * 4
    feeds = {"x": noise(1, 5, 16)}
    assert_same(reference(result.model, feeds), reference(proto, feeds), 1e-3)


@pytest.mark.parametrize("scope", ["layer", "global", "speed"])
def test_the_share_is_of_weights_and_the_result_is_dense(scope):
    result = narrowed(small_network(), 0.4, pictures(8), scope=scope)
    before, after = (
        sum(x.size for x in weights_of(m).values() if x.ndim > 1) for m in (wb.load(small_network()), result.model)
    )
    assert 0.4 <= result.report.sparsity == pytest.approx(1 - after / before)
    assert all(x.all() for x in weights_of(result.model).values() if x.ndim > 1)
    assert "fewer weights" in str(result)
    feeds = {"x": noise(2, 3, 12, 12)}
    assert_same(wb.compile(result.model, {"x": (2, 3, 12, 12)}).run(feeds), reference(result.model, feeds), 1e-4)


def test_without_calibration_the_quiet_ones_go():
    u = noise(8, 3, 1, 1) * np.float32([1, 1e-6] * 4).reshape(8, 1, 1, 1)
    proto = parse(
        "g (float[1,3,4,4] x) => (y) { a = Conv(x, u)  b = Relu(a)  y = Conv(b, v) }", u=u, v=noise(2, 8, 1, 1)
    )
    np.testing.assert_array_equal(weights_of(narrowed(proto, 0.5, None).model)["u"], u[::2])


def test_layers_names_those_whose_outputs_may_go():
    layers = narrowed(small_network(), 0.5, None, layers=["expand"]).report.layers
    assert {each.name: each.channels for each in layers} == {
        "expand": (24, 12),
        "depthwise": (24, 12),
        "project": (8, 8),
    }
    with pytest.raises(wb.WorkbenchError, match="added together"):
        narrowed(small_network(), 0.5, None, layers=["stem"])


@pytest.mark.parametrize(
    "middle",
    [
        "b = Softmax<axis=1>(a)",
        "b = LRN<size=3>(a)",
        "b = Conv<group=2>(a, grouped)",
        "s = Shape<start=1, end=2>(a)  f = Cast<to=1>(s)  b = Mul(a, f)",
    ],
)
def test_channels_stay_where_an_operator_needs_them_all(middle):
    text = f"g (float[1,3,4,4] x) => (y) {{ a = Conv(x, u)  {middle}  y = Conv(b, v) }}"
    with pytest.raises(wb.WorkbenchError, match="Nothing to prune"):
        narrowed(parse(text, **WEIGHTS, grouped=noise(16, 8, 1, 1)), 0.5, None, passes=[])


def test_zeros_and_int8_follow():
    model = wb.prune(narrowed(small_network(), 0.3, pictures(4)).model, 0.5, calibration=pictures(4)).model
    again = wb.prune(model, 0.2, pattern="channels", calibration=pictures(4)).model
    assert np.mean(np.concatenate([weights_of(again)[name].ravel() for name in ("w1", "w3")]) == 0) > 0.35
    with pytest.raises(wb.WorkbenchError, match="Prune them first"):
        wb.prune(wb.quantize(model, calibration=pictures(4), layers="all").model, 0.5, pattern="channels")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fashion-mobilenetv2", "fashion-vit"])
def test_a_trained_network_keeps_its_answers(name):
    model, data = wb.load(name), wb.zoo.dataset("fashion-mnist")[:200]._batch(range(200))
    result = wb.prune(model, 0.2, pattern="channels", calibration=wb.zoo.dataset("fashion-mnist", "calibration")[:12])
    ((before,), (after,)) = (reference(each, data).values() for each in (model, result.model))
    assert result.report.sparsity >= 0.2
    assert np.mean(before.argmax(1) == after.argmax(1)) > 0.93
