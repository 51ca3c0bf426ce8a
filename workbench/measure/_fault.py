"""Finding the rewrite that makes a model wrong."""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from workbench._display import Displayed, Table
from workbench._errors import WorkbenchError
from workbench._progress import tell
from workbench.graph._model import Model
from workbench.measure._diff import Difference, first_divergence, named
from workbench.measure._engines import open_reference
from workbench.measure._quality import checker, compare
from workbench.passes._driver import Pass, run_passes
from workbench.passes._pipeline import choose_passes
from workbench.passes._registry import Options
from workbench.runtime._examples import example_feeds
from workbench.runtime._feeds import Feeds, Shapes


@dataclass(frozen=True, repr=False)
class Fault(Displayed):
    step: int  # the number of the rewrite, from 1
    pass_name: str
    node: str
    op_type: str
    detail: str
    value: Difference | None
    refusal: str | None  # in place of a value: why the graph no longer runs

    def _headline(self) -> str:
        where = (
            f"The pass '{self.pass_name}' goes wrong at rewrite {self.step:,}, on the {self.op_type} node '{self.node}'"
        )
        return f"{where}. " + (self.refusal or (f"The first value to diverge: {self.value}" if self.value else ""))

    def _tables(self) -> list[Table]:
        return []


def find_fault(
    model: Model,
    *,
    passes: Iterable[str] | None = None,
    options: Options | None = None,
    shapes: Shapes | None = None,
    feeds: Feeds | None = None,
) -> Fault | None:
    """Run the passes as `wb.optimize` does. If the results then differ, bisect for the rewrite after which they do."""
    model, chosen = named(model), choose_passes(passes, None, False, options=options)
    feeds = example_feeds(model, shapes) if feeds is None else feeds
    check, events = checker(model, feeds), run_passes(model.to_ir(), chosen).rewrites

    def failure(step: int) -> str | None:
        """Empty if it runs and is wrong."""
        tell(f"Trying {step:,} rewrites")
        try:
            return None if check(open_reference(after(model, chosen, step), feeds).run(feeds))["agrees"] else ""
        except WorkbenchError as error:
            return str(error)

    if failure(len(events)) is None:
        return None
    step = bisect.bisect_left(range(len(events)), True, lo=1, key=lambda step: failure(step) is not None)
    event, refusal, value = events[step - 1], failure(step) or None, None
    if not refusal:
        old, new = after(model, chosen, step - 1), after(model, chosen, step)
        expected, got = (open_reference(each, feeds).run(feeds) for each in (old, new))
        wrong = [name for name in expected if not compare(got, {name: expected[name]})["agrees"]]
        value = first_divergence(old, new, feeds, wrong)
    return Fault(step, event.pass_name, event.node, event.op_type, event.detail, value, refusal)


def after(model: Model, passes: Sequence[Pass], rewrites: int) -> Model:
    """The model as it stands after so many rewrites."""
    copy = model.to_ir()
    if rewrites:
        run_passes(copy, passes, most_rewrites=rewrites)
    return Model(copy, model._label)
