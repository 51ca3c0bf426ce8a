"""From loops to LLVM IR, a statement at a time."""

from __future__ import annotations

import itertools
import re
import struct
from collections.abc import Mapping, Sequence

import numpy as np

from workbench._arithmetic import power_of_two
from workbench.backends.cpu import _neon, _x86
from workbench.backends.cpu._target import Target
from workbench.loops._builder import Builder
from workbench.loops._functions import FUNCTIONS
from workbench.loops._ir import Code, Pointer, Statement, Value, size_of

_OF_FLOATS = {
    **{"+": "fadd", "-": "fsub", "*": "fmul", "/": "fdiv"},
    **{"<": "fcmp olt", "<=": "fcmp ole", ">": "fcmp ogt", ">=": "fcmp oge", "==": "fcmp oeq", "!=": "fcmp une"},
}
_OF_INTEGERS = {
    **{"+": "add", "-": "sub", "*": "mul", "//": "udiv", "%": "urem"},
    **{"&": "and", "|": "or", "^": "xor", "<<": "shl", ">>": "ashr"},
    **{"<": "icmp slt", "<=": "icmp sle", ">": "icmp sgt", ">=": "icmp sge", "==": "icmp eq", "!=": "icmp ne"},
}
_OF_UNSIGNED = _OF_INTEGERS | {">>": "lshr", "<": "icmp ult", "<=": "icmp ule", ">": "icmp ugt", ">=": "icmp uge"}
_DEBUGGING = """!1 = distinct !DISubprogram(name: "kernel", file: !2, type: !DISubroutineType(types: !{}), unit: !3)
!2 = !DIFile(filename: "loops", directory: "")
!3 = distinct !DICompileUnit(language: DW_LANG_C, file: !2, emissionKind: DebugDirectivesOnly)
!4 = !{i32 2, !"Debug Info Version", i32 3}
!llvm.dbg.cu = !{!3}
!llvm.module.flags = !{!4}
"""
_UNPLACED = re.compile(r"^  (?!.*!dbg).+", re.MULTILINE)  # an instruction


def as_llvm(code: Code, symbol: str, target: Target, line_numbers: Mapping[Statement, int] | None = None) -> str:
    """With `line_numbers` it has debugging information, by which the assembly tells where each instruction is from."""
    out = _Translation(target, line_numbers or {})
    parameters = ", ".join(f"{_type(each)} {out.fresh(each)}" for each in code.parameters)
    out.block(code.body)
    # A function that returns a number does so on every path.
    result, end = ("i32", "  unreachable") if out.returns else ("void", "  ret void")
    head = f"define {result} @{symbol}({parameters}) nounwind {_attributes(target)}{' !dbg !1' * bool(line_numbers)} {{"
    rarely = '!0 = !{!"branch_weights", i32 1, i32 99}'
    return "\n".join(
        [*out.globals, head, "entry:", *out.entry, *out.lines, end, "}", rarely, _DEBUGGING * bool(line_numbers)]
    )


def _attributes(target: Target) -> str:
    """The processor's name only tunes the code. As a `target-cpu` it would allow instructions that are not listed."""
    errata = ["fix-cortex-a53-835769"] * (not target.is_x86 and not target.has_dots)
    return f'"tune-cpu"="{target.cpu}" "target-features"="{",".join(f"+{x}" for x in (*target.features, *errata))}"'


class _Translation:
    def __init__(self, target: Target, line_numbers: Mapping[Statement, int]) -> None:
        self._line_numbers = line_numbers
        self.globals: dict[str, None] = {}
        self.entry, self.lines = list[str](), list[str]()
        self._target, self._numbers = target, itertools.count()
        self._names: dict[Statement, str] = {}
        self._parts: dict[Statement, list[Value]] = {}
        self._exits: list[str] = []
        self.returns = False

    def fresh(self, statement: Statement) -> str:
        self._names[statement] = name = f"%v{next(self._numbers)}"
        return name

    def block(self, statements: Sequence[Statement]) -> None:
        for statement in statements:
            first = len(self.lines)
            if statement.blocks or statement.op in ("leave unless", "return"):
                self._control(statement, *map(self._name, statement.operands))
            else:
                self._names[statement] = self._compute(statement, *statement.operands)
            if number := self._line_numbers.get(statement):
                placed = rf"\g<0>, !dbg !DILocation(line: {number}, scope: !1)"
                self.lines[first:] = [_UNPLACED.sub(placed, line) for line in self.lines[first:]]

    def _control(self, s: Statement, first: str = "", second: str = "") -> None:
        top, other, after = (f"b{next(self._numbers)}" for _ in range(3))
        write = self.lines.append
        match s.op:
            case "for":
                index = self.fresh(s)
                write(f"  br label %{top}.before\n{top}.before:")
                write(f"  br i1 {self._value(f'icmp slt i64 {first}, {second}')}, label %{top}, label %{after}\n{top}:")
                write(f"  {index} = phi i64 [{first}, %{top}.before], [{index}.next, %{other}]")
                self.block(s.blocks[0])
                write(f"  br label %{other}\n{other}:\n  {index}.next = add nsw i64 {index}, {s.data}")
                write(f"  br i1 {self._value(f'icmp slt i64 {index}.next, {second}')}, label %{top}, label %{after}")
            case "if":
                write(f"  br i1 {first}, label %{top}, label %{other}" + ", !prof !0" * s.data)
                for label, block in zip((top, other), s.blocks, strict=True):
                    write(f"{label}:")
                    self.block(block)
                    write(f"  br label %{after}")
            case "forever":
                write(f"  br label %{top}\n{top}:")
                self._exits.append(after)
                self.block(s.blocks[0])
                write(f"  br label %{top}")
                self._exits.pop()
            case "leave unless":
                write(f"  br i1 {first}, label %{after}, label %{self._exits[-1]}")
            case "return":
                write(f"  ret i32 {first}")
                self.returns = True
        write(f"{after}:")

    def _compute(self, s: Statement, *operands: Statement) -> str:
        """Gives the name of the result, if there is one."""
        kind, typed = _type(s), [f"{_type(each)} {self._name(each)}" for each in operands]
        match s.op:
            case "+" if isinstance(s, Pointer):
                return self._value(f"getelementptr {_element(s.element)}, {typed[0]}, {typed[1]}")
            case op if op in _OF_INTEGERS or op == "/":
                return self._value(f"{_instructions(operands[0])[op]} {typed[0]}, {self._name(operands[1])}")
            case "max" | "min" if self._target.is_x86 or s.element != "float32":
                beyond = _instructions(s)[">" if s.op == "max" else "<"]
                condition = self._value(f"{beyond} {typed[1]}, {self._name(operands[0])}")
                return self._value(f"select {_vector('i1', s.lanes)} {condition}, {typed[1]}, {typed[0]}")
            case "where":
                return self._value(f"select {typed[1]}, {typed[0]}, {typed[2]}")
            case "multiply-add" | "sqrt" | "sin" | "cos":  # the last two are the C library's, a lane at a time
                return self._call(kind, f"llvm.{s.op.replace('multiply-add', 'fmuladd')}.{_suffix(s)}", *typed)
            case "lowest_bit":
                return self._call(kind, "llvm.cttz.i64", typed[0], "i1 1")
            case "convert" | "bits":
                return self._value(f"{_conversion(operands[0], s)} {typed[0]} to {kind}")
            case "from_float16" if not self._target.is_sse2:
                halves = self._value(f"bitcast {typed[0]} to {_vector('half', s.lanes)}")
                return self._value(f"fpext {_vector('half', s.lanes)} {halves} to {kind}")
            case "to_float16" if not self._target.is_sse2:
                halves = self._value(f"fptrunc {typed[0]} to {_vector('half', s.lanes)}")
                return self._value(f"bitcast {_vector('half', s.lanes)} {halves} to {kind}")
            case "address":
                return self._value(f"ptrtoint {typed[0]} to i64")
            case "cast":
                return self._name(operands[0])
            case "lane":
                return self._value(f"extractelement {typed[0]}, i32 {s.data}")
            case "shuffle":
                return self._shuffle(typed[0], typed[1], s.data)
            case "vector" | "broadcast":
                vector = "poison"
                for lane, scalar in enumerate(typed):
                    vector = self._value(f"insertelement {kind} {vector}, {scalar}, i32 {lane}")
                if s.op == "vector":
                    return vector
                return self._shuffle(f"{kind} {vector}", f"{kind} poison", [0] * s.lanes)
            case "variable" | "stack":
                held = f"[{s.data} x {_element(s.element)}]" if s.op == "stack" else kind
                self.entry.append(f"  {self.fresh(s)} = alloca {held}, align 64")
                return self._names[s]
            case "table":
                name, text = f"@table{next(self._numbers)}", "\\" + s.data.hex("\\")
                self.globals[f'{name} = private constant [{len(s.data)} x i8] c"{text}", align 64'] = None
                return name
            case "function":
                self.globals[f"declare void @{s.data}()"] = None
                return f"@{s.data}"
            case "load" | "get":
                return self._load(s, f"ptr {self._name(operands[0])}")
            case "store" | "set":
                return self._store(s, operands[1], f"ptr {self._name(operands[0])}")
            case "prefetch":
                return self._call("void", "llvm.prefetch.p0", typed[0], "i32 0", f"i32 {4 - s.data}", "i32 1")
            case "acquire":
                return self._value(f"load atomic {kind}, {typed[0]} acquire, align 8")
            case "release":
                return self._value(f"store atomic {typed[1]}, {typed[0]} release, align 8", "void")
            case "exchange":
                pair = self._value(f"cmpxchg {', '.join(typed)} acq_rel acquire")
                return self._value(f"extractvalue {{i64, i1}} {pair}, 1")
            case "in_order":
                vector = "v" if self._target.is_x86 else "w"
                return self._value(f'call {kind} asm sideeffect "", "={vector},0"({typed[0]})')
            case "call" if s.data:
                return self._call(kind, s.data, *typed)
            case "call":
                return self._value(f"call void {self._name(operands[0])}({', '.join(typed[1:])})", "void")
            case "part":
                return self._name(self._parts[operands[0]][s.data])
        return self._written_out(s, operands)

    def _written_out(self, s: Statement, operands: Sequence[Statement]) -> str:
        b = Builder(s.op)
        arguments = [Value(b, "parameter", each.element, each.lanes, (), None) for each in operands]
        self._names.update(zip(arguments, map(self._name, operands), strict=True))
        own = (_x86 if self._target.is_x86 else _neon).INSTRUCTIONS.get(s.op)
        result = own(s, self._target, *arguments) if own else FUNCTIONS[s.op](*arguments)
        self.block(b.body)
        self._parts[s] = result if isinstance(result, list) else [result]
        return self._name(self._parts[s][0])

    def _load(self, s: Statement, address: str) -> str:
        if not (mask := self._mask(s) if s.op == "load" else None):
            return self._value(f"load {_type(s)}, {address}, align 1")
        whole = _vector(_element(s.element), lanes := power_of_two(s.lanes))
        name = f"llvm.masked.load.{_suffix(s, lanes)}.p0"
        loaded = f"{whole} {self._call(whole, name, address, mask, f'{whole} zeroinitializer')}"
        return self._shuffle(loaded, loaded, range(s.lanes))

    def _store(self, s: Statement, x: Statement, address: str) -> str:
        typed = f"{_type(x)} {self._name(x)}"
        if not (mask := self._mask(x) if s.op == "store" else None):
            return self._value(f"store {typed}, {address}, align 1", "void")
        lanes = power_of_two(x.lanes)
        whole = f"{_vector(_element(x.element), lanes)} {self._shuffle(typed, typed, range(lanes))}"
        return self._call("void", f"llvm.masked.store.{_suffix(x, lanes)}.p0", whole, address, mask)

    def _mask(self, x: Statement) -> str | None:
        """For part of a register. With AVX2 a masked move is slower than several small ones."""
        if self._target.isa != "avx512" or not x.lanes or x.lanes == (lanes := power_of_two(x.lanes)):
            return None
        return f"<{lanes} x i1> <{', '.join(f'i1 {int(lane < x.lanes)}' for lane in range(lanes))}>"

    def _shuffle(self, first: str, second: str, lanes: Sequence[int]) -> str:
        order = ", ".join(f"i32 {lane}" for lane in lanes)
        return self._value(f"shufflevector {first}, {second}, <{len(lanes)} x i32> <{order}>")

    def _call(self, kind: str, name: str, *typed: str) -> str:
        types = (each[: each.index(">") + 1] if each.startswith("<") else each.split()[0] for each in typed)
        self.globals[f"declare {kind} @{name}({', '.join(types)})"] = None
        return self._value(f"call {kind} @{name}({', '.join(typed)})", kind)

    def _value(self, instruction: str, kind: str = "") -> str:
        name = "" if kind == "void" else f"%v{next(self._numbers)}"
        self.lines.append(f"  {name} = {instruction}" if name else f"  {instruction}")
        return name

    def _name(self, x: Statement) -> str:
        if x.op != "constant":
            return self._names[x]
        number = f"0x{struct.pack('>d', np.float32(x.data)).hex()}" if x.element == "float32" else str(x.data)
        return f"splat ({_element(x.element)} {number})" if x.lanes else number


def _instructions(x: Statement) -> dict[str, str]:
    return _OF_FLOATS if x.element == "float32" else _OF_INTEGERS if x.element.startswith("int") else _OF_UNSIGNED


def _conversion(source: Statement, result: Statement) -> str:
    signed, before, after = source.element.startswith("int"), _bits(source.element), _bits(result.element)
    if result.op == "convert" and "float32" in (source.element, result.element):
        sign = "si" if signed or result.element.startswith("int") else "ui"
        return f"fpto{sign}" if source.element == "float32" else f"{sign}tofp"
    if result.op == "bits" or before == after:
        return "bitcast"
    return "trunc" if after < before else "sext" if signed else "zext"


def _bits(element: str) -> int:
    return 1 if element == "bool" else 8 * size_of(element)


def _element(element: str) -> str:
    return "float" if element == "float32" else f"i{_bits(element)}" if element else "void"


def _vector(element: str, lanes: int) -> str:
    return f"<{lanes} x {element}>" if lanes else element


def _type(x: Statement) -> str:
    return "ptr" if isinstance(x, Pointer) else _vector(_element(x.element), x.lanes)


def _suffix(x: Statement, lanes: int = 0) -> str:
    """By which an intrinsic's name tells its type."""
    return f"v{lanes or x.lanes}" * bool(x.lanes) + ("f32" if x.element == "float32" else _element(x.element))
