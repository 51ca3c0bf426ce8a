import csv
import io
import time
from unittest import mock

import numpy as np
import pytest

import workbench as wb
from tests.helpers import noise, parse, small_network
from workbench.measure import _cluster, _grid, _machine
from workbench.measure._inputs import Inputs
from workbench.measure._study import Study


def sweep(grid, model=None, **options):
    record = wb.measure.sweep_grid(model or wb.load(small_network()), grid, seconds=0.01, **options)
    return record, record.tables["configurations"]


@pytest.mark.slow
def test_rows_failures_and_resuming(tmp_path):
    grid, made, make = {"sparsity": [0, 0.5, 7], "weights": "int8"}, [], Study.make

    def counted(study, configuration):
        made.append(configuration.sparsity)
        if made == [0, 0.5]:
            raise KeyboardInterrupt
        return make(study, configuration)

    with mock.patch.object(Study, "make", counted):
        with pytest.raises(KeyboardInterrupt):
            sweep(grid, cache=tmp_path)
        record, rows = sweep(grid, cache=tmp_path)
        assert sweep(grid, cache=tmp_path)[1] == rows
    assert made == [0, 0.5, 0.5]
    assert [(row["label"], row["status"]) for row in rows] == [
        ("int8", "done"),
        ("50% zeros, int8", "done"),
        ("sparsity=7, weights=int8", "failed"),
    ]
    assert rows[0]["drift"] < rows[1]["drift"]
    assert rows[0]["host"] == "host 1"
    assert [row["status"] for row in csv.DictReader(io.StringIO(record.to_csv()))] == ["done", "done", "failed"]
    assert "(failed)" in wb.plots.configurations(record).axes[0].get_yticklabels()[2].get_text()


def test_the_cache_tells_weights_apart_and_keeps_no_pass_of_a_user_and_survives_damage(tmp_path):
    text, measured = "g (float[1,40] x) => (float[1,40] y) { y = MatMul(x, w) }", []
    with mock.patch.object(Study, "measure", side_effect=lambda *_: measured.append(1) or {}):

        def is_measured(seed, passes=()):
            measured.clear()
            sweep([{"passes": list(passes)}], wb.load(parse(text, w=noise(40, 40, seed=seed))), cache=tmp_path)
            return bool(measured)

        assert [is_measured(seed) for seed in (0, 0, 1)] == [True, False, True]
        wb.passes.define("mine")(lambda node, edit: edit.decline("no"))
        assert [is_measured(0, ["mine"]), is_measured(0, ["mine"])] == [True, True]
        for file in tmp_path.iterdir():
            file.write_text("{")
        assert is_measured(0)


def test_no_row_is_served_from_another_processor_or_source(tmp_path, monkeypatch):
    monkeypatch.setattr(_machine, "_PACKAGE", tmp_path)
    source, model = tmp_path / "kernel.py", wb.load(parse("g (float[2] x) => (float[2] y) { y = Neg(x) }"))
    cluster = mock.Mock(run=lambda state: {"worker": state()})
    monkeypatch.setattr(_grid, "on_cluster", lambda study, waiting, _: _grid._locally(study, waiting))
    monkeypatch.setattr(Study, "measurer", mock.Mock())

    def is_measured(meanwhile=dict, **options):
        with mock.patch.object(Study, "measure", side_effect=lambda *_: meanwhile() and {}) as measure:
            sweep([{}], model, cache=tmp_path / "rows", **options)
        return measure.called

    assert [is_measured(), is_measured()] == [True, False]
    with mock.patch.object(_machine, "_brand", return_value="another"):
        assert is_measured()
    with mock.patch.object(_machine, "_IMPORTED_SOURCE", "older"):
        assert is_measured()
    assert [is_measured(client=cluster), is_measured(client=cluster)] == [True, False]
    assert [is_measured(feeds={"x": noise(2, seed=seed)}) for seed in (0, 0, 1)] == [True, False, True]
    source.write_text("first")
    assert is_measured(meanwhile=lambda: source.write_text("second"))
    source.write_text("first")
    assert [is_measured(), is_measured()] == [True, False]


def test_a_failure_names_no_folder_and_no_address(tmp_path):
    (folder := tmp_path / "Ann Lee" / "work").mkdir(parents=True)
    reason = f"Cannot read '{folder / 'w.data'}' for '/layer/0/MatMul' at tcp://192.0.2.1:4 in {folder / 'm.onnx'}, 1/2"
    with mock.patch.object(Study, "measure", return_value={"reason": reason}):
        _, (row,) = sweep([{}], cache=False)
    assert row["reason"] == "Cannot read 'w.data' for '/layer/0/MatMul' at an address in m.onnx, 1/2"


@pytest.mark.parametrize("grid", [{"sparsity": []}, "sparsity", [0.5], {"a": range(200), "b": range(200)}])
def test_bad_grids(grid):
    with pytest.raises(wb.WorkbenchError, match="grid"):
        sweep(grid)


def test_odd_values_are_rows():
    wb.passes.define("any")(lambda node, edit, *, k=None: None)
    grid = [{"sparsity": 0.5, "reconstruct": each} for each in (np.False_, None, "no")]
    with mock.patch.object(Study, "measure", return_value={}):
        _, rows = sweep([*grid, {"options": {"any": {"k": np.float32(1)}}}])
    assert [row["status"] for row in rows] == ["done", "failed", "failed", "failed"]


def test_a_killed_kernel_leaves_no_files():
    measurer = Study(wb.load(small_network()), Inputs(), None, 0.01).measurer()
    measurer._worker._input.close()
    measurer._worker._process.wait(120)
    assert not measurer._folder.exists()
    measurer.close()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_sweep_ends_when_the_workers_have_gone(tmp_path, monkeypatch):
    distributed = pytest.importorskip("distributed")
    monkeypatch.setattr(_cluster, "_PATIENCE", 0.1)
    options = {"n_workers": 1, "host": "127.0.0.1", "dashboard_address": None}
    with (
        distributed.LocalCluster(**options, local_directory=tmp_path) as cluster,
        distributed.Client(cluster) as client,
    ):
        cluster.scale(0)
        while _cluster._workers(client):
            time.sleep(0.05)
        assert "no worker left" in _cluster._result(client, client.submit(dict))["reason"]


def test_a_formula_is_exported_as_text():
    rows = [{"label": text, "error": -1} for text in ("=1+1", " @a", "-fold-bias", "<script>")]
    text = wb.measure.Record("grid", {}, {}, {"configurations": rows}).to_csv()
    assert text.split() == ["label,error", "'=1+1,-1", "'", "@a,-1", "'-fold-bias,-1", "<script>,-1"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_on_a_dask_cluster_no_timing_shares_its_host(tmp_path):
    distributed = pytest.importorskip("distributed")

    @wb.passes.define("fails")
    def fails(node, edit):
        raise ValueError("on purpose")

    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with (
        distributed.LocalCluster(**options, local_directory=tmp_path) as cluster,
        distributed.Client(cluster) as client,
    ):
        grid = [{}, {"sparsity": 0.5}, {"passes": ["fails"]}]
        _, rows = sweep(
            grid, wb.load("fashion-vit"), data=wb.zoo.dataset("fashion-mnist")[:20], cache=False, client=client
        )
        transitions = list(cluster.scheduler.transition_log)
    assert [row["status"] for row in rows] == ["done", "done", "failed"]
    assert "on purpose" in rows[2]["reason"]
    assert all(row["median_ms"] > 0 and row["accuracy"] > 0.5 and row["host"] == "host 1" for row in rows[:2])

    # The scheduler's order of events. Dask shifts each worker's own times by a noisy guess at its clock.
    running, together = set(), []
    for key, before, after, *_ in transitions:
        if after == "processing":
            running.add(key)
            together.append(set(running))
        elif before == "processing":
            running.discard(key)
    timings = [keys for keys in together if any(key.startswith(_cluster._time.__name__) for key in keys)]
    assert [len(keys) for keys in timings] == [1, 1, 1]
