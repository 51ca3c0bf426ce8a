import json
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

import workbench as wb
from tests.helpers import DATA, noise, parse, reference, small_network
from workbench import _timing
from workbench.measure import _benchmark, _engines, _quality

ALL = ["workbench", "onnxruntime", "openvino", "numpy", "scipy", "channels_first", "channels_last"]
SAMPLES = sorted((DATA / "records").glob("*.json"))


@pytest.mark.slow
@pytest.mark.skipif(not _engines.has_openvino(), reason="OpenVINO is not installed")
def test_benchmark():
    model = wb.prune(wb.load(small_network()), 0.75).model
    record = wb.measure.benchmark(model, {"x": (2, 3, 12, 12)}, threads=2, engines=ALL, seconds=0.1)
    assert [row["engine"] for row in record.tables["engines"]] == ALL
    for row in record.tables["engines"]:
        assert row["agrees"]
        assert 0 < row["q1_ms"] <= row["median_ms"] <= row["q3_ms"]
    assert record.tables["engines"][1]["speedup"] == 1
    assert (record.settings["threads"], record.settings["shapes"]) == (2, {"x": [2, 3, 12, 12]})
    assert "openvino_telemetry" not in sys.modules

    layers = {row["name"]: row for row in record.tables["layers"]}
    assert layers["stem"]["multiply_adds"] == 8 * 27 * 2 * 36
    assert (layers["expand"]["kernel"], layers["expand"]["multiply_adds"]) == ("sparse", 48 * 2 * 36)
    assert sum(row["share_of_time"] for row in record.tables["layers"]) == pytest.approx(1)


def test_a_wrong_engine_is_caught(monkeypatch):
    real = _benchmark.open_engine
    monkeypatch.setattr(_benchmark, "open_engine", lambda name, m, *rest: real(name, wb.prune(m, 0.1).model, *rest))
    record = wb.measure.benchmark(wb.load(small_network()), engines=["workbench"], seconds=0.01)
    assert record.tables["engines"][0]["agrees"] is False
    assert "NO" in str(record)


def test_engines_take_turns():
    order = []
    times = _timing.interleave({name: lambda name=name: order.append(name) for name in "ab"}, seconds=1e-9, turn=0)
    assert "".join(order) == "aaabbb" + "bbaa" + "aabb" + "bbaa" + "aabb"  # a warm-up before each timed call
    assert times["a"]["runs"] == 5


def latencies(**milliseconds):
    return _timing.latencies({name: [np.atleast_1d(each) / 1e3 for each in own] for name, own in milliseconds.items()})


def test_a_round_counts_once_however_many_calls_it_had():
    row = latencies(alone=[[1] * 99, [3, 4, 5], 16])["alone"]
    assert row == pytest.approx({"q1_ms": 2, "median_ms": 4, "q3_ms": 8, "runs": 103})


def test_a_slow_spell_cancels():
    """It starts between two turns of one round, so the plain medians would be 1 and 15."""
    times = latencies(ours=[1, 1, 1, 3, 3], theirs=[5, 5, 15, 15, 15])
    assert _timing.speedup(times["ours"], times["theirs"]) == pytest.approx((5, 5, 5))


@given(st.lists(st.tuples(st.floats(1, 9), st.floats(1, 9)), min_size=5, max_size=5))
def test_the_ratio_of_two_times_is_the_median_of_their_ratios(rounds):
    ours, theirs = np.transpose(rounds)
    times = latencies(ours=ours, theirs=theirs)
    row = _timing.beside(times["ours"], times["theirs"])
    assert row["speedup"] == times["theirs"]["median_ms"] / row["median_ms"]
    found = [row["speedup_q1"], row["speedup"], row["speedup_q3"]]
    assert found == pytest.approx(np.percentile(theirs / ours, [25, 50, 75]))


@pytest.mark.parametrize(
    ("got", "agrees"), [([1, -1000.05], True), ([1, -1001], False), ([np.nan, -1000], False), ([1], False)]
)
def test_compare(got, agrees):
    assert _quality.compare({"y": np.float32(got)}, {"y": np.float32([1, -1000])})["agrees"] is agrees


@pytest.mark.slow
def test_sweep_scores_accuracy(fashion):
    data = wb.zoo.dataset("fashion-mnist")[:50]
    record = wb.measure.sweep_sparsity(fashion, [0, 0.9], engines=["workbench"], data=data, seconds=0.01)
    dense, pruned = record.tables["quality"]
    logits = reference(fashion, {"image": np.concatenate([feeds["image"] for feeds in data])})["logits"]
    right = int((logits.argmax(axis=1) == data.labels).sum())
    interval = binomtest(right, 50).proportion_ci(method="wilson")
    assert dense["accuracy"] == right / 50
    assert (dense["accuracy_low"], dense["accuracy_high"]) == pytest.approx(interval, abs=1e-4)
    assert dense["drift"] < 1e-4 < 0.5 < pruned["drift"]


def test_example_feeds_fill_in_sizes():
    text = "g (float[N,C,H,W] x, int64[N,L] ids, float[] anything) => (y) { y = Abs(x) }"
    feeds = wb.measure.example_feeds(wb.load(parse(text)), {"anything": (7,)})
    found = {name: (array.dtype.name, array.shape) for name, array in feeds.items()}
    assert found == {"x": ("float32", (1, 3, 224, 224)), "ids": ("int64", (1, 32)), "anything": ("float32", (7,))}


def test_a_model_without_nodes():
    record = wb.measure.benchmark(wb.load(parse("g (float[2] x) => (float[2] x) { }", w=noise(1))), seconds=0.01)
    assert record.tables["layers"] == []


@pytest.mark.parametrize("name", [path.stem for path in SAMPLES])
def test_stored_records_open_whole(name, tmp_path):
    path = DATA / "records" / f"{name}.json"
    wb.measure.Record.load(path).save(tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text()) == json.loads(path.read_text())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_record_as_windows_saves_it(tmp_path, encoding):
    (tmp_path / "r.json").write_text(SAMPLES[0].read_text(), encoding, newline="\r\n")
    assert wb.measure.Record.load(tmp_path / "r.json") == wb.measure.Record.load(SAMPLES[0])


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:200], "not valid JSON"),
        (lambda text: "[]", "not a measurement"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "version 2"),
        (lambda text: text.replace('"machine"', '"other"'), "'machine' is missing"),
        (lambda text: text.replace('"q3_ms"', '"other"'), "'q3_ms' is missing"),
    ],
)
def test_damaged_records(tmp_path, damage, cause):
    (tmp_path / "r.json").write_text(damage(SAMPLES[0].read_text()))
    with pytest.raises(wb.WorkbenchError, match=cause):
        wb.measure.Record.load(tmp_path / "r.json")
