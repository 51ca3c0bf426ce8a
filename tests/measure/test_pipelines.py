import json
import subprocess
import sys
import time
import types

import numpy as np
import onnx
import psutil
import pytest

import workbench as wb
from tests.helpers import allocating_less_than, noise, parse, small_network
from workbench.measure import _launch, _process
from workbench.measure._pipelines import job_for


def runs(record):
    return {row["tool"]: row for row in record.tables["runs"]}


def sized(layers):
    return wb.zoo.mistral(layers, 1024, vocabulary=4000)


@pytest.fixture(scope="module")
def measured():
    return wb.measure.compare_pipelines(sized(3), stickify=True)


@pytest.mark.slow
def test_each_run_has_its_curve_and_its_passes(measured, tmp_path):
    record = measured
    eager, lazy = runs(record)["eager"], runs(record)["lazy"]
    assert eager["checksum"] == lazy["checksum"]
    assert (lazy["status"], lazy["unfolded"]) == ("done", 0)
    marks = [mark for mark in record.tables["marks"] if mark["tool"] == "eager"]
    steps, times = [mark["step"] for mark in marks], [mark["seconds"] for mark in marks]
    assert steps[:3] + steps[-1:] == ["imports", "load", "shapes", "save"]
    assert "fold-sticks" in steps
    assert [0, *times, eager["seconds"]] == sorted([0, *times, eager["seconds"]])
    curve = [sample["bytes"] for sample in record.tables["samples"] if sample["tool"] == "eager"]
    assert max(mark.get("pool_bytes", 0) for mark in marks) < max(curve) <= eager["peak_bytes"]
    record.save(tmp_path / "r.json")
    assert wb.measure.Record.load(tmp_path / "r.json") == record


@pytest.mark.slow
def test_the_simulator_counts_the_pool_as_a_real_run_does(measured):
    def pool(record):
        return [
            (mark["tool"], mark["step"], mark["pool_bytes"]) for mark in record.tables["marks"] if "-" in mark["step"]
        ]

    predicted = wb.measure.predict_memory(sized(3), stickify=True)
    assert pool(predicted) == pool(measured)
    assert runs(predicted)["eager"]["peak_bytes"] == pytest.approx(runs(measured)["eager"]["peak_bytes"], rel=0.3)


@pytest.mark.slow
def test_the_simulator_needs_only_shapes(tmp_path):
    (tmp_path / "m.onnxtxt").write_text(wb.zoo.mistral(layers=4).to_text())
    with allocating_less_than(30e6):
        record = wb.measure.predict_memory(wb.load(tmp_path / "m.onnxtxt"), stickify=True)
    transposed = record.settings["model_bytes"] - 4 * 32000 * 4096
    peaks = [runs(record)[tool]["peak_bytes"] for tool in ("eager", "deferred", "lazy")]
    assert peaks == pytest.approx([1.5 * transposed, transposed, 0], abs=250e6)
    assert "predicted from shapes, not measured" in str(record)


@pytest.mark.slow
def test_the_peers(tmp_path):
    wb.save(wb.zoo.gpt2(1, 64, vocabulary=64), tmp_path / "m.onnx")
    peers = ["onnxruntime", "onnxsim", "onnxslim", "onnxscript"]
    for name in peers:
        pytest.importorskip(name)
    record = wb.measure.compare_pipelines(tmp_path / "m.onnx", ["lazy"], peers=peers, folder=tmp_path)
    assert {tool: run["reason"] for tool, run in runs(record).items()} == dict.fromkeys(["lazy", *peers])
    lazy, peer = runs(record)["lazy"], runs(record)["onnxruntime"]
    assert lazy["speedup"] == peer["seconds"] / lazy["seconds"]
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]


@pytest.mark.slow
def test_a_missing_peer(monkeypatch):
    for name in ("onnxsim", "onnxslim", "onnxscript"):
        monkeypatch.setitem(sys.modules, name, None)
    model = "fashion-mobilenetv2"
    with pytest.raises(wb.WorkbenchError, match=r"onnxsim, from the 'peers' extra"):
        wb.measure.compare_pipelines(model, peers=["onnxsim"])
    record = wb.measure.compare_pipelines(model, [], peers=None, repeats=2)
    assert list(runs(record)) == ["onnxruntime"]
    assert len(record.tables["skipped"]) == 3


@pytest.mark.slow
def test_a_run_that_fails_is_a_row(tmp_path):
    proto = parse("g (float[2] x) => (float[2] y) { y = my.Op(x) }")
    proto.opset_import.add(domain="my", version=1)
    onnx.save(proto, tmp_path / "m.onnx")
    record = wb.measure.compare_pipelines(tmp_path / "m.onnx", ["lazy"], peers=["onnxruntime"])
    assert [run["status"] for run in record.tables["runs"]] == ["done", "failed"]
    assert "my:Op" in runs(record)["onnxruntime"]["reason"]
    assert str(tmp_path) not in record.to_json()


@pytest.fixture
def new_children():
    """An earlier test may have left one, such as multiprocessing's resource tracker."""
    earlier = set(psutil.Process().children())
    return lambda: set(psutil.Process().children()) - earlier


@pytest.mark.slow
def test_a_run_past_the_limit_is_stopped(new_children):
    record = wb.measure.compare_pipelines(sized(6), ["eager", "lazy"], memory_limit=260e6)
    assert [run["status"] for run in record.tables["runs"]] == ["stopped", "done"]
    assert "passed the limit of 260.0 MB" in str(record)
    assert not new_children()
    assert "(stopped)" in wb.plots.memory_over_time(record).axes[0].get_title("left")


def test_a_process_reports_its_own_peak_where_no_other_can_see_it(tmp_path, monkeypatch):
    """As on macOS."""
    monkeypatch.setattr(_process, "high_water_mark", lambda pid: 0)
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: types.SimpleNamespace(rss=1))
    onnx.save(small_network(), source := tmp_path / "m.onnx")
    job = {"task": "optimise", "tool": "lazy", "source": str(source), "output": f"{source}2", "stickify": False}
    run = _launch.launch(job, 10**10, tmp_path)
    assert (run.reason, run.trace.peak > 2e7) == (None, True)


def test_the_peak_is_the_childs_own_and_is_not_missed(tmp_path):
    ballast = np.ones(300_000_000, np.uint8)
    code = "import time; b'x' * 100_000_000; time.sleep(0.2)"
    trace = _process.watch([sys.executable, "-c", code], ballast.nbytes, tmp_path / "log")
    assert 100e6 < trace.peak < 130e6


def test_an_interrupt_ends_the_child(tmp_path, monkeypatch, new_children):
    def interrupt(seconds):
        raise KeyboardInterrupt

    monkeypatch.setattr(time, "sleep", interrupt)
    with pytest.raises(KeyboardInterrupt):
        _process.watch([sys.executable, "-c", "import time; time.sleep(600)"], 10**9, tmp_path / "log")
    assert not new_children()


def test_a_child_ends_with_its_parent(tmp_path):
    wb.save(sized(1), tmp_path / "m.onnx")
    command = _launch.command(job_for("lazy", tmp_path / "m.onnx", tmp_path / "out.onnx"), tmp_path)
    assert subprocess.run(command, stdin=subprocess.DEVNULL, check=False).returncode == 1
    assert not (tmp_path / "out.onnx").exists()


@pytest.mark.parametrize(
    ("line", "folder", "limit", "stat"),
    [
        ("0::/pod/app", "sys/fs/cgroup/pod", "memory.max", "anon 200\nfile 700\nshmem 100\nanon_thp 50"),
        ("4:memory:/pod/app", "sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_cache 700\ntotal_rss 300"),
    ],
)
def test_a_containers_limit_counts(tmp_path, line, folder, limit, stat):
    for name, text in {"proc/self/cgroup": line, f"{folder}/{limit}": "1000\n", f"{folder}/memory.stat": stat}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(_process._room_in_cgroups(tmp_path)) == [700]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"pipelines": ["lasy"]}, "Did you mean 'lazy'"),
        ({"pipelines": []}, "nothing to compare"),
        ({"peers": ["tvm"]}, "Unknown peer"),
        ({"repeats": 0}, "repeats"),
        ({"memory_limit": "2GB"}, "number of bytes"),
        ({"folder": "/no/such/folder"}, "Cannot make temporary files"),
    ],
)
def test_bad_options(options, cause):
    with pytest.raises(wb.WorkbenchError, match=cause):
        wb.measure.compare_pipelines(wb.load(small_network()), **options)


def test_stickification_shows_error_padding_and_clamps():
    weight, x = noise(70, 40), noise(3, 70)
    model = wb.load(parse("g (float[N,70] x) => (float[N,40] y) { y = MatMul(x, w) }", w=weight))
    record = wb.measure.stickification(model, {"x": x})
    assert 1e-4 < record.tables["outputs"][0]["drift"] < 2e-3
    constants, activations = record.tables["storage"]
    assert (constants["bytes"], constants["padding_bytes"]) == (3 * 4096, 3 * 4096 - 2 * 70 * 40)
    assert (activations["values"], activations["bytes"], activations["clamped"]) == (2, 3 * 4096, 0)
    x[0, 0] = 1e30
    assert json.loads(wb.measure.stickification(model, {"x": x}).to_json())["tables"]["values"][0]["clamped"] == 1


def test_a_model_with_nothing_to_stickify():
    with pytest.raises(wb.WorkbenchError, match="only float32"):
        wb.measure.stickification(wb.load(parse("g (double[2] x) => (double[2] y) { y = Relu(x) }")))
