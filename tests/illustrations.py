"""Makes what the notebooks and the README show but do not compute: saved measurements, and pictures."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import workbench as wb
from tests.helpers import ROOT, shared_data
from workbench._files import write_contents
from workbench.plots._style import image_of
from workbench.publish._post import ABOUT

MEASUREMENTS = ROOT / "notebooks" / "measurements"
FULL_SIZE = ("rivals", "decoding", "peak-memory")
IN_THE_README = {"rivals": wb.plots.tradeoff, "peak-memory": wb.plots.peak_memory}


def measure():
    """All that the post reads, in one go, so that they are of one machine."""
    imagenet = shared_data("imagenet") or sys.exit("WORKBENCH_TEST_DATA must name a folder with imagenet/ in it.")
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "workbench", "figures", "-o", folder, "--only"]
        subprocess.run([*command, ",".join(FULL_SIZE), "--full", "--pictures", imagenet / "labels.csv"], check=True)
        subprocess.run([*command, ",".join(name for name in ABOUT if name not in FULL_SIZE)], check=True)
        write_contents({MEASUREMENTS / path.name: path.read_bytes() for path in Path(folder).glob("*.json")})


def photograph_widgets():
    """The browser's tests take the pictures, as they work the controls."""
    command = [sys.executable, "-m", "pytest", "-q", "-m", "photographs", ROOT / "tests" / "widgets"]
    subprocess.run(command, check=True, env=os.environ | {"WORKBENCH_SCREENSHOTS": str(ROOT / "notebooks" / "images")})


def draw_for_the_readme():
    figures = {
        name: draw(wb.measure.Record.load(MEASUREMENTS / f"{name}.json")) for name, draw in IN_THE_README.items()
    }
    write_contents({ROOT / "docs" / "images" / f"{name}.png": image_of(x, "png") for name, x in figures.items()})
