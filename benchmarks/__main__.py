"""The speed and memory targets. A benchmark, not a test: run it on a quiet machine, as `python start.py bench`."""

import argparse
import hashlib
import os
import sys
import traceback
from pathlib import Path

from benchmarks import (
    accelerating,
    arm,
    compiling,
    conformance,
    cuda,
    decoders,
    defaults,
    distilling,
    encoders,
    explorer,
    exports,
    folding,
    integers,
    layouts,
    library,
    networks,
    pruning,
    publishing,
    quantisation,
    sparse,
    speed,
)
from benchmarks._results import FOLDER, PAGES, Results, write_pages
from tests.helpers import shared_data

FASHION = Path("/usr/share/datasets/fashion-mnist")  # where Debian's dataset-fashion-mnist puts it
MOBILENET_SHA256 = "f99c6550160abf5336afa5c2b3e93a8883926a15fc480f736374d65af047e079"  # the page's model
MINUTES = 20
ON_MOBILENET = (
    "speed",
    "networks",
    "integers",
    "layouts",
    "sparse",
    "pruning",
    "quantisation",
    "defaults",
    "explorer",
    "compiling",
    "library",
    "arm",
    "accelerating",
    "distilling",
    "figures",
    "notebooks",
)
OTHERS = ("encoders", "decoders", "cuda", "folding", "mistral", "exports", "conformance")


def build_parser():
    parser = argparse.ArgumentParser(
        "python start.py bench", description=__doc__, epilog="Other options go to `workbench bench`, in `speed`."
    )
    everything = [*ON_MOBILENET, *OTHERS]
    parser.add_argument("--only", nargs="+", choices=everything, default=everything, help="these parts, in this order")
    parser.add_argument("--write", action="store_true", help="only rewrite the pages from the saved results")
    parser.add_argument("--match", default="", help="only the models or cases so named")
    parser.add_argument("--model", type=Path, help="by default $WORKBENCH_TEST_DATA/imagenet/mobilenetv2.onnx")
    parser.add_argument("--fashion", type=Path, default=FASHION, help="the folder with Fashion-MNIST's .gz files")
    parser.add_argument("--folder", type=Path, help="where up to 10 GB of temporary files go")
    parser.add_argument("--minutes", type=float, default=MINUTES, help="for accelerating each model")
    parser.add_argument("--random-weights", action="store_true", help="for cuda, where the hub cannot be reached")
    parser.add_argument("--peers", action="store_true", help="also fold with every pipeline and installed optimiser")
    return parser


def conforming(pattern):
    """It writes a page of its own, so it has no table."""
    results = Results("conformance")
    results.check(not conformance.main(pattern), "none of ONNX's test cases is wrong or crashes")
    yield results


def parts(arguments, options):
    """Each yields its `Results` as they are complete."""
    model = arguments.model
    return {
        "speed": lambda: speed.main(model, options),
        "networks": lambda: networks.main(model.with_name("labels.csv")),
        "integers": lambda: integers.main(model.parent, arguments.match),
        "accelerating": lambda: accelerating.main(model.parent, arguments.match, arguments.minutes),
        "distilling": lambda: distilling.main(model.parent),
        "layouts": lambda: layouts.main(model),
        "sparse": lambda: sparse.main(model),
        "pruning": lambda: pruning.main(model, arguments.fashion),
        "quantisation": lambda: quantisation.main(model.with_name("labels.csv"), arguments.folder),
        "defaults": lambda: defaults.main(model),
        "encoders": lambda: encoders.main(arguments.folder),
        "decoders": lambda: decoders.main(arguments.folder),
        "cuda": lambda: cuda.main(model, arguments.folder, arguments.random_weights),
        "explorer": lambda: explorer.main(model),
        "compiling": lambda: compiling.main(model, arguments.folder),
        "library": lambda: library.main(model),
        "arm": lambda: arm.main(model),
        "folding": lambda: folding.main(arguments.folder, arguments.peers),
        "mistral": folding.mistral,
        "exports": lambda: exports.main(arguments.match, arguments.folder),
        "conformance": lambda: conforming(arguments.match),
        "figures": lambda: publishing.figures(model.with_name("labels.csv"), arguments.folder),
        "notebooks": lambda: publishing.notebooks(model),
    }


def why_unsaved(name, arguments, options):
    """The option that makes these results differ from the ones that the page describes, if any does."""
    part = name.partition("-")[0]
    if part in (*ON_MOBILENET, "cuda") and not is_the_mobilenet(arguments.model):
        return "another --model"
    if arguments.match and part in ("integers", "exports"):  # each model of `accelerating` has results of its own
        return "--match"
    if part == "accelerating" and arguments.minutes != MINUTES:
        return "other --minutes"
    if part == "cuda" and arguments.random_weights:  # the times on a GPU are `gpu`, and name their model
        return "--random-weights"
    return " ".join(options) if part == "speed" else None


def is_the_mobilenet(path):
    return bool(path) and path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest() == MOBILENET_SHA256


def run(part, arguments, options):
    """Gives whether all its targets were met and all its checks passed."""
    faults = 0
    for results in part():
        print(f"\n## {results.name}\n\n{results}\n", flush=True)
        faults += results.faults
        if reason := why_unsaved(results.name, arguments, options):
            print(f"This is not saved, since it was run with {reason}.", flush=True)
        elif results.tables:
            results.save(FOLDER)
            write_pages(FOLDER, PAGES)
    return not faults


def main(words=None):
    arguments, options = (parser := build_parser()).parse_known_args(words)
    if arguments.write:
        write_pages(FOLDER, PAGES)
        return 0
    os.environ.setdefault("TRITON_INTERPRET", "0" if os.path.exists("/dev/nvidiactl") else "1")  # before its import
    arguments.model = arguments.model or ((shared := shared_data("imagenet")) and shared / "mobilenetv2.onnx")
    if not arguments.model and set(arguments.only) & set(ON_MOBILENET):
        parser.error("give a MobileNetV2 with --model, set WORKBENCH_TEST_DATA, or use --only=folding")
    failed = []
    for name in arguments.only:
        try:
            if not run(parts(arguments, options)[name], arguments, options):
                failed.append(name)
        except Exception:  # hours of other parts may follow
            traceback.print_exc()
            failed.append(name)
    if failed:
        print(f"A target was missed, a check failed or an error was raised in: {', '.join(failed)}.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
