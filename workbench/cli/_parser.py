"""The commands and their flags."""

from __future__ import annotations

import argparse
import contextlib
import json
import re
from pathlib import Path
from typing import Any

import workbench as wb
from workbench.backends.cpu._target import NAMED
from workbench.cli import _commands
from workbench.compress.search._search import WAYS
from workbench.publish._figures import FIGURES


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
    pictures.add_argument("--split", help="only this split: a folder, or a value of the CSV's column 'split'")
    pictures.add_argument("--shape", type=_shape, action="append", default=[], metavar="NAME=1x3x224x224")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="workbench", description="A workbench for ML-compiler research.")
    commands = parser.add_subparsers(dest="command", required=True)
    names: dict[str, Any] = {"type": _names, "action": "extend", "metavar": "A,B"}
    models = f"an ONNX file, or one of: {', '.join(wb.zoo.models())}"

    def command(name: str, run: Any, summary: str, writes_model: bool) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        sub.set_defaults(run=run)
        sub.add_argument("model", help=models)
        sub.add_argument("--json", action="store_true", help="print the report as JSON")
        if writes_model:
            sub.add_argument("-o", "--output", required=True, help="the ONNX file to write")
            sub.add_argument("--side-file", action="store_true", help="put the weights in OUTPUT.data")
            sub.add_argument("--sparse-weights", action="store_true", help="store mostly zero weights compressed")
        return sub

    def add_pass_options(sub: argparse.ArgumentParser, purpose: str) -> None:
        group, known = sub.add_argument_group(f"the passes {purpose}"), ", ".join(wb.passes.available(optional=True))
        group.add_argument("--passes", **names, help=f"only these and any that are required, of: {known}")
        group.add_argument("--disable", **names, help="leave these out")
        group.add_argument("--option", type=_option, action="append", default=[], metavar="PASS.NAME=VALUE")

    summary = "open JupyterLab on the notebooks; other options go to JupyterLab"
    lab = commands.add_parser("lab", help=summary, description=summary, allow_abbrev=False)
    lab.add_argument("--dir", type=Path, help="copy the notebooks and the docs to this folder, and work there")

    optimize = command("optimize", _commands.optimize, "run graph passes", writes_model=True)
    add_pass_options(optimize, "to run")
    optimize.add_argument("--layout", help="channels_last lowers to channels-last operators")
    inputs = optimize.add_mutually_exclusive_group()
    inputs.add_argument("--channels-last-inputs", action="store_true", help="make the image inputs N, H, W, C")
    inputs.add_argument("--channels-last-input", action="append", metavar="NAME", help="the same for this input")
    optimize.add_argument("--constants", default="lazy", help="lazy (the default), deferred or eager")
    optimize.add_argument("--stickify", action="store_true", help="lower to the NNPA accelerator's storage format")

    prune = command(
        "prune", _commands.prune, "set weights to zero, by magnitude or by reconstruction", writes_model=True
    )
    prune.add_argument("--sparsity", type=float, help="the share of zeros, from 0 to 1")
    prune.add_argument("--speedup", type=float, help="in place of that, how much faster it is to run here, as 1.3")
    prune.add_argument(
        "--pattern", default="unstructured", help="unstructured, 2x1, 4x1, 1x4 or int8, N:M such as 2:4, or channels"
    )
    prune.add_argument("--scope", help="layer, size, global or speed")
    _add_picture_options(prune, "to refit each layer on")
    prune.add_argument("--layers", **names, help="node names, or pointwise, depthwise, convolution, matmul, all")
    prune.add_argument(
        "--rescale-rows", action=argparse.BooleanOptionalAction, help="rank each weight within its output channel"
    )
    add_pass_options(prune, "to run first; by default none without --calibration")

    quantize = command(
        "quantize", _commands.quantize, "quantise convolutions and matrix products to int8 or int4", writes_model=True
    )
    quantize.add_argument("--weights", default="int8", help="int8 (the default) or int4")
    quantize.add_argument("--activations", help="int8, int4 or float; by default int8, or float with int4 weights")
    quantize.add_argument("--scales", help="of the weights: tensor, channel (int8's default) or group (int4's)")
    quantize.add_argument("--group-size", type=int, help="the inputs that share a scale: 128, or 32 for int4")
    quantize.add_argument(
        "--dynamic", action=argparse.BooleanOptionalAction, help="scale all activations at run time, or none"
    )
    quantize.add_argument("--no-smooth", dest="smooth", action="store_false", help="leave loud channels as they are")
    quantize.add_argument(
        "--layers", **names, help="node names, or matmul, pointwise, depthwise, convolution, attention, all"
    )
    quantize.add_argument("--timed", action="store_true", help="leave convolutions that are faster in floats here")
    _add_picture_options(quantize, "to choose scales and rounding on")
    add_pass_options(quantize, "to run first")

    accelerate = command(
        "accelerate", _commands.accelerate, "find the fastest form of a model within a budget", writes_model=True
    )
    accelerate.add_argument("--agreement", type=float, help="the least share of the original's top answers, as 0.95")
    accelerate.add_argument("--accuracy-loss", type=float, help="the most top-1 accuracy to lose, as 0.02 for 2 points")
    accelerate.add_argument("--minutes", type=float, default=10, help="Ctrl-C ends it sooner, with the best so far")
    accelerate.add_argument("--threads", type=int, default=1, help="that the result is to run on")
    accelerate.add_argument("--ways", **names, help=f"of: {', '.join(WAYS)}")
    accelerate.add_argument("--compare", help="top, cosine or equal; by default the graph tells")
    accelerate.add_argument("--validation", metavar="PICTURES", help="to judge on; by default some are held out")
    _add_picture_options(accelerate, "to learn from; they need no labels")

    summary = "write a library for C: an object file, a header, the weights and an example"
    compile = commands.add_parser("compile", help=summary, description=summary, allow_abbrev=False)
    compile.set_defaults(run=_commands.compile)
    compile.add_argument("model", help=models)
    compile.add_argument("-o", "--output", dest="folder", required=True, metavar="FOLDER", help="where to write")
    compile.add_argument(
        "--target", choices=NAMED, metavar="NAME", help=f"by default this machine; or {', '.join(NAMED)}"
    )
    compile.add_argument("--name", default="model", help="of the files, and the start of each symbol")
    compile.add_argument("--shape", type=_shape, action="append", default=[], metavar="NAME=1x3x224x224")
    compile.add_argument("--threads", type=int, default=1, help="the most that a program can bring")
    add_pass_options(compile, "to compile with")

    diff = command(
        "diff", _commands.diff, "compare two models' nodes and results; fail if the results differ", writes_model=False
    )
    diff.add_argument("other", help="the second model")
    diff.add_argument("--shape", type=_shape, action="append", default=[], metavar="NAME=1x3x224x224")

    bench = command("bench", _commands.bench, "time a model beside ONNX Runtime and OpenVINO", writes_model=False)
    bench.add_argument("--shape", type=_shape, action="append", default=[], metavar="NAME=1x3x224x224")
    bench.add_argument("--threads", type=int, default=1)
    bench.add_argument("--seconds", type=float, default=3.0, help="how long to time for")
    engines = "workbench, channels_first, channels_last, onnxruntime, openvino, numpy, scipy"
    bench.add_argument("--engines", **names, help=f"of: {engines}")
    bench.add_argument("--isa", help="cap our instruction set: avx512, avx2, dotprod or baseline")
    bench.add_argument("-o", "--output", help="save the measurement as JSON")
    add_pass_options(bench, "to compile with")

    def publishing(name: str, run: Any, summary: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        sub.set_defaults(run=run)
        sub.add_argument("-o", "--output", dest="folder", required=True, metavar="FOLDER", help="where to write")
        return sub

    figures = publishing("figures", _commands.figures, "measure and draw every figure, as SVG and PNG beside its data")
    figures.add_argument("model", nargs="?", help="your own, in place of the bundled ones")
    figures.add_argument("--full", action="store_true", help="use the large models; MODEL replaces only MobileNetV2")
    figures.add_argument("--redraw", action="store_true", help="draw from the data in FOLDER, and measure nothing")
    figures.add_argument("--only", **names, help=f"of: {', '.join(FIGURES)}")
    _add_picture_options(figures, "with labels, for the figures of accuracy", "--pictures")

    post = publishing("post", _commands.post, "write the blog post, as Markdown and as one HTML page")
    post.add_argument("--figures", metavar="FOLDER", help="take the numbers from this run of `workbench figures`")
    post.add_argument("--url", help="the address of the project's repository, for the post to link to")
    return parser
