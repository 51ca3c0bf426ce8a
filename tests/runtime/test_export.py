"""A function as a library for C, on this machine."""

import ctypes.util
import re
import shutil
import subprocess
import sys
import threading

import ml_dtypes
import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from tests.backends.conftest import guarded_copy
from tests.helpers import DATA, HOSTILE, assert_same, contents, noise, parse, reference, small_network
from tests.libraries import STRICT, Library, built, needs_cc, through_files, weights_in
from tests.tiers import portion
from workbench.backends.cpu._target import NAMED
from workbench.cli import main
from workbench.runtime.export._sources import _quoted

pytestmark = [pytest.mark.posix, needs_cc]

X = noise(1, 3, 12, 12)
SAMPLE = DATA / "library-v1"


def layer(zeros=0.0, seed=0, op="Relu"):
    text = f"g (float[1,24,8,8] x) => (float[1,16,8,8] y) {{ c = Conv(x, w)  y = {op}(c) }}"
    return wb.load(parse(text, w=noise(16, 24, 1, 1, zeros=zeros, seed=seed)))


def opened(function, folder, **options):
    function.export(folder, **options)
    library = Library(folder)
    assert library.init(library.weights) == "OK"
    return library


def assert_identical(outputs, expected):
    assert {name: x.tobytes() for name, x in outputs.items()} == {name: x.tobytes() for name, x in expected.items()}


@pytest.mark.parametrize(
    "options", [{}, {"sparse": True, "threads": 3}, {"shapes": {"x": (5, 3, 12, 12)}}, {"isa": "baseline"}], ids=str
)
def test_the_example_gives_the_functions_bits(options, tmp_path):
    function = wb.compile(wb.load(small_network()), **options)
    written = function.export(folder := tmp_path / "my modèl" / "c")
    assert sorted(written) == sorted(folder.iterdir())
    assert sorted(path.name for path in written) == ["main.c", "model.h", "model.o", "model.weights"]
    feeds = {"x": noise(*options.get("shapes", {"x": X.shape})["x"])}
    outputs = through_files(built(folder), feeds, expected := function.run(feeds))
    assert_identical(outputs, expected)
    assert_same(outputs, reference(small_network(), feeds))


@pytest.mark.slow
def test_a_large_batch_goes_in_turns(tmp_path):
    text = "g (float[5,3,128,128] x) => (y) { a = Conv(x, u)  b = Relu(a)  y = Conv(b, v) }"
    function = wb.compile(wb.load(proto := parse(text, u=noise(32, 3, 1, 1), v=noise(2, 32, 1, 1))))
    assert function._code.stages[0].images < 5
    x, y = noise(5, 3, 128, 128), np.empty((5, 2, 128, 128), np.float32)
    assert opened(function, tmp_path).run(x, y) == "OK"
    assert_same({"y": y}, reference(proto, {"x": x}))


def test_it_needs_no_compiler_and_calls_nothing_that_allocates(tmp_path, monkeypatch):
    text = "g (float[9] x) => (y) { s = Sin(x)  y = Softmax(s) }"
    with monkeypatch.context() as patch:
        patch.setenv("PATH", "")
        patch.setattr(subprocess, "Popen", None)
        wb.compile(wb.load(parse(text)), threads=2).export(tmp_path, "x86-64-v3", name="wave")
    listing = subprocess.run(["nm", tmp_path / "wave.o"], check=True, capture_output=True, text=True).stdout
    symbols = [line.split()[-2:] for line in listing.splitlines()]
    assert {name for kind, name in symbols if kind == "U"} - {"memcpy", "memset"} == {"sinf", "sched_yield"}
    assert {name for kind, name in symbols if kind == "T"} == {"wave_init", "wave_run", "wave_help"}
    assert {kind for kind, _ in symbols} <= set("UTtr")  # nothing that can be written to


def test_two_models_link_into_one_program_in_c_or_cpp(tmp_path):
    for name, op in (("first", "Relu"), ("second", "Abs")):
        wb.compile(layer(op=op)).export(tmp_path, name=name)
    both = '#include "first.h"\n#include "second.h"\nint main(void) { return first_help(0, 1) + second_help(0, 1); }'
    (tmp_path / "both.c").write_text(both)
    for compiler in (["cc", *STRICT], ["c++", "-Wall", "-Werror"]):
        subprocess.run([*compiler, "both.c", "first.o", "second.o", "-o", "both"], cwd=tmp_path, check=True)
        assert subprocess.run(tmp_path / "both").returncode == 4


@pytest.mark.parametrize("target", [None, "own architecture"])
@pytest.mark.parametrize("zeros", [0, 0.9])
def test_other_weights_are_swapped_in(zeros, target, tmp_path):
    """Sparse ones have another size."""
    target = target and ("x86-64" if wb.kernels.target().is_x86 else "aarch64")
    if target and not wb.kernels.target().triple.endswith("linux-gnu"):
        pytest.skip("the named targets are for Linux")
    function, other = wb.compile(layer(zeros)), layer(zeros and 0.97, seed=1)
    library, x, y = opened(function, tmp_path / "old", target=target), noise(1, 24, 8, 8), noise(1, 16, 8, 8)
    function.collect_constants(other)
    function.export(tmp_path / "new", target)
    old, new = contents(tmp_path / "old"), contents(tmp_path / "new")
    assert [name for name in new if new[name] != old[name]] == ["model.weights"]
    assert (len(new["model.weights"]) < len(old["model.weights"])) == bool(zeros)
    for weights, model in ((weights_in(tmp_path / "new"), other), (library.weights, layer(zeros))):
        assert (library.init(weights), library.run(x, y)) == ("OK", "OK")
        assert_same({"y": y}, reference(model, {"x": x}))


def test_wrong_weights_get_a_status_and_the_old_ones_stay(tmp_path):
    library = opened(function := wb.compile(layer(0.9)), tmp_path / "own")
    good, x, y = library.weights, noise(1, 24, 8, 8), noise(1, 16, 8, 8)
    assert {library.init(guarded_copy(good[:size])) for size in range(len(good))} == {"TRUNCATED"}

    def flipped(at):
        (copy := guarded_copy(good))[at] ^= 0x80
        return library.init(copy)

    statuses = [flipped(at) for at in range(len(good))]
    assert statuses[:32] == ["NOT_WEIGHTS"] * 8 + ["OTHER_VERSION"] * 8 + ["OTHER_MODEL"] * 16
    assert set(statuses[32:40]) <= {"TRUNCATED", "DAMAGED"}
    assert set(statuses[40:]) == {"DAMAGED"}
    others = {"graph": wb.compile(layer(0.9, op="Abs")), "kernel": wb.compile(layer(0.9), sparse=False)}
    for name, other in others.items():
        other.export(tmp_path / name)
        assert library.init(weights_in(tmp_path / name)) == "OTHER_MODEL"
    assert library.init(None) == "BAD_ARGUMENT"
    assert library.run(x, y) == "OK"
    assert_identical({"y": y}, function.run({"x": x}))
    assert library.init(np.append([0], np.tile(good, 2)).astype(np.uint8)[1:]) == "OK"  # unaligned, with more after it


def test_graphs_that_differ_only_in_a_table_do_not_share_weights(tmp_path):
    for name, mode in (("a", "half_pixel"), ("b", "align_corners")):
        resize = f'Resize<mode="linear", coordinate_transformation_mode="{mode}">(x, , , s)'
        wb.compile(wb.load(parse(f"g (float[1,4,5,5] x) => (y) {{ y = {resize} }}", s=[1, 4, 9, 9]))).export(
            tmp_path / name
        )
    assert Library(tmp_path / "a").init(weights_in(tmp_path / "b")) == "OTHER_MODEL"


def test_wrong_arguments_get_a_status(tmp_path):
    wb.compile(layer(), threads=2).export(tmp_path)
    library, x, y = Library(tmp_path), noise(1, 24, 8, 8), noise(1, 16, 8, 8)
    assert (library.run(x, y), library.help(1)) == ("NO_WEIGHTS", "NO_WEIGHTS")
    assert library.init(library.weights, library.workspace[1:]) == "SMALL_WORKSPACE"
    assert library.init(library.weights) == "OK"
    assert library.run(x, y, workspace=library.workspace.copy()) == "NO_WEIGHTS"
    assert [library.help(thread) for thread in (-1, 0, 1, 2)] == ["BAD_ARGUMENT", "BAD_ARGUMENT", "OK", "BAD_ARGUMENT"]
    both = np.zeros(x.size + y.size, np.float32)
    for arrays in [(None, y), (x, None), (x, x), (both, both[x.size - 1 :]), (both[y.size - 1 :], both)]:
        assert library.run(*arrays) == "BAD_ARGUMENT"
    assert library.run(both, both[x.size :]) == library.run(both[y.size :], both) == "OK"


@pytest.mark.parametrize("marks_its_work", [False, True])
def test_a_thread_that_is_brought_takes_half_of_the_work(marks_its_work, tmp_path):
    """It marks its work by rounding toward zero."""
    function = wb.compile(
        wb.load(parse("g (float[256,512] x) => (y) { y = MatMul(x, w) }", w=noise(512, 512))), threads=2
    )
    library, x, y = opened(function, tmp_path), noise(256, 512), noise(256, 512)
    expected, is_over = function.run({"x": x})["y"], threading.Event()

    def share_marked():
        y[:] = 0
        assert library.run(x, y) == "OK"
        assert_same({"y": y}, {"y": expected}, 1e-4)
        return np.mean(y != expected)

    def help():
        if marks_its_work:
            ctypes.CDLL(ctypes.util.find_library("m")).fesetround(0xC00 if wb.kernels.target().is_x86 else 0xC00000)
        while not is_over.is_set():
            library.help(1)

    assert share_marked() == 0  # it is not needed
    (helper := threading.Thread(target=help)).start()
    try:
        share = next(filter(None, (share_marked() for _ in range(5000 if marks_its_work else 50))), 0)
    finally:
        is_over.set()
        helper.join()
    assert 0.35 < share <= 0.55 if marks_its_work else share == 0


def test_every_kind_of_argument(tmp_path):
    text = """g (float[1,2,3,4] x, float16[3] h, bool[3] mask, float[3] shift, int64 unused)
        => (float[1,2,3,4] y, float16[3] g, float[1,2,3,4] x, float[2] fixed, float[3] moved) {
        y = Neg(x)  n = Neg(h)  g = Where(mask, h, n)  f = Cast<to=1>(h)  moved = Add(f, shift) }"""
    proto = parse(text, shift=noise(3), fixed=noise(2))
    function = wb.compile(wb.load(proto).with_dim_order(dict.fromkeys("xy", "channels_last")))
    x = np.ascontiguousarray(noise(1, 2, 3, 4).transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)
    feeds = {"x": x, "h": np.float16([1, 2, 3]), "mask": np.array([True, False, True]), "unused": np.array(0)}
    library = opened(function, tmp_path)
    for shift in (None, np.float32([7, 8, 9])):
        expected = reference(proto, feeds | ({} if shift is None else {"shift": shift}))
        outputs = {name: np.zeros_like(x if name in "xy" else array) for name, array in expected.items()}
        assert library.run(x, feeds["h"], feeds["mask"], shift, feeds["unused"], *outputs.values()) == "OK"
        assert_same(outputs, expected, 0)
    assert '"x": float32[1, 2, 3, 4], in memory in the order [0, 2, 3, 1]' in (tmp_path / "model.h").read_text()
    said = subprocess.run([built(tmp_path), tmp_path / "model.weights"], check=True, capture_output=True, text=True)
    assert f"output_fixed: {noise(2)[0]:g} {noise(2)[1]:g} (the largest is number {noise(2).argmax()})" in said.stdout


def test_bfloat16_is_passed_as_its_bits(tmp_path):
    function = wb.compile(wb.load(parse("g (bfloat16[3] x) => (bfloat16[3] y) { y = Add(x, x) }")))
    x, y = np.array([1, -2.5, 3], ml_dtypes.bfloat16), np.zeros(3, ml_dtypes.bfloat16)
    assert (opened(function, tmp_path).run(x, y), y.tolist()) == ("OK", [2, -5, 6])


def test_a_graph_with_no_nodes(tmp_path):
    function = wb.compile(wb.load(parse("g (float[3] x) => (float[3] x) {}")))
    x, y = noise(3), np.zeros(3, np.float32)
    assert (opened(function, tmp_path).run(x, y), y.tolist()) == ("OK", x.tolist())


@pytest.mark.parametrize(
    ("body", "right", "wrong"),
    [
        ("y = Gather(t, i)", [[-5, 4]], [[[5, 0]], [[0, -6]], [[2**40, 0]]]),
        ("j = Add(i, i)  y = Gather(t, j)", [[-2, 2]], [[[3, 0]], [[0, -3]]]),
        ("y = GatherND(t, i)", [[4, -3]], [[[0, 3]], [[5, 0]]]),
    ],
)
def test_an_index_out_of_range_gets_a_status(body, right, wrong, tmp_path):
    proto = parse(f"g (int64[1,2] i) => (y) {{ {body} }}", t=noise(5, 3))
    library, expected = opened(wb.compile(wb.load(proto)), tmp_path), reference(proto, {"i": np.array(right)})
    y = np.zeros_like(expected["y"])
    assert {library.run(np.array(each), y) for each in wrong} == {"BAD_INDEX"}
    assert library.run(np.array(right), y) == "OK"
    assert_same({"y": y}, expected, 0)


def test_names_from_the_model_are_harmless(tmp_path):
    names = ["*/ int x; /*", "int", "Int", "a??/\n#error", "0", "数", "量", "workspace", HOSTILE, "${name}", "b" * 999]
    proto = parse(f"g ({', '.join(f'float[1] x{at}' for at in range(len(names)))}) => (y) {{ y = Sum(x0, x1) }}")
    for value, name in zip(proto.graph.input, names, strict=True):
        value.name = name
    proto.graph.node[0].input[:], proto.graph.name = names[:3], "*/ #error\\"
    proto.graph.node[0].output[0] = proto.graph.output[0].name = '"); system("x"); //%n'
    (function := wb.compile(wb.load(proto))).export(tmp_path)
    feeds = {name: np.float32([2**at]) for at, name in enumerate(names)}
    assert [*through_files(built(tmp_path), feeds, function.run(feeds)).values()] == [7]
    assert all(re.fullmatch(rb"[\n -~]*", (tmp_path / name).read_bytes()) for name in ("main.c", "model.h"))


@given(st.text(st.characters(codec="utf-8"), max_size=40))
@settings(max_examples=portion(200))
def test_a_quoted_name_is_the_name_and_cannot_leave_a_comment(name):
    assert not re.search(r'\*|\?|\\(?!\d{3})|[^ -~]|"', inside := _quoted(name)[1:-1])
    assert inside.encode().decode("unicode_escape").encode("latin-1").decode() == name


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: wb.compile(wb.load(parse("g (float[3] x) => (y) { a = Acos(x) y = Asin(a) }"))), {}, "'a', 'y'"),
        (lambda: wb.compile(layer(), backend="interpreter"), {}, "for backend='cpu'"),
        (lambda: wb.compile_without_constants(layer()), {}, "no constants yet"),
        (lambda: wb.compile(wb.load(parse("g (float[1,n] x) => (y) { y = Neg(x) }"))), {}, "fixed sizes.*'x'"),
        (lambda: wb.compile(wb.load(parse("g (string[1] x) => (string[1] x) {}"))), {}, "'x' is.*C's numbers"),
        (lambda: wb.compile(wb.load(DATA / "sparse-v1.onnx")), {}, "allocates nothing, and the sparse"),
        (lambda: wb.compile(layer()), {"target": "cortex-a35"}, "Did you mean 'cortex-a53'"),
        *((lambda: wb.compile(layer()), {"name": name}, "name") for name in ("../x", "1st", "Main", "", None, "a\n")),
    ],
)
def test_what_cannot_be_exported_is_refused_and_leaves_nothing(make, options, message, tmp_path):
    with pytest.raises(wb.WorkbenchError, match=message):
        make().export(tmp_path / "out", **options)
    assert list(tmp_path.iterdir()) == []


def test_exporting_again_loses_nothing_of_the_users(tmp_path):
    wb.compile(layer()).export(tmp_path)
    function = wb.compile(wb.load(small_network()))
    assert tmp_path / "main.c" in function.export(tmp_path)
    (tmp_path / "main.c").write_text(mine := (tmp_path / "main.c").read_text().replace("at < 5", "at < 9"))
    assert tmp_path / "main.c" not in function.export(tmp_path)
    assert (tmp_path / "main.c").read_text() == mine
    for name in ("model.h", "model.weights"):
        (folder := tmp_path / f"with {name}").mkdir()
        (folder / name).write_text("mine")
        with pytest.raises(wb.WorkbenchError, match="not from an export"):
            function.export(folder)
        assert contents(folder) == {name: b"mine"}
    with pytest.raises(wb.WorkbenchError, match="Cannot make the folder"):
        function.export(tmp_path / "main.c")


def test_a_saved_function_and_a_kernel_of_ones_own(tmp_path):
    wb.compile(wb.load(small_network())).save(tmp_path / "f.wbf")
    (function := wb.runtime.load(tmp_path / "f.wbf")).export(tmp_path)
    assert_identical(through_files(built(tmp_path), {"x": X}, expected := function.run({"x": X})), expected)

    @wb.kernels.define("Acos")
    def not_really(b, y, x):
        y.store((0,), x.load((0,), 4) * 2)

    doubling = wb.compile(wb.load(parse("g (float[4] x) => (y) { y = Acos(x) }")))
    not_really.remove()
    doubling.export(tmp_path / "arm", "cortex-a53")
    x, y = noise(4), np.zeros(4, np.float32)
    assert (opened(doubling, tmp_path / "own").run(x, y), y.tolist()) == ("OK", (2 * x).tolist())


def test_the_example_names_what_is_wrong(tmp_path):
    wb.compile(layer()).export(tmp_path)
    (tmp_path / "empty").touch()
    program = built(tmp_path)
    for arguments, said in [
        ([], "usage: model model.weights [input_x [output_y]]"),
        (["absent"], "absent: No such file"),
        (["empty"], "empty: the weights are cut short"),
        (["model.h"], "model.h: that is not a file of weights"),
        (["model.weights", "model.h"], "model.h: it has another size"),
    ]:
        ended = subprocess.run([program, *arguments], cwd=tmp_path, capture_output=True, text=True)
        assert (ended.returncode, said in ended.stderr) == (1, True), ended.stderr


@pytest.mark.slow
def test_the_command_gives_the_same_files_in_another_process(tmp_path, capsys):
    onnx.save(small_network(), source := tmp_path / "net.onnx")
    flags = ["--target", "neoverse-n1", "--shape", "x=2x3x12x12", "--threads", "2", "--name", "net"]
    assert main(["compile", str(source), "-o", str(tmp_path / "a"), *flags]) == 0
    assert "net.weights" in capsys.readouterr().out
    subprocess.run([sys.executable, "-m", "workbench", "compile", source, "-o", tmp_path / "b", *flags], check=True)
    wb.compile(wb.load(source), {"x": (2, 3, 12, 12)}, threads=2).export(tmp_path / "c", "neoverse-n1", name="net")
    assert contents(tmp_path / "a") == contents(tmp_path / "b") == contents(tmp_path / "c")


@pytest.mark.parametrize("target", NAMED)
def test_each_target_gives_an_object_for_its_architecture(target, tmp_path):
    wb.compile(layer()).export(tmp_path, target)
    start = (tmp_path / "model.o").read_bytes()
    assert (start[:4], start[18]) == (b"\x7fELF", 62 if target.startswith("x86-64") else 183)


def test_version_1_still_serves(tmp_path):
    """Its program builds against today's header, and today's code reads its weights once they claim to be for it."""
    model = wb.load(parse("g (float[5] x) => (float[5] y) { y = Mul(x, w) }", w=np.zeros(5, np.float32)))
    shutil.copytree(SAMPLE, tmp_path, dirs_exist_ok=True)
    wb.compile(model).export(tmp_path)
    old, new = ((folder / "model.weights").read_bytes() for folder in (SAMPLE, tmp_path))
    (tmp_path / "model.weights").write_bytes(old[:16] + new[16:32] + old[32:])
    shutil.copy(SAMPLE / "main.c", tmp_path)
    x = np.full(5, 2, np.float32)
    assert through_files(built(tmp_path), {"x": x}, {"y": x})["y"].tolist() == [2, 4, 6, 8, 10]
    before, now = (re.findall(r"MODEL_\w+ = \d+", (folder / "model.h").read_text()) for folder in (SAMPLE, tmp_path))
    assert now[: len(before)] == before != []
