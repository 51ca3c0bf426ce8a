"""What a reader needs to know about the machine. Nothing in it names the machine or its user."""

from __future__ import annotations

import contextlib
import os
import platform
from importlib import metadata
from pathlib import Path
from typing import Any

_PACKAGES = (
    "onnx-workbench",
    "llvmlite",
    "numpy",
    "scipy",
    "onnxruntime",
    "openvino",
    "onnxscript",
    "onnxsim",
    "onnxslim",
)


def describe_machine() -> dict[str, Any]:
    from workbench.backends.cpu._target import host_target

    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {
        "cpu": f"{_brand()} ({host_target().cpu})",
        "cores": os.cpu_count(),
        "system": f"{platform.system()} {platform.machine()}",
        "versions": versions,
    }


def _brand() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
