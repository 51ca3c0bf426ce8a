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
        assert name in wb.zoo.models()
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


@pytest.mark.slow
def test_the_transformer_is_the_one_that_transformers_computes(hub):
    torch, network, image = pytest.importorskip("torch"), tiny_transformer(), noise(2, 3, 48, 48)
    network.save_pretrained(hub)
    fn = wb.compile(wb.load(VIT), {"image": image.shape})
    assert fn.fallback_nodes == []
    assert_same(fn.run({"image": image}), {"logits": network(torch.tensor(image)).logits.detach().numpy()}, 1e-4)

    (hub / "preprocessor_config.json").write_text(json.dumps({"size": 48, "image_mean": [0.5], "image_std": [0.5]}))
    assert wb.zoo.preprocessing(VIT)["resize"] == "stretch"
    (hub / "model.safetensors").write_bytes(b"cut")
    with pytest.raises(wb.WorkbenchError, match="Cannot export 'google/vit"):
        wb.load(VIT)


@pytest.mark.slow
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
    assert not any("float32" in kernel.kind for kernel in quantised.report.fused)


@pytest.mark.slow
def test_mobilenet_on_random_weights_and_exported_once(hub, monkeypatch):
    """The real architecture, with the preprocessing that its repository states."""
    transformers, torch, name = (
        pytest.importorskip("transformers"),
        pytest.importorskip("torch"),
        "google/mobilenet_v2_1.0_224",
    )
    transformers.set_seed(0)
    network = transformers.MobileNetV2ForImageClassification(transformers.MobileNetV2Config(num_labels=1001))
    image = noise(2, 3, 224, 224)
    for module in network.modules():
        module.momentum = 1.0  # so that one batch sets the statistics, and the signal neither dies nor explodes
    network(torch.tensor(image))
    network.eval().save_pretrained(hub)
    fn = wb.compile(model := wb.load(name), {"image": image.shape})
    assert fn.fallback_nodes == []
    assert_same(fn.run({"image": image}), {"logits": network(torch.tensor(image)).logits.detach().numpy()}, 1e-3)
    monkeypatch.setattr("workbench.zoo._transformers.export", None)
    assert wb.load(f"hf://{name}").to_onnx() == model.to_onnx()

    given = {"size": {"shortest_edge": 256}, "crop_size": {"height": 224, "width": 224}, "resample": 2}
    (hub / "preprocessor_config.json").write_text(json.dumps(given | {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}))
    options = wb.zoo.preprocessing(name)
    assert (options["size"], options["resize"], options["resample"], len(options["classes"])) == (
        (224, 224),
        256,
        "bilinear",
        1001,
    )


@pytest.mark.slow
def test_gpt2_and_its_tokenizer_at_any_length(hub):
    transformers, torch, tokenizers = map(pytest.importorskip, ("transformers", "torch", "tokenizers"))
    config = transformers.GPT2Config(
        vocab_size=3, n_positions=16, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    (network := transformers.GPT2LMHeadModel(config).eval()).save_pretrained(hub)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "a": 1, "b": 2}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.save(str(hub / "tokenizer.json"))
    model = wb.load("openai-community/gpt2")
    fn = wb.compile_without_constants(
        model, {name: x.shape for name, x in wb.measure.example_feeds(model, {"input_ids": (1, 4)}).items()}
    )
    fn.collect_constants(model)
    assert fn.fallback_nodes == []
    for feeds, ids in zip(wb.zoo.texts(model, ["a b b c", "b"]), ([1, 2, 2, 0], [2]), strict=True):
        expected = network(torch.tensor([ids])).logits.detach().numpy()
        assert_same({"logits": fn.run(feeds)["logits"]}, {"logits": expected}, 1e-4)


def test_a_repositorys_own_onnx_file_comes_with_its_side_file(hub, monkeypatch):
    asked, client = [], sys.modules["huggingface_hub"]
    download = client.hf_hub_download
    monkeypatch.setattr(client, "hf_hub_download", lambda name, file: asked.append(file) or download(name, file))
    (hub / "onnx").mkdir()
    wb.save(model := wb.load("fashion-vit"), hub / "onnx" / "model.onnx", side_file=True)
    assert wb.diff(model, wb.load("Xenova/all-MiniLM-L6-v2")).nodes == ()
    assert asked == ["onnx/model.onnx", "onnx/model.onnx.data"]


@pytest.mark.parametrize(
    "name",
    [
        "hf://",
        "hf://a",
        "hf://a/b/c.bin",
        "hf://a/b/../../c.onnx",
        "hf://a/b@",
        "hf://a/b@..%2Fc",
        "hf://a/b@c/d.onnx@e",
    ],
)
def test_a_bad_name_on_the_hub(name):
    with pytest.raises(wb.WorkbenchError, match="is not like"):
        wb.load(name)


def test_an_unreachable_hub_points_to_the_bundled_model(hub):
    with pytest.raises(wb.WorkbenchError, match=r"no route.*'fashion-mobilenetv2' needs no network"):
        wb.load(NAME)


def test_without_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "safetensors", None)
    with pytest.raises(wb.WorkbenchError, match="'hub' extra"):
        wb.load(NAME)
