"""From a compiled function to the files of a library."""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Callable
from pathlib import Path

from workbench._errors import WorkbenchError, check_choice
from workbench._files import check_destination, make_folder, write_files
from workbench._progress import progress
from workbench._staging import Writer
from workbench.backends.cpu._jit import object_file
from workbench.backends.cpu._target import NAMED, Target
from workbench.graph.io._save import check_room
from workbench.runtime._code import Code
from workbench.runtime._collector import Constants
from workbench.runtime._plan import Expected, Zeros
from workbench.runtime.export import _weights
from workbench.runtime.export._contents import Contents, check_exportable, cpu_of, fixed_symbols
from workbench.runtime.export._entry import entry_points
from workbench.runtime.export._sources import BANNER, Sources, check_name, is_untouched


def export(
    folder: Path, code: Code, constants_for: Callable[[Code], Constants], target: str | None, name: str
) -> list[Path]:
    """Gives the files that it wrote."""
    check_name(name)
    check_exportable(code)
    symbols = fixed_symbols(code)
    if target is not None:
        check_choice("target", target, NAMED)
        code = for_target(code, NAMED[target])
    return write_library(folder, Contents(code, constants_for(code), symbols), name)


def for_target(code: Code, target: Target) -> Code:
    """Its layers are sparse or dense as suits that target, by the zeros that were planned. So other weights still get
    the same code. Schedules are for one machine's vectors, and are dropped."""
    settings = copy.copy(code.settings)
    settings.engine, settings.schedules = cpu_of(code).aimed_at(target), {}
    planned: dict[str, Expected] = {name: Zeros(each.zeros, each.block) for name, each in code.plan.items()}
    check_exportable(other := Code(code.source, settings, lambda layer: planned.get(layer.name)))
    return other


def write_library(folder: Path, contents: Contents, name: str) -> list[Path]:
    code, header, weights, example = (folder / each for each in (f"{name}.o", f"{name}.h", f"{name}.weights", "main.c"))
    if folder.is_dir():
        for path in (code, header, weights, example):
            check_destination(path)
        _check_replaceable(header, BANNER.encode())
        _check_replaceable(weights, _weights.MAGIC)

    kernels = {unit.symbol: unit.llvm() for unit in progress("Writing kernels", contents.units)}
    key = contents.key(kernels.values())
    public, others = entry_points(contents, name, key)
    modules = progress("Compiling kernels", [*public.values(), *others, *kernels.values()])
    sources = Sources(contents, name)
    texts = {code: object_file(modules, contents.target, public), header: sources.header().encode()}
    if not example.exists() or is_untouched(_start(example, 2**24)):
        texts[example] = sources.example().encode()

    writers: dict[Path, Writer] = {path: operator.methodcaller("write", text) for path, text in texts.items()}
    writers[weights] = functools.partial(_weights.write, key, contents.constants)
    make_folder(folder)
    check_room(weights, _weights.offsets(contents.constants)[-1])
    write_files(writers)
    return list(writers)


def _check_replaceable(path: Path, start: bytes) -> None:
    if path.exists() and _start(path, len(start)) != start:
        raise WorkbenchError(
            f"Cannot write '{path}': the file that is there is not from an export. Choose another folder or name."
        )


def _start(path: Path, count: int) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(count)
    except OSError as error:
        raise WorkbenchError(f"Cannot read '{path}', which an export would replace: {error.strerror}.") from error
