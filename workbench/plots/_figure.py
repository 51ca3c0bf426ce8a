"""The frame of every plot."""

from __future__ import annotations

import contextlib
import re
import textwrap
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from workbench._display import printable
from workbench.plots._style import GREY, styled

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_WIDE, _NARROW = 8.0, 4.5  # inches
_TIE = "\N{NO-BREAK SPACE}"
_width = ContextVar("width", default=_WIDE)


@contextlib.contextmanager
def narrow() -> Iterator[None]:
    """Figures that are made inside are 4.5 inches wide, not 8, so that their labels can be read on a phone."""
    token = _width.set(_NARROW)
    try:
        yield
    finally:
        _width.reset(token)


def is_narrow() -> bool:
    return _width.get() == _NARROW


@contextlib.contextmanager
def figure(title: str, caption: str, height: float) -> Iterator[Figure]:
    """A figure of a blog's width. The title states the finding, and the caption the conditions.

    `height` allows for one line of each.
    """
    from workbench.plots._styled_figure import StyledFigure

    above, below = _lines(title, per_inch=9.3), _lines(caption, per_inch=16)
    height += 0.2 * (len(above) - 1) + 0.13 * (len(below) - 1)
    with styled():
        result = StyledFigure(figsize=(_width.get(), height), layout="constrained")
        result.suptitle("\n".join(above), x=0.01, ha="left", fontsize=12, fontweight="bold")
        result.supxlabel("\n".join(below), x=0.01, ha="left", fontsize=8, color=GREY)
        yield result


def panels(fig: Figure, widths: Sequence[float], **shared: Any) -> list[Axes]:
    """Side by side, in these proportions. A narrow figure has them one under another, and grows."""
    if not is_narrow():
        return list(fig.subplots(1, len(widths), squeeze=False, width_ratios=widths, **shared).flat)
    words = sum(text.get_window_extent().height for text in fig.texts) / fig.dpi
    fig.set_figheight(words + len(widths) * min(fig.get_figheight() - words - 0.2, 3.6))
    return list(fig.subplots(len(widths), squeeze=False, **shared).flat)


def legend_above(axes: Axes, handles: Sequence[Any], columns: int) -> None:
    """In so many columns, or in as many as fit."""
    spacing: dict[str, Any] = {"borderaxespad": 0.2, "columnspacing": 1, "handlelength": 1.6, "handletextpad": 0.4}
    for count in range(columns, 0, -1):
        legend = axes.legend(handles=handles, loc="lower left", bbox_to_anchor=(0, 1), ncols=count, **spacing)
        if legend.get_window_extent().width / axes.figure.dpi < _width.get() - 0.7:  # less the axis' own labels
            return


def _lines(text: str, per_inch: float) -> list[str]:
    """A number stays on one line with its unit."""
    tied = re.sub(r"(?<=\d) (?=(?:[kMG]?B|m?s)\b)", _TIE, printable(text))
    lines = textwrap.wrap(tied, round(per_inch * _width.get()), max_lines=8, break_on_hyphens=False)
    return [line.replace(_TIE, " ") for line in lines]
