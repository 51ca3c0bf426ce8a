"""How a repository on the hub has pictures prepared, as options of `wb.zoo.pictures`.

What its settings mean is up to the publisher's processor, a class of transformers. So that is run on a few made-up
pictures, and options are given only if they make the same of them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from workbench._errors import WorkbenchError
from workbench.graph._permutations import CHANNELS_FIRST
from workbench.zoo._preprocessing import Preprocessing
from workbench.zoo._repository import Repository, need_transformers
from workbench.zoo._timm import is_timm, preprocessing_of_timm

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

Options = dict[str, Any]

SETTINGS = "preprocessor_config.json"
_RESAMPLING = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}  # by Pillow's numbers
_TRIED_SHAPES = ((353, 601), (587, 470), (61, 90))
_MOST_LEVELS_OFF = 1.5  # of 255, for rounding


def preprocessing_on_hub(repository: Repository) -> Options:
    if is_timm(config := repository.json("config.json")):
        return preprocessing_of_timm(repository, config)
    settings = repository.json(SETTINGS)
    try:
        labels = config.get("id2label")
        classes = labels and [labels[str(number)] for number in range(len(labels))]
    except (KeyError, TypeError) as error:
        raise WorkbenchError(f"The labels of '{repository}' are not numbered from 0 up: {error}.") from error
    if options := _as_for_resnet(settings):
        return options | {"classes": classes}
    need_transformers()
    try:
        if "auto_map" in settings:
            raise ValueError("its processor is code of its own, which is never run")
        options = _matching(_processor(repository.download(SETTINGS).parent, settings))
    except Exception as error:  # transformers raises what it pleases
        raise WorkbenchError(
            f"wb.zoo.pictures cannot prepare pictures as '{repository}' does: {' '.join(str(error).split())[:300]}. "
            "Make the feeds with its own processor, from transformers."
        ) from error
    if config.get("num_channels") == 1:  # a processor treats each channel alike, however many it is given
        options |= {"colours": "grey", "mean": options["mean"][0], "std": options["std"][0]}
    return options | {"classes": classes}


def _as_for_resnet(settings: Options) -> Options | None:
    """That model loads without transformers, so its kind of settings, and no other, is known here."""
    match settings:
        case {"size": int(size), "crop_pct": float(share), "image_mean": mean, "image_std": std, **others}:
            usual = {
                "do_normalize": True,
                "do_resize": True,
                "resample": 3,
                "feature_extractor_type": "ConvNextFeatureExtractor",
            }
            if size < 384 and 0 < share <= 1 and others.items() <= usual.items():
                return {"size": size, "resize": int(size / share), "resample": "bicubic", "mean": mean, "std": std}
    return None


def _processor(folder: Path, settings: Options) -> Any:
    import transformers

    # Pillow's resizing is ours too. Which of the two options asks for it depends on the release.
    options = {"backend": "pil", "local_files_only": True, "trust_remote_code": False}
    if not hasattr(transformers, "PilBackend"):
        options["use_fast"] = False
    for key in ("image_mean", "image_std"):
        if np.shape(settings.get(key, ())) == (1,):  # it is tried on pictures in colour
            options[key] = settings[key] * 3
    return transformers.AutoImageProcessor.from_pretrained(folder, **options)


def _matching(processor: Any) -> Options:
    from PIL import Image

    def process(picture: Picture) -> np.ndarray:
        return np.asarray(processor(picture, return_tensors="np")["pixel_values"])

    rng = np.random.default_rng(0)
    pictures = [Image.fromarray(rng.integers(256, size=(*shape, 3), dtype=np.uint8)) for shape in _TRIED_SHAPES]
    wanted = list(map(process, pictures))
    if len({each.shape for each in wanted}) > 1:
        raise ValueError("the size of its result depends on the picture")
    if wanted[0].shape[:-2] != (1, 3):
        raise ValueError(f"its result has the shape {wanted[0].shape}, which is not one picture's in colour")
    resample = _RESAMPLING.get(processor.resample, "bicubic")
    known: Options = {"size": wanted[0].shape[2:], "resample": resample} | _colouring(process)
    allowed = _MOST_LEVELS_OFF / 255 / np.reshape(known["std"], (3, 1, 1))
    for resize in _resizings(processor, known["size"]):
        options: Options = {"colours": "RGB", "layout": CHANNELS_FIRST, "resize": resize, **known}
        ours = Preprocessing(**options)
        if all((abs(ours.of([each]) - want) <= allowed).all() for each, want in zip(pictures, wanted, strict=True)):
            return known | {"resize": resize}
    raise ValueError(f"no options give what its {type(processor).__name__} gives")


def _colouring(process: Callable[[Picture], np.ndarray]) -> Options:
    """However it rescales and normalises, and however often, black and white show what that comes to."""
    from PIL import Image

    results = (process(Image.new("RGB", (64, 64), colour))[0] for colour in ("black", "white", "red"))
    black, white, red = (np.median(each, axis=(1, 2)).astype(float) for each in results)
    std = 1 / (white - black)
    mean = (-black * std).round(6) + 0.0  # so never -0
    options: Options = {"mean": mean.tolist(), "std": [float(f"{each:.6g}") for each in std]}
    return options | ({"colours": "BGR"} if red[0] == black[0] else {})


def _resizings(processor: Any, size: tuple[int, int]) -> Iterator[int | str | tuple[int, int]]:
    """What the settings might mean. ConvNeXt enlarges by its `crop_pct`, and LeViT by 256/224."""
    yield "stretch"
    given = dict(processor.size or {})
    for factor in (1.0, getattr(processor, "crop_pct", None) or 1.0, 224 / 256):
        if (side := int((given.get("shortest_edge") or 0) / factor)) >= min(size):
            yield side
        height, width = (int((given.get(key) or 0) / factor) for key in ("height", "width"))
        if height >= size[0] and width >= size[1]:
            yield height, width
