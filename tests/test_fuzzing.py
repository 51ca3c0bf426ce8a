import subprocess
import sys

import pytest

from tests.helpers import ROOT

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("kind", "count"), [("onnx", 600), ("onnxtxt", 600), ("wbf", 300)])
@pytest.mark.posix
def test_a_mutated_file_opens_or_gets_a_clear_error(kind, count):
    command = [sys.executable, "-m", "tests.fuzzing", kind, "0", str(count)]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, errors="replace")
    assert run.returncode == 0, f"{run.stdout[-12:]}\n{run.stderr[-3000:]}"
    assert min(map(int, run.stdout.split()[-2:])) > count / 50  # the mutations are neither all fatal nor all harmless
