"""The speed and memory targets. A benchmark, not a test: run it on a quiet machine, as `python start.py bench`."""

import argparse
import sys
from pathlib import Path

from tests import folding_targets, speed_targets
from tests.helpers import shared_data


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to `workbench bench`.")
    parser.add_argument("--only", choices=["speed", "folding"])
    parser.add_argument("--model", type=Path, help="by default $WORKBENCH_TEST_DATA/imagenet/mobilenetv2.onnx")
    parser.add_argument("--folder", type=Path, help="where folding keeps its 9 GB of temporary files")
    parser.add_argument("--peers", action="store_true", help="also fold with every pipeline and installed optimiser")
    arguments, options = parser.parse_known_args()
    missed = 0
    if arguments.only != "folding":
        if not arguments.model and not shared_data("imagenet"):
            parser.error("give a MobileNetV2 with --model, set WORKBENCH_TEST_DATA, or use --only=folding")
        missed += speed_targets.main(arguments.model or shared_data("imagenet") / "mobilenetv2.onnx", options)
    if arguments.only != "speed":
        missed += folding_targets.main(arguments.folder, arguments.peers)
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
