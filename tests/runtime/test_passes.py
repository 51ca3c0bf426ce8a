"""Compiling runs the passes that it is given."""

import gc
import random
import weakref

import numpy as np
import onnx
import pytest

import workbench as wb
from tests.helpers import DATA, assert_same, feeds_for, noise, parse, reference
from tests.passes.random_graphs import RandomGraph
from tests.runtime.networks import BACKENDS, NETWORKS, block, check, edited, failing_at
from tests.tiers import portion

REQUIRED = [
    "dead-nodes",
    "standard-operators",
    "fold-shapes",
    "expand-fused-operators",
    "join-integers",
    "dequantise-weights",
    "weight-to-the-right",
    "scale-the-queries",
    "state-sizes",
]


def compiled(fn, resized=False):
    code = (fn._resizer.general() or next(iter(fn._resizer._others.values()))).code if resized else fn._code
    return [node.op_type for node in code.source.model.graph]


def ran(fn):
    return {each.name: each.rewrites for each in fn.report.passes}


@pytest.mark.parametrize("compile", [wb.compile, wb.compile_without_constants])
@pytest.mark.parametrize(("name", "op_type"), [("fold-batch-norm", "BatchNormalization"), ("fold-pad", "Pad")])
def test_a_pass_that_is_off_leaves_its_node(compile, name, op_type):
    usual, without = (compile(wb.load(block(0)), disable=disable) for disable in (None, [name]))
    assert (op_type in compiled(usual), op_type in compiled(without)) == (False, True)
    assert (ran(usual)[name], name in ran(without)) == (1, False)
    assert op_type != "Pad" or len(without.bundle.steps) > len(usual.bundle.steps)
    without.collect_constants(wb.load(block(1)))
    check(without.run, block(1))
    check(without.run, block(1), batch=2)
    assert op_type in compiled(without, resized=True)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("network", NETWORKS)
def test_with_no_passes_only_the_required_ones_run(network, backend, tmp_path):
    fn = wb.compile(wb.load(network(1)), passes=[], backend=backend)
    assert [(each.name, each.required) for each in fn.report.passes] == [(name, True) for name in REQUIRED]
    check(fn.run, network(1))
    fn.save(tmp_path / "f.wbf")
    loaded = wb.runtime.load(tmp_path / "f.wbf")
    assert (compiled(loaded), ran(loaded)) == (compiled(fn), ran(fn))
    loaded.collect_constants(wb.load(network(2)))
    check(loaded.run, network(2))


def test_the_report_gives_the_order_and_can_be_given_back():
    model = wb.load(block(0))
    fn = wb.compile_without_constants(model, passes=["fold-pad", "dead-nodes", "simplify-shapes"])
    assert list(ran(fn)) == ["fold-pad", "dead-nodes", "simplify-shapes", *REQUIRED[1:]]
    assert [each.name for each in fn.report.passes if each.required] == REQUIRED
    assert ran(wb.compile_without_constants(model, passes=ran(fn))) == ran(fn)
    assert "Required" in str(fn.report)


def test_options_reach_the_passes():
    proto = parse("g (float[9000] x) => (float[9000] y) { e = Expand(c, n) y = Add(x, e) }", c=noise(1), n=[9000])
    for options, expected in [(None, ["Add"]), ({"fold-constants": {"node_growth": 100}}, ["Expand", "Add"])]:
        fn = wb.compile(wb.load(proto), options=options)
        assert compiled(fn) == expected
        check(fn.run, proto)


def test_shapes_are_folded_in_any_case_and_a_constant_node_is_no_step():
    text = """g (float[N,2,3] x) => (y) {
        n = Shape<end=1>(x)  rest = Constant<value_ints = [6]>()  to = Concat<axis=0>(n, rest)  r = Reshape(x, to)
        k = Constant<value_float = 2.0>()  minus = Neg(k)  y = Mul(r, minus) }"""
    fn = wb.compile(wb.load(proto := parse(text)), {"x": (1, 2, 3)}, passes=[])
    assert compiled(fn) == ["Reshape", "Neg", "Mul"]
    check(fn.run, proto)


def test_a_padded_quantised_convolution_needs_no_other_pass():
    text = """g (float[1,4,6,6] x) => (y) { d = DequantizeLinear<axis=0>(w, s, z)  y = Conv<pads=[1,1,1,1]>(x, d) }"""
    w, z = (20 * noise(8, 4, 3, 3)).astype(np.int8), np.arange(8, dtype=np.int8)
    fn = wb.compile(wb.load(proto := parse(text, w=w, s=abs(noise(8)), z=z)), passes=[])
    assert (compiled(fn), fn.fallback_nodes) == (["Conv"], [])
    check(fn.run, proto)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        *[({"disable": [name]}, f"Compiling requires the pass '{name}'") for name in REQUIRED],
        ({"passes": ["channels-last-operators"]}, "cannot run .*layout='channels_last'"),
        ({"passes": ["lower-to-sticks"]}, "cannot run .*stickify=True"),
        ({"passes": ["scrub"]}, "cannot run .*wb.optimize"),
        ({"disable": ["fold-pads"]}, "Did you mean 'fold-pad'"),
        ({"options": {"fold-constants": {"growth": 3}}}, "Did you mean 'node_growth'"),
    ],
)
def test_what_cannot_be_obeyed_is_refused(given, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.compile(wb.load(block(0)), **given)


def test_a_required_pass_does_not_hide_a_users():
    wb.passes.define("state-sizes")(lambda node, edit: None)
    with pytest.raises(wb.WorkbenchError, match="by another name"):
        wb.compile(wb.load(block(0)), passes=["state-sizes"])


@pytest.mark.slow
def test_any_passes_in_any_order():
    names = [*wb.passes.available(), "skip-dim-order", "legalise-tiles"]
    for seed in range(portion(20)):
        proto, draw = RandomGraph(6000 + seed, spatial=True).model(), random.Random(seed)
        passes, feeds = draw.sample(names, draw.randint(0, len(names))), feeds_for(proto)
        fn = wb.compile(wb.load(proto), passes=passes, backend=BACKENDS[seed % 4 > 0])
        assert_same(fn.run(feeds), reference(proto, feeds), 1e-4)


def divided(seed=0):
    """The divisor is folded from a weight, by an operator with no lazy form."""
    text = "g (float[N,8] x) => (float[N,400] y) { a = MatMul(x, w)  s = Softmax(d)  y = Div(a, s) }"
    return parse(text, w=noise(8, 400, seed=seed), d=noise(400))


@pytest.fixture
def multiply():
    @wb.passes.define("multiply")
    def rule(node, edit, *, least_rows=1):
        if node.op_type != "Div" or node.inputs[0].shape[0] < least_rows:
            return None
        if (divisor := edit.constant(node.inputs[1])) is None:
            return edit.decline("no constant")
        return edit.replace(edit.add("Mul", node.inputs[0], 1 / divisor))

    return {"passes": ["multiply", "fold-constants"]}


@pytest.mark.parametrize("compile", [wb.compile, wb.compile_without_constants])
def test_a_weight_that_a_pass_has_read_cannot_be_swapped_and_the_others_can(multiply, compile, tmp_path):
    fn = compile(wb.load(divided()), **multiply)
    assert (compiled(fn), ran(fn)["multiply"]) == (["MatMul", "Mul"], 1)
    fn.save(tmp_path / "f.wbf")
    for each in (fn, wb.runtime.load(tmp_path / "f.wbf")):
        each.collect_constants(wb.load(divided(1)))
        with pytest.raises(wb.WorkbenchError, match="a pass of your own read 'd'"):
            each.collect_constants(edited(divided(), d=noise(400, seed=1)))
        check(each.run, divided(1))


def test_version_2_opens():
    fn, proto = wb.runtime.load(DATA / "functions" / "read-v2.wbf"), onnx.load(DATA / "functions" / "read.onnx")
    assert ran(fn)["multiply"] == 1
    fn.collect_constants(wb.load(proto))
    check(fn.run, proto)
    with pytest.raises(wb.WorkbenchError, match="read 'd'"):
        fn.collect_constants(edited(proto, d=np.ones(4, np.float32)))


def test_only_what_a_pass_asks_for_is_read(multiply):
    fn = wb.compile_without_constants(failing_at(divided(), "w", AssertionError("read")), **multiply)
    assert compiled(fn) == ["MatMul", "Mul"]
    wb.passes.define("peek")(lambda node, edit: node.inputs[1].const_value.numpy() and None)
    with pytest.raises(wb.WorkbenchError, match=r"'peek' failed .* 'w' out. Read it with edit.constant"):
        wb.compile(wb.load(divided()), passes=["peek"])


def test_other_sizes_get_the_pass_as_it_was_and_the_model_is_let_go(multiply):
    model = wb.load(divided())
    fn, weight = wb.compile(model, **multiply), weakref.ref(model._ir.graph.initializers["d"].const_value)
    del model
    gc.collect()
    assert weight() is None
    wb.passes.define("multiply")(lambda node, edit: 1 / 0)
    fn.collect_constants(wb.load(divided(1)))
    check(fn.run, divided(1), batch=3)
    assert compiled(fn, resized=True) == ["MatMul", "Mul"]


def test_a_weight_that_a_pass_reads_only_for_other_sizes(multiply):
    fn = wb.compile(wb.load(divided()), **multiply, options={"multiply": {"least_rows": 3}})
    check(fn.run, divided(), batch=2)
    with pytest.raises(wb.WorkbenchError, match=r"'multiply' .* reads the weight 'd', .* Compile with shapes="):
        fn.run({"x": noise(3, 8)})


def test_on_devices(multiply):
    host = wb.runtime.Provisioner([wb.runtime.Device("board", memory=1e6)])
    host.add("net", wb.load(divided()), **multiply)
    with pytest.raises(wb.WorkbenchError, match="read 'd'"):
        host.collect_constants("net", edited(divided(), d=noise(400, seed=1)))
    check(lambda feeds: host.run("net", feeds), divided())
