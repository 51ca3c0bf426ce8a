"""The CUDA backend: on a GPU if there is one, and otherwise in Triton's interpreter."""

import os
import subprocess
import sys

import numpy as np
import pytest

import workbench as wb
from tests.backends.test_halves import TYPES, assert_rounded, narrowed
from tests.backends.test_integer_networks import random_network as random_integer_network
from tests.backends.test_integers import INT4, ONE, UINT4, numbers, wide
from tests.backends.test_networks import random_network
from tests.backends.test_tensors import check, graph, kinds, random_graph
from tests.decoders import decoder, tokens
from tests.helpers import ROOT, assert_same, noise, reference, small_network
from tests.tiers import portion
from workbench.measure._quality import drift

pytest.importorskip("triton")
CUDA = {"backend": "cuda"}


def run(body, feeds, **weights):
    fn = wb.compile(wb.load(graph(body, feeds, **weights)), backend="cuda")
    assert (fn.fallback_nodes, kinds(fn)[-1:]) == ([], ["product, tensor cores"])
    return fn.run(feeds)["y"]


@pytest.mark.parametrize("left", [np.int8, np.uint8])
@pytest.mark.parametrize("right", [np.int8, np.uint8])
@pytest.mark.parametrize(("m", "k", "n"), [(1, 1, 1), (70, 259, 67)])
def test_dense_is_exact(left, right, m, k, n):
    a, b, zero_a, zero_b = numbers(left, m, k), numbers(right, k, n), numbers(left, 1), numbers(right, n)
    np.testing.assert_array_equal(run("y = MatMulInteger(a, b)", {"a": a}, b=b), wide(a) @ wide(b), strict=True)
    y = run("y = MatMulInteger(a, b, za, zb)", {"a": a}, b=b, za=zero_a, zb=zero_b)
    np.testing.assert_array_equal(y, (wide(a) - wide(zero_a)) @ (wide(b) - wide(zero_b)), strict=True)


@pytest.mark.parametrize("flags", [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_batched_in_all_four_forms(flags):
    a, b = numbers(np.uint8, 2, 1, 7, 35), numbers(np.int8, 1, 3, 35, 21)
    views = ["Transpose<perm=[0, 1, 3, 2]>" if flag else "Identity" for flag in flags]
    body = """c = DequantizeLinear(a, one) d = DequantizeLinear(b, one) e = {}(c) f = {}(d) y = MatMul(e, f)"""
    y = run(body.format(*views), {"a": a.mT if flags[0] else a, "b": b.mT if flags[1] else b}, one=ONE)
    np.testing.assert_array_equal(y, wide(a) @ wide(b))


@pytest.mark.parametrize("left", [np.uint8, INT4])
@pytest.mark.parametrize("right", [INT4, UINT4])
def test_packed_four_bits_are_exact(left, right):
    a, b, zero_a, zero_b = numbers(left, 9, 133), numbers(right, 133, 35), numbers(left), numbers(right, 35)
    body = """q = QuantizeLinear(a, one, za) x = DequantizeLinear(q, one, za) w = DequantizeLinear(b, ones, zb)
        y = MatMul(x, w)"""
    centred = wide(a) - wide(zero_a)
    y = run(body, {"a": centred.astype(np.float32)}, b=b, one=ONE, ones=np.ones(35, np.float32), za=zero_a, zb=zero_b)
    np.testing.assert_array_equal(y, centred @ (wide(b) - wide(zero_b)))


@pytest.mark.parametrize("depth", [48, 41])
@pytest.mark.parametrize(("right", "zero"), [(INT4, ""), (UINT4, ", zb"), (np.uint8, ", zb")])
def test_groups(right, zero, depth):
    body = f"""x = DequantizeLinear(a, half, za) w = DequantizeLinear<axis=1, block_size=16>(b, s{zero})
        y = Gemm<transB=1, alpha=2.0, beta=3.0>(x, w, c)"""
    weights = {"b": numbers(right, 19, depth), "s": noise(19, 3), "zb": numbers(right, 19, 3), "c": 99 * noise(19)}
    fn = check(body, {"a": numbers(np.uint8, 5, depth)}, options=CUDA, half=ONE / 2, za=np.uint8(100), **weights)
    assert (kinds(fn)[-1] == "product, tensor cores") == (depth % 16 == 0)


def test_nibbles_are_packed_in_onnxs_order():
    import torch

    from workbench.backends.cuda._kernels import packed

    column = torch.tensor([[1, 2, 3, 4, 5, 6, 7, -8]], dtype=torch.int8).T
    assert packed(column).numpy().tobytes().hex(" ") == "21 43 65 87"


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"group_size": 64}, {"weights": "int4", "activations": "int8", "dynamic": True}])
def test_a_quantised_transformer_takes_its_constants_late(options, tmp_path):
    data, dense = wb.zoo.dataset("fashion-mnist", "calibration")[:4], wb.load("fashion-vit")
    model, feeds = wb.quantize(dense, calibration=data, **options).model, next(iter(data))
    fn = wb.compile_without_constants(model, backend="cuda")
    assert (fn.fallback_nodes, kinds(fn).count("product, tensor cores"), fn.has_constants) == ([], 33, False)
    fn.collect_constants(model)
    fn.save(tmp_path / "f.wbf")
    expected = reference(model, feeds)
    assert drift(wb.runtime.load(tmp_path / "f.wbf").run(feeds), expected) < drift(expected, reference(dense, feeds))


@pytest.mark.parametrize("seed", range(portion(10)))
def test_random_networks_in_integers(seed):
    net, outputs = random_integer_network(seed)
    net.check(*outputs, **CUDA)


def test_convolutions_and_a_node_that_falls_back():
    feeds = {"x": noise(1, 3, 12, 12)}
    model = wb.quantize(wb.load(small_network()), calibration=[feeds]).model
    fn = wb.compile(model, backend="cuda")
    assert [kernel.name for kernel in fn.report.fused if "tensor cores" in kernel.kind] == [
        "stem",
        "expand",
        "project",
        "y",
    ]
    assert_same(fn.run(feeds), reference(model, feeds), 1e-3)
    proto = graph("a = Relu(x) b = Softsign(a) y = Tanh(b)", feeds)
    fn = wb.compile(wb.load(proto), backend="cuda")
    assert fn.report.fallbacks == {"b": "there is no kernel for Softsign"}
    assert_same(fn.run(feeds), reference(proto, feeds))


@pytest.mark.parametrize("more", ["ceil_mode=1, count_include_pad=1, pads=[0,1,0,1]", "ceil_mode=1", "dilations=[2,2]"])
def test_pools_are_right_or_fall_back(more):
    proto = graph(f"y = AveragePool<kernel_shape=[2,3], strides=[2,3], {more}>(x)", feeds := {"x": noise(1, 2, 9, 9)})
    fn = wb.compile(wb.load(proto), backend="cuda")
    assert fn.fallback_nodes == ["y"] * (more != "ceil_mode=1")
    assert_same(fn.run(feeds), reference(proto, feeds))


def test_dynamic_quantisation_and_a_bad_index():
    check("y, s, z = DynamicQuantizeLinear(x)", {"x": noise(3, 21)}, 1e-6, CUDA, outputs="y s z")
    fn = wb.compile(wb.load(graph("y = Gather(x, i)", {"i": np.array([3])}, x=noise(3, 4))), backend="cuda")
    with pytest.raises(wb.WorkbenchError, match=r"'y' was given the index 3"):
        fn.run({"i": np.array([3])})


@pytest.mark.parametrize("seed", range(portion(20)))
def test_the_programs_that_the_cpu_runs(seed):
    for body, feeds, more in (random_network(seed), random_graph(seed)):
        check(body, feeds, 2e-4, CUDA, **more)


@pytest.mark.parametrize("options", [CUDA, {}])
def test_a_clip_without_a_bound_stops_at_the_largest_float(options):
    check("y = Clip(x, low)", {"x": np.float32([-np.inf, 3, np.inf])}, 0, options, low=ONE)


def test_without_a_gpu(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.raises(wb.WorkbenchError, match=r"needs an NVIDIA GPU.*backend='cpu'"):
        wb.compile(wb.load(small_network()), backend="cuda")


@pytest.mark.slow
def test_the_ptx_holds_integer_tensor_core_instructions(tmp_path):
    """In a process of its own, since one that interprets kernels cannot compile them."""
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.backends.ahead_of_time"]
    lines = subprocess.run(command, env=environment, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout
    found = [line.split() for line in lines.splitlines()]
    assert [line[:2] for line in found] == [[arch, form] for arch in ("sm_80", "sm_90") for form in ("int8", "int4")]
    for _, _, *instructions in found:
        assert instructions
        assert all(each.startswith(("mma.sync", "wgmma.mma_async")) and ".s32.s8.s8" in each for each in instructions)


@pytest.mark.slow
def test_the_benchmark_runs_and_checks_its_results():
    from benchmarks import cuda

    rows = list(cuda.rows([(24, 32, 16)], seconds=0.01))
    assert [met for *_, met in rows] == [True, True]


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_sixteen_bit_floats_and_a_decoders_positions(name):
    narrow, exact = narrowed(decoder(), name)
    past = dict.fromkeys(("past_k", "past_v"), noise(2, 2, 3, 16).astype(TYPES[name]))
    feeds = tokens(2, 5, 3) | past
    fn = wb.compile(wb.load(narrow), {key: array.shape for key, array in feeds.items()}, backend="cuda", passes=[])
    assert fn.fallback_nodes == []
    wanted = reference(exact, feeds | {key: array.astype(np.float32) for key, array in past.items()})
    assert_rounded(fn.run(feeds), wanted, name, steps=4)
