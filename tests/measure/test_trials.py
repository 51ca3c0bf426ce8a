"""Made-up inputs, and the differences that they must bring out."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb
from tests.helpers import noise, parse, reference
from workbench.measure._quality import checker, compare


def load(text, opset=17, **weights):
    return wb.load(parse(f"g {text}", opset, **weights))


def branching(inputs, condition, other="Neg(x)", x="8", opset=17):
    numbers = "zero = Constant<value_float=0.0>() one = Constant<value_int=1>() rate = Constant<value_int=16000>()"
    then, otherwise = f"a () => (float[{x}] p) {{ p = Relu(x) }}", f"b () => (float[{x}] q) {{ q = {other} }}"
    branches = f"then_branch = {then}, else_branch = {otherwise}"
    head = f"(float[{x}] x{', ' * bool(inputs)}{inputs}) => (float[{x}] y)"
    return load(f"{head} {{ {numbers} {condition} y = If(c) <{branches}> }}", opset)


def define_slip():
    wb.passes.define("slip")(lambda n, e: e.replace(e.add("Abs", n.inputs[0])) if n.op_type == "Neg" else None)


@pytest.mark.parametrize(("dtype", "number"), [("i4", 20_000), ("i8", 2**62), ("u8", 2**63), ("i8", -(2**62))])
def test_integers_are_compared_exactly(dtype, number):
    same, other = (compare({"y": np.array([number + d], dtype)}, {"y": np.array([number], dtype)}) for d in (0, 1))
    assert (same, other["agrees"], other["error"] > 0) == ({"error": 0, "agrees": True}, False, True)


def test_a_quantised_models_token_numbers_are_exact_too():
    text = "(float[4] x, int64[4] n) => (y, m) { q = QuantizeLinear(x, s) y = DequantizeLinear(q, s) m = Neg(n) }"
    model, feeds = load(text, s=np.float32(0.01)), {"x": abs(noise(4)), "n": np.full(4, 20_000)}
    check, right = checker(model, feeds), reference(model, feeds)
    assert check(right | {"y": right["y"] + 0.01})["agrees"]
    assert not check(right | {"m": right["m"] + 1})["agrees"]


@pytest.mark.parametrize("masked", [-1e4, -1e9, np.finfo("f").min])
def test_a_masked_score_does_not_hide_the_others(masked):
    expected = {"y": np.float32([0.5, 0.2, masked])}
    assert not compare({"y": np.float32([0.5, 0.3, masked])}, expected)["agrees"]
    assert compare({"y": np.float32([0.5, 0.2, masked * (1 - 1e-6)])}, expected)["agrees"]


@given(st.integers(1, 300), st.integers(1, 300), st.sampled_from(["int32", "int64", "uint8"]), st.integers(0, 1))
def test_indices_are_spread_over_the_smallest_axis_that_they_index(first, second, dtype, axis):
    text = f"""({dtype}[2,8] ids, float[{second},{second}] x) => (a, b) {{
        wide = Cast<to=7>(ids) flat = Flatten(wide) a = Gather(table, flat)
        r = Relu(x) b = Gather<axis={axis}>(r, wide) }}"""
    feeds = wb.measure.example_feeds(model := load(text, table=noise(first, 2)))
    reference(model, feeds)
    assert len(np.unique(feeds["ids"])) == min(first, second, 16)


def test_a_text_models_inputs():
    text = """(int64[N,L] input_ids, int64[N,L] token_type_ids, int64[N,L] attention_mask) => (y) {
        w = Gather(words, input_ids) t = Gather(types, token_type_ids) n = CumSum(attention_mask, one)
        p = Gather(places, n) y = Sum(w, t, p) }"""
    model = load(text, words=noise(1000, 2), types=noise(2, 2), places=noise(33, 2), one=np.int64(1))
    feeds = wb.measure.example_feeds(model, {"input_ids": (3, 32)})
    reference(model, feeds)
    assert (len(np.unique(feeds["input_ids"])), np.unique(feeds["token_type_ids"]).tolist()) == (96, [0, 1])
    mask = feeds["attention_mask"]
    assert (mask[:, :16].min(), mask[:, -1].max(), np.diff(mask).max()) == (1, 0, 0)


@pytest.mark.parametrize(
    ("inputs", "right", "wrong"),
    [
        ("int64[3] n", "y = Reshape(x, n)", "r = Reshape(x, n) y = Neg(r)"),
        ("int64[1] n", "y, i = TopK(x, n)", "y, i = TopK(x, one)"),
        ("int64[1] a, int64[1] b", "y = Slice(x, a, b)", "y = Slice(x, one, b)"),
        ("int64[2] n", "y = Tile(x, n)", "y = Identity(x)"),
        ("int64[2] n", "y = ConstantOfShape(n)", "m = Min(n, one) y = ConstantOfShape(m)"),
        ("int64[8] a, int64[8] b", "y = Div(a, b)", "y = Identity(a)"),
        ("int32[8] n", "y = Abs(n)", "y = Identity(n)"),
        ("int64[1] t", "y = Cast<to=1>(t)", "f = Cast<to=1>(t) y = Mul(f, f)"),
        ("uint8[64] n", "y = Cast<to=1>(n)", "s = Cast<to=3>(n) y = Cast<to=1>(s)"),
        (
            "int64[4] n",
            "m = Add(n, one) y = Gather(x, m)",
            "m = Mul(n, n) k = Add(m, one) j = Min(k, five) y = Gather(x, j)",
        ),
        ("int64[4] n", "u = Unique(n) y = Gather(x, u)", "u = Unique(one) y = Gather(x, u)"),
        ("int64[6,8] keep", "f = Cast<to=1>(keep) y = Mul(x, f)", "y = Identity(x)"),
        ("bool[6,1] real", "n = Neg(x) y = Where(real, x, n)", "y = Identity(x)"),
        ("bool on", "n = Neg(x) y = Where(on, x, n)", "y = Identity(x)"),
        ("int64[8] n", "e = Equal(n, pad) y = Where(e, one, n)", "y = Identity(n)"),
    ],
)
def test_integers_are_valid_and_varied(inputs, right, wrong):
    numbers = {"one": [1], "five": [5], "pad": [50256]}
    right, wrong = (load(f"(float[6,8] x, {inputs}) => (y) {{ {body} }}", **numbers) for body in (right, wrong))
    assert reference(right, wb.measure.example_feeds(right))["y"].size
    assert (wb.diff(right, right).agrees, wb.diff(right, wrong).agrees) == (True, False)


@pytest.mark.parametrize("rows", [slice(10, None), 0, 12_345, -1])
def test_any_wiped_row_of_a_table_shows(rows):
    table, text = noise(30_000, 4), "(int64[1,16] ids) => (float[1,16,4] y) { y = Gather(table, ids) }"
    wiped = table.copy()
    wiped[rows] = 0
    found = wb.diff(load(text, table=table), load(text, table=wiped))
    assert (found.agrees, found.first.name) == (False, "y")


@pytest.mark.parametrize(
    ("inputs", "condition", "x"),
    [
        ("bool c", "", "8"),
        ("bool a, bool b", "c = Or(a, b)", "8"),
        ("int64 n", "e = Equal(n, rate) c = Not(e)", "8"),
        ("bool a, int64 n", "e = Equal(n, rate) d = Not(e) c = Or(a, d)", "8"),
        ("", "m = ReduceMax<keepdims=0>(x) c = Greater(m, zero)", "8"),
        ("", "n = Size(x) c = Equal(n, one)", "N"),
        ("", "n = Size(x) c = Greater(n, one)", "1,L"),
    ],
)
def test_the_other_branch_is_tried(inputs, condition, x):
    right, wrong = (branching(inputs, condition, other, x) for other in ("Neg(x)", "Exp(x)"))
    assert (wb.diff(right, right).agrees, wb.diff(right, right).not_run) == (True, None)
    found = wb.diff(right, wrong)
    assert found.agrees is False
    assert f"differ with {found.differs_with}" in str(found)


@pytest.mark.parametrize("opset", [13, 21])
def test_a_branch_that_nothing_reaches_is_named(opset):
    model = branching("", "m = ReduceL2<keepdims=0>(x) c = GreaterOrEqual(m, zero)", opset=opset)
    found = wb.diff(model, model)
    assert found.agrees is None
    assert found.not_run.startswith("The else_branch of the If node 'y' was not run")
    with pytest.warns(UserWarning, match="else_branch of the If node 'y'"):
        assert wb.measure.find_fault(model) is None


@pytest.mark.parametrize(
    ("condition", "x"), [("c = Less(one, rate)", "8"), ("s = Shape(x) n = Gather(s, one) c = Less(n, rate)", "N,8")]
)
def test_a_branch_that_can_never_run_is_not_missed(condition, x):
    model = branching("", condition, x=x)
    assert wb.diff(model, wb.optimize(model).model).agrees


def test_given_feeds_are_the_only_ones():
    right, wrong = branching("bool c", ""), branching("bool c", "", "Exp(x)")
    on, off = ({"x": noise(8), "c": np.array(c)} for c in (True, False))
    found = wb.diff(right, wrong, feeds=on)
    assert (found.agrees, "else_branch" in found.not_run, "untried" in str(found)) == (True, True, True)
    assert wb.diff(right, wrong, feeds=[on, off]).differs_with == "the feeds numbered 2"
    assert wb.diff(right, right, feeds=[on, off]).not_run is None


INNER = "If(c) <then_branch = a () => (float[2] p) { p = Relu(v) }, else_branch = b () => (float[2] q) { q = Neg(v) }>"


@pytest.mark.parametrize(
    "body",
    [
        "y = Loop(n, , row) <body = l (int64 i, bool go, float[2] v) => (bool on, float[2] w) "
        f"{{ on = Identity(go) w = {INNER} }}>",
        "y = Scan(x) <num_scan_inputs = 1, scan_output_axes = [1], "
        f"body = s (float[2] v) => (float[2] w) {{ w = {INNER} }}>",
        f'y = own.F(c, row) }} <domain: "own", opset_import: ["": 17]> F (c, v) => (w) {{ w = {INNER}',
    ],
    ids=["Loop", "Scan", "function"],
)
def test_branches_inside_others(body):
    proto = parse(f"g (float[3,2] x, float[2] row, int64 n, bool c) => (y) {{ {body} }}")
    proto.opset_import.add(domain="own", version=1)
    model, feeds = wb.load(proto), {"x": noise(3, 2), "row": noise(2), "n": np.array(2), "c": np.array(False)}
    assert wb.diff(model, model).agrees
    assert wb.diff(model, model, feeds=feeds).not_run.startswith("The then_branch")
    if "Loop" in body:
        assert wb.diff(model, model, feeds=feeds | {"n": np.array(0)}).not_run.startswith("The body of the Loop")


def test_a_wrong_rewrite_in_the_other_branch_is_found():
    define_slip()
    fault = wb.measure.find_fault(branching("bool c", ""), passes=["slip"])
    assert (fault.pass_name, fault.op_type, fault.differs_with) == ("slip", "Neg", "'c' = False")


def test_outputs_that_are_all_nan_do_not_agree():
    right, wrong = (load(f"(float[8] x) => (y) {{ m = ReduceMin(x) y = {op}(m) }}") for op in ("Sqrt", "Log"))
    assert wb.diff(right, wrong).agrees is False
    hollow = load("(float[8] x) => (y) { z = Sub(x, x) y = Div(z, z) }")
    assert (wb.diff(hollow, hollow).agrees, "'y' was empty or NaN" in wb.diff(hollow, hollow).not_run) == (None, True)
