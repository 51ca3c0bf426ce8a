"""The explorer's Python end."""

import gc
import json
import os
import runpy
import shlex
import sys
import threading
import weakref
from unittest import mock

import matplotlib
import numpy as np
import onnx
import psutil
import pytest

import workbench as wb
from tests.helpers import contents, irregular_graph, noise, op_types, parse, small_network
from tests.measure.test_trials import branching, define_slip
from workbench.cli import main
from workbench.graph._drawing import Drawing, marks_of
from workbench.graph._outline import folds_of
from workbench.passes import define
from workbench.plots._figure import figure


@pytest.fixture
def explore():
    opened = []
    yield lambda *given, **settings: opened.append(wb.explore(*given, **settings)) or opened[-1]
    for each in opened:
        each.close()


@pytest.mark.slow
def test_pins_have_every_measurement(explore):
    explorer = explore(wb.load(small_network()))
    explorer.pin()
    explorer.update(sparsity=0.5, backend="interpreter", layout="channels_last")
    explorer.pin()
    first, second = explorer.pins.tables["configurations"]
    assert (first["label"], first["status"], first["agrees"], first["backend_agrees"]) == (
        "default",
        "done",
        True,
        True,
    )
    assert (second["status"], second["agrees"], second["sparsity"]) == ("done", False, 0.5)
    assert (first["transposed_bytes"], second["transposed_bytes"]) == (0, 4 * 3 * 12 * 12)
    assert second["median_ms"] > 0 < second["peer_ms"]
    assert 3e7 < first["peak_bytes"] < 1e9


@pytest.mark.slow
@pytest.mark.parametrize("calibrated", [False, True])
def test_what_is_exported_reproduces_the_model(explore, calibrated, tmp_path, monkeypatch):
    samples = [{"x": noise(2, 3, 12, 12, seed=seed)} for seed in range(12)] if calibrated else None
    settings = {"disable": ["fold-bias"], "options": {"fold-constants": {"node_growth": 5}}, "constants": "eager"}
    explorer = explore(
        wb.load(small_network()), calibration=samples, sparsity=0.5, pattern="2x1", weights="int4", **settings
    )
    monkeypatch.chdir(folder := explorer.export(tmp_path / "it's here", samples=True))
    assert (
        runpy.run_path("reproduce.py")["model"].to_onnx() == wb.load("model.onnx").to_onnx() == explorer.model.to_onnx()
    )
    os.remove("reproduced.onnx")
    commands = [shlex.split(line, comments=True)[1:] for line in (folder / "reproduce.sh").read_text().splitlines()]
    if calibrated:
        assert commands == [[]]
    else:
        assert [main(command) for command in commands[:3]] == [0, 0, 0]
        assert wb.load("reproduced.onnx").to_onnx() == explorer.model.to_onnx()
    with pytest.raises(wb.WorkbenchError, match="is there already"):
        explorer.export(folder)


@pytest.mark.slow
def test_a_pass_is_followed_as_it_is_defined_again(explore, tmp_path, monkeypatch):
    @wb.passes.define("mine")
    def broken(node, edit):
        raise KeyError("oops")

    explorer = explore(wb.load(parse("g (float[2] x) => (float[2] y) { y = Neg(x) }")), passes=["mine"])
    with pytest.raises(wb.WorkbenchError, match=r"'mine' failed at the Neg node 'y'. KeyError"):
        explorer.pin()

    @wb.passes.define("mine")
    def mended(node, edit):
        return edit.replace(edit.add("Mul", node.inputs[0], -1)) if node.op_type == "Neg" else None

    assert op_types(explorer.model) == ["Mul"]
    monkeypatch.chdir(explorer.export(tmp_path / "out"))
    wb.passes.define("mine")(lambda node, edit: None)
    assert op_types(runpy.run_path("reproduce.py")["model"]) == ["Mul"]


@pytest.mark.slow
def test_an_export_holds_no_samples_no_host_and_no_folder(explore, tmp_path, monkeypatch):
    proto, sample = parse("g (float[2,8] x) => (y) { y = MatMul(x, w) }", w=noise(8, 8)), noise(2, 8)
    proto.graph.node[0].doc_string = "/home/ann/secret/net.py(7): forward"
    proto.graph.node[0].metadata_props.add(
        key="pkg.torch.onnx.stack_trace", value=r'File "C:\ann\secret\net.py", line 7'
    )
    (tmp_path / "secret").mkdir()
    proto.doc_string = f"From {tmp_path / 'secret' / 'best.pt'}, under https://example.org/licence/text"
    onnx.save(proto, path := tmp_path / "secret" / "m.onnx")
    monkeypatch.chdir(
        folder := explore(wb.load(path), calibration=[{"x": sample}], weights="int8").export(tmp_path / "out")
    )
    assert [name for name, data in contents(folder).items() if b"secret" in data or sample.tobytes() in data] == []
    assert onnx.load("original.onnx").doc_string == "From best.pt, under https://example.org/licence/text"
    assert wb.measure.Record.load("configurations.json").tables["configurations"][0]["host"] == "host 1"
    with pytest.raises(wb.WorkbenchError, match="calibration is an iterable of feeds"):
        runpy.run_path("reproduce.py")


@pytest.mark.slow
def test_the_error_covers_both_branches_or_says_that_it_does_not(explore):
    define_slip()
    model = branching("bool c", "")
    made_up, fed = (
        explore(model, passes=["slip"], feeds=feeds) for feeds in (None, {"x": noise(8), "c": np.array(True)})
    )
    for each in (made_up, fed):
        each.pin()
    (row,), (partial,) = (each.pins.tables["configurations"] for each in (made_up, fed))
    assert (row["agrees"], row["differs_with"], row["not_run"], row["backend_agrees"]) == (
        False,
        "'c' = False",
        None,
        True,
    )
    assert "'slip' goes wrong" in made_up._note["text"]
    assert (partial["error"], partial["status"]) == (0, "done")
    assert "The else_branch of the If node 'y' was not run" in partial["not_run"]
    assert partial["not_run"] in str(fed.pins)


def test_the_far_end_of_a_constant_is_marked():
    w, text = noise(300, 300), "g (float[1,300] x) => (float[1,300] y) { y = MatMul(x, w) }"
    old, new = (wb.load(parse(text, w=each))._ir.graph for each in (w, np.where(w == w[-1, -1], 0, w)))
    assert [mark.change for mark in marks_of(old, new, Drawing.of(old), Drawing.of(new))[0]] == ["", "changed", ""]


def test_constants_that_are_folded_alike_are_not_read():
    model = wb.load(parse("g (float[1,30] x) => (y) { t = Neg(w) y = MatMul(x, t) }", w=noise(30, 30)))
    old, new = (wb.optimize(model).model._ir.graph for _ in range(2))
    with mock.patch("workbench.graph._changes.flat_chunks", None):
        assert not any(mark.change for mark in marks_of(old, new, Drawing.of(old), Drawing.of(new))[0])


def send(explorer, kind, **more):
    explorer._hear(None, json.loads(json.dumps({"kind": kind, **more})), None)


@pytest.mark.slow
def test_an_export_outlives_a_click_and_needs_nothing_outside_its_folder(explore, tmp_path, monkeypatch):
    @define("bare")
    def bare(node, edit, *, axes=(1,)):
        return None

    onnx.save(small_network(), path := tmp_path / "gone.onnx")
    explorer = explore(wb.load(path), passes=["bare"], options={"bare": {"axes": (2,)}})
    send(explorer, "choose", configuration=explorer.configuration | {"weights": "int8"}, token="next")
    send(explorer, "export", folder=str(tmp_path / "out"))
    send(explorer, "inspect", key=explorer._original.key, index=1)
    explorer.wait()
    monkeypatch.chdir(tmp_path / "out")
    (row,) = wb.measure.Record.load("configurations.json").tables["configurations"]
    assert (row["status"], row["median_ms"] > 0) == ("done", True)
    assert (tmp_path / "out" / "declined.csv").read_text().count("\n") == 1 + len(explorer._state.declined().rows)
    assert "gone.onnx" not in (tmp_path / "out" / "reproduce.py").read_text()
    assert runpy.run_path("reproduce.py")["model"].to_onnx() == explorer.model.to_onnx()


@pytest.mark.slow
def test_code_follows_the_backend_and_a_cancelled_row_says_so(explore):
    explorer = explore(wb.load(small_network()), backend="interpreter")
    assert explorer.model
    send(explorer, "inspect", key=explorer._original.key, index=1)
    explorer._inspecting.wait()
    code = explorer._details["code"]
    explorer.update(backend="cpu")
    assert explorer.model
    explorer._inspecting.wait()
    assert explorer._details["code"] != code
    explorer.update(threads=2)
    assert explorer.model
    send(explorer, "cancel")
    explorer.pin()
    assert explorer.pins.tables["configurations"][0]["status"] == "unfinished"
    explorer.close()
    with pytest.raises(wb.WorkbenchError, match="closed"):
        explorer.update(threads=1)


def test_a_pass_that_exits_and_one_without_a_name(explore):
    define("exits")(lambda node, edit: sys.exit("bad"))
    define("nameless")(lambda node, edit: None)
    explorer = explore(wb.load(small_network()), passes=["exits"])
    with pytest.raises(wb.WorkbenchError, match="SystemExit: bad"):
        explorer.pin()
    explorer.update(passes=["nameless"])
    assert explorer.model
    assert "# Define the pass 'nameless' here" in explorer._outcome["python"]


def test_figures_in_two_threads_leave_the_settings_alone():
    inside, left = threading.Event(), threading.Event()

    def other():
        with figure("b", "", 1):
            inside.set()
            left.wait()

    with figure("a", "", 1):
        (thread := threading.Thread(target=other)).start()
        inside.wait(0.2)
    left.set()
    thread.join()
    assert matplotlib.rcParams["text.parse_math"]


def test_a_model_that_cannot_run_still_opens(explore):
    proto = parse("g (string[2] x) => (string[2] y) { a = Identity(x) y = Identity(a) }")
    (explorer := explore(wb.load(proto))).pin()
    (row,) = explorer.pins.tables["configurations"]
    assert (row["nodes"], row["status"]) == (1, "failed")
    assert "Cannot make up a value" in row["reason"]


@pytest.mark.slow
def test_the_last_choice_wins_and_nothing_is_kept_of_the_others(explore):
    explorer, models = explore(wb.load(small_network())), []
    for tenths in range(1, 8):
        explorer.update(sparsity=tenths / 10)
        models.append(weakref.ref(explorer.model))
    for tenths in range(30):
        explorer.update(sparsity=tenths % 10 / 10)
    explorer.pin()
    assert explorer.pins.tables["configurations"][0]["sparsity"] == 0.9
    gc.collect()
    assert [each() for each in models] == [None] * 7


@pytest.mark.slow
def test_a_measuring_process_that_dies_is_replaced_and_closing_ends_it(explore):
    explorer = explore(wb.load(small_network()))
    explorer.wait()
    (process := explorer._measurer._worker._process).kill()
    process.wait()
    explorer.update(threads=2)
    explorer.pin()
    assert explorer.pins.tables["configurations"][0]["status"] == "done"
    explorer.close()
    assert not psutil.pid_exists(explorer._measurer._worker._process.pid)
    assert not explorer._measurer._folder.exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sparsty": 0.5}, "Did you mean 'sparsity'"),
        ({"sparsity": 2}, "sparsity"),
        ({"data": [1]}, "Dataset"),
        ({"feeds": [1]}, "feeds is a dict"),
        ({"feeds": {"x": noise(3)}}, "does not fit"),
        ({"feeds": {}}, "No feed"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.explore(wb.load(small_network()), **settings)


def boxes_shown(count, folds):
    """With nothing open, and then with each fold open in turn."""
    yield count - sum(fold.stop - fold.start - 1 for fold in folds)
    for earlier, later in zip(folds, folds[1:], strict=False):  # noqa: RUF007
        assert earlier.stop <= later.start
    for fold in folds:
        assert all(fold.start <= each.start and each.stop <= fold.stop for each in fold.inside)
        yield from boxes_shown(fold.stop - fold.start, fold.inside)


def test_gpt2_folds_to_one_block():
    types = [node.op_type for node in wb.zoo.gpt2().to_ir().graph]
    folds = folds_of(types)
    assert folds[-1].label.startswith("35 more")
    assert max(boxes_shown(len(types), folds)) < len(types) / 20


@pytest.mark.parametrize("types", [[node.op_type for node in irregular_graph(5000).graph.node], ["Relu"] * 20000, []])
def test_no_fold_shows_too_much(types):
    assert max(boxes_shown(len(types), folds_of(types))) <= 160
