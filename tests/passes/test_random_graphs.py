"""Seeded random graphs: the reference result always, and no more bytes transposed than ONNX Runtime leaves."""

import random

import onnx
import pytest

import workbench as wb
from tests.helpers import assert_same, feeds_for, reference
from tests.passes.random_graphs import RandomGraph, as_onnxruntime_leaves_it, bytes_transposed
from tests.tiers import portion

LAYOUT_PASSES = ["contiguous-inside", "copies-to-permutes", "channels-last-operators", "batched-matmul-flags"]


def checked(proto, model, **options):
    result = wb.optimize(model, **options)
    after, feeds = result.model.to_onnx(), feeds_for(proto)
    onnx.checker.check_model(after, full_check=True)
    assert (list(after.graph.input), list(after.graph.output)) == (list(proto.graph.input), list(proto.graph.output))
    assert_same(reference(after, feeds), reference(proto, feeds), 1e-4)
    return result


def batches(count, size=25):
    seeds = range(portion(count))
    return pytest.mark.parametrize("seeds", [seeds[start : start + size] for start in seeds[::size]], ids=str)


@batches(400)
def test_never_more_bytes_than_onnxruntime(seeds):
    for seed in seeds:
        proto = RandomGraph(seed, spatial=seed % 4 >= 2).model()
        result = checked(proto, wb.load(proto))
        after = result.model.to_onnx()
        assert bytes_transposed(after) <= bytes_transposed(as_onnxruntime_leaves_it(proto)), seed
        assert not after.functions
        explained = {each.node for each in result.report.refusals if each.pass_name == "move-transposes"}
        assert explained == {node.name for node in after.graph.node if node.op_type == "Transpose"}, seed
        assert wb.optimize(result.model).report.rewrites == (), seed


@batches(150)
def test_channels_last_and_back(seeds):
    for seed in seeds:
        proto = RandomGraph(1000 + seed, spatial=True).model()
        result = checked(proto, wb.load(proto), layout="channels_last")
        lowered, spatial = result.model, ("Conv", "MaxPool", "AveragePool", "BatchNormalization")
        spared = {each.node for each in result.report.refusals if "beside an int8 quantiser" in each.detail}
        assert {node.name for node in lowered.to_onnx().graph.node if node.op_type in spatial} <= spared, seed
        assert not checked(proto, wb.load(lowered.to_onnx())).model.to_onnx().functions, seed


@batches(100)
def test_any_passes_in_any_order(seeds):
    names = [*wb.passes.available(), *LAYOUT_PASSES, "skip-dim-order"]
    for seed in seeds:
        proto, draw = RandomGraph(2000 + seed, spatial=True).model(), random.Random(seed)
        checked(proto, wb.load(proto), passes=draw.sample(names, draw.randint(1, len(names))))


@batches(50)
def test_with_sizes_that_are_not_static(seeds):
    for seed in seeds:
        static, draw = RandomGraph(3000 + seed, spatial=True).model(), random.Random(seed)
        proto, feeds = onnx.ModelProto.FromString(static.SerializeToString()), feeds_for(static)
        for info in (*proto.graph.input, *proto.graph.output):
            for axis, dim in enumerate(info.type.tensor_type.shape.dim):
                if draw.random() < 0.4:
                    dim.dim_param = f"{info.name}_{axis}"
        for layout in (None, "channels_last"):
            after = wb.optimize(wb.load(proto), layout=layout).model
            assert_same(reference(after, feeds), reference(static, feeds), 1e-4)


@batches(50)
def test_inside_a_branch(seeds):
    for seed in seeds:
        plain = RandomGraph(4000 + seed, spatial=True).model()
        proto = onnx.ModelProto.FromString(plain.SerializeToString())
        graph, split = proto.graph, len(plain.graph.node) // 2
        inner = {name for node in graph.node[split:] for name in node.output}
        results = [info for info in graph.output if info.name in inner]
        branch = onnx.helper.make_graph(graph.node[split:], "branch", [], results)
        for info in results:
            info.name += "_chosen"
        del graph.node[split:]
        graph.input.append(onnx.helper.make_tensor_value_info("which", onnx.TensorProto.FLOAT, []))
        graph.node.add().CopyFrom(onnx.helper.make_node("Cast", ["which"], ["if"], to=onnx.TensorProto.BOOL))
        names = [info.name for info in results]
        graph.node.append(onnx.helper.make_node("If", ["if"], names, then_branch=branch, else_branch=branch))
        after, feeds = wb.optimize(wb.load(proto), layout=[None, "channels_last"][seed % 2]).model, feeds_for(proto)
        assert_same(reference(after, feeds), reference(proto, feeds), 1e-4)


@batches(50)
def test_compiled_with_any_dim_orders(seeds):
    for seed in seeds:
        proto, draw = RandomGraph(5000 + seed, spatial=True).model(), random.Random(seed)
        feeds = feeds_for(proto)
        expected = reference(proto, feeds)
        ranks = {name: array.ndim for name, array in (feeds | expected).items() if draw.random() < 0.5}
        orders = {
            n: draw.choice([draw.sample(range(r), r), *["channels_last"] * (r in (3, 4, 5))]) for n, r in ranks.items()
        }
        model = wb.load(proto).with_dim_order(orders)
        lowered = wb.optimize(model, layout="channels_last").model
        assert lowered.dim_orders == model.dim_orders
        assert_same(reference(lowered, feeds), expected, 1e-4)
        for source, options in [
            (model, {"layout": draw.choice([None, "channels_first", "channels_last"])}),
            (lowered, {"backend": draw.choice(["cpu", "interpreter"])}),
        ]:
            outputs = wb.compile(source, **options).run(feeds)
            assert_same(outputs, expected, 1e-4)
            for name in outputs.keys() & model.dim_orders.keys():
                assert outputs[name].transpose(model.dim_orders[name]).flags.c_contiguous, seed
