"""Dim orders, the passes that turn them into Transposes, and channels-last operators."""

import numpy as np
import onnx
import pytest

import workbench as wb
from tests.converted import converted, resnet, unet
from tests.helpers import (
    DATA,
    assert_same,
    dims,
    feeds_for,
    noise,
    op_types,
    opsets,
    parse,
    reference,
    refusals,
    small_network,
)

CUBE = "float[3,3,3,3]"
STEPS = ["contiguous-inside", "copies-to-permutes", "channels-last-operators", "merge-transposes"]


def with_ours(text, **weights):
    proto = parse(text.replace("ours.", "ours_"), **weights)
    for node in proto.graph.node:
        if node.op_type.startswith("ours_"):
            node.op_type, node.domain = node.op_type.removeprefix("ours_"), "onnx-workbench"
    proto.opset_import.append(onnx.helper.make_opsetid("onnx-workbench", 1))
    return proto


def lowered(model, feeds, expected, **options):
    after = wb.optimize(model, **options).model
    onnx.checker.check_model(after.to_onnx(), full_check=True)
    assert_same(reference(after, feeds), expected, 1e-4)
    return after


def convolution(rank):
    shape = dims([3] * rank)
    return parse(f"g (float[{shape}] x) => (float[{shape}] y) {{ y = Conv(x, w) }}", w=noise(3, 3, *[1] * (rank - 2)))


@pytest.mark.parametrize("file", ["m.onnx", "m.onnxtxt"])
def test_a_dim_order_is_apart_from_the_shape_and_is_saved(file, tmp_path):
    plain = wb.load(small_network())
    model = plain.with_dim_order({"x": "channels_last", "y": [1, 0]})
    wb.save(model, tmp_path / file)
    assert wb.load(tmp_path / file).dim_orders == {"x": (0, 2, 3, 1), "y": (1, 0)}
    assert model.to_onnx().graph.input[0].type == small_network().graph.input[0].type
    assert "in dim order (0, 2, 3, 1)" in str(model)
    assert plain.dim_orders == model.with_dim_order({"x": "channels_first", "y": (0, 1)}).dim_orders == {}


@pytest.mark.parametrize(
    ("orders", "message"),
    [
        ({"x": [0, 1, 1, 2]}, "dim order of 'x' must name each of 4 axes"),
        ({"x": [0, 2, 1]}, "dim order of 'x' must name each of 4 axes"),
        ({"x": [0.0, 2, 3, 1]}, "dim order of 'x' must name each of 4 axes"),
        ({"x": None}, "dim order of 'x' must name each of 4 axes"),
        ({"x": "channel_last"}, "channels_last"),
        ({"y": "channels_last"}, "'y' cannot be 'channels_last', which is for 3 to 5 axes"),
        ({"stem": "channels_last"}, "input or output"),
        ("channels_last", "a dict by name"),
    ],
)
def test_a_bad_declaration(orders, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.load(small_network()).with_dim_order(orders)


@pytest.mark.parametrize("note", ["[0, 0, 1, 2]", "last", "{}", "[" * 10**5])
def test_a_bad_declaration_in_a_file(note):
    proto = small_network()
    proto.graph.input[0].metadata_props.add(key="onnx-workbench.dim_order", value=note)
    with pytest.raises(wb.WorkbenchError, match="dim order of 'x' must name each of 4 axes"):
        wb.load(proto)


@pytest.mark.parametrize("given", ["<dim_order=[0,0,1,2]>", "<dim_order=[1,0]>", "<dim_order=1>", ""])
def test_a_copy_with_a_bad_order_is_named(given):
    proto = with_ours(f"g ({CUBE} x) => ({CUBE} y) {{ y = ours.DimOrderCopy{given}(x) }}")
    for use in (wb.optimize, wb.compile):
        with pytest.raises(wb.WorkbenchError, match="dim_order of the DimOrderCopy node 'y'"):
            use(wb.load(proto))


@pytest.mark.parametrize(("rank", "conv"), [(3, "NwcConv"), (4, "NhwcConv"), (5, "NdhwcConv")])
def test_each_pass_in_turn(rank, conv):
    proto = convolution(rank)
    feeds = feeds_for(proto)
    model = wb.load(proto).with_dim_order({"x": "channels_last", "y": "channels_last"})
    left = [
        "DimOrderCopy Conv DimOrderCopy",
        "DimOrderView Transpose Identity Conv Identity Transpose DimOrderView",
        f"DimOrderView Transpose Identity Transpose {conv} Transpose Identity Transpose DimOrderView",
    ]
    for count, operators in enumerate(left, 1):
        after = lowered(model, feeds, reference(proto, feeds), passes=STEPS[:count])
        assert op_types(after) == operators.split()
    after = lowered(model, feeds, reference(proto, feeds), layout="channels_last")
    assert op_types(after) == ["DimOrderView", conv, "DimOrderView"]
    assert after.dim_orders == model.dim_orders
    assert wb.optimize(after, layout="channels_last").report.rewrites == ()


@pytest.mark.parametrize("rank", [3, 4, 5])
@pytest.mark.parametrize("passes", [STEPS[:2], ["skip-dim-order"], None], ids=str)
def test_a_copy_that_casts_keeps_its_cast(rank, passes):
    shape, plain = dims([3] * rank), list(range(rank))
    body = f"a = ours.DimOrderCast<to=6, dim_order={plain}>(x)  b = Neg(a)"
    body += f"  c = ours.DimOrderCast<to=11, dim_order={plain[::-1]}>(b)  y = Abs(c)"
    model = wb.load(with_ours(f"g (float[{shape}] x) => (double[{shape}] y) {{ {body} }}"))
    feeds = {"x": 9 * noise(*[3] * rank)}
    expected = {"y": np.abs(np.trunc(feeds["x"])).astype(np.float64)}
    after = lowered(model.with_dim_order({"x": "channels_last"}), feeds, expected, passes=passes)
    assert op_types(after).count("Cast") == 2
    assert "DimOrderCast" not in op_types(after)


def test_other_ranks_keep_their_copy_with_a_reason():
    model = wb.load(parse("g (float[3,3] x) => (float[3,3] y) { y = Relu(x) }")).with_dim_order({"x": [1, 0]})
    result = wb.optimize(model, layout="channels_last")
    assert op_types(result.model) == ["DimOrderCopy", "Relu"]
    assert "it has rank 2" in refusals(result)


def test_skipping_dim_order_leaves_a_plain_model():
    model = wb.load(convolution(4)).with_dim_order({"x": "channels_last"})
    skipped = wb.optimize(wb.optimize(model, passes=STEPS[:1]).model, passes=["skip-dim-order", "identities"]).model
    assert (op_types(skipped), skipped.dim_orders) == (["Conv"], {})
    assert opsets(skipped.to_onnx()) == opsets(convolution(4))


@pytest.mark.parametrize(
    ("layer", "result"),
    [
        ("ConvTranspose<strides=[2,2]>(x, w)", "3,3,5,5"),
        ("MaxPool<kernel_shape=[2,1]>(x)", "3,3,2,3"),
        ("AveragePool<kernel_shape=[1,2]>(x)", "3,3,3,2"),
        ("LpPool<kernel_shape=[1,2]>(x)", "3,3,3,2"),
        ("GlobalMaxPool(x)", "3,3,1,1"),
        ('Resize<mode="cubic">(x, , scales)', "3,3,6,9"),
        ("BatchNormalization(x, c, c, c, c)", "3,3,3,3"),
        ("InstanceNormalization(x, c, c)", "3,3,3,3"),
        ("LRN<size=3>(x)", "3,3,3,3"),
    ],
)
def test_variants(layer, result):
    constants = {"w": noise(3, 3, 1, 1), "c": np.float32([1, 2, 3]), "scales": np.float32([1, 1, 2, 3])}
    proto = parse(f"g ({CUBE} x) => (float[{result}] y) {{ y = {layer} }}", **constants)
    feeds, variant = feeds_for(proto), f"Nhwc{proto.graph.node[0].op_type}"
    after = lowered(wb.load(proto), feeds, reference(proto, feeds), passes=["channels-last-operators"])
    assert op_types(after) == ["Transpose", variant, "Transpose"]
    assert_same(wb.compile(after).run(feeds), reference(proto, feeds))


def test_a_pad_beside_a_pool_goes_channels_last():
    text = f"g ({CUBE} x) => (float[3,3,3,4] y) {{ a = Pad(x, pads)  y = MaxPool<kernel_shape=[2,2]>(a) }}"
    proto = parse(text, pads=[0, 0, 1, 0, 0, 0, 0, 2])
    after = lowered(wb.load(proto), feeds := feeds_for(proto), reference(proto, feeds), passes=STEPS)
    assert op_types(after) == ["Transpose", "Pad", "NhwcMaxPool", "Transpose"]


def test_a_pool_that_gives_indices_stays():
    proto = parse(f"g ({CUBE} x) => (y, i) {{ y, i = MaxPool<kernel_shape=[2,2]>(x) }}")
    result = wb.optimize(wb.load(proto), layout="channels_last")
    assert op_types(result.model) == ["MaxPool"]
    assert "indices" in refusals(result)


def test_the_interface_stays_unless_channels_last_inputs_are_asked_for():
    proto = small_network()
    feeds, model = feeds_for(proto), wb.load(proto)
    expected = reference(proto, feeds)
    kept = lowered(model, feeds, expected, layout="channels_last")
    assert list(kept.to_onnx().graph.input) == list(proto.graph.input)
    assert op_types(kept).count("Transpose") == 1

    frames = {"x": feeds["x"].transpose(0, 2, 3, 1)}
    for wanted in (True, ["x"], "x"):
        changed = lowered(model, frames, expected, layout="channels_last", channels_last_inputs=wanted)
        assert "Transpose" not in op_types(changed)
        lowered(changed, frames, expected, layout="channels_last", channels_last_inputs=wanted)  # not turned twice
    assert op_types(lowered(model, frames, expected, channels_last_inputs=True)).count("Transpose") == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layout": "nhwc"}, "channels_last"),
        ({"layout": "channels_last", "stickify": True}, "either stickify or"),
        ({"channels_last_inputs": True}, "No input leads to a convolution"),
        ({"channels_last_inputs": ["x"]}, "for ranks 3 to 5"),
        ({"channels_last_inputs": ["z"]}, "input 'z'"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.optimize(wb.load(parse("g (float[3,3] x) => (float[3,3] y) { y = Relu(x) }")), **options)


def test_only_image_inputs_are_turned():
    text = "g (float[1,3,4,5] x, float[3,4,5] m) => (y) { d = Dropout(x)  a = Sub(d, m)  y = Conv(a, w) }"
    turned = wb.optimize(wb.load(parse(text, w=noise(2, 3, 1, 1))), channels_last_inputs=True).model
    assert [x.shape for x in wb.measure.example_feeds(turned).values()] == [(1, 4, 5, 3), (3, 4, 5)]


def test_a_flag_only_swaps_the_last_two_axes():
    proto = with_ours("g (float[3,3,3] x) => (y) { y = ours.MatMulTN<permA=[1,0,2]>(x, x) }")
    proto.graph.node[0].name = ""
    with pytest.raises(wb.WorkbenchError, match="permA of the MatMulTN node that gives 'y' must swap the last two"):
        wb.load(proto)


def test_a_files_own_definitions_are_not_trusted():
    proto = convolution(4)
    saved, feeds = wb.optimize(wb.load(proto), layout="channels_last").model.to_onnx(), feeds_for(proto)
    saved.functions[0].node[0].attribute[0].ints[:] = [0, 3, 2, 1]
    assert_same(reference(wb.load(saved), feeds), reference(proto, feeds))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mobilenet", "resnet", "unet"])
def test_converted_networks_lose_their_transposes(name, fashion, tmp_path):
    make = {"mobilenet": fashion.to_onnx, "resnet": lambda: resnet(32, 8), "unet": lambda: unet(16, 8)}
    proto = converted(make[name]())
    model, feeds = wb.load(proto), feeds_for(proto)
    expected = reference(proto, feeds)
    assert op_types(model).count("Transpose") >= 2 * op_types(model).count("Conv") > 20

    last, standard = (lowered(model, feeds, expected, layout=layout) for layout in ("channels_last", None))
    assert "Transpose" not in op_types(last)
    assert op_types(standard).count("Transpose") == (2 if name == "unet" else 1)  # its output forces one
    assert not standard.to_onnx().functions
    wb.save(last, tmp_path / "last.onnx")
    assert_same(reference(tmp_path / "last.onnx", feeds), expected, 1e-4)

    for source in (model, last, standard):
        fn = wb.compile(source, {key: array.shape for key, array in feeds.items()})
        assert (fn.report.transposes, fn.fallback_nodes) == ((), [])
        assert_same(fn.run(feeds), expected, 1e-4)


def test_the_imagenet_mobilenet_keeps_one_transpose_or_none(imagenet):
    model = wb.load(converted(onnx.load(imagenet / "mobilenetv2.onnx")))
    assert wb.optimize(model).report.transposes_after == 1
    assert wb.optimize(model, layout="channels_last").report.transposes_after == 0


def test_a_channels_last_model_is_pruned_like_any():
    model, feeds = wb.load(small_network()), feeds_for(small_network())
    last = wb.optimize(model, layout="channels_last").model
    first_pruned, last_pruned = (wb.prune(each, 0.75).model for each in (model, last))
    assert_same(reference(last_pruned, feeds), reference(first_pruned, feeds))
    assert wb.compile(last_pruned).report.layers == wb.compile(first_pruned).report.layers


def test_the_stored_sample_opens():
    """It has a dim order and each kind of our operators. ONNX Runtime runs the definitions that it was saved with."""
    path = DATA / "channels-last-v1.onnx"
    model, feeds = wb.load(path), feeds_for(onnx.load(path))
    assert model.dim_orders == {"x": (0, 2, 3, 1), "m": (1, 0)}
    assert {"DimOrderView", "DimOrderCopy", "NhwcConv", "MatMulNT"} <= set(op_types(model))
    for outputs in (reference(model, feeds), wb.compile(model).run(feeds)):
        assert_same(outputs, reference(path, feeds))
