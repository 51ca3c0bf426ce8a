"""The tables here are facts about zDNN's and onnx-mlir's format."""

import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from tests.helpers import allocating_less_than, noise, shared_data, tiny_chunks
from tests.tiers import portion

RANKS = {"1D": 1, "2D": 2, "2DS": 2, "3D": 3, "3DS": 3, "4D": 4, "NHWC": 4, "NCHW": 4, "HWCK": 4}
LARGEST = 8_573_157_376


def codes(array, layout="1D"):
    return np.frombuffer(wb.stickify(array, layout).tobytes(), ">u2")


def offsets(shape, layout):
    """Where each element went. A DLFloat16 holds 9 bits exactly, so an element's number takes two tensors."""
    numbers = np.arange(math.prod(shape)).reshape(shape)
    low, high = (codes(1 + digit / 512, layout).astype(int) for digit in (numbers % 512, numbers // 512))
    (places,) = np.nonzero(low)
    assert len(places) == numbers.size  # so all the padding is zero
    return 2 * places[np.argsort((high[places] - 0x3E00) * 512 + low[places] - 0x3E00)]


def test_every_upstream_offset():
    if (folder := shared_data("vectors")) is None:
        pytest.skip("WORKBENCH_TEST_DATA does not name a folder with vectors/ in it")
    cases = json.loads((folder / "ztensor-offsets.json").read_text())
    assert len(cases) >= 29
    for case in cases:
        assert offsets(case["shape"], case["layout"]).tolist() == case["offsets"], (case["layout"], case["shape"])


@pytest.mark.parametrize(
    ("layout", "shape", "index", "offset", "size"),
    [
        ("2D", (2, 3), (1, 2), 132, 4096),
        ("2DS", (2, 3), (1, 2), 4100, 8192),
        ("NHWC", (2, 3, 33, 129), (1, 2, 32, 128), 143360, 147456),
        ("NCHW", (2, 129, 3, 33), (1, 64, 1, 5), 107136, 147456),
        ("HWCK", (2, 3, 33, 129), (0, 1, 0, 64), 57344, 147456),
        ("1D", (130,), (129,), 8194, 12288),
        ("3D", (2, 40, 70), (1, 33, 5), 12426, 32768),
        ("3DS", (2, 40, 70), (1, 33, 5), 20618, 32768),
    ],
)
def test_known_offsets(layout, shape, index, offset, size):
    assert offsets(shape, layout).reshape(shape)[index] == offset
    data = wb.stickify(np.zeros(shape), layout)
    assert (data.nbytes, data.padding_bytes) == (size, size - 2 * math.prod(shape))


@pytest.mark.parametrize(
    ("bits", "code"),
    [
        (0x00000000, 0x0000),
        (0x80000000, 0x8000),
        (0x3F800000, 0x3E00),
        (0x40A00000, 0x4280),
        (0x3DCCCCCD, 0x3733),
        (0x477FE000, 0x5E00),
        (0x3F802000, 0x3E01),  # a tie goes away from zero
        (0xBF802000, 0xBE01),
        (0x3F801FFF, 0x3E00),
        (0x3FFFE000, 0x4000),
        (0x2EDBE6FF, 0x0000),
        (0x30000000, 0x0000),
        (0x30004000, 0x0001),
        (0x4FFF8000, 0x7FFE),
        (0x4FFFA000, 0x7FFE),
        (0xFF7FFFEE, 0xFFFE),
        (0x7F800000, 0x7FFE),
        (0x7FC00000, 0x7FFF),
    ],
)
def test_known_codes(bits, code):
    assert codes(np.array([bits], np.uint32).view(np.float32))[0] == code


def test_every_code_decodes_by_the_formula_and_encodes_back():
    every = np.arange(2**16)
    sign, exponent, fraction = every >> 15, every >> 9 & 63, every & 511
    expected = (1 - 2 * sign) * 2.0 ** (exponent - 31) * (1 + fraction / 512)
    expected[[0, 0x8000, 0x7FFF, 0xFFFF]] = 0, -0.0, np.nan, np.nan
    values = wb.unstickify(every.astype(">u2").tobytes(), "2D", (1024, 64))
    np.testing.assert_array_equal(values.ravel(), expected)
    np.testing.assert_array_equal(codes(values, "2D"), every)


@settings(max_examples=portion(40))
@given(st.sampled_from(list(RANKS)), st.permutations([1, 2, 35, 67]), st.sampled_from([2**13, 2**15]))
def test_pages_come_in_order_and_unstickify(layout, sizes, tile):
    array = noise(*sizes[: RANKS[layout]])
    whole = wb.stickify(array, layout).tobytes()
    with tiny_chunks(max(tile, len(whole) // 16)):
        data = wb.stickify(array, layout)
        assert list(data.pages()) == [whole[start : start + 4096] for start in range(0, len(whole), 4096)]
        np.testing.assert_allclose(back := wb.unstickify(data), array, rtol=2**-10, atol=2**-30, strict=True)
    np.testing.assert_array_equal(wb.unstickify(whole, layout, array.shape), back)


@tiny_chunks(8192)
def test_clamped_values_are_counted_once():
    array = noise(40, 70)
    array[0, :5], array[39, 69] = [np.inf, -np.inf, np.nan, LARGEST, 1e10], -1e30
    data = wb.stickify(array, "2D")
    next(data.pages())
    assert data.clamped == 4
    back = wb.unstickify(data)
    assert data.clamped == 4
    np.testing.assert_array_equal(back[0, :5], [LARGEST, -LARGEST, np.nan, LARGEST, LARGEST])


def test_the_first_page_of_a_large_constant_takes_little_memory():
    big = wb.zoo.mistral(layers=1).constants["embedding"]
    with allocating_less_than(30e6):
        page = next(wb.stickify(big.T * 2, "2D").pages())
    assert page == wb.stickify(2 * big[:64, :32].numpy().T, "2D").tobytes()


def test_an_empty_tensor():
    data = wb.stickify(np.zeros((0, 3)), "2D")
    assert (data.tobytes(), list(data.pages()), data.clamped, wb.unstickify(data).shape) == (b"", [], 0, (0, 3))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: wb.stickify(noise(2, 3), "NHCW"), "Unknown layout"),
        (lambda: wb.stickify(noise(2, 3), "3DS"), "rank 3"),
        (lambda: wb.stickify([1j], "1D"), "no cast"),
        (lambda: wb.unstickify(bytes(4096)), "give their layout"),
        (lambda: wb.unstickify(bytes(100), "1D", [3]), "takes 4096 bytes, not 100"),
    ],
)
def test_bad_arguments(call, cause):
    with pytest.raises(wb.WorkbenchError, match=cause):
        call()
