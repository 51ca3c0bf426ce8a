"""What a search tried, and what won."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from workbench._display import Displayed, Table, counted
from workbench.compress.search._interval import Interval
from workbench.graph._model import Model


@dataclass(frozen=True)
class Form:
    """What was done to the original."""

    int8: bool = False
    picture: tuple[int, int] | None = None  # the height and width that it is shrunk to
    narrowed: float = 0  # the share of all weights that went with their channels
    zeros: float = 0  # among the weights that are left
    views: int = 0  # that it was distilled on
    rounded: bool = False  # the last of them went through its roundings to int8

    def __str__(self) -> str:
        parts = [
            "int8" * self.int8,
            "a {}x{} image".format(*self.picture) if self.picture else "",
            f"{_percent(self.narrowed)} narrower" * bool(self.narrowed),
            f"{_percent(self.zeros)} zeros" * bool(self.zeros),
            f"distilled on {counted(self.views, 'view')}" * bool(self.views),
            "the last in int8" * self.rounded,
        ]
        return ", ".join(filter(None, parts)) or "the original"


@dataclass(frozen=True)
class Trial:
    form: Form
    median_ms: float  # the original's over the speed-up, since the machine's own speed drifts during a search
    speedup: float  # over the original on our kernels, by way of the best before it, with which it is timed in turns
    agreement: Interval
    accuracy_loss: Interval | None  # estimated without labels
    accuracy: float | None  # by the labels
    within: bool  # the budget, allowing for the sampling error
    seconds: float  # into the search
    _model: Model | None = field(default=None, repr=False, compare=False)  # kept unless another beats it both ways


@dataclass(frozen=True, repr=False)
class AccelerateReport(Displayed):
    candidates: tuple[Trial, ...]  # in the order that they were tried, from the original
    chosen: int  # the index of the one that won
    agreement: float | None  # the budget
    accuracy_loss: float | None
    compared: Mapping[str, str]  # how, by output
    samples: int  # that each was judged on
    threads: int
    seconds: float
    stopped: bool  # by the user
    left_out: Mapping[str, str]  # why, for each way that could not be tried

    @property
    def summary(self) -> str:
        best, on = self.candidates[self.chosen], counted(self.samples, "held-out sample")
        start = "Stopped early. " * self.stopped
        if not self.chosen:
            return f"{start}Nothing faster than the original could be shown to be within the budget on {on}."
        found = [f"{best.agreement.value:.1%} agreement (at least {best.agreement.low:.1%})"]
        if (loss := best.accuracy_loss) and self.accuracy_loss is not None:
            found.append(f"an estimated {100 * loss.value:z.1f} points lost (at most {100 * loss.high:.1f})")
        if best.accuracy is not None:
            found.append(f"{best.accuracy:.1%} right against {self.candidates[0].accuracy:.1%}")
        return (
            f"{start}The fastest within the budget is {best.form}: {best.median_ms:.3g} ms, "
            f"{best.speedup:.2f}x the original on our kernels, with {', '.join(found)}, on {on}."
        )

    def _headline(self) -> str:
        return self.summary

    def _tables(self) -> list[Table]:
        rows = [
            (
                str(each.form),
                f"{each.median_ms:.3f}",
                f"{each.speedup:.2f}x",
                _in_percent(each.agreement),
                _in_percent(each.accuracy_loss),
                "-" if each.accuracy is None else f"{100 * each.accuracy:.1f}",
                f"{each.seconds:.0f}",
                "chosen" if index == self.chosen else "yes" if each.within else "no",
            )
            for index, each in enumerate(self.candidates)
        ]
        header = [
            "Candidate",
            "ms",
            "Speed-up",
            "Agreement, %",
            "Points lost, estimated",
            "Accuracy, %",
            "At s",
            "Within",
        ]
        return [Table("Tried", header, rows), Table("Left out", ["Way", "Why"], list(self.left_out.items()))]


def _in_percent(x: Interval | None) -> str:
    return "-" if x is None else f"{100 * x.value:z.1f} ({100 * x.low:z.1f} to {100 * x.high:.1f})"


def _percent(share: float) -> str:
    return f"{share:.0%}" if share > 0.005 else "under 1%"
