"""Every pass by its name: ours, and those that a user has defined."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from workbench._errors import WorkbenchError, check_choice
from workbench.passes._driver import Pass

Options = Mapping[str, Mapping[str, Any]]  # by pass, and then by name

BY_NAME: dict[str, Pass] = {}
_listeners: list[weakref.WeakMethod[Callable[[str], None]]] = []


def register(new: Pass) -> None:
    if new.name in BY_NAME and new.own and not BY_NAME[new.name].own:
        raise WorkbenchError(f"'{new.name}' is one of the workbench's own passes. Choose another name.")
    BY_NAME[new.name] = new
    _listeners[:] = [each for each in _listeners if each()]
    for listener in filter(None, (each() for each in _listeners)):
        listener(new.name)


def listen(method: Callable[[str], None]) -> None:
    """Tells it of each pass that is defined, for as long as its object lives."""
    _listeners.append(weakref.WeakMethod(method))


def configured(passes: Iterable[Pass], options: Options | None) -> list[Pass]:
    given = checked_options(options)
    return [x.configure(**{**x.options, **given[x.name]}) if x.configure and x.name in given else x for x in passes]


def checked_options(options: Options | None) -> dict[str, dict[str, Any]]:
    if not isinstance(options, Mapping | None) or not all(isinstance(x, Mapping) for x in (options or {}).values()):
        raise WorkbenchError("options is a dict by pass, such as {'legalise-tiles': {'limit': 8}}.")
    for name in options or {}:
        check_choice("pass", name, BY_NAME)
    return {
        name: {key: _checked(name, key, x) for key, x in own.items()} for name, own in (options or {}).items() if own
    }


def _checked(name: str, key: str, value: Any) -> Any:
    check_choice(f"option of '{name}':", key, BY_NAME[name].options)
    kind = type(default := BY_NAME[name].options[key])
    if kind is tuple and type(value) is list:  # as it comes back from JSON
        return tuple(value)
    if default is not None and type(value) is not kind and not (kind is float and type(value) is int):
        raise WorkbenchError(f"The option '{key}' of '{name}' takes {kind.__name__}, not {value!r}.")
    return value
