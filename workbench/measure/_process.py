"""Starting a process, watching its memory, and stopping it before it takes too much."""

from __future__ import annotations

import contextlib
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from workbench._files import StrPath
from workbench._progress import tell
from workbench.measure._jobs import high_water_mark

_INTERVAL = 0.01  # seconds
# A thread waits on the input. On Windows, loading a library can then hang, unless the pipe has another descriptor.
_RUN_SCRIPT = (
    "import json, os, runpy, sys; sys.path[:] = json.loads(sys.argv.pop(1)); "
    "sys.stdin = open(os.dup(0), closefd=False); os.dup2(os.open(os.devnull, os.O_RDONLY), 0); "
    "runpy.run_path(sys.argv.pop(1), run_name='__main__')"
)


def python(script: StrPath, *arguments: StrPath) -> list[StrPath]:
    """The command that runs a script with this process's packages, and none that lie beside it."""
    return [sys.executable, "-P", "-c", _RUN_SCRIPT, json.dumps(list(map(str, sys.path))), script, *arguments]


def start(command: Sequence[StrPath], **options: Any) -> subprocess.Popen[Any]:
    """Its input is a pipe, which closes when this process ends, even by a kill. Our scripts then end too."""
    environment = {"ORT_DISABLE_TELEMETRY": "1", **os.environ}
    if sys.platform == "win32" and command[0] == sys.executable != sys._base_executable:
        # A virtual environment's python.exe only starts the real one, and would be measured and killed in its place.
        command, environment["__PYVENV_LAUNCHER__"] = [sys._base_executable, *command[1:]], sys.executable
    child = subprocess.Popen(command, stdin=subprocess.PIPE, env=environment, **options)
    with contextlib.suppress(OSError):  # if the system runs short of memory, let it choose this one
        Path(f"/proc/{child.pid}/oom_score_adj").write_text("1000")
    return child


def how_it_ended(status: int) -> str:
    if status < 0:
        return f"was ended by signal {-status}" + ", perhaps for want of memory" * (status == -9)
    return f"ended with status {status}"


@dataclass
class Trace:
    start: float  # on the monotonic clock, which processes share
    samples: list[tuple[float, int]] = field(default_factory=list)  # seconds, and resident bytes
    peak: int = 0
    seconds: float = 0
    stopped: bool = False  # at the limit
    status: int = 0


def watch(command: Sequence[StrPath], limit: int, log: Path) -> Trace:
    """Its output goes to `log`. However this call ends, the process has ended too."""
    import psutil

    trace = Trace(time.monotonic())
    with log.open("wb") as output, start(command, stdout=output, stderr=output) as child:
        try:
            with contextlib.suppress(psutil.NoSuchProcess):
                process = psutil.Process(child.pid)
                while child.poll() is None and not trace.stopped:
                    if resident := process.memory_info().rss:
                        trace.samples.append((time.monotonic() - trace.start, resident))
                    trace.peak = max(trace.peak, resident, high_water_mark(child.pid))
                    trace.stopped = trace.peak > limit
                    tell("Measuring memory")
                    time.sleep(0 if trace.stopped else _INTERVAL)
        finally:
            trace.seconds = time.monotonic() - trace.start
            child.kill()
            trace.status = child.wait()
    return trace


def free_memory() -> int:
    """What the system could give now, or less if a container's limit is nearer."""
    import psutil

    return min([psutil.virtual_memory().available, *_room_in_cgroups(Path("/"))])


def _room_in_cgroups(root: Path) -> Iterator[int]:
    """Cached files do not count as used: the kernel drops them when it must."""
    versions = [
        (r"^0::/(.*)", "sys/fs/cgroup", "memory.max", "anon|shmem"),
        (r"^\d+:memory:/(.*)", "sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss|total_shmem"),
    ]
    with contextlib.suppress(OSError):
        membership = (root / "proc/self/cgroup").read_text()
        for pattern, mount, limit, used in versions:
            for own in map(Path, re.findall(pattern, membership, re.MULTILINE)):
                for folder in (root / mount / group for group in (own, *own.parents)):
                    with contextlib.suppress(OSError, ValueError):  # not mounted, or "max"
                        counts = re.findall(rf"^(?:{used}) (\d+)", (folder / "memory.stat").read_text(), re.MULTILINE)
                        yield max(int((folder / limit).read_text()) - sum(map(int, counts)), 0)
