import os
import re

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from hypothesis import strategies as st
from onnx import helper, numpy_helper

import workbench as wb
from tests.helpers import DATA, HOSTILE, assert_same, noise, op_types, parse, reference, small_network, weights_of
from tests.tiers import share_accepted

X = {"x": noise(1, 3, 12, 12)}


@pytest.fixture
def split(tmp_path):
    """A model with its weights in a side file, as ONNX itself writes it."""
    (folder := tmp_path / "modèle 1").mkdir()
    onnx.save(small_network(), folder / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    return folder / "m.onnx"


def relocate(path, location):
    proto = onnx.load(path, load_external_data=False)
    for tensor in proto.graph.initializer:
        tensor.external_data[0].value = location
    path.write_bytes(proto.SerializeToString())


def test_every_source_gives_the_same_model(split):
    expected = reference(small_network(), X)
    for source in (split, str(split), small_network(), wb.load(split).to_ir()):
        assert_same(reference(wb.load(source), X), expected, 0)


def test_an_onnx_ir_model_takes_its_side_file_along(split, tmp_path):
    wb.save(wb.load(ir.load(split)), tmp_path / "elsewhere.onnx")
    assert_same(reference(tmp_path / "elsewhere.onnx", X), reference(small_network(), X), 0)


def test_a_model_is_independent_of_its_source_and_its_copies():
    proto = small_network()
    model = wb.load(proto)
    proto.graph.initializer[0].raw_data = bytes(len(proto.graph.initializer[0].raw_data))
    model.to_ir().graph[0].op_type = "Other"
    assert_same(reference(model, X), reference(small_network(), X), 0)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"hello, world\n", "not an ONNX model"),
        (b"PK\x03\x04 and more", "zip archive"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (numpy_helper.from_array(noise(3)).SerializeToString(), "not an ONNX model"),
    ],
)
def test_not_a_model(tmp_path, content, cause):
    (tmp_path / "bad.onnx").write_bytes(content)
    with pytest.raises(wb.WorkbenchError, match=f"bad.onnx.*{cause}"):
        wb.load(tmp_path / "bad.onnx")


def test_missing_file_folder_and_wrong_type(tmp_path):
    for source, cause in ((tmp_path / "no.onnx", "no.onnx.*does not exist"), (tmp_path, "folder"), (3, "int")):
        with pytest.raises(wb.WorkbenchError, match=cause):
            wb.load(source)


def test_every_truncation_is_refused(tmp_path):
    whole = parse("g (float[2] x) => (float[2] y) { y = Add(x, w) }", w=noise(2)).SerializeToString()
    for length in range(1, len(whole)):
        (tmp_path / "cut.onnx").write_bytes(whole[:length])
        with pytest.raises(wb.WorkbenchError, match="truncated"):
            wb.load(tmp_path / "cut.onnx")


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("y = Add(x, ghost)", "'ghost', which is undefined"),
        ("a = Neg(y)  y = Neg(a)", "cycle"),
        ("a = Neg(x)", "nothing computes the output 'y'"),
        ("y = Conv(x)", "Conv node 'y' is invalid"),
        ("y = Cast(x)", "'to' is missing"),
        ("y = Neg(x)  y = Abs(x)", "malformed"),
    ],
)
def test_malformed_graph(body, cause):
    with pytest.raises(wb.WorkbenchError, match=cause):
        wb.load(parse(f"g (float[2] x) => (float[2] y) {{ {body} }}"))


def test_a_damaged_byte_is_refused_or_harmless(tmp_path):
    cases = ["fp16-conv-bn", "if-branches-use-outer-constants", "local-function-two-calls"]
    files = [wb.load(DATA / "cases" / f"{case}.onnxtxt").to_onnx().SerializeToString() for case in cases]

    def attempt(draw):
        damaged = bytearray(draw(st.sampled_from(files)))
        damaged[draw(st.integers(0, len(damaged) - 1))] = draw(st.sampled_from([0, 1, 7, 128, 255]))
        (tmp_path / "m.onnx").write_bytes(damaged)
        try:
            model = wb.load(tmp_path / "m.onnx")
        except wb.WorkbenchError:
            return False
        assert "Interface" in str(model)
        assert len(wb.optimize(model).model.to_onnx().graph.output) == len(model.to_onnx().graph.output)
        return True

    assert 0.05 < share_accepted(attempt, 300) < 0.95


def test_a_functions_input_that_is_not_text(tmp_path):
    proto = wb.load(DATA / "cases" / "local-function-two-calls.onnxtxt").to_onnx()
    proto.functions[0].input[0] = "damaged"
    (tmp_path / "m.onnx").write_bytes(proto.SerializeToString().replace(b"damaged", b"damage\x80"))
    with pytest.raises(wb.WorkbenchError):
        wb.load(tmp_path / "m.onnx")


def test_a_branch_that_is_no_graph():
    proto = wb.load(DATA / "cases" / "if-branches-use-outer-constants.onnxtxt").to_onnx()
    next(node for node in proto.graph.node if node.op_type == "If").attribute[0].type = onnx.AttributeProto.FLOAT
    with pytest.raises(wb.WorkbenchError, match="_branch' has the wrong type"):
        wb.load(proto)


def test_a_weight_with_too_little_data():
    proto = small_network()
    proto.graph.initializer[1].raw_data = b"1234"
    with pytest.raises(wb.WorkbenchError, match="'w1' does not match its shape"):
        wb.load(proto)


def test_unsorted_nodes_are_sorted():
    assert op_types(wb.load(parse("g (float[2] x) => (float[2] y) { y = Neg(a)  a = Abs(x) }"))) == ["Abs", "Neg"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_text_as_windows_saves_it(tmp_path, encoding):
    source = DATA / "cases" / "fp16-conv-bn.onnxtxt"
    (tmp_path / "M.ONNXTXT").write_text(source.read_text(), encoding, newline="\r\n")
    assert wb.load(tmp_path / "M.ONNXTXT").to_onnx() == wb.load(source).to_onnx()


def test_missing_side_file(split):
    split.with_suffix(".data").unlink()
    with pytest.raises(wb.WorkbenchError, match=r"side file 'm\.data' is missing"):
        wb.load(split)


def test_short_side_file(split):
    os.truncate(split.with_suffix(".data"), 1000)
    with pytest.raises(wb.WorkbenchError, match=r"'m\.data' is too short: it has 1000 bytes, and 'w1'"):
        wb.load(split)


@pytest.mark.parametrize("how", ["parent", "absolute", "link"])
@pytest.mark.posix
def test_a_side_file_outside_the_folder_is_refused(split, how):
    outside = split.with_suffix(".data").rename(split.parent.parent / "outside.data")
    split.with_suffix(".data").symlink_to(outside)
    relocate(split, {"parent": "../outside.data", "absolute": str(outside), "link": "m.data"}[how])
    with pytest.raises(wb.WorkbenchError, match="outside the model's folder"):
        wb.load(split)


@pytest.mark.posix
def test_links_as_in_the_hugging_face_cache(split, tmp_path):
    (snapshot := tmp_path / "snapshot").mkdir()
    for index, file in enumerate((split, split.with_suffix(".data"))):
        (snapshot / file.name).symlink_to(file.rename(file.with_name(f"blob{index}")))
    os.link(split.with_name("blob1"), tmp_path / "hard link")
    assert_same(reference(wb.load(snapshot / "m.onnx"), X), reference(small_network(), X), 0)


@pytest.mark.parametrize("use", [wb.Model.to_onnx, wb.compile, lambda model: wb.prune(model, 0.5)])
def test_a_side_file_that_changed_is_an_error(split, use):
    model = wb.load(split)
    os.truncate(split.with_suffix(".data"), 10)
    with pytest.raises(wb.WorkbenchError, match="changed after the model was loaded"):
        use(model)


def test_a_proto_without_its_side_file(split):
    with pytest.raises(wb.WorkbenchError, match="by its path"):
        wb.load(onnx.load(split, load_external_data=False))


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_initializers_are_kept(indices):
    proto = parse("g (float[2,3] x) => (float[2,3] y) { y = Add(x, w) }")
    values = numpy_helper.from_array(np.float32([7, 8]), "w")
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(np.array(indices)), [2, 3])
    proto.graph.sparse_initializer.append(sparse)
    assert weights_of(wb.load(proto))["w"].tolist() == [[0, 7, 0], [0, 0, 8]]


def test_weights_of_ir_version_3_are_constants():
    proto = parse("g (float[2] x, float[2] w) => (float[2] y) { t = Neg(w)  y = Add(x, t) }", 8, w=noise(2))
    proto.ir_version = 3
    result = wb.optimize(wb.load(proto))
    onnx.checker.check_model(result.model.to_onnx(), full_check=True)
    assert op_types(result.model) == ["Add"]


def test_summary():
    proto = small_network()
    proto.graph.name = proto.graph.output[0].name = proto.graph.node[-1].output[0] = HOSTILE
    model = wb.load(proto)
    assert "9 nodes, 856 parameters (3.4 kB), opset 17" in repr(model)
    assert re.search(r"input +x +float32\[N, 3, 12, 12\].*Conv +4", str(model), re.DOTALL)
    assert model._repr_html_().count("&lt;script&gt;") == 2
    assert "<script>" not in model._repr_html_()
