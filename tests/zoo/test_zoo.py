import gzip
import sys

import numpy as np
import pytest

import workbench as wb
from tests.helpers import ROOT, assert_same, noise, op_types, reference, weights_of
from workbench.zoo._fashion import preprocess
from workbench.zoo._recipe import make_bundle


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["", "-sparse", "-narrow"])
def test_the_bundled_models_are_accurate(suffix):
    fashion = wb.load(f"fashion-mobilenetv2{suffix}")
    data = wb.zoo.dataset("fashion-mnist")
    images = np.concatenate([feeds["image"] for feeds in data])
    logits = wb.compile(fashion, {"image": images.shape}, threads=2).run({"image": images})["logits"]
    assert_same({"logits": logits[:100]}, reference(fashion, {"image": images[:100]}), 1e-4)
    assert len(data) == 1000
    assert np.mean(logits.argmax(axis=1) == data.labels) >= 0.92


def test_the_bundled_transformer_is_all_native():
    model, images = (
        wb.load("fashion-vit"),
        np.concatenate([each["image"] for each in wb.zoo.dataset("fashion-mnist")[:40]]),
    )
    fn = wb.compile(model, {"image": images.shape}, threads=2)
    assert fn.fallback_nodes == []
    assert_same(fn.run({"image": images}), reference(model, {"image": images}), 1e-4)


def test_the_sparse_one_has_its_zeros_in_a_quarter_of_the_memory():
    model = wb.load("fashion-mobilenetv2-sparse")
    assert set(op_types(model)) == {"Conv", "Clip", "Add", "GlobalAveragePool", "Flatten", "Gemm"}
    pruned = {n: w for n, w in weights_of(model).items() if w.ndim == 4 and w.shape[2:] == (1, 1)}
    assert sum((w == 0).sum() for w in pruned.values()) / sum(w.size for w in pruned.values()) >= 0.8999
    sizes = [symbol.size for symbol in wb.compile(model).bundle.symbols if symbol.name in pruned]
    assert len(sizes) == 34
    assert sum(sizes) <= sum(w.nbytes for w in pruned.values()) / 4


def test_it_is_a_whole_float32_mobilenet(fashion):
    assert (op_types(fashion).count("Conv"), op_types(fashion).count("Cast")) == (52, 0)
    weights = weights_of(fashion)
    assert {weight.dtype.name for weight in weights.values()} == {"float32"}
    # torchvision's MobileNetV2 has 3,504,872 parameters with 1,000 classes.
    learned = sum(w.size for name, w in weights.items() if not name.endswith(("mean", "variance")))
    assert learned == 3_504_872 - 990 * 1281


def test_calibration_pictures_are_not_test_pictures():
    test, calibration = (
        {p.tobytes() for p in wb.zoo.dataset("fashion-mnist", s).pictures} for s in ("test", "calibration")
    )
    assert len(calibration) == 500
    assert not test & calibration


def test_the_bundle_is_small():
    assert sum(path.stat().st_size for path in (ROOT / "datasets").iterdir()) < 15e6


def test_unknown_names():
    with pytest.raises(wb.WorkbenchError, match="The zoo has 'fashion-mobilenetv2'"):
        wb.load("mobilenet")
    with pytest.raises(wb.WorkbenchError, match="Unknown split"):
        wb.zoo.dataset("fashion-mnist", "train")


def test_preprocessing_is_bilinear(torch):
    pictures = wb.zoo.dataset("fashion-mnist").pictures[:3]
    expected = torch.nn.functional.interpolate(torch.tensor(pictures[:, None] / 127.5 - 1), 64, mode="bilinear")
    np.testing.assert_allclose(preprocess(pictures), expected.expand(3, 3, 64, 64), atol=1e-5)


@pytest.mark.slow
def test_the_export_computes_what_the_network_does(torch):
    from workbench.zoo._export import export
    from workbench.zoo._mobilenet import MobileNetV2

    torch.manual_seed(0)
    network, image = MobileNetV2(10), noise(8, 3, 64, 64)
    with torch.no_grad():
        for weight in network.parameters():
            weight.copy_((weight if weight.ndim > 1 else torch.rand_like(weight)).half())
        for _ in range(20):
            network(torch.tensor(image))  # settles the batch statistics
        expected = network.eval()(torch.tensor(image)).numpy()
    assert_same(reference(export(network), {"image": image}), {"logits": expected}, 1e-3)


def write_idx(tmp_path, count):
    data = wb.zoo.dataset("fashion-mnist")[:count]
    for split in ("train", "t10k"):
        for kind, array in (("images-idx3", data.pictures), ("labels-idx1", data.labels.astype(np.uint8))):
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            (tmp_path / f"{split}-{kind}-ubyte.gz").write_bytes(gzip.compress(header + array.tobytes()))


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["-sparse", "-narrow"])
def test_the_recipe_makes_the_bundled_graph(torch, suffix, tmp_path):
    write_idx(tmp_path, 128)
    make_bundle(tmp_path, tmp_path, 1, name := f"fashion-mobilenetv2{suffix}")
    made, bundled = (wb.load(folder / f"{name}.onnx") for folder in (tmp_path, ROOT / "datasets"))
    assert op_types(made) == op_types(bundled)
    assert {n: c.shape for n, c in made.constants.items()} == {n: c.shape for n, c in bundled.constants.items()}


@pytest.mark.slow
def test_an_interrupted_training_resumes_to_the_same_model(torch, tmp_path, monkeypatch):
    from workbench.zoo import _training

    write_idx(tmp_path, 256)
    make_bundle(tmp_path, tmp_path / "whole", epochs=2)

    batches, augment = iter(range(5)), _training._augment
    with monkeypatch.context() as patch:
        patch.setattr(_training, "_augment", lambda *a: augment(*a) if next(batches, None) is not None else sys.exit())
        with pytest.raises(SystemExit):
            make_bundle(tmp_path, tmp_path / "resumed", epochs=2)
    make_bundle(tmp_path, tmp_path / "resumed", epochs=2)
    whole, resumed = (weights_of(wb.load(tmp_path / run / "fashion-mobilenetv2.onnx")) for run in ("whole", "resumed"))
    assert_same(resumed, whole, 0)
    assert whole["block2.project.gain"].any()  # it starts at zero


def test_training_without_pytorch_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(wb.WorkbenchError, match="'train' extra"):
        make_bundle(tmp_path, tmp_path)
