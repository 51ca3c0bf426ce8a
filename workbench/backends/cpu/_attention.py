"""Finding the steps that make up an attention, and joining them into one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from workbench.backends.cpu.kernels.attention import Attention
from workbench.backends.cpu.kernels.kernel import Kernel, Step, Tile
from workbench.backends.cpu.kernels.product import Product
from workbench.backends.cpu.kernels.rows import Rows
from workbench.graph._sizes import quotient
from workbench.lower._formula import COLUMN, CONSTANT
from workbench.lower._places import Buffer, Lookup, Place, element_bytes
from workbench.lower._view import View


def with_attention(steps: Sequence[Step]) -> list[Step]:
    """Each takes the place of its last step. Buffers are written once, so the first two can wait until then."""
    users, found = defaultdict[Place, set[int]](set), dict(enumerate(steps))
    for at, step in enumerate(steps):
        for place in step.groups[0].places:
            users[place].add(at)

    def only_reader(at: int) -> int | None:
        group = steps[at].groups[0]
        readers = {user for operand in group.stored for user in users[group.places[operand]]} - {at}
        return min(readers) if len(readers) == 1 and min(readers) > at else None

    for first, step in enumerate(steps):
        if not _multiplies_activations(step.kernel) or not (middle := only_reader(first)):
            continue
        are_free = (last := only_reader(middle)) and all(found.get(at) is steps[at] for at in (first, middle, last))
        if last and are_free and (joined := _joined(step, steps[middle], steps[last])):
            del found[first], found[middle]
            found[last] = joined
    return list(found.values())


def _multiplies_activations(kernel: Kernel) -> bool:
    return isinstance(kernel, Product) and not kernel.weight.constant and not kernel.margins


def _joined(first: Step, middle: Step, last: Step) -> Step | None:
    scores, weighed = first.groups[0], last.groups[0]
    rows = scores.frame[:COLUMN]
    if (
        not isinstance(middle.kernel, Rows)
        or not _multiplies_activations(last.kernel)
        or weighed.frame[:COLUMN] != rows
    ):
        return None
    reduction = middle.groups[0]
    if (
        not reduction.reduces
        or reduction.gathers
        or reduction.counts
        or reduction.frame[COLUMN] != scores.frame[COLUMN]
    ):
        return None
    if quotient(reduction.frame[0] * reduction.frame[1], rows[0] * rows[1]) != 1:
        return None
    if not (regrouped := reduction.reframed(scores.frame, lambda view: view.reshaped((*rows, view.shape[COLUMN])))):
        return None
    if (reducing := Rows.of(middle.kernel.target, regrouped)).direction != COLUMN:
        return None

    groups, weight = (scores, regrouped, weighed), last.kernel.weight
    between = dict.fromkeys(group.places[operand] for group in groups[:2] for operand in group.stored)
    if any(weighed.places[at] in between for at in (weight.numbers, weight.scale, weight.zero) if at is not None):
        return None
    places, operands = ([x for group in groups for x in getattr(group, name)] for name in ("places", "operands"))
    inner = []
    for buffer in between:
        assert isinstance(buffer, Buffer)
        own, width = [at for at, x in enumerate(places) if x is buffer], quotient(buffer.size, rows[0] * rows[1])
        if buffer.outside or width is None or not all(_keeps_to_its_row(operands[at].view, width) for at in own):  # type: ignore[arg-type]
            return None
        inner.append((width * element_bytes(buffer.dtype), tuple(own)))

    whole = replace(
        scores,
        frame=weighed.frame,
        terms=tuple(term for group in groups for term in group.terms if term.op == CONSTANT),  # for their symbols
        stores=(),
        operands=tuple(operands),
        places=tuple(Lookup(x.name, x.dtype, b"") if x in between else x for x in places),
        nodes=tuple(node for group in groups for node in group.nodes),
    )
    kernel = Attention.joining([first.kernel, reducing, _aligned(last.kernel, first.kernel.tile)], whole, inner)
    return Step(kernel, first.schedule, [whole])


def _keeps_to_its_row(view: View, width: int) -> bool:
    """In a buffer that has so many elements for each row."""
    whole = View.contiguous((*view.shape[:COLUMN], width))
    return view.offset == 0 and view.axes[:COLUMN] == whole.axes[:COLUMN]


def _aligned(kernel: Kernel, other: Tile) -> Kernel:
    """With a tile whose lines are a multiple of the other's, if it has room for that."""
    lines = kernel.tile.lines // other.lines * other.lines
    return replace(kernel, wanted=kernel.tile._replace(lines=lines)) if lines and not kernel.wanted else kernel
