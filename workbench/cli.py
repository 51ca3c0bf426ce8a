"""The `workbench` command."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import gc
import io
import json
import os
import re
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import workbench as wb
from workbench._display import printable
from workbench._files import as_path, check_destination
from workbench._lab import open_lab
from workbench.compress._augment import is_pictures
from workbench.graph._model import Result
from workbench.publish._figures import FIGURES, measure_figures, redraw_figures
from workbench.publish._post import write_post
from workbench.publish._subjects import Subjects
from workbench.zoo._models import is_named

__all__: list[str] = []


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model's names need not fit the terminal's encoding
    if argv is None:  # the process is ours
        gc.freeze()  # so that the collector does not go through the imported modules again and again
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a `kill` leaves no partial file either
    parser = _parser()
    arguments, others = parser.parse_known_args(argv)
    if others and arguments.command != "lab":
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    try:
        if getattr(arguments, "output", None):
            check_destination(as_path(arguments.output))  # before the work, not after it
        if arguments.command == "lab":
            open_lab(arguments.dir, others)
        else:
            arguments.run(arguments)
        sys.stdout.flush()
    except wb.WorkbenchError as error:
        print("\n".join(map(printable, f"workbench: error: {error}".splitlines())), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("workbench: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:  # piped into `head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0


def _optimize(arguments: argparse.Namespace) -> None:
    options = {name: getattr(arguments, name) for name in ("passes", "disable", "layout", "constants", "stickify")}
    options["channels_last_inputs"] = arguments.channels_last_input or arguments.channels_last_inputs
    options["options"] = {}
    for name, key, value in arguments.option:
        options["options"].setdefault(name, {})[key] = value
    _finish(wb.optimize(wb.load(arguments.model), **options), arguments)


def _prune(arguments: argparse.Namespace) -> None:
    model = wb.load(arguments.model)
    options = {name: getattr(arguments, name) for name in ("pattern", "scope", "layers", "rescale_rows")}
    _finish(wb.prune(model, arguments.sparsity, calibration=_pictures(model, arguments), **options), arguments)


def _quantize(arguments: argparse.Namespace) -> None:
    model = wb.load(arguments.model)
    names = ("weights", "activations", "scales", "group_size", "dynamic", "smooth", "layers")
    options = {name: getattr(arguments, name) for name in names}
    _finish(wb.quantize(model, calibration=_pictures(model, arguments), **options), arguments)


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


def _bench(arguments: argparse.Namespace) -> None:
    options = {name: getattr(arguments, name) for name in ("threads", "engines", "seconds", "isa")}
    record = wb.measure.benchmark(wb.load(arguments.model), dict(arguments.shape), **options)
    print(record.to_json() if arguments.json else record)
    if arguments.output:
        record.save(arguments.output)
    if any(
        row["engine"] in ("workbench", "channels_first", "channels_last") and not row["agrees"]
        for row in record.tables["engines"]
    ):
        raise wb.WorkbenchError("Our outputs differ from the reference, so the timing does not count.")


def _diff(arguments: argparse.Namespace) -> None:
    found = wb.diff(wb.load(arguments.model), wb.load(arguments.other), shapes=dict(arguments.shape))
    print(json.dumps(found, default=_public_fields, indent=1) if arguments.json else found)
    if not found.agrees:
        sys.stdout.flush()
        raise wb.WorkbenchError(found.not_run or "The results differ.")


def _figures(arguments: argparse.Namespace) -> None:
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


def _post(arguments: argparse.Namespace) -> None:
    text, page, *images = write_post(as_path(arguments.folder), arguments.figures and as_path(arguments.figures))
    print(f"Wrote '{page}', and '{text}' with {len(images)} pictures beside it.")


def _option(text: str) -> tuple[str, str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        if match := re.fullmatch(r"([\w-]+)\.(\w+)=(.+)", text):
            return match[1], match[2], json.loads(match[3])
    raise argparse.ArgumentTypeError(f"{text!r} is not like legalise-tiles.limit=8")


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _shape(text: str) -> tuple[str, tuple[int, ...]]:
    match = re.fullmatch(r"(.+)=\s*[(\[]?\s*(\d+(?:\s*[x,]\s*\d+)*)\s*[)\]]?", text)
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not like image=1x3x224x224")
    return match[1], tuple(int(size) for size in re.findall(r"\d+", match[2]))


def _add_picture_options(command: argparse.ArgumentParser, purpose: str, flag: str = "--calibration") -> None:
    pictures = command.add_argument_group(flag.lstrip("-"))
    pictures.add_argument(flag, dest="calibration", metavar="PICTURES", help=f"a folder or a CSV, {purpose}")
    for name in ("mean", "std"):
        pictures.add_argument(f"--{name}", type=float, nargs="+", help="of values from 0 to 1: one, or one a channel")
    pictures.add_argument("--resize", type=int, help="the short side, before the centre is cropped")
    pictures.add_argument("--colours", help="RGB, BGR or grey")
    pictures.add_argument("--split", help="only the CSV's rows with this in their column 'split'")
    pictures.add_argument("--shape", type=_shape, action="append", default=[], metavar="NAME=1x3x224x224")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="workbench", description="A workbench for ML-compiler research.")
    commands = parser.add_subparsers(dest="command", required=True)
    names: dict[str, Any] = {"type": _names, "action": "extend", "metavar": "A,B"}

    def command(name: str, run: Any, summary: str, writes_model: bool) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        sub.set_defaults(run=run)
        sub.add_argument("model", help=f"an ONNX file, or one of: {', '.join(wb.zoo.models())}")
        sub.add_argument("--json", action="store_true", help="print the report as JSON")
        if writes_model:
            sub.add_argument("-o", "--output", required=True, help="the ONNX file to write")
            sub.add_argument("--side-file", action="store_true", help="put the weights in OUTPUT.data")
            sub.add_argument("--sparse-weights", action="store_true", help="store mostly zero weights compressed")
        return sub

    summary = "open JupyterLab on the notebooks; other options go to JupyterLab"
    lab = commands.add_parser("lab", help=summary, description=summary, allow_abbrev=False)
    lab.add_argument("--dir", type=Path, help="copy the notebooks to this folder, and work there")

    optimize = command("optimize", _optimize, "run graph passes", writes_model=True)
    passes = ", ".join(wb.passes.available(optional=True))
    optimize.add_argument("--passes", **names, help=f"run only these, of: {passes}")
    optimize.add_argument("--disable", **names, help="leave these out")
    optimize.add_argument("--option", type=_option, action="append", default=[], metavar="PASS.NAME=VALUE")
    optimize.add_argument("--layout", help="channels_last lowers to channels-last operators")
    inputs = optimize.add_mutually_exclusive_group()
    inputs.add_argument("--channels-last-inputs", action="store_true", help="make the image inputs N, H, W, C")
    inputs.add_argument("--channels-last-input", action="append", metavar="NAME", help="the same for this input")
    optimize.add_argument("--constants", default="lazy", help="lazy (the default), deferred or eager")
    optimize.add_argument("--stickify", action="store_true", help="lower to the NNPA accelerator's storage format")

    prune = command("prune", _prune, "set weights to zero, by magnitude or by reconstruction", writes_model=True)
    prune.add_argument("--sparsity", type=float, help="the share of zeros, from 0 to 1")
    prune.add_argument("--pattern", default="unstructured", help="unstructured, 2x1, 4x1, or N:M such as 2:4")
    prune.add_argument("--scope", help="layer, size, global or speed")
    _add_picture_options(prune, "to refit each layer on")
    prune.add_argument("--layers", **names, help="node names, or pointwise, depthwise, convolution, matmul, all")
    prune.add_argument(
        "--rescale-rows", action=argparse.BooleanOptionalAction, help="rank each weight within its output channel"
    )

    quantize = command("quantize", _quantize, "quantise matrix products to int8 or int4", writes_model=True)
    quantize.add_argument("--weights", default="int8", help="int8 (the default) or int4")
    quantize.add_argument("--activations", default="int8", help="int8 (the default), int4 or float")
    quantize.add_argument("--scales", help="of the weights: tensor, channel (the default) or group")
    quantize.add_argument("--group-size", type=int, help="the inputs that share a scale, by default 128")
    quantize.add_argument(
        "--dynamic", action=argparse.BooleanOptionalAction, help="scale all activations at run time, or none"
    )
    quantize.add_argument("--no-smooth", dest="smooth", action="store_false", help="leave loud channels as they are")
    quantize.add_argument("--layers", **names, help="node names, or matmul, pointwise, attention, all")
    _add_picture_options(quantize, "to choose scales and rounding on")

    diff = command(
        "diff", _diff, "compare two models' nodes and results; fail if the results differ", writes_model=False
    )
    diff.add_argument("other", help="the second model")
    diff.add_argument("--shape", type=_shape, action="append", default=[], metavar="NAME=1x3x224x224")

    bench = command("bench", _bench, "time a model beside ONNX Runtime and OpenVINO", writes_model=False)
    bench.add_argument("--shape", type=_shape, action="append", default=[], metavar="NAME=1x3x224x224")
    bench.add_argument("--threads", type=int, default=1)
    bench.add_argument("--seconds", type=float, default=3.0, help="how long to time for")
    engines = "workbench, channels_first, channels_last, onnxruntime, openvino, numpy, scipy"
    bench.add_argument("--engines", **names, help=f"of: {engines}")
    bench.add_argument("--isa", help="cap our instruction set: avx512, avx2 or baseline")
    bench.add_argument("-o", "--output", help="save the measurement as JSON")

    def publishing(name: str, run: Any, summary: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        sub.set_defaults(run=run)
        sub.add_argument("-o", "--output", dest="folder", required=True, metavar="FOLDER", help="where to write")
        return sub

    figures = publishing("figures", _figures, "measure and draw every figure, as SVG and PNG beside its data")
    figures.add_argument("model", nargs="?", help="your own, in place of the bundled ones")
    figures.add_argument("--full", action="store_true", help="use the large models; MODEL replaces only MobileNetV2")
    figures.add_argument("--redraw", action="store_true", help="draw from the data in FOLDER, and measure nothing")
    figures.add_argument("--only", **names, help=f"of: {', '.join(FIGURES)}")
    _add_picture_options(figures, "with labels, for the figures of accuracy", "--pictures")

    post = publishing("post", _post, "write the blog post, as Markdown and as one HTML page")
    post.add_argument("--figures", metavar="FOLDER", help="take the numbers from this run of `workbench figures`")
    return parser
