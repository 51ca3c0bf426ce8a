import os
import shutil
import sys

import numpy as np
import onnx
import pytest
from PIL import Image

import workbench as wb
from tests.helpers import DATA, assert_same, feeds_for, noise, parse, reference, small_network, weights_of
from workbench._dataset import Dataset
from workbench.lower._lower import OPERATORS as LOWERED

torch = pytest.importorskip("torch")

from workbench.compress.distil import _training  # noqa: E402
from workbench.compress.distil._network import Network  # noqa: E402
from workbench.compress.distil._torch_ops import OPERATORS  # noqa: E402

BODIES = [
    "a = Conv<strides=[2,1], pads=[0,1,1,2], dilations=[1,2], group=2>(x, k, v)  y = HardSwish(a)",
    'a = Conv<auto_pad="SAME_UPPER", group=2>(x, k)  b = LeakyRelu<alpha=0.3>(a)  y = GlobalAveragePool(b)',
    "a = MaxPool<kernel_shape=[3,2], strides=[2,2], pads=[1,0,0,0], ceil_mode=1>(x)  y = HardSigmoid(a)",
    "a = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(x)  y = Sigmoid(a)",
    "a = AveragePool<kernel_shape=[2,3], pads=[1,0,0,1], count_include_pad=1>(x)  y = Tanh(a)",
    "a = BatchNormalization(x, v, v, v, positive)  b = Clip(a, low)  y = PRelu(x, b)",
    "a = Transpose<perm=[0,2,3,1]>(x)  b = LayerNormalization(a, v, v)  c = MatMul(b, m)  y = Gelu(c)",
    "a = ReduceMean<keepdims=0>(x, spatial)  b = Gemm<alpha=2.0, beta=0.5, transB=1>(a, m, v)  y = Relu(b)",
    "a = ReduceMax(x, spatial)  b = Squeeze(a, spatial)  c = Unsqueeze(b, spatial)  s = Shape(x)  y = Expand(c, s)",
    'a = Pad(x, pads, low)  b = Pad<mode="reflect">(a, pads)  c = Pad<mode="edge">(b, pads)  y = Flatten(c)',
    "a, b = Split<axis=1, num_outputs=2>(x)  c = Sub(a, b)  d = Softmax<axis=2>(a)  y = Concat<axis=-1>(c, d)",
    "a = Slice(x, spatial, ends, spatial)  b = Gather<axis=-1>(a, spatial)  c = Reshape(b, rows)  y = Identity(c)",
    "a = Abs(x)  b = Sqrt(a)  c = Pow(b, x)  d = Neg(c)  e = Exp(d)  f = Erf(x)  h = Mul(e, f)  y = Div(h, low)",
    "y = ReduceSum(x, spatial)",
    "a = Elu(x)  b = Softplus(a)  c = Log(b)  d = Reciprocal(b)  e = Max(c, d, x)  f = Min(e, a)  y = Mean(f, x, a)",
    "a = Ceil(x)  b = Floor(x)  c = Round(x)  d = Sum(a, b, c, x)  e = LogSoftmax(d)  y = ReduceMin(e, spatial)",
    "a = ConvTranspose<strides=[2,1], pads=[1,0,0,1], output_padding=[1,0], group=2>(x, k, v)  y = ReduceL2(a)",
    'a = Resize<mode="linear">(x, , factors)  y = Resize(a, , twice)',
    "a = QuantizeLinear(x, positive)  b = DequantizeLinear(a, positive)  c = QuantizeLinear(b, step, middle)  "
    "y = DequantizeLinear(c, step, middle)",
    "a = Swish<alpha=0.5>(x)  b = RMSNormalization(a, eight)  y = GatherND(b, places)",
    "a = Cast<to=6>(x)  b = Cast<to=1>(a)  e = Equal(a, zero)  c = Where(e, x, b)  y = Add(c, b)",
    "a = Sin(x)  b = Cos(x)  c = CumSum<reverse=1, exclusive=1>(a, last)  d = Trilu<upper=0>(b, last)  y = Add(c, d)",
    "s = Shape(x)  a = ConstantOfShape<value=float[1]{2}>(s)  r = Range(low, end, half)  b = Mul(a, r)  "
    "c = Mul(b, x)  y = Tile(c, times)",
]
CONSTANTS = {
    "k": noise(4, 2, 3, 2),
    "v": noise(4),
    "m": noise(4, 4),
    "positive": 1 + noise(4) ** 2,
    "low": np.float32(-0.5),
}
CONSTANTS |= {
    "spatial": [2, 3],
    "ends": [-1, 99],
    "pads": [0, 0, 1, 0, 0, 0, 2, 1],
    "rows": [0, -1],
    "last": -1,
    "times": [1, 2, 1, 3],
    "end": np.float32(3.5),
    "half": np.float32(0.5),
    "zero": np.int32(0),
    "factors": np.float32([1, 1, 2, 0.75]),
    "twice": np.float32([1, 1, 1, 2]),
    "step": np.float32(0.011),
    "middle": np.int8(-9),
    "eight": noise(8),
    "places": np.int64([[1, 3], [0, 2]]),
}


def graph(body):
    return parse(f"g (float[N,4,7,8] x) => (y) {{ {body} }}", 24, **CONSTANTS)


@pytest.mark.parametrize("body", BODIES)
def test_pytorch_computes_what_onnxruntime_does(body):
    feeds = feeds_for(proto := graph(body))
    network, expected = Network(wb.load(proto).to_ir(), torch.device("cpu")), reference(proto, feeds)
    assert_same({"y": network(feeds, ["y"])["y"].numpy()}, expected, 1e-4)
    network.add_norms([feeds])
    assert_same({"y": network(feeds, ["y"])["y"].numpy()}, expected, 1e-4)


def test_every_operator_with_a_kernel_and_a_gradient_can_be_trained_through():
    of_integers = "ConvInteger DynamicQuantizeLinear MatMulInteger QLinearConv QLinearMatMul".split()
    of_truth = "And Greater GreaterOrEqual IsNaN Less LessOrEqual Not Or Xor".split()
    assert set(LOWERED) - set(OPERATORS) == {*of_integers, *of_truth}


def test_every_operator_is_tried():
    assert {node.op_type for body in BODIES for node in graph(body).graph.node} == set(OPERATORS)


def stripes(count, seed=0):
    """Five classes of noisy colour."""
    labels = np.arange(count) % 5
    pictures = 0.5 * noise(count, 3, 12, 12, seed=seed) + noise(5, 3, 1, 1)[labels]
    return Dataset(pictures, labels, "abcde", lambda batch: {"x": batch})


def accuracy(model, data):
    return np.mean(reference(model, {"x": data.pictures})["y"].argmax(1) == data.labels)


@pytest.mark.parametrize(
    "options",
    [{"sparsity": 0.75}, {"sparsity": 0.75, "pattern": "4x1", "scope": "global"}, {"pattern": "1:4"}],
    ids=str,
)
def test_it_learns_while_it_is_pruned(options):
    model, test = wb.load(small_network()), stripes(200, seed=1)
    result = wb.retrain(model, stripes(320), epochs=6, batch=16, learning_rate=0.02, distillation=0, **options)
    assert accuracy(model, test) < 0.5 < 0.9 < accuracy(result.model, test)
    assert result.report.sparsity == pytest.approx(0.75, abs=0.01)
    assert result.report.losses[-1] < result.report.losses[0]
    onnx.checker.check_model(result.model.to_onnx(), full_check=True)
    kept = weights_of(result.model)["w1"][:, :, 0, 0] != 0
    if pattern := options.get("pattern"):
        assert set(
            kept.reshape(6, 4, 8).sum(1).ravel() % 4 if pattern == "4x1" else kept.reshape(-1, 4).sum(1) - 1
        ) == {0}


def test_distillation_alone_keeps_the_dense_answers():
    data, test = stripes(320), stripes(200, seed=1)
    teacher = wb.retrain(
        wb.load(small_network()), data, 0, epochs=4, batch=16, learning_rate=0.02, distillation=0
    ).model
    data.labels = (data.labels + 1) % 5  # all wrong
    student = wb.retrain(teacher, data, 0.7, epochs=4, batch=16, learning_rate=0.01, distillation=1).model
    assert accuracy(student, test) > 0.9


def test_a_users_folder_and_a_fixed_batch_with_a_softmax(tmp_path):
    for index in range(24):
        (folder := tmp_path / ("blue", "red")[index % 2]).mkdir(exist_ok=True)
        Image.new("RGB", (9, 8), (200 * (index % 2), 5 * index, 200 * (1 - index % 2))).save(folder / f"{index}.png")
    text = """g (float[1,8,8,3] pixels) => (float[1,2] y) { t = Transpose<perm=[0,3,1,2]>(pixels)  a = Conv(t, u)
        b = Relu(a)  c = Conv(b, v)  d = GlobalAveragePool(c)  e = Reshape(d, row)  f = MatMul(e, w)
        p = Softmax(f)  u1 = Unsqueeze(p, axis)  y = Flatten(u1) }"""
    model = wb.load(parse(text, u=noise(8, 3, 3, 3), v=noise(8, 8, 3, 3) / 9, w=noise(8, 2), row=[1, -1], axis=[2]))
    data = wb.zoo.pictures(tmp_path, size=8, mean=0.5, std=0.5, layout="channels_last", input="pixels")
    result = wb.retrain(
        model, data, 0.8, epochs=20, batch=8, learning_rate=0.02, distillation=0, augment=["zoom", "mirror"]
    )
    assert Network(model.to_ir(), torch.device("cpu")).outputs == {"y": "f"}
    assert [reference(result.model, feeds)["y"].argmax() for feeds in data] == data.labels.tolist()


def short_run(checkpoint, **options):
    return wb.retrain(
        wb.load(small_network()), stripes(40), 0.5, **{"epochs": 3, "batch": 8, "checkpoint": checkpoint} | options
    )


def interrupt(checkpoint, monkeypatch):
    step = _training.Trainer._step
    with monkeypatch.context() as patch:
        patch.setattr(_training.Trainer, "_step", lambda self, at: step(self, at) if at < 7 else stop())
        with pytest.raises(KeyboardInterrupt):
            short_run(checkpoint)


def stop():
    raise KeyboardInterrupt


def test_an_interrupted_run_resumes_to_the_same_model(tmp_path, monkeypatch):
    whole = short_run(None)
    interrupt(tmp_path / "run", monkeypatch)
    step, steps = _training.Trainer._step, []
    monkeypatch.setattr(_training.Trainer, "_step", lambda self, at: steps.append(at) or step(self, at))
    resumed = short_run(tmp_path / "run")
    assert steps == list(range(5, 15))
    assert_same(weights_of(resumed.model), weights_of(whole.model), 0)
    assert resumed.report == whole.report


@pytest.fixture
def steps(tmp_path, monkeypatch):
    """Those that are taken after a run with no checkpoint named was interrupted."""
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path))
    interrupt(None, monkeypatch)
    step, steps = _training.Trainer._step, []
    monkeypatch.setattr(_training.Trainer, "_step", lambda self, at: steps.append(at) or step(self, at))
    return steps


def test_a_run_with_no_checkpoint_named_resumes_and_then_leaves_nothing(tmp_path, steps):
    for name in ("0" * 32 + ".npz", "mine.npz"):
        (tmp_path / "checkpoints" / name).touch()
        os.utime(tmp_path / "checkpoints" / name, (0, 0))
    resumed = short_run(None)
    assert steps == list(range(5, 15))
    assert os.listdir(tmp_path / "checkpoints") == ["mine.npz"]
    assert_same(weights_of(resumed.model), weights_of(short_run(None).model), 0)


def test_one_changed_picture_makes_it_another_run(tmp_path, steps):
    (data := stripes(40)).pictures[1, 0, 0, 0] += 1
    wb.retrain(wb.load(small_network()), data, 0.5, epochs=3, batch=8)
    assert steps == list(range(15))
    assert len(os.listdir(tmp_path / "checkpoints")) == 1


def test_a_faulty_cache_does_not_stop_a_run(tmp_path, steps, monkeypatch):
    (kept,) = (tmp_path / "checkpoints").iterdir()
    kept.write_bytes(b"cut")
    short_run(None)
    assert steps == list(range(15))
    (tmp_path / "file").touch()
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "file"))
    with pytest.warns(UserWarning, match="could not be resumed"):
        assert len(short_run(None).report.losses) == 3


def test_the_stored_checkpoint_resumes(tmp_path, monkeypatch):
    shutil.copy(DATA / "checkpoint-v1.npz", tmp_path / "run")
    whole, step, steps = short_run(None).report, _training.Trainer._step, []
    monkeypatch.setattr(_training.Trainer, "_step", lambda self, at: steps.append(at) or step(self, at))
    resumed = short_run(tmp_path / "run").report
    assert (steps, resumed.sparsity) == (list(range(5, 15)), whole.sparsity)
    assert resumed.losses == pytest.approx(whole.losses, rel=0.15)


def test_it_resumes_on_pictures_that_were_resized_a_little_otherwise(tmp_path):
    shutil.copy(DATA / "checkpoint-v1.npz", tmp_path / "run")
    (data := stripes(40)).pictures *= np.float32(1.002)
    result = wb.retrain(wb.load(small_network()), data, 0.5, epochs=3, batch=8, checkpoint=tmp_path / "run")
    with np.load(DATA / "checkpoint-v1.npz") as stored:
        assert result.report.losses[0] == pytest.approx(stored[str(len(stored) - 2)][0] / 5)


def test_a_checkpoint_of_another_run_is_refused_and_kept(tmp_path):
    stored = (DATA / "checkpoint-v1.npz").read_bytes()
    for content, options, cause in [
        (stored, {"epochs": 4}, "epochs=3, not 4"),
        (stored[:999], {}, "damaged"),
        (b"x", {}, "not a"),
    ]:
        (tmp_path / "run").write_bytes(content)
        with pytest.raises(wb.WorkbenchError, match=cause):
            short_run(tmp_path / "run", **options)
        assert (tmp_path / "run").read_bytes() == content


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"batch": 1}, "at least two"),
        ({"learning_rate": 0}, "positive"),
        ({"learning_rate": 1e30}, "Lower learning_rate"),
        ({"augment": ["rotate"]}, "augmentation"),
        ({"augment": ["mix"]}, "no one label"),
        ({"minutes": 0}, "positive"),
        ({"device": "cuda:99"}, "cannot use the device"),
    ],
)
def test_bad_options(options, cause):
    with pytest.raises(wb.WorkbenchError, match=cause):
        short_run(None, **options)


def test_a_checkpoint_is_for_one_graph_and_one_preprocessing(tmp_path):
    shutil.copy(DATA / "checkpoint-v1.npz", tmp_path / "run")
    other, brighter = small_network(), stripes(40)
    other.graph.node[2].op_type, brighter.pictures = "Tanh", 2 * brighter.pictures
    for proto, data, cause in ((other, stripes(40), "another model"), (small_network(), brighter, "other data")):
        with pytest.raises(wb.WorkbenchError, match=cause):
            wb.retrain(wb.load(proto), data, 0.5, epochs=3, batch=8, checkpoint=tmp_path / "run")


def test_zeros_that_it_had_stay():
    pruned = wb.prune(wb.load(small_network()), 0.9).model
    after = weights_of(wb.retrain(pruned, stripes(40), 0.5, layers=["expand"], epochs=2, batch=8).model)
    for name in ("w1", "w3"):
        np.testing.assert_array_equal(after[name] == 0, weights_of(pruned)[name] == 0)


def test_bad_models_and_data(monkeypatch):
    unknown = small_network()
    unknown.graph.node[2].op_type = "Sinh"
    four = Dataset(stripes(8).pictures, np.zeros(8, int), "abcd", lambda batch: {"x": batch})
    for proto, data, cause in [
        (unknown, stripes(8), "no gradient for 'Sinh', as in the node 'relu'"),
        (small_network(), four, "5 scores, but the data has 4 classes"),
        (small_network(), [{"z": noise(1)}], "does not fit"),
    ]:
        with pytest.raises(wb.WorkbenchError, match=cause):
            wb.retrain(wb.load(proto), data, 0.5)
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(wb.WorkbenchError, match="'train' extra"):
        short_run(None)
