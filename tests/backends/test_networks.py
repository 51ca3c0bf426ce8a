"""Random networks that mix every kind of operator, against ONNX Runtime. Each must be one native call."""

import dataclasses
import math
from unittest import mock

import numpy as np
import pytest

import workbench as wb
from tests.backends.test_tensors import check, graph
from tests.helpers import dims, noise, reference
from tests.processors import AT_HAND
from tests.tiers import portion
from workbench.backends.cpu import _steps


def random_layer(rng, values, weights):
    """Lines that give `{y}`, an image, from one of the latest."""
    x = list(values)[-1 - min(rng.geometric(0.8) - 1, len(values) - 1)]
    n, c, h, w = shape = values[x].shape
    peer = rng.choice([other for other, each in values.items() if each.shape == shape])
    out, zeros, stride = rng.choice([3, 8, 16, 24, 40]), rng.choice([0, 0, 0.9]), rng.choice([1, 1, 2])
    taps, ends = rng.choice([3, 3, 5]), f"strides=[{stride},{stride}]"
    same = f"pads=[{dims([taps // 2] * 4)}], {ends}"

    def held(array):
        weights[key := f"w{len(weights)}"] = np.asarray(array)
        return key

    def weight(*sizes):
        return held(noise(*sizes, zeros=zeros, seed=len(weights)) / np.float32(math.prod(sizes[1:]) ** 0.5))

    def pointwise(source, inputs, outputs):
        return f"Conv({source}, {weight(outputs, inputs, 1, 1)}, {held(noise(outputs))})"

    def flipped(axes):
        back, ends = held([-1] * len(axes)), held([-(2**31)] * len(axes))
        return f"Slice({x}, {back}, {ends}, {held(axes)}, {back})"

    halves = 2 - c % 2
    choices = [
        lambda: f"$ = {pointwise(x, c, out)}",
        lambda: f"$ = Conv<{ends}>({x}, {weight(out, c, stride if min(h, w) > 1 else 1, 1)})",
        lambda: f"$ = Conv<{same}>({x}, {weight(out, c, taps, taps)}, {held(noise(out))})",
        lambda: f"$ = Conv<{same}, group={c}>({x}, {weight(c, 1, taps, taps)})",
        lambda: f"$ = Conv<{same}, group={halves}>({x}, {weight(2 * out, c // halves, taps, taps)})",
        lambda: f"$ = {rng.choice(['MaxPool', 'AveragePool'])}<kernel_shape=[{taps},{taps}], {same}>({x})",
        lambda: f"$ = {rng.choice(['HardSwish', 'Relu', 'Tanh', 'Softmax<axis=1>'])}({x})",
        lambda: f"$ = {rng.choice(['Add', 'Mul'])}({x}, {peer})",
        lambda: f"$ = Add({x}, {held(noise(*(size if rng.random() < 0.5 else 1 for size in shape)))})",
        lambda: f"$p = GlobalAveragePool({x}) $g = {pointwise('$p', c, c)} $s = Sigmoid($g) $ = Mul({x}, $s)",
        lambda: f"$ = Concat<axis={rng.choice([1, 1, 2])}>({x}, {peer})",
        lambda: f"$ = Slice({x}, {held([c // 2])}, {held([c])}, {held([1])})",
        lambda: f"$ = {flipped(rng.permutation(4)[: rng.integers(1, 5)])}",
        lambda: f"$a = Transpose<perm=[0,2,3,1]>({x}) $ = Reshape($a, {held(shape)})",
        lambda: (
            f"$a = Reshape({x}, {held([n, halves, -1, h, w])}) $b = Transpose<perm=[0,2,1,3,4]>($a) "
            f"$ = Reshape($b, {held(shape)})"
        ),
        lambda: (
            f"$a = Transpose<perm=[0,2,3,1]>({x}) $b = LayerNormalization($a, {held(noise(c))}) "
            f"$c = MatMul($b, {weight(c, out)}) $ = Transpose<perm=[0,3,1,2]>($c)"
        ),
        lambda: f"$ = Transpose<perm=[0,1,3,2]>({x})",
        lambda: f'$ = Resize<mode="linear">({x}, , {held(np.float32([1, 1, 1 + (h < 20), 2 - (w > 20)]))})',
        lambda: f"$ = ConvTranspose<strides=[{1 + (h < 20)},1]>({x}, {weight(c, out, 2, 3)})",
        lambda: f"$ = Pad({x}, {held([0, 0, 1, 0, 0, 0, 0, 2])}, {held(np.float32(0.5))})",
        lambda: (
            f"$q = QuantizeLinear({x}, {(s := held(np.float32(4)))}, {(z := held(np.uint8(9)))}) "
            f"$d = DequantizeLinear($q, {s}, {z}) "
            f"$k = DequantizeLinear({held(rng.integers(-9, 9, (out, c, 1, 1), np.int8))}, {held(np.float32(0.02))}) "
            f"$e = Conv($d, $k) $ = Add($e, {held(noise(out, 1, 1))})"
        ),
    ]
    odds = np.array([5, 1, 3, 3, 1, 2, 3, 3, 1, 2, 2, 1, 2, 1, 1, 1, 1, 1, 1, 1, 1])
    return choices[rng.choice(len(choices), p=odds / odds.sum())]()


def random_network(seed, layers=9):
    rng = np.random.default_rng(seed)
    feeds = {"x": noise(rng.choice([1, 1, 2, 5]), rng.choice([3, 16, 20]), *rng.choice([1, 4, 7, 16, 30], 2))}
    values, weights, body = dict(feeds), {}, ""
    for step in range(layers):
        body += " " + random_layer(rng, values, weights).replace("$", f"v{step}")
        values |= reference(graph(body, feeds, 17, f"v{step}", **weights), feeds)
    return body, feeds, {"opset": 17, "outputs": f"v{layers - 1} v{rng.integers(layers - 1)}", **weights}


@pytest.mark.parametrize("seed", range(portion(60)))
def test_random_networks(seed):
    (body, feeds, more), rng = random_network(seed), np.random.default_rng([seed, 1])
    target = dataclasses.replace(wb.kernels.target(rng.choice(AT_HAND)), l1=2 ** rng.choice([11, 15]).item())
    options = {"isa": target, "threads": 1 + seed % 3, "layout": rng.choice([None, "channels_first", "channels_last"])}
    options |= {"passes": []} if seed % 4 == 0 else {}
    with mock.patch.object(_steps, "_TURN_BYTES", rng.choice([1, 2**16, 2**22]).item()):
        fn = check(body, feeds, 2e-4, options, **more)
    assert len(fn._code.stages) == 1


@pytest.mark.parametrize("options", [{"sparse": True}, {"layout": "channels_first"}])
@pytest.mark.parametrize("perm", ["0,1,2,3", "0,2,3,1"])
def test_an_image_that_is_flipped_between_layers(perm, options):
    body = f"""a = Conv(x, w)  f = Slice(a, back, ends, axes, back)  t = Transpose<perm=[{perm}]>(f)
        y = Conv<pads=[1,1,1,1]>(t, v)"""
    flip = {"back": np.array([-1, -1]), "ends": np.array([-99, -99]), "axes": np.array([1, 3])}
    weights = {"w": noise(16, 16, 1, 1, zeros=0.9), "v": noise(16, 16, 3, 3)}
    check(body, {"x": noise(1, 16, 16, 16)}, 1e-5, options | {"passes": []}, **flip, **weights)


def test_turns_do_not_repeat_what_has_no_batch():
    body = "a = Conv(image, w)  p = GlobalAveragePool(a)  f = Flatten(p)  y = Mul(b, f)"
    feeds = {"boxes": noise(64, 16), "image": noise(1, 16, 32, 32)}
    with mock.patch.object(_steps, "_TURN_BYTES", 2**10):
        fn = check(f"b = MatMul(boxes, v)  {body}", feeds, w=noise(16, 16, 1, 1), v=noise(16, 16))
    assert {each.name: each.multiply_adds for each in fn._profile(feeds)}["a"] == 16 * 16 * 32 * 32


@pytest.mark.parametrize("scales", [(1, 2, 3, 1), (1, 2, 1, 1), (2, 1, 1, 3), (3, 1, 2, 1)])
def test_a_resize_of_any_two_axes(scales):
    x = noise(2, 3, 4, 5)
    check('y = Resize<coordinate_transformation_mode="asymmetric">(x, , s)', {"x": x}, s=np.float32(scales))
