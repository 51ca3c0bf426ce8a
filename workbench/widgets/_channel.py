"""Python's end of the conversation with a widget's page. `static/link.js` has the other.

The page sends requests as messages, and is told everything through traits. What belongs to one choice of the controls
carries that choice's token, so the page can tell what is stale without an answer from a kernel that is busy or gone.
"""

from __future__ import annotations

import threading
from pathlib import Path
from typing import Any

import anywidget
import traitlets

_FOLDER = Path(__file__).parent


def shared() -> Any:
    return traitlets.Dict().tag(sync=True)


def script(*names: str) -> str:
    return _joined("static/dom.js", "static/link.js", "static/fields.js", *names)


def style(name: str) -> str:
    return _joined("static/base.css", name)


def _joined(*names: str) -> str:
    return "\n".join((_FOLDER / name).read_text(encoding="utf-8") for name in names)


class Channel(anywidget.AnyWidget):
    _heard = shared()

    def __init__(self) -> None:
        super().__init__()
        self._lock = threading.RLock()
        self.on_msg(self._receive)

    def _hear(self, message: dict[str, Any]) -> None:
        raise NotImplementedError

    def _receive(self, _: object, message: dict[str, Any], __: object) -> None:
        self._set(_heard={"request": message.get("request")})
        self._hear(message)

    def _set(self, **traits: Any) -> None:
        with self._lock, self.hold_sync():
            for name, value in traits.items():
                setattr(self, name, value)
