"""Integer products: exact against NumPy, on every instruction set."""

import re

import ml_dtypes
import numpy as np
import pytest

import workbench as wb
from tests.backends.conftest import guarded_copy
from tests.backends.test_tensors import check, graph, kinds
from tests.helpers import assert_same, noise, reference

INT4, UINT4 = ml_dtypes.int4, ml_dtypes.uint4
ONE = np.float32(1)


def numbers(dtype, *shape, seed=0):
    """Half of them at the ends of the type, and the first and last rows and columns wholly so."""
    rng, info = np.random.default_rng([seed, *shape]), ml_dtypes.iinfo(dtype)
    x = rng.integers(info.min, info.max + 1, shape)
    x = np.where(rng.random(shape) < 0.5, rng.choice([info.min, info.max], shape), x)
    if len(shape) > 1:
        x[..., 0, :], x[..., 0], x[..., -1, :], x[..., -1] = info.min, info.min, info.max, info.max
    return x.astype(dtype)


def run(body, feeds, threads=1, **weights):
    fn = wb.compile(wb.load(graph(body, feeds, **weights)), threads=threads)
    assert fn.report.fallbacks == {}
    return fn, fn.run({name: guarded_copy(x) for name, x in feeds.items()})["y"]


def arithmetic(target):
    return "VNNI" if target.vnni else "sdot" if target.isa == "dotprod" else "int16"


def wide(x):
    return np.asarray(x).astype(np.int32)


@pytest.mark.parametrize("left", [np.int8, np.uint8])
@pytest.mark.parametrize("right", [np.int8, np.uint8])
@pytest.mark.parametrize(("m", "k", "n"), [(1, 1, 1), (13, 1031, 67), (261, 6, 5)])
def test_dense(isa, left, right, m, k, n):
    a, b, zero_a, zero_b = numbers(left, m, k), numbers(right, k, n), numbers(left, 1), numbers(right, n)
    _, y = run("y = MatMulInteger(a, b)", {"a": a}, b=b)
    np.testing.assert_array_equal(y, wide(a) @ wide(b), strict=True)
    _, y = run("y = MatMulInteger(a, b, za, zb)", {"a": a}, 2, b=b, za=zero_a, zb=zero_b)
    np.testing.assert_array_equal(y, (wide(a) - wide(zero_a)) @ (wide(b) - wide(zero_b)), strict=True)


@pytest.mark.parametrize("flags", [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_batched_in_all_four_forms(isa, flags):
    a, b, zero_a = numbers(np.int8, 3, 7, 35), numbers(np.uint8, 3, 35, 21), numbers(np.int8, 3, 7, 1)
    body = " ".join(
        f"{name} = {'Transpose<perm=[0, 2, 1]>' if flag else 'Identity'}({name}0)"
        for name, flag in zip("ab", flags, strict=True)
    )
    feeds = {"a0": a.mT if flags[0] else a, "b0": b.mT if flags[1] else b}
    _, y = run(body + " y = MatMulInteger(a, b, za)", feeds, 2, za=zero_a)
    np.testing.assert_array_equal(y, (wide(a) - zero_a) @ wide(b), strict=True)


@pytest.mark.parametrize("left", [np.uint8, INT4, UINT4])
@pytest.mark.parametrize("right", [INT4, UINT4])
def test_four_bits(isa, left, right):
    """With scales of 1 the result is the int32 sum itself, which float32 holds exactly."""
    a, b, zero_a, zero_b = numbers(left, 9, 133), numbers(right, 133, 35), numbers(left), numbers(right, 35)
    body = """q = QuantizeLinear(a, one, za) x = DequantizeLinear(q, one, za) w = DequantizeLinear(b, ones, zb)
        y = MatMul(x, w)"""
    centred = wide(a) - wide(zero_a)
    weights = {"b": b, "one": ONE, "ones": np.ones(35, np.float32), "za": zero_a, "zb": zero_b}
    fn, y = run(body, {"a": centred.astype(np.float32)}, **weights)
    np.testing.assert_array_equal(y, centred @ (wide(b) - wide(zero_b)))
    assert kinds(fn)[-1] == f"product, {arithmetic(isa)}, {np.dtype(right).name} weights"


@pytest.mark.parametrize("activations", ["x = DequantizeLinear(a, half, za)", "x = Cast<to=1>(a)"])
@pytest.mark.parametrize(("right", "zero"), [(INT4, ""), (UINT4, ", zb"), (np.int8, ""), (np.uint8, ", zb")])
def test_groups(isa, activations, right, zero):
    a, b, zero_b = numbers(np.uint8, 2, 5, 576), numbers(right, 576, 19), numbers(right, 18, 19)
    body = f"{activations} w = DequantizeLinear<axis=0, block_size=32>(b, s{zero}) y = MatMul(x, w)"
    fn = check(body, {"a": a}, b=b, s=noise(18, 19), zb=zero_b, half=ONE / 2, za=np.uint8(100))
    assert kinds(fn)[-1].endswith(f"{np.dtype(right).name} weights")


@pytest.mark.parametrize("parameters", ["axis=0", "axis=0, block_size=7", "axis=1, block_size=4"])
def test_scales_that_cannot_leave_the_sums_are_applied_first(parameters):
    scale = noise(*{"0": (20,), "7": (3, 12), "4": (20, 3)}[parameters[-1]])
    body = f"x = DequantizeLinear(a, half) w = DequantizeLinear<{parameters}>(b, s) y = MatMul(x, w)"
    check(body, {"a": numbers(np.uint8, 5, 20)}, b=numbers(INT4, 20, 12), s=scale, half=ONE / 2)


@pytest.mark.parametrize(("axis", "scales"), [(0, (900,)), (1, (16,)), (0, ())])
def test_a_quantised_table_is_dequantised_only_where_it_is_gathered(axis, scales):
    body = f"w = DequantizeLinear<axis={axis}>(b, s) y = Gather(w, i)"
    fn = check(body, {"i": np.array([[3, -1]])}, b=numbers(INT4, 900, 16), s=np.asarray(noise(*scales)))
    assert fn.bundle.arena_bytes < 1000


def test_nibbles_are_packed_in_onnxs_order():
    b = np.array([1, 2, 3, 4, 5, 6, 7, -8]).astype(INT4).reshape(8, 1)
    body = "x = DequantizeLinear(a, one) w = DequantizeLinear(b, one) y = MatMul(x, w)"
    fn, _ = run(body, {"a": np.ones((1, 8), np.uint8)}, b=b, one=ONE)
    (raw,) = (raw for packing, raw in fn._instance.constants.items() if packing.name == "b")
    assert raw[raw != 0].tobytes().hex(" ") == "21 43 65 87"


def test_the_instructions_are_the_integer_ones(isa):
    fn, _ = run("y = MatMulInteger(a, b)", {"a": numbers(np.uint8, 8, 64)}, b=numbers(np.int8, 64, 64))
    found = set(re.findall(r"vpdpbusd|pmaddwd|pmaddubsw|sdot|smull\b", fn.kernels["y"].assembly))
    in_int16 = {"pmaddwd"} if isa.is_sse2 else {"pmaddubsw", "pmaddwd"} if isa.is_x86 else {"smull"}
    assert found == {"VNNI": {"vpdpbusd"}, "sdot": {"sdot"}, "int16": in_int16}[arithmetic(isa)]


@pytest.mark.parametrize("sparse", [False, True])
def test_one_code_is_exact_on_each_side_of_the_bound_on_pairs(isa, sparse):
    """255 * 128 is the last such sum that 16 bits hold."""
    a, body = np.full((16, 8), 255, np.float32), "q = QuantizeLinear(a, s) x = DequantizeLinear(q, s)"
    body += " w = DequantizeLinear(b, s) y = MatMul(x, w)"
    for pair in [(64, 64), (64, 65), (-64, -64), (-65, -64), (127, -128), (-128, -128)]:
        b = np.zeros((8, 16), np.int8)
        b[6:, 15] = pair
        fn = wb.compile(wb.load(graph(body, {"a": a}, b=b, s=ONE)), sparse=sparse)
        np.testing.assert_array_equal(fn.run({"a": a})["y"], a @ b)
        if isa.is_x86 and not isa.vnni and isa.isa != "baseline":
            (raw,) = (raw.view(np.int32) for packing, raw in fn._instance.constants.items() if packing.name == "b")
            assert (raw[0 if sparse else -1] > 0) == (abs(sum(pair)) <= 128)


@pytest.mark.parametrize(("rows", "depth"), [(1, 256), (7, 272), (7, 1600)])
def test_a_long_sum_is_exact_on_each_side_of_the_bound_on_eight_weights(isa, rows, depth):
    """The last has several chunks."""
    a, together = numbers(np.uint8, rows, depth), [-14, -13, -10, -9, -6, -5, -2, -1]
    a[:, -16:] = 255
    for eight, words in [
        ([16] * 8, 4),
        ([17] + [16] * 7, 2),
        ([-16] * 7 + [-17], 2),
        ([127, -128, 1, 0, 0, 0, 0, 0], 4),
        ([-65, 0, -64, 0, 0, 0, 0, 0], 1),
        ([65, 64, 0, 0, 0, 0, 0, 0], 0),
    ]:
        b = numbers(np.int8, depth, 19) // 8
        b[together, 18] = eight
        fn, y = run("y = MatMulInteger(a, b)", {"a": a}, b=b)
        np.testing.assert_array_equal(y, wide(a) @ wide(b), strict=True)
        if isa.is_x86 and not isa.vnni and isa.isa != "baseline":
            (raw,) = (raw.view(np.int32) for packing, raw in fn._instance.constants.items() if packing.name == "b")
            assert (raw[-1], "vpaddw" in fn.kernels["y"].assembly) == (words, True)


@pytest.mark.parametrize("group", [16, 32, 288])
@pytest.mark.parametrize("rows", [1, 7])
def test_a_long_sum_of_four_bit_weights_is_exact_at_their_ends(isa, rows, group):
    a, b = numbers(np.uint8, rows, 288), numbers(UINT4, 288, 19)
    zero, b[:, 0], b[:, 1] = numbers(UINT4, 288 // group, 19), 15, 0
    zero[:, :2] = 0, 15
    body = f"x = DequantizeLinear(a, one) w = DequantizeLinear<axis=0, block_size={group}>(b, s, z) y = MatMul(x, w)"
    _, y = run(body, {"a": a}, b=b, one=ONE, s=np.ones(zero.shape, np.float32), z=zero)
    np.testing.assert_array_equal(y, wide(a) @ (wide(b) - wide(zero).repeat(group, 0)))


def test_the_longest_sum_is_exact_and_a_longer_one_is_refused(isa):
    body, zeros = "y = MatMulInteger(a, b, za, zb)", {"za": np.uint8(0), "zb": np.int8(127)}
    a, b = np.full((1, 33026), 255, np.uint8), np.full((33026, 2), -128, np.int8)
    assert run(body, {"a": a[:, 1:]}, b=b[1:], **zeros)[1].tolist() == [[-255 * 255 * 33025] * 2]
    with pytest.raises(wb.WorkbenchError, match=r"'y' adds up 33,026 products, which can overflow int32.* 33,025"):
        run(body, {"a": a}, b=b, **zeros)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.uint16])
def test_quantising_rounds_ties_to_even_and_saturates(isa, dtype):
    x = np.r_[np.arange(-600, 600) / 4, 1e9, -1e9, np.inf, -np.inf].astype(np.float32).reshape(-1, 4)
    weights = {"s": np.array([0.5, 1, 0.3, 0.001], np.float32), "z": numbers(dtype, 4)}
    check("y = QuantizeLinear(x, s, z)", {"x": x}, 0, **weights)


@pytest.mark.parametrize("x", [noise(3, 5, 21), np.abs(noise(40)), -np.abs(noise(2, 3)), np.zeros((2, 3), np.float32)])
def test_dynamic_quantisation(x):
    check("y, s, z = DynamicQuantizeLinear(x)", {"x": x}, 0, outputs="y s z")


def test_the_other_integer_operators():
    zeros = {"za": np.uint8(7), "zb": np.uint8(130)}
    for image, weight, strides in [((2, 6, 9, 9), (5, 6, 1, 1), [1, 1]), ((1, 3, 8, 8), (20, 3, 4, 4), [4, 4])]:
        feeds = {"a": numbers(np.uint8, *image)}
        check(f"y = ConvInteger<strides={strides}>(a, b, za, zb)", feeds, 0, b=numbers(np.uint8, *weight), **zeros)
    scales, b = {"s": np.float32(0.125), "t": np.float32(8)}, numbers(np.uint8, 9, 20)
    check("y = QLinearMatMul(a, s, za, b, s, zb, t, zb)", {"a": numbers(np.uint8, 4, 9)}, 0, b=b, **zeros, **scales)


@pytest.mark.parametrize("right", [np.uint8, INT4])
def test_a_saved_function_opens_for_another_instruction_set(right, tmp_path):
    feeds = {"a": numbers(np.int8, 3, 21)}
    weights = {"b": numbers(right, 37, 21), "s": noise(37), "z": numbers(right, 37), "one": ONE}
    body = "x = DequantizeLinear(a, one) w = DequantizeLinear<axis=0>(b, s, z) y = Gemm<transB=1>(x, w)"
    wb.compile(wb.load(proto := graph(body, feeds, **weights))).save(path := tmp_path / "f.wbf")
    assert_same(wb.runtime.load(path, isa="baseline").run(feeds), reference(proto, feeds))
