"""Kernels that a user defines."""

import numpy as np
import onnx
import pytest
from onnx.defs import OpSchema

import workbench as wb
from tests.backends.test_tensors import check, graph
from tests.helpers import assert_same, noise, parse, reference


def softsign(b, y, x):
    for row in b.tasks(x.rows):
        for column, lanes in b.pieces(x.columns, b.lanes):
            v = x.load((row, column), lanes)
            y.store((row, column), v / (1 + abs(v)))


def matmul(b, y, x, w):
    for row in b.tasks(y.rows):
        for column, lanes in b.pieces(y.columns, b.lanes):
            total = b.variable(b.zeros(lanes))
            for k in b.range(0, x.columns):
                total.add_product(x.splat((row, k), lanes), w.load((k, column), lanes))
            y.store((row, column), total.get())


@pytest.mark.parametrize("shape", [(), (5,), (2, 3, 37)])
def test_it_takes_the_place_of_the_fallback(shape):
    wb.kernels.define("Softsign")(softsign)
    check("y = Softsign(x)", {"x": np.asarray(noise(*shape))}, options={"threads": 2})


@pytest.mark.parametrize("options", [{}, {"sparse": True, "threads": 3}])
def test_it_joins_the_one_call_and_has_an_epilogue(options):
    wb.kernels.define("Softsign")(softsign)
    body = "a = Conv(x, w)  s = Softsign(a)  t = Add(s, a)  r = Relu(t)  y = Conv(r, w)"
    fn = check(body, {"x": noise(2, 8, 5, 21)}, 1e-5, options, w=noise(8, 8, 1, 1))
    assert len(fn._code.stages) == 1
    assert (fn.kernels["s"].kind, fn.kernels["s"].nodes) == ("softsign", ("s", "t", "r"))
    assert "abs(" in fn.kernels["s"].loops
    assert fn.kernels["s"].ms > 0


def test_it_can_replace_ours_for_some_nodes_and_be_removed(tmp_path):
    own = wb.kernels.define("MatMul", when=lambda node: node.name == "a")(matmul)
    body, feeds, w = "a = MatMul(x, w)  y = MatMul(a, w)", {"x": noise(2, 3, 21)}, noise(21, 21)
    fn = check(body, feeds, w=w)
    assert [kernel.schedule.kernel for kernel in fn.kernels] == ["own", "product"]
    own.remove()
    fn.save(path := tmp_path / "f.wbf")
    assert [kernel.schedule.kernel for kernel in wb.runtime.load(path).kernels] == ["product"] * 2
    assert_same(wb.runtime.load(path).run(feeds), fn.run(feeds))
    assert fn.with_schedules({}).kernels[0].kind == "matmul"


def test_an_edited_kernel_is_not_served_from_the_cache():
    model = wb.load(graph("y = Sin(x)", feeds := {"x": np.ones((1, 1), np.float32)}))
    for factor in (2, 3):
        wb.kernels.define("Sin")(lambda b, y, x: y.store((0, 0), x.load((0, 0)) * factor))  # noqa: B023
        assert wb.compile(model).run(feeds)["y"].item() == factor


def twice(b, y, x):
    for row in b.tasks(x.rows):
        y.store((row, 0), b.zeros(5))
        with b.when(row > 0):
            y.store((row, 0), b.zeros(5) + 7)
        y.store((row, 0), x.load((row, 0), 5))


def triangle(b, y, x):
    """Its last row's inner loop is empty, and would read past the end."""
    for row in b.tasks(x.rows):
        total = b.variable(b.zeros(5))
        for _ in b.range(row + 1, x.rows):
            total.add(x.load((row + 1, 0), 5))
        y.store((row, 0), total.get())


def branching(b, y, x):
    for row in b.tasks(x.rows):
        for column in b.range(0, x.columns):
            y.store((row, column), b.zeros(1))
            with b.when((v := x.load((row, column))) > 1):
                y.store((row, column), v.fold().fold())


def whole(function):
    return lambda b, y, x: [y.store((row, 0), function(b, x.load((row, 0), 5))) for row in b.tasks(x.rows)]


def squares(b, v):
    (total := b.variable(b.zeros(5, "int32"))).add_product(v.to("int32"), v.to("int32"))
    return total.get().to("float32")


@pytest.mark.parametrize(
    ("kernel", "expected"),
    [
        (twice, lambda x: x),
        (triangle, lambda x: np.roll(x, -1, 0) * [[2], [1], [0]]),
        (branching, lambda x: x * (x > 1)),
        (whole(squares), lambda x: np.trunc(x) ** 2),
        (whole(lambda b, v: v.to("bool").to("float32")), lambda x: x != 0),
        (whole(lambda b, v: abs(v * 60).to("uint8").to("float32")), lambda x: np.trunc(abs(x * 60))),
        (whole(lambda b, v: v.to("int32").to("bool").to("float32")), lambda x: abs(x) >= 1),
    ],
)
def test_it_computes_what_it_says(kernel, expected):
    wb.kernels.define("Sin")(kernel)
    x = np.linspace(-3.5, 3.5, 15, dtype=np.float32).reshape(3, 5)
    fn = wb.compile(wb.load(graph("a = Sin(x)  y = Add(a, x)", {"x": x})))
    np.testing.assert_array_equal(fn.run({"x": x})["y"], expected(x) + x)


def test_an_operator_of_ones_own_with_an_attribute():
    proto, ends = parse("g (float[N,4] x) => (y) { a = mine.Scale<by=3.0>(x)  y = Relu(a) }"), OpSchema.FormalParameter
    proto.opset_import.append(onnx.helper.make_opsetid("mine", 1))
    attribute = OpSchema.Attribute("by", OpSchema.AttrType.FLOAT, "")
    x, y = ([ends(name, "tensor(float)")] for name in "xy")
    schema = OpSchema("Scale", "mine", 1, inputs=x, outputs=y, attributes=[attribute])
    schema.set_type_and_shape_inference_function(lambda given: given.set_output_type(0, given.get_input_type(0)))

    @wb.kernels.define("Scale", domain="mine")
    def scale(b, y, x, by):
        for row in b.tasks(x.rows):
            y.store((row, 0), x.load((row, 0), 4) * by)

    with pytest.raises(wb.WorkbenchError, match=r"'scale'.*'a'.*register_schema"):
        wb.compile(wb.load(proto))
    onnx.defs.register_schema(schema)
    try:
        fn = wb.compile(wb.load(proto))
        assert (fn.fallback_nodes, len(fn.kernels)) == ([], 1)
        for rows in (1, 3):
            np.testing.assert_array_equal(fn.run({"x": (x := noise(rows, 4))})["y"], np.maximum(3 * x, 0))
    finally:
        onnx.defs.deregister_schema("Scale", 1, "mine")


def past_the_end(b, y, x):
    for row in b.tasks(x.rows):
        for column in b.range(0, x.columns, 4):
            y.store((row, column), x.load((row, column), 4))


def past_the_end_of_an_inner_loop(b, y, x):
    for row in b.tasks(x.rows):
        for column in b.range(row, row + 4):
            y.store((row, column), x.load((row, column)))


def leaves_its_loop(b, y, x):
    for row in b.tasks(x.rows):
        y.store((row, 0), x.load((row, 0)))
        break


@pytest.mark.parametrize(
    ("kernel", "why"),
    [
        (past_the_end, r"index 1 reaches 4, for 4 lanes of \[3, 5\]"),
        (past_the_end_of_an_inner_loop, r"index 1 reaches 5, for 1 lane of \[3, 5\]"),
        (lambda b, y, x: [x.load((1 - row, 0)) for row in b.tasks(3)], "index 0 reaches -1"),
        (lambda b, y, x: [x.load((0, i)) for i in b.range(4, -1, -1)], "a loop counts upward"),
        (lambda b, y, x: x.load((0, 0), 0), "at least one lane"),
        (lambda b, y, x: x.load((0, 0)).to("float64"), "there is no element 'float64'"),
        (lambda b, y, x: b.zeros(4, "float16"), "there is no element 'float16'"),
        (lambda b, y, x: x.load((0, 0)).to("int32") * 0.5, "0.5 is no int32"),
        (lambda b, y, x: x.load((0, 0)).where(x.load((0, 1)), 0), "a condition is a bool"),
        (lambda b, y, x: x.load((0, 0), 2).where(x.load((0, 0), 3) > 0, 0), "not 3 lanes of bool"),
        (lambda b, y, x: (x.load((0, 0)) > 0) + (x.load((0, 1)) > 0), "'\\+' is not for bool"),
        (lambda b, y, x: x.load((0, 0), 2).broadcast(4), "only one number can be broadcast"),
        (lambda b, y, x: x.load((0, 0), 2).lane(2), "there is no lane 2"),
        (leaves_its_loop, "left a loop"),
        (lambda b, y, x: None, "stores no result"),
        (lambda b, y: None, "positional argument"),
        (lambda b, y, x: y.store(0, x.load(0)), "is a tuple"),
        (lambda b, y, x: x.store((0, 0), x.load((0, 0))), "an input cannot be written"),
        (lambda b, y, x: y.store((0, 0), x.load((0, 0)) > 0), "the result takes float32, not bool"),
        (lambda b, y, x: y.store((0, 0), max(x.load((0, 0)), 0)), "Python cannot branch"),
        (lambda b, y, x: y.store((0, 0), x.load((0, 0)) % 2), "'%' is not for float32"),
        (lambda b, y, x: [b.tasks(1), b.tasks(2)], "one loop over tasks"),
    ],
)
def test_a_mistake_is_named(kernel, why):
    wb.kernels.define("Sin")(kernel)
    with pytest.raises(wb.WorkbenchError, match=f"Your kernel '.*' failed for the node 'y'.*{why}"):
        wb.compile(wb.load(graph("y = Sin(x)", {"x": noise(3, 5)})))


def test_a_value_from_a_loop_that_has_ended_is_named():
    @wb.kernels.define("Sin")
    def late(b, y, x):
        for row in b.range(0, 3):
            v = x.load((row, 0))
        y.store((0, 0), v)

    with pytest.raises(wb.WorkbenchError, match="after the loop or the branch that made it"):
        wb.compile(wb.load(graph("y = Sin(x)", {"x": noise(3, 5)})))


def test_the_other_backends_do_not_use_it():
    wb.kernels.define("Relu")(softsign)
    proto = graph("y = Relu(x)", feeds := {"x": noise(3, 5)})
    assert_same(wb.compile(wb.load(proto), backend="interpreter").run(feeds), reference(proto, feeds))
