"""Loops as pseudo-code. `x[i :+ 16]` is 16 elements from i on, and a value that is used once is written where it is."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from workbench.loops._arithmetic import Text, spell, spell_number
from workbench.loops._ir import EFFECTS, Code, Pointer, Statement, size_of, walk

_LONGEST = 70  # characters of an expression that is written into another


class Line(NamedTuple):
    text: str
    statements: Sequence[Statement] = ()  # its own, and then those that are written into it


def as_text(code: Code) -> str:
    return "\n".join(line.text for line in as_lines(code))


def as_lines(code: Code) -> list[Line]:
    printer = _Printer(code)
    return [Line(f"def {code.name}({', '.join(map(printer.name, code.parameters))}):"), *printer.block(code.body)]


class _Printer:
    def __init__(self, code: Code) -> None:
        self._uses = Counter(_named(operand) for x in walk(code.body) if not _is_shorthand(x) for operand in x.operands)
        self._names: dict[Statement, str] = {}
        self._taken = Counter[str]()
        # What has not been written yet, and the variables that it reads. None stands for memory.
        self._waiting: dict[Statement, tuple[Text, set[Statement | None]]] = {}
        self._within: dict[Statement, list[Statement]] = {}
        self._spelling = list[Statement]()  # all that has gone into the latest text

    def name(self, statement: Statement) -> str:
        if statement not in self._names:
            stem = statement.name or ("p" if isinstance(statement, Pointer) else "v" if statement.lanes else "n")
            self._names[statement] = stem + str(self._taken[stem] or ("" if statement.name else 0))
            self._taken[stem] += 1
        return self._names[statement]

    def block(self, statements: Sequence[Statement]) -> list[Line]:
        lines = [line for statement in statements for line in self._lines(statement)] or [Line("pass")]
        return [Line(f"    {text}", own) for text, own in lines]

    def _lines(self, statement: Statement) -> Iterator[Line]:
        op, operands = statement.op, statement.operands
        if op == "variable" or _is_shorthand(statement):
            return
        reads = set[Statement | None]().union(
            *(self._waiting[x][1] for x in map(_named, operands) if x in self._waiting)
        )
        reads |= {operands[0]} if op == "get" else {None} if op in ("load", "acquire") else set()
        self._within[statement] = self._spelling = own = [statement]
        text = self._spell(statement)
        if op in EFFECTS:  # whatever waits, and reads what this changes, must come first
            changed = operands[0] if op == "set" else None
            for early in [x for x, (_, read) in self._waiting.items() if statement.blocks or changed in read]:
                yield Line(f"{self.name(early)} = {self._waiting.pop(early)[0].words}", self._within[early])
        if op in EFFECTS and (statement.blocks or not self._uses[statement]):
            yield Line(text.words, own)
            for index, block in enumerate(statement.blocks):
                yield from [Line("else:")] * (index and bool(block))
                yield from self.block(block) if block or not index else []
        elif self._uses[statement] == 1 and not statement.name and op not in EFFECTS and len(text.words) <= _LONGEST:
            self._waiting[statement] = text, reads
        else:
            yield Line(f"{self.name(statement)} = {text.words}", own)

    def _spell(self, statement: Statement) -> Text:
        op, operands, data = statement.op, statement.operands, statement.data
        if op in ("load", "store"):
            place = self._element(operands[0], (statement if op == "load" else operands[1]).lanes)
            return Text(place if op == "load" else f"{place} = {self._text(operands[1]).words}")
        texts = [self._text(each) for each in operands]
        words = [text.words for text in texts]
        match op:
            case "get":
                return texts[0]
            case "set" if words[1].startswith(f"{words[0]} + ") and texts[1].binding == spell("+", texts, "").binding:
                return Text(f"{words[0]} += {words[1].removeprefix(f'{words[0]} + ')}")
            case "set":
                return Text(f"{words[0]} = {words[1]}")
            case "for":
                return Text(f"for {self.name(statement)} in range({', '.join(words + [str(data)] * (data > 1))}):")
            case "if":
                return Text(f"if {words[0]}:" + "  # rarely" * data)
            case "forever":
                return Text("while True:")
            case "leave unless":
                return Text(f"if not ({words[0]}): break")
            case "dot":
                return spell("+", [texts[0], spell("dot", texts[1:], "")], "")
            case "lane" | "part":
                return Text(f"{texts[0].within(8)}[{data}]")
            case "shuffle":
                run = data == tuple(range(data[0], data[-1] + 1))
                both = texts[0].within(8) if max(data) < operands[0].lanes else f"join({', '.join(words)})"
                return Text(f"{both}[{f'{data[0]}:{data[-1] + 1}' if run else ', '.join(map(str, data))}]")
            case "bits":
                return Text(f"as_{statement.element}({words[0]})")
            case "table" | "stack":
                count = data if op == "stack" else len(data) // size_of(statement.element)
                return Text(f"{op}({statement.element}, {count})")
        return spell(data or op if op == "call" else op, texts, statement.element)

    def _text(self, x: Statement) -> Text:
        if x.op == "constant":
            return spell_number(x.data, x.element)
        if _is_shorthand(x):
            self._spelling.append(x)
            return self._text(x.operands[0]) if x.op == "cast" else spell("+", [*map(self._text, x.operands)], "")
        if x not in self._waiting:
            return Text(self.name(x))
        self._spelling += self._within[x]
        return self._waiting.pop(x)[0]

    def _element(self, pointer: Statement, lanes: int) -> str:
        base, _, index = (text := self._text(pointer)).words.partition(" + ")
        if not base.isidentifier():
            base, index = text.within(8), ""
        return f"{base}[{index or 0}{f' :+ {lanes}' if lanes else ''}]"


def _is_shorthand(x: Statement) -> bool:
    """A pointer a fixed way from another gets no name of its own."""
    near = x.op == "cast" or (x.op == "+" and x.operands[1].op == "constant")
    return near and isinstance(x, Pointer) and not x.name


def _named(x: Statement) -> Statement:
    return _named(x.operands[0]) if _is_shorthand(x) else x
