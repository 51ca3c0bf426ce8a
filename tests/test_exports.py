"""What PyTorch's exporters make of control flow, functions and opsets. The benchmark takes the large real exports."""

import onnx
import pytest

from tests.export_targets import faults
from tests.exports import Export
from tests.helpers import noise

torch = pytest.importorskip("torch")


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(6, 6)

    def forward(self, x):
        return self.linear(x.reshape(-1, 6)).tanh().reshape(x.shape)


class Stack(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.Sequential(Block(), Block())

    def forward(self, x):
        return self.blocks(x.transpose(0, 1)).transpose(0, 1)


class Flow(Stack):
    def forward(self, x):
        for _ in range(x.size(1)):
            x = self.blocks(x) if bool(x.sum() > 0) else -x
        return x


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "options", "has"),
    [
        (lambda: torch.jit.script(Flow()), {"opset_version": 17}, "Loop"),
        (Stack, {"opset_version": 17, "export_modules_as_functions": {Block}}, "Block"),
        (Stack, {"opset_version": 9}, "Gemm"),
        (Stack, {"opset_version": 23, "dynamo": True, "optimize": False, "verbose": False}, "Gemm"),
    ],
    ids=["control flow", "functions", "an old opset", "a new opset"],
)
def test_all_the_way_through(make, options, has, tmp_path):
    torch.manual_seed(0)
    axes, example, path = {0: "N", 1: "T"}, torch.zeros(2, 3, 6), tmp_path / "in.onnx"
    dynamic = {"dynamic_shapes": (axes,)} if options.get("dynamo") else {"dynamic_axes": {"x": axes, "y": axes}}
    names = {"input_names": ["x"], "output_names": ["y"]}
    torch.onnx.export(make().eval(), (example,), path, **names, **dynamic, **{"dynamo": False} | options)
    assert has in {node.op_type for node in onnx.load(path).graph.node}

    export = Export("", None, lambda size: {"x": noise(2 + size, 3 + 2 * size, 6)})
    assert faults(export, path, tmp_path / "out.onnx")[0] == []
