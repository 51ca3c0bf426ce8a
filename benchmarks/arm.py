"""ARM from an x86 machine: estimates for the inner loops, and in QEMU ONNX's test cases and the README's example.

It needs Debian, whose packages give an ARM Python. Nothing is installed: they are unpacked into a temporary folder.
"""

import os
import re
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np

import workbench as wb
from benchmarks._results import Results
from benchmarks.estimates import add_estimates
from benchmarks.library import forms
from tests import emulation
from tests.conformance import Trial, cases
from tests.helpers import ROOT
from workbench._progress import progress
from workbench.backends.cpu._target import NAMED
from workbench.runtime.export._contents import check_exportable

_PARTS = {"cortex-a53": "0xd03", "neoverse-n1": "0xd0c"}
# After the example, in the same process.
_CHECKS = """
import platform, sys
from tests.helpers import assert_same, reference

assert (platform.machine(), wb.kernels.target().isa, wb.kernels.target().cpu) == ("aarch64", *sys.argv[1:])
feeds = next(iter(wb.zoo.dataset("fashion-mnist")))
assert fn.fallback_nodes == []
assert_same(outputs, reference(pruned, feeds), 1e-4)
assert all(kernel.ms > 0 for kernel in fn.kernels.measure(feeds))

quantised = wb.quantize(model, calibration=wb.zoo.dataset("fashion-mnist")[:8]).model
fn = wb.compile(quantised, threads=2)
assert any("sdot" in kernel.kind for kernel in fn.kernels) == (sys.argv[1] == "dotprod")
assert_same(fn.run(feeds), reference(quantised, feeds), 0.05)
"""


def arm_python(folder):
    """Gives the root of its files, and itself. The workbench's requirements go to `site` in that root."""
    for each in ("state/lists/partial", "cache/archives/partial"):
        (folder / each).mkdir(parents=True)
    (folder / "status").touch()
    settings = {"APT::Architecture": "arm64", "APT::Architectures": "arm64", "Dir::Cache": folder / "cache"}
    settings |= {"Dir::State": folder / "state", "Dir::State::status": folder / "status"}
    apt = ["apt-get", "-qq", *(f"-o={name}={value}" for name, value in settings.items())]
    subprocess.run([*apt, "update"], check=True)
    wanted = "--download-only", "--no-install-recommends", "python3", "libstdc++6"
    subprocess.run([*apt, "install", "-y", *wanted], check=True)
    for package in folder.glob("cache/archives/*.deb"):
        subprocess.run(["dpkg", "-x", package, root := folder / "root"], check=True)

    python = (root / "usr/bin/python3").resolve()
    system = "--python-platform", "aarch64-manylinux_2_35", "--python-version", python.name.removeprefix("python")
    uv = [sys.executable, "-m", "uv", "pip", "install", "-q", "--only-binary=:all:", "--python", sys.executable]
    subprocess.run([*uv, *system, "--target", root / "site", "-r", ROOT / "pyproject.toml"], check=True)
    return root, python


def describe_core(root, core):
    """QEMU would show the host's /proc/cpuinfo, at which ONNX Runtime crashes."""
    fields = {"Features": "fp asimd", "CPU implementer": "0x41", "CPU architecture": 8, "CPU variant": "0x0"}
    fields |= {"CPU part": _PARTS[core], "CPU revision": 0}
    lines = "".join(f"{name}\t: {value}\n" for name, value in fields.items())
    (root / "proc").mkdir(exist_ok=True)
    (root / "proc/cpuinfo").write_text("".join(f"processor\t: {at}\n{lines}\n" for at in range(os.cpu_count())))


def node_cases(core):
    """Those of ONNX's that we compile with no fallback node, exported and emulated. Gives the right and the wrong."""
    found = {True: [], False: []}
    with emulation.taking_arm_targets(), warnings.catch_warnings(action="ignore"):
        for name, case in progress(core, cases().items()):
            trial = Trial(case)
            try:
                shapes = {key: x.shape for key, x in trial.feeds.items() if isinstance(x, np.ndarray)}
                function = wb.compile(wb.load(trial.proto), shapes, isa=NAMED[core])
                check_exportable(function._code)
            except wb.WorkbenchError:
                continue
            found[trial.is_right(function.run(trial.feeds))].append(name)
    return found[True], found[False]


def main(path):
    add_estimates(results := Results("arm"), forms(path)[0])
    example, rows = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)[1], {}
    for core in emulation.NAMES:
        right, wrong = node_cases(core)
        results.check(right and not wrong, f"{core}: ONNX's test cases run, and none is wrong (wrong: {wrong})")
        rows[core] = {"Core": f"`{core}`", "ONNX's test cases that are right": len(right), "Wrong": len(wrong)}
    with tempfile.TemporaryDirectory() as folder:
        root, python = arm_python(Path(folder))
        own = {"PYTHONPATH": f"{root / 'site'}:{ROOT}", "WORKBENCH_CACHE": f"{folder}/kernels"}
        for core, isa in zip(emulation.NAMES, ("baseline", "dotprod"), strict=True):
            describe_core(root, core)
            command = ["qemu-aarch64", "-cpu", core, "-L", root, python, "-c", example + _CHECKS, isa, core]
            failed = subprocess.run(command, cwd=folder, env=os.environ | own).returncode
            results.check(not failed, f"{core}: the README's example is right")
            results.add("Results in QEMU", rows[core] | {"The README's example": "Fails" if failed else "Right"})
    yield results
