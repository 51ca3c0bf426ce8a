"""What the small widgets share: controls above a view that is never passed off as current when it is not."""

from __future__ import annotations

import base64
import io
import time
import uuid
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from workbench._display import escaped, printable
from workbench._errors import WorkbenchError
from workbench._progress import watched_by
from workbench.widgets._channel import Channel, script, shared, style

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Control = dict[str, Any]  # with a "kind" that `static/panel.js` knows, and a "label"
_QUIET = 0.25  # seconds between two reports of progress


class Panel(Channel):
    _esm, _css = script("static/panel.js"), style("static/panel.css")
    _controls, _choice, _view, _work = (shared() for _ in range(4))
    result: Any = None  # None while the last choice has failed

    def __init__(self, controls: Mapping[str, Control], **values: Any) -> None:
        super().__init__()
        self._set(_controls={"rows": [{"name": name, **control} for name, control in controls.items()]})
        self._choose(values)

    def _compute(self, *args: Any, **values: Any) -> tuple[Any, str]:
        """The result of a choice, and its view as HTML."""
        raise NotImplementedError

    def _hear(self, message: dict[str, Any]) -> None:
        self._choose(message["values"], message["token"])

    def _choose(self, values: dict[str, Any], token: str | None = None) -> None:
        token, self.result, reported = token or uuid.uuid4().hex, None, time.monotonic()

        def report(doing: str, _: float | None) -> None:
            nonlocal reported
            if time.monotonic() - reported > _QUIET:
                reported = time.monotonic()
                self._set(_work={"doing": doing})

        self._set(_choice={"values": values, "token": token}, _work={})
        view = {"failure": "Stopped. Change a control to try again."}
        try:
            with watched_by(report):
                self.result, html = self._compute(**values)
            view = {"html": html}
        except WorkbenchError as error:
            view = {"failure": printable(error)}
        finally:
            self._set(_view={"token": token, **view})


def menu(label: str, choices: Mapping[str, Any]) -> Control:
    return {"kind": "menu", "label": label, "choices": list(choices.items())}


def image(figure: Figure) -> str:
    figure.savefig(png := io.BytesIO(), format="png", dpi=144)
    source = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    return f'<img src="{source}" alt="{escaped(figure.get_suptitle())}">'
