"""How an activation lies in memory."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from workbench.backends._memory import round_up
from workbench.graph._permutations import CHANNELS_FIRST, CHANNELS_LAST

LINE = 16  # floats in a cache line
MOST_BYTES = 2**32  # sparse kernels store offsets into an activation in 32 bits


@dataclass(frozen=True)
class Layout(ABC):
    """The steps are in floats. In every layout the rows of an image lie end to end."""

    images: int
    channels: int
    height: int
    width: int
    beside: int = 0  # channels of the same tensor that are not this one's: it is an operand's part of a Concat
    beyond: int = 0  # pixels of the same image that are not this one's: it is a band of rows

    name: ClassVar[str]

    @classmethod
    def of(cls, shape: tuple[int, ...], images: int | None = None) -> Self:
        """For an ONNX shape [N, C, ...], or for `images` of its N."""
        return cls(images or shape[0], shape[1], math.prod(shape[2:-1]), shape[-1] if len(shape) > 2 else 1)

    @property
    def area(self) -> int:
        return self.height * self.width

    @property
    def pixels(self) -> int:
        return self.images * self.area

    @property
    @abstractmethod
    def channel_step(self) -> int: ...

    @property
    def pixel_step(self) -> int:
        return 1

    @property
    def image_step(self) -> int:
        return (self.channels + self.beside) * (self.area + self.beyond)

    @property
    def nbytes(self) -> int:
        return round_up(4 * self.images * self.image_step)

    def part(self, channels: int) -> Self:
        return replace(self, channels=channels, beside=self.channels - channels)

    def band(self, rows: int) -> Self:
        return replace(self, height=rows, beyond=(self.height - rows) * self.width)

    def as_one_row(self, across_images: bool) -> Self:
        return (
            replace(self, images=1, height=1, width=self.pixels)
            if across_images
            else replace(self, height=1, width=self.area)
        )


class Plain(Layout):
    """As ONNX has it: [image][channel][row][column]."""

    name = CHANNELS_FIRST

    @property
    def channel_step(self) -> int:
        return self.area + self.beyond


class Pixels(Layout):
    """The channels of each pixel together: [image][row][column][channel]. Vectors run along channels.

    Nothing is padded, so a caller's channels-last array has this layout too.
    """

    name = CHANNELS_LAST

    @property
    def channel_step(self) -> int:
        return 1

    @property
    def pixel_step(self) -> int:
        return self.channels + self.beside


class Planes(Layout):
    """One plane for each channel, with the pixels of all images end to end: [channel][image][row][column].

    A pointwise layer is then one matrix product whose vectors run along pixels, and a batch fills the vectors
    that a 2x2 map would leave empty. Planes are padded to whole vectors. The padding holds anything, NaN included.
    """

    name = CHANNELS_FIRST

    @property
    def channel_step(self) -> int:
        """An odd number of lines, so that planes spread over the cache's sets."""
        if (pixels := self.pixels + self.beyond) <= LINE:
            return power_of_two(pixels)
        return (round_up(pixels, LINE) // LINE | 1) * LINE

    @property
    def image_step(self) -> int:
        return self.area

    @property
    def nbytes(self) -> int:
        return 4 * (self.channels + self.beside) * self.channel_step


Kind = type[Layout]


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
