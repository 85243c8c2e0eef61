"""What a plan knows of the values of dynamo's graph.

Dynamo gives a symbol to each size and Python number that it has seen change, and to each that comes from a
tensor's elements. A plan serves a range of each size, except for an image's, which it fixes. It fixes the other
numbers until they are seen to change.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.utils import _pytree as pytree

from tircost.compiler.torch_backend.numbers import SymbolicShape, map_sizes
from tircost.frontends.torch.sizes import expression_of, is_computable, names_in
from tircost.runtime.sizes import Range, Ranges

NUMBERS = (bool, int, float)
_SYMBOLIC = (torch.SymBool, torch.SymInt, torch.SymFloat)
_ARITHMETIC = ("_operator", "builtins", "math")
_SHAPE_QUERIES = ("size", "numel", "sym_size.int", "sym_numel.default")
_STRIDE_QUERIES = ("stride", "sym_stride.int")
# Their kernels are fastest for one size of image.
_ON_IMAGES = re.compile("(conv|conv_transpose|pool)[23]d|convolution|interpolate|upsample")
# An axis that is shorter has no stride of its own, and may be broadcast.
SMALLEST, _LARGEST = 2, 2**31 - 1


def name_of(node: fx.Node) -> str:
    """Of the function or method that it calls."""
    return str(getattr(node.target, "__name__", node.target))


def _is_float_argument(node: fx.Node) -> bool:
    """Dynamo passes a float as a tensor of one element, and the graph begins by reading it."""
    return bool(getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False))


def _consists_of(value: Any, kinds: Any) -> bool:
    leaves = pytree.tree_leaves(tuple(value) if isinstance(value, torch.Size) else value)
    return bool(leaves) and all(isinstance(each, kinds) for each in leaves)


def _is_tensors(value: Any) -> bool:
    """Among a call's results, one that was not asked for is None, as attention's weights may be."""
    return _consists_of([each for each in pytree.tree_leaves(value) if each is not None], torch.Tensor)


def _expressions(value: Any) -> Any:
    """A number or a sequence of them, with nothing of dynamo's in it."""
    if isinstance(value, tuple | list):
        return (SymbolicShape if isinstance(value, torch.Size) else type(value))(map(_expressions, value))
    return value.node.expr if isinstance(value, _SYMBOLIC) else value


def _is_computable(value: Any) -> bool:
    return all(map(_is_computable, value)) if isinstance(value, tuple | list) else is_computable(value)


def guard_attentions(graph: fx.Graph) -> None:
    """Has dynamo check that there are as many keys as values. Its own trace of attention never asks."""
    for node in graph.find_nodes(op="call_function", target=torch._C._nn.scaled_dot_product_attention):
        given = dict(zip(("query", "key", "value"), node.args, strict=False)) | node.kwargs
        keys, values = (given[name].meta["example_value"] for name in ("key", "value"))
        if not (keys.is_nested or has_free_unbacked_symbols([keys, values])):
            bool(keys.shape[-2] == values.shape[-2])


class Size(NamedTuple):
    """An argument of the graph that a plan may leave open."""

    position: int
    limits: Range  # Those that dynamo's guards hold it to.
    label: str  # Where the user's call has it, as in `x.size()[0]`.


def _size_at(position: int, node: fx.Node, example: Any) -> Size:
    limits = example.node.shape_env.var_to_range[example.node.expr]
    source = getattr(node.meta.get("grapharg"), "source", None)
    label = re.sub(r"^L\['(\w+)'\]", r"\1", source.name) if source else node.name
    return Size(position, Range(int(max(limits.lower, SMALLEST)), int(min(limits.upper, _LARGEST))), label)


class Symbols:
    """It holds no tensor. Dynamo drops some of what this reads once the backend has returned."""

    def __init__(self, graph: fx.Graph) -> None:
        examples = {node: node.meta["example_value"] for node in graph.nodes if "example_value" in node.meta}
        self._arguments = graph.find_nodes(op="placeholder")
        self._names = {node: names_in(value) for node, value in examples.items()}
        self._floats = set(filter(_is_float_argument, self._arguments))
        self.tensors = {node for node, value in examples.items() if _is_tensors(value)}
        self.tensors -= self._floats
        self._numbers = {
            node: _expressions(value)
            for node, value in examples.items()
            if _consists_of(value, NUMBERS + _SYMBOLIC)
        }
        self.shapes = {
            node: tuple(map(expression_of, examples[node].shape))
            for node in self.tensors
            if isinstance(examples[node], torch.Tensor) and not examples[node].is_nested
        }
        for node in self._floats:
            self._names[node] = set().union(*(self._names.get(each, ()) for each in node.users))
        self.varying: dict[str, Size] = {}  # By the names of their symbols.
        # By position: the numbers that set a size which a plan fixes, and those that set none.
        self.pinned: list[int] = []
        self.scalars: list[int] = []
        self._sort_arguments(examples)

    def _sort_arguments(self, examples: Mapping[fx.Node, Any]) -> None:
        in_shapes = set().union(*(self._names[node] for node in self.tensors))
        images = [
            self.shapes.get(each, ())
            for node in self.tensors
            if _ON_IMAGES.search(name_of(node)) and node.op != "placeholder"
            for each in node.all_input_nodes
        ]
        in_images = names_in([shape[2:] for shape in images if len(shape) >= 4])
        for at, node in enumerate(self._arguments):
            if node not in self._floats and node not in self._numbers:
                continue
            if in_shapes.isdisjoint(self._names[node]):
                self.scalars += [at] if node.users else []
                continue
            symbol, example = self._numbers.get(node), examples[node]
            is_size = isinstance(example, torch.SymInt) and not has_free_unbacked_symbols(example)
            if not is_size or str(symbol) in in_images:
                self.pinned.append(at)
            elif isinstance(symbol, sympy.Symbol):
                self.varying.setdefault(symbol.name, _size_at(at, node, example))

    def _symbol_at(self, position: int) -> set[str]:
        """Those whose values this argument gives."""
        node = self._arguments[position]
        is_whole = node in self._floats or getattr(self._numbers[node], "is_Symbol", False)
        return self._names[node] if is_whole else set()

    def first_axes(self) -> set[str]:
        """The symbols that count the rows of an argument, as a batch's size does."""
        shapes = [self.shapes.get(node, ()) for node in self._arguments]
        return names_in([shape[0] for shape in shapes if len(shape) > 1])

    def integers(self, arguments: Sequence[Any]) -> dict[str, int]:
        """The value of each integer argument, by the name of its symbol."""
        symbols = map(self._numbers.get, self._arguments)
        return {
            symbol.name: value
            for symbol, value in zip(symbols, arguments, strict=True)
            if isinstance(symbol, sympy.Symbol) and type(value) is int
        }

    def replacements(
        self, values: Mapping[str, int], ranges: Ranges, twins: Mapping[str, str]
    ) -> dict[Any, Any]:
        """For each integer symbol that has no range, its twin or else its value."""
        symbols = {str(each): each for each in map(self._numbers.get, self._arguments) if str(each) in values}
        return {
            symbol: symbols[twins[name]] if name in twins else sympy.Integer(values[name])
            for name, symbol in symbols.items()
            if name not in ranges
        }

    def known(self, graph: fx.Graph, changing: Collection[int], varying: Collection[str]) -> set[fx.Node]:
        """The tensors whose shapes, and the numbers whose values, follow from the sizes that are `varying`.

        The scalars at the positions `changing` are not known.
        """
        given = [*self.pinned, *(at for at in self.scalars if at not in changing)]
        names = set(self.varying).union(*map(self._symbol_at, given))
        known = {self._arguments[at] for at in given} & self._floats
        for node in graph.nodes:
            if node in self._floats or node not in self._names or not self._names[node] <= names:
                continue
            varies = self.varies(node, varying)
            if node in self.tensors and (not varies or _is_computable(self.shapes.get(node, ()))):
                known.add(node)
            elif node in self._numbers and (not varies or _is_computable(self._numbers[node])):
                is_query = name_of(node) in _SHAPE_QUERIES or (
                    name_of(node) in _STRIDE_QUERIES and not varying
                )
                is_understood = node.op == "placeholder" or is_query or self.is_arithmetic(node)
                if is_understood and known.issuperset(node.all_input_nodes):
                    known.add(node)
        return known

    def varies(self, node: fx.Node, varying: Collection[str]) -> bool:
        """Whether its shape, or its value if it is a number, depends on one of these sizes."""
        return not self._names[node].isdisjoint(varying)

    def expression(self, node: fx.Node, replacements: Mapping[Any, Any]) -> Any:
        """A number's value, or a tensor's shape, in the symbols that are left."""

        def substituted(size: Any) -> Any:
            size = size.xreplace(replacements)
            if isinstance(size, sympy.logic.boolalg.BooleanAtom):
                return bool(size)
            return int(size) if size.is_Integer else size

        value = self._numbers[node] if node in self._numbers else self.shapes[node]
        return map_sizes(value, substituted, SymbolicShape)

    def is_arithmetic(self, node: fx.Node) -> bool:
        """Whether it makes numbers from numbers, and so has no part in what happens to tensors."""
        if node not in self._numbers:
            return False
        if name_of(node) == "item":
            return node.args[0] in self._floats
        is_pure = getattr(node.target, "__module__", None) in _ARITHMETIC or name_of(node).startswith("sym_")
        return (is_pure or node.target is torch.Size) and self._numbers.keys() >= set(node.all_input_nodes)
