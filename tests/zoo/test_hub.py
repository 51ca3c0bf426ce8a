"""The hub's client is replaced by a folder. The benchmark loads the real model, and scores it."""

import json
import sys

import numpy as np
import pytest

import workbench as wb
from tests.helpers import assert_same, noise, reference

NAME, VIT = "microsoft/resnet-50", "google/vit-base-patch16-224"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    client = pytest.importorskip("huggingface_hub")

    def download(name, file):
        assert name in (NAME, VIT)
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


def tiny_transformer(**options):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 24, "intermediate_size": 40, "num_attention_heads": 2, "num_hidden_layers": 2}
    config = transformers.ViTConfig(image_size=48, num_labels=3, initializer_range=0.3, **sizes, **options)
    transformers.set_seed(0)
    return transformers.ViTForImageClassification(config).eval()


def test_the_transformer_is_the_one_that_transformers_computes(hub):
    torch, network, image = pytest.importorskip("torch"), tiny_transformer(), noise(2, 3, 48, 48)
    network.save_pretrained(hub)
    fn = wb.compile(wb.load(VIT), {"image": image.shape})
    assert fn.fallback_nodes == []
    assert_same(fn.run({"image": image}), {"logits": network(torch.tensor(image)).logits.detach().numpy()}, 1e-4)

    (hub / "preprocessor_config.json").write_text(json.dumps({"size": 48, "image_mean": [0.5], "image_std": [0.5]}))
    assert wb.zoo.preprocessing(VIT)["resize"] == "stretch"
    (hub / "model.safetensors").write_bytes(b"cut")
    with pytest.raises(wb.WorkbenchError, match="not a ViT's"):
        wb.load(VIT)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_a_transformer_from_the_newer_exporter_is_all_native(attention, tmp_path):
    torch, network = pytest.importorskip("torch"), tiny_transformer(attn_implementation=attention)
    pytest.importorskip("onnxscript")
    feeds, path = {"image": noise(1, 3, 48, 48)}, tmp_path / "vit.onnx"
    torch.onnx.export(network, (torch.tensor(feeds["image"]),), path, input_names=["image"], verbose=False)
    assert_same((fn := wb.compile(wb.load(path))).run(feeds), reference(path, feeds), 1e-4)
    quantised = wb.compile(wb.quantize(wb.load(path), calibration=[feeds]).model)
    assert fn.fallback_nodes == quantised.fallback_nodes == []
    assert sum("float32" in kernel.kind for kernel in quantised.report.fused) == 1  # the patches' embedding


def test_an_unreachable_hub_points_to_the_bundled_model(hub):
    with pytest.raises(wb.WorkbenchError, match=r"no route.*'fashion-mobilenetv2' needs no network"):
        wb.load(NAME)


def test_without_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "safetensors", None)
    with pytest.raises(wb.WorkbenchError, match="'hub' extra"):
        wb.load(NAME)
