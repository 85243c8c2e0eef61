"""The predicates under which a kernel that was built for its upper bounds is right at smaller sizes.

An element beyond an argument's symbolic extent is out of bounds. So is an iteration that reads or writes one, and
so is the element of scratch memory that such an iteration would write. A sum therefore leaves out terms, and is
never padded. This holds under any schedule, since it follows the data and not the loops.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import tvm
import tvm_ffi
from tvm import tirx
from tvm.s_tir import SBlock

from tircost.ir.blocks import is_spatial
from tircost.ir.expressions import DIVISIONS, dtype_of
from tircost.ir.walk import contains, nodes, substituted, variables_in

# For each of a kernel's buffer arguments, its symbolic extents, by their dimension.
SymbolicExtents = Sequence[Mapping[int, Any]]


class CannotPredicate(Exception):
    """It cannot be shown which iterations are in bounds."""


class Predicate(NamedTuple):
    """An iteration is in bounds only if `index < size`."""

    index: Any
    size: Any
    # Without it a result would be wrong, or memory would be overrun. Any other only spares work.
    is_required: bool

    def matches(self, other: "Predicate") -> bool:
        return bool(tvm_ffi.structural_equal([self.index, self.size], [other.index, other.size]))


def distinct(predicates: Sequence[Predicate]) -> list[Predicate]:
    found: list[Predicate] = []
    for predicate in sorted(predicates, key=lambda each: not each.is_required):
        if not any(map(predicate.matches, found)):
            found.append(predicate)
    return found


def implied_by_each(alternatives: Sequence[Sequence[Predicate]]) -> list[Predicate]:
    """Of several lists' predicates, those that hold whichever list does."""
    analyzer, found = tvm.sym.Analyzer(), list[Predicate]()

    def is_implied(predicate: Predicate, others: Sequence[Predicate]) -> bool:
        return any(
            tvm_ffi.structural_equal(predicate.size, each.size)
            and analyzer.can_prove(predicate.index <= each.index)
            for each in others
        )

    for predicate in (each for own in alternatives for each in own):
        if not any(map(predicate.matches, found)) and all(is_implied(predicate, own) for own in alternatives):
            found.append(predicate)
    return found


def _is_safe_on_garbage(store: tirx.BufferStore) -> bool:
    """Whether it is safe on what scratch memory happens to hold: it neither divides by that nor indexes with it."""

    def reads(expression: Any) -> bool:
        return contains(expression, tvm.ir.TensorLoad)

    places = [store.indices, *(load.indices for load in nodes(store, tvm.ir.TensorLoad))]
    divisions = nodes(store, DIVISIONS)
    return not reads([*places, *(each.b for each in divisions if "int" in dtype_of(each))])


class _Inference:
    def __init__(self, func: tirx.PrimFunc, symbolic: SymbolicExtents) -> None:
        self._arguments = dict(zip(func.params, symbolic, strict=True))
        # For each scratch buffer, the variables of the block that makes it, and its predicates in terms of those.
        self._scratch: dict[Any, tuple[list[Any], list[Predicate]]] = {}

    def _of_access(self, buffer: Any, indices: Sequence[Any]) -> Iterator[Predicate]:
        predicates = [
            Predicate(indices[at], size, True) for at, size in self._arguments.get(buffer, {}).items()
        ]
        if buffer in self._scratch:
            places, inherited = self._scratch[buffer]
            values = dict(zip(places, indices, strict=True))
            predicates += [Predicate(substituted(each.index, values), each.size, False) for each in inherited]
        for predicate in predicates:
            if contains(predicate.index, (tirx.Ramp, tvm.ir.TensorLoad)):
                raise CannotPredicate("a size that varies is indexed by a vector, or by data")
            yield predicate

    def of_reads(self, store: tirx.BufferStore) -> list[Predicate]:
        loads = nodes(store, tvm.ir.TensorLoad)
        predicates = distinct([each for load in loads for each in self._of_access(load.source, load.indices)])
        for at, predicate in enumerate(predicates):
            # As in a[2k] + a[2k + 1], where the first term may be in bounds and the second not.
            if any(variables_in(predicate.index) & variables_in(other.index) for other in predicates[:at]):
                raise CannotPredicate("one step reads several places along a size that varies")
        return predicates

    def learn_scratch(self, store: tirx.BufferStore, summed: set[Any]) -> None:
        """Learn which elements of a scratch buffer are in bounds."""
        predicates = [each for each in self.of_reads(store) if summed.isdisjoint(variables_in(each.index))]
        if store.buffer in self._arguments or not predicates:
            return
        if store.buffer in self._scratch:
            known = list(self._of_access(store.buffer, store.indices))
            if not all(any(map(each.matches, known)) for each in predicates):
                raise CannotPredicate("two blocks write one buffer")
        elif all(variables_in(each.index) <= set(store.indices) for each in predicates):
            self._scratch[store.buffer] = list(store.indices), predicates
        else:
            raise CannotPredicate("a size that varies is not an axis of a scratch buffer")

    def of_store(self, store: tirx.BufferStore, summed: set[Any]) -> list[Predicate]:
        predicates = distinct([*self.of_reads(store), *self._of_access(store.buffer, store.indices)])
        is_safe = _is_safe_on_garbage(store)
        return [
            each
            if is_safe and summed.isdisjoint(variables_in(each.index))
            else each._replace(is_required=True)
            for each in predicates
        ]


def store_predicates(func: tirx.PrimFunc, symbolic: SymbolicExtents) -> dict[Any, list[Predicate]]:
    """Those of each store, in terms of its block's variables."""
    stores: dict[Any, set[Any]] = {}
    for block in nodes(func.body, SBlock):
        if block.match_buffers:
            raise CannotPredicate("a block reaches memory through a view")
        summed = {each.var for each in block.iter_vars if not is_spatial(each)}
        stores |= {each: summed for each in (block.init, block.body) if isinstance(each, tirx.BufferStore)}
    if not stores.keys() >= set(nodes(func.body, tirx.BufferStore)) or contains(func.body, tirx.Evaluate):
        raise CannotPredicate("a block is not a single store")
    inference = _Inference(func, symbolic)
    for store, summed in stores.items():
        inference.learn_scratch(store, summed)
    return {store: inference.of_store(store, summed) for store, summed in stores.items()}
