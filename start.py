"""Sets the workbench up in .venv, with nothing but Python, and then:

python start.py [lab] [OPTIONS]   opens JupyterLab on the notebooks
python start.py quick [OPTIONS]   runs the linters and the fast tests, with a tenth of the random cases
python start.py test [OPTIONS]    runs the linters and all the tests; options go to pytest
python start.py bench [OPTIONS]   measures the targets, and checks large models and all of ONNX's test cases
python start.py notebooks [N ...] runs the notebooks, checks their outputs, and saves them with those
"""

from __future__ import annotations

import hashlib
import os
import shutil
import signal
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")

EVERYTHING = ".[cuda,dask,dev,hub,openvino,peers,timm,train,transformers]"
NEEDS = {"lab": ".", "quick": EVERYTHING, "test": EVERYTHING, "bench": EVERYTHING, "notebooks": EVERYTHING}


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


def install(project: str) -> None:
    """An environment that is there keeps its Python. A new one that fails is removed, so another Python can try."""
    is_new = not PYTHON.exists()
    try:
        if is_new:
            venv.create(VENV, clear=True, symlinks=os.name != "nt")
        python("-m", "ensurepip", "--default-pip")
        python("-m", "pip", "install", "-e", project)
    except (OSError, SystemExit) as error:
        if is_new:
            shutil.rmtree(VENV, ignore_errors=True)
        cause = error if isinstance(error, OSError) else "the cause is above"
        sys.exit(
            f"Cannot install into {VENV}: {cause}. Debian and Ubuntu need python3-venv. README.md lists the systems "
            "and Pythons that every package is built for. To change Python, remove that folder if it is there."
        )


def set_up(project: str) -> None:
    """Installs once, and again whenever pyproject.toml changes."""
    wanted = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + repr((ROOT, project)).encode()).hexdigest()
    stamp = VENV / ("installed-extras" if project == EVERYTHING else "installed-base")
    if stamp.exists() and stamp.read_text() == wanted and PYTHON.exists():
        return
    print(f"Installing into {VENV}. The first time takes a few minutes.", flush=True)
    install(project)
    stamp.write_text(wanted)


def test(*options: str) -> None:
    python("-m", "ruff", "check")
    python("-m", "ruff", "format", "--check")
    python("-m", "mypy")
    python("-c", "from importlinter.cli import lint_imports_command; lint_imports_command()")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # each process has a core, and spinning would take another's
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    python("-m", "pytest", "--numprocesses=auto", "--maxprocesses=4", "--dist=worksteal", *options)


def main(arguments: list[str]) -> None:
    command, *options = arguments if arguments and not arguments[0].startswith("-") else ["lab", *arguments]
    if command not in NEEDS or arguments[:1] in (["-h"], ["--help"]):
        sys.exit(__doc__)
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"The workbench needs Python 3.11 or later. This is {sys.version.split()[0]}.")
    set_up(NEEDS[command])
    # pip does this for what it copies. With PYTHONDONTWRITEBYTECODE, each new process would parse all the source again.
    python("-m", "compileall", "-q", "workbench")
    if command == "lab":
        python("-m", "workbench", "lab", *options)
    elif command == "bench":
        python("-m", "benchmarks", *options)
    elif command == "notebooks":
        python("-m", "tests.notebooks", *options)
    elif command == "quick":
        test("-m", "not slow", "--hypothesis-profile=quick", *options)
    else:
        test(*options)


if __name__ == "__main__":
    main(sys.argv[1:])
