"""Our sparse operators. In a graph a sparse tensor is three plain ones: its data, indices and indptr.

Each operator has a rule for its shapes, and a definition in standard operators for other runtimes. Those work on
*keys*, the entries' positions in the flattened tensor.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import onnx
import onnx.parser
import onnx_ir as ir

from workbench._errors import WorkbenchError

SINCE = 18  # the opset that the definitions are written in
PARTS = ("data", "indices", "indptr")
SPARSE, DENSE = "S", "D"
Shape = tuple[int, ...]


@dataclass(frozen=True)
class SparseOp:
    operands: str  # SPARSE or DENSE for each. A sparse one's shape is the attribute shape_N, by its place here
    result: str
    shape: Callable[..., Shape]  # from the operands' shapes, and the one that is wanted. Raises ValueError
    body: str  # from x0, x1... and for a sparse operand keys0 and values0, to y, or to keys and values

    def arity(self, kinds: str) -> int:
        return len(kinds) + 2 * kinds.count(SPARSE)


def _require(holds: bool, what: str) -> None:
    if not holds:
        raise ValueError(what)


def _product(a: Shape, b: Shape, wanted: Shape = ()) -> Shape:
    _require(len(a) == len(b) == 2, f"it multiplies matrices, and the operands are {a} and {b}")
    _require(a[1] == b[0], f"the inner extents of {a} and {b} differ")
    return a[0], b[1]


def _by_rows(a: Shape, b: Shape, bias: Shape, wanted: Shape = ()) -> Shape:
    _product(a, (*b, 1) if len(b) == 1 else b)
    _require(bias == a[:1], f"its bias is one number for each row, so {a[:1]}, and not {bias}")
    return (a[0], *b[1:])


def _by_columns(x: Shape, w: Shape, bias: Shape, wanted: Shape = ()) -> Shape:
    _require(len(x) == len(w) == 2 and x[1] == w[1], f"it takes [m, k] and [n, k], and the operands are {x} and {w}")
    _require(bias == w[:1], f"its bias is one number for each column, so {w[:1]}, and not {bias}")
    return x[0], w[0]


def _alike(a: Shape, b: Shape, wanted: Shape = ()) -> Shape:
    _require(a == b, f"the shapes {a} and {b} differ")
    return a


def _by_channels(a: Shape, scale: Shape, shift: Shape, wanted: Shape = ()) -> Shape:
    _require(scale == shift == a[1:2], f"it takes one number for each channel, so {a[1:2]}, and not {scale}")
    return a


def _regrouped(a: Shape, wanted: Shape) -> Shape:
    _require(len(wanted) == 2 and math.prod(wanted) == math.prod(a), f"{a} cannot become {wanted}")
    return wanted


def _turned(a: Shape, wanted: Shape = ()) -> Shape:
    _require(len(a) == 2, f"it takes a matrix, and not {a}")
    return a[::-1]


def _times(n: int, dense: str, result: str) -> str:
    """Sparse operand n, times a dense matrix."""
    return f"""picked = Gather({dense}, column{n})  weights = Unsqueeze(values{n}, one)  terms = Mul(picked, weights)
        breadth = Shape<start=1>({dense})  size = Concat<axis=0>(height{n}, breadth)  empty = ConstantOfShape(size)
        places = Unsqueeze(row{n}, one)  {result} = ScatterND<reduction="add">(empty, places, terms)"""


def _repeated(n: object, starts: str, total: str) -> str:
    """For each of `total` entries, the number of the run that it is in. Gives runN and placeN."""
    return f"""longer{n} = Add({total}, one)  none{n} = Expand(zero, longer{n})
        later{n} = Slice({starts}, one, end)  count{n} = Shape(later{n})  ones{n} = Expand(one, count{n})
        marks{n} = ScatterElements<reduction="add">(none{n}, later{n}, ones{n})  summed{n} = CumSum(marks{n}, first)
        run{n} = Slice(summed{n}, zero, {total})  last{n} = Squeeze({total})  place{n} = Range(first, last{n}, step)"""


def _summed(n: object, keys: str, values: str) -> str:
    """In order, and with equal keys added up. Gives keysN and valuesN."""
    return f"""keys{n}, firsts{n}, at{n} = Unique({keys})
        length{n} = Shape(keys{n})  nothing{n} = ConstantOfShape(length{n})
        values{n} = ScatterElements<reduction="add">(nothing{n}, at{n}, {values})"""


def _extents(n: object) -> str:
    return f"""shape{n} = Constant<value_ints: ints = @shape_{n}>()  height{n} = Slice(shape{n}, zero, one)
        rest{n} = Slice(shape{n}, one, end)  width{n} = ReduceProd(rest{n})  divisor{n} = Max(width{n}, one)"""


def _unpacked(n: int) -> str:
    """Entries past the end of indptr are spare room."""
    return f"""{_extents(n)}  starts{n} = Cast<to=7>(indptr{n})  used{n} = Slice(starts{n}, back, end)
        {_repeated(n, f"starts{n}", f"used{n}")}  narrow{n} = Slice(indices{n}, zero, used{n})
        wide{n} = Cast<to=7>(narrow{n})  lines{n} = Mul(run{n}, width{n})  given{n} = Add(lines{n}, wide{n})
        stored{n} = Slice(data{n}, zero, used{n})  {_summed(n, f"given{n}", f"stored{n}")}
        row{n} = Div(keys{n}, divisor{n})  column{n} = Mod(keys{n}, divisor{n})"""


def _indptr(name: str, rows: str, height: str) -> str:
    return f"""{name}_size = Add({height}, one)  {name}_none = Expand(zero, {name}_size)  {name}_next = Add({rows}, one)
        {name}_count = Shape({rows})  {name}_ones = Expand(one, {name}_count)
        {name}_marks = ScatterElements<reduction="add">({name}_none, {name}_next, {name}_ones)
        {name} = CumSum({name}_marks, first)"""


_PACKED = f"""{_extents("y")}  {_summed("y", "keys", "values")}  data = Identity(valuesy)
    columns = Mod(keysy, divisory)  indices = Cast<to=6>(columns)
    rows = Div(keysy, divisory)  {_indptr("bounds", "rows", "heighty")}  indptr = Cast<to=6>(bounds)"""
_NUMBERS = """zero = Constant<value_ints=[0]>()  one = Constant<value_ints=[1]>()  back = Constant<value_ints=[-1]>()
    end = Constant<value_ints=[9223372036854775807]>()
    first = Constant<value_int=0>()  step = Constant<value_int=1>()"""

SPARSE_OPS = {
    "SparseMatMul": SparseOp(
        "SDD",
        DENSE,
        _by_rows,
        f"""matrix = Flatten(x1)  {_times(0, "matrix", "product")}  bias = Unsqueeze(x2, one)  sum = Add(product, bias)
        target = Constant<value_ints: ints = @shape_y>()  y = Reshape<allowzero=1>(sum, target)""",
    ),
    "SparseDense": SparseOp(
        "SDD", DENSE, _by_columns, f"turned = Transpose(x1)  {_times(0, 'turned', 'product')}  y = Add(product, x2)"
    ),
    "DenseSparse": SparseOp(
        "DSD",
        DENSE,
        _by_columns,
        f"turned = Transpose(x0)  {_times(1, 'turned', 'product')}  back_again = Transpose(product)"
        "  y = Add(back_again, x2)",
    ),
    "SparseRelu": SparseOp("S", SPARSE, lambda a, wanted=(): a, "keys = Identity(keys0)  values = Relu(values0)"),
    "SparseScale": SparseOp(
        "SDD",
        SPARSE,
        _by_channels,
        """map = Slice(rest0, one, end)  whole = Concat<axis=0>(one, map)  area = ReduceProd(whole)
        some = Max(area, one)  channel = Div(column0, some)  scale = Gather(x1, channel)  shift = Gather(x2, channel)
        scaled = Mul(values0, scale)  values = Add(scaled, shift)  keys = Identity(keys0)""",
    ),
    "SparseFlatten": SparseOp("S", SPARSE, _regrouped, "keys = Identity(keys0)  values = Identity(values0)"),
    "SparseTranspose": SparseOp(
        "S", SPARSE, _turned, "line = Mul(column0, height0)  keys = Add(line, row0)  values = Identity(values0)"
    ),
    "SparseAdd": SparseOp(
        "SS", SPARSE, _alike, "keys = Concat<axis=0>(keys0, keys1)  values = Concat<axis=0>(values0, values1)"
    ),
    "SparseMul": SparseOp(
        "SS",
        SPARSE,
        _alike,
        """both = Concat<axis=0>(keys0, keys1)  factors = Concat<axis=0>(values0, values1)
        either, firsts, where, times = Unique(both)  length = Shape(either)  unit = Constant<value_float=1.0>()
        units = Expand(unit, length)  products = ScatterElements<reduction="mul">(units, where, factors)
        twice = Greater(times, one)  keys = Compress(either, twice)  values = Compress(products, twice)""",
    ),
    "SparseProduct": SparseOp(
        "SS",
        SPARSE,
        _product,
        f"""{_indptr("inner", "row1", "height1")}  from = Gather(inner, column0)  beyond = Add(column0, one)
        until = Gather(inner, beyond)  many = Sub(until, from)  padded = Concat<axis=0>(zero, many)
        offsets = CumSum(padded, first)  terms = Slice(offsets, back, end)  {_repeated("p", "offsets", "terms")}
        own = Gather(offsets, runp)  along = Sub(placep, own)  base = Gather(from, runp)  partner = Add(base, along)
        i = Gather(row0, runp)  j = Gather(column1, partner)  line = Mul(i, width1)  keys = Add(line, j)
        left = Gather(values0, runp)  right = Gather(values1, partner)  values = Mul(left, right)""",
    ),
}


def shape_attributes(op: SparseOp) -> list[str]:
    return [*(f"shape_{n}" for n, kind in enumerate(op.operands) if kind == SPARSE), "shape_y"]


def check_sparse_op(node: ir.Node, opset: int) -> None:
    """The tensors themselves are checked when it runs."""
    op, names = SPARSE_OPS[node.op_type], shape_attributes(SPARSE_OPS[node.op_type])
    counts = op.arity(op.operands), op.arity(op.result)
    shapes = [a.as_ints() for a in node.attributes.values() if a.type == ir.AttributeType.INTS and not a.is_ref()]
    fits = (len(node.inputs), len(node.outputs)) == counts and all(node.inputs) and set(node.attributes) == set(names)
    if not fits or opset < SINCE or len(shapes) != len(names) or any(not s or min(s) < 0 for s in shapes):
        raise WorkbenchError(
            f"the {node.op_type} node '{node.name}' is invalid: it takes {counts[0]} inputs and the shapes "
            f"{', '.join(names)}, gives {counts[1]} results, and needs opset {SINCE} or later."
        )


def sparse_function(domain: str, name: str, opset: int) -> ir.Function:
    return ir.serde.deserialize_function(_parsed(domain, name, opset))


@functools.cache
def _parsed(domain: str, name: str, opset: int) -> onnx.FunctionProto:
    op = SPARSE_OPS[name]

    def inputs() -> Iterator[str]:
        for n, kind in enumerate(op.operands):
            yield from (f"{part}{n}" for part in PARTS) if kind == SPARSE else [f"x{n}"]

    before = "\n".join(_unpacked(n) for n, kind in enumerate(op.operands) if kind == SPARSE)
    results, after = (", ".join(PARTS), _PACKED) if op.result == SPARSE else ("y", "")
    return onnx.parser.parse_function(
        f"""<domain: "{domain}", opset_import: ["": {opset}]> {name} <{", ".join(shape_attributes(op))}>
        ({", ".join(inputs())}) => ({results}) {{ {_NUMBERS}\n{before}\n{op.body}\n{after} }}"""
    )
