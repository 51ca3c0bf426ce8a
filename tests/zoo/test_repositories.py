"""Repositories in a cache that is laid out as huggingface_hub lays out its own, and read by that client, offline."""

import hashlib
import json
import os
import sys

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from PIL import Image

import workbench as wb
from tests.graph.test_streaming import everywhere
from tests.helpers import assert_same, contents, noise, parse, reference, saved

pytestmark = pytest.mark.posix
NAME = "hf://owner/model"


class Cache:
    def __init__(self, root):
        self.root, self.repository = root, root / "models--owner--model"
        self.asked = []

    def publish(self, files, revision="main", shared=lambda name: False):
        """`shared` says which files are in the store that all repositories have in common."""
        from huggingface_hub.utils import _shared_blobs

        commit = hashlib.sha1(revision.encode()).hexdigest()
        for name, content in files.items():
            content = content if isinstance(content, bytes) else json.dumps(content).encode()
            digest = hashlib.sha256(content).hexdigest()
            blob, link = self.repository / "blobs" / digest, self.repository / "snapshots" / commit / name
            real = _shared_blobs.shared_blob_path(self.root, digest[::-1]) if shared(name) else blob
            self._make(real).write_bytes(content)
            if real != blob:
                self._make(blob).symlink_to(os.path.relpath(real, blob.parent))
                assert _shared_blobs.shared_blob_target(blob, self.root) == real
            self._make(link).symlink_to(os.path.relpath(blob, link.parent))
        self._make(self.repository / "refs" / revision).write_text(commit)
        return self.repository / "snapshots" / commit

    def _make(self, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        return path


@pytest.fixture
def cache(tmp_path, monkeypatch):
    client, cache = pytest.importorskip("huggingface_hub"), Cache(tmp_path / "hub")
    download = client.hf_hub_download

    def offline(name, file, **options):
        cache.asked.append(file)
        return download(name, file, cache_dir=cache.root, local_files_only=True, **options)

    monkeypatch.setattr(client, "hf_hub_download", offline)
    return cache


def product(seed=0):
    return wb.load(parse("g (float[1,40] x) => (float[1,33] y) { y = MatMul(x, w) }", w=noise(40, 33, seed=seed)))


@pytest.mark.parametrize("shared", [[], ["data"], ["onnx"], ["onnx", "data"]], ids=str)
@pytest.mark.parametrize("folder", ["", "onnx/"])
def test_side_files_in_either_store(cache, tmp_path, shared, folder):
    files = saved(product(), tmp_path / "own", side_file=True)
    files = {folder + name: content for name, content in files.items()}
    snapshot = cache.publish(files, shared=lambda name: name[-4:] in shared)
    for source in (f"{NAME}/{folder}m.onnx", snapshot / folder / "m.onnx"):
        assert wb.load(source).to_onnx() == product().to_onnx()


@pytest.mark.parametrize("how", ["link", "blob", "store", "another's blob", "prefix", "dots"])
def test_other_ways_out_of_a_snapshot_are_refused(cache, tmp_path, how):
    files = saved(product(), tmp_path / "own", side_file=True)
    snapshot = cache.publish(files, shared=lambda name: True)
    link, outside = snapshot / "m.onnx.data", tmp_path / "own" / "m.onnx.data"
    blob, stored = link.parent / link.readlink(), link.resolve()
    if how == "prefix":
        stored.parent.symlink_to(stored.parent.rename(tmp_path / "elsewhere"))
    elif how == "dots":
        proto = onnx.load(snapshot / "m.onnx", load_external_data=False)
        proto.graph.initializer[0].external_data[0].value = os.path.relpath(stored, snapshot)
        (snapshot / "m.onnx").write_bytes(proto.SerializeToString())
    else:
        changed = {"blob": blob, "store": stored}.get(how, link)
        changed.unlink()
        changed.symlink_to(stored if how == "another's blob" else outside)
    with pytest.raises(wb.WorkbenchError, match="outside the model's folder"):
        wb.load(f"{NAME}/m.onnx")


@pytest.mark.parametrize(
    ("revision", "name"),
    [
        ("v1.0", "@v1.0/m.onnx"),
        ("v1.0", "/m.onnx@v1.0"),
        ("v1.0", f"@{hashlib.sha1(b'v1.0').hexdigest()}/m.onnx"),
        ("refs/pr/3", "@refs/pr/3/m.onnx"),
        ("fix/bias", "@fix%2Fbias/m.onnx"),
    ],
)
def test_a_revision(cache, tmp_path, revision, name):
    for seed, each in enumerate(("main", revision)):
        cache.publish(saved(product(seed), tmp_path / str(seed), side_file=True), each)
    assert wb.load(NAME + name).to_onnx() == product(1).to_onnx()
    with pytest.raises(wb.WorkbenchError, match="of 'owner/model@v9'"):
        wb.load(f"{NAME}@v9/m.onnx")


def test_a_side_file_for_each_place_that_a_tensor_can_be(cache, tmp_path):
    proto, files = everywhere(), {}
    fill, listed, default, values = (numpy_helper.from_array(noise(n, seed=9), "t") for n in (1, 500, 400, 2))
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(np.array([1, 4])), [6])
    proto.graph.node.append(helper.make_node("ConstantOfShape", ["whole"], ["filled"], value=fill))
    proto.graph.node.append(helper.make_node("Constant", [], ["sparse"], sparse_value=sparse))
    proto.graph.node.append(helper.make_node("Other", [], ["other"], domain="my", tables=[listed, default]))
    proto.functions[0].attribute_proto.append(helper.make_attribute("table", default))
    expected = saved(wb.load(proto), tmp_path / "whole")
    first, branching, _, filling, scattered, other = (node.attribute for node in proto.graph.node)
    tensors = [first[0].t, branching[0].g.initializer[0], filling[0].t, *other[0].tensors]
    tensors += [proto.functions[0].node[0].attribute[0].t, proto.functions[0].attribute_proto[0].t]
    for number, tensor in enumerate((*tensors, scattered[0].sparse_tensor.values, scattered[0].sparse_tensor.indices)):
        files[name := f"parts/{number}"] = tensor.raw_data
        onnx.external_data_helper.set_external_data(tensor, name)
        tensor.ClearField("raw_data")
    cache.publish(files | {"m.onnx": proto.SerializeToString()})
    model = wb.load(f"{NAME}/m.onnx")
    assert saved(model, tmp_path / "again") == expected
    assert cache.asked == ["m.onnx", *files]
    saved(model, tmp_path / "aside", side_file=True)
    assert saved(wb.load(tmp_path / "aside" / "m.onnx"), tmp_path / "back") == expected


@pytest.mark.slow
def test_shards_at_a_revision_and_at_the_processors_size(cache, tmp_path):
    transformers, torch = map(pytest.importorskip, ("transformers", "torch"))
    config = transformers.ConvNextConfig(num_stages=1, hidden_sizes=[8], depths=[1], initializer_range=0.3)
    network = transformers.ConvNextForImageClassification(config).eval()
    network.save_pretrained(tmp_path / "own", max_shard_size=2000)
    files = contents(tmp_path / "own") | {"preprocessor_config.json": {"size": 384}}
    assert len([name for name in files if name.endswith(".safetensors")]) > 1
    cache.publish(files, "v2", shared=lambda name: name.endswith("safetensors"))
    image = noise(1, 3, 384, 384)
    expected = {"logits": network(torch.tensor(image)).logits.detach().numpy()}
    assert_same(reference(wb.load(f"{NAME}@v2"), {"image": image}), expected, 1e-4)

    network.convnext.save_pretrained(tmp_path / "headless")
    cache.publish(contents(tmp_path / "headless") | {"config.json": files["config.json"]})
    with pytest.raises(wb.WorkbenchError, match=r"lack the weights 'classifier\.bias'"):
        wb.load(NAME)


@pytest.mark.parametrize("places", [{"w": "../a.safetensors"}, {"w": "model.bin"}, {"w": 1}, []])
def test_an_index_lists_only_safetensors_of_its_own(cache, places):
    cache.publish({"config.json": {}, "model.safetensors.index.json": {"weight_map": places}})
    with pytest.raises(wb.WorkbenchError, match="not a list of its own"):
        wb.load(NAME)


IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
RESNET = {"size": 224, "crop_pct": 0.875, "resample": 3, "do_normalize": True, "do_resize": True} | IMAGENET
PROCESSORS = [
    ("ConvNext", RESNET),
    ("ConvNext", RESNET | {"size": 384}),
    ("ConvNext", RESNET | {"do_normalize": False}),
    ("ConvNext", {"size": {"shortest_edge": 160}, "crop_pct": 0.95, "resample": 2}),
    ("DeiT", {"size": 256, "crop_size": 224} | IMAGENET),
    ("DeiT", {"size": {"height": 100, "width": 80}, "crop_size": {"height": 71, "width": 64}}),
    ("EfficientNet", {"size": {"height": 240, "width": 240}, "resample": 0, "include_top": True} | IMAGENET),
    ("EfficientNet", {"rescale_offset": True, "rescale_factor": 1 / 127.5, "do_center_crop": True, "resample": 0}),
    ("Levit", {"size": 224, "crop_size": 224}),
    ("ViT", {"size": 48, "do_rescale": False, "do_normalize": False}),
    ("ViT", {"size": 48, "rescale_factor": 1 / 128, "resample": 1}),
    ("MobileNetV2", {}),
    ("MobileViT", {"size": 288, "crop_size": 256}),
    ("PoolFormer", {"size": 224, "crop_pct": 0.9}),
    ("CLIP", {"size": 224}),
]


def publish_processor(cache, kind, settings):
    settings = settings | {"feature_extractor_type": f"{kind}FeatureExtractor"}
    return cache.publish({"config.json": {"id2label": {"0": "a"}}, "preprocessor_config.json": settings})


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "settings"), PROCESSORS)
def test_pictures_are_what_the_publishers_processor_makes(cache, tmp_path, kind, settings):
    snapshot = publish_processor(cache, kind, settings)
    processor = pytest.importorskip("transformers").AutoImageProcessor.from_pretrained(snapshot, backend="pil")
    (folder := tmp_path / "pictures").mkdir()
    for seed, shape in enumerate([(375, 500), (333, 217), (224, 224), (20, 31)]):
        pixels = np.random.default_rng(seed).integers(256, size=(*shape, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"{seed}.bmp")
    data = wb.zoo.pictures(folder, **wb.zoo.preprocessing(NAME))
    for path, feeds in zip(data.pictures, data, strict=True):
        with Image.open(path) as picture:
            expected = processor(picture, return_tensors="np")["pixel_values"]
        assert_same(feeds, {"image": expected.astype(np.float32)}, 1e-4)


@pytest.mark.slow
def test_a_model_of_one_channel(cache):
    settings = {"image_processor_type": "ViTImageProcessor", "size": 28, "image_mean": [0.13], "image_std": [0.31]}
    cache.publish({"config.json": {"num_channels": 1}, "preprocessor_config.json": settings})
    options = wb.zoo.preprocessing(NAME)
    assert [options[key] for key in ("colours", "mean", "std", "size")] == ["grey", 0.13, 0.31, (28, 28)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings", "cause"),
    [
        ("Detr", {}, "depends on the picture"),
        ("ViT", {"do_resize": False}, "depends on the picture"),
        ("ViT", {"resample": 5}, "no options give"),
        ("DeiT", {"size": 200, "crop_size": 224}, "no options give"),
        ("ViT", {"auto_map": {"AutoImageProcessor": "own.Processor"}}, "never run"),
        ("Unheard", {}, "Make the feeds"),
    ],
)
def test_a_processor_that_no_options_match_is_refused(cache, kind, settings, cause):
    publish_processor(cache, kind, settings)
    with pytest.raises(wb.WorkbenchError, match=cause):
        wb.zoo.preprocessing(NAME)


def test_only_resnets_settings_are_read_without_transformers(cache, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    snapshot = publish_processor(cache, "ConvNext", RESNET)
    assert wb.zoo.preprocessing(NAME)["resize"] == 256
    (snapshot / "preprocessor_config.json").write_text(json.dumps(RESNET | {"do_rescale": False}))
    with pytest.raises(wb.WorkbenchError, match="'transformers' extra"):
        wb.zoo.preprocessing(NAME)


def publish_encoder(cache, length, files):
    """Its tokenizer was saved as it cut and padded to 128."""
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "a": 1, "end": 2}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.post_processor = tokenizers.processors.TemplateProcessing("$A end", special_tokens=[("end", 2)])
    words.enable_truncation(128)
    words.enable_padding(length=128)
    shape = f"int64[1,{length}]"
    proto = parse(f"g ({shape} input_ids, {shape} attention_mask) => (y) {{ y = Mul(input_ids, attention_mask) }}")
    cache.publish({"tokenizer.json": words.to_str().encode(), "m.onnx": proto.SerializeToString()} | files)
    return wb.load(f"{NAME}/m.onnx")


@pytest.mark.parametrize(
    ("config", "stated", "most"),
    [
        ({"max_position_embeddings": 512}, 128, 512),
        ({"max_position_embeddings": 514, "model_type": "mpnet"}, 384, 512),
        ({"max_position_embeddings": 514}, 512, 512),
        ({"n_positions": 1024}, 10**30, 1024),
        ({}, 400, 400),
    ],
)
def test_a_text_is_cut_only_where_the_model_ends(cache, config, stated, most):
    model = publish_encoder(cache, "n", {"config.json": config, "tokenizer_config.json": {"model_max_length": stated}})
    with pytest.warns(UserWarning, match=f"1 of 3 texts were cut to the {most} tokens"):
        feeds = wb.zoo.texts(model, ["a " * count for count in (3, 300, 2000)])
    assert [each["input_ids"].tolist() for each in feeds] == [[[1] * count + [2]] for count in (3, 300, most - 1)]


def test_a_model_with_no_stated_limit(cache):
    (feeds,) = wb.zoo.texts(publish_encoder(cache, "n", {}), "a " * 2000)
    assert feeds["input_ids"].shape == (1, 2001)


def test_a_model_of_a_fixed_length(cache):
    with pytest.warns(UserWarning, match="cut to the 4 tokens"):
        short, long = wb.zoo.texts(publish_encoder(cache, 4, {"config.json": {"pad_token_id": 7}}), ["a", "a " * 9])
    assert (short["input_ids"].tolist(), short["attention_mask"].tolist()) == ([[1, 2, 7, 7]], [[1, 1, 0, 0]])
    assert long["input_ids"].tolist() == [[1, 1, 1, 2]]
