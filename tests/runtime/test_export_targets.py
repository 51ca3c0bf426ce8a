"""Libraries for other processors, in QEMU. It checks what they compute and which instructions they use, not speed."""

import re
import shutil
import subprocess

import numpy as np
import pytest

import workbench as wb
from benchmarks import estimates, library
from tests import emulation
from tests.helpers import assert_same, noise, parse, reference, small_network
from tests.libraries import built, needs_cc, through_files
from tests.processors import NOT_RUN
from workbench.backends.cpu import _jit, _team
from workbench.backends.cpu._target import NAMED, host_target

pytestmark = [pytest.mark.slow, pytest.mark.posix, needs_cc]


@pytest.fixture(scope="module")
def pictures(imagenet):
    return list(wb.zoo.pictures(imagenet / "unlabelled", input="image", **library.SCALING)[:8])


@emulation.needed
@pytest.mark.parametrize("form", ["float32", "sparse", "int8"])
def test_mobilenet_on_both_cores(imagenet, pictures, form, tmp_path):
    model, feeds = wb.load(imagenet / "mobilenetv2.onnx"), pictures[0]
    if form == "sparse":
        model = wb.prune(model, 0.8, scope="layer").model
    if form == "int8":
        model = wb.quantize(model, calibration=pictures).model
    function, expected = wb.compile(model, threads=2), reference(model, feeds)
    for core in emulation.NAMES:
        function.export(folder := tmp_path / core, core)
        outputs = through_files(built(folder, emulation.CC), feeds, expected, emulation.on(core))
        if form == "int8":  # a rounding near a tie may go the other way than in ONNX Runtime, and such steps add up
            assert outputs["logits"].argmax() == expected["logits"].argmax()
            assert_same(outputs, function.run(feeds), 1e-6 if host_target().isa != "baseline" else 0.1)
        assert_same(outputs, expected, 0.1 if form == "int8" else 1e-4)
        listing = subprocess.check_output(["aarch64-linux-gnu-objdump", "-d", folder / "model.o"], text=True)
        assert ("\tsdot\t" in listing) == (form == "int8" and core == "neoverse-n1")
        assert ("<SparsePointwise_" in listing) == (form == "sparse")
        assert (folder / "model.o").stat().st_size < 10**6


def integer_product():
    proto = parse("g (uint8[9,64] x) => (y) { y = MatMulInteger(x, w) }", w=(40 * noise(64, 33)).astype(np.int8))
    return proto, {"x": (40 * noise(9, 64)).astype(np.int8).view(np.uint8)}


def assert_refused(command):
    ended = subprocess.run(command, capture_output=True, text=True)
    assert (ended.returncode, "lacks instructions" in ended.stderr) == (1, True), ended.stderr


@emulation.needed
def test_an_arm_core_without_sdot_gets_a_status(tmp_path):
    wb.compile(wb.load(integer_product()[0])).export(tmp_path, "cortex-a76")
    command = built(tmp_path, emulation.CC), tmp_path / "model.weights"
    assert_refused([*emulation.on("cortex-a72"), *command])
    subprocess.run([*emulation.on("cortex-a76"), *command], check=True)


@pytest.mark.parametrize(
    ("target", "having", "lacking"),
    [
        ("x86-64", "qemu64", []),
        ("x86-64-v3", "Haswell", ["qemu64", "SandyBridge", "Haswell,-fma", "Haswell,-bmi2", "Haswell,-xsave"]),
        ("x86-64-v3-vnni", None, ["Haswell"]),
        ("x86-64-v4", None, ["qemu64", "Haswell"]),
        ("x86-64-v4-vnni", None, ["Haswell"]),
    ],
)
def test_an_x86_processor_runs_it_or_gets_a_status(target, having, lacking, tmp_path):
    if not host_target().is_x86 or not (qemu := shutil.which("qemu-x86_64")):
        pytest.skip("it needs qemu-user, on x86-64")
    proto, feeds = integer_product()
    wb.compile(wb.load(proto)).export(tmp_path, target)
    program, expected = built(tmp_path), {"y": feeds["x"].astype(np.int32) @ (40 * noise(64, 33)).astype(np.int8)}
    for processor in lacking:
        assert_refused([qemu, "-cpu", processor, program, tmp_path / "model.weights"])
    if not having and not set(NAMED[target].features) <= set(host_target().features):
        pytest.skip(f"{NOT_RUN} {target}")
    assert_same(through_files(program, feeds, expected, [qemu, "-cpu", having] * bool(having)), expected, 0)


def test_arms_layers_are_timed_by_a_counter_that_programs_may_read():
    code = _jit.assembly(_team.Lead(target := NAMED["aarch64"]).llvm(), target)
    assert set(re.findall(r"mrs\s+\w+, (\w+)", code)) == {"CNTVCT_EL0"}


@pytest.mark.parametrize(
    ("core", "quantised", "most"),
    [
        ("cortex-a53", False, 0.32),
        ("neoverse-n1", False, 0.32),
        ("cortex-a53", True, 0.33),
        ("neoverse-n1", True, 0.09),
    ],
)
def test_arms_product_keeps_its_tile_in_registers(core, quantised, most):
    """`most` is instructions for each multiply-add."""
    floats = parse("g (float[196,192] x) => (y) { y = MatMul(x, w) }", w=noise(192, 96))
    integers = parse("g (uint8[196,192] x) => (y) { y = MatMulInteger(x, w) }", w=np.ones((192, 96), np.int8))
    (stage,) = estimates.for_target(wb.compile(wb.load(integers if quantised else floats))._code, NAMED[core]).stages
    loop = estimates.inner_loop(stage.code_of("y", "assembly"), kind := stage.kernels[0].kind)
    assert not [line for line in loop if "[sp" in line]
    assert len(loop) / estimates.multiply_adds(loop, kind) <= most


@emulation.needed
def test_emulation_sees_a_wrong_instruction_and_a_stray_read(monkeypatch):
    """So the kernel tests that go through it can fail."""
    proto, feeds = integer_product()
    with emulation.taking_arm_targets():
        function = wb.compile(wb.load(small_network()), isa=NAMED["cortex-a53"])
        assert_same(function.run(x := {"x": noise(1, 3, 12, 12)}), reference(small_network(), x))
        with monkeypatch.context() as patch:
            patch.setattr(emulation, "in_order", lambda array, order: array.ravel()[:-1])
            with pytest.raises(AssertionError, match="signal 11"):
                function.run(x)
        monkeypatch.setattr(emulation, "on", lambda _, on=emulation.on: on("cortex-a53"))
        with pytest.raises(wb.WorkbenchError, match="lacks instructions"):
            wb.compile(wb.load(proto), isa=NAMED["neoverse-n1"]).run(feeds)
