"""A Figure that keeps its style, and shows in a notebook, without touching matplotlib's global state."""

from __future__ import annotations

import io
from typing import Any

from matplotlib.backend_bases import RendererBase
from matplotlib.figure import Figure

from workbench.plots._style import styled


class StyledFigure(Figure):
    def draw(self, renderer: RendererBase) -> None:
        with styled():  # ticks are made only now
            super().draw(renderer)

    def _repr_png_(self) -> tuple[bytes, dict[str, Any]]:
        """At twice the size that it is shown at, for dense screens."""
        image = io.BytesIO()
        self.savefig(image, format="png", dpi=192)
        return image.getvalue(), {"width": round(96 * self.get_figwidth())}
