"""One way to take a model through the compiler: what an explorer's controls say, or a row of a sweep."""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from workbench._errors import WorkbenchError, check_choice, check_count
from workbench.backends._schedule import Schedule
from workbench.compress._prune import prune
from workbench.compress.prune._patterns import UNSTRUCTURED, Pattern, check_sparsity
from workbench.compress.prune._pruning import SCOPES
from workbench.compress.quantize._quantize import quantize
from workbench.constants._pool import PIPELINES
from workbench.graph._model import Model, Result
from workbench.passes._pipeline import available, optimize, pass_names
from workbench.passes._purposes import COMPILING, QUANTISING, REFITTING, Purpose
from workbench.passes._registry import BY_NAME, checked_options
from workbench.runtime._code import BACKENDS, MOST_THREADS
from workbench.runtime._feeds import Feeds

CALIBRATION = object()  # stands for the samples among a call's arguments
_FUNCTIONS: dict[str, Any] = {"optimize": optimize, "prune": prune, "quantize": quantize}
_OTHER_ARGUMENTS = "calibration", "shapes", "disable", "layout"  # of the explorer and of a sweep
_ADVISED = re.compile(r"(?<= )([a-z_]+)=")


@dataclass(frozen=True)
class Call:
    function: str
    arguments: dict[str, Any]  # but for those that have their defaults

    def __call__(self, model: Model, calibration: Iterable[Feeds] | None) -> Result[Any]:
        given = {name: calibration if value is CALIBRATION else value for name, value in self.arguments.items()}
        try:
            return _FUNCTIONS[self.function](model, **given)
        except WorkbenchError as error:
            ours = {*vars(Configuration()), *_OTHER_ARGUMENTS}
            if not (lacking := [name for name in _ADVISED.findall(str(error)) if name not in ours]):
                raise
            raise WorkbenchError(f"{error} There is no setting {lacking[0]}= here: call wb.{self.function}.") from error


@dataclass(frozen=True)
class Configuration:
    passes: list[str] = field(default_factory=lambda: list(available()))
    options: dict[str, dict[str, Any]] = field(default_factory=dict)
    constants: str = "lazy"
    sparsity: float = 0
    pattern: str = UNSTRUCTURED
    scope: str | None = None
    reconstruct: bool = False
    weights: str | None = None
    activations: str | None = None
    layers: str | None = None  # "all" has pruning and quantising spare none
    backend: str = "cpu"
    threads: int = 1
    schedules: dict[str, dict[str, Any]] = field(default_factory=dict)  # the fields that are asked for, by kernel

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Configuration:
        """It also takes `disable` and `layout`, as `wb.optimize` does."""
        own = dict(given)
        for name in own:
            check_choice("setting", name, [*(each.name for each in dataclasses.fields(cls)), "disable", "layout"])
        own["passes"] = pass_names(own.get("passes"), own.pop("disable", None), False, own.pop("layout", None))
        own["options"] = checked_options(own.get("options"))
        own["schedules"] = _checked_schedules(own.get("schedules"))
        made = cls(**own)
        if made.layers is not None:
            check_choice("choice of layers", made.layers, ("all",))
        check_choice("pipeline", made.constants, PIPELINES)
        check_choice("backend", made.backend, BACKENDS)
        check_choice("scope", "layer" if made.scope is None else made.scope, (*SCOPES, "speed"))
        check_choice("width of weights", "int8" if made.weights is None else made.weights, ("int8", "int4"))
        check_choice(
            "width of activations", "int8" if made.activations is None else made.activations, ("int8", "int4", "float")
        )
        Pattern.named(made.pattern)
        if not isinstance(made.reconstruct, bool | np.bool_):
            raise WorkbenchError(f"reconstruct is True or False, not {made.reconstruct!r}.")
        try:
            json.dumps(made.options)  # they go to the page, and into measurements
        except (TypeError, ValueError) as error:
            raise WorkbenchError(f"Options must be plain Python values. {error}.") from error
        numbers = {
            "reconstruct": bool(made.reconstruct),
            "sparsity": check_sparsity(made.sparsity),
            "threads": check_count("threads", made.threads, MOST_THREADS),
        }
        return dataclasses.replace(made, **numbers)  # type: ignore[arg-type]

    @property
    def own_passes(self) -> list[str]:
        return [name for name in self.passes if BY_NAME[name].own]

    def calls(self, calibrated: bool) -> list[Call]:
        """The same list is run, and is written out as code."""
        calls = [Call("optimize", self._asking_for(self.passes, list(available())) | self._given("constants"))]
        if self.sparsity or Pattern.named(self.pattern).among:
            if self.reconstruct and not calibrated:
                raise WorkbenchError("Reconstruction needs samples. Give calibration=.")
            share = {} if Pattern.named(self.pattern).among else {"sparsity": self.sparsity}
            refitting = {"calibration": CALIBRATION, **self._passes_for(REFITTING)} if self.reconstruct else {}
            calls.append(Call("prune", share | self._given("pattern", "scope", "layers") | refitting))
        if self.weights:
            samples = {"calibration": CALIBRATION} if calibrated else {}
            calls.append(
                Call(
                    "quantize", self._given("weights", "activations", "layers") | samples | self._passes_for(QUANTISING)
                )
            )
        return calls

    @property
    def compiling(self) -> dict[str, Any]:
        """What to tell `compile` of the passes, for the model that the calls make."""
        return self._passes_for(COMPILING)

    def label(self) -> str:
        """What sets it apart from the defaults."""
        usual = list(available())
        words = [f"+{name}" for name in self.passes if name not in usual]
        missing = [f"-{name}" for name in usual if name not in self.passes]
        if len(missing) == len(usual):
            missing = ["no default passes" if words else "no passes"]
        elif len(missing) > len(usual) / 2:
            missing = ["only " + " and ".join(name for name in self.passes if name in usual)]
        words += missing
        words += ["reordered"] * ([n for n in self.passes if n in usual] != [n for n in usual if n in self.passes])
        words += [
            f"{key}={value}" for name, own in self.options.items() if name in self.passes for key, value in own.items()
        ]
        if self.sparsity or Pattern.named(self.pattern).among:
            words += [f"{100 * self.sparsity:g}% zeros"] * (not Pattern.named(self.pattern).among)
            words += [*self._given("pattern", "scope").values(), *["reconstructed"] * self.reconstruct]
        if self.weights:
            words += [self.weights, *(f"{each} activations" for each in self._given("activations").values())]
        words += ["all layers"] * bool(self.layers)
        words += [*self._given("constants", "backend").values(), *[f"{self.threads} threads"] * (self.threads > 1)]
        for name, own in self.schedules.items():
            tiled = {"kernel": None, "layout": None} if "tile" in own else {}
            words.append(f"{name} with {str(Schedule(**own | tiled)) or 'no bands'}")
        return ", ".join(words) or "default"

    def _passes_for(self, purpose: Purpose) -> dict[str, Any]:
        """The arguments that hold a later call to the toggles, so that it does not run a pass that is off.

        `optimize` has done with a user's passes, and with those that the call leaves out or refuses.
        """
        required = {each.name for each in purpose.required}
        usual = [name for name in purpose.default if name not in required]
        spent = {*required, *self.own_passes, *purpose.refused, *(available().keys() - usual)}
        return self._asking_for([name for name in self.passes if name not in spent], usual)

    def _asking_for(self, on: list[str], usual: list[str]) -> dict[str, Any]:
        """The shortest arguments that run the passes `on`, in a call that runs the `usual` ones without any."""
        off, options = [x for x in usual if x not in on], {x: own for x, own in self.options.items() if x in on}
        in_order = on == [name for name in usual if name in on]
        names = {"passes": on} if not in_order or len(on) < len(off) else {"disable": off} if off else {}
        return {**names, **({"options": options} if options else {})}

    def _given(self, *names: str) -> dict[str, Any]:
        return {name: value for name in names if (value := getattr(self, name)) != getattr(Configuration(), name)}


def as_schedules(fields: Mapping[str, Mapping[str, Any]]) -> dict[str, Schedule]:
    return {name: Schedule(**own) for name, own in fields.items()}


def _checked_schedules(given: Any) -> dict[str, dict[str, Any]]:
    """Each is a Schedule, or its fields."""
    try:
        schedules = {name: x if isinstance(x, Schedule) else Schedule(**x) for name, x in (given or {}).items()}
    except (AttributeError, TypeError) as error:
        raise WorkbenchError(
            "schedules is a dict by kernel, such as {'conv': wb.kernels.Schedule(tile=(6, 64))}."
        ) from error
    return {str(name): fields for name, each in schedules.items() if (fields := each._given())}
