"""Every size that is folded is the one that ONNX Runtime gives, whatever the axes are called, and if they are empty."""

import copy

import numpy as np
import onnx
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import workbench as wb
from tests.helpers import assert_same, noise, op_types, parse, reference
from tests.passes.random_graphs import RandomGraph
from tests.passes.sized_nodes import KINDS, PLACES, sized_node
from tests.tiers import portion

PLACEHOLDERS = ["?", "None", "-1", "*", "unk", "dynamic", -1]
WAYS = ("optimize", "channels_last", "cpu", "interpreter")
seeds = st.integers(0, 10**6)


def check(proto, feeds, ways=WAYS):
    model, expected = wb.load(proto), reference(proto, feeds)
    for way in ways:
        if way in WAYS[:2]:
            after = wb.optimize(model, layout=None if way == "optimize" else way).model.to_onnx()
            assert list(after.graph.input) == list(proto.graph.input)
            declared = [at for at, value in enumerate(proto.graph.output) if value.HasField("type")]
            assert [after.graph.output[at] for at in declared] == [proto.graph.output[at] for at in declared]
            assert_same(reference(after, feeds), expected, 1e-4)
        else:
            fn = wb.compile(model, {name: feed.shape for name, feed in feeds.items()}, backend=way)
            assert_same(fn.run(feeds), expected, 1e-4)


def runs(proto, feeds):
    try:
        return bool(reference(proto, feeds))
    except Exception:  # its exceptions share no base class
        return False


def renamed(proto, name, chosen=lambda dim: not dim.HasField("dim_value")):
    for value in (*proto.graph.input, *proto.graph.output):
        for dim in filter(chosen, value.type.tensor_type.shape.dim):
            setattr(dim, "dim_param" if isinstance(name, str) else "dim_value", name)
    return proto


@pytest.mark.parametrize("kind", KINDS)
@given(seeds, st.sampled_from(PLACES), st.booleans(), st.sampled_from(WAYS[1:]))
@settings(max_examples=portion(20))
def test_each_folded_size_is_that_of_a_run(kind, seed, place, symbolic, way):
    proto, feeds = sized_node(kind, seed, place, symbolic)
    assume(runs(proto, feeds))
    check(proto, feeds, ["optimize", way])


@given(seeds, st.sampled_from([*PLACEHOLDERS, "N", None]), st.tuples(*[st.sampled_from([0, 1, 2, 3, 5])] * 3))
@settings(max_examples=portion(100))
def test_chains_of_reshapes_on_any_sizes(seed, name, shape):
    assume(seed % 2 or shape.count(0) < 2)  # with two, a Reshape that takes a 0 for "as it was" runs by accident
    rng, sizes, lines = np.random.default_rng(seed), ["a", "b", "c"], []
    for at in range(3):
        axis, order = rng.integers(len(sizes)), rng.permutation(len(sizes)).tolist()
        match rng.integers(5):
            case 0:
                step, sizes = f"Unsqueeze(v{at}, i{axis})", [*sizes[:axis], "i1", *sizes[axis:]]
            case 1:
                step, sizes = f"Transpose<perm={order}>(v{at})", [sizes[each] for each in order]
            case 2 if axis:
                lines.append(f"p{at} = Mul({sizes[axis - 1]}, {sizes[axis]})")
                step, sizes = None, [*sizes[: axis - 1], f"p{at}", *sizes[axis + 1 :]]
            case 3:
                step, sizes = None, [sizes[each] for each in order]
            case _:
                step = f"Abs(v{at})"
        target = ", ".join("m1" if place == axis and seed % 3 == 0 else size for place, size in enumerate(sizes))
        reshape = f"Reshape<allowzero={seed % 2}>(v{at}, t{at})"
        lines += [f"t{at} = Concat<axis=0>({target})", f"v{at + 1} = {step or reshape}"]
    head = "s = Shape(v0)  a = Gather(s, i0)  b = Gather(s, i1)  c = Gather(s, i2)"
    text = f"g (float[A,B,C] v0) => (y, z) {{ {head} {' '.join(lines)}  y = Neg(v3)  z = Shape(y) }}"
    proto, feeds = parse(text, m1=[-1], **{f"i{n}": [n] for n in range(6)}), {"v0": noise(*shape)}
    assume(runs(proto := renamed(proto, name) if name else proto, feeds))
    check(proto, feeds, ["optimize"])


@given(seeds, st.sampled_from(PLACEHOLDERS), st.sampled_from([0, 0, 1, 4]), st.sampled_from(WAYS[1:]))
@settings(max_examples=portion(40))
def test_random_graphs_on_other_sizes_and_empty_ones(seed, name, size, way):
    graph = RandomGraph(2 * seed, spatial=seed % 2)
    old, proto = graph.shapes["x0"][0], graph.model()
    feeds = {x: noise(*(size if n == old else n for n in graph.shapes[x])) for x in graph.inputs}
    for value in proto.graph.output:
        value.ClearField("type")
    assume(runs(renamed(copy.deepcopy(proto), size, lambda dim: dim.dim_value == old), feeds))  # so its sizes fit
    check(renamed(proto, name, lambda dim: dim.dim_value == old), feeds, ["optimize", way])


@pytest.mark.parametrize("name", [*PLACEHOLDERS, "size"])
def test_axes_of_one_name_may_differ(name):
    text = """g (float[a,b] x, float[a,b] z) => (float[1] mean, float[c,d] y) {
        s = Shape(x)  h = Gather(s, i0)  w = Gather(s, i1)  n = Mul(h, w)  f = Cast<to=1>(n)
        total = ReduceSum<keepdims=0>(x)  mean = Div(total, f)  t = Shape(z)  y = Reshape(x, t) }"""
    check(renamed(parse(text, i0=[0], i1=[1]), name), {"x": np.ones((4, 8), "f"), "z": noise(2, 16)})


@pytest.mark.parametrize("name", PLACEHOLDERS)
def test_a_placeholder_ties_no_sizes_of_feeds_together(name):
    model = wb.load(renamed(parse("g (float[n,3,h,w] x, float[n,k] z) => (y, v) { y = Abs(x)  v = Abs(z) }"), name))
    assert [feed.shape for feed in wb.measure.example_feeds(model).values()] == [(1, 3, 224, 224), (1, 32)]
    with pytest.raises(wb.WorkbenchError, match=r"'z'.*must be given"):
        wb.compile(model, {"x": (2, 3, 4, 5)}, backend="interpreter")
    assert wb.compile(model, {"x": (2, 3, 4, 5)})._code.inputs["z"].shape[1] is None


IMAGE = {"x": noise(1, 2, 10, 10)}
CASES = {
    "a fold brings a disputed size to light": (
        "(float[1,2,10,10] x) => (y) { s = Concat<axis=0>(a, b)  r = Resize(x, , s)  y = Add(r, z) }",
        IMAGE,
        {"a": np.float32([1, 1]), "b": np.float32([0.7, 0.7]), "z": noise(7, 7)},
    ),
    "the Reshape that states it is merged with the next": (
        "(float[1,2,10,10] x) => (y) { s = Concat<axis=0>(a, b)  r = Resize(x, , s)  y = Flatten(r) }",
        IMAGE,
        {"a": np.float32([1, 1]), "b": np.float32([0.7, 0.7])},
    ),
    "one that cannot be worked out leaves a branch": (
        """(float[n] x, bool c) => (y) { y = If(c) <
            else_branch = e () => (q) { z = Constant<value_ints=[0]>()  q = Slice(x, z, z) },
            then_branch = t () => (p) { m = Constant<value_ints=[-1]>()  a = Constant<value_ints=[0]>()
                end = Constant<value_ints=[2147483647]>()  p = Slice(x, m, end, a, m) }> }""",
        {"x": noise(3), "c": np.array(True)},
        {},
    ),
    "compiling brings one to light": (
        """(float[1,2,h,w] x) => (y) {
            p = MaxPool<kernel_shape=[3,3], dilations=[2,2], auto_pad="SAME_UPPER">(x)  y = Add(p, z) }""",
        IMAGE,
        {"z": noise(8, 8)},
    ),
    "one leaves a branch": (
        """(float[1,2,h,w] x, bool c) => (y) { y = If(c) <else_branch = e () => (q) { q = Resize(x, , s) },
            then_branch = t () => (p) { k = Constant<value_floats=[1.0, 1.0, 0.7, 0.7]>()  p = Resize(x, , k) }> }""",
        IMAGE | {"c": np.array(True)},
        {"s": np.float32([1, 1, 0.7, 0.7])},
    ),
    "a transposed convolution of no inferred rank": (
        "(float[1,2,10,10] x) => (y, s) { y = ConvTranspose<strides=[2,2], output_shape=[20,9]>(x, w)  s = Shape(y) }",
        IMAGE,
        {"w": noise(2, 3, 2, 2)},
    ),
    "a shape goes through a narrow type": (
        """(float[3,301] x) => (y) {
            s = Shape(x)  b = Cast<to=2>(s)  i = Cast<to=7>(b)  c = ConstantOfShape(i)  y = Shape(c) }""",
        {"x": noise(3, 301)},
        {},
    ),
    "a shape is reversed": (
        """(float[2,n] x) => (y) {
            s = Shape(x)  r = Slice(s, m1, end, i0, m1)  c = ConstantOfShape(r)  y = Shape(c) }""",
        {"x": noise(2, 3)},
        {"m1": [-1], "end": [2**63 - 1], "i0": [0]},
    ),
    "PyTorch's unbind": (
        "(float[7,2] x) => (y) { s = SplitToSequence<keepdims=0>(x, one)  v = SequenceAt(s, one)  y = Shape(v) }",
        {"x": noise(7, 2)},
        {"one": 1},
    ),
    "stale annotations": (
        "(float[n,4] x) => (float[1,4] y, s) <float[1,4] a> { a = Abs(x)  y = Neg(a)  s = Shape(y) }",
        {"x": noise(5, 4)},
        {},
    ),
    "negative sizes are not multiplied": (
        "(float[-1,-1] x) => (y) { a = Identity(x)  f = Flatten<axis=0>(a)  y = Shape(f) }",
        {"x": noise(5, 4)},
        {},
    ),
    "a loop that never turns": (
        """(float[4] x, int64 n) => (y, z) { y, z = Loop(n, , x) <body = b (int64 i, bool c, float[4] v)
            => (bool d, float[4] u, float[4] w) { d = Identity(c)  u = Neg(v)  w = Abs(v) }> }""",
        {"x": noise(4), "n": np.array(0)},
        {},
    ),
    "no rows are left": (
        """(float[2,3,4] x, bool[2] kept) => (y, m) {
            r = Compress<axis=0>(x, kept)  y = MatMul(r, w)  m = ReduceMean<axes=[0]>(r) }""",
        {"x": noise(2, 3, 4), "kept": np.zeros(2, bool)},
        {"w": noise(4, 3)},
    ),
    "an empty operand of a Concat has any shape": (
        """(float[?,?] x, float[?,?] z) => (y) { c = Concat<axis=0>(x, z)
            s = Shape(x)  t = Shape(c)  a = Gather(s, i)  b = Gather(t, i)  y = Sub(a, b) }""",
        {"x": noise(0, 0), "z": noise(3, 4)},
        {"i": [1]},
    ),
    "no detections": (
        "(float[n,m] x) => (float[n,1,1,m] y) { a = Unsqueeze(x, one)  y = Unsqueeze(a, one) }",
        {"x": noise(0, 4)},
        {"one": [1]},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_cases(case):
    text, feeds, constants = CASES[case]
    check(parse(f"g {text}", **constants), feeds, WAYS[:2] if "Concat has" in case else WAYS)


def test_a_saved_function_keeps_the_shape_of_a_loop_that_never_turns(tmp_path):
    text, feeds, _ = CASES["a loop that never turns"]
    wb.compile(wb.load(parse(f"g {text}"))).save(tmp_path / "f")
    assert wb.runtime.load(tmp_path / "f").run(feeds)["z"].shape == (0, 4)


def test_the_tensors_of_a_sequence_may_differ():
    text = """g (seq(float[n]) x) => (y) {
        a = SequenceAt(x, i0)  b = SequenceAt(x, i1)  s = Shape(a)  t = Shape(b)  y = Concat<axis=0>(s, t) }"""
    model = wb.optimize(wb.load(parse(text, i0=0, i1=1))).model
    assert reference(model, {"x": [noise(2), noise(3)]})["y"].tolist() == [2, 3]


def test_kernels_take_what_follows_a_disputed_size():
    text = "g (float[1,2,10,10] x) => (y) { r = Resize(x, , s)  c = Conv(r, w)  q = Resize(c, , t)  y = Conv(q, w) }"
    proto = parse(text, s=np.float32([1, 1, 0.7, 1]), t=np.float32([1, 1, 1, 0.9]), w=noise(2, 2, 1, 1))
    fn = wb.compile(wb.load(proto))
    assert_same(fn.run(IMAGE), reference(proto, IMAGE))
    assert not {"c", "y"} & set(fn.fallback_nodes)
    assert op_types(wb.optimize(wb.load(proto)).model) == ["Resize", "Conv", "Resize", "Conv"]


def test_sizes_that_nobody_disputes_still_fold():
    text = """g (float[1,2,10,10] x) => (y) {
        r = Resize(x, , s)  p = MaxPool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(r)  y = Shape(p) }"""
    model = wb.optimize(wb.load(parse(text, s=np.float32([1, 1, 1.5, 2])))).model
    assert op_types(model) == ["Identity"]
    assert reference(model, IMAGE)["y"].tolist() == [1, 2, 7, 10]


def test_an_empty_operand_of_lower_rank_is_stickified():
    proto, feeds = (
        parse("g (float[2,3,0] x, float[0] z) => (y) { y = Add(x, z) }"),
        {"x": noise(2, 3, 0), "z": noise(0)},
    )
    model = wb.optimize(wb.load(proto), stickify=True).model
    assert_same(wb.compile(model, backend="interpreter").run(feeds), reference(proto, feeds))


@pytest.mark.parametrize("opset", [18, 20])
def test_the_deprecated_group_normalisation(opset):
    text = "g (float[1,4,3,3] x) => (float[1,4,3,3] y) { y = GroupNormalization<num_groups=2>(x, s, b) }"
    check(proto := parse(text, opset, s=noise(2), b=noise(2, seed=1)), {"x": noise(1, 4, 3, 3)})
    proto.graph.node[0].attribute.append(onnx.helper.make_attribute("groups", 2))
    with pytest.raises(wb.WorkbenchError, match="groups"):
        wb.load(proto)


@pytest.mark.parametrize("sizes", ["s", "joined"])
def test_a_resize_to_sizes_that_are_fed_compiles(sizes):
    text = f"""g (float[1,1,2,2] x, int64[2] s, int64[1] h) => (float[n,c,a,b] y) {{ joined = Concat<axis=0>(h, h)
        y = Resize<axes=[2,3], keep_aspect_ratio_policy="not_larger">(x, , , {sizes}) }}"""
    proto, feeds = parse(text, 19), {"x": noise(1, 1, 2, 2), "s": np.int64([7, 8]), "h": np.int64([5])}
    assert_same(wb.compile(wb.load(proto)).run(feeds), reference(proto, feeds))
