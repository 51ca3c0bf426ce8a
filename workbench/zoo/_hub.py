"""Models from the Hugging Face hub. Only JSON and safetensors are read, so nothing that is downloaded is run."""

from __future__ import annotations

import importlib.util
import json
from pathlib import Path
from typing import Any

from workbench._errors import WorkbenchError, missing_extra
from workbench.graph._model import Model
from workbench.zoo._resnet import resnet

RESNET, VIT = "microsoft/resnet-50", "google/vit-base-patch16-224"


def load_from_hub(name: str) -> Model:
    if name == VIT:
        need_transformers()
    config, path = _json(name, "config.json"), _download(name, "model.safetensors")
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    try:
        if name == RESNET:
            return resnet(load_file(path), config["depths"], name)
        from workbench.zoo import _vit

        return _vit.export(_vit.pretrained(path.parent), name)
    except (KeyError, OSError, SafetensorError) as error:
        kind = "ResNet" if name == RESNET else "ViT"
        raise WorkbenchError(f"The files of '{name}' in '{path.parent}' are not a {kind}'s: {error}.") from error


def need_transformers() -> None:
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        raise missing_extra("PyTorch and transformers", "transformers")


def preprocessing_on_hub(name: str) -> dict[str, Any]:
    given, labels = _json(name, "preprocessor_config.json"), _json(name, "config.json")["id2label"]
    # transformers' own defaults for a ViT: no crop, and bilinear.
    resizing = {"resize": "stretch", "resample": "bilinear"}
    return {
        "size": given["size"],
        **(resizing if name == VIT else {"resize": int(given["size"] / given["crop_pct"])}),
        "mean": given["image_mean"],
        "std": given["image_std"],
        "classes": [labels[str(number)] for number in range(len(labels))],
    }


def _json(name: str, file: str) -> Any:
    try:
        return json.loads((path := _download(name, file)).read_bytes())
    except ValueError as error:
        raise WorkbenchError(f"'{path}' is damaged: {error}. Remove it, and try again.") from error


def _download(name: str, file: str) -> Path:
    """The hub's client shows the progress, and keeps the file for next time."""
    if not all(map(importlib.util.find_spec, ("huggingface_hub", "safetensors"))):
        raise missing_extra("huggingface_hub and safetensors", "hub")
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, file))
    except Exception as error:  # its own exceptions and its HTTP library's share no base class
        raise WorkbenchError(
            f"Cannot get '{file}' of '{name}' from the Hugging Face hub: {' '.join(str(error).split())[:300]} "
            "The model 'fashion-mobilenetv2' needs no network."
        ) from error
