"""Networks as transformers builds them from a repository's weights, and as torch.onnx exports them."""

from __future__ import annotations

import contextlib
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from workbench._errors import WorkbenchError, listed

Size = int | Sequence[int]

CAUSAL = "AutoModelForCausalLM"
_BATCH, _TOKENS = {0: "N"}, {0: "N", 1: "tokens"}


def _call(model: torch.nn.Module, inputs: Mapping[str, torch.Tensor]) -> Mapping[str, torch.Tensor]:
    return model(**inputs)


@dataclass(frozen=True)
class Task:
    loader: str  # a class of transformers
    inputs: Mapping[str, tuple[str, torch.Tensor, Mapping[int, str]]]  # by our name: its own, an example, its free axes
    outputs: Mapping[str, Mapping[int, str]]
    needs_dynamo: bool = False  # tracing fails on it
    run: Callable[[torch.nn.Module, Mapping[str, torch.Tensor]], Mapping[str, torch.Tensor]] = _call

    @classmethod
    def of(cls, config: Any, size: Size | None = None) -> Task:
        """Examples have no size of 1, which an exporter would take to be fixed. `size` is that of a picture."""
        kind, ids = (config.architectures or [""])[0], torch.ones(2, 5, dtype=torch.int64)
        text = {"input_ids": ("input_ids", ids, _TOKENS), "attention_mask": ("attention_mask", ids.clone(), _TOKENS)}
        size = size or getattr(config, "image_size", 224)
        image = torch.zeros(2, getattr(config, "num_channels", 3), *((size, size) if isinstance(size, int) else size))
        if kind.endswith("ForImageClassification"):
            return cls(
                "AutoModelForImageClassification", {"image": ("pixel_values", image, _BATCH)}, {"logits": _BATCH}
            )
        if kind.endswith("ForObjectDetection"):
            boxes = dict.fromkeys(("logits", "pred_boxes"), _BATCH)
            return cls(
                "AutoModelForObjectDetection", {"image": ("pixel_values", image, {0: "N", 2: "H", 3: "W"})}, boxes
            )
        if kind.endswith(("LMHeadModel", "ForCausalLM")):
            return cls(CAUSAL, text, {"logits": _TOKENS})
        if kind.endswith("ForSequenceClassification"):
            return cls("AutoModelForSequenceClassification", text, {"logits": _BATCH})
        if kind.endswith("BertModel"):
            return cls("AutoModel", text, {"last_hidden_state": _TOKENS})
        if kind == "WhisperForConditionalGeneration":
            sound = torch.zeros(2, config.num_mel_bins, 2 * config.max_source_positions)
            inputs = {
                "input_features": ("input_features", sound, _BATCH),
                "input_ids": ("decoder_input_ids", ids, _TOKENS),
            }
            return cls("AutoModelForSpeechSeq2Seq", inputs, {"logits": _TOKENS}, needs_dynamo=True)
        raise WorkbenchError(f"There is no recipe to export a {kind or 'model of no stated kind'}. Export it yourself.")


class _Plain(torch.nn.Module):
    """Tensors in and tensors out."""

    def __init__(self, model: torch.nn.Module, task: Task) -> None:
        super().__init__()
        self.model, self._task = model, task

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        named = {own: x for (own, _, _), x in zip(self._task.inputs.values(), inputs, strict=True)}
        results = self._task.run(self.model, named)
        return tuple(results[name] for name in self._task.outputs)


def pretrained(folder: Path, size: Size | None = None) -> tuple[torch.nn.Module, Task]:
    """No code and no pickle of the repository's is ever loaded."""
    safely = {"local_files_only": True, "trust_remote_code": False}
    config = transformers.AutoConfig.from_pretrained(folder, **safely)
    config.use_cache, task = False, Task.of(config, size)
    options = {"config": config, "use_safetensors": True, "attn_implementation": "eager", "dtype": torch.float32}
    if getattr(config, "use_pretrained_backbone", False):  # its weights are among these, and need no download
        config.use_pretrained_backbone = False
    with _without_its_bar():
        network, found = getattr(transformers, task.loader).from_pretrained(
            folder, output_loading_info=True, **options, **safely
        )
    # It would make them up at random. No export reads a bare encoder's pooler, or a count of batches.
    if missing := sorted(key for key in found["missing_keys"] if not re.search(r"^pooler\.|batches_tracked$", key)):
        raise WorkbenchError(f"Its files lack the weights {listed(missing, 3)}.")
    return network, task


@contextlib.contextmanager
def _without_its_bar() -> Iterator[None]:
    """transformers would leave one behind for loading the weights, which takes a moment."""
    was_on = transformers.logging.is_progress_bar_enabled()
    if was_on:
        transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_on:
            transformers.logging.enable_progress_bar()


def export(model: torch.nn.Module, task: Task, path: Path, dynamo: bool = False, fold: bool = True) -> None:
    """By default by tracing, which names each node after its module. The newer exporter only numbers them.

    Tracing can `fold` constants, and then stores a tied embedding a second time, transposed.
    """
    axes = {name: dict(own) for name, (_, _, own) in task.inputs.items()}
    if dynamo:
        options: dict[str, Any] = {"dynamic_shapes": (tuple(axes.values()),), "verbose": False}
    else:
        options = {"dynamic_axes": axes | {name: dict(own) for name, own in task.outputs.items()}, "opset_version": 17}
        options["do_constant_folding"] = fold
    examples = tuple(example for _, example, _ in task.inputs.values())
    with warnings.catch_warnings(action="ignore"):  # that tracing is old, and that it fixes some conditions
        names: dict[str, Any] = {"input_names": list(task.inputs), "output_names": list(task.outputs)}
        torch.onnx.export(_Plain(model, task).eval(), examples, path, **names, **options, dynamo=dynamo)
