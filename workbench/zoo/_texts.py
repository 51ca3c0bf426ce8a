"""Feeds for a text model, by the tokenizer of a repository on the hub."""

from __future__ import annotations

import contextlib
import importlib.util
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx_ir as ir

from workbench._errors import WorkbenchError, missing_extra
from workbench.graph._language import POSITIONS, past_inputs
from workbench.graph._model import Model, check_model
from workbench.graph._nodes import describe_type, dims_of, name_of
from workbench.zoo._repository import Repository, split

_FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
# These number their positions from 2.
_LIKE_ROBERTA = "camembert data2vec-text ibert longformer luke mpnet roberta xlm-roberta xlm-roberta-xl xmod".split()
_HAS_PAST = "use_cache_branch"  # where optimum has merged the first step and the later ones
_NO_LIMIT = 10**9  # transformers writes a huge number for none


def texts(model: Model, strings: Iterable[str], tokenizer: str | None = None) -> list[dict[str, np.ndarray]]:
    """Feeds for a text model, one for each string. The tokenizer is that of the model's repository, or of this one.

    A text is cut, with a warning, only where it is longer than the model takes. For a fixed length it is padded.
    A language model gets an empty cache, and positions if it takes them.
    """
    check_model(model)
    given = list(strings) if isinstance(strings, Iterable) and not isinstance(strings, str) else [strings]
    if not all(isinstance(each, str) for each in given):
        raise WorkbenchError("strings is a text, or a list of texts.")
    if not importlib.util.find_spec("tokenizers"):
        raise missing_extra("tokenizers", "hub")
    from tokenizers import Tokenizer

    cache = {name_of(value): _empty(value) for value in past_inputs(model._ir.graph)}
    if cache and any(value.name == _HAS_PAST for value in model._ir.graph.inputs):
        cache[_HAS_PAST] = np.array([False])
    inputs = [value for value in model._ir.graph.inputs if not value.is_initializer() and value.name not in cache]
    types = {name_of(value): value.dtype.numpy() for value in inputs if value.dtype}
    if unknown := [name for name in types if name not in (*_FIELDS, POSITIONS)]:
        raise WorkbenchError(f"A tokenizer does not give the input '{unknown[0]}'.")
    repository, _ = split(model._label if tokenizer is None else tokenizer)
    path = repository.download("tokenizer.json")
    try:
        own = Tokenizer.from_file(str(path))
    except Exception as error:  # it raises nothing narrower
        raise WorkbenchError(f"'{path}' is not a tokenizer: {error}.") from error
    with contextlib.suppress(WorkbenchError):  # a model from a file has only its tokenizer's word for its limit
        repository, _ = split(model._label)
    config = repository.optional_json("config.json")
    fixed = next((each.shape[-1] for each in inputs if each.shape and isinstance(each.shape[-1], int)), None)
    most = fixed if isinstance(fixed, int) else _most_tokens(config, repository)

    # The file's own settings are whatever its publisher last used.
    own.no_padding()
    own.no_truncation()
    encoded = own.encode_batch(given)
    if most and (long := sum(len(each) > most for each in encoded)):
        warnings.warn(f"{long} of {len(given)} texts were cut to the {most} tokens that the model takes.", stacklevel=2)
        own.enable_truncation(most)
        encoded = own.encode_batch(given)
    if fixed and "attention_mask" in types:
        for each in encoded:
            each.pad(fixed, pad_id=_count(config.get("pad_token_id")) or 0)
    first = 2 * (config.get("model_type") in _LIKE_ROBERTA)

    def row(encoding: Any, name: str) -> Iterable[int]:
        return range(first, first + len(encoding)) if name == POSITIONS else getattr(encoding, _FIELDS[name])

    return [{name: np.array([row(each, name)], dtype) for name, dtype in types.items()} | cache for each in encoded]


def _empty(past: ir.Value) -> np.ndarray:
    _, heads, length, size = dims_of(past) or ()
    if past.dtype is None or heads is None or size is None or length:
        raise WorkbenchError(f"Cannot make an empty cache for the input '{past.name}', {describe_type(past)}.")
    return np.zeros((1, heads, 0, size), past.dtype.numpy())


def _most_tokens(config: dict[str, Any], repository: Repository) -> int | None:
    """The model's number of positions. Its tokenizer may state fewer, but that is only a habit of its training."""
    stated = _count(repository.optional_json("tokenizer_config.json").get("model_max_length"))
    if positions := _count(config.get("max_position_embeddings")) or _count(config.get("n_positions")):
        return positions - 2 * (config.get("model_type") in _LIKE_ROBERTA or stated == positions - 2)
    return stated


def _count(value: object) -> int | None:
    return value if isinstance(value, int) and 0 < value < _NO_LIMIT else None
