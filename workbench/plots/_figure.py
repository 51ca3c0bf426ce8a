"""The frame of every plot."""

from __future__ import annotations

import contextlib
import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING

from workbench._display import printable
from workbench.plots._style import GREY, styled

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@contextlib.contextmanager
def figure(title: str, caption: str, height: float) -> Iterator[Figure]:
    """A figure of a blog's width. The title states the finding, and the caption the conditions."""
    from workbench.plots._styled_figure import StyledFigure

    with styled():
        result = StyledFigure(figsize=(8, height), layout="constrained")
        result.suptitle(_wrapped(title, 80), x=0.01, ha="left", fontsize=12, fontweight="bold")
        result.supxlabel(_wrapped(caption, 130), x=0.01, ha="left", fontsize=8, color=GREY)
        yield result


def _wrapped(text: str, width: int) -> str:
    return textwrap.fill(printable(text), width, max_lines=3)
