import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import workbench as wb
from tests.helpers import assert_same, noise, parse, reference, small_network

SHAPE = (2, 3, 12, 12)
X = noise(*SHAPE)


@pytest.fixture(scope="module", params=["cpu", "interpreter"])
def fn(request):
    return wb.compile(wb.load(small_network()), {"x": SHAPE}, backend=request.param, threads=2)


def unaligned(array):
    copy = np.frombuffer(bytearray(array.nbytes + 1), array.dtype, offset=1).reshape(array.shape)
    copy[...] = array
    assert not copy.flags.aligned
    return copy


@pytest.mark.parametrize(
    "array",
    [
        np.asfortranarray(X),
        X[:, ::-1, :, ::-1],
        np.repeat(X, 2, axis=3)[..., ::2],
        np.broadcast_to(np.float32(0.5), SHAPE),
        np.frombuffer(X.tobytes(), np.float32).reshape(SHAPE),
        unaligned(X),
        X.astype(">f4"),
    ],
    ids="fortran reversed strided broadcast read-only unaligned big-endian".split(),
)
def test_any_layout_of_a_feed_works(fn, array):
    before = np.array(array, np.float32, order="C")
    assert_same(fn.run({"x": array}), reference(small_network(), {"x": before}))
    np.testing.assert_array_equal(array, before)


@pytest.mark.parametrize(
    ("feeds", "cause"),
    [
        ({"X": X}, "Unknown input 'X'.*'x'"),
        ({"x": X, "extra": X}, "Unknown input 'extra'"),
        ({}, "No feed for the input 'x'"),
        ({"x": X.astype(np.float64)}, "'x' has type float64, but the model takes float32"),
        ({"x": None}, "'x' has type object"),
        ({"x": [[1], [2, 3]]}, "'x' is not an array"),
        ({"x": X[0]}, r"'x' has shape \(3, 12, 12\).*\(2, 3, 12, 12\)"),
        ({"x": X[:, :2]}, r"\(2, 2, 12, 12\) does not fit the input 'x', float32\[N, 3, 12, 12\]"),
        (X, "dict of arrays"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_feeds(fn, feeds, cause):
    with pytest.raises(wb.WorkbenchError, match=cause):
        fn.run(feeds)


@pytest.mark.parametrize("backend", ["cpu", "interpreter"])
def test_outputs_are_the_callers(backend):
    text = """g (float[2,3] x) => (float[2,3] a, float[2,3] b, float[6] c, float[2,3] x, float[3] d, float[3] w) {
        a = Relu(x)  b = Identity(a)  c = Reshape(x, flat)  d = Neg(w) }"""
    proto, x = parse(text, w=noise(3), flat=[6]), noise(2, 3)
    function, expected = wb.compile(wb.load(proto), backend=backend), reference(proto, {"x": x.copy()})
    earlier = function.run({"x": x})
    for name, array in function.run({"x": x}).items():
        np.testing.assert_array_equal(array, expected[name])
        array[...] = 99
    assert_same(earlier, expected)
    assert_same(function.run({"x": x}), expected)


def test_calls_from_several_threads(fn):
    inputs = [noise(*SHAPE, seed=seed) for seed in range(8)]
    expected = [reference(small_network(), {"x": x}) for x in inputs]
    with ThreadPoolExecutor(8) as pool:
        for index, outputs in enumerate(pool.map(lambda i: fn.run({"x": inputs[i % 8]}), range(800))):
            assert_same(outputs, expected[index % 8])


def test_compiling_from_several_threads():
    def run(batch):
        feeds = {"x": noise(batch, 3, 12, 12)}
        assert_same(wb.compile(model, {"x": feeds["x"].shape}).run(feeds), reference(small_network(), feeds))

    model = wb.load(small_network())
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run, range(11, 15)))


@pytest.mark.slow
def test_threads_change_no_bit(fashion):
    feeds, model = {"image": noise(8, 3, 64, 64)}, wb.prune(fashion, 0.8).model
    function = wb.compile(model, {"image": (8, 3, 64, 64)}, threads=5)
    first = function.run(feeds)
    for _ in range(100):
        assert_same(function.run(feeds), first, 0)


def test_helpers_end_with_their_function():
    before = set(threading.enumerate())
    function = wb.compile(wb.load(small_network()), {"x": SHAPE}, threads=3)
    function.run({"x": X})
    helpers = [thread for thread in set(threading.enumerate()) - before if "helper" in thread.name]
    assert len(helpers) == 2
    del function
    gc.collect()
    for helper in helpers:
        helper.join(30)
        assert not helper.is_alive()


def test_an_empty_optional_passes_through():
    proto = parse("g (optional(float[2]) o, float[2] x) => (optional(float[2]) o, float[2] y) { y = Neg(x) }")
    assert wb.compile(wb.load(proto)).run({"o": None, "x": noise(2)})["o"] is None
