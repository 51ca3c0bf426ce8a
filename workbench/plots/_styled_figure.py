"""A Figure that keeps its style, and shows in a notebook, without touching matplotlib's global state."""

from __future__ import annotations

from typing import Any

from matplotlib.backend_bases import RendererBase
from matplotlib.figure import Figure

from workbench.plots._style import image_of, styled


class StyledFigure(Figure):
    def draw(self, renderer: RendererBase) -> None:
        with styled():  # ticks are made only now
            super().draw(renderer)

    def _repr_png_(self) -> tuple[bytes, dict[str, Any]]:
        alt = " ".join(self.get_suptitle().split())
        return image_of(self, "png"), {"width": round(96 * self.get_figwidth()), "alt": alt}
