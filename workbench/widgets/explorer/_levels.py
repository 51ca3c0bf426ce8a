"""What lies under a node of the final graph: its group in the Program, its kernel's code, and that one's choices."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from typing import Any

from workbench._display import counted, printable
from workbench._errors import WorkbenchError
from workbench.backends._schedule import Schedule
from workbench.backends._stage import FusedKernel, Stage
from workbench.graph._model import Model
from workbench.graph._nodes import name_of, with_nested
from workbench.lower._program import Group, Stop
from workbench.lower._text import lines_of
from workbench.measure._configuration import Configuration, as_schedules
from workbench.runtime._code import Code, Settings
from workbench.runtime._compile import plan_code
from workbench.runtime._feeds import Shapes
from workbench.runtime._rescheduling import rescheduled

_MOST_LINES = 4000


def origin_of(name: str, nodes: Container[str]) -> str | None:
    """Compiling names the nodes and the copies that it adds after the node that they are for."""
    while name and name not in nodes:
        name = name[: max(0, *map(name.rfind, ("/", ".", " (", ", ")))]
    return name or None


class Levels:
    """The code is planned as the measuring process compiles it, but machine code is made only for what is shown."""

    def __init__(self, model: Model, shapes: Shapes) -> None:
        self._model, self._shapes = model, shapes
        self._nodes = {name_of(node) for node in model._ir.graph.all_nodes()}
        self._planned: tuple[Configuration, Code] | None = None
        self._scheduled: tuple[Configuration, Code] | None = None

    def under(self, configuration: Configuration, node: str | None, kernel: str | None) -> dict[str, Any]:
        """The `kernel` of that name if there is one, and otherwise the node's first."""
        try:
            code = self._code(configuration)
        except WorkbenchError as error:
            return {"text": printable(f"It does not compile. {error}")}
        kernels = [(stage, each) for stage in code.stages for each in stage.kernels]
        named = [pair for pair in kernels if printable(pair[1].name) == kernel]
        for stage, own in named or [pair for pair in kernels if node in self._origins(pair[1].nodes)]:
            return self._described(stage, own)
        for stage in code.stages:
            for top in stage.part.nodes:
                if node in self._origins([name_of(each) for each in with_nested(top)]):
                    why = f": {reason}" if (reason := code.fallbacks.get(name_of(top))) else ""
                    where = "in no kernel: it is only a view of memory" if stage.program else f"in {stage.engine}"
                    return {"text": printable(f"It runs {'in ONNX Runtime' if why else where}{why}.")}
        return {"text": "It has no code: compiling folds it away."}

    def _code(self, configuration: Configuration) -> Code:
        plain = replace(configuration, schedules={})
        is_gpu = plain.backend == "cuda"  # whose schedules are settled only by making the code
        if self._planned is None or self._planned[0] != plain:
            settings = Settings(plain.backend, plain.threads, None, None)
            code = plan_code(self._model, self._shapes, settings, **plain.compiling)
            if is_gpu:
                code.link()
            self._planned = plain, code
        if not configuration.schedules:
            return self._planned[1]
        if self._scheduled is None or self._scheduled[0] != configuration:
            code = rescheduled(self._planned[1], as_schedules(configuration.schedules), link=is_gpu)
            self._scheduled = configuration, code
        return self._scheduled[1]

    def _usual(self, kernel: str) -> Schedule | None:
        """The compiler's own."""
        stages = self._planned[1].stages if self._planned else ()
        return next((x.schedule for stage in stages for x in stage.kernels if x.name == kernel), None)

    def _origins(self, names: Sequence[str]) -> list[str]:
        return list(dict.fromkeys(filter(None, (origin_of(name, self._nodes) for name in names))))

    def _described(self, stage: Stage, kernel: FusedKernel) -> dict[str, Any]:
        everything = stage.program.groups if stage.program else ()
        groups = [x for x in everything if x.name == kernel.name or not set(x.nodes).isdisjoint(kernel.nodes)]
        schedule = kernel.schedule or Schedule()
        return {
            "name": printable(kernel.name),
            "kind": kernel.kind,
            "schedule": schedule._given(),
            "nodes": list(map(printable, self._origins(kernel.nodes or [kernel.name]))),
            "stops": list(self._stops(kernel, groups, everything)),
            "menus": _menus(stage.choices(kernel.name), schedule, self._usual(kernel.name)),
            **_code(stage, kernel.name, groups),
        }

    def _stops(self, kernel: FusedKernel, own: Sequence[Group], groups: Sequence[Group]) -> Iterator[dict[str, Any]]:
        """Why it did not join the groups before it, and why those after it did not join it."""

        def shown(side: str, neighbour: str, stop: Stop) -> dict[str, Any]:
            neighbour, node = (printable(origin_of(name, self._nodes) or name) for name in (neighbour, stop.node))
            return {"side": side, "neighbour": neighbour, "node": node, "why": printable(stop.why)}

        for group in groups:
            for stop in group.stops if all(group is not each for each in own) else ():
                if stop.node in kernel.nodes:
                    yield shown("before", group.nodes[-1] if group.nodes else group.name, stop)
        for stop in dict.fromkeys(stop for group in own for stop in group.stops):
            if len(own) == 1 or stop.node not in kernel.nodes:  # an attention has joined its groups after all
                yield shown("after", stop.node, stop)


def _code(stage: Stage, kernel: str, groups: Sequence[Group]) -> dict[str, Any]:
    """Each line of a level has the index of the line that it comes from, in the level above."""
    program, places = list[str](), dict[Any, int]()
    for group in groups:
        places[group.name, None] = len(program)  # its anchor's line, if it has one
        for text, parts in lines_of(group):
            places |= {(group.name, part): len(program) for part in parts}
            program.append(printable(text))
    levels: dict[str, Sequence[tuple[str, int | None]]] = {"Program": [(text, None) for text in program]}
    if linked := stage.linked_code(kernel):
        levels["Loops"] = [(text, places.get(origin)) for text, origin in linked.loops]
        levels["Assembly"] = linked.assembly
    elif triton := stage.code_of(kernel, "triton"):
        levels["Triton"] = [(text, None) for text in triton.splitlines()]
    return {"levels": [{"title": name, "lines": own[:_MOST_LINES], "count": len(own)} for name, own in levels.items()]}


def _menus(choices: Sequence[tuple[str, Schedule]], now: Schedule, usual: Schedule | None) -> list[dict[str, Any]]:
    menus: dict[str, list[dict[str, Any]]] = {"Kernel": [], "Tile": [], "Bands": []}
    for kernel, choice in choices:
        if choice.band is not None:
            menu, text = "Bands", counted(choice.band, "row") if choice.band else "none"
        elif choice.tile:
            menu, text = "Tile", "{} \N{MULTIPLICATION SIGN} {}".format(*choice.tile)
        else:
            menu, text = "Kernel", str(choice).replace("_", " ")
        fields = choice._given()
        chosen, is_usual = (bool(each and fields.items() <= each._given().items()) for each in (now, usual))
        menus[menu].append(
            {"text": text + " (default)" * is_usual, "chosen": chosen, "kernel": kernel, "fields": fields}
        )
    return [{"label": label, "options": options} for label, options in menus.items() if len(options) > 1]
