"""Rewrites a model's random operators as arithmetic on one more input, a seed.

The library and its reference then draw the same numbers, and can be compared. The generator is Squares (Bernard
Widynski, 2020), which makes each number from its position alone, and needs no operator newer than opset 11.
"""

import numpy as np
import onnx
from onnx import TensorProto, helper

from tircost.frontends.onnx.editing import Nodes, replace_nodes, types_of

SEED = "random_seed"
OPERATORS = ("RandomUniform", "RandomUniformLike", "RandomNormal", "RandomNormalLike", "Bernoulli")
FIRST_OPSET = 11
_KEY = 0x4BD96E2A1C7F5A83  # Squares asks for an odd one whose neighbouring digits differ.
_SEEDS_APART, _DRAWS_APART = 0x61C8864680B583EB, 2**40  # The first is from the golden ratio.
_SHARE_BITS = 23  # With one more, the middle of each step fits a float32.


class _Generator(Nodes):
    def upper_bits(self, x: str, count: int) -> str:
        bits, places = self.add("Cast", x, to=TensorProto.UINT64), self.constant(64 - count, "uint64")
        return self.add("Cast", self.add("BitShift", bits, places, direction="RIGHT"), to=TensorProto.INT64)

    def shares(self, shape: str, seed: str, draw: int) -> str:
        """Uniform numbers between 0 and 1, and neither of those. Each `draw` gives others."""
        ends = self.constant(0, "int64"), self.add("ReduceProd", shape, keepdims=0)
        places = self.add("Reshape", self.add("Range", *ends, self.constant(1, "int64")), shape)
        first = self.with_number("Mul", seed, _SEEDS_APART, "int64")
        counter = self.add("Add", places, self.with_number("Add", first, draw * _DRAWS_APART, "int64"))
        x = odd = self.with_number("Mul", counter, _KEY, "int64")
        even = self.with_number("Add", odd, _KEY, "int64")
        for term in (odd, even, odd):
            x = self.add("Add", self.add("Mul", x, x), term)
            x = self.add("Add", self.upper_bits(x, 32), self.with_number("Mul", x, 2**32, "int64"))
        steps = self.upper_bits(self.add("Add", self.add("Mul", x, x), even), _SHARE_BITS)
        middles = self.with_number("Add", self.add("Cast", steps, to=TensorProto.FLOAT), 0.5)
        return self.with_number("Mul", middles, 2.0**-_SHARE_BITS)

    def normal(self, shape: str, seed: str, draw: int) -> str:
        """By the transform of Box and Muller, from this draw and the next."""
        squared = self.with_number("Mul", self.add("Log", self.shares(shape, seed, draw)), -2)
        angle = self.with_number("Mul", self.shares(shape, seed, draw + 1), 2 * np.pi)
        return self.add("Mul", self.add("Sqrt", squared), self.add("Cos", angle))


def _expanded(node: onnx.NodeProto, seed: str, draw: int, types: dict[str, int]) -> list[onnx.NodeProto]:
    nodes = _Generator(f"{node.output[0]}/random")
    settings = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    shape = nodes.add("Shape", node.input[0]) if node.input else nodes.constant(settings["shape"], "int64")
    if node.op_type == "Bernoulli":
        chances = nodes.add("Cast", node.input[0], to=TensorProto.FLOAT)
        values = nodes.add("Less", nodes.shares(shape, seed, draw), chances)
    else:
        if "Normal" in node.op_type:
            values = nodes.normal(shape, seed, draw)
            scale, shift = settings.get("scale", 1), settings.get("mean", 0)
        else:
            values, shift = nodes.shares(shape, seed, draw), settings.get("low", 0)
            scale = settings.get("high", 1) - shift
        values = nodes.with_number("Add", nodes.with_number("Mul", values, scale), shift)
    kind = settings.get("dtype") or next(filter(None, map(types.get, node.input)), TensorProto.FLOAT)
    return [*nodes.written, helper.make_node("Cast", [values], node.output, node.name, to=kind)]


def _is_random(node: onnx.NodeProto) -> bool:
    return node.op_type in OPERATORS and node.domain in ("", "ai.onnx")


def add_seed(model: onnx.ModelProto) -> str | None:
    """The name of the new input, if the model has changed. The bodies of loops, branches and functions stay."""
    graph = model.graph
    opset = max((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), default=0)
    if opset < FIRST_OPSET or not any(map(_is_random, graph.node)):
        return None
    types, seed = types_of(model), SEED
    while seed in types:
        seed += "_"
    replace_nodes(
        model, lambda node, at: _expanded(node, seed, 2 * at, types) if _is_random(node) else [node]
    )
    graph.input.append(helper.make_tensor_value_info(seed, TensorProto.INT64, []))
    return seed
