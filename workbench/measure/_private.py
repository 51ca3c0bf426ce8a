"""Keeping a machine's paths and addresses out of what is meant to be published."""

from __future__ import annotations

import os
import re

from workbench.graph._model import Model
from workbench.graph._nodes import values_of

_START = r"(?<![\w./\\])(?:[A-Za-z]:[/\\]+|/)(?![/\\])"  # not that of a network path, which looking at would fetch
_PATH = re.compile(_START + r"""[^"\n\0]{0,1000}[/\\]""")
_OF_SOURCE = re.compile(_START + r"""[^"\n:]{0,1000}[/\\](?=[\w.-]+\.py\b)""")  # it may be another machine's
_ADDRESS = re.compile(r"\b(?:tcp|tls|ucx|wss?|inproc)://[^\s'\",>]+")


def impersonal(text: str) -> str:
    """With files by their names alone. Exporters name nodes like paths, so only folders that exist are taken out."""
    text, start = _OF_SOURCE.sub("", _ADDRESS.sub("an address", text)), 0
    while found := _PATH.search(text, start):
        ends = [each.end() for each in re.finditer(r"(?<=[^/\\:])[/\\]+", found[0])]
        length = next((end for end in reversed(ends) if os.path.isdir(found[0][:end])), 0)
        text, start = text[: found.start()] + text[found.start() + length :], found.start() + 1
    return text


def without_local_notes(model: Model) -> Model:
    """Exporters note each node's line of source, with the whole path."""
    copy = model.to_ir()
    graphs = [*copy.graphs(), *(g for each in copy.functions.values() for g in (each.graph, *each.subgraphs()))]
    for item in (copy, *graphs, *(each for graph in graphs for each in (*graph, *values_of(graph)))):
        if item.doc_string:
            item.doc_string = impersonal(item.doc_string)
        item.metadata_props.update({key: impersonal(text) for key, text in item.metadata_props.items()})
    return Model(copy, model._label)
