"""PyTorch's modules, held against what they compute themselves."""

import sys

import numpy as np
import pytest

import workbench as wb
from tests.helpers import assert_same, noise, reference

torch = pytest.importorskip("torch")
nn = torch.nn


def module_of(forward):
    return type("Mine", (nn.Module,), {"forward": forward})()


def interface(model):
    graph = model.to_ir().graph
    return {value.name: [str(size) for size in value.shape] for value in (*graph.inputs, *graph.outputs)}


def test_a_module_in_training_is_exported_for_inference_and_left_as_it_was():
    torch.manual_seed(0)
    layers = nn.ReLU(inplace=True), nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.Flatten(), nn.Linear(16, 5)
    module, example = nn.Sequential(*layers), torch.tensor(noise(1, 3, 4, 4))
    module(torch.tensor(noise(8, 3, 4, 4)))
    module[1].eval()
    before = {name: x.clone() for name, x in module.state_dict().items()}
    model = wb.load(module, example)
    assert [layer.training for layer in module] == [True, False, True, True, True, True]
    torch.testing.assert_close(dict(module.state_dict()), before, rtol=0, atol=0)
    np.testing.assert_array_equal(example, noise(1, 3, 4, 4))
    assert interface(model) == {"input": ["N", "3", "4", "4"], "output": ["N", "5"]}

    expected = module.eval()(torch.tensor(noise(32, 3, 4, 4))).detach().numpy()
    module[1].weight.data.zero_()  # the model has its own
    assert_same(wb.compile(model, {"input": (32, 3, 4, 4)}).run({"input": noise(32, 3, 4, 4)}), {"output": expected})


@pytest.mark.parametrize("by_name", [False, True])
def test_several_arguments_and_results(by_name):
    module = module_of(lambda _, a, table, k=1: {"a": k * a @ table, "more": (a.sum(0), None, a.flatten())})
    example = {"k": 3, "table": noise(4, 5), "a": noise(2, 4)} if by_name else (noise(2, 4), noise(4, 5), 3)
    if by_name:
        example = {"a": example.pop("a"), **example}  # the first has the batch
    model, a, table = wb.load(module, example), noise(7, 4, seed=1), noise(4, 5, seed=2)
    expected = {"a_output": 3 * a @ table, "more_0": a.sum(0), "more_2": a.ravel()}
    assert_same(reference(model, {"a": a, "table": table}), expected)
    assert [sizes[0] == "N" for sizes in interface(model).values()] == [True, False, True, False, False]


@pytest.mark.parametrize(
    "forward",
    [lambda _, x: x.reshape(2, 6), lambda _, x: x / len(x), lambda _, x: torch.stack([2 * row for row in x])],
    ids=["refuses another", "a number", "a loop"],
)
def test_a_batch_that_tracing_would_fix_is_declared_fixed(forward):
    model, x = wb.load(module_of(forward), noise(2, 2, 3)), noise(2, 2, 3, seed=1)
    assert interface(model)["x"] == ["2", "2", "3"]
    assert_same(reference(model, {"x": x}), {"output": forward(None, torch.tensor(x)).numpy()})


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("wrap", [nn.utils.weight_norm, lambda module: torch.jit.trace(module, torch.ones(1, 3))])
def test_modules_that_are_hard_to_copy_or_inspect(wrap):
    module, x = wrap(nn.Linear(3, 2)), noise(4, 3)
    model = wb.load(module, x[:1])
    expected = {"output": module(torch.tensor(x)).detach().numpy()}
    assert_same(reference(model, {next(iter(interface(model))): x}), expected)


def test_a_module_that_draws_random_numbers():
    assert interface(wb.load(module_of(lambda _, x: x + torch.randn_like(x)), noise(1, 3)))["output"] == ["N", "3"]


@pytest.mark.slow
def test_what_tracing_cannot_export_goes_to_the_newer_exporter():
    pytest.importorskip("onnxscript")
    model, x = wb.load(module_of(lambda _, x: torch.sinh(x).fmod(2) + x.sinc()), noise(1, 3)), noise(5, 3)
    assert_same(reference(model, {"x": x}), {"output": np.fmod(np.sinh(x), 2) + np.sinc(x)})


@pytest.mark.slow
def test_a_branch_on_the_data_is_refused(monkeypatch):
    module = module_of(lambda _, x: x + 1 if x.sum() > 0 else 2 * x)
    with pytest.raises(wb.WorkbenchError, match=r"Cannot export Mine: by tracing: .*a branch.* By torch\.export: \w"):
        wb.load(module, torch.ones(1, 3))
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(wb.WorkbenchError, match=r"a branch.*'timm' extra"):
        wb.load(module, torch.ones(1, 3))


@pytest.mark.parametrize(
    ("source", "example", "cause"),
    [
        (nn.Linear(3, 2), None, "Linear: it needs example inputs"),
        (nn.Linear(3, 2), (1, 3), "needs example inputs"),
        (nn.Linear(3, 2), [[1.0, 2.0, 3.0]], "'input' is a list"),
        (nn.Linear(3, 2), noise(1, 4), "fails on the example inputs: mat1"),
        (nn.Linear(3, 2), {"x": noise(1, 3)}, "unexpected keyword argument 'x'"),
        (module_of(lambda _, x: None), noise(1), "returns no tensor"),
        (module_of(lambda _, x: "a"), noise(1), "returns a str"),
        ("fashion-vit", noise(1), "only for a torch.nn.Module"),
    ],
)
def test_bad_input(source, example, cause):
    with pytest.raises(wb.WorkbenchError, match=cause):
        wb.load(source, example)
