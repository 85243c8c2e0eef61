"""Putting other nodes in the place of a model's own."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper


class Nodes:
    """Writes nodes with one output each, whose names share a prefix."""

    def __init__(self, prefix: str) -> None:
        self.written: list[onnx.NodeProto] = []
        self._prefix = prefix

    def add(self, kind: str, *inputs: str, **attributes: Any) -> str:
        """The name of its output."""
        output = f"{self._prefix}/{len(self.written)}"
        self.written.append(helper.make_node(kind, inputs, [output], **attributes))
        return output

    def constant(self, value: Any, dtype: str) -> str:
        return self.add("Constant", value=numpy_helper.from_array(np.array(value, dtype)))

    def with_number(self, kind: str, x: str, value: float, dtype: str = "float32") -> str:
        return self.add(kind, x, self.constant(value, dtype))


def types_of(model: onnx.ModelProto) -> dict[str, int]:
    """The type of each value's elements, as far as ONNX can tell."""
    graph = onnx.shape_inference.infer_shapes(model).graph
    values = (*graph.input, *graph.value_info, *graph.output)
    constants = {each.name: each.data_type for each in graph.initializer}
    return constants | {each.name: each.type.tensor_type.elem_type for each in values}


def replace_nodes(
    model: onnx.ModelProto, replacement: Callable[[onnx.NodeProto, int], Iterable[onnx.NodeProto]]
) -> None:
    """`replacement` gets each node of the outermost graph, and its position."""
    nodes = [each for at, node in enumerate(model.graph.node) for each in replacement(node, at)]
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
