"""From a picture file to a model's input."""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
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
        resize: int | str | Sequence[int] | None,
        resample: str,
        colours: str,
        layout: str,
    ) -> None:
        sides = list(size) if isinstance(size, Sequence) else [size, size]
        if len(sides) != 2:
            raise WorkbenchError(f"size is one number, or a height and a width, not {size!r}.")
        self._height, self._width = (check_count("size", side, _MOST_SIDE) for side in sides)
        if isinstance(resize, tuple | list) and len(resize) == 2:
            too_small = any(check_count("resize", x, _MOST_SIDE) < side for x, side in zip(resize, sides, strict=True))
        else:
            too_small = resize not in (None, "stretch") and check_count("resize", resize, _MOST_SIDE) < min(sides)
        if too_small:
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
        return self.of(map(_read, paths))

    def of(self, pictures: Iterable[Image]) -> np.ndarray:
        """They are in RGB."""
        pixels = np.stack([np.atleast_3d(np.asarray(self._fitted(picture))) for picture in pictures])
        pixels = pixels[..., ::-1] if self._colours == "BGR" else pixels
        batch = (pixels.astype(np.float32) / 255 - self._mean) / self._std
        return np.ascontiguousarray(batch.transpose(0, 3, 1, 2) if self._layout == CHANNELS_FIRST else batch)

    def _fitted(self, picture: Image) -> Image:
        """Resized to whole pixels, and then cropped to its centre, as transformers does it."""
        from PIL import Image

        picture = picture.convert("L") if self._colours == "grey" else picture
        resample, (width, height) = Image.Resampling[self._resample.upper()], self._resized(*picture.size)
        left, top = (width - self._width) // 2, (height - self._height) // 2
        right, bottom = left + self._width, top + self._height
        if width * height <= 4 * self._width * self._height:
            return picture.resize((width, height), resample).crop((left, top, right, bottom))
        # Of a long strip, only the part that stays is resized. That is the same but for rounding.
        across, down = picture.width / width, picture.height / height
        box = left * across, top * down, min(right * across, picture.width), min(bottom * down, picture.height)
        return picture.resize((self._width, self._height), resample, box)

    def _resized(self, width: int, height: int) -> tuple[int, int]:
        if isinstance(self._resize, str):
            return self._width, self._height
        if isinstance(self._resize, Sequence):
            return int(self._resize[1]), int(self._resize[0])
        zooms = (self._resize or 0, min(width, height)), (self._width, width), (self._height, height)
        zoom = max(Fraction(int(new), old) for new, old in zooms)
        return int(width * zoom), int(height * zoom)


def _read(path: Path) -> Image:
    from PIL import ImageOps

    with opened(path) as file:
        return _opaque(ImageOps.exif_transpose(file), file.format).convert("RGB")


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
