"""The preprocessing that a repository on the hub states for its model."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterable
from typing import Any

import numpy as np

from workbench._errors import WorkbenchError, missing_extra
from workbench.graph._model import Model, check_model
from workbench.graph._nodes import name_of
from workbench.zoo._hub import download, read_json, split

_RESAMPLING = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}  # by Pillow's numbers


def preprocessing_on_hub(name: str) -> dict[str, Any]:
    repository, _ = split(name)
    given, labels = (
        read_json(repository, "preprocessor_config.json"),
        read_json(repository, "config.json").get("id2label"),
    )
    try:
        size, crop = (_side(given.get(key)) for key in ("size", "crop_size"))
        if "crop_pct" in given:
            sizes = {"size": size, "resize": int(size / given["crop_pct"])}
        elif crop and given.get("do_center_crop", True):
            sizes = {"size": crop, "resize": int(size)}
        else:
            sizes = {"size": size, "resize": "stretch"}
        return sizes | {
            "resample": _RESAMPLING[given.get("resample", 3 if "crop_pct" in given else 2)],
            "mean": given["image_mean"],
            "std": given["image_std"],
            "classes": labels and [labels[str(number)] for number in range(len(labels))],
        }
    except (KeyError, TypeError) as error:
        raise WorkbenchError(
            f"'{repository}' states no preprocessing of pictures that is known here: {error}."
        ) from error


def _side(size: Any) -> Any:
    return size.get("shortest_edge") or (size["height"], size["width"]) if isinstance(size, dict) else size


def texts(model: Model, strings: Iterable[str], tokenizer: str | None = None) -> list[dict[str, np.ndarray]]:
    """Feeds for a text model, one for each string. The tokenizer is that of the model's repository, or of this one."""
    check_model(model)
    given = list(strings) if isinstance(strings, Iterable) and not isinstance(strings, str) else [strings]
    if not all(isinstance(each, str) for each in given):
        raise WorkbenchError("strings is a text, or a list of texts.")
    if not importlib.util.find_spec("tokenizers"):
        raise missing_extra("tokenizers", "hub")
    from tokenizers import Tokenizer

    path = download(split(model._label if tokenizer is None else tokenizer)[0], "tokenizer.json")
    try:
        own = Tokenizer.from_file(str(path))
    except Exception as error:  # it raises nothing narrower
        raise WorkbenchError(f"'{path}' is not a tokenizer: {error}.") from error
    own.no_padding()
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    inputs = {
        name_of(value): value.dtype.numpy()
        for value in model._ir.graph.inputs
        if value.dtype and not value.is_initializer()
    }
    if unknown := [name for name in inputs if name not in fields]:
        raise WorkbenchError(f"A tokenizer does not give the input '{unknown[0]}'.")
    return [
        {name: np.array([getattr(each, fields[name])], dtype) for name, dtype in inputs.items()}
        for each in own.encode_batch(given)
    ]
