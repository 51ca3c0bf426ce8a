"""Running sums along rows, an element at a time. They are for the positions of tokens, which are few."""

from __future__ import annotations

from workbench.backends.cpu.kernels.call import Call, Scope
from workbench.backends.cpu.kernels.kernel import Kernel
from workbench.lower._formula import BATCH, COLUMN, ROW
from workbench.lower._program import Scan


class RunningSums(Kernel):
    name, layout = "rows", None

    @property
    def label(self) -> str:
        return "running sum"

    @property
    def tasks(self) -> int:
        return self.group.frame[BATCH] * self.group.frame[ROW]

    @property
    def cycles(self) -> float:
        return 4 * self.tasks * self.group.frame[COLUMN]

    def emit(self, call: Call) -> None:
        b, anchor, (_, rows, columns) = call.b, self.group.anchor, self.group.frame
        assert isinstance(anchor, Scan)
        for task in b.range(call.first, call.stop, name="task"):
            total = b.variable(b.zeros(1, self.group.terms[0].element))
            for column in b.range(0, columns, name="column"):
                at, before = (task // rows, task % rows, column), total.get()
                total.set(after := before + call.load(anchor.source, at, COLUMN, 1))
                Scope(call, COLUMN, 1).results([(before if anchor.exclusive else after, at)])
