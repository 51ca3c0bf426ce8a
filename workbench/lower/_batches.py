"""A program for a few images of a batch, to run on each few in turn so that its buffers stay small."""

from __future__ import annotations

from dataclasses import replace

from onnx_ir import DataType

from workbench.graph._sizes import is_symbolic, typical
from workbench.lower._formula import BATCH, ROW
from workbench.lower._places import Buffer, Place, element_bytes
from workbench.lower._program import Contraction, Group, Opaque, Program
from workbench.lower._view import Mode, View


def batch_of(program: Program) -> int:
    return next((buffer.shape[0] for buffer in program.inputs if buffer.shape), 1)


def for_images(program: Program, images: int) -> Program | None:
    """None unless each image keeps to its own part of every buffer. Each buffer that is cut is a new one."""
    batch = batch_of(program)
    if images == batch:
        return program
    if images not in program.cuts:
        program.cuts[images] = None if program.appends else _for_images(program, batch, images)
    return program.cuts[images]


def _for_images(program: Program, batch: int, images: int) -> Program | None:
    cut = {buffer: _shorter(buffer, batch, images) for buffer in program.inputs if buffer.shape[:1] == (batch,)}
    for group in program.groups:
        for place in (group.places[operand] for operand in group.stored if not cut.keys().isdisjoint(group.places)):
            assert isinstance(place, Buffer)
            cut.setdefault(place, _shorter(place, batch, images))
    groups = [
        group if cut.keys().isdisjoint(group.places) else _cut(group, cut, batch, images) for group in program.groups
    ]
    found = tuple(group for group in groups if group)
    return replace(program, groups=found) if len(found) == len(groups) else None


def with_fixed_sizes(group: Group) -> Group:
    """As it typically is, to judge it by."""
    views = {
        at: View(tuple(tuple(Mode(*map(typical, mode)) for mode in axis) for axis in view.axes))
        for at, (_, view) in enumerate(group.operands)
    }
    terms = tuple(term._replace(data="1") if is_symbolic(term.data) else term for term in group.terms)
    return group.seeing(views, frame=tuple(map(typical, group.frame)), terms=terms)


def _shorter(buffer: Buffer, batch: int, images: int) -> Buffer:
    return replace(buffer, shape=(buffer.rows * images // batch, buffer.columns), is_cut=True)


def _cut(group: Group, cut: dict[Buffer, Buffer], batch: int, images: int) -> Group | None:
    anchor, axis = group.anchor, BATCH if group.frame[BATCH] != 1 or group.window else ROW
    if group.frame[axis] % batch or isinstance(anchor, Opaque):
        return None
    weight = anchor.weight if isinstance(anchor, Contraction) and (axis == ROW or anchor.window) else None
    shared = (weight.numbers, weight.scale, weight.zero) if weight else ()
    views = {}
    for operand, place in enumerate(group.places):
        if operand in shared and place not in cut:
            continue
        mode = _mode(place, group.operands[operand].dtype, cut, batch)
        if operand in shared or (view := _fewer(group.view(operand), axis, mode, images)) is None:
            return None
        views[operand] = view
    frame = tuple(size * images // batch if at == axis else size for at, size in enumerate(group.frame))
    places = tuple(cut.get(place, place) if isinstance(place, Buffer) else place for place in group.places)
    return group.seeing(views, frame=frame, places=places)


def _mode(place: Place, dtype: DataType, cut: dict[Buffer, Buffer], batch: int) -> Mode:
    """By which a view must go from image to image."""
    if not isinstance(place, Buffer) or place not in cut:
        return Mode(batch, 0)
    return Mode(batch, -1 if place.rows % batch else place.nbytes // element_bytes(dtype) // batch)


def _fewer(view: View, axis: int, mode: Mode, images: int) -> View | None:
    before, each, after = view.shape[:axis], view.shape[axis] // mode.size, view.shape[axis + 1 :]
    apart = view.reshaped((*before, mode.size, each, *after))
    if apart is None or apart.axes[axis] != (mode,) or mode.stride == -1:
        return None
    fewer = apart.sliced(axis, range(images))
    return fewer and fewer.reshaped((*before, images * each, *after))
