"""`expand-fused-operators`, against ONNX Runtime's own kernels for the fused operators."""

import itertools

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import workbench as wb
from tests.helpers import assert_same, noise, op_types, opsets, reference, refusals, tiny_chunks, weights_of

PASS = "expand-fused-operators"
FUSED = {"Attention", "RotaryEmbedding", "SimplifiedLayerNormalization"}
B, S, HEADS, SIZE = 2, 5, 4, 16
WIDTH = HEADS * SIZE


class Case:
    """A graph from the text of its nodes, with `ms.` for com.microsoft. Its outputs are those named out, out1 and so
    on. Names in capitals are weights, and the others inputs, whose axes are symbolic but for widths and heads."""

    def __init__(self, text, opset=21, **arrays):
        header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]>'
        self.proto = onnx.parser.parse_model(f"{header} g () => () {{ {text.replace('ms.', 'com.microsoft.')} }}")
        graph = self.proto.graph
        read = {name for node in graph.node for name in node.input}
        self.feeds = {name: np.asarray(x) for name, x in arrays.items() if name in read and not name.isupper()}
        for name, x in self.feeds.items():
            fixed = {3: [2], 4: [1, 3], 5: [0, 2, 4]}.get(x.ndim, []) if "mask" not in name else []
            dims = [size if axis in fixed else f"{name}{axis}" for axis, size in enumerate(x.shape)]
            graph.input.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), dims))
        weights = {name: x for name, x in arrays.items() if name in read and name.isupper()}
        graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
        for node in graph.node:
            node.name = node.output[0]
            graph.output.extend(helper.make_empty_tensor_value_info(x) for x in node.output if x.startswith("out"))
        self.model = wb.load(self.proto)

    def optimized(self, **options):
        return wb.optimize(self.model, passes=[PASS], options={PASS: options})

    def expanded(self, tolerance=1e-5, **options):
        result = self.optimized(**options)
        after = result.model.to_onnx()
        assert refusals(result) == ""
        assert not [node.op_type for node in after.graph.node if node.domain or node.op_type in FUSED]
        assert (opsets(after), after.graph.input) == (opsets(self.proto), self.proto.graph.input)
        onnx.shape_inference.infer_shapes(after, check_type=True, strict_mode=True)
        assert_same(reference(after, self.feeds), reference(self.proto, self.feeds), tolerance)
        return result.model

    def compiled(self, tolerance=1e-5, **options):
        fn = wb.compile(self.model, {name: x.shape for name, x in self.feeds.items()}, **options)
        assert {each.name: each.refusals for each in fn.report.passes}[PASS] == 0
        assert_same(fn.run(self.feeds), reference(self.proto, self.feeds), tolerance)
        return fn


def int32(values):
    return np.array(values, np.int32)


def random_bytes(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


def halved(arrays):
    return {name: x.astype(np.float16) if x.dtype == np.float32 else x for name, x in arrays.items()}


ROWS = {
    "x": 2 * noise(B, S, WIDTH) + 1,
    "skip": noise(B, S, WIDTH, seed=1),
    **{name: noise(WIDTH, seed=seed) for seed, name in enumerate(["GAIN", "SHIFT", "BIAS"])},
}


@pytest.mark.parametrize("opset", [11, 18, 23])
@pytest.mark.parametrize(
    "text",
    [
        "out = ms.Gelu(x)",
        "out = ms.BiasGelu(x, BIAS)",
        "out = ms.FastGelu(x)  out1 = ms.FastGelu(x, BIAS)",
        "out = ms.QuickGelu(x)  out1 = ms.QuickGelu<alpha=1.0>(x)",
        "out = LayerNormalization<epsilon=0.5>(x, GAIN, SHIFT)",
        "out = SimplifiedLayerNormalization<axis=2, epsilon=0.5, stash_type=1>(x, GAIN)",
        "out = ms.SkipLayerNormalization(x, skip, GAIN)",
        'out, "", "", out1 = ms.SkipLayerNormalization<epsilon=0.5>(x, skip, GAIN, SHIFT, BIAS)',
        "out, mean, spread, out1 = ms.SkipSimplifiedLayerNormalization<epsilon=0.5>(x, skip, GAIN, BIAS)",
    ],
)
def test_activations_and_normalisations(text, opset):
    kinds = op_types(Case(text, opset, **ROWS).expanded())
    assert opset >= 17 or "LayerNormalization" not in kinds


def test_squares_do_not_overflow_float16():
    arrays = halved(ROWS | {"x": 300 * noise(B, S, WIDTH)})
    Case("out = ms.SkipSimplifiedLayerNormalization(x, skip, GAIN)", **arrays).expanded(3e-3)


@pytest.mark.parametrize(
    "inputs", ["kinds, W, P, K, GAIN, SHIFT, mask", ", W, P, , GAIN, SHIFT, mask, places", ", W, P, , GAIN, SHIFT"]
)
def test_embeddings(inputs):
    tables = {"W": noise(9, WIDTH), "P": noise(8, WIDTH), "K": noise(2, WIDTH)}
    ids, mask = int32(random_bytes(B, S) % 9), int32([[1, 1, 1, 0, 0], [0, 1, 0, 1, 1]])
    given = {"ids": ids, "kinds": ids % 2, "mask": mask, "places": int32([[7, 2, 3, 3, 0]])}
    case = Case(f"out, out1, out2 = ms.EmbedLayerNormalization(ids, {inputs})", 12, **given, **tables, **ROWS)
    case.expanded()
    case.compiled()


def test_embeddings_in_bytes():
    text = "out, out1 = ms.QEmbedLayerNormalization(ids, ids, W, P, W, G, H, mask, A, C, C, A, C, Y, Z, Z, Y, Z)"
    tables = {"W": random_bytes(9, WIDTH), "P": random_bytes(8, WIDTH)}
    tables["G"], tables["H"] = random_bytes(2, WIDTH)
    steps = {"A": np.float32(0.01), "C": np.float32(0.03), "Y": np.uint8(100), "Z": np.uint8(140)}
    Case(text, ids=int32(random_bytes(B, S) % 9), mask=PADDED, **tables, **steps).expanded()


def test_every_transpose_of_a_fused_product():
    flags = itertools.product((0, 1), repeat=4)
    nodes = [
        f"out{at} = ms.FusedMatMul<alpha=0.5, transA={a}, transB={b}, transBatchA={c}, transBatchB={d}>(x, y)"
        for at, (a, b, c, d) in enumerate(flags)
    ]
    Case(" ".join(nodes), x=noise(3, 3, 3, 3), y=noise(3, 3, 3, 3, seed=1)).expanded()


@pytest.mark.parametrize(
    "text",
    [
        "out = ms.DynamicQuantizeMatMul(x, W, SCALES, ZEROS, BIASES)",
        "out = ms.DynamicQuantizeMatMul(x, W, SCALE)",
        "out = ms.MatMulIntegerToFloat(n, W, SCALE, SCALES, ZERO, ZEROS, BIASES)",
        "out = ms.QAttention<num_heads=4>(n, W, BIASES, SCALE, SCALES, mask, ZERO, ZEROS)",
    ],
)
def test_products_of_bytes(text):
    columns = {"SCALES": noise(3 * WIDTH) / 300, "ZEROS": random_bytes(3 * WIDTH), "BIASES": noise(3 * WIDTH, seed=1)}
    arrays = {"n": random_bytes(B, S, WIDTH), "W": random_bytes(WIDTH, 3 * WIDTH), "mask": int32([5, 2])}
    Case(text, SCALE=np.float32(0.002), ZERO=np.uint8(120), **columns, **arrays, **ROWS).expanded()


def in_blocks(bits=4, depth=96, rest="", more="", opset=21, convert=dict):
    """With an odd number of blocks, so that a row of zero points ends in half a byte."""
    arrays = {
        "x": noise(B, S, depth),
        "W": random_bytes(24, 3, 4 * bits),
        "SCALES": noise(24 * 3) / 10,
        "ZEROS": random_bytes(24, (3 * bits + 7) // 8),
        "FLOATS": noise(24, 3),
        "BIAS": noise(24),
    }
    text = f"out = ms.MatMulNBits<K={depth}, N=24, bits={bits}, block_size=32{more}>(x, W, SCALES{rest})"
    return Case(text, opset, **convert(arrays))


@pytest.mark.parametrize("rest", ["", ", ZEROS", ", , , BIAS"])
@pytest.mark.parametrize(("bits", "depth"), [(4, 96), (4, 75), (8, 96)])
def test_weights_in_blocks_stay_integers(bits, depth, rest):
    with tiny_chunks():
        model = in_blocks(bits, depth, rest).expanded()
    assert op_types(model)[:3] == ["DequantizeLinear", "Reshape", "MatMul"]
    numbers = weights_of(model)["out/quantised"]
    assert (numbers.dtype.name, numbers.shape) == (f"{'u' * ('ZEROS' in rest)}int{bits}", (depth, 24))


def test_activations_stay_floats_whatever_the_accuracy_level():
    case = in_blocks(more=", accuracy_level=4")
    after = wb.optimize(case.model, passes=[*wb.passes.available(), PASS]).model.to_onnx()
    assert_same(reference(after, case.feeds), reference(in_blocks().proto, case.feeds))


def test_compiling_raises_the_opset_and_the_function_can_be_saved(tmp_path):
    case = in_blocks(rest=", ZEROS, , BIAS", opset=14)
    assert "it takes opset 21, and the model has 14" in refusals(case.optimized())
    fn = case.compiled()
    assert not fn.fallback_nodes
    fn.save(tmp_path / "f.wbf")
    assert_same(wb.runtime.load(tmp_path / "f.wbf").run(case.feeds), fn.run(case.feeds), 0)
    bare = wb.compile_without_constants(case.model, {"x": case.feeds["x"].shape})
    bare.save(tmp_path / "bare.wbf")
    loaded = wb.runtime.load(tmp_path / "bare.wbf")
    loaded.collect_constants(case.model)
    assert_same(loaded.run(case.feeds), fn.run(case.feeds), 0)


@pytest.mark.parametrize("zeros", ["", ", ZEROS"])
@pytest.mark.parametrize("kind", ["4", "8", "int4", "uint4"])
def test_tables_in_blocks(kind, zeros):
    bits = int(kind[-1])
    table, points = random_bytes(7, 6 * bits), random_bytes(7, (3 * bits + 7) // 8)
    if "int" in kind:
        table, points = ((random_bytes(7, n) % 16).view(getattr(ml_dtypes, kind)) for n in (48, 3))
    text = f"out = ms.GatherBlockQuantized<bits={bits}, block_size=16>(TABLE, ids, SCALES{zeros})"
    case = Case(text, TABLE=table, ZEROS=points, SCALES=noise(7, 3), ids=np.array([[6, 0, -2], [1, 1, 3]]))
    case.expanded()
    assert not case.compiled().fallback_nodes


def test_a_table_that_is_tied_to_the_head():
    text = """table = Reshape(W, SHAPE)  x = ms.GatherBlockQuantized<block_size=32>(table, ids, SCALES)
        out = ms.MatMulNBits<K=64, N=7, block_size=32>(x, W, SCALES)"""
    Case(text, W=random_bytes(7, 2, 16), SHAPE=[7, 32], SCALES=noise(7, 2), ids=np.array([[6, 0]])).expanded()


PADDED = int32([[1, 1, 1, 0, 0], [0, 1, 1, 1, 1]])


def attention_arrays(past=0):
    keys = past + S
    return {
        "x": noise(B, S, WIDTH),
        "k": noise(B, S, WIDTH, seed=1),
        "v": noise(B, S, WIDTH, seed=2),
        "longer": noise(B, S + 2, WIDTH),
        "W": noise(WIDTH, 3 * WIDTH) / 8,
        "BIAS": noise(3 * WIDTH),
        "mask": np.pad(PADDED, [(0, 0), (past, 0)], constant_values=1),
        "mask3": int32(random_bytes(B, S, keys) % 3 + np.eye(S, keys)),
        "ends": int32([keys, 2]),
        "bounds": int32([keys, 3, 0, 1]),
        "added_mask": noise(1, HEADS, S, keys),
        "past": noise(2, B, HEADS, past, SIZE),
        "past_k": noise(B, HEADS, past, SIZE),
        "past_v": noise(B, HEADS, past, SIZE, seed=1),
    }


@pytest.mark.parametrize(
    "text",
    [
        "out = ms.Attention<num_heads=4>(x, W, BIAS)",
        "out = ms.Attention<num_heads=4, scale=0.5>(x, W, BIAS, mask, , added_mask)",
        "out = ms.Attention<num_heads=4, mask_filter_value=-2.0, unidirectional=1>(x, W, BIAS, mask3)",
        "out = ms.Attention<num_heads=4, mask_filter_value=-3.4028234e38, unidirectional=1>(x, W, BIAS, mask)",
        "out = ms.Attention<num_heads=4, qkv_hidden_sizes=[48, 48, 96]>(x, W, BIAS, ends)",
        "out, out1 = ms.Attention<num_heads=4>(x, W, BIAS, bounds)",
        "out = ms.MultiHeadAttention<num_heads=4>(x, k, v, BIAS, mask, added_mask)",
        "out, out1, out2 = ms.MultiHeadAttention<num_heads=4, scale=0.5>(x, k, v, BIAS, ends)",
        "out = ms.MultiHeadAttention<num_heads=4, mask_filter_value=-2.0>(x, k, v, , mask3)",
        "out = ms.MultiHeadAttention<num_heads=4, unidirectional=1>(x, longer, longer, , ends)",
        "out = ms.MultiHeadAttention<num_heads=4, unidirectional=1>(x, longer, longer)",
        "out = ms.MultiHeadAttention<num_heads=4, unidirectional=1>(longer, k, v)",
    ],
)
def test_attention(text):
    case = Case(text, 11, **attention_arrays())
    case.expanded()
    case.compiled(backend="interpreter")


def test_attention_to_keys_that_were_kept():
    Case("out = ms.MultiHeadAttention<num_heads=4>(x, past_k, past_v, BIAS)", **attention_arrays(3)).expanded()


@pytest.mark.parametrize("past", [0, 3])
@pytest.mark.parametrize(
    "text",
    [
        "out, out1 = ms.Attention<num_heads=4, unidirectional=1>(x, W, BIAS, mask3, past)",
        """out, out1, out2 = ms.MultiHeadAttention<num_heads=4, unidirectional=1>(
            x, k, v, BIAS, mask3, , past_k, past_v)""",
    ],
)
def test_attention_with_a_past(text, past):
    Case(text, **attention_arrays(past)).expanded()


@pytest.mark.parametrize(("queries", "keys", "past"), [(3, 3, 0), (3, 3, 2), (2, 4, 1), (1, 3, 0), (1, 3, 2)])
@pytest.mark.parametrize(
    "text",
    [
        "out = Attention<is_causal=1>(q, k, k)",
        "out, out1, out2 = Attention<is_causal=1, scale=0.3>(q, k, k, , past, past)",
        "out, out1, out2 = Attention<is_causal=1>(q, k, k, bool_mask, past, past)",
        "out, out1, out2 = Attention<q_num_heads=4, kv_num_heads=2, softcap=1.5>(x, y, y, float_mask, past, past)",
    ],
)
def test_standard_attention(text, queries, keys, past):
    seen = random_bytes(B, 1, queries, keys + past) > 100
    seen[0, 0, 0] = False
    masks = {"bool_mask": seen, "float_mask": np.where(seen, noise(*seen.shape), -np.inf)[0, 0].astype(np.float32)}
    heads = {"q": noise(B, 4, queries, 8), "k": noise(B, 2, keys, 8), "past": noise(B, 2, past, 8, seed=1)}
    Case(text, 23, x=noise(B, queries, 32), y=noise(B, keys, 16), **heads, **masks).expanded()


TABLES = {"COS": noise(12, 8), "SIN": noise(12, 8, seed=1), "COS4": noise(12, 4), "SIN4": noise(12, 4, seed=1)}


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize(
    "text",
    [
        "out = ms.RotaryEmbedding<{}>(x, places, COS, SIN)",
        "out = ms.RotaryEmbedding<{}>(heads, FIRST, COS, SIN)",
        "out = ms.RotaryEmbedding<{}, num_heads=4, rotary_embedding_dim=8>(x, FIRST, COS4, SIN4)",
        "out = RotaryEmbedding<{}, num_heads=4>(x, COS, SIN, places)",
        "out = RotaryEmbedding<{}, rotary_embedding_dim=8>(heads, cos, sin)",
    ],
)
def test_rotary_embeddings(text, interleaved):
    arrays = {"x": noise(B, S, WIDTH), "heads": noise(B, HEADS, S, SIZE), "places": np.int64(random_bytes(B, S) % 12)}
    angles = {"cos": noise(B, S, 4), "sin": noise(B, S, 4, seed=1)}
    Case(text.format(f"interleaved={interleaved}"), 23, FIRST=[3], **arrays, **angles, **TABLES).expanded()


def grouped(lengths, new, past, more="", inputs="q, k, v", rest="", total=None, convert=dict):
    batch = len(lengths)
    arrays = {
        "q": noise(batch, new, WIDTH),
        "packed": noise(batch, new, 2 * WIDTH),
        **{name: noise(batch, new, WIDTH // 2, seed=seed) for seed, name in enumerate("kv")},
        **{name: noise(batch, 2, past, SIZE, seed=seed) for seed, name in enumerate(["past_k", "past_v"])},
        "last": int32(lengths) - 1,
        "total": int32(total or past + new),
        "added_mask": noise(batch, 1, new, past + new),
    }
    text = f"""out, out1, out2 = ms.GroupQueryAttention<num_heads=4, kv_num_heads=2{more}>(
        {inputs}, past_k, past_v, last, total{rest})"""
    return Case(text, **convert(arrays | TABLES))


ROTARY = {"more": ", do_rotary=1", "inputs": "packed, , ", "rest": ", COS, SIN"}
STEPS = {"padded prompt": ([5, 2], 5, 0), "one token": ([4, 4], 1, 3), "several tokens": ([6], 2, 4)}


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(
    "form",
    [
        {},
        ROTARY,
        {"more": ", do_rotary=1, rotary_interleaved=1, scale=0.4", "rest": ", COS, SIN"},
        {"more": ", local_window_size=2"},
        {"more": ", softcap=1.5", "rest": ", , , , added_mask"},
    ],
)
def test_grouped_queries_append_to_their_past(form, step):
    after = grouped(*STEPS[step], **form).expanded().to_onnx()
    makers = {node.output[0]: (node.op_type, node.input[:1]) for node in after.graph.node}
    assert [makers["out1"], makers["out2"]] == [("Concat", ["past_k"]), ("Concat", ["past_v"])]


@pytest.mark.parametrize(
    ("lengths", "new", "past", "total"), [([2, 4], 1, 3, 4), ([4], 2, 3, 5), ([3, 2], 1, 6, 3), ([3, 2], 3, 6, 3)]
)
def test_a_padded_past_is_placed_or_refused(lengths, new, past, total):
    case = grouped(lengths, new, past, total=total, **ROTARY)
    with pytest.raises(Exception, match="needs the option padded_cache"):
        reference(case.optimized().model, case.feeds)
    with pytest.raises(wb.WorkbenchError):
        wb.compile(case.optimized().model, {name: x.shape for name, x in case.feeds.items()}).run(case.feeds)
    case.expanded(padded_cache=True)
    case.compiled(backend="interpreter")  # where the past has a fixed size


@pytest.mark.parametrize(
    "make",
    [
        lambda: Case("y = ms.FastGelu(x, BIAS)  out = ms.SkipLayerNormalization(y, x, GAIN)", 13, **halved(ROWS)),
        lambda: Case("out = ms.Attention<num_heads=4>(x, W, BIAS, mask)", **halved(attention_arrays())),
        lambda: grouped([5, 2], 5, 0, convert=halved, **ROTARY),
        lambda: in_blocks(convert=halved),
    ],
)
def test_float16(make):
    make().expanded(5e-3)


ENCODER = """a = ms.Attention<num_heads=4>(x, W, BIAS, mask)  n = ms.SkipLayerNormalization(a, x, GAIN, SHIFT)
    m = MatMul(n, W)  g = ms.BiasGelu(m, BIAS)  p = ms.FusedMatMul<transB=1>(g, W)  t = Tanh(p)
    out = ms.MultiHeadAttention<num_heads=4>(t, n, n, , mask)"""


@pytest.mark.parametrize("passes", [None, []])
def test_an_encoder_compiles_to_native_code(passes):
    assert not Case(ENCODER, 14, **ROWS | attention_arrays()).compiled(passes=passes).fallback_nodes


def test_shapes_are_carried_through_and_layers_share_a_mask():
    assert op_types(Case(ENCODER, **ROWS | attention_arrays()).expanded()).count("Where") == 1


def test_branches_share_nothing():
    branch = "g () => (float[B,S,64] {0}) {{ {0} = ms.Attention<num_heads=4>({1}, W, BIAS, mask) }}".format
    text = f"""n = Neg(x)  w = Identity(W)  b = Identity(BIAS)  m = Identity(mask)
        out = If<then_branch={branch("a", "x")}, else_branch={branch("c", "n")}>(flag)"""
    case = Case(text, flag=np.array(False), **attention_arrays())
    assert len(case.optimized().report.rewrites) == 2
    case.expanded()


def test_it_is_off_by_default():
    case = Case(ENCODER, **ROWS | attention_arrays())
    assert op_types(wb.optimize(case.model).model) == op_types(case.model)


def test_quantising_finds_the_layer_in_an_attention():
    text = """e, lengths = ms.EmbedLayerNormalization(ids, , T, T, , GAIN, SHIFT, mask)  g = ms.Gelu(e)
        a = ms.Attention<num_heads=4>(g, W, BIAS, lengths)  out = ms.Gelu(a)"""
    case = Case(text, ids=int32(random_bytes(B, S) % 9), T=noise(9, WIDTH), **ROWS | attention_arrays())
    result = wb.quantize(case.model, activations="float")
    assert [layer.name for layer in result.report.layers] == ["a/MatMul"]
    assert_same(reference(result.model, case.feeds), reference(case.proto, case.feeds), 0.03)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: Case("out, out1 = ms.SkipLayerNormalization(x, skip, GAIN)", **ROWS), "output 'out1' is needed"),
        (lambda: Case("out = ms.SkipLayerNormalization(x, skip)", **ROWS), "lacks its input 2"),
        (lambda: Case("out = ms.QuickGelu<alpha=2>(x)", **ROWS), "alpha has the wrong type"),
        (lambda: Case("out = ms.Gelu(x)", 10, **ROWS), "takes opset 11"),
        (lambda: Case("y = ms.Inverse(x)  out = ms.BiasGelu(y, BIAS)", **ROWS), "type of 'y' is not known"),
        (lambda: Case("out = ms.Attention(x, W)", **attention_arrays()), "lacks num_heads"),
        (lambda: Case("out = ms.Attention<num_heads=5>(x, W)", **attention_arrays()), "do not make 5 heads"),
        (lambda: Case("out = ms.Attention<num_heads=4>(x, W, ends)", **attention_arrays()), "do not fit"),
        (lambda: Case("out = ms.Attention<num_heads=4, do_rotary=1>(x, W)", **attention_arrays()), "do_rotary=1"),
        (lambda: Case("out = ms.MultiHeadAttention<num_heads=4>(past)", **attention_arrays(2)), "are packed"),
        (lambda: grouped([3], 3, 0, rest=", , , , , COS"), "input 'COS' is not covered"),
        (lambda: grouped([3], 3, 0, more=", smooth_softmax=1"), "smooth"),
        (lambda: in_blocks(bits=2), "2 bits"),
        (lambda: in_blocks(rest=", FLOATS"), "zero points are not integers"),
        (lambda: in_blocks(depth=128), "do not fit"),
    ],
)
def test_what_is_declined_is_left_as_it_was(make, reason):
    result = (case := make()).optimized()
    assert reason in refusals(result)
    assert op_types(result.model) == op_types(case.model)
    assert weights_of(result.model).keys() == weights_of(case.model).keys()


def test_a_node_that_was_taken_back_leaves_nothing_for_the_next_to_share():
    text = """out, k1, v1, out1 = ms.MultiHeadAttention<num_heads=4>(x, k, v, , mask)
        out2 = ms.MultiHeadAttention<num_heads=4>(k, x, v, , mask)"""
    case = Case(text, **attention_arrays())
    case.proto.graph.output[1].type.tensor_type.elem_type = onnx.TensorProto.FLOAT  # ONNX Runtime cannot infer it
    result = wb.optimize(wb.load(case.proto), passes=[PASS])
    assert op_types(result.model).count("MultiHeadAttention") == 1
    assert_same(reference(result.model, case.feeds), reference(case.proto, case.feeds))
