"""What the accelerator's format costs a model, in error and in padding, without the hardware."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from workbench._errors import WorkbenchError
from workbench.backends.reference._interpreter import Interpreted
from workbench.graph._model import Model, check_model
from workbench.graph._session import open_session
from workbench.measure._machine import describe_machine
from workbench.measure._quality import compare, drift
from workbench.measure._record import Record
from workbench.passes._pipeline import optimize
from workbench.runtime._compile import compile
from workbench.runtime._examples import example_feeds, shapes_of
from workbench.runtime._feeds import Feeds


def stickification(model: Model, feeds: Feeds | None = None) -> Record:
    """Stickify a float32 model, run it in the interpreter, and compare it with ONNX Runtime on the original.

    Gives the error of each output, and the padding and clamped values of each stickified constant and activation.
    Without `feeds` it gets those of `example_feeds`.
    """
    check_model(model)
    feeds = example_feeds(model) if feeds is None else feeds
    if not isinstance(feeds, Mapping):
        raise WorkbenchError(f"feeds is a dict of arrays by input name, not a {type(feeds).__name__}.")
    reference = open_session(model, optimized=False).run(feeds)
    lowered = optimize(model, stickify=True)
    function = compile(lowered.model, shapes_of(feeds), backend="interpreter")
    outputs = []
    for name, got in function.run(feeds).items():
        pair = {name: got}, {name: reference[name]}
        error = compare(*pair)["error"]
        note = "its shape, infinities or NaNs differ" if error is None else None
        outputs.append({"name": name, "error": error, "drift": drift(*pair), "note": note})

    constants = {each.name: each for each in lowered.report.stickified}
    values: list[dict[str, Any]] = [
        {
            "name": name,
            "role": "constant" if name in constants else "activation",
            "layout": geometry.layout,
            "shape": "x".join(map(str, geometry.shape)),
            "float32_bytes": 4 * math.prod(geometry.shape),
            "bytes": geometry.nbytes,
            "padding_bytes": geometry.padding,
            "clamped": constants[name].clamped if name in constants else clamped,
        }
        for stage in function._code.stages
        if isinstance(stage, Interpreted)
        for name, (geometry, clamped) in stage.sticks.items()
    ]
    if not values:
        why = "".join(f" '{event.node}': {event.detail}." for event in lowered.report.refusals[-1:])
        raise WorkbenchError(f"No operator of '{model._label}' could be stickified.{why}")
    storage = [
        {"role": role, "values": len(own)}
        | {key: sum(row[key] for row in own) for key in ("float32_bytes", "bytes", "padding_bytes", "clamped")}
        for role in ("constant", "activation")
        if (own := [row for row in values if row["role"] == role])
    ]
    for row in storage:
        if row["role"] == "constant":  # those that were folded into others count too
            row["clamped"] = sum(each.clamped for each in constants.values())
    settings = {"model": model._label, "shapes": shapes_of(feeds)}
    tables = {"outputs": outputs, "storage": storage, "values": values}
    return Record("stickification", describe_machine(), settings, tables)
