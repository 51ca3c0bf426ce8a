"""How a buffer lies in memory: row after row, which for an image is channels last, or column after column.

Channels first, each channel has a plane with the pixels of all images end to end. So a pointwise layer is one product
whose vectors run along pixels, and a batch fills the vectors that a 2x2 map would leave empty. Planes are padded to
whole vectors. The padding holds anything, NaN included.
"""

from __future__ import annotations

import math
from collections.abc import Container

from workbench._arithmetic import ceil_div, power_of_two
from workbench.graph._sizes import is_symbolic
from workbench.lower._places import Buffer, Place, element_bytes
from workbench.lower._program import Group
from workbench.lower._view import View

LINE = 16  # floats in a cache line
Chosen = Container[Place]  # the buffers that lie channels first


def odd_lines(count: int) -> int:
    """At least so many floats. Runs that start so far apart spread over the cache's sets."""
    return (ceil_div(count, LINE) // 2 * 2 + 1) * LINE


def pitch(buffer: Buffer) -> int:
    return power_of_two(buffer.rows) if buffer.rows <= LINE else odd_lines(buffer.rows)


def bytes_of(buffer: Buffer, channels_first: Chosen) -> int:
    return pitch(buffer) * buffer.columns * element_bytes(buffer.dtype) if buffer in channels_first else buffer.nbytes


def channels_first_view(group: Group, operand: int) -> View | None:
    """None if the operand cannot lie so. A gather has its offsets in its formula."""
    place, view = group.places[operand], group.view(operand)
    if (
        not isinstance(place, Buffer)
        or place.outside
        or group.gathers
        or group.symbols
        or is_symbolic(place.size, view.offset)
    ):
        return None
    return view.by_columns(place.columns, pitch(place))


def can_lay_out(group: Group, channels_first: Chosen) -> bool:
    return all(channels_first_view(group, at) for at, place in enumerate(group.places) if place in channels_first)


def laid_out(group: Group, channels_first: Chosen) -> Group:
    """With views of memory."""
    views = {}
    for operand in (at for at, place in enumerate(group.places) if place in channels_first):
        view = channels_first_view(group, operand)
        assert view is not None
        views[operand] = view
    return group.seeing(views) if views else group


def pixels_of(view: View) -> int:
    """Here and below, the last axis is the channels."""
    return math.prod(view.shape[:-1])


def is_channels_first(view: View) -> bool:
    flat = view.reshaped((pixels_of(view), view.shape[-1]))
    return flat is not None and flat.is_strided and flat.is_dense_along(0)
