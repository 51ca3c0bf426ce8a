"""The last part of `move-transposes`: moving those that are left to where a backend need not execute them.

Any sooner, they would stay between a layer and its Pad or its bias, and keep those from folding.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from workbench.backends.cpu._support import is_view
from workbench.passes._driver import Pass, run_passes
from workbench.passes._report import OptimizeReport, PassSummary
from workbench.passes.layout._fold_transposes import takes_no_flags
from workbench.passes.layout._move_transposes import MoveTransposes, moving

_TIDYING = ("fold-constants", "fold-transposes", "identities")


def toward_views(model: ir.Model, passes: Sequence[Pass], report: OptimizeReport) -> tuple[PassSummary, ...]:
    """After `passes` have given `report`. Gives what each has done in all."""
    chosen, totals = {each.name: each for each in passes}, {each.name: each for each in report.passes}
    if report.transposes_after and "move-transposes" in chosen:
        again = [
            moving(MoveTransposes(takes_no_flags, is_view)),
            *(chosen[name] for name in _TIDYING if name in chosen),
        ]
        for new in run_passes(model, again).passes:
            old = totals[new.name]
            totals[new.name] = replace(new, rewrites=old.rewrites + new.rewrites, seconds=old.seconds + new.seconds)
    return tuple(totals.values())
