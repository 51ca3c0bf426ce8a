import numpy as np
import onnx_ir as ir
import pytest

import workbench as wb
from tests.helpers import noise, op_types, optimized, parse, weights_of
from workbench.constants._recipe import from_array

TEXT = """g (float[1,2,3,3] x) => (float[1,4,3,3] y) {
    bent = Sin(w)  a = Conv(x, bent)  y = BatchNormalization(a, gain, shift, mean, var) }"""


def weights(seed):
    statistics = {name: noise(4, seed=seed + i) for i, name in enumerate(["gain", "shift", "mean"])}
    return {"w": noise(4, 2, 1, 1, seed=seed), "var": abs(noise(4, seed=seed)), **statistics}


def test_a_recipe_over_elided_weights_replays_on_real_ones(tmp_path):
    (tmp_path / "m.onnxtxt").write_text(wb.load(parse(TEXT, **weights(0))).to_text(elide_above=0))
    folded = wb.optimize(wb.load(tmp_path / "m.onnxtxt")).model.to_ir().graph[0].inputs[1].const_value
    other = weights(10)
    expected = np.sin(other["w"]) * (other["gain"] / np.sqrt(other["var"] + 1e-5)).reshape(4, 1, 1, 1)
    assert sorted(folded.recipe.wanted()) == ["gain", "var", "w"]
    replayed = folded.recipe.replay({name: from_array(array) for name, array in other.items()})
    np.testing.assert_allclose(replayed.evaluate(), expected, rtol=1e-5)
    with pytest.raises(wb.WorkbenchError, match="elided"):
        folded.numpy()


def test_folding_reads_no_large_weight():
    reads = []
    model = ir.from_proto(
        parse("g (float[1,64] x) => (float[1,64] y) { t = Neg(w)  y = MatMul(x, t) }", w=noise(64, 64))
    )
    lazy = ir.LazyTensor(lambda: reads.append(1) or ir.Tensor(noise(64, 64)), ir.DataType.FLOAT, ir.Shape([64, 64]))
    model.graph.initializers["w"].const_value = lazy
    result = wb.optimize(wb.load(model))
    assert (result.report.nodes_after, reads) == (1, [])
    np.testing.assert_array_equal(weights_of(result.model)["t"], -noise(64, 64))


def test_a_long_chain_does_not_overflow_the_stack():
    chain = " ".join(f"w{i + 1} = Neg(w{i})" for i in range(3001))
    proto = parse(f"g (float[300] x) => (float[300] y) {{ {chain}  y = Add(x, w3001) }}", w0=noise(300))
    np.testing.assert_array_equal(weights_of(wb.optimize(wb.load(proto)).model)["w3001"], -noise(300))


@pytest.mark.parametrize(
    "node",
    [
        "Abs(a)",
        "Clip(a, , half)",
        "Concat<axis=-1>(a, a)",
        "Div(a, row)",
        "Expand(row, box)",
        "Flatten<axis=-1>(a)",
        "Flatten<axis=0>(a)",
        "Mod<fmod=1>(a, row)",
        "Relu(a)",
        "Reshape(a, keep)",
        "Sqrt(a)",
        "Squeeze(a)",
        "Squeeze(a, middle)",
        "Sub(half, half)",
        "Transpose(a)",
        "Unsqueeze(a, ends)",
    ],
)
def test_each_lazy_operator_matches_execution(node):
    text = f"g (float[1] x) => (float[K] y) {{ t = {node}  u = Add(x, t)  y = Reshape(u, flat) }}"
    integers = {"box": [2, 1, 1], "keep": [0, -1], "middle": [-2], "ends": [-1, 0], "flat": [-1]}
    result = optimized(parse(text, a=noise(2, 1, 3), row=noise(3), half=np.float32(0.5), **integers))
    assert op_types(result.model)[0] == "Add"
