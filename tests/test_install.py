"""What start.py installs, and where it can."""

import os
import re
import subprocess
import sys
import tomllib

import pytest

import start
from tests.helpers import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
# The oldest of each that the README names. glibc's version is in the name, and macOS's in MACOSX_DEPLOYMENT_TARGET.
SYSTEMS = ["x86_64-manylinux_2_28", "aarch64-manylinux_2_35", "aarch64-apple-darwin", "x86_64-pc-windows-msvc"]
PYTHONS = re.search(r"Python (3\.\d+) to (3\.\d+)", (ROOT / "README.md").read_text(encoding="utf-8")).groups()


def resolve(system, version, *more):
    """From the index's wheels alone. pip would see this machine's system, and the wheels that it keeps on disk."""
    command = [sys.executable, "-m", "uv", "pip", "compile", "-", "--only-binary=:all:", "--python", sys.executable]
    run = subprocess.run(
        [*command, "--python-platform", system, "--python-version", version],
        input="\n".join([f"-e {start.EVERYTHING}", *more]),
        env=os.environ | {"MACOSX_DEPLOYMENT_TARGET": "14.0"},
        cwd=ROOT,
        capture_output=True,
        encoding="utf-8",
    )
    if "Failed to fetch" in run.stderr:
        pytest.skip("the package index cannot be reached")
    return run


@pytest.mark.slow
@pytest.mark.parametrize("version", PYTHONS)
@pytest.mark.parametrize("system", SYSTEMS)
def test_every_extra_resolves(system, version):
    run = resolve(system, version)
    assert run.returncode == 0, run.stderr
    found = set(re.findall(r"^([\w-]+)==", run.stdout, re.MULTILINE))
    assert found >= {"distributed", "nncf", "onnxsim", "openvino", "pytest", "safetensors", "torch", "transformers"}
    assert ("triton" in found) == ("linux" in system)


@pytest.mark.slow
def test_a_clash_of_pins_is_found():
    run = resolve(SYSTEMS[0], "3.11", "torch==2.13.0", "triton>=3.9")
    assert run.returncode
    assert "3.7.1" in run.stderr  # the Triton that this PyTorch pins


def test_the_tests_get_every_extra():
    assert start.NEEDS["test"] == start.EVERYTHING == f".[{','.join(sorted(PROJECT['optional-dependencies']))}]"


def test_the_conda_environment_has_every_dependency():
    environment = (ROOT / "environment.yml").read_text()
    for requirement in PROJECT["dependencies"]:
        assert re.match(r"[\w-]+", requirement)[0] in environment


class Pip:
    """Takes the place of the environment's Python, so that nothing is downloaded."""

    def __init__(self):
        self.installed, self.fails = [], False

    def __call__(self, *arguments):
        if self.fails:
            sys.exit(1)
        if "install" in arguments:
            self.installed.append(arguments[-1])


@pytest.fixture
def pip(tmp_path, monkeypatch):
    (tmp_path / "pyproject.toml").write_text("")
    for name in ("ROOT", "VENV", "PYTHON"):
        monkeypatch.setattr(start, name, tmp_path / getattr(start, name).relative_to(ROOT))
    monkeypatch.setattr(start, "python", pip := Pip())
    return pip


def test_it_installs_once_and_again_when_the_requirements_change(pip):
    for command in ("lab", "quick", "test", "lab", "bench"):
        start.set_up(start.NEEDS[command])
    assert pip.installed == [".", start.EVERYTHING]

    (settings := start.VENV / "pyvenv.cfg").write_text("of another Python")
    (start.ROOT / "pyproject.toml").write_text("# edited")
    start.set_up(".")
    assert (pip.installed[2:], settings.read_text()) == (["."], "of another Python")


@pytest.mark.parametrize("had_one", [False, True])
def test_a_failed_install_removes_only_an_environment_that_it_made(pip, had_one):
    if had_one:
        start.set_up(".")
    pip.fails = True
    with pytest.raises(SystemExit, match="Cannot install into"):
        start.set_up(start.EVERYTHING)
    assert start.VENV.exists() == start.PYTHON.exists() == had_one

    pip.fails = False
    start.set_up(start.EVERYTHING)
    assert pip.installed[-1] == start.EVERYTHING


@pytest.mark.posix
def test_an_environment_whose_python_is_gone_is_made_again(pip, tmp_path):
    start.set_up(".")
    start.PYTHON.unlink()
    start.PYTHON.symlink_to(tmp_path / "uninstalled")
    start.set_up(".")
    assert start.PYTHON.exists()
    assert pip.installed == [".", "."]
