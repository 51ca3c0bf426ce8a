"""What the page needs in order to make its controls, and to say what is being explored."""

from __future__ import annotations

from typing import Any

from workbench._display import printable
from workbench.graph._model import Model
from workbench.graph._nodes import name_of
from workbench.graph._permutations import CHANNELS_LAST
from workbench.measure._measurer import counts_of
from workbench.passes._pipeline import available, pass_names
from workbench.passes._purposes import COMPILING
from workbench.passes._registry import BY_NAME
from workbench.runtime._feeds import Shapes


def offer(model: Model, shapes: Shapes) -> dict[str, Any]:
    required, usual = {each.name: each.required for each in COMPILING.required}, available()
    passes = [
        {
            "name": each.name,
            "summary": each.summary,
            "options": {key: x for key, x in each.options.items() if isinstance(x, bool | int | float | str)},
            "own": bool(each.own),
            "usual": each.name in usual,
            "required": required.get(each.name),
        }
        for each in BY_NAME.values()
    ]
    return {
        "passes": passes,
        "channelsLast": pass_names([], None, False, CHANNELS_LAST),
        "original": counts_of(model),
        "label": printable(model._label),
        "standIns": _stand_ins(model, shapes),
    }


def _stand_ins(model: Model, shapes: Shapes) -> list[str]:
    """The number that each symbolic size of the inputs is given."""
    found = []
    for value in model._ir.graph.inputs:
        for axis, (dim, size) in enumerate(zip(value.shape or (), shapes.get(name_of(value), ()), strict=False)):
            if not isinstance(dim, int) or dim < 0:
                name = getattr(dim, "value", None)
                found.append(printable(f"{name if name and name != '?' else f'axis {axis} of {value.name}'} = {size}"))
    return list(dict.fromkeys(found))
