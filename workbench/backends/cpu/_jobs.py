"""The kernels that can do a group's work, and the copies that they need around them."""

from __future__ import annotations

from collections.abc import MutableSet
from typing import NamedTuple

from workbench.backends.cpu._layout import Chosen, laid_out, pixels_of
from workbench.backends.cpu._target import Target
from workbench.backends.cpu.kernels.channelwise_last import DepthwiseLast, PoolLast
from workbench.backends.cpu.kernels.depthwise import Depthwise
from workbench.backends.cpu.kernels.depthwise_bytes import DepthwiseBytes
from workbench.backends.cpu.kernels.digits import Digits
from workbench.backends.cpu.kernels.kernel import Kernel
from workbench.backends.cpu.kernels.own import Own
from workbench.backends.cpu.kernels.product import Product
from workbench.backends.cpu.kernels.product_first import ProductFirst
from workbench.backends.cpu.kernels.rows import Rows
from workbench.backends.cpu.kernels.scan import RunningSums
from workbench.backends.cpu.kernels.sparse import SparsePointwise
from workbench.backends.cpu.kernels.sparse_bytes import SparseBytes
from workbench.backends.cpu.kernels.sparse_tokens import SparseTokens
from workbench.backends.cpu.kernels.sparse_window import SparseWindow
from workbench.backends.cpu.kernels.window import Window
from workbench.backends.cpu.kernels.window_last import WindowLast
from workbench.backends.cpu.kernels.winograd import Winograd
from workbench.graph._permutations import CHANNELS_FIRST
from workbench.lower._formula import LOAD, Term, element_for
from workbench.lower._places import Buffer, Place
from workbench.lower._program import Access, Contraction, Group, Opaque, Pool, Scan, Store
from workbench.lower._view import View

_NEEDS_FIXED = "its kernel needs fixed sizes"
_FOR_ANY_SIZE = Digits, Product, Rows, RunningSums, SparseTokens
Kind = type[Kernel]
Copies = dict[tuple[Place, View, str | None], Buffer]  # that have been made, for later readers to share


class Job(NamedTuple):
    group: Group
    kind: Kind

    def misfits(self, channels_first: Chosen, laid: Group | None = None) -> list[int]:
        """`laid` is its group laid out, if that is at hand."""
        group = self.group
        in_arena = {at for at, place in enumerate(group.places) if isinstance(place, Buffer) and not place.outside}
        planes = {
            at: place for at, place in enumerate(group.places) if place in channels_first and isinstance(place, Buffer)
        }
        padded = {at for at, buffer in planes.items() if pixels_of(group.view(at)) == buffer.rows}
        return self.kind.misfits(laid or laid_out(group, channels_first), padded, in_arena)


def kinds_for(group: Group, target: Target) -> dict[Kind, str | None]:
    """Those for its anchor and its weight's format, each with its refusal, if any."""
    kinds: list[Kind]
    match group.anchor:
        case Contraction(weight=weight, window=None) if weight.block and is_staged(group, target):
            kinds = [SparseTokens] if group.symbols or group.multiplies_integers else [SparseTokens, SparsePointwise]
        case Contraction(weight=weight, window=window) if group.multiplies_integers:
            kinds = [SparseBytes if weight.block else DepthwiseBytes if window else Product]
        case Contraction(weight=weight, window=window) if weight.block:
            kinds = [SparseWindow if window else SparsePointwise]
        case Contraction(window=None) if Digits.suits(group, target):
            kinds = [Digits]
        case Contraction(window=window):
            kinds = [WindowLast, Winograd, DepthwiseLast, Window, Depthwise] if window else [Product, ProductFirst]
        case Pool():
            kinds = [PoolLast]
        case Scan():
            kinds = [RunningSums]
        case Opaque():
            kinds = [Own]
        case _:
            kinds = [Rows]
    return {
        kind: _NEEDS_FIXED if group.symbols and kind not in _FOR_ANY_SIZE else kind.refusal(group, target)
        for kind in kinds
    }


def is_staged(group: Group, target: Target) -> bool:
    """Whether a sparse product may have the kernel for tokens. Among images the others were tuned, and are kept."""
    assert isinstance(group.anchor, Contraction)
    return bool(group.symbols) or (group.anchor.of_tokens and not SparseTokens.refusal(group, target))


def bridged(job: Job, channels_first: MutableSet[Place], copies: Copies) -> tuple[list[Job], Job, list[Job]]:
    """The job on operands that lie as it needs, and the copies before and after it. It adds to `channels_first`."""
    group, before, after = job.group, list[Job](), list[Job]()
    for operand in job.misfits(channels_first):
        place, (dtype, view), stores = group.places[operand], group.operands[operand], operand in group.stored
        if stores or (buffer := copies.get((place, view, job.kind.layout))) is None:
            buffer = Buffer(f"{group.name}, copy {len(before) + len(after) + 1}", dtype, view.shape)
            ends = [(place, view), (buffer, View.contiguous(view.shape))]
            (after if stores else before).append(Job(_copy(buffer, *(ends[::-1] if stores else ends)), Rows))
            copies.update({} if stores else {(place, view, job.kind.layout): buffer})
            if job.kind.layout == CHANNELS_FIRST:
                channels_first.add(buffer)
        group = group.using(operand, buffer, View.contiguous(view.shape))
    return before, Job(group, job.kind), after


def _copy(buffer: Buffer, *ends: tuple[Place, View]) -> Group:
    frame, load = (1, buffer.rows, buffer.columns), Term(LOAD, element_for(buffer.dtype), data=0)
    operands = tuple(Access(buffer.dtype, view.reshaped(frame) or view) for _, view in ends)
    return Group(frame, None, (load,), (Store(1, 0),), operands, tuple(place for place, _ in ends), buffer.name)
