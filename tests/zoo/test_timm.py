"""timm's repositories, as timm saves them, with tiny networks of random weights. The benchmarks load real ones."""

import json
import sys

import numpy as np
import pytest
from PIL import Image

import workbench as wb
from tests.helpers import assert_same, noise, reference

NAME = "timm/tiny.in1k"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    def download(name, file, revision=None):
        assert file.endswith((".json", ".safetensors"))
        return str((tmp_path / file).resolve(strict=True))

    monkeypatch.setattr(pytest.importorskip("huggingface_hub"), "hf_hub_download", download)
    return tmp_path


def publish(folder, architecture="test_efficientnet", **arguments):
    timm, torch = map(pytest.importorskip, ("timm", "torch"))
    torch.manual_seed(0)
    network = timm.create_model(architecture, num_classes=7, **arguments)
    network(torch.tensor(noise(2, *network.pretrained_cfg["input_size"])))  # moves the statistics
    timm.models._hub.save_for_hf(network, folder, model_args=arguments, safe_serialization=True)
    return lambda image: {"logits": network.eval()(torch.tensor(image)).detach().numpy()}


def configure(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


@pytest.mark.slow
def test_a_network_is_the_one_that_timm_computes_at_any_batch_and_is_exported_once(hub, monkeypatch):
    expected, image = publish(hub, act_layer="hard_swish"), noise(5, 3, 160, 160)
    fn = wb.compile(model := wb.load(NAME), {"image": image.shape})
    assert_same(fn.run({"image": image}), expected(image), 1e-4)
    assert fn.fallback_nodes == []
    monkeypatch.setattr("workbench.zoo._hub.export_timm", None)
    monkeypatch.setitem(sys.modules, "transformers", None)
    for name in (f"hf://{NAME}", f"{NAME}@v2", "hf://owner/tuned"):
        assert wb.load(name).to_onnx() == model.to_onnx()


@pytest.mark.slow
def test_weights_of_an_earlier_release_and_weights_that_do_not_fit(hub):
    expected, image = publish(hub, "test_vit", depth=1), noise(2, 3, 160, 160)
    files = pytest.importorskip("safetensors.numpy")
    weights = files.load_file(path := hub / "model.safetensors")
    files.save_file(weights | {"pre_logits.fc.bias": noise(3)}, path)
    assert_same(reference(wb.load(NAME), {"image": image}), expected(image), 1e-4)

    files.save_file(weights | {"\x1b[2J": noise(3)}, path)
    with pytest.raises(wb.WorkbenchError, match=r"no place for the weights '\?\[2J'"):
        wb.load(NAME)
    del weights["head.bias"]
    files.save_file(weights, path)
    with pytest.raises(wb.WorkbenchError, match=r"lack the weights 'head\.bias'"):
        wb.load(NAME)
    path.rename(hub / "pytorch_model.bin")
    with pytest.raises(wb.WorkbenchError, match=r"Cannot get 'model\.safetensors'"):
        wb.load(NAME)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"architecture": "unheard"}, "has no architecture 'unheard'"),
        ({"architecture": "local-dir:."}, "has no architecture"),
        ({"model_args": {"checkpoint_path": "weights.pth"}}, "unexpected keyword argument 'checkpoint_path'"),
        ({"model_args": {"pretrained": True}}, "multiple values"),
        ({"model_args": [1]}, "JSON objects"),
        ({"pretrained_cfg": {"input_size": [3, 10**6, 10**6]}}, "the limit is"),
        ({"num_classes": 8, "model_args": {}}, "size mismatch"),
    ],
)
def test_settings_that_are_wrong_or_name_other_files(hub, changes, cause):
    publish(hub)
    configure(hub, **changes)
    with pytest.raises(wb.WorkbenchError, match=f"Cannot export '{NAME}'.*{cause}"):
        wb.load(NAME)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"input_size": [3, 64, 64], "crop_pct": 0.94, "interpolation": "bilinear", "mean": [0.5] * 3, "std": [1, 2, 3]},
        {"input_size": [3, 48, 64], "crop_pct": 0.8, "crop_mode": "squash"},
    ],
)
def test_pictures_are_what_timm_makes(hub, settings):
    data = pytest.importorskip("timm.data")
    configure(hub, architecture="resnet18", pretrained_cfg=settings, label_names=["b", "a"])
    transform = data.create_transform(**data.resolve_data_config(pretrained_cfg=settings or {"tag": ""}))
    (folder := hub / "pictures" / "a").mkdir(parents=True)
    for seed, shape in enumerate([(200, 300), (400, 200), (90, 90)]):  # whose margins are even
        pixels = np.random.default_rng(seed).integers(256, size=(*shape, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"{seed}.bmp")
    pictures = wb.zoo.pictures(folder.parent, **wb.zoo.preprocessing(NAME))
    assert list(pictures.labels) == [1, 1, 1]
    for path, feeds in zip(pictures.pictures, pictures, strict=True):
        with Image.open(path) as picture:
            assert_same(feeds, {"image": transform(picture)[None].numpy()})


def test_older_settings_and_those_that_the_network_was_built_with(hub):
    configure(hub, architecture="vit", fixed_input_size=True, crop_pct=0.5, model_args={"img_size": 32, "in_chans": 1})
    options = wb.zoo.preprocessing(NAME)
    assert [options[key] for key in ("size", "resize", "colours", "classes")] == [(32, 32), 64, "grey", 1000]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"crop_mode": "border"}, "'border'"),
        ({"input_size": [3, 32, 64]}, "32x64"),
        ({"input_size": [4, 32, 32]}, "4 channels"),
        ({"interpolation": "random"}, "resample"),
        ({"crop_pct": 0}, "zero"),
        ({"mean": 1}, "int"),
    ],
)
def test_preprocessing_that_no_options_match_is_refused(hub, settings, cause):
    configure(hub, architecture="resnet18", pretrained_cfg=settings)
    with pytest.raises(wb.WorkbenchError, match=f"cannot prepare pictures.*{cause}"):
        wb.zoo.preprocessing(NAME)


def test_a_folder_called_timm_and_a_missing_extra(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(wb.WorkbenchError, match="'timm' extra"):
        wb.load(NAME)
    with pytest.raises(wb.WorkbenchError, match="the file does not exist"):
        wb.load("timm/model.onnx")
    (tmp_path / "timm").mkdir()
    wb.save(model := wb.load("fashion-vit"), NAME)
    assert wb.load(NAME).to_onnx() == model.to_onnx()
