"""A PyTorch module as a model. An exporter may silently fix a size or a branch, so each export is run and compared."""

from __future__ import annotations

import contextlib
import copy
import importlib.util
import inspect
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from workbench._errors import WorkbenchError, in_short, missing_extra
from workbench._staging import scratch_folder
from workbench.graph._model import Model
from workbench.graph._nodes import name_of
from workbench.graph._session import open_session
from workbench.graph.io._load import load_ir

Tensors = dict[str, torch.Tensor]


def load_module(module: torch.nn.Module, example_inputs: Any) -> Model:
    label = type(module).__name__
    try:
        # The exporters warn that tracing is old, and that it fixes some conditions.
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            return Model(_exported(_Call(module, example_inputs))._ir, label)
    except Exception as error:  # the module and the exporters raise what they please
        raise WorkbenchError(f"Cannot export {in_short(label)}: {in_short(error)}") from error


class _Call(torch.nn.Module):
    """A copy of the module, with tensors in and tensors out. Its other arguments stay as in the example."""

    def __init__(self, module: torch.nn.Module, inputs: Any) -> None:
        super().__init__()
        self._by_name = isinstance(inputs, Mapping)
        given = dict(inputs) if self._by_name else _named(module, inputs)
        self._arguments = {name: _argument(name, value) for name, value in given.items()}
        self.example = {name: x for name, x in self._arguments.items() if isinstance(x, torch.Tensor)}
        if not self.example:
            raise WorkbenchError("it needs example inputs, as in wb.load(module, torch.randn(1, 3, 224, 224)).")
        # weight_norm keeps a computed tensor on its module, which deepcopy refuses.
        kept = (x for part in module.modules() for x in vars(part).values() if isinstance(x, torch.Tensor))
        self.model = copy.deepcopy(module, {id(x): x.detach().clone() for x in kept if not x.is_leaf})
        self.cpu().eval()

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self._results(dict(zip(self.example, inputs, strict=True))).values())

    def outputs(self, inputs: Tensors) -> Tensors:
        return self._results(_cloned(inputs))

    def _results(self, inputs: Tensors) -> Tensors:
        arguments = self._arguments | inputs
        result = self.model(**arguments) if self._by_name else self.model(*arguments.values())
        found = dict(_flattened("", result))
        return {f"{name}_output" if name in inputs else name: x for name, x in found.items()}


def _named(module: torch.nn.Module, inputs: Any) -> dict[str, Any]:
    """After the parameters of `forward`, where it names them."""
    values, names = inputs if isinstance(inputs, tuple | list) else [inputs], []
    with contextlib.suppress(ValueError, AttributeError):  # a traced module has no signature
        parameters = inspect.signature(module.forward).parameters.values()
        names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return {names[at] if at < len(names) else f"input_{at}": value for at, value in enumerate(values)}


def _argument(name: str, value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value.copy())
    if isinstance(value, torch.Tensor):
        return value.detach().cpu()
    if not isinstance(value, int | float | str | None):
        raise WorkbenchError(f"the example for {name!r} is a {type(value).__name__}. Give a tensor or an array.")
    return value


def _flattened(name: str, result: Any) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(result, torch.Tensor):
        yield name or "output", result
    elif isinstance(result, Mapping):
        for key, each in result.items():
            yield from _flattened(f"{name}_{key}" if name else str(key), each)
    elif isinstance(result, tuple | list):
        for at, each in enumerate(result):
            yield from _flattened(f"{name or 'output'}_{at}", each)
    elif result is not None:
        raise WorkbenchError(f"it returns a {type(result).__name__}, and not tensors, or tuples or dicts of them.")


def _cloned(inputs: Tensors) -> Tensors:
    """A module may write to its inputs."""
    return {name: x.clone() for name, x in inputs.items()}


def _exported(call: _Call) -> Model:
    """Tracing comes first: it is many times quicker, and names each node after its module."""
    try:
        expected = call.outputs(call.example)
    except Exception as error:
        raise WorkbenchError(f"it fails on the example inputs: {error}") from error
    if not expected:
        raise WorkbenchError("it returns no tensor.")
    cases = [(call.example, expected), *_if_it_runs(call, _other_values(call.example))]
    larger = _if_it_runs(call, _larger_batch(call.example))
    failures: dict[bool, Exception] = {}
    for dynamo in (False, True):
        if dynamo and not importlib.util.find_spec("onnxscript"):
            more = missing_extra("onnxscript", "timm")
            raise WorkbenchError(f"tracing failed: {in_short(failures[False], 150)} The newer exporter is next. {more}")
        for tried in [cases + larger] * bool(larger) + [cases]:
            try:
                # From the larger batch, if any: an exporter takes a size of 1 to be fixed.
                model = _export(call, cases[0], larger[0] if tried is not cases else cases[0], dynamo)
                _check(model, tried)
                return model
            except Exception as error:
                failures[dynamo] = error
    cause = failures[True].__cause__ or failures[True]  # the error itself is a page of advice
    raise WorkbenchError(f"by tracing: {in_short(failures[False], 180)} By torch.export: {cause}") from failures[True]


def _if_it_runs(call: _Call, inputs: Tensors) -> list[tuple[Tensors, Tensors]]:
    try:
        return [(inputs, call.outputs(inputs))]
    except Exception:  # these inputs are made up, so the module is free to refuse them
        return []


def _other_values(inputs: Tensors) -> Tensors:
    """To take the other side of a branch on the data. Integers may be indices, so they stay."""
    return {name: -0.5 - x if x.is_floating_point() else x for name, x in inputs.items()}


def _larger_batch(inputs: Tensors) -> Tensors:
    """The batch is the first axis of the first input, and of the others where it has that size."""
    batch = next((len(x) for x in inputs.values() if x.ndim), 0)
    rows = torch.arange(batch + 2) % max(batch, 1)
    return {name: x[rows] if batch and x.shape[:1] == (batch,) else x for name, x in inputs.items()}


def _export(call: _Call, example: tuple[Tensors, Tensors], used: tuple[Tensors, Tensors], dynamo: bool) -> Model:
    """The first axis is symbolic wherever it differs between the two cases."""
    (inputs, outputs), before = used, example[0] | example[1]
    axes = {name: {0: "N"} if x.shape[:1] != before[name].shape[:1] else {} for name, x in (inputs | outputs).items()}
    options: dict[str, Any] = {"input_names": list(inputs), "output_names": list(outputs), "dynamo": dynamo}
    if dynamo:
        options |= {"dynamic_shapes": (tuple(axes[name] for name in inputs),), "verbose": False}
    else:  # an output's first axis may follow the batch without being it
        batches = {len(x) for name, x in inputs.items() if axes[name]}
        free = {name: axes[name] for name, x in (inputs | outputs).items() if axes[name] and len(x) in batches}
        options |= {"dynamic_axes": free, "opset_version": 17}
    arguments = tuple(_cloned(inputs).values())
    # The exporter's own tracing cannot enter TorchScript.
    is_scripted = any(isinstance(part, torch.jit.ScriptModule) for part in call.modules())
    module = torch.jit.trace(call, arguments, check_trace=False) if is_scripted and not dynamo else call
    with scratch_folder() as folder:
        torch.onnx.export(module, arguments, str(path := folder / "model.onnx"), **options)
        return load_ir(ir.external_data.load_to_model(ir.load(path)))


def _check(model: Model, cases: Sequence[tuple[Tensors, Tensors]]) -> None:
    graph, session = model._ir.graph, open_session(model, optimized=False)
    is_random = any(node.op_type.startswith(("Random", "Bernoulli", "Multinomial")) for node in graph.all_nodes())
    for inputs, outputs in cases:
        results = session.run({name_of(value): inputs[name_of(value)].numpy() for value in graph.inputs})
        for (name, expected), got in zip(outputs.items(), results.values(), strict=True):
            if got.shape != expected.shape or not (is_random or _is_close(got, expected.numpy())):
                raise WorkbenchError(f"its {name!r} is not the module's, perhaps because of a branch on the data.")


def _is_close(got: np.ndarray, expected: np.ndarray) -> bool:
    """Loosely: this looks for another computation, and not for rounding."""
    finite = np.isfinite(expected)
    got, expected = got[finite].astype(float), expected[finite].astype(float)
    return bool(np.allclose(got, expected, rtol=0, atol=1e-6 + 1e-2 * np.abs(expected).max(initial=0)))
