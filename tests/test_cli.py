import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import onnx
import pytest
from PIL import Image

import workbench as wb
from tests.helpers import DATA, op_types, small_network, weights_of
from workbench.cli import main

CASE = str(DATA / "cases" / "gemm-alpha-beta-bn.onnxtxt")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(small_network(), "net.onnx")
    return tmp_path


def test_optimize(capsys):
    assert main(["optimize", CASE, "-o", "out.onnx", "--json"]) == 0
    assert op_types(wb.load("out.onnx")) == ["Gemm"]
    assert json.loads(capsys.readouterr().out)["rewrites"][0]["pass_name"] == "fold-batch-norm"

    assert main(["optimize", CASE, "-o", "out.onnx", "--disable", "fold-bias, fold-batch-norm"]) == 0
    assert "2 -> 2 nodes" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "shape", "left"),
    [
        ([], [3, 12, 12], 1),
        (["--channels-last-inputs"], [12, 12, 3], 0),
        (["--channels-last-input", "x"], [12, 12, 3], 0),
    ],
)
def test_optimize_to_channels_last(capsys, flags, shape, left):
    assert main(["optimize", "net.onnx", "-o", "out.onnx", "--layout", "channels_last", "--json", *flags]) == 0
    assert json.loads(capsys.readouterr().out)["transposes_after"] == left
    assert [dim.dim_value for dim in onnx.load("out.onnx").graph.input[0].type.tensor_type.shape.dim[1:]] == shape
    assert "NhwcConv" in op_types(wb.load("out.onnx"))


def test_optimize_in_place_with_sticks(capsys):
    assert main(["optimize", "net.onnx", "-o", "net.onnx", "--stickify", "--constants", "deferred", "--json"]) == 0
    assert {each["clamped"] for each in json.loads(capsys.readouterr().out)["stickified"]} == {0}
    assert "StickConv" in op_types(wb.load("net.onnx"))
    assert os.path.exists("net.onnx.data")


def is_writing(pid, folder):
    """On Linux the file has no name yet."""
    with contextlib.suppress(OSError):
        if any(os.readlink(each).startswith(f"{folder}/#") for each in Path(f"/proc/{pid}/fd").iterdir()):
            return True
    return bool(list(folder.glob(".*.partial")))


@pytest.mark.slow
@pytest.mark.parametrize("stop", ["SIGINT", "SIGTERM", "SIGHUP"])
@pytest.mark.posix
def test_a_signal_during_a_save_leaves_the_old_output(folder, stop):
    wb.save(wb.zoo.gpt2(8, 1024, vocabulary=8), "big.onnx")
    before = sorted(os.listdir()), (folder / "net.onnx").read_bytes()
    command = [sys.executable, "-m", "workbench", "optimize", "big.onnx", "-o", "net.onnx", "--stickify"]
    stop = getattr(signal, stop)
    previous = signal.signal(stop, signal.default_int_handler)  # a background job ignores it, as does nohup
    with subprocess.Popen(command) as process:
        signal.signal(stop, previous)
        while not is_writing(process.pid, folder) and process.poll() is None:
            time.sleep(0.001)
        process.send_signal(stop)
    assert process.returncode == 130
    assert (sorted(os.listdir()), (folder / "net.onnx").read_bytes()) == before


def test_prune_by_reconstruction_from_a_folder(capsys, folder):
    for index in range(3):
        Image.effect_noise((20, 15), 20 + index).save(folder / f"{index}.png")
    command = ["prune", "net.onnx", "-o", "out.onnx", "--pattern", "2:4", "--calibration", ".", "--json"]
    assert main(command) == 1
    assert "needs --mean and --std" in capsys.readouterr().err
    assert main([*command, "--mean", "0.5", "--std", "0.2", "0.3", "0.4", "--sparse-weights"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert [report[key] for key in ("method", "pattern", "sparsity", "samples")] == ["reconstruction", "2:4", 0.5, 3]


def test_prune_in_place(capsys):
    assert main(["prune", "net.onnx", "-o", "net.onnx", "--sparsity", "0.5", "--layers", "expand", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["sparsity"] == 0.5
    assert (weights_of(wb.load("net.onnx"))["w1"] == 0).mean() == 0.5


@pytest.mark.slow
def test_bench(capsys):
    assert (
        main(["bench", "net.onnx", "--shape", "x=2x3x12x12", "--threads", "2", "--seconds", "0.1", "-o", "m.json"]) == 0
    )
    out = capsys.readouterr().out
    for text in ("x 2x3x12x12; 2 threads", "our kernels", "ONNX Runtime", "Quartiles", "Of peak", "depthwise"):
        assert text in out
    assert str(wb.measure.Record.load("m.json")) == out.rstrip("\n")


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("optimize gone.onnx -o out.onnx", "gone.onnx': the file does not exist"),
        ("optimize net.onnx -o out.onnx --passes magic", "Unknown pass 'magic'"),
        ("optimize net.onnx -o nowhere/out.onnx", "does not exist"),
        ("prune net.onnx -o out.onnx --sparsity 80", "from 0 to 1"),
        ("bench net.onnx --shape y=1x2", "Unknown input 'y'"),
        ("bench net.onnx --seconds nan", "positive number"),
    ],
)
def test_errors(command, cause, capsys, folder):
    assert main(command.split()) == 1
    assert cause in capsys.readouterr().err
    assert [path.name for path in folder.iterdir()] == ["net.onnx"]


def test_names_that_the_terminal_cannot_show():
    proto = small_network()
    proto.graph.node[1].name = "卷积"
    onnx.save(proto, "net.onnx")
    command = [sys.executable, "-m", "workbench", "prune", "net.onnx", "-o", "out.onnx", "--sparsity=0.5"]
    assert rb"\u5377" in subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"})


def test_an_error_has_no_traceback(folder):
    (folder / "cut.onnx").write_bytes((folder / "net.onnx").read_bytes()[:500])
    done = subprocess.run([sys.executable, "-m", "workbench", "bench", "cut.onnx"], capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.startswith("workbench: error:")
    assert len(done.stderr.splitlines()) == 1


@pytest.mark.slow
def test_lab_names_the_way_out_of_a_folder_that_cannot_be_made(capsys):
    assert main(["lab", "--dir", "net.onnx"]) == 1
    assert "Choose another folder with --dir" in capsys.readouterr().err
