"""What the widgets share: controls above a view that is never passed off as current when it is not."""

from __future__ import annotations

import base64
import contextlib
import io
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import ipywidgets

from workbench._display import escaped
from workbench._errors import WorkbenchError

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Panel(ipywidgets.VBox):
    result: Any = None  # None while the last choice has failed

    def __init__(self, controls: Sequence[ipywidgets.Widget], layout: ipywidgets.Widget) -> None:
        self._status, self._view = ipywidgets.HTML(), ipywidgets.HTML()
        self._view.add_class("jp-RenderedHTMLCommon")  # for JupyterLab's tables, in either theme
        super().__init__([layout, self._status, self._view])
        for control in controls:
            control.observe(self._refresh, "value")
        self._refresh()

    def _compute(self) -> tuple[Any, str]:
        """The result of the current choice, and its view as HTML."""
        raise NotImplementedError

    def _say(self, text: str) -> None:
        self._status.value = f'<span role="status" class="tex2jax_ignore mathjax_ignore">{escaped(text)}&nbsp;</span>'

    def _refresh(self, _change: object = None) -> None:
        shown, self.result = self._view.value, None
        self._say("Working…")
        self._view.value = f'<div style="opacity:0.3">{shown}</div>'
        view, status = "", "Stopped. Change a control to try again."
        try:
            with contextlib.redirect_stdout(io.StringIO()):  # progress shows in the status line instead
                self.result, view = self._compute()
            status = ""
        except WorkbenchError as error:
            status = f"Error: {error}"
        finally:
            self._view.value = view
            self._say(status)


def data_url(figure: Figure) -> str:
    figure.savefig(png := io.BytesIO(), format="png", dpi=144)
    return f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"


def image(figure: Figure) -> str:
    alt = escaped(figure.get_suptitle())
    return f'<img src="{data_url(figure)}" alt="{alt}" style="width:768px;max-width:100%;margin:0">'
