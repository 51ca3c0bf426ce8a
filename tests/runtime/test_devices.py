import tracemalloc
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from hypothesis import strategies as st

import workbench as wb
from tests.helpers import HOSTILE, assert_same, feeds_for, noise, parse, reference
from tests.processors import needing
from tests.runtime.networks import BACKENDS, NETWORKS, block, check, edited, failing_at, mixed
from tests.tiers import share_accepted
from workbench.runtime import Device, Provisioner
from workbench.runtime.devices import _splitting


def chain(seed, layers=6):
    """Layers of 16 kB each, with a value that skips them all."""
    body = " ".join(f"m{i} = MatMul(a{i}, w{i})  a{i + 1} = Relu(m{i})" for i in range(layers))
    text = f"g (float[2,64] a0) => (float[2,64] y, float[2,64] a1) {{ {body}  y = Add(a{layers}, a1) }}"
    return parse(text, **{f"w{i}": noise(64, 64, seed=10 * seed + i) for i in range(layers)})


def provisioner(*memories, backend="cpu"):
    return Provisioner(Device(f"d{i}", memory, backend=backend) for i, memory in enumerate(memories))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("network", NETWORKS)
def test_add_run_swap_and_evict(network, backend):
    device, fn = Device("d", 1e6, backend=backend), wb.compile(wb.load(network(0)), backend=backend)
    device.add("own", fn)
    device.add("other", fn, wb.load(network(1)))
    check(fn.run, network(0))
    fn.collect_constants(wb.load(network(3)))
    check(partial(device.run, "own"), network(0))
    check(partial(device.run, "other"), network(1))
    device.collect_constants("own", wb.load(network(2)))
    check(partial(device.run, "own"), network(2))
    device.evict("own")
    device.evict("other")
    assert (device.functions, device.free) == ({}, 10**6)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_budget_counts_activations_to_the_byte(backend):
    model = wb.load(block(0))
    fn = wb.compile_without_constants(model, {"x": (50, 3, 12, 12)}, backend=backend)
    needed = fn.bundle.total_bytes
    assert fn.bundle.activation_bytes > 10 * fn.bundle.constant_bytes
    with pytest.raises(wb.WorkbenchError, match=f"'f' needs {needed:,} bytes.*activations.*'d' has {needed - 1:,}"):
        Device("d", needed - 1, backend=backend).add("f", fn, model)
    (device := Device("d", needed, backend=backend)).add("f", fn, model)
    assert device.free == 0


@pytest.mark.slow
def test_what_is_counted_is_what_is_allocated(fashion):
    fn, device = wb.compile_without_constants(fashion, {"image": (8, 3, 64, 64)}), Device("d", 1e9)
    tracemalloc.start()
    try:
        for name in "ab":
            device.add(name, fn, fashion)
        assert tracemalloc.get_traced_memory()[0] == pytest.approx(device.used, rel=0.1)
    finally:
        tracemalloc.stop()


def test_a_device_that_is_too_small_reads_no_weight():
    model = failing_at(chain(0), "w0", AssertionError("it was read"))
    with pytest.raises(wb.WorkbenchError, match="needs"):
        Device("d", 1000).add("f", wb.compile_without_constants(model), model)


@pytest.mark.parametrize(("backend", "isa"), [("cpu", None), needing("avx2", "cpu", "avx2"), ("interpreter", None)])
def test_functions_that_share_weights_hold_them_once(backend, isa):
    first, second = wb.load(chain(0)), edited(chain(0), w5=noise(64, 64, seed=99))
    fn = wb.compile_without_constants(first, backend=backend, isa=isa)
    layer = 4 * 64 * 64
    device = Device("d", 1.3 * fn.bundle.total_bytes, backend=backend)
    device.add("first", fn, first)
    device.add("second", wb.compile_without_constants(second, backend=backend, isa=isa), second)
    assert device.functions["second"].constant_bytes == pytest.approx(layer, rel=0.02)
    assert device.functions["second"].shared_bytes == pytest.approx(5 * layer, rel=0.03)
    addresses = {raw.ctypes.data for each in device._residents.values() for raw in each.instance.constants.values()}
    assert len(addresses) == len(fn._code.bundle.packings) + 1
    device.evict("first")
    assert device.used == fn.bundle.total_bytes
    check(partial(device.run, "second"), second.to_onnx())


def test_onnx_runtime_reads_a_devices_weights_in_place():
    text = 'g (float[1,2,40] x) => (float[1,2,40] y) { y = Einsum<equation="bij,jk->bik">(x, w) }'
    model = wb.load(parse(text, w=noise(40, 40)))
    (device := Device("d", 1e6)).add("f", fn := wb.compile_without_constants(model), model)
    assert fn.fallback_nodes == ["y"]
    (held,) = device._residents["f"].constants.values()
    held[:] = 0
    assert not device.run("f", {"x": noise(1, 2, 40)})["y"].any()


def test_a_swap_that_does_not_fit_leaves_the_old_weights():
    fn = wb.compile(wb.load(block(0, zeros=0.95)))
    (device := Device("d", fn.bundle.total_bytes)).add("f", fn)
    with pytest.raises(wb.WorkbenchError, match="needs"):
        device.collect_constants("f", wb.load(block(1, zeros=0.6)))
    check(partial(device.run, "f"), block(0, zeros=0.95))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda d, fn: d.add("f", fn), "'d' already has a function 'f'"),
        (lambda d, fn: d.add("", fn), "name of a function"),
        (lambda d, fn: d.add("g", wb.load(mixed(0))), "Expected a compiled function"),
        (lambda d, fn: d.add("g", wb.compile_without_constants(wb.load(mixed(0)))), "'g' has no constants"),
        (lambda d, fn: d.add("g", fn, wb.load(block(0))), "no weight 'table'"),
        (lambda d, fn: d.add("g", wb.compile(wb.load(mixed(0)), backend="interpreter")), "'interpreter'.*'cpu'"),
        (lambda d, fn: d.run("g", {}), "no function 'g'. It has: 'f'"),
        (lambda d, fn: d.evict(["f"]), "no function"),
        (lambda d, fn: d.collect_constants("g", wb.load(mixed(0))), "no function 'g'"),
        (lambda d, fn: Device("e", "1 GB"), "number of bytes"),
        (lambda d, fn: Device("e", 0), "number of bytes"),
        (lambda d, fn: Device(1e6, 1e6), "name of a device"),
        (lambda d, fn: Device("e", 1, backend="tpu"), "Unknown backend"),
        (lambda d, fn: Provisioner([]), "one or more"),
        (lambda d, fn: Provisioner([d, d]), "More than one device has the name 'd'"),
        (lambda d, fn: Provisioner([d]).add("f", wb.load(mixed(0))), "already has a function 'f'"),
        (lambda d, fn: Provisioner([d]).add("g", wb.load(mixed(0)), backend="interpreter"), "No device is for"),
        (lambda d, fn: Provisioner([d]).run("g", {}), "no function 'g'"),
        (lambda d, fn: Provisioner([d]).evict("f"), "no function 'f'"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_bad_calls_change_nothing(call, cause):
    (device := Device("d", 1e6)).add("f", fn := wb.compile(wb.load(mixed(0))))
    before = device.functions
    with pytest.raises(wb.WorkbenchError, match=cause):
        call(device, fn)
    assert device.functions == before


def test_a_function_stays_whole_and_goes_where_it_takes_least():
    host = provisioner(5e5, 1e6, 9e5)
    for name, seed in (("a", 0), ("b", 1), ("like a", 0)):
        host.add(name, wb.load(chain(seed)))
    assert host.functions == {"a": ["d1"], "b": ["d2"], "like a": ["d1"]}
    with pytest.raises(wb.WorkbenchError, match="function 'a' already"):
        host.add("a", wb.load(chain(2)))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_model_too_large_for_one_device_is_split(backend):
    host = provisioner(25e3, 60e3, 45e3, 1e3, backend=backend)
    host.add("f", wb.load(chain(0)))
    assert host.functions == {"f": ["d1", "d2", "d0"]}
    check(partial(host.run, "f"), chain(0))
    host.collect_constants("f", wb.load(chain(1)))
    check(partial(host.run, "f"), chain(1))
    host.evict("f")
    assert [device.used for device in host.devices] == [0] * 4


def test_split_functions_share_too():
    host = provisioner(60e3, 60e3)
    host.add("a", wb.load(chain(0)))
    host.add("b", wb.load(chain(0)))
    assert [device.functions["b"].constant_bytes for device in host.devices] == [0, 0]
    check(partial(host.run, "b"), chain(0))


def test_any_devices_give_the_result_or_stay_empty():
    def attempt(draw):
        network, backend = draw(st.sampled_from([*NETWORKS, chain])), draw(st.sampled_from(BACKENDS))
        model, shares = wb.load(network(1)), draw(st.lists(st.floats(0.4, 0.99), min_size=4))
        whole = wb.compile_without_constants(model, backend=backend).bundle.total_bytes
        host = provisioner(*(share * whole for share in shares), backend=backend)
        try:
            host.add("f", model)
        except wb.WorkbenchError as error:
            assert "does not fit" in str(error)  # noqa: PT017
            assert not any(device.used for device in host.devices)
            return False
        check(partial(host.run, "f"), network(1))
        assert all(device.free >= 0 for device in host.devices)
        return True

    assert share_accepted(attempt, 80, fewest=12) > 0.2


def test_defaults_and_loose_outputs_survive_a_split():
    text = """g (float[2,64] x, float[64] d) => (float[2,64] y, float[64] k, float[2,64] x, float[64] d) {
        a = Add(x, d)  b = MatMul(a, u)  c = MatMul(b, v)  y = Mul(c, d) }"""
    proto = parse(text, u=noise(64, 64), v=noise(64, 64, seed=1), d=noise(64), k=noise(64, seed=1))
    (host := provisioner(25e3, 25e3)).add("f", wb.load(proto))
    assert host.functions == {"f": ["d0", "d1"]}
    for feeds in (feeds_for(proto), feeds_for(proto) | {"d": noise(64, seed=2)}):
        assert_same(host.run("f", feeds), reference(proto, feeds))


def test_no_cut_goes_through_a_value_that_cannot_cross():
    text = """g (float[2,64] x) => (float[2,64] y) {
        s = SplitToSequence(x)  a = MatMul(x, u)  b = MatMul(a, v)
        t = ConcatFromSequence<axis=0>(s)  y = Add(b, t) }"""
    with pytest.raises(wb.WorkbenchError, match="stops at the node 's'"):
        provisioner(25e3, 25e3).add("f", wb.load(parse(text, u=noise(64, 64), v=noise(64, 64, seed=1))))


@pytest.mark.slow
def test_mobilenet_and_a_transformer_over_small_devices(fashion):
    gpt2, tokens = wb.zoo.gpt2(4, 128, vocabulary=500), {"tokens": np.arange(10).reshape(2, 5)}
    for model, feeds, memory in ((fashion, {"image": noise(1, 3, 64, 64)}, 3.5e6), (gpt2, tokens, 1.5e6)):
        host = provisioner(*[memory] * 5)
        host.add("f", model, {name: array.shape for name, array in feeds.items()})
        assert len(host.functions["f"]) >= 3
        assert_same(host.run("f", feeds), reference(model, feeds), 1e-4)


@pytest.mark.parametrize(
    ("memories", "cause"),
    [
        ((40e3, 40e3), "'d0' 40,000, 'd1' 40,000.*'m4': every device has a piece"),
        ((9e3,), r"'m0': the next piece needs 1\d,\d+ b"),
    ],
)
def test_no_room_anywhere(memories, cause):
    with pytest.raises(wb.WorkbenchError, match=rf"'f' does not fit. Whole, it needs [\d,]+ bytes.*{cause}"):
        provisioner(*memories).add("f", wb.load(chain(0)))


@pytest.mark.parametrize("error", [wb.WorkbenchError("the disk went"), KeyboardInterrupt()])
@pytest.mark.parametrize("weight", ["w0", "w5"])
def test_a_failure_on_one_device_is_rolled_back_on_all(weight, error):
    host = provisioner(60e3, 60e3)
    with pytest.raises(type(error)):
        host.add("f", failing_at(chain(0), weight, error))
    assert (host.functions, [device.used for device in host.devices]) == ({}, [0, 0])
    host.add("f", wb.load(chain(0)))
    with pytest.raises(type(error)):
        host.collect_constants("f", failing_at(chain(1), weight, error))
    check(partial(host.run, "f"), chain(0))


def test_a_piece_evicted_behind_the_provisioners_back():
    (host := provisioner(60e3, 60e3)).add("f", wb.load(chain(0)))
    host.devices[1].evict("f")
    with pytest.raises(wb.WorkbenchError, match="evicted from the device 'd1'"):
        host.run("f", feeds_for(chain(0)))
    host.evict("f")
    assert host.devices[0].used == 0


def test_racing_adds_never_pass_the_budget():
    fn, device = wb.compile_without_constants(wb.load(chain(0))), Device("d", 250e3)
    with ThreadPoolExecutor(6) as pool:
        adds = [pool.submit(device.add, str(seed), fn, wb.load(chain(seed))) for seed in range(6)]
    assert sum(add.exception() is None for add in adds) == len(device.functions) == 2


def test_names_are_escaped():
    (host := Provisioner([Device(HOSTILE, 1e6)])).add(HOSTILE, wb.load(chain(0)))
    for shown in (host, host.devices[0]):
        assert "&lt;script&gt;" in shown._repr_html_()
        assert "<script>" not in shown._repr_html_()


@pytest.mark.slow
@pytest.mark.parametrize("isa", [None, needing("avx2"), "baseline"])
def test_every_batch_size_shares_dense_weights(fashion, isa):
    device = Device("d", 1e9)
    for batch, threads in ((1, 1), (2, 2), (8, 1)):
        fn = wb.compile_without_constants(fashion, {"image": (batch, 3, 64, 64)}, threads=threads, isa=isa)
        device.add(str(batch), fn, fashion)
    assert [usage.constant_bytes > 0 for usage in device.functions.values()] == [True, False, False]


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.int8, bool])
def test_onnx_runtime_borrows_other_types_too(dtype):
    text = "g (int64[2] rows) => (y) { picked = Gather(w, rows)  y = Cast<to=1>(picked) }"
    proto, feeds = parse(text, 21, w=(9 * noise(40, 40)).astype(dtype)), {"rows": np.array([3, 1])}
    (device := Device("d", 1e6)).add("f", wb.compile(wb.load(proto)))
    assert_same(device.run("f", feeds), reference(proto, feeds))
    (held,) = device._residents["f"].constants.values()
    held[:] = 0
    assert not device.run("f", feeds)["y"].any()


def test_activations_in_a_subgraph_count():
    text = """g (float[1] x, bool c) => (float[1] y) { y = If(c) <
        then_branch = t () => (float[1] p) {
            s = Constant<value_ints = [1000000]>()  e = Expand(x, s)  p = ReduceSum(e) },
        else_branch = e () => (float[1] q) { q = Neg(x) }> }"""
    assert wb.compile(wb.load(parse(text))).bundle.activation_bytes == pytest.approx(4e6, rel=0.01)


def test_a_device_says_what_it_cannot_count():
    model = wb.load(parse("g (float[4] x) => (int64 y) { n = NonZero(x)  y = ReduceSum<keepdims=0>(n) }"))
    with pytest.warns(UserWarning, match="cannot count 'n' of 'f'"):
        Device("d", 1e3).add("f", wb.compile(model))


def test_the_large_device_is_kept_for_the_large_layer():
    text = "g (float[2,64] x) => (y) { a = MatMul(x, u)  b = MatMul(a, v)  y = MatMul(b, w) }"
    proto = parse(text, u=noise(64, 64), v=noise(64, 64, seed=1), w=noise(64, 640))
    (host := provisioner(185e3, 21e3, 21e3)).add("f", wb.load(proto))
    assert host.functions == {"f": ["d1", "d2", "d0"]}
    check(partial(host.run, "f"), proto)


def test_a_refusal_does_not_try_every_cut():
    body = " ".join(f"a{i + 1} = Sin(a{i})" for i in range(300))
    model = wb.load(parse(f"g (float[1000] a0) => (a300) {{ {body} }}"))
    with mock.patch.object(_splitting, "Code", wraps=_splitting.Code) as tried, pytest.raises(wb.WorkbenchError):
        provisioner(7000, 7000).add("f", model)
    assert tried.call_count < 20


def test_evicting_waits_for_a_call_that_is_between_devices():
    (host := provisioner(60e3, 60e3)).add("f", wb.load(chain(0)))
    first, run = host.devices[0], host.devices[0].run
    with ThreadPoolExecutor(1) as pool:

        def run_while_replaced(name, feeds):
            results = run(name, feeds)
            wait([pool.submit(lambda: (host.evict("f"), host.add("f", wb.load(chain(1)))))], timeout=0.5)
            return results

        with mock.patch.object(first, "run", run_while_replaced):
            check(partial(host.run, "f"), chain(0))
    check(partial(host.run, "f"), chain(1))
