"""Real exports, made from the hub's weights by both of PyTorch's exporters, or downloaded as they are."""

import functools
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from tests.helpers import noise
from workbench.backends._cache import cache_root
from workbench.zoo import _hub
from workbench.zoo._repository import Repository

SENTENCES, PIPER = "sentence-transformers/all-MiniLM-L6-v2", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


@dataclass(frozen=True)
class Export:
    name: str
    make: Callable  # writes the model at a path
    feeds: Callable = field(repr=False)  # for a small size (0) or another (1)
    tolerance: float = 0  # beyond the usual

    def path(self):
        """Kept in the cache."""
        folder = cache_root() / "exports" / re.sub(r"\W+", "-", self.name).lower()
        if not folder.is_dir():
            (staged := folder.with_suffix(".part")).mkdir(parents=True, exist_ok=True)
            self.make(staged / "model.onnx")
            staged.rename(folder)
        return folder / "model.onnx"


def _pretrained(repository):
    from workbench.zoo import _transformers

    Repository(repository).download("config.json")
    return _transformers.pretrained(Repository(repository).download("model.safetensors").parent)


def _random_mobilenet():
    import torch
    import transformers

    from workbench.zoo._transformers import Task

    transformers.set_seed(0)
    config = transformers.MobileNetV2Config(num_labels=1001, architectures=["MobileNetV2ForImageClassification"])
    network = transformers.MobileNetV2ForImageClassification(config)
    for module in network.modules():
        module.momentum = 1.0  # so that one batch sets the statistics, and the signal neither dies nor explodes
    network(torch.tensor(noise(2, 3, 224, 224)))
    return network, Task.of(config)


def _exported(source, dynamo, path, half=False):
    from workbench.zoo import _transformers

    network, task = source() if callable(source) else _pretrained(source)
    _transformers.export(network.half() if half else network, task, path, dynamo)


def _downloaded(repository, file, path):
    shutil.copyfile(Repository(repository).download(file), path)


def _fused(path):
    """With operators of the domain com.microsoft."""
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path)
    ort.InferenceSession(Repository(_hub.MINILM).download("onnx/model.onnx"), options)


def _pictures(size):
    return {"image": noise(1 + size, 3, 224, 224)}


def _scenes(size):
    return {"image": noise(1 + size, 3, 224 + 37 * size, 256)}


def tokens(size, types=False, length=None):
    ids = np.random.default_rng(size).integers(1000, 20000, (1 + size, length or 32 - 25 * size))
    mask = np.ones_like(ids)
    mask[1:, -2:] = 0
    return {"input_ids": ids, "attention_mask": mask} | ({"token_type_ids": 0 * ids} if types else {})


def _speech(size):
    return {"input_features": noise(1 + size, 80, 3000), "input_ids": tokens(size)["input_ids"]}


def _phonemes(size):
    """With both noise scales at zero, the voice's random operators have no effect."""
    ids = np.random.default_rng(size).integers(1, 100, (1, 20 + 13 * size))
    return {"input": ids, "input_lengths": np.array([ids.size]), "scales": np.array([0, 1, 0], np.float32)}


def _both(name, source, feeds):
    ways = {"traced": False, "dynamo": True}
    return [Export(f"{name}, {w}", functools.partial(_exported, source, d), feeds) for w, d in ways.items()]


_typed_tokens = functools.partial(tokens, types=True)
EXPORTS = [
    *_both("MobileNetV2 (random weights)", _random_mobilenet, _pictures),
    *_both("ResNet-50", _hub.RESNET, _pictures),
    *_both("ViT-B/16", _hub.VIT, _pictures),
    *_both("GPT-2", _hub.GPT2, tokens),
    *_both("MiniLM", SENTENCES, tokens),
    Export("MiniLM, the hub's", functools.partial(_downloaded, _hub.MINILM, "onnx/model.onnx"), _typed_tokens),
    Export("MiniLM, int8", functools.partial(_downloaded, _hub.MINILM, "onnx/model_quantized.onnx"), _typed_tokens),
    Export("MiniLM, float16", functools.partial(_exported, SENTENCES, False, half=True), tokens),
    Export("MiniLM, fused by ONNX Runtime", _fused, _typed_tokens),
    Export("Whisper-tiny, dynamo", functools.partial(_exported, "openai/whisper-tiny", True), _speech),
    # ONNX Runtime's own optimisations change its waveform by 1e-4.
    Export("Piper voice", functools.partial(_downloaded, "rhasspy/piper-voices", PIPER), _phonemes, tolerance=1e-3),
    *_both("DETR", "facebook/detr-resnet-50", _scenes),
]


def found(pattern=""):
    """Each export whose name matches, with its path."""
    for export in EXPORTS:
        if re.search(pattern, export.name):
            yield export, export.path()
