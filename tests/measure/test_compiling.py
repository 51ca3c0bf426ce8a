import pytest

import workbench as wb
from tests.helpers import parse, small_network

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def record():
    return wb.measure.compare_compiling(wb.zoo.gpt2(4, 768, vocabulary=4000), {"tokens": (1, 8)})


def test_every_way_reports_its_phases_and_is_checked(record):
    phases = {}
    for row in record.tables["phases"]:
        phases.setdefault(row["way"], []).append(row["phase"])
    assert phases == {
        "early": ["read and fold", "compile", "new weights"],
        "late": ["compile", "collect", "new weights"],
        "cached": ["compile", "collect", "new weights"],
        "onnxruntime": ["compile", "new weights"],
    }
    assert [row.get("agrees") for row in record.tables["checks"]] == [True, True, True, None]


def test_the_weights_show_in_memory_only_once_they_are_read(record):
    peak = {(row["way"], row["phase"]): row["peak_bytes"] for row in record.tables["phases"]}
    for read in (("late", "collect"), ("early", "compile")):
        assert peak[read] - peak["late", "compile"] > 0.9 * record.settings["model_bytes"]


def test_the_users_cache_is_left_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path))
    record = wb.measure.compare_compiling(wb.load(small_network()), ways="cached")
    assert (record.tables["checks"][0]["status"], list(tmp_path.iterdir())) == ("done", [])


def test_a_run_that_fails_or_is_stopped_is_a_row():
    proto = parse("g (float[2] x) => (float[2] y) { y = mine.Magic(x) }")
    proto.opset_import.add(domain="mine", version=1)
    failed = wb.measure.compare_compiling(wb.load(proto), ways="late")
    assert [row["phase"] for row in failed.tables["phases"]] == ["compile"]
    assert "Magic" in failed.tables["checks"][0]["reason"]
    stopped = wb.measure.compare_compiling(wb.load(proto), ways="late", memory_limit=2e7)
    assert stopped.tables["checks"][0]["status"] == "stopped"
    with pytest.raises(wb.WorkbenchError, match="No run"):
        wb.plots.compiling(stopped)


@pytest.mark.parametrize(("options", "cause"), [({"ways": ["soon"]}, "Unknown way"), ({"ways": []}, "empty")])
def test_bad_options(options, cause):
    with pytest.raises(wb.WorkbenchError, match=cause):
        wb.measure.compare_compiling(wb.load(small_network()), **options)
