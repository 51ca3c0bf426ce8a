"""A process is killed at each step of writing, on file systems that can do more or less."""

import errno
import itertools
import os
import signal

import onnx
import pytest

import workbench as wb
from tests.forking import in_a_child
from tests.graph.test_save import X
from tests.helpers import contents, noise, parse, reference, saved
from workbench import _files, _staging
from workbench.graph.io import _load, _save

pytestmark = pytest.mark.posix


def version(number):
    """The weights of one version fit the graph of the other."""
    text = f"g (float[1,40] x) => (float[1,33] y) {{ t = {('Neg', 'Abs')[number]}(w)  y = MatMul(x, t) }}"
    return wb.load(parse(text, w=noise(40, 33, seed=number)))


def answer(model):
    return reference(model, X)["y"].tobytes()


def killed_at(step, action):
    """Whether it got as far as that change to a name."""

    def doomed():
        count = itertools.count()

        def counted(call):
            return lambda *a, **k: os.kill(os.getpid(), signal.SIGKILL) if next(count) == step else call(*a, **k)

        os.replace, os.unlink = counted(os.replace), counted(os.unlink)
        action()

    code = in_a_child(doomed)
    assert code in (0, -signal.SIGKILL)
    return bool(code)


@pytest.fixture(params=["usual", "no nameless files", "no links", "large"])
def system(request, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    if request.param == "no nameless files":
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    elif request.param == "no links":
        monkeypatch.setattr(os, "link", refuse)
    elif request.param == "large":
        monkeypatch.setattr(_files, "_MOST_COPIED_BYTES", 0)
    return request.param


@pytest.mark.slow
def test_a_model_and_its_side_file_change_as_one(tmp_path, system):
    old, new = version(0), version(1)
    versions, clean, seen = {answer(old): "old", answer(new): "new"}, saved(new, tmp_path / "new", side_file=True), []
    for step in itertools.count():
        saved(old, folder := tmp_path / str(step), side_file=True)
        path = folder / "m.onnx"
        if not killed_at(step, lambda path=path: wb.save(new, path, side_file=True)):
            break
        left = wb.load(path)
        (found,) = {answer(path), answer(left), answer(path if system == "large" else onnx.load(path))}
        seen.append(versions[found])
        wb.save(new, path, side_file=True)
        assert contents(folder) == clean
        assert answer(left) == found
    assert contents(folder) == clean
    assert [name for name, _ in itertools.groupby(seen)] == ["old", "new"]


def test_a_second_kill_and_then_a_single_file(tmp_path):
    wb.save(version(0), path := tmp_path / "m.onnx", side_file=True)
    assert killed_at(3, lambda: wb.save(version(1), path, side_file=True))
    assert killed_at(1, lambda: wb.save(version(0), path, side_file=True))
    wb.save(version(0), tmp_path / "other.onnx")
    assert answer(path) == answer(version(1))
    wb.save(wb.load(path), path)
    assert sorted(contents(tmp_path)) == ["m.onnx", "other.onnx"]
    assert answer(path) == answer(version(1))


@pytest.mark.parametrize("stop", ["SIGHUP", "SIGKILL"])
def test_a_kill_while_writing_leaves_no_lasting_litter(tmp_path, system, stop):
    def doomed():
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        _save.write = lambda *_: os.kill(os.getpid(), getattr(signal, stop))
        wb.save(version(0), tmp_path / "m.onnx", side_file=True)

    assert in_a_child(doomed) == -getattr(signal, stop)
    assert len(os.listdir(tmp_path)) == (not hasattr(os, "O_TMPFILE"))
    wb.save(version(0), tmp_path / "other.onnx")
    assert os.listdir(tmp_path) == ["other.onnx"]


@pytest.mark.parametrize("step", [0, 1, 2])
def test_no_file_of_several_is_ever_missing(tmp_path, step):
    _files.write_contents({tmp_path / name: b"old" for name in "abc"})
    assert killed_at(step, lambda: _files.write_contents({tmp_path / name: b"new" for name in "abc"}))
    _files.write_bytes(tmp_path / "d", b"")
    assert contents(tmp_path) == {name: b"new" if at < step else b"old" for at, name in enumerate("abc")} | {"d": b""}


def test_only_what_a_dead_process_left_is_cleared(tmp_path):
    (outside := tmp_path / "outside" / "files").mkdir(parents=True)
    (outside.parent / ".lock").write_text("locked")
    (tmp_path / f".workbench-{'0' * 32}.partial").symlink_to(outside.parent)
    for name in (".notes.partial", "m.onnx.old.data", "m.onnx.interim-mine.data", f".workbench-{'1' * 32}.partial"):
        (tmp_path / name).touch()
    with _staging.scratch_folder(tmp_path) as live:
        before = set(tmp_path.rglob("*"))
        assert in_a_child(lambda: wb.save(version(0), tmp_path / "m.onnx", side_file=True)) == 0
        wb.save(version(1), tmp_path / "m.onnx", side_file=True)
        assert set(tmp_path.rglob("*")) == before | {tmp_path / "m.onnx", tmp_path / "m.onnx.data"}
    assert not live.parent.exists()


def test_a_save_in_the_middle_of_a_load_is_noticed(tmp_path, monkeypatch):
    wb.save(version(0), path := tmp_path / "m.onnx", side_file=True)
    new, attach = version(1), _load.attach_weights
    monkeypatch.setattr(_load, "attach_weights", lambda *given: wb.save(new, path, side_file=True) or attach(*given))
    with pytest.raises(wb.WorkbenchError, match="replaced while it was being loaded"):
        wb.load(path)
