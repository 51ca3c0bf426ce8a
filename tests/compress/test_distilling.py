"""Retraining without labels."""

import shutil
import time

import numpy as np
import onnx
import pytest

import workbench as wb
from tests.helpers import DATA, assert_same, noise, op_types, parse, reference, small_network, weights_of
from workbench._dataset import Dataset
from workbench._drift import drift_of
from workbench.compress import _pool
from workbench.compress._augment import mixed

torch = pytest.importorskip("torch")

from workbench.compress.distil import _masks, _retrain, _training  # noqa: E402
from workbench.compress.distil._network import Network  # noqa: E402
from workbench.compress.distil._torch_ops import OPERATORS  # noqa: E402

PICTURES = 0.5 * noise(264, 3, 12, 12) + noise(264, 3, 1, 1)
DATASET, OTHERS = Dataset(PICTURES[:64], None, (), lambda batch: {"x": batch}), {"x": PICTURES[64:]}


def drift(model, original=None, feeds=OTHERS):
    return drift_of([(reference(model, feeds)["y"], reference(original or small_network(), feeds)["y"])])


def run(sparsity=0.7, data=DATASET, **options):
    return wb.retrain(wb.load(small_network()), data, sparsity, **{"epochs": 2, "learning_rate": 2e-3} | options)


@pytest.mark.parametrize(
    ("sparsity", "pattern", "batch"),
    [(0.8, "unstructured", 8), (0.7, "1x4", 32), (None, "1:4", 8), (0.7, "channels", 8)],
)
def test_it_comes_closer_than_one_shot_does(sparsity, pattern, batch):
    one_shot = wb.prune(wb.load(small_network()), sparsity, pattern=pattern, calibration=DATASET)
    result = run(sparsity, pattern=pattern, epochs=2 * batch, batch=batch)
    assert result.report.sparsity == pytest.approx(one_shot.report.sparsity, abs=0.02)
    assert drift(result.model) < 0.8 * drift(one_shot.model)
    assert (result.report.views, result.report.samples) == (128 * batch, 64)
    onnx.checker.check_model(result.model.to_onnx(), full_check=True)


def test_it_starts_from_the_reconstruction():
    hardly = drift(run(epochs=1, learning_rate=1e-12).model)
    refitted, plain = (drift(wb.prune(wb.load(small_network()), 0.7, calibration=x).model) for x in (DATASET, None))
    assert hardly == pytest.approx(refitted, rel=0.1)
    assert hardly < 0.5 * plain


def test_weights_come_back_but_not_the_zeros_that_it_had(monkeypatch):
    masks, choose = [], _masks.Masks._choose
    monkeypatch.setattr(
        _masks.Masks, "_choose", lambda self, *x: masks.append(self._gone[0].clone()) or choose(self, *x)
    )
    had = wb.prune(wb.load(small_network()), 0.3).model
    after = wb.retrain(had, DATASET, 0.7, epochs=6, learning_rate=0.02).model
    assert (masks[0] & ~masks[-1]).any()
    assert not weights_of(after)["w1"][weights_of(had)["w1"] == 0].any()


def test_large_weights_stay_though_no_sample_has_woken_their_channel(monkeypatch):
    monkeypatch.setattr(_retrain, "_STARTING", -1)  # from the dense model, so that training chooses every zero
    weight = noise(16, 16)
    weight[0] = 8
    model = parse("g (float[N,16] x) => (float[N,16] y) { y = MatMul(x, w) }", w=weight)
    asleep = [{"x": row[None] * (np.arange(16, dtype=np.float32) > 0)} for row in noise(32, 16, seed=1)]
    after = wb.retrain(wb.load(model), asleep, 0.5, layers=["all"], epochs=1).model
    assert weights_of(after)["w"][0].all()


def test_minutes_end_it_with_all_the_zeros(monkeypatch):
    now, step = [0.0], _training.Trainer._step
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr(_training.Trainer, "_step", lambda self, at: now.insert(0, now[0] + 20) or step(self, at))
    report = run(epochs=None, minutes=1, batch=8).report
    assert (report.views, len(report.losses)) == (24, 3)
    assert report.sparsity == pytest.approx(0.7, abs=0.01)


def test_training_starts_with_all_the_zeros(monkeypatch):
    shares, step = [], _training.Trainer._step
    monkeypatch.setattr(
        _training.Trainer, "_step", lambda self, at: shares.append(self._masks.share_at(0)) or step(self, at)
    )
    run()
    assert shares[0] == pytest.approx(0.7, abs=0.01)


def test_with_no_time_to_reconstruct_it_starts_dense():
    assert run(epochs=None, minutes=1e-9).report.sparsity == pytest.approx(0.7, abs=0.01)


@pytest.mark.parametrize("pattern", ["unstructured", "channels"])
def test_a_killed_run_resumes_to_the_same_model(tmp_path, monkeypatch, pattern):
    whole, step, steps = run(pattern=pattern, batch=8), _training.Trainer._step, []

    def until_killed(self, at):
        steps.append(at)
        if steps == [0, 1, 2, 3, 4, 5]:
            raise SystemExit
        return step(self, at)

    monkeypatch.setattr(_training, "_SAVE_SECONDS", -1)
    monkeypatch.setattr(_training.Trainer, "_step", until_killed)
    with pytest.raises(SystemExit):
        run(pattern=pattern, batch=8, checkpoint=tmp_path / "run")
    resumed = run(pattern=pattern, batch=8, checkpoint=tmp_path / "run")
    assert steps == [*range(6), *range(5, 16)]
    assert_same(weights_of(resumed.model), weights_of(whole.model), 0)


def test_the_stored_checkpoint_resumes_with_the_time_that_it_had_left(tmp_path, monkeypatch):
    shutil.copy(DATA / "checkpoint-unlabelled-v1.npz", tmp_path / "run")  # after 4 steps and 40 of its 60 seconds
    now, step = [0.0], _training.Trainer._step
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr(_training.Trainer, "_step", lambda self, at: now.insert(0, now[0] + 10) or step(self, at))
    result = run(epochs=None, minutes=1, checkpoint=tmp_path / "run")
    assert (now[0], result.report.views, len(result.report.losses)) == (20, 48, 6)
    assert drift(result.model) < drift(wb.prune(wb.load(small_network()), 0.7).model)


def test_a_checkpoint_resumes_on_a_device_whose_usual_batch_is_another(tmp_path):
    begun = run(batch=64, checkpoint=tmp_path / "run")  # as on a GPU
    assert_same(weights_of(run(device="cpu", checkpoint=tmp_path / "run").model), weights_of(begun.model), 1e-5)


def test_views_that_are_made_ahead_are_the_same():
    from workbench.compress.distil._schedule import UNLABELLED_WAYS, Schedule, Views

    pool = _pool.Pool(wb.load(small_network())._ir.graph, DATASET, "data")
    views = Views(pool, Schedule(0, 1, 8, 1, 1, UNLABELLED_WAYS, 0))
    for step, [feeds] in zip(range(3, 20), views.ahead(3, threads=4), strict=False):
        assert_same(feeds, next(views(step)), 0)


def test_the_last_steps_know_the_rounding():
    result = run(0.5, pattern="int8", int8=True, epochs=4)
    assert "QuantizeLinear" in op_types(result.model)
    assert result.report.views > 4 * 64
    assert drift(result.model) < 1.1 * drift(run(0.5, pattern="int8", epochs=4).model) + 0.02
    network = Network(result.model.to_ir(), torch.device("cpu"))
    assert drift_of([(network(OTHERS, ["y"])["y"].numpy(), reference(result.model, OTHERS)["y"])]) < 2e-3


def test_biases_in_integers_learn():
    from workbench.compress.distil._distil import Teacher
    from workbench.compress.distil._schedule import Schedule
    from workbench.passes._editor import Editor

    model, lopsided = wb.load(small_network()), small_network()
    lopsided.graph.initializer.append(onnx.numpy_helper.from_array(2 * noise(8), "off"))
    lopsided.graph.node[0].input.append("off")
    quantised = wb.quantize(wb.load(lopsided), calibration=DATASET).model
    teacher = Teacher(model.to_ir(), _pool.Pool(model._ir.graph, DATASET, "data"), "cpu")
    teacher.train(editor := Editor(quantised.to_ir()), Schedule(0, 8, 8, 0.05, 1, [], 0))
    assert drift(wb.Model(editor.model, "mended")) < 0.7 * drift(quantised)


def test_a_model_in_int8_stays_so():
    quantised = wb.quantize(wb.load(small_network()), calibration=DATASET, layers="all").model
    result = wb.retrain(quantised, DATASET, 0.5, pattern="int8", epochs=6, learning_rate=2e-3)
    assert op_types(result.model).count("DequantizeLinear") == op_types(quantised).count("DequantizeLinear")
    assert drift(result.model) < drift(wb.prune(quantised, 0.5, pattern="int8").model)


def test_a_transformer_on_texts_of_any_length():
    text = """g (int64[N,L] ids, int64[N,L] mask) => (float[N,L,16] y, int64[N,L,1] top) {
        x = Gather(table, ids)  q = MatMul(x, wq)  k = MatMul(x, wk)  t = Transpose<perm=[0,2,1]>(k)  s = MatMul(q, t)
        m = Unsqueeze(mask, one)  h = Less(m, one)  masked = Where(h, least, s)  p = Softmax(masked)
        c = MatMul(p, x)  o = MatMul(c, wo)  r = Add(o, x)  y = LayerNormalization(r, gain)
        top = ArgMax<axis=2>(y) }"""
    weights = {f"w{name}": noise(16, 16, seed=seed) / 4 for seed, name in enumerate("qko")}
    proto = parse(text, **weights, table=noise(30, 16), one=[1], least=np.float32(-1e9), gain=1 + noise(16) / 9)
    rng = np.random.default_rng(0)
    *texts, others = (
        {"ids": rng.integers(30, size=shape), "mask": np.ones(shape, np.int64)}
        for shape in [*((1, 4 + n % 3) for n in range(48)), (40, 5)]
    )
    one_shot = wb.prune(wb.load(proto), 0.7, layers="all", calibration=texts).model
    result = wb.retrain(wb.load(proto), iter(texts), 0.7, layers="all", epochs=12, learning_rate=5e-3)
    assert drift(result.model, proto, others) < 0.95 * drift(one_shot, proto, others)


def test_a_graph_for_one_sample_learns_from_one_at_a_time():
    text = "g (float[1,8] x) => (y) { a = MatMul(x, u)  b = Relu(a)  c = Reshape(b, row)  y = MatMul(c, v) }"
    proto, samples = parse(text, u=noise(8, 16), v=noise(16, 4), row=[16]), [{"x": x} for x in noise(32, 1, 8)]
    losses = wb.retrain(wb.load(proto), samples, 0.6, layers="all", learning_rate=0.02, passes=[]).report.losses
    assert losses[-1] < max(losses)


def test_a_strided_depthwise_layer_has_the_same_gradient_in_bfloat16():
    given, gradients = {"strides": [2, 2], "pads": [1, 1, 1, 1], "group": 8}, []
    for dtype in (torch.float32, torch.bfloat16):
        x = torch.tensor(noise(2, 8, 9, 8), dtype=dtype, requires_grad=True)
        OPERATORS["Conv"](given, x, torch.tensor(noise(8, 1, 3, 3), dtype=dtype)).square().sum().backward()
        gradients.append({"x": x.grad.float().numpy()})
    assert_same(gradients[1], gradients[0], 0.03)


def test_it_learns_in_bfloat16(monkeypatch):
    full = run(epochs=6)
    monkeypatch.setattr(_training, "suits_bfloat16", lambda *_: True)
    assert 0 < abs(drift(run(epochs=6).model) / drift(full.model) - 1) < 0.2


def test_mixed_texts_keep_their_tokens_and_masks_together():
    ids = np.arange(400).reshape(40, 10)
    result = mixed({"ids": ids, "mask": ids % 7}, np.random.default_rng(0))
    assert (result["ids"] != ids).any()
    np.testing.assert_array_equal(result["ids"] % 10, ids % 10)
    np.testing.assert_array_equal(result["ids"] % 7, result["mask"])


def test_only_so_many_pictures_are_kept(monkeypatch):
    monkeypatch.setattr(_pool, "_KEPT_BYTES", 10 * PICTURES[0].nbytes)
    pool = _pool.Pool(wb.load(small_network())._ir.graph, DATASET, "data")
    assert sorted(float(feeds["x"].sum()) for feeds in pool) == sorted(float(x.sum()) for x in PICTURES[:64])
    assert len(pool._kept) == 10
