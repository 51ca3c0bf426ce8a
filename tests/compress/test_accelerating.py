"""The search. Its clock counts work, so that no test depends on this machine's speed."""

import itertools
import json
import sys

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy import stats

import workbench as wb
from tests.helpers import HOSTILE, assert_same, noise, parse, reference, small_network
from tests.tiers import portion
from workbench._dataset import Dataset
from workbench.cli import main
from workbench.compress._pool import Pool, digest
from workbench.compress.prune._shares import Dial, cheaper_and_cheaper, cost_left, harm_of
from workbench.compress.search import _search, _timer
from workbench.compress.search._interval import of_events
from workbench.compress.search._judge import Budget, Judge
from workbench.compress.search._picture import shrunk, smaller_sizes, with_picture


@pytest.fixture(autouse=True)
def counted_time(monkeypatch):
    slowness = itertools.cycle([1, 3, 2])  # of the machine, from race to race

    def by_node(self, functions):
        runs = (function._profile(self.feeds) for function in functions)
        return [{t.name: 1e-9 * t.multiply_adds / (1 + t.in_integers) for t in run if t.multiply_adds} for run in runs]

    def race(self, function, against, seconds=0):
        own, other = (1e-9 + sum(each.values()) for each in by_node(self, [function, against]))
        return {"median_ms": 1e3 * own * next(slowness), "speedup": other / own}

    monkeypatch.setattr(_timer.Timer, "by_node", by_node)
    monkeypatch.setattr(_timer.Timer, "race", race)


def classifier():
    """Of colours, with channels to spare."""
    text = """g (float[1,3,16,16] x) => (float[1,4] y) { a = Conv<pads=[1,1,1,1]>(x, u)  b = Relu(a)  c = Conv(b, v)
        d = Relu(c)  e = GlobalAveragePool(d)  f = Flatten(e)  y = Gemm(f, w) }"""
    return parse(text, u=(noise(32, 3, 1, 1) + noise(32, 3, 3, 3) / 9) / 9, v=noise(32, 32, 1, 1) / 4, w=noise(32, 4))


def colours(count, seed=0):
    pictures = noise(count, 3, 1, 1, seed=seed) + noise(count, 3, 16, 16, seed=seed) / 9
    return Dataset(pictures, None, (), lambda batch: {"x": batch})


def tops(model, data):
    run = wb.compile(wb.load(model) if isinstance(model, onnx.ModelProto) else model, backend="interpreter").run
    return np.array([run(feeds)["y"].argmax() for feeds in data])


@pytest.mark.slow
def test_the_fastest_within_the_budget_wins_and_holds_on_other_pictures():
    result = wb.accelerate(
        wb.load(classifier()), colours(400), agreement=0.85, ways=set(_search.WAYS) - {"distillation"}
    )
    report, others = result.report, colours(300, seed=1)
    best = report.candidates[report.chosen]
    assert best.speedup == max(each.speedup for each in report.candidates if each.within) > 4
    assert all(each.within == (each.agreement.low >= 0.85) for each in report.candidates)
    assert not all(each.within for each in report.candidates)
    assert best.speedup == pytest.approx(report.candidates[0].median_ms / best.median_ms)
    assert (best.form.int8, best.form.picture, report.samples) == (True, (8, 8), 160)
    assert str(best.form) in report.summary
    assert np.mean(tops(result.model, others) == tops(classifier(), others)) >= 0.85
    onnx.checker.check_model(proto := result.model.to_onnx(), full_check=True)
    assert (proto.graph.input, proto.graph.output) == (classifier().graph.input, classifier().graph.output)


@pytest.mark.slow
def test_distilling_never_sees_what_it_is_judged_on(monkeypatch):
    pytest.importorskip("torch")
    from workbench.compress.distil import _schedule, _training

    seen, plain, run = set(), _schedule.Views.plain, _training.Trainer.run

    def watched(self, step):
        for feeds in plain(self, step):
            seen.update(digest({"x": x}) for x in feeds["x"])
            yield feeds

    monkeypatch.setattr(_schedule.Views, "plain", watched)
    monkeypatch.setattr(_training.Trainer, "run", lambda self, _, checkpoint: run(self, 0.5, checkpoint))
    data, ways = colours(200), ["int8", "channels", "distillation"]
    report = wb.accelerate(wb.load(classifier()), data, list(data[:120]), accuracy_loss=0.1, ways=ways).report
    assert (report.left_out, report.candidates[-1].form.rounded) == ({}, True)
    assert 0 < report.candidates[-4].form.views < report.candidates[-2].form.views
    assert seen == {digest(feeds) for feeds in data[120:]}


def test_a_budget_that_so_few_samples_cannot_show_gives_the_original():
    model = wb.load(classifier())
    result = wb.accelerate(model, colours(20), agreement=0.95, ways=["int8"])
    assert result.model is model
    assert (result.report.candidates[1].agreement.value, result.report.candidates[1].within) == (1, False)
    assert "Nothing faster" in result.report.summary


def test_stopping_it_keeps_the_best_so_far(monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(_search, "with_picture", stop)
    report = wb.accelerate(wb.load(classifier()), colours(100), agreement=0.7).report
    assert (report.stopped, report.chosen) == (True, 1)
    assert report.summary.startswith("Stopped early. The fastest within the budget is int8")


def test_no_time_gives_the_original():
    assert len(wb.accelerate(wb.load(classifier()), colours(9), agreement=0.1, minutes=1e-9).report.candidates) == 1


def test_ways_that_do_not_suit_are_left_out(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    proto = parse("g (float[1,8] x) => (y) { a = MatMul(x, w)  y = Tanh(a) }", w=noise(8, 8))
    proto.graph.node[0].name = HOSTILE
    ways, samples = ["picture", "channels", "distillation"], [{"x": x} for x in noise(9, 1, 8)]
    report = wb.accelerate(wb.load(proto), samples, agreement=0.9, ways=ways).report
    assert (set(report.left_out), report.compared) == (set(ways), {"y": "cosine"})
    assert "'train' extra" in report.left_out["distillation"]


def test_a_model_for_one_size_of_picture_keeps_it():
    text = "g (float[1,3,16,16] x) => (y) { a = Conv(x, u)  f = Flatten(a)  y = Gemm(f, w) }"
    model = wb.load(parse(text, u=noise(2, 3, 1, 1), w=noise(512, 4)))
    result = wb.accelerate(model, colours(9), agreement=0, ways=["picture"])
    assert (result.model, list(result.report.left_out)) == (model, ["picture"])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "Give a budget"),
        ({"agreement": 95}, "0 to 1"),
        ({"agreement": 0.9, "minutes": 0}, "positive"),
        ({"agreement": 0.9, "ways": ["int4"]}, "Unknown way"),
        ({"agreement": 0.9, "compare": {"z": "top"}}, "Unknown output"),
        ({"accuracy_loss": 0.1, "compare": "cosine"}, "gives scores"),
        ({"agreement": 0.9, "validation": colours(4)}, "to be judged on"),
        ({"agreement": 0.9, "validation": [{"x": noise(1, 3)}]}, "Sample 1 of validation"),
        ({"agreement": 0.9, "validation": []}, "no samples"),
    ],
)
def test_bad_arguments(options, cause):
    with pytest.raises(wb.WorkbenchError, match=cause):
        wb.accelerate(wb.load(classifier()), colours(4), **options)


def test_a_map_is_not_taken_for_scores():
    model = wb.load(parse("g (float[1,3,16,16] x) => (y) { y = Conv(x, u) }", u=noise(2, 3, 1, 1)))
    with pytest.raises(wb.WorkbenchError, match="compare="):
        wb.accelerate(model, colours(4), agreement=0.9)


def judge_of(scores, budget, labels=None):
    """Of a model that gives its input."""
    graph = wb.load(parse("g (float[1,K] x) => (y) { y = Softmax(x) }"))._ir.graph
    data = Dataset(scores, labels, range(scores.shape[1]), lambda batch: {"x": batch})
    return Judge(graph, lambda feeds: {"y": feeds["x"]}, Pool(graph, data, "data"), budget, None)


def test_the_loss_that_is_estimated_without_labels_is_the_true_one_for_a_calibrated_model():
    scores, rng = 2 * noise(3000, 5), np.random.default_rng(0)
    moved = {x.tobytes(): x + noise(5, seed=index) for index, x in enumerate(scores)}
    verdict = judge_of(scores, Budget(None, 0.5)).verdict(lambda feeds: {"y": moved[feeds["x"].tobytes()][None]})
    labels = (scores + rng.gumbel(size=(40, *scores.shape))).argmax(2)  # drawn by the model's own odds
    lost = np.mean(scores.argmax(1) == labels) - np.mean(np.argmax([*moved.values()], 1) == labels)
    assert lost <= verdict.loss.value < 1.5 * lost < 1 - verdict.agreement.value


def test_labels_can_object_and_many_can_vouch():
    scores = np.float32([0.01, 0]) + noise(1000, 1)  # the original can hardly tell
    for label, within in ((0, False), (1, True)):
        judge = judge_of(scores, Budget(None, 0.05), np.full(1000, label))
        verdict = judge.verdict(lambda feeds: {"y": -feeds["x"]})
        assert (verdict.loss.high < 0.05, verdict.accuracy, verdict.within) == (True, label, within)
    sure = judge_of(scores * np.float32([1, 0]) + np.float32([9, 0]), Budget(None, 0.05), np.ones(1000, int))
    assert sure.verdict(lambda feeds: {"y": -feeds["x"]}).within


def test_nan_agrees_with_nothing():
    judge = judge_of(np.float32([9, 0]) + noise(50, 2), Budget(0.5, 0.5))
    verdict = judge.verdict(lambda feeds: {"y": feeds["x"] * np.nan})
    assert (verdict.agreement.value, verdict.loss.value) == (0, 1)


@pytest.mark.parametrize(("events", "count"), [(0, 10), (3, 40), (200, 200)])
def test_the_interval_of_a_share_is_wilsons(events, count):
    found, wilson = of_events(np.arange(count) < events), stats.binomtest(events, count).proportion_ci(0.9, "wilson")
    assert (found.low, found.high) == pytest.approx(tuple(wilson), abs=1e-4)


@given(st.integers(0, 10**6))
@settings(max_examples=portion(100))
def test_no_settings_are_cheaper_and_less_harmful_than_those_on_the_path(seed):
    rng, names = np.random.default_rng(seed), "abc"
    dials = [Dial(np.append(0, rng.random(3).cumsum()), {x: np.append(1, rng.uniform(0.1, 1.1, 3))}) for x in names]
    costs = dict(zip(names, rng.random(3) + 0.1, strict=True))
    every = np.array([(harm_of(dials, x), cost_left(dials, x, costs)) for x in itertools.product(range(4), repeat=3)])
    for own in cheaper_and_cheaper(dials, costs):
        assert not (every < np.subtract((harm_of(dials, own), cost_left(dials, own, costs)), 1e-9)).all(1).any()
    assert cost_left(dials, own, costs) == pytest.approx(every[:, 1].min())


@pytest.mark.parametrize("shape", [(1, 3, 224, 224), (2, 100, 150, 3)])
def test_the_picture_is_shrunk_inside_the_graph_by_our_own_kernel(shape):
    model, feeds = wb.load(parse("g (float[N,A,B,C] x) => (y) { y = Neg(x) }", 11)), {"x": noise(*shape)}
    for size in smaller_sizes(feeds)[1:3]:
        model = with_picture(model, feeds, size)
        fn, expected = wb.compile(model, {"x": shape}), {"y": -shrunk(feeds, size)["x"]}
        assert not fn.fallback_nodes
        assert_same(fn.run(feeds), expected, 1e-4)
        assert_same(reference(model, feeds), expected, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("pattern", ["channels", "unstructured"])
def test_a_speedup_in_place_of_a_sparsity(pattern):
    model = wb.load(classifier())
    options = {"calibration": colours(20), "pattern": pattern, "layers": "all"}
    result = wb.prune(model, speedup=1.5, **options)
    before, after = (
        sum(t.multiply_adds for t in wb.compile(x)._profile(colours(1)._batch([0]))) for x in (model, result.model)
    )
    assert 1.5 <= result.report.speedup == pytest.approx(before / after, rel=0.01)
    with pytest.raises(wb.WorkbenchError, match="at most"):
        wb.prune(model, speedup=1000, **options)
    with pytest.raises(wb.WorkbenchError, match="takes no sparsity"):
        wb.prune(model, 0.5, speedup=2, **options)


@pytest.mark.slow
def test_prune_within_takes_the_fastest_share_within_the_budget():
    data, model = colours(200, seed=1), wb.load(classifier())
    data.labels, data.classes = tops(model, data), "abcd"
    result = wb.prune_within(model, colours(20), data, accuracy_loss=0.1, layers="all", tries=3)
    dense, *others = candidates = result.report.candidates
    assert (dense.sparsity, dense.accuracy, dense.agreement, len(others)) == (0, 1, 1, 3)
    best = min((each for each in candidates if each.within), key=lambda each: each.median_ms)
    assert 0 < result.report.sparsity == best.sparsity
    assert np.mean(tops(result.model, data) == data.labels) == pytest.approx(best.accuracy, abs=0.011)
    assert best.accuracy > 0.9
    assert "chosen" in str(result.report)


def test_prune_within_needs_answers_to_compare():
    model, samples = wb.load(parse("g (float[9,8] x) => (y) { y = MatMul(x, w) }", w=noise(8, 1))), [{"x": noise(9, 8)}]
    with pytest.raises(wb.WorkbenchError, match="no two scores"):
        wb.prune_within(model, samples, samples, agreement=0.9, layers="all")


def test_the_command(tmp_path, capsys):
    onnx.save(classifier(), tmp_path / "m.onnx")
    for index, colour in enumerate(np.random.default_rng(0).integers(256, size=(60, 3))):
        (folder := tmp_path / ("few", "more", "more")[index % 3]).mkdir(exist_ok=True)
        Image.new("RGB", (20, 16), tuple(colour)).save(folder / f"{index}.png")
    command = ["accelerate", str(tmp_path / "m.onnx"), "-o", str(tmp_path / "fast.onnx"), "--agreement=0.6"]
    assert main(command) == 1
    command += [f"--calibration={tmp_path / 'few'}", f"--validation={tmp_path / 'more'}", "--mean=0.5", "--std=0.2"]
    assert main([*command, "--ways=int8", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["samples"], report["chosen"], "is int8" in report["summary"]) == (40, 1, True)
    assert "QuantizeLinear" in [node.op_type for node in onnx.load(tmp_path / "fast.onnx").graph.node]


@pytest.mark.slow
def test_the_frontier_has_the_peers_and_the_cheap_alternatives():
    data, model = colours(60, seed=1), wb.load(classifier())
    data.labels, data.classes = tops(model, data), "abcd"
    result = wb.accelerate(model, colours(200), accuracy_loss=0.2, ways=["int8"])
    record = wb.measure.frontier(result, colours(20), data, engines=["onnxruntime-int8"], seconds=0.01)
    points = record.tables["points"]
    assert [(row["engine"], row["role"]) for row in points] == [
        ("onnxruntime", "original"),
        ("onnxruntime-int8", "original"),
        ("workbench", "candidate"),
        ("workbench", "chosen"),
        ("onnxruntime", "our model"),
        *[("onnxruntime-int8", "smaller")] * 3,
    ]
    assert points[3]["accuracy"] == pytest.approx(np.mean(tops(result.model, data) == data.labels), abs=0.02)
    assert all(row["accuracy_low"] < row["accuracy"] == row["agreement"] > 0.7 for row in points)
    assert wb.measure.Record(**json.loads(json.dumps(vars(record)))).tables == record.tables
    with pytest.raises(wb.WorkbenchError, match="Expected the result of"):
        wb.measure.frontier(wb.prune(wb.load(small_network()), 0.5), data, data)
