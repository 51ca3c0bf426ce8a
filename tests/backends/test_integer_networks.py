"""Convolutions, pools and whole networks of bytes: exact against NumPy, or against ONNX Runtime in floats.

With scales that are powers of two and small weights, floats lose nothing either, so the two must agree to the bit.
"""

import math
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

import workbench as wb
from tests.backends.test_integers import arithmetic, numbers, run, wide
from tests.backends.test_tensors import check, graph, kinds
from tests.helpers import assert_same, dims, reference
from tests.tiers import portion
from workbench.backends.cpu import _steps


def convolved(x, w, strides, pads, dilations, group):
    rank = len(strides)
    padded = np.pad(x, [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)])
    spans = [(taps - 1) * step + 1 for taps, step in zip(w.shape[2:], dilations, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(padded, spans, range(2, 2 + rank))
    windows = windows[(..., *(slice(None, None, step) for step in (*strides, *dilations)))]
    sides = windows.shape[2 : 2 + rank]
    windows = windows.reshape(len(x), group, w.shape[1], math.prod(sides), -1)
    y = np.einsum("ngcpt,goct->ngop", windows, w.reshape(group, len(w) // group, w.shape[1], -1))
    return y.reshape(len(x), len(w), *sides)


@pytest.mark.parametrize("seed", range(portion(30)))
def test_any_convolution_at_the_ends_of_its_types(isa, seed):
    rng = np.random.default_rng([seed, isa.lanes, isa.vnni])
    rank, (left, right) = rng.choice([1, 2, 2, 2, 2, 3]), rng.choice([np.uint8, np.int8], 2)
    group, inputs, outputs = [(1, 3, 17), (1, 8, 33), (1, 21, 5), (3, 4, 6), (2, 1, 2), (5, 1, 1), (35, 1, 1)][
        (seed + 5) % 7 if seed % 2 else rng.integers(7)
    ]
    taps, strides, dilations = (rng.choice(each, rank) for each in ([1, 2, 3, 3, 5], [1, 1, 2, 3], [1, 1, 1, 2]))
    pads, sides = rng.integers(0, 4, 2 * rank), taps * dilations + rng.integers(0, 30 // rank, rank)
    x = numbers(left, rng.integers(1, 3), group * inputs, *sides)
    w, zero_x, zero_w = numbers(right, group * outputs, inputs, *taps), numbers(left), numbers(right, group * outputs)
    zeros = rng.choice(["", ", zx", ", zx, zw", ", zx, none"])
    given = f"strides=[{dims(strides)}], pads=[{dims(pads)}], dilations=[{dims(dilations)}], group={group}"
    feeds, weights = ({"x": x}, {"w": w}) if seed % 5 else ({"x": x, "w": w}, {})
    body = f"y = ConvInteger<{given}>(x, w{zeros})"
    _, y = run(body, feeds, 1 + seed % 2, zx=zero_x, zw=zero_w, none=0 * zero_w, **weights)
    centred = wide(w) - wide(zero_w).reshape(-1, *[1] * (rank + 1)) * ("zw" in zeros)
    expected = convolved(wide(x) - wide(zero_x) * bool(zeros), centred, strides, pads, dilations, group)
    np.testing.assert_array_equal(y, expected, strict=True)


@pytest.mark.parametrize(
    ("zero", "images", "side", "stride"), [(None, 1, 7, 1), (0, 3, 14, 2), (9, 1, 7, 1), (0, 2, 13, 1)]
)
def test_taps_in_the_padding_are_skipped_only_where_it_holds_zeros(isa, zero, images, side, stride):
    x, w, zero_w = numbers(np.uint8, images, 96, side, side), numbers(np.int8, 40, 96, 3, 3), numbers(np.int8, 40)
    body = f"c = ConvInteger<pads=[1,1,1,1], strides=[{stride},{stride}]>(x, w, {'' if zero is None else 'zx'}, zw)"
    body += " y = Transpose<perm=[0,2,3,1]>(c)"
    fn, y = run(body, {"x": x}, 2, w=w, zx=np.uint8(zero or 0), zw=zero_w)
    expected = convolved(
        wide(x) - (zero or 0), wide(w) - wide(zero_w)[:, None, None, None], [stride] * 2, [1] * 4, [1, 1], 1
    )
    np.testing.assert_array_equal(y, np.moveaxis(expected, 1, -1), strict=True)
    assert "taps = table" in fn.kernels["c"].loops


@pytest.mark.parametrize(("inputs", "taps"), [(8, 3), (40, 3), (12, 2), (36, 4), (712, 3)])
def test_a_window_is_exact_on_each_side_of_the_bound_on_four_weights(isa, inputs, taps):
    """A tap may have an odd number of words, and the last layer has several chunks."""
    x = np.full((1, inputs, 6, 7), 255, np.uint8)
    x[..., 3:] = numbers(np.uint8, 1, inputs, 6, 4)
    for four, words in [((32, 32, 32, 32), 2), ((33, 32, 32, 32), 1), ((-64, 9, -65, 0), 1), ((127, -128, 1, 0), 2)]:
        w = numbers(np.int8, 17, inputs, taps, taps) // 4
        w[16, [2, 3, 6, 7], 1, 0] = four
        fn, y = run("y = ConvInteger<pads=[1,1,1,1]>(x, w)", {"x": x}, w=w)
        np.testing.assert_array_equal(y, convolved(wide(x), wide(w), [1, 1], [1] * 4, [1, 1], 1), strict=True)
        if isa.is_x86 and not isa.vnni and isa.isa != "baseline":
            (raw,) = (raw.view(np.int32) for packing, raw in fn._instance.constants.items() if packing.name == "w")
            assert raw[-1] == words
            assert inputs == 36 or "vpaddw" in fn.kernels["y"].assembly


def test_a_window_over_the_callers_array_reads_nothing_beyond_it(isa):
    """ARM loads four words at once, and adds up the products of two."""
    x, w = numbers(np.uint8, 1, 5, 6, 16), numbers(np.int8, 9, 16, 3, 3) // 8
    _, y = run("t = Transpose<perm=[0,3,1,2]>(x)  y = ConvInteger(t, w)", {"x": x}, w=w)
    np.testing.assert_array_equal(y, convolved(np.moveaxis(wide(x), -1, 1), wide(w), [1, 1], [0] * 4, [1, 1], 1))


class Writer:
    """Of a network in Q/DQ. Every value that it gives is dequantised, with steps of a sixteenth or near that."""

    def __init__(self, seed, shape):
        self.rng, self.body, self.weights = np.random.default_rng(seed), "", {}
        self.feeds = {"x": self.rng.normal(0, 3, shape).astype(np.float32)}
        self.shapes = {self.rounded("x"): tuple(shape)}

    def held(self, array):
        self.weights[name := f"w{len(self.weights)}"] = np.asarray(array)
        return name

    def node(self, text):
        self.body += f" {(name := f'v{self.body.count(chr(10))}')} = {text}\n"
        return name

    def rounded(self, x):
        scale = self.held(np.float32(self.rng.choice([1, 1, 1, 2, -1]) / 16))
        zero = self.rng.choice(
            ["", f", {self.held(np.uint8(101))}", f", {self.held(np.int8(-3))}"], p=[0.3, 0.55, 0.15]
        )
        return self.node(f"DequantizeLinear({self.node(f'QuantizeLinear({x}, {scale}{zero})')}, {scale}{zero})")

    def convolution(self, x, outputs, taps=1, stride=1, group=1, zeros=0, op="Conv"):
        rng, inputs, axis = self.rng, self.shapes[x][1] // group, int(op != "Conv")
        weight = rng.integers(-20, 21, (outputs, inputs, taps, taps), np.int8)
        weight *= (rng.random((outputs, -(-inputs // 4), taps, taps)) >= zeros).repeat(4, 1)[:, :inputs]
        scales = np.exp2(rng.integers(-5, -3, outputs) - round(math.log2(inputs * taps**2) / 2)).astype(np.float32)
        zero = rng.choice(["", *(f", {self.held(rng.integers(-n, n + 1, outputs, np.int8))}" for n in (0, 2))])
        w = self.node(
            f"DequantizeLinear<axis={axis}>({self.held(weight.swapaxes(0, axis).copy())}, {self.held(scales)}{zero})"
        )
        b = self.node(
            f"DequantizeLinear<axis=0>({self.held(rng.integers(-30, 30, outputs, np.int32))}, {self.held(scales)})"
        )
        pads = dims([(taps - 1) // 2] * 4)
        y = self.node(f"{op}<strides=[{stride},{stride}], pads=[{pads}], group={group}>({x}, {w}, {b})")
        return self.node(f"Relu({y})") if rng.random() < 0.3 else y

    def keep(self, y):
        name = self.rounded(y)
        self.shapes[name] = reference(graph(self.body, self.feeds, 21, name, **self.weights), self.feeds)[name].shape
        return name

    def random_layer(self):
        rng, names = self.rng, list(self.shapes)
        x = names[-1 - min(rng.geometric(0.8) - 1, len(names) - 1)]
        (_, c, h, w), peer = self.shapes[x], rng.choice([name for name in names if self.shapes[name] == self.shapes[x]])
        out, zeros, stride = rng.choice([3, 16, 24, 40]), rng.choice([0, 0.9]), rng.choice([1, 1, 2])
        taps = rng.choice([3, 3, 5])
        window = f"kernel_shape=[{taps},{taps}], pads=[{dims([taps // 2] * 4)}], strides=[{stride},{stride}]"
        choices = {
            (lambda: self.convolution(x, out, 1, stride, zeros=zeros)): 5,
            (lambda: self.convolution(x, out, taps, stride, zeros=zeros)): 3,
            (lambda: self.convolution(x, c, taps, stride, group=c)): 4,
            (lambda: self.convolution(x, 2 * max(out, 5), taps, stride, group=2 - c % 2)): 1,
            (lambda: self.convolution(x, out, rng.choice([2, 3, 4]), 1 + (h * w < 200), op="ConvTranspose")): 1,
            (lambda: self.node(f"MaxPool<{window}>({x})")): 1,
            (lambda: self.node(f"AveragePool<kernel_shape=[{min(h, 2)},{min(w, 2)}]>({x})")): 1,
            (lambda: self.node(f"{rng.choice(['Add', 'Add', 'Mul'])}({x}, {peer})")): 3,
            (lambda: self.node(f"Concat<axis={rng.choice([1, 1, 2])}>({x}, {peer})")): 1,
            (lambda: self.node(f"Transpose<perm=[0,1,3,2]>({x})")): 1,
        }
        odds = np.array(list(choices.values()))
        return self.keep(list(choices)[rng.choice(len(odds), p=odds / odds.sum())]())

    def check(self, *outputs, **options):
        return check(self.body, self.feeds, 0, options, outputs=" ".join(dict.fromkeys(outputs)), **self.weights)


def random_network(seed):
    rng = np.random.default_rng([seed, 1])
    net = Writer(seed, (rng.choice([1, 1, 3]), rng.choice([3, 16, 20]), *rng.choice([1, 5, 7, 16, 30], 2)))
    values = [net.random_layer() for _ in range(7)]
    return net, (values[-1], rng.choice(values))


@pytest.mark.parametrize("seed", range(portion(12)))
def test_random_networks(isa, seed):
    net, outputs = random_network(seed * 100 + isa.lanes + isa.vnni)
    with mock.patch.object(_steps, "_TURN_BYTES", [1, 2**22][seed % 2]):
        fn = net.check(*outputs, threads=1 + seed % 3, sparse=[True, None][seed % 4 // 3])
    assert not any("float32" in kind or kind.startswith("window") for kind in kinds(fn))


def test_a_block_is_three_kernels_with_bytes_between_them_and_takes_bands():
    net = Writer(1, (1, 16, 40, 40))
    (x,) = net.shapes
    wide = net.keep(net.convolution(x, 96))
    deep = net.keep(net.convolution(wide, 96, 3, group=96))
    y = net.keep(net.node(f"Add({x}, {net.keep(net.convolution(deep, 16))})"))
    fn = net.check(y)
    assert [kind.split(",")[0] for kind in kinds(fn)] == ["element-wise", "product", "depthwise", "product"]
    assert fn.bundle.arena_bytes < 1.3 * 2 * 96 * 40 * 40
    banded = fn.with_schedules({fn.report.fused[2].name: wb.kernels.Schedule(band=8)})
    assert banded.bundle.arena_bytes < fn.bundle.arena_bytes / 2
    np.testing.assert_array_equal(banded.run(net.feeds)[y], fn.run(net.feeds)[y])


def test_a_concat_is_written_in_bytes_by_the_kernels_before_it():
    net = Writer(2, (1, 16, 20, 20))
    (x,) = net.shapes
    parts = [net.keep(net.convolution(x, 32)) for _ in "ab"]
    fn = net.check(net.keep(net.convolution(net.keep(net.node(f"Concat<axis=1>({', '.join(parts)})")), 16)))
    assert [kind.split(",")[0] for kind in kinds(fn)] == ["element-wise", "product", "product", "product"]
    assert fn.bundle.arena_bytes < 1.1 * (64 + 16) * 400


@pytest.mark.parametrize(("scale", "zero", "joins"), [(0.5, 3, True), (0.25, 3, False), (0.5, 4, False)])
def test_dequantised_values_are_joined_as_bytes_only_if_their_steps_are_equal(scale, zero, joins):
    body = """a = DequantizeLinear(x, s, z)  b = DequantizeLinear(x, t, u)  c = Concat<axis=1>(a, b)
        w = DequantizeLinear(k, one)  y = Conv<pads=[1,1,1,1]>(c, w)"""
    steps = {"s": np.float32(0.5), "z": np.uint8(3), "t": np.float32(scale), "u": np.uint8(zero), "one": np.float32(1)}
    fn = check(body, {"x": numbers(np.uint8, 1, 4, 5, 5)}, k=numbers(np.int8, 4, 8, 3, 3), **steps)
    assert any("int8 weights" in kind for kind in kinds(fn)) == joins


def test_a_concat_is_not_asked_to_join_a_type_that_it_lacks():
    body = "c = Concat<axis=1>(x, x)  q = QuantizeLinear(c, s, z)  y = DequantizeLinear(q, s, z)"
    feeds = {"x": np.float32([[0.3, -7]])}
    proto = graph(body, feeds, s=np.float32(0.5), z=np.zeros((), ml_dtypes.float8_e4m3fn))
    assert_same(wb.compile(wb.load(proto)).run(feeds), reference(proto, feeds))


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
@pytest.mark.parametrize("scale", [0.3, -0.3])
def test_pools_read_bytes(isa, op, scale):
    body = f"d = DequantizeLinear(x, s, z) y = {op}<kernel_shape=[3,3], pads=[1,1,1,1], strides=[2,1]>(d)"
    fn = check(body, {"x": numbers(np.int8, 2, 21, 6, 9)}, s=np.float32(scale), z=np.int8(7))
    assert "element-wise" not in kinds(fn)


@pytest.mark.parametrize("channels", [5, 40])
def test_a_depthwise_layer_takes_a_scale_and_a_zero_point_for_each_channel(isa, channels):
    body = f"""d = DequantizeLinear(x, s, z)  w = DequantizeLinear<axis=0>(k, s)
        y = Conv<group={channels}, pads=[1,1,1,1]>(d, w)"""
    weights = {"s": np.exp2(np.arange(channels, dtype=np.float32) % 3), "z": numbers(np.int8, channels)}
    fn = check(body, {"x": numbers(np.int8, 2, channels, 6, 9)}, 0, k=numbers(np.int8, channels, 1, 3, 3), **weights)
    assert f"depthwise, {arithmetic(isa)}" in kinds(fn)


@pytest.mark.parametrize("group", [1, 8])
def test_qlinear_conv(group):
    rng, x = np.random.default_rng(0), numbers(np.uint8, 2, 8, 7, 9)
    weights = {"w": rng.integers(-60, 60, (8, 8 // group, 3, 3), np.int8), "b": rng.integers(-99, 99, 8, np.int32)}
    weights |= {"sx": np.float32(0.5), "sw": np.exp2(-rng.integers(6, 9, 8)).astype(np.float32), "sy": np.float32(2)}
    weights |= {"zx": np.uint8(90), "zw": np.zeros(8, np.int8), "zy": np.uint8(131)}
    check(f"y = QLinearConv<pads=[1,0,1,2], group={group}>(x, sx, zx, w, sw, zw, sy, zy, b)", {"x": x}, 0, **weights)


def test_a_requantised_sum_saturates_however_large(isa):
    a, b = np.float32([[255] * 4, [0] * 4]), np.int8([[127, -128, 0] * 7] * 4)
    body = "q = QuantizeLinear(a, one) x = DequantizeLinear(q, one) w = DequantizeLinear(b, large) p = MatMul(x, w)"
    for zero in (np.uint8(3), np.int8(-3)):
        _, y = run(
            body + " y = QuantizeLinear(p, small, z)",
            {"a": a},
            b=b,
            z=zero,
            one=np.float32(1),
            large=np.float32(1e9),
            small=np.float32(1e-9),
        )
        ends = np.iinfo(zero.dtype)
        assert y.tolist() == [[ends.max, ends.min, zero] * 7, [zero] * 21]


def test_a_window_whose_integers_stay_in_another_part_is_still_right():
    net = Writer(3, (1, 8, 9, 9))
    (x,) = net.shapes
    early = net.node(f"Atan({x})")
    y = net.node(f"Add({net.convolution(x, 8, 3, group=8)}, {net.convolution(x, 8, 3)})")
    y = net.node(f"Add({y}, {early})")
    proto = graph(net.body, net.feeds, 21, y, **net.weights)
    fn = wb.compile(wb.load(proto))
    assert fn.fallback_nodes == [early]
    np.testing.assert_allclose(fn.run(net.feeds)[y], reference(proto, net.feeds)[y], atol=1e-5)
