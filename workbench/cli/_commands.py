"""What each command does with its arguments."""

from __future__ import annotations

import argparse
import dataclasses
import json
import sys
from typing import Any

import workbench as wb
from workbench._display import printable
from workbench._files import as_path
from workbench.compress._augment import is_pictures
from workbench.graph._model import Result
from workbench.publish._figures import measure_figures, redraw_figures
from workbench.publish._post import write_post
from workbench.publish._subjects import Subjects
from workbench.zoo._models import is_named


def optimize(arguments: argparse.Namespace) -> None:
    options = {name: getattr(arguments, name) for name in ("layout", "constants", "stickify")}
    options["channels_last_inputs"] = arguments.channels_last_input or arguments.channels_last_inputs
    _finish(wb.optimize(wb.load(arguments.model), **options, **_passes(arguments)), arguments)


def prune(arguments: argparse.Namespace) -> None:
    model = wb.load(arguments.model)
    names = ("speedup", "pattern", "scope", "layers", "rescale_rows")
    options = {name: getattr(arguments, name) for name in names} | _passes(arguments)
    _finish(wb.prune(model, arguments.sparsity, calibration=_pictures(model, arguments), **options), arguments)


def quantize(arguments: argparse.Namespace) -> None:
    model = wb.load(arguments.model)
    names = ("weights", "activations", "scales", "group_size", "dynamic", "smooth", "timed", "layers")
    options = {name: getattr(arguments, name) for name in names} | _passes(arguments)
    _finish(wb.quantize(model, calibration=_pictures(model, arguments), **options), arguments)


def accelerate(arguments: argparse.Namespace) -> None:
    model = wb.load(arguments.model)
    if (calibration := _pictures(model, arguments)) is None:
        raise wb.WorkbenchError("accelerate needs --calibration, a folder of pictures.")
    others = argparse.Namespace(**vars(arguments) | {"calibration": arguments.validation, "split": None})
    validation = _pictures(model, others, "--validation") if arguments.validation else None
    names = ("agreement", "accuracy_loss", "minutes", "threads", "ways", "compare")
    options = {name: value for name in names if (value := getattr(arguments, name)) is not None}
    _finish(wb.accelerate(model, calibration, validation, **options), arguments)


def _passes(arguments: argparse.Namespace) -> dict[str, Any]:
    options: dict[str, dict[str, Any]] = {}
    for name, key, value in arguments.option:
        options.setdefault(name, {})[key] = value
    return {"passes": arguments.passes, "disable": arguments.disable, "options": options}


def _pictures(model: wb.Model, arguments: argparse.Namespace, flag: str = "--calibration") -> wb.zoo.Dataset | None:
    """The model tells its input's name, size and layout. Only how pixels are scaled must be stated."""
    given = {name: getattr(arguments, name) for name in ("mean", "std", "resize", "colours", "split")}
    given = {name: value for name, value in given.items() if value is not None}
    if arguments.calibration is None:
        if given:
            raise wb.WorkbenchError(f"--{min(given)} is for the pictures of {flag}.")
        return None
    if not {"mean", "std"} <= given.keys():
        raise wb.WorkbenchError(f"{flag} needs --mean and --std, since a wrong guess would cost accuracy unseen.")
    (name, x), *others = wb.measure.example_feeds(model, dict(arguments.shape)).items()
    if others or not is_pictures(x) or len(x) != 1:
        raise wb.WorkbenchError(
            f"{flag} is for a model that takes one picture at a time, and nothing else. '{name}' is {x.shape}. "
            "For others, give feeds from Python."
        )
    layout, (channels, *size) = ("channels_first", x.shape[1:])
    if channels > 4:
        layout, (*size, channels) = "channels_last", x.shape[1:]
    given.setdefault("colours", "grey" if channels == 1 else "RGB")
    return wb.zoo.pictures(arguments.calibration, input=name, size=size, layout=layout, **given)


def _finish(result: Result[Any], arguments: argparse.Namespace) -> None:
    wb.save(result.model, arguments.output, side_file=arguments.side_file, sparse_weights=arguments.sparse_weights)
    print(json.dumps(result.report, default=_public_fields, indent=1) if arguments.json else result.report)


def _public_fields(record: Any) -> dict[str, Any]:
    properties = [name for name, member in vars(type(record)).items() if isinstance(member, property)]
    names = [*(field.name for field in dataclasses.fields(record)), *properties]
    return {name: getattr(record, name) for name in names if not name.startswith("_")}


def compile(arguments: argparse.Namespace) -> None:
    model, shapes = wb.load(arguments.model), dict(arguments.shape)
    function = wb.compile(model, shapes, threads=arguments.threads, **_passes(arguments))
    for path in function.export(arguments.folder, arguments.target, name=arguments.name):
        print(printable(f"Wrote '{path}'"))


def bench(arguments: argparse.Namespace) -> None:
    options = {name: getattr(arguments, name) for name in ("threads", "engines", "seconds", "isa")} | _passes(arguments)
    record = wb.measure.benchmark(wb.load(arguments.model), dict(arguments.shape), **options)
    print(record.to_json() if arguments.json else record)
    if arguments.output:
        record.save(arguments.output)
    if any(
        row["engine"] in ("workbench", "channels_first", "channels_last") and not row["agrees"]
        for row in record.tables["engines"]
    ):
        raise wb.WorkbenchError("Our outputs differ from the reference, so the timing does not count.")


def diff(arguments: argparse.Namespace) -> None:
    found = wb.diff(wb.load(arguments.model), wb.load(arguments.other), shapes=dict(arguments.shape))
    print(json.dumps(found, default=_public_fields, indent=1) if arguments.json else found)
    if not found.agrees:
        sys.stdout.flush()
        raise wb.WorkbenchError("The results differ." if found.agrees is False else str(found.not_run))


def figures(arguments: argparse.Namespace) -> None:
    def pictures_for(source: str, model: wb.Model) -> wb.zoo.Dataset | None:
        if arguments.calibration and is_named(source):
            return wb.zoo.pictures(arguments.calibration, split=arguments.split, **wb.zoo.preprocessing(source))
        return _pictures(model, arguments, "--pictures")

    folder, own = as_path(arguments.folder), arguments.model or arguments.full
    if arguments.redraw and (own or arguments.calibration):
        raise wb.WorkbenchError("--redraw measures nothing, so it takes no model, --full or --pictures.")
    if not own and (arguments.calibration or arguments.shape):
        raise wb.WorkbenchError("--pictures and --shape are for a model of your own, or for --full.")
    subjects = Subjects(arguments.full, arguments.model, dict(arguments.shape) or None, pictures_for)
    only, made = arguments.only, []
    for name, reason in redraw_figures(folder, only) if arguments.redraw else measure_figures(folder, subjects, only):
        print(printable(f"{name}: left out. {reason}" if reason else f"{name}: written"), flush=True)
        made.append(reason is None)
    # Not every figure suits every model. Otherwise, all that were asked for must be there.
    if not any(made) or not (all(made) or (own and not only)):
        raise wb.WorkbenchError(f"{made.count(False)} of {len(made)} figures could not be made.")


def post(arguments: argparse.Namespace) -> None:
    figures = arguments.figures and as_path(arguments.figures)
    text, page, *images = write_post(as_path(arguments.folder), figures, arguments.url)
    print(f"Wrote '{page}', and '{text}' with {len(images)} pictures beside it.")
