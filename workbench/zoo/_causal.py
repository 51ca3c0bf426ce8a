"""Giving a causal language model of transformers a cache of keys and values, for its export."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

from workbench.graph._language import IDS, LOGITS, MASK, PAST, POSITIONS, PRESENT, TIME
from workbench.zoo._transformers import CAUSAL, Task

Tensors = Mapping[str, torch.Tensor]
_PARTS = ("key", "value")
_EARLIER, _NEW = 3, 4  # tokens in the examples


def with_cache(network: torch.nn.Module, task: Task) -> Task:
    """The task stays as it is for a model that remembers in another way, as a recurrent one does."""
    if task.loader != CAUSAL:
        return task
    ids = torch.arange(2 * (_EARLIER + _NEW)).reshape(2, -1) % network.get_input_embeddings().num_embeddings  # type: ignore[operator]
    with torch.no_grad():
        if not (past := _cache_after(network, ids[:, :_EARLIER])):
            return task
        examples = {IDS: ids[:, _EARLIER:], MASK: torch.ones_like(ids), **past}
        if not _continues(network, examples, network(input_ids=ids).logits[:, _EARLIER:]):
            return task
    axes = {IDS: {0: "N", 1: "tokens"}, MASK: {0: "N", 1: "total"}} | {name: {0: "N", TIME: "past"} for name in past}
    return replace(
        task,
        inputs={name: (name, example, axes[name]) for name, example in examples.items()},
        outputs={LOGITS: axes[IDS]} | {name.replace(PAST, PRESENT): {0: "N", TIME: "total"} for name in past},
        run=_step,
    )


def _cache_after(network: torch.nn.Module, ids: torch.Tensor) -> Tensors:
    """Empty unless each layer has keys and values, and nothing else."""
    cache = network(input_ids=ids, use_cache=True).get(_cache_argument(network))
    if type(cache) is not DynamicCache or {*map(type, cache.layers)} - {DynamicLayer, DynamicSlidingWindowLayer}:
        return {}
    # A window would have dropped some of the tokens.
    network(input_ids=ids, use_cache=True, **{_cache_argument(network): (whole := DynamicCache())})
    return _named(PAST, whole)


def _continues(network: torch.nn.Module, inputs: Tensors, expected: torch.Tensor) -> bool:
    """Whether a step gives the logits of the whole text. An architecture may count positions in a way of its own."""
    return bool((_step(network, inputs)[LOGITS] - expected).norm() <= 1e-3 * expected.norm())


def _step(network: torch.nn.Module, inputs: Tensors) -> Tensors:
    ids, mask = inputs[IDS], inputs[MASK]
    keys = torch.arange(mask.shape[1])
    queries = (torch.arange(ids.shape[1]) + inputs[f"{PAST}.0.key"].shape[TIME]).unsqueeze(1)
    is_token = mask.unsqueeze(1) > 0

    given: dict[str, Any] = {IDS: ids, MASK: mask, _cache_argument(network): (cache := _cache_of(inputs))}
    if POSITIONS in inspect.signature(network.forward).parameters:
        # A token's position is the number of tokens before it, wherever the padding lies.
        given[POSITIONS] = torch.where(is_token & (keys < queries), 1.0, 0.0).sum(2).long()

    def plain_mask(*, mask_function: Callable[..., torch.Tensor], **_: Any) -> torch.Tensor:
        rows, head = torch.arange(ids.shape[0]).reshape(-1, 1, 1), torch.tensor(0)
        is_seen = is_token & mask_function(rows, head, queries, keys)
        return torch.where(is_seen, 0.0, torch.finfo(torch.float32).min).unsqueeze(1)

    with _masking(plain_mask):
        logits = network(**given, use_cache=True).logits
    return {LOGITS: logits, **_named(PRESENT, cache)}


def _cache_of(inputs: Tensors) -> DynamicCache:
    """Its layers hold the very inputs, so that each output is one Concat. None of them has a window: masks do that."""
    cache = DynamicCache()
    while f"{PAST}.{len(cache.layers)}.key" in inputs:
        keys, values = (inputs[f"{PAST}.{len(cache.layers)}.{part}"] for part in _PARTS)
        cache.update(keys, values, len(cache.layers))
        layer: Any = cache.layers[-1]
        layer.keys, layer.values = keys, values
    return cache


def _named(prefix: str, cache: Any) -> dict[str, torch.Tensor]:
    return {
        f"{prefix}.{index}.{part}": tensor
        for index, layer in enumerate(cache.layers)
        for part, tensor in zip(_PARTS, (layer.keys, layer.values), strict=True)
    }


def _cache_argument(network: torch.nn.Module) -> str:
    """Releases of transformers differ."""
    return "cache" if "cache" in inspect.signature(network.forward).parameters else "past_key_values"


@contextlib.contextmanager
def _masking(make_mask: Callable[..., torch.Tensor]) -> Iterator[None]:
    """In place of transformers' own way, which gathers from the padding at computed indices."""
    ALL_MASK_ATTENTION_FUNCTIONS["eager"] = make_mask
    try:
        yield
    finally:
        del ALL_MASK_ATTENTION_FUNCTIONS["eager"]
