"""The passes that look after the pool of constants."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from workbench._display import counted, in_bytes
from workbench._progress import progress
from workbench.graph._tensors import replace_tensors, tensors_of
from workbench.passes._driver import Finding, Pass, Rewritten
from workbench.passes._editor import Editor


def collect_garbage(editor: Editor) -> Iterator[Finding]:
    """Free constants that the graph no longer uses."""
    before = editor.pool.usage
    editor.pool.collect(tensors_of(editor.model))
    after = editor.pool.usage
    if count := before.constants - after.constants:
        freed = in_bytes(before.live_bytes - after.live_bytes)
        yield "", "pool", Rewritten(f"let go of {counted(count, 'constant')}, and {freed} of memory")


def scrub(editor: Editor) -> Iterator[Finding]:
    """Read every constant into memory.

    The model then depends on no file.
    """
    lazy = sum(isinstance(tensor, ir.LazyTensor) for tensor in tensors_of(editor.model))
    if not lazy:
        return

    def dense(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if not isinstance(tensor, ir.LazyTensor):
            return tensor
        bar.update()
        return editor.pool.scrubbed(tensor)

    editor.pool.collect([])  # so that each goes as soon as it is replaced
    with progress("Scrubbing", total=lazy, unit=" constants") as bar:
        replace_tensors(editor.model, dense)
    editor.pool.collect(tensors_of(editor.model))
    yield "", "pool", Rewritten(f"made {counted(lazy, 'constant')} dense")


COLLECT_GARBAGE = Pass("collect-garbage", None, finish=collect_garbage)
SCRUB = Pass("scrub", None, finish=scrub, stage=2)
