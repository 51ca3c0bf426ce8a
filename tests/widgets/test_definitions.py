"""A user's pass, written out so that it runs without the notebook."""

import runpy
import xml.dom.minidom

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import workbench as wb
from tests.helpers import op_types, parse
from workbench.widgets.explorer._definitions import Definition, _literal

NOTEBOOK = """
import functools
import os.path
from math import sqrt as root

import numpy
import workbench as wb

OPERATORS, TWICE, UNUSED = {"Neg"}, 2, "a secret"
FACTORS = numpy.array([-1, -4], "float32")

@functools.cache
def times(count):
    return 1 if count == 0 else TWICE * times(count - 1)

@wb.passes.define("mine")
def mine(node, edit, *, count=TWICE):
    if any(node.op_type == os.path.basename(each) for each in OPERATORS):
        return edit.replace(edit.add("Mul", node.inputs[0], FACTORS * numpy.float32(root(times(count)))))
"""


@pytest.mark.slow
def test_an_export_has_all_that_the_pass_reads(explore, tmp_path, monkeypatch):
    (notebook := tmp_path / "notebook.py").write_text(NOTEBOOK)
    exec(compile(NOTEBOOK, notebook, "exec"), cells := {})
    explorer = explore(wb.load(parse("g (float[2] x) => (float[2] y) { y = Neg(x) }")), passes=["mine"])
    assert explorer.model
    cells["FACTORS"] = None  # since the model was made
    monkeypatch.chdir(folder := explorer.export(tmp_path / "out"))
    explorer.close()
    assert "secret" not in (folder / "reproduce.py").read_text()
    assert runpy.run_path("reproduce.py")["fn"].run({"x": np.ones(2, "f")})["y"].tolist() == [-2, -8]


def test_what_cannot_be_written_is_named():
    helper = object()

    def rule(node, edit):
        return helper

    definition = Definition.of("mine", rule)
    assert definition.missing == ("helper",)
    assert "helper = ...  # the pass reads this object" in definition.code


def test_passes_from_one_factory_keep_their_own_values():
    def make(name, old, new):
        def rule(node, edit):
            if node.op_type == old and xml.dom.minidom:
                return edit.replace(edit.add(new, *node.inputs))
            return None

        return Definition.of(name, rule).code

    codes = [make("a", "Neg", "Exp"), make("b", "Abs", "Tanh")]
    assert "import xml.dom.minidom" in codes[0]
    exec("\n".join(codes), {"wb": wb})
    model = wb.load(parse("g (float[2] x) => (float[2] y) { n = Neg(x) y = Abs(n) }"))
    assert op_types(wb.optimize(model, passes=["a", "b"]).model) == ["Exp", "Tanh"]


PLAIN = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3) | st.binary(max_size=3)
NUMBERS = arrays.arrays(
    st.sampled_from(["f2", "f4", "u1", "i8", "?"]), arrays.array_shapes(min_dims=0, min_side=0, max_side=2)
)


@given(
    st.recursive(PLAIN | NUMBERS, lambda x: st.lists(x) | st.tuples(x) | st.dictionaries(st.text(), x), max_leaves=4)
)
def test_plain_data_comes_back(value):
    assert repr(eval(_literal(value), {"np": np})) == repr(value)
