"""The hub's client is replaced by a folder. The benchmark loads the real model, and scores it."""

import json
import sys

import numpy as np
import pytest

import workbench as wb
from tests.helpers import assert_same, noise, reference

NAME = "microsoft/resnet-50"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    client = pytest.importorskip("huggingface_hub")

    def download(name, file):
        assert name == NAME
        if not (tmp_path / file).exists():
            raise ConnectionError("no route")
        return str(tmp_path / file)

    monkeypatch.setattr(client, "hf_hub_download", download)
    return tmp_path


def test_the_graph_computes_a_resnet(hub):
    torch, weights = pytest.importorskip("torch"), {}
    functional = torch.nn.functional

    def unit(key, x, outputs, size=1, stride=1):
        own = {"convolution.weight": noise(outputs, x.shape[1], size, size, seed=len(weights)) / size / 3}
        for seed, part in enumerate(("running_mean", "running_var", "weight", "bias")):
            own[f"normalization.{part}"] = np.abs(noise(outputs, seed=seed)) + np.float32(0.5)
        weights.update({f"resnet.{key}.{part}": array for part, array in own.items()})
        kernel, *statistics = map(torch.tensor, own.values())
        return functional.batch_norm(functional.conv2d(x, kernel, None, stride, size // 2), *statistics)

    image = noise(1, 3, 224, 224)
    x = functional.max_pool2d(unit("embedder.embedder", torch.tensor(image), 4, 7, 2).relu(), 3, 2, 1)
    for stage, block, stride in ((0, 0, 1), (1, 0, 2), (1, 1, 1)):
        key = f"encoder.stages.{stage}.layers.{block}"
        y = unit(f"{key}.layer.1", unit(f"{key}.layer.0", x, 4).relu(), 4, 3, stride).relu()
        x = (unit(f"{key}.layer.2", y, 8) + (x if block else unit(f"{key}.shortcut", x, 8, 1, stride))).relu()
    weights |= {"classifier.1.weight": noise(5, 8), "classifier.1.bias": noise(5)}
    pytest.importorskip("safetensors.numpy").save_file(weights, hub / "model.safetensors")
    (hub / "config.json").write_text(json.dumps({"depths": [1, 2], "id2label": {"1": "b", "0": "a"}}))
    expected = x.mean((2, 3)).numpy() @ noise(5, 8).T + noise(5)
    assert_same(reference(wb.load(NAME), {"image": image}), {"logits": expected}, 1e-4)

    given = {"size": 224, "crop_pct": 0.875, "image_mean": [0.1] * 3, "image_std": [0.2] * 3}
    (hub / "preprocessor_config.json").write_text(json.dumps(given))
    options = wb.zoo.preprocessing(NAME)
    assert (options["resize"], options["classes"], options["std"]) == (256, ["a", "b"], [0.2] * 3)

    (hub / "model.safetensors").write_bytes(b"cut")
    with pytest.raises(wb.WorkbenchError, match="not a ResNet's"):
        wb.load(NAME)


def test_an_unreachable_hub_points_to_the_bundled_model(hub):
    with pytest.raises(wb.WorkbenchError, match=r"no route.*'fashion-mobilenetv2' needs no network"):
        wb.load(NAME)


def test_without_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "safetensors", None)
    with pytest.raises(wb.WorkbenchError, match="'hub' extra"):
        wb.load(NAME)
