"""The explorer's Python end."""

import contextlib
import gc
import os
import runpy
import shlex
import sys
import threading
import types
import weakref

import matplotlib
import numpy as np
import onnx
import psutil
import pytest

import workbench as wb
from tests.helpers import contents, noise, op_types, parse, small_network
from tests.measure.test_trials import branching, define_slip
from tests.runtime.networks import block
from tests.widgets.talking import inspect, send
from workbench.cli import main
from workbench.passes import define
from workbench.plots._figure import figure
from workbench.widgets.explorer._latest import without_collecting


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


@pytest.mark.slow
def test_an_export_outlives_a_click_and_needs_nothing_outside_its_folder(explore, tmp_path, monkeypatch):
    @define("bare")
    def bare(node, edit, *, axes=(1,)):
        return None

    onnx.save(small_network(), path := tmp_path / "gone.onnx")
    explorer = explore(wb.load(path), passes=["bare"], options={"bare": {"axes": (2,)}})
    send(explorer, "choose", configuration=explorer.configuration | {"weights": "int8"}, token="next")
    send(explorer, "export", folder=str(tmp_path / "out"))
    inspect(explorer, "expand")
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
    assert inspect(explorer, "expand")["text"] == "It runs in NumPy."
    explorer.update(backend="cpu")
    assert explorer.model
    explorer._inspector.lanes[0].wait()
    assert [level["title"] for level in explorer._kernel["levels"]] == ["Program", "Loops", "Assembly"]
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
        ({"layers": ["a"]}, "layers"),
        ({"schedules": {"a": 3}}, "schedules is a dict"),
        ({"schedules": {"a": {"tile": 3}}}, "A tile is"),
        ({"data": [1]}, "Dataset"),
        ({"feeds": [1]}, "feeds is a dict"),
        ({"feeds": {"x": noise(3)}}, "does not fit"),
        ({"feeds": {}}, "No feed"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.explore(wb.load(small_network()), **settings)


@pytest.mark.slow
def test_a_configuration_has_one_row_and_one_latency(explore, tmp_path):
    explorer = explore(wb.load(small_network()))
    explorer.pin()
    explorer.update(threads=2)
    assert explorer.model
    explorer.update(threads=1)
    (row,) = wb.measure.Record.load(explorer.export(tmp_path / "out") / "configurations.json").tables["configurations"]
    assert row["median_ms"] == explorer._numbers["row"]["median_ms"] == explorer._pinned["pins"][0]["row"]["median_ms"]
    assert explorer._profile["kernels"]

    send(explorer, "measure", token="again")
    explorer.wait()
    (again,) = explorer.pins.tables["configurations"]
    assert row["median_ms"] != again["median_ms"] == explorer._numbers["row"]["median_ms"]


@pytest.mark.slow
def test_a_pin_does_not_vouch_for_a_pass_whose_object_has_changed(explore):
    settings = types.SimpleNamespace(factor=-1)

    @define("mine")
    def mine(node, edit):
        return edit.replace(edit.add("Mul", node.inputs[0], settings.factor)) if node.op_type == "Neg" else None

    explorer = explore(wb.load(parse("g (float[2] x) => (float[2] y) { y = Neg(x) }")), passes=["mine"])
    explorer.pin()
    settings.factor = -3
    explorer.update()
    explorer.pin()
    assert [row["error"] for row in explorer.pins.tables["configurations"]] == [0, pytest.approx(2)]


def test_a_step_is_not_made_by_another_pass_than_the_result_was(explore):
    @define("mine")
    def mine(node, edit):
        log.append(node.name)
        return edit.replace(edit.add(operator, *node.inputs)) if node.op_type == "Neg" else None

    operator, log = "Abs", []
    explorer = explore(wb.load(parse("g (float[2] x) => (float[2] y) { y = Neg(x) }")), passes=["mine"])
    assert op_types(explorer.model) == ["Abs"]
    send(explorer, "step", step=1)
    assert (op_types(explorer.model), explorer._view["step"]) == (["Abs"], 1)
    send(explorer, "pin")
    operator = "Exp"
    send(explorer, "step", step=1)
    assert (op_types(explorer.model), explorer._pinned["pins"][0]["settings"]) == (["Exp"], None)


def test_an_export_whose_measuring_is_cut_short_says_so(explore, tmp_path, monkeypatch):
    explorer = explore(wb.load(small_network()))
    with monkeypatch.context() as patch:
        patch.setattr(explorer._measuring, "wait", lambda: explorer.update(threads=2))
        with pytest.raises(wb.WorkbenchError, match="a control moved"):
            explorer.export(tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_pins_can_be_told_apart(explore):
    def pin(**settings):
        explorer.update(**settings)
        assert explorer.model
        send(explorer, "pin")
        return {each["row"]["label"]: each["settings"] is not None for each in explorer._pinned["pins"]}

    def edit(factor):
        @define("mine")
        def mine(node, edit):
            return edit.replace(edit.add("Mul", node.inputs[0], factor)) if node.op_type == "Neg" else None

    edit(-1)
    explorer = explore(wb.load(parse("g (float[2] x) => (float[2] y) { y = Neg(x) }")), passes=["mine"])
    label = "+mine, no default passes"
    assert pin() == {label: True}
    edit(-1)  # the same cell, run again
    assert pin() == {label: True}
    edit(-2)
    assert pin() == {f"{label}, version 1 of mine": False, f"{label}, version 2 of mine": True}
    send(explorer, "unpin", label=f"{label}, version 1 of mine")
    usual = list(wb.passes.available())
    pin(passes=usual[::-1])
    assert list(pin(passes=usual[1:] + usual[:1])) == [label, "reordered", "reordered (2)"]


@pytest.mark.slow
def test_a_changed_shape_is_named(explore):
    define("turns")(
        lambda node, edit: edit.replace(edit.add("Transpose", *node.inputs)) if node.op_type == "Neg" else None
    )
    explorer = explore(wb.load(parse("g (float[2,3] x) => (float[2,3] y) { y = Neg(x) }")), passes=["turns"])
    explorer.pin()
    (row,) = explorer.pins.tables["configurations"]
    assert (row["error"], row["mismatch"]) == (None, "'y' has the shape [3, 2], and had [2, 3]")


def test_advice_can_be_followed_or_says_where(explore):
    explorer = explore(wb.load(parse("g (float[1,8] x) => (y) { y = MatMul(x, w) }", w=noise(8, 8))), sparsity=0.5)
    with pytest.raises(wb.WorkbenchError, match=r"such as layers='all'\.$"):
        explorer.pin()
    explorer.update(layers="all")
    assert np.mean(np.asarray(explorer.model.constants["w"]) == 0) == 0.5

    long = parse("g (float[1,140000] x) => (y) { y = MatMul(x, w) }", w=noise(140000, 2))
    with pytest.raises(wb.WorkbenchError, match=r"no setting scales= here: call wb\.quantize"):
        explore(wb.load(long), weights="int8", activations="int8").pin()


def test_a_graph_is_drawn_again_only_if_the_passes_did_something_else(explore):
    explorer, keys = explore(wb.load(block(0))), []
    for settings in (
        {},
        {"disable": ["inline-branches"]},
        {"disable": ["fold-pad"]},
        {"sparsity": 0.5},
        {"sparsity": 0.6},
    ):
        explorer.update(**settings)
        drawn = op_types(explorer.model)
        assert [box.op_type for box in explorer._after["boxes"] if box.role == "node"] == drawn
        keys.append(explorer._after["key"])
    assert (keys[0] == keys[1], len(set(keys))) == (True, 4)


@pytest.mark.parametrize("was_on", [True, False])
def test_the_collector_rests_until_the_last_job_leaves(was_on, request):
    request.addfinalizer(gc.enable)
    (gc.enable if was_on else gc.disable)()
    with contextlib.ExitStack() as stopped, contextlib.ExitStack() as following:
        stopped.enter_context(without_collecting)
        following.enter_context(without_collecting)
        stopped.close()
        assert not gc.isenabled()
    assert gc.isenabled() == was_on


def test_it_says_which_sizes_stand_in(explore):
    model = wb.load(parse("g (float[N,3,H,?] x) => (y) { y = Neg(x) }"))
    assert explore(model)._offer["standIns"] == ["N = 1", "H = 224", "axis 3 of x = 224"]
    explorer = explore(model, feeds={"x": noise(2, 3, 5, 7)})
    assert explorer._offer["standIns"] == ["N = 2", "H = 5", "axis 3 of x = 7"]
    assert explorer.model
    explorer._sizing.wait()
    assert explorer._sizes["boxes"][explorer._after["key"]][1] == (["float32[2, 3, 5, 7]"], 4 * 210)
