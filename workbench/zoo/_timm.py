"""Repositories of timm's: what their settings say, and their networks. timm itself is given no file and no address."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from workbench._errors import WorkbenchError, check_count, in_short, listed, missing_extra
from workbench.graph._model import Model
from workbench.zoo._preprocessing import Preprocessing
from workbench.zoo._repository import Repository

Config = dict[str, Any]

OWNER = "timm/"
_DEFAULTS: Config = {  # timm's, for what a repository leaves out
    "input_size": (3, 224, 224),
    "fixed_input_size": False,
    "interpolation": "bicubic",
    "crop_pct": 0.875,
    "crop_mode": "center",
    "mean": (0.485, 0.456, 0.406),
    "std": (0.229, 0.224, 0.225),
    "num_classes": 1000,
}


def is_timm(config: Config) -> bool:
    """One that transformers has wrapped has both keys."""
    return "architecture" in config and "architectures" not in config


def has_timm() -> bool:
    return all(map(importlib.util.find_spec, ("torch", "timm")))


def need_timm() -> None:
    if not has_timm():
        raise missing_extra("PyTorch and timm", "timm")


def preprocessing_of_timm(repository: Repository, config: Config) -> dict[str, Any]:
    try:
        given = _settings(config)
        channels, *size = given["input_size"]
        enlarged = tuple(int(side / given["crop_pct"]) for side in size)
        if channels not in (1, 3):
            raise ValueError(f"they have {channels} channels")
        if given["crop_mode"] != "squash" and (given["crop_mode"] != "center" or size[0] != size[1]):
            raise ValueError(f"its crop_mode is {given['crop_mode']!r}, at {size[0]}x{size[1]}")
        options = {
            "size": tuple(size),
            "resize": enlarged if given["crop_mode"] == "squash" else enlarged[0],
            "resample": given["interpolation"],
            "mean": list(given["mean"][:channels]),
            "std": list(given["std"][:channels]),
            "colours": "RGB" if channels == 3 else "grey",
        }
        Preprocessing(**options, layout="channels_first")
    except (WorkbenchError, ValueError, TypeError, ArithmeticError, LookupError) as error:
        raise WorkbenchError(
            f"wb.zoo.pictures cannot prepare pictures as '{repository}' does: {in_short(error).rstrip('.')}. "
            "Make the feeds with timm.data.create_transform."
        ) from error
    names = given.get("label_names")
    return options | {"classes": names if isinstance(names, list) else given["num_classes"] or None}


def _settings(config: Config) -> Config:
    """Older repositories have them all at the top. What the network was built with comes before the rest."""
    stated, arguments = config.get("pretrained_cfg", {}), config.get("model_args") or {}
    if not isinstance(stated, dict) or not isinstance(arguments, dict):
        raise ValueError("its pretrained_cfg and model_args are not both JSON objects")
    given = _DEFAULTS | {key: value for key, value in (stated | config).items() if value is not None}
    channels, height, width = given["input_size"]
    if given["fixed_input_size"] and (size := arguments.get("img_size")):
        height, width = size if isinstance(size, list) else (size, size)
    sizes = arguments.get("in_chans") or channels, height, width
    given["input_size"] = [check_count("input_size", size, 8192) for size in sizes]
    return given | {"model_args": arguments, "num_classes": arguments.get("num_classes", given["num_classes"])}


def export_timm(config: Config, shards: Sequence[Path]) -> Model:
    import torch

    from workbench.zoo._modules import load_module

    given = _settings(config)
    image = torch.randn(1, *given["input_size"], generator=torch.Generator().manual_seed(0))
    model = load_module(_network(given, shards), image)
    (model._ir.graph.inputs[0].name, model._ir.graph.outputs[0].name) = "image", "logits"
    return model


def _network(given: Config, shards: Sequence[Path]) -> Any:
    import timm
    import torch
    from safetensors.torch import load_file

    if not isinstance(name := given["architecture"], str) or not timm.is_model(name):
        raise WorkbenchError(f"timm {timm.__version__} has no architecture {name!r}. A later release may.")
    # Not create_model, which unpickles a checkpoint_path among the arguments, and follows a name to another repository.
    build = timm.models.model_entrypoint(name)
    shape = {key: given[key] for key in ("input_size", "fixed_input_size", "num_classes")}
    with timm.layers.set_layer_config(exportable=True), torch.random.fork_rng([]):
        network = build(pretrained=False, pretrained_cfg=shape, **given["model_args"])
    weights = {key: tensor for shard in shards for key, tensor in load_file(shard).items()}
    renamed = getattr(sys.modules[build.__module__], "checkpoint_filter_fn", None)
    if renamed and weights.keys() != network.state_dict().keys():  # saved by an earlier release
        weights = renamed(weights, network)
    missing, extra = network.load_state_dict(weights, strict=False)
    if missing:
        raise WorkbenchError(f"Its files lack the weights {listed(missing, 3)}.")
    if extra:
        raise WorkbenchError(f"timm's {name} has no place for the weights {listed(extra, 3)}.")
    return network
