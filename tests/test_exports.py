"""What PyTorch's exporters make of control flow, functions and opsets. The benchmark takes the large real exports."""

import onnx
import pytest

from tests.helpers import DATA, noise
from tests.round_trip import faults

torch = pytest.importorskip("torch")
FEEDS = [{"x": noise(2, 3, 6)}, {"x": noise(3, 5, 6)}]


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


class Branch(Stack):
    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda x: self.blocks(x), torch.neg, (x,))


class Loop(Stack):
    def forward(self, x):
        steps = x.size(1)
        return torch.while_loop(lambda i, _: i < steps, lambda i, x: (i + 1, self.blocks(x)), (torch.tensor(0), x))[1]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "options", "has"),
    [
        (Branch, {"dynamo": True, "verbose": False}, "If"),
        (Loop, {"dynamo": True, "verbose": False}, "Loop"),
        (Stack, {"opset_version": 17, "export_modules_as_functions": {Block}}, "Block"),
        (Stack, {"opset_version": 9}, "Gemm"),
        (Stack, {"opset_version": 23, "dynamo": True, "optimize": False, "verbose": False}, "Gemm"),
    ],
    ids=["a branch", "a loop", "functions", "an old opset", "a new opset"],
)
def test_all_the_way_through(make, options, has, tmp_path):
    torch.manual_seed(0)
    axes, example, path = {0: "N", 1: "T"}, torch.zeros(2, 3, 6), tmp_path / "in.onnx"
    dynamic = {"dynamic_shapes": (axes,)} if options.get("dynamo") else {"dynamic_axes": {"x": axes, "y": axes}}
    names = {"input_names": ["x"], "output_names": ["y"]}
    torch.onnx.export(make().eval(), (example,), path, **names, **dynamic, **{"dynamo": False} | options)
    assert has in {node.op_type for node in onnx.load(path).graph.node}
    assert faults(path, FEEDS, tmp_path / "out.onnx")[0] == []


def test_scripted_control_flow(tmp_path):
    """PyTorch 2.16 has no torch.jit.script, so this is 2.14's export of a Stack, with random weights, that does

    for _ in range(x.size(1)):
        x = self.blocks(x) if bool(x.sum() > 0) else -x
    """
    assert faults(DATA / "scripted.onnx", FEEDS, tmp_path / "out.onnx")[0] == []
