"""The same code, with schedules that a user asks for."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import replace

from workbench._errors import WorkbenchError
from workbench.backends._schedule import Schedule
from workbench.runtime._code import Code
from workbench.runtime._levels import kernel_named


def rescheduled(code: Code, schedules: Mapping[str, Schedule], link: bool = True) -> Code:
    if not isinstance(schedules, Mapping) or not all(isinstance(each, Schedule) for each in schedules.values()):
        raise WorkbenchError("Schedules are a dict by kernel, such as {'conv': wb.kernels.Schedule(tile=(6, 64))}.")
    if code.settings.backend == "interpreter":
        raise WorkbenchError("Schedules are for backend='cpu' and 'cuda', not 'interpreter'.")
    kernels, settings = [kernel for stage in code.stages for kernel in stage.kernels], copy.copy(code.settings)
    asked = {kernel_named(name, kernels).name: each for name, each in schedules.items()}
    settings.schedules = merged = dict(settings.schedules)
    for name, new in asked.items():
        old, now = merged.pop(name, Schedule()), kernel_named(name, kernels).schedule or Schedule()
        if new != Schedule():
            kept = Schedule() if new.kernel or new.layout else replace(old, kernel=now.kernel, layout=now.layout)
            merged[name] = replace(kept, **{"band": old.band, **new._given()})
    result = Code(code.source, settings, lambda layer: code.plan.get(layer.name))
    _check_granted(result, asked)
    if link:
        result.link()
        _check_granted(result, asked)  # only a GPU's machine code tells what memory it needs
    return result


def _check_granted(result: Code, asked: Mapping[str, Schedule]) -> None:
    found = {kernel.name: kernel.schedule or Schedule() for stage in result.stages for kernel in stage.kernels}
    reasons = {name: why for stage in result.stages for name, why in stage.refused.items()}
    for name, new in asked.items():
        own = found.get(name, Schedule())
        if any((getattr(own, field) or 0) != value for field, value in new._given().items()):
            why = reasons.get(name, "it has no such choice")
            raise WorkbenchError(f"The kernel '{name}' cannot have the schedule '{new}': {why}.")
