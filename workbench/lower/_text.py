"""A group in words. Every name in it is a model's, and so is quoted."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from workbench.graph._window import Spread
from workbench.loops._arithmetic import Text, spell
from workbench.lower._formula import ANCHOR, CONSTANT, LOAD, REDUCE, REDUCTIONS
from workbench.lower._program import Contraction, Group, Pool, Scan, Store, Window

_LONGEST = 60  # characters of a term that is written into another


def kind_of(group: Group) -> str:
    if group.anchor:
        return {Contraction: "contraction", Pool: "pool", Scan: "running sum"}.get(type(group.anchor), "own kernel")
    if group.reduces:
        return "reduction"
    return "copy" if group.only_copies else "element-wise"


def lines_of(group: Group) -> Iterator[tuple[str, set[int | Store]]]:
    """Each with the terms that are written in it, and its store."""
    terms, texts, count = group.terms, dict[int, Text](), 0
    within = dict[int, set[int | Store]]()
    uses = Counter([*(each for index in group.live for each in terms[index].operands), *(s.term for s in group.stores)])
    stored = {store.term for store in group.stores}
    for index in group.live:
        term, operands = terms[index], [texts[each] for each in terms[index].operands]
        if term.op == ANCHOR:
            text = Text(_anchor(group))
        elif term.op == LOAD:
            text = Text(_name(group, term.data) + "".join(f"[{each.words}]" for each in operands))
        elif term.op == REDUCE:
            text = Text(f"row_{REDUCTIONS[term.data]}({operands[0].words})")
        else:
            text = _constant(term.data) if term.op == CONSTANT else spell(term.op, operands, term.element)
        within[index] = {index, *(inner for each in term.operands for inner in within[each])}
        too_long = len(text.words) > _LONGEST and index not in stored
        if term.op == ANCHOR or (operands and (uses[index] > 1 or too_long)):
            yield f"t{count} = {text.words}", within[index]
            text, count, within[index] = Text(f"t{count}"), count + 1, set()
        texts[index] = text
    for store in group.stores:
        yield f"{_name(group, store.operand)} = {texts[store.term].words}", {store, *within[store.term]}


def _constant(digits: object) -> Text:
    return Text(digits) if isinstance(digits, str) else Text(str(digits), 0)


def _anchor(group: Group) -> str:
    anchor = group.anchor
    if isinstance(anchor, Pool):
        less = "" if anchor.zero is None else f" - {_name(group, anchor.zero)}"
        return f"window_{REDUCTIONS[anchor.op]}({_typed(group, anchor.source)}{less}, {_window(anchor.window)})"
    if isinstance(anchor, Scan):
        return f"sum_{'before' if anchor.exclusive else 'so_far'}({_typed(group, anchor.source)})"
    if not isinstance(anchor, Contraction):
        assert anchor is not None
        return f"{anchor.code.name}({', '.join(_typed(group, each) for each in anchor.sources if each is not None)})"
    weight = anchor.weight
    source = _typed(group, anchor.source) + ("" if anchor.zero is None else f" - {_name(group, anchor.zero)}")
    numbers = _typed(group, weight.numbers) + ("" if weight.zero is None else f" - {_name(group, weight.zero)}")
    scaled = [] if weight.scale is None else [f"times {_name(group, weight.scale)} in groups of {weight.group}"]
    window = [_window(anchor.window)] if anchor.window else []
    return f"contract({', '.join([source, numbers, weight.format, *scaled, *window])})"


def _window(window: Window) -> str:
    down, across = window
    sizes = {"stride": (down.stride, across.stride), "dilation": (down.dilation, across.dilation)}
    more = "".join(f", {name} {y}x{x}" for name, (y, x) in sizes.items() if y * x > 1)
    return f"{'transposed ' * isinstance(across, Spread)}window {down.taps}x{across.taps}{more}"


def _name(group: Group, operand: int) -> str:
    return repr(group.places[operand].name)


def _typed(group: Group, operand: int) -> str:
    dtype, view = group.operands[operand]
    return f"{_name(group, operand)}: {dtype.numpy().name}{list(view.shape)}"
