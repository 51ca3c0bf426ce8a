import numpy as np
import onnx
import onnx_ir as ir
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from tests.helpers import HOSTILE, allocating_less_than, noise, parse, reference, tiny_chunks, weights_of
from tests.tiers import portion
from workbench.constants import _file

Type = ir.DataType


def on_disk(array, path):
    onnx.save(parse("g () => (float y) { y = Constant<value_float=0.0>() }", w=array), path)
    return wb.load(path).constants["w"]


def test_arithmetic_allocates_nothing():
    big, row = wb.zoo.mistral(layers=1).constants["embedding"], np.ones(32000, np.float32)
    with allocating_less_than(100_000):
        result = (big * 2 + 1).T[::2] / row
        assert "5 pending steps" in str(result)
    assert (result.shape, result.nbytes) == ((2048, 32000), 262_144_000)
    with allocating_less_than(1_000_000):
        np.testing.assert_array_equal(result[:3, -2:], (big[-2:, :6].numpy() * 2 + 1).T[::2])


@pytest.mark.parametrize(
    "expression",
    [
        lambda x: 3 - abs(-x) / 7,
        lambda x: noise(6) * x + noise(5, 1),
        lambda x: x.transpose(-1, 0, 1).reshape(-1, 4)[::-3],
        lambda x: x[1, ..., -2:],
        lambda x: x[2, 3, 4],
        lambda x: x[:, 9:],
        lambda x: x.reshape((20, 6)).T.astype(np.float16) * 0.1,
    ],
)
def test_it_computes_what_numpy_does(expression, tiny):
    array = noise(4, 5, 6)
    np.testing.assert_array_equal(expression(wb.lazy(array)).numpy(), expression(array), strict=True)


@pytest.mark.parametrize(
    ("expression", "cause"),
    [
        (lambda x: x + noise(4), "do not broadcast"),
        (lambda x: x + np.ones(3), "float32 and float64"),
        (lambda x: x.astype(np.int8) * 0.5, "int8 and float64"),
        (lambda x: x.astype(np.int8) + 300, "out of bounds"),
        (lambda x: x.reshape(4), "cannot be reshaped"),
        (lambda x: x.reshape(-1, -1), "is no shape"),
        (lambda x: x.transpose(0, 0), "no order"),
        (lambda x: x[[0, 1]], "integers and slices"),
        (lambda x: x[0, 0, 0], "index"),
        (lambda x: x.astype(complex), "no cast"),
        (lambda x: wb.lazy(["a"]), "takes numbers"),
    ],
)
def test_bad_arguments(expression, cause):
    with pytest.raises(wb.WorkbenchError, match=cause):
        expression(wb.lazy(noise(2, 3)))


@settings(max_examples=portion(300))
@given(st.data(), st.lists(st.integers(1, 5), max_size=5))
def test_any_box_of_any_reshape(data, factors):
    def shape():
        order = data.draw(st.permutations(factors))
        cuts = sorted(data.draw(st.lists(st.integers(0, len(order)), max_size=3)))
        return [int(part.prod()) for part in np.split(np.array(order, int), cuts)]

    array, after = noise(*shape()), shape()
    box = tuple(slice(start := data.draw(st.integers(0, n - 1)), data.draw(st.integers(start + 1, n))) for n in after)
    np.testing.assert_array_equal(wb.lazy(array).reshape(after)[box], array.reshape(after)[box], strict=True)


def test_each_step_rounds():
    assert wb.lazy(np.float32(0.1)).astype(np.float16).astype(np.float32).numpy() == np.float32(0.099975586)
    assert wb.lazy(np.int32(300)).astype(np.int8).astype(np.int32).numpy() == 44
    assert (wb.lazy(np.float16(2048)) + 1 + 1).numpy() == 2048


NARROW = [Type.FLOAT16, Type.BFLOAT16, Type.FLOAT8E4M3FN, Type.FLOAT8E5M2, Type.INT8, Type.INT4, Type.UINT4, Type.BOOL]


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_casts_match_execution(dtype):
    values = np.concatenate([3 * noise(200), np.arange(-7, 7, 0.5, np.float32)])
    values = abs(values) if dtype == Type.UINT4 else np.clip(values, -7, 7)
    text = f"g () => (float[228] y) {{ a = Cast<to={int(dtype)}>(w)  y = Cast<to=1>(a) }}"
    result = wb.lazy(values).astype(dtype.numpy()).astype(np.float32)
    np.testing.assert_array_equal(result, reference(parse(text, 21, w=values), {})["y"])


@pytest.mark.parametrize("dtype", [Type.INT4, Type.UINT4, Type.INT2, Type.FLOAT4E2M1, Type.BFLOAT16], ids=str)
@pytest.mark.parametrize("rows", [101, 102])  # with the second, each row of the result fills whole bytes
def test_narrow_types_stream_from_file_to_file(dtype, rows, tmp_path, tiny):
    weight = np.random.default_rng(0).integers(0, 2, (rows, 47)).astype(dtype.numpy())
    text = "g (float[1] x) => (float[A,B] y) { t = Transpose(w)  s = Slice(t, one, last, one)  y = my.Op(x, s) }"
    proto = parse(text, 25, w=weight, one=[1], last=[-1])
    proto.opset_import.add(domain="my", version=1)
    onnx.save(proto, tmp_path / "in.onnx")
    wb.save(wb.optimize(wb.load(tmp_path / "in.onnx")).model, tmp_path / "out.onnx")
    (tensor,) = onnx.load(tmp_path / "out.onnx").graph.initializer
    np.testing.assert_array_equal(onnx.numpy_helper.to_array(tensor), weight.T[:, 1:-1], strict=True)


@pytest.mark.parametrize(
    "expression",
    [
        lambda x: x.T * 2,
        lambda x: x.T.reshape(211, 199).T,  # no box of the result comes from a small box of the source
        lambda x: x[:199, :199] + x[:199, :199].T,
        lambda x: (y := x[:199, :199] * 3) + y.T,
    ],
)
def test_no_order_of_axes_repeats_the_reading(expression, tmp_path, monkeypatch):
    array, read, real = noise(211, 199), [], _file._read
    constant = expression(on_disk(array, tmp_path / "m.onnx"))

    def counting(file, pieces):
        real(file, pieces := list(pieces))
        read.extend(len(view) for _, view in pieces)

    monkeypatch.setattr(_file, "_read", counting)
    with tiny_chunks(4096):
        np.testing.assert_array_equal(constant.numpy(), expression(array))
    assert sum(read) <= 4 * array.nbytes
    assert max(read) <= 4096


def test_a_short_last_axis_is_not_read_element_by_element(tmp_path, monkeypatch):
    array, calls, real = noise(600, 500, 3), [], _file._read
    constant = on_disk(array, tmp_path / "m.onnx")
    monkeypatch.setattr(_file, "_read", lambda file, pieces: real(file, (calls.append(1) or p for p in pieces)))
    np.testing.assert_array_equal(constant[:, 1:, 1].numpy(), array[:, 1:, 1])
    assert len(calls) < 10


def test_threads_read_one_spilled_step_while_they_write_the_next():
    array = noise(211, 199)
    constant = wb.lazy(array)
    for _ in range(8):
        array, constant = (each.T.reshape(211, 199) for each in (array, constant))
    with tiny_chunks(4096):
        np.testing.assert_array_equal(constant.T.numpy(), array.T)


def test_an_operator_with_no_lazy_form_is_evaluated_and_kept_out_of_memory(tmp_path):
    text = "g (float[1,200] x) => (float[1,200] y) { p = MatMul(a, b)  t = Neg(p)  y = MatMul(x, t) }"
    onnx.save(parse(text, a=noise(200, 200), b=noise(200, 200, seed=1)), tmp_path / "m.onnx")
    result = wb.optimize(wb.load(tmp_path / "m.onnx"))
    assert result.report.runs[-1].pool.live_bytes == 0
    np.testing.assert_allclose(weights_of(result.model)["t"], -noise(200, 200) @ noise(200, 200, seed=1), atol=1e-4)


def test_names_are_escaped():
    proto = parse("g () => (float y) { y = Constant<value_float=0.0>() }", **{HOSTILE: noise(2)})
    constant = wb.load(proto).constants[HOSTILE]
    assert "&lt;script&gt;" in constant._repr_html_()
    assert "\x1b" not in str(constant)
