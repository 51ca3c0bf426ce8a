"""The Python and the commands that make a configuration's model. Every name is quoted."""

from __future__ import annotations

import json
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from workbench.measure._configuration import CALIBRATION, Call, Configuration
from workbench.runtime._feeds import Shapes
from workbench.widgets.explorer._definitions import IMPORTS, Definition

ORIGINAL, SAMPLES, RESULT = "original.onnx", "calibration.npz", "reproduced.onnx"


def needs_samples(calls: Sequence[Call]) -> bool:
    return any("calibration" in call.arguments for call in calls)


def python(
    source: str | None,
    configuration: Configuration,
    calls: Sequence[Call],
    shapes: Shapes | None,
    definitions: Mapping[str, Definition],
    stored: bool,
) -> str:
    """`stored` is whether the samples lie beside it."""
    lines = [*IMPORTS[0 if definitions or (stored and needs_samples(calls)) else 1 :], ""]
    for definition in definitions.values():
        lines += [definition.code, ""]
    if needs_samples(calls) and not stored:
        lines += ["calibration = ...  # put your samples here: only export(folder, samples=True) writes them", ""]
    elif needs_samples(calls):
        lines += [
            f"stored = np.load({SAMPLES!r})",
            'names = list(enumerate(stored["names"].tolist()))',
            'calibration = [{name: stored[f"{n}.{at}"] for at, name in names} for n in range(stored["count"])]',
            "",
        ]
    lines.append(f"model = wb.load({source or ORIGINAL!r})")
    lines += [f"model = wb.{call.function}(model{_arguments(call.arguments)}).model" for call in calls]
    compiling = ({"shapes": dict(shapes)} if shapes else {}) | configuration._given("backend", "threads")
    compiling |= configuration.compiling
    lines += [f"wb.save(model, {RESULT!r})", f"fn = wb.compile(model{_arguments(compiling)})"]
    if asked := configuration.schedules:
        own = (f"{name!r}: wb.kernels.Schedule({_arguments(fields)[2:]})" for name, fields in asked.items())
        lines.append(f"fn = fn.with_schedules({{{', '.join(own)}}})")
    return "\n".join([*lines, ""])


def shell(source: str | None, configuration: Configuration, calls: Sequence[Call], shapes: Shapes | None) -> str:
    if configuration.own_passes or needs_samples(calls):
        why = "a pass of your own" if configuration.own_passes else "the samples that were given in Python"
        return f"# The command line cannot reproduce this, since it uses {why}.\n"
    commands = [
        [call.function, RESULT if at else source or ORIGINAL, "-o", RESULT, *_flags(call.arguments)]
        for at, call in enumerate(calls)
    ]
    if configuration.backend == "cpu" and not configuration.schedules:
        sizes = [f"--shape={name}={'x'.join(map(str, shape))}" for name, shape in (shapes or {}).items() if shape]
        commands.append(["bench", RESULT, *sizes, *_flags(configuration._given("threads") | configuration.compiling)])
    note = "# The command line makes the model, but takes no schedules.\n" * bool(configuration.schedules)
    return note + "".join(f"workbench {shlex.join(command)}\n" for command in commands)


def _arguments(given: dict[str, Any]) -> str:
    return "".join(
        f", {name}={'calibration' if value is CALIBRATION else repr(value)}" for name, value in given.items()
    )


def _flags(given: dict[str, Any]) -> list[str]:
    options = given.get("options", {})
    flags = [
        f"--option={name}.{key}={json.dumps(value)}" for name, own in options.items() for key, value in own.items()
    ]
    plain = {name: ",".join(x) if isinstance(x, list) else x for name, x in given.items() if name != "options"}
    return [f"--{name}={value}" for name, value in plain.items()] + flags
