"""The search: int8, then the trims that harm least for their time, and then rounds of trimming more and distilling."""

from __future__ import annotations

import contextlib
import gc
import importlib.util
import math
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from workbench._errors import WorkbenchError, in_short, missing_extra
from workbench._progress import progress
from workbench.compress._heap import trim_heap
from workbench.compress._pool import Pool
from workbench.compress._samples import Samples
from workbench.compress.distil._schedule import GPU_BATCH, UNLABELLED_BATCH, UNLABELLED_RATE, UNLABELLED_WAYS, Schedule
from workbench.compress.prune._channels import Channels
from workbench.compress.prune._patterns import UNSTRUCTURED, Pattern
from workbench.compress.quantize._quantize import quantize
from workbench.compress.search._ladder import LEAST_STEP, Ladder, Rung
from workbench.compress.search._picture import Size, picture_in, smaller_sizes, with_picture
from workbench.compress.search._report import Form
from workbench.compress.search._trials import Trials, Tried
from workbench.compress.search._trims import SKETCHED_FROM, Narrowing, Thinning, steps_of
from workbench.graph._layers import layers_of
from workbench.graph._model import Model
from workbench.passes._editor import Editor

WAYS = ("int8", "picture", "channels", "zeros", "distillation")
_QUANTISED_FROM, _RANKED_FROM, _REFITTED_FROM = 128, 256, 100  # samples
_PROBED = 0.88  # the share of the time that is left where a trim's harm is measured
_MOST_HARM, _DEAREST = 2.0, 2.5  # budgets that distilling could mend; and a way's price over the cheapest one's
# Each round has so much of the time that is left, and is expected to leave so much of the harm.
_ROUNDS, _ONE_ROUND = ((0.3, 0.72), (0.55, 0.9), (1, 0.97)), ((1, 0.85),)
_TRIES, _TRIES_BEFORE = 6, 2  # on the ladder, and where distilling follows
_SHORT, _LEAST, _RESERVED = 30, 6, 3.5  # times one trial: for several rounds, for one, and for after the last
_FOR_ZEROS = 20  # likewise
_LEAST_ROOM, _MOST_STRAIN = 0.08, 1.2  # that is worth trimming for, and that more training may mend


@dataclass(frozen=True)
class State:
    """A model in floats, and how it did once it was finished."""

    model: Model
    tried: Tried


class Search:
    def __init__(self, trials: Trials, model: Model, pool: Pool, ways: Collection[str], until: float) -> None:
        self._trials, self._original, self._pool, self._ways, self._until = trials, model, pool, set(ways), until
        self._timer, self._base, self._weights = trials.timer, State(model, trials.best), _count_weights(model)[0]
        self._sizes: dict[Size | None, tuple[float, float]] = {None: (0, 1)}  # the harm and the time of each
        self._prices: dict[str, float] = {}  # of a trim's harms, in budgets
        self._cheapest = math.inf  # harm for the time saved, of any way
        self._trial_seconds = 0.0
        self.left_out: dict[str, str] = {}

    def run(self) -> None:
        with self._trying("distillation"):
            if "distillation" in self._ways and importlib.util.find_spec("torch") is None:
                raise missing_extra("PyTorch", "train")
        with self._trying("int8"):
            self._try_int8()
        with self._trying("picture"):
            self._try_pictures()
        state = self._climb(self._base)
        with self._trying("distillation"):
            self._distil(state)

    def _ladder(self, state: State) -> Ladder:
        trims: dict[str, Narrowing | Thinning] = {}
        form = state.tried.form
        pattern = Pattern.named("int8" if form.int8 else UNSTRUCTURED)
        if "channels" in self._ways and not (form.zeros and pattern.run > 1):  # they would break up its runs of zeros
            with self._trying("channels"):
                samples = Samples(state.model._ir, self._pool[:_RANKED_FROM], views=len(self._pool) < _RANKED_FROM)
                self._admit(trims, "channels", Narrowing(Channels(state.model, (), samples, None), self._timer), state)
        if "zeros" in self._ways:
            with self._trying("zeros"):
                if trims and "zeros" not in self._prices and self._is_short(_FOR_ZEROS):
                    raise WorkbenchError("Too little of the time was left to refit the layers.")
                thinning = Thinning(state.model, (), self._pool[:_REFITTED_FROM], None, pattern, self._timer)
                self._admit(trims, "zeros", thinning, state)
        harm, share = self._sizes[form.picture]
        smaller = {size: (max(x - harm, 0), own / share) for size, (x, own) in self._sizes.items() if own <= share}
        return Ladder({trim: self._prices[way] for way, trim in trims.items()}, smaller, self._timer.feeds)

    def _climb(self, state: State) -> State:
        ladder, within = self._ladder(state), [state]

        def attempt(rung: Rung) -> float:
            found = self._tried(ladder.made(state.model, rung), state.tried.form, rung.size)
            within.extend([found] * found.tried.verdict.within)
            return found.tried.verdict.strain

        ladder.climb(attempt, state.tried.verdict.strain, _TRIES_BEFORE if "distillation" in self._ways else _TRIES)
        return within[-1]

    def _is_short(self, trials: float) -> bool:
        return self._until - time.monotonic() < trials * max(self._trial_seconds, 1)

    @contextlib.contextmanager
    def _trying(self, way: str) -> Iterator[None]:
        """A way that does not suit the model is left out, and the others go on."""
        try:
            yield
        except WorkbenchError as error:
            self._ways.discard(way)
            self.left_out[way] = in_short(error)

    def _tried(self, model: Model, form: Form, size: Size | None) -> State:
        gc.collect()  # graphs are cyclic, so the models that led to this one linger
        trim_heap()
        start, (weights, zeros) = time.monotonic(), _count_weights(model)
        form = replace(form, picture=size, narrowed=1 - weights / self._weights if weights else 0, zeros=zeros)
        finished = quantize(model, calibration=self._pool[:_QUANTISED_FROM]).model if form.int8 else model
        tried, self._trial_seconds = self._trials.add(finished, form), time.monotonic() - start
        return State(model, tried)

    def _try_int8(self) -> None:
        if "int8" in self._ways:
            state = self._tried(self._original, Form(int8=True), None)
            if state.tried is self._trials.best:
                self._base, self._timer = state, replace(self._timer, int8=list(self._pool[:SKETCHED_FROM]))

    def _try_pictures(self) -> None:
        if "picture" not in self._ways:
            return
        picture_in(self._timer.feeds)
        base = self._base.tried
        finished, too_harmful = self._trials.model_of(base), 0
        for size in progress("Shrinking", smaller_sizes(self._timer.feeds)):
            tried = self._trials.add(with_picture(finished, self._timer.feeds, size), replace(base.form, picture=size))
            if tried.speedup > base.speedup:
                self._sizes[size] = max(tried.verdict.strain - base.verdict.strain, 0), base.speedup / tried.speedup
            too_harmful += tried.verdict.harm > _MOST_HARM / (1 if "distillation" in self._ways else 2)
            if too_harmful == 2:  # a size that the strides divide can do better than the one above it
                break

    def _admit(
        self, trims: dict[str, Narrowing | Thinning], way: str, trim: Narrowing | Thinning, state: State
    ) -> None:
        """The first time, one model shows what the trim's harms are worth, and whether they are worth having."""
        if len(steps := steps_of({trim: 1})) < 2 or steps[-1].time > LEAST_STEP:
            raise WorkbenchError("It makes no layer of this model faster here.")
        if way not in self._prices:
            step, before = next((each for each in steps if each.time <= _PROBED), steps[-1]), state.tried
            after = self._tried(trim.result(step.settings[0]).model, before.form, before.form.picture).tried
            added = max(after.verdict.strain - before.verdict.strain, 0.01)
            self._prices[way] = added / max(step.harm, 1e-30)
            price = added / max(math.log(after.speedup / before.speedup), 1e-3)
            others = [harm / -math.log(share) for harm, share in self._sizes.values() if share < 1]
            self._cheapest = min(self._cheapest, price, *others)
            if way == "zeros" and price > _DEAREST * self._cheapest and added > 0.5:  # and refitting takes long
                raise WorkbenchError("For the time that they save here, they harm far more than the other ways.")
        trims[way] = trim

    def _distil(self, state: State) -> None:
        if "distillation" not in self._ways:
            return
        from workbench.compress.distil._distil import Teacher

        teacher, safe, boldness = Teacher(self._original.to_ir(), self._pool, None), state, 1.0
        batch = GPU_BATCH if teacher.is_on_gpu else UNLABELLED_BATCH
        for number, (share, left) in enumerate(_ONE_ROUND if self._is_short(_SHORT) else _ROUNDS):
            if self._is_short(_LEAST):
                raise WorkbenchError("Too little of the time was left for it.")
            model, size, before = state.model, state.tried.form.picture, state.tried.verdict
            floor = self._base.tried.verdict.strain  # int8 and the sampling error, which no training mends
            if before.within and (room := (floor + (1 - floor) / left - before.strain) * boldness) > _LEAST_ROOM:
                ladder = self._ladder(state)
                model, size = ladder.made(model, rung := ladder.rungs[ladder.last_within(room)]), rung.size
            if model is self._original:
                raise WorkbenchError("No faster model is near enough to the budget for it to help.")
            seconds = share * (self._until - time.monotonic() - _RESERVED * self._trial_seconds)
            schedule = Schedule(0, None, batch, UNLABELLED_RATE, 1, UNLABELLED_WAYS, number, max(seconds, 1) / 60)
            trained = teacher.train(editor := Editor(model.to_ir()), schedule, time.monotonic() + seconds)
            form = replace(state.tried.form, views=state.tried.form.views + trained.views)
            state = self._tried(Model(editor.model, model._label), form, size)
            if share == 1 and form.int8:
                rounded, more = teacher.with_rounding(self._trials.model_of(state.tried), schedule, self._trial_seconds)
                self._trials.add(rounded, replace(state.tried.form, views=form.views + more.views, rounded=True))
            if state.tried.verdict.within:
                safe = state
            elif state.tried.verdict.strain > _MOST_STRAIN:
                state, boldness = safe, boldness / 2


def _count_weights(model: Model) -> tuple[int, float]:
    """And the share of zeros that pruning has left among them."""
    layers = [(math.prod(layer.weight.shape), layer.recorded_zeros or 0) for layer in layers_of(model._ir)]
    total = sum(size for size, _ in layers)
    return total, sum(size * share for size, share in layers) / (total or 1)
