"""Seeing a kernel's levels, and giving it another schedule."""

import dataclasses
import itertools

import numpy as np
import pytest

import workbench as wb
from tests.backends.test_bands import inverted_residual
from tests.backends.test_networks import random_network
from tests.backends.test_tensors import graph
from tests.helpers import assert_same, noise, parse, reference, small_network
from tests.processors import AT_HAND
from tests.tiers import portion
from workbench.backends._schedule import KERNELS

Schedule = wb.kernels.Schedule
X = {"x": noise(1, 3, 12, 12)}


@pytest.fixture(scope="module")
def fn():
    return wb.compile(wb.load(small_network()), isa="baseline")


def test_every_level_of_every_kernel(fn):
    assert [kernel.name for kernel in fn.kernels] == list(fn.bundle.steps)
    for kernel in fn.kernels:
        assert kernel.loops.startswith(f"def {kernel.schedule.kernel}(operands, scratch, first, stop):")
        assert "define void" in kernel.llvm
        assert "ret" in kernel.assembly
        assert kernel.ms > 0
    assert {name for kernel in fn.kernels for name in kernel.nodes} == {x.name for x in fn._code.source.model.graph}
    assert all(part in fn.kernels["expand"]._repr_html_() for part in ("Loops", "LLVM IR", "Assembly", " ms"))


def test_without_constants_there_is_code_and_no_time():
    fn = wb.compile_without_constants(model := wb.load(small_network()))
    other = fn.with_schedules({"expand": Schedule(layout="channels_last")})
    assert (other.kernels[0].ms, "for " in other.kernels[0].loops, "stem" in str(fn.kernels)) == (None, True, True)
    with pytest.raises(wb.WorkbenchError, match="no constants"):
        fn.kernels.measure()
    other.collect_constants(model)
    assert other.kernels.measure(X, seconds=0)[0].ms > 0


def test_a_tile_changes_the_loops_and_nothing_else(fn):
    last = fn.with_schedules({"expand": Schedule("product", "channels_last")})
    tiled = last.with_schedules({"expand": Schedule(tile=(3, 8))})
    assert tiled.kernels["expand"].schedule == dataclasses.replace(last.kernels["expand"].schedule, tile=(3, 8))
    assert tiled.kernels["expand"].loops.count(" += ") == 3 * 2 != last.kernels["expand"].loops.count(" += ")
    assert_same(tiled.run(X), reference(small_network(), X))
    old, new = ({packing.name: raw for packing, raw in each._instance.constants.items()} for each in (last, tiled))
    assert sum(old[name] is not new[name] for name in old) <= 1
    again = tiled.with_schedules({"expand": Schedule()})
    assert [kernel.schedule for kernel in again.kernels] == [kernel.schedule for kernel in fn.kernels]


@pytest.mark.parametrize("name", ["small", pytest.param("fashion-vit", marks=pytest.mark.slow)])
def test_linked_code_is_the_code_that_runs(fn, name):
    fn = fn if name == "small" else wb.compile_without_constants(wb.load(name))
    (stage,) = fn._code.stages
    for kernel in {kernel.kind: kernel for kernel in fn.kernels}.values():
        loops, assembly = stage.linked_code(kernel.name)
        assert "\n".join(text for text, _ in loops) == kernel.loops
        assert " ".join(text for text, _ in assembly).split() == kernel.assembly.split()[1:]
        assert {at for _, at in assembly} - {None} <= set(range(1, len(loops)))
        assert any(at and loops[at][0].lstrip().startswith("for ") for _, at in assembly)


def test_the_choices_that_are_offered_can_be_had():
    fn = wb.compile(wb.load(proto := small_network()), isa="baseline")
    choices = [choice for kernel in fn.kernels for choice in fn._code.stages[0].choices(kernel.name)]
    assert {field for _, each in choices for field in each._given()} == {"kernel", "layout", "tile", "band"}
    for at in np.random.default_rng(0).permutation(len(choices))[: portion(40)]:
        assert_same(fn.with_schedules(dict([choices[at]])).run(X), reference(proto, X))


def test_a_schedule_leaves_distant_kernels_alone():
    body = "a = MatMul(x, w)  b = MatMul(a, w)  c = MatMul(b, w)  d = MatMul(c, w)  y = MatMul(d, w)"
    fn = wb.compile(wb.load(graph(body, {"x": noise(1, 32, 384)}, w=noise(384, 384))))
    other = fn.with_schedules({"a": Schedule(layout="channels_first")})
    assert other.kernels["a"].schedule.layout == "channels_first"
    assert {kernel.schedule for kernel in (*fn.kernels, other.kernels["d"], other.kernels["y"])} == {
        fn.kernels[0].schedule
    }


@pytest.mark.parametrize(
    ("name", "schedule", "why"),
    [
        ("expand", Schedule("product", "channels_last", (2, 6)), "vectors hold 4 channels, and 6 is not a multiple"),
        ("expand", Schedule("product", "channels_last", (30, 24)), "would take 187 registers"),
        ("expand", Schedule("product", "channels_last", (1, 400)), "at most 36 pixels by 24 channels"),
        ("expand", Schedule("winograd"), "no such kernel. It can be: product, channels_last; product, channels_first"),
        ("stem", Schedule("winograd"), "for 3x3 windows, with no stride"),
        ("stem", Schedule(band=2), "bands are for one image going through"),
        ("expand", Schedule(band=99), "bands have"),
        ("pool", Schedule(tile=(1, 4)), "has no other tile"),
        ("pool", Schedule(layout="channels_first"), "no such kernel"),
        ("expend", Schedule(band=0), "Did you mean 'expand'"),
        ("expand", (6, 64), "Schedules are a dict"),
    ],
)
def test_a_schedule_that_cannot_work_says_why(fn, name, schedule, why):
    with pytest.raises(wb.WorkbenchError, match=why):
        fn.with_schedules({name: schedule})


@pytest.mark.parametrize(
    "fields", [{"tile": 6}, {"tile": (0, 4)}, {"tile": (2.5, 4)}, {"band": -1}, {"layout": "nhwc"}, {"kernel": "fast"}]
)
def test_a_schedule_that_means_nothing(fields):
    with pytest.raises(wb.WorkbenchError):
        Schedule(**fields)


@pytest.mark.parametrize("threads", [1, 3])
def test_bands_of_any_height(threads):
    proto, feeds = inverted_residual(), {"x": noise(1, 16, 112, 112)}
    fn, expected = wb.compile(wb.load(proto), threads=threads), reference(proto, feeds)
    for name, rows in (("e", 0), ("d", 10), ("a", 48)):
        fn = fn.with_schedules({name: Schedule(band=rows)})
        assert {fn.kernels[each].schedule.band for each in "eda"} == {rows}
        assert_same(fn.run(feeds), expected)


@pytest.mark.parametrize("seed", range(portion(20)))
def test_whatever_is_accepted_is_right(seed):
    (body, feeds, more), rng = random_network(seed, layers=4), np.random.default_rng(seed)
    proto = graph(body, feeds, **more)
    first = fn = wb.compile(wb.load(proto), threads=2, isa=AT_HAND[seed % len(AT_HAND)])
    lanes, expected = wb.kernels.target(fn._code.settings.isa).lanes, reference(proto, feeds)
    kinds = list(itertools.product(KERNELS[:5], ("channels_first", "channels_last")))
    names = [kernel.name for kernel in fn.kernels if kernel.name in fn.report.layouts]
    for name, index in itertools.product(names, rng.permutation(len(kinds))):
        tile = (int(rng.integers(1, 4)), lanes * int(rng.integers(1, 3)))[:: 1 if "last" in kinds[index][1] else -1]
        for schedule in (Schedule(*kinds[index], tile), Schedule(*kinds[index])):
            try:
                fn = fn.with_schedules({name: schedule})
            except wb.WorkbenchError:
                continue
            assert_same(fn.run(feeds), expected, 2e-4)
            break
    assert (fn is not first) == any(first.kernels[name].schedule.kernel != "pool" for name in names)


def test_a_schedule_is_saved_and_outlives_a_change_of_size(tmp_path):
    proto = parse("g (float[N,40] x) => (y) { y = MatMul(x, w) }", w=noise(40, 64))
    fn = wb.compile(wb.load(proto), {"x": (9, 40)}, isa="baseline").with_schedules({"y": Schedule(tile=(5, 4))})
    fn.save(path := tmp_path / "f.wbf")
    assert wb.runtime.load(path).kernels["y"].schedule.tile == (5, 4)
    for function, rows in ((wb.runtime.load(path, isa=AT_HAND[0]), 9), (fn, 2), (fn, 20)):  # where it may not fit
        assert_same(function.run({"x": noise(rows, 40)}), reference(proto, {"x": noise(rows, 40)}))


def test_a_target_is_data():
    host, model = wb.kernels.target(), wb.load(inverted_residual())
    assert 2**13 <= host.l1 <= host.l2
    small, large = (wb.compile(model, isa=dataclasses.replace(host, l2=size)).kernels["d"] for size in (2**20, 2**26))
    assert small.schedule.band > large.schedule.band == 0
    with pytest.raises(wb.WorkbenchError, match="cannot run code for"):
        wb.compile(model, isa=dataclasses.replace(host, lanes=64))


def test_a_first_level_cache_that_would_overflow_the_stack_is_refused():
    model, host = wb.load("fashion-vit"), wb.kernels.target()
    with pytest.raises(wb.WorkbenchError, match="l1"):
        wb.compile(model, isa=dataclasses.replace(host, l1=2**26))
