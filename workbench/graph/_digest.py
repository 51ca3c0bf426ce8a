"""A digest of a model's graph and weights, made in little memory."""

from __future__ import annotations

import hashlib

from workbench._progress import progress
from workbench.constants._stream import flat_chunks
from workbench.graph._model import Model
from workbench.graph._serialize import serialize
from workbench.graph._tensors import hollow_out, is_large


def digest_of(model: Model) -> str:
    marker, recipes = hollow_out(copy := model.to_ir(), is_large)
    digest = hashlib.sha256(serialize(copy).SerializeToString(deterministic=True).replace(marker.encode(), b""))
    for recipe in progress("Reading weights", recipes.values()):
        for chunk in flat_chunks(recipe):
            digest.update(chunk.view("u1").data)
    return digest.hexdigest()
