"""From a picture file to a model's input."""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from workbench._errors import WorkbenchError, bad_arguments, check_choice, check_count
from workbench.graph._permutations import CHANNELS_FIRST, LAYOUTS

if TYPE_CHECKING:
    from PIL.Image import Image

# Pillow knows more, but reads some of those by running another program.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")
SUFFIXES = set(".avif .bmp .gif .heic .heif .jfif .jpe .jpeg .jpg .pgm .png .ppm .tif .tiff .webp".split())
_MOST_SIDE = 8192


class Preprocessing:
    def __init__(
        self,
        size: int | Sequence[int],
        mean: float | Sequence[float],
        std: float | Sequence[float],
        resize: int | str | None,
        resample: str,
        colours: str,
        layout: str,
    ) -> None:
        sides = list(size) if isinstance(size, Sequence) else [size, size]
        if len(sides) != 2:
            raise WorkbenchError(f"size is one number, or a height and a width, not {size!r}.")
        self._height, self._width = (check_count("size", side, _MOST_SIDE) for side in sides)
        if resize not in (None, "stretch") and check_count("resize", resize, _MOST_SIDE) < min(sides):
            raise WorkbenchError(f"resize is {resize}, so a picture would be smaller than its size, {size}.")
        check_choice("resample", resample, ("nearest", "bilinear", "bicubic", "lanczos"))
        check_choice("colours", colours, ("RGB", "BGR", "grey"))
        check_choice("layout", layout, LAYOUTS)
        self._resize, self._resample, self._colours, self._layout = resize, resample, colours, layout
        with bad_arguments("take mean and std as one number, or one for each channel"):
            self._mean, self._std = (np.full(1 if colours == "grey" else 3, x, np.float32) for x in (mean, std))
        if not np.isfinite([self._mean, self._std]).all() or (self._std <= 0).any() or (self._std > 8).any():
            raise WorkbenchError(f"mean and std are for values from 0 to 1, such as 0.5, and not {mean} and {std}.")

    def __call__(self, paths: Sequence[Path]) -> np.ndarray:
        pixels = np.stack([self._read(path) for path in paths]).reshape(len(paths), self._height, self._width, -1)
        pixels = pixels[..., ::-1] if self._colours == "BGR" else pixels
        batch = (pixels.astype(np.float32) / 255 - self._mean) / self._std
        return np.ascontiguousarray(batch.transpose(0, 3, 1, 2) if self._layout == CHANNELS_FIRST else batch)

    def _read(self, path: Path) -> np.ndarray:
        from PIL import Image, ImageOps

        with opened(path) as file:
            picture = _opaque(ImageOps.exif_transpose(file), file.format).convert("RGB")
        picture = picture.convert("L") if self._colours == "grey" else picture
        resample = Image.Resampling[self._resample.upper()]
        return np.asarray(picture.resize((self._width, self._height), resample, self._box(*picture.size)))

    def _box(self, width: int, height: int) -> tuple[float, float, float, float]:
        """The part that is left by resizing and then cropping the centre."""
        if isinstance(self._resize, str):
            return 0, 0, width, height
        zoom = max((self._resize or 0) / min(width, height), self._width / width, self._height / height)
        left, top = (
            max(0, int(side * zoom - own)) // 2 for side, own in ((width, self._width), (height, self._height))
        )
        return (
            left / zoom,
            top / zoom,
            min((left + self._width) / zoom, width),
            min((top + self._height) / zoom, height),
        )


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Image]:
    from PIL import Image

    Image.init()
    try:
        with Image.open(path, formats=[name for name in _FORMATS if name in Image.OPEN]) as picture:
            yield picture
    except (OSError, ValueError, SyntaxError, EOFError, struct.error, Image.DecompressionBombError) as error:
        why = f"it is none of {', '.join(_FORMATS)}" if isinstance(error, Image.UnidentifiedImageError) else error
        raise WorkbenchError(f"Cannot read the picture '{path}': {getattr(why, 'strerror', None) or why}.") from error


def _opaque(picture: Image, kind: str | None) -> Image:
    """In 8 bits, and on white where it was transparent."""
    from PIL import Image

    if picture.mode == "F" or (picture.mode == "I" and kind != "PPM"):
        raise ValueError("its pixels have 32 bits, and their range is not known")
    if picture.mode.startswith("I"):  # converting would clip 16 bits, and not scale them
        deep = np.asarray(picture)
        return Image.fromarray(np.where(deep == picture.info.get("transparency", -1), 255, deep >> 8).astype(np.uint8))
    if not picture.has_transparency_data:
        return picture
    return Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
