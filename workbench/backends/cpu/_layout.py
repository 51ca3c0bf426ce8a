"""How an activation lies in the arena."""

from __future__ import annotations

import math
from dataclasses import dataclass

from workbench.backends._memory import round_up

LINE = 16  # floats in a cache line
MOST_BYTES = 2**32  # sparse kernels store offsets into an activation in 32 bits


@dataclass(frozen=True)
class Planes:
    """One plane for each channel, with the pixels of all images end to end: [channel][image][row][column].

    A pointwise layer is then one matrix product whose vectors run along pixels, and a batch fills the vectors
    that a 2x2 map would leave empty. Planes are padded to whole vectors. The padding holds anything, NaN included.
    """

    images: int
    channels: int
    height: int
    width: int

    @classmethod
    def of(cls, shape: tuple[int, ...], images: int | None = None) -> Planes:
        """For an ONNX shape [N, C, ...], or for `images` of its N."""
        return cls(images or shape[0], shape[1], math.prod(shape[2:-1]), shape[-1] if len(shape) > 2 else 1)

    @property
    def area(self) -> int:
        return self.height * self.width

    @property
    def pixels(self) -> int:
        return self.images * self.area

    @property
    def pitch(self) -> int:
        """Floats from one plane to the next: an odd number of lines, so that planes spread over the cache's sets."""
        if self.pixels <= LINE:
            return power_of_two(self.pixels)
        return (round_up(self.pixels, LINE) // LINE | 1) * LINE

    @property
    def nbytes(self) -> int:
        return 4 * self.channels * self.pitch


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
