"""A repository on the Hugging Face hub, and getting its files."""

from __future__ import annotations

import importlib.util
import json
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any
from urllib.parse import quote, unquote

from workbench._errors import WorkbenchError, missing_extra

PREFIX = "hf://"
# As in huggingface_hub's own addresses, a revision has its slashes quoted, but for these two kinds.
_NAME = re.compile(
    r"(?P<name>[\w-][\w.-]*/[\w-][\w.-]*)(?:@(?P<revision>refs/(?:pr|convert)/[\w.-]+|[\w.%+-]+))?"
    r"(?:/(?P<file>.+\.onnx)(?(revision)|(?:@(?P<last>[\w.%+/-]+))?))?",
    re.ASCII,
)


@dataclass(frozen=True)
class Repository:
    name: str
    revision: str | None = None  # a branch, a tag or a commit

    def __str__(self) -> str:
        return f"{self.name}@{quote(self.revision, safe='')}" if self.revision else self.name

    def download(self, file: str) -> Path:
        """The hub's client shows the progress, and keeps the file for next time."""
        if not all(map(importlib.util.find_spec, ("huggingface_hub", "safetensors"))):
            raise missing_extra("huggingface_hub and safetensors", "hub")
        from huggingface_hub import hf_hub_download

        options: dict[str, Any] = {"revision": self.revision} if self.revision else {}
        try:
            return Path(hf_hub_download(self.name, file, **options))
        except Exception as error:  # its own exceptions and its HTTP library's share no base class
            raise NotDownloaded(
                f"Cannot get '{file}' of '{self}' from the Hugging Face hub: {' '.join(str(error).split())[:300]} "
                "The model 'fashion-mobilenetv2' needs no network."
            ) from error

    def json(self, file: str) -> dict[str, Any]:
        try:
            if not isinstance(content := json.loads((path := self.download(file)).read_bytes()), dict):
                raise ValueError("it is not a JSON object")
        except ValueError as error:
            raise WorkbenchError(f"'{path}' is damaged: {error}. Remove it, and try again.") from error
        return content

    def optional_json(self, file: str) -> dict[str, Any]:
        try:
            return self.json(file)
        except NotDownloaded:
            return {}


class NotDownloaded(WorkbenchError):
    pass


def split(name: str) -> tuple[Repository, str | None]:
    """The repository, and the file in it if one is named."""
    match = _NAME.fullmatch(name.removeprefix(PREFIX)) if isinstance(name, str) else None
    revision = match and unquote(match["revision"] or match["last"] or "")
    if not match or not is_within(match["file"] or "") or not is_within(revision or ""):
        raise WorkbenchError(
            f"{name!r} is not like '{PREFIX}owner/repository' or '{PREFIX}owner/repository@revision', "
            "with or without '/file.onnx'."
        )
    return Repository(match["name"], revision or None), match["file"]


def is_within(file: str) -> bool:
    """Whether it stays in the folder that it is taken from, on any system."""
    return not any(path.anchor or ".." in path.parts for path in (PurePosixPath(file), PureWindowsPath(file)))


def need_transformers() -> None:
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        raise missing_extra("PyTorch and transformers", "transformers")
