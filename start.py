"""Sets the workbench up in .venv, with nothing but Python, and then:

python start.py [lab] [OPTIONS]   opens JupyterLab on the notebooks
python start.py test [OPTIONS]    runs the linters and the tests; options go to pytest
python start.py bench [OPTIONS]   measures the speed and memory targets
"""

from __future__ import annotations

import hashlib
import os
import signal
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")

NEEDS = {
    "lab": ["-e", "."],
    "test": ["-e", ".[cuda,dask,dev,hub,openvino,peers,train,transformers]", "torch==2.13.0"],
    "bench": ["-e", ".[cuda,dev,hub,openvino,peers,transformers]", "torch==2.13.0"],
}


def python(*arguments: str) -> None:
    process = subprocess.Popen([str(PYTHON), *arguments], cwd=ROOT)
    previous = signal.signal(signal.SIGTERM, lambda *_: process.terminate())  # or `kill` would leave it running
    while process.returncode is None:
        try:
            process.wait()
        except KeyboardInterrupt:  # the child got it too, and JupyterLab asks before it stops
            continue
    signal.signal(signal.SIGTERM, previous)
    if process.returncode:
        sys.exit(process.returncode)


def set_up(command: str) -> None:
    """Installs once, and again whenever pyproject.toml changes."""
    wanted = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + repr((ROOT, NEEDS[command])).encode()).hexdigest()
    stamp = VENV / f"installed-{command}"
    if stamp.exists() and stamp.read_text() == wanted and PYTHON.exists():
        return
    print(f"Installing into {VENV}. The first time takes a few minutes.", flush=True)
    try:
        venv.create(VENV, with_pip=True, symlinks=os.name != "nt")
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"Cannot create {VENV}: {error}. On Debian and Ubuntu, install python3-venv.")
    python("-m", "pip", "install", *NEEDS[command])
    stamp.write_text(wanted)


def main(arguments: list[str]) -> None:
    command, *options = arguments if arguments and not arguments[0].startswith("-") else ["lab", *arguments]
    if command not in NEEDS or arguments[:1] in (["-h"], ["--help"]):
        sys.exit(__doc__)
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"The workbench needs Python 3.11 or later. This is {sys.version.split()[0]}.")
    set_up(command)
    # pip does this for what it copies. With PYTHONDONTWRITEBYTECODE, each new process would parse all the source again.
    python("-m", "compileall", "-q", "workbench")
    if command == "lab":
        python("-m", "workbench", "lab", *options)
    elif command == "bench":
        python("-m", "tests.targets", *options)
    else:
        python("-m", "ruff", "check")
        python("-m", "ruff", "format", "--check")
        python("-m", "mypy")
        python("-c", "from importlinter.cli import lint_imports_command; lint_imports_command()")
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # each process has a core, and spinning would take another's
        os.environ.setdefault("OMP_NUM_THREADS", "1")
        python("-m", "pytest", "--numprocesses=auto", "--maxprocesses=4", "--dist=worksteal", *options)


if __name__ == "__main__":
    main(sys.argv[1:])
