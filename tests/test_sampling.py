import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb
from tests.helpers import noise, parse
from workbench._sampling import MOST_STREAMED, sample, so_many_of, spread
from workbench.compress import _pool, _samples
from workbench.measure import _grid, _inputs
from workbench.publish._subjects import Subject


def numbered(count, sizes=(1,)):
    return [{"x": np.full(size, n)} for n, size in zip(range(count), itertools.cycle(sizes))]


def copied(feeds, number):
    assert feeds["x"][0] == number - 1
    return {"x": feeds["x"].copy()}


def numbers(feeds):
    return [int(each["x"][0]) for each in feeds]


@pytest.mark.parametrize("count", [200, 2000, 50_000, 200_000])
@pytest.mark.parametrize("used", [8, 24, 100])
def test_sorted_classes_each_get_their_share(count, used):
    assert sorted(order := spread(count)) == list(range(count))
    assert np.abs(np.bincount(order[:used] * 4 // count, minlength=4) - used / 4).max() <= 2


@pytest.mark.parametrize("classes", [2, 3, 4, 8, 10, 16, 21, 32, 55, 64])
def test_classes_that_take_turns_are_all_met(classes):
    counts = np.bincount(spread(32_000)[:1000] % classes, minlength=classes)
    assert np.abs(counts - 1000 / classes).max() < 4 * np.sqrt(1000 / classes)


@given(st.integers(0, 200), st.lists(st.integers(1, 4), min_size=1, max_size=3), st.integers(200, 2000))
def test_a_generator_gives_what_a_list_does(count, sizes, room):
    data = numbered(count, sizes)
    listed, streamed = sample(data, room, copied), sample(iter(data), room, copied)
    assert numbers(listed) == numbers(streamed) == spread(count)[: len(listed)].tolist()
    assert (listed.offered, listed.ended) == (streamed.offered, streamed.ended) == (count, True)
    held = np.cumsum([0] + [each["x"].nbytes for each in listed])
    assert (held[:-1] <= room).all()
    assert held[-1] > room or len(listed) == count


def test_only_the_chosen_pictures_are_decoded():
    decoded = []
    data = wb.zoo.Dataset(np.arange(10**5), None, (), lambda batch: decoded.extend(batch) or {"x": batch})
    chosen = sample(data, 79, copied)
    assert (len(decoded), chosen.offered, so_many_of(len(chosen), chosen.offered)) == (10, 10**5, "10 of 100,000")
    assert np.ptp(decoded) > 80_000


@pytest.mark.parametrize(("size", "read"), [(1, 321), (0, MOST_STREAMED)])
def test_an_endless_stream_is_left_and_that_is_said(size, read):
    chosen = sample(itertools.repeat({"x": np.zeros(size)}), 80, lambda feeds, _: feeds)
    assert so_many_of(len(chosen), chosen.offered, chosen.ended).endswith(f" of the first {read:,}")


def test_a_stream_that_knows_its_length_is_read_to_its_end():
    chosen = sample(dict(enumerate(numbered(1000))).values(), 79, copied)
    assert (numbers(chosen), chosen.offered) == (spread(1000)[:10].tolist(), 1000)


@pytest.mark.parametrize("form", [list, iter, _samples.listed_samples])
def test_calibration_meets_both_halves_of_a_sorted_list(monkeypatch, form):
    monkeypatch.setattr(_samples, "_MOST_BYTES", 20 * 32 - 1)
    model = wb.load(parse("g (float[8] x) => (y) { y = MatMul(x, w) }", w=noise(8, 8)))._ir
    samples = _samples.Samples(model, form([{"x": np.full(8, n, "f")} for n in range(256)]))
    assert (len(samples.given), samples.given.offered) == (20, 256)
    assert numbers(samples[at] for at in range(20)) == spread(256)[:20].tolist()
    assert sum(samples[at]["x"][0] < 128 for at in range(20)) == 10


def sorted_by_class(count):
    labels = np.arange(count) * 2 // count
    return wb.zoo.Dataset(labels, labels, ("0", "1"), lambda batch: {"x": np.ones((1, 4), "f")}, open_ended=True)


def always_the_first_class():
    return wb.load(parse("g (float[1,4] x) => (float[1,3] y) { y = MatMul(x, w) }", w=np.float32([[1, 0, 0]] * 4)))


@pytest.mark.slow
def test_a_sweep_scores_all_over_a_sorted_dataset(monkeypatch):
    monkeypatch.setattr(_inputs, "_MOST_PICTURE_BYTES", 64 * 16)
    monkeypatch.setattr(_grid, "STEPS", ["accuracy"])
    record = wb.measure.sweep_grid(always_the_first_class(), [{}], data=sorted_by_class(1024), cache=False)
    (row,) = record.tables["configurations"]
    assert (row["accuracy"], row["original_accuracy"], row["pictures"], row["pictures_offered"]) == (0.5, 0.5, 64, 1024)
    assert "64 of 1,024" in str(record)
    assert "64 of 1,024" in wb.plots.configurations(record).get_supxlabel().replace("\n", " ")


def test_figures_calibrate_and_score_all_over_a_sorted_dataset():
    subject = Subject.of(always_the_first_class(), None, sorted_by_class(4096))
    assert (subject.calibration.labels.mean(), subject.pictures.labels.mean()) == (0.5, 0.5)


def test_validation_from_a_generator_is_copied_and_must_end():
    def refilled(array):
        for number in range(3):
            array[:] = number
            yield {"x": array}

    assert numbers(_pool._listed(refilled(np.zeros(1)), "validation")) == [0, 1, 2]
    feeds = {"x": noise(1, 4)}
    with pytest.raises(wb.WorkbenchError, match="has not ended"):
        wb.prune_within(always_the_first_class(), [feeds], itertools.repeat(feeds), agreement=0.9)
