"""Models from the Hugging Face hub. Only JSON, safetensors and ONNX are read, so nothing that is downloaded is run."""

from __future__ import annotations

import contextlib
import hashlib
import importlib.util
import json
import re
import tempfile
from importlib import metadata
from pathlib import Path, PurePosixPath
from typing import Any

from workbench._errors import WorkbenchError, missing_extra
from workbench._progress import progress
from workbench.backends._cache import cache_root
from workbench.graph._binary import OWN_FILE, parse_without_weights
from workbench.graph._load import load_file
from workbench.graph._model import Model
from workbench.graph._save import save
from workbench.graph._validate import graphs_of
from workbench.zoo._resnet import resnet

PREFIX = "hf://"
MOBILENET, RESNET, VIT = "google/mobilenet_v2_1.0_224", "microsoft/resnet-50", "google/vit-base-patch16-224"
GPT2, MINILM = "openai-community/gpt2", "Xenova/all-MiniLM-L6-v2"
_ONNX_FILES = {MINILM: "onnx/model.onnx"}


def load_from_hub(name: str) -> Model:
    repository, file = split(name)
    if file := file or _ONNX_FILES.get(repository):
        return Model(load_file(_with_side_files(repository, file))._ir, name.removeprefix(PREFIX))
    if repository != RESNET:
        need_transformers()
    config, path = read_json(repository, "config.json"), download(repository, "model.safetensors")
    if repository != RESNET:
        return Model(load_file(_exported(repository, path))._ir, repository)
    from safetensors import SafetensorError, numpy

    try:
        return resnet(numpy.load_file(path), config["depths"], repository)  # so that it needs no PyTorch
    except (KeyError, OSError, SafetensorError) as error:
        raise WorkbenchError(f"The files of '{repository}' in '{path.parent}' are not a ResNet's: {error}.") from error


def split(name: str) -> tuple[str, str | None]:
    """The repository, and the file in it if one is named."""
    match = re.fullmatch(r"([\w-][\w.-]*/[\w-][\w.-]*)(?:/(.+\.onnx))?", name.removeprefix(PREFIX), re.ASCII)
    if not match or ".." in PurePosixPath(match[2] or "").parts:
        raise WorkbenchError(
            f"{name!r} is not like '{PREFIX}owner/repository', or '{PREFIX}owner/repository/file.onnx'."
        )
    return match[1], match[2]


def need_transformers() -> None:
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        raise missing_extra("PyTorch and transformers", "transformers")


def read_json(repository: str, file: str) -> Any:
    try:
        return json.loads((path := download(repository, file)).read_bytes())
    except ValueError as error:
        raise WorkbenchError(f"'{path}' is damaged: {error}. Remove it, and try again.") from error


def download(repository: str, file: str) -> Path:
    """The hub's client shows the progress, and keeps the file for next time."""
    if not all(map(importlib.util.find_spec, ("huggingface_hub", "safetensors"))):
        raise missing_extra("huggingface_hub and safetensors", "hub")
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, file))
    except Exception as error:  # its own exceptions and its HTTP library's share no base class
        raise WorkbenchError(
            f"Cannot get '{file}' of '{repository}' from the Hugging Face hub: {' '.join(str(error).split())[:300]} "
            "The model 'fashion-mobilenetv2' needs no network."
        ) from error


def _with_side_files(repository: str, file: str) -> Path:
    from google.protobuf.message import DecodeError

    path = download(repository, file)
    with contextlib.suppress(DecodeError), path.open("rb") as opened:  # loading says what is wrong with it
        graphs = graphs_of(parse_without_weights(opened, path.stat().st_size).graph)
        entries = (entry for graph in graphs for tensor in graph.initializer for entry in tensor.external_data)
        for side in {
            PurePosixPath(each.value) for each in entries if each.key == "location" and each.value != OWN_FILE
        }:
            if not side.is_absolute() and ".." not in side.parts:
                download(repository, str(PurePosixPath(file).parent / side))
    return path


def _exported(repository: str, weights: Path) -> Path:
    """Kept in the cache, for these files and these versions of the exporting packages."""
    files = [(str(each.resolve()), each.stat().st_mtime_ns) for each in (weights, weights.with_name("config.json"))]
    versions = [metadata.version(package) for package in ("torch", "transformers")]
    recipe = Path(__file__).with_name("_transformers.py").read_bytes()
    path = cache_root() / "models" / f"{hashlib.sha256(repr((files, versions, recipe)).encode()).hexdigest()[:32]}.onnx"
    if path.is_file():
        return path
    from workbench.zoo import _transformers

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with (
            tempfile.TemporaryDirectory(dir=path.parent) as folder,
            progress(f"Exporting {repository}", total=3) as bar,
        ):
            network, task = _transformers.pretrained(weights.parent)
            bar.update()
            _transformers.export(network, task, raw := Path(folder, "model.onnx"), task.needs_dynamo)
            bar.update()
            save(load_file(raw), path)
    except Exception as error:  # transformers, safetensors and the exporters raise what they please
        raise WorkbenchError(f"Cannot export '{repository}': {' '.join(str(error).split())[:400]}") from error
    return path
