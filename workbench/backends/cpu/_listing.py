"""A kernel's loops and its assembly, in which each line knows what it came from."""

from __future__ import annotations

from workbench.backends._stage import LinkedCode
from workbench.backends.cpu._jit import assembly
from workbench.backends.cpu._llvm import as_llvm
from workbench.backends.cpu._objects import Unit
from workbench.loops._text import as_lines


def linked_code(unit: Unit) -> LinkedCode:
    lines = as_lines(code := unit.loops())
    numbers = {statement: number for number, line in enumerate(lines, 1) for statement in line.statements}
    instructions, number = list[tuple[str, int | None]](), 0
    for text in assembly(as_llvm(code, unit.symbol, unit.target, numbers), unit.target).splitlines():
        match text.split():
            case [".loc", _, line, *_]:
                number = int(line)  # 0 for an instruction that serves several
            case [label] if label.startswith(".LBB"):
                instructions.append((label, None))
            case [mnemonic, *operands] if text[0].isspace() and not mnemonic.startswith("."):
                instructions.append((f"  {mnemonic} {' '.join(operands)}".rstrip(), number - 1 if number else None))
    return LinkedCode([(text, own[0].origin if own else None) for text, own in lines], instructions)
