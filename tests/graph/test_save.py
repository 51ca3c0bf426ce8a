import errno
import os

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import workbench as wb
from tests.helpers import assert_same, contents, noise, parse, reference, weights_of
from workbench.graph.io import _save

X = {"x": noise(1, 40)}


def model(seed=0):
    text = "g (float[1,40] x) => (float[1,33] y) { t = Neg(w)  a = MatMul(x, t)  y = MatMul(a, v) }"
    return wb.load(parse(text, w=noise(40, 31, seed=seed), v=noise(31, 33, seed=seed)))


@pytest.mark.parametrize("side_file", [False, True])
def test_round_trip(tmp_path, side_file):
    wb.save(wb.optimize(model()).model, tmp_path / "m.onnx", side_file=side_file)
    assert sorted(contents(tmp_path)) == ["m.onnx", "m.onnx.data"][: 1 + side_file]
    onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
    assert_same(reference(tmp_path / "m.onnx", X), reference(model(), X))
    assert_same(weights_of(wb.load(tmp_path / "m.onnx")), {"v": noise(31, 33), "t": -noise(40, 31)}, 0)


def test_weights_too_large_for_one_file_go_aside_and_are_aligned(tmp_path, monkeypatch):
    monkeypatch.setattr(_save, "PROTOBUF_LIMIT", 100)
    wb.save(model(), tmp_path / "m.onnx")
    tensors = onnx.load(tmp_path / "m.onnx", load_external_data=False).graph.initializer
    assert [onnx.external_data_helper.ExternalDataInfo(tensor).offset for tensor in tensors] == [0, 4992]


@pytest.mark.parametrize("dtype", [ir.DataType.INT4, ir.DataType.BFLOAT16, ir.DataType.BOOL])
def test_unusual_types_survive_a_side_file(tmp_path, dtype):
    weight = (np.arange(3001) % 7).astype(dtype.numpy())
    wb.save(
        wb.load(parse("g () => (float[3001] y) { y = Cast<to=1>(w) }", 21, w=weight)),
        tmp_path / "m.onnx",
        side_file=True,
    )
    assert (tmp_path / "m.onnx.data").stat().st_size > 1024
    np.testing.assert_array_equal(weights_of(wb.load(tmp_path / "m.onnx"))["w"], weight, strict=True)


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()], ids=repr)
@pytest.mark.parametrize(
    ("existing", "call", "nth"),
    [(True, "fsync", nth) for nth in (1, 2, 3, 4)]
    + [(True, "replace", nth) for nth in (1, 2, 3, 4, 5)]
    + [(False, "replace", nth) for nth in (1, 2)],
)
def test_a_failed_save_leaves_the_old_files_whole(tmp_path, monkeypatch, existing, failure, call, nth):
    if existing:
        wb.save(model(), tmp_path / "m.onnx", side_file=True)
    before, calls, real = contents(tmp_path), [], getattr(os, call)

    def failing(*arguments):
        calls.append(arguments)
        if len(calls) == nth:
            raise failure
        return real(*arguments)

    monkeypatch.setattr(os, call, failing)
    with pytest.raises(wb.WorkbenchError if isinstance(failure, OSError) else KeyboardInterrupt):
        wb.save(model(seed=1), tmp_path / "m.onnx", side_file=True)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("side_file", [False, True])
def test_saving_over_the_source_is_right(tmp_path, side_file):
    path = tmp_path / "m.onnx"
    wb.save(model(), path, side_file=side_file)
    source = wb.load(path)
    folded = wb.optimize(source).model
    for _ in range(2):  # the second time, what it reads has lost its name
        wb.save(folded, path, side_file=side_file)
        assert_same(reference(path, X), reference(model(), X))
    assert_same(weights_of(source), weights_of(model()), 0)


def test_another_live_models_side_file_is_not_overwritten(tmp_path):
    wb.save(model(), tmp_path / "m.onnx", side_file=True)
    other = wb.load((tmp_path / "m.onnx").rename(tmp_path / "other.onnx"))
    with pytest.raises(wb.WorkbenchError, match="still reads its weights"):
        wb.save(model(seed=1), tmp_path / "m.onnx", side_file=True)
    assert_same(reference(other, X), reference(model(), X))

    del other
    wb.save(model(seed=1), tmp_path / "m.onnx", side_file=True)
    assert_same(reference(tmp_path / "m.onnx", X), reference(model(seed=1), X), 0)


def test_a_text_that_would_lose_an_attribute_is_refused(tmp_path):
    default = parse("""g (float[1] x) => (float[1] y) { y = my.F(x) }
        <domain: "my", opset_import: ["": 17]> F <kept: float = 0.5> (i) => (o) { o = Elu<alpha: float = @kept>(i) }""")
    listing = parse("g (float[1] x) => (float[1] y) { y = my.G(x) }")
    listing.graph.node[0].attribute.append(onnx.helper.make_attribute("kept", [onnx.numpy_helper.from_array(noise(1))]))
    for proto in (default, listing):
        proto.opset_import.add(domain="my", version=1)
        with pytest.raises(wb.WorkbenchError, match="would lose the attribute 'kept'"):
            wb.save(wb.load(proto), tmp_path / "m.onnxtxt")


def test_bad_destinations(tmp_path):
    for path, cause in ((tmp_path, "is a folder"), (tmp_path / "no" / "m.onnx", "does not exist"), (None, "path")):
        with pytest.raises(wb.WorkbenchError, match=cause):
            wb.save(model(), path)


@pytest.mark.parametrize(
    ("name", "cause"),
    [pytest.param("m" * 253, "too long", marks=pytest.mark.posix), ("a\0b", "null"), ("\udcff", "UTF-8")],
)
def test_bad_names(tmp_path, name, cause):
    with pytest.raises(wb.WorkbenchError, match=cause):
        wb.save(model(), tmp_path / name, side_file=True)
    assert not contents(tmp_path)


@pytest.mark.posix
def test_permissions_are_kept(tmp_path):
    (tmp_path / "m.onnx").touch(0o600)
    wb.save(model(), tmp_path / "m.onnx")
    assert (tmp_path / "m.onnx").stat().st_mode & 0o777 == 0o600
