import pytest

import workbench as wb
from tests.helpers import small_network
from workbench.backends._stage import Timing

Schedule, LANES = wb.kernels.Schedule, wb.kernels.target().lanes


@pytest.fixture(scope="module")
def compiled():
    feeds = wb.measure.example_feeds(model := wb.load(small_network()))
    fn = wb.compile(model, {name: array.shape for name, array in feeds.items()})
    return fn, next(kernel.name for kernel in fn.kernels if kernel.schedule.kernel == "product"), feeds


def test_by_default_it_tries_other_tiles(compiled):
    fn, name, _ = compiled
    own, *others = rows = wb.measure.compare_schedules(*compiled, seconds=0.01).tables["schedules"]
    assert (own["schedule"], own["speedup"]) == (str(fn.kernels[name].schedule), 1)
    assert 1 <= len(others) == len({row["schedule"] for row in rows}) - 1 <= 12
    assert all(row["agrees"] and row["whole_ms"] > 0 for row in rows)


def test_each_schedule_gets_its_own_functions_time(compiled, monkeypatch):
    fn, name, _ = compiled

    def profile(function, _):
        return [Timing(name, "", 0.002 if function is fn else 0.001), Timing("another", "", 0.005)]

    monkeypatch.setattr(wb.runtime.Function, "_warm_profile", profile)
    record = wb.measure.compare_schedules(*compiled, [Schedule(layout="channels_last", tile=(1, LANES))], seconds=0.01)
    found = [row[key] for row in record.tables["schedules"] for key in ("median_ms", "whole_ms")]
    assert found == pytest.approx([2, 7, 1, 6])
    title = " ".join(wb.plots.schedules(record).get_suptitle().split())
    assert f"tile 1x{LANES}" in title
    assert "at 2.0x" in title
    record.tables["schedules"][1]["agrees"] = False
    assert wb.plots.schedules(record).get_suptitle().startswith("None of these")


def test_bad_arguments(compiled):
    fn, name, feeds = compiled
    for arguments, cause in [
        ((wb.load(small_network()), name, feeds), "wb.compile"),
        ((fn, "nothing", feeds), "nothing"),
        ((fn, name, feeds, Schedule()), "a list of"),
        ((fn, name, feeds, [Schedule(tile=(64, 64 * LANES))]), "cannot have"),
    ]:
        with pytest.raises(wb.WorkbenchError, match=cause):
            wb.measure.compare_schedules(*arguments)
