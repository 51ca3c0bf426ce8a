"""What a reader needs to know about the machine. Nothing in it names the machine or its user."""

from __future__ import annotations

import contextlib
import hashlib
import os
import platform
from collections.abc import Iterable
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
    "nncf",
    "onnxscript",
    "onnxsim",
    "onnxslim",
)
_OTHERS = ("onnx", "onnx-ir", "ml_dtypes", "torch", "triton")
_PACKAGE = Path(__file__).parents[1]


def describe_machine() -> dict[str, Any]:
    from workbench.backends.cpu._target import host_target

    return {
        "cpu": f"{_brand()} ({host_target().cpu})",
        "cores": os.cpu_count(),
        "system": f"{platform.system()} {platform.machine()}",
        "versions": {"python": platform.python_version(), **_versions(_PACKAGES)},
    }


def machine_state() -> str:
    """All that a measurement depends on beside its subject: the processor, the packages, and our own source.

    That is both as it was imported and as it is now, which is how a worker process finds it.
    """
    from workbench.backends.cpu._target import host_target

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
    features = host_target().features
    return repr((describe_machine(), features, cores, _versions(_OTHERS), _IMPORTED_SOURCE, _source_digest()))


def _versions(packages: Iterable[str]) -> dict[str, str]:
    versions = {}
    for package in packages:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def _source_digest() -> str:
    digest = hashlib.sha256()
    for path in sorted(_PACKAGE.rglob("*.py")):
        with contextlib.suppress(OSError):  # an editor's lock file, for one
            digest.update(path.read_bytes() + b"\0")
    return digest.hexdigest()


_IMPORTED_SOURCE = _source_digest()


def _brand() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
