"""Weights stay on disk from loading to saving."""

import os
import signal
import threading
import time

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import workbench as wb
from tests.helpers import allocating_less_than, contents, noise, parse, saved, tiny_chunks, weights_of
from workbench.constants import _stream


def everywhere():
    """Large tensors in each place and form that a file can have them."""
    text = """g (bool c, float[500] x) => (float[500] y) {
        k = Constant<value = float {0}>()
        z = If(c) <then_branch = a () => (float[500] p) { p = Add(k, inner) },
                   else_branch = b () => (float[500] q) { q = Add(raw, typed) }>
        y = my.Shift(z) }
        <domain: "my", opset_import: ["": 17]> Shift (i) => (o) { s = Constant<value = float {0}>()  o = Add(i, s) }"""
    proto = parse(text, raw=noise(500), whole=np.arange(500))
    proto.opset_import.add(domain="my", version=1)
    proto.graph.initializer.append(helper.make_tensor("typed", TensorProto.FLOAT, [500], noise(500, seed=1)))
    proto.graph.initializer.append(helper.make_tensor("varints", TensorProto.INT64, [900], range(900)))
    proto.graph.initializer[0].doc_string = "a note"
    proto.graph.node[0].attribute[0].t.CopyFrom(numpy_helper.from_array(noise(500, seed=2)))
    proto.graph.node[1].attribute[0].g.initializer.append(numpy_helper.from_array(noise(500, seed=3), "inner"))
    proto.functions[0].node[0].attribute[0].t.CopyFrom(numpy_helper.from_array(noise(500, seed=4)))
    return proto


def test_a_single_file_is_read_and_written_as_protobuf_would(tmp_path):
    onnx.save(everywhere(), tmp_path / "in.onnx")
    model = wb.load(tmp_path / "in.onnx")
    places = {name: str(constant).split("  ")[-1] for name, constant in model.constants.items()}
    assert places == dict.fromkeys(["raw", "whole", "typed", "k"], "in a file") | {"varints": "in memory"}
    with tiny_chunks():
        written = saved(model, tmp_path / "out")["m.onnx"]
    expected = model.to_onnx()
    expected.graph.initializer[-1].CopyFrom(numpy_helper.from_array(np.arange(900), "varints"))  # it is saved raw
    assert written == expected.SerializeToString(deterministic=True)
    assert written == saved(wb.load(everywhere()), tmp_path / "direct")["m.onnx"]
    np.testing.assert_array_equal(weights_of(model)["typed"], noise(500, seed=1))


def test_every_tensor_can_go_to_the_side_file_and_back(tmp_path):
    files = saved(wb.load(everywhere()), tmp_path / "aside", side_file=True)
    assert len(files["m.onnx"]) < 2000
    assert saved(wb.load(tmp_path / "aside" / "m.onnx"), tmp_path / "a") == saved(wb.load(everywhere()), tmp_path / "b")


@pytest.mark.slow
@pytest.mark.parametrize("side_file", [False, True])
@pytest.mark.parametrize("stickify", [False, True])
def test_memory_does_not_follow_the_size(tmp_path, side_file, stickify):
    wb.save(wb.zoo.gpt2(1, 1024, vocabulary=10), tmp_path / "in.onnx", side_file=side_file)  # 54 MB
    with tiny_chunks(2**18), allocating_less_than(6e6):
        wb.save(wb.optimize(wb.load(tmp_path / "in.onnx"), stickify=stickify).model, tmp_path / "out.onnx")
    assert (tmp_path / "out.onnx").stat().st_size > 25e6


@pytest.mark.parametrize("change", ["edited", "edited with its time kept", "truncated", "replaced", "deleted"])
def test_a_single_file_that_changed_is_an_error(tmp_path, change):
    onnx.save(everywhere(), path := tmp_path / "in.onnx")
    model, before = wb.load(path), path.stat()
    time.sleep(0.02)  # file times move in ticks
    if change in ("replaced", "deleted"):
        path.unlink()
    if change != "deleted":
        path.write_bytes(bytes(100 if change == "truncated" else before.st_size))
    if change == "edited with its time kept":
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    files, cause = contents(tmp_path), ": No such file" if change == "deleted" else " changed"
    for use in (model.to_onnx, model.constants["raw"].numpy, lambda: wb.save(model, tmp_path / "out.onnx")):
        with pytest.raises(wb.WorkbenchError, match=rf"in\.onnx'{cause}"):
            use()
    assert contents(tmp_path) == files


@pytest.fixture
def old_output(tmp_path):
    wb.save(wb.zoo.gpt2(1, 8, vocabulary=8), tmp_path / "m.onnx", side_file=True)
    return contents(tmp_path)


@pytest.mark.parametrize("side_file", [False, True])
@pytest.mark.posix
def test_a_write_that_the_system_refuses_halfway(tmp_path, old_output, side_file):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, limits[1]))
    try:
        with pytest.raises(wb.WorkbenchError, match="Nothing was changed"):
            wb.save(wb.zoo.gpt2(2, 128, vocabulary=8), tmp_path / "m.onnx", side_file=side_file)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path) == old_output


@pytest.mark.posix
def test_ctrl_c_halfway_stops_the_threads_and_leaves_nothing(tmp_path, old_output, monkeypatch):
    copies, copy, threads = [], _stream._copy, threading.active_count()

    def interrupted(*arrays):
        copies.append(1)
        if len(copies) == 5:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return copy(*arrays)

    monkeypatch.setattr(_stream, "_copy", interrupted)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        with pytest.raises(KeyboardInterrupt):
            wb.save(wb.zoo.gpt2(20, 128, vocabulary=8), tmp_path / "m.onnx", side_file=True)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert len(copies) < 30
    assert threading.active_count() <= threads
    assert contents(tmp_path) == old_output


def test_a_model_larger_than_the_disk_is_refused_at_once(tmp_path):
    with pytest.raises(wb.WorkbenchError, match=r"the disk has .* free"):
        wb.save(wb.zoo.gpt2(100, 2**20), tmp_path / "m.onnx")
    assert not contents(tmp_path)
