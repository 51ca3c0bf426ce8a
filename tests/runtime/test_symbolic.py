"""Which sizes a function takes, and what it says of the others."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import workbench as wb
from tests.decoders import POSITIONS, decoder, encoder, no_past, tokens
from tests.helpers import DATA, HOSTILE, assert_same, noise, parse, reference
from workbench.runtime._code import Code

CONVOLUTION = "g (float[N,3,{0},{0}] x) => (y) {{ c = Conv<pads=[1,1,1,1]>(x, w)  y = Relu(c) }}"


def convolution(side="9"):
    return parse(CONVOLUTION.format(side), w=noise(8, 3, 3, 3))


def compiles():
    return mock.patch.object(Code, "link", autospec=True, side_effect=Code.link)


def check_lengths(run, proto):
    for sizes in [(1, 3), (3, 70), (2, 9)]:
        assert_same(run(tokens(*sizes)), reference(proto, tokens(*sizes)))


@pytest.mark.parametrize(("shapes", "count"), [(None, 0), ({"ids": (1, 3)}, 1), ({"ids": (1, None)}, 1)], ids=str)
def test_one_compile_serves_all_and_so_does_a_second_after_fixed_sizes(shapes, count):
    fn = wb.compile(wb.load(encoder()), shapes)
    with compiles() as spy:
        check_lengths(fn.run, encoder())
    assert spy.call_count == count


def test_fixed_sizes_stay_constants():
    def loops(shapes):
        return wb.compile(wb.load(encoder()), shapes).kernels["q"].loops

    assert [name in loops(None) for name in ("N =", "L =")] == [True, True]
    assert [name in loops({"ids": (2, None)}) for name in ("N =", "L =")] == [False, True]
    assert "L =" not in loops({"ids": (2, 7)})


def test_any_batch_of_images_has_the_kernels_of_one(tmp_path):
    fn, one = (wb.compile(wb.load(convolution()), shapes, threads=2) for shapes in (None, {"x": (1, 3, 9, 9)}))
    assert [kernel.llvm for kernel in fn.kernels] == [kernel.llvm for kernel in one.kernels]
    fn.save(tmp_path / "f.wbf")
    loaded = wb.runtime.load(tmp_path / "f.wbf")
    for batch in (1, 5, 2):
        assert_same(loaded.run(feeds := {"x": noise(batch, 3, 9, 9)}), reference(convolution(), feeds))


def test_images_that_meet_are_not_taken_one_by_one():
    text = "g (float[N,3,9,9] x) => (y) { c = Conv(x, w)  m = ReduceMean<axes=[0]>(c)  y = Sub(c, m) }"
    fn = wb.compile(wb.load(proto := parse(text, w=noise(8, 3, 3, 3))))
    assert fn.fallback_nodes == []
    assert_same(fn.run(feeds := {"x": noise(4, 3, 9, 9)}), reference(proto, feeds))


def test_the_sides_of_an_image_must_be_given():
    with pytest.raises(wb.WorkbenchError, match="the kernel for 'c' needs fixed sizes, so its size must be given"):
        wb.compile(wb.load(convolution("S")))


def test_a_saved_function_takes_any_size_and_other_weights(tmp_path):
    wb.compile_without_constants(wb.load(encoder())).save(tmp_path / "f.wbf")
    fn = wb.runtime.load(tmp_path / "f.wbf")
    fn.collect_constants(wb.load(encoder(1)))
    check_lengths(fn.run, encoder(1))


def test_version_3_opens():
    fn = wb.runtime.load(DATA / "functions" / "symbolic-v3.wbf")
    x = noise(2, 5, 4)
    np.testing.assert_allclose(
        fn.run({"x": x})["y"], x @ np.arange(12).reshape(4, 3) + np.arange(5)[:, None], atol=1e-5
    )


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        (
            tokens(1, POSITIONS + 1),
            r"L = 401, two sizes that meet at the node 'x' differ: L = 401 and min\(400, L\) = 400",
        ),
        (tokens(1, 5) | {"mask": np.ones((1, 7), np.int64)}, "L is 5 in 'ids', and 7 in 'mask'"),
        (tokens(1, 5) | {"ids": np.full((1, 5), 50)}, "The node 'e' was given the index 50, for an axis of 50"),
        (tokens(1, 5) | {"ids": np.zeros(5, np.int64)}, r"'ids' has shape \(5,\)"),
    ],
)
def test_a_size_that_breaks_the_model_is_named(feeds, message, tmp_path):
    (fn := wb.compile(wb.load(encoder()))).save(tmp_path / "f.wbf")
    for each in (fn, wb.runtime.load(tmp_path / "f.wbf")):
        with pytest.raises(wb.WorkbenchError, match=message):
            each.run(feeds)
        check_lengths(each.run, encoder())


@pytest.mark.parametrize("shapes", [((2, 3), (2, 1)), ((2, 0), (2, 0)), ((0, 3), (0, 3))])
def test_sizes_that_broadcast_or_are_empty_get_code_of_their_own(shapes):
    proto = parse("g (float[N,L] a, float[N,M] b) => (y) { y = Add(a, b) }")
    feeds = {name: noise(*shape) for name, shape in zip("ab", shapes, strict=True)}
    assert_same(wb.compile(wb.load(proto)).run(feeds), reference(proto, feeds))


def test_a_size_that_a_constant_or_a_default_suggests_is_not_forced():
    proto = parse("g (float[N,L] x) => (y) { y = Add(x, t) }", t=noise(5))
    assert_same(wb.compile(wb.load(proto)).run(feeds := {"x": noise(2, 1)}), reference(proto, feeds))
    proto = parse("g (float[N,L] x, float[L] b) => (y) { y = Add(x, b) }", b=noise(5))
    assert_same(wb.compile(wb.load(proto)).run(feeds := {"x": noise(2, 7), "b": noise(7)}), reference(proto, feeds))


def test_dividing_by_a_size_of_zero_is_an_error():
    text = "g (float[L] x, float[M] z) => (y) { a = Shape(x)  b = Shape(z)  k = Div(a, b)  y = Mul(k, k) }"
    fn = wb.compile(wb.load(parse(text)))
    assert fn.run({"x": noise(7), "z": noise(2)})["y"] == 9
    with pytest.raises(wb.WorkbenchError, match="M is 0"):
        fn.run({"x": noise(7), "z": noise(0)})


def test_a_sum_of_integers_that_could_overflow_is_refused():
    text = "g (uint8[2,L] a, uint8[L,2] b) => (y) { y = MatMulInteger(a, b) }"
    fn = wb.compile(wb.load(parse(text)))
    assert fn.run({"a": np.full((2, 33025), 255, np.uint8), "b": np.full((33025, 2), 255, np.uint8)})["y"].min() > 2e9
    with pytest.raises(wb.WorkbenchError, match="overflow"):
        fn.run({"a": np.ones((2, 33026), np.uint8), "b": np.ones((33026, 2), np.uint8)})


def test_a_result_past_the_limit_is_refused_at_once():
    fn = wb.compile(wb.load(parse("g (float[L,1] a, float[1,M] b) => (y) { y = Add(a, b) }")))
    with pytest.raises(wb.WorkbenchError, match="past the limit"):
        fn.run({"a": noise(2**18, 1), "b": noise(1, 2**18)})


def test_a_node_without_a_kernel_lies_between_stages():
    text = """g (float[N,L] x) => (y, t) {
        a = Relu(x)  b = Sinh(a)  s = Shape(x)  t = Sign(s)  c = Neg(b)  y = Add(c, a) }"""
    proto = parse(text)
    fn = wb.compile(wb.load(proto))
    assert fn.fallback_nodes == ["b", "t"]
    for shape in [(2, 3), (1, 20)]:
        assert_same(fn._instance.run(feeds := {"x": noise(*shape)}), reference(proto, feeds))


def test_the_name_of_a_size_is_only_text():
    proto = parse("g (float[2,L] x) => (y) { m = ReduceMean(x)  y = Sub(x, m) }")
    proto.graph.input[0].type.tensor_type.shape.dim[1].dim_param = HOSTILE
    fn = wb.compile(wb.load(proto))
    assert_same(fn.run(feeds := {"x": noise(2, 5)}), reference(proto, feeds))
    shown = [fn.program._repr_html_(), fn.bundle._repr_html_(), *(kernel.loops + kernel.llvm for kernel in fn.kernels)]
    assert not any("<script>" in text or "\x1b" in text for text in shown)


def test_threads_call_with_different_sizes():
    fn, proto = wb.compile(wb.load(encoder()), threads=2), encoder()
    feeds = [tokens(1 + length % 3, length) for length in range(1, 200, 13)]
    with ThreadPoolExecutor(3) as pool:
        for found, each in zip(pool.map(fn.run, feeds), feeds, strict=True):
            assert_same(found, reference(proto, each))


def test_the_plan_keeps_live_buffers_apart_at_every_size():
    fn = wb.compile_without_constants(wb.load(encoder()))
    for sizes in [(1, 1), (3, 7), (1, 400)]:
        bundle = fn.bundle_for({"ids": sizes})
        own = [symbol for symbol in bundle.symbols if symbol.region == "activations"]
        assert bundle.sizes == dict(zip("NL", sizes, strict=True))
        assert all(x.offset % 64 == 0 and x.offset + x.size <= bundle.arena_bytes for x in own)
        for a, b in ((a, b) for a in own for b in own if a is not b and a.first <= b.first <= a.last):
            assert a.offset + a.size <= b.offset or b.offset + b.size <= a.offset


def test_a_device_counts_the_largest_call():
    device = wb.runtime.Device("board", 2e6)
    host = wb.runtime.Provisioner([device])
    host.add("net", wb.load(encoder()))
    before = device.used
    check_lengths(lambda feeds: host.run("net", feeds), encoder())
    assert device.used == wb.compile(wb.load(encoder())).bundle_for({"ids": (3, 70)}).total_bytes > before
    with pytest.raises(wb.WorkbenchError, match=r"With N = 9, L = 300, the function 'net' needs [\d,]+ bytes more"):
        host.run("net", tokens(9, 300))
    host.collect_constants("net", wb.load(encoder(1)))
    check_lengths(lambda feeds: host.run("net", feeds), encoder(1))


# A decoder's cache


def steps(batch, counts):
    """The feeds of each, the past that goes with them, and ONNX Runtime's results."""
    past, length = no_past(batch), 0
    for count in counts:
        wanted = reference(decoder(), (feeds := tokens(batch, count, length)) | past)
        yield feeds, past, wanted
        past, length = {"past_k": wanted["present_k"], "past_v": wanted["present_v"]}, length + count


@pytest.mark.parametrize("batch", [1, 3])
def test_a_cache_gives_what_passing_the_past_does(batch):
    fn = wb.compile(wb.load(decoder()), threads=2)
    cache = fn.cache()
    assert fn.fallback_nodes == []
    for feeds, past, wanted in steps(batch, [5, 1, 1, 20, 229, 1, 1, 7]):
        assert_same(found := fn.run(feeds | past), wanted)
        assert all(array.flags.c_contiguous for array in found.values())
        assert_same(cache.run(feeds), {"y": wanted["y"]})
    assert cache.length == 265


def test_a_step_touches_only_its_own_part_of_the_cache():
    fn = wb.compile(wb.load(decoder()))
    cache, written = fn.cache(), []
    for feeds, _, _ in steps(1, [100, 1]):
        cache.run(feeds)
        written.append(cache._rooms["past_k"].address)
    assert written[0] == written[1]
    timings = {
        each.name: each for each in fn._profile(tokens(1, 1, 300) | dict.fromkeys(no_past(1), noise(1, 2, 300, 16)))
    }
    reading = [name for name, each in timings.items() if each.bytes_touched >= 4 * 2 * 300 * 16]
    assert reading == ["places", "s"]  # the first for its table


def test_a_cache_goes_back_and_survives_a_failure():
    cache, (first, second) = wb.compile(wb.load(decoder()), {"ids": (2, 1)}, backend="cpu").cache(), steps(2, [6, 1])
    cache.run(first[0])
    for wrong, message in [
        (tokens(1, 1, 6), "N is 2 in the cache, and 1 in the feeds"),
        (tokens(2, 2, 3), r"T = 5"),
        (tokens(2, 395, 6), "The node 'places' was given the index 400"),
        (second[0] | second[1], "past_k"),
    ]:
        with pytest.raises(wb.WorkbenchError, match=message):
            cache.run(wrong)
    for _ in range(2):
        assert_same(cache.run(second[0]), {"y": second[2]["y"]})
        cache.rewind(6)
    with pytest.raises(wb.WorkbenchError, match="from 0 to 6, not 7"):
        cache.rewind(7)
    cache.rewind()
    for feeds, _, wanted in steps(1, [3, 1]):
        assert_same(cache.run(feeds), {"y": wanted["y"]})


def test_a_long_cache_whose_batch_has_another_name():
    text = """g (float[B,P,4] p, float[N,L,4] x, int64[N,T] mask) => (y, kept, places, count) {
        kept = Concat<axis=1>(p, x)  y = Relu(kept)  places = CumSum(mask, one)  count = Size(p) }"""
    cache, x = wb.compile(wb.load(parse(text, one=1))).cache(), noise(2, 5001, 4)
    for start, stop in [(0, 5000), (5000, 5001)]:
        found = cache.run({"x": x[:, start:stop], "mask": np.ones((2, stop), np.int64)})
        np.testing.assert_array_equal(found["y"], x[:, :stop].clip(0))
        assert (found["places"][1, -1], found["count"]) == (stop, 8 * start)


def test_a_function_without_a_cache_says_so():
    with pytest.raises(wb.WorkbenchError, match="has no cache"):
        wb.compile(wb.load(encoder())).cache()
