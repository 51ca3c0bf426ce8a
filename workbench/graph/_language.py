"""The inputs of a language model with a cache of keys and values. The names are those of optimum's exports."""

from __future__ import annotations

import re

import onnx_ir as ir

from workbench.graph._nodes import name_of, rank

IDS, MASK, POSITIONS, LOGITS = "input_ids", "attention_mask", "position_ids", "logits"
PAST, PRESENT = "past_key_values", "present"
TIME = 2  # the axis of a cache that grows, in [batch, heads, tokens, size]
_PAST = re.compile(rf"{PAST}\.\d+\.(key|value)")


def past_inputs(graph: ir.Graph) -> list[ir.Value]:
    return [value for value in graph.inputs if _PAST.fullmatch(name_of(value)) and rank(value) == 4]
