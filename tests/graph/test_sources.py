"""What may happen to the files that a loaded model still reads."""

import os
import shutil
import time
from pathlib import Path

import psutil
import pytest

import workbench as wb
from tests.helpers import assert_same, noise, parse, saved, weights_of
from workbench.constants import _file
from workbench.graph.io import _side_files

WEIGHTS = {name: noise(40, 40, seed=seed) for seed, name in enumerate("uvw")}
HARMLESS = {
    "chmod": lambda path: path.chmod(0o640),
    "touch": lambda path: os.utime(path, (1, 1)),
    "link": lambda path: os.link(path, path.with_name("link")),
    "rewritten": lambda path: path.write_bytes(path.read_bytes()),
    "checked out again": lambda path: os.replace(shutil.copy(path, path.with_name("copy")), path),
}


@pytest.fixture(params=["m.onnx", "m.onnx.data"])
def source(request, tmp_path):
    """The file that holds the weights."""
    text = "g (float[1,40] x) => (float[1,40] y) { a = MatMul(x, u)  b = MatMul(a, v)  y = MatMul(b, w) }"
    wb.save(wb.load(parse(text, **WEIGHTS)), tmp_path / "m.onnx", side_file=request.param.endswith("data"))
    time.sleep(0.02)  # file times move in ticks
    return tmp_path / request.param


def flip_a_bit(path):
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(1000)
        byte = file.read(1)[0]
        file.seek(1000)
        file.write(bytes([byte ^ 1]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("change", HARMLESS)
def test_the_same_bytes_are_the_same_source(source, tmp_path, change):
    pruned = wb.prune(wb.load(tmp_path / "m.onnx"), 0.5).model
    expected = saved(pruned, tmp_path / "before")
    HARMLESS[change](source)
    assert saved(pruned, tmp_path / "after") == expected


@pytest.mark.posix
@pytest.mark.parametrize("change", HARMLESS)
def test_and_may_be_saved_over(source, tmp_path, change):
    model = wb.load(tmp_path / "m.onnx")
    HARMLESS[change](source)
    wb.save(wb.prune(model, 0.5).model, tmp_path / "m.onnx", side_file=True)
    assert_same(weights_of(model), WEIGHTS, 0)


@pytest.mark.parametrize("sealed", [True, False])
@pytest.mark.parametrize("change", ["chmod", "touch"])
def test_an_edit_does_not_hide_behind_them(source, tmp_path, monkeypatch, change, sealed):
    monkeypatch.setattr(_side_files, "SEALED_AT_ONCE_BYTES", 10**6 * sealed)
    model = wb.load(tmp_path / "m.onnx")
    flip_a_bit(source)
    HARMLESS[change](source)
    for use in (model.to_onnx, lambda: _side_files.seal_sources(model._ir) or model.to_onnx()):
        with pytest.raises(wb.WorkbenchError, match="changed after the model was loaded"):
            use()


def test_an_edit_that_is_undone_during_a_read_is_not_seen(source, tmp_path, monkeypatch):
    model, read = wb.load(tmp_path / "m.onnx"), _file._read

    def meddling(*arguments):
        monkeypatch.setattr(_file, "_read", read)
        flip_a_bit(source)
        read(*arguments)
        flip_a_bit(source)

    monkeypatch.setattr(_file, "_read", meddling)
    assert_same(weights_of(model), WEIGHTS, 0)


def test_a_large_source_is_not_read_until_it_is_sealed(source, tmp_path, monkeypatch):
    monkeypatch.setattr(_side_files, "SEALED_AT_ONCE_BYTES", 0)
    with monkeypatch.context() as patch:
        patch.setattr(_file, "_read", None)
        model = wb.load(tmp_path / "m.onnx")
    _side_files.seal_sources(model._ir)
    HARMLESS["touch"](source)
    assert_same(weights_of(model), WEIGHTS, 0)


@pytest.mark.parametrize("work", [lambda model: wb.prune(model, 0.5), lambda model: wb.quantize(model, layers=["b"])])
def test_costly_work_seals_a_large_source(source, tmp_path, monkeypatch, work):
    monkeypatch.setattr(_side_files, "SEALED_AT_ONCE_BYTES", 0)
    result = work(wb.load(tmp_path / "m.onnx")).model
    expected = saved(result, tmp_path / "before")
    HARMLESS["touch"](source)
    assert saved(result, tmp_path / "after") == expected


@pytest.mark.parametrize("side_file", [False, True])
def test_saving_over_it_where_an_open_file_cannot_be_replaced(source, tmp_path, monkeypatch, side_file):
    """As on Windows."""

    def replace(old, new, replace=os.replace):
        if {Path(file.path) for file in psutil.Process().open_files()} & {Path(old).resolve(), Path(new).resolve()}:
            raise PermissionError(13, "Access is denied")
        replace(old, new)

    monkeypatch.setattr(os, "replace", replace)
    monkeypatch.setattr(_file, "CAN_REPLACE_OPEN_FILES", False)
    model = wb.load(path := tmp_path / "m.onnx")
    for zeros in (0.5, 0.75):
        wb.save(wb.prune(model, zeros, scope="layer", layers="all").model, path, side_file=side_file)
        assert [(each == 0).mean() for each in weights_of(wb.load(path)).values()] == [zeros] * 3
    assert_same(weights_of(model), WEIGHTS, 0)


def test_a_paths_ctime_may_mean_something_else_than_an_open_files(source, tmp_path, monkeypatch):
    """On Windows from Python 3.12, the first is when it was made."""

    def stat(path, stat=os.stat, **options):
        fields, more = stat(path, **options).__reduce__()[1]
        return os.stat_result(fields, more | {"st_ctime_ns": 1})

    monkeypatch.setattr(os, "stat", stat)
    assert source.stat().st_ctime_ns == 1
    assert_same(weights_of(wb.load(tmp_path / "m.onnx")), WEIGHTS, 0)
