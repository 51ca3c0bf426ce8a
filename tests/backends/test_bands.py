"""Blocks of layers over bands of rows. The cache is made to look tiny, so that small maps are cut too."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from tests.backends.test_kernels import EPILOGUES, check, options
from tests.helpers import assert_same, dims, noise, parse, reference
from workbench.backends.cpu import _bands, _steps


def is_in_bands(fn):
    return bool(fn.kernels["a"].schedule.band)


windows = st.tuples(st.sampled_from([1, 3, 3, 5]), st.integers(1, 2), st.integers(0, 2), st.integers(0, 2))


def convolution(window, group=1):
    taps, stride, before, after = window
    before, after = min(before, taps - 1), min(after, taps - 1)
    return f"Conv<group={group}, strides=[{stride},{stride}], pads=[{dims([before, before, after, after])}]>"


@pytest.mark.slow
def test_any_block():
    banded = []

    @given(
        st.tuples(st.integers(1, 2), st.integers(1, 5), st.integers(70, 130), st.sampled_from([16, 32, 40, 64, 65])),
        st.tuples(windows, windows),
        st.booleans(),
        st.sampled_from([None, False]),
        st.floats(0.3, 0.7),
        st.sampled_from(EPILOGUES),
        options,
    )
    @settings(max_examples=100)
    def run(x, windows, depthwise, sparse, share, epilogue, options):
        (first, second), wide = windows, 18
        weights = {
            "u": noise(wide, x[1], first[0], first[0], zeros=0.8 * (first[0] == 1)),
            "v": noise(wide, 1 if depthwise else wide, second[0], second[0]) / 9,
            "w": noise(7, wide, 1, 1, zeros=0.8),
            "b": noise(wide),
        }
        before = (
            f"e = {convolution(first)}(x, u, b)  f = Relu(e)  d = {convolution(second, wide if depthwise else 1)}(f, v)"
        )
        between = 4 * wide * x[2] * x[3] / first[1] ** 2 * (1 + 1 / second[1] ** 2)
        options |= {"sparse": sparse, "isa": replace(options["isa"], l2=int(share * between))}
        with mock.patch.multiple(_bands, _WORTH=0, _MOST_REPEATED=9), mock.patch.object(_steps, "_TURN_BYTES", 1):
            fn = check("Conv(d, w)", x, options, epilogue, before, interpret=False, **weights)
        banded.append(is_in_bands(fn))

    run()
    assert sum(banded) > len(banded) / 3


def inverted_residual(outputs="y"):
    text = f"""g (float[1,16,112,112] x) => ({outputs}) {{
        e = Conv(x, u)  d = Conv<group=96, strides=[2,2], pads=[0,0,1,1]>(e, v)  a = Conv(d, w)  y = Relu(a) }}"""
    weights = {"u": noise(96, 16, 1, 1, zeros=0.8), "v": noise(96, 1, 3, 3), "w": noise(24, 96, 1, 1, zeros=0.8)}
    return parse(text, **weights)


@pytest.mark.parametrize("threads", [1, 2])
def test_the_expansion_is_never_whole(threads, tmp_path):
    proto, feeds = inverted_residual(), {"x": noise(1, 16, 112, 112)}
    fn = wb.compile(wb.load(proto), threads=threads, isa=replace(wb.kernels.target(), l2=2**20))
    assert fn.bundle.arena_bytes < 4 * 96 * 112 * 112 * 0.7
    assert_same(fn.run(feeds), reference(proto, feeds))

    timings = [each for each in fn._profile(feeds) if each.multiply_adds]
    assert [each.name for each in timings] == ["e", "d", "a"]
    assert 1 < timings[1].multiply_adds / (96 * 9 * 56 * 56) <= _bands._MOST_REPEATED

    fn.save(tmp_path / "block.wbf")
    np.testing.assert_array_equal(wb.runtime.load(tmp_path / "block.wbf").run(feeds)["y"], fn.run(feeds)["y"])


def test_not_if_what_lies_between_is_needed_elsewhere():
    proto, feeds = inverted_residual("y, d"), {"x": noise(1, 16, 112, 112)}
    fn = wb.compile(wb.load(proto))
    assert not is_in_bands(fn)
    assert_same(fn.run(feeds), reference(proto, feeds))


def test_not_if_they_would_begin_within_a_pixel_of_another_operand():
    """Two rows of the block's result are one pixel of `o`."""
    text = """g (float[1,16,32,3] x, float[1,16,4,4] z) => (y) {
        o = Conv(z, k)  t = Transpose<perm=[0,2,3,1]>(o)  s = Reshape(t, shape)  r = Transpose<perm=[0,3,1,2]>(s)
        e = Conv(x, u)  d = Conv<group=16, pads=[1,1,1,1]>(e, v)  a = Conv(d, w)  y = Add(a, r) }"""
    weights = {"u": noise(16, 16, 1, 1), "v": noise(16, 1, 3, 3), "w": noise(8, 16, 1, 1)}
    proto = parse(text, k=noise(48, 16, 1, 1, zeros=0.95), shape=np.array([1, 32, 3, 8]), **weights)
    fn, feeds = wb.compile(wb.load(proto), passes=[]), {"x": noise(1, 16, 32, 3), "z": noise(1, 16, 4, 4)}
    assert fn.report.layouts["o"].writes == "channels_first"

    def in_bands(rows):
        return fn.with_schedules({"a": wb.kernels.Schedule(layout="channels_last", band=rows)})

    assert_same(in_bands(8).run(feeds), reference(proto, feeds))
    with pytest.raises(wb.WorkbenchError, match="does not lie in rows that a band can take"):
        in_bands(7)
