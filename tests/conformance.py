"""ONNX's node test cases, through `optimize`, the constant folder and each backend."""

import functools
import sys
import traceback
import warnings

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

import workbench as wb
from tests.helpers import reference

WAYS = ("optimize", "fold", "cpu", "interpreter", *["cuda"] * (sys.platform == "linux"))  # Triton is for Linux alone
OURS, LEFT, REFUSED, UNCHECKED, WRONG, CRASHED = "ours", "left", "refused", "unchecked", "WRONG", "CRASHED"


@functools.cache
def cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        return {case.name: case for case in collect_testcases(None)}


def plain(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return list(map(plain, value)) if isinstance(value, list) else value if value is None else np.asarray(value)


def matches(got, expected, case):
    if isinstance(expected, list):
        return (
            isinstance(got, list) and len(got) == len(expected) and all(map(matches, got, expected, [case] * len(got)))
        )
    if expected is None or got is None:
        return got is expected
    if (got := np.asarray(got)).shape != expected.shape:
        return False
    if expected.dtype.kind in "OUS":
        return got.tolist() == expected.tolist()
    if got.dtype != expected.dtype or expected.dtype.kind in "iub":
        return got.dtype == expected.dtype and np.array_equal(got, expected)
    # ONNX's own tolerance, or what rounding in this type does to a sum of the largest values.
    got, wide = (each.astype(complex if expected.dtype.kind == "c" else float) for each in (got, expected))
    step = 2**-7 if expected.dtype.name == "bfloat16" else {4: 1e-6, 2: 1e-3}.get(expected.itemsize, 0)
    slack = step * np.abs(wide[np.isfinite(wide)]).max(initial=0)
    return np.allclose(got, wide, case.rtol, case.atol + slack, equal_nan=True)


def in_numpy(proto, feeds):
    return dict(
        zip((value.name for value in proto.graph.output), ReferenceEvaluator(proto).run(None, feeds), strict=True)
    )


class Trial:
    def __init__(self, case):
        self.case, self.proto = case, case.model
        inputs, outputs = case.data_sets[0]
        self.feeds = {value.name: plain(x) for value, x in zip(self.proto.graph.input, inputs, strict=False)}
        self.expected = list(map(plain, outputs))

    def is_right(self, outputs):
        return matches(list(outputs.values()), self.expected, self.case)

    def passes(self, runner, proto, feeds):
        try:
            return self.is_right(runner(proto, feeds))
        except Exception:
            return False

    @functools.cached_property
    def judge(self):
        """A runtime that gets the case itself right."""
        return next((each for each in (reference, in_numpy) if self.passes(each, self.proto, self.feeds)), None)

    def optimize(self, proto=None, feeds=None):
        proto, feeds = proto or self.proto, self.feeds if feeds is None else feeds
        result = wb.optimize(wb.load(proto))
        after = result.model.to_onnx()
        if (list(after.graph.input), list(after.graph.output)) != (list(proto.graph.input), list(proto.graph.output)):
            return WRONG
        done = (
            result.report.rewrites
            if proto is self.proto
            else all(n.op_type in ("Constant", "Identity") for n in after.graph.node)
        )
        if not done and list(after.graph.node) == list(proto.graph.node):
            return LEFT
        if any(self.passes(each, after, feeds) for each in (reference, in_numpy)):
            return OURS if done else LEFT
        return self.blame(lambda: reference(after, feeds)) if self.judge or done else UNCHECKED

    def fold(self):
        (proto := onnx.ModelProto()).CopyFrom(self.proto)
        tensors = {name: x for name, x in self.feeds.items() if isinstance(x, np.ndarray)}
        fixed = {value.name for value in proto.graph.input if value.type.HasField("tensor_type")} & set(tensors)
        proto.graph.initializer.extend(numpy_helper.from_array(tensors[name], name) for name in sorted(fixed))
        inputs = [value for value in self.proto.graph.input if value.name not in fixed]
        del proto.graph.input[:]
        proto.graph.input.extend(inputs)
        proto.ir_version = max(proto.ir_version, 4)
        return self.optimize(proto, {name: x for name, x in self.feeds.items() if name not in fixed})

    def run(self, backend):
        tensors = {value.name for value in self.proto.graph.input if value.type.HasField("tensor_type")}
        shapes = {name: x.shape for name, x in self.feeds.items() if name in tensors}
        fn = wb.compile(wb.load(self.proto), shapes, backend=backend)
        if not self.is_right(outputs := fn.run(self.feeds)):
            return self.blame(lambda: outputs) if fn.fallback_nodes else WRONG
        return LEFT if fn.fallback_nodes else OURS

    def blame(self, outputs):
        """Where ONNX Runtime itself fails the case, the same answer from it is not our fault."""
        if self.judge is reference:
            return WRONG
        try:
            theirs = list(map(plain, reference(self.proto, self.feeds).values()))
            if matches(list(outputs().values()), theirs, self.case):
                return UNCHECKED
            is_random = not matches(list(reference(self.proto, self.feeds).values()), theirs, self.case)
        except Exception:
            return UNCHECKED
        return UNCHECKED if is_random else WRONG


def verdicts(name, ways=WAYS):
    trial, found = Trial(cases()[name]), {}
    for way in ways:
        try:
            with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
                found[way] = getattr(trial, way)() if way in ("optimize", "fold") else trial.run(way)
        except wb.WorkbenchError as error:
            found[way] = WRONG if trial.judge is reference else REFUSED
            print(f"{name}, {way}: {error}"[:400], file=sys.stderr) if found[way] == WRONG else None
        except Exception:
            found[way] = CRASHED
            print(name, way, *traceback.format_exc().splitlines()[-5:], sep="\n", file=sys.stderr)
    return found
