"""A library's text in C: its header, and an example of its use. Whatever comes from the model is made harmless."""

from __future__ import annotations

import re
import string
import zlib
from collections.abc import Iterable
from importlib import resources

from onnx_ir import DataType

from workbench._errors import WorkbenchError
from workbench.runtime.export._contents import Array, Contents
from workbench.runtime.export._entry import Status, Workspace
from workbench.runtime.export._weights import VERSION

BANNER = "/* Exported by onnx-workbench."

_TYPES = {DataType.FLOAT: "float", DataType.DOUBLE: "double", DataType.BOOL: "bool"}
_TYPES |= dict.fromkeys((DataType.FLOAT16, DataType.BFLOAT16), "uint16_t")
_TAKEN = ("main", "input", "output")  # by the example
_LONGEST = 48  # characters of a name in C


def check_name(name: object) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9]*(_[A-Za-z0-9]+)*", name):
        raise WorkbenchError(f"name must be a word for C, of letters, digits and single underscores, not {name!r}.")
    if name.lower() in _TAKEN or len(name) > _LONGEST:
        raise WorkbenchError(f"name cannot be {name!r}. It has up to {_LONGEST} characters, and is not in {_TAKEN}.")


def is_untouched(example: bytes) -> bool:
    """Whether that is an example as we wrote it, which nobody will miss."""
    first, _, rest = example.partition(b"\n")
    return first == _stamp(rest).encode()


class Sources:
    def __init__(self, contents: Contents, name: str) -> None:
        self._contents, self._name = contents, name
        self._inputs, self._outputs = _identifiers("input", contents.inputs), _identifiers("output", contents.outputs)
        self._optional = [own for own, array in self._inputs.items() if array.name in contents.numbers]

    def header(self) -> str:
        contents, upper, arrays = self._contents, self._name.upper(), self._inputs | self._outputs
        parameters = [f"{'const ' * (own in self._inputs)}{_type(array)} *{own}" for own, array in arrays.items()]
        return self._filled(
            "model.h",
            banner=BANNER,
            model=_quoted(contents.label),
            target=" ".join([contents.target.triple, *contents.target.features]),
            version=VERSION,
            threads=contents.threads,
            workspace=Workspace(contents).nbytes,
            counts="\n".join(
                f"#define {self._count(own)} {array.size} /* {self._described(own, array)} */"
                for own, array in arrays.items()
            ),
            statuses="\n".join(f"    {upper}_{each.name} = {number}," for number, each in enumerate(Status)),
            messages="\n".join(f'    case {upper}_{each.name}: return "{each.value}";' for each in Status),
            parameters=", ".join(["void *workspace", *parameters]),
        )

    def example(self) -> str:
        arrays = {own: array for own, array in (self._inputs | self._outputs).items() if own not in self._optional}
        given = [own for own in self._inputs if own in arrays]
        arguments = ["NULL" if own in self._optional else own for own in self._inputs | self._outputs]
        text = self._filled(
            "main.c",
            usage="".join(f" [{own}" for own in arrays) + "]" * len(arrays),
            arrays="\n".join(
                f"static {_type(array)} {own}[{self._count(own) if array.size else 1}];"
                for own, array in arrays.items()
            ),
            reads="\n".join(f"    if (*files) load(*files++, {own}, {self._bytes(own)});" for own in given),
            arguments=", ".join(["workspace", *arguments]),
            writes="\n".join(
                f"    if (*files) save(*files++, {own}, {self._bytes(own)});\n    SHOW({own}, {self._count(own)});"
                for own in self._outputs
            ),
        )
        return f"{_stamp(text.encode())}\n{text}"

    def _filled(self, template: str, **parts: object) -> str:
        text = resources.files(__package__).joinpath(f"{template}.in").read_text("ascii")
        return string.Template(text).substitute(parts, name=self._name, NAME=self._name.upper())

    def _count(self, identifier: str) -> str:
        return f"{self._name}_{identifier}_COUNT".upper()

    def _bytes(self, identifier: str) -> str:
        return f"{self._count(identifier)} * sizeof *{identifier}"

    def _described(self, identifier: str, array: Array) -> str:
        order = f", in memory in the order {list(array.order or ())}" * bool(array.order)
        default = ", or NULL for its default" * (identifier in self._optional)
        return f"{_quoted(array.name)}: {array.dtype.numpy().name}{list(array.shape)}{order}{default}"


def _identifiers(kind: str, arrays: Iterable[Array]) -> dict[str, Array]:
    """In one case, since each is also part of a macro's name. No keyword of C or C++ starts as they do."""
    found: dict[str, Array] = {}
    for at, array in enumerate(arrays):
        own = "_".join([kind, *re.findall(r"[a-z0-9]+", array.name.lower()[:_LONGEST])])
        while own in found or own == kind:
            own += f"_{at}"
        found[own] = array
    return found


def _type(array: Array) -> str:
    return _TYPES.get(array.dtype, f"{array.dtype.numpy().name}_t")


def _quoted(text: str) -> str:
    """As C would write it. Nothing is left that could end a comment, start one, or make a trigraph."""
    return '"' + re.sub(r"[^\w ./:()+-]", _in_octal, text[:200], flags=re.ASCII) + '"'


def _in_octal(match: re.Match[str]) -> str:
    return "".join(f"\\{byte:03o}" for byte in match[0].encode(errors="replace"))


def _stamp(text: bytes) -> str:
    return f"/* An example. Once you change it, exporting again leaves it alone ({zlib.crc32(text):08x}). */"
