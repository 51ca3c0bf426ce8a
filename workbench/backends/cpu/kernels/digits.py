"""One row of floats times 4-bit weights, in integer instructions. This is a decoder's step.

Making a float of each weight costs more than fetching it. So each span of the row is written in fixed point, to 23 bits
of its largest number, and cut into three signed bytes. Each of those digits has its own sums of products of bytes.
"""

from __future__ import annotations

import math

from onnx_ir import DataType

from workbench.backends.cpu._target import Target
from workbench.backends.cpu.kernels.call import Call, Range
from workbench.backends.cpu.kernels.factors import Factors
from workbench.backends.cpu.kernels.product import AHEAD, Product
from workbench.backends.cpu.kernels.right import Right
from workbench.loops._ir import Index, Pointer, Value
from workbench.lower._formula import COLUMN
from workbench.lower._program import Group

_DIGITS, _LARGEST = 3, 2**22 - 1
_LONGEST = 32  # numbers in a span. So many products of a nibble and a byte add up within int16, two to a lane
_TINY = 1e-30  # a span's largest number counts as at least this, so that it can be divided by


class Digits(Product):
    """With more lines than one it is the plain product, which then makes each float only once."""

    @staticmethod
    def suits(group: Group, target: Target) -> bool:
        return not target.is_sse2 and Factors.of(group, target, 1).stacked > 1

    @property
    def span(self) -> int:
        return math.gcd(self.weight.group or self.depth, _LONGEST)

    @property
    def pitch(self) -> int:
        """Words of scratch for a span. For each digit they are its bytes, their sum, and what it counts in."""
        return _DIGITS * (self.span // 4 + 2)

    @property
    def scratch(self) -> int:
        return max(super().scratch, self.depth // self.span * self.pitch * self.streams)

    def emit_block(self, call: Call, batch: Value, tiles: Range, panels: Range) -> None:
        if not self.streams:
            super().emit_block(call, batch, tiles, panels)
            return
        for row in call.b.range(*tiles, name="row"):
            rarely, usually = call.b.either(self._stage(call, batch, row), rarely=True)
            with rarely:
                super().emit_block(call, batch, (row, row + 1), panels)
            with usually:
                for panel in call.b.range(*panels, name="panel"):
                    self._multiply(call, batch, row, panel)

    def _stage(self, call: Call, batch: Value, row: Value) -> Value:
        """Gives whether the row has an infinity or a NaN, which have no digits."""
        b, span, seen = call.b, self.span, call.b.variable(call.b.zeros(self.span), "seen")
        # A word of weights has eight nibbles. The low ones of its bytes are the even places, and the high ones the odd.
        order = [eight + odd + place for eight in range(0, span, 8) for odd in (0, 1) for place in range(0, 8, 2)]
        for at in b.range(0, self.depth // span, name="span"):
            x = call.load(self.factors.anchor.source, (batch, row, at * span), COLUMN, span)
            seen.add(x * 0)
            unit = abs(x).fold("max").at_least(_TINY) * (1 / _LARGEST)
            rest = (x * (1 / unit).broadcast(span)).nearest()
            for digit in range(_DIGITS):
                own, place = rest << 24 >> 24, self._digit(call, at, digit)
                place.store(own.to("int8").pick(order))
                (place + span // 4).store(own.fold() * -self._lift if self.weight.zero is None else own.fold())
                (place + span // 4 + 1).store(unit * 256**digit)
                rest = (rest - own) >> 8
        return seen.get().fold().is_nan().named("not_finite")

    def _multiply(self, call: Call, batch: Value, row: Value, panel: Value) -> None:
        b, panels, right = call.b, self.panels, Right(self.factors, call, batch, panel)
        totals, lanes, count = b.stack(panels.width, "sums"), panels.lanes, panels.vectors
        for v in range(count):
            bias = call.bias((0, 0, panels.column(b, panel, v)), COLUMN, panels.filled)
            (totals + v * lanes).store(bias.resized(lanes))
        for at in b.range(0, self.depth // self.span, name="span"):
            for vector in b.range(0, count, name="vector"):
                part, total = self._span_sum(call, right, at, vector), totals + vector * lanes
                scale = part.like(1) if self.weight.scale is None else right.scale(at * self.span, vector)
                total.store(part.times_plus(scale, total.load(lanes)))
        sums = [(totals + v * lanes).load(panels.filled) for v in range(count)]
        call.finish_rows([sums], batch, row, lambda v: panels.column(b, panel, v))

    def _span_sum(self, call: Call, right: Right, at: Value, vector: Value) -> Value:
        b, span, lanes, nibbles = call.b, self.span, self.panels.lanes, list[Value]()
        for eight in range(0, span, 8):
            words = (right.packed(at * span + eight) + vector * (4 * lanes)).load(4 * lanes).bits("int32")
            (right.packed(at * span) + ((vector * span + eight) * (lanes // 2) + AHEAD)).prefetch()  # in memory's order
            words = words ^ -0x77777778 if self._lift else words
            nibbles += [(each & 0x0F0F0F0F).bits(b.target.left_bytes) for each in (words, words >> 4)]
        parts = []
        for digit in range(_DIGITS):
            place = self._digit(call, at, digit)
            start = (place + span // 4).splat(lanes)
            if self.weight.zero is not None:
                start *= -self._lift - right.across(self.weight.zero, at * span, vector)
            total = b.variable(start)
            total.add_dots(*((own, (place + word).splat(lanes).bits("int8")) for word, own in enumerate(nibbles)))
            parts.append((total.get().to("float32"), (place + span // 4 + 1).as_pointer_to("float32").splat(lanes)))
        result = parts[0][0] * parts[0][1]
        for total_of_digit, unit in parts[1:]:
            result = total_of_digit.times_plus(unit, result)
        return result

    @property
    def _lift(self) -> int:
        """What makes a nibble unsigned."""
        return 8 * (self.factors.right.dtype == DataType.INT4)

    def _digit(self, call: Call, span: Index, digit: int) -> Pointer:
        return call.scratch.as_pointer_to("int32") + (span * self.pitch + digit * self.pitch // _DIGITS)
