"""The edits that rules make. Each keeps the graph valid and its interface unchanged."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from workbench.constants._pool import Pool
from workbench.constants._recipe import Recipe
from workbench.graph._names import name_everything
from workbench.graph._nodes import is_used, name_of, with_nested
from workbench.graph._shapes import ShapeRefiner
from workbench.passes._report import StickifiedConstant


class Editor:
    def __init__(self, model: ir.Model, pool: Pool | None = None, weights: Mapping[str, Recipe] | None = None) -> None:
        self.model = model
        self.pool = pool or Pool()
        self.weights = weights  # those that compiling elided. Only a user's rule may read them
        self.shapes = ShapeRefiner(model)
        self.stickified: dict[ir.Value, StickifiedConstant] = {}
        self.turned: set[ir.Node] = set()  # Pads that were made channels-last
        self.disputed: set[ir.Node] = set()  # those whose sizes a runtime inferred wrongly before any rewrite
        self.stated: set[ir.Node] = set()  # and those whose size a Reshape was added to state
        self.growth = 0  # bytes that folding has added to the model
        self.seen: dict[Hashable, Any] = {}  # a rule's notes, for the length of one sweep
        self._node_names, self._value_names = name_everything(model)
        self._removed: set[ir.Node] = set()

    @property
    def opset(self) -> int:
        return self.model.opset_imports.get("", 0)

    def start_sweep(self) -> None:
        self.seen.clear()
        self._removed.clear()

    def holds(self, node: ir.Node) -> bool:
        return node not in self._removed

    def add_constant(self, beside: ir.Node | ir.Value, name: str, content: Recipe | ir.TensorProtocol) -> ir.Value:
        """A new initializer. Constants are never edited in place: another node may read them."""
        assert beside.graph is not None
        tensor = self.pool.add(content)
        value = ir.val(self._value_names.fresh(name), tensor.dtype, tensor.shape.numpy(), const_value=tensor)
        beside.graph.register_initializer(value)
        return value

    def add_node(
        self,
        before: ir.Node,
        name: str,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        attributes: Mapping[str, Any],
        domain: str = "",
    ) -> ir.Value:
        """A new node, and its one result."""
        return self.insert(before, name, op_type, inputs, attributes, domain).outputs[0]

    def insert(
        self,
        before: ir.Node,
        name: str,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        attributes: Mapping[str, Any],
        domain: str = "",
        results: int = 1,
    ) -> ir.Node:
        assert before.graph is not None
        outputs = [ir.val(self._value_names.fresh(name)) for _ in range(results)]
        node = ir.node(op_type, inputs, attributes, domain=domain, outputs=outputs, name=self._node_names.fresh(name))
        before.graph.insert_before(before, node)
        return node

    def add_after(
        self, value: ir.Value, suffix: str, op_type: str, attributes: Mapping[str, Any], domain: str = ""
    ) -> ir.Value:
        """A new node on a node's result. It takes over that value's readers, name and shape, and gives the new one."""
        producer, name = value.producer(), name_of(value)
        assert producer is not None
        assert producer.graph is not None
        value.name = self._value_names.fresh(f"{name}.{suffix}")
        result = ir.Value(name=name, type=value.type, shape=value.shape, doc_string=value.doc_string)
        result.metadata_props.update(value.metadata_props)
        value.metadata_props.clear()
        value.replace_all_uses_with(result, replace_graph_outputs=True)
        own_name = self._node_names.fresh(f"{producer.name}.{op_type}")
        producer.graph.insert_after(
            producer, ir.node(op_type, [value], attributes, domain=domain, outputs=[result], name=own_name)
        )
        return result

    def set_input(self, node: ir.Node, index: int, value: ir.Value) -> None:
        if index >= len(node.inputs):
            node.resize_inputs(index + 1)
        old = node.inputs[index]
        node.replace_input_with(index, value)
        self.drop_if_unused(old)

    def swap_constant(self, old: ir.Value, uses: Sequence[tuple[ir.Node, int]], tensor: ir.TensorProtocol) -> None:
        """Give these readers another constant. It inherits the name, unless some other node still reads the old one."""
        new = self.add_constant(old, name_of(old), tensor)
        for node, position in uses:
            self.set_input(node, position, new)
        if not is_used(old) and old.producer() is None:
            new.name = old.name

    def remove(self, node: ir.Node) -> None:
        """Remove a node that nothing reads, and the initializers that only it needed."""
        assert node.graph is not None
        for each in list(with_nested(node)):  # nodes in its subgraphs are readers of outer values too
            self._removed.add(each)
            for index, value in enumerate(each.inputs):
                each.replace_input_with(index, None)
                self.drop_if_unused(value)
        node.graph.remove(node)

    def remove_if_unused(self, value: ir.Value) -> None:
        """The node that has this as its one result."""
        if (node := value.producer()) and not is_used(value):
            self.remove(node)

    def drop_if_unused(self, value: ir.Value | None) -> bool:
        if value is None or not value.is_initializer() or value.is_graph_input() or is_used(value):
            return False
        assert value.graph is not None
        value.graph.initializers.pop(name_of(value))
        return True

    def can_rename(self, new: ir.Value, old: ir.Value) -> bool:
        """Whether `new` can take the place and the name of `old` among the graph's outputs."""
        return new.producer() is not None and new.graph is old.graph and not new.is_graph_output()

    def replace(self, node: ir.Node, *values: ir.Value, keep_names: bool = False) -> None:
        """Make the readers of the node's outputs read `values`, and remove the node.

        A graph output keeps its name, behind an Identity if need be. With `keep_names` all outputs do.
        """
        assert node.graph is not None
        for old, new in zip(node.outputs, values, strict=False):
            for reader, index in old.uses():
                reader.replace_input_with(index, new)
            if old.is_graph_output():
                if not self.can_rename(new, old):
                    new = self.add_node(node, f"{old.name}.output", "Identity", [new], {})
                new.name, new.type, new.shape = old.name, old.type or new.type, old.shape
                new.doc_string = old.doc_string
                new.metadata_props.update(old.metadata_props)
                old.replace_all_uses_with(new, replace_graph_outputs=True)
            elif keep_names and old.name:
                new.name = old.name
        self.remove(node)
        for value in values:
            self.drop_if_unused(value)
