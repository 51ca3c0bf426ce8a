"""The figures and the notebooks at full size, which is too slow for the tests. With no table, nothing is saved."""

import subprocess
import sys
import time

from benchmarks._results import Results
from tests.helpers import ROOT
from workbench.measure._launch import scratch_folder
from workbench.publish._figures import FIGURES


def timed(results, what, *arguments):
    start = time.perf_counter()
    status = subprocess.run([sys.executable, "-m", *arguments], cwd=ROOT).returncode
    results.notes.append(f"`{what}` took {(time.perf_counter() - start) / 60:.1f} minutes.")
    results.check(not status, f"`{what}` succeeds")


def figures(labels, within):
    results, pictures = Results("figures"), ("--pictures", labels.absolute())
    with scratch_folder(within) as folder:
        drawn = folder.absolute() / "figures"
        timed(results, "workbench figures --full", "workbench", "figures", "--full", "-o", drawn, *pictures)
        for name in FIGURES:  # with --full, the command itself forgives a figure that it leaves out
            results.check((drawn / f"{name}.svg").exists(), f"the figure `{name}` is drawn")
    yield results


def notebooks(model):
    timed(
        results := Results("notebooks"), "python -m tests.notebooks --hub", "tests.notebooks", "--hub", model.absolute()
    )
    yield results
