"""The graph that code is generated from: for the sizes that are fixed, through the passes, and with no weight in it."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from workbench.backends._partition import cut_out
from workbench.constants._recipe import Recipe
from workbench.constants._storage import Elided
from workbench.constants._tensors import RecipeTensor, StoredTensor
from workbench.graph._deciding import folded_with_sizes
from workbench.graph._model import Model
from workbench.graph._nodes import constant, name_of, reads, static_shape, values_of
from workbench.graph._shapes import infer_shapes, is_settled, loops_as_declared, set_input_shapes, trusted_names
from workbench.graph._sizing import Sizing
from workbench.lower._places import Slot
from workbench.passes._driver import Pass, run_passes
from workbench.passes._editor import Editor
from workbench.passes._report import PassSummary
from workbench.runtime._feeds import Shapes, given_shapes
from workbench.runtime._fingerprint import Fingerprint
from workbench.runtime._loan import Loan
from workbench.runtime._weights import Weights, constants_of, flattened, take_weights_out


@dataclass(frozen=True)
class Generic:
    """What it takes to run the passes again, for other shapes."""

    model: ir.Model  # before it was given any
    passes: Sequence[Pass]  # as they were defined at the time
    read: Weights  # by a user's passes


@dataclass(frozen=True)
class Weightless:
    model: ir.Model  # each constant is small and part of the code, or else an elided initializer of the main graph
    recipes: Mapping[str, Recipe]  # how the passes made each of the latter from the weights
    fingerprint: Fingerprint  # of the graph as it was given
    label: str
    passes: tuple[PassSummary, ...]
    generic: Generic | None = None  # if the model's own sizes are symbolic

    @functools.cached_property
    def sizing(self) -> Sizing | None:
        """If any input has a symbolic size."""
        return Sizing(self.model) if any(map(is_open, self.model.graph.inputs)) else None

    @functools.cached_property
    def weights(self) -> dict[str, Recipe]:
        """What a model must supply."""
        return self._all.wanted()

    @functools.cached_property
    def sized_weights(self) -> dict[str, Recipe]:
        """Those that code for other shapes will fold otherwise."""
        found = map(constant, folded_with_sizes(self.generic.model.graph) if self.generic else ())
        return {name: each for recipe in found if recipe for name, each in recipe.wanted().items()}

    @functools.cached_property
    def shared_steps(self) -> set[Recipe]:
        readers = Counter(operand for step in self._all.walk() for operand in step.operands)
        return {step for step, count in readers.items() if count > 1}

    @functools.cached_property
    def from_weights(self) -> set[str]:
        """The constants that come from a weight. The others are large, but follow from the graph alone."""
        steps: set[Recipe] = set()
        for step in self._all.walk():
            if isinstance(step.stored, Elided) or not steps.isdisjoint(step.operands):
                steps.add(step)
        return {name for name, recipe in self.recipes.items() if recipe in steps}

    @property
    def _all(self) -> Recipe:
        """Recipes may build on each other. Under one root, each step is walked once."""
        return Recipe(ir.DataType.UNDEFINED, (), list(self.recipes.values()))

    @functools.cached_property
    def _values(self) -> dict[str, ir.Value]:
        return {name_of(value): value for value in values_of(self.model.graph)}

    def recipe_for(self, slot: Slot) -> Recipe:
        recipe = self.recipes.get(slot.name) or constant(self._values[slot.name])
        assert recipe is not None
        return recipe

    def resized(self, shapes: Shapes) -> Weightless:
        assert self.generic is not None
        copy = self.generic.model.clone()
        recipes, ran = _run_passes(copy, given_shapes(copy.graph, shapes), self.generic.passes, Loan(self.generic.read))
        return replace(self, model=copy, recipes=recipes, passes=ran)

    def piece(self, start: int, stop: int) -> Weightless:
        """These nodes as a graph of their own. The last piece also gives the outputs that no node computes."""
        graph = self.model.graph
        nodes = list(graph)
        earlier, own, later = set(nodes[:start]), nodes[start:stop], nodes[stop:]
        made = [value for node in own for value in node.outputs]
        needed = {*graph.outputs, *(value for node in later for value in reads(node))}
        loose = [] if later else [value for value in dict.fromkeys(graph.outputs) if value.producer() is None]
        read = dict.fromkeys([*(value for node in own for value in reads(node)), *loose])
        inputs = [value for value in read if value.is_graph_input() or value.producer() in earlier]
        model = cut_out(self.model, own, inputs, [*(value for value in made if value in needed), *loose])
        for value in model.graph.inputs:
            if value.const_value is not None:
                model.graph.register_initializer(value)
        recipes = {name: self.recipes[name] for name in model.graph.initializers if name in self.recipes}
        return replace(self, model=model, recipes=recipes, generic=None)


def specialize(model: Model, shapes: Shapes | None, passes: Sequence[Pass]) -> tuple[Weightless, Weights]:
    """`passes` are what `COMPILING` chose. The sizes that are not given stay symbolic."""
    copy = flattened(model)
    given = given_shapes(copy.graph, shapes)
    weights, fingerprint = take_weights_out(copy)
    unsized = copy.clone() if any(static_shape(v) is None for v in copy.graph.inputs if v.name in given) else None
    recipes, ran = _run_passes(copy, given, passes, loan := Loan(weights))
    generic = None if unsized is None else Generic(unsized, passes, loan.copies())
    return Weightless(copy, recipes, replace(fingerprint, read=loan.digests()), model._label, ran, generic), weights


def is_open(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType) and static_shape(value) is None


def _run_passes(
    model: ir.Model, shapes: Shapes, passes: Sequence[Pass], loan: Loan
) -> tuple[dict[str, Recipe], tuple[PassSummary, ...]]:
    """In place. Gives the recipes of the constants that it leaves elided, and what each pass did."""
    set_input_shapes(model.graph, shapes)
    for value in model.graph.outputs:
        if value.producer():
            value.shape = None  # or the passes would give it back its symbolic one
    ran = run_passes(model, passes, weights=loan).passes
    recipes = _take_recipes_out(model)
    names = trusted_names(model.graph)
    if not all(is_settled(value, names) for node in model.graph.all_nodes() for value in node.outputs if value.name):
        with loops_as_declared(model):
            infer_shapes(model)  # with what has been folded, more may be known
    return recipes, ran


def _take_recipes_out(model: ir.Model) -> dict[str, Recipe]:
    editor, recipes = Editor(model), {}
    for value, recipe in constants_of(model):
        if recipe.is_at_hand and value.graph is model.graph and value.producer() and not value.is_graph_output():
            value = _hoisted(value, recipe, editor)  # a Constant node, if `fold-constants` is off
        if recipe.is_at_hand and value.is_initializer():
            value.const_value = ir.Tensor(recipe.evaluate(), recipe.dtype)
        elif not recipe.is_at_hand and not recipe.dtype.is_string():
            if value.graph is not model.graph or value.producer():
                value = _hoisted(value, recipe, editor)
            recipes[name := name_of(value)] = recipe
            value.const_value = StoredTensor(Elided(name), recipe.dtype, recipe.shape)
    return recipes


def _hoisted(value: ir.Value, recipe: Recipe, editor: Editor) -> ir.Value:
    """An initializer of the main graph, in place of a subgraph's or of a Constant node."""
    main, graph, name = editor.model.graph, value.graph, name_of(value)
    assert graph is not None
    if node := value.producer():
        graph.remove(node)
    else:
        graph.initializers.pop(name)
    if graph is not main and value.is_graph_output():  # a subgraph must compute its outputs itself
        lifted = editor.add_constant(main.outputs[0], f"{name}.value", recipe)
        graph.append(ir.node("Identity", [lifted], outputs=[result := ir.val(name, recipe.dtype, recipe.shape)]))
        graph.outputs[:] = [result if each is value else each for each in graph.outputs]
        value.replace_all_uses_with(lifted)
        return lifted
    main.register_initializer(lifted := ir.val(name, recipe.dtype, recipe.shape, const_value=RecipeTensor(recipe)))
    value.replace_all_uses_with(lifted, replace_graph_outputs=True)
    return lifted
