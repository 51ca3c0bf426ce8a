"""Finding the rewrite that makes a model wrong."""

from __future__ import annotations

import bisect
import functools
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from workbench._display import Displayed, Table, printable
from workbench._errors import WorkbenchError
from workbench._progress import tell
from workbench.graph._model import Model
from workbench.measure._diff import Difference, first_divergence, named, wrong_among
from workbench.measure._engines import open_reference
from workbench.measure._trials import GivenFeeds, Trial, Trials
from workbench.passes._driver import Pass, run_passes
from workbench.passes._pipeline import choose_passes
from workbench.passes._registry import Options
from workbench.runtime._feeds import Shapes


@dataclass(frozen=True, repr=False)
class Fault(Displayed):
    step: int  # the number of the rewrite, from 1
    pass_name: str
    node: str
    op_type: str
    detail: str
    value: Difference | None
    refusal: str | None  # in place of a value: why the graph no longer runs
    differs_with: str | None  # the input that brings it out, where it takes a special one

    def _headline(self) -> str:
        where = (
            f"The pass '{self.pass_name}' goes wrong at rewrite {self.step:,}, on the {self.op_type} node '{self.node}'"
        )
        where += f", with {self.differs_with}" if self.differs_with else ""
        return f"{where}. " + (self.refusal or (f"The first value to diverge: {self.value}" if self.value else ""))

    def _tables(self) -> list[Table]:
        return []


def find_fault(
    model: Model,
    *,
    passes: Iterable[str] | None = None,
    options: Options | None = None,
    shapes: Shapes | None = None,
    feeds: GivenFeeds | None = None,
) -> Fault | None:
    """Run the passes as `wb.optimize` does. If the results then differ, bisect for the rewrite after which they do.

    If it finds nothing, and the feeds left a part of the model untried, it warns of that.
    """
    chosen = choose_passes(passes, None, False, options=options)
    fault, not_run = search(named(model), chosen, shapes, feeds)
    if not fault and not_run:
        warnings.warn(f"No fault was found, but not all was compared. {printable(not_run)}", stacklevel=2)
    return fault


def search(
    model: Model, passes: Sequence[Pass], shapes: Shapes | None, feeds: GivenFeeds | None
) -> tuple[Fault | None, str | None]:
    """The fault, or else what was not run."""
    trials, events = Trials(model, shapes, feeds), run_passes(model.to_ir(), passes).rewrites

    @functools.cache
    def outcome(step: int) -> tuple[Trial | WorkbenchError | None, str | None]:
        """The trial that it fails, or why it does not run."""
        tell(f"Trying {step:,} rewrites")
        try:
            verdict = trials.judge(after(model, passes, step))
        except WorkbenchError as error:
            return WorkbenchError(str(error)), None  # without the frames, which hold a session
        return next((each for each, got in verdict.results if not trials.is_matched(each, got)), None), verdict.not_run

    if outcome(len(events))[0] is None:
        return None, outcome(len(events))[1]
    if not events:
        raise WorkbenchError("The model's own results change from run to run, so a rewrite cannot be judged by them.")
    step = bisect.bisect_left(range(len(events)), True, lo=1, key=lambda step: outcome(step)[0] is not None)
    event, (failed, _) = events[step - 1], outcome(step)
    where = step, event.pass_name, event.node, event.op_type, event.detail
    if not isinstance(failed, Trial):
        return Fault(*where, None, str(failed), None), None
    old, new = after(model, passes, step - 1), after(model, passes, step)
    expected, got = (open_reference(each, failed.feeds).run(failed.feeds) for each in (old, new))
    value = first_divergence(old, new, failed.feeds, wrong_among(expected, got, expected))
    return Fault(*where, value, None, failed.words or None), None


def after(model: Model, passes: Sequence[Pass], rewrites: int) -> Model:
    """The model as it stands after so many rewrites."""
    copy = model.to_ir()
    if rewrites:
        run_passes(copy, passes, most_rewrites=rewrites, memo=model._memo)
    return Model(copy, model._label)
