"""The one plot style. Colours are Okabe and Ito's, which colour-blind readers can tell apart, and no series
depends on colour alone."""

from __future__ import annotations

import contextlib
import io
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from workbench._display import printable
from workbench._forks import freed_in_child

if TYPE_CHECKING:
    from matplotlib.figure import Figure

BLUE, ORANGE, GREEN, RED, PURPLE, SKY = "#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9"
INK, GREY, PALE = "#222222", "#666666", "#E4E4E4"

SERIES = ((INK, "s"), (ORANGE, "^"), (GREEN, "v"), (BLUE, "o"), (PURPLE, "D"), (SKY, "P"), (GREY, "X"))

# An engine has the same colour and marker in every figure.
ENGINE_STYLES = {
    "workbench": (BLUE, "o"),
    "onnxruntime": (RED, "s"),
    "openvino": (PURPLE, "D"),
    "onnxruntime-int8": (RED, "P"),
    "openvino-int8": (PURPLE, "X"),
    "numpy": (ORANGE, "^"),
    "scipy": (GREEN, "v"),
    "channels_first": (SKY, "<"),
    "channels_last": (GREY, ">"),
}

TOOL_STYLES = {
    "lazy": (BLUE, "o"),
    "deferred": (GREEN, "v"),
    "eager": (ORANGE, "^"),
    "onnxruntime": ENGINE_STYLES["onnxruntime"],
    "onnxsim": (PURPLE, "D"),
    "onnxslim": (GREY, "P"),
    "onnxscript": (SKY, "X"),
}

RC: dict[Any, Any] = {
    "font.size": 10,
    "text.color": INK,
    "text.parse_math": False,  # names from a model may hold dollar signs
    "text.usetex": False,
    "figure.facecolor": "white",
    "axes.facecolor": "white",
    "axes.edgecolor": GREY,
    "axes.labelcolor": INK,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
    "axes.axisbelow": True,
    "grid.color": PALE,
    "xtick.color": INK,
    "ytick.color": INK,
    "svg.hashsalt": "workbench",  # so that the same data gives the same file
    "legend.frameon": False,
    "legend.fontsize": 9,
}


_STYLING = freed_in_child(threading.RLock())


@contextlib.contextmanager
def styled() -> Iterator[None]:
    """matplotlib's settings belong to the process, so two threads at once would restore each other's."""
    import matplotlib

    with _STYLING, matplotlib.rc_context(RC):
        yield


def image_of(drawn: Figure, kind: str) -> bytes:
    """As "svg" or "png". That is 1,536 pixels wide: twice a page's column, for dense screens."""
    dpi, metadata = 1536 / drawn.get_figwidth(), {"Date": None} if kind == "svg" else None
    with styled():
        drawn.savefig(image := io.BytesIO(), format=kind, dpi=dpi, metadata=metadata)
    return image.getvalue()


def halo() -> list[Any]:
    """The path effects that keep a label legible over lines."""
    from matplotlib.patheffects import withStroke

    return [withStroke(linewidth=2.5, foreground="white")]


def tint(colour: str) -> str:
    """Pale enough to write on."""
    return "#" + "".join(f"{round(255 - 0.4 * (255 - part)):02X}" for part in bytes.fromhex(colour[1:]))


def shortened(name: str, most: int = 26) -> str:
    """Exporters put what tells names apart at the end."""
    name = printable(name)
    return name if len(name) <= most else f"…{name[1 - most :]}"
